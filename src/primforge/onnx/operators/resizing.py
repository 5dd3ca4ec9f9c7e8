"""`Resize`, one axis at a time, through tables of places and weights that are folded once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from primforge.core.checks import choice
from primforge.core.dtypes import BOOLEAN, F64, S64
from primforge.ir.expr import Expr, constant, floor, greater, lesser, where
from primforge.maths.conversions import convert
from primforge.onnx.operators.axes import distinct_axes, replaced
from primforge.onnx.operators.elementwise import number, real_for, select
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame, Index

_COORDINATES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_MOST_UNROLLED = 4
_PRIMITIVE = {
    ("linear", "align_corners", ""): "align_corners",
    ("linear", "asymmetric", ""): "asymmetric",
    ("linear", "half_pixel", ""): "half_pixel",
    ("nearest", "asymmetric", "floor"): "asymmetric",
}
"""What `pf.resampling` does in one pass, by the mode, the coordinates and the rounding."""


class _Line(NamedTuple):
    """Result o lies at (o + shift) * times / over + start in a source of `size`."""

    size: int
    shift: float = 0
    times: float = 0
    over: float = 1
    start: float = 0

    @staticmethod
    def of(coordinates: str, size: int, count: int, scale: float, roi: Sequence[float]) -> _Line:
        if coordinates == "asymmetric":
            return _Line(size, times=1, over=scale)
        if coordinates in ("align_corners", "tf_crop_and_resize"):
            first, last = (each * (size - 1) for each in roi)
            if count == 1:
                return _Line(
                    size, start=0 if coordinates == "align_corners" else (first + last) / 2
                )
            return _Line(size, times=last - first, over=count - 1, start=first)
        if coordinates == "pytorch_half_pixel" and count == 1:
            return _Line(size)
        centring = (size - count / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
        return _Line(size, 0.5, 1, scale, centring - 0.5)

    def place(self, frame: Frame) -> Expr:
        _, shift, times, over, start = (frame.number(each, F64) for each in self)
        return (frame.position(0).cast(F64) + shift) * times / over + start

    def clamped(self, frame: Frame, place: Expr) -> Expr:
        return lesser(greater(convert(place, S64), 0), frame.number(self.size - 1))


def cubic_weight(x: Expr, a: Expr | float) -> Expr:
    """Keys' filter, at a distance."""
    outer = where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0)
    return where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, outer)


class _Filter(NamedTuple):
    mode: str
    squeeze: float
    """Below 1 it widens the filter, against aliasing."""
    cubic: float
    excludes_outside: bool

    @property
    def taps(self) -> int:
        return 2 * math.ceil(_RADII[self.mode] / self.squeeze)

    def tap(self, frame: Frame, line: _Line, axis: int) -> Expr:
        step = frame.position(axis) - frame.number(self.taps // 2 - 1)
        return floor(line.place(frame)) + step.cast(F64)

    def weight(self, frame: Frame, line: _Line, axis: int) -> Expr:
        tap, a = self.tap(frame, line, axis), frame.number(self.cubic, F64)
        x = abs(tap - line.place(frame)) * frame.number(self.squeeze, F64)
        weight = cubic_weight(x, a) if self.mode == "cubic" else greater(1 - x, 0)
        is_inside = (tap >= 0) & (tap < frame.number(line.size, F64))
        return where(is_inside, weight, 0) if self.excludes_outside else weight


def _nearest_places(frame: Frame, line: _Line, rounding: str) -> Expr:
    place = line.place(frame)
    nudge = 0.5 if rounding.startswith("round") else 0
    is_down = rounding in ("floor", "round_prefer_ceil")
    return line.clamped(frame, floor(place + nudge) if is_down else -floor(nudge - place))


def _tap_places(frame: Frame, line: _Line, shape: _Filter) -> Expr:
    return line.clamped(frame, shape.tap(frame, line, 1))


def _tap_weights(frame: Frame, line: _Line, shape: _Filter) -> Expr:
    return shape.weight(frame, line, 1)


def _lies_outside(frame: Frame, line: _Line) -> Expr:
    place = line.place(frame)
    return (place < 0) | (place > frame.number(line.size - 1, F64))


def _resize_nearest(frame: Frame, axis: int) -> Expr:
    return frame.along(0, axis, frame.read(1, [axis]))


def _interpolate(frame: Frame, axis: int) -> Expr:
    def term(tap: Index) -> Expr:
        value, weight = frame.along(0, axis, frame.read(1, [axis, tap])), frame.read(2, [axis, tap])
        return where(weight == 0, 0, convert(value, weight.dtype) * weight)

    if len(frame.shape) > frame.rank:
        return frame.reduce("sum", term(frame.rank))
    first, *rest = (term(constant(tap, S64)) for tap in range(frame.shape_of(1)[1]))
    return sum(rest, first)


def _interpolated(walk: Walk, x: Tensor, axis: int, count: int, line: _Line, by: _Filter) -> Tensor:
    real, table = real_for(x), (count, by.taps)
    places = walk.formula(_tap_places, [], table, S64, line, by)
    weights = walk.formula(_tap_weights, [], table, F64, line, by)
    total = walk.graph.reduction(weights, "sum", 1, keepdims=True)
    sources = [x, places, walk.graph.binary(weights, total, "div", dtype=real.name)]
    over = [by.taps] if by.taps > _MOST_UNROLLED else []
    return walk.formula(
        _interpolate, sources, replaced(x.shape, axis, count), real, axis, over=over
    )


def _extents(
    lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[tuple[int, float]]:
    """Each axis's new size, and its scale."""
    if bool(scales) == bool(sizes) or min([*scales, 1]) <= 0:
        raise ValueError("it needs either sizes, or scales above 0")
    if scales:
        return [(int(length * each), each) for length, each in zip(lengths, scales, strict=True)]
    ratios = [size / max(length, 1) for length, size in zip(lengths, sizes, strict=True)]
    policies = ("stretch", "not_larger", "not_smaller")
    if choice(policy, "keep_aspect_ratio_policy", policies) == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * length + 0.5), scale) for length in lengths]


def _listed(walk: Walk, value: Tensor) -> list[Any]:
    return [] if value is None or 0 in value.shape else list(walk.known(value).tolist())


@operator("Resize", since=11)
def resize(
    walk: Walk,
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    mode: str,
    nearest_mode: str,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    coordinates, rank, dtype = coordinate_transformation_mode, len(x.shape), dtype_of(x)
    choice(coordinates, "coordinate_transformation_mode", _COORDINATES)
    choice(nearest_mode, "nearest_mode", _ROUNDINGS)
    choice(mode, "mode", _RADII)
    is_cropped = coordinates == "tf_crop_and_resize"
    named = distinct_axes(range(rank) if axes is None else axes, rank)
    factors, counts = _listed(walk, scales), _listed(walk, sizes)
    box = _listed(walk, roi if is_cropped else None)
    box = box or [0] * len(named) + [1] * len(named)
    extents = _extents([x.shape[at] for at in named], factors, counts, keep_aspect_ratio_policy)
    shape = list(x.shape)
    for axis, (count, _) in zip(named, extents, strict=True):
        shape[axis] = count
    if 0 in shape:
        return walk.expand(number(0, dtype), shape)
    if 0 in x.shape:
        raise ValueError("an empty image has no value to give the result")
    is_plain = not (antialias or exclude_outside or is_cropped) and 3 <= rank <= 5
    is_plain &= tuple(shape[:2]) == x.shape[:2] and dtype.is_float
    is_plain &= all(x.shape[at] * it[1] == it[0] for at, it in zip(named, extents, strict=True))
    if is_plain and (
        own := _PRIMITIVE.get((mode, coordinates, nearest_mode * (mode == "nearest")))
    ):
        return walk.graph.resampling(x, mode, tuple(shape[2:]), coordinates=own)
    outsides = []
    for at, (axis, (count, scale)) in enumerate(zip(named, extents, strict=True)):
        ends = box[at :: len(named)]
        if (count, scale, ends) == (x.shape[axis], 1, [0, 1]):
            continue
        line = _Line.of(coordinates, x.shape[axis], count, scale, ends)
        if mode == "nearest":
            sources = [x, walk.formula(_nearest_places, [], [count], S64, line, nearest_mode)]
            x = walk.formula(_resize_nearest, sources, replaced(x.shape, axis, count), dtype, axis)
        else:
            by = _Filter(
                mode, min(scale, 1) if antialias else 1, cubic_coeff_a, exclude_outside != 0
            )
            x = _interpolated(walk, x, axis, count, line, by)
        if is_cropped:
            outside = walk.formula(_lies_outside, [], [count], BOOLEAN, line)
            outsides.append(walk.reshape(outside, replaced([1] * rank, axis, count)))
    for outside in outsides:
        x = select(walk, outside, number(extrapolation_value, dtype_of(x)), x)
    return x if dtype_of(x) is dtype else walk.graph.reorder(x, dtype=dtype.name)
