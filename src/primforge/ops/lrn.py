"""lrn: local response normalisation, across channels or within each.

A box of squares is summed an axis at a time, so the work grows with its side and not its volume.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from primforge.core import checks
from primforge.core.dtypes import S32, S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, sqrt
from primforge.ir.stage import Access, Fold, FoldMaths, Plan, Reduce, Write, reduced
from primforge.maths.elementary import power_by
from primforge.ops.building import Builder, Context, lie_across, temporary_in_order
from primforge.ops.indexing import Indexed
from primforge.ops.operation import Operation, Outline, Outlines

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

    def stage(self, label: str, write: Write) -> Fold:
        if not self.loops:
            return self.builder.map(label, write)
        maths = FoldMaths(tuple(self.passes), row_writes=(write,))
        return self.builder.fold(label, maths, [len(self.builder.shape) - 1])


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
        size, alpha, beta, k, within_channel = parameters
        source, real, shape = context.tensors["src"], context.arithmetic.real, context.shape("src")
        axes, half = list(range(2, len(shape))) if within_channel else [1], (size - 1) // 2
        mean = functools.reduce(operator.truediv, [size] * len(axes), alpha)
        if not axes:
            axes, half = [1], 0
        result, stages, temporaries = context.tensors["dst"].layout, [], {}

        def temporary(name: str) -> Access:
            access, entry = temporary_in_order(name, shape, real, result)
            temporaries.update(entry)
            return access

        # Taps are shifted views, which need plain strides, and are quick in the result's order.
        if (
            any(name.startswith("src_") for name in context.tensors)
            or any(source.layout.dimensions[axis].blocks for axis in axes)
            or lie_across(source.layout, result)
        ):
            builder, source = Builder(context, shape), temporary("squares")
            x = builder.arithmetic.to_real(builder.value("src"))
            stages.append(builder.map("lrn, squares", Write(builder.add(source), x * x)))
        for axis in axes[:-1]:
            window, source = _WindowSum(context, source, axis, half), temporary(f"sums {axis}")
            write = Write(window.builder.add(source, window.view), window.total)
            stages.append(window.stage(f"lrn, sums along axis {axis}", write))

        window = _WindowSum(context, source, axes[-1], half)
        builder = window.builder
        x = builder.arithmetic.to_real(builder.value("src", window.view))
        base = builder.scalar(k, real) + builder.scalar(mean, real) * window.total
        if beta == 0.75:
            value = x / (sqrt(base) * sqrt(sqrt(base)))
        else:
            value = x * power_by(base, -beta, builder.scalar)
        stages.append(window.stage(self.name, builder.finish(value, window.view)))
        return Plan(tuple(stages), temporaries)
