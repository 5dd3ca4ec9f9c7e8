"""The rules for a task's block of pixels: what it stages, how it finishes, and its scratch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.launch import Address
from primforge.ir.stage import WindowProduct, operand_names
from primforge.schedule.blocks import ceiling, even_block, power_of_two, round_up
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.costs import vector_widths
from primforge.schedule.cpu.narrowing import operand_type
from primforge.schedule.cpu.planes import plane
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.cpu.window_blocks import STAGED, SUMS, BlockRecipe, Sweep
from primforge.schedule.nest import Axis, merge
from primforge.schedule.patterns import Blocked, Description, Pattern, describe, grid
from primforge.schedule.problem import weigh
from primforge.schedule.windows import Sizes, loops_of, stored, window_arguments

_SHORT_EPILOGUE = 12
_WIDEST_STAGED_BLOCK = 128
_FEW_CHANNELS, _FEW_LANES = 4, 16


class Block(NamedTuple):
    """What one task makes of the result."""

    images: int
    spatial: tuple[int, ...]
    columns: int

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.spatial)


def has_plain_channels(stage: WindowProduct) -> bool:
    """Whether the left side is one tensor, with strides and with its channels side by side."""
    _, dtype, layout = stored(stage, stage.maths.left)
    channels = layout.dimensions[stage.axes.channel]
    return (
        len(operand_names(stage.maths.left)) == 1
        and dtype.storage_bits >= 8
        and not any(each.blocks for each in layout.dimensions)
        and (channels.stride == 1 or channels.size == 1)
    )


class Planes:
    fills_registers = False
    """Whether narrow channels are staged a whole register at a time."""

    def __init__(
        self,
        stage: WindowProduct,
        dot: DotProduct | None,
        is_staged: bool,
        width: int,
        cpu: Capabilities,
        extra: Sequence[str] = (),
    ) -> None:
        """Columns are taken in multiples of `width`. `extra` operands are not in the maths."""
        self.stage, self.dot, self.is_staged, self.cpu = stage, dot, is_staged, cpu
        self.sizes, self.axes, self.width = Sizes.of(stage), stage.axes, width
        self.names, self.loops = loops_of(stage, extra)
        self.values = [write.value for write in stage.maths.writes]
        self.finished = {write.name for write in stage.maths.writes}
        self.finished.update(name for value in self.values for name in operand_names(value))
        self.has_few_channels = (
            stage.groups == 1 and 0 < self.sizes.depth <= _FEW_CHANNELS and self.sizes.columns > 1
        )
        self.staged_type = operand_type(dot) if dot else stage.maths.total.dtype
        across, along = (self.loops[axis] for axis in (self.axes.column, self.axes.result[-1]))
        self.lies_across = along.steps[0] == 1 and along.extent > 1 and across.steps[0] != 1
        self.flat = None if self.lies_across else self._as_one_loop(self.axes.result)
        self.joins_images = self.flat is None
        if self.flat and (with_images := self._as_one_loop([0, *self.axes.result])):
            self.flat, self.joins_images = with_images, True

    def _as_one_loop(self, axes: Sequence[int]) -> Axis | None:
        """These axes of the epilogue's operands. The others keep their steps along the last."""
        loops = [self.loops[axis] for axis in axes]
        own = [name in self.finished for name in self.names]
        merged = merge(
            [Axis(each.extent, tuple(itertools.compress(each.steps, own))) for each in loops]
        )
        if len(merged) > 1 or any(type(step) is not int for each in merged for step in each.steps):
            return None
        if not merged:
            return loops[-1]
        steps = iter(merged[0].steps)
        pairs = zip(loops[-1].steps, own, strict=True)
        return loops[-1]._replace(steps=tuple(next(steps) if mine else old for old, mine in pairs))

    def block(self, pixels: int, columns: int, multiple: int = 1) -> Block:
        """Of about so many pixels. One that is staged is squarer, for the sake of its halo."""
        sizes, spatial = self.sizes, []
        for number in reversed(range(len(sizes.result))):
            window, most = self.stage.windows[number], pixels
            if self.is_staged:
                halo = min((sizes.taps[number] - 1) * window.dilation, sizes.source[number])
                most = min(most, _WIDEST_STAGED_BLOCK) if number else most
                most = max(most, min(halo * window.spacing // window.stride, 64))
            spatial.append(even_block(sizes.result[number], most, multiple))
            spatial[-1] = min(spatial[-1], round_up(sizes.result[number], multiple))
            pixels = max(1, pixels // spatial[-1])
        images = even_block(sizes.batch, pixels) if self.joins_images else 1
        return Block(images, tuple(reversed(spatial)), columns)

    def reach(self, block: Block) -> list[int]:
        """Of the source that a block meets, the most along each axis."""
        return [
            min(
                size,
                ceiling((count - 1) * each.stride + (taps - 1) * each.dilation + 1, each.spacing),
            )
            for each, size, taps, count in zip(
                self.stage.windows, self.sizes.source, self.sizes.taps, block.spatial, strict=True
            )
        ]

    def staged_strides(self, block: Block, line: int) -> tuple[dict[Hashable, int], int]:
        """The arguments for the staged plane, if a pixel has `line` elements, and its size."""
        return _strides(STAGED, (0, *self.axes.source), (block.images, *self.reach(block)), line)

    def account(self, block: Block, recipe: BlockRecipe) -> str:
        return (
            f"blocks of {(block.images, *block.spatial)} pixels x {block.columns}, "
            f"source {'staged' if self.is_staged else 'in place'}, "
            f"result {'from a plane of sums' if recipe.finishing else 'written directly'}"
        )

    def tasks(self, block: Block, columns: int) -> list[int]:
        """The grid, if a group has so many columns."""
        spatial = map(ceiling, self.sizes.result, block.spatial)
        groups = self.stage.shape[self.axes.column] // columns
        return [
            groups,
            ceiling(columns, block.columns),
            ceiling(self.sizes.batch, block.images),
            *spatial,
        ]

    def _description(self, alignments: Mapping[int, int]) -> Description:
        stage, loops = self.stage, list(self.loops)
        if self.flat:
            loops[self.axes.result[-1]] = self.flat
        offsets = [stage.accesses[name].layout.offset for name in self.names]
        patterns, arguments = describe(
            stage.accesses,
            self.names,
            loops,
            offsets,
            stage.scalars,
            inner=len(loops),
            lane_axes=(),
        )

        def aligned(pattern: Pattern) -> Pattern:
            steps = [
                step._replace(run=math.gcd(step.run, alignments.get(axis, 1)))
                if isinstance(step, Blocked)
                else step
                for axis, step in enumerate(pattern.steps)
            ]
            return pattern._replace(steps=tuple(steps))

        return Description(tuple(map(aligned, patterns)), arguments)

    def _sweep(self, patterns: Sequence[Pattern], rows: int, along: int, lanes: int) -> Sweep:
        across = [each for each in patterns if sweeps.lies_across(each, rows, along)]
        transposes = bool(across) and self.loops[rows].extent >= sweeps.transpose_height(across)
        return Sweep(along, transposes, (lanes,))

    def _few_channels(self, read: Sequence[Pattern]) -> Sweep:
        along, across = (self.loops[axis] for axis in (self.axes.source[-1], self.axes.channel))
        interleaved = tuple(
            name
            for name, dtype, *_ in read
            if dtype.storage_bits >= 8
            and across.steps[self.names.index(name)] == 1
            and along.steps[self.names.index(name)] == across.extent
        )
        return Sweep(self.axes.source[-1], False, (_FEW_LANES,), across.extent, interleaved)

    def describe(self, columns: int, channels: int) -> tuple[BlockRecipe, Description]:
        """The tasks' columns and channels start at multiples of these, beyond those of `width`."""
        stage, axes, cpu, dtype = self.stage, self.axes, self.cpu, self.stage.maths.total.dtype
        alignments = {axes.column: math.gcd(columns, self.width), axes.channel: channels}
        description, lanes = self._description(alignments), min(cpu.lanes(dtype), 16)
        staged = plane(STAGED, self.staged_type, len(self.loops), (0, *axes.source), axes.channel)
        sums = plane(SUMS, dtype, len(self.loops), (0, *axes.result), axes.column)
        read = [
            each for each in description.patterns if each.name in operand_names(stage.maths.left)
        ]
        epilogue = [each for each in description.patterns if each.name in self.finished]
        widths = vector_widths(cpu, self.values, epilogue, axes.column)
        staging = finishing = None
        if self.is_staged:
            is_wide = self.fills_registers and has_plain_channels(stage) and stage.groups == 1
            most = cpu.lanes(self.staged_type) if is_wide else lanes
            count = min(most, max(4, power_of_two(stage.shape[axes.channel])))
            staging = self._few_channels(read) if self.has_few_channels else None
            staging = staging or self._sweep(read, axes.source[-1], axes.channel, count)
        if self.lies_across:
            finishing = self._sweep([*epilogue, sums], axes.column, axes.result[-1], lanes)
        elif not self.flat:
            finishing = Sweep(axes.column, False, widths)
        is_short = (
            finishing is None
            and weigh(*self.values).operations <= _SHORT_EPILOGUE
            and all(_is_one_access(each, axes.column, lanes) for each in epilogue)
        )
        recipe = BlockRecipe(
            stage.maths, (*description.patterns, staged, sums), len(stage.windows), self.dot,
            any(each.spacing > 1 for each in stage.windows), staging, finishing,
            widths[-1:] if is_short else widths, is_short,
        )  # fmt: skip
        return recipe, description

    def lay_out(
        self,
        arguments: dict[Hashable, Address | float],
        block: Block,
        columns: int,
        staged_line: int,
        areas: Mapping[str, int],
    ) -> tuple[int, int]:
        """Add the arguments of the grid and the scratch, and give the tasks and its bytes.

        A group has `columns`. Without a plane of sums, the caller may use that name in `areas`.
        """
        axes, sizes = self.axes, dict(areas)
        arguments |= window_arguments(self.stage) | {"group_columns": columns}
        extents = zip(
            (0, *axes.result, axes.column),
            (block.images, *block.spatial, block.columns),
            strict=True,
        )
        arguments |= {("block", axis): extent for axis, extent in extents}
        result = 0, *axes.result
        arguments |= _strides("pixels", result, (block.images, *self.sizes.result), 1)[0]
        if self.is_staged:
            strides, count = self.staged_strides(block, staged_line)
            arguments |= strides
            sizes[STAGED] = self.staged_type.bytes_for(count + _FEW_CHANNELS * _FEW_LANES)
        if not self.flat:
            # A line more than a power of two keeps a transpose out of a single cache set.
            strides, count = _strides(
                SUMS, result, (block.images, *block.spatial), block.columns + 16
            )
            arguments |= strides
            sizes[SUMS] = self.stage.maths.total.dtype.bytes_for(count)
        end = CACHE_LINE  # A transpose may read a little before its plane.
        for name, size in sizes.items():
            arguments[name], end = end, end + round_up(size, CACHE_LINE) + CACHE_LINE
        return grid(arguments, self.tasks(block, columns)), end


def _strides(
    name: str, axes: Sequence[int], extents: Sequence[int], line: int
) -> tuple[dict[Hashable, int], int]:
    strides: dict[Hashable, int] = {}
    for axis, extent in reversed(list(zip(axes, extents, strict=True))):
        strides[name, axis], line = line, line * extent
    return strides, line


def _is_one_access(pattern: Pattern, axis: int, lanes: int) -> bool:
    step = pattern.steps[axis]
    step = step.innermost if isinstance(step, Blocked) and step.run >= lanes else step
    return step in ("unit", "zero") and pattern.dtype.storage_bits >= 8
