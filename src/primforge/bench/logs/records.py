"""Finding the executions in a log, among whatever else a program printed.

A record is known by its marker, wherever in a line that stands: launchers put a rank or a date in
front, and a line that was cut runs into the next.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

EVENTS = ("exec", "create", "info", "error", "warn")

_MARKER = re.compile(r"""(?:onednn|dnnl|mkldnn)_verbose["']? *([,;\t])""")
# A version, a timestamp and a component may come before the event. Each came with some release.
_HEAD = re.compile(
    r"(?:[^,]*,){0,8}?(?:(primitive|graph|ukernel),)?"
    rf"((?:{'|'.join(EVENTS)})(?![a-z])[^,]*),?",
    re.IGNORECASE,
)
_BEFORE_AN_ENGINE = re.compile(
    r"(?:[^,]*,){0,3}?primitive,([^,]*),[cg]pu[^,]*,(?:[^,]*,){7}", re.IGNORECASE
)
_TIME = re.compile(r"(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?)(?![\w.])", re.IGNORECASE | re.ASCII)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[a-zA-Z]")
_PADDING = " \t\"'"
_FIELDS = 8
"""Of a primitive's record, between its event and its time."""


class Execution(NamedTuple):
    line: int
    component: str
    fields: tuple[str, ...]
    """Engine, kind, implementation, propagation, tensors, attributes, auxiliary and sizes."""
    milliseconds: float


class Fragment(NamedTuple):
    """A record of an execution that does not end in a time."""

    line: int
    ends_a_run: bool
    """Then its program was stopped while it wrote, and nothing is wrong with the log."""


class UnknownEvent(NamedTuple):
    """A record with the fields of an execution, under a name that is none of `EVENTS`."""

    line: int
    event: str


def _records(line: str) -> Iterator[str]:
    """What follows each marker, with commas between its fields."""
    parts = _MARKER.split(_COLOUR.sub("", line) if "\x1b" in line else line)
    for separator, text in zip(parts[1::2], parts[2::2], strict=True):
        # A spreadsheet saves with another separator, and leaves commas inside numbers.
        yield ",".join([field.strip(_PADDING) for field in text.split(separator)])


def _execution(number: int, component: str, text: str) -> Execution | None:
    if component == "primitive":
        *fields, last = text.split(",", _FIELDS)
    else:  # The number of their fields has changed often, and only the time is of use.
        *fields, last = text.rstrip(",").rsplit(",", 1)
    time = _TIME.match(last)
    if time is None or (component == "primitive" and len(fields) < _FIELDS):
        return None
    milliseconds = float(time[1].replace(",", "."))  # C's printf follows the program's locale.
    if not math.isfinite(milliseconds):
        return None
    return Execution(number, component, tuple(fields), milliseconds)


def executions(lines: Iterable[tuple[int, str]]) -> Iterator[Execution | Fragment | UnknownEvent]:
    """In the log's order. Records of creation, dispatch and errors are passed over."""
    cut = None
    for number, line in lines:
        for record in _records(line):
            if not (head := _HEAD.match(record)):
                if unknown := _BEFORE_AN_ENGINE.match(record):
                    yield UnknownEvent(number, unknown[1])
                continue
            component, event = (head[1] or "primitive").lower(), head[2].lower()
            if cut is not None:
                yield Fragment(cut, ends_a_run=event == "info")
                cut = None
            if event in ("exec", "exec:external"):
                if execution := _execution(number, component, record[head.end() :]):
                    yield execution
                else:
                    cut = number
    if cut is not None:
        yield Fragment(cut, ends_a_run=True)
