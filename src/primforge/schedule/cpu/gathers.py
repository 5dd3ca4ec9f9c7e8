"""Reading a vector at computed indices, in the cheapest way that touches only valid elements.

Whether an index or a mask is the same in all lanes is known while the kernel is generated: it is
then a scalar. Only what differs between the lanes costs an access for each.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from primforge.core.dtypes import BOOLEAN, F32, S32, U8, U32, unsigned
from primforge.ir.expr import Expr, constant, lesser, look_up, where
from primforge.ir.kernel import advance, broadcast, integer, lane_numbers, part, vector
from primforge.ir.stage import load_fact
from primforge.maths.conversions import storage_type
from primforge.schedule.cpu.vectors import Span, narrow
from primforge.schedule.operands import Gather, Position, moved

if TYPE_CHECKING:
    from primforge.schedule.cpu.operands import Operands

_TRUE = constant(1, BOOLEAN)


def gather(operands: Operands, read: Gather, position: Position, span: Span) -> Expr:
    kernel, cpu, (name, valid, offsets, _) = operands.kernel, operands.cpu, read
    pattern = operands.patterns[name]
    stored, is_uniform = storage_type(pattern.dtype), all(each.lanes == 1 for each in offsets)
    if valid.equals(1):
        if is_uniform:
            return operands.load(name, [*position, *offsets], span)
        if _fits_registers(operands, read, span):
            return _permuted(operands, read, position, span)
        return _lane_by_lane(operands, read, position, span)
    active = valid if span.used is None or valid.lanes == 1 else valid & span.mask()
    is_contiguous = is_uniform and span.lanes > 1 and pattern.steps[span.axis] == "unit"
    if is_contiguous and valid.lanes > 1 and pattern.dtype.storage_bits in cpu.masked_load_bits:
        address = operands.address(name, [*position, *offsets])
        return kernel.load(address, stored, span.lanes, active)
    result = kernel.variable(constant(0, stored), span.lanes)
    with kernel.when(narrow(valid.cast(U8), 1, Expr.__and__) != 0):
        result.set(gather(operands, read._replace(valid=_TRUE), position, span))
    if valid.lanes > 1:
        with kernel.otherwise():
            result.set(_where_active(operands, read._replace(valid=active), position, span))
    return result.get()


def _fits_registers(operands: Operands, read: Gather, span: Span) -> bool:
    pattern, cpu = operands.patterns[read.name], operands.cpu
    return (
        read.pace > 0
        and span.lanes == cpu.looks_up
        and pattern.steps[span.axis] == "zero"
        and all(each.lanes == 1 for each in read.offsets[:-1])
        and pattern.dtype.storage_bits <= 32
        and pattern.dtype.storage_bits in cpu.masked_load_bits
    )


def _permuted(operands: Operands, read: Gather, position: Position, span: Span) -> Expr:
    """The lanes lie within `pace` vectors from the first: load those, and pick from them."""
    kernel, stored = operands.kernel, storage_type(operands.patterns[read.name].dtype)
    *outer, wide = read.offsets
    indices = wide.arguments[0] if wide.operation == "cast" else wide
    first, natural = part(indices, 0, 1), unsigned(stored.bits)
    picks = (indices - first).cast(S32)
    start = operands.address(read.name, [*position, *outer, first.cast(wide.dtype)])
    left = kernel.argument(("scalar", load_fact(read.name, "run"))) - first.cast(wide.dtype)
    left = lesser(left, read.pace * span.lanes).cast(S32)
    result = constant(0, F32)
    for at in range(0, read.pace * span.lanes, span.lanes):
        mask = lane_numbers(span.lanes) + at < left
        table = kernel.load(advance(start, at, stored), natural, span.lanes, mask)
        found = look_up(table.cast(U32).bitcast(F32), picks)
        result = where(picks < at, result, found) if at else found
    return result.bitcast(U32).cast(natural).bitcast(stored)


def _lane_by_lane(operands: Operands, read: Gather, position: Position, span: Span) -> Expr:
    """A tail's spare lanes repeat its first."""
    shared = [each for each in read.offsets if each.lanes == 1]
    own = sum((each for each in read.offsets if each.lanes > 1), integer(0))
    own, values = span.fill(own, part(own, 0, 1)), []
    for lane in range(span.lanes):
        step = lane if span.used is None else where(lane < span.used, integer(lane), 0)
        place = moved(position, span.axis, position[span.axis] + step)
        values.append(operands.load(read.name, [*place, *shared, part(own, lane, 1)]))
    return vector(values)


def _where_active(operands: Operands, read: Gather, position: Position, span: Span) -> Expr:
    """A loop over the lanes, with a branch for each."""
    kernel, stored = operands.kernel, storage_type(operands.patterns[read.name].dtype)
    parts = read.valid.cast(U8), sum(read.offsets, integer(0)), constant(0, stored)
    flags, offsets, values = (kernel.allocate(each.dtype.bytes_for(span.lanes)) for each in parts)
    for buffer, each in zip((flags, offsets, values), parts, strict=True):
        kernel.store(buffer, broadcast(each, span.lanes))
    with (
        kernel.loop(0, span.lanes, never_empty=True) as lane,
        kernel.when(kernel.load(advance(flags, lane), U8) != 0),
    ):
        place = moved(position, span.axis, position[span.axis] + lane)
        offset = kernel.load(advance(offsets, lane, kernel.index), kernel.index)
        kernel.store(advance(values, lane, stored), operands.load(read.name, [*place, offset]))
    return kernel.load(values, stored, span.lanes)
