"""The kernel of convolutions and pooling. `convolutions` chooses its parameters.

A tile's rows are pixels of one region, each with an address of its own, and its depth is a list of
runs: the taps that meet the source. With many channels to a group the tile is an outer product,
and a run is a tap's channels, or those of a whole line of taps where they lie end to end. With few,
each lane reads its own channel, and a run is a line of taps.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from primforge.core.dtypes import S32, S64, U32
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, dot_add, greater, lesser, substitute, walk, where
from primforge.ir.kernel import (
    Kernel,
    Variable,
    advance,
    broadcast,
    integer,
    opaque,
    reinterpret,
    shuffle,
)
from primforge.ir.stage import ReduceKind, reduced
from primforge.schedule.cpu.narrowing import COLUMN_SUM, ROW_SUM, ones, operand_type
from primforge.schedule.cpu.operands import SINGLE
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO, load_span, narrow, spans
from primforge.schedule.cpu.window_blocks import BlockRecipe, Blocks
from primforge.schedule.cpu.window_regions import Zone, list_pixels, regions
from primforge.schedule.multiply import Tile

TERMS = reduced(3, S64)
"""How many products a sum has. With chunks, the first counts them all."""
RIGHT_ZERO = reduced(4, S32)
"""A column's zero point."""
RUN_WORDS = 3
"""An entry of the table of runs: where it starts in the source and the weights, and its length."""


class WindowRecipe(NamedTuple):
    blocks: BlockRecipe
    kind: ReduceKind | Literal["mean"]
    height: int
    vectors: int
    unroll: int
    lane_groups: tuple[int, int] | None
    """If each lane reads its own channels, how many a group has in the source and the result."""
    corrected: Expr | None
    """With an integer `dot`: the total, from the sums of what is stored."""
    right_zero: Expr | None
    has_panels: bool
    """A line of the weights is as wide as the tile, and not as a group."""
    has_chunks: bool
    prefetches: bool


class _Generator(Blocks):
    def __init__(self, recipe: WindowRecipe, cpu: Capabilities) -> None:
        super().__init__("window_product", recipe.blocks, cpu, recipe.vectors)
        self.recipe, self.is_lane_wise = recipe, recipe.lane_groups is not None
        self.steps = self.dot.steps if self.dot and not self.is_lane_wise else 1
        self.line = integer(self.width) if recipe.has_panels else self.argument("weights_line")
        self.needs = set(walk([recipe.corrected] if recipe.corrected is not None else []))
        self.block = self.chunk = Range(0, ZERO, ZERO)
        self.runs_end = self.terms = self.start = ZERO
        self.ahead = self.kernel.variable(self.kernel.scratch)

    def channel_of(self, column: Expr) -> Expr:
        """The first of the source that a column reads."""
        if self.recipe.lane_groups is None:
            return self.group * self.argument("group_depth")
        depth, columns = self.recipe.lane_groups
        return column >> (columns // depth).bit_length() - 1

    def generate(self) -> Kernel:
        kernel, argument = self.kernel, self.argument
        with self.task():
            first = self.channel_of(self.columns.first)
            stop = first + argument("group_depth")
            self.stage(
                first, self.channel_of(self.columns.stop) if self.is_lane_wise else stop, self.steps
            )
            if RIGHT_ZERO in self.needs:
                self.stage_zero_points()
            corner = self.at({} if self.is_lane_wise else {self.axes.channel: first})
            self.start = kernel.let(self.operands.address(self.source, corner))
            with kernel.loop(*self.columns[1:], argument("block"), never_empty=True) as column:
                edge = kernel.let(lesser(column + argument("block"), self.columns.stop))
                self.block = Range(self.axes.column, column, edge)
                for chunk in self.chunks():
                    self.chunk = chunk
                    self.multiply_block()
        return kernel

    def chunks(self) -> Iterator[Range]:
        """Of the depth, counted over all taps."""
        if not self.recipe.has_chunks:
            yield Range(0, ZERO, ZERO)
            return
        size = self.argument("chunk")
        with self.kernel.loop(0, self.argument("depth"), size, never_empty=True) as first:
            yield Range(0, first, self.kernel.let(first + size))

    def multiply_block(self) -> None:
        kernel, recipe = self.kernel, self.recipe
        if recipe.prefetches:
            # The weights lie in the order of their use, so what comes next is what follows.
            following = self.panel(self.block.stop)
            if recipe.has_chunks:
                end = lesser(self.chunk.stop, self.argument("depth")) * self.line
                following = advance(self.panel(self.block.first), end, self.weights_type)
            self.ahead.set(following)
        done = kernel.variable(0)
        for region in regions(self):
            pixels, before = list_pixels(self, region), done.get()
            self.list_runs(region)
            if COLUMN_SUM in self.needs:
                self.sum_columns()
            # Strips differ in height by one at most, so none is left ragged and slow.
            strips = kernel.let((pixels + (recipe.height - 1)) // recipe.height)
            height = kernel.let((pixels.cast(U32) // strips.cast(U32)).cast(S64))
            taller = kernel.let(pixels - height * strips)
            with kernel.loop(0, strips, never_empty=True) as strip:
                top = kernel.let(strip * height + lesser(strip, taller))
                rows = kernel.let(where(strip < taller, height + 1, height))
                self.multiply_strip(top, rows, kernel.let(before + top))
            done.set(before + pixels)

    def taps(self, region: Sequence[Zone], *sums: Expr) -> Iterator[Sequence[Expr]]:
        """Of the first tap of each run: the offsets into both sides, and its place in the depth."""
        argument, number = self.argument, self.layout.rank - len(region)
        if not region:
            yield sums
            return
        zone, (source, weights, place) = region[0], sums
        apart = self.stride(self.source, self.axes.source[number]) * argument(
            ("source_step", number)
        )
        step = integer(1)
        if len(region) == 1:
            step = greater(zone.taps, 1) if self.is_lane_wise else self.taps_of_a_run(zone)
        with self.kernel.loop(0, zone.taps, step) as count:
            tap = zone.tap + count * argument(("tap_step", number))
            yield from self.taps(
                region[1:],
                source + count * apart,
                weights + tap * argument(("weights_tap", number)),
                place + tap * argument(("depth_tap", number)),
            )

    def taps_of_a_run(self, zone: Zone) -> Expr:
        return where(self.argument("joins_taps") != 0, greater(zone.taps, 1), 1)

    def list_runs(self, region: Sequence[Zone]) -> None:
        kernel, argument = self.kernel, self.argument
        entry = kernel.variable(self.area("runs", 0, S64))
        length = region[-1].taps
        if not self.is_lane_wise:
            length = self.taps_of_a_run(region[-1]) * argument("padded_depth")
        for source, weights, place in self.taps(region, ZERO, argument("weights_start"), ZERO):
            skipped, stop = ZERO, length
            if self.recipe.has_chunks:
                skipped = greater(self.chunk.first - place, 0)
                stop = lesser(self.chunk.stop - place, length)
            with kernel.when(skipped < stop):
                words, at = (
                    (source + skipped, weights + skipped * self.line, stop - skipped),
                    entry.get(),
                )
                for number, word in enumerate(words):
                    kernel.store(advance(at, number, S64), word)
                entry.set(advance(at, RUN_WORDS, S64))
        self.runs_end = entry.get()
        terms = math.prod((zone.taps for zone in region), start=argument("group_depth"))
        self.terms = kernel.let(where(self.chunk.first > 0, 0, terms))

    def runs(self) -> Iterator[list[Expr]]:
        kernel, first = self.kernel, self.area("runs", 0, S64)
        with kernel.when(first != self.runs_end):
            cursor = kernel.variable(first)
            with kernel.repeat() as loop:
                entry = cursor.get()
                yield [kernel.load(advance(entry, word, S64), S64) for word in range(RUN_WORDS)]
                cursor.set(advance(entry, RUN_WORDS, S64))
                loop.condition = advance(entry, RUN_WORDS, S64) != self.runs_end

    def turns(self, column: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The offset into the source and the address of the weights, for each turn of the loop."""
        kernel, argument, last = self.kernel, self.argument, self.layout.rank - 1
        panel, along = kernel.let(self.panel(column)), integer(self.recipe.unroll * self.steps)
        down = along * self.line
        if self.is_lane_wise:
            along = self.stride(self.source, self.axes.source[-1]) * argument(("source_step", last))
            down = argument(("weights_tap", last)) * argument(("tap_step", last))
        for source, weights, length in self.runs():
            offset = kernel.variable(source)
            line = kernel.variable(advance(panel, weights, self.weights_type))
            left = kernel.variable(length)
            with kernel.repeat() as loop:
                loop.is_short = not self.is_lane_wise
                at, address, remaining = offset.get(), line.get(), left.get() - 1
                yield at, address
                offset.set(at + along)
                line.set(advance(address, down, self.weights_type))
                if self.is_lane_wise:  # Its stride may be 0.
                    left.set(remaining)
                loop.condition = (
                    remaining > 0 if self.is_lane_wise else at + along < source + length
                )

    def as_word(self, value: Expr) -> Expr:
        """A lone number in its lane, with zeros for the instruction's other steps."""
        return value.cast(operand_type(self.dot)).cast(U32) if self.dot else value

    def right(self, line: Expr, step: int) -> Callable[[int], Expr]:
        def vector(number: int) -> Expr:
            if self.weights is None:
                return self.maths.right
            count, stored = self.lanes * self.steps, self.weights_type
            address = advance(advance(line, self.line * step, stored), number * count, stored)
            loaded = self.kernel.load(address, stored, count)
            if self.steps > 1 and self.dot:
                return reinterpret(loaded.cast(operand_type(self.dot)), U32)
            return self.as_word(self.number(self.maths.right, self.weights, loaded))

        return vector

    def multiply(self, starts: Sequence[Expr | None], column: Expr) -> list[list[Expr]]:
        """A row without a start is of ones."""
        kernel, recipe, stored = self.kernel, self.recipe, self.source_type
        kind = "sum" if recipe.kind == "mean" else recipe.kind
        tile = Tile(kernel, self.summed, self.lanes, len(starts), recipe.vectors, 1, self.dot, kind)
        depth, columns = recipe.lane_groups or (1, 1)
        count, channel = self.lanes * depth // columns, kernel.let(self.channel_of(column))

        def scalar(offset: Expr, step: int, row: int) -> Expr:
            if (start := starts[row]) is None:
                return ones(self.steps)
            address = advance(advance(start, offset, stored), step, stored)
            if self.dot:
                return kernel.load(address, U32)
            return self.number(self.maths.left, self.source, kernel.load(address, stored))

        def vector(offset: Expr, step: int, row: int, number: int) -> Expr:
            if (start := starts[row]) is None:
                return constant(1, U32)
            address = advance(advance(start, offset, stored), number * count, stored)
            loaded = kernel.load(address, stored, count)
            value = self.as_word(self.number(self.maths.left, self.source, loaded))
            picks = [lane // columns * depth + step for lane in range(self.lanes)]
            return shuffle(value, value, picks)

        for offset, line in self.turns(column):
            if self.is_lane_wise:
                at = opaque(offset + channel)
                for step in range(depth):
                    tile.step_by_lane(functools.partial(vector, at, step), self.right(line, step))
                continue
            for step in range(0, recipe.unroll * self.steps, self.steps):
                tile.step(functools.partial(scalar, offset, step), self.right(line, step))
            if recipe.prefetches:
                kernel.prefetch(ahead := self.ahead.get(), 2)
                self.ahead.set(advance(ahead, self.argument("prefetch_pace")))
        return tile.totals()

    def column_sum(self, column: Expr) -> Expr:
        return self.area("column_sums", column - self.block.first, S32)

    def right_zero(self, column: Expr) -> Expr:
        return self.area("zero_points", column - self.columns.first, S32)

    def stage_zero_points(self) -> None:
        """A tile would read past the last of them."""
        assert self.recipe.right_zero is not None
        for column, span in spans(self.kernel, *self.columns, [self.lanes]):
            position = self.at({self.axes.column: column})
            (value,) = self.operands.evaluate([self.recipe.right_zero], position, span, {})
            self.kernel.store(self.right_zero(column), broadcast(value.cast(S32), self.lanes))

    def sum_columns(self) -> None:
        with self.kernel.loop(*self.block[1:], self.width, never_empty=True) as column:
            for number, total in enumerate(self.multiply([None], column)[0]):
                self.kernel.store(self.column_sum(column + number * self.lanes), total)

    def row_start(self, pixel: Expr) -> Expr:
        offset = self.kernel.load(self.area("offsets", pixel, S64), S64)
        return self.kernel.let(opaque(advance(self.start, offset, self.source_type)))

    def sum_rows(self, top: Expr, rows: Expr) -> None:
        kernel, lanes, steps = self.kernel, self.lanes, self.steps
        assert self.dot is not None
        with kernel.loop(0, rows, never_empty=True) as row:
            start, total = self.row_start(top + row), kernel.variable(constant(0, S32), lanes)
            for source, _, length in self.runs():
                for index, span in spans(kernel, 0, ZERO, length // steps, [lanes]):
                    address = advance(start, source + index * steps, self.source_type)
                    words = load_span(kernel, self.cpu, address, U32, span)
                    total.set(dot_add(self.dot, words, broadcast(ones(steps), lanes), total.get()))
            kernel.store(self.area("row_sums", row, S32), narrow(total.get(), 1, operator.add))

    def completed(self, totals: list[list[Expr]], column: Expr) -> list[list[Expr]]:
        """The tile's sums as the stage means them."""
        kernel, corrected, lanes = self.kernel, self.recipe.corrected, self.lanes
        if self.recipe.kind == "mean":
            count = greater(self.terms, 1).cast(self.dtype)
            return [[total / count for total in line] for line in totals]
        if corrected is None:
            return totals
        found: list[list[Expr]] = [[] for _ in totals]
        for number, sums in enumerate(zip(*totals, strict=True)):
            at, known = column + number * lanes, {TERMS: self.terms}
            if COLUMN_SUM in self.needs:
                known[COLUMN_SUM] = kernel.load(self.column_sum(at), S32, lanes)
            if RIGHT_ZERO in self.needs:
                known[RIGHT_ZERO] = kernel.load(self.right_zero(at), S32, lanes)
            (formula,) = self.operands.evaluate([corrected], self.origin, SINGLE, known)
            for row, total in enumerate(sums):
                own = {reduced(0, S32): total}
                if ROW_SUM in self.needs:
                    own[ROW_SUM] = kernel.load(self.area("row_sums", row, S32), S32)
                found[row].append(substitute(formula, own))
        return found

    def index(self, pixel: Expr) -> Expr:
        return self.kernel.load(self.area("indices", pixel, S64), S64)

    def sums(self, top: Expr, slot: Expr, row: Expr | int, column: Expr) -> Expr:
        """Where a pixel's sums wait. With a single chunk, every strip uses the same few lines."""
        if self.layout.finishing:
            return self.in_plane(self.index(top + row), column)
        line = (slot + row if self.recipe.has_chunks else integer(row)) * self.argument("sums_line")
        return self.area("sums", line + (column - self.block.first), self.dtype)

    def multiply_strip(self, top: Expr, rows: Expr, slot: Expr) -> None:
        kernel, layout, block = self.kernel, self.layout, self.block
        last = self.chunk.stop >= self.argument("depth") if self.recipe.has_chunks else ZERO == 0
        ragged = (
            block.stop - (block.stop - block.first) % self.width if layout.is_short else block.first
        )
        if ROW_SUM in self.needs:
            self.sum_rows(top, rows)
        for height in range(self.recipe.height, 0, -1):
            with kernel.when(rows == height):
                starts = [self.row_start(top + row) for row in range(height)]
                with kernel.loop(*block[1:], self.width, never_empty=True) as column:
                    totals = self.completed(self.multiply(starts, column), column)
                    self.deliver(totals, top, slot, column, last & (column < ragged))
        if layout.finishing:
            return
        with kernel.when(last & (ragged < block.stop)), kernel.loop(0, rows) as row:
            index = self.index(top + row)
            for column, span in spans(
                kernel, block.axis, ragged, block.stop, layout.epilogue_widths
            ):
                total = kernel.load(self.sums(top, slot, row, column), self.dtype, span.lanes)
                self.finish(total, index, column, span.used)

    def deliver(
        self, totals: list[list[Expr]], top: Expr, slot: Expr, column: Expr, final: Expr
    ) -> None:
        """Add the earlier chunks' sums, then write the result or keep the sums for later."""
        kernel, lanes = self.kernel, self.lanes
        cells = [[kernel.variable(total, lanes) for total in line] for line in totals]

        def waiting() -> Iterator[tuple[Expr, Variable]]:
            for row, line in enumerate(cells):
                start = self.sums(top, slot, row, column)
                for number, cell in enumerate(line):
                    yield advance(start, number * lanes, self.dtype), cell

        if self.recipe.has_chunks:
            with kernel.when(self.chunk.first > 0):
                for address, cell in waiting():
                    cell.set(cell.get() + kernel.load(address, self.dtype, lanes))
        with kernel.when(final if self.layout.is_short else ZERO != 0):
            for row, line in enumerate(cells if self.layout.is_short else ()):
                index = self.index(top + row)
                for number, cell in enumerate(line):
                    self.finish(cell.get(), index, column + number * lanes)
        with kernel.otherwise():
            for address, cell in waiting():
                kernel.store(address, cell.get())


def generate(recipe: WindowRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()
