"""Reading and writing any operand, of any type and pattern, a vector at a time.

Every schedule goes through here, so each of them handles every type, stride and tail.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from primforge.core.dtypes import BOOLEAN, INDEX, S64, U8, U16
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, lesser, walk
from primforge.ir.kernel import (
    Kernel,
    advance,
    broadcast,
    integer,
    join,
    lane_numbers,
    opaque,
    part,
    reinterpret,
    shuffle,
    vector,
)
from primforge.maths.conversions import storage_type
from primforge.schedule.cpu.gathers import gather
from primforge.schedule.cpu.vectors import CACHE_LINE, ZERO, Span, load_span, store_span
from primforge.schedule.operands import Gather, Known, OperandsBase, Position, moved
from primforge.schedule.patterns import Blocked, Pattern, Stride

SINGLE = Span(0, 1)


def _reverse(value: Expr) -> Expr:
    return shuffle(value, value, range(value.lanes - 1, -1, -1))


def steady_parts(values: Iterable[Expr], varies: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subexpressions that read something, but no leaf that `varies`."""
    values = list(values)
    moving: set[Expr] = set()
    reading: set[Expr] = set()
    wanted = list(values)
    for each in walk(values):
        leaf = each.operation in ("operand", "reduced")
        # A mask is cheaper to make again than to keep, so its arguments are kept in its place.
        if (leaf and varies(each)) or (each.dtype is BOOLEAN and not each.is_constant):
            moving.add(each)
        if each.operation == "load":
            moving.add(each)
        if leaf or not reading.isdisjoint(each.arguments):
            reading.add(each)
        if each in moving or not moving.isdisjoint(each.arguments):
            moving.add(each)
            wanted += each.arguments
    return [each for each in dict.fromkeys(wanted) if each in reading and each not in moving]


class Operands(OperandsBase[Span]):
    kernel: Kernel

    def __init__(self, kernel: Kernel, cpu: Capabilities, patterns: Iterable[Pattern]) -> None:
        super().__init__(kernel, patterns, cpu.converts_half)
        self.cpu = cpu

    def _movement(self, name: str, span: Span) -> Stride | Blocked:
        """How the lanes of a span lie: still `Blocked` if it may cross a block's edge."""
        pattern = self.patterns[name]
        step = pattern.steps[span.axis]
        if isinstance(step, Blocked) and span.lanes <= step.run:
            step = step.innermost
        if step == "reversed" and (span.used is not None or pattern.dtype.storage_bits < 8):
            return "any"
        whole_bytes = pattern.paired and span.used is None
        if step == "unit" and pattern.dtype.storage_bits < 8 and not whole_bytes:
            return "any"
        return step

    def _pieces(self, step: Blocked, position: Position, span: Span) -> list[tuple[Position, Span]]:
        first = position[span.axis]
        return [
            (moved(position, span.axis, first + lane), Span(span.axis, step.run))
            for lane in range(0, span.lanes, step.run)
        ]

    def load(self, name: str, position: Position, span: Span = SINGLE) -> Expr:
        kernel, dtype = self.kernel, self.patterns[name].dtype
        stored = storage_type(dtype)
        step = "zero" if span.lanes == 1 else self._movement(name, span)
        if dtype is INDEX:
            if step != "zero":
                lanes = position[span.axis] + lane_numbers(span.lanes, S64)
                position = moved(position, span.axis, lanes)
            return self.index(name, position)
        if step == "zero":
            value = kernel.load(self.address(name, position), stored)
            return value >> self._shift(name, position) if dtype.storage_bits < 8 else value
        if step == "unit" and dtype.storage_bits < 8:
            pairs = kernel.load(self.address(name, position), U8, span.lanes // 2).cast(U16)
            return reinterpret((pairs | pairs << 4) & 0x0F0F, U8)
        if step == "unit":
            return load_span(kernel, self.cpu, self.address(name, position), stored, span)
        if step == "reversed":
            last = advance(self.address(name, position), 1 - span.lanes, stored)
            return _reverse(kernel.load(last, stored, span.lanes))
        if isinstance(step, Blocked) and step.run >= 4 and span.used is None:
            pieces = self._pieces(step, position, span)
            return join([broadcast(self.load(name, *piece), step.run) for piece in pieces])
        if step == "any" and dtype.storage_bits >= 8:
            return vector(
                [kernel.load(at, stored) for at in self.lane_addresses(name, position, span)]
            )
        # A loop keeps the code small where each lane needs its own division or shift.
        buffer = kernel.allocate(stored.bytes_for(span.lanes))
        kernel.store(buffer, broadcast(ZERO.cast(stored), span.lanes))
        with kernel.loop(
            0, span.lanes if span.used is None else span.used, never_empty=True
        ) as lane:
            place = moved(position, span.axis, position[span.axis] + lane)
            kernel.store(advance(buffer, lane, stored), self.load(name, place))
        return kernel.load(buffer, stored, span.lanes)

    def prefetch(self, name: str, position: Position, count: int) -> None:
        """Ask for so many contiguous elements, which need not exist."""
        start = self.address(name, position)
        for at in range(0, self.patterns[name].dtype.bytes_for(count), CACHE_LINE):
            self.kernel.prefetch(advance(start, at), 1)

    def gather(self, read: Gather, position: Position, span: Span) -> Expr:
        return gather(self, read, position, span)

    def lane_axis(self, span: Span) -> int:
        return span.axis

    def lane_addresses(self, name: str, position: Position, span: Span) -> list[Expr]:
        """Of each lane of a strided span. A tail's spare lanes repeat its last."""
        pattern = self.patterns[name]
        blocked = isinstance(pattern.steps[span.axis], Blocked)
        argument = self.kernel.argument
        stride = (
            argument((name, span.axis, "stride", 0)) if blocked else self.stride(name, span.axis)
        )
        step = integer(stride) * (pattern.dtype.storage_bits // 8)
        addresses = [opaque(self.address(name, position))]
        for lane in range(1, span.lanes):
            if span.used is not None:
                addresses.append(advance(addresses[0], lesser(lane, span.used - 1) * step))
            else:  # Four offsets in registers serve any number of lanes.
                offset = lane % 4 or 4
                addresses.append(advance(addresses[lane - offset], opaque(step * offset)))
        return addresses

    def store(self, name: str, position: Position, value: Expr, span: Span = SINGLE) -> None:
        kernel, narrow = self.kernel, self.patterns[name].dtype.storage_bits < 8
        value = broadcast(value, span.lanes)
        step = "zero" if span.lanes == 1 else self._movement(name, span)
        if span.lanes == 1:
            address = self.address(name, position)
            if narrow:
                shift = self._shift(name, position)
                value = kernel.load(address, U8) & (0xF0 >> shift) | value << shift
            kernel.store(address, value)
        elif step == "unit" and narrow:
            pairs = reinterpret(value, U16)
            kernel.store(self.address(name, position), (pairs | pairs >> 4).cast(U8))
        elif step == "unit":
            store_span(kernel, self.cpu, self.address(name, position), value, span)
        elif isinstance(step, Blocked) and step.run >= 4 and span.used is None:
            for number, (place, piece) in enumerate(self._pieces(step, position, span)):
                self.store(name, place, part(value, number * step.run, step.run), piece)
        elif step in ("any", "reversed") and not narrow and span.used is None:
            for number, address in enumerate(self.lane_addresses(name, position, span)):
                kernel.store(address, part(value, number, 1))
        else:
            buffer = kernel.allocate(value.dtype.bytes_for(span.lanes))
            kernel.store(buffer, value)
            count = span.lanes if span.used is None else span.used
            with kernel.loop(0, count, never_empty=True) as lane:
                place = moved(position, span.axis, position[span.axis] + lane)
                self.store(
                    name, place, kernel.load(advance(buffer, lane, value.dtype), value.dtype)
                )

    def encode(self, name: str, value: Expr) -> Expr:
        encoded = super().encode(name, value)
        if self.cpu.vector_bytes < 64 or encoded.lanes < 32 or encoded.operation != "cast":
            return encoded
        # One permutation of two registers takes their high halves, in place of shifts and packs.
        (wide,) = encoded.arguments
        if (encoded.dtype.bits, wide.dtype.bits, wide.operation) == (
            16,
            32,
            "shift_right",
        ) and wide.arguments[1].equals(16):
            halves = reinterpret(wide.arguments[0], encoded.dtype)
            return shuffle(halves, halves, range(1, halves.lanes, 2))
        return encoded

    def hoist(
        self, values: Sequence[Expr], position: Position, axes: Sequence[int], span: Span = SINGLE
    ) -> Known:
        """Compute now whatever stays the same along `axes`."""
        parts = steady_parts(
            values, lambda leaf: leaf.operation != "operand" or self.varies(leaf.attribute, axes)
        )
        results = self.evaluate(parts, position, span, {})
        return {each: self.kernel.let(result) for each, result in zip(parts, results, strict=True)}
