"""Operators that read an image at places that a grid gives, or fold patches back into one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.checks import choice
from primforge.core.dtypes import BOOLEAN, S64
from primforge.core.errors import Unsupported
from primforge.graph.formulas import all_of
from primforge.ir.expr import Expr, constant, floor, greater, lesser, round_even, where
from primforge.maths.conversions import convert
from primforge.onnx.operators.resizing import cubic_weight
from primforge.onnx.operators.windows import Sizes
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_MOST_TAPS = 64


def _held_inside(place: Expr, size: Expr, padding: str, is_aligned: int) -> Expr:
    if padding == "reflection":
        low, span = (0, size - 1) if is_aligned else (-0.5, size)
        turns = (place - low) / (2 * span)
        place = abs(place - low - round_even(turns) * 2 * span) + low
    return place if padding == "zeros" else lesser(greater(place, 0), size - 1)


def _sample(frame: Frame, mode: str, padding: str, is_aligned: int) -> Expr:
    sizes, taps = frame.shape_of(0)[2:], []
    for axis, count in enumerate(sizes):
        unit = frame.read(1, [0, *range(2, frame.rank), constant(len(sizes) - 1 - axis, S64)])
        size = frame.number(count, unit.dtype)
        place = (unit + 1) / 2 * (size - 1) if is_aligned else ((unit + 1) * size - 1) / 2
        place = place if mode == "cubic" else _held_inside(place, size, padding, is_aligned)
        first, along = round_even(place) if mode == "nearest" else floor(place), []
        for step in _TAPS[mode]:
            distance = abs(first + step - place)
            weight = cubic_weight(distance, -0.75) if mode == "cubic" else 1 - distance
            tap = _held_inside(first + step, size, padding, is_aligned)
            index = convert(tap, S64)
            is_inside = (index >= 0) & (index < frame.number(count)) & (tap == tap)
            along.append((index, is_inside, weight))
        taps.append(along)

    def sampled(indices: list[Expr], valid: Expr) -> Expr:
        if len(indices) == len(sizes):
            return frame.read(0, [0, 1, *indices], valid)
        terms = []
        for index, is_inside, weight in taps[len(indices)]:
            value = sampled([*indices, index], valid & is_inside)
            terms.append(value if mode == "nearest" else value * weight.cast(value.dtype))
        return sum(terms[1:], terms[0])

    return sampled([], constant(1, BOOLEAN))


@operator("GridSample", limits="Integers only with the nearest element.")
def grid_sample(
    walk: Walk, x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    mode, rank = choice(mode.removeprefix("bi"), "mode", _TAPS), len(x.shape) - 2
    choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    if (grid.shape[0], grid.shape[-1], len(grid.shape)) != (x.shape[0], rank, rank + 2):
        raise ValueError(f"the grid must be (batch, {rank} sizes, {rank})")
    if len(_TAPS[mode]) ** rank > _MOST_TAPS or not (dtype_of(x).is_float or mode == "nearest"):
        raise Unsupported(f"only floats are interpolated, from up to {_MOST_TAPS} neighbours.")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    return walk.formula(_sample, [x, grid], shape, dtype_of(x), mode, padding_mode, align_corners)


def _fold_patches(frame: Frame, windows: tuple[tuple[int, int, int, int], ...]) -> Expr:
    """The source is (batch, channels, *taps, *windows)."""
    places, fits = [], []
    for axis, numbers in enumerate(windows):
        stride, dilation, before, count = map(frame.number, numbers)
        start = frame.position(2 + axis) + before - frame.position(frame.rank + axis) * dilation
        places.append(start // stride)
        fits.append((start >= 0) & (start % stride == 0) & (start // stride < count))
    value = frame.read(0, [0, 1, *range(frame.rank, len(frame.shape)), *places], all_of(fits))
    return frame.reduce("sum", where(all_of(fits), value, 0))


@operator("Col2Im")
def fold_patches(
    walk: Walk,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sizes = None,
    pads: Sequence[int] = (),
    strides: Sizes = None,
) -> Tensor:
    image, block, windows = walk.integers(image_shape), walk.integers(block_shape), []
    rank, ones = len(image), [1] * len(image)
    for axis, numbers in enumerate(
        zip(image, block, strides or ones, dilations or ones, strict=True)
    ):
        (size, taps, stride, dilation), (before, after) = numbers, pads[axis::rank] or (0, 0)
        if min(taps, stride, dilation) < 1:
            raise ValueError("blocks, strides and dilations must be above 0")
        count = (size + before + after - (taps - 1) * dilation - 1) // stride + 1
        windows.append((stride, dilation, before, count))
    outer = (x.shape[0], x.shape[1] // math.prod(block))
    apart = walk.reshape(x, (*outer, *block, *(each[-1] for each in windows)))
    shape = (*outer, *image)
    return walk.formula(_fold_patches, [apart], shape, dtype_of(x), tuple(windows), over=block)
