"""Operators that write at computed indices.

A kernel's task writes only its own part of a result, so each element looks for the updates that are
meant for it. That needs no atomics and keeps their order, but takes time for every pair of the two.
"""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence

from primforge.core.checks import choice
from primforge.core.dtypes import S64, U64
from primforge.core.errors import Unsupported
from primforge.graph.formulas import from_either_end
from primforge.ir.expr import Expr, constant, where
from primforge.ir.stage import ReduceKind
from primforge.maths.division import modulo, quotient
from primforge.maths.elementary import maximum, minimum
from primforge.maths.reductions import identity
from primforge.onnx.operators.axes import one_axis, replaced
from primforge.onnx.operators.elementwise import number
from primforge.onnx.operators.gathers import coordinates, corner, pad
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame

_REDUCTIONS: dict[str, tuple[ReduceKind, Callable[[Expr, Expr], Expr]]] = {
    "add": ("sum", python.add),
    "mul": ("product", python.mul),
    "max": ("max", maximum),
    "min": ("min", minimum),
}
_QUADRATIC = "Time grows as the number of places times the number of updates."


def _is_meant(frame: Frame, indices: int, axis: int) -> Expr:
    index = frame.along(indices, axis, frame.rank)
    return from_either_end(frame, index, frame.shape[axis])[0] == frame.position(axis)


def _find_last_update(frame: Frame, axis: int) -> Expr:
    return frame.reduce("max", where(_is_meant(frame, 0, axis), frame.position(frame.rank), -1))


def _take_update(frame: Frame, axis: int) -> Expr:
    last = frame.read(1, range(frame.rank))
    return where(last >= 0, frame.along(2, axis, last, last >= 0), frame.read(0, range(frame.rank)))


def _combine_updates(frame: Frame, axis: int, reduction: str) -> Expr:
    (kind, combine), update = _REDUCTIONS[reduction], frame.along(2, axis, frame.rank)
    total = frame.reduce(
        kind, where(_is_meant(frame, 1, axis), update, identity(kind, update.dtype))
    )
    return combine(frame.read(0, range(frame.rank)), total)


def _average_updates(frame: Frame, axis: int) -> Expr:
    own, update = frame.read(0, range(frame.rank)), frame.along(2, axis, frame.rank)
    wide = own.dtype if own.dtype.is_float or own.dtype is U64 else S64
    is_meant = _is_meant(frame, 1, axis)
    total = frame.reduce("sum", where(is_meant, update.cast(wide), 0)) + own.cast(wide)
    count = frame.reduce("sum", where(is_meant, constant(1, wide), 0)) + 1
    return total / count if wide.is_float else quotient(total - modulo(total, count), count)


def _scattered(
    walk: Walk, data: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    """The indices and the updates broadcast to the data's shape on every other axis."""
    over, dtype = [indices.shape[axis]], dtype_of(data)
    sources = [data, indices, updates]
    if choice(reduction, "reduction", ("none", "mean", *_REDUCTIONS)) == "mean":
        return walk.formula(_average_updates, sources, data.shape, dtype, axis, over=over)
    if reduction != "none":
        return walk.formula(
            _combine_updates, sources, data.shape, dtype, axis, reduction, over=over
        )
    shape = replaced(indices.shape, axis, data.shape[axis])
    last = walk.formula(_find_last_update, [indices], shape, S64, axis, over=over)
    return walk.formula(_take_update, [data, last, updates], data.shape, dtype, axis)


@operator("ScatterElements", "Scatter", limits=_QUADRATIC)
def scatter_elements(
    walk: Walk,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int,
    reduction: str = "none",
) -> Tensor:
    axis = one_axis(axis, len(data.shape))
    size = data.shape[axis]
    if indices.shape != updates.shape:
        raise ValueError("the indices and the updates differ in shape")
    walk.check_indices(indices, range(-size, size))
    part = corner(walk, data, indices.shape, axis)
    if part.shape != data.shape:
        widths = [0] * len(data.shape) + list(map(python.sub, data.shape, part.shape))
        indices = pad(walk, indices, widths, number(size, dtype_of(indices)), mode="constant")
        updates = pad(walk, updates, widths, mode="constant")
    return _scattered(walk, data, indices, updates, axis, reduction)


def _ravel(frame: Frame, sizes: tuple[int, ...]) -> Expr:
    row = constant(0, S64)
    for source, size in enumerate(sizes):
        place, _ = from_either_end(frame, frame.read(source, range(frame.rank)), size)
        row = row * frame.number(size) + place
    return row


@operator("ScatterND", limits=_QUADRATIC)
def scatter_slices(
    walk: Walk, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    parts, outer = coordinates(walk, indices, data.shape), indices.shape[:-1]
    sizes, inner = data.shape[: len(parts)], data.shape[len(parts) :]
    if updates.shape != (*outer, *inner):
        raise ValueError(f"the updates must have the shape {(*outer, *inner)}")
    count, width = math.prod(outer), math.prod(inner)
    rows = walk.reshape(walk.formula(_ravel, parts, outer, S64, sizes), (count, 1))
    matrix, changes = walk.reshape(data, (math.prod(sizes), width)), (count, width)
    result = _scattered(walk, matrix, rows, walk.reshape(updates, changes), 0, reduction)
    return walk.reshape(result, data.shape)


@operator("MaxUnpool", limits=_QUADRATIC)
def unpool(
    walk: Walk,
    x: Tensor,
    places: Tensor,
    output_shape: Tensor = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    steps = zip(x.shape[2:], kernel_shape, strides or [1] * rank, strict=True)
    spatial = [
        (count - 1) * stride + taps - sum(pads[axis::rank])
        for axis, (count, taps, stride) in enumerate(steps)
    ]
    shape = [*x.shape[:2], *spatial]
    if output_shape is not None and walk.integers(output_shape) != shape:
        raise Unsupported(
            f"output_shape is not {shape}, and runtimes disagree on what the indices then mean. "
            "Leave it out, and pad the result."
        )
    zeros = walk.expand(number(0, dtype_of(x)), [math.prod(shape)])
    places, x = (walk.reshape(each, [math.prod(x.shape)]) for each in (places, x))
    return walk.reshape(scatter_elements(walk, zeros, places, x, axis=0), shape)


def _update_cache(frame: Frame, axis: int, is_circular: bool) -> Expr:
    step = frame.position(axis) - frame.read(2, [0])
    step = modulo(step, frame.number(frame.shape[axis])) if is_circular else step
    is_new = (step >= 0) & (step < frame.number(frame.shape_of(1)[axis]))
    return where(is_new, frame.along(1, axis, step, is_new), frame.read(0, range(frame.rank)))


@operator("TensorScatter", limits="It copies the whole cache.")
def update_cache(
    walk: Walk, cache: Tensor, update: Tensor, starts: Tensor = None, *, axis: int, mode: str
) -> Tensor:
    axis = one_axis(axis, len(cache.shape))
    is_circular = choice(mode, "mode", ("linear", "circular")) == "circular"
    starts = walk.reshape(number(0, S64), [1]) if starts is None else starts
    if not is_circular:
        walk.check_indices(starts, range(cache.shape[axis] - update.shape[axis] + 1))
    sources = [cache, update, starts]
    return walk.formula(_update_cache, sources, cache.shape, dtype_of(cache), axis, is_circular)
