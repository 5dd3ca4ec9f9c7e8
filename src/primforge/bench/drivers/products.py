"""What products and convolutions share: their data, and a short cut to the reference's answer.

The general reference keeps a bound for every element of the inputs, which is too much for a matrix
of 100 million. Unscaled inputs hold small whole numbers, whose sums are exact in any order, so
there the product is taken plainly and only the attributes are left to the reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from primforge.bench import fills
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Problem
from primforge.bench.reference import Expected
from primforge.bench.reference.attributes import Attributes
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate
from primforge.bench.sparse import Entries
from primforge.core.dtypes import DTYPES

_LARGEST = 3
_TERM_SIZE = 4
_SIDES = {"src": "src", "weights": "wei"}


def types(problem: Problem) -> tuple[str, ...]:
    """Of a layer's source, weights and result."""
    return problem.each("cfg" if problem["cfg"] else "dt", 3)


def bias(problem: Problem, outputs: int) -> dict[str, Operand]:
    """A layer's, if it has one."""
    dtype = problem["bia-dt"] or (problem["dir"] in ("FWD_B", "BWD_WB") and "f32")
    return {"bias": Operand((outputs,), dtype)} if dtype else {}


def finished(
    problem: Problem, case: Case, depth: int, multiply: Callable[[Any, Any], Array] | None
) -> Case:
    """The case with its data, its count of operations and its quickest reference.

    `multiply` takes the two sides' values to their product, and need only be exact below 2**24.
    Without it there is no short cut.
    """
    sides = [case.inputs[name] for name in _SIDES]
    terms = depth * min(each.count / max(1, math.prod(each.shape)) for each in sides)
    operations = round(2 * case.dst.count * terms)
    case = replace(case, inputs=_filled(problem, case, terms), operations=operations)
    quantized = {*problem["attr-scales"], *problem["attr-zero-points"]} & {*_SIDES.values()}
    is_whole = all(each.dtype != "e8m0" for each in sides)
    if (
        multiply is None
        or quantized
        or not is_whole
        or min(depth, *[each.count for each in sides]) * _LARGEST**2 >= 2**24
    ):
        return replace(case, reference=_densely(case.reference))
    sparse = [each.count for each in sides if each.encoding]
    widened = sum(sparse) if sparse else sum(each.count for each in sides) // 8
    return replace(case, reference=_exactly(multiply, case), reference_elements=widened)


def differentiated(
    problem: Problem, case: Case, primitive: Callable[..., Any], reference: Callable[..., Any]
) -> Case:
    """With its backward pass, whose `diff_dst` is thinned until the sums fit the gradients."""
    if not problem.is_backward:
        return case
    wanted = [name for name in problem.wanted(case.inputs) if name in _SIDES]
    density = min(
        fills.density_for(
            case.operations / 2 / max(1, each.count),
            _TERM_SIZE,
            fills.resolution(each.dtype),
            cancelling=fills.has_sign(DTYPES[case.dst.dtype]),
        )
        for each in map(case.inputs.__getitem__, wanted)
    )
    backward = Backward(
        primitive,
        reference,
        unread=("bias", *wanted) if len(wanted) == 1 else ("bias",),
        fill=fills.steps(_LARGEST, density=density),
        operations=case.operations * len(wanted),
    )
    return replace(case, backward=backward, reference_elements=None)


def _filled(problem: Problem, case: Case, terms: float) -> dict[str, Any]:
    """Each side centred on its zero point, and the larger thinned until the sums fit the result."""
    scales, zero_points = problem["attr-scales"], problem["attr-zero-points"]

    def scale(argument: str) -> float:
        size = abs(scales[argument].value or 1) if argument in scales else 1
        return min(max(size, 2.0**-20), 2.0**20)

    room = fills.resolution(case.dst.dtype)
    if not DTYPES[case.dst.dtype].is_float:
        room *= scale("dst") / scale("src") / scale("wei")
    cancelling = any(fills.has_sign(DTYPES[case.inputs[name].dtype]) for name in _SIDES)
    density = fills.density_for(terms, _TERM_SIZE, room, cancelling=cancelling)
    density = 1 if problem.is_backward else density
    inputs, larger = dict(case.inputs), max(_SIDES, key=lambda name: case.inputs[name].count)
    for name, argument in _SIDES.items():
        centre = zero_points[argument].value or 0 if argument in zero_points else 0
        fill = fills.steps(_LARGEST, density=density if name == larger else 1, centre=centre)
        inputs[name] = replace(inputs[name], fill=fill)
    return inputs


def _densely(general: Callable[..., Expected]) -> Callable[..., Expected]:
    def expected(**keywords: Any) -> Expected:
        for name in _SIDES:
            if isinstance(keywords[name], Entries):
                keywords[name] = keywords[name].dense()
        return general(**keywords)

    return expected


def _exactly(multiply: Callable[[Any, Any], Array], case: Case) -> Callable[..., Expected]:
    sides = [DTYPES[case.inputs[name].dtype] for name in _SIDES]

    @np.errstate(all="ignore")
    def expected(src: Any, weights: Any, bias: Any = None, **keywords: Any) -> Expected:
        attributes = Attributes(
            **{key: keywords[key] for key in keywords.keys() - case.parameters.keys()}
        )
        dtype, work = attributes.types([np.empty(0, each.numpy) for each in sides])
        total = multiply(src, weights)
        is_float = any(each.is_float for each in sides)
        value = Estimate.of(total if is_float else total.astype(np.int64), work)
        if bias is not None and case.filters:
            bias = bias.reshape(len(bias), *[1] * (total.ndim - 2))
        return attributes.finish(value if bias is None else value + Estimate.of(bias, work), dtype)

    return expected


def single(values: Array) -> Array:
    return values.astype(np.float32, copy=False)
