"""The kernel that multiplies matrices by outer products. `contractions` chooses its parameters.

A block of the right side stays in the second cache while strips of a few rows pass over it; a strip
stays in the first cache while it passes over the block's panels. The innermost loop only ever sees
plain numbers of the accumulator's type, with no tail: whatever is stored otherwise is first decoded
into scratch, a block at a time, so no operand is ever expanded whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, lesser, where
from primforge.ir.kernel import Kernel, advance, broadcast, integer, opaque, part
from primforge.ir.stage import ContractionMaths, operand_names
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import CACHE_LINE, ZERO, Span, block_range, tasks
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern

Source = Literal["in place", "packed", "staged", "staged by transposing"]
"""`packed` is in place too, in panels as wide as the tile that are padded to that width."""

_PIPELINED_SUMS = 8
"""Two multiply-add units, with a latency of four."""


class OuterRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    heights: tuple[int, ...]
    vectors: int
    left: Source
    right: Source
    unroll: int
    prefetches: int
    """Lines of the next packed block to fetch in each turn of the unrolled loop."""
    finishes_in_registers: bool
    """The epilogue is short enough to repeat for each accumulator."""
    epilogue_widths: tuple[int, ...]


class _Generator:
    def __init__(self, recipe: OuterRecipe, cpu: Capabilities) -> None:
        self.recipe, self.maths, self.kernel = recipe, recipe.maths, Kernel("outer_product")
        self.operands = Operands(self.kernel, cpu, recipe.patterns)
        self.dtype = recipe.maths.total.dtype
        self.lanes = cpu.lanes(self.dtype)
        self.width = recipe.vectors * self.lanes
        rank = len(recipe.patterns[0].steps)
        self.row_axis, self.column_axis, self.depth_axis = range(rank - 3, rank)
        self.batch: Position = []
        self.rows = self.group = self.block = self.chunk = Range(0, ZERO, ZERO)

    def generate(self) -> Kernel:
        kernel, argument = self.kernel, self.kernel.argument
        depth = argument(("extent", self.depth_axis))
        with tasks(kernel, self.row_axis + 2) as (*self.batch, group, row_block):
            first = kernel.let(row_block * argument("strips_per_block"))
            stop = kernel.let(lesser(first + argument("strips_per_block"), argument("strips")))
            self.rows = Range(self.row_axis, kernel.let(self.top(first)), self.top(stop))
            self.group = Range(self.column_axis, *block_range(kernel, self.column_axis, group))
            with kernel.loop(0, depth, argument("chunk"), never_empty=True) as start:
                end = kernel.let(lesser(start + argument("chunk"), depth))
                self.chunk = Range(self.depth_axis, start, end)
                if self.recipe.left != "in place":
                    self.stage(
                        self.maths.left, self.recipe.left, self.rows, self.chunk, self.staged_left
                    )
                with kernel.loop(*self.group[1:], argument("block"), never_empty=True) as column:
                    edge = kernel.let(lesser(column + argument("block"), self.group.stop))
                    self.block = Range(self.column_axis, column, edge)
                    self.multiply_block(first, stop)
        return kernel

    def top(self, strip: Expr) -> Expr:
        """Strips differ in height by one at most, so none is left ragged and slow."""
        return strip * self.kernel.argument("height") + lesser(
            strip, self.kernel.argument("taller")
        )

    def at(self, row: Expr, column: Expr, depth: Expr) -> Position:
        return [*self.batch, row, column, depth]

    def area(self, name: str, offset: Expr) -> Expr:
        return advance(advance(self.kernel.scratch, self.kernel.argument(name)), offset, self.dtype)

    def staged_left(self, row: Expr, depth: Expr) -> Expr:
        line = (row - self.rows.first) * self.kernel.argument("left_line")
        return self.area("left_area", line + (depth - self.chunk.first))

    def staged_right(self, depth: Expr, column: Expr) -> Expr:
        within = column - self.block.first
        lane = within & self.width - 1 if self.width.bit_count() == 1 else within % self.width
        panel = (within - lane) * self.kernel.argument("panel_depth")
        return self.area("right_area", panel + lane + (depth - self.chunk.first) * self.width)

    def partial(self, top: Expr, row: Expr, column: Expr) -> Expr:
        """Sums between chunks. With a single chunk, every strip uses the same few lines."""
        argument = self.kernel.argument
        line = (top - self.rows.first) * argument("strip_line") + row * argument("partial_line")
        return self.area("partial_area", line + (column - self.group.first))

    def stage(
        self,
        side: Expr,
        source: Source,
        rows: Range,
        columns: Range,
        place: Callable[[Expr, Expr], Expr],
    ) -> None:
        transposing = source == "staged by transposing"
        sweep = sweeps.through_transpose if transposing else sweeps.along_rows
        origin = self.at(ZERO, ZERO, ZERO)
        for position, span, known in sweep(
            self.operands, [side], origin, rows, columns, [self.lanes]
        ):
            (value,) = self.operands.evaluate([side], position, span, known)
            for lane in range(0, span.lanes, self.lanes):
                address = place(position[rows.axis], position[columns.axis] + lane)
                self.kernel.store(address, part(value, lane, self.lanes))

    def multiply_block(self, first_strip: Expr, stop_strip: Expr) -> None:
        kernel, recipe, block = self.kernel, self.recipe, self.block
        ragged = kernel.let(block.stop - (block.stop - block.first) % self.width)
        if recipe.right != "packed":
            with kernel.when(ragged < block.stop), kernel.loop(*self.chunk[1:]) as depth:
                # Stale bytes would give sums that nobody reads, but subnormal ones are slow.
                zeros = broadcast(constant(0, self.dtype), self.width)
                kernel.store(self.staged_right(depth, ragged), zeros)
            staged = block._replace(first=ragged) if recipe.right == "in place" else block
            with kernel.when(staged.first < staged.stop):
                self.stage(self.maths.right, recipe.right, self.chunk, staged, self.staged_right)
        last = self.chunk.stop == kernel.argument(("extent", self.depth_axis))
        with kernel.loop(first_strip, stop_strip, never_empty=True) as strip:
            top, bottom = kernel.let(self.top(strip)), kernel.let(self.top(strip + 1))
            for height in recipe.heights:
                with (
                    kernel.when(bottom - top == height),
                    kernel.loop(*block[1:], self.width, never_empty=True) as column,
                ):
                    totals = self.multiply_tile(height, top, column, ragged, strip - first_strip)
                    self.deliver(totals, top, column, last & (column < ragged))
            pending = block._replace(first=ragged) if recipe.finishes_in_registers else block
            with kernel.when(last & (pending.first < pending.stop)):
                self.finish(Range(self.row_axis, top, bottom), pending)

    def right_panel(self, column: Expr, ragged: Expr) -> tuple[Expr, Expr]:
        """Where a panel of this chunk starts, and its stride along the depth."""
        source, start = self.recipe.right, self.chunk.first
        if source not in ("in place", "packed"):
            return self.staged_right(start, column), integer(self.width)
        (name,) = operand_names(self.maths.right)
        if source == "packed":
            offset = column * self.kernel.argument("packed_depth") + start * self.width
            address = self.operands.address(name, self.at(ZERO, ZERO, ZERO))
            return advance(address, offset, self.dtype), integer(self.width)
        address = self.operands.address(name, self.at(ZERO, column, start))
        stride = integer(self.operands.stride(name, self.depth_axis))
        return (
            where(column < ragged, address, self.staged_right(start, ragged)),
            where(column < ragged, stride, self.width),
        )

    def left_row(self, row: Expr) -> tuple[Expr, Expr]:
        if self.recipe.left != "in place":
            return opaque(self.staged_left(row, self.chunk.first)), integer(1)
        (name,) = operand_names(self.maths.left)
        address = self.operands.address(name, self.at(row, ZERO, self.chunk.first))
        return opaque(address), integer(self.operands.stride(name, self.depth_axis))

    def next_block(self) -> Expr:
        """How many elements lie between a packed panel and the one that takes its place."""
        depth = self.kernel.argument("packed_depth")
        (_, first, stop), (_, start, end) = self.block, self.chunk
        next_chunk = (end - start) * self.width - (first - self.group.first) * depth
        sideways = (stop - first) * depth
        more_depth = end < self.kernel.argument(("extent", self.depth_axis))
        at_edge = where(more_depth, next_chunk, sideways - start * self.width)
        return where(stop < self.group.stop, sideways, at_edge)

    def multiply_tile(
        self, height: int, top: Expr, column: Expr, ragged: Expr, strip: Expr
    ) -> list[list[Expr]]:
        kernel, recipe, dtype, lanes = self.kernel, self.recipe, self.dtype, self.lanes
        depth = kernel.let(self.chunk.stop - self.chunk.first)
        lefts = [tuple(map(kernel.let, self.left_row(top + row))) for row in range(height)]
        panel, stride = map(kernel.let, self.right_panel(column, ragged))
        copies = max(1, min(recipe.unroll, _PIPELINED_SUMS // (height * recipe.vectors)))
        tile = Tile(kernel, dtype, lanes, height, recipe.vectors, 1 << copies.bit_length() - 1)

        def step(index: Expr) -> None:
            line = advance(panel, index * stride, dtype)
            tile.step(
                lambda row: kernel.load(
                    advance(lefts[row][0], index * lefts[row][1], dtype), dtype
                ),
                lambda number: kernel.load(advance(line, number * lanes, dtype), dtype, lanes),
            )

        whole = kernel.let(depth & -recipe.unroll)
        if recipe.prefetches:
            # Each strip fetches its share of the next block, so memory never has to hurry.
            pace = kernel.argument("prefetch_pace")
            ahead = kernel.let(
                advance(advance(panel, self.next_block(), dtype), strip * depth * pace)
            )
        # Only a lone strip on packed panels takes the whole depth as one chunk.
        is_short = recipe.right != "packed" or recipe.prefetches > 0
        with kernel.loop(0, whole, recipe.unroll, is_short=is_short) as index:
            for offset in range(recipe.unroll):
                step(index + offset)
            for line in range(recipe.prefetches):
                kernel.prefetch(advance(advance(ahead, index * pace), line * CACHE_LINE), 2)
        if recipe.unroll > 1:
            with kernel.loop(whole, depth, is_short=True) as index:
                step(index)
        return tile.totals()

    def deliver(self, totals: list[list[Expr]], top: Expr, column: Expr, final: Expr) -> None:
        """Add the earlier chunks' sums, then write the result or keep the sums for later."""
        kernel, lanes = self.kernel, self.lanes
        cells = [
            (integer(row), column + number * lanes, kernel.variable(total))
            for row, line in enumerate(totals)
            for number, total in enumerate(line)
        ]
        with kernel.when(self.chunk.first > 0):
            for row, at, cell in cells:
                cell.set(cell.get() + kernel.load(self.partial(top, row, at), self.dtype, lanes))
        with kernel.when(final if self.recipe.finishes_in_registers else ZERO != 0):
            for row, at, cell in cells:
                position, span = self.at(top + row, at, ZERO), Span(self.column_axis, lanes)
                self.operands.write(
                    self.maths.writes, position, span, {self.maths.total: cell.get()}
                )
        with kernel.otherwise():
            for row, at, cell in cells:
                kernel.store(self.partial(top, row, at), cell.get())

    def finish(self, rows: Range, columns: Range) -> None:
        values, origin = [write.value for write in self.maths.writes], self.at(ZERO, ZERO, ZERO)
        widths = self.recipe.epilogue_widths
        for position, span, known in sweeps.along_rows(
            self.operands, values, origin, rows, columns, widths
        ):
            row, column = position[rows.axis] - rows.first, position[columns.axis]
            total = self.kernel.load(self.partial(rows.first, row, column), self.dtype, span.lanes)
            self.operands.write(
                self.maths.writes, position, span, {**known, self.maths.total: total}
            )


def generate(recipe: OuterRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()
