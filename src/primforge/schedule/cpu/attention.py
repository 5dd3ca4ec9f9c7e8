"""Attention for many queries, with one query in each lane.

The softmax then needs nothing across lanes, and keys and values are the scalars of both products,
so they are read where they lie. Only a task's queries and results are transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S32
from primforge.ir.attention import AXES, COLUMN, DEPTH, KEY, QUERY, Attention, AttentionMaths
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, greater, lesser, multiply_add, substitute, where
from primforge.ir.kernel import Kernel, advance, broadcast, integer, lane_numbers, opaque
from primforge.ir.launch import Launch
from primforge.ir.stage import Write, operand, operand_names
from primforge.schedule import attention as shared
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.costs import VECTOR_OPERATIONS_PER_NANOSECOND
from primforge.schedule.cpu.operands import SINGLE
from primforge.schedule.cpu.panels import tile_height
from primforge.schedule.cpu.planes import WithPlanes, plane
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import CACHE_LINE, ZERO, spans, tasks
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Blocked, Description, Pattern, describe, grid

_KEYS_OF_A_BLOCK = 96
_PLANES = {
    "queries": (DEPTH, QUERY),
    "keys": (KEY, DEPTH),
    "values": (KEY, COLUMN),
    "scores": (KEY, QUERY),
    "sums": (COLUMN, QUERY),
}
"""The axis of each one's lines, and the one along them."""


class AttentionRecipe(NamedTuple):
    maths: AttentionMaths
    patterns: tuple[Pattern, ...]
    vectors: int
    staged: tuple[str, ...]
    """Which of "keys" and "values" cannot be read where they lie."""
    transposed: tuple[str, ...]
    """The planes that are filled or emptied through a transpose."""


def described(stage: Attention, alignment: int) -> Description:
    """Vectors start at multiples of `alignment` along the queries, and anywhere along the keys."""
    names, loops, offsets = shared.loops_of(stage)
    patterns, arguments = describe(
        stage.accesses, names, loops, offsets, stage.scalars, inner=4, lane_axes=(DEPTH, COLUMN)
    )

    def aligned(pattern: Pattern) -> Pattern:
        steps = list(pattern.steps)
        for axis, multiple in ((QUERY, alignment), (KEY, 1)):
            if isinstance(step := steps[axis], Blocked):
                steps[axis] = step._replace(run=math.gcd(step.run, multiple))
        return pattern._replace(steps=tuple(steps))

    return Description(tuple(map(aligned, patterns)), arguments)


class _Generator:
    def __init__(self, recipe: AttentionRecipe, cpu: Capabilities) -> None:
        self.recipe, self.maths, self.kernel = recipe, recipe.maths, Kernel("attention")
        self.operands, self.dtype = (
            WithPlanes(self.kernel, cpu, recipe.patterns),
            recipe.maths.query.dtype,
        )
        self.lanes, self.height = cpu.lanes(self.dtype), tile_height(recipe.vectors, cpu)
        self.width = self.lanes * recipe.vectors
        self.offsets = range(0, self.width, self.lanes)
        self.corner: Position = []
        self.queries = self.keys = Range(0, ZERO, ZERO)

    def whole(self, axis: int) -> Range:
        return Range(axis, ZERO, self.kernel.argument(("extent", axis)))

    def line(self, name: str, number: Expr | int) -> Expr:
        """Of a plane that is as wide as the task's queries, or of one of the rows' statistics."""
        start = advance(self.kernel.scratch, self.kernel.argument(name))
        return advance(start, integer(number) * self.width, self.dtype)

    def load(self, line: Expr) -> list[Expr]:
        return [
            self.kernel.load(advance(line, at, self.dtype), self.dtype, self.lanes)
            for at in self.offsets
        ]

    def store(self, line: Expr, values: Sequence[Expr]) -> None:
        for at, value in zip(self.offsets, values, strict=True):
            self.kernel.store(advance(line, at, self.dtype), broadcast(value, self.lanes))

    def fill(self, name: str, lines: Expr | int, value: float) -> None:
        with self.kernel.loop(0, lines) as number:
            self.store(self.line(name, number), [constant(value, self.dtype)] * len(self.offsets))

    def sweep(
        self, name: str, values: Sequence[Expr], rows: Range, columns: Range
    ) -> Iterator[sweeps.Visit]:
        visit = sweeps.through_transpose if name in self.recipe.transposed else sweeps.along_rows
        with self.kernel.when((rows.first < rows.stop) & (columns.first < columns.stop)):
            yield from visit(self.operands, values, self.corner, rows, columns, (self.lanes,))

    def stage(self, name: str, value: Expr, rows: Range, columns: Range) -> None:
        for visit in self.sweep(name, [value], rows, columns):
            self.operands.write([Write(name, value)], *visit)

    def generate(self) -> Kernel:
        kernel, argument, maths = self.kernel, self.kernel.argument, self.maths
        with tasks(kernel, 4) as (*place, block):
            # Under a causal mask the last queries take longest, so they go first.
            first = kernel.let(argument("last_block") - block * self.width)
            stop = kernel.let(lesser(first + self.width, argument(("extent", QUERY))))
            self.queries, self.corner = Range(QUERY, first, stop), [*place, first, ZERO, ZERO, ZERO]
            for name in ("queries", "sums"):
                self.operands.place(name, self.corner)
            with kernel.when(stop - first < self.width):
                self.fill("queries", argument(("extent", DEPTH)), 0)
            self.stage("queries", maths.query, self.whole(DEPTH), self.queries)
            self.fill("sums", argument(("extent", COLUMN)) + self.height, 0)
            self.fill("largest", 1, -math.inf)
            self.fill("total", 1, 0)
            keys = shared.Keys(self.operands, maths, self.corner, SINGLE)
            end = kernel.let(keys.stop(stop - 1))
            with kernel.loop(keys.first, end, argument("block")) as start:
                self.keys = Range(KEY, start, kernel.let(lesser(start + argument("block"), end)))
                for name in ("scores", *self.recipe.staged):
                    self.operands.place(name, moved(self.corner, KEY, start))
                self.score()
                self.mask(keys.diagonal)
                self.weigh()
                self.accumulate()
            self.finish()
        return kernel

    def source(self, name: str, value: Expr, axis: int) -> str:
        """The operand from which the block's keys or values are read as they are."""
        if name not in self.recipe.staged:
            return operand_names(value)[0]
        self.stage(name, value, self.keys, self.whole(axis))
        return name

    def multiply(
        self, name: str, rows: Range, steps: Range, right: str, ahead: Callable[[Expr, Expr], Expr]
    ) -> Iterator[tuple[Expr, list[list[Expr]]]]:
        """Tiles of an operand's `rows` by a plane. The last repeats a row to fill up."""
        kernel, dtype, operands = self.kernel, self.dtype, self.operands
        along, corner = integer(operands.stride(name, steps.axis)), moved(self.corner, *steps[:2])
        with kernel.loop(rows.first, rows.stop, self.height) as top:
            starts = [
                kernel.let(
                    opaque(
                        operands.address(
                            name, moved(corner, rows.axis, lesser(top + row, rows.stop - 1))
                        )
                    )
                )
                for row in range(self.height)
            ]
            tile = Tile(kernel, dtype, self.lanes, self.height, self.recipe.vectors)
            with kernel.loop(0, steps.stop - steps.first, is_short=steps.axis == KEY) as step:
                vectors = self.load(self.line(right, step))
                tile.step(
                    lambda row: kernel.load(advance(starts[row], step * along, dtype), dtype),
                    vectors.__getitem__,
                )
                kernel.prefetch(ahead(top, step), 2)
            yield top - rows.first, tile.totals()

    def score(self) -> None:
        kernel, name = self.kernel, self.source("keys", self.maths.key, DEPTH)
        following = kernel.let(self.operands.address(name, moved(self.corner, KEY, self.keys.stop)))
        line = integer(self.operands.stride(name, KEY))

        def ahead(top: Expr, step: Expr) -> Expr:
            start = advance(following, (top - self.keys.first) * line, self.dtype)
            return advance(start, step * self.height, self.dtype)

        for top, totals in self.multiply(name, self.keys, self.whole(DEPTH), "queries", ahead):
            for row, values in enumerate(totals):
                self.store(self.line("scores", top + row), values)

    def lines(self) -> Iterator[tuple[Expr, Expr]]:
        """Each key of the block, and its line of scores."""
        with self.kernel.loop(*self.keys[1:], never_empty=True, is_short=True) as key:
            yield key, self.line("scores", key - self.keys.first)

    def mask(self, diagonal: Expr) -> None:
        kernel, scores = self.kernel, operand("scores", self.dtype)
        if self.maths.bias is not None:
            self.stage("scores", shared.biased(scores, self.maths.bias), self.keys, self.queries)
        if not self.maths.causal:
            return
        with kernel.when(self.keys.stop - 1 > self.queries.first + diagonal):
            for key, line in self.lines():
                blind = greater(key - diagonal - self.queries.first, 0).cast(S32)
                sees = [lane_numbers(self.lanes) + at >= blind for at in self.offsets]
                self.store(line, list(map(where, sees, self.load(line), [-math.inf] * len(sees))))

    def weigh(self) -> None:
        kernel, before = self.kernel, self.load(self.line("largest", 0))
        largest = [kernel.variable(each) for each in before]
        for _, line in self.lines():
            for running, score in zip(largest, self.load(line), strict=True):
                running.set(greater(score, running.get()))  # A NaN reaches its row through the sum.
        after = [each.get() for each in largest]
        shifts = [kernel.let(shared.shift_of(each)) for each in after]
        totals = [kernel.variable(constant(0, self.dtype), self.lanes) for _ in after]
        for _, line in self.lines():
            weights = list(map(shared.weight_of, self.load(line), shifts))
            self.store(line, weights)
            for total, weight in zip(totals, weights, strict=True):
                total.set(total.get() + weight)
        shrinks, sums = list(map(shared.weight_of, before, shifts)), [each.get() for each in totals]
        self.store(self.line("largest", 0), after)
        self.store(self.line("shrink", 0), shrinks)
        line = self.line("total", 0)
        self.store(line, list(map(multiply_add, self.load(line), shrinks, sums)))
        if self.maths.factor is not None:
            value = operand("scores", self.dtype) * self.maths.factor
            for visit in self.sweep("dropout", [value], self.keys, self.queries):
                self.operands.write([Write("scores", value)], *visit)

    def accumulate(self) -> None:
        kernel, name = self.kernel, self.source("values", self.maths.value, COLUMN)
        following = kernel.let(self.operands.address(name, moved(self.corner, KEY, self.keys.stop)))
        line = integer(self.operands.stride(name, KEY))

        def ahead(top: Expr, step: Expr) -> Expr:
            return advance(advance(following, top, self.dtype), step * line, self.dtype)

        for top, totals in self.multiply(name, self.whole(COLUMN), self.keys, "scores", ahead):
            shrinks = self.load(self.line("shrink", 0))
            for row, values in enumerate(totals):
                sums = self.line("sums", top + row)
                self.store(sums, list(map(multiply_add, self.load(sums), shrinks, values)))

    def finish(self) -> None:
        kernel, maths, columns = self.kernel, self.maths, self.whole(COLUMN)
        factors = [
            kernel.let(shared.reciprocal_of(each)) for each in self.load(self.line("total", 0))
        ]
        with kernel.loop(*columns[1:]) as column:
            sums = self.line("sums", column)
            self.store(
                sums, [each * factor for each, factor in zip(self.load(sums), factors, strict=True)]
            )
        known = {maths.mean: operand("sums", self.dtype)}
        writes = [each._replace(value=substitute(each.value, known)) for each in maths.writes]
        for visit in self.sweep("sums", [each.value for each in writes], self.queries, columns):
            self.operands.write(writes, *visit)
        for query, span in spans(kernel, *self.queries, [self.lanes]) if maths.row_writes else ():
            largest, total = (
                kernel.load(
                    advance(self.line(name, 0), query - self.queries.first, self.dtype),
                    self.dtype,
                    self.lanes,
                )
                for name in ("largest", "total")
            )
            known = {maths.largest: largest, maths.total: total}
            self.operands.write(maths.row_writes, moved(self.corner, QUERY, query), span, known)


def _generate(recipe: AttentionRecipe, cpu: Capabilities) -> Kernel:
    return _Generator(recipe, cpu).generate()


def nanoseconds(stage: Attention, vectors: float) -> float:
    """For so many vectors of scores to a key, in each head."""
    steps = math.prod(stage.shape[:2]) * vectors * (stage.shape[KEY] + 8)
    steps *= (stage.shape[DEPTH] + stage.shape[COLUMN] + 16) * (
        0.6 if stage.maths.causal == "top_left" else 1
    )
    return steps / VECTOR_OPERATIONS_PER_NANOSECOND


def _launch(stage: Attention, first: int, blocks: int, vectors: int, cpu: Capabilities) -> Launch:
    maths, dtype, shape = stage.maths, stage.maths.query.dtype, stage.shape
    lanes, height = cpu.lanes(dtype), tile_height(vectors, cpu)
    description, width = described(stage, lanes), vectors * lanes
    planes = [plane(name, dtype, len(AXES), axes[:1], axes[1]) for name, axes in _PLANES.items()]
    patterns = {each.name: each for each in (*description.patterns, *planes)}

    def is_plain(value: Expr) -> bool:
        own = patterns[operand_names(value)[0]]
        has_strides = not any(isinstance(step, Blocked) for step in own.steps[KEY:])
        return value.operation == "operand" and own.dtype is dtype and has_strides

    def transposes(names: Sequence[str], rows: int, columns: int) -> bool:
        across = [
            patterns[name] for name in names if sweeps.lies_across(patterns[name], rows, columns)
        ]
        return bool(across) and shape[rows] >= sweeps.transpose_height(across)

    sources = {
        "queries": maths.query,
        "keys": maths.key,
        "values": maths.value,
        "scores": maths.bias,
    }
    transposed = [
        name
        for name, value in sources.items()
        if value is not None and transposes(operand_names(value), *_PLANES[name])
    ]
    finished = [name for each in maths.writes for name in operand_names(each.value)]
    transposed += ["sums"] * transposes([*finished, "sums"], QUERY, COLUMN)
    staged = tuple(
        name
        for name, value in (("keys", maths.key), ("values", maths.value))
        if not is_plain(value)
    )
    recipe = AttentionRecipe(maths, tuple(patterns.values()), vectors, staged, tuple(transposed))

    block = even_block(shape[KEY], _KEYS_OF_A_BLOCK, height)
    depth, columns = round_up(shape[DEPTH], lanes), round_up(shape[COLUMN], lanes)
    lines = {
        "queries": (shape[DEPTH], width),
        "keys": (block * ("keys" in staged), depth),
        "values": (block * ("values" in staged), columns),
        "scores": (block, width),
        "sums": (shape[COLUMN] + height, width),
        **dict.fromkeys(("largest", "total", "shrink"), (1, width)),
    }
    arguments, end = (
        description.arguments,
        CACHE_LINE,
    )  # A transpose may read a little before.
    for name, (count, line) in lines.items():
        key: Hashable = (name, _PLANES.get(name, (0,))[0])
        arguments[name], arguments[key] = end, line
        end += round_up(dtype.bytes_for(count * line), CACHE_LINE)
    arguments |= {"block": block, "last_block": first + (blocks - 1) * width}
    detail = f"{width} queries by {block} keys" + "".join(f", {name} staged" for name in staged)
    count = grid(arguments, [*shape[:QUERY], blocks])
    return Launch(
        "attention", detail, _generate, recipe, arguments, count,
        nanoseconds(stage, blocks * vectors), end,
        description.shares_bytes([each.name for each in (*maths.writes, *maths.row_writes)]),
    )  # fmt: skip


def blocks_of(stage: Attention, cpu: Capabilities) -> tuple[int, int]:
    """How many blocks of queries have the widest tile, and the vectors that are left."""
    return divmod(
        ceiling(stage.shape[QUERY], cpu.lanes(stage.maths.query.dtype)), cpu.registers // 8
    )


def general_attention(stage: Attention, cpu: Capabilities) -> list[Launch]:
    (blocks, rest), widest = blocks_of(stage, cpu), cpu.registers // 8
    last = blocks * widest * cpu.lanes(stage.maths.query.dtype)
    shares = (0, blocks, widest), (last, 1, rest)
    return [_launch(stage, *each, cpu) for each in shares if all(each[1:])]
