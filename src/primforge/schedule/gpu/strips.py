"""Convolutions with narrow groups, and pooling, with a strip of neighbouring pixels in a thread.

Such work is bound by its loads. The windows of a strip overlap, so a thread loads each element
once for all of them and for a few columns, and each weight likewise. For that the taps along the
strip are unrolled.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from primforge.core.dtypes import BOOLEAN
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lift, where
from primforge.ir.kernel import GroupKernel, broadcast, part, vector
from primforge.ir.launch import Declined, Launch, Schedule
from primforge.ir.stage import ContractionMaths, ReduceKind, WindowProduct, operand_names
from primforge.maths.reductions import combine, identity
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.gpu.windows import Geometry, Windows, framed, multiply_adds, result_order
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern
from primforge.schedule.windows import Sizes

THREADS = 128
_MOST_COLUMNS = 16
"""Wider groups fill the tiles of a product. Those with few channels must be twice as wide."""
_MOST_TAPS = 15
_MOST_SUMS = 64
_FEWEST_PRODUCTS = 1 << 20
"""With fewer, a thread for each result fills the device better."""
_LONG = 8

Box = dict[tuple[int, ...], Expr]


class Strip(NamedTuple):
    """What a thread has in its registers."""

    number: int
    """Which of the windows slides along the strip."""
    length: int
    taps: int
    stride: int
    dilation: int
    columns: int
    depth: int
    is_depthwise: bool
    """Each of the columns then has a channel of its own."""

    @property
    def channels(self) -> int:
        return self.columns if self.is_depthwise else self.depth

    def offset(self, place: int, tap: int) -> int:
        return place * self.stride + tap * self.dilation


class StripRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    geometry: Geometry
    threads: int
    long: bool
    kind: ReduceKind
    order: tuple[int, ...]
    """The axes of what is written, from the outermost among the threads."""
    strip: Strip
    left: Vectors
    right: Vectors
    result: Vectors


class StripKernel:
    """What the forward pass and the weights' gradient share."""

    def __init__(self, name: str, recipe: StripRecipe, gpu: GpuCapabilities) -> None:
        self.recipe, self.strip = recipe, recipe.strip
        self.kernel = kernel = group_kernel(name, recipe.threads, recipe.long)
        self.operands = Operands(kernel, gpu, recipe.patterns)
        self.windows = Windows(kernel, recipe.geometry)
        self.axes, self.flat = self.windows.axes, kernel.group * recipe.threads + kernel.thread

    def corner(self, counts: dict[int, int]) -> Position:
        """Of the thread's results, which are `counts` to an axis."""
        kernel, order = self.kernel, self.recipe.order
        digits = zip(order, unflatten(kernel, "elements", self.flat, len(order)), strict=True)
        return self.windows.at({axis: kernel.let(at * counts.get(axis, 1)) for axis, at in digits})

    def first_channel(self, column: Expr) -> Expr:
        if self.strip.is_depthwise:
            return column
        argument = self.kernel.argument
        return self.kernel.let(column // argument("group_columns") * argument("group_depth"))

    def box(
        self, side: Expr, corner: Position, counts: dict[int, int], vectors: Vectors, valid: Expr
    ) -> Box:
        """The elements from `corner` on, one by one."""
        found, steps = {}, [vectors.lanes if axis == vectors.axis else 1 for axis in counts]
        for first in itertools.product(*map(range, [0] * len(counts), counts.values(), steps)):
            position = corner
            for axis, index in zip(counts, first, strict=True):
                position = moved(position, axis, position[axis] + index)
            (value,) = self.operands.evaluate([side], position, Lanes(vectors, valid), {})
            for lane in range(vectors.lanes):
                at = (index + lane * (step > 1) for index, step in zip(first, steps, strict=True))
                found[tuple(at)] = part(broadcast(value, vectors.lanes), lane, 1)
        return found

    def sources(self, source: dict[int, Expr], first: Expr) -> dict[int, tuple[Expr, Box]]:
        """Under the windows of the strip that starts at the result `first`: whether each pixel
        exists, and its channels."""
        strip, recipe, found = self.strip, self.recipe, {}
        axis, start = self.axes.source[strip.number], self.windows.reached(strip.number, first, 0)
        start, counts = self.kernel.let(start), {self.axes.channel: strip.channels}
        pairs = itertools.product(range(strip.length), range(strip.taps))
        for offset in sorted(set(itertools.starmap(strip.offset, pairs))):
            index = start + offset
            exists = (index >= 0) & (index < self.kernel.argument(("extent", axis)))
            position = self.windows.at({**source, axis: index})
            found[offset] = (
                exists,
                self.box(recipe.maths.left, position, counts, recipe.left, exists),
            )
        return found

    def visits(self, corner: Position, totals: Sequence[Expr], valid: Expr) -> list[Visit]:
        """The totals are those of neighbouring columns."""
        vectors, column, total = self.recipe.result, self.axes.column, self.recipe.maths.total
        return [
            Visit(
                moved(corner, column, corner[column] + first),
                Lanes(vectors, valid),
                {total: vector(totals[first : first + vectors.lanes])},
            )
            for first in range(0, len(totals), vectors.lanes)
        ]


def _generate(recipe: StripRecipe, gpu: GpuCapabilities) -> GroupKernel:
    own = StripKernel("window_strips", recipe, gpu)
    kernel, windows, axes, strip, maths = own.kernel, own.windows, own.axes, own.strip, recipe.maths
    along, zero = axes.result[strip.number], lift(0, kernel.index)
    with kernel.when(own.flat < kernel.argument("elements")):
        result = own.corner({along: strip.length, axes.column: strip.columns})
        channel, start = (
            own.first_channel(result[axes.column]),
            identity(recipe.kind, maths.total.dtype),
        )
        totals = [
            [kernel.variable(start) for _ in range(strip.columns)] for _ in range(strip.length)
        ]
        with contextlib.ExitStack() as loops:
            source, taps, depth = {0: result[0]}, [zero] * len(axes.taps), zero
            for number, axis in enumerate(axes.result):
                if number != strip.number:
                    reach = windows.taps_in_reach(number, result[axis])
                    taps[number] = loops.enter_context(kernel.loop(*reach))
                    source[axes.source[number]] = windows.reached(
                        number, result[axis], taps[number]
                    )
            if not strip.is_depthwise:
                depth = loops.enter_context(
                    kernel.loop(0, kernel.argument("group_depth"), strip.depth)
                )
            sources = own.sources({**source, axes.channel: channel + depth}, result[along])
            counts = {axes.column: strip.columns, axes.depth: strip.depth}
            for tap in range(strip.taps):
                taps[strip.number] = zero + tap
                position = windows.weights(result[axes.column], taps, depth)
                weights = own.box(maths.right, position, counts, recipe.right, constant(1, BOOLEAN))
                for place, row in enumerate(totals):
                    exists, values = sources[strip.offset(place, tap)]
                    for column, total in enumerate(row):
                        value = total.get()
                        for step in range(strip.depth):
                            left = values[(column if strip.is_depthwise else step,)]
                            value = combine(recipe.kind, value, left * weights[column, step])
                        total.set(where(exists, value, total.get()))
        visits = []
        for place, row in enumerate(totals):
            position = moved(result, along, result[along] + place)
            valid = position[along] < kernel.argument(("extent", along))
            visits += own.visits(position, [each.get() for each in row], valid)
        own.operands.write_all(maths.writes, visits)
    return kernel


def _share(count: int, most: int = 4) -> int:
    return next(each for each in range(min(most, 4), 0, -1) if count % each == 0)


def strip_of(stage: WindowProduct, is_planar: bool) -> Strip | Declined:
    """Neighbouring threads share a planar image's row, so there a strip runs down instead."""
    sizes, number = Sizes.of(stage), max(len(stage.windows) - 1 - is_planar, 0)
    (stride, dilation, _, _), taps = stage.windows[number], sizes.taps[number]
    if sizes.columns > _MOST_COLUMNS * (2 if sizes.depth <= 4 else 1) or stage.kind == "mean":
        return Declined("the groups are wide, or the taps must be counted")
    if multiply_adds(stage) < _FEWEST_PRODUCTS:
        return Declined("the work is small")
    if any(each.spacing > 1 for each in stage.windows) or max(stride, dilation, taps) > _MOST_TAPS:
        return Declined("the source has gaps, or the windows are long")
    is_depthwise = sizes.columns == sizes.depth == 1
    length = _LONG if is_depthwise and stride == dilation == 1 else 4
    columns = _share(sizes.columns)
    if is_depthwise and not is_planar:
        columns = math.gcd(sizes.groups, 4)
    depth = _share(sizes.depth, _MOST_SUMS // (taps * columns))
    return Strip(number, length, taps, stride, dilation, columns, depth, is_depthwise)


def vectors_in(frame: Frame, names: Sequence[str], counts: dict[int, int]) -> Vectors:
    """Along whichever axis of a box has the widest."""
    found = [frame.vectors(axis, names, math.gcd(count, 4)) for axis, count in counts.items()]
    return max(found, key=lambda each: each.lanes)


def window_strips(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> list[Launch] | Declined:
    (frame, geometry, finished, time), axes = framed(stage, setting), stage.axes
    order, maths = result_order(stage, frame), stage.maths
    if isinstance(strip := strip_of(stage, is_planar=order[-1] != axes.column), Declined):
        return strip
    assert stage.kind != "mean"
    counts = {axes.result[strip.number]: strip.length, axes.column: strip.columns}
    extents = [ceiling(stage.shape[axis], counts.get(axis, 1)) for axis in order]
    strips, threads = frame.count("elements", extents), min(THREADS, setting.threads)
    weights = {axes.column: strip.columns, axes.depth: strip.depth}
    recipe = StripRecipe(
        maths, frame.patterns, geometry, threads, frame.is_long(strips), stage.kind, order, strip,
        vectors_in(frame, operand_names(maths.left), {axes.channel: strip.channels}),
        vectors_in(frame, operand_names(maths.right), weights),
        vectors_in(frame, finished, {axes.column: strip.columns}),
    )  # fmt: skip
    detail = f"{strips} strips of {strip.length} pixels and {strip.columns} columns"
    groups = ceiling(strips, threads)
    return [Launch("window_strips", detail, _generate, recipe, frame.arguments, groups, time)]
