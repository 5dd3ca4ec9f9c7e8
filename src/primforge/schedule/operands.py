"""Where an operand's elements lie, and a stage's maths at one place: the same on every engine."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from primforge.core.dtypes import POINTER, S64, U8, unsigned
from primforge.ir.expr import Expr, substitute, walk
from primforge.ir.kernel import NamedArguments, advance
from primforge.ir.stage import Write, operand_names
from primforge.maths.conversions import decode, encode, storage_type
from primforge.schedule.patterns import Blocked, Pattern

Position: TypeAlias = Sequence[Expr]
"""An index for each loop. Any that follow are further offsets, in elements."""
Known: TypeAlias = Mapping[Expr, Expr]
"""Parts of a stage's maths whose values are at hand."""

Lanes = TypeVar("Lanes")
"""How an engine says which adjacent elements go into a vector, and which of those count."""


class Gather(NamedTuple):
    """A `load` at one place. What is the same in all lanes is a scalar."""

    name: str
    valid: Expr
    offsets: Sequence[Expr]
    pace: int
    """If not 0, the last offset never falls from a lane to the next, and rises by at most this."""


def moved(position: Position, axis: int, index: Expr) -> list[Expr]:
    return [*position[:axis], index, *position[axis + 1 :]]


@functools.lru_cache(maxsize=256)
def _age(value: Expr) -> int:
    """The number of the newest symbol that a value depends on, leaving out the strides."""
    index = value.arguments[0] if value.operation == "multiply" else value
    return max([each.attribute for each in walk([index]) if each.operation == "symbol"], default=0)


class OperandsBase(Generic[Lanes]):
    def __init__(
        self, kernel: NamedArguments, patterns: Iterable[Pattern], converts_half: bool
    ) -> None:
        self.kernel, self.converts_half = kernel, converts_half
        self.patterns = {pattern.name: pattern for pattern in patterns}

    def load(self, name: str, position: Position, span: Lanes) -> Expr:
        """Elements as they are stored. The result is one scalar if the lanes would all be equal."""
        raise NotImplementedError

    def store(self, name: str, position: Position, value: Expr, span: Lanes) -> None:
        """Elements that are already encoded."""
        raise NotImplementedError

    def gather(self, read: Gather, position: Position, span: Lanes) -> Expr:
        """As `load`, for a read at computed indices."""
        raise NotImplementedError

    def lane_axis(self, span: Lanes) -> int:
        raise NotImplementedError

    def varies(self, name: str, axes: Iterable[int]) -> bool:
        return any(self.patterns[name].steps[axis] != "zero" for axis in axes)

    def stride(self, name: str, axis: int) -> Expr | int:
        step = self.patterns[name].steps[axis]
        fixed = {"zero": 0, "unit": 1, "reversed": -1}
        return fixed[step] if step in fixed else self.kernel.argument((name, axis))

    def _offsets(self, name: str, position: Position) -> list[Expr]:
        argument, steps, offsets = self.kernel.argument, self.patterns[name].steps, []
        for axis, (step, index) in enumerate(zip(steps, position[: len(steps)], strict=True)):
            if isinstance(step, Blocked):
                index = index + argument((name, axis, "start"))
                for level in range(step.blocks):
                    extent = argument((name, axis, "extent", level))
                    if step.powers_of_two:
                        outer = index >> argument((name, axis, "shift", level))
                        digit = index & extent - 1
                    else:
                        natural = unsigned(index.dtype.bits)
                        outer = (index.cast(natural) // extent.cast(natural)).cast(index.dtype)
                        digit = index - outer * extent
                    offsets.append(digit * argument((name, axis, "stride", level)))
                    index = outer
            offsets.append(index * self.stride(name, axis))
        return [*offsets, *position[len(steps) :]]

    def address(self, name: str, position: Position) -> Expr:
        """Of the byte that holds an element."""
        dtype, address = self.patterns[name].dtype, self.kernel.argument(name, POINTER)
        if dtype.storage_bits < 8:
            return advance(address, self._nibble(name, position) >> 1)
        # Oldest indices first, so that what an inner loop does not change is computed outside it.
        for offset in sorted(self._offsets(name, position), key=_age):
            address = advance(address, offset, storage_type(dtype))
        return address

    def index(self, name: str, position: Position) -> Expr:
        """The elements of an `INDEX` operand."""
        first, *others = sorted(self._offsets(name, position), key=_age)
        return sum(others, first).cast(S64) + self.kernel.argument((name, "offset"), S64)

    def _nibble(self, name: str, position: Position) -> Expr:
        return sum(self._offsets(name, position), self.kernel.argument((name, "offset")))

    def _shift(self, name: str, position: Position) -> Expr:
        return ((self._nibble(name, position) & 1) << 2).cast(U8)

    def decode(self, name: str, stored: Expr) -> Expr:
        return decode(stored, self.patterns[name].dtype, self.converts_half)

    def encode(self, name: str, value: Expr) -> Expr:
        return encode(value, self.patterns[name].dtype, self.converts_half)

    def evaluate(
        self, values: Sequence[Expr], position: Position, span: Lanes, known: Known
    ) -> list[Expr]:
        """A stage's maths at one place. Only the operands that are still needed are read."""
        leaves = dict(known)
        for each in walk(values, known):
            if each.operation == "operand":
                leaves[each] = self.decode(
                    each.attribute, self.load(each.attribute, position, span)
                )
            elif each.operation == "scalar":
                leaves[each] = self.kernel.argument(("scalar", each.attribute), each.dtype)
            elif each.operation == "load":
                read = self._gather_of(each, leaves, self.lane_axis(span))
                leaves[each] = self.decode(read.name, self.gather(read, position, span))
        return [substitute(value, leaves) for value in values]

    def _gather_of(self, load: Expr, leaves: Known, lane_axis: int) -> Gather:
        name, pace = load.attribute
        valid, *parts = (substitute(each, leaves) for each in load.arguments)
        parts = [each.cast(self.kernel.index) for each in parts]
        offsets = [index * stride for index, stride in zip(parts[::2], parts[1::2], strict=True)]
        if offsets:  # An offset may be odd.
            self.patterns[name] = self.patterns[name]._replace(paired=False)
        tables = operand_names(load.arguments[-2]) if pace else ()
        in_order = all(self.patterns[each].steps[lane_axis] == "unit" for each in tables)
        return Gather(name, valid, offsets, pace * in_order)

    def write(self, writes: Sequence[Write], position: Position, span: Lanes, known: Known) -> None:
        """Every operand is read before any result is stored, so a result may lie on an operand."""
        values = self.evaluate([write.value for write in writes], position, span, known)
        for write, value in zip(writes, values, strict=True):
            self.store(write.name, position, self.encode(write.name, value), span)
