"""Turning what users pass for numbers, flags and names into plain values, or into an error."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np

from primforge.core.errors import InvalidArgument, unknown_name
from primforge.core.foreign import is_text, plain_text, shown
from primforge.core.layout import MAX_RANK


def number(given: Any, argument: str, least: float = -math.inf) -> float:
    """A real number. A Python integer stays one, so that it keeps all 64 bits."""
    value = given
    if type(given) is not float and not (type(given) is int and abs(given) < 1 << 64):
        try:
            # `float` would also parse text, and take the only element of an array.
            if isinstance(given, str | bytes | complex | np.complexfloating):
                raise TypeError
            if not isinstance(given, SupportsFloat | SupportsIndex) or getattr(
                given, "ndim", False
            ):
                raise TypeError
            value = operator.index(given) if isinstance(given, int | np.integer) else float(given)
            value = value if abs(value) < 1 << 64 else float(value)
        except Exception:
            value = math.nan
    if not value >= least:
        rule = "a real number" if least == -math.inf else f"a number, {least} or more"
        raise InvalidArgument(f"{argument} is {shown(given)}: it must be {rule}.")
    return value  # type: ignore[no-any-return]


def integer(given: Any, argument: str) -> int:
    try:
        if type(given) is not bool and abs(value := operator.index(given)) < 1 << 64:
            return value
    except Exception:
        pass
    raise InvalidArgument(
        f"{argument} is {shown(given)}: it must be an integer, of at most 64 bits."
    )


def axes(given: Any, argument: str) -> tuple[int, ...]:
    """One integer, or an iterable of them, which need not have an end."""
    try:
        several = isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0
        listed = list(itertools.islice(given, MAX_RANK + 1)) if several else [given]
    except Exception:
        listed = [given]
    if len(listed) > MAX_RANK:
        raise InvalidArgument(
            f"{argument} has more than {MAX_RANK} entries, and no tensor has so many axes. "
            "Name each axis once."
        )
    return tuple([integer(each, argument) for each in listed])


def stored_items(given: Any) -> tuple[Any, ...]:
    """A sequence in a pickle. Any other iterable may have no end, and so must not be unpacked."""
    if type(given) not in (tuple, list):
        raise ValueError(f"it has {type(given).__name__} in place of a tuple")
    return tuple(given)


def flag(given: Any, argument: str) -> bool:
    if type(given) is bool:
        return given
    try:
        if isinstance(given, int | np.bool_ | np.integer) and (value := int(given)) in (0, 1):
            return bool(value)
    except Exception:
        pass
    raise InvalidArgument(f"{argument} is {shown(given)}: it must be True or False.")


def choice(given: Any, argument: str, known: Collection[str]) -> str:
    name = plain_text(given) if type(given) is not str and is_text(given) else given
    if type(name) is str and name in known:
        return name
    raise unknown_name(argument, given, known)


def axis_of(given: int, rank: int, argument: str, tensor: str = "src") -> int:
    if not -rank <= given < rank:
        way_out = f"Use {-rank} to {rank - 1}." if rank else f"Give {tensor} at least one."
        raise InvalidArgument(
            f"{argument} names axis {given}, and {tensor} has {rank} axes. {way_out}"
        )
    return given % rank
