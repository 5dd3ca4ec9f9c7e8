"""Reductions, running totals, and searches for the largest elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from primforge.core.dtypes import BOOLEAN, S64
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.ir.expr import Expr, constant, where
from primforge.ir.stage import ReduceKind
from primforge.maths import elementary, reductions
from primforge.maths.conversions import value_type
from primforge.maths.division import quotient, truncate
from primforge.onnx import sizes
from primforge.onnx.operators.axes import distinct_axes, one_axis, replaced
from primforge.onnx.operators.elementwise import real_for
from primforge.onnx.operators.shapes import flatten
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame

_ALGORITHMS = {
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceProd": "mul",
    "ReduceSum": "sum",
}
_NORMS = {
    "ReduceL1": ("norm_lp_power_p_sum", 1),
    "ReduceL2": ("norm_lp_sum", 2),
    "ReduceSumSquare": ("norm_lp_power_p_sum", 2),
}
_STEPS_AT_ONCE = 8


def _wrapping_total(frame: Frame, algorithm: str, axes: tuple[int, ...]) -> Expr:
    indices = list(range(frame.rank))
    for number, axis in enumerate(axes):
        indices[axis] = frame.rank + number
    value = frame.read(0, indices)
    total = frame.reduce("product" if algorithm == "mul" else "sum", value)
    count = math.prod(frame.shape[frame.rank :])
    return quotient(total, frame.number(count, total.dtype)) if algorithm == "mean" else total


def reduced(walk: Walk, x: Tensor, algorithm: str, axes: Sequence[int], keepdims: int) -> Tensor:
    dtype = dtype_of(x)
    if not axes:
        return x
    if dtype.is_float or algorithm in ("max", "min"):
        return walk.graph.reduction(x, algorithm, tuple(axes), keepdims=bool(keepdims))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if sizes.is_short(x) and x.ndim == 1 and algorithm == "mul":
        total = np.prod(x, dtype=x.dtype, keepdims=True)
    else:
        over = [x.shape[axis] for axis in axes]
        total = walk.formula(_wrapping_total, [x], shape, dtype, algorithm, tuple(axes), over=over)
    kept = [size for axis, size in enumerate(shape) if keepdims or axis not in axes]
    return walk.reshape(total, kept)


def _axes(walk: Walk, x: Tensor, axes: Tensor, may_be_none: int) -> list[int]:
    given = [] if axes is None or np.shape(axes) == (0,) else walk.integers(axes)
    return distinct_axes(given if given or may_be_none else range(len(x.shape)), len(x.shape))


@operator(*_ALGORITHMS)
def reduce(
    walk: Walk, x: Tensor, axes: Tensor = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    named = _axes(walk, x, axes, noop_with_empty_axes)
    if dtype_of(x) is BOOLEAN and 0 in [x.shape[axis] for axis in named]:
        shape = [1 if at in named else size for at, size in enumerate(x.shape)]
        shape = [size for at, size in enumerate(shape) if keepdims or at not in named]
        return walk.expand(np.array(walk.node.kind == "ReduceMin"), shape)
    return reduced(walk, x, _ALGORITHMS[walk.node.kind], named, keepdims)


@operator(*_NORMS)
def reduce_norm(
    walk: Walk, x: Tensor, axes: Tensor = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    named, (algorithm, p) = _axes(walk, x, axes, noop_with_empty_axes), _NORMS[walk.node.kind]
    if dtype_of(x).is_float:
        return walk.graph.reduction(x, algorithm, tuple(named), keepdims=bool(keepdims), p=p)
    if algorithm == "norm_lp_sum":
        root = walk.graph.reduction(
            x, algorithm, tuple(named), keepdims=bool(keepdims), dtype="f64"
        )
        return walk.map("truncate", truncate, root, dtype=dtype_of(x))
    terms = walk.map(("magnitude", p), lambda x: abs(x) if p == 1 else x * x, x)
    return reduced(walk, terms, "sum", named, keepdims)


def _finite_or_zero(x: Expr) -> Expr:
    return where(abs(x) < math.inf, x, 0)


@operator("ReduceLogSum", "ReduceLogSumExp", limits="Floats only.")
def reduce_logarithm(
    walk: Walk, x: Tensor, axes: Tensor = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    if not dtype_of(x).is_float:
        raise Unsupported("the logarithm of integers is not supported. Cast them to a float.")
    named, graph = tuple(_axes(walk, x, axes, noop_with_empty_axes)), walk.graph
    real, dtype = real_for(x), dtype_of(x).name
    if walk.node.kind == "ReduceLogSum":
        total = graph.reduction(x, "sum", named, keepdims=bool(keepdims), dtype=real.name)
        return graph.eltwise(total, "log", dtype=dtype)
    top = walk.map("finite or zero", _finite_or_zero, reduced(walk, x, "max", named, 1))
    powers = walk.map("exp of difference", lambda x, y: elementary.exp(x - y), x, top, dtype=real)
    total = graph.eltwise(reduced(walk, powers, "sum", named, keepdims), "log")
    return graph.binary(total, walk.reshape(top, total.shape), "add", dtype=dtype)


def is_same(first: Expr, second: Expr) -> Expr:
    same = first == second
    return same | ((first != first) & (second != second)) if first.dtype.is_float else same


def _find_extreme(frame: Frame, axis: int, kind: ReduceKind, last: int) -> Expr:
    value = frame.along(0, axis, frame.rank)
    is_extreme, place = is_same(value, frame.reduce(kind, value)), frame.position(frame.rank)
    if last:
        return frame.reduce("max", where(is_extreme, place, 0))
    return frame.reduce("min", where(is_extreme, place, S64.highest))


def _extreme_place(walk: Walk, x: Tensor, axis: int, kind: ReduceKind, last: int = 0) -> Tensor:
    if x.shape[axis] == 0:
        raise InvalidArgument(f"axis {axis} of the input is empty, so it has no {kind}.")
    shape, over = replaced(x.shape, axis, 1), [x.shape[axis]]
    return walk.formula(_find_extreme, [x], shape, S64, axis, kind, last, over=over)


@operator("ArgMax", "ArgMin")
def extreme_place(
    walk: Walk, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    axis = one_axis(axis, len(x.shape))
    kind: ReduceKind = "max" if walk.node.kind == "ArgMax" else "min"
    place = _extreme_place(walk, x, axis, kind, select_last_index)
    return place if keepdims else walk.reshape(place, replaced(x.shape, axis))


def _mark(frame: Frame, axis: int) -> Expr:
    return frame.read(0, range(frame.rank)) == frame.position(axis)


def _log_of_total(frame: Frame, axis: int) -> Expr:
    """The largest term is 1. Adding it last keeps the digits of a log-probability near 0."""
    shifted = frame.along(0, axis, frame.rank) - frame.read(1, range(frame.rank))
    rest = frame.reduce("sum", where(shifted == 0, 0, elementary.exp_nonpositive(shifted)))
    ties = frame.reduce("sum", where(shifted == 0, constant(1, rest.dtype), 0))
    return elementary.log1p(rest + (ties - 1))


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(walk: Walk, x: Tensor, *, axis: int) -> Tensor:
    rows, axis, kind = x, one_axis(axis, len(x.shape)), walk.node.kind
    if walk.version < 13 and axis < len(x.shape) - 1:
        rows, axis = flatten(walk, x, axis=axis), 1
    if kind == "Hardmax":
        place = _extreme_place(walk, rows, axis, "max")
        result = walk.formula(_mark, [place], rows.shape, dtype_of(x), axis)
    elif kind == "LogSoftmax":
        top, over = reduced(walk, rows, "max", [axis], 1), [rows.shape[axis]]
        total = walk.formula(_log_of_total, [rows, top], top.shape, real_for(x), axis, over=over)
        result = walk.map("log softmax", lambda x, top, total: x - top - total, rows, top, total)
    else:
        result = walk.graph.softmax(rows, axis)
    return walk.reshape(result, x.shape)


def _scan(frame: Frame, axis: int, kind: ReduceKind, first: int, step: int) -> Expr:
    """The total of a few elements that lie `step` apart, from `first` before each one backward."""
    total = None
    for number in reversed(range(_STEPS_AT_ONCE)):
        index = frame.position(axis) - frame.number(first + number * step)
        value = frame.along(0, axis, index, index >= 0)
        value = where(index >= 0, value, reductions.identity(kind, value.dtype))
        total = value if total is None else reductions.combine(kind, total, value)
    assert total is not None
    return total


def running(walk: Walk, x: Tensor, axis: int, kind: ReduceKind, exclusive: int = 0) -> Tensor:
    """Each pass makes every total eight times as long, so that no element waits for another."""
    dtype, step = dtype_of(x), 1
    while step == 1 or step < x.shape[axis]:
        is_last, first = step * _STEPS_AT_ONCE >= x.shape[axis], exclusive * (step == 1)
        held = dtype if is_last else value_type(dtype)
        x = walk.formula(_scan, [x], x.shape, held, axis, kind, first, step)
        step *= _STEPS_AT_ONCE
    return x


@operator("CumSum", "CumProd")
def cumulate(walk: Walk, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    along = one_axis(walk.integer(axis), len(x.shape))
    kind: ReduceKind = "sum" if walk.node.kind == "CumSum" else "product"
    order = {along: slice(None, None, -1 if reverse else 1)}
    return walk.slice(running(walk, walk.slice(x, order), along, kind, int(bool(exclusive))), order)
