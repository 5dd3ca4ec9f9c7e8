"""The outer-product kernel with a matrix unit for its tile. Its blocks and staging are the same."""

from __future__ import annotations

from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, lesser, where
from primforge.ir.kernel import Kernel, integer
from primforge.ir.stage import operand_names
from primforge.schedule.cpu.matrix_unit import Lines, MatrixUnit, Stretch
from primforge.schedule.cpu.outer_product import OuterProduct
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO
from primforge.schedule.cpu.workspace import OuterRecipe


class _Generator(OuterProduct):
    def __init__(self, recipe: OuterRecipe, cpu: Capabilities) -> None:
        super().__init__(recipe, cpu)
        assert self.dot is not None
        self.unit = MatrixUnit(self.kernel, self.dot, recipe.vectors, cpu)
        self.size, self.panel, self.height = self.staged_type.bits // 8, ZERO, ZERO

    def partial(self, top: Expr, row: Expr, column: Expr) -> Expr:
        """A tile's sums lie together. With a single chunk, every tile uses the same place."""
        line = self.kernel.argument("strip_line")
        tile = (top - self.rows.first) * line + (self.panel - self.group.first) * self.height
        within = row * self.width + (column - self.panel)
        return self.area("partial_area", where(line > 0, tile, 0) + within, self.dtype)

    def left_lines(self, top: Expr) -> Lines:
        stride = self.kernel.argument("left_line")
        if self.recipe.left == "in place":
            (name,) = operand_names(self.maths.left)
            stride = integer(self.operands.stride(name, self.row_axis))
        return Lines(self.left_row(top)(ZERO), stride * self.size)

    def multiply_strip(self, rows: Range, number: Expr, ragged: Expr) -> None:
        kernel, chunk, line = self.kernel, self.chunk, integer(4 * self.width)
        self.height = kernel.let(rows.stop - rows.first)
        self.unit.configure(self.height)
        left, length = self.left_lines(rows.first), (chunk.stop - chunk.first) * self.size
        with kernel.loop(*self.block[1:], self.width, never_empty=True, is_short=True) as column:
            self.panel, prefetch = column, self.prefetcher(column, number)
            right = Lines(kernel.let(self.right_panel(column, ragged)[0]), line)
            self.unit.multiply(
                lambda: [Stretch(left, right, length)],
                Lines(kernel.let(self.partial(rows.first, ZERO, column)), line),
                chunk.first > 0,
                lambda at: prefetch(at >> self.size - 1),
            )
            # A panel at a time, so that the vector units finish one while the next is multiplied.
            with kernel.when(self.is_last_chunk()):
                edge = kernel.let(lesser(column + self.width, self.block.stop))
                self.finish(rows, Range(self.column_axis, column, edge))


def generate(recipe: OuterRecipe, cpu: Capabilities) -> Kernel:
    generator = _Generator(recipe, cpu)
    kernel = generator.generate()
    generator.unit.release()
    return kernel
