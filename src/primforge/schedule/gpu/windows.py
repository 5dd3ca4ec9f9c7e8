"""Convolutions and pooling: an implicit matrix product, or a loop over the taps in each thread.

The product's rows are pixels and its depth is the taps and their channels. Its left side exists
only as the slices that a group fetches, in which a tap that misses the source is a zero.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from primforge.core.dtypes import BOOLEAN
from primforge.core.layout import Dimension, Layout
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, greater, lesser, lift, substitute
from primforge.ir.kernel import GroupKernel, part
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import (
    Access,
    ContractionMaths,
    Fold,
    FoldMaths,
    ReduceKind,
    WindowAxes,
    WindowProduct,
    Write,
    operand_names,
)
from primforge.maths.reductions import combine, identity
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu import products
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.products import ProductRecipe, TiledProduct
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern
from primforge.schedule.window_gradients import finished_names
from primforge.schedule.windows import Sizes, loops_of, most_taps, window_arguments

_FEWEST_COLUMNS = 8


class Geometry(NamedTuple):
    rank: int
    is_spaced: bool
    is_dilated: bool
    flipped: bool


class Walk(NamedTuple):
    """How one thread goes over the taps of its results."""

    kind: ReduceKind | Literal["mean"]
    is_depthwise: bool
    left: Vectors
    columns: Vectors


class Windows:
    """From a result's coordinates and a tap to places in the stage."""

    def __init__(self, kernel: GroupKernel, geometry: Geometry) -> None:
        self.kernel, self.geometry, self.axes = kernel, geometry, WindowAxes.of(geometry.rank)

    def at(self, indices: dict[int, Expr]) -> Position:
        zero = lift(0, self.kernel.index)
        return [indices.get(axis, zero) for axis in range(self.axes.depth + 1)]

    def reached(self, number: int, result: Expr, tap: Expr | int) -> Expr:
        """Counted as if the source had its spacing."""
        argument = self.kernel.argument
        apart = argument(("dilation", number)) if self.geometry.is_dilated else 1
        return result * argument(("stride", number)) - argument(("padding", number)) + tap * apart

    def source(self, number: int, result: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """The index, and whether there is an element."""
        index = reached = self.reached(number, result, tap)
        valid = reached >= 0
        if self.geometry.is_spaced:
            spacing = self.kernel.argument(("spacing", number))
            index = reached // spacing
            valid &= index * spacing == reached
        return index, valid & (index < self.kernel.argument(("extent", self.axes.source[number])))

    def weights(self, column: Expr, taps: list[Expr], depth: Expr) -> Position:
        indices = {
            axis: self.kernel.argument(("extent", axis)) - 1 - tap if self.geometry.flipped else tap
            for axis, tap in zip(self.axes.taps, taps, strict=True)
        }
        return self.at({self.axes.column: column, **indices, self.axes.depth: depth})

    def taps_in_reach(self, number: int, result: Expr) -> tuple[Expr, Expr]:
        argument, start = self.kernel.argument, self.reached(number, result, 0)
        end = argument(("extent", self.axes.source[number]))
        end = end * argument(("spacing", number)) if self.geometry.is_spaced else end
        first, stop = greater(0 - start, 0), greater(end - start, 0)
        if self.geometry.is_dilated:
            apart = argument(("dilation", number))
            first, stop = ((each + apart - 1) // apart for each in (first, stop))
        return first, lesser(stop, argument(("extent", self.axes.taps[number])))

    def compute(
        self, operands: Operands, maths: ContractionMaths, walk: Walk, result: Position
    ) -> None:
        """The results at one position, from the first tap to the last store."""
        kernel, axes, argument, dtype = (
            self.kernel,
            self.axes,
            self.kernel.argument,
            maths.total.dtype,
        )
        kind, valid = "sum" if walk.kind == "mean" else walk.kind, constant(1, BOOLEAN)
        column = channel = result[axes.column]
        if not walk.is_depthwise:
            channel = kernel.let(column // argument("group_columns") * argument("group_depth"))
        total, count = (
            kernel.variable(identity(kind, dtype), walk.columns.lanes),
            kernel.variable(0),
        )
        with contextlib.ExitStack() as loops:
            source, taps, depth = {0: result[0]}, [], lift(0, kernel.index)
            for number, axis in enumerate(axes.result):
                taps.append(
                    loops.enter_context(kernel.loop(*self.taps_in_reach(number, result[axis])))
                )
                source[axes.source[number]], exists = self.source(number, result[axis], taps[-1])
                if self.geometry.is_spaced:
                    loops.enter_context(kernel.when(exists))
            if not walk.is_depthwise:
                depth = loops.enter_context(kernel.loop(0, argument("group_depth")))
            position = self.at({**source, axes.channel: channel + depth})
            (left,) = operands.evaluate([maths.left], position, Lanes(walk.left, valid), {})
            position = self.weights(column, taps, depth)
            (right,) = operands.evaluate([maths.right], position, Lanes(walk.columns, valid), {})
            total.set(combine(kind, total.get(), left * right))
            count.set(count.get() + 1)
        value = total.get()
        if walk.kind == "mean":
            value /= greater(count.get(), 1).cast(dtype)
        operands.write(maths.writes, result, Lanes(walk.columns, valid), {maths.total: value})

    def compute_one(self, operands: Operands, maths: ContractionMaths, result: Position) -> None:
        walk = Walk("sum", False, Vectors(self.axes.channel), Vectors(self.axes.column))
        self.compute(operands, maths, walk, result)


class TiledRecipe(NamedTuple):
    product: ProductRecipe
    geometry: Geometry
    may_miss: bool
    """Whether some tap might miss the source."""


class TiledWindows(TiledProduct):
    """A product in which a tap that misses the source is a zero."""

    def __init__(self, recipe: TiledRecipe, gpu: GpuCapabilities, rank: int) -> None:
        super().__init__(recipe.product, gpu, rank)
        self.may_miss = recipe.may_miss

    def compute_anew(self, row: Expr, column: Expr) -> None:
        """One result, without the taps that miss."""
        raise NotImplementedError

    def finish(self, totals: list[list[Expr]]) -> None:
        """An infinity times a stand-in zero is a false NaN, so a NaN is worked out anew."""
        if not (self.may_miss and self.dtype.is_float):
            super().finish(totals)
            return
        kernel, cell = self.kernel, self.recipe.cell
        vectors = functools.reduce(operator.add, (abs(each) for row in totals for each in row))
        probe = functools.reduce(operator.add, (part(vectors, at, 1) for at in range(self.lanes)))
        with kernel.when(probe == probe):
            super().finish(totals)
        with kernel.otherwise(), kernel.loop(0, cell) as down, kernel.loop(0, cell) as across:
            row, column = self.place(self.row_axis, down), self.place(self.column_axis, across)
            with kernel.when(
                (row < self.extent(self.row_axis)) & (column < self.extent(self.column_axis))
            ):
                self.compute_anew(row, column)


class _Tiled(TiledWindows):
    def __init__(self, recipe: TiledRecipe, gpu: GpuCapabilities) -> None:
        super().__init__(recipe, gpu, rank=4)
        self.windows = Windows(self.kernel, recipe.geometry)

    def compute_anew(self, row: Expr, column: Expr) -> None:
        position, _ = self.locate(self.depth_axis, [self.corner[0], row, column, self.corner[-1]])
        self.windows.compute_one(self.operands, self.recipe.maths, position)

    def extent(self, axis: int) -> Expr:
        return self.kernel.argument(("pixels", "group_columns", "terms")[axis - 1])

    def lies_along_depth(self, vectors: Vectors) -> bool:
        return vectors.axis in (self.windows.axes.channel, self.windows.axes.depth)

    def locate(self, side: int, position: Position) -> tuple[Position, Expr | None]:
        kernel, windows, axes = self.kernel, self.windows, self.windows.axes
        group, row, column, term = position
        image, *pixel = unflatten(kernel, "pixels", row, len(axes.result) + 1)
        *taps, depth = unflatten(kernel, "terms", term, len(axes.taps) + 1)
        column += group * kernel.argument("group_columns")
        if side == self.column_axis:
            return windows.weights(column, taps, depth), None
        if side == self.depth_axis:
            indices = dict(zip(axes.result, pixel, strict=True))
            return windows.at({0: image, **indices, axes.column: column}), None
        indices = {0: image, axes.channel: depth + group * kernel.argument("group_depth")}
        valid = image >= 0
        for number, axis in enumerate(axes.source):
            indices[axis], is_inside = windows.source(number, pixel[number], taps[number])
            valid &= is_inside
        return windows.at(indices), valid


def _generate_tiled(recipe: TiledRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Tiled(recipe, gpu).generate()


class DirectRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    geometry: Geometry
    threads: int
    long: bool
    order: tuple[int, ...]
    """The result's axes, from the outermost in memory."""
    walk: Walk


def _generate_direct(recipe: DirectRecipe, gpu: GpuCapabilities) -> GroupKernel:
    kernel = group_kernel("direct_window", recipe.threads, recipe.long)
    operands, windows = Operands(kernel, gpu, recipe.patterns), Windows(kernel, recipe.geometry)
    flat = (kernel.group * recipe.threads + kernel.thread) * recipe.walk.columns.lanes
    with kernel.when(flat < kernel.argument("elements")):
        digits = unflatten(kernel, "elements", flat, len(recipe.order))
        result = windows.at(dict(zip(recipe.order, map(kernel.let, digits), strict=True)))
        windows.compute(operands, recipe.maths, recipe.walk, result)
    return kernel


class Framed(NamedTuple):
    frame: Frame
    geometry: Geometry
    finished: list[str]
    nanoseconds: float


def framed(stage: WindowProduct, setting: Setting) -> Framed:
    (names, loops), sizes, slides = loops_of(stage), Sizes.of(stage), stage.windows
    offsets = [stage.accesses[name].layout.offset for name in names]
    frame = Frame(stage.accesses, names, loops, offsets, stage.scalars, setting)
    frame.arguments |= window_arguments(stage)
    frame.widen_reach()
    reaches = [
        (count + 128) * each.stride + (taps + 128) * each.dilation + abs(each.padding)
        + size * each.spacing
        for each, size, count, taps in zip(slides, *sizes[1:4], strict=True)
    ]  # fmt: skip
    frame.reach = max(frame.reach, *reaches)
    geometry = Geometry(
        len(slides),
        any(each.spacing > 1 for each in slides),
        any(each.dilation > 1 for each in slides),
        stage.flipped,
    )
    operations = 2 * (multiply_adds(stage) + sizes.pixels * stage.shape[stage.axes.column])
    time = operations / products.OPERATIONS_PER_NANOSECOND
    return Framed(frame, geometry, finished_names(stage), time)


def multiply_adds(stage: WindowProduct) -> int:
    sizes = Sizes.of(stage)
    return sizes.pixels * sizes.groups * sizes.columns * sizes.depth * math.prod(most_taps(stage))


def seen_along(access: Access, axes: Sequence[int]) -> Access:
    return access._replace(layout=access.layout.permute(axes))


def thinned(access: Access, kept: dict[int, range]) -> Access:
    """Only some indices of some axes, which have no blocks."""
    dimensions, offset = list(access.layout.dimensions), access.layout.offset
    for axis, indices in kept.items():
        offset += indices.start * dimensions[axis].stride * bool(indices)
        dimensions[axis] = Dimension(len(indices), indices.step * dimensions[axis].stride)
    return access._replace(layout=Layout(tuple(dimensions), offset))


def written_axes(stage: WindowProduct) -> tuple[int, ...]:
    """Those of what the stage computes, in the order of a convolution's arguments."""
    axes = stage.axes
    if stage.sums_pixels:
        return axes.column, axes.depth, *axes.taps
    return 0, axes.column, *axes.result


def finishing(stage: WindowProduct, total: Expr, **read: Access) -> Fold:
    """The stage's epilogue alone, as a map over `written_axes`."""
    axes, known = written_axes(stage), {stage.maths.total: total}
    accesses = {name: seen_along(stage.accesses[name], axes) for name in finished_names(stage)}
    writes = tuple(Write(name, substitute(value, known)) for name, value in stage.maths.writes)
    label, shape = f"{stage.label}, epilogue", tuple(stage.shape[axis] for axis in axes)
    return Fold(label, shape, accesses | read, stage.scalars, FoldMaths(writes=writes))


def may_miss(stage: WindowProduct) -> bool:
    return any(
        taps > 1
        or each.padding > 0
        or each.spacing > 1
        or (count - 1) * each.stride - each.padding >= size
        for each, size, count, taps in zip(stage.windows, *Sizes.of(stage)[1:4], strict=True)
    )


def implicit_product(stage: WindowProduct, setting: Setting) -> Launch | Declined:
    sizes, axes, maths = Sizes.of(stage), stage.axes, stage.maths
    terms = math.prod(sizes.taps) * sizes.depth
    if sizes.columns < _FEWEST_COLUMNS or not terms or setting.threads < products.FEWEST_THREADS:
        return Declined(f"a group has fewer than {_FEWEST_COLUMNS} results to share a fetch")
    if 16 * math.prod(most_taps(stage)) < math.prod(sizes.taps):
        return Declined("most taps miss the source")
    frame, geometry, finished, time = framed(stage, setting)
    side, cell, slice_depth = products.tiling(
        sizes.groups, sizes.pixels, sizes.columns, maths.total.dtype, setting
    )
    share = min(4, cell, cell * slice_depth // side)

    def vectors(expression: Expr, depth: int, other: int, most: int) -> Vectors:
        names = operand_names(expression)
        distances = [
            frame.axes[axis].distance(frame.names.index(names[0])) for axis in (depth, other)
        ]
        if sizes.depth > 1 and 0 < distances[0] < (distances[1] or 2):
            return frame.vectors(depth, names, math.gcd(sizes.depth, share))
        return frame.vectors(other, names, most)

    pixels = frame.count("pixels", [sizes.batch, *sizes.result])
    frame.count("terms", [*sizes.taps, sizes.depth])
    tiles = [ceiling(each, side * cell) for each in (pixels, sizes.columns)]
    groups = frame.count("tiles", [sizes.groups, *tiles])
    product = ProductRecipe(
        maths, frame.patterns, frame.is_long(groups, pixels, terms), side, cell, slice_depth,
        vectors(maths.left, axes.channel, axes.source[-1], 1),
        vectors(maths.right, axes.depth, axes.column, math.gcd(sizes.columns, share)),
        frame.vectors(axes.column, finished, math.gcd(sizes.columns, min(4, cell))),
    )  # fmt: skip
    detail = (
        f"{sizes.groups} x ({pixels} x {terms} by {terms} x {sizes.columns}), "
        f"tiles of {side * cell} x {side * cell}, {cell} x {cell} a thread"
    )
    recipe = TiledRecipe(product, geometry, may_miss(stage))
    return Launch(
        "implicit_product", detail, _generate_tiled, recipe, frame.arguments, groups, time
    )


def result_order(stage: WindowProduct, frame: Frame) -> tuple[int, ...]:
    """The result's axes, from the outermost in memory."""

    def outermost(axis: int) -> float:
        return -frame.axes[axis].distance(0) if stage.shape[axis] > 1 else -math.inf

    return tuple(sorted((0, *stage.axes.result, stage.axes.column), key=outermost))


def direct_window(stage: WindowProduct, setting: Setting) -> Launch:
    """Neighbouring threads write neighbouring results."""
    sizes, axes, maths = Sizes.of(stage), stage.axes, stage.maths
    frame, geometry, finished, time = framed(stage, setting)
    order = result_order(stage, frame)
    is_depthwise = sizes.columns == sizes.depth == 1
    left, columns = Vectors(axes.channel), Vectors(axes.column)
    if is_depthwise and order[-1] == axes.column:
        sides = operand_names(maths.left), [*finished, *operand_names(maths.right)]
        most = min(4, frame.vectors(axes.channel, sides[0]).lanes)
        columns = frame.vectors(axes.column, sides[1], most)
        left = frame.vectors(axes.channel, sides[0], columns.lanes)
    elements = frame.count("elements", [stage.shape[axis] for axis in order])
    recipe = DirectRecipe(
        maths, frame.patterns, geometry, setting.threads,
        frame.is_long(elements, math.prod(most_taps(stage))), order,
        Walk(stage.kind, is_depthwise, left, columns),
    )  # fmt: skip
    groups = ceiling(elements, setting.threads * columns.lanes)
    detail = f"{elements} results, {columns.lanes} a thread"
    return Launch("direct_window", detail, _generate_direct, recipe, frame.arguments, groups, time)
