"""A contraction as schedules see it: batch loops, then one loop each of rows, columns and depth."""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.core.layout import Dimension
from primforge.ir.capabilities import DotProduct
from primforge.ir.expr import Expr
from primforge.ir.stage import Contraction, ContractionMaths, operand_names
from primforge.schedule.blocks import round_up
from primforge.schedule.nest import Axis, idle_axis, merge, whole_axis

SHORTEST_RUN = 8
"""A word must lie within one group of scales, and a smaller group costs more than its sums."""


class Product(NamedTuple):
    stage: Contraction
    maths: ContractionMaths
    names: tuple[str, ...]
    """Of the operands, the result first."""
    batch: list[Axis]
    rows: Axis
    columns: Axis
    depth: Axis
    dot: DotProduct | None = None
    """The instruction whose types hold the values of both sides."""
    keeps_sides: bool = False
    """The rows must stay the rows, since their number is settled only while the kernel runs."""

    @property
    def axes(self) -> list[Axis]:
        return [*self.batch, self.rows, self.columns, self.depth]

    @property
    def offsets(self) -> list[int]:
        return [self.stage.accesses[name].layout.offset for name in self.names]

    @property
    def matrices(self) -> int:
        """How many matrix products the batch holds."""
        return math.prod([axis.extent for axis in self.batch])

    def main_operand(self, side: Expr) -> int:
        """The tensor of one side, as opposed to its scales and zero points."""
        return self.names.index(operand_names(side)[0])

    def run(self, factor: Expr) -> int:
        """How many aligned steps of the depth share one value of an operand."""
        step = self.depth.steps[self.names.index(factor.attribute)]
        if not isinstance(step, Dimension):
            return 1 if step else self.depth.extent
        extent, stride = step.blocks[-1]
        return 1 if stride else math.gcd(extent, step.start)

    def decoded_run(self) -> int:
        """How many steps share the right side's factors; 0 if too few to decode it by runs."""
        if self.maths.sides is None:
            return 0
        stored, zero_point, scale = self.maths.sides[1]
        if (
            zero_point is not None
            and stored.dtype.is_integer
            and (stored.dtype.bits > 16 or zero_point.dtype.bits > 32)
        ):
            return 0  # Their difference is exact only in the widest integers.
        factors = [each for each in (zero_point, scale) if each is not None]
        runs = [run for run in map(self.run, factors) if run < self.depth.extent]
        run = math.gcd(*runs) or round_up(self.depth.extent, SHORTEST_RUN)
        return 0 if run % SHORTEST_RUN else run

    def transposed(self) -> Product:
        """The same sums with the two sides exchanged, if they may be."""
        if self.keeps_sides:
            return self
        left, right, sides = self.maths.left, self.maths.right, self.maths.sides
        maths = self.maths._replace(left=right, right=left, sides=sides and (sides[1], sides[0]))
        return self._replace(maths=maths, rows=self.columns, columns=self.rows)


def names_of(maths: ContractionMaths) -> tuple[str, ...]:
    values = [maths.left, maths.right, *(write.value for write in maths.writes)]
    read = [name for value in values for name in operand_names(value)]
    return tuple(dict.fromkeys([*(write.name for write in maths.writes), *read]))


def product_of(stage: Contraction) -> Product:
    maths, names = stage.maths, names_of(stage.maths)
    layouts = [stage.accesses[name].layout for name in names]
    *outer, columns, depth = (
        whole_axis(size, [layout.dimensions[number] for layout in layouts])
        for number, size in enumerate(stage.shape)
    )
    # Any axis along which the right side stands still can be the rows: a shared batch is, too.
    outer = merge(outer)
    right = [names.index(name) for name in operand_names(maths.right)]
    shared = [axis for axis in outer if all(axis.steps[number] == 0 for number in right)]
    rows = max(reversed(shared), key=lambda axis: axis.extent, default=idle_axis(len(names)))
    batch = [axis for axis in outer if axis is not rows]
    return Product(stage, maths, names, batch, rows, columns, depth)
