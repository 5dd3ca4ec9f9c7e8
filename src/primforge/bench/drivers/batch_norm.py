"""`--bnorm`: batch normalization, whose flags for a ReLU and an addition become post-ops."""

from __future__ import annotations

from dataclasses import replace

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Case
from primforge.bench.drivers import norms
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import named_sizes, options
from primforge.bench.syntax.attributes import PostOp, Spread


def _build(problem: Problem) -> Case:
    case = norms.case_of(
        problem,
        pf.BatchNorm,
        reference.batch_norm,
        problem.each("tag", 2),
        problem.shape[1:2],
        lambda src: src.swapaxes(0, 1),
    )
    src, flags = case.inputs["src"], problem["flags"]
    addition = PostOp("binary", ("add",), Spread(src.dtype, "per_tensor", src.tag, src.strides))
    relu = PostOp("eltwise", ("relu", 0.0))
    return replace(case, post_ops=(addition, relu) if "A" in flags else (relu,) * ("R" in flags))


DRIVER = Driver(
    "bnorm",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx"),
        options.STRIDES,
        options.flags("GCHRA"),
        options.INPLACE,
        options.MINIBATCH,
    ),
    named_sizes.reader("mb2ic16ih9", named_sizes.plain, optional={"eps": norms.EPS}),
    _build,
    "dir dt tag flags",
)
