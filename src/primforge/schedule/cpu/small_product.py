"""Matrices so small that blocks, panels and staging would cost more than their products do.

The tile is one vector wide. It reads both sides where they lie, and its rows go straight through
the epilogue.
"""

from __future__ import annotations

from typing import NamedTuple

from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, lesser
from primforge.ir.kernel import Kernel, advance
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import ContractionMaths
from primforge.schedule.cpu.costs import product_nanoseconds
from primforge.schedule.cpu.operands import SINGLE, Operands
from primforge.schedule.cpu.vectors import ZERO, Span, spans, tasks
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern, describe_product, grid
from primforge.schedule.product import Product

_LARGEST_SIDE = 32
_MOST_PRODUCTS = 1 << 13


class SmallRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    height: int
    lanes: int


def _generate(recipe: SmallRecipe, cpu: Capabilities) -> Kernel:
    kernel, (maths, patterns, height, lanes) = Kernel("small_product"), recipe
    operands, dtype = Operands(kernel, cpu, patterns), maths.total.dtype
    axes = range(len(patterns[0].steps))[-3:]
    rows, columns, depth = (kernel.argument(("extent", axis)) for axis in axes)
    parking = kernel.allocate(dtype.bytes_for(height * lanes))

    def multiply(batch: Position, top: Expr, column: Expr, span: Span) -> list[list[Expr]]:
        """Rows past the end repeat the last one, which spares a tile for each height."""
        lefts = [kernel.let(lesser(top + row, rows - 1)) for row in range(height)]
        tile = Tile(kernel, dtype, lanes, height, 1)
        with kernel.loop(0, depth, never_empty=True) as index:

            def read(side: Expr, row: Expr, span: Span) -> Expr:
                return operands.evaluate([side], [*batch, row, column, index], span, {})[0]

            tile.step(
                lambda row: read(maths.left, lefts[row], SINGLE),
                lambda _: read(maths.right, ZERO, span),
            )
        return tile.totals()

    with tasks(kernel, axes[0] + 1) as (*batch, _):
        for column, span in spans(kernel, axes[1], ZERO, columns, [lanes]):
            with kernel.loop(0, rows, height, never_empty=True) as top:
                for number, (total,) in enumerate(multiply(batch, top, column, span)):
                    kernel.store(advance(parking, number * lanes, dtype), total)
                with kernel.loop(0, lesser(rows - top, height), never_empty=True) as row:
                    total = kernel.load(advance(parking, row * lanes, dtype), dtype, lanes)
                    position = [*batch, top + row, column, ZERO]
                    operands.write(maths.writes, position, span, {maths.total: total})
    return kernel


def small_product(product: Product, cpu: Capabilities) -> Launch | Declined:
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    if product.stage.packing:
        return Declined("the right side is expanded into panels")
    if max(rows, columns, depth) > _LARGEST_SIDE or rows * columns * depth > _MOST_PRODUCTS:
        return Declined("the matrices are not small")
    lanes = min(cpu.lanes(product.maths.total.dtype), max(4, 1 << (columns - 1).bit_length()))
    gathers = product.columns.steps[product.main_operand(product.maths.right)] != 1
    if columns > 8 and (gathers or columns % lanes == 0):
        return Declined("the columns fill a wider tile")
    height = 4 if rows <= 4 or 8 < rows <= 12 else 8
    description = describe_product(product)
    arguments = description.arguments
    return Launch(
        "small_product",
        f"{product.matrices} x ({rows} x {depth} by {depth} x {columns}), "
        f"tiles of {height} x {lanes}",
        _generate,
        SmallRecipe(product.maths, description.patterns, height, lanes),
        arguments,
        grid(arguments, [*(axis.extent for axis in product.batch), 1]),
        product_nanoseconds(product, cpu) * 2,
        serial=description.shares_bytes([write.name for write in product.maths.writes]),
    )
