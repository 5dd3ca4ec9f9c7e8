"""Sparse products: a team of threads for each segment and each vector of columns.

With many columns a team is one thread, and its neighbours read the rest of the same dense line.
With few, or with few segments, a team's members take turns along the entries.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lift, multiply_add, where
from primforge.ir.kernel import GroupKernel
from primforge.ir.launch import Launch
from primforge.ir.stage import SparseMaths, SparseProduct, operand_names
from primforge.schedule.blocks import ceiling, power_of_two
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.teams import Team
from primforge.schedule.nest import idle_axis, merge, whole_axis
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern

_ENTRIES_AT_ONCE = 4
_ENOUGH_THREADS = 1 << 17
"""It decides how a sum is shared, so it is the same on every device."""


class SparseRecipe(NamedTuple):
    maths: SparseMaths
    patterns: tuple[Pattern, ...]
    threads: int
    long: bool
    vectors: Vectors
    adjacent: bool
    team: int


def _generate(recipe: SparseRecipe, gpu: GpuCapabilities) -> GroupKernel:
    kernel, maths = group_kernel("sparse_product", recipe.threads, recipe.long), recipe.maths
    operands, team = (
        Operands(kernel, gpu, recipe.patterns),
        Team(kernel, gpu, recipe.team, adjacent=recipe.adjacent),
    )
    flat, zero = team.number * recipe.vectors.lanes, lift(0, kernel.index)
    *batch, segment, column = unflatten(kernel, "sums", flat, recipe.vectors.axis + 2)
    exists = flat < kernel.argument("sums")

    def at(row: Expr, depth: Expr, entry: Expr) -> Position:
        return [*batch, column, row, depth, entry, segment]

    def index(value: Expr, entry: Expr, valid: Expr) -> Expr:
        (found,) = operands.evaluate([value], at(zero, zero, entry), Lanes(Vectors(0), valid), {})
        return found.cast(kernel.index)

    first, stop, row = (index(each, zero, exists) for each in (maths.first, maths.stop, maths.row))
    total = kernel.variable(constant(0, maths.total.dtype), recipe.vectors.lanes)
    size, member = team.size, team.member
    with kernel.loop(first + member, stop, size * _ENTRIES_AT_ONCE) as start:
        visits = []
        for entry in (start + size * number for number in range(_ENTRIES_AT_ONCE)):
            valid = entry < stop
            place = entry if maths.place is None else index(maths.place, entry, valid)
            visits.append((at(row, index(maths.depth, entry, valid), place), valid))
        sides = [
            operands.evaluate(maths[:2], position, Lanes(recipe.vectors, valid), {})
            for position, valid in visits
        ]
        for (left, right), (_, valid) in zip(sides, visits, strict=True):
            total.set(where(valid, multiply_add(left, right, total.get()), total.get()))
    known = {maths.total: team.combined("sum", total.get())}
    lanes = Lanes(recipe.vectors, exists & (team.member == 0))
    operands.write(maths.writes, at(row, zero, zero), lanes, known)
    return kernel


def sparse_product(stage: SparseProduct, setting: Setting) -> Launch:
    maths, threads = stage.maths, setting.threads
    read = [name for value in maths.values() for name in operand_names(value)]
    names = tuple(dict.fromkeys([*(write.name for write in maths.writes), *read]))
    layouts = [stage.accesses[name].layout for name in names]
    loops = [
        whole_axis(size, [layout.dimensions[number] for layout in layouts])
        for number, size in enumerate(stage.shape)
    ]
    dense = names.index(operand_names(maths.right)[0])
    outer = sorted(loops[:-4], key=lambda axis: -(axis.distance(dense) or math.inf))
    *batch, columns = merge(outer) or [idle_axis(len(names))]
    offsets = [layout.offset for layout in layouts]
    frame = Frame(
        stage.accesses, names, [*batch, columns, *loops[-4:]], offsets, stage.scalars, setting
    )
    vectors = frame.vectors(len(batch), names, 8)
    entries, segments = stage.shape[-2:]
    sums = frame.count("sums", [*(axis.extent for axis in batch), segments, columns.extent])
    teams, width = sums // vectors.lanes, columns.extent // vectors.lanes
    length = min(stage.longest, ceiling(entries, segments))
    # Thirty-two neighbours wait for each other, so they had better work on one segment.
    wanted = max(_ENOUGH_THREADS // teams, 32 // width)
    adjacent = width < 8
    team = min(
        power_of_two(min(wanted, length // _ENTRIES_AT_ONCE)),
        threads if adjacent else ceiling(threads, 8),
    )
    recipe = SparseRecipe(
        maths, frame.patterns, threads, frame.is_long(sums), vectors, adjacent, team
    )
    return Launch(
        "sparse_product",
        f"{segments} segments of {columns.extent} columns, teams of {team}, {vectors.lanes} lanes",
        _generate,
        recipe,
        frame.arguments,
        ceiling(teams, threads // team),
        frame.nanoseconds() + sums * length / 1000,
    )
