"""Blocks of tensors that a task keeps in scratch, as operands like any other."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from primforge.core.dtypes import DType
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import Kernel, advance
from primforge.maths.conversions import storage_type
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.vectors import ZERO
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern, Stride


def plane(name: str, dtype: DType, rank: int, strided: Collection[int], contiguous: int) -> Pattern:
    """The argument of its name says where in scratch it starts."""
    steps: list[Stride] = ["any" if axis in strided else "zero" for axis in range(rank)]
    steps[contiguous] = "unit"
    return Pattern(name, dtype, tuple(steps), False)


class WithPlanes(Operands):
    def __init__(self, kernel: Kernel, cpu: Capabilities, patterns: Sequence[Pattern]) -> None:
        super().__init__(kernel, cpu, patterns)
        self.origins: dict[str, Expr] = {}

    def offset(self, name: str, position: Position) -> Expr:
        return sum(self._offsets(name, position), ZERO)

    def address(self, name: str, position: Position) -> Expr:
        if name not in self.origins:
            return super().address(name, position)
        stored = storage_type(self.patterns[name].dtype)
        return advance(self.origins[name], self.offset(name, position), stored)

    def place(self, name: str, corner: Position) -> None:
        """From here on, the plane holds the block that starts at `corner`."""
        start = advance(self.kernel.scratch, self.kernel.argument(name))
        stored = storage_type(self.patterns[name].dtype)
        self.origins[name] = self.kernel.let(advance(start, 0 - self.offset(name, corner), stored))
