"""What `--bnorm` and `--gnorm` share: a scale and a shift for each channel, and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Problem
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax.values import Shape

EPS = 0.0625


def case_of(
    problem: Problem,
    primitive: Callable[..., Any],
    expected: Callable[..., reference.Expected],
    backward: Backward,
    tags: tuple[str, ...],
    statistics_shape: Shape,
    gather: Callable[[Array], Array],
    **parameters: object,
) -> Case:
    """`gather` orders the source so that the elements with one mean follow each other."""
    shape, flags = problem.shape, problem["flags"]
    types, strides = problem.each("dt", 2), problem.strides(2)
    inputs = {"src": Operand(shape, types[0], tags[0], strides[0], fills.steps(8, 0.25, centre=1))}
    for flag, name, fill in (("C", "scale", fills.nonzero(4)), ("H", "shift", fills.SMALL)):
        if flag in flags:
            inputs[name] = Operand(shape[1:2], "f32", fill=fill)
    real = "f64" if types[0] == "f64" else "f32"
    statistics = {
        "mean": Operand(statistics_shape, real, fill=fills.steps(2, 0.25)),
        "variance": Operand(statistics_shape, real, fill=fills.powers),
    }

    def expected_statistics(given: Mapping[str, Array]) -> dict[str, reference.Expected]:
        quantization = {name: given.get(name) for name in ("src_scale", "src_zero_point")}
        src = reference.reorder(given["src"], **quantization, dtype=real).values
        length = src.size // max(1, math.prod(statistics_shape))
        found = reference.layer_norm_statistics(gather(src).reshape(*statistics_shape, length))
        return dict(zip(statistics, found, strict=True))

    return Case(
        primitive,
        expected,
        inputs | statistics if "G" in flags else inputs,
        Operand(shape, types[1], tags[1], strides[1]),
        {"eps": problem.descriptor.parameters["eps"], **parameters},
        saved=statistics if problem["dir"] != "FWD_I" and "G" not in flags else {},
        saved_reference=expected_statistics,
        backward=replace(backward, reuses=tuple(statistics), unread=("shift",)),
    )
