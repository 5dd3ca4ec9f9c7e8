"""A map whose source is contiguous along another axis than its result.

A group reads a tile down its rows into shared memory, and writes it along its columns, so that both
sides are coalesced. The maths runs on the way out.
"""

from __future__ import annotations

from typing import NamedTuple

from primforge.core.dtypes import U32
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import GroupKernel, advance, lane_numbers
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import Write, operand
from primforge.maths.conversions import storage_type, value_type
from primforge.schedule.blocks import ceiling, round_up
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem

_ELEMENTS_PER_THREAD = 16
_SHORTEST_SIDE = 8


class TransposeRecipe(NamedTuple):
    """The last two loops are the rows and the columns."""

    writes: tuple[Write, ...]
    patterns: tuple[Pattern, ...]
    threads: int
    long: bool
    source: str
    tile: tuple[int, int]
    down: Vectors
    along: Vectors


def _generate(recipe: TransposeRecipe, gpu: GpuCapabilities) -> GroupKernel:
    kernel = group_kernel("transposing_map", recipe.threads, recipe.long)
    operands, source, (height, width) = (
        Operands(kernel, gpu, recipe.patterns),
        recipe.source,
        recipe.tile,
    )
    rank, dtype = len(recipe.patterns[0].steps), operands.patterns[source].dtype
    *outer, tile_row, tile_column = unflatten(kernel, "tiles", kernel.group, rank)
    rows, columns = (kernel.argument(("extent", axis)) for axis in (rank - 2, rank - 1))
    # A word for each element, and an odd number to a line, spread either direction over the banks.
    stored = storage_type(dtype)
    word, line = stored if stored.bits >= 32 else U32, width + 1
    shared = kernel.share(word.bytes_for(height * line))

    def sweep(vectors: Vectors) -> list[tuple[Position, Lanes, Expr]]:
        """Each of a thread's vectors: its position, and its lanes' places in shared memory."""
        is_down, lanes = vectors.axis == rank - 2, vectors.lanes
        side = (height if is_down else width) // lanes
        inner = (kernel.thread & side - 1) * lanes
        first = kernel.thread >> side.bit_length() - 1
        corner = advance(shared, inner * line + first if is_down else first * line + inner, word)
        places = advance(corner, lane_numbers(lanes, kernel.index) * (line if is_down else 1), word)
        found: list[tuple[Position, Lanes, Expr]] = []
        for step in range(0, width if is_down else height, recipe.threads // side):
            row, column = (inner, first + step) if is_down else (first + step, inner)
            row, column = tile_row * height + row, tile_column * width + column
            span = Lanes(vectors, (row < rows) & (column < columns))
            place = advance(places, step * (1 if is_down else line), word)
            found.append(([*outer, row, column], span, place))
        return found

    loaded = [
        (at, operands.load(source, position, span)) for position, span, at in sweep(recipe.down)
    ]
    for at, value in loaded:
        kernel.store(at, value.cast(word))
    kernel.barrier()
    leaf, visits = operand(source, value_type(dtype)), []
    for position, span, at in sweep(recipe.along):
        value = kernel.load(at, word, at.lanes).cast(stored)
        visits.append(Visit(position, span, {leaf: operands.decode(source, value)}))
    operands.write_all(recipe.writes, visits)
    return kernel


def transposing_map(problem: Problem, setting: Setting) -> Launch | Declined:
    stage, names = problem.stage, problem.names
    if len(problem.nest.axes) < 2 or problem.nest.axes[-1].steps[0] != 1:
        return Declined("the result has no contiguous rows")
    *others, columns = problem.nest.axes
    pairs = [
        (name, axis)
        for number, name in enumerate(names)
        for axis in others
        if axis.steps[number] == 1 and columns.distance(number) > 1
        if name not in [write.name for write in stage.maths.writes]
        if name not in stage.maths.loaded()
    ]
    if not pairs:
        return Declined("no operand is contiguous along another axis than the result")
    source, rows = pairs[0]
    if min(rows.extent, columns.extent) < _SHORTEST_SIDE or setting.threads < 64:
        return Declined("a tile would be mostly empty")
    axes = [*(axis for axis in others if axis is not rows), rows, columns]
    frame = Frame(stage.accesses, names, axes, problem.nest.offsets, stage.scalars, setting)
    area = setting.threads * _ELEMENTS_PER_THREAD // (2 if frame.bits(source) > 32 else 1)
    down = frame.vectors(len(axes) - 2, [source], 8)
    along = frame.vectors(len(axes) - 1, [name for name in names if name != source], 8)
    if any(
        frame.bits(each.name) < 8 and each.name not in along.aligned for each in stage.maths.writes
    ):
        return Declined("threads would share the bytes of a 4-bit result")

    # An unaligned row of the result ends in the middle of a sector, which memory must first read.
    ends = 1 if along.lanes > 1 else 4

    def cost(tile: tuple[int, int]) -> float:
        """The threads that it takes, and a little for each line that is begun."""
        padded = round_up(rows.extent, tile[0]) * round_up(columns.extent, tile[1])
        lines = 1 / (tile[0] * frame.bits(source)) + ends / (tile[1] * frame.bits(names[0]))
        return padded * (1 + 256 * lines)

    heights = [side for side in (16, 32, 64, 128, 256) if 16 <= area // side <= setting.threads]
    tile = min(((side, area // side) for side in heights if side <= setting.threads), key=cost)
    extents = [axis.extent for axis in axes]
    groups = frame.count("tiles", [*extents[:-2], *map(ceiling, extents[-2:], tile)])
    recipe = TransposeRecipe(
        stage.maths.writes, frame.patterns, setting.threads, frame.is_long(groups),
        source, tile, down, along,
    )  # fmt: skip
    detail = f"loops {tuple(extents)}, tiles of {tile}, {down.lanes} and {along.lanes} lanes"
    return Launch(
        "transposing_map", detail, _generate, recipe, frame.arguments, groups, frame.nanoseconds()
    )
