"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primforge.torch.forms import require
from primforge.torch.table import Site, Value, dtype_of, operator


def _each(given: int | Sequence[int], count: int) -> list[int]:
    listed = [given] if isinstance(given, int) else list(given)
    return listed * count if len(listed) == 1 else listed


def _filter(x: Value, weights: Value, *settings: Any) -> tuple[str, dict[str, Any]]:
    strides, padding, dilation, is_transposed, extra, groups = settings
    require(dtype_of(x).is_float and x.dtype == weights.dtype, "it is not of one type of float")
    named = {"strides": strides, "padding": padding, "dilation": dilation}
    named |= {"output_padding": extra} if is_transposed else {}
    keywords = {name: _each(each, len(x.shape) - 2) for name, each in named.items()}
    return "deconvolution" if is_transposed else "convolution", {**keywords, "groups": groups}


@operator("convolution")
def convolution(site: Site, x: Value, weights: Value, bias: Value, *settings: Any) -> Value:
    name, keywords = _filter(x, weights, *settings)
    return getattr(site.graph, name)(x, weights, bias, **keywords)


@operator("convolution_backward")
def convolution_backward(
    site: Site, gradient: Value, x: Value, weights: Value, *more: Any
) -> tuple[Value, ...]:
    name, keywords = _filter(x, weights, *more[1:-1])
    backward = getattr(site.graph, f"{name}_backward")
    found = [
        getattr(backward(gradient, x, weights, wrt=field, **keywords), field)
        if site.wants(at)
        else None
        for at, field in enumerate(("src", "weights"))
    ]
    return *found, site.graph.reduction(gradient, "sum", [0, *range(2, len(x.shape))])


def _window(x: Value, kernel: Any, strides: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    require(len(x.shape) == 4 and dtype_of(x).is_float, "it is not of a batch of float images")
    named = {"kernel": kernel, "strides": strides or kernel, "padding": padding}
    return {**{name: _each(each, 2) for name, each in named.items()}, "ceil_mode": ceil_mode}


def _of_maximum(x: Value, *settings: Any) -> dict[str, Any]:
    *usual, dilation, ceil_mode = settings
    window = _window(x, *usual, ceil_mode=ceil_mode)  # type: ignore[misc]
    return {**window, "algorithm": "max", "dilation": _each(dilation, 2)}


def _of_average(x: Value, *settings: Any) -> dict[str, Any]:
    *usual, counts_padding, divisor = settings
    require(divisor is None, "it has a divisor of its own")
    algorithm = "avg_include_padding" if counts_padding else "avg_exclude_padding"
    return {**_window(x, *usual), "algorithm": algorithm}


@operator("max_pool2d_with_indices")
def max_pool(site: Site, x: Value, *settings: Any) -> tuple[Value, None]:
    require(not site.wants(1), "its indices are used")
    return site.graph.pooling(x, **_of_maximum(x, *settings)), None


@operator("primforge.torch.rewrites.max_pool2d_backward")
def max_pool_backward(site: Site, gradient: Value, x: Value, *settings: Any) -> Value:
    return site.graph.pooling_backward(gradient, x, **_of_maximum(x, *settings)).src


@operator("avg_pool2d")
def average_pool(site: Site, x: Value, *settings: Any) -> Value:
    return site.graph.pooling(x, **_of_average(x, *settings))


@operator("avg_pool2d_backward")
def average_pool_backward(site: Site, gradient: Value, x: Value, *settings: Any) -> Value:
    return site.graph.pooling_backward(gradient, x, **_of_average(x, *settings)).src


def _even_windows(x: Value, sizes: Sequence[int]) -> list[int]:
    pairs = list(zip(x.shape[-2:], sizes, strict=True))
    require(all(old % new == 0 for old, new in pairs), "its windows differ in size")
    return [old // new for old, new in pairs]


@operator("_adaptive_avg_pool2d")
def adaptive_pool(site: Site, x: Value, sizes: Sequence[int]) -> Value:
    return average_pool(site, x, _even_windows(x, sizes), None, 0, False, True, None)


@operator("_adaptive_avg_pool2d_backward")
def adaptive_pool_backward(site: Site, gradient: Value, x: Value) -> Value:
    kernel = _even_windows(x, gradient.shape[-2:])
    return average_pool_backward(site, gradient, x, kernel, None, 0, False, True, None)
