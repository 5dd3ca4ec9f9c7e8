"""After a library's convolution: work out anew the NaNs that only its own zeros made.

A library multiplies a zero where a tap misses the source, and where it runs narrow groups as one.
An infinity times that is NaN. Without groups a few results show whether it happened, so mostly only
they are read.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from primforge.core.dtypes import BOOLEAN
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, where
from primforge.ir.kernel import GroupKernel, part
from primforge.ir.launch import Launch
from primforge.ir.stage import ContractionMaths, WindowProduct, operand
from primforge.maths.conversions import value_type
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.weight_gradients import Pixels
from primforge.schedule.gpu.windows import Geometry, framed
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern
from primforge.schedule.windows import Sizes

_THREADS = 128
_SINGLE = Vectors(0)


class MendingRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    geometry: Geometry
    long: bool
    sums_pixels: bool
    vectors: Vectors = _SINGLE


class _Mender:
    def __init__(self, recipe: MendingRecipe, gpu: GpuCapabilities, name: str) -> None:
        self.recipe = recipe
        self.kernel = kernel = group_kernel(name, _THREADS, recipe.long)
        self.operands = Operands(kernel, gpu, recipe.patterns)
        self.windows = Pixels(kernel, recipe.geometry)

    def is_nan(self, position: Position, vectors: Vectors = _SINGLE) -> Expr:
        name = self.recipe.maths.writes[0].name
        result = operand(name, value_type(self.operands.patterns[name].dtype))
        lanes = Lanes(vectors, constant(1, BOOLEAN))
        (value,) = self.operands.evaluate([result], position, lanes, {})
        lanes_of = (part(value, lane, 1) for lane in range(vectors.lanes))
        return functools.reduce(operator.or_, (each != each for each in lanes_of))

    def element(self, number: Expr) -> Position:
        """Of the group's column."""
        axes, column = self.windows.axes, self.kernel.group
        own = (axes.depth, *axes.taps) if self.recipe.sums_pixels else (0, *axes.result)
        digits = unflatten(self.kernel, "elements", number, len(own))
        indices = {axes.column: column, **dict(zip(own, digits, strict=True))}
        return self.windows.weight(indices) if self.recipe.sums_pixels else self.windows.at(indices)

    def witness(self, number: Expr) -> Position:
        """A gradient's are the taps of its first channel. Otherwise a tap that misses anywhere does
        so in the first corner of an image or in the last, each as large as the spacing."""
        if self.recipe.sums_pixels:
            return self.element(number)
        kernel, axes = self.kernel, self.windows.axes
        end, *digits = unflatten(kernel, "witnesses", number, len(axes.result) + 1)
        indices = {
            axis: where(end == 0, digit, kernel.argument(("extent", axis)) - 1 - digit)
            for axis, digit in zip(axes.result, digits, strict=True)
        }
        return self.windows.at({axes.column: kernel.group, **indices})

    def padding(self) -> GroupKernel:
        kernel, maths, argument = self.kernel, self.recipe.maths, self.kernel.argument
        is_spoilt = kernel.variable(constant(0, BOOLEAN))
        with kernel.loop(0, argument("witnesses"), never_empty=True) as number:
            is_spoilt.set(is_spoilt.get() | self.is_nan(self.witness(number)))
        kernel.barrier()  # No thread may mend a witness that another has yet to read.
        with (
            kernel.when(is_spoilt.get()),
            kernel.loop(kernel.thread, argument("elements"), _THREADS) as number,
            kernel.when(self.is_nan(position := self.element(number))),
        ):
            if self.recipe.sums_pixels:
                self.windows.add_up(self.operands, maths, position, 0, argument("pixels"))
            else:
                self.windows.compute_one(self.operands, maths, position)
        return kernel

    def groups(self) -> GroupKernel:
        """Every result is read, a vector in each thread."""
        kernel, axes, vectors = self.kernel, self.windows.axes, self.recipe.vectors
        flat, own = kernel.group * _THREADS + kernel.thread, (0, *axes.result, axes.column)
        with kernel.when(flat * vectors.lanes < kernel.argument("elements")):
            digits = unflatten(kernel, "elements", flat * vectors.lanes, len(own))
            first = self.windows.at(dict(zip(own, map(kernel.let, digits), strict=True)))
            with kernel.when(self.is_nan(first, vectors)), kernel.loop(0, vectors.lanes) as lane:
                position = moved(first, axes.column, first[axes.column] + lane)
                with kernel.when(self.is_nan(position)):
                    self.windows.compute_one(self.operands, self.recipe.maths, position)
        return kernel


def _generate_padding(recipe: MendingRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Mender(recipe, gpu, "mend_padding").padding()


def _generate_groups(recipe: MendingRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Mender(recipe, gpu, "mend_groups").groups()


def _padding(stage: WindowProduct, setting: Setting) -> Launch:
    (frame, geometry, _, _), sizes = framed(stage, setting), Sizes.of(stage)
    pixels = [sizes.batch, *sizes.result]
    corner = [min(each.spacing, n) for each, n in zip(stage.windows, sizes.result, strict=True)]
    frame.count("pixels", pixels)
    frame.count("witnesses", sizes.taps if stage.sums_pixels else [2, *corner])
    elements = frame.count("elements", [sizes.depth, *sizes.taps] if stage.sums_pixels else pixels)
    long = frame.is_long(elements, sizes.pixels, math.prod(sizes.taps))
    recipe = MendingRecipe(stage.maths, frame.patterns, geometry, long, stage.sums_pixels)
    columns, detail = stage.shape[stage.axes.column], "only where an infinity met the padding"
    return Launch("mend_padding", detail, _generate_padding, recipe, frame.arguments, columns, 0)


def _groups(stage: WindowProduct, setting: Setting) -> Launch:
    (frame, geometry, _, _), sizes = framed(stage, setting), Sizes.of(stage)
    column, maths = stage.axes.column, stage.maths
    elements = frame.count("elements", [sizes.batch, *sizes.result, stage.shape[column]])
    vectors, long = frame.vectors(column, [maths.writes[0].name]), frame.is_long(elements)
    recipe = MendingRecipe(maths, frame.patterns, geometry, long, False, vectors)
    tasks = ceiling(elements, _THREADS * vectors.lanes)
    detail = "only where an infinity met the padding or another group"
    return Launch("mend_groups", detail, _generate_groups, recipe, frame.arguments, tasks, 0)


def mender(stage: WindowProduct) -> Callable[[WindowProduct, Setting], Launch] | None:
    """For when it has been run. Its one result is then a float, which any NaN sum reaches."""
    if stage.groups > 1 and not stage.sums_pixels:
        return _groups
    meets_padding = any(
        each.padding > 0
        or each.spacing > 1
        or (count - 1) * each.stride + (taps - 1) * each.dilation - each.padding >= size
        for each, size, count, taps in zip(stage.windows, *Sizes.of(stage)[1:4], strict=True)
    )
    return _padding if meets_padding else None
