"""Which positions of an axis a sliding window meets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from primforge.core.errors import InvalidArgument


class Window(NamedTuple):
    """A window along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def steps(self, size: int, ceil_mode: bool = False) -> int:
        """In how many places it stands on an axis of this size."""
        room = size + self.before + self.after - self.reach
        last = -(-room // self.stride) if ceil_mode else room // self.stride
        if last < 0:
            raise InvalidArgument(f"{self} is larger than an axis of {size} with its padding")
        is_dropped = ceil_mode and last > 0 and last * self.stride >= size + self.before
        return last if is_dropped else last + 1

    def covered(self, steps: int) -> int:
        """The size of the shortest axis on which it stands in so many places."""
        return (steps - 1) * self.stride + self.reach - self.before - self.after

    def meetings(self, steps: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that ever lies on the axis, the steps at which it does, and where it lies."""
        # A window may be far longer than the axis, and then most taps come nowhere near it.
        lowest = (self.before - (steps - 1) * self.stride) // self.dilation
        highest = (self.before + size - 1) // self.dilation
        for tap in range(max(0, lowest), min(self.taps, highest + 1)):
            offset = tap * self.dilation - self.before
            first = max(0, -(offset // self.stride))
            last = min(steps - 1, (size - 1 - offset) // self.stride)
            if first <= last:
                start, end = first * self.stride + offset, last * self.stride + offset
                yield tap, slice(first, last + 1), slice(start, end + 1, self.stride)


def per_axis(given: Any, rank: int) -> list[Any]:
    return list(given) if isinstance(given, Sequence) or np.ndim(given) else [given] * rank


def windows(rank: int, kernel: Any, strides: Any, padding: Any, dilation: Any) -> list[Window]:
    by_axis = zip(*(per_axis(each, rank) for each in (kernel, strides, dilation)), strict=True)
    return [
        Window(*map(int, numbers), *map(int, per_axis(ends, 2)))
        for numbers, ends in zip(by_axis, per_axis(padding, rank), strict=True)
    ]
