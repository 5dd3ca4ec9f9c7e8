"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from primforge.core.checks import choice
from primforge.core.dtypes import S64
from primforge.core.errors import Unsupported
from primforge.graph.formulas import all_of
from primforge.ir.expr import Expr, constant, where
from primforge.onnx.operators.elementwise import real_for
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame
from primforge.ops.windows import MOST_SPATIAL_AXES

Sizes: TypeAlias = Sequence[int] | None

_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_AXES = f"Up to {MOST_SPATIAL_AXES} spatial axes."


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def geometry(
    x: Tensor, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> dict[str, Any]:
    """The keywords that place our primitives' windows."""
    rank = len(x.shape) - 2
    if rank > MOST_SPATIAL_AXES:
        raise Unsupported(f"the input has {rank} spatial axes. {_AXES[:-1]} are supported.")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if choice(auto_pad or "NOTSET", "auto_pad", _MODES).startswith("SAME"):
        padding = [
            _halves(max((taps - 1) * dilation - (size - 1) % stride, 0), auto_pad)
            for size, taps, stride, dilation in zip(
                x.shape[2:], kernel, strides, dilations, strict=True
            )
        ]
    return {"strides": tuple(strides), "dilation": tuple(dilations), "padding": tuple(padding)}


def kernel_of(weights: Tensor, kernel_shape: Sizes) -> tuple[int, ...]:
    kernel = tuple(weights.shape[2:])
    if kernel_shape and tuple(kernel_shape) != kernel:
        raise ValueError(f"kernel_shape is {kernel_shape}")
    return kernel


@operator("Conv", limits=_AXES)
def convolution(
    walk: Walk,
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    placed = geometry(x, kernel_of(weights, kernel_shape), strides, dilations, pads, auto_pad)
    return walk.graph.convolution(x, weights, bias, groups=group, **placed)


@operator("ConvTranspose", limits=_AXES)
def deconvolution(
    walk: Walk,
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    kernel = kernel_of(weights, kernel_shape)
    placed, padding = geometry(x, kernel, strides, dilations, pads, auto_pad), []
    for axis, (before, after) in enumerate(placed["padding"]):
        size, stride = x.shape[2 + axis], placed["strides"][axis]
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            whole = (size - 1) * stride + (kernel[axis] - 1) * placed["dilation"][axis] + 1 + extra
            excess = whole - (output_shape[axis - len(kernel)] if output_shape else size * stride)
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        padding.append((before, after - extra))
    placed["padding"] = tuple(padding)
    return walk.graph.deconvolution(x, weights, bias, groups=group, **placed)


def _find_in_window(
    frame: Frame, windows: tuple[tuple[int, int, int], ...], column_major: int
) -> Expr:
    """The offset in the input of the first element that equals its window's maximum."""
    sizes, places = frame.shape_of(0), []
    for axis, numbers in enumerate(windows):
        stride, dilation, before = map(frame.number, numbers)
        tap = frame.position(frame.rank + axis)
        places.append(frame.position(2 + axis) * stride + tap * dilation - before)
    lengths = [frame.number(size) for size in sizes[2:]]
    inside = all_of([(at >= 0) & (at < size) for at, size in zip(places, lengths, strict=True)])
    value, top = frame.read(0, [0, 1, *places], inside), frame.read(1, range(frame.rank))
    offset = constant(0, S64)
    for place, length in zip(places, lengths, strict=True):
        offset = offset * length + place
    is_top = inside & ((value == top) | (value != value))
    offset = frame.reduce("min", where(is_top, offset, S64.highest))
    if column_major:
        rest, offset = offset, constant(0, S64)
        for length in reversed(lengths):
            rest, offset = rest // length, offset * length + rest % length
    image = frame.position(0) * frame.number(sizes[1]) + frame.position(1)
    return image * frame.number(math.prod(sizes[2:])) + offset


def _floored(
    x: Tensor, shape: Sequence[int], kernel: Sequence[int], placed: dict[str, Any]
) -> tuple[tuple[int, int], ...]:
    """The padding that gives a result of `shape` without `ceil_mode`."""
    steps = placed["strides"], placed["dilation"], placed["padding"]
    return tuple(
        (before, max(after, (count - 1) * stride + (taps - 1) * dilation + 1 - before - size))
        for count, size, taps, stride, dilation, (before, after) in zip(
            shape[2:], x.shape[2:], kernel, *steps, strict=True
        )
    )


@operator("MaxPool", "AveragePool", "LpPool", limits=_AXES)
def pooling(
    walk: Walk,
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    graph, kernel = walk.graph, tuple(kernel_shape)
    placed = geometry(x, kernel, strides, dilations, pads, auto_pad)
    placed["ceil_mode"] = bool(ceil_mode) and auto_pad in ("", "NOTSET")
    if walk.node.kind == "AveragePool":
        algorithm = "avg_include_padding" if count_include_pad else "avg_exclude_padding"
        mean = graph.pooling(x, algorithm, kernel, **placed)
        is_disputed = count_include_pad and max(placed["dilation"]) > 1
        if is_disputed and _floored(x, mean.shape, kernel, placed) != placed["padding"]:
            raise Unsupported(
                "a dilated window hangs over the padding, and ONNX's reference and ONNX Runtime "
                "count its taps differently. Pad explicitly, without ceil_mode."
            )
        return mean
    if walk.node.kind == "LpPool":
        shape = graph.pooling(x, "max", kernel, **placed).shape
        placed |= {"padding": _floored(x, shape, kernel, placed), "ceil_mode": False}
        powers = graph.eltwise(graph.eltwise(x, "abs", dtype=real_for(x).name), "pow", 1.0, p)
        mean = graph.pooling(powers, "avg_include_padding", kernel, **placed)
        factor = math.prod(kernel) ** (1 / p)
        return graph.eltwise(mean, "pow", factor, 1 / p, dtype=dtype_of(x).name)
    top = graph.pooling(x, "max", kernel, **placed)
    if not walk.wants(1):
        return top
    befores = [before for before, _ in placed["padding"]]
    windows = tuple(zip(placed["strides"], placed["dilation"], befores, strict=True))
    arguments = (windows, storage_order)
    return top, walk.formula(_find_in_window, [x, top], top.shape, S64, *arguments, over=kernel)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pooling(walk: Walk, x: Tensor, *, p: int = 2) -> Tensor:
    algorithms = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
    algorithm, axes = algorithms.get(walk.node.kind, "norm_lp_sum"), tuple(range(2, len(x.shape)))
    return walk.graph.reduction(x, algorithm, axes, keepdims=True, p=p)
