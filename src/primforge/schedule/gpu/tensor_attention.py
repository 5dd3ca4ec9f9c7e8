"""Attention in f16 or bf16 on tensor cores. Each warp has rows of its own, and all share the keys.

The scores never leave the registers: a product's result lies in a warp as the next one needs its
left side. The order of a sum's terms is free, so each thread takes 8 adjacent features, and the
scores of 8 adjacent keys.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from primforge.core.dtypes import F32, U32
from primforge.ir import tensor_cores
from primforge.ir.attention import COLUMN, DEPTH, HEAD, KEY, QUERY
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lesser, multiply_add, where
from primforge.ir.kernel import GroupKernel, Variable, advance, broadcast, part, vector
from primforge.ir.launch import Declined
from primforge.ir.stage import operand_names
from primforge.ir.tensor_cores import WARP, max_of_numbers
from primforge.schedule import attention as shared
from primforge.schedule.blocks import round_up
from primforge.schedule.gpu.attention_groups import (
    PIECE,
    Grid,
    Group,
    GroupRecipe,
    Halves,
    Method,
    Tiling,
    halves_of,
)
from primforge.schedule.gpu.frame import VECTOR_BYTES
from primforge.schedule.gpu.operands import Lanes, Vectors
from primforge.schedule.operands import Position, moved

_THREADS, _QUAD = 128, 4
_CHUNK = _QUAD * PIECE
"""So many features, or keys, are shared among a quad. A group stages a square of them at once."""
_MOST_FEATURES = 128
_FEWEST_KEYS = 512
_ROWS, _KEYS = 64, 64


class TensorRecipe(NamedTuple):
    halves: Halves
    depth: int
    keys: int
    """Of a block."""
    inputs: tuple[Vectors, ...]
    bias: Vectors
    result: Vectors


class _Row(NamedTuple):
    place: tuple[Position, Expr]
    stop: Expr
    query: list[Expr]
    largest: Variable
    total: Variable
    """Of this thread's keys alone."""


def _lanes(value: Expr) -> list[Expr]:
    return [part(value, lane, 1) for lane in range(value.lanes)]


class _Generator(Group):
    def __init__(self, group: GroupRecipe, recipe: TensorRecipe, gpu: GpuCapabilities) -> None:
        super().__init__("tensor_attention", group, gpu)
        self.recipe, self.half, kernel = recipe, recipe.halves.dtype, self.kernel
        self.member, self.lane = kernel.thread & _QUAD - 1, kernel.thread & WARP - 1
        self.height = self.tiling.rows * WARP // _THREADS
        self.top = (kernel.thread >> WARP.bit_length() - 1) * self.height
        self.widths = recipe.depth, self.tiling.columns
        self.staged = [kernel.share(self.half.bytes_for(recipe.keys * it)) for it in self.widths]
        self.bias_vectors = Vectors(KEY) if group.is_split else recipe.bias
        self.scale = self.read(recipe.halves.scale, self.corner, self.lanes.valid)
        # Without a bias, the scale waits for the exponential, which has a factor anyway.
        self.unit = self.scale if self.maths.bias is None else constant(1, F32)

    def piece(self, number: int, position: Position, chunk: int, valid: Expr) -> list[Expr]:
        """This member's four pairs of the query, the key or the value; 0 beyond the end."""
        vectors, first = self.recipe.inputs[number], chunk + self.member * PIECE
        lanes = Lanes(vectors, valid & (first < self.extent(vectors.axis)))
        name = self.recipe.halves.names[number]
        return self.operands.words(name, moved(position, vectors.axis, first), lanes)

    def start_row(self, number: int) -> _Row:
        kernel, place = self.kernel, self.row(self.top + (self.lane >> 2) + number)
        chunks = range(0, self.recipe.depth, _CHUNK)
        query = [kernel.let(it) for at in chunks for it in self.piece(0, place[0], at, place[1])]
        largest, total = (kernel.variable(constant(each, F32)) for each in (-math.inf, 0))
        return _Row(place, kernel.let(self.own_keys.stop(place[0][QUERY])), query, largest, total)

    def squares(self) -> list[tuple[int, int, int]]:
        """For each: 0 for keys or 1 for values, its first key and its first feature."""
        return [
            (side, key, chunk)
            for side, width in enumerate(self.widths)
            for key in range(0, self.recipe.keys, _CHUNK)
            for chunk in range(0, width, _CHUNK)
        ]

    def at(self, side: int, key: int, chunk: int, piece: Expr) -> Expr:
        square = self.half.bytes_for(key * self.widths[side] + chunk * _CHUNK)
        return advance(advance(self.staged[side], piece * VECTOR_BYTES), square)

    def fetch(self, start: Expr, stop: Expr) -> list[Expr]:
        """Line 8t + 2m + i of a square is its key 8m + 2t + i, so member m scores neighbours."""
        line = self.kernel.thread >> 2
        own, pieces = start + ((line & 6) * 4 + (line >> 3) * 2 + (line & 1)), []
        for side, key, chunk in self.squares():
            position = moved(self.corner, KEY, own + key)
            pieces.append(vector(self.piece(side + 1, position, chunk, own + key < stop)))
        return pieces

    def stage(self, pieces: Sequence[Expr]) -> None:
        """The values' pieces change places, so that a column of them lies in every bank."""
        thread = self.kernel.thread
        places = thread, thread ^ thread >> 3 & 3
        for (side, key, chunk), piece in zip(self.squares(), pieces, strict=True):
            self.kernel.store(self.at(side, key, chunk, places[side]), piece)

    def multiplied(self, tall: Sequence[Sequence[Expr]], narrow: Expr, sums: Expr) -> Expr:
        """Over a chunk: four pairs of each of two rows, and four of a column."""
        for at in (0, 2):
            left = vector([row[at + step] for step in (0, 1) for row in tall])
            sums = tensor_cores.multiply_tiles(self.half, left, part(narrow, at, 2), sums)
        return self.kernel.let(sums)

    def score(self, rows: Sequence[_Row]) -> list[list[Expr]]:
        zero, keys = broadcast(constant(0, F32), 4), range(0, self.recipe.keys, PIECE)
        tiles = [dict.fromkeys(keys, zero) for _ in rows[::2]]
        for chunk in range(0, self.recipe.depth, _CHUNK):
            queries = [row.query[chunk // PIECE :][:4] for row in rows]
            for key in keys:
                square = self.at(0, key - key % _CHUNK, chunk, self.lane)
                narrow = self.kernel.load(advance(square, key % _CHUNK * _CHUNK, self.half), U32, 4)
                for number, own in enumerate(tiles):
                    own[key] = self.multiplied(queries[2 * number :][:2], narrow, own[key])
        return [
            [score for tile in own.values() for score in _lanes(tile)[first : first + 2]]
            for own in tiles
            for first in (0, 2)
        ]

    def distances(self) -> list[int]:
        """Of this thread's keys from its first."""
        return [at + each for at in range(0, self.recipe.keys, _CHUNK) for each in range(PIECE)]

    def biases(self, bias: Expr, rows: Sequence[_Row], first: Expr) -> list[list[Expr]]:
        vectors, found = self.bias_vectors, list[list[Expr]]()
        axes = [QUERY, HEAD]
        differs = any(self.operands.varies(name, axes) for name in operand_names(bias))
        for (position, exists), *_ in rows if differs else rows[:1]:
            found.append([])
            for key in (first + each for each in self.distances()[:: vectors.lanes]):
                valid = exists & (key < self.extent(KEY))
                value = self.read(bias, moved(position, KEY, key), valid, vectors)
                found[-1] += _lanes(broadcast(value, vectors.lanes))
        return found if differs else found * len(rows)

    def masked_scores(self, rows: Sequence[_Row], start: Expr) -> list[list[Expr]]:
        kernel, first, bias = self.kernel, start + self.member * PIECE, self.maths.bias
        biases = [] if bias is None else self.biases(bias, rows, first)
        scores = self.score(rows)
        for number, added in enumerate(biases):
            pairs = zip(scores[number], added, strict=True)
            scores[number] = [shared.biased(score * self.scale, each) for score, each in pairs]
        held = [[kernel.variable(each) for each in own] for own in scores]
        nearest = functools.reduce(lesser, [row.stop for row in rows])
        with kernel.when(start + self.recipe.keys > nearest):
            for row, own in zip(rows, held, strict=True):
                for distance, each in zip(self.distances(), own, strict=True):
                    each.set(where(row.stop - first > distance, each.get(), -math.inf))
        return [[each.get() for each in own] for own in held]

    def across_quad(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for distance in (1, 2):
            value = combine(value, self.kernel.exchange(value, distance))
        return value

    def weigh(self, row: _Row, scores: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The weights in pairs, and what the row's sums shrink by."""
        before, factor = row.largest.get(), self.unit * math.log2(math.e)
        after = self.across_quad(functools.reduce(max_of_numbers, scores, before), max_of_numbers)
        shrink, *weights = (
            tensor_cores.rough_exp2((each - shared.shift_of(after)) * factor)
            for each in (before, *scores)
        )
        row.largest.set(after)
        row.total.set(
            multiply_add(row.total.get(), shrink, functools.reduce(operator.add, weights))
        )
        pairs = zip(weights[::2], weights[1::2], strict=True)
        return [tensor_cores.narrow_to_pair(self.half, *each) for each in pairs], shrink

    def attend(self, rows: Sequence[_Row], start: Expr, sums: list[list[Variable]]) -> None:
        scores = self.masked_scores(rows, start)
        weights, shrinks = zip(*map(self.weigh, rows, scores), strict=True)
        for number, own in enumerate(sums):
            shrink = vector([shrinks[2 * number + lane // 2] for lane in range(4)])
            for each in own:
                each.set(each.get() * shrink)
        for side, key, chunk in self.squares():
            for piece in range(_QUAD * side):
                place = self.lane * _QUAD + (self.lane >> 1 & 3 ^ piece)
                narrow = tensor_cores.load_columns(self.kernel, self.at(side, key, chunk, place))
                for number, own in enumerate(sums):
                    tall = [each[key // PIECE :] for each in weights[2 * number :][:2]]
                    total = own[chunk // PIECE + piece]
                    total.set(self.multiplied(tall, narrow, total.get()))

    def finish(self, row: _Row, sums: Sequence[Expr]) -> None:
        """Neighbours trade pairs of columns, so that each has four that are adjacent."""
        kernel, (position, exists) = self.kernel, row.place
        total, is_odd = self.across_quad(row.total.get(), operator.add), self.member & 1 == 1
        self.write_row(
            (position, exists & (self.member == 0)), row.largest.get() * self.unit, total
        )
        for number, (one, other) in enumerate(zip(sums[::2], sums[1::2], strict=True)):
            traded = kernel.exchange(where(is_odd, one, other), 1)
            pairs = where(is_odd, traded, one), where(is_odd, other, traded)
            means = vector([it for each in pairs for it in _lanes(each)])
            column = (self.member & 1) * PIECE + (self.member & 2) * 2 + number * 2 * PIECE
            self.write(row.place, column, means * shared.reciprocal_of(total), self.recipe.result)

    def generate(self) -> GroupKernel:
        kernel, count, (first, stop, _) = self.kernel, self.recipe.keys, self.keys()
        ahead = [kernel.variable(each) for each in self.fetch(first, stop)]
        rows = [self.start_row(number) for number in range(0, self.height, 8)]
        sums = [
            [kernel.variable(constant(0, F32), 4) for _ in range(0, self.tiling.columns, PIECE)]
            for _ in rows[::2]
        ]
        has_rows = self.first_row + self.top < kernel.argument("rows")
        warps_stop = kernel.let(where(has_rows, self.stop(self.top + self.height), 0))
        with kernel.loop(first, stop, count) as start:
            self.stage([each.get() for each in ahead])
            for variable, piece in zip(ahead, self.fetch(start + count, stop), strict=True):
                variable.set(piece)
            kernel.barrier()
            with kernel.when(start < warps_stop):
                self.attend(rows, start, sums)
            kernel.barrier()
        for number, row in enumerate(rows):
            self.finish(row, [part(each.get(), number % 2 * 2, 2) for each in sums[number // 2]])
        return kernel


def _generate(recipe: tuple[GroupRecipe, TensorRecipe], gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(*recipe, gpu).generate()


def _exactly(vectors: Vectors, lanes: int) -> Vectors:
    return vectors if vectors.lanes == lanes else Vectors(vectors.axis, lanes)


def tensor_attention(grid: Grid) -> Method | Declined:
    stage, frame = grid.stage, grid.frame
    if not frame.setting.gpu.has_tensor_cores:
        return Declined("the device has no tensor cores that we can reach")
    if isinstance(halves := halves_of(stage), Declined):
        return halves
    depth, columns = (round_up(stage.shape[axis], _CHUNK) for axis in (DEPTH, COLUMN))
    if max(depth, columns) > _MOST_FEATURES:
        return Declined(f"there are more than {_MOST_FEATURES} features")
    inputs = [
        _exactly(frame.vectors(axis, [name], PIECE), PIECE)
        for name, axis in zip(halves.names, (DEPTH, DEPTH, COLUMN), strict=True)
    ]
    bias = Vectors(KEY) if stage.maths.bias is None else grid.vectors(stage.maths.bias, KEY, PIECE)
    result = _exactly(frame.vectors(COLUMN, [stage.maths.writes[0].name], 4), 4)
    recipe = TensorRecipe(halves, depth, _KEYS, tuple(inputs), bias, result)
    tiling, enough = Tiling(_THREADS, _ROWS, columns), 2 * frame.setting.gpu.processors
    return Method("tensor_attention", _generate, recipe, tiling, enough, _FEWEST_KEYS)
