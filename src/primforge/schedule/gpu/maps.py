"""Folds that reduce nothing. Neighbouring threads write neighbouring parts of the result."""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.kernel import GroupKernel, lane_numbers
from primforge.ir.launch import Launch
from primforge.ir.stage import Write
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.nest import idle_axis
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem

_WORTH_A_SECOND_LAUNCH = 1 << 16


class MapRecipe(NamedTuple):
    writes: tuple[Write, ...]
    patterns: tuple[Pattern, ...]
    threads: int
    long: bool
    vectors: Vectors
    items: int
    """Vectors for each thread. Memory is only kept busy by several loads from each."""
    across_rows: bool


def _generate(recipe: MapRecipe, gpu: GpuCapabilities) -> GroupKernel:
    kernel, lanes = group_kernel("map", recipe.threads, recipe.long), recipe.vectors.lanes
    rank, visits = len(recipe.patterns[0].steps), []
    first = (kernel.group * (recipe.threads * recipe.items) + kernel.thread) * lanes
    for item in range(recipe.items):
        flat = first + kernel.argument("first") + item * recipe.threads * lanes
        each = flat + lane_numbers(lanes, kernel.index) if recipe.across_rows else flat
        valid = flat < kernel.argument("stop")
        span = Lanes(recipe.vectors, valid, flat if recipe.across_rows else None)
        visits.append(Visit(unflatten(kernel, "elements", each, rank), span, {}))
    Operands(kernel, recipe.patterns).write_all(recipe.writes, visits)
    return kernel


def _dense_vectors(frame: Frame) -> Vectors:
    """Lanes that ignore the ends of rows, for the operands that have no gap between them."""
    extents = [axis.extent for axis in frame.axes]
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    dense = [
        name
        for number, name in enumerate(frame.names)
        if [axis.steps[number] for axis in frame.axes] == strides
    ]
    # Lanes that must be gathered each cost a position of their own.
    gathered = [name for name in frame.names if frame.distinct_elements(name) > 1]
    lanes = frame.most_lanes(dense) if dense == gathered else min(8, frame.most_lanes(gathered))
    if frame.names[0] in dense and all(frame.starts_aligned(name, lanes) for name in dense):
        return Vectors(len(extents) - 1, lanes, frozenset(dense))
    return Vectors(len(extents) - 1)


def general_map(problem: Problem, setting: Setting) -> list[Launch]:
    stage, names = problem.stage, problem.names
    axes = problem.nest.axes or [idle_axis(len(names))]
    frame = Frame(stage.accesses, names, axes, problem.nest.offsets, stage.scalars, setting)
    extents = [axis.extent for axis in axes]
    elements, last = frame.count("elements", extents), len(axes) - 1

    def launches(vectors: Vectors, first: int, stop: int, across_rows: bool) -> list[Launch]:
        items = 4 if vectors.lanes < 4 else 2
        if elements < setting.gpu.processors * setting.threads * 16:
            items = 1
        recipe = MapRecipe(
            stage.maths.writes, frame.patterns, setting.threads, frame.is_long(elements),
            vectors, items, across_rows,
        )  # fmt: skip
        shares_bytes = any(
            frame.bits(write.name) < 8 and write.name not in vectors.aligned
            for write in recipe.writes
        )
        return [
            Launch(
                "map",
                f"loops {tuple(extents)}, {items} x {vectors.lanes} elements a thread",
                _generate,
                recipe,
                {**frame.arguments, "first": first, "stop": stop, "half": half},
                ceiling(stop - first, setting.threads * items * vectors.lanes),
                frame.nanoseconds() * (stop - first) / elements,
            )
            for half in range(1 + shares_bytes)
            if first < stop
        ]

    # An operand that must be gathered is read best by neighbouring threads, not lanes.
    gathered = [name for number, name in enumerate(names) if axes[-1].distance(number) > 1]
    vectors = frame.vectors(last, names, max(1, 32 // frame.bits(names[0])) if gathered else 16)
    is_narrow = frame.bits(names[0]) * vectors.lanes < 32
    if elements >= _WORTH_A_SECOND_LAUNCH and (is_narrow or last == 0):
        dense = _dense_vectors(frame)
        if dense.lanes > vectors.lanes:
            whole = elements - elements % dense.lanes
            return launches(dense, 0, whole, True) + launches(Vectors(last), whole, elements, False)
    return launches(vectors, 0, elements, False)
