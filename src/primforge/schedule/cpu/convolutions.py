"""The rules that fit the window kernel to a problem: its instruction, its tile and its blocks.

Only the chunk of depth bears on the order of a sum, and it follows from the weights alone.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.core.dtypes import F32, S32, S64
from primforge.core.layout import Dimension
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, constant
from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import Fold, WindowProduct, operand_names, reduced
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu import narrowing, window_product
from primforge.schedule.cpu.costs import BYTES_PER_NANOSECOND, VECTOR_OPERATIONS_PER_NANOSECOND
from primforge.schedule.cpu.narrowing import COLUMN_SUM, ROW_SUM
from primforge.schedule.cpu.panels import tile_height
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.cpu.window_planes import Block, Planes, has_plain_channels
from primforge.schedule.cpu.window_product import RIGHT_ZERO, RUN_WORDS, TERMS, WindowRecipe
from primforge.schedule.cpu.window_regions import TABLE_MARGIN
from primforge.schedule.cpu.window_weights import Tiling, tiling_of, weights_in_panels
from primforge.schedule.problem import weigh
from primforge.schedule.windows import Sizes, most_taps, stored

_PIXELS_WORTH_ROUNDING_FOR = 128
_FEWEST_PIXELS, _MOST_PIXELS = 96, 1024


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
    by_lane = bool(tiling_of(sizes.groups, sizes.columns, sizes.depth, S32, cpu).lane_groups)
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
    if tiling.lane_groups:
        return sizes.groups * sizes.columns % tiling.width != 0
    if dot:
        return dtype is not dot.left or sizes.depth % dot.steps != 0
    return left.operation != "operand" or dtype is not left.dtype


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
    block = planes.block(pixels, share)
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


def window_product_launch(
    stage: WindowProduct, cpu: Capabilities, schedule: Schedule
) -> tuple[list[Fold], Launch]:
    """Any types and layouts. The folds come first: they pack the weights, if need be."""
    stage, dot, corrected, left_zero, right_zero = narrowed(stage, cpu)
    sizes, summed = Sizes.of(stage), dot.total if dot else stage.maths.total.dtype
    tiling = tiling_of(sizes.groups, sizes.columns, sizes.depth, summed, cpu)
    is_staged, by_lane = _needs_staging(stage, tiling, dot), tiling.lane_groups is not None
    stage = _without_idle_strides(stage) if is_staged else stage
    stage, packing, has_panels, weights = weights_in_panels(stage, tiling, dot, schedule)
    zeros = [each.attribute for each in (left_zero, right_zero) if each is not None]
    planes, width = Planes(stage, dot, is_staged, tiling.width, cpu, zeros), tiling.width
    columns = sizes.columns * (sizes.groups if by_lane else 1)
    channels = width * sizes.depth // sizes.columns if by_lane else sizes.depth * (sizes.groups > 1)
    blocks, description = planes.describe(
        columns * (columns < stage.shape[stage.axes.column]), channels
    )

    steps = dot.steps if dot and not by_lane else 1
    padded, taps = round_up(sizes.depth, steps), most_taps(stage)
    depth = padded * math.prod(sizes.taps)
    size = stored(stage, stage.maths.right).dtype.bits // 8 if stage.maths.sides or dot else 0
    longest = min(cpu.level2_bytes // 4 // (width * max(size, 1)), 8192)
    chunk = depth if by_lane else even_block(depth, longest * 5 // 4, 16)
    if chunk < depth and padded <= longest:
        chunk = even_block(depth, longest * 5 // 4, padded)  # Whole taps keep the runs long.
    is_fused = dot.accumulates if dot else summed.is_float and stage.kind != "max"
    unroll = 2 if not by_lane and is_fused and has_panels and padded % (2 * steps) == 0 else 1
    is_large = depth * columns * size > cpu.level2_bytes // 2
    recipe = WindowRecipe(
        blocks, stage.kind, tile_height(tiling.vectors, cpu, is_fused), tiling.vectors, unroll,
        tiling.lane_groups, corrected, right_zero, has_panels, chunk < depth,
        is_large and has_panels and not by_lane and not stage.flipped,
    )  # fmt: skip

    work = math.prod(taps) * padded / steps * (1 if dot or summed.is_float else 3)
    time = nanoseconds(stage, work * (1 if by_lane else ceiling(tiling.lanes, columns)), cpu)
    block = _block(planes, tiling, recipe.has_chunks, wanted_tasks(time, cpu))
    panels = (
        block.columns
        if by_lane
        else even_block(block.columns, longest * width // max(depth, 1), width)
    )
    line = block.columns * sizes.depth // sizes.columns if by_lane else padded
    apart = stored(stage, stage.maths.left).layout.dimensions[stage.axes.source[-1]].stride
    last = stage.windows[-1]
    joins = (last.dilation, last.spacing, line if is_staged else apart) == (
        1,
        1,
        padded,
    ) and weights["weights_tap", len(taps) - 1] == padded * weights.get("weights_line", 0)
    total_bytes = stage.maths.total.dtype.bits // 8
    table = S64.bytes_for(block.pixels + TABLE_MARGIN)
    areas = {
        "offsets": table,
        "indices": table,
        "runs": S64.bytes_for(RUN_WORDS * math.prod(taps[:-1] if by_lane or joins else taps)),
        "column_sums": S32.bytes_for(panels),
        "zero_points": S32.bytes_for(block.columns),
        "row_sums": S32.bytes_for(recipe.height),
        "sums": (block.pixels if recipe.has_chunks else recipe.height) * panels * total_bytes,
    }
    arguments = description.arguments
    tasks, scratch_bytes = planes.lay_out(arguments, block, columns, line, areas)
    strips = ceiling(block.pixels, recipe.height) * math.prod(taps) / math.prod(sizes.taps)
    pace = width * steps * unroll * size / max(0.75 * strips, 1)
    arguments |= weights
    arguments |= {
        "block": panels,
        "chunk": chunk,
        "sums_line": panels,
        "joins_taps": joins,
        "prefetch_pace": min(math.ceil(pace), CACHE_LINE),
    }
    name = "lane_wise_window" if by_lane else "window_product"
    detail = (
        f"tiles of {recipe.height} x {width}{f' by {dot.instruction}' if dot else ''}, blocks of "
        f"{(block.images, *block.spatial)} pixels x {block.columns}, "
        f"source {'staged' if is_staged else 'in place'}, "
        f"result {'from a plane of sums' if blocks.finishing else 'written directly'}"
    )
    is_serial = description.shares_bytes([write.name for write in stage.maths.writes])
    return packing, Launch(
        name,
        detail,
        window_product.generate,
        recipe,
        arguments,
        tasks,
        time,
        scratch_bytes,
        is_serial,
    )
