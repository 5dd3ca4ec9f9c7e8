"""From a recipe straight to its machine code on disk, without generating the kernel again.

Code is filed under a hash of its text, and for a large kernel writing that text is most of a warm
start. An entry here is only a short cut to that file. Its key covers the generators' source files
and the whole recipe, and whatever cannot be spelt out for certain has no entry.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
import time
import types
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from primforge.core.dtypes import DTYPES, POINTER, DType
from primforge.ir.expr import Expr, walk
from primforge.targets.disk_cache import INDEX, disk_cache, key_of

_PACKAGE = Path(__file__).parents[2]
_GENERATORS = ("core", "ir", "maths", "schedule", "targets")
_SETTLED_BEFORE = time.time_ns() - 5_000_000_000
"""A file that was changed later may not be the one that this process has imported."""
_TYPES = {**DTYPES, POINTER.name: POINTER}


class Entry(NamedTuple):
    code: str
    """Its key in the disk cache."""
    function: str
    arguments: tuple[tuple[Hashable, DType], ...]


def _sources_now() -> str | None:
    """Sizes and times stand for the contents, as they do for Python's own bytecode."""
    found = []
    try:
        for layer in _GENERATORS:
            for folder, inner, names in os.walk(_PACKAGE / layer):
                inner[:] = [name for name in inner if name != "__pycache__"]
                for path in (os.path.join(folder, at) for at in names if at.endswith(".py")):
                    found.append((path, (status := os.stat(path)).st_size, status.st_mtime_ns))
                    if status.st_ctime_ns > _SETTLED_BEFORE:
                        return None
    except OSError:
        return None
    return key_of((sorted(found), sys.version)) if found else None


_sources = functools.cache(_sources_now)


class _NotPlain(Exception):
    pass


def _name_of(thing: Any) -> str:
    """Only what lies at the top of a generator's module is the same in every process."""
    module, name = thing.__module__, thing.__qualname__
    is_ours = module.startswith(tuple([f"primforge.{layer}." for layer in _GENERATORS]))
    if not is_ours or getattr(sys.modules.get(module), name, None) is not thing:
        raise _NotPlain
    return f"{module}.{name}"


class _Speller:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers: dict[Any, int] = {}
        """Of the expressions and types that are spelt already."""

    def spell(self, part: Any) -> str:
        kind = type(part)
        if kind in (int, str, bool, types.NoneType, range) or (kind is float and part == part):
            return repr(part)
        if kind is float:
            raise _NotPlain  # A NaN's text leaves out its bits.
        if kind is Expr:
            for each in [] if part in self.numbers else walk([part], self.numbers):
                fields = each.operation, each.dtype, each.lanes, each.attribute, each.arguments
                self.define(each, self.spell(fields))
        elif kind is DType:
            if part not in self.numbers:
                self.define(part, repr(dataclasses.astuple(part)))
        elif isinstance(part, tuple):
            return f"{'' if kind is tuple else _name_of(kind)}({','.join(map(self.spell, part))})"
        elif kind is frozenset:
            return f"{{{','.join(sorted(map(self.spell, part)))}}}"
        elif dataclasses.is_dataclass(kind):
            values = [getattr(part, field.name) for field in dataclasses.fields(kind)]
            return _name_of(kind) + self.spell(tuple(values))
        elif kind is types.FunctionType:
            return _name_of(part)
        else:
            raise _NotPlain
        return f"#{self.numbers[part]}"

    def define(self, part: object, text: str) -> None:
        self.numbers[part] = len(self.words)
        self.words.append(text)


def key_for(origin: tuple[object, ...], toolchain: tuple[object, ...]) -> str | None:
    """`origin` is all that a generator is given, and `toolchain` all else that shapes the code."""
    if disk_cache().limit == 0 or (sources := _sources()) is None:
        return None
    speller = _Speller()
    try:
        return key_of((sources, toolchain, speller.spell(origin), speller.words))
    except _NotPlain:
        return None


def _with_tuples(part: Any) -> Any:
    return tuple(map(_with_tuples, part)) if type(part) is list else part


def _parsed(content: bytes) -> Entry | None:
    # Not `ast.literal_eval`: before Python 3.11.8 and 3.12.2 it fails in two threads at once.
    try:
        code, function, arguments = _with_tuples(json.loads(content))
        return Entry(code, function, tuple([(name, _TYPES[each]) for name, each in arguments]))
    except (ValueError, TypeError, KeyError):
        return None


def read(key: str) -> Entry | None:
    content = disk_cache().read(key, INDEX)
    return None if content is None else _parsed(content)


def write(key: str, entry: Entry) -> None:
    arguments = [(name, dtype.name) for name, dtype in entry.arguments]
    content = json.dumps((entry.code, entry.function, arguments), default=repr).encode()
    # A generator may have been imported only just now, so the files are looked at again.
    if _parsed(content) == entry and _sources_now() == _sources():
        disk_cache().write(key, content, INDEX)
