"""lrn: local response normalisation, across channels or within each.

A box of squares is summed an axis at a time, so the work grows with its side and not its volume.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from primforge.core import checks
from primforge.core.dtypes import S32, S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, sqrt
from primforge.ir.stage import Access, Fold, FoldMaths, Plan, Reduce, Write, reduced
from primforge.maths.elementary import power_by
from primforge.ops.building import Builder, Context, lie_across
from primforge.ops.indexing import Indexed
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.steps import Steps

Parameters = tuple[int, float, float, float, bool]

_MOST_UNROLLED = 15


class _WindowSum:
    """A stage that sums a window along one axis. Its last axis is the taps, unless they are few."""

    def __init__(self, context: Context, source: Access, axis: int, half: int) -> None:
        shape = context.shape("src")
        self.source, self.axis, self.half = source, axis, max(0, min(half, shape[axis] - 1))
        taps = 2 * self.half + 1
        self.loops = taps > _MOST_UNROLLED
        self.builder = builder = Builder(context, (*shape, taps) if self.loops else shape)
        index = S32 if 2 * shape[axis] <= S32.highest else S64
        position, size = builder.position(axis).cast(index), builder.scalar(shape[axis], index)
        self.total, self.passes = reduced(0, builder.real), list[tuple[Reduce, ...]]()
        if self.loops:
            place = position + builder.position(len(shape)).cast(index)
            place -= builder.scalar(self.half, index)
            term = self._term(-self.half, (place >= 0) & (place < size))
            self.passes.append((Reduce("sum", term, self.total),))
        else:
            terms = [
                self._term(shift, position >= -shift if shift < 0 else position < size - shift)
                for shift in range(-self.half, self.half + 1)
                if shift
            ]
            self.total = functools.reduce(operator.add, terms, self._term(0, None))

    def _term(self, shift: int, valid: Expr | None) -> Expr:
        dimensions, offset = self.source.layout
        stride = dimensions[self.axis].stride
        taps = [Dimension(self.builder.shape[-1], stride)] * self.loops
        layout = Layout((*dimensions, *taps), offset + shift * stride)
        stored = Indexed(self.builder, self.source._replace(layout=layout), ()).at({}, valid)
        value = self.builder.arithmetic.to_real(stored)
        return value * value if self.source is self.builder.context.tensors["src"] else value

    def view(self, layout: Layout) -> Layout:
        return layout.permute([*range(len(layout.dimensions)), None]) if self.loops else layout

    def stage(self, label: str, *writes: Write) -> Fold:
        if not self.loops:
            return self.builder.map(label, *writes)
        maths = FoldMaths(tuple(self.passes), row_writes=writes)
        return self.builder.fold(label, maths, [len(self.builder.shape) - 1])


class Box(NamedTuple):
    """The neighbourhood of an element, and the numbers of the formula."""

    axes: list[int]
    half: int
    mean: float
    """alpha over the size of the box."""
    beta: float
    k: float

    @staticmethod
    def of(parameters: Parameters, shape: tuple[int, ...]) -> Box:
        size, alpha, beta, k, within_channel = parameters
        axes = list(range(2, len(shape))) if within_channel else [1]
        mean = functools.reduce(operator.truediv, [size] * len(axes), alpha)
        return Box(axes or [1], (size - 1) // 2 if axes else 0, mean, beta, k)

    def sum(self, steps: Steps, source: Access, like: Layout) -> _WindowSum:
        """Add the stages for all axes but the last, whose own is left for the caller to finish."""
        for axis in self.axes[:-1]:
            window = _WindowSum(steps.context, source, axis, self.half)
            source = steps.temporary(f"sums {axis}", like.shape, like=like)
            write = Write(window.builder.add(source, window.view), window.total)
            steps.stages.append(window.stage(f"lrn, sums along axis {axis}", write))
        return _WindowSum(steps.context, source, self.axes[-1], self.half)

    def sum_of_squares(self, steps: Steps, like: Layout) -> _WindowSum:
        source = steps.tensors["src"]
        # Taps are shifted views, which need plain strides, and are quick in the result's order.
        if (
            any(name.startswith("src_") for name in steps.tensors)
            or any(source.layout.dimensions[axis].blocks for axis in self.axes)
            or lie_across(source.layout, like)
        ):
            builder, source = (
                steps.builder(like.shape),
                steps.temporary("squares", like.shape, like=like),
            )
            x = builder.arithmetic.to_real(builder.value("src"))
            steps.map("lrn, squares", builder, steps.write(builder, source, x * x))
        return self.sum(steps, source, like)

    def base(self, squares: _WindowSum) -> Expr:
        scalar, real = squares.builder.scalar, squares.builder.real
        return scalar(self.k, real) + scalar(self.mean, real) * squares.total


class Lrn(Operation):
    name = "lrn"

    def parameters(self, *given: Any) -> Parameters:
        size = checks.integer(given[0], "size")
        if size < 1:
            raise InvalidArgument(f"size is {size}: a window must be 1 or more wide, such as 5.")
        alpha, beta, k = map(checks.number, given[1:4], ("alpha", "beta", "k"))
        return size, alpha, beta, k, checks.flag(given[4], "within_channel")

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        if len(shape := tensors["src"].shape) < 2:
            raise InvalidArgument(
                f"src is {shape}: it must be (N, C, ...). For one sample, pass src[None]."
            )
        return {"dst": tensors["src"]}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        steps, box = Steps(context), Box.of(parameters, context.shape("src"))
        window = box.sum_of_squares(steps, context.tensors["dst"].layout)
        builder = window.builder
        builder.context = context
        x = builder.arithmetic.to_real(builder.value("src", window.view))
        base = box.base(window)
        if box.beta == 0.75:
            value = x / (sqrt(base) * sqrt(sqrt(base)))
        else:
            value = x * power_by(base, -box.beta, builder.scalar)
        steps.stages.append(window.stage(self.name, builder.finish(value, window.view)))
        return steps.plan()
