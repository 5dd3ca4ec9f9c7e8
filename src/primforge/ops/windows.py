"""What convolutions and pooling share: the arguments that place windows, and the stage's axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import plain_list, shown
from primforge.core.layout import Arrangement, Layout
from primforge.ir.stage import Window, WindowAxes
from primforge.ops.building import View
from primforge.ops.sizes import Shape, Size, Unknown, example

MOST_SPATIAL_AXES = 3
_LARGEST = (1 << 31) - 1
"""So that the product of two such numbers fits an index."""
_UNEVEN = " Uneven padding is a pair for each axis, as in [(1, 2)]."

PerAxis: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = int | tuple[tuple[int, int], ...]


def _bounded(given: Any, argument: str, least: int) -> int:
    value = checks.integer(given, argument)
    if not least <= value <= _LARGEST:
        hint = " Taps that are side by side have dilation=1." * (argument == "dilation")
        raise InvalidArgument(
            f"{argument} has {value}: each must be from {least:,} to {_LARGEST:,}.{hint}"
        )
    return value


def _entries(given: Any, argument: str) -> Sequence[Any] | None:
    """None if it is a single number."""
    if type(given) is int:
        return None
    if (listed := plain_list(given)) is not None:
        return listed
    if type(given) is np.ndarray and given.ndim == 2 and argument == "padding":
        return list(given)
    try:
        checks.integer(given, argument)
    except InvalidArgument:
        # A set has no order, and so cannot say which entry is for which axis.
        return [] if issubclass(type(given), set | frozenset) else checks.axes(given, argument)
    return None


def _for_axes(given: Any, argument: str) -> Sequence[Any] | None:
    if (listed := _entries(given, argument)) is None or 0 < len(listed) <= MOST_SPATIAL_AXES:
        return listed
    raise InvalidArgument(
        f"{argument} is {shown(given)}: it must be an integer, or have an entry for each of "
        f"1 to {MOST_SPATIAL_AXES} spatial axes.{_UNEVEN * (argument == 'padding')}"
    )


def per_axis(given: Any, argument: str, least: int = 1) -> PerAxis:
    if (entries := _for_axes(given, argument)) is None:
        return _bounded(given, argument, least)
    return tuple([_bounded(each, argument, least) for each in entries])


def padding_of(given: Any) -> Padding:
    def pair(entry: Any) -> tuple[int, int]:
        sides = _entries(entry, "padding")
        if sides is not None and len(sides) != 2:
            raise InvalidArgument(
                f"padding has {shown(entry)} for an axis: each needs an integer or a "
                "(before, after) pair."
            )
        before, after = (entry, entry) if sides is None else sides
        return _bounded(before, "padding", -_LARGEST), _bounded(after, "padding", -_LARGEST)

    if isinstance(given, str):
        raise InvalidArgument(
            f"padding is {shown(given)}: it must be numbers. With strides=1, the result keeps the "
            "source's size if before + after = dilation * (kernel - 1)."
        )
    if (entries := _for_axes(given, "padding")) is None:
        return _bounded(given, "padding", -_LARGEST)
    return tuple(map(pair, entries))


def spread(given: Any, rank: int, argument: str) -> tuple[Any, ...]:
    """A `PerAxis` or a `Padding`, with an entry for each axis."""
    if isinstance(given, int):
        return ((given, given) if argument == "padding" else given,) * rank
    if len(given) != rank:
        hint = _UNEVEN * (argument == "padding")
        raise InvalidArgument(
            f"{argument} has {len(given)} entries and src has {rank} spatial axes: give one "
            f"integer for all, or an entry for each.{hint}"
        )
    return tuple(given)


def spatial_rank(shape: Shape) -> int:
    if not 1 <= len(shape) - 2 <= MOST_SPATIAL_AXES:
        raise InvalidArgument(
            f"src is {shape}: it must be (batch, channels) and then 1 to {MOST_SPATIAL_AXES} "
            "spatial axes. For a single image, pass image[None]."
        )
    return len(shape) - 2


def channels_last(rank: int) -> Arrangement:
    return Arrangement((0, *range(2, rank), 1) if rank > 2 else tuple(range(rank)))


class Sliding(NamedTuple):
    """How a window moves along one axis."""

    stride: int
    dilation: int
    before: int
    after: int

    @staticmethod
    def each(rank: int, strides: PerAxis, dilation: PerAxis, padding: Padding) -> list[Sliding]:
        given = spread(strides, rank, "strides"), spread(dilation, rank, "dilation")
        return [
            Sliding(stride, apart, *sides)
            for stride, apart, sides in zip(*given, spread(padding, rank, "padding"), strict=True)
        ]

    def reach(self, taps: int) -> int:
        return self.dilation * (taps - 1) + 1

    def places(self, size: int, taps: int, ceil_mode: bool = False) -> int:
        """How many a window takes."""
        room = size + self.before + self.after - self.reach(taps)
        count = (room + (self.stride - 1) * ceil_mode) // self.stride + 1
        if count < 1:
            raise InvalidArgument(
                f"src has a spatial size of {size} with padding {self[2:]}, and the window covers "
                f"{self.reach(taps)}: it must fit at least once. Add padding, or use a smaller one."
            )
        starts_outside = (count - 1) * self.stride >= size + self.before
        return count - (ceil_mode and starts_outside and count > 1)

    def window(self) -> Window:
        return Window(self.stride, self.dilation, self.before)


def result_size(formula: Callable[[int, int], int], size: Size, taps: Size, least: int) -> Size:
    """It is unknown if either is, but its example follows from theirs. `least` makes one valid."""
    if isinstance(size, int) and isinstance(taps, int):
        return formula(size, taps)
    if isinstance(taps, Unknown):
        taps.suggest(1)
    if isinstance(size, Unknown):
        size.suggest(max(example(size), least))
    result = Unknown()
    result.suggest(formula(example(size), example(taps)))
    return result


class Box(NamedTuple):
    """The shape of a `WindowProduct`, and the views that take each tensor's own axes to it."""

    shape: tuple[int, ...]
    source: View
    weights: View
    result: View

    @staticmethod
    def of(source: Sequence[int], weights: Sequence[int], result: Sequence[int]) -> Box:
        axes = WindowAxes.of(len(source) - 2)
        places = (
            (0, axes.channel, *axes.source),
            (axes.column, axes.depth, *axes.taps),
            (0, axes.column, *axes.result),
        )
        shape = [0] * (axes.depth + 1)
        for own, sizes in zip(places, (source, weights, result), strict=True):
            for axis, size in zip(own, sizes, strict=True):
                shape[axis] = size

        def view(own: tuple[int, ...]) -> Callable[[Layout], Layout]:
            order = [own.index(axis) if axis in own else None for axis in range(len(shape))]
            return lambda layout: layout.permute(order)

        return Box(tuple(shape), *map(view, places))
