"""The weights' gradient of narrow groups: a thread keeps a row of taps, and walks over strips.

As in `strips.py`, each element that it loads serves several taps and columns. The parts take the
strips in turn, so that neighbouring parts read neighbouring pixels.
"""

from __future__ import annotations

import contextlib
import itertools
import math

from primforge.core.dtypes import BOOLEAN
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import constant, multiply_add, where
from primforge.ir.kernel import GroupKernel
from primforge.ir.launch import Declined, Launch, Schedule
from primforge.ir.stage import Fold, WindowProduct, operand_names
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Setting, unflatten
from primforge.schedule.gpu.strips import THREADS, StripKernel, StripRecipe, strip_of, vectors_in
from primforge.schedule.gpu.weight_gradients import has_pixels_together, parts_for
from primforge.schedule.gpu.windows import framed
from primforge.schedule.operands import moved
from primforge.schedule.window_gradients import in_parts

_THREADS_A_PROCESSOR = 768
_SHORTEST_PART = 32


def _generate(recipe: StripRecipe, gpu: GpuCapabilities) -> GroupKernel:
    own = StripKernel("strip_gradient", recipe, gpu)
    kernel, windows, axes, strip, maths = own.kernel, own.windows, own.axes, own.strip, recipe.maths
    along, argument = axes.result[strip.number], kernel.argument
    with kernel.when(own.flat < argument("elements")):
        weight = own.corner({axes.column: strip.columns, axes.depth: strip.depth})
        channel = own.first_channel(weight[axes.column]) + weight[axes.depth]
        cells = itertools.product(*map(range, (strip.taps, strip.depth, strip.columns)))
        totals = {cell: kernel.variable(constant(0, maths.total.dtype)) for cell in cells}
        with contextlib.ExitStack() as blocks:
            turn = blocks.enter_context(
                kernel.loop(weight[0], argument("strips"), argument("turn"))
            )
            image, *pixel = map(kernel.let, unflatten(kernel, "strips", turn, len(axes.result) + 1))
            source, first = {0: image, axes.channel: channel}, pixel[strip.number] * strip.length
            for number, (axis, taps) in enumerate(zip(axes.source, axes.taps, strict=True)):
                if number != strip.number:
                    source[axis], exists = windows.source(number, pixel[number], weight[taps])
                    blocks.enter_context(kernel.when(exists))
            sources, result = own.sources(source, first), dict(zip(axes.result, pixel, strict=True))
            result |= {0: image, axes.column: weight[axes.column]}
            for place in range(strip.length):
                valid = first + place < argument(("extent", along))
                position, counts = (
                    windows.at({**result, along: first + place}),
                    {axes.column: strip.columns},
                )
                rights = own.box(maths.right, position, counts, recipe.right, valid)
                for (tap, step, column), total in totals.items():
                    exists, values = sources[strip.offset(place, tap)]
                    left = values[(column if strip.is_depthwise else step,)]
                    value = multiply_add(left, rights[(column,)], total.get())
                    total.set(where(exists & valid, value, total.get()))
        visits = []
        for tap, step in itertools.product(range(strip.taps), range(strip.depth)):
            position = moved(weight, axes.depth, weight[axes.depth] + step)
            position = moved(position, axes.taps[strip.number], constant(tap, kernel.index))
            row = [totals[tap, step, column].get() for column in range(strip.columns)]
            visits += own.visits(position, row, constant(1, BOOLEAN))
        own.operands.write_all(maths.writes, visits)
    return kernel


def strip_gradient(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> list[Launch | Fold] | Declined:
    axes, maths = stage.axes, stage.maths
    is_planar = has_pixels_together(stage, maths.right, axes.result[-1], axes.column)
    if isinstance(strip := strip_of(stage, is_planar), Declined):
        return strip
    counts = {axes.taps[strip.number]: strip.taps, axes.column: strip.columns}
    counts |= {axes.depth: strip.depth, axes.result[strip.number]: strip.length}
    extents = [ceiling(size, counts.get(axis, 1)) for axis, size in enumerate(stage.shape)]
    wanted = ceiling(
        _THREADS_A_PROCESSOR * setting.gpu.processors, math.prod(extents[axes.column :])
    )
    parts, within = parts_for(stage, wanted, _SHORTEST_PART), (*axes.taps, axes.depth)
    order = (axes.column, *within, 0) if is_planar else (0, *within, axes.column)
    stage, joining = in_parts(stage, parts, order, schedule)
    frame, geometry, finished, time = framed(stage, setting)
    strips = frame.count("strips", [extents[axis] for axis in (0, *axes.result)])
    elements = frame.count("elements", [extents[axis] if axis else parts for axis in order])
    frame.arguments["turn"], threads = parts, min(THREADS, setting.threads)
    recipe = StripRecipe(
        stage.maths, frame.patterns, geometry, threads, frame.is_long(elements, strips + parts),
        "sum", order, strip,
        vectors_in(frame, operand_names(maths.left), {axes.channel: strip.channels}),
        vectors_in(frame, operand_names(maths.right), {axes.column: strip.columns}),
        vectors_in(frame, finished, {axes.column: strip.columns}),
    )  # fmt: skip
    detail = f"{parts} parts of {strips} strips of {strip.length} pixels"
    described = detail, _generate, recipe, frame.arguments, ceiling(elements, threads), time
    return [Launch("strip_gradient", *described), joining]
