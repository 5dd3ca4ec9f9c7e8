"""Matrix products of any types and layouts, by tiles in registers.

A group decodes a slice of each side into shared memory, and each thread multiplies a few of its
rows by a few of its columns. The next slice is on its way from memory meanwhile, and goes into a
second buffer, so a step needs one barrier.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from primforge.core.dtypes import DType
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, lift, where
from primforge.ir.kernel import GroupKernel, advance, broadcast, lane_numbers, part
from primforge.ir.launch import Launch
from primforge.ir.stage import ContractionMaths, operand_names
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import weigh
from primforge.schedule.product import Product

FEWEST_THREADS = 64
OPERATIONS_PER_NANOSECOND = 20_000
_SHORT_EPILOGUE = 8


class ProductRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    long: bool
    side: int
    """A group is a square of threads, with so many to a side."""
    cell: int
    """Each thread has a square of sums, with so many to a side."""
    slice_depth: int
    left: Vectors
    right: Vectors
    result: Vectors


class TiledProduct:
    def __init__(self, recipe: ProductRecipe, gpu: GpuCapabilities, rank: int) -> None:
        """`rank` counts the batch's loops, the rows, the columns and the depth."""
        self.recipe, self.dtype = recipe, recipe.maths.total.dtype
        self.kernel = kernel = group_kernel("tiled_product", recipe.side**2, recipe.long)
        self.operands = Operands(kernel, gpu, recipe.patterns)
        self.row_axis, self.column_axis, self.depth_axis = range(rank - 3, rank)
        self.size, self.lanes = recipe.side * recipe.cell, min(recipe.cell, 4)
        *batch, row, column = unflatten(kernel, "tiles", kernel.group, rank - 1)
        self.corner: Position = [*batch, row * self.size, column * self.size, lift(0, kernel.index)]
        # A vector more than the tile keeps a transposing store out of one bank.
        self.line = self.size + self.lanes
        self.buffer = recipe.slice_depth * self.line
        self.shared = {
            axis: kernel.share(self.dtype.bytes_for(2 * self.buffer))
            for axis in (self.row_axis, self.column_axis)
        }
        # Thirty-two neighbours make a block of 4 x 8, which reads the least of shared memory.
        thread, blocks = kernel.thread, recipe.side // 8
        self.first = {
            self.row_axis: ((thread >> 3 & 3) + (thread >> 4 + blocks) * 4) * self.lanes,
            self.column_axis: ((thread & 7) + (thread >> 5 & blocks - 1) * 8) * self.lanes,
        }
        self.parts = range(0, self.size, recipe.side * self.lanes)

    def extent(self, axis: int) -> Expr:
        return self.kernel.argument(("extent", axis))

    def lies_along_depth(self, vectors: Vectors) -> bool:
        return vectors.axis == self.depth_axis

    def locate(self, side: int, position: Position) -> tuple[Position, Expr | None]:
        """The operands' own position and, if only some have an element, whether this one does.

        The `side` is the rows' axis for the left side, the columns' for the right, or the depth's
        for the result.
        """
        return position, None

    def fetch(self, start: Expr) -> list[tuple[Expr, Expr]]:
        """This thread's share of a slice of both sides, and where it goes in the first buffer."""
        recipe, kernel, found = self.recipe, self.kernel, []
        sides = zip(self.shared, recipe.maths[:2], (recipe.left, recipe.right), strict=True)
        for axis, side, vectors in sides:
            by_depth = self.lies_along_depth(vectors)
            inner, outer = (recipe.slice_depth, self.size)[:: 1 if by_depth else -1]
            count = inner // vectors.lanes
            for step in range(0, outer, kernel.threads // count):
                within = (kernel.thread & count - 1) * vectors.lanes
                across = (kernel.thread >> count.bit_length() - 1) + step
                depth, place = (within, across) if by_depth else (across, within)
                position = moved(self.corner, axis, self.corner[axis] + place)
                position[self.depth_axis] = start + depth
                in_depth = start + depth < self.extent(self.depth_axis)
                located, exists = self.locate(axis, position)
                in_depth = in_depth if exists is None else in_depth & exists
                lanes = Lanes(vectors, in_depth & (position[axis] < self.extent(axis)))
                (value,) = self.operands.evaluate([side], located, lanes, {})
                is_read = side.operation == "operand"
                if not is_read or self.operands.patterns[side.attribute].dtype is not self.dtype:
                    value = where(in_depth, value, 0)  # Zero bytes need not decode to zero.
                address = advance(self.shared[axis], depth * self.line + place, self.dtype)
                if by_depth and vectors.lanes > 1:
                    lines = lane_numbers(vectors.lanes, kernel.index) * self.line
                    address = advance(address, lines, self.dtype)
                found.append((address, broadcast(value, vectors.lanes)))
        return found

    def multiply(self, tile: Tile, buffer: Expr) -> None:
        starts = {
            axis: advance(shared, buffer + self.first[axis], self.dtype)
            for axis, shared in self.shared.items()
        }
        for step in range(self.recipe.slice_depth):
            rows, columns = (
                [
                    self.kernel.load(
                        advance(start, step * self.line + at, self.dtype), self.dtype, self.lanes
                    )
                    for at in self.parts
                ]
                for start in starts.values()
            )
            scalars = [part(each, lane, 1) for each in rows for lane in range(self.lanes)]
            tile.step(scalars.__getitem__, columns.__getitem__)

    def place(self, axis: int, number: Expr) -> Expr:
        """Of the thread's `number`th row or column."""
        within = (number & -self.lanes) * self.recipe.side + (number & self.lanes - 1)
        return self.corner[axis] + self.first[axis] + within

    def finish_row(self, number: Expr | int, totals: list[Expr]) -> None:
        """The thread's `number`th row."""
        maths, vectors, visits = self.recipe.maths, self.recipe.result, []
        row = self.place(self.row_axis, lift(number, self.kernel.index))
        for at, total in zip(self.parts, totals, strict=True):
            for lane in range(0, self.lanes, vectors.lanes):
                column = self.corner[self.column_axis] + self.first[self.column_axis] + (at + lane)
                valid = (row < self.extent(self.row_axis)) & (
                    column < self.extent(self.column_axis)
                )
                position = moved(moved(self.corner, self.row_axis, row), self.column_axis, column)
                known = {maths.total: part(total, lane, vectors.lanes)}
                located, _ = self.locate(self.depth_axis, position)
                visits.append(Visit(located, Lanes(vectors, valid), known))
        self.operands.write_all(maths.writes, visits)

    def finish(self, totals: list[list[Expr]]) -> None:
        kernel = self.kernel
        if weigh(*(each.value for each in self.recipe.maths.writes)).operations <= _SHORT_EPILOGUE:
            for number, row in enumerate(totals):
                self.finish_row(number, row)
            return
        # Registers cannot be indexed, so the rows file past one copy of the epilogue.
        rows = [[kernel.variable(total) for total in row] for row in totals]
        with kernel.loop(0, len(rows), never_empty=True) as index:
            self.finish_row(index, [cell.get() for cell in rows[0]])
            for cells, following in itertools.pairwise(rows):
                for cell, replacement in zip(cells, following, strict=True):
                    cell.set(replacement.get())

    def generate(self) -> GroupKernel:
        kernel, recipe = self.kernel, self.recipe
        tile = Tile(kernel, self.dtype, self.lanes, recipe.cell, len(self.parts))
        for address, value in self.fetch(lift(0, kernel.index)):
            kernel.store(address, value)
        kernel.barrier()
        current = kernel.variable(0)
        depth = self.extent(self.depth_axis)
        with kernel.loop(0, depth, recipe.slice_depth, never_empty=True) as start:
            buffer, following = current.get(), self.fetch(start + recipe.slice_depth)
            self.multiply(tile, buffer)
            for address, value in following:
                kernel.store(advance(address, self.buffer - buffer, self.dtype), value)
            current.set(self.buffer - buffer)
            kernel.barrier()
        self.finish(tile.totals())
        return kernel


def _generate(recipe: ProductRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return TiledProduct(recipe, gpu, len(recipe.patterns[0].steps)).generate()


def product_nanoseconds(product: Product) -> float:
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    return 2 * product.matrices * rows * columns * depth / OPERATIONS_PER_NANOSECOND


def tiling(
    matrices: int, rows: int, columns: int, dtype: DType, setting: Setting
) -> tuple[int, int, int]:
    """The threads to a side of a group, the results to a side of a thread, and a slice's depth."""
    side = 16 if setting.threads >= 256 else 8

    def time(cell: int) -> float:
        """Waves of tiles, each of which multiplies and reads shared memory."""
        tiles = matrices * ceiling(rows, side * cell) * ceiling(columns, side * cell)
        return ceiling(tiles, setting.gpu.processors) * (cell * cell + 3 * cell)

    cell = min((8, 4, 2) if dtype.bits <= 32 else (4, 2), key=time)
    return side, cell, 8 if cell * dtype.bits > 128 else 16


def tiled_product(product: Product, setting: Setting) -> Launch:
    if product.rows.steps[0] == 1 and product.columns.extent > 1:
        product = product.transposed()  # Neighbouring threads write along the columns.
    stage, maths, axes = product.stage, product.maths, product.axes
    frame = Frame(stage.accesses, product.names, axes, product.offsets, stage.scalars, setting)
    rows, columns, depth = (axis.extent for axis in axes[-3:])
    row_axis, column_axis, depth_axis = range(len(axes) - 3, len(axes))
    side, cell, slice_depth = tiling(product.matrices, rows, columns, maths.total.dtype, setting)
    share = min(4, cell, cell * slice_depth // side)

    def vectors(expression: Expr, axis: int) -> Vectors:
        number = product.main_operand(expression)
        by_depth = 0 < product.depth.distance(number) < (axes[axis].distance(number) or 2)
        return frame.vectors(depth_axis if by_depth else axis, operand_names(expression), share)

    finished = [name for each in maths.writes for name in (each.name, *operand_names(each.value))]
    extents = [
        *(axis.extent for axis in product.batch),
        *(ceiling(each, side * cell) for each in (rows, columns)),
    ]
    groups = frame.count("tiles", extents)
    recipe = ProductRecipe(
        maths, frame.patterns, frame.is_long(groups), side, cell, slice_depth,
        vectors(maths.left, row_axis), vectors(maths.right, column_axis),
        frame.vectors(column_axis, finished, min(4, cell)),
    )  # fmt: skip
    detail = (
        f"{product.matrices} x ({rows} x {depth} by {depth} x {columns}), "
        f"tiles of {side * cell} x {side * cell}, {cell} x {cell} a thread"
    )
    time_taken = product_nanoseconds(product)
    return Launch("tiled_product", detail, _generate, recipe, frame.arguments, groups, time_taken)
