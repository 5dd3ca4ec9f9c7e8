"""Folds that reduce nothing. Neighbouring threads write neighbouring parts of the result."""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.kernel import GroupKernel, lane_numbers
from primforge.ir.launch import Launch
from primforge.ir.stage import Write
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import VECTOR_BYTES, Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors, Visit
from primforge.schedule.nest import idle_axis
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem, weigh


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
    operands, elements = Operands(kernel, gpu, recipe.patterns), kernel.argument("elements")
    whole = elements & -lanes
    for item in range(recipe.items):
        flat = first + item * recipe.threads * lanes
        each = flat + lane_numbers(lanes, kernel.index) if recipe.across_rows else flat
        valid = flat < whole
        position = unflatten(kernel, "elements", each, rank)
        for name, _ in recipe.writes:
            if (
                operands.patterns[name].dtype.storage_bits < 8
                and name not in recipe.vectors.aligned
            ):
                valid &= operands.is_this_half(name, position)
        span = Lanes(recipe.vectors, valid, flat if recipe.across_rows else None)
        visits.append(Visit(position, span, {}))
    operands.write_all(recipe.writes, visits)
    if recipe.across_rows:
        with kernel.when(kernel.group == 0):  # It also takes what is left after the last vector.
            flat = whole + kernel.thread
            position = unflatten(kernel, "elements", flat, rank)
            operands.write(recipe.writes, position, Lanes(Vectors(0), flat < elements), {})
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

    # An operand that must be gathered is read best by neighbouring threads, not lanes.
    gathered = [name for number, name in enumerate(names) if axes[-1].distance(number) > 1]
    gathered += problem.gathered_along(axes[-1])
    bits, across_rows = frame.bits(names[0]), False
    vectors = frame.vectors(last, names, max(1, 32 // bits) if gathered else 16)
    is_small = elements < setting.gpu.processors * setting.threads * 16
    if not is_small and bits >= 8 and (bits * vectors.lanes < 32 or last == 0):
        dense = _dense_vectors(frame)
        across_rows = setting.threads >= dense.lanes > vectors.lanes
        vectors = dense if across_rows else vectors
    shares_bytes = any(
        frame.bits(name) < 8 and name not in vectors.aligned for name, _ in stage.maths.writes
    )
    vectors = Vectors(last) if shares_bytes else vectors
    # One whole vector keeps memory busy, unless much arithmetic lies between a thread's loads.
    is_light = weigh(*stage.maths.values()).operations * 2 <= 3 * max(map(frame.bits, names))
    is_whole = vectors.lanes * max(map(frame.bits, names)) >= 8 * VECTOR_BYTES and not gathered
    items = 1 if is_small or (is_whole and is_light) else 2 if gathered and vectors.lanes > 2 else 4
    recipe = MapRecipe(
        stage.maths.writes, frame.patterns, setting.threads, frame.is_long(elements),
        vectors, items, across_rows,
    )  # fmt: skip
    return [
        Launch(
            "map",
            f"loops {tuple(extents)}, {items} x {vectors.lanes} elements a thread",
            _generate,
            recipe,
            {**frame.arguments, "half": half},
            ceiling(elements, setting.threads * items * vectors.lanes),
            frame.nanoseconds(),
        )
        for half in range(1 + shares_bytes)
    ]
