"""`--conv`: a convolution, perhaps with a depthwise one among its post-ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Case
from primforge.bench.drivers import convolutions, products
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward

_DEPTHWISE = "attr_post_op_dw_"
_BETWEEN = "axb"
"""Both convolutions are given this layout, so that no conversion between them goes untimed."""


def _build(problem: Problem) -> Case:
    algorithm = "winograd" if problem["alg"] == "wino" else problem["alg"]
    case = convolutions.case_of(
        problem,
        pf.Convolution,
        reference.convolution,
        is_exact=algorithm == "direct",
        algorithm=algorithm,
    )
    return products.differentiated(problem, case, pf.ConvolutionBackward, backward.convolution)


def _shared_out(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scales or zero points of each convolution. Those of `dst` lie between the two."""
    first = {name: each for name, each in entries.items() if not name.startswith(_DEPTHWISE)}
    second = {name.removeprefix(_DEPTHWISE): entries[name] for name in entries if name not in first}
    return first, ({"src": first["dst"]} if "dst" in first else {}) | second


def _parts(problem: Problem) -> tuple[Problem, ...]:
    steps = problem["attr-post-ops"]
    place = next((place for place, step in enumerate(steps) if step.kind == "dw"), None)
    if place is None:
        return (problem,)
    kernel, stride, padding, dtype = steps[place].parameters
    batch, channels, *sizes = problem.descriptor.shapes[1]
    entries = {"mb": batch, "g": channels, "ic": channels, "oc": channels}
    for axis, size in zip("dhw"[-len(sizes) :], sizes, strict=True):
        numbers = size, -(-size // stride), kernel, stride, padding
        entries |= {letter + axis: each for letter, each in zip("ioksp", numbers, strict=True)}
    types, strides = products.types(problem), problem.strides(3)
    scales, zero_points = (
        _shared_out(problem[f"attr-{each}"]) for each in ("scales", "zero-points")
    )
    first = problem.with_values(
        dtag=_BETWEEN,
        strides=(*strides[:2], None),
        attr_post_ops=steps[:place],
        attr_scales=scales[0],
        attr_zero_points=zero_points[0],
    )
    second = problem.with_values(
        cfg=(types[2], types[1], dtype),
        stag=_BETWEEN,
        wtag="any",
        strides=(None, None, strides[2]),
        alg="direct",
        attr_post_ops=steps[place + 1 :],
        attr_scales=scales[1],
        attr_zero_points=zero_points[1],
    )
    return first, replace(second, descriptor=convolutions.describe(entries, is_transposed=False))


DRIVER = Driver(
    "conv",
    convolutions.OPTIONS,
    convolutions.reader(is_transposed=False),
    _build,
    convolutions.CSV_FIELDS,
    parts=_parts,
    features=("backward",),
)
