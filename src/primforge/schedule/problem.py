"""A fold as schedules see it: one box of loops, with its operands numbered."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from primforge.core.layout import Layout
from primforge.ir.expr import Expr, walk
from primforge.ir.stage import Access, Fold, FoldMaths, loads_in, operand_names
from primforge.maths.reductions import identity
from primforge.schedule.nest import Axis, Nest, nests_of


class Weight(NamedTuple):
    """What some maths costs for one element."""

    operations: int
    widest_bits: int


@functools.lru_cache(maxsize=1024)
def weigh(*values: Expr) -> Weight:
    nodes = [each for each in walk(values) if not each.is_constant]
    slow = sum(each.operation in ("divide", "sqrt") for each in nodes)
    operations = sum(bool(each.arguments) for each in nodes) + 5 * slow
    # Indices are mostly scalars, so their width says nothing of how many lanes fit a register.
    if loads := loads_in(*values):
        nodes = [*loads, *(each for each in walk(values, loads) if not each.is_constant)]
    return Weight(operations, max([each.dtype.bits for each in nodes], default=8))


@functools.lru_cache(maxsize=1024)
def names_used(maths: FoldMaths) -> tuple[str, ...]:
    """The accesses that the maths touches, written ones first."""
    written = [write.name for write in maths.writes + maths.row_writes]
    read = [name for value in maths.values() for name in operand_names(value)]
    return tuple(dict.fromkeys(written + read))


class Problem(NamedTuple):
    stage: Fold
    names: tuple[str, ...]
    nest: Nest
    """The kept axes, then the reduced ones."""
    guide: int
    """The operand whose memory order the loops follow."""

    @property
    def kept(self) -> list[Axis]:
        return [axis for axis in self.nest.axes if not axis.reduced]

    @property
    def reduced(self) -> list[Axis]:
        return [axis for axis in self.nest.axes if axis.reduced]

    @property
    def elements(self) -> int:
        return math.prod([axis.extent for axis in self.nest.axes])

    def gathered_along(self, axis: Axis) -> list[str]:
        """The operands that are loaded at an index which changes along this loop."""
        return [
            load.attribute.name
            for load in loads_in(*self.stage.maths.values())
            if any(
                axis.steps[self.names.index(name)] != 0
                for index in load.arguments[1:]
                for name in operand_names(index)
            )
        ]

    def accesses(self, axes: list[Axis], offsets: tuple[int, ...]) -> dict[str, Access]:
        """The operands as seen by a new stage whose axes are these loops."""
        return {
            name: self.stage.accesses[name]._replace(
                layout=Layout(tuple(axis.dimension(number) for axis in axes), offsets[number])
            )
            for number, name in enumerate(self.names)
        }


def _distinct_elements(layout: Layout) -> int:
    return math.prod([each.size for each in layout.dimensions if each.stride or each.blocks])


def _of_nothing(maths: FoldMaths) -> FoldMaths:
    """Rows without elements must read none, not even one that would be the same all along them."""
    passes = tuple(
        tuple(each._replace(value=identity(each.kind, each.value.dtype)) for each in reduces)
        for reduces in maths.passes
    )
    return FoldMaths(passes, row_writes=maths.row_writes)


def problems_of(stage: Fold) -> list[Problem]:
    if any(stage.shape[axis] == 0 for axis in stage.reduced_axes):
        stage = stage._replace(maths=_of_nothing(stage.maths))
    names = names_used(stage.maths)
    layouts = [stage.accesses[name].layout for name in names]
    guide = 0  # A map follows its result. A reduction follows the largest thing that it reads.
    if read := [name for first, *_ in stage.maths.passes for name in operand_names(first.value)]:
        guide = max(map(names.index, read), key=lambda each: _distinct_elements(layouts[each]))
    nests = nests_of(stage.shape, layouts, stage.reduced_axes, guide)
    return [Problem(stage, names, nest, guide) for nest in nests]
