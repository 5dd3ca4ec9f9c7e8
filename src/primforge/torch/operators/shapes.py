"""Views, copies, and tensors that are made from numbers. The traced shapes do the arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.graph.formulas import formula
from primforge.ir.expr import Expr, where
from primforge.ops.formula import Frame
from primforge.torch.forms import require
from primforge.torch.table import Site, Value, dtype_of, operator


def along(site: Site, x: Value, axis: int, *bounds: int | None) -> Value:
    return site.graph.slice(x, *[slice(None)] * (axis % len(x.shape)), slice(*bounds))


@operator("alias", "detach", is_view=True)
def alias(site: Site, x: Value) -> Value:
    return x


@operator(
    *("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"), is_view=True
)
def reshape(site: Site, x: Value, *_: object) -> Value:
    return site.graph.reshape(x, site.result.shape)


@operator("expand", is_view=True)
def expand(site: Site, x: Value, *_: object) -> Value:
    return site.graph.expand(x, site.result.shape)


@operator("permute", is_view=True)
def permute(site: Site, x: Value, axes: Sequence[int]) -> Value:
    return site.graph.permute(x, list(axes))


@operator("t", "transpose.int", is_view=True)
def transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = list(range(len(x.shape)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return site.graph.permute(x, axes)


@operator("slice.Tensor", is_view=True)
def part(site: Site, x: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    return along(site, x, axis, *slice(start, stop, step).indices(x.shape[axis]))


@operator("select.int", is_view=True)
def select(site: Site, x: Value, axis: int, index: int) -> Value:
    first = index % x.shape[axis]
    return site.graph.reshape(along(site, x, axis, first, first + 1), site.result.shape)


@operator("split.Tensor", "split_with_sizes", is_view=True)
def split(site: Site, x: Value, sizes: int | Sequence[int], axis: int) -> tuple[Value, ...]:
    lengths = [sizes] * len(site.forms) if isinstance(sizes, int) else sizes
    ends = itertools.accumulate(lengths, initial=0)
    return tuple([along(site, x, axis, *bounds) for bounds in itertools.pairwise(ends)])


@operator("unbind.int", is_view=True)
def unbind(site: Site, x: Value, axis: int) -> tuple[Value, ...]:
    shape = [size for at, size in enumerate(x.shape) if at != axis % len(x.shape)]
    return tuple([site.graph.reshape(each, shape) for each in split(site, x, 1, axis)])


@operator("clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")
def copy(site: Site, x: Value, *_: object) -> Value:
    return site.cast(x, site.result.dtype)


@operator("copy")
def copy_over(site: Site, _: Value, x: Value, non_blocking: bool) -> Value:
    return expand(site, copy(site, x))


@operator("cat", takes_empty=True)
def concatenate(site: Site, parts: Sequence[Value], axis: int) -> Value:
    parts = [copy(site, each) for each in parts if each is not None]
    return parts[0] if len(parts) == 1 else site.graph.concat(parts, axis)


@operator("stack")
def stack(site: Site, parts: Sequence[Value], axis: int) -> Value:
    shape = list(site.result.shape)
    shape[axis] = 1
    return concatenate(site, [site.graph.reshape(each, shape) for each in parts], axis)


def _embed(frame: Frame, axis: int, start: int) -> Expr:
    index = frame.position(axis) - frame.number(start)
    is_inside = (index >= 0) & (index < frame.number(frame.shape_of(0)[axis]))
    inner = frame.along(0, axis, index, is_inside)
    return where(is_inside, inner, frame.read(1, range(frame.rank)))


@operator("slice_scatter")
def slice_scatter(site: Site, whole: Value, x: Value, axis: int, *bounds: Any) -> Value:
    start, _, step = slice(*bounds).indices(whole.shape[axis])
    require(step == 1, "the slice has a step")
    sources, axis = [copy(site, x), whole], axis % len(whole.shape)
    return formula(site.graph, _embed, sources, whole.shape, dtype_of(whole), axis, start)


@operator("select_scatter")
def select_scatter(site: Site, whole: Value, x: Value, axis: int, index: int) -> Value:
    shape = list(whole.shape)
    shape[axis] = 1
    return slice_scatter(site, whole, site.graph.reshape(x, shape), axis, index, None, 1)


@operator("constant_pad_nd")
def pad(site: Site, x: Value, widths: Sequence[int], number: float) -> Value:
    require(min(widths, default=0) >= 0, "it crops")
    filling = copy(site, site.number(number, site.result.dtype))
    for axis, before, after in zip(itertools.count(-1, -1), widths[::2], widths[1::2]):
        shape = list(x.shape)
        shape[axis] += before + after
        if before or after:
            x = slice_scatter(site, site.graph.expand(filling, shape), x, axis, before, None, 1)
    return x


@operator("slice_backward", "select_backward")
def among_zeros(site: Site, gradient: Value, _: Sequence[int], *place: Any) -> Value:
    scatter = slice_scatter if site.kind == "slice_backward" else select_scatter
    return scatter(site, _filled(site, 0), gradient, *place)


def _filled(site: Site, number: float) -> Value:
    return expand(site, copy(site, site.number(number, site.result.dtype)))


@operator("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones")
def zeros_or_ones(site: Site, *_: object) -> Value:
    return _filled(site, int("ones" in site.name))


@operator("full", "full_like", "fill.Scalar")
def full(site: Site, _: object, number: float, *more: object) -> Value:
    return _filled(site, number)


@operator("new_full")
def new_full(site: Site, like: Value, shape: Sequence[int], number: float, *_: object) -> Value:
    return _filled(site, number)


@operator("scalar_tensor")
def scalar_tensor(site: Site, number: float, *_: object) -> Value:
    return _filled(site, number)


@operator("arange", "arange.start", "arange.start_step")
def count(site: Site, *arguments: Any) -> Value:
    bounds = arguments[:-4]
    require(all(type(each) is int for each in bounds), "its bounds are not integers")
    return copy(site, site.graph.constant(np.arange(*bounds, dtype=np.int64)))
