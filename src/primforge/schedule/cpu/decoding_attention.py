"""Attention for a few queries, as in decoding: vectors run along the features.

The time goes into reading the keys and values, so each is read once, in its stored type, for all
the heads and queries of a task.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from primforge.core.dtypes import S32
from primforge.ir.attention import COLUMN, DEPTH, HEAD, KEY, QUERY, Attention, AttentionMaths
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, greater, lesser, multiply_add, where
from primforge.ir.kernel import Kernel, advance, broadcast, lane_numbers, part
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import operand_names
from primforge.schedule import attention as shared
from primforge.schedule.blocks import ceiling, round_up
from primforge.schedule.cpu.attention import described, nanoseconds
from primforge.schedule.cpu.operands import SINGLE, Operands
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO, Span, narrow, reduce_each, spans, tasks
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern, grid

_MOST_QUERIES, _MOST_ROWS = 6, 4
_KEYS_OF_A_BLOCK = 64
_KEYS_AHEAD = 16


class DecodingRecipe(NamedTuple):
    maths: AttentionMaths
    patterns: tuple[Pattern, ...]
    rows: int
    """The queries of a task, counted over the heads that share their keys."""


class _Generator:
    def __init__(self, recipe: DecodingRecipe, cpu: Capabilities) -> None:
        self.maths, self.rows, self.kernel = recipe.maths, recipe.rows, Kernel("decoding_attention")
        self.operands, self.dtype = (
            Operands(self.kernel, cpu, recipe.patterns),
            recipe.maths.query.dtype,
        )
        self.lanes, self.zero = cpu.lanes(self.dtype), constant(0, self.dtype)
        self.widths = tuple(dict.fromkeys((self.lanes * (cpu.registers // 8), self.lanes)))
        self.corner: Position = []
        self.keys = Range(KEY, ZERO, ZERO)

    def address(self, name: str, row: Expr | int, offset: Expr | int = 0) -> Expr:
        argument = self.kernel.argument
        start = advance(self.kernel.scratch, argument(name))
        return advance(
            advance(start, argument((name, "line")) * row, self.dtype), offset, self.dtype
        )

    def load(self, name: str, row: Expr | int, offset: Expr | int = 0, lanes: int = 0) -> Expr:
        return self.kernel.load(self.address(name, row, offset), self.dtype, lanes or self.lanes)

    def extent(self, axis: int) -> Expr:
        return self.kernel.argument(("extent", axis))

    def position(self, first: Expr, row: Expr) -> Position:
        """The queries of a head come together."""
        head = self.corner[HEAD] + (first + row) // self.extent(QUERY)
        return moved(moved(self.corner, HEAD, head), QUERY, (first + row) % self.extent(QUERY))

    def read(self, value: Expr, position: Position, span: Span) -> Expr:
        """Lanes beyond a tail are 0, whatever their stored zeros would decode to."""
        return span.fill(self.operands.evaluate([value], position, span, {})[0], self.zero)

    def generate(self) -> Kernel:
        kernel, argument, maths = self.kernel, self.kernel.argument, self.maths
        with tasks(kernel, 4) as (batch, group, number, block):
            self.corner = [batch, kernel.let(group * argument("sharing")), number, *[ZERO] * 4]
            first = kernel.let(block * self.rows)
            count = kernel.let(lesser(argument("sharing") * self.extent(QUERY) - first, self.rows))
            with kernel.loop(0, self.rows, never_empty=True) as row:
                self.begin(row, self.position(first, lesser(row, count - 1)))
            keys = shared.Keys(self.operands, maths, self.corner, SINGLE)
            end = kernel.let(keys.stop(self.extent(QUERY) - 1))
            with kernel.loop(keys.first, end, _KEYS_OF_A_BLOCK) as start:
                self.keys = Range(KEY, start, kernel.let(lesser(start + _KEYS_OF_A_BLOCK, end)))
                self.score()
                with kernel.loop(0, self.rows, never_empty=True) as row:
                    self.weigh(row, self.position(first, lesser(row, count - 1)), keys.diagonal)
                self.accumulate()
            with kernel.loop(0, count, never_empty=True) as row:
                self.finish(row, self.position(first, row))
        return kernel

    def begin(self, row: Expr, position: Position) -> None:
        kernel = self.kernel
        for at, span in spans(kernel, DEPTH, ZERO, self.extent(DEPTH), [self.lanes]):
            value = self.read(self.maths.query, moved(position, DEPTH, at), span)
            kernel.store(self.address("queries", row, at), value)
        with kernel.loop(0, self.extent(COLUMN), self.lanes) as at:
            kernel.store(self.address("sums", row, at), broadcast(self.zero, self.lanes))
        kernel.store(self.address("largest", row), constant(-math.inf, self.dtype))
        kernel.store(self.address("total", row), broadcast(self.zero, self.lanes))

    def prefetch(self, value: Expr, position: Position, keys: int) -> None:
        further = moved(position, KEY, position[KEY] + keys)
        self.kernel.prefetch(self.operands.address(operand_names(value)[0], further), 1)

    def score(self) -> None:
        """It leaves each score as a vector of partial sums."""
        kernel, lanes = self.kernel, self.lanes
        with kernel.loop(*self.keys[1:], never_empty=True) as key:
            tile, position = (
                Tile(kernel, self.dtype, lanes, self.rows, 1),
                moved(self.corner, KEY, key),
            )
            known = self.operands.hoist([self.maths.key], position, [DEPTH])
            for at, span in spans(kernel, DEPTH, ZERO, self.extent(DEPTH), self.widths):
                place = moved(position, DEPTH, at)
                (value,) = self.operands.evaluate([self.maths.key], place, span, known)
                value = span.fill(value, self.zero)
                for offset in range(0, span.lanes, lanes):
                    self.prefetch(self.maths.key, moved(place, DEPTH, at + offset), _KEYS_AHEAD)
                    for row in range(self.rows):
                        tile.add(
                            row,
                            0,
                            self.load("queries", row, at + offset),
                            part(value, offset, lanes),
                        )
            for row, (total,) in enumerate(tile.totals()):
                kernel.store(self.address("partial", row, (key - self.keys.first) * lanes), total)

    def weigh(self, row: Expr, position: Position, diagonal: Expr) -> None:
        kernel, maths, lanes, (_, first, stop) = self.kernel, self.maths, self.lanes, self.keys
        before = self.load("largest", row, lanes=1)
        largest = kernel.variable(before, lanes)
        visible = lesser(stop, position[QUERY] + diagonal + 1) if maths.causal else stop
        for key, span in spans(kernel, *self.keys, [lanes]):
            sums = [self.load("partial", row, (key - first + at) * lanes) for at in range(lanes)]
            score = reduce_each(sums, operator.add)
            if maths.bias is not None:
                score = shared.biased(score, self.read(maths.bias, moved(position, KEY, key), span))
            sees = lane_numbers(lanes) < greater(visible - key, 0).cast(S32)
            kernel.store(
                self.address("weights", row, key - first), score := where(sees, score, -math.inf)
            )
            largest.set(greater(score, largest.get()))
        after = kernel.let(narrow(largest.get(), 1, greater))
        shift = kernel.let(shared.shift_of(after))
        shrink = shared.weight_of(before, shift)
        total = kernel.variable(self.load("total", row) * shrink)
        for key, span in spans(kernel, *self.keys, [lanes]):
            weight = shared.weight_of(self.load("weights", row, key - first), shift)
            total.set(total.get() + weight)
            if maths.factor is not None:
                weight *= self.read(maths.factor, moved(position, KEY, key), span)
            kernel.store(self.address("weights", row, key - first), weight)
        for name, value in (("largest", after), ("shrink", shrink), ("total", total.get())):
            kernel.store(self.address(name, row), value)

    def accumulate(self) -> None:
        kernel, lanes = self.kernel, self.lanes
        for at, span in spans(kernel, COLUMN, ZERO, self.extent(COLUMN), self.widths):
            offsets = range(0, span.lanes, lanes)
            tile = Tile(kernel, self.dtype, lanes, self.rows, len(offsets))
            with kernel.loop(*self.keys[1:], never_empty=True, is_short=True) as key:
                position = moved(moved(self.corner, KEY, key), COLUMN, at)
                value = self.read(self.maths.value, position, span)
                weights = [
                    self.load("weights", row, key - self.keys.first, 1) for row in range(self.rows)
                ]
                tile.step(
                    weights.__getitem__, [part(value, each, lanes) for each in offsets].__getitem__
                )
                for offset in offsets:
                    self.prefetch(
                        self.maths.value, moved(position, COLUMN, at + offset), _KEYS_OF_A_BLOCK
                    )
            for row, line in enumerate(tile.totals()):
                shrink = self.load("shrink", row, lanes=1)
                for offset, each in zip(offsets, line, strict=True):
                    total = multiply_add(self.load("sums", row, at + offset), shrink, each)
                    kernel.store(self.address("sums", row, at + offset), total)

    def finish(self, row: Expr, position: Position) -> None:
        kernel, maths = self.kernel, self.maths
        total = kernel.let(narrow(self.load("total", row), 1, operator.add))
        for at, span in spans(kernel, COLUMN, ZERO, self.extent(COLUMN), [self.lanes]):
            known = {maths.mean: self.load("sums", row, at) * shared.reciprocal_of(total)}
            self.operands.write(maths.writes, moved(position, COLUMN, at), span, known)
        known = {maths.largest: self.load("largest", row, lanes=1), maths.total: total}
        self.operands.write(maths.row_writes, position, SINGLE, known)


def _generate(recipe: DecodingRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()


def declined(stage: Attention) -> Declined | None:
    if stage.shape[QUERY] > _MOST_QUERIES:
        return Declined("there are queries enough for the lanes")
    for value, axis in ((stage.maths.key, DEPTH), (stage.maths.value, COLUMN)):
        features = stage.accesses[operand_names(value)[0]].layout.dimensions[axis]
        if (
            features.size > 1
            and (features.blocks[-1][1] if features.blocks else features.stride) != 1
        ):
            return Declined("the features of a key or a value do not lie side by side")
    return None


def tasks_of(stage: Attention) -> list[int]:
    rows = ceiling(stage.sharing * stage.shape[QUERY], _MOST_ROWS)
    return [stage.shape[0], stage.shape[HEAD] // stage.sharing, stage.shape[2], rows]


def decoding_attention(stage: Attention, cpu: Capabilities) -> Launch:
    maths, dtype, shape, extents = (
        stage.maths,
        stage.maths.query.dtype,
        stage.shape,
        tasks_of(stage),
    )
    description, lanes = described(stage, 1), cpu.lanes(dtype)
    rows = ceiling(stage.sharing * shape[QUERY], extents[-1])
    lines = {
        "queries": shape[DEPTH],
        "sums": shape[COLUMN],
        "partial": _KEYS_OF_A_BLOCK * lanes + lanes,
        "weights": _KEYS_OF_A_BLOCK,
        **dict.fromkeys(("largest", "total", "shrink"), lanes),
    }
    arguments, end = description.arguments, 0
    for name, line in lines.items():
        arguments[name], arguments[name, "line"] = end, round_up(line, lanes)
        end += dtype.bytes_for(rows * round_up(line, lanes))
    arguments["sharing"] = stage.sharing
    return Launch(
        "decoding_attention", f"{rows} queries a task, {shape[2]} parts of the keys", _generate,
        DecodingRecipe(maths, description.patterns, rows), arguments, grid(arguments, extents),
        nanoseconds(stage, (shape[QUERY] + 2) / lanes), end,
        description.shares_bytes([each.name for each in (*maths.writes, *maths.row_writes)]),
    )  # fmt: skip
