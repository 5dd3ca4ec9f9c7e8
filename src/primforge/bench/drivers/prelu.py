"""`--prelu`: a ReLU whose slopes below 0 are a tensor."""

from __future__ import annotations

from typing import Any

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand, widened
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import options, values


def _for_each_tensor(problem: Problem, name: str) -> tuple[Any, ...]:
    """The result is like the source, unless it has a third entry to itself."""
    return problem[name] if len(problem[name]) == 3 else (*problem.each(name, 2), problem[name][0])


def _build(problem: Problem) -> Case:
    shape, slopes = widened(problem.descriptor.shapes)
    types, tags = (_for_each_tensor(problem, name) for name in ("sdt", "stag"))
    strides = problem.strides(3)
    inputs = {
        "src": Operand(shape, types[0], tags[0], strides[0], fills.steps(12, 0.25)),
        "weights": Operand(slopes, types[1], tags[1], strides[1], fills.slopes),
    }
    terms = inputs["src"].count / max(1, inputs["weights"].count)
    density = fills.density_for(terms, 8, fills.resolution(types[1]), cancelling=True)
    # However long the weights' sums, enough is left to check the source's gradient.
    fill = fills.thinned(fills.nonzero(3), min(1 - density, 0.75))
    return Case(
        pf.Prelu,
        reference.prelu,
        inputs,
        Operand(shape, types[2], tags[2], strides[2]),
        backward=Backward(pf.PreluBackward, backward.prelu, fill=fill),
    )


DRIVER = Driver(
    "prelu",
    (
        options.direction("FWD_D"),
        options.dtypes("sdt", "f32:f32"),
        options.tags("stag", "abx:any"),
        options.STRIDES,
    ),
    values.shapes("2x16x3x4:1x16x1x1", 2, 2),
    _build,
    "dir sdt stag",
    features=("backward",),
)
