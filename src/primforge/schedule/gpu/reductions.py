"""Folds that reduce: a team of threads for each row, which is one result or one softmax.

Neighbouring threads read neighbouring memory: they are of one team if a row is contiguous, and of
neighbouring teams if it is not. A row that fits its team's registers is read once, however many
passes it takes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, lift, walk, where
from primforge.ir.kernel import GroupKernel, broadcast, part
from primforge.ir.launch import Launch
from primforge.ir.stage import FoldMaths, Reduce
from primforge.maths.reductions import add_compensated, combine, identity
from primforge.schedule.blocks import ceiling, power_of_two, round_up
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.gpu.teams import Team
from primforge.schedule.nest import Axis, idle_axis
from primforge.schedule.operands import Known
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem, weigh

_STREAMED_ELEMENTS = 8
"""What a thread loads before it adds any of it."""
_HELD_ELEMENTS = 32
_STORES_AT_ONCE = 8
_NARROWEST_ACROSS = 8
_STREAMED_ROWS = 4


class _Sharing(NamedTuple):
    threads: int
    team: int
    held: int
    """The vectors of its row that a thread keeps in registers."""
    sure: int
    """How many of those lie inside the row for every thread, and so need no mask."""
    streamed: int
    """Those that it takes in each turn of a loop over the rest; 0 if there is no rest."""


class ReductionRecipe(NamedTuple):
    """The loops are the kept axes, then the reduced ones."""

    maths: FoldMaths
    patterns: tuple[Pattern, ...]
    long: bool
    kept: int
    vectors: Vectors
    adjacent: bool
    sharing: _Sharing


class _Generator:
    def __init__(self, recipe: ReductionRecipe, gpu: GpuCapabilities) -> None:
        self.recipe, self.along = recipe, recipe.vectors.axis >= recipe.kept
        self.kernel = kernel = group_kernel("reduction", recipe.sharing.threads, recipe.long)
        self.operands = Operands(kernel, gpu, recipe.patterns)
        self.team = Team(kernel, gpu, recipe.sharing.team, adjacent=recipe.adjacent)
        first = self.team.number * (1 if self.along else recipe.vectors.lanes)
        self.row = unflatten(kernel, "rows", first, recipe.kept)
        self.exists = first < kernel.argument("rows")
        self.rank = len(recipe.patterns[0].steps) - recipe.kept
        self.step = recipe.vectors.lanes if self.along else 1
        self.results: dict[Expr, Expr] = {}
        self.held: list[dict[Expr, Expr]] = [{} for _ in range(recipe.sharing.held)]

    def visits(self, start: Expr | int, known: Sequence[Known]) -> list[Visit]:
        kernel, first, found = self.kernel, self.team.member * self.step + start, []
        left = where(self.exists, kernel.argument("length") - first, 0)
        for item, each in enumerate(known):
            distance = item * self.team.size * self.step
            position = [*self.row, *unflatten(kernel, "length", first + distance, self.rank)]
            is_sure = known is self.held and item < self.recipe.sharing.sure
            lanes = Lanes(self.recipe.vectors, self.exists if is_sure else left > distance)
            found.append(Visit(position, lanes, {**each, **self.results}))
        return found

    def sweeps(self) -> Iterator[list[Visit]]:
        _, team, held, _, streamed = self.recipe.sharing
        if held:
            yield self.visits(0, self.held)
        if streamed:
            first, step = (count * team * self.step for count in (held, streamed))
            with self.kernel.loop(first, self.kernel.argument("length"), step) as start:
                yield self.visits(start, [{}] * streamed)

    def hold(self, values: Sequence[Expr]) -> None:
        """Load what these need of the row, and keep it for the passes to come."""
        leaves = [each for each in walk(values) if each.operation == "operand"]
        for held, visit in zip(self.held, self.visits(0, self.held), strict=True):
            held.update(zip(leaves, self.operands.evaluate(leaves, *visit), strict=True))

    def partial(self, reduce: Reduce, values: Sequence[Expr], visits: Sequence[Visit]) -> Expr:
        """One sweep's part of a thread's total."""
        merge, parts = functools.partial(combine, reduce.kind), []
        for value, visit in zip(values, visits, strict=True):
            value = broadcast(value, self.recipe.vectors.lanes)
            if self.along:
                value = functools.reduce(merge, [part(value, at, 1) for at in range(value.lanes)])
            if visit.lanes.valid is not self.exists:  # Nobody reads the total of no row.
                value = where(visit.lanes.valid, value, identity(reduce.kind, value.dtype))
            parts.append(value)
        return functools.reduce(merge, parts)

    def reduce(self, reduces: Sequence[Reduce]) -> None:
        values = [each.value for each in reduces]
        lanes = 1 if self.along else self.recipe.vectors.lanes
        starts = [identity(each.kind, each.value.dtype) for each in reduces]
        totals, errors = ([self.kernel.variable(each, lanes) for each in starts] for _ in range(2))
        self.hold(values)
        for visits in self.sweeps():
            found = zip(*[self.operands.evaluate(values, *visit) for visit in visits], strict=True)
            for reduce, each, total, error in zip(reduces, found, totals, errors, strict=True):
                value = self.partial(reduce, each, visits)
                if reduce.kind == "sum" and value.dtype.is_float and self.recipe.sharing.streamed:
                    value, lost = add_compensated(total.get(), error.get(), value)
                    error.set(lost)
                else:
                    value = combine(reduce.kind, total.get(), value)
                total.set(value)
        for reduce, total in zip(reduces, totals, strict=True):
            self.results[reduce.result] = self.team.combined(reduce.kind, total.get())

    def generate(self) -> GroupKernel:
        recipe, maths = self.recipe, self.recipe.maths
        for reduces in maths.passes:
            self.reduce(reduces)
        batch = max(1, _STORES_AT_ONCE // recipe.vectors.lanes)
        for visits in self.sweeps() if maths.writes else ():
            for first in range(0, len(visits), batch):
                self.operands.write_all(maths.writes, visits[first : first + batch])
        vectors = Vectors(0) if self.along else recipe.vectors
        lanes = Lanes(vectors, self.exists & (self.team.member == 0))
        position = [*self.row, *[lift(0, self.kernel.index)] * self.rank]
        self.operands.write(maths.row_writes, position, lanes, self.results)
        return self.kernel


def _generate(recipe: ReductionRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(recipe, gpu).generate()


def _loops(problem: Problem) -> tuple[list[Axis], list[Axis], bool]:
    """The kept loops, the reduced ones, and whether memory runs along the rows."""
    count, guide = len(problem.names), problem.guide
    kept = problem.kept or [idle_axis(count)]
    reduced = problem.reduced or [idle_axis(count, reduced=True)]
    down, along = (axes[-1].distance(guide) or math.inf for axes in (kept, reduced))
    return kept, reduced, along <= down and bool(problem.reduced)


def _sharing(
    maths: FoldMaths, gpu: GpuCapabilities, lanes: int, steps: int, fewest_teams: int
) -> _Sharing:
    """How threads share a row of `steps` vectors. A group has at least `fewest_teams`."""
    weight, largest = weigh(*maths.values()), gpu.group_threads
    widest = max(32, weight.widest_bits)
    room = gpu.shared_bytes // (widest // 8 * lanes * sum(map(len, maths.passes)))
    if fewest_teams > 1:  # Each pass keeps a vector for each thread in shared memory.
        largest = min(largest, power_of_two(room + 1) // 2)
    fewest_teams, streamed = min(fewest_teams, largest), max(2, _STREAMED_ELEMENTS // lanes)
    streamed = max(streamed, _STREAMED_ROWS) if fewest_teams > 1 and not maths.writes else streamed
    usual = min(128 if fewest_teams == 1 else 256, largest)
    if len(maths.passes) == 1 and not maths.writes:
        team = power_of_two(ceiling(steps, streamed * (1 if steps <= 32 * streamed else 2)))
        team = min(team, min(512, largest) // fewest_teams)
        counts = (streamed, 0, 0) if steps <= team * streamed else (0, 0, streamed)
        return _Sharing(max(usual, team * fewest_teams), team, *counts)
    most = max(1, (_HELD_ELEMENTS * 32 // widest if weight.operations < 100 else 8) // lanes)
    # Half of that lets more groups run at once, unless it takes a larger group.
    team = min(power_of_two(ceiling(steps, ceiling(most, 2))), ceiling(usual, fewest_teams))
    if fewest_teams == 1:  # Too few threads would read only part of a line of the cache at a time.
        team = max(team, min(power_of_two(steps), 8, largest))
    team = min(max(team, power_of_two(ceiling(steps, most))), largest // fewest_teams)
    threads, needed = max(usual, team * fewest_teams), max(ceiling(steps, team), 1)
    if needed > most:
        # What does not fit is read again, and is little enough to be found in the second cache.
        held = ceiling(3 * most, 4)  # The loop needs registers too.
        return _Sharing(threads, team, held, held, streamed)
    # A few sizes to each doubling, so that a new length seldom needs a new kernel.
    grain = ceiling(power_of_two(needed), 8)
    held = round_up(needed, grain)
    return _Sharing(threads, team, held, held - grain, 0)


def general_reduction(problem: Problem, setting: Setting, widest: int = 32) -> Launch:
    """Where rows lie across memory, a group spans `widest` vectors if it has a long way to go."""
    stage, (kept, reduced, along) = problem.stage, _loops(problem)
    maths, axes = stage.maths, [*kept, *reduced]
    frame = Frame(stage.accesses, problem.names, axes, problem.nest.offsets, stage.scalars, setting)
    is_wide = weigh(*maths.values()).widest_bits > 32
    vectors = frame.vectors(
        len(axes if along else kept) - 1, problem.names, 2 if is_wide and not along else 8
    )
    rows = frame.count("rows", [axis.extent for axis in kept])
    length = frame.count("length", [axis.extent for axis in reduced])
    teams, steps = (rows, length // vectors.lanes) if along else (rows // vectors.lanes, length)
    # Across, a group must be wide enough to read whole lines of the cache, if the rows allow it.
    adjacent = along or kept[-1].extent < _NARROWEST_ACROSS
    across = widest // (min(vectors.lanes, 4) if maths.writes else 1)
    across = min(across, power_of_two(kept[-1].extent // vectors.lanes))
    sharing = _sharing(maths, setting.gpu, vectors.lanes, steps, 1 if adjacent else max(2, across))
    recipe = ReductionRecipe(
        maths, frame.patterns, frame.is_long(rows, length), len(kept), vectors, adjacent, sharing
    )
    return Launch(
        "reduce_along" if along else "reduce_across",
        f"{rows} rows of {length}, teams of {sharing.team}, each thread holding {sharing.held} and "
        f"streaming {sharing.streamed} vectors of {vectors.lanes}",
        _generate,
        recipe,
        frame.arguments,
        ceiling(teams, sharing.threads // sharing.team),
        frame.nanoseconds(),
    )
