"""A stage in which each position looks at a few places of another tensor, found in tables.

Every axis has its own tables, of (candidates, positions), so they are as small as an image's side.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S32, S64
from primforge.core.layout import Layout
from primforge.ir.expr import Expr, greater, lesser
from primforge.ir.stage import Access, FoldMaths, Reduce, reduced
from primforge.ops.building import Builder
from primforge.ops.steps import Steps, seen_as

_MOST_UNROLLED = 16


class Tables(NamedTuple):
    place: Access
    """It lies inside the other tensor, even where the candidate does not count."""
    value: Access
    """A weight or a number, which also says whether the candidate counts."""
    pace: int
    """As `Indexed` takes it, or 0."""


def tabulate(
    steps: Steps, builder: Builder, index: Expr, size: int, value: Expr, pace: int
) -> Tables:
    """`builder` is over (candidates, positions), and `index` is held inside `size`."""
    index = lesser(greater(index, 0), builder.scalar(size - 1, S64))
    columns = index.cast(S32 if size <= S32.highest else S64), value
    tables = [steps.temporary("neighbours", builder.shape, each.dtype) for each in columns]
    writes = map(functools.partial(steps.write, builder), tables, columns)
    steps.map("a table of neighbours", builder, *writes)
    return Tables(tables[0], tables[1], pace)


class Neighbours:
    """The candidates are further axes of the stage, unless they are few enough to be unrolled."""

    def __init__(self, steps: Steps, shape: Sequence[int], tables: Mapping[int, Tables]) -> None:
        self._steps, self._rank, self._tables = steps, len(shape), tables
        self._counts = [each.place.layout.shape[0] for each in tables.values()]
        self.loops = math.prod(self._counts) > _MOST_UNROLLED
        self.builder = steps.builder((*shape, *self._counts * self.loops))
        self.paces = {axis: each.pace for axis, each in tables.items()}
        self.axes = range(self._rank, len(self.builder.shape))

    def view(self, layout: Layout) -> Layout:
        return layout.permute([*range(self._rank), *[None] * len(self.axes)])

    def _entry(self, table: Access, axis: int, candidate: int) -> Expr:
        order: list[int | None] = [None] * len(self.builder.shape)
        order[axis] = 1
        if self.loops:
            order[self._rank + list(self._tables).index(axis)] = 0
        else:
            row = table.layout.subtensor((1, table.layout.shape[1]), (candidate, 0))
            table = table._replace(layout=row)
        return self.builder.operand(seen_as(table, *order))

    def each(self) -> Iterator[tuple[dict[int, Expr], list[Expr]]]:
        """The indices by axis, and the values, of each candidate in turn or of the current one."""
        entries = [
            [
                (self._entry(tables.place, axis, number), self._entry(tables.value, axis, number))
                for number in range(1 if self.loops else count)
            ]
            for (axis, tables), count in zip(self._tables.items(), self._counts, strict=True)
        ]
        for chosen in itertools.product(*entries):
            indices = {axis: index for axis, (index, _) in zip(self._tables, chosen, strict=True)}
            yield indices, [value for _, value in chosen]

    def total(self, label: str, result: Access, terms: Sequence[Expr]) -> None:
        """Write the sum of a term for each of `each`."""
        steps, value = self._steps, functools.reduce(operator.add, terms)
        if not self.loops:
            steps.map(label, self.builder, steps.write(self.builder, result, value))
            return
        total = reduced(0, value.dtype)
        writes = (steps.write(self.builder, result, total, self.view),)
        maths = FoldMaths(((Reduce("sum", value, total),),), row_writes=writes)
        steps.fold(label, self.builder, maths, self.axes)
