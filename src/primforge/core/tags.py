"""oneDNN's format tags, read by their grammar so that none has to be listed.

A tag names every axis once, outermost first, and then the inner blocks: "aBcd16b" is
(a, b / 16, c, d, b % 16). The letters are a, b, c, ... or those of a domain, as in "nChw16c".
"""

from __future__ import annotations

import math
import re
from functools import lru_cache

from primforge.core.errors import InvalidArgument
from primforge.core.foreign import is_text, plain_text, shown
from primforge.core.layout import Arrangement, Layout

# The Latin alphabet is six letters short of the highest rank.
_LETTERS = "abcdefghijklmnopqrstuvwxyzδθλπφω"

# Each domain's letters in logical order, found by the set of letters that a tag uses.
_DOMAINS = {
    frozenset(letters): letters
    for letters in [
        *[head + tail for head in ("nc", "oi", "goi") for tail in ("", "w", "hw", "dhw")],
        *["x", "tn", "tnc", "ldnc", "ldigo", "ldio", "ldgo"],
    ]
}

LARGEST_BLOCK = 1 << 31
_LONGEST_TAG = 256
_LETTER = f"[{_LETTERS}{_LETTERS.upper()}]"
_GRAMMAR = re.compile(f"({_LETTER}*)((?:[0-9]+[{_LETTERS}])*)")
_BLOCK = re.compile("([0-9]+)(.)")


def parse_tag(text: str, rank: int, argument: str = "layout") -> Arrangement:
    """The arrangement that a tag gives to a tensor of this rank."""
    if not is_text(text):
        raise InvalidArgument(
            f"{argument} is {shown(text)}: it must be a tag such as 'acdb', 'nhwc' or 'nChw16c'."
        )
    return _parse(plain_text(text), rank, argument)


def format_tag(arrangement: Arrangement) -> str:
    """The tag in the letters a, b, c, ..."""
    blocked = {axis for axis, _ in arrangement.blocks}
    outer = [
        _LETTERS[axis].upper() if axis in blocked else _LETTERS[axis] for axis in arrangement.order
    ]
    return "".join(outer + [f"{extent}{_LETTERS[axis]}" for axis, extent in arrangement.blocks])


def nearest_arrangement(layout: Layout) -> Arrangement:
    """The dense arrangement whose axes and blocks lie in the same order as this layout's."""
    blocks = [
        (stride, axis, extent)
        for axis, dimension in enumerate(layout.dimensions)
        for extent, stride in dimension.blocks
        if stride
    ]
    inner = tuple([(axis, extent) for _, axis, extent in sorted(blocks, reverse=True)])
    return Arrangement(layout.memory_order(), inner)


@lru_cache(maxsize=1024)
def _parse(text: str, rank: int, argument: str) -> Arrangement:
    def refuse(rule: str) -> InvalidArgument:
        return InvalidArgument(f"{argument} is {text[:_LONGEST_TAG]!r}: {rule}")

    match = _GRAMMAR.fullmatch(text) if len(text) <= _LONGEST_TAG else None
    if match is None:
        raise refuse(
            "a tag is one letter an axis, outermost first, then any blocks, each a number and "
            "a small letter. Write it like 'acdb', 'nhwc' or 'nChw16c'."
        )
    outer = match[1].lower()
    blocks = [(letter, int(extent)) for extent, letter in _BLOCK.findall(match[2])]
    letters = _logical_order(outer)
    is_meta = letters is None and outer.count("x") == 1
    if is_meta:
        named = outer.replace("x", "")
        letters = _LETTERS[: len(named)] if _is_abc(named) else None
    if letters is None:
        raise refuse(
            "its letters must be a, b, c, ... with none skipped or repeated (x stands for all "
            f"further axes), or a reordering of one of {', '.join(_DOMAINS.values())}."
        )
    if len(letters) != rank and not is_meta:
        raise refuse(
            f"it names {len(letters)} axes and the tensor has {rank}. Give one letter an axis, "
            f"as in {_LETTERS[:rank]!r}, or a tag for any rank, such as 'abx' or 'axb'."
        )

    blocked = {letter for letter, _ in blocks}
    if stray := blocked - set(letters):
        raise refuse(f"it has a block of {min(stray)!r}, which is none of its axes {letters!r}.")
    capitals = {letter.lower() for letter in match[1] if letter.isupper()}
    # A spare capital beside a block passes, because oneDNN has such names ("OhwI24o").
    if blocked - capitals or (capitals and not blocked):
        mended = "".join([letter.upper() if letter in blocked else letter for letter in outer])
        raise refuse(
            "a capital letter marks an axis that has a block, as in 'nChw16c'. "
            f"Did you mean {mended + match[2]!r}?"
        )
    if not 0 < math.prod([extent for _, extent in blocks]) <= LARGEST_BLOCK:
        raise refuse("a block's extent is at least 1, and all blocks together at most 2**31.")

    axes = {letter: [axis] for axis, letter in enumerate(letters)}
    if is_meta:
        axes["x"] = list(range(len(letters), rank))
    # A tag with x serves lower ranks too, by leaving out the axes that the tensor lacks.
    return Arrangement(
        tuple([axis for letter in outer for axis in axes[letter] if axis < rank]),
        tuple([(axes[letter][0], extent) for letter, extent in blocks if axes[letter][0] < rank]),
    )


def _is_abc(letters: str) -> bool:
    return sorted(letters) == sorted(_LETTERS[: len(letters)])


def _logical_order(letters: str) -> str | None:
    if _is_abc(letters):
        return _LETTERS[: len(letters)]
    domain = _DOMAINS.get(frozenset(letters))
    return domain if domain is not None and len(domain) == len(letters) else None
