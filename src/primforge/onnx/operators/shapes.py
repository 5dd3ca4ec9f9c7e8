"""Operators that read or change a shape, make constants, or cut and join tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.core.checks import choice
from primforge.core.dtypes import F32, S64
from primforge.core.errors import InvalidArgument
from primforge.ir.expr import Expr, where
from primforge.onnx.operators.axes import distinct_axes, one_axis, replaced
from primforge.onnx.operators.elementwise import number
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of, element_type
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame


@operator("Identity")
def identity(walk: Walk, x: Any) -> Any:
    return x


@operator("Constant", limits="Not sparse.")
def constant(
    walk: Walk,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    (given,) = (
        each
        for each in (value, value_float, value_floats, value_int, value_ints)
        if each is not None
    )
    if value is not None:
        return walk.held(value)
    is_integer = value_float is None and value_floats is None
    return np.array(given, np.int64 if is_integer else np.float32)


@operator("ConstantOfShape")
def constant_of_shape(walk: Walk, shape: Tensor, *, value: Any = None) -> Tensor:
    element = number(0, F32) if value is None else walk.reshape(walk.held(value), ())
    return walk.expand(element, walk.integers(shape))


@operator("Shape")
def shape_of(walk: Walk, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(walk: Walk, x: Tensor) -> Tensor:
    return np.array(math.prod(x.shape), np.int64)


@operator("Reshape", since=5)
def reshape(walk: Walk, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    given, count = walk.integers(shape), math.prod(x.shape)
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(given)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise InvalidArgument(
            f"a tensor of shape {x.shape} cannot take the shape {given}: both must have as many "
            "elements. Check the feeds' sizes against those that the model was exported with."
        )
    return walk.reshape(x, sizes)


@operator("Flatten")
def flatten(walk: Walk, x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == len(x.shape) else one_axis(axis, len(x.shape))
    return walk.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(walk: Walk, x: Tensor, axes: Tensor = None) -> Tensor:
    if axes is None:
        return walk.reshape(x, [size for size in x.shape if size != 1])
    dropped = distinct_axes(walk.integers(axes), len(x.shape))
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"the axes {dropped} are not all of size 1")
    return walk.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(walk: Walk, x: Tensor, axes: Tensor) -> Tensor:
    given, shape = walk.integers(axes), list(x.shape)
    for axis in sorted(distinct_axes(given, len(shape) + len(given))):
        shape.insert(axis, 1)
    return walk.reshape(x, shape)


@operator("Transpose")
def transpose(walk: Walk, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return walk.permute(x, range(len(x.shape))[::-1] if perm is None else perm)


@operator("Expand")
def expand(walk: Walk, x: Tensor, shape: Tensor) -> Tensor:
    return walk.expand(x, np.broadcast_shapes(x.shape, tuple(walk.integers(shape))))


@operator("Tile", since=6)
def tile(walk: Walk, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(walk.integers(repeats), x.shape, strict=True))
    apart = walk.reshape(x, [each for size in x.shape for each in (1, size)])
    repeated = walk.expand(apart, [each for pair in pairs for each in pair])
    return walk.reshape(repeated, [count * size for count, size in pairs])


@operator("Slice")
def slice_of(
    walk: Walk, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None
) -> Tensor:
    firsts, parts = walk.integers(starts), {}
    named = range(len(firsts)) if axes is None else walk.integers(axes)
    strides = [1] * len(firsts) if steps is None else walk.integers(steps)
    for axis, first, end, step in zip(
        distinct_axes(named, len(x.shape)), firsts, walk.integers(ends), strides, strict=True
    ):
        # Going backward from before the start, ONNX takes the first element and Python none.
        parts[axis] = slice(max(first, -x.shape[axis]), end, step)
    return walk.slice(x, parts)


def pieces(walk: Walk, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ValueError(f"the lengths {lengths} do not add up to {x.shape[axis]}")
    starts = [sum(lengths[:at]) for at in range(len(lengths) + 1)]
    return [walk.slice(x, {axis: slice(*starts[at : at + 2])}) for at in range(len(lengths))]


@operator("Split", since=2)
def split_up(
    walk: Walk, x: Tensor, split: Tensor = None, *, axis: int, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    axis, count = one_axis(axis, len(x.shape)), len(walk.node.outputs)
    size = x.shape[axis]
    most = -(-size // count)
    even = [max(0, min(most, size - at * most)) for at in range(count)]
    lengths = even if split is None else walk.integers(split)
    if len(lengths) != count or num_outputs not in (None, count):
        raise ValueError(f"it has {count} outputs")
    return tuple(pieces(walk, x, axis, lengths))


@operator("Concat", since=4)
def concat(walk: Walk, *parts: Tensor, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else walk.graph.concat(list(parts), axis)


def stacked(walk: Walk, parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat(walk, *[unsqueeze(walk, each, [axis]) for each in parts], axis=axis)


def unstacked(walk: Walk, x: Tensor, axis: int) -> list[Tensor]:
    rest = replaced(x.shape, axis)
    parts = [walk.slice(x, {axis: slice(at, at + 1)}) for at in range(x.shape[axis])]
    return [walk.reshape(each, rest) for each in parts]


@operator("DepthToSpace")
def depth_to_space(walk: Walk, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if choice(mode, "mode", ("DCR", "CRD")) == "DCR":
        parts, order = (*block, depth), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (depth, *block), (0, 1, 4, 2, 5, 3)
    moved = walk.permute(walk.reshape(x, (batch, *parts, height, width)), order)
    return walk.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(walk: Walk, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    is_depth_first = choice(mode, "mode", ("DCR", "CRD")) == "DCR"
    apart = walk.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = walk.permute(apart, (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4))
    return walk.reshape(moved, (batch, channels * blocksize**2, rows, columns))


def _range(frame: Frame) -> Expr:
    start, step = frame.read(0, []), frame.read(1, [])
    return start + frame.position(0).cast(start.dtype) * step


@operator("Range")
def range_of(
    walk: Walk, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, end, step = (walk.known(each).item() for each in (start, limit, delta))
    count = (
        math.ceil((end - first) / step) if dtype_of(start).is_float else -((first - end) // step)
    )
    sources = [walk.reshape(each, ()) for each in (start, delta)]
    return walk.formula(_range, sources, [max(count, 0)], dtype_of(start))


def _position(frame: Frame) -> Expr:
    return frame.position(0)


def positions(walk: Walk, shape: Sequence[int], axis: int) -> Tensor:
    """Each element's index along one axis, in a tensor that broadcasts to `shape`."""
    line = walk.formula(_position, [], [shape[axis]], S64)
    return walk.reshape(line, replaced([1] * len(shape), axis, shape[axis]))


def _eye(frame: Frame, diagonal: int) -> Expr:
    return frame.position(1) - frame.position(0) == frame.number(diagonal)


@operator("EyeLike")
def eye_like(walk: Walk, x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = x.shape
    return walk.formula(_eye, [], (rows, columns), element_type(dtype) if dtype else dtype_of(x), k)


def _triangle(frame: Frame, upper: int) -> Expr:
    distance = frame.position(frame.rank - 1) - frame.position(frame.rank - 2)
    kept = distance >= frame.read(1, []) if upper else distance <= frame.read(1, [])
    return where(kept, frame.read(0, range(frame.rank)), 0)


@operator("Trilu")
def triangle(walk: Walk, x: Tensor, diagonal: Tensor = None, *, upper: int) -> Tensor:
    one_axis(-2, len(x.shape))
    diagonal = number(0, S64) if diagonal is None else walk.reshape(diagonal, ())
    return walk.formula(_triangle, [x, diagonal], x.shape, dtype_of(x), upper)
