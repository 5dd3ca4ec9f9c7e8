"""A few rows against a matrix whose depth is contiguous: vectors run along the depth.

Nothing is staged, since each element of the matrix is used only a few times.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

from primforge.core.dtypes import U32
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, constant, lesser, walk
from primforge.ir.kernel import Kernel, advance, reinterpret
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import ContractionMaths
from primforge.schedule.blocks import ceiling, even_block
from primforge.schedule.cpu.costs import product_nanoseconds
from primforge.schedule.cpu.narrowing import COLUMN_SUM, ROW_SUM, as_operand, narrowed, ones
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.vectors import ZERO, Span, block_range, reduce_each, spans, tasks
from primforge.schedule.multiply import Tile
from primforge.schedule.patterns import Pattern, describe_product, grid
from primforge.schedule.product import Product

_COLUMNS = 4
_MAX_ROWS = 12
_TASK_PRODUCTS = 1 << 15


class DotRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    height: int
    dot: DotProduct | None


def _needs(maths: ContractionMaths, sums: Expr) -> bool:
    return sums in set(walk(write.value for write in maths.writes))


def _generate(recipe: DotRecipe, cpu: Capabilities) -> Kernel:
    kernel, maths, height = Kernel("dot_product"), recipe.maths, recipe.height
    operands = Operands(kernel, cpu, recipe.patterns)
    dtype = maths.total.dtype
    lanes = cpu.lanes(dtype)
    row_axis, column_axis, depth_axis = range(len(recipe.patterns[0].steps))[-3:]
    rows, depth = kernel.argument(("extent", row_axis)), kernel.argument(("extent", depth_axis))
    dot, sums_columns = recipe.dot, _needs(maths, COLUMN_SUM)
    along = lanes * (dot.steps if dot else 1)
    parking = kernel.allocate((height + sums_columns) * lanes * cpu.vector_bytes)

    def parked(row: int, column: Expr) -> Expr:
        return advance(parking, (column + row * lanes) * lanes, dtype)

    def multiply(top: Expr, column: Expr, count: Expr) -> None:
        """Rows and columns past the end repeat the last one, which spares a kernel for tails."""
        width = min(_COLUMNS, lanes)
        lefts = [kernel.let(lesser(top + row, rows - 1)) for row in range(height)]
        with kernel.loop(0, count, width, never_empty=True) as first:
            rights = [kernel.let(column + lesser(first + n, count - 1)) for n in range(width)]
            copies = 2 if height == 1 else 1
            tile = Tile(kernel, dtype, lanes, height + sums_columns, width, copies, dot)
            widths = [2 * along, along] if height == 1 else [along]
            for index, whole in spans(kernel, depth_axis, ZERO, depth, widths):
                span = whole._replace(lanes=along)
                for at in (index + lane for lane in range(0, whole.lanes, along)):
                    step(tile, lefts, rights, at, span)
            for row, totals in enumerate(tile.totals()):
                for number, total in enumerate(totals):
                    kernel.store(parked(row, first + number), total)

    def step(tile: Tile, lefts: list[Expr], rights: list[Expr], index: Expr, span: Span) -> None:
        def read(side: Expr, row: Expr, column: Expr) -> Expr:
            (value,) = operands.evaluate([side], [*batch, row, column, index], span, {})
            value = as_operand(value, dot, may_round=False) if dot else value
            value = span.fill(value, constant(0, value.dtype))
            return reinterpret(value, U32) if dot else value

        tile.step(
            lambda row: (
                read(maths.left, lefts[row], ZERO) if row < height else ones(along // lanes)
            ),
            lambda number: read(maths.right, ZERO, rights[number]),
        )

    def totals(row: Expr, count: Expr) -> Expr:
        places = [parked(0, row * lanes + lesser(count - 1, n)) for n in range(lanes)]
        return kernel.let(
            reduce_each([kernel.load(at, dtype, lanes) for at in places], operator.add)
        )

    with tasks(kernel, row_axis + 1) as (*batch, block):
        first, stop = block_range(kernel, column_axis, block)
        with (
            kernel.loop(first, stop, lanes, never_empty=True) as column,
            kernel.loop(0, rows, height, never_empty=True) as top,
        ):
            count = kernel.let(lesser(stop - column, lanes))
            multiply(top, column, count)
            known = {COLUMN_SUM: totals(ZERO + height, count)} if sums_columns else {}
            with kernel.loop(0, lesser(rows - top, height), never_empty=True) as row:
                position, known[maths.total] = [*batch, top + row, column, ZERO], totals(row, count)
                with kernel.when(count == lanes):
                    operands.write(maths.writes, position, Span(column_axis, lanes), known)
                with kernel.otherwise():
                    operands.write(maths.writes, position, Span(column_axis, lanes, count), known)
    return kernel


def dot_product(product: Product, cpu: Capabilities) -> Launch | Declined:
    if product.columns.extent < product.rows.extent:
        product = product.transposed()
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    lanes = cpu.lanes(product.maths.total.dtype)
    if rows > _MAX_ROWS:
        return Declined(f"rows and columns both number more than {_MAX_ROWS}")
    sides = product.maths.left, product.maths.right
    if any(product.depth.steps[product.main_operand(side)] != 1 for side in sides):
        return Declined("the depth is not contiguous on both sides")
    if depth < lanes * (rows + 1) // 2:
        return Declined("the depth is too short to pay for summing the lanes")
    narrow = narrowed(product, cpu)
    if narrow.dot and not narrow.maths.may_round and not _needs(narrow.maths, ROW_SUM):
        product = narrow
    description = describe_product(product)
    is_fused = product.dot.accumulates if product.dot else cpu.fuses_multiply_add
    tallest = (cpu.registers - (1 if is_fused else 2)) // (_COLUMNS + 1)
    height = even_block(rows, max(1, tallest - _needs(product.maths, COLUMN_SUM)))
    block = even_block(columns, _TASK_PRODUCTS // (rows * depth), 16)
    arguments = description.arguments
    arguments["block", len(product.batch) + 1] = block
    return Launch(
        "dot_product",
        f"{product.matrices} x ({rows} x {depth} by {depth} x {columns}), "
        f"tiles of {height} x {_COLUMNS}{f' by {product.dot.instruction}' if product.dot else ''}",
        _generate,
        DotRecipe(product.maths, description.patterns, height, product.dot),
        arguments,
        grid(arguments, [*(axis.extent for axis in product.batch), ceiling(columns, block)]),
        product_nanoseconds(product, cpu),
        serial=description.shares_bytes([write.name for write in product.maths.writes]),
    )
