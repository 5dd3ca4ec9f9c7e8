"""Convolutions with a matrix unit for their tile.

The unit loads rows that lie at even steps, so a strip's pixels are first gathered, one chunk of the
depth at a time. Its sums then go through the usual epilogue, a pixel at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from primforge.core.dtypes import U8
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import Kernel, advance, integer
from primforge.schedule.cpu.matrix_unit import LINE_BYTES, Lines, MatrixUnit, Stretch
from primforge.schedule.cpu.vectors import ZERO, load_span, spans
from primforge.schedule.cpu.window_product import WindowProducts
from primforge.schedule.cpu.window_strips import Strip, WindowRecipe


class _Generator(WindowProducts):
    def __init__(self, recipe: WindowRecipe, cpu: Capabilities) -> None:
        super().__init__(recipe, cpu)
        assert self.dot is not None
        self.unit = MatrixUnit(self.kernel, self.dot, recipe.vectors, cpu)
        self.size = self.source_type.bits // 8

    def placed_runs(self) -> Iterator[tuple[Lines, Expr, Expr, Expr]]:
        """Where each is gathered, its offsets into both sides, and its length in bytes."""
        gathered = Lines(self.area("gathered", 0, U8), self.argument("gathered_line"))
        place = self.kernel.variable(0)
        for source, weights, length in self.runs():
            at = place.get()
            yield gathered.moved(0, at), source, weights, length * self.size
            place.set(at + (length * self.size + (LINE_BYTES - 1) & -LINE_BYTES))

    def gather(self, top: Expr, rows: Expr) -> None:
        kernel = self.kernel
        for lines, source, _, length in self.placed_runs():
            with kernel.loop(0, rows, never_empty=True, is_short=True) as row:
                start = kernel.let(advance(self.row_start(top + row), source, self.source_type))
                line = kernel.let(lines.moved(row).start)
                for at, span in spans(kernel, 0, ZERO, length, [LINE_BYTES]):
                    piece = load_span(kernel, self.cpu, advance(start, at), U8, span)
                    kernel.store(advance(line, at), piece)

    def stretches(self, panel: Expr) -> Iterator[Stretch]:
        for left, _, weights, length in self.placed_runs():
            right = Lines(advance(panel, weights, self.weights_type), integer(4 * self.width))
            yield Stretch(left, right, length)

    def products(self, column: Expr) -> Lines:
        offset = (column - self.block.first) * self.recipe.height
        return Lines(self.area("products", offset, self.summed), integer(4 * self.width))

    def multiply_strip(self, strip: Strip, top: Expr) -> None:
        kernel = self.kernel
        self.gather(top, strip.rows)
        self.unit.configure(strip.rows)
        with kernel.loop(*self.block[1:], self.width, never_empty=True, is_short=True) as column:
            stretches = functools.partial(self.stretches, kernel.let(self.panel(column)))
            self.unit.multiply(stretches, self.products(column), ZERO != 0)
        with kernel.loop(0, strip.rows, never_empty=True, is_short=True) as row:

            def totals(column: Expr) -> list[list[Expr]]:
                line = self.products(column).moved(row).start
                places = range(0, 4 * self.width, LINE_BYTES)
                return [[kernel.load(advance(line, at), self.summed, self.lanes) for at in places]]

            pixel = Strip(integer(1), strip.slot + row, lambda _: strip.index_of(row))
            self.pass_over_block(pixel, totals)
            self.finish_strip(pixel)


def generate(recipe: WindowRecipe, cpu: Capabilities) -> Kernel:
    generator = _Generator(recipe, cpu)
    kernel = generator.generate()
    generator.unit.release()
    return kernel
