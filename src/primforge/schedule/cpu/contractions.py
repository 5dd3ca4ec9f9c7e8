"""The rules that fit the outer-product kernel to a problem: its tile, its blocks, what it stages.

Only the chunk of depth and the tile bear on the order of a sum, and they follow from the shape and
the layouts alone.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.core.dtypes import DType
from primforge.core.layout import Arrangement, Dimension
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import Packable, operand_names
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu import outer_product, sweeps
from primforge.schedule.cpu.costs import product_nanoseconds, vector_widths
from primforge.schedule.cpu.outer_product import OuterRecipe, Source
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.patterns import Pattern, describe_product, grid
from primforge.schedule.problem import weigh
from primforge.schedule.product import Product

_MAX_HEIGHT = 8
"""Each row of a tile needs a general register for its address."""
_SHORT_EPILOGUE = 8
_FEW_ROWS = 3


def _height(vectors: int, cpu: Capabilities) -> int:
    """The rows that leave registers for a line of the panel, a broadcast and perhaps a product."""
    spare = vectors + (1 if cpu.fuses_multiply_add else 2)
    return min(_MAX_HEIGHT if vectors != 4 else 6, (cpu.registers - spare) // vectors)


def _vectors(columns: int, accumulator: DType, cpu: Capabilities) -> int:
    """The width of tile that takes the least time, counting the padding of the last panel."""
    lanes = cpu.lanes(accumulator)

    def time(vectors: int) -> float:
        height = _height(vectors, cpu)
        # Each step has two ports for multiplying and two for loading. Ties go to fewer loads.
        cycles = max(height * vectors, height + vectors, 8) + 0.2 * (height + vectors)
        return ceiling(max(columns, 1), vectors * lanes) * cycles / height

    return min(range(cpu.registers // 8, 0, -1), key=time)


def packed_arrangement(shape: tuple[int, ...], role: Packable, cpu: Capabilities) -> Arrangement:
    """The layout in which the right side is read fastest, whatever the number of rows."""
    batch = [axis for axis in range(len(shape)) if axis != role.columns and axis not in role.depth]
    order, columns = (*batch, role.columns, *role.depth), shape[role.columns]
    lanes = cpu.lanes(role.accumulator)
    if 2 * columns <= lanes and math.prod(shape[axis] for axis in role.depth) >= 4 * lanes:
        return Arrangement(order)  # Panels would be mostly padding: leave it to dot products.
    return Arrangement(order, ((role.columns, lanes * _vectors(columns, role.accumulator, cpu)),))


def _is_plain(product: Product, side: Expr) -> bool:
    """Whether memory holds exactly the numbers to multiply."""
    return (
        side.operation == "operand" and product.stage.accesses[side.attribute].dtype is side.dtype
    )


def _panel_vectors(product: Product, cpu: Capabilities) -> int:
    """How many vectors wide the right side's panels are; 0 if it does not lie in panels."""
    number = product.main_operand(product.maths.right)
    step, lanes = product.columns.steps[number], cpu.lanes(product.maths.total.dtype)
    if not isinstance(step, Dimension) or len(step.blocks) > 1 or step.start:
        return 0
    ((width, stride),) = step.blocks
    in_line = product.depth.steps[number] == width or product.depth.extent == 1
    whole = (step.size + step.padding) % width == 0 and step.stride % width == 0
    fits = width % lanes == 0 and width // lanes <= cpu.registers // 8
    return width // lanes if stride == 1 and in_line and whole and fits else 0


def _oriented(product: Product, cpu: Capabilities) -> Product:
    """Vectors run along the columns, so exchange the sides if the rows would fill them better."""
    if _panel_vectors(product, cpu):
        return product
    lanes = cpu.lanes(product.maths.total.dtype)

    def time(candidate: Product) -> float:
        rows, columns, depth = (axis.extent for axis in candidate.axes[-3:])
        gathered = candidate.columns.steps[candidate.main_operand(candidate.maths.right)] != 1
        multiplying = rows * ceiling(columns, lanes) * depth / 2
        scattering = rows * columns * (candidate.columns.steps[0] != 1)
        return multiplying + scattering + gathered * columns * depth / 2

    other = product.transposed()
    return other if time(other) < 0.8 * time(product) else product


def _staging(
    side: Expr, patterns: tuple[Pattern, ...], rows: int, lanes: int, extent: int
) -> Source:
    across = [
        pattern
        for pattern in patterns
        if pattern.name in operand_names(side) and sweeps.lies_across(pattern, rows, lanes)
    ]
    if across and extent >= sweeps.transpose_height(across):
        return "staged by transposing"
    return "staged"


class _Blocks(NamedTuple):
    chunk: int
    """Of the depth."""
    block: int
    """Columns whose chunk stays in the second cache."""
    group: int
    """Columns of a task."""
    strips: int
    """Strips of a task."""


def _blocks(product: Product, recipe: OuterRecipe, strips: int, cpu: Capabilities) -> _Blocks:
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    dtype = product.maths.total.dtype
    size, height = dtype.bits // 8, max(recipe.heights)
    unit = math.lcm(recipe.vectors * cpu.lanes(dtype), 16)
    wanted = min(4 * cpu.cores, 1 + int(product_nanoseconds(product, cpu)) // 1500)
    wanted = ceiling(wanted, product.matrices)

    by_rows = product.columns.distance(product.main_operand(product.maths.right)) == 1
    if (
        strips <= 2
        and by_rows
        and not _panel_vectors(product, cpu)
        and not _fits_first_cache(product, cpu)
    ):
        # Used once or twice, the right side must be read as it lies: a few long rows at a time.
        block = even_block(columns, min(2048 // rows, ceiling(columns, cpu.cores)), unit)
        plain = recipe.left == recipe.right == "in place"
        return _Blocks(8 if plain else 16, block, block, strips)

    chunk = even_block(depth, cpu.level1_bytes // (8 * size), 16)
    if strips == 1 and recipe.right == "packed":
        chunk = depth
    block = max(unit, cpu.level2_bytes // 4 // (min(chunk, depth) * size) // unit * unit)
    block = min(block, round_up(512, unit))
    group = block * (1 if recipe.left == "in place" else max(1, 512 // block))
    per_task = even_block(strips, 256 // height)
    # Cut columns first, so that no two threads read or stage the same part of the right side.
    pieces = ceiling(wanted, ceiling(strips, per_task))
    if ceiling(columns, group) < pieces:
        group = even_block(columns, max(ceiling(columns, pieces), min(block, 64)), unit)
    else:
        group = even_block(columns, group, unit)
    enough = wanted if recipe.right in ("packed", "in place") else min(wanted, cpu.cores)
    per_task = min(per_task, ceiling(strips, ceiling(enough, ceiling(columns, group))))
    return _Blocks(chunk, even_block(group, block, unit), group, per_task)


def _fits_first_cache(product: Product, cpu: Capabilities) -> bool:
    """Whether the right side does, gaps between its rows included."""
    line = max(
        product.depth.distance(product.main_operand(product.maths.right)), product.columns.extent
    )
    return product.maths.total.dtype.bytes_for(product.depth.extent * line) <= cpu.level1_bytes


def _launch(name: str, product: Product, cpu: Capabilities, in_place: bool) -> Launch:
    maths, dtype = product.maths, product.maths.total.dtype
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    row_axis, column_axis, depth_axis = range(len(product.batch), len(product.batch) + 3)
    description = describe_product(product)
    patterns, arguments, lanes = description.patterns, description.arguments, cpu.lanes(dtype)

    panels = _panel_vectors(product, cpu)
    vectors = panels or _vectors(columns, dtype, cpu)
    if not panels and rows <= _FEW_ROWS and columns >= 16 * lanes:
        vectors = 4
    tallest = _height(vectors, cpu)
    shortest = min(_FEW_ROWS + 1, (tallest + 1) // 2)
    heights = range(_FEW_ROWS, 0, -1) if rows <= _FEW_ROWS else range(tallest, shortest - 1, -1)
    heights = heights[max(0, heights[0] - tallest) :]
    strips = ceiling(rows, heights[0])
    if rows // strips < heights[-1]:
        heights = range(tallest, 0, -1)

    right = _staging(maths.right, patterns, depth_axis, column_axis, depth)
    if in_place:
        right = "packed" if panels else "in place"
    left = _staging(maths.left, patterns, row_axis, depth_axis, rows)
    along, down = (
        axis.steps[product.main_operand(maths.left)] for axis in (product.depth, product.rows)
    )
    if _is_plain(product, maths.left) and isinstance(along, int) and isinstance(down, int):
        # With a long stride, each step of the depth would touch a new line or page.
        near = abs(along) * dtype.bytes_for(depth) <= cpu.level1_bytes
        if abs(along) <= 2 or near or columns <= vectors * lanes:
            left = "in place"

    values = [write.value for write in maths.writes]
    used = {name for value in values for name in operand_names(value)} | {
        w.name for w in maths.writes
    }
    epilogue = [pattern for pattern in patterns if pattern.name in used]
    short = weigh(*values).operations <= _SHORT_EPILOGUE and all(
        pattern.steps[column_axis] in ("unit", "zero") and pattern.dtype is dtype
        for pattern in epilogue
    )
    widths = vector_widths(cpu, values, epilogue, column_axis)
    # With narrow vectors the code generator runs ahead with the loads of later steps, and spills.
    unroll = 4 if cpu.vector_bytes > 16 else 2 if rows <= _FEW_ROWS else 1
    unroll = unroll if dtype.is_float and (cpu.fuses_multiply_add or vectors < 4) else 1
    # The strips must fetch every line between them: gaps would also mislead the hardware's
    # prefetcher, which serves a lone strip best.
    lines = ceiling(unroll * vectors * cpu.vector_bytes, CACHE_LINE)
    prefetches = ceiling(lines, 2 if strips < 4 else 4) if right == "packed" and strips > 1 else 0
    recipe = OuterRecipe(
        maths,
        patterns,
        tuple(heights),
        vectors,
        left,
        right,
        unroll,
        prefetches,
        short,
        widths[-1:] if short else widths,
    )
    blocks = _blocks(product, recipe, strips, cpu)

    chunk, task_rows = min(blocks.chunk, depth), blocks.strips * heights[0]
    # A line more than a power of two keeps the rows of a tile out of each other's cache sets.
    partial_line, left_line = blocks.group + 16, round_up(chunk, 16) + 16
    panel_depth = chunk + 1
    partial_bytes = dtype.bytes_for((task_rows if chunk < depth else heights[0]) * partial_line)
    left_bytes = dtype.bytes_for(task_rows * left_line) * (left != "in place")
    right_bytes = dtype.bytes_for((blocks.block + vectors * lanes + 16) * panel_depth)
    step = product.columns.steps[product.main_operand(maths.right)]
    arguments.update({
        ("block", column_axis): blocks.group,
        "block": blocks.block,
        "chunk": blocks.chunk,
        "strips": strips,
        "strips_per_block": blocks.strips,
        "height": rows // strips,
        "taller": rows % strips,
        "partial_area": 0,
        "partial_line": partial_line,
        "strip_line": partial_line * (chunk < depth),
        "left_area": partial_bytes,
        "left_line": left_line,
        "right_area": partial_bytes + left_bytes,
        "panel_depth": panel_depth,
        "packed_depth": step.stride // (vectors * lanes) if isinstance(step, Dimension) else 0,
        "prefetch_pace": ceiling(vectors * cpu.vector_bytes, blocks.strips),
    })  # fmt: skip
    batch = [axis.extent for axis in product.batch]
    return Launch(
        name,
        f"{product.matrices} x ({rows} x {depth} by {depth} x {columns}), "
        f"tiles of {heights[0]} x {vectors * lanes}, blocks of {chunk} x {blocks.block}, "
        f"left side {left}, right side {right}",
        outer_product.generate,
        recipe,
        arguments,
        grid(arguments, [*batch, ceiling(columns, blocks.group), ceiling(strips, blocks.strips)]),
        product_nanoseconds(product, cpu),
        partial_bytes + left_bytes + right_bytes * (right != "packed"),
        description.shares_bytes([write.name for write in maths.writes]),
    )


def packed_product(product: Product, cpu: Capabilities) -> Launch | Declined:
    """The right side lies in panels already, so the tile reads it where it is."""
    if not _is_plain(product, product.maths.right):
        return Declined("the right side must be decoded")
    if not _panel_vectors(product, cpu):
        return Declined("the right side is not packed in panels")
    return _launch("packed_product", product, cpu, in_place=True)


def direct_product(product: Product, cpu: Capabilities) -> Launch | Declined:
    """A right side that is small, or is used only once or twice, does not pay for its staging."""
    product = _oriented(product, cpu)
    number = product.main_operand(product.maths.right)
    if not _is_plain(product, product.maths.right):
        return Declined("the right side must be decoded")
    if product.columns.steps[number] != 1 or not isinstance(product.depth.steps[number], int):
        return Declined("the right side's rows are not contiguous")
    if product.rows.extent > 12 and not _fits_first_cache(product, cpu):
        return Declined("the right side is large and used often, so staging it pays")
    return _launch("direct_product", product, cpu, in_place=True)


def general_product(product: Product, cpu: Capabilities) -> Launch:
    """Any types and layouts: the right side is decoded into panels, a block at a time."""
    return _launch("staged_product", _oriented(product, cpu), cpu, in_place=False)
