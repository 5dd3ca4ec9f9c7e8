"""Where each element of a tensor lies. Strides, blocks, broadcasts and groups are all one idea.

An index along a dimension is written in mixed radix: one digit for each block, innermost last,
and whatever is left for the outer stride. A broadcast is a stride of 0, and a scale shared by a
group of 32 is a block of extent 32 and stride 0, so a kernel needs no other way to find an operand.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_RANK = 32


class Dimension(NamedTuple):
    """One logical axis. Strides count elements."""

    size: int
    stride: int
    """Of the outermost factor."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The inner (extent, stride) factors, outermost first."""
    start: int = 0
    """Where index 0 lies within its outermost block; only a subtensor's is not 0."""
    padding: int = 0
    """How many indices past `size` this tensor owns, to be written as zero."""

    @property
    def block_size(self) -> int:
        return math.prod([extent for extent, _ in self.blocks])

    def offset_of(self, index: int) -> int:
        index += self.start
        offset = 0
        for extent, stride in reversed(self.blocks):
            index, digit = divmod(index, extent)
            offset += digit * stride
        return offset + index * self.stride

    def cut(self, first: int, size: int) -> tuple[Dimension, int]:
        """The indices from `first` on, and how far that moves the layout's offset."""
        if not self.blocks:
            return Dimension(size, self.stride), first * self.stride
        outer, start = divmod(self.start + first, self.block_size)
        return Dimension(size, self.stride, self.blocks, start), outer * self.stride

    def reach(self) -> tuple[int, int]:
        """The lowest and highest offsets of a dimension that is not empty, padding included."""
        last = self.size + self.padding - 1
        if not self.blocks:
            return min(0, last * self.stride), max(0, last * self.stride)
        # Digits are independent except in the first and last block of each level, so the
        # extremes lie at the two ends or next to a block boundary nearest to an end.
        candidates, period = {0, last}, 1
        for extent, _ in reversed(self.blocks):
            period *= extent
            for boundary in (
                -self.start % period or period,
                last - (last + self.start) % period,
            ):
                candidates.update(index for index in (boundary - 1, boundary) if 0 <= index <= last)
        offsets = [self.offset_of(index) for index in candidates]
        return min(offsets), max(offsets)


class Layout(NamedTuple):
    """An offset in elements and a `Dimension` for each logical axis."""

    dimensions: tuple[Dimension, ...]
    offset: int = 0

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Layout:
        return Layout(tuple(map(Dimension, shape, strides)), offset)

    @staticmethod
    def row_major(shape: Sequence[int]) -> Layout:
        return Arrangement(tuple(range(len(shape)))).layout(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([dimension.size for dimension in self.dimensions])

    @property
    def is_blocked(self) -> bool:
        return any(dimension.blocks or dimension.padding for dimension in self.dimensions)

    @property
    def is_empty(self) -> bool:
        return any(dimension.size == 0 for dimension in self.dimensions)

    def is_steady(self, axes: Iterable[int]) -> bool:
        """Whether one element serves all along `axes`. Along an empty one there may be none."""
        return all(
            each.size == 1 or (each.size and not (each.stride or any(at for _, at in each.blocks)))
            for each in map(self.dimensions.__getitem__, axes)
        )

    def span(self) -> tuple[int, int]:
        """The half-open range of element offsets that the tensor touches, padding included."""
        if self.is_empty:
            return 0, 0
        low = high = self.offset
        for dimension in self.dimensions:
            least, most = dimension.reach()
            low, high = low + least, high + most
        return low, high + 1

    def first_element(self) -> Layout:
        return Layout((), self.offset + sum(each.offset_of(0) for each in self.dimensions))

    def memory_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. One with no say (broadcast, size 1) stays put."""
        moving = [
            axis for axis, each in enumerate(self.dimensions) if each.size > 1 and each.stride
        ]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.dimensions[axis].stride)))
        return tuple(
            [next(ranked) if axis in moving else axis for axis in range(len(self.dimensions))]
        )

    def permute(self, axes: Sequence[int | None]) -> Layout:
        """Axis i of the result is `axes[i]` of this layout; None inserts an axis of size 1."""
        single = Dimension(1, 0)
        return Layout(
            tuple([single if axis is None else self.dimensions[axis] for axis in axes]), self.offset
        )

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Layout:
        """A box inside this layout. It owns padding only along axes that it takes whole."""
        dimensions, offset = [], self.offset
        for dimension, size, first in zip(self.dimensions, shape, offsets, strict=True):
            part, moved = (dimension, 0) if size == dimension.size else dimension.cut(first, size)
            dimensions.append(part)
            offset += moved
        return Layout(tuple(dimensions), offset)

    def spread(self, shape: Sequence[int]) -> Layout:
        """Stretch over `shape`, aligned at the right. A size that divides makes groups."""
        missing = len(shape) - len(self.dimensions)
        dimensions = [Dimension(size, 0) for size in shape[:missing]]
        offset = self.offset
        for dimension, size in zip(self.dimensions, shape[missing:], strict=True):
            if dimension.size == size:
                dimensions.append(dimension)
            elif dimension.size == 1 or size == 0:
                offset += dimension.offset_of(0)
                dimensions.append(Dimension(size, 0))
            else:
                group = size // dimension.size
                blocks = (*dimension.blocks, (group, 0))
                dimensions.append(
                    Dimension(size, dimension.stride, blocks, dimension.start * group)
                )
        return Layout(tuple(dimensions), offset)


class Arrangement(NamedTuple):
    """A dense layout without its sizes: what a tag says, and what run-time sizes leave known."""

    order: tuple[int, ...]
    """The axes from outermost to innermost."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The (axis, extent) blocks that lie inside all of those, outermost first."""

    def layout(self, shape: Sequence[int]) -> Layout:
        stride = 1
        inner: list[tuple[tuple[int, int], ...]] = [()] * len(shape)
        block_sizes = [1] * len(shape)
        for axis, extent in reversed(self.blocks):
            if extent > 1:
                inner[axis] = ((extent, stride), *inner[axis])
                block_sizes[axis] *= extent
                stride *= extent
        dimensions = [Dimension(0, 0)] * len(shape)
        for axis in reversed(self.order):
            size, block_size = shape[axis], block_sizes[axis]
            dimensions[axis] = Dimension(size, stride, inner[axis], 0, -size % block_size)
            stride *= max(1, -(-size // block_size))
        return Layout(tuple(dimensions))
