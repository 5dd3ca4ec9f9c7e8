"""Pooling, and convolutions whose groups fit in a vector: each lane reads its own channels.

A run is a line of taps. Where a group has as many results as channels, the source is multiplied as
it lies, into one sum for each way of pairing a group's lanes. Only those sums are then shuffled.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from primforge.core.dtypes import U32
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, where
from primforge.ir.kernel import Kernel, advance, lane_numbers, opaque, shuffle
from primforge.schedule.cpu.narrowing import operand_type
from primforge.schedule.cpu.vectors import CACHE_LINE
from primforge.schedule.cpu.window_strips import Strips, Tap, WindowRecipe
from primforge.schedule.multiply import Tile


def _paired(value: Expr, pairing: int) -> Expr:
    return shuffle(value, value, [lane ^ pairing for lane in range(value.lanes)])


class _Generator(Strips):
    def __init__(self, recipe: WindowRecipe, cpu: Capabilities) -> None:
        super().__init__("lane_wise_window", recipe, cpu)
        self.depth, self.results = recipe.lane_groups or (1, 1)
        self.pairs = self.depth == self.results > 1
        self.word = U32 if self.dot else self.summed

    def channel_of(self, column: Expr) -> Expr:
        return column >> (self.results // self.depth).bit_length() - 1

    def prepare_task(self) -> Expr:
        self.stage(self.channel_of(self.columns.first), self.channel_of(self.columns.stop))
        if self.pairs:
            self.pair_weights()
        return self.origin[0]

    def as_word(self, value: Expr) -> Expr:
        """A lone number in its lane, with zeros for the instruction's other steps."""
        return value.cast(operand_type(self.dot)).cast(U32) if self.dot else value

    def stored_weights(self, line: Expr, offset: int) -> Expr:
        if self.weights is None:
            return self.maths.right
        address = advance(line, offset, self.weights_type)
        loaded = self.kernel.load(address, self.weights_type, self.lanes)
        return self.as_word(self.number(self.maths.right, self.weights, loaded))

    def paired_panel(self, column: Expr) -> Expr:
        return self.area("pairs", (column - self.columns.first) * self.argument("depth"), self.word)

    def pair_weights(self) -> None:
        """In line p, lane i has the weight that takes channel i to result i ^ p."""
        kernel, lanes = self.kernel, self.lanes
        member = lane_numbers(lanes) & self.depth - 1
        with (
            kernel.loop(*self.columns[1:], lanes, never_empty=True) as column,
            kernel.loop(0, self.argument("depth") * lanes, self.depth * lanes) as at,
        ):
            line = advance(self.panel(column), at, self.weights_type)
            lines = [self.stored_weights(line, step * lanes) for step in range(self.depth)]
            for pairing in range(self.depth):
                value = _paired(lines[0], pairing)
                for step in range(1, self.depth):
                    value = where(member == step, _paired(lines[step], pairing), value)
                place = advance(self.paired_panel(column), at + pairing * lanes, self.word)
                kernel.store(place, value)

    def run(self, tap: Tap, taps: Expr) -> Sequence[Expr]:
        """The last word says how many of the taps meet pixels that none has met before."""
        new = where(tap.is_new, self.argument(("stride", self.layout.rank - 1)), 0)
        return tap.source, tap.weights, taps, new

    def left(
        self, starts: Sequence[Expr | None], offset: Expr, step: int, row: int, number: int = 0
    ) -> Expr:
        if (start := starts[row]) is None:
            return constant(1, U32)
        count, stored = self.lanes * self.depth // self.results, self.source_type
        address = advance(advance(start, offset, stored), number * count, stored)
        loaded = self.kernel.load(address, stored, count)
        value = self.as_word(self.number(self.maths.left, self.source, loaded))
        picks = [lane // self.results * self.depth + step for lane in range(self.lanes)]
        return value if self.pairs else shuffle(value, value, picks)

    def step(self, tile: Tile, starts: Sequence[Expr | None], offset: Expr, line: Expr) -> None:
        kernel, lanes = self.kernel, self.lanes
        if self.pairs:
            tile.step(
                functools.partial(self.left, starts, offset, 0),
                lambda at: kernel.load(advance(line, at * lanes, self.word), self.word, lanes),
            )
            return
        for step in range(self.depth):
            lines = advance(line, step * self.width, self.weights_type)
            tile.step_by_lane(
                functools.partial(self.left, starts, offset, step),
                lambda at, lines=lines: self.stored_weights(lines, at * lanes),  # type: ignore[misc]
            )

    def prefetch(self, starts: Sequence[Expr | None], offset: Expr) -> None:
        ahead = opaque(offset + self.argument("source_ahead"))
        size = self.source_type.bytes_for(self.width * self.depth // self.results)
        for start in (each for each in starts if each is not None):
            for at in range(0, size, CACHE_LINE):
                self.kernel.prefetch(advance(advance(start, ahead, self.source_type), at), 1)

    def multiply(self, starts: Sequence[Expr | None], column: Expr) -> list[list[Expr]]:
        kernel, argument, last = self.kernel, self.argument, self.layout.rank - 1
        kind = "sum" if self.recipe.kind == "mean" else self.recipe.kind
        sums = self.depth if self.pairs else self.recipe.vectors
        tile = Tile(kernel, self.summed, self.lanes, len(starts), sums, 1, self.dot, kind)
        panel = kernel.let(self.paired_panel(column) if self.pairs else self.panel(column))
        stored = self.word if self.pairs else self.weights_type
        down = argument(("weights_tap", last)) * argument(("tap_step", last))
        for source, weights, taps, new in self.runs(4):
            cursors = [
                kernel.variable(each)
                for each in (
                    source + self.channel_of(column),
                    advance(panel, weights, stored),
                    taps,
                )
            ]
            with kernel.repeat() as loop:
                offset, line, remaining = (each.get() for each in cursors)
                self.step(tile, starts, opaque(offset), line)
                with kernel.when(remaining <= new):
                    self.prefetch(starts, offset)
                following = offset + self.source_step(last), advance(line, down, stored)
                for cursor, value in zip(cursors, (*following, remaining - 1), strict=True):
                    cursor.set(value)
                loop.condition = remaining > 1
        if not self.pairs:
            return tile.totals()
        return [
            [functools.reduce(operator.add, map(_paired, line, range(self.depth)))]
            for line in tile.totals()
        ]


def generate(recipe: WindowRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()
