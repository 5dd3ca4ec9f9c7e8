"""A block's pixels, sorted into regions in which the same taps meet the source.

Tiles then skip the padding and have no tests in their loops. Along an axis, a zone is a run of
results with the same taps; a region is a zone of each axis. All is worked out by the kernel, so a
new size costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S64
from primforge.ir.expr import Expr, greater, lesser, where
from primforge.ir.kernel import Variable, advance, broadcast, lane_numbers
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


class _Line(NamedTuple):
    """One axis of a region, with what a step along it adds to both tables."""

    length: Expr
    steps: tuple[Expr, Expr]


def _fill(blocks: Blocks, lines: Sequence[_Line], starts: Sequence[Expr], size: Variable) -> None:
    kernel, (count, steps), lanes = blocks.kernel, lines[0], blocks.cpu.lanes(S64)
    is_last, at = len(lines) == 1, size.get()
    if not is_last:
        with kernel.loop(0, count, never_empty=True) as index:
            moved = [start + index * step for start, step in zip(starts, steps, strict=True)]
            _fill(blocks, lines[1:], moved, size)
        return
    ramps = [kernel.let(lane_numbers(lanes, S64) * step) for step in steps]
    with kernel.loop(0, count, lanes, never_empty=True, is_short=True) as index:
        for name, start, step, ramp in zip(
            ("offsets", "indices"), starts, steps, ramps, strict=True
        ):
            address = advance(blocks.area(name, at, S64), index, S64)
            kernel.store(address, broadcast(ramp + (start + index * step), lanes))
    size.set(at + count)


def list_pixels(blocks: Blocks, region: Sequence[Zone]) -> Expr:
    """Fill the tables "offsets", into the source, and "indices". The result is their length."""
    argument, images = blocks.argument, blocks.images
    index, (per_image, *per_axis) = blocks.index_steps()
    step = blocks.stride(blocks.source, 0)
    lines = [_Line(images.stop - images.first, (step, per_image))]
    offset, index = images.first * step, index + images.first * per_image
    for number, (zone, per_result) in enumerate(zip(region, per_axis, strict=True)):
        step = blocks.stride(blocks.source, blocks.axes.source[number])
        steps = step * argument(("stride", number)), per_result * argument(("spacing", number))
        lines.append(_Line(zone.results, steps))
        offset, index = offset + zone.source * step, index + zone.result * per_result
    size = blocks.kernel.variable(0)
    _fill(blocks, lines, (offset, index), size)
    return size.get()
