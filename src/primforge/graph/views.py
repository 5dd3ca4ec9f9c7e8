"""The steps that move no element: each only sees its source's memory through another layout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ops.sizes import Shape, Unknown, agree


def reshaped(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """None if no strides can say it."""
    if layout.shape == shape:
        return layout
    if layout.is_empty:
        return Layout.row_major(shape)
    if layout.is_blocked:
        return None
    old, new = [each for each in layout.dimensions if each.size > 1], []
    left, stride = 1, 1  # Of the old axes that are taken so far and not yet dealt out.
    for size in reversed(shape):
        while left % size:
            outer = old.pop()
            if left == 1:
                stride = outer.stride
            elif outer.stride != left * stride:
                return None
            left *= outer.size
        new.append(Dimension(size, stride))
        left, stride = left // size, stride * size
    return Layout(tuple(reversed(new)), layout.offset)


def inverse_of(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([axes.index(axis) for axis in range(len(axes))])


def _kept(step: str, sizes: tuple[int | None, ...], source: Shape, shift: int) -> Shape:
    """`sizes`, with each None replaced by the source's size, `shift` axes further on."""
    if any(size is None and not 0 <= at < len(source) for at, size in enumerate(sizes, shift)):
        raise InvalidArgument(
            f"{step}: shape is {sizes} and x is {source}: None keeps the size of x on the same "
            "axis, and x has no such axis. Give a number."
        )
    return tuple([source[at] if size is None else size for at, size in enumerate(sizes, shift)])


@dataclass(frozen=True)
class Reshape:
    sizes: tuple[int | None, ...]

    def shape(self, source: Shape) -> Shape:
        sizes = _kept("reshape", self.sizes, source, 0)
        # The axes that are kept have no say in what -1 is, so they may be empty or not yet known.
        kept = [at for at, size in enumerate(self.sizes) if size is None]
        old = [size for at, size in enumerate(source) if at not in kept]
        new = [size for size in self.sizes if size is not None and size != -1]
        count, rest = math.prod(size for size in old if isinstance(size, int)), math.prod(new)
        fits = sizes.count(-1) <= 1 and min(new, default=0) >= 0
        if fits and any(isinstance(size, Unknown) for size in old):
            return tuple([Unknown() if size == -1 else size for size in sizes])
        if not fits or ((not rest or count % rest) if -1 in sizes else count != rest):
            raise InvalidArgument(
                f"reshape: shape is {self.sizes} and x is {source}: both must have the same number "
                "of elements. One size may be -1, if the others determine it."
            )
        return tuple([count // rest if size == -1 else size for size in sizes])

    def layout(self, source: Layout, shape: tuple[int, ...]) -> Layout | None:
        return reshaped(source, shape)


@dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]

    def shape(self, source: Shape) -> Shape:
        if sorted(self.axes) != list(range(len(source))):
            raise InvalidArgument(
                f"permute: axes is {self.axes} and x is {source}: it must name each axis of x "
                "once, as in (0, 2, 1)."
            )
        return tuple([source[axis] for axis in self.axes])

    def layout(self, source: Layout, shape: tuple[int, ...]) -> Layout | None:
        return source.permute(self.axes)


@dataclass(frozen=True)
class Expand:
    sizes: tuple[int | None, ...]

    def shape(self, source: Shape) -> Shape:
        sizes = _kept("expand", self.sizes, source, len(source) - len(self.sizes))
        pairs = zip(reversed(source), reversed(sizes), strict=False)
        if (
            len(sizes) < len(source)
            or any(isinstance(size, int) and size < 0 for size in sizes)
            or not all(old == 1 or agree(old, new) for old, new in pairs)
        ):
            raise InvalidArgument(
                f"expand: shape is {self.sizes} and x is {source}: counted from the last axis, "
                "each size of x must be 1 or that of shape. Write None to keep a size."
            )
        return sizes

    def layout(self, source: Layout, shape: tuple[int, ...]) -> Layout | None:
        return None if source.is_blocked else source.spread(shape)


@dataclass(frozen=True)
class Slice:
    bounds: tuple[tuple[int | None, int | None, int | None], ...]
    """A start, a stop and a step for each of the first axes."""

    def shape(self, source: Shape) -> Shape:
        if len(self.bounds) > len(source) or any(step == 0 for *_, step in self.bounds):
            raise InvalidArgument(
                f"slice: slices is {self.bounds} and x is {source}: there is at most one for each "
                "axis, and no step is 0."
            )
        sizes = list(source)
        for axis, bounds in enumerate(self.bounds):
            if bounds != (None, None, None):
                size = source[axis]
                sizes[axis] = (
                    len(range(size)[slice(*bounds)]) if isinstance(size, int) else Unknown()
                )
        return tuple(sizes)

    def layout(self, source: Layout, shape: tuple[int, ...]) -> Layout | None:
        if 0 in shape:
            return Layout.row_major(shape)
        if source.is_blocked:
            return None
        dimensions, offset = list(source.dimensions), source.offset
        for axis, bounds in enumerate(self.bounds):
            size, stride = dimensions[axis][:2]
            taken = range(size)[slice(*bounds)]
            dimensions[axis] = Dimension(len(taken), stride * (taken.step if len(taken) > 1 else 1))
            offset += stride * taken.start
        return Layout(tuple(dimensions), offset)


View: TypeAlias = Reshape | Permute | Expand | Slice
