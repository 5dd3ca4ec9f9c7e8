"""Two ways to visit a rectangle a vector at a time: along its rows, or through a transpose.

Both are generators: the body of the caller's `for` is generated inside the loops. Maps, reorders,
the packing of a product's operands and its epilogue are all one of these.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import INDEX
from primforge.ir.expr import Expr, lesser, walk
from primforge.ir.kernel import join, shuffle
from primforge.maths.conversions import storage_type
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.vectors import Span, spans, transpose_groups
from primforge.schedule.operands import Known, Position, moved
from primforge.schedule.patterns import Pattern


class Range(NamedTuple):
    """A part of one loop. It is never empty."""

    axis: int
    first: Expr
    stop: Expr


class Visit(NamedTuple):
    position: Position
    span: Span
    known: Known


def along_rows(
    operands: Operands,
    values: Sequence[Expr],
    position: Position,
    rows: Range,
    columns: Range,
    widths: Sequence[int],
) -> Iterator[Visit]:
    kernel = operands.kernel
    with kernel.loop(rows.first, rows.stop, never_empty=True) as row:
        position = moved(position, rows.axis, row)
        known = operands.hoist(values, position, [columns.axis])
        for column, span in spans(kernel, *columns, widths):
            yield Visit(moved(position, columns.axis, column), span, known)


def deinterleaved(
    operands: Operands,
    values: Sequence[Expr],
    names: Collection[str],
    position: Position,
    span: Span,
    channels: int,
) -> list[dict[Expr, Expr]]:
    """For each channel, the operands that hold all side by side. A tail is left to be gathered."""
    known: list[dict[Expr, Expr]] = [{} for _ in range(channels)]
    for leaf in walk(values) if span.used is None else ():
        if leaf.operation == "operand" and (name := leaf.attribute) in names:
            stored = storage_type(operands.patterns[name].dtype)
            address = operands.address(name, position)
            mixed = operands.kernel.load(address, stored, channels * span.lanes)
            for channel, each in enumerate(known):
                picked = shuffle(mixed, mixed, range(channel, mixed.lanes, channels))
                each[leaf] = operands.decode(name, picked)
    return known


def interleaved(planes: Sequence[Expr]) -> Expr:
    """Lane 0 of each, then lane 1 and so on."""
    count, lanes, joined = len(planes), planes[0].lanes, join(planes)
    return shuffle(joined, joined, [at % count * lanes + at // count for at in range(joined.lanes)])


def lies_across(pattern: Pattern, row_axis: int, column_axis: int) -> bool:
    """Whether an operand is contiguous down the rows, where vectors run along the columns."""
    return (
        pattern.steps[row_axis] == "unit"
        and pattern.steps[column_axis] == "any"
        and pattern.dtype.storage_bits >= 8
        and pattern.dtype is not INDEX
    )


def transpose_height(patterns: Sequence[Pattern]) -> int:
    """How many rows go through registers at once: 128 bits, as shuffles stay within that."""
    return min(8, *(128 // pattern.dtype.storage_bits for pattern in patterns))


def through_transpose(
    operands: Operands,
    values: Sequence[Expr],
    position: Position,
    rows: Range,
    columns: Range,
    widths: Sequence[int],
) -> Iterator[Visit]:
    """Needs an operand that `lies_across`, and the row loop's extent at least `transpose_height`.

    Short loads that are inserted into vectors do the half of the transpose that crosses 128-bit
    lanes, on the load ports, which leaves the shuffle port two steps for each vector.
    """
    kernel = operands.kernel
    across = [
        leaf
        for leaf in walk(values)
        if leaf.operation == "operand"
        and lies_across(operands.patterns[leaf.attribute], rows.axis, columns.axis)
    ]
    height = transpose_height([operands.patterns[leaf.attribute] for leaf in across])

    def tile(top: Expr, column: Expr, span: Span, steady: Known) -> Iterator[tuple[Expr, Visit]]:
        known = [dict(steady) for _ in range(height)]
        strip = moved(position, columns.axis, column)
        for leaf in across:
            stored = storage_type(operands.patterns[leaf.attribute].dtype)
            lanes = operands.lane_addresses(leaf.attribute, moved(strip, rows.axis, top), span)
            pieces = [kernel.load(address, stored, height) for address in lanes]
            joined = [join(pieces[number::height]) for number in range(height)]
            for each, row in zip(known, transpose_groups(joined), strict=True):
                each[leaf] = operands.decode(leaf.attribute, row)
        for number, each in enumerate(known):
            yield top + number, Visit(moved(strip, rows.axis, top + number), span, each)

    widths = list(dict.fromkeys(max(width, height) for width in widths))
    whole = kernel.let(rows.stop - ((rows.stop - rows.first) & height - 1))
    # Going down a strip of columns reads a few streams, and writes each cache line at one go.
    for column, span in spans(kernel, *columns, widths):
        corner = moved(moved(position, columns.axis, column), rows.axis, rows.first)
        steady = operands.hoist(values, corner, [rows.axis], span)
        with kernel.loop(rows.first, whole, height) as top:
            for _, visit in tile(top, column, span, steady):
                yield visit
        # The last rows are read with some that came before, but only they are visited.
        with kernel.when(whole < rows.stop):
            top = lesser(whole, kernel.argument(("extent", rows.axis)) - height)
            for row, visit in tile(top, column, span, steady):
                with kernel.when((row >= whole) & (row < rows.stop)):
                    yield visit
