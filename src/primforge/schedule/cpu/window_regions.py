"""A block's pixels, sorted into regions in which the same taps meet the source.

Tiles then skip the padding and have no tests in their loops. Along an axis, a zone is a run of
results with the same taps; a region is a zone of each axis. All is worked out by the kernel, so a
new size costs nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S64
from primforge.ir.expr import Expr, greater, lesser, where
from primforge.ir.kernel import advance, broadcast, lane_numbers
from primforge.schedule.cpu.vectors import ZERO
from primforge.schedule.cpu.window_blocks import Blocks, ceiling_of

TABLE_MARGIN = 16
"""A table is written a vector at a time, beyond its end."""


class Zone(NamedTuple):
    result: Expr
    results: Expr
    """They lie a spacing apart."""
    tap: Expr
    taps: Expr
    source: Expr
    """What the first tap of the first result meets."""


def _quotient(blocks: Blocks, count: Expr, size: Expr) -> Expr:
    """Rounded up, and 0 for a negative count. The divisor is mostly 1, and dividing is slow."""
    result = blocks.kernel.variable(greater(count, 0))
    with blocks.kernel.when((count > 0) & (size > 1)):
        result.set(ceiling_of(count, size))
    return result.get()


def _phases(blocks: Blocks, number: int) -> Iterator[Zone]:
    """The results that have the same taps on the source's grid, wherever that ends."""
    kernel, argument, block = blocks.kernel, blocks.argument, blocks.spatial[number]
    taps, padding = argument(("extent", blocks.axes.taps[number])), argument(("padding", number))
    if not blocks.layout.is_spaced:
        start = block.first * argument(("stride", number)) - padding
        yield Zone(block.first, block.stop - block.first, ZERO, taps, start)
        return
    spacing, dilation, step = (
        argument((name, number)) for name in ("spacing", "dilation", "tap_step")
    )
    with kernel.loop(block.first, lesser(block.first + spacing, block.stop)) as result:
        found = kernel.variable(taps)
        with kernel.loop(0, lesser(taps, step)) as each:
            found.set(where((result - padding + each * dilation) % spacing == 0, each, found.get()))
        tap, results = found.get(), ceiling_of(block.stop - result, spacing)
        start = (result - padding + tap * dilation) // spacing
        yield Zone(result, results, tap, ceiling_of(taps - tap, step), start)


def _zones(blocks: Blocks, number: int) -> Iterator[Zone]:
    kernel, argument = blocks.kernel, blocks.argument
    size = argument(("extent", blocks.axes.source[number]))
    stride, apart, spacing, tap_step = (
        argument((name, number)) for name in ("stride", "source_step", "spacing", "tap_step")
    )
    for phase in _phases(blocks, number):
        done = kernel.variable(0)
        with kernel.repeat() as loop:
            before = done.get()
            start = kernel.let(phase.source + before * stride)
            first, stop = (
                lesser(_quotient(blocks, edge - start, apart), phase.taps) for edge in (0, size)
            )
            # A zone ends where the last tap before either edge of the source crosses it.
            count = phase.results - before
            for edge, taps in ((ZERO, first), (size, stop)):
                until = _quotient(blocks, edge - start - (taps - 1) * apart, stride)
                count = where(taps > 0, lesser(until, count), count)
            result, tap = phase.result + before * spacing, phase.tap + first * tap_step
            fields = result, count, tap, stop - first, start + first * apart
            yield Zone(*map(kernel.let, fields))
            done.set(before + count)
            loop.condition = before + count < phase.results


def regions(blocks: Blocks, outer: Sequence[Zone] = ()) -> Iterator[Sequence[Zone]]:
    if len(outer) == blocks.layout.rank:
        yield outer
        return
    for zone in _zones(blocks, len(outer)):
        yield from regions(blocks, [*outer, zone])


def phases(blocks: Blocks, outer: Sequence[Zone] = ()) -> Iterator[Sequence[Zone]]:
    """As `regions`, for a source that has its padding."""
    if len(outer) == blocks.layout.rank:
        yield outer
        return
    for zone in _phases(blocks, len(outer)):
        yield from phases(blocks, [*outer, Zone(*map(blocks.kernel.let, zone))])


class Line(NamedTuple):
    """Pixels at even steps. Each pair is an offset into the source, and a pixel's index."""

    length: Expr
    starts: Sequence[Expr]
    steps: Sequence[Expr]


def lines_of(blocks: Blocks, region: Sequence[Zone], slots: Sequence[Expr] = ()) -> Iterator[Line]:
    """Along the last axis. With the `slots` between neighbours, offsets count those from 0."""
    argument, images = blocks.argument, blocks.images
    index, (per_image, *per_axis) = blocks.index_steps()
    step = blocks.stride(blocks.source, 0)
    axes = [(images.stop - images.first, (step, per_image))]
    starts = [images.first * step, index + images.first * per_image]
    for number, (zone, per_result) in enumerate(zip(region, per_axis, strict=True)):
        step = blocks.stride(blocks.source, blocks.axes.source[number])
        steps = step * argument(("stride", number)), per_result * argument(("spacing", number))
        axes.append((zone.results, steps))
        starts = [starts[0] + zone.source * step, starts[1] + zone.result * per_result]
    if slots:
        axes = [(count, (each, steps[1])) for (count, steps), each in zip(axes, slots, strict=True)]
        starts[0] = ZERO
    with contextlib.ExitStack() as loops:
        for length, steps in axes[:-1]:
            at = loops.enter_context(blocks.kernel.loop(0, length, never_empty=True))
            starts = [start + at * step for start, step in zip(starts, steps, strict=True)]
        yield Line(axes[-1][0], starts, axes[-1][1])


def list_pixels(blocks: Blocks, region: Sequence[Zone], slots: Sequence[Expr] = ()) -> Expr:
    """Fill the tables "offsets", into the source, and "indices". The result is their length."""
    kernel, lanes = blocks.kernel, blocks.cpu.lanes(S64)
    size = kernel.variable(0)
    for length, starts, steps in lines_of(blocks, region, slots):
        listed = size.get()
        with kernel.loop(0, length, lanes, never_empty=True, is_short=True) as at:
            for name, start, step in zip(("offsets", "indices"), starts, steps, strict=True):
                values = lane_numbers(lanes, S64) * step + (start + at * step)
                kernel.store(
                    advance(blocks.area(name, listed, S64), at, S64), broadcast(values, lanes)
                )
        size.set(listed + length)
    return size.get()
