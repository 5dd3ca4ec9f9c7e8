"""The kernel of a convolution's weights' gradient. `weight_gradients` chooses its parameters.

A task owns some of the weights and a part of the pixels, which it takes a block at a time. The
tile's depth is a list of pixels at which all of its taps meet the source, so padding is never
multiplied. Its sums wait in a plane between lists, and so are added in two levels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from primforge.core.dtypes import POINTER, S64, U32, DType
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, constant, greater, lesser, substitute
from primforge.ir.kernel import Kernel, advance, broadcast, opaque
from primforge.ir.stage import operand, operand_names
from primforge.maths.conversions import storage_type
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import CACHE_LINE, ZERO, block_range, tasks
from primforge.schedule.cpu.window_blocks import (
    STAGED,
    SUMS,
    BlockRecipe,
    Blocks,
    Sweep,
    ceiling_of,
)
from primforge.schedule.cpu.window_regions import Zone, list_pixels, regions
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import moved

STAGED_RIGHT = "staged right"
ROW_WORDS = 2
PACE_BITS = 12
"""Of the fraction in the argument "pace", which counts lines for each step."""

Form: TypeAlias = Literal["columns", "depth", "lanes"]
"""What vectors run along. With `lanes` it is the columns, each with a channel of its own."""


class GradientRecipe(NamedTuple):
    blocks: BlockRecipe
    right_staging: Sweep | None
    form: Form
    height: int
    vectors: int
    lanes: int
    mixes_taps: bool
    """One tap has too few rows to fill a tile, so pixels are listed by regions."""
    dot: DotProduct | None
    """Both sides are staged as words, each of which holds a number from two images."""
    prefetches: int
    """Lines of the next block to fetch in each step of the tile."""


class _Side(NamedTuple):
    name: str
    word: DType
    start: Expr
    table: str
    """It has each listed pixel's offset from the start."""

    def moved(self, count: Expr | int) -> _Side:
        return self._replace(start=advance(self.start, count, self.word))


class _Generator(Blocks):
    def __init__(self, recipe: GradientRecipe, cpu: Capabilities) -> None:
        super().__init__("weights_gradient", recipe.blocks, cpu, recipe.vectors)
        self.recipe, self.depth = recipe, self.columns
        self.right = STAGED_RIGHT if recipe.right_staging else operand_names(self.maths.right)[0]
        self.fetched, self.last_line = self.kernel.variable(0), ZERO
        self.lanes, self.width = recipe.lanes, recipe.lanes * recipe.vectors

    @property
    def wide(self) -> Range:
        return self.depth if self.recipe.form == "depth" else self.columns

    @property
    def tall(self) -> Range:
        return self.columns if self.recipe.form == "depth" else self.depth

    def generate(self) -> Kernel:
        kernel, argument, axes = self.kernel, self.argument, self.axes
        with tasks(kernel, 4) as (part, group, across, down):
            start, size = group * argument("group_columns"), argument(("block", axes.column))
            first = kernel.let(start + across * size)
            stop = kernel.let(lesser(first + size, start + argument("group_columns")))
            self.columns = Range(axes.column, first, stop)
            self.depth = Range(axes.depth, *block_range(kernel, axes.depth, down))
            channels = [group * argument("group_depth") + each for each in self.depth[1:]]
            channels = [first, stop] if self.recipe.form == "lanes" else channels
            self._place(SUMS, [self.columns, self.depth])
            self.clear(SUMS)
            # Stale lanes would give sums that nobody reads, but subnormal ones are slow.
            with kernel.when((self.wide.stop - self.wide.first) % self.width != 0):
                self.clear(STAGED)
                self.clear(STAGED_RIGHT)
            begin, end = (
                at * argument("blocks") // argument(("grid", 0)) for at in (part, part + 1)
            )
            with kernel.loop(begin, end) as number:
                if self.recipe.prefetches:
                    self.list_lines(number + 1, end, Range(axes.channel, *channels))
                self.find_block(number)
                self.stage(channels[0], channels[1])
                self.stage_right()
                self.multiply_block(channels[0])
            self.finish_task(part)
        return kernel

    def clear(self, plane: str) -> None:
        zeros = broadcast(constant(0, self.dtype), self.lanes)
        with self.kernel.loop(0, self.argument((plane, "size")), self.lanes) as at:
            self.kernel.store(self.area(plane, at, self.dtype), zeros)

    def find_block(self, number: Expr) -> None:
        ranges = []
        for axis in reversed([0, *self.axes.result]):
            count = self.argument(("blocks", axis))
            ranges.append(Range(axis, *block_range(self.kernel, axis, number % count)))
            number //= count
        self.images, *self.spatial = reversed(ranges)

    def list_lines(self, number: Expr, end: Expr, channels: Range) -> None:
        """The cache lines of a block, which arrive while the one before it is multiplied."""
        kernel, count = self.kernel, self.kernel.variable(0)

        def add(address: Expr) -> None:
            listed = count.get()
            kernel.store(self.area("lines", listed, POINTER), address)
            count.set(lesser(listed + 1, self.argument("most_lines")))

        add(kernel.scratch)
        with kernel.when(number < end):
            self.find_block(number)
            source = [self.images, *map(self.reached, range(self.layout.rank)), channels]
            right = [self.images, *self.spatial, self.columns]
            for side, ranges in ((self.maths.left, source), (self.maths.right, right)):
                for name in operand_names(side):
                    for address in self.cache_lines(name, ranges):
                        add(address)
        self.last_line = kernel.let(count.get() - 1)
        self.fetched.set(0)

    def cache_lines(self, name: str, ranges: Sequence[Range]) -> Iterator[Expr]:
        _, dtype, steps, _ = self.operands.patterns[name]
        along = next((each for each in reversed(ranges) if steps[each.axis] == "unit"), None)
        if along is None:
            return
        for line in self._lines([each for each in ranges if each is not along]):
            step = 8 * CACHE_LINE // dtype.storage_bits
            with self.kernel.loop(along.first, along.stop, step, is_short=True) as at:
                yield self.operands.address(name, moved(line, along.axis, at))

    def prefetch(self) -> None:
        if count := self.recipe.prefetches:
            fetched = self.fetched.get()
            first = lesser(fetched >> PACE_BITS, greater(self.last_line - (count - 1), 0))
            for line in range(count):
                entry = advance(self.area("lines", first, POINTER), line, POINTER)
                self.kernel.prefetch(self.kernel.load(entry, POINTER), 2)
            self.fetched.set(fetched + self.argument("pace"))

    def stage_right(self) -> None:
        if not (sweep := self.recipe.right_staging):
            return
        *outer, inner = [self.images, *self.spatial]
        side, operands = self.maths.right, self.operands
        self._place(STAGED_RIGHT, [*outer, inner, self.columns])
        for line in self._lines(outer):
            for position, span, known in self._sweep(sweep, [side], line, inner, self.columns):
                (value,) = operands.evaluate([side], position, span, known)
                operands.store(STAGED_RIGHT, position, value, span)

    def index_steps(self) -> tuple[Expr, list[Expr]]:
        """A pixel's index is its offset into the right side."""
        return ZERO, [self.stride(self.right, axis) for axis in (0, *self.axes.result)]

    def each_tap(self, outer: Sequence[Zone] = ()) -> Iterator[Sequence[Zone]]:
        """For each tap, all the block's pixels at which it meets the source."""
        kernel, argument, axes, number = self.kernel, self.argument, self.axes, len(outer)
        if number == self.layout.rank:
            yield outer
            return
        block, stride = self.spatial[number], argument(("stride", number))
        with kernel.loop(0, argument(("extent", axes.taps[number])), never_empty=True) as tap:
            start = tap * argument(("dilation", number)) - argument(("padding", number))
            size = argument(("extent", axes.source[number]))
            first, stop = (ceiling_of(greater(edge - start, 0), stride) for edge in (ZERO, size))
            first, stop = greater(first, block.first), lesser(stop, block.stop)
            with kernel.when(first < stop):
                fields = first, stop - first, tap, ZERO + 1, first * stride + start
                yield from self.each_tap([*outer, Zone(*map(kernel.let, fields))])

    def list_rows(self, region: Sequence[Zone]) -> Expr:
        """Each has an offset into its side and one into the sums. The result is their number."""
        kernel, count = self.kernel, self.kernel.variable(0)
        with contextlib.ExitStack() as loops:
            offset, indices = ZERO, {self.wide.axis: self.wide.first}
            for number, zone in enumerate(region):
                tap = loops.enter_context(kernel.loop(0, zone.taps))
                step = self.stride(self.source, self.axes.source[number])
                offset += tap * step * self.argument(("dilation", number))
                indices[self.axes.taps[number]] = zone.tap + tap
            row = loops.enter_context(kernel.loop(*self.tall[1:], never_empty=True))
            sums = self.operands.offset(SUMS, self.at({**indices, self.tall.axis: row}))
            listed = count.get()
            for word, value in enumerate((offset + (row - self.tall.first), sums)):
                kernel.store(self.area("rows", listed * ROW_WORDS + word, S64), value)
            count.set(listed + 1)
        return count.get()

    def row(self, number: Expr, word: int) -> Expr:
        return self.kernel.load(self.area("rows", number * ROW_WORDS + word, S64), S64)

    def side(self, name: str, corner: dict[int, Expr], table: str) -> _Side:
        start = self.kernel.let(self.operands.address(name, self.at(corner)))
        word = U32 if self.recipe.dot else storage_type(self.operands.patterns[name].dtype)
        return _Side(name, word, start, table)

    def multiply_block(self, channel: Expr) -> None:
        kernel, recipe = self.kernel, self.recipe
        source = self.side(self.source, {self.axes.channel: channel}, "offsets")
        right = self.side(self.right, {self.axes.column: self.columns.first}, "indices")
        tall, wide = (right, source) if recipe.form == "depth" else (source, right)
        for region in regions(self) if recipe.mixes_taps else self.each_tap():
            rows = self.list_rows(region)
            with kernel.when(rows > 0):
                pixels = list_pixels(self, region)
                # Strips differ in height by one at most, so none is left ragged and slow.
                strips = kernel.let((rows + (recipe.height - 1)) // recipe.height)
                height = kernel.let(rows // strips)
                taller = kernel.let(rows - height * strips)
                with (
                    kernel.loop(0, self.wide.stop - self.wide.first, self.width) as at,
                    kernel.loop(0, strips, never_empty=True) as strip,
                ):
                    top = kernel.let(strip * height + lesser(strip, taller))
                    count = kernel.let(height + (strip < taller).cast(S64))
                    sides = tall.moved(at if recipe.form == "lanes" else 0), wide.moved(at)
                    for each in range(recipe.height, 0, -1):
                        with kernel.when(count == each):
                            self.deliver(self.multiply(*sides, top, each, pixels), top, at)

    def load(self, side: _Side, address: Expr, lanes: int, number: int = 0) -> Expr:
        loaded = self.kernel.load(advance(address, number * lanes, side.word), side.word, lanes)
        return loaded if self.recipe.dot else self.operands.decode(side.name, loaded)

    def multiply(
        self, tall: _Side, wide: _Side, top: Expr, height: int, pixels: Expr
    ) -> list[list[Expr]]:
        kernel, recipe, lanes = self.kernel, self.recipe, self.lanes
        tile = Tile(kernel, self.dtype, lanes, height, recipe.vectors, 1, recipe.dot)
        # The rows of one tap are neighbours, and so need only the first one's address.
        starts = [
            kernel.let(opaque(tall.moved(self.row(top + row, 0)).start))
            for row in range(height if recipe.mixes_taps else 1)
        ]
        panel = kernel.let(opaque(wide.start))
        tables = [kernel.let(opaque(self.area(each.table, 0, S64))) for each in (tall, wide)]
        with kernel.loop(0, pixels, never_empty=True, is_short=True) as pixel:
            down, across = (kernel.load(advance(each, pixel, S64), S64) for each in tables)
            places = [advance(each, down, tall.word) for each in starts]
            places += [advance(places[0], row, tall.word) for row in range(len(places), height)]
            vector = functools.partial(self.load, wide, advance(panel, across, wide.word), lanes)
            if recipe.form == "lanes":
                tile.step_by_lane(lambda row, at: self.load(tall, places[row], lanes, at), vector)
            else:
                tile.step(lambda row: self.load(tall, places[row], 1), vector)
            self.prefetch()
        return tile.totals()

    def deliver(self, totals: list[list[Expr]], top: Expr, column: Expr) -> None:
        for row, line in enumerate(totals):
            start = advance(
                self.operands.origins[SUMS], self.row(top + row, 1) + column, self.dtype
            )
            for number, total in enumerate(line):
                address = advance(start, number * self.lanes, self.dtype)
                self.kernel.store(
                    address, total + self.kernel.load(address, self.dtype, self.lanes)
                )

    def finish_task(self, part: Expr) -> None:
        sums = {self.maths.total: operand(SUMS, self.dtype)}
        writes = [each._replace(value=substitute(each.value, sums)) for each in self.maths.writes]
        values = [each.value for each in writes]
        taps = [Range(axis, ZERO, self.argument(("extent", axis))) for axis in self.axes.taps]
        *outer, inner = [self.tall, *taps] if self.recipe.form == "depth" else [*taps, self.tall]
        for line in self._lines(outer):
            for visit in sweeps.along_rows(
                self.operands, values, moved(line, 0, part), inner, self.wide, [self.lanes]
            ):
                self.operands.write(writes, *visit)


def generate(recipe: GradientRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()
