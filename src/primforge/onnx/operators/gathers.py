"""Operators that read at computed indices. An index out of range reads nothing, and is reported."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from primforge.core.checks import choice
from primforge.core.dtypes import BOOLEAN, S64
from primforge.graph import formulas
from primforge.graph.formulas import all_of, from_either_end
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.maths.conversions import convert
from primforge.maths.division import modulo, truncate
from primforge.onnx.operators.axes import distinct_axes, one_axis, replaced
from primforge.onnx.operators.casts import converted
from primforge.onnx.operators.elementwise import number
from primforge.onnx.operators.reductions import running
from primforge.onnx.operators.shapes import unstacked
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame, Index


@operator("Gather")
def gather(walk: Walk, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = one_axis(axis, len(data.shape))
    size, shape = data.shape[axis], replaced(data.shape, axis, *indices.shape)
    walk.check_indices(indices, range(-size, size))
    if isinstance(indices, np.ndarray) and indices.size == 1:
        first = int(indices.item()) % size
        return walk.reshape(walk.slice(data, {axis: slice(first, first + 1)}), shape)
    return walk.formula(formulas.gather, [data, indices], shape, dtype_of(data), axis)


def corner(walk: Walk, data: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The part of `data` that indices of this shape lie over. It has all of `axis`."""
    others = [each for each in range(len(shape)) if each != axis]
    if len(shape) != len(data.shape) or any(shape[at] > data.shape[at] for at in others):
        raise ValueError("the indices reach past the data along another axis")
    return walk.slice(data, {each: slice(shape[each]) for each in others})


@operator("GatherElements")
def gather_elements(walk: Walk, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = one_axis(axis, len(data.shape))
    walk.check_indices(indices, range(-data.shape[axis], data.shape[axis]))
    sources = [corner(walk, data, indices.shape, axis), indices]
    return walk.formula(formulas.gather_elements, sources, indices.shape, dtype_of(data), axis)


def coordinates(walk: Walk, indices: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """A checked tensor for each entry of the tuples that lie along the last axis."""
    parts = unstacked(walk, indices, len(indices.shape) - 1)
    for part, size in zip(parts, sizes[: len(parts)], strict=True):
        walk.check_indices(part, range(-size, size))
    return parts


@operator("GatherND")
def gather_slices(walk: Walk, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < len(indices.shape) or indices.shape[-1] == 0:
        raise ValueError(f"the indices must be tuples, after {batch_dims} axes of the batch")
    parts = coordinates(walk, indices, data.shape[batch_dims:])
    shape = (*indices.shape[:-1], *data.shape[batch_dims + len(parts) :])
    sources = [data, *parts]
    return walk.formula(
        formulas.gather_slices, sources, shape, dtype_of(data), batch_dims, len(parts)
    )


def _pad(frame: Frame, mode: str, befores: tuple[int, ...]) -> Expr:
    indices: list[Index] = list(range(frame.rank))
    inside = []
    for axis, (before, size) in enumerate(zip(befores, frame.shape_of(0), strict=True)):
        if size == frame.shape[axis]:
            continue
        index = frame.position(axis) - frame.number(before)
        if mode == "constant":
            inside.append((index >= 0) & (index < frame.number(size)))
        elif mode == "edge":
            index = lesser(greater(index, 0), frame.number(size - 1))
        elif mode == "wrap":
            index = modulo(index, frame.number(size))
        else:
            period = frame.number(max(2 * size - 2, 1))
            index = lesser(abs(index) % period, period - abs(index) % period)
        indices[axis] = index
    if mode != "constant":
        return frame.read(0, indices)
    return where(all_of(inside), frame.read(0, indices, all_of(inside)), frame.read(1, []))


@operator("Pad", since=2)
def pad(
    walk: Walk, x: Tensor, pads: Tensor, value: Tensor = None, axes: Tensor = None, *, mode: str
) -> Tensor:
    choice(mode, "mode", ("constant", "edge", "reflect", "wrap"))
    rank, widths = len(x.shape), walk.integers(pads)
    named = range(rank) if axes is None else distinct_axes(walk.integers(axes), rank)
    befores, shape, kept = [0] * rank, list(x.shape), {}
    for axis, before, after in zip(named, widths[: len(named)], widths[len(named) :], strict=True):
        kept[axis] = slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        befores[axis], shape[axis] = max(before, 0), x.shape[axis] + before + after
    inner = walk.slice(x, kept)
    if inner.shape == tuple(shape):
        return inner
    if mode != "constant" and 0 in inner.shape and 0 not in shape:
        raise ValueError("nothing is left to repeat")
    if value is None or isinstance(value, float):
        value = number(value or 0, dtype_of(x))
    sources = [inner, walk.reshape(value, ())] if mode == "constant" else [inner]
    return walk.formula(_pad, sources, shape, dtype_of(x), mode, tuple(befores))


def _one_hot(frame: Frame, axis: int) -> Expr:
    index = frame.read(0, replaced(range(frame.rank), axis))
    index = convert(truncate(index) if index.dtype.is_float else index, S64)
    place, _ = from_either_end(frame, index, frame.shape[axis])
    return where(place == frame.position(axis), frame.read(2, []), frame.read(1, []))


@operator("OneHot")
def one_hot(walk: Walk, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    axis, (off, on) = one_axis(axis, len(indices.shape) + 1), unstacked(walk, values, 0)
    shape = (*indices.shape[:axis], walk.integer(depth), *indices.shape[axis:])
    return walk.formula(_one_hot, [indices, off, on], shape, dtype_of(values), axis)


def _reverse_sequence(frame: Frame, batch: int, time: int) -> Expr:
    step, steps = frame.position(time), frame.number(frame.shape[time])
    length = lesser(frame.read(1, [batch]), steps)
    return frame.along(0, time, where(step < length, length - 1 - step, step))


@operator("ReverseSequence")
def reverse_sequence(
    walk: Walk, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int
) -> Tensor:
    batch, time = distinct_axes([batch_axis, time_axis], len(x.shape))
    walk.check_indices(lengths, range(x.shape[time] + 1))
    return walk.formula(_reverse_sequence, [x, lengths], x.shape, dtype_of(x), batch, time)


def _find_count(frame: Frame) -> Expr:
    """By bisection, the first place at which a rising count passes each position."""
    (size,), place = frame.shape_of(0), constant(0, S64)
    for bit in reversed(range(size.bit_length())):
        further = lesser(place + (1 << bit), frame.number(size - 1))
        is_short = frame.read(0, [greater(further - 1, 0)]) <= frame.position(0)
        place = where(is_short, further, place)
    return place


def _true_places(walk: Walk, x: Tensor) -> Tensor:
    flags = converted(walk, walk.reshape(x, [math.prod(x.shape)]), BOOLEAN)
    counts = running(walk, converted(walk, flags, S64), 0, "sum")
    total = sum(walk.integers(walk.slice(counts, {0: slice(-1, None)}))) if flags.shape[0] else 0
    return walk.formula(_find_count, [counts], [total], S64)


_RECOMPILES = "Each new count of true elements builds the graph again."


def _unravel(frame: Frame, shape: tuple[int, ...]) -> Expr:
    rest, result = frame.read(0, [1]), constant(0, S64)
    for axis in reversed(range(len(shape))):
        size = frame.number(max(shape[axis], 1))
        rest, result = rest // size, where(frame.position(0) == axis, rest % size, result)
    return result


@operator("NonZero", limits=_RECOMPILES)
def non_zero(walk: Walk, x: Tensor) -> Tensor:
    places = _true_places(walk, x)
    return walk.formula(_unravel, [places], (len(x.shape), *places.shape), S64, tuple(x.shape))


@operator("Compress", limits=_RECOMPILES)
def compress(walk: Walk, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    data = walk.reshape(x, [math.prod(x.shape)]) if axis is None else x
    return gather(walk, data, _true_places(walk, condition), axis=axis or 0)
