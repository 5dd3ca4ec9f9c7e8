"""Turning what users pass for numbers, flags and names into plain values, or into an error."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np

from primforge.core.errors import InvalidArgument, unknown_name


def number(given: Any, argument: str, least: float = -math.inf) -> float:
    """A real number. A Python integer stays one, so that it keeps all 64 bits."""
    value = given
    if type(given) is not float:
        try:
            if isinstance(given, str | bytes | complex | np.complexfloating) or np.ndim(given):
                raise TypeError
            whole = isinstance(given, int | np.integer) and abs(int(given)) < 1 << 64
            value = int(given) if whole else float(given)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            value = math.nan
    if not value >= least:
        rule = "a real number" if least == -math.inf else f"a number, {least} or more"
        raise InvalidArgument(f"{argument} is {reprlib.repr(given)}: it must be {rule}.")
    return value  # type: ignore[no-any-return]


def integer(given: Any, argument: str) -> int:
    try:
        if isinstance(given, bool):
            raise TypeError
        return operator.index(given)
    except TypeError:
        raise InvalidArgument(
            f"{argument} is {reprlib.repr(given)}: it must be an integer."
        ) from None


def flag(given: Any, argument: str) -> bool:
    if isinstance(given, int | np.bool_ | np.integer) and given in (0, 1):
        return bool(given)
    raise InvalidArgument(f"{argument} is {reprlib.repr(given)}: it must be True or False.")


def choice(given: Any, argument: str, known: Collection[str]) -> str:
    if isinstance(given, str) and given in known:
        return str(given)
    raise unknown_name(argument, given, known)


def axis_of(given: int, rank: int, argument: str, tensor: str = "src") -> int:
    if not -rank <= given < rank:
        way_out = f"Use {-rank} to {rank - 1}." if rank else f"Give {tensor} at least one."
        raise InvalidArgument(
            f"{argument} names axis {given}, and {tensor} has {rank} axes. {way_out}"
        )
    return given % rank
