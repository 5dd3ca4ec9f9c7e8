"""Descriptors that name their sizes, as `mb2ic3ih9oc8kh3` does, and what benchdnn deduces."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from primforge.bench.syntax import values
from primforge.bench.syntax.values import Descriptor
from primforge.core.errors import InvalidArgument

Entries = dict[str, Any]

_ENTRY = re.compile(r"([a-z]++)([+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?)_*+", re.I)
_AXES = "dhw"


def reader(
    form: str,
    describe: Callable[[Entries], Descriptor],
    *,
    needed: Collection[str] = ("ic",),
    optional: Mapping[str, int | float] = {},
    per_axis: str = "i",
) -> Callable[[str], Descriptor]:
    """`optional` has the defaults, and an entry whose default is a float may be any number.

    Each letter of `per_axis` makes an entry with each of d, h and w. `form` is an example.
    """
    defaults = {"mb": 2, **optional}
    spatial = [letter + axis for letter in per_axis for axis in _AXES]
    known = values.one_of("the entry", [*defaults, *needed, *spatial])

    def number(key: str, text: str) -> float:
        if isinstance(defaults.get(key), float):
            return values.real(text)
        return values.integer(text) if key[0] == "p" else values.natural(text)

    def read(text: str) -> Descriptor:
        numbers, _, name = text.partition("n")
        entries: Entries = dict(defaults)
        try:
            position = 0
            while position < len(numbers):
                if not (found := _ENTRY.match(numbers, position)):
                    raise InvalidArgument("it must be names with sizes.")
                key, position = known(found[1]), found.end()
                entries[key] = number(key, found[2])
            if missing := [key for key in needed if key not in entries]:
                raise InvalidArgument(f"it needs {' and '.join(missing)}.")
            return describe(entries)._replace(name=name)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} Write a problem like {form}.") from None

    return read


def spatial_axes(entries: Entries, letters: str = "i") -> list[dict[str, int]]:
    """The entries of each axis, by their first letters. Every one of `letters` must be there.

    A depth alone makes a cube, and a height a square. A size of 0 counts as left out.
    """
    given = {}
    for axis in _AXES:
        own = {letter: entries[letter + axis] for letter in "ioksdp" if letter + axis in entries}
        if any(own.get(letter) for letter in "iokp") or own.get("s", 1) != 1:
            if missing := [letter + axis for letter in letters if not own.get(letter)]:
                raise InvalidArgument(f"it needs {' and '.join(missing)}, above 0.")
            given[axis] = own
    if "d" in given and len(given) == 2:
        raise InvalidArgument("with a depth, it must give both a height and a width, or neither.")
    axes = list(given.values())
    if len(axes) == 1:
        axes *= 3 - _AXES.index(next(iter(given)))
    # oneDNN's lists give a square's dilation twice, as in dh2dw2, with nothing else of its width.
    dilations = dict(zip(_AXES[::-1], [axis.get("d", 0) for axis in axes[::-1]], strict=False))
    for axis in _AXES:
        if entries.get(f"d{axis}", 0) not in (0, dilations.get(axis)):
            raise InvalidArgument(f"it has d{axis}, and so needs i{axis} and k{axis}.")
    return axes


def plain(entries: Entries) -> Descriptor:
    """One tensor, with any number of spatial axes. The other entries become parameters."""
    shape = (entries["mb"], entries["ic"], *(axis["i"] for axis in spatial_axes(entries)))
    return Descriptor((shape,), parameters=entries)


class Window(NamedTuple):
    """One spatial axis, in primforge's terms."""

    source: int
    result: int
    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]


def _halved(number: int) -> int:
    """Towards 0, as C divides."""
    return number // 2 if number >= 0 else -(-number // 2)


def _window(axis: Mapping[str, int], is_transposed: bool) -> Window:
    source, kernel, stride, dilation = axis["i"], axis["k"], axis.get("s", 1), axis.get("d", 0) + 1
    if not stride:
        raise InvalidArgument("a stride must be above 0.")
    extent, result, before = (kernel - 1) * dilation + 1, axis.get("o"), axis.get("p")
    if not result:
        before = before or 0
        if is_transposed:
            result = (source - 1) * stride + extent - 2 * before
        else:
            # C's division lets a window that overhangs by less than a stride count.
            room = source + 2 * before - extent
            result = 1 if -stride < room < 0 else room // stride + 1
        if result < 1:
            raise InvalidArgument("its sizes and its padding leave no result.")
    windows, covered = (source, result) if is_transposed else (result, source)
    both = (windows - 1) * stride + extent - covered
    before = _halved(both) if before is None else before
    return Window(source, result, kernel, stride, dilation, (before, both - before))


def windows(entries: Entries, *, is_transposed: bool = False) -> list[Window]:
    """Either of a result's size and the padding before it follows from the other."""
    if not (axes := spatial_axes(entries, "ik")):
        raise InvalidArgument("it needs a spatial axis.")
    return [_window(axis, is_transposed) for axis in axes]


def window_parameters(axes: list[Window]) -> dict[str, Any]:
    return {
        "strides": tuple(each.stride for each in axes),
        "padding": tuple(each.padding for each in axes),
        "dilation": tuple(each.dilation for each in axes),
    }
