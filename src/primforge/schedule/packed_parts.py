"""How a kernel of any engine finds its way in packed weights. core/packing.py has the format."""

from __future__ import annotations

from collections.abc import Hashable

from primforge.core.dtypes import POINTER, U64
from primforge.core.packing import CELL_COLUMNS
from primforge.ir.expr import Expr, lesser
from primforge.ir.kernel import NamedArguments, advance
from primforge.ir.launch import Address
from primforge.ir.stage import Contraction, operand_names


class PackedParts:
    def __init__(self, kernel: NamedArguments) -> None:
        self._kernel = kernel
        self.cells, self.segments = kernel.argument("cells"), kernel.argument("segments")

    def strip(self, matrix: Expr, column: Expr) -> Expr:
        return matrix * self._kernel.argument("packed_strips") + column // CELL_COLUMNS

    def starts(self, strip: Expr) -> Expr:
        return advance(self._kernel.argument("starts", POINTER), strip * self.segments, U64)

    def masks(self, strip: Expr) -> Expr:
        return advance(self._kernel.argument("masks", POINTER), strip * self.cells, U64)

    def values(self, taken: Expr) -> Expr:
        """From where a cell's worth may be read. Nothing in the buffer is trusted to say so."""
        offset = lesser(taken, self._kernel.argument("capacity", U64)).cast(self._kernel.index)
        return advance(self._kernel.argument("values", POINTER), offset)


def packed_name(stage: Contraction) -> str:
    return operand_names(stage.maths.right)[0]


def packed_arguments(stage: Contraction) -> dict[Hashable, Address | float]:
    (buffer, _, layout), packing = stage.accesses[packed_name(stage)], stage.packing
    assert packing is not None
    return {
        "starts": Address(buffer, layout.offset),
        "masks": Address(buffer, layout.offset + packing.masks_offset),
        "values": Address(buffer, layout.offset + packing.values_offset),
        "capacity": packing.capacity,
        "packed_strips": packing.strips,
        "cells": packing.cells,
        "segments": packing.segments,
    }
