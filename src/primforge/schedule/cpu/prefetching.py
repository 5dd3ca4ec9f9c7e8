"""Asking for memory ahead of time, in the kernels of products and of windows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from primforge.core.dtypes import INDEX, POINTER, S64
from primforge.ir.expr import Expr
from primforge.ir.kernel import Kernel, advance
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern

_PAGE, _PIECE, _PAGES_AT_ONCE = 4096, 256, 4


def ask_for_several_pages(kernel: Kernel, address: Expr, count: int) -> None:
    """For a reader that has come to these bytes of a long stream: as many of the pages that follow.

    The hardware's prefetcher keeps few lines in flight for a page, and so has each page started.
    """
    window = _PAGES_AT_ONCE * _PAGE
    with kernel.when(kernel.argument("has_distant_right") != 0):
        for offset in range(0, count, _PIECE):
            ahead = address.cast(S64) + (window + offset)
            page = (ahead & (_PAGES_AT_ONCE - 1) * _PIECE) * (_PAGE // _PIECE)
            piece = ahead >> _PAGES_AT_ONCE.bit_length() - 1 & _PAGE - _PIECE
            start = ((ahead & -window) + page + piece).cast(POINTER)
            for line in range(0, _PIECE, CACHE_LINE):
                kernel.prefetch(advance(start, line), 2)


def in_rows(
    patterns: Iterable[Pattern], names: Collection[str], row_axis: int, column_axis: int
) -> tuple[str, ...]:
    """Those of `names` that a tile meets in short pieces, which no hardware foresees."""
    return tuple(
        name
        for name, dtype, steps, _ in patterns
        if name in names
        and dtype is not INDEX
        and (steps[row_axis], steps[column_axis]) == ("any", "unit")
    )


def ask_for_the_epilogue(
    operands: Operands,
    names: Sequence[str],
    is_last_chunk: Expr,
    rows: Range,
    start_of: Callable[[Expr], Position],
    width: int,
) -> None:
    """What a tile will read and write arrives while it is multiplied, if the result is large."""
    kernel = operands.kernel
    if not names:
        return
    with (
        kernel.when(is_last_chunk & (kernel.argument("has_distant_result") != 0)),
        kernel.loop(*rows[1:], never_empty=True, is_short=True) as row,
    ):
        start = start_of(row)
        for name in names:
            operands.prefetch(name, start, width)
