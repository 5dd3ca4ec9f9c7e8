"""Numbers of axes, as operators of every family take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from primforge.core.checks import axis_of
from primforge.core.errors import InvalidArgument

Item = TypeVar("Item")


def one_axis(axis: int, rank: int) -> int:
    return axis_of(axis, rank, "axis", "the input")


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [one_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise InvalidArgument(f"axes is {list(axes)}, which names an axis twice. Name each once.")
    return found


def replaced(items: Sequence[Item], axis: int, *new: Item) -> tuple[Item, ...]:
    """With any number of items in the place of the one at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])
