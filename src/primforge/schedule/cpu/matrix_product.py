"""The outer-product kernel with a matrix unit for its tile. Its blocks and staging are the same."""

from __future__ import annotations

from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, where
from primforge.ir.kernel import Kernel, integer
from primforge.ir.stage import operand_names
from primforge.schedule.cpu import matrix_unit
from primforge.schedule.cpu.matrix_unit import HEIGHT, LINE_BYTES, WIDTH, Backlog, Lines, Stretch
from primforge.schedule.cpu.outer_product import OuterProduct
from primforge.schedule.cpu.prefetching import ask_for_the_epilogue
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO
from primforge.schedule.cpu.workspace import OuterRecipe


class _Generator(OuterProduct):
    def __init__(self, recipe: OuterRecipe, cpu: Capabilities) -> None:
        super().__init__(recipe, cpu)
        assert self.dot is not None
        self.unit = matrix_unit.MatrixUnit(self.kernel, self.dot, integer(LINE_BYTES), cpu)
        self.size = self.staged_type.bits // 8

    def left_lines(self, top: Expr) -> Lines:
        stride = self.kernel.argument("left_line")
        if self.recipe.left == "in place":
            (name,) = operand_names(self.maths.left)
            stride = integer(self.operands.stride(name, self.row_axis))
        return Lines(self.left_row(top)(ZERO), stride * self.size)

    def waiting(self, rows: Range, columns: Range) -> Lines:
        """Where a tile's sums lie between chunks: together."""
        strip = (rows.first - self.rows.first) * self.kernel.argument("strip_line")
        tile = (columns.first - self.group.first) * (rows.stop - rows.first)
        line = where(columns.stop - columns.first > matrix_unit.LINES, integer(2), 1) * LINE_BYTES
        return Lines(self.area("partial_area", strip + tile, self.dtype), line)

    def multiply_strips(self, first: Expr, stop: Expr, ragged: Expr) -> None:
        kernel, backlog = self.kernel, Backlog(self.kernel, self.finish_rows)
        length = kernel.let((self.chunk.stop - self.chunk.first) * self.size)
        share = kernel.let((HEIGHT * LINE_BYTES + length - 1) // length)
        self.unit.begin()
        with kernel.loop(first, stop, never_empty=True, is_short=True) as strip:
            rows = Range(self.row_axis, *map(kernel.let, (self.top(strip), self.top(strip + 1))))
            self.unit.configure(kernel.let(rows.stop - rows.first))
            left = self.left_lines(rows.first)
            for panel, columns in matrix_unit.tiles_of(kernel, self.block, self.width):
                right = Lines(self.right_panel(panel, ragged)[0], integer(4 * self.width))
                right = right.moved(0, 4 * (columns.first - panel))
                prefetch, waiting = (
                    self.prefetcher(panel, strip - first),
                    self.waiting(rows, columns),
                )
                before = where(columns.first > panel, length, 0)
                self.unit.start(columns.stop - columns.first, waiting, self.chunk.first > 0)
                for at in self.unit.steps(Stretch(left, right, length)):
                    prefetch((before + at) >> (self.width > WIDTH) + self.size - 1)
                    backlog.work(share)
                with kernel.when(self.is_last_chunk()):
                    self.unit.store(self.unit.finished)
                    backlog.add(rows, rows.first, columns)
                with kernel.otherwise():
                    self.unit.store(waiting)
        backlog.work()

    def finish_rows(self, rows: Range, top: Expr, first: Expr, stop: Expr) -> None:
        kernel, operands, recipe = self.kernel, self.operands, self.recipe
        columns = Range(self.column_axis, first, stop)
        down, beside = matrix_unit.next_tile(self.block, stop)
        ask_for_the_epilogue(
            operands,
            recipe.in_rows,
            ZERO == 0,
            rows,
            lambda row: self.at(row + down, beside, ZERO),
            WIDTH,
        )
        for pieces in matrix_unit.pieces_of(kernel, columns, recipe.epilogue_widths, self.width):
            steady = [
                operands.hoist(self.values, self.at(top, column, ZERO), [self.row_axis], span)
                for column, span in pieces
            ]
            with kernel.loop(*rows[1:], never_empty=True, is_short=True) as row:
                for (column, span), known in zip(pieces, steady, strict=True):
                    address = self.unit.finished.moved(row - top, 4 * (column - first)).start
                    sums = self.sums(kernel.load(address, self.dtype, span.lanes), row, column)
                    position = self.at(row, column, ZERO)
                    operands.write(self.maths.writes, position, span, {**known, **sums})


def generate(recipe: OuterRecipe, cpu: Capabilities) -> Kernel:
    generator = _Generator(recipe, cpu)
    kernel = generator.generate()
    generator.unit.release()
    return kernel
