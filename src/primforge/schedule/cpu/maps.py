"""Folds that reduce nothing: element-wise work and reorders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primforge.core.dtypes import INDEX
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import Kernel, broadcast
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import Write, loads_in, operand_names
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.costs import fold_nanoseconds, vector_widths
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO, Span, block_range, spans, tasks
from primforge.schedule.nest import Axis, idle_axis
from primforge.schedule.operands import moved
from primforge.schedule.patterns import Description, Pattern, describe, grid
from primforge.schedule.problem import Problem, weigh

_TASK_ELEMENTS = 4096
_MAX_CHANNELS = 4
_BLOCK_SIZES = (4, 8, 16)


class MapRecipe(NamedTuple):
    """The last three loops are planes, rows and columns. Vectors run along the columns."""

    writes: tuple[Write, ...]
    patterns: tuple[Pattern, ...]
    widths: tuple[int, ...]
    transposes: bool = False
    channels: int = 0
    """If not 0, the number of rows: so few that each has its own code."""
    interleaved: tuple[str, ...] = ()
    """The operands that hold those rows side by side, as an image holds red, green and blue."""
    one_vector: bool = False
    """Each row is exactly one vector, as the block of a blocked layout is."""


def _generate(recipe: MapRecipe, cpu: Capabilities) -> Kernel:
    kernel = Kernel("map")
    operands = Operands(kernel, cpu, recipe.patterns)
    rank = len(recipe.patterns[0].steps)
    values = [write.value for write in recipe.writes]
    with tasks(kernel, rank) as place:
        planes, rows, columns = (
            Range(axis, *block_range(kernel, axis, place[axis])) for axis in range(rank - 3, rank)
        )
        with kernel.loop(planes.first, planes.stop, never_empty=True) as plane:
            position = moved(place, planes.axis, plane)
            if recipe.channels:
                _sweep_channels(operands, recipe, position, columns)
            elif recipe.one_vector:
                corner, span = (
                    moved(position, columns.axis, ZERO),
                    Span(columns.axis, recipe.widths[0]),
                )
                known = operands.hoist(values, corner, [rows.axis], span)
                with kernel.loop(rows.first, rows.stop, never_empty=True) as row:
                    operands.write(recipe.writes, moved(corner, rows.axis, row), span, known)
            else:
                sweep = sweeps.through_transpose if recipe.transposes else sweeps.along_rows
                for visit in sweep(operands, values, position, rows, columns, recipe.widths):
                    operands.write(recipe.writes, *visit)
    return kernel


def _sweep_channels(
    operands: Operands, recipe: MapRecipe, position: Sequence[Expr], columns: Range
) -> None:
    kernel, count, values = operands.kernel, recipe.channels, [each.value for each in recipe.writes]
    rows = [moved(position, columns.axis - 1, ZERO + channel) for channel in range(count)]
    steady = [operands.hoist(values, row, [columns.axis]) for row in rows]
    for column, span in spans(kernel, *columns, recipe.widths):
        places = [moved(row, columns.axis, column) for row in rows]
        whole = recipe.interleaved if span.used is None else ()
        loaded = sweeps.deinterleaved(operands, values, whole, places[0], span, count)
        known = [{**one, **other} for one, other in zip(steady, loaded, strict=True)]
        results = [
            operands.evaluate(values, place, span, each)
            for place, each in zip(places, known, strict=True)
        ]
        for number, (name, _) in enumerate(recipe.writes):
            encoded = [broadcast(operands.encode(name, row[number]), span.lanes) for row in results]
            if name in whole:
                kernel.store(operands.address(name, places[0]), sweeps.interleaved(encoded))
            else:
                for place, value in zip(places, encoded, strict=True):
                    operands.store(name, place, value, span)


def _arrange(problem: Problem, rows: Axis, columns: Axis) -> tuple[list[Axis], Description]:
    outer = [axis for axis in problem.nest.axes if axis is not rows and axis is not columns]
    axes, stage = [*(outer or [idle_axis(len(problem.names))]), rows, columns], problem.stage
    return axes, describe(
        stage.accesses, problem.names, axes, problem.nest.offsets, stage.scalars,
        inner=2, lane_axes=[len(axes) - 1],
    )  # fmt: skip


def _launch(
    name: str,
    problem: Problem,
    cpu: Capabilities,
    arranged: tuple[list[Axis], Description],
    recipe: MapRecipe,
    blocks: tuple[int, int],
) -> Launch:
    axes, description = arranged
    extents, arguments = [axis.extent for axis in axes], description.arguments
    area = min(blocks[0], extents[-2]) * min(blocks[1], extents[-1])
    sizes = [*[1] * (len(axes) - 3), even_block(extents[-3], _TASK_ELEMENTS // area), *blocks]
    arguments.update({("block", axis): size for axis, size in enumerate(sizes)})
    count = grid(arguments, list(map(ceiling, extents, sizes)))
    detail = f"loops {tuple(extents)}, blocks of {tuple(sizes[-3:])}, {recipe.widths[0]} lanes"
    serial = description.shares_bytes([write.name for write in recipe.writes])
    time = fold_nanoseconds(problem, cpu) * (2 if recipe.transposes else 1)
    return Launch(name, detail, _generate, recipe, arguments, count, time, serial=serial)


def _widths(
    problem: Problem, cpu: Capabilities, patterns: Sequence[Pattern], columns: Axis
) -> tuple[int, ...]:
    values = [write.value for write in problem.stage.maths.writes]
    parts = [each for load in loads_in(*values) for each in load.arguments]
    indices = {name for each in parts for name in operand_names(each)}
    data = [each for each in patterns if each.name not in indices]
    widths = vector_widths(cpu, values, data, len(patterns[0].steps) - 1)
    return (min(widths[-1], 16),) if problem.gathered_along(columns) else widths


def _only_streams(problem: Problem, patterns: Sequence[Pattern], cpu: Capabilities) -> bool:
    """Whether a map does next to nothing to data that lies beyond the first cache."""
    dtype = patterns[0].dtype
    return (
        dtype.bits >= 32
        and dtype.bytes_for(problem.elements) > cpu.level1_bytes
        and weigh(*problem.stage.maths.values()).operations <= 2
        and all(each.dtype is dtype and each.steps[-1] in ("unit", "zero") for each in patterns)
    )


def general_map(problem: Problem, cpu: Capabilities) -> Launch:
    """Vectors run along the result's innermost axis, and gather what lies otherwise."""
    idle = [idle_axis(len(problem.names)) for _ in range(2)]
    rows, columns = [*idle, *problem.nest.axes][-2:]
    if columns.extent < _MAX_CHANNELS < rows.extent:
        rows, columns = columns, rows
    arranged = _arrange(problem, rows, columns)
    patterns = arranged[1].patterns
    widths = _widths(problem, cpu, patterns, columns)
    recipe = MapRecipe(problem.stage.maths.writes, patterns, widths)
    if cpu.streaming_bytes and _only_streams(problem, patterns, cpu):
        recipe = recipe._replace(widths=(cpu.streaming_bytes * 8 // patterns[0].dtype.bits,))
    if columns.extent in _BLOCK_SIZES:
        recipe = recipe._replace(widths=(columns.extent,), one_vector=True)
    size = min(max(_TASK_ELEMENTS // 4, problem.elements // (16 * cpu.cores)), 4 * _TASK_ELEMENTS)
    width = even_block(columns.extent, size, recipe.widths[0])
    height, planes = size // min(width, columns.extent), arranged[0][-3]
    if (
        columns.extent <= 32
        and len(problem.names) > 1
        and 0 < planes.distance(1) < rows.distance(1)
    ):
        # The source's lines run through the planes, so a task takes a few rows of many planes.
        height = max(16, _TASK_ELEMENTS // (planes.extent * columns.extent))
    blocks = even_block(rows.extent, height), width
    return _launch("map", problem, cpu, arranged, recipe, blocks)


def interleaving_map(problem: Problem, cpu: Capabilities) -> Launch | Declined:
    """A few channels side by side are too short for a vector: shuffle whole vectors of them."""
    stage, axes = problem.stage, problem.nest.axes
    whole_bytes = [stage.accesses[name].dtype.storage_bits >= 8 for name in problem.names]
    for rows in (axis for axis in axes if axis.extent <= _MAX_CHANNELS):
        for columns in (axis for axis in axes if axis.extent >= 16):
            interleaved = tuple(
                name
                for number, name in enumerate(problem.names)
                if (rows.steps[number], columns.steps[number]) == (1, rows.extent)
                and stage.accesses[name].dtype is not INDEX
                and name not in stage.maths.loaded()
            )
            if interleaved and all(whole_bytes):
                arranged = _arrange(problem, rows, columns)
                patterns = arranged[1].patterns
                narrowest = min(stage.accesses[name].dtype.storage_bits for name in interleaved)
                widths = (max(_widths(problem, cpu, patterns, columns)[-1], 128 // narrowest),)
                recipe = MapRecipe(
                    stage.maths.writes, patterns, widths, False, rows.extent, interleaved
                )
                blocks = rows.extent, even_block(columns.extent, _TASK_ELEMENTS // 2, widths[0])
                return _launch("interleaving_map", problem, cpu, arranged, recipe, blocks)
    return Declined(f"no operand interleaves {_MAX_CHANNELS} or fewer long rows")


def transposing_map(problem: Problem, cpu: Capabilities) -> Launch | Declined:
    """Move tiles through registers, so that loads and stores are both contiguous."""
    *others, columns = problem.nest.axes or [idle_axis(len(problem.names))]
    if columns.steps[0] != 1:
        return Declined("the result is not contiguous along any axis")
    for number in range(1, len(problem.names)):
        rows = next((axis for axis in others if axis.steps[number] == 1), None)
        if rows is None or columns.distance(number) <= 1:
            continue
        arranged = _arrange(problem, rows, columns)
        patterns, last = arranged[1].patterns, len(arranged[0]) - 1
        read = [each for each in patterns if each.name not in problem.stage.maths.loaded()]
        across = [each for each in read if sweeps.lies_across(each, last - 1, last)]
        if not across or rows.extent < sweeps.transpose_height(across):
            continue
        lanes = _widths(problem, cpu, patterns, columns)[-1]
        bits = patterns[0].dtype.storage_bits
        # Wide enough to store 128 bits at once, but no wider than the rows are long.
        wide = max(16, 128 // bits)
        lanes = min(lanes, 16, max(4, 1 << (columns.extent - 1).bit_length()))
        widths = tuple(dict.fromkeys((wide, lanes) if columns.extent >= wide else (lanes,)))
        recipe = MapRecipe(problem.stage.maths.writes, patterns, widths, transposes=True)
        # Tall blocks keep the reads streaming. Their width is whole cache lines of the result.
        size = max(_TASK_ELEMENTS, problem.elements // (8 * cpu.cores))
        width = even_block(columns.extent, min(128, size // min(rows.extent, 1024)), 512 // bits)
        width = round_up(width, wide)
        blocks = even_block(rows.extent, min(1024, size // min(width, columns.extent)), 16), width
        return _launch("transposing_map", problem, cpu, arranged, recipe, blocks)
    return Declined("no operand is contiguous along another axis than the result")
