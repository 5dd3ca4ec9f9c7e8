"""A stage's axes as the plainest loops that visit them.

Blocked dimensions are cut into boxes in which every operand moves by a fixed stride, and
neighbouring loops that could be one are merged. So a schedule sees only strides, mostly along one
to three loops, whatever the tags were. What cannot be cut stays a blocked `Dimension`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from primforge.core.layout import Dimension, Layout

Step: TypeAlias = int | Dimension

_MAX_BOXES = 27


class Axis(NamedTuple):
    """One loop."""

    extent: int
    steps: tuple[Step, ...]
    """How each operand moves along it."""
    reduced: bool = False

    def distance(self, operand: int) -> int:
        """How far apart neighbours lie in one operand."""
        step = self.steps[operand]
        return abs(step if isinstance(step, int) else step.blocks[-1][1] or step.stride)

    def dimension(self, operand: int) -> Dimension:
        step = self.steps[operand]
        return Dimension(self.extent, step) if isinstance(step, int) else step


class Nest(NamedTuple):
    axes: list[Axis]
    """Outermost first."""
    offsets: tuple[int, ...]


def idle_axis(operands: int, reduced: bool = False) -> Axis:
    """A loop of one turn, for kernels that expect more loops than a problem has."""
    return Axis(1, (0,) * operands, reduced)


def whole_axis(size: int, dimensions: Sequence[Dimension], reduced: bool = False) -> Axis:
    return Axis(size, tuple([each if each.blocks else each.stride for each in dimensions]), reduced)


def _boxes(first: int, stop: int, periods: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover a range with (first, count, period) runs of whole, aligned blocks, largest first."""
    if first < stop:
        period = periods[-1]
        low, high = -(-first // period) * period, stop // period * period
        if low > high:
            yield from _boxes(first, stop, periods[:-1])
            return
        yield from _boxes(first, low, periods[:-1])
        if low < high:
            yield low, (high - low) // period, period
        yield from _boxes(high, stop, periods[:-1])


def _cut(size: int, dimensions: Sequence[Dimension], reduced: bool) -> list[Nest] | None:
    """One axis as strided boxes, or None if the operands' blocks do not line up."""
    found = {1}
    for dimension in dimensions:
        extents = [extent for extent, _ in reversed(dimension.blocks)]
        found.update(itertools.accumulate(extents, lambda product, extent: product * extent))
    periods = sorted(found)
    phase = max(dimensions, key=lambda dimension: dimension.block_size).start
    if any(outer % inner for inner, outer in itertools.pairwise(periods)) or any(
        (phase - dimension.start) % dimension.block_size for dimension in dimensions
    ):
        return None
    nests = []
    for start, count, period in _boxes(phase, phase + size, periods):
        first = start - phase
        digits = [(outer // inner, inner) for inner, outer in itertools.pairwise(periods)]
        digits = [(count, period), *reversed(digits[: periods.index(period)])]
        offsets = tuple(dimension.offset_of(first) for dimension in dimensions)
        axes = []
        for extent, step in digits:
            pairs = zip(dimensions, offsets, strict=True)
            steps = tuple(each.offset_of(first + step) - offset for each, offset in pairs)
            axes.append(Axis(extent, steps, reduced))
        nests.append(Nest(axes, offsets))
    return nests


def merge(axes: Sequence[Axis]) -> list[Axis]:
    """Drop loops of one turn, and join neighbours that every operand walks as one."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1 and all(type(step) is int for step in axis.steps):
            continue
        if merged and merged[-1].reduced == axis.reduced:
            for outer, inner in zip(merged[-1].steps, axis.steps, strict=True):
                if not isinstance(inner, int) or outer != inner * axis.extent:
                    break
            else:
                axis = Axis(merged.pop().extent * axis.extent, axis.steps, axis.reduced)
        merged.append(axis)
    return merged


def nests_of(
    shape: Sequence[int], layouts: Sequence[Layout], reduced_axes: Sequence[int], guide: int
) -> list[Nest]:
    """Boxes that cover the shape, with their loops in the memory order of operand `guide`."""
    nests = [Nest([], tuple([layout.offset for layout in layouts]))]
    for number, size in enumerate(shape):
        dimensions = [layout.dimensions[number] for layout in layouts]
        reduced = number in reduced_axes
        parts = _cut(size, dimensions, reduced) if any(each.blocks for each in dimensions) else None
        # A row's accumulators live in one launch, so a reduced axis must remain one box.
        if not parts or len(parts) > (1 if reduced else _MAX_BOXES // len(nests)):
            axis = whole_axis(size, dimensions, reduced)
            for nest in nests:
                nest.axes.append(axis)
        else:
            nests = [
                Nest(nest.axes + part.axes, tuple(map(int.__add__, nest.offsets, part.offsets)))
                for nest in nests
                for part in parts
            ]

    def outermost_first(axis: Axis) -> tuple[bool, float]:
        # An axis along which the guide stands still reads nothing new, so it goes outside.
        return axis.reduced, -(axis.distance(guide) or float("inf"))

    return [Nest(merge(sorted(nest.axes, key=outermost_first)), nest.offsets) for nest in nests]
