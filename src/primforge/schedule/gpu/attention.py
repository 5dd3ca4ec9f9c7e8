"""Attention in one kernel: a group takes a tile of queries, and passes over the keys.

Both products go through shared memory in slices, so any number of features fits. A tile's scores
lie there too, while some threads of each row turn them into weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from primforge.core.dtypes import BOOLEAN
from primforge.ir.attention import COLUMN, DEPTH, HEAD, KEY, QUERY, Attention, AttentionMaths
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, greater, lesser, lift, multiply_add, where
from primforge.ir.kernel import GroupKernel, advance, part
from primforge.ir.launch import Launch
from primforge.schedule import attention as shared
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.products import OPERATIONS_PER_NANOSECOND
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern

_CELL = 4
"""A thread has a square of scores, with so many to a side."""
_SLICE = 16


class AttentionRecipe(NamedTuple):
    maths: AttentionMaths
    patterns: tuple[Pattern, ...]
    long: bool
    side: int
    """A group is a square of threads, with so many to a side."""
    vectors: int
    """Of the result's columns, for each thread."""


class _Generator:
    def __init__(self, recipe: AttentionRecipe, gpu: GpuCapabilities) -> None:
        self.recipe, self.maths, self.dtype = recipe, recipe.maths, recipe.maths.query.dtype
        self.kernel = kernel = group_kernel("attention", recipe.side**2, recipe.long)
        self.operands, self.size = Operands(kernel, gpu, recipe.patterns), recipe.side * _CELL
        self.line = self.size + _CELL  # It keeps a transposing store out of one bank.
        self.slices, self.scores, self.statistics = (
            kernel.share(self.dtype.bytes_for(lines * self.line))
            for lines in (2 * _SLICE, self.size, _CELL + 2)
        )
        shift = recipe.side.bit_length() - 1
        self.top, self.left = (
            (kernel.thread >> shift) * _CELL,
            (kernel.thread & recipe.side - 1) * _CELL,
        )
        batch, group, number, block, columns = unflatten(kernel, "tiles", kernel.group, 5)
        zero, self.width = lift(0, kernel.index), self.size * recipe.vectors
        head = group * kernel.argument("sharing")
        self.corner = [batch, head, number, zero, zero, zero, columns * self.width]
        # Under a causal mask the last queries take longest, so they go first.
        self.first_row = kernel.argument("last_block") - block * self.size
        self.lanes = Lanes(Vectors(KEY), constant(1, BOOLEAN))

    def extent(self, axis: int) -> Expr:
        return self.kernel.argument(("extent", axis))

    def row(self, number: Expr) -> tuple[Position, Expr]:
        """Where heads that share their keys also share a tile, each one's queries come together."""
        head, query = unflatten(self.kernel, "rows", self.first_row + number, 2)
        position = moved(moved(self.corner, HEAD, self.corner[HEAD] + head), QUERY, query)
        return position, self.first_row + number < self.kernel.argument("rows")

    def read(self, value: Expr, position: Position, valid: Expr) -> Expr:
        (result,) = self.operands.evaluate([value], position, self.lanes._replace(valid=valid), {})
        return where(valid, result, 0)

    def at(self, area: Expr, line: Expr | int, place: Expr | int) -> Expr:
        return advance(area, lift(line, self.kernel.index) * self.line + place, self.dtype)

    def each(self, count: int, length: int, visit: Callable[[Expr, Expr], None]) -> None:
        """Share out `count` lines of `length`, a power of two, with neighbours along a line."""
        for first in range(0, count * length, self.kernel.threads):
            flat = self.kernel.thread + first
            visit(flat >> length.bit_length() - 1, flat & length - 1)

    def score(self, start: Expr, stop: Expr) -> Tile:
        """Its rows are keys, and its lanes are queries."""
        kernel, dtype, maths = self.kernel, self.dtype, self.maths
        tile = Tile(kernel, dtype, _CELL, _CELL, 1)
        with kernel.loop(0, self.extent(DEPTH), _SLICE) as first:

            def fetch(token: Expr, step: Expr) -> None:
                (position, exists), inside = self.row(token), first + step < self.extent(DEPTH)
                query = self.read(
                    maths.query, moved(position, DEPTH, first + step), exists & inside
                )
                position = moved(moved(self.corner, KEY, start + token), DEPTH, first + step)
                key = self.read(maths.key, position, (start + token < stop) & inside)
                kernel.store(self.at(self.slices, step, token), query)
                kernel.store(self.at(self.slices, step + _SLICE, token), key)

            self.each(self.size, _SLICE, fetch)
            kernel.barrier()
            for step in range(_SLICE):
                queries = kernel.load(self.at(self.slices, step, self.top), dtype, _CELL)
                keys = kernel.load(self.at(self.slices, step + _SLICE, self.left), dtype, _CELL)
                for row in range(_CELL):
                    tile.add(row, 0, part(keys, row, 1), queries)
            kernel.barrier()
        return tile

    def member(self) -> tuple[Expr, Expr, int]:
        """The row whose softmax this thread shares, its number in that team, and the size."""
        thread = self.kernel.thread
        return (
            thread & self.size - 1,
            thread >> self.size.bit_length() - 1,
            self.kernel.threads // self.size,
        )

    def across_members(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        kernel, (row, member, members) = self.kernel, self.member()
        kernel.store(self.at(self.statistics, member + 2, row), value)
        kernel.barrier()
        places = (self.at(self.statistics, each + 2, row) for each in range(members))
        return functools.reduce(combine, [kernel.load(each, self.dtype) for each in places])

    def weigh(
        self, start: Expr, stop: Expr, diagonal: Expr, before: Expr
    ) -> tuple[Expr, Expr, Expr]:
        """The row's new largest score, what its sums shrink by, and this thread's weights' sum."""
        kernel, maths, (row, member, members) = self.kernel, self.maths, self.member()
        (position, exists), count = self.row(row), self.size // members
        stop = lesser(stop, position[QUERY] + diagonal + 1) if maths.causal else stop
        keys, scores = [member * count + each for each in range(count)], []
        for key in keys:
            score, sees = (
                kernel.load(self.at(self.scores, key, row), self.dtype),
                exists & (start + key < stop),
            )
            if maths.bias is not None:
                score = shared.biased(
                    score, self.read(maths.bias, moved(position, KEY, start + key), sees)
                )
            scores.append(kernel.let(where(sees, score, -math.inf)))
        own = functools.reduce(lambda largest, score: greater(score, largest), scores, before)
        after = kernel.let(self.across_members(own, greater))
        weights = [shared.weight_of(each, shared.shift_of(after)) for each in scores]
        for key, weight in zip(keys, weights, strict=True):
            if maths.factor is not None:
                weight *= self.read(maths.factor, moved(position, KEY, start + key), exists)
            kernel.store(self.at(self.scores, key, row), weight)
        shrink = shared.weight_of(before, shared.shift_of(after))
        with kernel.when(member == 0):
            kernel.store(self.at(self.statistics, 0, row), shrink)
        return after, shrink, functools.reduce(operator.add, weights)

    def accumulate(self, start: Expr, stop: Expr) -> Tile:
        kernel, dtype, vectors = self.kernel, self.dtype, self.recipe.vectors
        tile = Tile(kernel, dtype, _CELL, _CELL, vectors)
        with kernel.loop(
            0, lesser(stop - start, self.size), min(_SLICE, self.size), never_empty=True
        ) as first:
            steps = min(_SLICE, self.size)

            def fetch(step: Expr, column: Expr) -> None:
                key, place = start + first + step, self.corner[COLUMN] + column
                position = moved(moved(self.corner, KEY, key), COLUMN, place)
                value = self.read(
                    self.maths.value, position, (key < stop) & (place < self.extent(COLUMN))
                )
                kernel.store(advance(self.slices, step * self.width + column, dtype), value)

            self.each(steps, self.width, fetch)
            kernel.barrier()
            for step in range(steps):
                weights = kernel.load(self.at(self.scores, first + step, self.top), dtype, _CELL)
                places = (self.left + (step * self.width + at * self.size) for at in range(vectors))
                values = [
                    kernel.load(advance(self.slices, at, dtype), dtype, _CELL) for at in places
                ]
                tile.step(
                    [part(weights, row, 1) for row in range(_CELL)].__getitem__, values.__getitem__
                )
            kernel.barrier()
        return tile

    def generate(self) -> GroupKernel:
        kernel, dtype, zero = self.kernel, self.dtype, constant(0, self.dtype)
        keys = shared.Keys(self.operands, self.maths, self.corner, self.lanes)
        end = kernel.let(keys.stop(lesser(self.first_row + self.size, self.extent(QUERY)) - 1))
        largest, total = kernel.variable(constant(-math.inf, dtype)), kernel.variable(zero)
        sums = [
            [kernel.variable(zero, _CELL) for _ in range(self.recipe.vectors)] for _ in range(_CELL)
        ]
        with kernel.loop(keys.first, end, self.size) as start:
            for row, (scores,) in enumerate(self.score(start, end).totals()):
                kernel.store(self.at(self.scores, self.left + row, self.top), scores)
            kernel.barrier()
            after, shrink, added = self.weigh(start, end, keys.diagonal, largest.get())
            largest.set(after)
            total.set(multiply_add(total.get(), shrink, added))
            totals = self.accumulate(start, end).totals()
            shrinks = kernel.load(self.at(self.statistics, 0, self.top), dtype, _CELL)
            for row, pairs in enumerate(map(zip, sums, totals)):
                for running, each in pairs:
                    running.set(multiply_add(running.get(), part(shrinks, row, 1), each))
        self.finish(largest.get(), total.get(), [[each.get() for each in line] for line in sums])
        return kernel

    def finish(self, largest: Expr, total: Expr, sums: list[list[Expr]]) -> None:
        kernel, maths, (row, member, _) = self.kernel, self.maths, self.member()
        total = self.across_members(total, operator.add)
        with kernel.when(member == 0):
            kernel.store(self.at(self.statistics, 1, row), shared.reciprocal_of(total))
            (position, exists), known = (
                self.row(row),
                {maths.largest: largest, maths.total: total},
            )
            lanes = self.lanes._replace(valid=exists & (self.corner[COLUMN] == 0))
            self.operands.write(maths.row_writes, position, lanes, known)
        # The results pass through shared memory, so that one copy of the epilogue serves them all.
        for vector in range(self.recipe.vectors):
            kernel.barrier()
            for number, line in enumerate(sums):
                kernel.store(self.at(self.scores, self.top + number, self.left), line[vector])
            kernel.barrier()
            with kernel.loop(kernel.thread, self.size**2, kernel.threads) as flat:
                row, place = flat >> self.size.bit_length() - 1, flat & self.size - 1
                (position, exists), column = (
                    self.row(row),
                    self.corner[COLUMN] + vector * self.size + place,
                )
                mean = kernel.load(self.at(self.scores, row, place), self.dtype)
                mean *= kernel.load(self.at(self.statistics, 1, row), self.dtype)
                lanes = self.lanes._replace(valid=exists & (column < self.extent(COLUMN)))
                self.operands.write(
                    maths.writes, moved(position, COLUMN, column), lanes, {maths.mean: mean}
                )


def _generate(recipe: AttentionRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(recipe, gpu).generate()


class Tiling(NamedTuple):
    side: int
    vectors: int
    sharing: int
    extents: list[int]


def tiling_of(stage: Attention, setting: Setting) -> Tiling:
    shape, is_narrow = stage.shape, stage.maths.query.dtype.bits <= 32
    side = 16 if is_narrow and setting.threads >= 256 and shape[QUERY] > 32 else 8
    side = side if setting.threads >= 64 else 4
    size = side * _CELL
    vectors, sharing = 1 + (shape[COLUMN] > size), stage.sharing
    sharing = sharing if sharing * shape[QUERY] <= size else 1
    blocks = ceiling(sharing * shape[QUERY], size), max(1, ceiling(shape[COLUMN], size * vectors))
    return Tiling(side, vectors, sharing, [shape[0], shape[HEAD] // sharing, shape[2], *blocks])


def tiled_attention(stage: Attention, setting: Setting) -> Launch:
    (names, loops, offsets), shape = shared.loops_of(stage), stage.shape
    frame = Frame(stage.accesses, names, loops, offsets, stage.scalars, setting)
    frame.widen_reach()
    side, vectors, sharing, extents = tiling_of(stage, setting)
    groups, rows = frame.count("tiles", extents), frame.count("rows", [sharing, shape[QUERY]])
    frame.arguments |= {"sharing": sharing, "last_block": (extents[3] - 1) * side * _CELL}
    long = frame.is_long(groups, rows + shape[KEY])
    recipe = AttentionRecipe(stage.maths, frame.patterns, long, side, vectors)
    operations = (
        2 * math.prod(shape[:2]) * shape[QUERY] * shape[KEY] * (shape[DEPTH] + shape[COLUMN])
    )
    detail = f"tiles of {side * _CELL} queries and keys, {shape[2]} parts of the keys"
    time = operations / OPERATIONS_PER_NANOSECOND + frame.nanoseconds()
    return Launch("attention", detail, _generate, recipe, frame.arguments, groups, time)
