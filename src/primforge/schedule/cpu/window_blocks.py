"""What the kernels with windows share: a task's block of the result, and its planes in scratch.

They all want channels side by side. A source that lies otherwise is staged, and a result that does
is finished from a plane of sums, one block at a time. So no tensor is ever converted whole.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import POINTER, S64, U32, U64, DType
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, constant, greater, lesser, substitute, walk
from primforge.ir.kernel import Kernel, advance, broadcast, integer
from primforge.ir.stage import ContractionMaths, WindowAxes, operand, operand_names
from primforge.maths.conversions import storage_type
from primforge.schedule.blocks import round_up
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.narrowing import as_operand
from primforge.schedule.cpu.planes import WithPlanes
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO, Span, block_range, spans, tasks
from primforge.schedule.operands import Known, Position, moved
from primforge.schedule.patterns import Pattern

STAGED, SUMS = "staged", "sums"
"""The planes. They are operands like any other, but for their addresses."""


class Sweep(NamedTuple):
    """How a plane is filled or emptied."""

    along: int
    """The axis of the vectors."""
    transposes: bool
    widths: tuple[int, ...]
    channels: int = 0
    """If not 0, they are so few that each has its own code, and vectors run along the pixels."""
    interleaved: tuple[str, ...] = ()
    """The operands in which those channels lie side by side, with no gap between pixels."""


class BlockRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    rank: int
    dot: DotProduct | None
    is_spaced: bool
    staging: Sweep | None
    finishing: Sweep | None
    """None if pixels are finished as they come. One index then counts those of a whole block."""
    epilogue_widths: tuple[int, ...]
    is_short: bool
    """The epilogue can be repeated for each accumulator."""


def ceiling_of(count: Expr, size: Expr) -> Expr:
    """For a count that is not negative."""
    return (count + size - 1) // size


class Blocks:
    """It also knows where the kernel's loops stand."""

    def __init__(self, name: str, recipe: BlockRecipe, cpu: Capabilities, vectors: int) -> None:
        self.layout, self.maths, self.kernel, self.cpu = recipe, recipe.maths, Kernel(name), cpu
        self.operands = WithPlanes(self.kernel, cpu, recipe.patterns)
        self.axes, self.argument = WindowAxes.of(recipe.rank), self.kernel.argument
        self.origin: Position = [ZERO] * (self.axes.depth + 1)
        self.dtype, self.dot = recipe.maths.total.dtype, recipe.dot
        self.values = [write.value for write in self.maths.writes]
        self.source = STAGED if recipe.staging else operand_names(self.maths.left)[0]
        self.source_type = storage_type(self.operands.patterns[self.source].dtype)
        self.summed = self.dot.total if self.dot else self.dtype
        self.lanes = cpu.lanes(self.summed)
        self.width = vectors * self.lanes
        self.weights = next(iter(operand_names(self.maths.right)), None)
        self.weights_type = storage_type(
            self.operands.patterns[self.weights].dtype if self.weights else self.dtype
        )
        self.group = ZERO
        self.images = self.columns = Range(0, ZERO, ZERO)
        self.spatial: list[Range] = []

    def area(self, name: str, offset: Expr | int, dtype: DType) -> Expr:
        return advance(advance(self.kernel.scratch, self.argument(name)), offset, dtype)

    def at(self, indices: dict[int, Expr]) -> Position:
        return [indices.get(axis, zero) for axis, zero in enumerate(self.origin)]

    def panel(self, column: Expr) -> Expr:
        if self.weights is None:
            return self.kernel.scratch
        within = column - self.group * self.argument("group_columns")
        offset = self.group * self.argument("weights_group")
        offset += (within.cast(U64) // self.width).cast(S64) * self.argument("weights_panel")
        return advance(self.argument(self.weights, POINTER), offset, self.weights_type)

    def number(self, side: Expr, name: str | None, loaded: Expr) -> Expr:
        """One side's value, from what is stored."""
        if name is None or name not in operand_names(side):
            return loaded
        leaf = next(each for each in walk([side]) if each.operation == "operand")
        return substitute(side, {leaf: self.operands.decode(name, loaded)})

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Pixels come last, so that threads share out the weights before they do the source."""
        kernel, argument, axes = self.kernel, self.argument, self.axes
        with tasks(kernel, len(axes.result) + 3) as (self.group, part, image, *places):
            start = self.group * argument("group_columns")
            first = kernel.let(start + part * argument(("block", axes.column)))
            stop = lesser(
                first + argument(("block", axes.column)), start + argument("group_columns")
            )
            self.columns = Range(axes.column, first, kernel.let(stop))
            self.images = Range(0, *block_range(kernel, 0, image))
            self.spatial = [
                Range(axis, *block_range(kernel, axis, place))
                for axis, place in zip(axes.result, places, strict=True)
            ]
            if self.layout.finishing:
                self._place(SUMS, [self.images, *self.spatial, self.columns])
            yield
            if self.layout.finishing:
                self._finish_plane(self.layout.finishing)

    def _place(self, plane: str, ranges: Sequence[Range]) -> None:
        self.operands.place(plane, self.at({each.axis: each.first for each in ranges}))

    def reached(self, number: int) -> Range:
        """The part of the source that the block's windows may meet. It can be empty."""
        argument, axis, block = self.argument, self.axes.source[number], self.spatial[number]
        stride, taps = argument(("stride", number)), argument(("extent", self.axes.taps[number]))
        first = greater(block.first * stride - argument(("padding", number)), 0)
        stop = (block.stop - 1) * stride + (taps - 1) * argument(("dilation", number)) + 1
        stop = greater(stop - argument(("padding", number)), 0)
        if self.layout.is_spaced:
            first, stop = (ceiling_of(at, argument(("spacing", number))) for at in (first, stop))
        stop = lesser(stop, argument(("extent", axis)))
        return Range(axis, self.kernel.let(first), self.kernel.let(stop))

    def _lines(self, ranges: Sequence[Range]) -> Iterator[Position]:
        position = self.origin
        with contextlib.ExitStack() as loops:
            for each in ranges:
                position = moved(
                    position, each.axis, loops.enter_context(self.kernel.loop(*each[1:]))
                )
            yield position

    def _sweep(
        self, sweep: Sweep, values: Sequence[Expr], position: Position, *ranges: Range
    ) -> Iterator[sweeps.Visit]:
        rows, columns = sorted(ranges, key=lambda each: each.axis == sweep.along)
        visit = sweeps.through_transpose if sweep.transposes else sweeps.along_rows
        return visit(self.operands, values, position, rows, columns, sweep.widths)

    def stage(self, first: Expr, stop: Expr, steps: int = 1) -> None:
        """These channels, if the source needs it. Each pixel takes whole words of `steps`."""
        if not (sweep := self.layout.staging):
            return
        kernel, operands, left = self.kernel, self.operands, self.maths.left
        channels = Range(self.axes.channel, kernel.let(first), kernel.let(stop))
        *outer, inner = [self.images, *map(self.reached, range(self.layout.rank))]
        self._place(STAGED, [*outer, inner, channels])
        with kernel.when((inner.first < inner.stop) & (first < stop)):
            for line in self._lines(outer):
                self.place_line(line, channels.first)
                if sweep.channels:
                    self._stage_few(sweep, line, inner, steps)
                    continue
                if steps > 1:
                    last_word = moved(line, channels.axis, first + (stop - first & -steps))
                    with kernel.when(stop - first & steps - 1 != 0), kernel.loop(*inner[1:]) as at:
                        address = operands.address(STAGED, moved(last_word, inner.axis, at))
                        kernel.store(address, constant(0, U32))
                for position, span, known in self._sweep(sweep, [left], line, inner, channels):
                    operands.store(STAGED, position, self._staged(position, span, known), span)

    def place_line(self, line: Position, channel: Expr) -> None:
        """Before a line is staged, for a plane whose lines do not lie at even steps."""

    def _staged(self, position: Position, span: Span, known: Known) -> Expr:
        (value,) = self.operands.evaluate([self.maths.left], position, span, known)
        value = as_operand(value, self.dot, self.maths.may_round) if self.dot else value
        return broadcast(value, span.lanes)

    def _stage_few(self, sweep: Sweep, line: Position, pixels: Range, steps: int) -> None:
        kernel, operands, count = self.kernel, self.operands, sweep.channels
        padded = round_up(count, steps)
        for at, span in spans(kernel, *pixels, sweep.widths):
            first = moved(line, pixels.axis, at)
            known = sweeps.deinterleaved(
                operands, [self.maths.left], sweep.interleaved, first, span, count
            )
            planes = [
                self._staged(moved(first, self.axes.channel, ZERO + channel), span, each)
                for channel, each in enumerate(known)
            ]
            planes += [broadcast(constant(0, planes[0].dtype), span.lanes)] * (padded - count)
            mixed = sweeps.interleaved(planes)
            # A tail is stored whole: the next line, or the plane's margin, has room.
            kernel.store(operands.address(STAGED, first), mixed)

    def stride(self, name: str, axis: int) -> Expr:
        return integer(self.operands.stride(name, axis))

    def index_steps(self) -> tuple[Expr, list[Expr]]:
        """A pixel's index is the first plus the others times its coordinates, the image's first."""
        argument, axes = self.argument, [0, *self.axes.result]
        if self.layout.finishing:
            return ZERO, [self.stride(SUMS, axis) for axis in axes]
        steps = [argument(("pixels", axis)) for axis in axes]
        return 0 - self.images.first * steps[0], steps

    def pixel(self, index: Expr, column: Expr) -> Position:
        return self.at(
            {0: self.images.first, self.axes.result[-1]: index, self.axes.column: column}
        )

    def in_plane(self, index: Expr, column: Expr) -> Expr:
        return advance(self.operands.origins[SUMS], index + column, self.dtype)

    def finish(self, total: Expr, index: Expr, column: Expr, used: Expr | None = None) -> None:
        span = Span(self.axes.column, total.lanes, used)
        position = self.pixel(index, column)
        self.operands.write(self.maths.writes, position, span, {self.maths.total: total})

    def _finish_plane(self, sweep: Sweep) -> None:
        sums, (*outer, inner) = operand(SUMS, self.dtype), [self.images, *self.spatial]
        writes = [
            write._replace(value=substitute(write.value, {self.maths.total: sums}))
            for write in self.maths.writes
        ]
        values = [write.value for write in writes]
        for line in self._lines(outer):
            for visit in self._sweep(sweep, values, line, inner, self.columns):
                self.operands.write(writes, *visit)
