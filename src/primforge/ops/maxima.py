"""Max pooling's workspace: which element of each window is its first maximum.

An element is numbered among those that its window meets, so padding costs nothing however wide.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S32, S64, U8, DType
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.ir.stage import Access, FoldMaths, Reduce, reduced
from primforge.ops.building import Builder
from primforge.ops.indexing import IndexedInput
from primforge.ops.neighbours import Neighbours, tabulate
from primforge.ops.steps import Steps
from primforge.ops.windows import Sliding


def workspace_type(kernel: Sequence[int]) -> DType:
    taps = math.prod(kernel)
    return U8 if taps <= 256 else S32 if taps <= S32.highest else S64


class PooledAxis(NamedTuple):
    sliding: Sliding
    taps: int
    whole: int
    """The source's size."""
    size: int
    """Less what negative padding cuts off its end."""
    met: int
    """The most elements that a window meets."""
    worth: int
    """What a step along this axis adds to an element's number."""
    numbers: DType

    @staticmethod
    def each(
        source: Sequence[int], kernel: Sequence[int], slides: Sequence[Sliding]
    ) -> dict[int, PooledAxis]:
        axes, worth = {}, 1
        for axis in reversed(range(2, len(source))):
            sliding, taps = slides[axis - 2], kernel[axis - 2]
            size = max(source[axis] + min(sliding.after, 0), 0)
            met = min(taps, -(-size // sliding.dilation))
            numbers = S32 if math.prod(kernel) < 1 << 29 else S64
            axes[axis] = PooledAxis(sliding, taps, source[axis], size, met, worth, numbers)
            worth *= met
        return dict(sorted(axes.items()))

    def elements(self, builder: Builder, place: Expr) -> tuple[Expr, Expr]:
        """The first that the window at `place` meets, and how many it does."""
        stride, dilation, before, _ = (builder.scalar(each, S64) for each in self.sliding)
        start = place * stride - before
        skipped = (greater(-start, 0) + dilation - 1) // dilation
        inside = (greater(builder.scalar(self.size, S64) - start, 0) + dilation - 1) // dilation
        return start + skipped * dilation, lesser(inside, builder.scalar(self.taps, S64)) - skipped

    def number(self, builder: Builder, counts: Expr, step: Expr) -> Expr:
        """One that does not count is so far below 0 that the sum over all axes still is."""
        number = (step * builder.scalar(self.worth, S64)).cast(self.numbers)
        return where(counts, number, self.numbers.lowest // 4)


def find_maxima(steps: Steps, axes: Mapping[int, PooledAxis], workspace: Access) -> None:
    label, shape, tables = "pooling, the places of the maxima", workspace.layout.shape, {}
    if not all(each.met for each in axes.values()):
        steps.zero(label, workspace)
        return
    for axis, each in axes.items():
        builder = steps.builder((each.met, shape[axis]))
        step, (first, count) = builder.position(0), each.elements(builder, builder.position(1))
        index = first + step * builder.scalar(each.sliding.dilation, S64)
        number = each.number(builder, step < count, step)
        pace = each.sliding.stride * (each.sliding.dilation == 1)
        tables[axis] = tabulate(steps, builder, index, each.whole, number, pace)
    window = Neighbours(steps, shape, tables)
    builder = window.builder
    image = IndexedInput(builder, "src", list(axes), window.paces, window.view)
    found = [(image.at(at), functools.reduce(operator.add, parts)) for at, parts in window.each()]
    found = [(x if x.dtype.bits >= 32 else x.cast(S32), number) for x, number in found]
    dtype, numbers = (each.dtype for each in found[0])
    best, chosen = (
        constant(-math.inf if dtype.is_float else dtype.lowest, dtype),
        constant(0, numbers),
    )
    if not window.loops:
        for x, number in reversed(found):
            wins = (number >= 0) & ((x >= best) | (x != x))
            best, chosen = where(wins, x, best), where(wins, number, chosen)
        steps.map(label, builder, steps.write(builder, workspace, chosen))
        return
    (x, number), largest, first = found[0], reduced(0, dtype), reduced(1, numbers)
    wins = (number >= 0) & ((x == largest) | (x != x))
    passes = (
        (Reduce("max", where(number >= 0, x, best), largest),),
        (Reduce("min", where(wins, number, numbers.highest), first),),
    )
    write = steps.write(builder, workspace, where(first == numbers.highest, 0, first), window.view)
    steps.fold(label, builder, FoldMaths(passes, row_writes=(write,)), window.axes)
