"""Convolutions with a matrix unit for their tile. `matrix_convolutions` chooses the parameters.

The unit loads rows that lie at even steps. So a block's source is staged together with its padding,
in a plane where each result has a slot, and each tap lies at one distance from every slot. A strip
is a run of slots, over the ends of lines too: those between two lines give sums that nobody reads.

Padding is multiplied like the rest. Where that is not the same as leaving it out, which takes a
weight that is not finite or a zero point that the plane cannot hold, the pixel is summed again.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence

from primforge.core.dtypes import S32, S64, U8, U32
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, any_lane, constant, dot_add, greater, lesser, substitute, where
from primforge.ir.kernel import Kernel, Variable, advance, broadcast, integer
from primforge.ir.stage import reduced
from primforge.schedule.cpu import matrix_unit
from primforge.schedule.cpu.matrix_unit import HEIGHT, LINE_BYTES, WIDTH, Backlog, Lines, Stretch
from primforge.schedule.cpu.narrowing import COLUMN_SUM, ones
from primforge.schedule.cpu.operands import SINGLE
from primforge.schedule.cpu.prefetching import ask_for_the_epilogue
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import CACHE_LINE, ZERO, Span
from primforge.schedule.cpu.window_blocks import STAGED, ceiling_of
from primforge.schedule.cpu.window_product import WindowProducts
from primforge.schedule.cpu.window_regions import Zone, list_pixels, phases
from primforge.schedule.cpu.window_strips import RUN_WORDS, Tap, WindowRecipe
from primforge.schedule.operands import Position, moved


class _Generator(WindowProducts):
    def __init__(self, recipe: WindowRecipe, cpu: Capabilities) -> None:
        super().__init__(recipe, cpu)
        assert self.dot is not None
        self.unit = matrix_unit.MatrixUnit(self.kernel, self.dot, self.argument("step"), cpu)
        self.size = self.source_type.bits // 8
        self.corner: list[Expr] = []
        """Of the source, where the plane starts."""
        self.phase: Sequence[Zone] = ()
        self.filling, self.is_filling_exact = constant(0, U8), ZERO == 0

    def offset(self, number: int, coordinate: Expr) -> Expr:
        """In the plane. Lines that lie a stride apart are kept together."""
        within = coordinate - self.corner[number]
        step = self.stride(self.source, self.axes.source[number])
        if number != self.layout.rank - 2 or not self.layout.staging:
            return within * step
        stride = self.argument(("stride", number))
        line = (within.cast(U32) // stride.cast(U32)).cast(S64)
        return line * step + (within - line * stride) * self.argument("staged_phase")

    def line_start(self, line: Position) -> Expr:
        offset = (line[0] - self.images.first) * self.stride(STAGED, 0)
        for number, axis in enumerate(self.axes.source[:-1]):
            offset += self.offset(number, line[axis])
        return self.area(STAGED, offset, self.source_type)

    def place_line(self, line: Position, channel: Expr) -> None:
        first = moved(
            moved(line, self.axes.source[-1], self.corner[-1]), self.axes.channel, channel
        )
        before = self.operands.offset(STAGED, first)
        origin = advance(self.line_start(line), 0 - before, self.source_type)
        self.operands.origins[STAGED] = self.kernel.let(origin)

    def met(self, number: int) -> Range:
        """What the block's windows meet, padding included."""
        argument, block = self.argument, self.spatial[number]
        stride, padding = argument(("stride", number)), argument(("padding", number))
        reach = (argument(("extent", self.axes.taps[number])) - 1) * argument(("dilation", number))
        edges = [block.first * stride - padding, (block.stop - 1) * stride - padding + reach + 1]
        if self.layout.is_spaced:
            spacing = argument(("spacing", number))
            edges = [where(at > 0, ceiling_of(at, spacing), at // spacing) for at in edges]
        return Range(self.axes.source[number], *map(self.kernel.let, edges))

    def prepare_task(self) -> Expr:
        met = [self.met(number) for number in range(self.layout.rank)]
        self.corner = [each.first for each in met]
        channel = super().prepare_task()
        if self.recipe.pads:
            self.pad(met)
        return channel

    def pad(self, met: Sequence[Range]) -> None:
        kernel, (*outer, inner) = self.kernel, met
        if (zero := self.recipe.padding) is not None:
            assert self.dot is not None
            (zero,) = self.operands.evaluate([zero], self.origin, SINGLE, {})
            self.filling = kernel.let(zero.cast(U8))
            self.is_filling_exact = (zero >= self.dot.left.lowest) & (zero <= self.dot.left.highest)
        pixel, count = self.stride(STAGED, inner.axis) * self.size, inner.stop - inner.first
        before = lesser(greater(0 - inner.first, 0), count)
        after = lesser(greater(self.argument(("extent", inner.axis)) - inner.first, 0), count)
        for line in self._lines([self.images, *outer]):
            start = kernel.let(self.line_start(line))
            is_inside = functools.reduce(
                operator.and_, (self.is_inside(axis, line[axis]) for axis, *_ in outer), ZERO == 0
            )
            for first, stop in ((ZERO, before), (where(is_inside, after, before), count)):
                with kernel.loop(first * pixel, stop * pixel, LINE_BYTES) as at:
                    mask = Span(0, LINE_BYTES, lesser(stop * pixel - at, LINE_BYTES)).mask()
                    kernel.store(advance(start, at), broadcast(self.filling, LINE_BYTES), mask)

    def is_inside(self, axis: int, coordinate: Expr) -> Expr:
        return (coordinate >= 0) & (coordinate < self.argument(("extent", axis)))

    def source_start(self, channel: Expr) -> Expr:
        if self.layout.staging:
            return self.area(STAGED, 0, self.source_type)
        corner = dict(zip(self.axes.source, self.corner, strict=True))
        position = self.at({0: self.images.first, **corner, self.axes.channel: channel})
        return self.operands.address(self.source, position)

    def window(self, together: Expr) -> Iterator[tuple[Tap, list[Expr]]]:
        """The phase's taps, so many of the last axis at a time, and what the first slot's meet."""
        argument, source, weights, met = self.argument, ZERO, self.argument("weights_start"), []
        with contextlib.ExitStack() as loops:
            for number, zone in enumerate(self.phase):
                step = together if number == self.layout.rank - 1 else 1
                count = loops.enter_context(self.kernel.loop(0, zone.taps, step, is_short=True))
                met.append(zone.source + count * argument(("source_step", number)))
                source += self.offset(number, met[-1])
                tap = zone.tap + count * argument(("tap_step", number))
                weights += tap * argument(("weights_tap", number))
            yield Tap(source, weights, ZERO), met

    def list_steps(self) -> Expr:
        """Fill the table of runs. The result is how many steps they take."""
        kernel, first = self.kernel, self.area("runs", 0, S64)
        together = kernel.let(self.taps_of_a_run(self.phase[-1]))
        length = kernel.let(together * self.argument("padded_depth"))
        entry, count = kernel.variable(first), kernel.variable(0)
        for tap, _ in self.window(together):
            at = entry.get()
            for number, word in enumerate((tap.source, tap.weights, length)):
                kernel.store(advance(at, number, S64), word)
            entry.set(advance(at, RUN_WORDS, S64))
            count.set(count.get() + 1)
        with kernel.when(count.get() == 0):  # The backlog is worked off in the runs.
            kernel.store(first, broadcast(ZERO, RUN_WORDS))
            entry.set(advance(first, RUN_WORDS, S64))
        self.runs_end = entry.get()
        return count.get() * ceiling_of(length * self.size, self.argument("step"))

    def slot(self, pixel: Expr) -> Expr:
        return self.kernel.load(self.area("offsets", pixel, S64), S64)

    def index(self, pixel: Expr) -> Expr:
        return self.kernel.load(self.area("indices", pixel, S64), S64)

    def slot_steps(self) -> list[Expr]:
        return [self.argument(("slots", number)) for number in range(self.layout.rank + 1)]

    def sum_columns(self) -> None:
        with self.kernel.when(self.kernel.load(self.area("runs", 2, S64), S64) > 0):
            super().sum_columns()
        with self.kernel.otherwise(), self.kernel.loop(*self.block[1:], self.lanes) as column:
            self.kernel.store(self.column_sum(column), broadcast(constant(0, S32), self.lanes))

    def multiply_block(self) -> None:
        for phase in phases(self):
            self.phase = phase
            pixels = list_pixels(self, phase, self.slot_steps())
            count = self.kernel.let(self.list_steps())
            if COLUMN_SUM in self.needs:
                self.sum_columns()
            self.multiply_slots(pixels, count)

    def strips(self, pixels: Expr) -> Iterator[tuple[Range, Expr]]:
        """The listed pixels of each, and its first slot."""
        kernel, done = self.kernel, self.kernel.variable(0)
        end = kernel.let(self.slot(pixels - 1) + 1)
        with kernel.repeat() as loop:
            first = last = done.get()
            top = self.slot(first)
            for leap in (16, 8, 4, 2, 1):
                further = lesser(last + leap, pixels - 1)
                last = kernel.let(where(self.slot(further) < top + HEIGHT, further, last))
            self.unit.configure(kernel.let(lesser(end - top, HEIGHT)))
            yield Range(0, first, kernel.let(last + 1)), top
            done.set(last + 1)
            loop.condition, loop.is_short = last + 1 < pixels, True

    def multiply_slots(self, pixels: Expr, steps: Expr) -> None:
        kernel, backlog = self.kernel, Backlog(self.kernel, self.finish_pixels)
        share, pitch = ceiling_of(integer(HEIGHT), greater(steps, 1)), self.argument("slot_bytes")
        self.unit.begin()
        for strip, top in self.strips(pixels):
            left = Lines(kernel.let(advance(self.start, top * pitch)), pitch)
            for panel, columns in matrix_unit.tiles_of(kernel, self.block, self.width):
                start = kernel.let(advance(self.panel(panel), columns.first - panel, U32))
                self.unit.start(columns.stop - columns.first)
                for source, weights, length in self.runs():
                    right = Lines(advance(start, weights, self.weights_type), 4 * self.line)
                    stretch = Stretch(left.moved(0, source * self.size), right, length * self.size)
                    for _ in self.unit.steps(stretch):
                        self.fetch_weights()
                        backlog.work(share)
                self.unit.store(self.unit.finished)
                backlog.add(strip, top, columns)
        backlog.work()

    def fetch_weights(self) -> None:
        if self.recipe.prefetches:
            first, pace = self.ahead.get(), self.argument("prefetch_pace")
            with self.kernel.loop(0, pace, CACHE_LINE, is_short=True) as at:
                self.kernel.prefetch(advance(first, at), 2)
            self.ahead.set(advance(first, pace))

    def finish_pixels(self, pixels: Range, top: Expr, first: Expr, stop: Expr) -> None:
        kernel, operands, layout = self.kernel, self.operands, self.layout
        columns = Range(self.axes.column, first, stop)
        down, beside = matrix_unit.next_tile(self.block, stop)

        def start_of(pixel: Expr) -> Position:
            return self.pixel(self.index(pixel) + down, beside)

        ask_for_the_epilogue(operands, self.recipe.in_rows, ZERO == 0, pixels, start_of, WIDTH)
        for pieces in matrix_unit.pieces_of(kernel, columns, (self.lanes,), self.width):
            values, along = [] if layout.finishing else self.values, [self.axes.result[-1]]
            steady = [
                operands.hoist(values, self.pixel(ZERO, at), along, span) for at, span in pieces
            ]
            with kernel.loop(*pixels[1:], never_empty=True, is_short=True) as pixel:
                slot, index = self.slot(pixel), self.index(pixel)
                line = self.unit.finished.moved(slot - top, -4 * first)
                totals = self.totals(slot, line, [at for at, _ in pieces])
                for (at, span), known, total in zip(pieces, steady, totals, strict=True):
                    if layout.finishing:
                        kernel.store(self.in_plane(index, at), total)
                    else:
                        known = {**known, self.maths.total: total}
                        operands.write(self.maths.writes, self.pixel(index, at), span, known)

    def totals(self, slot: Expr, line: Lines, columns: Sequence[Expr]) -> list[Expr]:
        """A pixel's sums as the stage means them."""
        kernel, lanes, corrected = self.kernel, self.lanes, self.recipe.corrected
        cells = []
        for at in columns:
            places = [line.moved(0, 4 * at).start, self.column_sum(at)]
            loaded = (kernel.load(each, self.summed, lanes) for each in places[: self.rows_of_sums])
            cells.append([kernel.variable(each) for each in loaded])
        if self.recipe.pads and (self.summed.is_float or self.recipe.padding is not None):
            with kernel.when(self.is_in_doubt([each[0].get() for each in cells])):
                self.sum_again(slot, columns, cells)
        if corrected is None:
            return [each[0].get() for each in cells]
        (formula,) = self.operands.evaluate([corrected], self.origin, SINGLE, {})
        leaves = reduced(0, S32), COLUMN_SUM
        return [
            substitute(
                formula, {leaf: cell.get() for leaf, cell in zip(leaves, each, strict=False)}
            )
            for each in cells
        ]

    @property
    def rows_of_sums(self) -> int:
        return 2 if COLUMN_SUM in self.needs else 1

    def is_in_doubt(self, sums: Sequence[Expr]) -> Expr:
        if not self.summed.is_float:
            return ~self.is_filling_exact
        together = functools.reduce(operator.add, sums)
        return any_lane(together != together)

    def sum_again(self, slot: Expr, columns: Sequence[Expr], cells: list[list[Variable]]) -> None:
        """With the vector instruction, and without the taps that miss the source."""
        kernel, argument, lanes = self.kernel, self.argument, self.lanes
        assert self.dot is not None
        rest, moves, is_whole = slot, [], ZERO == 0
        for step in self.slot_steps():
            moves.append(rest // step)
            rest -= moves[-1] * step
        moves = [kernel.let(each * argument(("stride", at))) for at, each in enumerate(moves[1:])]
        for number, (axis, zone) in enumerate(zip(self.axes.source, self.phase, strict=True)):
            for end in (ZERO, zone.taps - 1):
                met = zone.source + end * argument(("source_step", number)) + moves[number]
                is_whole &= self.is_inside(axis, met)
        with kernel.when(~is_whole):
            for cell in (cell for each in cells for cell in each):
                cell.set(0)
            pixel = advance(self.start, slot * argument("slot_bytes"))
            for tap, places in self.window(integer(1)):
                inside = map(self.is_inside, self.axes.source, map(operator.add, places, moves))
                with (
                    kernel.when(functools.reduce(operator.and_, inside)),
                    kernel.loop(0, argument("padded_depth"), self.steps, is_short=True) as depth,
                ):
                    word = kernel.load(advance(pixel, tap.source + depth, self.source_type), U32)
                    for at, each in zip(columns, cells, strict=True):
                        lane = (at - self.columns.first) % self.width
                        line = advance(self.panel(at), lane, U32)
                        line = advance(line, tap.weights + depth * self.line, self.weights_type)
                        right = kernel.load(line, U32, lanes)
                        for cell, left in zip(each, (word, ones(self.steps)), strict=False):
                            cell.set(dot_add(self.dot, broadcast(left, lanes), right, cell.get()))


def generate(recipe: WindowRecipe, cpu: Capabilities) -> Kernel:
    generator = _Generator(recipe, cpu)
    kernel = generator.generate()
    generator.unit.release()
    return kernel
