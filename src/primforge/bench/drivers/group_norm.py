"""`--gnorm`: group normalization."""

from __future__ import annotations

from dataclasses import replace

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Backward, Case
from primforge.bench.drivers import norms
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import named_sizes, options


def _build(problem: Problem) -> Case:
    groups = problem.descriptor.parameters["g"]
    case = norms.case_of(
        problem,
        pf.GroupNorm,
        reference.group_norm,
        Backward(pf.GroupNormBackward, backward.group_norm),
        (*problem["tag"], "any") if len(problem["tag"]) == 1 else problem.each("tag", 2),
        (problem.shape[0], groups),
        lambda src: src,
        groups=groups,
    )
    return replace(case, scales_result=True)


DRIVER = Driver(
    "gnorm",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx:any"),
        options.STRIDES,
        options.flags("GCH"),
        options.INPLACE,
        options.MINIBATCH,
    ),
    named_sizes.reader(
        "g4mb2ic16ih9", named_sizes.plain, needed=("g", "ic"), optional={"eps": norms.EPS}
    ),
    _build,
    "dir dt tag flags",
    features=("backward",),
)
