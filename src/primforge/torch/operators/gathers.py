"""Operations that read at computed indices. One out of range reads nothing, and is reported."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from primforge.graph import formulas
from primforge.torch.forms import require
from primforge.torch.table import Site, Value, dtype_of, operator


def _taken(site: Site, x: Value, axis: int, indices: Value) -> Value:
    site.check_indices(indices, range(x.shape[axis]))
    shape, sources = site.result.shape, [x, indices]
    return formulas.formula(site.graph, formulas.gather, sources, shape, dtype_of(x), axis)


@operator("embedding")
def embedding(site: Site, table: Value, indices: Value, *_: object) -> Value:
    return _taken(site, table, 0, indices)


@operator("index_select")
def index_select(site: Site, x: Value, axis: int, indices: Value) -> Value:
    require(x.shape, "it is of a single number")
    return _taken(site, x, axis % len(x.shape), site.graph.reshape(indices, [-1]))


@operator("gather")
def gather(site: Site, x: Value, axis: int, indices: Value, _: bool) -> Value:
    require(x.shape and len(x.shape) == len(indices.shape), "it is of a single number")
    axis %= len(x.shape)
    site.check_indices(indices, range(x.shape[axis]))
    corner = [slice(None if at == axis else size) for at, size in enumerate(indices.shape)]
    sources, function = [site.graph.slice(x, *corner), indices], formulas.gather_elements
    return formulas.formula(site.graph, function, sources, indices.shape, dtype_of(x), axis)


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Value, indices: Sequence[Value]) -> Value:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    require(axes[-1] - axes[0] < len(axes), "the axes that it indexes are not neighbours")
    for axis in axes:
        site.check_indices(indices[axis], range(-x.shape[axis], x.shape[axis]))
    graph, shape, dtype = site.graph, site.result.shape, dtype_of(x)
    if len(axes) == 1:
        sources = [x, indices[axes[0]]]
        return formulas.formula(graph, formulas.gather, sources, shape, dtype, axes[0])
    common = (*x.shape[: axes[0]], *np.broadcast_shapes(*[indices[axis].shape for axis in axes]))
    sources = [x, *[graph.expand(indices[axis], common) for axis in axes]]
    where = axes[0], len(axes)
    return formulas.formula(graph, formulas.gather_slices, sources, shape, dtype, *where)
