"""resampling: nearest and linear interpolation along one to three spatial axes.

A first stage writes, for each axis, which elements each result reads and with what weights. Those
tables come from integers, so no size is large enough to pick a wrong neighbour.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from primforge.core import checks
from primforge.core.dtypes import F32, S32, S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import Expr, greater, lesser, multiply_add, where
from primforge.ir.stage import Access, Plan, Write
from primforge.ops.building import (
    Builder,
    Context,
    copy_stage,
    lie_across,
    temporary_in_order,
    temporary_like,
)
from primforge.ops.indexing import IndexedInput
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.windows import spatial_rank, spread

Parameters = tuple[str, int | tuple[int, ...], str]

_COORDINATES = ("half_pixel", "align_corners", "asymmetric")


class Line(NamedTuple):
    """Result o lies at (slope * o + start) / divisor in the source."""

    slope: int
    start: int
    divisor: int

    @staticmethod
    def of(algorithm: str, coordinates: str, source: int, result: int) -> Line:
        """For "nearest", the line whose floor is the nearest element."""
        is_nearest = algorithm == "nearest"
        if coordinates == "half_pixel":
            return Line(2 * source, source - (0 if is_nearest else result), 2 * result)
        if coordinates == "asymmetric":
            return Line(source, 0, result)
        gaps = max(result - 1, 1)
        return Line(2 * (source - 1), gaps * is_nearest, 2 * gaps)

    def divided(self, builder: Builder, position: Expr) -> tuple[Expr, Expr, Expr]:
        """The floor, the remainder and the divisor.

        The product may pass 64 bits. What is left after an estimate of the quotient does not, so
        arithmetic that wraps finds it exactly.
        """
        slope, start, divisor = (builder.scalar(each, S64) for each in self)
        estimate = (position.cast(F32) * builder.scalar(self.slope / self.divisor, F32)).cast(S64)
        rest = slope * position + start - estimate * divisor
        correction = rest // divisor - (rest % divisor < 0).cast(S64)
        return estimate + correction, rest - correction * divisor, divisor


def neighbours_of(
    builder: Builder, line: Line, position: Expr, source: int, linear: bool
) -> dict[str, Expr]:
    """The elements that the result at `position` reads, and with `linear` their weights."""
    below, remainder, divisor = line.divided(builder, position)
    last, index = builder.scalar(source - 1, S64), S32 if source <= S32.highest else S64
    first = lesser(greater(below, 0), last)
    if not linear:
        return {"first": first.cast(index)}
    remainder, real = where((below >= 0) & (below < last), remainder, 0), builder.real
    return {
        "first": first.cast(index),
        "second": lesser(first + 1, last).cast(index),
        "first weight": (divisor - remainder).cast(real) / divisor.cast(real),
        "second weight": remainder.cast(real) / divisor.cast(real),
    }


def _sizes(given: Any) -> int | tuple[int, ...]:
    try:
        sizes: int | tuple[int, ...] = checks.integer(given, "sizes")
    except InvalidArgument:
        if issubclass(type(given), set | frozenset):
            raise InvalidArgument("sizes is a set, which has no order. Pass a tuple.") from None
        sizes = checks.axes(given, "sizes")
    if any(size < 0 for size in ([sizes] if isinstance(sizes, int) else sizes)):
        raise InvalidArgument(
            f"sizes is {sizes}: none can be negative. Pass the result's spatial sizes, as in "
            "(height, width)."
        )
    return sizes


class Resampling(Operation):
    name = "resampling"

    def parameters(self, *given: Any) -> Parameters:
        algorithm = checks.choice(given[0], "algorithm", ("nearest", "linear"))
        return algorithm, _sizes(given[1]), checks.choice(given[2], "coordinates", _COORDINATES)

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        source = tensors["src"]
        sizes = spread(parameters[1], spatial_rank(source.shape), "sizes")
        shape = (*source.shape[:2], *sizes)
        if 0 in source.shape[2:] and 0 not in shape:
            raise InvalidArgument(
                f"src is {source.shape} and sizes is {sizes}: an empty image has no value to give "
                "the result. Pass at least one element along each spatial axis."
            )
        return {"dst": source._replace(shape=shape)}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        _, dtype, layout = source = context.tensors["src"]
        result = context.tensors["dst"].layout
        if not lie_across(layout, result) or math.prod(result.shape) <= math.prod(layout.shape):
            return self._plan(parameters, context)
        # Each element is read several times, and it is cheaper to transpose it once.
        copy, entry = temporary_in_order("transposed src", layout.shape, dtype, result)
        tensors = {**context.tensors, "src": copy}
        stages, temporaries = self._plan(parameters, context._replace(tensors=tensors))
        first = copy_stage("resampling, src in the result's order", source, copy)
        return Plan((first, *stages), {**temporaries, **entry})

    def _plan(self, parameters: Parameters, context: Context) -> Plan:
        algorithm, _, coordinates = parameters
        source, shape = context.shape("src"), context.shape("dst")
        if 0 in shape:
            return Plan((), {})
        axes = [axis for axis in range(2, len(shape)) if source[axis] != shape[axis]]
        lines = {axis: Line.of(algorithm, coordinates, source[axis], shape[axis]) for axis in axes}
        tabulating = Builder(context, [max([shape[axis] for axis in axes], default=0)])
        builder, writes, temporaries = Builder(context, shape), [], {}
        tables: dict[tuple[int, str], Expr] = {}
        for axis, line in lines.items():
            position = lesser(tabulating.position(0), tabulating.scalar(shape[axis] - 1, S64))
            found = neighbours_of(tabulating, line, position, source[axis], algorithm == "linear")
            along = Layout.strided(shape, [int(each == axis) for each in range(len(shape))])
            for name, value in found.items():
                table, entry = temporary_like(f"{name} {axis}", tabulating.shape, value.dtype)
                temporaries.update(entry)
                writes.append(Write(tabulating.add(table), value))
                tables[axis, name] = builder.operand(Access(table.buffer, table.dtype, along))
        paces = {axis: max(1, -(-line.slope // line.divisor)) for axis, line in lines.items()}
        image = IndexedInput(builder, "src", axes, paces)

        def interpolated(indices: Mapping[int, Expr]) -> Expr:
            if len(indices) == len(axes):
                return builder.arithmetic.to_real(image.at(indices))
            axis = axes[len(indices)]
            first = interpolated({**indices, axis: tables[axis, "first"]})
            second = interpolated({**indices, axis: tables[axis, "second"]})
            weight = tables[axis, "second weight"]
            mixed = multiply_add(second, weight, first * tables[axis, "first weight"])
            # Zero times an infinity or a NaN would not be zero.
            return where(weight == 0, first, mixed)

        if algorithm == "linear" and axes:
            value = interpolated({})
        else:
            value = image.at({axis: tables[axis, "first"] for axis in axes}, last=True)
        before = [tabulating.map("resampling, tables", *writes)] if writes else []
        return Plan((*before, builder.map(self.name, builder.finish(value))), temporaries)
