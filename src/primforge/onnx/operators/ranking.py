"""`TopK`, by counting the elements that come before each, so that none waits for another."""

from __future__ import annotations

import math

from primforge.core.dtypes import S32, S64
from primforge.core.errors import InvalidArgument
from primforge.ir.expr import Expr, constant, where
from primforge.onnx.operators.axes import one_axis, replaced
from primforge.onnx.operators.elementwise import number
from primforge.onnx.operators.gathers import pad
from primforge.onnx.operators.reductions import is_same
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame

_SHORTEST_HEAT = 128


def _comes_before(first: Expr, second: Expr, is_earlier: Expr, largest: int) -> Expr:
    """A NaN counts as the largest, and equals keep their order."""
    high, low = (first, second) if largest else (second, first)
    ahead = high > low
    if high.dtype.is_float:
        ahead |= (high != high) & (low == low)
    return ahead | (is_same(first, second) & is_earlier)


def _rank(frame: Frame, axis: int, largest: int) -> Expr:
    other, own = frame.along(0, axis, frame.rank), frame.along(0, axis, axis)
    is_earlier = frame.position(frame.rank) < frame.position(axis)
    ahead = _comes_before(other, own, is_earlier, largest)
    return frame.reduce("sum", where(ahead, constant(1, S32), 0))


def _find_rank(frame: Frame, axis: int) -> Expr:
    is_it = frame.along(0, axis, frame.rank).cast(S64) == frame.position(axis)
    return frame.reduce("max", where(is_it, frame.position(frame.rank), 0))


def _take(frame: Frame, axis: int) -> Expr:
    return frame.along(0, axis, frame.read(1, range(frame.rank)))


def _from_heats(frame: Frame, axis: int, count: int, length: int) -> Expr:
    """Where the winners among the heats' winners lay at first."""
    place = frame.read(1, range(frame.rank))
    return place // frame.number(count) * frame.number(length) + frame.along(0, axis, place)


def _winners(walk: Walk, x: Tensor, axis: int, count: int, largest: int) -> tuple[Tensor, Tensor]:
    """Counting takes the square of the length, so a long axis is first thinned out in heats."""
    size, dtype, length = x.shape[axis], dtype_of(x), max(_SHORTEST_HEAT, 4 * count)
    shape = replaced(x.shape, axis, count)
    if size <= 2 * length:
        ranks = walk.formula(_rank, [x], x.shape, S32, axis, largest, over=[size])
        places = walk.formula(_find_rank, [ranks], shape, S64, axis, over=[size])
        return walk.formula(_take, [x, places], shape, dtype, axis), places
    # What fills the last heat beats nothing, and comes after its equals.
    ends = (math.nan, -math.inf) if dtype.is_float else (dtype.highest, dtype.lowest)
    filled = pad(
        walk, x, [0, -size % length], number(ends[largest], dtype), [axis], mode="constant"
    )
    heats = walk.reshape(filled, replaced(x.shape, axis, -(-size // length), length))
    joined = replaced(x.shape, axis, heats.shape[axis] * count)
    kept, early = (
        walk.reshape(it, joined) for it in _winners(walk, heats, axis + 1, count, largest)
    )
    values, late = _winners(walk, kept, axis, count, largest)
    return values, walk.formula(_from_heats, [early, late], shape, S64, axis, count, length)


@operator("TopK", limits="Its time grows as k times the length, so it is slow to sort with.")
def top(
    walk: Walk, x: Tensor, k: Tensor, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis, count = one_axis(axis, len(x.shape)), walk.integer(k)
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArgument(f"k is {count}: it must be from 0 to the axis's {x.shape[axis]}.")
    return _winners(walk, x, axis, count, int(largest != 0))
