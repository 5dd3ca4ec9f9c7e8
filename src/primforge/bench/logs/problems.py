"""The fields of a logged execution, read into the tensors and the settings that they describe."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from primforge.core.dtypes import DTYPES
from primforge.core.errors import InvalidArgument, Unsupported, unknown_name
from primforge.core.foreign import shown

_SIZES = re.compile(r"-?\d{1,19}(?:x-?\d{1,19})*", re.ASCII)
_WORD = re.compile(r"[\w.:+*-]*", re.ASCII)
# Until 3.6 a tensor's name and its type were one word, and both may hold underscores.
_JOINED = re.compile(r"(\w+?)_(undef|(?:f\d_)?e\dm\d|[a-z]*\d+|boolean)", re.IGNORECASE)
_FORMATS = ("blocked", "any", "sparse", "undef", "opaque", "wino", "rnn_packed", "zen_packed")


class Tensor(NamedTuple):
    name: str
    dtype: str
    tag: str
    """Is "any" where the library chose the layout: each library gets to choose its own."""
    strides: str = ""
    """Only if it has gaps."""
    encoding: str = ""
    extras: tuple[str, ...] = ()
    """Such as "zpm2", for sums that oneDNN stores behind the weights."""
    mask: int | None = None
    """The axes along which a bias varies."""


@dataclass
class Problem:
    kind: str
    engine: str
    propagation: str
    tensors: list[Tensor]
    attributes: str
    auxiliary: dict[str, str]
    sizes: str
    differences: list[str] = field(default_factory=list)
    """What a command line cannot say of it, found while it is translated."""

    @property
    def is_backward(self) -> bool:
        return self.propagation.startswith("backward")

    def optional(self, *names: str) -> Tensor | None:
        return next((each for name in names for each in self.tensors if each.name == name), None)

    def tensor(self, *names: str) -> Tensor:
        """The first of `names` that is there. Releases of oneDNN differ in theirs."""
        if found := self.optional(*names):
            return found
        raise InvalidArgument(
            f"{self.kind} has no tensor {names[0]!r} among "
            f"{shown(' '.join(each.name for each in self.tensors))}: the line is damaged."
        )

    def setting(self, name: str) -> str:
        if not self.auxiliary.get(name):
            raise InvalidArgument(f"{self.kind} has no '{name}:' in its line, which is damaged.")
        return self.auxiliary[name]

    def differs(self, how: str) -> None:
        if how not in self.differences:
            self.differences.append(how)


def choice(text: str, argument: str, known: Iterable[str]) -> str:
    names = list(known)
    if text.lower() not in names:
        raise unknown_name(argument, text, names)
    return text.lower()


def element_type(text: str) -> str:
    return choice(text, "a data type", DTYPES)


def word(text: str, argument: str) -> str:
    """It goes onto a command line, where a comma, a space or a # would mean something else."""
    if not _WORD.fullmatch(text):
        raise InvalidArgument(f"{argument} is {shown(text)}, which no log has: it is damaged.")
    return text


def sizes(text: str, argument: str) -> str:
    if not _SIZES.fullmatch(text.lower()):
        raise InvalidArgument(f"{argument} is {shown(text)}: it must be numbers, as in 2x16x7.")
    return text.lower()


def whole_number(text: str, argument: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise InvalidArgument(f"{argument} is {shown(text)}: it must be a whole number.")
    return int(text)


def _tensor(text: str) -> Tensor | None:
    """From "name:type:properties:format:tag:strides:flags". None if it is marked as absent."""
    parts = word(text, "a tensor").split(":")
    if joined := _JOINED.fullmatch(parts[0]):
        parts[:1] = joined.groups()
    if len(parts) < 6:
        raise InvalidArgument(
            f"a tensor is {shown(text)}: it must be written like src:f32::blocked:abcd::f0."
        )
    name, dtype, properties, form, tag, *rest = parts
    if dtype.lower() == "undef" or choice(form, "a format", _FORMATS) == "undef":
        return None
    name, dtype, form = name.lower(), element_type(dtype), form.lower()
    if form == "sparse":
        if tag.lower() == "grouped":
            raise Unsupported("grouped products cannot be run yet.")
        return Tensor(
            name, dtype, "", encoding=choice(tag, "an encoding", ("csr", "coo", "packed"))
        )
    # Before 3.1 there was no place for strides.
    strides = "" if rest[0].lower().startswith("f") else rest.pop(0)
    flags, _, mask = ":".join(rest).lower().partition("_mask")
    if "a" in properties.lower() or form != "blocked":
        tag, strides = "any", ""
    return Tensor(
        name,
        dtype,
        tag,
        strides and sizes(strides, f"the strides of {shown(name)}"),
        extras=tuple(flags.split(":")[1:]),
        mask=whole_number(mask, f"the mask of {shown(name)}") if mask else None,
    )


def parse_problem(kind: str, fields: tuple[str, ...]) -> Problem:
    engine, _, _, propagation, tensors, attributes, auxiliary, dimensions = fields
    settings = [word(each, "a setting").partition(":") for each in auxiliary.split()]
    return Problem(
        kind,
        engine.lower(),
        propagation.lower(),
        [tensor for text in tensors.split() if (tensor := _tensor(text))],
        attributes,
        {name.lower(): value for name, _, value in settings},
        # Old releases add the result's sizes after a space.
        next(iter(dimensions.lower().split()), ""),
    )
