"""reduction: sums, products, extrema, means and norms over any set of axes."""

from __future__ import annotations

import math
from typing import Any

from primforge.core import checks
from primforge.core.dtypes import S32, S64, U64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Arrangement
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import FoldMaths, Plan, Reduce, ReduceKind, reduced
from primforge.maths.elementary import maximum, power_by
from primforge.maths.integers import narrowest, value_range
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines, summing_type

_PLAIN: dict[str, ReduceKind] = {
    "max": "max",
    "min": "min",
    "sum": "sum",
    "mul": "product",
    "mean": "sum",
}
_NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
_ALGORITHMS = (*_PLAIN, *_NORMS)

Parameters = tuple[str, tuple[int, ...] | None, bool, float, float]


def _axes(given: tuple[int, ...] | None, rank: int) -> list[int]:
    if given is None:
        return list(range(rank))
    axes = sorted({checks.axis_of(axis, rank, "axes") for axis in given})
    if len(axes) < len(given):
        raise InvalidArgument(f"axes is {given}, which names an axis twice. Name each once.")
    return axes


def _widened(value: Expr, kind: ReduceKind, count: int) -> Expr:
    """An integer in a type that holds its total, if any does."""
    low, high = value_range(value)
    if kind == "sum" and narrowest(low * count, high * count) is S32:
        return value.cast(S32)
    if kind in ("max", "min"):
        return value
    return value.cast(U64 if low >= 0 else S64)


class Reduction(Operation):
    name = "reduction"

    def parameters(self, *given: Any) -> Parameters:
        algorithm, axes, keepdims, p, eps = given
        algorithm = checks.choice(algorithm, "algorithm", _ALGORITHMS)
        axes = None if axes is None else checks.axes(axes, "axes")
        p = checks.number(p, "p")
        if algorithm in _NORMS and (p <= 0 or (p == math.inf and "power" in algorithm)):
            raise InvalidArgument(
                f"p is {p}: it must be above 0, and finite unless the root is taken. "
                "Use p=2 for the Euclidean norm."
            )
        return algorithm, axes, checks.flag(keepdims, "keepdims"), p, checks.number(eps, "eps")

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        algorithm, given, keepdims, _, _ = parameters
        shape, dtype, (order, _) = tensors["src"]
        axes = _axes(given, len(shape))
        kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
        return {
            "dst": Outline(
                tuple([1 if axis in axes else shape[axis] for axis in kept]),
                summing_type(dtype) if algorithm in ("sum", "mul") else dtype,
                Arrangement(tuple([kept.index(axis) for axis in order if axis in kept])),
            )
        }

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        algorithm, given, keepdims, p, eps = parameters
        shape = context.shape("src")
        axes = _axes(given, len(shape))
        count = math.prod([shape[axis] for axis in axes])
        builder = Builder(context, shape)
        value, to_real = builder.value("src"), builder.arithmetic.to_real
        kind = _PLAIN.get(algorithm, "max" if p == math.inf else "sum")
        if algorithm in _NORMS:
            value = to_real(value)
            value = value * value if p == 2 else abs(value)
            value = value if p in (2, math.inf) else power_by(value, p, builder.scalar)
        elif value.dtype.is_float or (algorithm == "mean" and value.dtype.bits == 64):
            value = to_real(value)
        else:
            value = _widened(value, kind, count)
        total = result = reduced(0, value.dtype)
        source_type = context.tensors["src"].dtype
        if count == 0 and kind in ("min", "max") and value.dtype.is_integer:
            # The limit is the source's, and not that of the wider type that holds its values.
            limit = source_type.highest if kind == "min" else source_type.lowest
            result = constant(limit, value.dtype)
        elif algorithm == "mean":
            result = to_real(total) / builder.scalar(count, builder.real)
        elif algorithm in _NORMS:
            floor = builder.scalar(eps, builder.real)
            result = maximum(total, 0) if p == math.inf else total
            result = maximum(result, floor) if algorithm.endswith("max") else result + floor
            if "power" not in algorithm and p != math.inf:
                result = power_by(result, 1 / p, builder.scalar)

        places = iter(range(len(shape)))
        source = [
            None if axis in axes and not keepdims else next(places) for axis in range(len(shape))
        ]
        write = builder.finish(result, lambda layout: layout.permute(source))
        maths = FoldMaths(passes=((Reduce(kind, value, total),),), row_writes=(write,))
        return Plan((builder.fold(self.name, maths, axes),), {})
