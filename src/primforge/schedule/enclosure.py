"""A finished kernel as the inner part of a new one, which runs it on a piece of the tensors.

Sizes and addresses are a kernel's arguments, so to run it on another piece is only to give it other
arguments. Thus every tuned product also serves pieces that are not known until the kernel runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from primforge.core.dtypes import INDEX
from primforge.ir.expr import Expr
from primforge.ir.kernel import Argument, Define, GroupKernel, Kernel, advance
from primforge.maths.conversions import storage_type
from primforge.schedule.patterns import Blocked, Pattern


class Enclosure:
    """It empties `kernel`, whose new body is then written as usual, with one `run` in it."""

    def __init__(self, kernel: Kernel | GroupKernel, patterns: Sequence[Pattern]) -> None:
        self._kernel, self._patterns = kernel, patterns
        self._body, self._arguments = list(kernel.body), dict(kernel.arguments)
        self._parameters, self._changed = kernel.parameters, dict[Hashable, Expr]()
        fresh = {each: kernel.symbol(each.dtype) for each in self._arguments.values()}
        kernel.body.clear()
        kernel.arguments = {name: fresh[each] for name, each in self._arguments.items()}
        kernel.prologue[:] = [
            each._replace(result=fresh[each.result]) if isinstance(each, Argument) else each
            for each in kernel.prologue
        ]
        kernel.parameters = [kernel.symbol(each.dtype) for each in self._parameters]
        if isinstance(kernel, Kernel):
            _, kernel.first_task, kernel.last_task, kernel.scratch = kernel.parameters
        else:
            kernel.group, kernel.thread = kernel.parameters

    def _value(self, name: Hashable) -> Expr:
        return self._changed.get(name, self._kernel.arguments[name])

    def set(self, name: Hashable, value: Expr) -> None:
        """An argument that the inner kernel never asked for is of no account."""
        if name in self._arguments:
            self._changed[name] = value.cast(self._arguments[name].dtype)

    def _add(self, name: Hashable, distance: Expr) -> None:
        if name in self._arguments:
            self.set(name, self._value(name) + distance.cast(self._arguments[name].dtype))

    def move(self, axis: int, distance: Expr) -> None:
        """Let a loop begin so far into every operand. The patterns must hold from there too."""
        for name, dtype, steps, _ in self._patterns:
            if isinstance(steps[axis], Blocked):
                self._add((name, axis, "start"), distance)
            elif steps[axis] != "zero":
                elements = distance * self._kernel.argument((name, axis))
                if dtype is INDEX or dtype.storage_bits < 8:
                    self._add((name, "offset"), elements)
                elif name in self._arguments:
                    self.set(name, advance(self._value(name), elements, storage_type(dtype)))

    def run(self, *parameters: Expr) -> None:
        """The inner kernel, with these for its last parameters."""
        kernel, given = self._kernel, [*self._kernel.parameters[: -len(parameters)], *parameters]
        for symbol, value in zip(self._parameters, given, strict=True):
            kernel.add(Define(symbol, value))
        for name, symbol in self._arguments.items():
            kernel.add(Define(symbol, self._value(name)))
        for statement in self._body:
            kernel.add(statement)
