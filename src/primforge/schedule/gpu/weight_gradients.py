"""A convolution's weights' gradient: an implicit matrix product, or a loop over pixels in a thread.

The product's rows are the convolution's columns, its columns are the taps with their channels, and
its depth is a part of the pixels. There are as many parts as it takes to fill a large device.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lesser, multiply_add
from primforge.ir.kernel import GroupKernel
from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import ContractionMaths, Fold, WindowProduct, operand_names
from primforge.schedule.blocks import ceiling, round_up
from primforge.schedule.gpu import products
from primforge.schedule.gpu.frame import Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.products import ProductRecipe
from primforge.schedule.gpu.windows import (
    Framed,
    Geometry,
    TiledRecipe,
    TiledWindows,
    Windows,
    framed,
    may_miss,
)
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern
from primforge.schedule.window_gradients import in_parts
from primforge.schedule.windows import Sizes, stored

_FEWEST_COLUMNS = 8
_WAVES = 4
"""Groups for each processor, so that the last to finish leaves few others idle."""
_THREADS_A_PROCESSOR = 2048
_SHORTEST_TILED_PART, _SHORTEST_PART = 256, 64
_LONGEST_PART = 1 << 13
"""A part is summed in one register, so its length bounds the rounding error."""
_MOST_PARTIAL_SUMS = 1 << 24


class Pixels(Windows):
    def weight(self, indices: dict[int, Expr]) -> Position:
        """The position of one weight, with the source's channel that it multiplies."""
        axes, argument = self.axes, self.kernel.argument
        first = indices[axes.column] // argument("group_columns") * argument("group_depth")
        return self.at({**indices, axes.channel: self.kernel.let(first + indices[axes.depth])})

    def sides(self, pixel: Expr, weight: Position) -> tuple[Position, Expr, Position]:
        """For one weight: the source's element, whether it exists, and the right side's."""
        kernel, axes = self.kernel, self.axes
        image, *result = unflatten(kernel, "pixels", pixel, len(axes.result) + 1)
        source, exists = {0: image, axes.channel: weight[axes.channel]}, pixel >= 0
        for number, (axis, taps) in enumerate(zip(axes.source, axes.taps, strict=True)):
            source[axis], is_inside = self.source(number, result[number], weight[taps])
            exists &= is_inside
        right = {0: image, axes.column: weight[axes.column]}
        return self.at(source), exists, self.at(right | dict(zip(axes.result, result, strict=True)))

    def add_up(
        self, operands: Operands, maths: ContractionMaths, weight: Position, *pixels: Expr | int
    ) -> None:
        """One weight's sum over a range of pixels. Its position has the source's channel too."""
        kernel, single = self.kernel, Vectors(0)
        total = kernel.variable(constant(0, maths.total.dtype))
        with kernel.loop(*pixels) as pixel:
            source, exists, right = self.sides(pixel, weight)
            first, second = (
                operands.evaluate([side], position, Lanes(single, exists), {})[0]
                for side, position in ((maths.left, source), (maths.right, right))
            )
            with kernel.when(exists):
                total.set(multiply_add(first, second, total.get()))
        known = {maths.total: total.get()}
        operands.write(maths.writes, weight, Lanes(single, weight[0] >= 0), known)


class _Tiled(TiledWindows):
    """The recipe's product has the sides exchanged, so that the source is along the columns."""

    def __init__(self, recipe: TiledRecipe, gpu: GpuCapabilities) -> None:
        super().__init__(recipe, gpu, rank=5)
        self.pixels = Pixels(self.kernel, recipe.geometry)
        length = self.kernel.argument("part")
        self.start = self.kernel.let(self.corner[0] * length)
        self.length = self.kernel.let(lesser(length, self.kernel.argument("pixels") - self.start))

    def extent(self, axis: int) -> Expr:
        if axis == self.depth_axis:
            return self.length
        return self.kernel.argument("group_columns" if axis == self.row_axis else "terms")

    def lies_along_depth(self, vectors: Vectors) -> bool:
        return vectors.axis in (self.pixels.axes.source[-1], self.pixels.axes.result[-1])

    def weight(self, row: Expr, term: Expr) -> Position:
        argument, axes, (number, group, *_) = self.kernel.argument, self.pixels.axes, self.corner
        digits = unflatten(self.kernel, "terms", term, len(axes.taps) + 1)
        indices = dict(zip((*axes.taps, axes.depth), digits, strict=True))
        indices[axes.column] = group * argument("group_columns") + row
        indices[axes.channel] = group * argument("group_depth") + digits[-1]
        return self.pixels.at({0: number, **indices})

    def locate(self, side: int, position: Position) -> tuple[Position, Expr | None]:
        weight = self.weight(position[self.row_axis], position[self.column_axis])
        if side == self.depth_axis:
            return weight, None
        source, exists, right = self.pixels.sides(self.start + position[self.depth_axis], weight)
        return (right, None) if side == self.row_axis else (source, exists)

    def compute_anew(self, row: Expr, column: Expr) -> None:
        maths, pixels = _exchanged(self.recipe.maths), (self.start, self.start + self.length)
        self.pixels.add_up(self.operands, maths, self.weight(row, column), *pixels)


def _exchanged(maths: ContractionMaths) -> ContractionMaths:
    return maths._replace(left=maths.right, right=maths.left)


def _generate_tiled(recipe: TiledRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Tiled(recipe, gpu).generate()


class DirectRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    geometry: Geometry
    threads: int
    long: bool
    order: tuple[int, ...]
    """The axes of the parts and of the weights, from the outermost among the threads."""


def _generate_direct(recipe: DirectRecipe, gpu: GpuCapabilities) -> GroupKernel:
    """The parts take the pixels in turn, so that neighbouring parts read neighbouring pixels."""
    kernel = group_kernel("direct_gradient", recipe.threads, recipe.long)
    operands, pixels = Operands(kernel, gpu, recipe.patterns), Pixels(kernel, recipe.geometry)
    flat, argument = kernel.group * recipe.threads + kernel.thread, kernel.argument
    with kernel.when(flat < argument("elements")):
        digits = unflatten(kernel, "elements", flat, len(recipe.order))
        weight = pixels.weight(dict(zip(recipe.order, map(kernel.let, digits), strict=True)))
        pixels.add_up(
            operands, recipe.maths, weight, weight[0], argument("pixels"), argument("turn")
        )
    return kernel


def parts_for(stage: WindowProduct, wanted: int, shortest: int) -> int:
    pixels, weights = Sizes.of(stage).pixels, math.prod(stage.shape[stage.axes.column :])
    parts = max(min(wanted, pixels // shortest), ceiling(pixels, _LONGEST_PART))
    return max(1, min(parts, _MOST_PARTIAL_SUMS // weights))


def _framed(stage: WindowProduct, setting: Setting) -> Framed:
    found, sizes = framed(stage, setting), Sizes.of(stage)
    found.frame.count("pixels", [sizes.batch, *sizes.result])
    return found


def has_pixels_together(stage: WindowProduct, side: Expr, pixels: int, channels: int) -> bool:
    along, across = (stored(stage, side).layout.dimensions[axis] for axis in (pixels, channels))
    return (
        along.size > 1 and not across.blocks and 0 < abs(along.stride) < (abs(across.stride) or 2)
    )


def _tiled(stage: WindowProduct, setting: Setting, schedule: Schedule) -> tuple[Launch, Fold]:
    sizes, axes, maths = Sizes.of(stage), stage.axes, stage.maths
    terms, most = math.prod(sizes.taps) * sizes.depth, sizes.pixels // _SHORTEST_TILED_PART
    side, cell, slice_depth = products.tiling(
        sizes.groups * max(most, 1), sizes.columns, terms, maths.total.dtype, setting
    )
    tiles = [sizes.groups, *(ceiling(each, side * cell) for each in (sizes.columns, terms))]
    wanted = ceiling(_WAVES * setting.gpu.processors, math.prod(tiles))
    length = round_up(
        ceiling(sizes.pixels, parts_for(stage, wanted, _SHORTEST_TILED_PART)), slice_depth
    )
    parts = ceiling(sizes.pixels, length)
    stage, joining = in_parts(stage, parts, [0, *range(axes.column, axes.depth + 1)], schedule)
    frame, geometry, finished, time = _framed(stage, setting)
    share = min(4, cell, cell * slice_depth // side)

    def vectors(expression: Expr, pixels: int, channels: int, count: int) -> Vectors:
        if has_pixels_together(stage, expression, pixels, channels):
            return Vectors(pixels)
        return frame.vectors(channels, operand_names(expression), math.gcd(count, share))

    frame.count("terms", [*sizes.taps, sizes.depth])
    groups, frame.arguments["part"] = frame.count("tiles", [parts, *tiles]), length
    product = ProductRecipe(
        _exchanged(stage.maths), frame.patterns, frame.is_long(groups, sizes.pixels, terms),
        side, cell, slice_depth,
        vectors(maths.right, axes.result[-1], axes.column, sizes.columns),
        vectors(maths.left, axes.source[-1], axes.channel, sizes.depth),
        frame.vectors(axes.depth, finished, min(4, cell)),
    )  # fmt: skip
    detail = (
        f"{parts} parts of {sizes.groups} x ({sizes.columns} x {length} by {length} x {terms}), "
        f"tiles of {side * cell} x {side * cell}, {cell} x {cell} a thread"
    )
    recipe = TiledRecipe(product, geometry, may_miss(stage))
    described = detail, _generate_tiled, recipe, frame.arguments, groups, time
    return Launch("implicit_gradient", *described), joining


def _direct(stage: WindowProduct, setting: Setting, schedule: Schedule) -> tuple[Launch, Fold]:
    axes, weights = stage.axes, math.prod(stage.shape[stage.axes.column :])
    wanted = ceiling(_THREADS_A_PROCESSOR * setting.gpu.processors, weights)
    parts, order = parts_for(stage, wanted, _SHORTEST_PART), (*axes.taps, axes.depth, axes.column)
    by_pixels = has_pixels_together(stage, stage.maths.right, axes.result[-1], axes.column)
    order = (axes.column, *order[:-1], 0) if by_pixels else (0, *order)
    stage, joining = in_parts(stage, parts, order, schedule)
    frame, geometry, _, time = _framed(stage, setting)
    elements = frame.count("elements", [stage.shape[axis] if axis else parts for axis in order])
    frame.arguments["turn"] = parts
    long = frame.is_long(elements, Sizes.of(stage).pixels + parts)
    recipe = DirectRecipe(stage.maths, frame.patterns, geometry, setting.threads, long, order)
    groups, detail = ceiling(elements, setting.threads), f"{parts} parts of {weights} sums"
    described = detail, _generate_direct, recipe, frame.arguments, groups, time
    return Launch("direct_gradient", *described), joining


def weights_gradient(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> tuple[Launch, Fold]:
    """Any types and layouts. The fold comes last: it joins the parts."""
    sizes = Sizes.of(stage)
    is_wide = min(sizes.columns, math.prod(sizes.taps) * sizes.depth) >= _FEWEST_COLUMNS
    fits = is_wide and setting.threads >= products.FEWEST_THREADS
    return (_tiled if fits else _direct)(stage, setting, schedule)
