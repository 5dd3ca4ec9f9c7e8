"""The layouts in a pickled `Desc`, checked: kernels take a layout's word for where memory is.

A broken rule is a ValueError, which the caller reports as a damaged pickle.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primforge.core.dtypes import DType
from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.core.tags import LARGEST_BLOCK

_LIMIT = 1 << 63


def _integer(value: Any, least: int = 0, limit: int = _LIMIT) -> int:
    if type(value) is not int or not least <= value < limit:
        raise ValueError(f"a number of its layout is not an integer from {least} to {limit - 1}")
    return value


def _tuple(value: Any) -> tuple[Any, ...]:
    if type(value) is not tuple:
        raise ValueError("a part of its layout is not a tuple")
    return value


def stored_arrangement(rank: int, order: Any, blocks: Any) -> Arrangement:
    if sorted(map(_integer, _tuple(order))) != list(range(rank)):
        raise ValueError("its order does not name each axis once")
    inner = [(_integer(axis, 0, rank), _integer(extent, 1)) for axis, extent in _tuple(blocks)]
    _integer(math.prod([extent for _, extent in inner]), 1, LARGEST_BLOCK + 1)
    return Arrangement(order, tuple(inner))


def _dimension(size: Any, stride: Any, blocks: Any, start: Any, padding: Any) -> Dimension:
    # `Dimension.reach` finds the ends of a blocked axis only if it runs forward.
    inner = tuple([(_integer(extent, 1), _integer(step)) for extent, step in _tuple(blocks)])
    block_size = _integer(math.prod([extent for extent, _ in inner]))
    return Dimension(
        _integer(size),
        _integer(stride, 0 if inner else -_LIMIT),
        inner,
        _integer(start, 0, block_size),
        _integer(padding),
    )


def stored_layout(shape: Sequence[int | None], dtype: DType, axes: Any, offset: Any) -> Layout:
    pairs = zip(shape, _tuple(axes), strict=True)
    dimensions = tuple([_dimension(size, *_tuple(axis)) for size, axis in pairs])
    layout = Layout(dimensions, _integer(offset, -_LIMIT))
    low, high = layout.span()
    owned = math.prod([each.size + each.padding for each in dimensions])
    if low < 0 or dtype.bytes_for(max(high, owned)) >= _LIMIT:
        raise ValueError("its elements lie outside any buffer")
    return layout
