"""The maths of one element of one step. The backward pass builds it again, to differentiate it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from primforge.ir.expr import Expr, multiply_add, where
from primforge.maths.activations import activate
from primforge.maths.derivatives import through_activation
from primforge.maths.elementary import clamp
from primforge.ops.building import Builder
from primforge.ops.recurrent.settings import Settings

GATE, CANDIDATE, CELL = range(3)
"""Which of a cell's functions. A vanilla cell has only the first."""


class Gate(NamedTuple):
    function: int
    total: Expr
    value: Expr


class LstmStep(NamedTuple):
    gates: dict[str, Gate]
    cell: Expr
    squashed: Gate
    output: Expr


class Maths:
    def __init__(self, settings: Settings, builder: Builder) -> None:
        self.settings, self.builder = settings, builder
        clip = settings.clip
        self.limit = None if clip is None else builder.scalar(clip, builder.real)

    def clipped(self, function: int, total: Expr) -> Expr:
        if self.limit is None or function == CELL:
            return total
        return clamp(total, -self.limit, self.limit)

    def gate(self, function: int, total: Expr) -> Gate:
        (name, alpha, beta), builder = self.settings.functions[function], self.builder
        argument = self.clipped(function, total)
        return Gate(
            function, total, activate(name, argument, alpha, beta, builder.scalar, builder.real)
        )

    def through(self, gate: Gate, gradient: Expr) -> Expr:
        """From the gradient of a gate's value to that of its total."""
        function, argument = self.settings.functions[gate.function], self.clipped(*gate[:2])
        found = through_activation(
            function, gradient, argument, self.builder.scalar, is_result=False
        )
        if self.limit is None or gate.function == CELL:
            return found
        return where(abs(gate.total) > self.limit, 0, found)

    def lstm(
        self, totals: Mapping[str, Expr], peepholes: Mapping[str, Expr], before: Expr
    ) -> LstmStep:
        def peeping(name: str, cell: Expr) -> Gate:
            total = totals[name]
            return self.gate(
                GATE, multiply_add(peepholes[name], cell, total) if peepholes else total
            )

        gates = {"i": peeping("i", before), "g": self.gate(CANDIDATE, totals["g"])}
        if not self.settings.cell.couples:
            gates["f"] = peeping("f", before)
        cell = multiply_add(kept_share(gates), before, gates["i"].value * gates["g"].value)
        gates["o"], squashed = peeping("o", cell), self.gate(CELL, cell)
        return LstmStep(gates, cell, squashed, gates["o"].value * squashed.value)

    def gru(self, totals: Mapping[str, Expr], late: Mapping[str, Expr]) -> dict[str, Gate]:
        """`late` has the state's products, unless `totals` includes them."""
        gates = {
            name: self.gate(GATE, totals[name] + late[name] if late else totals[name])
            for name in "rz"
        }
        total = multiply_add(gates["r"].value, late["n"], totals["n"]) if late else totals["n"]
        return gates | {"n": self.gate(CANDIDATE, total)}


def kept_share(gates: Mapping[str, Gate]) -> Expr:
    """Of an LSTM's cell state."""
    return gates["f"].value if "f" in gates else 1 - gates["i"].value
