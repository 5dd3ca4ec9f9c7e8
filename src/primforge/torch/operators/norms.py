"""Layer, batch and group norm. PyTorch saves the inverse deviation, where we save the variance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primforge.ir.expr import Expr, sqrt
from primforge.torch.forms import require
from primforge.torch.table import Site, Value, dtype_of, operator, real_type

_GRADIENTS = ("src", "scale", "shift")


def _shaped(site: Site, *values: Value) -> tuple[Value, ...]:
    return tuple(
        site.graph.reshape(value, form.shape) if form and site.wants(at) else None
        for at, (value, form) in enumerate(zip(values, site.forms, strict=True))
    )


def _with_statistics(site: Site, saved: Any, eps: float, *more: Value) -> tuple[Value, ...]:
    dtype = dtype_of(saved.variance)
    operands = [saved.variance, site.number(eps, dtype)]
    inverse = site.map("inverse deviation", lambda it, eps: 1 / sqrt(it + eps), operands, dtype)
    return _shaped(site, saved.dst, saved.mean, inverse, *more)


def _saved(site: Site, mean: Value, inverse: Value, shape: Sequence[int]) -> dict[str, Any]:
    """The keywords of a backward pass. This variance has `eps` in it already."""
    dtype = real_type(dtype_of(inverse))
    variance = site.map("variance", lambda it: 1 / (it * it), [inverse], dtype)
    found = {"mean": site.cast(mean, dtype), "variance": variance}
    return {"saved": {at: site.graph.reshape(it, shape) for at, it in found.items()}, "eps": 0.0}


def _affine(site: Site, x: Value, scale: Value, size: int) -> tuple[Value, Value]:
    """A scale and a shift for a backward pass, which takes only its type from the shift."""
    if scale is None:
        one = site.number(1, dtype_of(x))
        scale = site.graph.expand(one, [size]) if site.wants(1, 2) else None
    else:
        scale = site.graph.reshape(scale, [size])
    return scale, scale if site.wants(2) else None


def _wanted(site: Site) -> list[str]:
    return [name for at, name in enumerate(_GRADIENTS) if site.wants(at)]


def _as_rows(site: Site, x: Value, row: Sequence[int]) -> Value:
    return None if x is None else site.graph.reshape(x, [*x.shape[: -len(row)], math.prod(row)])


@operator("native_layer_norm")
def layer_norm(
    site: Site, x: Value, row: Sequence[int], scale: Value, shift: Value, eps: float
) -> tuple[Value, ...]:
    tensors = [_as_rows(site, each, row) for each in (x, scale, shift)]
    if not site.wants(1, 2):
        return _shaped(site, site.graph.layer_norm(*tensors, eps=eps), None, None)
    return _with_statistics(site, site.graph.layer_norm(*tensors, eps=eps, save=True), eps)


@operator("native_layer_norm_backward")
def layer_norm_backward(site: Site, gradient: Value, x: Value, *more: Any) -> tuple[Value, ...]:
    row, mean, inverse, scale, _, _ = more
    gradient, x = (_as_rows(site, each, row) for each in (gradient, x))
    affine, saved = _affine(site, x, scale, x.shape[-1]), _saved(site, mean, inverse, x.shape[:-1])
    found = site.graph.layer_norm_backward(gradient, x, *affine, wrt=_wanted(site), **saved)
    return _shaped(site, found.src, found.scale, found.shift)


@operator("_native_batch_norm_legit_no_training")
def fixed_batch_norm(site: Site, x: Value, *more: Any) -> tuple[Value, ...]:
    scale, shift, mean, variance, _, eps = more
    result = site.graph.batch_norm(x, scale, shift, mean=mean, variance=variance, eps=eps)
    operands = [variance, site.number(eps, dtype_of(variance))]
    inverse = site.map(
        "inverse deviation", lambda it, eps: 1 / sqrt(it + eps), operands, dtype_of(operands[1])
    )
    return result, mean, inverse


def _moved(old: Expr, new: Expr, keep: Expr, take: Expr) -> Expr:
    return old.cast(new.dtype) * keep + new * take


@operator("_native_batch_norm_legit_functional")
def batch_norm(site: Site, x: Value, *more: Any) -> tuple[Value, ...]:
    scale, shift, mean, variance, is_training, momentum, eps = more
    count = math.prod(x.shape) // x.shape[1]
    require(is_training and count > 1, "it has no statistics of the batch")
    saved = site.graph.batch_norm(x, scale, shift, eps=eps, save=True)

    def running(old: Value, new: Value, correction: float) -> Value:
        shares = [site.number(it, dtype_of(new)) for it in (1 - momentum, momentum * correction)]
        return site.map("running statistic", _moved, [old, new, *shares], dtype_of(old))

    updated = running(mean, saved.mean, 1), running(variance, saved.variance, count / (count - 1))
    return _with_statistics(site, saved, eps, *updated)


@operator("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(site: Site, x: Value, *more: Any) -> tuple[Value, ...]:
    scale, shift, is_training, _, eps = more
    require(is_training, "it has no statistics")
    return _with_statistics(site, site.graph.batch_norm(x, scale, shift, eps=eps, save=True), eps)


@operator("native_batch_norm_backward", takes_empty=True)
def batch_norm_backward(site: Site, gradient: Value, x: Value, *more: Any) -> tuple[Value, ...]:
    scale, fixed_mean, fixed_variance, mean, inverse, is_training, eps, _ = more
    require(x is not None, "a tensor is empty")
    if is_training:
        statistics = _saved(site, mean, inverse, x.shape[1:2])
    else:
        statistics = {"mean": fixed_mean, "variance": fixed_variance, "eps": eps}
    affine = _affine(site, x, scale, x.shape[1])
    found = site.graph.batch_norm_backward(gradient, x, *affine, wrt=_wanted(site), **statistics)
    return found.src, found.scale, found.shift


@operator("native_group_norm")
def group_norm(site: Site, x: Value, scale: Value, shift: Value, *more: Any) -> tuple[Value, ...]:
    *_, groups, eps = more
    found = site.graph.group_norm(x, groups, scale, shift, eps=eps, save=site.wants(1, 2))
    return _with_statistics(site, found, eps) if site.wants(1, 2) else (found, None, None)


@operator("native_group_norm_backward")
def group_norm_backward(site: Site, gradient: Value, x: Value, *more: Any) -> tuple[Value, ...]:
    mean, inverse, scale, batch, channels, _, groups, _ = more
    affine, saved = _affine(site, x, scale, channels), _saved(site, mean, inverse, (batch, groups))
    found = site.graph.group_norm_backward(gradient, x, groups, *affine, wrt=_wanted(site), **saved)
    return found.src, found.scale, found.shift
