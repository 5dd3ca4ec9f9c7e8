"""Folds that reduce: sums and extrema, and the dependent passes of softmax and the norms.

A task takes a block of rows through one pass at a time. Whatever belongs to a row (a total, the
reciprocal of one) waits in scratch with its neighbours', so it is computed a vector at a time, and
short rows never wait for a division. Vectors run along each row if that is how memory lies, and
otherwise across the block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from primforge.core.dtypes import INDEX, DType
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, lesser
from primforge.ir.kernel import Kernel, Variable, advance, broadcast
from primforge.ir.launch import Launch
from primforge.ir.stage import FoldMaths, Reduce
from primforge.maths.reductions import add_compensated, combine, identity
from primforge.schedule.blocks import ceiling, even_block, round_up
from primforge.schedule.cpu.costs import fold_nanoseconds, vector_widths
from primforge.schedule.cpu.operands import Operands, steady_parts
from primforge.schedule.cpu.vectors import (
    CACHE_LINE,
    ZERO,
    Span,
    block_range,
    narrow,
    reduce_each,
    spans,
    tasks,
)
from primforge.schedule.nest import Axis, idle_axis
from primforge.schedule.operands import Known, Position, moved
from primforge.schedule.patterns import Pattern, describe, grid
from primforge.schedule.problem import Problem, weigh

_PLAIN_ADDITIONS = 32
"""How many values a lane adds up before a compensated total takes them over."""
_ROWS_AT_ONCE = 8
"""When vectors run across: more streams than a cache has ways would evict each other."""
_SHORT_TURN = 512
"""Elements. Light work on several tensors is bound by memory, where reads and writes should mix."""
_MAX_STASH_BYTES = 1 << 20
_SLOT_ELEMENT_BYTES = 8


class ReductionRecipe(NamedTuple):
    """The loops are the kept axes, of which the last is cut into blocks, then the reduced ones."""

    maths: FoldMaths
    patterns: tuple[Pattern, ...]
    kept: int
    along: bool
    widths: tuple[int, ...]
    compensates: bool
    stashes: bool


class _Generator:
    """What the two directions share: the order of the passes, and the scratch between them."""

    def __init__(self, recipe: ReductionRecipe, cpu: Capabilities) -> None:
        self.recipe, self.kernel = recipe, Kernel("reduction")
        self.operands = Operands(self.kernel, cpu, recipe.patterns)
        self.lanes = recipe.widths[-1]
        self.block_axis = recipe.kept - 1
        self.last_axis = len(recipe.patterns[0].steps) - 1
        self.slots: dict[object, int] = {}
        self.position: Position = []
        self.first = self.stop = ZERO

    def generate(self) -> Kernel:
        kernel, recipe, maths = self.kernel, self.recipe, self.recipe.maths
        with tasks(kernel, recipe.kept) as place:
            self.first, self.stop = block_range(kernel, self.block_axis, place[-1])
            self.position = [*place, *[ZERO] * (self.last_axis - self.block_axis)]
            for reduces in maths.passes:
                stashed = maths.costly if recipe.stashes and reduces is maths.passes[-1] else None
                values = [reduce.value for reduce in reduces]
                self.reduce(reduces, self.prepare(values), stashed)
            if maths.writes:
                self.write(self.prepare([write.value for write in maths.writes]))
            if maths.row_writes:
                for position, span, known in self.over_block():
                    self.operands.write(maths.row_writes, position, span, known)
        return kernel

    def reduce(self, reduces: Sequence[Reduce], steady: list[Expr], stashed: Expr | None) -> None:
        """Run one pass, and leave each result in its slot."""
        raise NotImplementedError

    def write(self, steady: list[Expr]) -> None:
        raise NotImplementedError

    def slot(self, key: object, row: Expr, dtype: DType) -> Expr:
        """Where one value for each row of the block waits."""
        number = self.slots.setdefault(key, len(self.slots))
        start = advance(self.kernel.scratch, number * self.kernel.argument("slot_bytes"))
        return advance(start, row - self.first, dtype)

    def recall(self, values: Sequence[Expr], row: Expr, lanes: int) -> dict[Expr, Expr]:
        load = self.kernel.load
        return {each: load(self.slot(each, row, each.dtype), each.dtype, lanes) for each in values}

    def stash(self, line: Expr, index: Expr) -> Expr:
        assert self.recipe.maths.costly is not None
        argument, dtype = self.kernel.argument, self.recipe.maths.costly.dtype
        start = advance(self.kernel.scratch, argument("stash_offset"))
        return advance(advance(start, line * argument("stash_line"), dtype), index, dtype)

    def unstash(self, line: Expr, index: Expr, span: Span) -> Known:
        costly = self.recipe.maths.costly
        if costly is None or not self.recipe.stashes:
            return {}
        return {costly: self.kernel.load(self.stash(line, index), costly.dtype, span.lanes)}

    def over_block(self) -> Iterator[tuple[Position, Span, Known]]:
        """Vectors across the block's rows, with the results so far."""
        results = [each.result for reduces in self.recipe.maths.passes for each in reduces]
        ready = [result for result in results if result in self.slots]
        for row, span in spans(self.kernel, self.block_axis, self.first, self.stop, [self.lanes]):
            yield (
                moved(self.position, self.block_axis, row),
                span,
                self.recall(ready, row, span.lanes),
            )

    def prepare(self, values: Sequence[Expr]) -> list[Expr]:
        """Put into slots the parts of a pass that do not change along a row."""
        steady = _row_constants(values, self.operands.patterns, self.recipe.kept)
        if missing := [each for each in steady if each not in self.slots]:
            for position, span, known in self.over_block():
                computed = self.operands.evaluate(missing, position, span, known)
                for each, value in zip(missing, computed, strict=True):
                    address = self.slot(each, position[self.block_axis], each.dtype)
                    self.kernel.store(address, broadcast(value, span.lanes))
        return steady

    @contextmanager
    def outer_reduced_axes(self, position: Position) -> Iterator[Position]:
        with ExitStack() as loops:
            for axis in range(self.recipe.kept, self.last_axis):
                extent = self.kernel.argument(("extent", axis))
                position = moved(position, axis, loops.enter_context(self.kernel.loop(0, extent)))
            yield position

    def accumulators(self, reduces: Sequence[Reduce], lanes: int) -> list[Variable]:
        return [
            self.kernel.variable(identity(each.kind, each.value.dtype), lanes) for each in reduces
        ]

    def accumulate(
        self,
        reduces: Sequence[Reduce],
        totals: Sequence[Variable],
        place: tuple[Position, Span, Known],
        stash: tuple[Expr, Expr] | None,
    ) -> None:
        span = place[1]
        wanted = [reduce.value for reduce in reduces] + ([stash[0]] if stash else [])
        values = self.operands.evaluate(wanted, *place)
        if stash:
            self.kernel.store(stash[1], broadcast(values[-1], span.lanes))
        for (kind, _, result), total, value in zip(reduces, totals, values, strict=False):
            if self.recipe.along:
                value = span.fill(value, identity(kind, result.dtype))
            total.set(combine(kind, total.get(), value))

    def is_compensated(self, reduce: Reduce) -> bool:
        return self.recipe.compensates and reduce.kind == "sum" and reduce.value.dtype.is_float


class _Along(_Generator):
    """Vectors run along each row, and the lanes of a block's totals are reduced together."""

    def reduce(self, reduces: Sequence[Reduce], steady: list[Expr], stashed: Expr | None) -> None:
        kernel, lanes = self.kernel, self.lanes

        def parked(number: int, row: Expr) -> Expr:
            offset = ((row - self.first) * len(reduces) + number) * lanes * _SLOT_ELEMENT_BYTES
            return advance(advance(kernel.scratch, kernel.argument("totals_offset")), offset)

        with kernel.loop(self.first, self.stop, never_empty=True) as row:
            for number, total in enumerate(self._reduce_row(reduces, row, steady, stashed)):
                kernel.store(parked(number, row), total)
        with kernel.loop(self.first, self.stop, lanes, never_empty=True) as row:
            rows = [lesser(row + lane, self.stop - 1) for lane in range(lanes)]
            for number, (kind, _, result) in enumerate(reduces):
                totals = [kernel.load(parked(number, each), result.dtype, lanes) for each in rows]
                results = reduce_each(totals, functools.partial(combine, kind))
                kernel.store(self.slot(result, row, result.dtype), results)

    def _prefetch(self, position: Position, span: Span, *, results: bool) -> None:
        """A later pass finds its rows in the cache, so memory would idle: ask for what is next."""
        maths, axis = self.recipe.maths, self.block_axis
        if len(maths.passes) + bool(maths.writes) < 2 or span.used is not None:
            return
        ahead = moved(position, axis, position[axis] + self.kernel.argument(("block", axis)))
        written = [write.name for write in maths.writes]
        for name, dtype, steps, _ in self.recipe.patterns:
            if (
                steps[span.axis] == "unit"
                and steps[axis] != "zero"
                and (name in written) == results
                and dtype is not INDEX
            ):
                address = self.operands.address(name, position if results else ahead)
                for offset in range(0, dtype.bytes_for(span.lanes), CACHE_LINE):
                    self.kernel.prefetch(advance(address, offset), 2)

    def _reduce_row(
        self, reduces: Sequence[Reduce], row: Expr, steady: list[Expr], stashed: Expr | None
    ) -> list[Expr]:
        kernel, axis, lanes, wide = self.kernel, self.last_axis, self.lanes, self.recipe.widths[0]
        known = self.recall(steady, row, 1)
        extent = kernel.argument(("extent", axis))
        totals = self.accumulators(reduces, lanes)
        errors = self.accumulators(reduces, lanes)

        def add(partials: Sequence[Variable], index: Expr, span: Span) -> None:
            stash = None if stashed is None else (stashed, self.stash(row - self.first, index))
            self.accumulate(reduces, partials, (moved(position, axis, index), span, known), stash)
            if reduces is self.recipe.maths.passes[-1]:
                self._prefetch(moved(position, axis, index), span, results=True)

        def flush(partials: Sequence[Variable]) -> None:
            for reduce, total, error, partial in zip(
                reduces, totals, errors, partials, strict=True
            ):
                value = narrow(partial.get(), lanes, functools.partial(combine, reduce.kind))
                if self.is_compensated(reduce):
                    value, lost = add_compensated(total.get(), error.get(), value)
                    error.set(lost)
                elif self.recipe.compensates or self.recipe.kept < axis:
                    value = combine(reduce.kind, total.get(), value)
                total.set(value)

        with self.outer_reduced_axes(moved(self.position, self.block_axis, row)) as position:
            whole = ZERO
            if len(self.recipe.widths) > 1 or self.recipe.compensates:
                whole = kernel.let(extent & -wide)
                run = wide * _PLAIN_ADDITIONS if self.recipe.compensates else whole
                with kernel.loop(0, whole, run) as start:
                    partials = self.accumulators(reduces, wide)
                    stop = lesser(start + run, whole)
                    with kernel.loop(start, stop, wide, never_empty=True) as index:
                        add(partials, index, Span(axis, wide))
                    flush(partials)
            partials = self.accumulators(reduces, lanes) if self.recipe.compensates else totals
            for index, span in spans(kernel, axis, whole, extent, [lanes]):
                add(partials, index, span)
            if self.recipe.compensates:
                flush(partials)
        return [total.get() for total in totals]

    def write(self, steady: list[Expr]) -> None:
        kernel, axis = self.kernel, self.last_axis
        with kernel.loop(self.first, self.stop, never_empty=True) as row:
            known = self.recall(steady, row, 1)
            extent = kernel.argument(("extent", axis))
            with self.outer_reduced_axes(moved(self.position, self.block_axis, row)) as position:
                for index, span in spans(kernel, axis, ZERO, extent, self.recipe.widths):
                    every = {**known, **self.unstash(row - self.first, index, span)}
                    place = moved(position, axis, index)
                    self._prefetch(place, span, results=False)
                    self.operands.write(self.recipe.maths.writes, place, span, every)


class _Across(_Generator):
    """Each lane is a row. A few steps of every row go through registers, then meet their totals."""

    def _visit(self) -> Iterator[tuple[Position, Span, Expr, Expr]]:
        kernel, axis = self.kernel, self.last_axis
        extent, run = kernel.argument(("extent", axis)), kernel.argument("run")
        with (
            self.outer_reduced_axes(self.position) as position,
            kernel.loop(0, extent, run) as start,
        ):
            stop = kernel.let(lesser(start + run, extent))
            for row, span in spans(
                kernel, self.block_axis, self.first, self.stop, self.recipe.widths
            ):
                yield moved(position, self.block_axis, row), span, start, stop

    def reduce(self, reduces: Sequence[Reduce], steady: list[Expr], stashed: Expr | None) -> None:
        kernel = self.kernel
        with kernel.loop(self.first, self.stop, self.lanes, never_empty=True) as row:
            for reduce in reduces:
                start = broadcast(identity(reduce.kind, reduce.result.dtype), self.lanes)
                kernel.store(self.slot(reduce.result, row, start.dtype), start)
                if self.is_compensated(reduce):
                    kernel.store(self.slot(("error", reduce.result), row, start.dtype), start)
        for position, span, start, stop in self._visit():
            row = position[self.block_axis]
            known = self.recall(steady, row, span.lanes)
            partials = self.accumulators(reduces, span.lanes)
            with kernel.loop(start, stop, never_empty=True) as index:
                stash = None if stashed is None else (stashed, self.stash(index, row - self.first))
                place = moved(position, self.last_axis, index), span, known
                self.accumulate(reduces, partials, place, stash)
                ahead = index + kernel.argument("run")
                self._prefetch(moved(position, self.last_axis, ahead), span)
            for reduce, partial in zip(reduces, partials, strict=True):
                self._flush(reduce, row, partial.get())

    def _prefetch(self, position: Position, span: Span) -> None:
        """A few short runs of memory at a time are too little for the hardware to follow."""
        for name, dtype, steps, _ in self.recipe.patterns if span.used is None else ():
            if (
                steps[span.axis] == "unit"
                and steps[self.last_axis] != "zero"
                and dtype is not INDEX
            ):
                address = self.operands.address(name, position)
                for offset in range(0, dtype.bytes_for(span.lanes), CACHE_LINE):
                    self.kernel.prefetch(advance(address, offset), 2)

    def _flush(self, reduce: Reduce, row: Expr, partial: Expr) -> None:
        kernel, dtype = self.kernel, partial.dtype
        address = self.slot(reduce.result, row, dtype)
        total = kernel.load(address, dtype, partial.lanes)
        if self.is_compensated(reduce):
            errors = self.slot(("error", reduce.result), row, dtype)
            total, lost = add_compensated(total, kernel.load(errors, dtype, partial.lanes), partial)
            kernel.store(errors, lost)
        else:
            total = combine(reduce.kind, total, partial)
        kernel.store(address, total)

    def write(self, steady: list[Expr]) -> None:
        for position, span, start, stop in self._visit():
            row = position[self.block_axis]
            known = self.recall(steady, row, span.lanes)
            with self.kernel.loop(start, stop, never_empty=True) as index:
                every = {**known, **self.unstash(index, row - self.first, span)}
                place = moved(position, self.last_axis, index)
                self.operands.write(self.recipe.maths.writes, place, span, every)


def _row_constants(values: Sequence[Expr], patterns: dict[str, Pattern], kept: int) -> list[Expr]:
    return steady_parts(
        values,
        lambda leaf: (
            leaf.operation == "operand"
            and any(step != "zero" for step in patterns[leaf.attribute].steps[kept:])
        ),
    )


@functools.lru_cache(maxsize=256)
def _slot_count(recipe: ReductionRecipe) -> int:
    maths, patterns = recipe.maths, {pattern.name: pattern for pattern in recipe.patterns}
    groups = [[reduce.value for reduce in reduces] for reduces in maths.passes]
    groups.append([write.value for write in maths.writes])
    constants = sum(len(_row_constants(values, patterns, recipe.kept)) for values in groups)
    return constants + 2 * sum(map(len, maths.passes))


def _generate(recipe: ReductionRecipe, cpu: Capabilities) -> Kernel:
    return (_Along if recipe.along else _Across)(recipe, cpu).generate()


class Direction(NamedTuple):
    """A problem's loops in the kernel's order, and which way its vectors run."""

    kept: list[Axis]
    reduced: list[Axis]
    along: bool

    @property
    def row_length(self) -> int:
        return math.prod([axis.extent for axis in self.reduced])


def direction_of(problem: Problem, cpu: Capabilities) -> Direction:
    count, guide = len(problem.names), problem.guide
    kept = problem.kept or [idle_axis(count)]
    reduced = problem.reduced or [idle_axis(count, reduced=True)]
    lanes = cpu.vector_bytes * 8 // max(32, weigh(*problem.stage.maths.values()).widest_bits)

    def lanes_per_load(axis: Axis) -> float:
        filled = axis.extent / round_up(max(axis.extent, 1), lanes)
        return filled * (lanes if axis.steps[guide] == 1 or axis.distance(guide) == 1 else 1)

    def cost(axis: Axis, along: bool) -> tuple[float, int]:
        # Along a row, reducing the lanes at its end costs about three more loads.
        ending = 3 / max(1, math.prod([each.extent for each in reduced])) if along else 0
        return 1 / max(lanes_per_load(axis), 1e-3) + ending, axis.distance(guide)

    across = min(reversed(kept), key=lambda axis: cost(axis, along=False))
    row = min(reversed(reduced), key=lambda axis: cost(axis, along=True))
    if cost(row, along=True) <= cost(across, along=False):
        return Direction(kept, [*(axis for axis in reduced if axis is not row), row], True)
    return Direction([*(axis for axis in kept if axis is not across), across], reduced, False)


def block_size(problem: Problem, direction: Direction, cpu: Capabilities) -> int:
    """How many rows a task takes. It has no bearing on the order of any sum."""
    rows, length = direction.kept[-1].extent, max(direction.row_length, 1)
    others = math.prod([axis.extent for axis in direction.kept[:-1]])
    shared = ceiling(rows, ceiling(2 * cpu.cores, others))
    rereads = len(problem.stage.maths.passes) + bool(problem.stage.maths.writes) > 1
    if direction.along:
        # Later passes must find the block in the first cache, next to what they write.
        fitting = max(1, min(64, cpu.level1_bytes // (8 if rereads else 1) // length, shared))
        steps = zip(direction.kept[-1].steps, direction.reduced[-1].steps, strict=True)
        if rereads and len(problem.stage.maths.passes) == 1 and sum(map(all, steps)) > 2:
            fitting = max(1, min(fitting, _SHORT_TURN // length))
        return (
            1 << fitting.bit_length() - 1
        )  # So that no vector straddles a blocked operand's edge.
    fitting = cpu.level2_bytes // 16 // length if rereads else 2048
    return even_block(rows, min(fitting, 1024, max(shared, 256)), 64)


def general_reduction(
    problem: Problem, direction: Direction, cpu: Capabilities, block: int = 0
) -> Launch:
    stage, (kept, reduced, along) = problem.stage, direction
    maths, axes, length = stage.maths, [*kept, *reduced], direction.row_length
    lane_axis = len(axes) - 1 if along else len(kept) - 1
    description = describe(
        stage.accesses, problem.names, axes, problem.nest.offsets, stage.scalars,
        inner=len(reduced) + 1, lane_axes=[lane_axis],
    )  # fmt: skip
    arguments, block = description.arguments, block or block_size(problem, direction, cpu)
    row_results = {write.name for write in maths.row_writes}
    streamed = [each for each in description.patterns if each.name not in row_results]
    widths = vector_widths(cpu, maths.values(), streamed or description.patterns, lane_axis)
    widths = tuple(dict.fromkeys((min(widths[0], 64), min(widths[-1], 16))))
    if along and reduced[-1].extent < 2 * widths[0]:
        widths = widths[-1:]
    additions = length // widths[0] if along else length
    compensates = additions > _PLAIN_ADDITIONS or (along and length > 4 * reduced[-1].extent)

    padded = round_up(block, 64)
    # An odd number of cache lines, so that the lines of a stash do not compete for one set.
    lines, line = (block, round_up(length, 16)) if along else (length, padded + 16)
    stash_bytes = 0 if maths.costly is None else maths.costly.dtype.bytes_for(lines * line)
    stashes = 0 < stash_bytes <= _MAX_STASH_BYTES and len(reduced) == 1
    recipe = ReductionRecipe(
        maths, description.patterns, len(kept), along, widths, compensates, stashes
    )
    slot_bytes = padded * _SLOT_ELEMENT_BYTES + 64
    totals_offset = _slot_count(recipe) * slot_bytes
    stash_offset = totals_offset + along * max(map(len, maths.passes)) * widths[-1] * slot_bytes
    arguments.update({
        ("block", len(kept) - 1): block,
        "run": _PLAIN_ADDITIONS if min(block, kept[-1].extent) <= 128 else _ROWS_AT_ONCE,
        "slot_bytes": slot_bytes,
        "totals_offset": totals_offset,
        "stash_offset": stash_offset,
        "stash_line": line,
    })  # fmt: skip
    extents = [axis.extent for axis in axes]
    return Launch(
        "reduce_along" if along else "reduce_across",
        f"{tuple(extents[: len(kept)])} rows of {tuple(extents[len(kept) :])}, "
        f"blocks of {block}, {widths[0]} lanes",
        _generate,
        recipe,
        arguments,
        grid(arguments, [*extents[: len(kept) - 1], ceiling(kept[-1].extent, block)]),
        fold_nanoseconds(problem, cpu),
        stash_offset + stashes * stash_bytes,
        description.shares_bytes([write.name for write in maths.writes + maths.row_writes]),
    )
