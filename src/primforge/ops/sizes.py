"""Shape rules that also hold while some sizes are left to run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from primforge.core.errors import InvalidArgument

_TYPICAL_SIZE = 128


class Unknown:
    """A size given at run time. The rules that it meets teach it what a valid one would be."""

    def __init__(self) -> None:
        self._like: Size = _TYPICAL_SIZE
        self._free = True

    def __repr__(self) -> str:
        return "None"

    def suggest(self, other: Size) -> None:
        if self._free:
            self._like, self._free = other, isinstance(other, Unknown) and other.ends_at(self)
            if self._free:
                self._like = _TYPICAL_SIZE
        elif isinstance(self._like, Unknown):
            self._like.suggest(other)
        elif isinstance(other, Unknown):
            other.suggest(self._like)

    def ends_at(self, other: Unknown) -> bool:
        return self is other or (isinstance(self._like, Unknown) and self._like.ends_at(other))


Size: TypeAlias = int | Unknown
Shape: TypeAlias = tuple[Size, ...]


def example(size: Size) -> int:
    """A size with which a primitive can show its plan before any call."""
    return size if isinstance(size, int) else example(size._like)


def agree(first: Size, second: Size) -> bool:
    """Whether two sizes can be equal."""
    if isinstance(first, Unknown):
        first.suggest(second)
    elif isinstance(second, Unknown):
        second.suggest(first)
    else:
        return first == second
    return True


def known(first: Size, second: Size) -> Size:
    """Of two sizes that agree, the more definite."""
    return second if isinstance(first, Unknown) else first


def broadcast(named: Sequence[tuple[str, Shape]], which: str = "their sizes") -> Shape:
    """NumPy's rule."""
    result: list[Size] = [1] * max(len(shape) for _, shape in named)
    for _, shape in named:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                if not agree(result[axis], size):
                    given = " and ".join(f"{name} is {shape}" for name, shape in named)
                    raise InvalidArgument(
                        f"{given}: counted from the last axis, {which} must be equal or 1. "
                        "Add axes of size 1 to line them up."
                    )
                result[axis] = known(result[axis], size)
    return tuple(result)


def check_spreads(name: str, shape: Shape, owner: str, target: Shape, groups: bool = False) -> None:
    """That a tensor broadcasts to `target`, or, with `groups`, divides it."""
    grouped = groups and len(shape) == len(target)

    def fits(size: Size, whole: Size) -> bool:
        if size == 1 or agree(size, whole):
            return True
        return (
            grouped
            and isinstance(size, int)
            and isinstance(whole, int)
            and size > 0
            and whole % size == 0
        )

    if len(shape) > len(target) or not all(map(fits, reversed(shape), reversed(target))):
        dividing = ", or, in an array of the same rank, divide it to make groups" * groups
        raise InvalidArgument(
            f"{name} is {shape} and {owner} is {target}: counted from the last axis, each size of "
            f"{name} must be 1 or equal {owner}'s{dividing}. To vary along one axis, give the "
            "others size 1, as in reshape(1, -1, 1, 1)."
        )
