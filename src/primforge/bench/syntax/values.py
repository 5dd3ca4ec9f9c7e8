"""The small pieces of benchdnn's syntax. Each reader takes text, and raises `InvalidArgument`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from primforge.core.dtypes import DTYPES
from primforge.core.errors import InvalidArgument, unknown_name
from primforge.core.foreign import shown
from primforge.core.layout import MAX_RANK
from primforge.core.tags import parse_tag

Value = TypeVar("Value")
Shape = tuple[int, ...]

_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_LETTERS = re.compile(r"[^0-9]*")


def integer(text: str, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    if not _INTEGER.fullmatch(text):
        raise InvalidArgument(f"{shown(text)} must be a whole number, such as 16.")
    if not least <= (value := int(text)) <= most:
        raise InvalidArgument(f"{text} must be from {least} to {most}.")
    return value


def natural(text: str) -> int:
    return integer(text, least=0)


def positive(text: str) -> int:
    return integer(text, least=1)


def real(text: str) -> float:
    try:
        value = float(re.sub(r"(?<=[0-9.])[fF]$", "", text))  # As it is written in C.
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise InvalidArgument(f"{shown(text)} must be a number, such as 0.25.")
    return value


def fraction(text: str) -> float:
    if not 0 <= (value := real(text)) <= 1:
        raise InvalidArgument(f"{shown(text)} must be from 0 to 1.")
    return value


def one_of(
    what: str, names: Collection[str], others: Mapping[str, str] = {}
) -> Callable[[str], str]:
    """Reads one of `names` in either case. `others` maps further spellings to them."""
    known = {name.lower(): name for name in names} | dict(others)

    def read(text: str) -> str:
        if text.lower() in known:
            return known[text.lower()]
        raise unknown_name(what, text, [name.lower() for name in names])

    return read


def truth(text: str) -> bool:
    return _truth(text) == "true"


_truth = one_of("the value", ("true", "false"), {"1": "true", "0": "false"})
dtype = one_of("the type", DTYPES, {"bool": "boolean"})


def optional_dtype(text: str) -> str | None:
    return None if text.lower() in ("", "undef") else dtype(text)


def tag(text: str) -> str:
    if text.lower() in ("any", "undef"):
        return text.lower()
    letters = _LETTERS.match(text)
    assert letters is not None
    parse_tag(text, max(1, len(letters[0])), "the tag")  # Only the problem has the true rank.
    return text


def several(read: Callable[[str], Value], between: str = ":") -> Callable[[str], tuple[Value, ...]]:
    return lambda text: tuple(read(part) for part in text.split(between))


def fields(text: str, form: str, between: str = ":") -> list[str]:
    """As many parts as `form` has. Those that `text` leaves off are empty."""
    parts, count = text.split(between), form.count(between) + 1
    if len(parts) > count:
        raise InvalidArgument(f"{shown(text)} has {len(parts)} fields: its form is {form}.")
    return parts + [""] * (count - len(parts))


def _by_axis(text: str, read: Callable[[str], int]) -> Shape:
    parts = text.lower().split("x")
    if len(parts) > MAX_RANK:
        raise InvalidArgument(f"there are {len(parts)} axes: a tensor has at most {MAX_RANK}.")
    return tuple(map(read, parts))


def sizes(text: str) -> Shape:
    return _by_axis(text, natural)


def strides(text: str) -> Shape | None:
    return _by_axis(text, integer) if text else None


class Descriptor(NamedTuple):
    """What follows the options: the sizes of a problem's tensors, and its name."""

    shapes: tuple[Shape, ...]
    name: str = ""
    parameters: Mapping[str, Any] = {}
    """Whatever else its driver has read from it."""


def shapes(form: str, least: int = 1, most: float = 1) -> Callable[[str], Descriptor]:
    """Reads from `least` to `most` shapes, like those of the example `form`."""

    def read(text: str) -> Descriptor:
        numbers, _, name = text.partition("n")
        parts = numbers.removesuffix("_").split(":")
        try:
            if not least <= len(parts) <= most:
                raise InvalidArgument(f"it gives the sizes of {len(parts)} tensor(s).")
            return Descriptor(tuple(map(sizes, parts)), name)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} Write a problem like {form}.") from None

    return read
