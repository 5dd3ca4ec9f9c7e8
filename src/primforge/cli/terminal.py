"""The look that every command shares."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def console(*, stderr: bool = False) -> Console:
    # Paths and the user's own text are printed, and must not be taken for markup.
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def table(*headers: str, numeric: Sequence[str] = ()) -> Table:
    columns = [
        Column(header, justify="right" if header in numeric else "left", overflow="fold")
        for header in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{round(count / (1 << shift), 1):g} {unit}"
    return counted(count, "byte")
