"""Attention in one kernel: a group takes a tile of queries, and passes over the keys.

Both products go through shared memory in slices, so any number of features fits. A tile's scores
lie there too, while some threads of each row turn them into weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from primforge.core.dtypes import S32
from primforge.ir.attention import COLUMN, DEPTH, QUERY, Earlier
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, greater, lesser, lift, multiply_add
from primforge.ir.kernel import GroupKernel, advance, part, vector
from primforge.schedule import attention as shared
from primforge.schedule.gpu.attention_groups import Grid, Group, GroupRecipe, Method, Tiling
from primforge.schedule.gpu.operands import Vectors
from primforge.schedule.multiply import Tile

_LANES = 4
"""Of an access to shared memory. A thread has the scores of so many keys."""
_STATISTICS = 6
"""Lines of shared memory: what the sums shrink by, their divisor, and one for each member."""
_UNROLLED = 8
_ENOUGH_GROUPS, _FEWEST_KEYS = 512, 128


class AttentionRecipe(NamedTuple):
    steps: int
    """Of a slice."""
    queries: Vectors
    keys: Vectors
    values: Vectors


def _shared_numbers(size: int, steps: int) -> tuple[int, int, int]:
    """Of the slices, the scores and the statistics. Lines are padded, to start in other banks."""
    return 2 * size * (steps + _LANES), size * (size + _LANES), _STATISTICS * (size + _LANES)


class _Generator(Group):
    def __init__(self, group: GroupRecipe, recipe: AttentionRecipe, gpu: GpuCapabilities) -> None:
        super().__init__("attention", group, gpu)
        self.recipe, self.size, kernel = recipe, self.tiling.rows, self.kernel
        self.slices, self.scores, self.statistics = (
            kernel.share(self.dtype.bytes_for(count))
            for count in _shared_numbers(self.size, recipe.steps)
        )
        self.side = self.size // _LANES
        """So many neighbours have the same rows."""
        self.height = self.size * self.side // kernel.threads
        self.top = (kernel.thread >> self.side.bit_length() - 1) * self.height
        self.place = kernel.thread & self.side - 1

    def at(self, area: Expr, line: Expr | int, place: Expr | int) -> Expr:
        start = lift(line, self.kernel.index) * (self.size + _LANES)
        return advance(advance(area, start, self.dtype), place, self.dtype)

    def in_slice(self, token: Expr, further: int, step: Expr | int) -> Expr:
        """The queries come first, and then the keys."""
        line = self.recipe.steps + _LANES
        start = advance(advance(self.slices, token * line, self.dtype), step, self.dtype)
        return advance(start, further * line, self.dtype)

    def own_rows(self, area: Expr, line: Expr | int) -> list[Expr]:
        places = (self.at(area, line, self.top + at) for at in range(0, self.height, _LANES))
        vectors = [self.kernel.load(each, self.dtype, _LANES) for each in places]
        return [part(each, lane, 1) for each in vectors for lane in range(_LANES)]

    def pieces(self, count: int, length: int, lanes: int) -> Iterator[tuple[Expr, Expr]]:
        """Share out `count` lines of `length`, a power of two, with neighbours along a line."""
        across, thread = length // lanes, self.kernel.thread
        for first in range(0, count * across, self.kernel.threads):
            flat = thread + first
            yield flat >> across.bit_length() - 1, (flat & across - 1) * lanes

    def add_scores(self, tile: Tile, step: Expr, further: int) -> None:
        def features(token: Expr, line: int) -> Expr:
            place = advance(self.in_slice(token, line, step), further, self.dtype)
            return self.kernel.load(place, self.dtype, _LANES)

        keys = [features(self.place, self.size + each) for each in range(0, self.size, self.side)]
        for row in range(self.height):
            query = features(self.top, row)
            for lane in range(_LANES):
                for number, key in enumerate(keys):
                    tile.add(number, row, part(key, lane, 1), part(query, lane, 1))

    def score(self, start: Expr, stop: Expr) -> None:
        """It leaves them in shared memory, a line for each key."""
        kernel, dtype, recipe = self.kernel, self.dtype, self.recipe
        tile, further = Tile(kernel, dtype, 1, _LANES, self.height), range(0, self.size, self.side)
        with kernel.loop(0, self.extent(DEPTH), recipe.steps) as first:
            fetched = []
            for token, step in self.pieces(self.size, recipe.steps, recipe.queries.lanes):
                query = self.query(token, first + step, recipe.queries)
                fetched.append((self.in_slice(token, 0, step), query))
            for token, step in self.pieces(self.size, recipe.steps, recipe.keys.lanes):
                key = self.features(self.maths.key, start + token, stop, first + step, recipe.keys)
                fetched.append((self.in_slice(token, self.size, step), key))
            for place, value in fetched:
                kernel.store(place, value)
            kernel.barrier()
            with kernel.loop(0, recipe.steps, _UNROLLED, never_empty=True) as step:
                for at in range(0, _UNROLLED, _LANES):
                    self.add_scores(tile, step, at)
            kernel.barrier()
        for distance, scores in zip(further, tile.totals(), strict=True):
            for row in range(0, self.height, _LANES):
                place = self.at(self.scores, self.place + distance, self.top + row)
                kernel.store(place, vector(scores[row : row + _LANES]))
        kernel.barrier()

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
        kernel, (number, member, members) = self.kernel, self.member()
        row, count = self.row(number), self.size // members
        first = self.at(self.scores, member * count, number)
        places = {start + member * count + each: self.at(first, each, 0) for each in range(count)}
        scores = [
            kernel.let(self.masked(kernel.load(place, self.dtype), row, key, stop, diagonal))
            for key, place in places.items()
        ]
        own = functools.reduce(lambda largest, score: greater(score, largest), scores, before)
        after = kernel.let(self.across_members(own, greater))
        weights = [shared.weight_of(each, shared.shift_of(after)) for each in scores]
        for (key, place), weight in zip(places.items(), weights, strict=True):
            kernel.store(place, self.dropped(weight, row, key))
        shrink = shared.weight_of(before, shared.shift_of(after))
        with kernel.when(member == 0):
            kernel.store(self.at(self.statistics, 0, number), shrink)
        kernel.barrier()
        return after, shrink, functools.reduce(operator.add, weights)

    def accumulate(self, start: Expr, stop: Expr, sums: Tile) -> None:
        kernel, dtype, width = self.kernel, self.dtype, self.tiling.columns
        steps, vectors = self.recipe.steps, self.recipe.values
        with kernel.loop(0, lesser(stop - start, self.size), steps, never_empty=True) as first:
            fetched = []
            for step, place in self.pieces(steps, width, vectors.lanes):
                key, column = start + first + step, self.corner[COLUMN] + place
                value = self.features(self.maths.value, key, stop, column, vectors)
                fetched.append((advance(self.slices, step * width + place, dtype), value))
            for place, value in fetched:
                kernel.store(place, value)
            kernel.barrier()
            with kernel.loop(0, steps, _UNROLLED, never_empty=True) as step:
                own = advance(self.slices, self.place * _LANES + step * width, dtype)
                for number in range(_UNROLLED):
                    weights = self.own_rows(self.at(self.scores, first + step, 0), number)
                    places = range(number * width, (number + 1) * width, self.size)
                    values = [kernel.load(advance(own, at, dtype), dtype, _LANES) for at in places]
                    sums.step(weights.__getitem__, values.__getitem__)
            kernel.barrier()

    def attend(self) -> None:
        kernel, dtype, (first, stop, diagonal) = self.kernel, self.dtype, self.keys()
        largest, total = (kernel.variable(constant(each, dtype)) for each in (-math.inf, 0))
        sums = Tile(kernel, dtype, _LANES, self.height, self.tiling.columns // self.size)
        with kernel.loop(first, stop, self.size) as start:
            self.score(start, stop)
            after, shrink, added = self.weigh(start, stop, diagonal, largest.get())
            largest.set(after)
            total.set(multiply_add(total.get(), shrink, added))
            sums.scale(self.own_rows(self.statistics, 0).__getitem__)
            self.accumulate(start, stop, sums)
        self.finish(largest.get(), total.get(), sums.totals())

    def finish(self, largest: Expr, total: Expr, sums: list[list[Expr]]) -> None:
        kernel, (row, member, _) = self.kernel, self.member()
        total = self.across_members(total, operator.add)
        with kernel.when(member == 0):
            kernel.store(self.at(self.statistics, 1, row), shared.reciprocal_of(total))
            self.write_row(self.row(row), largest, total)
        # The results pass through shared memory, so that one copy of the epilogue serves them all.
        for block, vectors in enumerate(zip(*sums, strict=True)):
            kernel.barrier()
            for number, each in enumerate(vectors):
                kernel.store(self.at(self.scores, self.top + number, self.place * _LANES), each)
            kernel.barrier()
            with kernel.loop(kernel.thread, self.size**2, kernel.threads) as flat:
                row, place = flat >> self.size.bit_length() - 1, flat & self.size - 1
                mean = kernel.load(self.at(self.scores, row, place), self.dtype)
                mean *= kernel.load(self.at(self.statistics, 1, row), self.dtype)
                self.write(self.row(row), block * self.size + place, mean)

    def is_doubtful(self, earlier: Earlier) -> Expr:
        """Whether any row of the tile is. If so, its logsumexp will be written again."""
        kernel, (number, member, _) = self.kernel, self.member()
        flag, (position, exists) = kernel.share(S32.bytes_for(1)), self.row(number)
        logsumexp, doubt = self.operands.evaluate(
            list(earlier), position, self.lanes._replace(valid=exists), {}
        )
        self.write_row((position, exists & (member == 0)), logsumexp, constant(1, self.dtype))
        kernel.store(flag, constant(0, S32), kernel.thread == 0)
        kernel.barrier()
        kernel.store(flag, constant(1, S32), exists & doubt)
        kernel.barrier()
        return kernel.load(flag, S32) != 0

    def generate(self) -> GroupKernel:
        if self.maths.earlier is None:
            self.attend()
        else:
            with self.kernel.when(self.is_doubtful(self.maths.earlier)):
                self.attend()
        return self.kernel


def _generate(recipe: tuple[GroupRecipe, AttentionRecipe], gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(*recipe, gpu).generate()


def tiled_attention(grid: Grid) -> Method:
    setting, shape, maths = grid.frame.setting, grid.stage.shape, grid.stage.maths
    dtype = maths.query.dtype
    if dtype.bits <= 32 and setting.threads >= 256 and grid.stage.sharing * shape[QUERY] > 32:
        size, threads = 64, 128
    else:
        size, threads = (32, 64) if setting.threads >= 64 else (16, 16)
    has_room = dtype.bytes_for(sum(_shared_numbers(size, 32))) < setting.gpu.shared_bytes
    steps = 32 if has_room and size >= 32 and -shape[DEPTH] % 32 < 16 else 16
    tiling = Tiling(threads, size, size * (1 + (shape[COLUMN] > size)))
    sides = (maths.query, DEPTH), (maths.key, DEPTH), (maths.value, COLUMN)
    recipe = AttentionRecipe(steps, *(grid.vectors(*each, _LANES) for each in sides))
    return Method("attention", _generate, recipe, tiling, _ENOUGH_GROUPS, _FEWEST_KEYS)
