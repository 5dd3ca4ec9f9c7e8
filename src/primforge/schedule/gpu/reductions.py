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
from primforge.schedule.blocks import ceiling, power_of_two
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.gpu.teams import Team, add_team
from primforge.schedule.nest import Axis, idle_axis
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem, weigh

_STREAMED_ELEMENTS = 16
"""What a thread loads before it adds any of it."""
_HELD_ELEMENTS = (8, 16, 24, 32)
_STORES_AT_ONCE = 8


class ReductionRecipe(NamedTuple):
    """The loops are the kept axes, then the reduced ones."""

    maths: FoldMaths
    patterns: tuple[Pattern, ...]
    threads: int
    long: bool
    kept: int
    vectors: Vectors
    items: int
    holds_row: bool

    @property
    def along(self) -> bool:
        return self.vectors.axis >= self.kept


class _Generator:
    def __init__(self, recipe: ReductionRecipe) -> None:
        self.recipe = recipe
        self.kernel = kernel = group_kernel("reduction", recipe.threads, recipe.long)
        self.operands, self.team = (
            Operands(kernel, recipe.patterns),
            Team(kernel, adjacent=recipe.along),
        )
        first = self.team.number * (1 if recipe.along else recipe.vectors.lanes)
        self.row, self.exists = (
            unflatten(kernel, "rows", first, recipe.kept),
            first < kernel.argument("rows"),
        )
        self.rank = len(recipe.patterns[0].steps) - recipe.kept
        self.results: dict[Expr, Expr] = {}
        self.held: list[dict[Expr, Expr]] = [{} for _ in range(recipe.items)]

    def visits(self, start: Expr | int) -> list[Visit]:
        kernel, recipe, found = self.kernel, self.recipe, []
        for item, held in enumerate(self.held):
            index = self.team.member + start + self.team.size * item
            index *= recipe.vectors.lanes if recipe.along else 1
            position = [*self.row, *unflatten(kernel, "length", index, self.rank)]
            lanes = Lanes(recipe.vectors, self.exists & (index < kernel.argument("length")))
            found.append(Visit(position, lanes, {**held, **self.results}))
        return found

    def sweeps(self) -> Iterator[list[Visit]]:
        if self.recipe.holds_row:
            yield self.visits(0)
            return
        with self.kernel.loop(
            0, self.kernel.argument("steps"), self.team.size * self.recipe.items
        ) as start:
            yield self.visits(start)

    def hold(self, values: Sequence[Expr]) -> None:
        """Load what these need of the row, and keep it for the passes to come."""
        leaves = [each for each in walk(values) if each.operation == "operand"]
        for held, visit in zip(self.held, self.visits(0), strict=True):
            held.update(zip(leaves, self.operands.evaluate(leaves, *visit), strict=True))

    def partial(self, reduce: Reduce, values: Sequence[Expr], visits: Sequence[Visit]) -> Expr:
        """One sweep's part of a thread's total."""
        merge, nothing = (
            functools.partial(combine, reduce.kind),
            identity(reduce.kind, reduce.value.dtype),
        )
        parts = []
        for value, visit in zip(values, visits, strict=True):
            value = broadcast(value, self.recipe.vectors.lanes)
            if self.recipe.along:
                value = functools.reduce(merge, [part(value, at, 1) for at in range(value.lanes)])
            parts.append(where(visit.lanes.valid, value, nothing))
        return functools.reduce(merge, parts)

    def reduce(self, reduces: Sequence[Reduce]) -> None:
        kernel, recipe = self.kernel, self.recipe
        values, lanes = (
            [each.value for each in reduces],
            1 if recipe.along else recipe.vectors.lanes,
        )
        starts = [identity(each.kind, each.value.dtype) for each in reduces]
        totals, errors = ([kernel.variable(each, lanes) for each in starts] for _ in range(2))
        if recipe.holds_row:
            self.hold(values)
        for visits in self.sweeps():
            found = zip(*[self.operands.evaluate(values, *visit) for visit in visits], strict=True)
            for reduce, each, total, error in zip(reduces, found, totals, errors, strict=True):
                value = self.partial(reduce, each, visits)
                if reduce.kind == "sum" and value.dtype.is_float and not recipe.holds_row:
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
        if maths.writes:
            batch = (
                max(1, _STORES_AT_ONCE // recipe.vectors.lanes)
                if recipe.holds_row
                else recipe.items
            )
            for visits in self.sweeps():
                for first in range(0, len(visits), batch):
                    self.operands.write_all(maths.writes, visits[first : first + batch])
        vectors = Vectors(0) if recipe.along else recipe.vectors
        lanes = Lanes(vectors, self.exists & (self.team.member == 0))
        position = [*self.row, *[lift(0, self.kernel.index)] * self.rank]
        self.operands.write(maths.row_writes, position, lanes, self.results)
        return self.kernel


def _generate(recipe: ReductionRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(recipe).generate()


def _loops(problem: Problem) -> tuple[list[Axis], list[Axis], bool]:
    """The kept loops, the reduced ones, and whether memory runs along the rows."""
    count, guide = len(problem.names), problem.guide
    kept = problem.kept or [idle_axis(count)]
    reduced = problem.reduced or [idle_axis(count, reduced=True)]
    down, along = (axes[-1].distance(guide) or math.inf for axes in (kept, reduced))
    if down == math.inf or along <= down:
        return kept, reduced, bool(problem.reduced)
    return kept, reduced, False


class _Sharing(NamedTuple):
    threads: int
    team: int
    items: int
    holds_row: bool


def _sharing(
    problem: Problem, setting: Setting, along: bool, lanes: int, rows: int, steps: int
) -> _Sharing:
    """How threads share `rows` of `steps`, both counted in the vectors that a thread takes."""
    maths, threads = problem.stage.maths, setting.threads
    rereads = len(maths.passes) + bool(maths.writes) > 1
    # A group must be wide enough across the rows to read whole lines of the cache.
    fewest_teams = 1 if along else min(power_of_two(rows), 32 // min(lanes, 4), threads)
    weight = weigh(*maths.values())
    room = _HELD_ELEMENTS[-1] * 32 // max(32, weight.widest_bits) if weight.operations < 100 else 8
    if rereads or steps * lanes <= _STREAMED_ELEMENTS:
        most = max(1, room // lanes)
        team = power_of_two(ceiling(steps, most))
        if along:
            team = max(team, min(power_of_two(steps), 32 // min(lanes, 4)) if rereads else 1)
        if team * fewest_teams <= setting.gpu.group_threads:
            needed = ceiling(steps, team)
            items = min(each // lanes for each in _HELD_ELEMENTS if each // lanes >= max(needed, 1))
            return _Sharing(max(threads, team * fewest_teams), team, items, True)
    items = max(2, _STREAMED_ELEMENTS // lanes)
    if not along:
        fewest_teams = min(power_of_two(rows), 32, threads)
    # With large groups fewer rows are in flight, so a later pass still finds its own in the cache.
    threads = setting.gpu.group_threads if rereads else threads
    team = power_of_two(ceiling(steps, items * (1 if steps <= 32 * items else 2)))
    return _Sharing(threads, min(team, threads // fewest_teams), items, False)


def general_reduction(problem: Problem, setting: Setting) -> Launch:
    stage, (kept, reduced, along) = problem.stage, _loops(problem)
    maths, axes = stage.maths, [*kept, *reduced]
    frame = Frame(stage.accesses, problem.names, axes, problem.nest.offsets, stage.scalars, setting)
    widest = max(32, weigh(*maths.values()).widest_bits)
    lane_axis = len(axes if along else kept) - 1
    vectors = frame.vectors(lane_axis, problem.names, 8 if along or widest == 32 else 2)
    rows = frame.count("rows", [axis.extent for axis in kept])
    length = frame.count("length", [axis.extent for axis in reduced])
    teams, steps = (rows, length // vectors.lanes) if along else (rows // vectors.lanes, length)
    threads, team, items, holds_row = _sharing(problem, setting, along, vectors.lanes, teams, steps)
    if not along:
        # Each pass keeps a vector for each thread in shared memory.
        each = widest // 8 * vectors.lanes * sum(map(len, maths.passes))
        while threads * each > setting.gpu.shared_bytes:
            threads, team, holds_row = threads // 2, max(1, team // 2), holds_row and team == 1
    add_team(frame.arguments, team, threads)
    frame.arguments["steps"] = steps
    recipe = ReductionRecipe(
        maths, frame.patterns, threads, frame.is_long(rows, length),
        len(kept), vectors, items, holds_row,
    )  # fmt: skip
    return Launch(
        "reduce_along" if along else "reduce_across",
        f"{rows} rows of {length}, teams of {team}, {items} x {vectors.lanes} elements a thread"
        + ", held in registers" * holds_row,
        _generate,
        recipe,
        frame.arguments,
        ceiling(teams, threads // team),
        frame.nanoseconds(),
    )
