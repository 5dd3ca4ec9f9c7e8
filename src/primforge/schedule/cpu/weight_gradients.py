"""The rules that fit `gradient_tiles` to a problem: its form, its blocks and its parts.

All of them bear on the order of a sum, so none looks at the number of cores.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import BF16, F16, S64
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr
from primforge.ir.launch import Address, Launch, Schedule
from primforge.ir.stage import Fold, WindowProduct, operand_names
from primforge.schedule.blocks import ceiling, even_block, power_of_two, round_up
from primforge.schedule.cpu import gradient_tiles, sweeps
from primforge.schedule.cpu.gradient_tiles import (
    PACE_BITS,
    ROW_WORDS,
    STAGED_RIGHT,
    Form,
    GradientRecipe,
)
from primforge.schedule.cpu.gradient_views import (
    groups_to_merge,
    in_pairs,
    with_long_lines,
    without_idle_strides,
)
from primforge.schedule.cpu.panels import tile_height, tile_vectors
from primforge.schedule.cpu.planes import plane
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.cpu.window_blocks import STAGED, SUMS, BlockRecipe, Sweep
from primforge.schedule.cpu.window_regions import TABLE_MARGIN
from primforge.schedule.patterns import Blocked, Pattern, describe, grid
from primforge.schedule.window_gradients import finished_names, in_parts, with_groups_merged
from primforge.schedule.windows import Sizes, loops_of, stored, window_arguments

_FEW_ROWS = 16
_FEW_CHANNELS, _FEW_LANES = 4, 16
_FEWEST_PIXELS, _MOST_PIXELS = 64, 256
_MOST_PARTS = 64
_CROWDING_BYTES = 2048
_TALLEST = 16
_JUMP = 2
"""What it costs, in vectors, to read only some of a pixel's channels."""
_MOST_PREFETCHES = 4
_HURRY = 1.2
"""Taps that miss the source take no steps, so fetching keeps a little ahead."""
_CYCLES_PER_NANOSECOND = 4
_MOVING = 6
"""Cycles for a vector to come from beyond the second cache, in which one multiplies a vector."""
_WORTH_SHARING = 40_000
"""Cycles of work."""
_CORES = {2: 1.0, 4: 0.25, 16: 0.25, 64: 0.1}
"""One cut must serve every machine, so its times on these many cores are weighed together."""


def _is_contiguous(stage: WindowProduct, axis: int) -> bool:
    """Whether the epilogue can take vectors along an axis of the weights."""
    accesses = [stage.accesses[name] for name in finished_names(stage)]
    return accesses[0].layout.dimensions[axis].stride == 1 and not any(
        each.layout.is_blocked or each.dtype.storage_bits < 8 for each in accesses
    )


class _Cut(NamedTuple):
    """What one task takes."""

    wide: int
    tall: int
    pixels: tuple[int, ...]
    """A block of them, along the batch and each spatial axis."""
    parts: int


def _halvings(extent: int, multiple: int) -> Iterator[int]:
    sizes = (even_block(extent, ceiling(extent, 1 << at), multiple) for at in range(32))
    return iter(dict.fromkeys(sizes))


class _Fitting:
    def __init__(self, stage: WindowProduct, dot: DotProduct | None, cpu: Capabilities) -> None:
        self.stage, self.dot, self.cpu, self.sizes = stage, dot, cpu, Sizes.of(stage)
        self.dtype, sizes, axes = stage.maths.total.dtype, self.sizes, stage.axes
        self.lanes, self.taps = cpu.lanes(self.dtype), math.prod(sizes.taps)
        self.form: Form = self._form()
        self.groups, self.wide, self.tall = {
            "lanes": (1, sizes.groups, 1),
            "columns": (sizes.groups, sizes.columns, sizes.depth),
            "depth": (sizes.groups, sizes.depth, sizes.columns),
        }[self.form]
        self.wide_axis = axes.depth if self.form == "depth" else axes.column
        self.vectors = tile_vectors(self.wide, self.dtype, cpu)
        if self.form == "lanes" and self.wide % self.lanes == 0:
            counts = range(cpu.registers // 8, 0, -1)
            self.vectors = next(each for each in counts if self.wide // self.lanes % each == 0)
        if not dot:  # A narrower vector is never slower, and may be read in place.
            self.lanes = min(self.lanes, max(4, power_of_two(self.wide)))
        self.width = self.vectors * self.lanes
        self.height = tile_height(self.vectors, cpu)
        self.mixes_taps = self.form != "depth" and self.taps > 1 and self.tall < self.height
        if self.vectors == 1 and not self.mixes_taps:  # The rows then share one address.
            self.height = min(_TALLEST, cpu.registers - 3)
        self.has_few_channels = (
            self.form == "columns" and sizes.groups == 1 and sizes.depth <= _FEW_CHANNELS
        )

    def _form(self) -> Form:
        sizes, lanes = self.sizes, self.lanes
        if sizes.columns == sizes.depth == 1:
            return "lanes"

        def time(wide: int, rows: int, axis: int) -> float:
            vectors = tile_vectors(wide, self.dtype, self.cpu)
            height = min(rows, tile_height(vectors, self.cpu))
            cycles = max(height * vectors, height + vectors + 2, 4)
            per_pixel = ceiling(wide, vectors * lanes) * rows / height * cycles
            moving = 4 * _MOVING * wide * rows / lanes * (not _is_contiguous(self.stage, axis))
            return per_pixel * sizes.pixels + moving

        axes = self.stage.axes
        by_depth = self.taps * time(sizes.depth, sizes.columns, axes.depth)
        by_columns = time(sizes.columns, self.taps * sizes.depth, axes.column)
        return "depth" if by_depth < by_columns else "columns"

    def is_in_place(self, side: Expr, axis: int) -> bool:
        """Unless its pixels lie so far apart that they would crowd a few sets of the caches."""
        (_, dtype, layout), axes = stored(self.stage, side), self.stage.axes
        is_usable = dtype is self.dtype or (self.form == "lanes" and dtype in (BF16, F16))
        is_plain = side.operation == "operand" and is_usable and not layout.is_blocked
        is_plain &= layout.dimensions[axis].stride == 1
        is_source = axis == axes.channel
        if self.form == "lanes" or is_source == (self.form == "depth"):
            is_plain &= self.wide % self.width == 0
        pixels = layout.dimensions[(axes.source if is_source else axes.result)[-1]]
        apart = dtype.bytes_for(pixels.stride) * (self.stage.windows[-1].stride if is_source else 1)
        return is_plain and (self.form == "lanes" or math.gcd(apart, 4096) < _CROWDING_BYTES)

    def channels(self, wide: int, tall: int) -> tuple[int, int]:
        """Of a task, in the source and in the right side."""
        return {"lanes": (wide, wide), "columns": (tall, wide), "depth": (wide, tall)}[self.form]

    def lines(self, wide: int, tall: int) -> tuple[int, int]:
        """The numbers that are staged for a pixel of the source, and for one of the right side."""
        line = CACHE_LINE * 8 // self.dtype.bits
        # An odd number of lines puts neighbouring pixels in different sets of a cache.
        source, right = ((ceiling(each, line) | 1) * line for each in self.channels(wide, tall))
        return self.sizes.depth if self.has_few_channels else source, right

    def reach(self, pixels: Sequence[int]) -> list[int]:
        """Of the source that a block meets, the most along each axis."""
        sizes = self.sizes
        along = zip(self.stage.windows, sizes.source, sizes.taps, pixels[1:], strict=True)
        return [pixels[0]] + [
            min(size, (count - 1) * each.stride + (taps - 1) * each.dilation + 1)
            for each, size, taps, count in along
        ]

    def pixel_block(self, wide: int, tall: int) -> tuple[int, ...]:
        """Both sides of it stay in the second cache."""
        (source, right), most = self.lines(wide, tall), _MOST_PIXELS
        while True:
            block, left = list[int](), most
            for extent in reversed((self.sizes.batch, *self.sizes.result)):
                block.insert(0, even_block(extent, left))
                left = max(1, left // block[0])
            staged = math.prod(self.reach(block)) * source + math.prod(block) * right
            share = 4 * self.dtype.bytes_for(staged) / self.cpu.level2_bytes
            if share <= 1 or most == 1 or (most <= _FEWEST_PIXELS and share <= 32):
                return tuple(block)
            most = most * 3 // 4

    def block_counts(self, pixels: Sequence[int]) -> list[int]:
        return list(map(ceiling, (self.sizes.batch, *self.sizes.result), pixels))

    def tasks(self, cut: _Cut) -> list[int]:
        counts = [ceiling(self.wide, cut.wide), ceiling(self.tall, cut.tall)]
        return [cut.parts, self.groups, *counts[:: -1 if self.form == "depth" else 1]]

    def cycles(self, cut: _Cut) -> float:
        """Of the longest task, with its share of joining the parts."""
        sums = self.taps * cut.tall * cut.wide / self.lanes
        source, right = self.lines(cut.wide, cut.tall)
        pixels, blocks = math.prod(cut.pixels), math.prod(self.block_counts(cut.pixels))
        staged = (math.prod(self.reach(cut.pixels)) * source + pixels * right) / self.lanes
        staged += pixels * _JUMP * ((cut.wide < self.wide) + (cut.tall < self.tall))
        fits = self.dtype.bytes_for(int(sums * self.lanes)) <= self.cpu.level2_bytes * 3 // 8
        block = sums * (pixels + (3 if fits else 2 * _MOVING)) + staged * _MOVING
        return ceiling(blocks, cut.parts) * block + sums * _MOVING * (3 if cut.parts > 1 else 1)

    def cut(self) -> _Cut:
        def time(cut: _Cut) -> float:
            tasks, each = math.prod(self.tasks(cut)), self.cycles(cut)
            most = 1 + int(tasks * each) // _WORTH_SHARING
            turns = (ceiling(tasks, min(cores, most)) * weight for cores, weight in _CORES.items())
            return each * sum(turns)

        cuts = []
        for wide, tall in itertools.product(
            _halvings(self.wide, self.width), _halvings(self.tall, min(self.tall, _FEW_ROWS))
        ):
            sums = self.dtype.bytes_for(self.taps * wide * tall)
            if sums <= self.cpu.level2_bytes or (wide <= self.width and tall <= _FEW_ROWS):
                pixels = self.pixel_block(wide, tall)
                most = min(math.prod(self.block_counts(pixels)), _MOST_PARTS)
                cuts += [_Cut(wide, tall, pixels, 1 << at) for at in range(most.bit_length())]
        return min(cuts, key=time)

    def staging(
        self, side: Expr, patterns: Sequence[Pattern], pixels: int, axis: int
    ) -> Sweep | None:
        if self.is_in_place(side, axis):
            return None
        stage, read = self.stage, [each for each in patterns if each.name in operand_names(side)]
        if self.has_few_channels and axis == stage.axes.channel:
            count = self.sizes.depth
            steps = {
                name: [stage.accesses[name].layout.dimensions[at][1:3] for at in (pixels, axis)]
                for name, dtype, *_ in read
                if dtype.storage_bits >= 8
            }
            dense = tuple(name for name in steps if steps[name] == [(count, ()), (1, ())])
            return Sweep(pixels, False, (_FEW_LANES,), count, dense)
        across = [each for each in read if sweeps.lies_across(each, pixels, axis)]
        transposes = bool(across) and stage.shape[pixels] >= sweeps.transpose_height(across)
        lanes = min(self.cpu.lanes(self.dtype), max(4, power_of_two(stage.shape[axis])))
        return Sweep(axis, transposes, (lanes,))

    def fetching(self, cut: _Cut) -> tuple[int, float]:
        """The most cache lines that a block has, and about how many for each step of a tile."""
        stage, axes, lines = self.stage, self.stage.axes, 0
        widths = self.channels(cut.wide, cut.tall)
        for side, axis, count, block in zip(
            stage.maths[:2],
            (axes.channel, axes.column),
            widths,
            (self.reach(cut.pixels), cut.pixels),
            strict=True,
        ):
            for _, dtype, layout in map(stage.accesses.__getitem__, operand_names(side)):
                run = count if layout.dimensions[axis].stride == 1 else block[-1]
                lines += count * math.prod(block) // run * ceiling(dtype.bytes_for(run), CACHE_LINE)
        strips = ceiling(self.taps * cut.tall, self.height)
        steps = math.prod(cut.pixels) * strips * ceiling(cut.wide, self.width)
        # Rows with addresses of their own leave no registers for it.
        return (0, 0) if self.mixes_taps else (lines, lines / steps * _HURRY)

    def recipe(self, patterns: Sequence[Pattern], cut: _Cut) -> GradientRecipe:
        stage, axes, sizes, rank = self.stage, self.stage.axes, self.sizes, len(self.stage.shape)
        # Tasks start at multiples of these, which tells whether a vector lies within one block.
        starts = math.gcd(cut.wide, *[cut.tall] * (cut.tall < self.tall))
        starts = math.gcd(starts, *(sizes.columns, sizes.depth) * (self.groups > 1))

        def aligned(pattern: Pattern) -> Pattern:
            steps = [
                step._replace(run=math.gcd(step.run, starts if axis in channels else 1))
                if isinstance(step, Blocked)
                else step
                for axis, step in enumerate(pattern.steps)
            ]
            return pattern._replace(steps=tuple(steps))

        channels = axes.channel, axes.column
        planes = (
            plane(STAGED, self.dtype, rank, (0, *axes.source), axes.channel),
            plane(STAGED_RIGHT, self.dtype, rank, (0, *axes.result), axes.column),
            plane(SUMS, self.dtype, rank, range(axes.column, rank), self.wide_axis),
        )
        blocks = BlockRecipe(
            stage.maths, (*map(aligned, patterns), *planes), len(stage.windows), None, False,
            self.staging(stage.maths.left, patterns, axes.source[-1], axes.channel),
            None, (), False,
        )  # fmt: skip
        return GradientRecipe(
            blocks, self.staging(stage.maths.right, patterns, axes.result[-1], axes.column),
            self.form, self.height, self.vectors, self.lanes, self.mixes_taps, self.dot,
            min(math.ceil(self.fetching(cut)[1]), _MOST_PREFETCHES),
        )  # fmt: skip

    def lay_out(
        self, arguments: dict[Hashable, Address | float], recipe: GradientRecipe, cut: _Cut
    ) -> int:
        """Add the arguments that place everything in scratch, and give its bytes."""
        axes, sizes = self.stage.axes, {}
        tall_axis = axes.column + axes.depth - self.wide_axis
        source, right = self.lines(cut.wide, cut.tall)
        planes = [
            (STAGED, (0, *axes.source), self.reach(cut.pixels), source, recipe.blocks.staging),
            (STAGED_RIGHT, (0, *axes.result), cut.pixels, right, recipe.right_staging),
            (SUMS, (*axes.taps, tall_axis), (*self.sizes.taps, cut.tall), cut.wide, True),
        ]
        for name, own, extents, line, is_used in planes:
            for axis, extent in reversed(list(zip(own, extents, strict=True))):
                arguments[name, axis], line = line, line * extent
            arguments[name, "size"] = count = line * bool(is_used)
            sizes[name] = self.dtype.bytes_for(count + _FEW_CHANNELS * _FEW_LANES)
        table = S64.bytes_for(math.prod(cut.pixels) + TABLE_MARGIN)
        rows = S64.bytes_for(ROW_WORDS * cut.tall * (self.taps if recipe.mixes_taps else 1))
        lines, pace = self.fetching(cut)
        sizes["lines"], end = S64.bytes_for(lines + 2 + recipe.prefetches), 0
        arguments["most_lines"] = lines + 1
        arguments["pace"] = math.ceil(min(pace, recipe.prefetches) * (1 << PACE_BITS))
        for name, size in {**sizes, "offsets": table, "indices": table, "rows": rows}.items():
            arguments[name], end = end, end + round_up(size, CACHE_LINE)
        arguments |= {("block", self.wide_axis): cut.wide, ("block", tall_axis): cut.tall}
        return end

    def launch(self, cut: _Cut) -> Launch:
        stage, (names, loops) = self.stage, loops_of(self.stage)
        offsets = [stage.accesses[name].layout.offset for name in names]
        patterns, arguments = describe(
            stage.accesses, names, loops, offsets, stage.scalars, inner=len(loops), lane_axes=()
        )
        recipe, counts = self.recipe(patterns, cut), self.block_counts(cut.pixels)
        arguments |= window_arguments(stage) | {"blocks": math.prod(counts)}
        arguments["group_columns"] = stage.shape[stage.axes.column] // self.groups
        for axis, size, count in zip((0, *stage.axes.result), cut.pixels, counts, strict=True):
            arguments["block", axis], arguments["blocks", axis] = size, count
        scratch_bytes, tasks = (
            self.lay_out(arguments, recipe, cut),
            grid(arguments, self.tasks(cut)),
        )
        detail = (
            f"tiles of {recipe.height} x {self.width} along the {self.form}"
            f"{f' by {self.dot.instruction}' if self.dot else ''}, blocks of {cut.pixels} pixels "
            f"x {cut.tall} x {cut.wide}, in {cut.parts} part{'s' * (cut.parts > 1)}"
        )
        time = tasks * self.cycles(cut) / _CYCLES_PER_NANOSECOND
        generate = gradient_tiles.generate
        return Launch(
            "weights_gradient", detail, generate, recipe, arguments, tasks, time, scratch_bytes
        )


def weights_gradient(
    stage: WindowProduct, cpu: Capabilities, schedule: Schedule
) -> tuple[Launch, Fold | None]:
    """Any types and layouts. The fold comes last: it joins the parts, if need be."""
    stage, dot, sizes = with_long_lines(without_idle_strides(stage)), None, Sizes.of(stage)
    if sizes.columns * sizes.depth > 1:
        stage, dot = in_pairs(stage, cpu)
    merged = groups_to_merge(sizes, cpu.lanes(stage.maths.total.dtype))
    fitting, axes = _Fitting(with_groups_merged(stage, merged), dot, cpu), stage.axes
    cut = fitting.cut()
    if cut.parts == merged == 1 and _is_contiguous(stage, fitting.wide_axis):
        return fitting.launch(cut), None
    order = [axes.column, *axes.taps, axes.depth]
    order = order if fitting.form == "depth" else [*order[1:], axes.column]
    fitting.stage, joining = in_parts(stage, cut.parts, [0, *order], schedule, merged)
    return fitting.launch(cut), joining
