"""A sparse product: a segment's totals stay in registers, for a panel of columns at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S64
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, multiply_add, where
from primforge.ir.kernel import Kernel, Variable, advance
from primforge.ir.launch import Launch
from primforge.ir.stage import SparseMaths, SparseProduct, operand_names
from primforge.schedule.blocks import ceiling, power_of_two
from primforge.schedule.cpu.operands import SINGLE, Operands
from primforge.schedule.cpu.vectors import ZERO, Span, tasks
from primforge.schedule.nest import idle_axis, merge, whole_axis
from primforge.schedule.operands import moved
from primforge.schedule.patterns import Pattern, describe, grid
from primforge.schedule.problem import weigh

_PANEL_VECTORS = 8
_WIDEST_PANEL = 12
"""The last panel may be this wide, which spares another pass over the entries."""
_SEGMENT_WEIGHT = 4
"""What it costs to start and to write a segment, in entries."""
_TASK_NANOSECONDS = 20_000
_LONGEST_REPEATED_EPILOGUE = 8


class SparseRecipe(NamedTuple):
    maths: SparseMaths
    patterns: tuple[Pattern, ...]
    lanes: int
    vectors: int
    has_tail: bool
    """Whether the panel's last vector is not full."""
    chains: int
    """How many sums take a segment's entries in turn, so that none waits for the one before."""


class _Generator:
    def __init__(self, recipe: SparseRecipe, cpu: Capabilities) -> None:
        self.recipe, self.maths, self.kernel = recipe, recipe.maths, Kernel("sparse_product")
        self.operands = Operands(self.kernel, cpu, recipe.patterns)
        self.rank = len(recipe.patterns[0].steps)
        self.axis = self.rank - 5
        full = Span(self.axis, recipe.lanes)
        last = full._replace(used=self.kernel.argument("tail")) if recipe.has_tail else full
        self.spans = [*[full] * (recipe.vectors - 1), last]

    def index(self, value: Expr, entry: Expr = ZERO, segment: Expr = ZERO) -> Expr:
        position = [*[ZERO] * (self.rank - 2), entry, segment]
        return self.operands.evaluate([value], position, SINGLE, {})[0].cast(S64)

    def segments_lighter_than(self, weight: Expr) -> Expr:
        """A binary search: tasks are equal in entries, however those are spread over the rows."""
        kernel = self.kernel
        low, high = kernel.variable(0), kernel.variable(kernel.argument(("extent", self.rank - 1)))
        with kernel.repeat() as search:
            below, above = low.get(), high.get()
            middle = (below + above) >> 1
            before = self.index(self.maths.first, segment=middle) + middle * _SEGMENT_WEIGHT
            low.set(below := where(before < weight, middle + 1, below))
            high.set(above := where(before < weight, above, middle))
            search.condition = below < above
        return low.get()

    def at(self, position: Sequence[Expr], vector: Expr | int) -> list[Expr]:
        return moved(position, self.axis, position[self.axis] + vector * self.recipe.lanes)

    def add_entry(self, corner: Sequence[Expr], entry: Expr, totals: Sequence[Variable]) -> None:
        maths, evaluate = self.maths, self.operands.evaluate
        place = entry if maths.place is None else self.index(maths.place, entry)
        position = [*corner[:-3], self.index(maths.depth, entry), place, corner[-1]]
        (left,) = evaluate([maths.left], position, SINGLE, {})
        for vector, (total, span) in enumerate(zip(totals, self.spans, strict=True)):
            (right,) = evaluate([maths.right], self.at(position, vector), span, {})
            total.set(multiply_add(left, right, total.get()))

    def sum_segment(self, corner: Sequence[Expr], first: Expr, stop: Expr) -> list[Expr]:
        kernel, recipe = self.kernel, self.recipe
        zero = constant(0, self.maths.total.dtype)
        chains = [
            [kernel.variable(zero, recipe.lanes) for _ in self.spans] for _ in range(recipe.chains)
        ]
        if recipe.chains > 1:
            end = kernel.let(stop - ((stop - first) & recipe.chains - 1))
            with kernel.loop(first, end, recipe.chains) as entry:
                for number, chain in enumerate(chains):
                    self.add_entry(corner, entry + number, chain)
            first = end
        with kernel.loop(first, stop) as entry:
            self.add_entry(corner, entry, chains[0])
        totals = [[each.get() for each in chain] for chain in chains]
        while len(totals) > 1:
            totals = [*totals[2:], [a + b for a, b in zip(totals[0], totals[1], strict=True)]]
        return totals[0]

    def write(self, corner: Sequence[Expr], totals: Sequence[Expr]) -> None:
        kernel, maths, lanes, done = self.kernel, self.maths, self.recipe.lanes, 0
        operations = weigh(*(write.value for write in maths.writes)).operations
        if len(totals) > 2 and operations > _LONGEST_REPEATED_EPILOGUE:
            dtype, done = maths.total.dtype, len(totals) - self.recipe.has_tail
            parking = kernel.allocate(dtype.bytes_for(done * lanes))
            for vector in range(done):
                kernel.store(advance(parking, vector * lanes, dtype), totals[vector])
            with kernel.loop(0, done, never_empty=True) as number:
                known = {
                    maths.total: kernel.load(advance(parking, number * lanes, dtype), dtype, lanes)
                }
                self.operands.write(maths.writes, self.at(corner, number), self.spans[0], known)
        for vector in range(done, len(totals)):
            known = {maths.total: totals[vector]}
            self.operands.write(maths.writes, self.at(corner, vector), self.spans[vector], known)

    def generate(self) -> Kernel:
        kernel, maths, recipe = self.kernel, self.maths, self.recipe
        with tasks(kernel, self.axis + 2) as (*batch, panel, share):
            column = kernel.argument("first column") + panel * (recipe.lanes * recipe.vectors)
            weight = kernel.argument("weight")
            bounds = [self.segments_lighter_than((share + side) * weight) for side in (0, 1)]
            with kernel.loop(bounds[0], bounds[1]) as segment:
                first, stop, row = (
                    self.index(each, segment=segment)
                    for each in (maths.first, maths.stop, maths.row)
                )
                corner = [*batch, column, row, ZERO, ZERO, segment]
                self.write(corner, self.sum_segment(corner, first, stop))
        return kernel


def _generate(recipe: SparseRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()


def _panels(columns: int, lanes: int) -> Iterator[tuple[int, int, int]]:
    """The first column, the number of panels and their width, for each launch."""
    width = _PANEL_VECTORS * lanes
    count, rest = divmod(columns, width)
    if count and 0 < rest <= _WIDEST_PANEL * lanes - width:
        count, rest = count - 1, rest + width
    if count:
        yield 0, count, width
    if rest:
        yield count * width, 1, rest


def _chains(vectors: int, lanes: int) -> int:
    return 2 if vectors < 3 else 1


def sparse_product(stage: SparseProduct, cpu: Capabilities) -> Iterator[Launch]:
    maths = stage.maths
    read = [name for value in maths.values() for name in operand_names(value)]
    names = tuple(dict.fromkeys([*(write.name for write in maths.writes), *read]))
    layouts = [stage.accesses[name].layout for name in names]
    loops = [
        whole_axis(size, [layout.dimensions[number] for layout in layouts])
        for number, size in enumerate(stage.shape)
    ]
    dense = names.index(operand_names(maths.right)[0])
    outer = sorted(loops[:-4], key=lambda axis: -(axis.distance(dense) or math.inf))
    *batch, columns = merge(outer) or [idle_axis(len(names))]
    description = describe(
        stage.accesses, names, [*batch, columns, *loops[-4:]],
        [layout.offset for layout in layouts], stage.scalars, inner=5, lane_axes=[len(batch)],
    )  # fmt: skip
    entries, segments = stage.shape[-2:]
    weight = entries + _SEGMENT_WEIGHT * segments
    work = min(entries, stage.longest * segments) + _SEGMENT_WEIGHT * segments
    lanes = min(cpu.lanes(maths.total.dtype), power_of_two(columns.extent))
    matrices = math.prod([axis.extent for axis in batch])
    for first, panels, width in _panels(columns.extent, lanes):
        vectors, passes = ceiling(width, lanes), matrices * panels
        nanoseconds = work * (1 + vectors) / 2
        shares = max(int(nanoseconds) // _TASK_NANOSECONDS, ceiling(4 * cpu.cores, passes))
        shares = max(1, min(shares, segments, int(nanoseconds) // 1000))
        arguments = {**description.arguments, "first column": first, "tail": width % lanes}
        arguments["weight"] = ceiling(weight, shares)
        chains = _chains(vectors, lanes)
        yield Launch(
            "sparse_product",
            f"{segments} segments, {passes} x {width} columns in {vectors} x {lanes} lanes",
            _generate,
            SparseRecipe(maths, description.patterns, lanes, vectors, width % lanes > 0, chains),
            arguments,
            grid(arguments, [*(axis.extent for axis in batch), panels, shares]),
            nanoseconds * passes,
        )
