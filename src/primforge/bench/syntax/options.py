"""The options that describe a problem, as far as several drivers share them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from primforge.bench.syntax import attributes, values
from primforge.core.errors import InvalidArgument

FEATURES = ("backward", "packed", "grouped")

_TYPE = re.compile("f8_e[45]m[23]|b?f16|[fsu](?:64|32|8|4)")
_FLAGS = {
    "G": "given statistics",
    "C": "scale",
    "H": "shift",
    "M": "RMS",
    "R": "ReLU",
    "A": "addition and ReLU",
}


class Option(NamedTuple):
    """It takes a list with commas, in which an empty entry stands for the default."""

    name: str
    read: Callable[[str], Any]
    default: str = ""
    feature: Callable[[Any], str | None] = lambda value: None
    """Which of `FEATURES` a value calls for."""


def key_of(name: str) -> str:
    """benchdnn and its manual do not agree on hyphens and underscores, so either will do."""
    return name.lower().replace("_", "-")


def direction(default: str, name: str = "dir") -> Option:
    names = ("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB", "BWD_DW")
    read = values.one_of("the direction", names)
    return Option(name, read, default, lambda value: "backward" if "BWD" in value else None)


def dtype(name: str) -> Option:
    return Option(name, values.dtype, "f32")


def dtypes(name: str, default: str = "f32") -> Option:
    return Option(name, values.several(values.dtype), default)


def tag(name: str, default: str) -> Option:
    return Option(name, values.tag, default)


def tags(name: str, default: str) -> Option:
    return Option(name, values.several(values.tag), default)


def flags(known: str) -> Option:
    """A normalization's, which takes these letters."""

    def read(text: str) -> str:
        letters = "" if text.lower() == "none" else text.upper()
        if set(letters) - set(known):
            *others, last = (f"{letter} ({_FLAGS[letter]})" for letter in known)
            raise InvalidArgument(f"the flags are {', '.join(others)} and {last}, as in GCH.")
        return letters

    return Option("flags", read)


def _configuration(text: str) -> tuple[str, ...]:
    """The older spelling of `--dt`, as in u8s8f32."""
    types = _TYPE.findall(text.lower())
    if "".join(types) != text.lower():
        raise InvalidArgument("it must be one type or one a tensor, as in u8s8f32. Or use --dt.")
    return tuple(map(values.dtype, types))


def result_type(given: str | None, layout: str, first_source: str) -> str:
    """Of `DEDUCED_TYPE`. Without a tag oneDNN deduces the whole result, its type too."""
    return given or (first_source if layout == "undef" else "f32")


AXIS = Option("axis", values.integer, "1")
BIAS_TYPE = Option("bia-dt", values.optional_dtype, "undef")
CONFIGURATION = Option("cfg", _configuration)
DEDUCED_TYPE = Option("ddt", values.optional_dtype, "undef")
INPLACE = Option("inplace", values.truth, "false")
MINIBATCH = Option("mb", values.natural, "0")
STRIDES = Option("strides", values.several(values.strides))

_ACCUMULATIONS = ("strict", "relaxed", "any", "f32", "s32", "f16")

ATTRIBUTES = (
    Option("attr-scales", attributes.scales),
    Option("attr-zero-points", attributes.zero_points),
    Option("attr-precomputed-reductions", attributes.zero_points),
    Option("attr-post-ops", attributes.post_ops),
    Option("attr-scratchpad", values.one_of("the mode", ("library", "user")), "library"),
    Option("attr-fpmath", attributes.fpmath, "strict"),
    Option("attr-acc-mode", values.one_of("the mode", _ACCUMULATIONS), "strict"),
    Option("attr-rounding-mode", attributes.rounding),
    Option("attr-deterministic", values.truth, "false"),
    Option("attr-dropout", attributes.dropout),
)
