"""The values of `dropout=` and `rounding=`. Each only names some tensors of one element."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown


class Dropout(NamedTuple):
    """Zero each element with probability `p`, and divide the others by `1 - p`."""

    p: object
    seed: object
    offset: object = 0


class Stochastic(NamedTuple):
    """Round the result up or down at random, so that it is right on average."""

    seed: object


def _word(given: Any, argument: str) -> object:
    """A number is always a u64, so that a new seed compiles nothing."""
    if given is None or issubclass(type(given), numbers.Number | str):
        return np.array(checks.integer(given, argument) % (1 << 64), np.uint64)
    return given


def _probability(given: Any) -> object:
    if given is not None and not issubclass(type(given), numbers.Number | str):
        return given
    if (p := checks.number(given, "dropout's p", 0)) > 1:
        raise InvalidArgument(f"dropout's p is {p}: it is the share to drop, from 0 to 1.")
    return float(p)


def random_tensors(keyword: str, given: object) -> dict[str, object]:
    if given is None:
        return {}
    if keyword == "dropout" and type(given) is Dropout:
        return {
            "dropout_p": _probability(given.p),
            "dropout_seed": _word(given.seed, "dropout's seed"),
            "dropout_offset": _word(given.offset, "dropout's offset"),
        }
    if keyword == "rounding" and type(given) is Stochastic:
        return {"rounding_seed": _word(given.seed, "rounding's seed")}
    wanted = "pf.Dropout(p, seed)" if keyword == "dropout" else "pf.Stochastic(seed)"
    raise InvalidArgument(f"{keyword} is {shown(given)}: it must be None or {wanted}.")
