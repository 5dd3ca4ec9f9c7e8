"""The rules that fit the window kernel to a problem: its instruction, its tile and its blocks.

Only the chunk of depth bears on the order of a sum, and it follows from the weights alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from primforge.core.dtypes import F32, INDEX, S32, S64
from primforge.core.layout import Dimension
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, constant
from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import Fold, WindowProduct, operand_names, reduced
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu import lane_wise, matrix_unit, matrix_windows, narrowing, window_product
from primforge.schedule.cpu.costs import BYTES_PER_NANOSECOND, VECTOR_OPERATIONS_PER_NANOSECOND
from primforge.schedule.cpu.narrowing import COLUMN_SUM, ROW_SUM
from primforge.schedule.cpu.panels import tile_height
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.cpu.window_blocks import BlockRecipe
from primforge.schedule.cpu.window_planes import Block, Planes, has_plain_channels
from primforge.schedule.cpu.window_regions import TABLE_MARGIN
from primforge.schedule.cpu.window_strips import RIGHT_ZERO, RUN_WORDS, TERMS, Sliding, WindowRecipe
from primforge.schedule.cpu.window_weights import Tiling, tiling_of, weights_in_panels
from primforge.schedule.problem import weigh
from primforge.schedule.windows import Sizes, most_taps, stored

_PIXELS_WORTH_ROUNDING_FOR = 128
_MOST_SLIDING_TAPS = 7
_PREFETCH_BYTES = 8192
_BEYOND_THE_CACHES = 12 << 20
_FEWEST_PIXELS, _MOST_PIXELS = 96, 1024
_MOST_STAGED_BYTES = 8 << 20


class _Narrowed(NamedTuple):
    stage: WindowProduct
    dot: DotProduct | None = None
    corrected: Expr | None = None
    left_zero: Expr | None = None
    right_zero: Expr | None = None


def _in_integers(stage: WindowProduct, by_lane: bool, cpu: Capabilities) -> _Narrowed:
    """As `narrowing` does, but each region has sums of its own, over the taps that it has."""
    assert stage.maths.sides is not None
    (left, right), axes, dtype = stage.maths.sides, stage.axes, stage.maths.total.dtype
    types = [stored(stage, side.stored).dtype for side in (left, right)]

    def is_shared(zero: Expr | None, along: range) -> bool:
        return zero is None or (
            zero.dtype.lowest >= S32.lowest
            and zero.dtype.highest <= S32.highest
            and stored(stage, zero).layout.is_steady(along)
        )

    dot, depth = narrowing.integer_instruction(types[0], types[1], cpu), stage.shape[axes.taps[0] :]
    if (
        dot is None
        or not is_shared(left.zero_point, range(axes.channel + 1))
        or not is_shared(right.zero_point, range(axes.taps[0], axes.depth + 1))
        or (by_lane and right.zero_point is not None)
        or (by_lane and math.prod(depth) > narrowing.LONGEST_EXACT_SUM)
    ):
        return _Narrowed(stage)
    shift = narrowing.shift_for(dot, types[0])
    p = (constant(0, dtype) if left.zero_point is None else left.zero_point.cast(dtype)) + shift
    total = reduced(0, S32).cast(dtype) - COLUMN_SUM.cast(dtype) * p
    if right.zero_point is not None:
        total -= (ROW_SUM.cast(dtype) - p * TERMS.cast(dtype)) * RIGHT_ZERO.cast(dtype)
    maths = stage.maths._replace(
        left=left.stored.cast(dtype) + shift, right=right.stored.cast(dtype), sides=None
    )
    return _Narrowed(stage._replace(maths=maths), dot, total, left.zero_point, right.zero_point)


def narrowed(stage: WindowProduct, cpu: Capabilities) -> _Narrowed:
    maths, sizes = stage.maths, Sizes.of(stage)
    by_lane = bool(tiling_of(sizes.groups, sizes.columns, sizes.depth, S32, None, cpu).lane_groups)
    if maths.sides is None:
        return _Narrowed(stage)
    if not maths.total.dtype.is_float:
        return _in_integers(stage, by_lane, cpu)
    is_exact = all(narrowing.is_bfloat(stage.accesses, side) for side in maths.sides)
    rounds = maths.may_round and sizes.pixels >= _PIXELS_WORTH_ROUNDING_FOR
    if by_lane or maths.total.dtype is not F32 or not (is_exact or rounds):
        return _Narrowed(stage)
    exactly = stage._replace(maths=maths._replace(may_round=not is_exact))
    return _Narrowed(exactly, narrowing.bfloat_instruction(cpu))


def _without_idle_strides(stage: WindowProduct) -> WindowProduct:
    """A lone tap that skips pixels reads a strided view, so that staging skips them too."""
    accesses, shape, windows = dict(stage.accesses), list(stage.shape), list(stage.windows)
    names = [name for name, each in accesses.items() if name in operand_names(stage.maths.left)]
    for number, (axis, taps) in enumerate(
        zip(stage.axes.source[:-1], stage.axes.taps, strict=False)
    ):
        stride, _, padding, spacing = windows[number]
        is_blocked = any(accesses[name].layout.dimensions[axis].blocks for name in names)
        if (shape[taps], padding, spacing) != (1, 0, 1) or is_blocked:
            continue
        shape[axis], windows[number] = (
            ceiling(shape[axis], stride),
            windows[number]._replace(stride=1),
        )
        for name in names:
            dimensions = list(accesses[name].layout.dimensions)
            dimensions[axis] = Dimension(shape[axis], dimensions[axis].stride * stride)
            layout = accesses[name].layout._replace(dimensions=tuple(dimensions))
            accesses[name] = accesses[name]._replace(layout=layout)
    return stage._replace(shape=tuple(shape), accesses=accesses, windows=tuple(windows))


def _needs_staging(stage: WindowProduct, tiling: Tiling, dot: DotProduct | None) -> bool:
    left, sizes = stage.maths.left, Sizes.of(stage)
    dtype = stored(stage, left).dtype
    if not has_plain_channels(stage):
        return True
    if dot and tiling.steps > 1 and (dtype is not dot.left or sizes.depth % dot.steps):
        return True
    if tiling.lane_groups or dot:
        return bool(tiling.lane_groups) and sizes.groups * sizes.columns % tiling.width != 0
    return left.operation != "operand" or dtype is not left.dtype


def _in_bursts(stage: WindowProduct, tiling: Tiling, cpu: Capabilities) -> Tiling | None:
    """A tile of one pixel, as wide as can be, for pooling whose windows have little to share.

    Narrow tiles take turns among the taps' lines, which halves the speed of the prefetchers.
    """
    sizes, stride = Sizes.of(stage), stage.windows[-1].stride
    if operand_names(stage.maths.right) or sizes.groups % tiling.lanes:
        return None
    whole = sizes.groups // tiling.lanes
    # With narrow vectors the code generator runs ahead with the loads of a wider tile, and spills.
    most = cpu.registers * 3 // 4 if cpu.vector_bytes > 16 else 8
    vectors = max(each for each in range(1, most + 1) if whole % each == 0)
    source = stored(stage, stage.maths.left)
    is_far = 2 * source.dtype.bytes_for(source.layout.span()[1]) > _BEYOND_THE_CACHES
    pays = sizes.taps[-1] <= (3 if is_far else 2) * stride
    return tiling._replace(vectors=vectors) if pays and vectors >= 4 else None


def nanoseconds(stage: WindowProduct, vector_steps: float, cpu: Capabilities) -> float:
    """Of a kernel that takes so many multiplications for each vector of the result."""
    sizes, dtype = Sizes.of(stage), stage.maths.total.dtype
    columns = sizes.groups * sizes.columns
    epilogue = weigh(*(write.value for write in stage.maths.writes)).operations + 2
    operations = sizes.pixels * ceiling(columns, cpu.lanes(dtype)) * (vector_steps + epilogue)
    moved = (
        sizes.pixels * columns + sizes.batch * math.prod(sizes.source) * sizes.groups * sizes.depth
    )
    return operations / VECTOR_OPERATIONS_PER_NANOSECOND + 4 * moved / BYTES_PER_NANOSECOND


def wanted_tasks(time: float, cpu: Capabilities) -> int:
    return min(4 * cpu.cores, 1 + int(time) // 1500)


def _within_memory(planes: Planes, block: Block, channels: int) -> Block:
    """Windows that lie far apart stage much for each pixel, so a block then has fewer.

    It stops short where little more would be saved, since each block stages the halo anew.
    """

    def staged(each: Block) -> int:
        return planes.staged_type.bytes_for(each.images * math.prod(planes.reach(each)) * channels)

    most, pixels = max(_MOST_STAGED_BYTES, 2 * staged(planes.block(1, block.columns))), block.pixels
    while planes.is_staged and staged(block) > most:
        pixels //= 2
        block = planes.block(pixels, block.columns)
    return block


def _block(planes: Planes, tiling: Tiling, chunked: bool, wanted: int) -> Block:
    """The pixels' source stays in the second cache while all the weights pass by."""
    sizes, cpu, width = planes.sizes, planes.cpu, tiling.width
    columns = sizes.columns * (sizes.groups if tiling.lane_groups else 1)
    shrinking = math.prod(sizes.source) / max(math.prod(sizes.result), 1)
    size = planes.staged_type.bits // 8
    if tiling.lane_groups:
        share = even_block(columns, 64 if planes.is_staged or not planes.flat else 2048, width)
        per_pixel = share * size * max(shrinking, 1)
    else:
        share = even_block(columns, 2048 if planes.flat else 256, width)
        per_pixel = sizes.depth * size * max(shrinking, 1) + 4 * width * chunked
    per_pixel += 4 * share * (not planes.flat)
    pixels = min(max(int(cpu.level2_bytes / 3 / max(per_pixel, 1)), _FEWEST_PIXELS), _MOST_PIXELS)
    weights = math.prod(sizes.taps) * sizes.depth
    channels = share if tiling.lane_groups else sizes.depth
    block = _within_memory(planes, planes.block(pixels, share), channels)
    if tiling.lane_groups and planes.flat and not planes.is_staged:
        # Cores that wrote parts of the same pixels would prefetch each other's lines.
        for fewest, enough in ((48, wanted), (24, min(wanted, 2 * cpu.cores))):
            while block.pixels >= fewest and math.prod(planes.tasks(block, columns)) < enough:
                block = planes.block(block.pixels // 2, block.columns)
        wanted = min(wanted, cpu.cores)
    # Each cut has the other side read once more, so cut whichever is the larger.
    while (tasks := math.prod(planes.tasks(block, columns))) < wanted:
        by_columns = weights * block.columns * size > block.pixels * per_pixel
        if block.columns > width and (by_columns or block.pixels < 48):
            following = block._replace(columns=even_block(columns, block.columns // 2, width))
        else:
            following = planes.block(block.pixels // 2, block.columns)
        is_costly = by_columns != (following.columns < block.columns) or planes.is_staged
        if following == block or following.pixels < 24 or (is_costly and tasks % cpu.cores == 0):
            break
        block = following
    return block


class _Fitting:
    def __init__(self, stage: WindowProduct, cpu: Capabilities, schedule: Schedule) -> None:
        self.cpu, self.narrow = cpu, narrowed(stage, cpu)
        stage, dot, _, *zeros = self.narrow
        self.sizes = sizes = Sizes.of(stage)
        self.summed = dot.total if dot else stage.maths.total.dtype
        self.tiling = tiling_of(
            sizes.groups,
            sizes.columns,
            sizes.depth,
            self.summed,
            dot,
            cpu,
            bool(operand_names(stage.maths.right)),
        )
        self.by_lane, is_staged = (
            bool(self.tiling.lane_groups),
            _needs_staging(stage, self.tiling, dot),
        )
        bursts = None if is_staged else _in_bursts(stage, self.tiling, cpu)
        self.tiling, self.reads_bursts = bursts or self.tiling, bursts is not None
        stage = _without_idle_strides(stage) if is_staged else stage
        self.weights = weights_in_panels(stage, self.tiling, dot, schedule)
        self.stage, names = (
            self.weights.stage,
            [each.attribute for each in zeros if each is not None],
        )
        self.planes = Planes(self.stage, dot, is_staged, self.tiling.width, cpu, names)
        self.steps = self.tiling.steps
        self.padded, self.taps = round_up(sizes.depth, self.steps), most_taps(stage)
        self.depth = self.padded * math.prod(sizes.taps)
        self.columns = sizes.columns * (sizes.groups if self.by_lane else 1)
        """Of a group of tasks: lanes pay no heed to the convolution's groups."""
        right = self.stage.maths.right
        self.weight_bytes = stored(self.stage, right).dtype.bits // 8 if operand_names(right) else 1
        self.longest = min(cpu.level2_bytes // 4 // (self.tiling.width * self.weight_bytes), 8192)
        """The depth of a panel that stays in the second cache."""
        self.on_matrix_unit = self.suits_a_matrix_unit()
        if dot and self.on_matrix_unit:
            self.longest = matrix_unit.longest_chunk(dot, cpu)
        # Whole taps keep the runs long.
        unit = self.padded if 0 < self.padded <= self.longest else max(16, 2 * self.steps)
        if self.on_matrix_unit and self.padded > self.longest:
            unit = matrix_unit.LINES * self.steps
        self.chunk = (
            self.depth if self.by_lane else even_block(self.depth, self.longest * 5 // 4, unit)
        )

    def suits_a_matrix_unit(self) -> bool:
        dot = self.narrow.dot
        return (
            dot is not None
            and bool(dot.on_matrix_unit)
            and (self.by_lane, self.tiling.spread, self.weights.has_panels) == (False, 1, True)
            and self.narrow.right_zero is None
            and min(self.padded // dot.steps, self.columns, self.sizes.pixels) >= matrix_unit.LINES
        )

    def recipe(self, blocks: BlockRecipe) -> WindowRecipe:
        stage, cpu, dot, (vectors, _, groups, _, spread) = (
            self.stage,
            self.cpu,
            self.narrow.dot,
            self.tiling,
        )
        is_fused = dot.accumulates if dot else self.summed.is_float and stage.kind != "max"
        height = tile_height(vectors, cpu, is_fused)
        if self.tiling.pairs:
            height = min(height, (cpu.registers - 2 + is_fused) // (self.sizes.depth + 1))
        recipe = WindowRecipe(blocks, stage.kind, height, vectors, self.narrow.corrected, groups)
        if self.reads_bursts:
            return recipe._replace(height=1)
        if self.by_lane:
            # Only the edges are then left to the listed pixels, so those need less code.
            sliding = self.sliding()
            return recipe._replace(sliding=sliding, height=min(height, 4) if sliding else height)
        has_panels = self.weights.has_panels
        is_large = self.depth * self.columns * self.weight_bytes > cpu.level2_bytes // 2
        is_narrow = math.prod(self.sizes.taps) == 1 and self.columns <= min(128, self.sizes.depth)
        return recipe._replace(
            height=matrix_unit.HEIGHT if self.on_matrix_unit else height,
            unroll=2 if is_fused and has_panels and self.padded % (2 * self.steps) == 0 else 1,
            right_zero=self.narrow.right_zero,
            has_panels=has_panels,
            has_chunks=self.chunk < self.depth,
            prefetches=is_large and has_panels and not (stage.flipped or self.on_matrix_unit),
            spread=spread,
            fetches_source=is_narrow and not (self.planes.is_staged or self.on_matrix_unit),
            in_rows=() if blocks.finishing or self.on_matrix_unit else self.in_rows(blocks),
        )

    def in_rows(self, blocks: BlockRecipe) -> tuple[str, ...]:
        axes = self.stage.axes
        return tuple(
            name
            for name, dtype, steps, _ in blocks.patterns
            if name in self.planes.finished
            and dtype is not INDEX
            and (steps[axes.result[-1]], steps[axes.column]) == ("any", "unit")
        )

    def sliding(self) -> Sliding | None:
        (stride, dilation, _, spacing), taps = self.stage.windows[-1], self.sizes.taps[-1]
        is_dense = dilation == spacing == 1 and stride <= taps <= _MOST_SLIDING_TAPS
        if self.tiling.lane_groups != (1, 1) or not is_dense:
            return None
        registers, vectors = self.cpu.registers - 2, self.tiling.vectors
        if operand_names(self.stage.maths.right):
            tallest = (registers - (2 * taps + 2 if registers > 16 else taps)) // vectors
        else:
            tallest = (registers // vectors - taps) // stride + 1
            # With little to share, short strips read memory more nearly in its order.
            tallest = min(tallest, 1 if self.is_streamed() else 2) if stride > 1 else tallest
        tallest = min(tallest, 12)
        heights = tuple(each for each in (8, 4, 2, 1) if each < tallest - each // 4)
        return Sliding(taps, stride, (tallest, *heights)) if tallest > 0 else None

    def stride_of(self, name: str, axis: int) -> int:
        return self.stage.accesses[name].layout.dimensions[axis].stride

    def joins_taps(self) -> bool:
        """Whether a line of taps is one stretch of memory on both sides."""
        last, arguments = self.stage.windows[-1], self.weights.arguments
        source = operand_names(self.stage.maths.left)[0]
        is_dense = self.stride_of(source, self.stage.axes.source[-1]) == self.padded
        return (
            last.dilation == last.spacing == 1
            and (self.planes.is_staged or is_dense)
            and arguments["weights_tap", len(self.taps) - 1] == self.padded * self.weights.line
        )

    def runs(self) -> int:
        """The most that a pixel has."""
        return math.prod(self.taps[:-1] if self.by_lane or self.joins_taps() else self.taps)

    def gathered_line(self) -> int:
        """For a matrix unit: an odd number of cache lines, with each run in whole ones."""
        runs = min(self.runs(), self.chunk // self.padded + 2)
        return (ceiling(self.chunk * self.weight_bytes, CACHE_LINE) + runs | 1) * CACHE_LINE

    def areas(self, recipe: WindowRecipe, block: Block, panels: int) -> dict[str, int]:
        """In bytes. `panels` are the columns that a strip passes over."""
        tallest = max(recipe.height, recipe.sliding.heights[0] if recipe.sliding else 0)
        waiting = block.pixels if recipe.has_chunks else tallest
        for_the_unit = {}
        if self.on_matrix_unit:
            for_the_unit["gathered"] = recipe.height * self.gathered_line()
            for_the_unit["products"] = self.summed.bytes_for(recipe.height * panels)
        return {
            **for_the_unit,
            **dict.fromkeys(("offsets", "indices"), S64.bytes_for(block.pixels + TABLE_MARGIN)),
            "runs": S64.bytes_for(RUN_WORDS * self.runs()),
            "column_sums": S32.bytes_for(panels),
            "zero_points": S32.bytes_for(block.columns),
            "row_sums": S32.bytes_for(recipe.height),
            "pairs": self.summed.bytes_for(block.columns * self.depth) * self.tiling.pairs,
            "sums": self.stage.maths.total.dtype.bytes_for(waiting * panels),
        }

    def prefetching(self, recipe: WindowRecipe, block: Block, panels: int) -> dict[Hashable, int]:
        """Among others, the bytes of weights to fetch in each turn, and the last place to start.

        Fetching from a page that is not mapped is slow each time, so it keeps within the weights.
        """
        strips = (
            ceiling(block.pixels, recipe.height) * math.prod(self.taps) / math.prod(self.sizes.taps)
        )
        turn = self.tiling.width * self.steps * recipe.unroll * self.weight_bytes
        # Strips at the edges skip taps, so there is a margin.
        pace = min(round(turn / max(0.75 * strips, 1)), CACHE_LINE)
        fetched = pace * strips * panels * self.chunk * self.weight_bytes / turn
        whole = self.sizes.groups * self.columns * self.depth * self.weight_bytes
        stage = self.stage
        pixel = self.stride_of(operand_names(stage.maths.left)[0], stage.axes.source[-1])
        return {
            "prefetch_pace": pace,
            "last_prefetch": max(0, whole - int(fetched)),
            "next_strip": recipe.height * stage.windows[-1].stride * pixel,
            "has_distant_result": self.bytes_moved()[1] > self.cpu.level2_bytes,
        }

    def bytes_moved(self) -> list[int]:
        """Of the source and of the result."""
        tensors = (
            stored(self.stage, self.stage.maths.left),
            self.stage.accesses[self.planes.names[0]],
        )
        return [each.dtype.bytes_for(each.layout.span()[1]) for each in tensors]

    def is_streamed(self) -> bool:
        return sum(self.bytes_moved()) > _BEYOND_THE_CACHES and not self.planes.is_staged

    def ahead(self) -> dict[Hashable, int]:
        """How many bytes in advance a sliding window asks for its source and its result."""
        source, result = self.bytes_moved()
        # Pooling with a stride then reads in order, which the hardware follows better unaided.
        in_order = self.stage.windows[-1].stride > 1 and not operand_names(self.stage.maths.right)
        distance = _PREFETCH_BYTES * (self.is_streamed() and not in_order)
        return {"source_ahead": distance, "result_ahead": distance * (2 * result > source)}

    def panels(self, block: Block) -> int:
        """The columns that a strip passes over, before the next strip has its turn."""
        width, lines = self.tiling.width, math.prod(self.taps[:-1])
        if self.reads_bursts:
            return block.columns
        if self.on_matrix_unit:  # A strip's sums wait in the first cache.
            return even_block(block.columns, 4 * matrix_unit.HEIGHT, width)
        if not self.by_lane:
            return even_block(block.columns, self.longest * width // max(self.depth, 1), width)
        # What neighbouring lines of the result share should stay in the first cache.
        shared = self.planes.staged_type.bytes_for(lines * self.planes.reach(block)[-1])
        most = self.cpu.level1_bytes * 3 // 4 // max(shared + self.depth * self.weight_bytes, 1)
        overlaps = lines > math.prod(each.stride for each in self.stage.windows[:-1])
        is_better = most >= width and overlaps and not self.is_streamed()
        return even_block(block.columns, most, width) if is_better else block.columns

    def launch(self) -> Launch:
        stage, sizes, planes, dot = self.stage, self.sizes, self.planes, self.narrow.dot
        width, several = self.tiling.width, sizes.groups > 1 and not self.by_lane
        channels = width * sizes.depth // sizes.columns if self.by_lane else sizes.depth * several
        blocks, description = planes.describe(sizes.columns * several, channels)
        recipe = self.recipe(blocks)
        work = math.prod(self.taps) * self.padded / self.steps
        work *= (1 if dot or self.summed.is_float else 3) * ceiling(self.tiling.lanes, self.columns)
        time = nanoseconds(stage, work, self.cpu)
        block = _block(planes, self.tiling, recipe.has_chunks, wanted_tasks(time, self.cpu))
        panels = self.panels(block)
        line = block.columns * sizes.depth // sizes.columns if self.by_lane else self.padded
        arguments, areas = description.arguments, self.areas(recipe, block, panels)
        tasks, scratch_bytes = planes.lay_out(arguments, block, self.columns, line, areas)
        arguments |= self.weights.arguments | {
            **self.prefetching(recipe, block, panels),
            **self.ahead(),
        }
        arguments |= {"block": panels, "chunk": self.chunk, "joins_taps": self.joins_taps()}
        by = f" by {dot.on_matrix_unit if self.on_matrix_unit else dot.instruction}" if dot else ""
        detail = (
            f"tiles of {recipe.height} x {width}{by}, blocks "
            f"of {(block.images, *block.spatial)} pixels x {block.columns}, "
            f"source {'staged' if planes.is_staged else 'in place'}, "
            f"result {'from a plane of sums' if blocks.finishing else 'written directly'}"
        )
        launch = Launch(
            "lane_wise_window" if self.by_lane else "window_product",
            detail,
            (lane_wise if self.by_lane else window_product).generate,
            recipe,
            arguments,
            tasks,
            time,
            scratch_bytes,
            description.shares_bytes([write.name for write in stage.maths.writes]),
        )
        if not self.on_matrix_unit:
            return launch
        arguments["gathered_line"] = self.gathered_line()
        return launch._replace(
            implementation="matrix_unit_windows", generate=matrix_windows.generate
        )


def general_windows(
    stage: WindowProduct, cpu: Capabilities, schedule: Schedule
) -> tuple[list[Fold], Launch]:
    """Any types and layouts. The folds come first: they pack the weights, if need be."""
    fitting = _Fitting(stage, cpu, schedule)
    return fitting.weights.packing, fitting.launch()
