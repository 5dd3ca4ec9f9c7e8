"""`--bnorm`: batch normalization, whose flags for a ReLU and an addition become post-ops."""

from __future__ import annotations

from dataclasses import replace

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Backward, Case
from primforge.bench.drivers import eltwise, norms
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import named_sizes, options
from primforge.bench.syntax.attributes import PostOp, Spread


def _build(problem: Problem) -> Case:
    case = norms.case_of(
        problem,
        pf.BatchNorm,
        reference.batch_norm,
        Backward(pf.BatchNormBackward, backward.batch_norm),
        problem.each("tag", 2),
        problem.shape[1:2],
        lambda src: src.swapaxes(0, 1),
    )
    src, flags = case.inputs["src"], problem["flags"]
    addition = PostOp("binary", ("add",), Spread(src.dtype, "per_tensor", src.tag, src.strides))
    relu = PostOp("eltwise", ("relu", 0.0))
    return replace(case, post_ops=(addition, relu) if "A" in flags else (relu,) * ("R" in flags))


def _parts(problem: Problem) -> tuple[Problem, ...]:
    """The gradient of what the flag A adds is that of the ReLU, which takes a call of its own."""
    if not (problem.is_backward and "A" in problem["flags"]):
        return (problem,)
    defaults = {key: choice for key, (choice,) in eltwise.DRIVER.defaults.items()}
    shared = {key: problem.choices[key] for key in ("dir", "dt", "tag", "strides", "mb")}
    relu = replace(problem, driver=eltwise.DRIVER, choices=defaults | shared)
    return problem, relu.with_values(alg="relu_dst")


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
    parts=_parts,
    features=("backward",),
)
