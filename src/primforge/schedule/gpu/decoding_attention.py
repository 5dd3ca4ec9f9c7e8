"""Attention for a few queries, whose time goes into reading the keys and the values.

Each is read once, in wide pieces, straight into the registers of the thread that multiplies it.
Only the queries, the scores and the weights pass through shared memory.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from primforge.ir.attention import COLUMN, DEPTH, QUERY
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, greater, multiply_add
from primforge.ir.kernel import GroupKernel, advance, part, vector
from primforge.ir.launch import Declined
from primforge.schedule import attention as shared
from primforge.schedule.blocks import ceiling, power_of_two
from primforge.schedule.gpu.attention_groups import Grid, Group, GroupRecipe, Method, Tiling
from primforge.schedule.gpu.operands import Vectors
from primforge.schedule.gpu.teams import Team
from primforge.schedule.multiply import Tile

_THREADS = 128
"""And so many keys are taken at a time: each has a thread, which turns its scores into weights."""
_MEMBERS = 4
"""So many neighbours share the features of as many keys, and read 64 adjacent bytes of each."""
MOST_QUERIES = 8
_MOST_ROWS = 8
_MOST_LANES = 8
_VALUES_IN_FLIGHT = 8
_SLICES_IN_FLIGHT = 2
_ENOUGH_GROUPS = 512


class DecodingRecipe(NamedTuple):
    keys: Vectors
    values: Vectors
    depth: int
    """The most features that there is room for."""


def _partial_scores(rows: int) -> int:
    """The room for one member's. What it has to spare keeps the members out of one bank."""
    return _THREADS * rows + 8


class _Generator(Group):
    def __init__(self, group: GroupRecipe, recipe: DecodingRecipe, gpu: GpuCapabilities) -> None:
        super().__init__("decoding_attention", group, gpu)
        self.recipe, self.rows, kernel = recipe, self.tiling.rows, self.kernel
        self.team = Team(kernel, gpu, _THREADS, adjacent=True)
        self.queries, self.scores, self.weights = (
            kernel.share(self.dtype.bytes_for(count))
            for count in _shared_numbers(recipe, self.rows)
        )
        self.across = self.tiling.columns // recipe.values.lanes
        """So many neighbours share the columns of a value."""

    def at(self, area: Expr, place: Expr | int) -> Expr:
        return advance(area, place, self.dtype)

    def stage_queries(self) -> None:
        kernel, depth = self.kernel, self.recipe.depth
        for first in range(0, self.rows * depth, _THREADS):
            flat = kernel.thread + first
            query = self.query(flat >> depth.bit_length() - 1, flat & depth - 1, Vectors(DEPTH))
            kernel.store(self.at(self.queries, flat), query, flat < self.rows * depth)
        kernel.barrier()

    def score(self, start: Expr, stop: Expr) -> Expr:
        """Those of this thread's key, with a lane for each row."""
        kernel, vectors, rows = self.kernel, self.recipe.keys, self.rows
        member, slot = kernel.thread & _MEMBERS - 1, kernel.thread >> _MEMBERS.bit_length() - 1
        keys = [slot + first for first in range(0, _THREADS, _THREADS // _MEMBERS)]
        tile, lanes = Tile(kernel, self.dtype, 1, len(keys), rows), vectors.lanes
        length = _MEMBERS * lanes
        with kernel.loop(0, self.extent(DEPTH), _SLICES_IN_FLIGHT * length) as first:
            steps = [first + member * lanes + each * length for each in range(_SLICES_IN_FLIGHT)]
            slices = [
                [self.features(self.maths.key, start + key, stop, step, vectors) for key in keys]
                for step in steps
            ]
            for step, features in zip(steps, slices, strict=True):
                for row in range(rows):
                    place = self.at(self.at(self.queries, step), row * self.recipe.depth)
                    query = kernel.load(place, self.dtype, lanes)
                    for lane in range(lanes):
                        for number, each in enumerate(features):
                            tile.add(number, row, part(each, lane, 1), part(query, lane, 1))
        for key, totals in zip(keys, tile.totals(), strict=True):
            place = member * _partial_scores(rows) + key * rows
            kernel.store(self.at(self.scores, place), vector(totals))
        kernel.barrier()
        places = (kernel.thread * rows + each * _partial_scores(rows) for each in range(_MEMBERS))
        partial = [kernel.load(self.at(self.scores, each), self.dtype, rows) for each in places]
        return functools.reduce(operator.add, partial)

    def accumulate(self, start: Expr, stop: Expr) -> list[Expr]:
        """For each row, this thread's columns of the sum over its share of the keys."""
        kernel, vectors, across = self.kernel, self.recipe.values, self.across
        slot, slots = kernel.thread >> across.bit_length() - 1, _THREADS // across
        column = self.corner[COLUMN] + (kernel.thread & across - 1) * vectors.lanes
        tile = Tile(kernel, self.dtype, vectors.lanes, self.rows, 1)
        count = min(across, _VALUES_IN_FLIGHT)
        with kernel.loop(0, _THREADS, count * slots, never_empty=True) as first:
            keys = [first + slot + each * slots for each in range(count)]
            values = [
                self.features(self.maths.value, start + key, stop, column, vectors) for key in keys
            ]
            for key, value in zip(keys, values, strict=True):
                weights = kernel.load(self.at(self.weights, key * self.rows), self.dtype, self.rows)
                for row in range(self.rows):
                    tile.add(row, 0, part(weights, row, 1), value)
        return [each for (each,) in tile.totals()]

    def generate(self) -> GroupKernel:
        kernel, rows, zero = self.kernel, self.rows, constant(0, self.dtype)
        first, stop, diagonal = self.keys()
        self.stage_queries()
        largest = kernel.variable(constant(-math.inf, self.dtype), rows)
        total = kernel.variable(zero, rows)
        sums = [kernel.variable(zero, self.recipe.values.lanes) for _ in range(rows)]
        with kernel.loop(first, stop, _THREADS) as start:
            key, plain, before = start + kernel.thread, self.score(start, stop), largest.get()
            places = [self.row(row) for row in range(rows)]
            scores = vector([
                self.masked(part(plain, row, 1), place, key, stop, diagonal)
                for row, place in enumerate(places)
            ])  # fmt: skip
            after = self.team.combined("max_of_numbers", greater(scores, before))
            weights, shrink = (
                shared.weight_of(each, shared.shift_of(after)) for each in (scores, before)
            )
            kept = [
                self.dropped(part(weights, row, 1), each, key) for row, each in enumerate(places)
            ]
            kernel.store(self.at(self.weights, kernel.thread * rows), vector(kept))
            largest.set(after)
            total.set(multiply_add(total.get(), shrink, weights))
            kernel.barrier()
            for row, added in enumerate(self.accumulate(start, stop)):
                sums[row].set(multiply_add(sums[row].get(), part(shrink, row, 1), added))
        self.finish(largest.get(), self.team.combined("sum", total.get()), [s.get() for s in sums])
        return kernel

    def finish(self, largest: Expr, total: Expr, sums: list[Expr]) -> None:
        """The threads' sums meet in shared memory, for as many rows at a time as fit."""
        kernel, columns, lanes = self.kernel, self.tiling.columns, self.recipe.values.lanes
        with kernel.when(kernel.thread == 0):
            for at, each in enumerate((largest, total)):
                kernel.store(self.at(self.queries, at * self.rows), each)
        line, together = _THREADS * lanes, _rows_together(self.rows, lanes)
        for first in range(0, self.rows, together):
            for at, each in enumerate(sums[first : first + together]):
                kernel.store(self.at(self.scores, kernel.thread * lanes + at * line), each)
            kernel.barrier()
            with kernel.loop(kernel.thread, together * columns, _THREADS) as flat:
                number, place = flat >> columns.bit_length() - 1, flat & columns - 1
                own, row = self.at(self.scores, number * line + place), self.row(number + first)
                terms = [
                    kernel.load(self.at(own, at), self.dtype) for at in range(0, line, columns)
                ]
                peak, whole = (
                    kernel.load(self.at(self.queries, number + (first + at)), self.dtype)
                    for at in (0, self.rows)
                )
                self.write_row((row[0], row[1] & (place == 0)), peak, whole)
                mean = functools.reduce(operator.add, terms) * shared.reciprocal_of(whole)
                self.write(row, place, mean)
            kernel.barrier()


def _rows_together(rows: int, lanes: int) -> int:
    return max(1, min(rows, _MEMBERS * rows // lanes))


def _shared_numbers(recipe: DecodingRecipe, rows: int) -> tuple[int, int, int]:
    """Of the queries, the scores and the weights."""
    scores = max(_MEMBERS * _partial_scores(rows), _THREADS * recipe.values.lanes)
    return rows * recipe.depth, scores, _THREADS * rows


def _generate(recipe: tuple[GroupRecipe, DecodingRecipe], gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(*recipe, gpu).generate()


def decoding_attention(grid: Grid) -> Method | Declined:
    stage, setting = grid.stage, grid.frame.setting
    shape, maths = stage.shape, stage.maths
    if shape[QUERY] > MOST_QUERIES:
        return Declined(f"there are more than {MOST_QUERIES} queries")
    keys = grid.vectors(maths.key, DEPTH, _MOST_LANES)
    values = grid.vectors(maths.value, COLUMN, _MOST_LANES)
    rows = min(power_of_two(stage.sharing * shape[QUERY]), _MOST_ROWS)
    across = min(max(power_of_two(ceiling(shape[COLUMN], values.lanes)), 8), _THREADS)
    tiling = Tiling(_THREADS, rows, across * values.lanes)
    depth = max(power_of_two(shape[DEPTH]), _SLICES_IN_FLIGHT * _MEMBERS * keys.lanes)
    recipe = DecodingRecipe(keys, values, depth)
    of_teams = 2 * rows * _THREADS // setting.gpu.exchanging_threads
    size = maths.query.dtype.bytes_for(sum(_shared_numbers(recipe, rows)) + of_teams)
    if setting.threads < _THREADS or size > setting.gpu.shared_bytes:
        return Declined("a group has too few threads, or too little shared memory")
    return Method("decoding_attention", _generate, recipe, tiling, _ENOUGH_GROUPS, _THREADS)
