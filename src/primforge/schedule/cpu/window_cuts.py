"""The rules that cut a convolution or a pooling into tasks, for a team of some size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from primforge.ir.capabilities import Capabilities
from primforge.schedule.blocks import ceiling, even_block
from primforge.schedule.cpu.costs import BYTES_PER_NANOSECOND
from primforge.schedule.cpu.teams import quickest
from primforge.schedule.cpu.window_planes import Block, Planes
from primforge.schedule.cpu.window_weights import Tiling

_FEWEST_PIXELS, _MOST_PIXELS = 96, 1024
MOST_STAGED_BYTES = 8 << 20
_SHORTEST_LINE = 7
_PIXELS_A_REGION = 3
"""What the short strips at its ends cost."""
_NANOSECONDS_A_TASK = 150
_NANOSECONDS_A_SHARED_PIXEL = 30
"""Cores that write parts of the same pixel prefetch each other's lines."""


def _within_memory(planes: Planes, block: Block, channels: int) -> Block:
    """Windows that lie far apart stage much for each pixel, so a block then has fewer.

    It stops short where little more would be saved, since each block stages the halo anew.
    """

    def staged(each: Block) -> int:
        return planes.staged_type.bytes_for(each.images * math.prod(planes.reach(each)) * channels)

    most, pixels = max(MOST_STAGED_BYTES, 2 * staged(planes.block(1, block.columns))), block.pixels
    while planes.is_staged and staged(block) > most:
        pixels //= 2
        block = planes.block(pixels, block.columns)
    return block


def _halved(planes: Planes, tiling: Tiling, chunked: bool, wanted: int, cpu: Capabilities) -> Block:
    """The pixels' source stays in the second cache while all the weights pass by."""
    sizes, width = planes.sizes, tiling.width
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


def _shapes(planes: Planes, pixels: int) -> Iterator[Block]:
    """Smaller and larger ones. Halves and quarters of a small image share out better than lines."""
    most, result = pixels if planes.is_staged else max(pixels, 256), planes.sizes.result
    counts = sorted({pixels * quarters // 4 for quarters in (2, 3, 4, 6, 8, 12, 16, 24, 32)})
    counts = [count for count in counts if 0 < count <= most]
    yield from (planes.block(count, 0) for count in counts)
    for parts, count in itertools.product((2, 4), counts) if len(result) == 2 else ():
        if _SHORTEST_LINE <= (line := ceiling(result[1], parts)) <= count // 2:
            yield Block(1, (even_block(result[0], count // line), line), 0)


def _evened(planes: Planes, tiling: Tiling, block: Block, time: float, cores: int) -> Block:
    """Among many cores, a few tasks too many or too few leave much of the team idle."""
    sizes, by_lane = planes.sizes, bool(tiling.lane_groups)
    columns = sizes.columns * (sizes.groups if by_lane else 1)
    if math.prod(planes.tasks(block, columns)) >= 8 * cores or time < 3000 * cores:
        return block
    each = time / (sizes.pixels * sizes.groups * sizes.columns)

    def cost(other: Block) -> tuple[int, float]:
        regions = 1 if sizes.taps[-1] == 1 else 3 if other.spatial[-1] >= sizes.result[-1] else 2
        regions = other.pixels // other.spatial[-1] if by_lane else regions
        work = (other.pixels + _PIXELS_A_REGION * regions) * other.columns * each
        pixels = other.images * math.prod(planes.reach(other)) * (1 + planes.is_staged)
        source = planes.staged_type.bytes_for(pixels * (other.columns if by_lane else sizes.depth))
        work += other.pixels * (other.columns < columns) * _NANOSECONDS_A_SHARED_PIXEL
        tasks = math.prod(planes.tasks(other, columns))
        return tasks, work + source / BYTES_PER_NANOSECOND + _NANOSECONDS_A_TASK

    shares = {block.columns}
    if planes.flat and not by_lane:
        shares = {even_block(columns, block.columns * it // 2, tiling.width) for it in (1, 2, 4, 8)}
    shapes = dict.fromkeys(_shapes(planes, block.pixels))
    others = [shape._replace(columns=share) for shape in shapes for share in sorted(shares)]
    return quickest([block, *others], cost, cores)


def block_for(
    planes: Planes, tiling: Tiling, chunked: bool, time: float, cpu: Capabilities
) -> Block:
    """`time` is that of the whole on one core, in nanoseconds."""
    block = _halved(planes, tiling, chunked, min(4 * cpu.cores, 1 + int(time) // 1500), cpu)
    return _evened(planes, tiling, block, time, cpu.cores) if cpu.cores > 2 else block
