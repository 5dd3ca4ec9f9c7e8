"""The primitives. Their further keywords are the fields of `Attributes`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.bench.reference.activations import activate, power
from primforge.bench.reference.activations import prelu as leak
from primforge.bench.reference.attributes import Attributes, Expected, combine, dequantize, type_of
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import (
    Axes,
    Estimate,
    average,
    count,
    extreme,
    matrix_product,
    product,
    real,
    total,
)
from primforge.core.dtypes import F32, F64, DType

REDUCTIONS = (
    *("sum", "max", "min", "mul", "mean", "norm_lp_max", "norm_lp_sum"),
    *("norm_lp_power_p_max", "norm_lp_power_p_sum"),
)

# Infinities and NaNs are answers here, not accidents.
quietly = np.errstate(all="ignore")


def begin(
    src: Array, keywords: dict[str, Any], operands: Sequence[Any] = (), accumulates: bool = False
) -> tuple[Estimate, Attributes, DType]:
    """The real values of a lone source, the other attributes, and the result's type."""
    scale, zero_point = keywords.pop("src_scale", None), keywords.pop("src_zero_point", None)
    attributes = Attributes(**keywords)
    dtype, work = attributes.types(
        [src], operands=operands, scales=[scale], accumulates=accumulates
    )
    return dequantize(src, work, scale, zero_point), attributes, dtype


@quietly
def reorder(src: Array, **keywords: Any) -> Expected:
    value, attributes, dtype = begin(src, keywords)
    return attributes.finish(value, dtype)


@quietly
def eltwise(
    src: Array,
    algorithm: str,
    alpha: float | None = None,
    beta: float | None = None,
    **keywords: Any,
) -> Expected:
    value, attributes, dtype = begin(src, keywords)
    return attributes.finish(activate(value, algorithm, alpha, beta), dtype)


@quietly
def binary(
    src: Array,
    src1: Any,
    algorithm: str,
    *,
    condition: Any = None,
    src_scale: Any = None,
    src_zero_point: Any = None,
    src1_scale: Any = None,
    src1_zero_point: Any = None,
    **keywords: Any,
) -> Expected:
    attributes = Attributes(**keywords)
    dtype, work = attributes.types([src, src1], scales=[src_scale, src1_scale])
    left = dequantize(src, work, src_scale, src_zero_point)
    right = dequantize(src1, work, src1_scale, src1_zero_point)
    return attributes.finish(combine(left, right, algorithm, condition), dtype)


@quietly
def prelu(
    src: Array,
    weights: Any,
    *,
    src_scale: Any = None,
    src_zero_point: Any = None,
    weights_scale: Any = None,
    weights_zero_point: Any = None,
    **keywords: Any,
) -> Expected:
    attributes = Attributes(**keywords)
    dtype, work = attributes.types([src, weights], scales=[src_scale, weights_scale])
    value = dequantize(src, work, src_scale, src_zero_point)
    slopes = dequantize(weights, work, weights_scale, weights_zero_point)
    return attributes.finish(leak(value, slopes), dtype)


@quietly
def shuffle(src: Array, groups: int, axis: int = 1, **keywords: Any) -> Expected:
    value, attributes, dtype = begin(src, keywords)
    size = src.shape[axis]
    order = np.arange(size).reshape(groups, size // groups).T.reshape(size)
    return attributes.finish(value.rearranged(lambda each: each.take(order, axis)), dtype)


def begin_product(
    src: Array,
    weights: Array,
    bias: Any,
    *,
    src_scale: Any = None,
    src_zero_point: Any = None,
    weights_scale: Any = None,
    weights_zero_point: Any = None,
    **keywords: Any,
) -> tuple[Estimate, Estimate, Attributes, DType]:
    """The real values of both sides, the other attributes, and the result's type."""
    attributes = Attributes(**keywords)
    dtype, work = attributes.types(
        [src, weights],
        operands=[bias],
        scales=[src_scale, weights_scale],
        accumulates=True,
        default=F32 if type_of(src).is_float and type_of(src).bits <= 8 else None,
    )
    left = dequantize(src, work, src_scale, src_zero_point)
    return left, dequantize(weights, work, weights_scale, weights_zero_point), attributes, dtype


@quietly
def _multiply(src: Array, weights: Array, bias: Any, *, by_rows: bool, **keywords: Any) -> Expected:
    left, right, attributes, dtype = begin_product(src, weights, bias, **keywords)
    if by_rows:
        depth = math.prod(src.shape[1:])
        left = left.rearranged(lambda each: each.reshape(len(each), depth))
        right = right.rearranged(lambda each: each.reshape(len(each), depth).T)
    value = matrix_product(left, right)
    if bias is not None:
        value += Estimate.of(bias, value.work)
    return attributes.finish(value, dtype)


def matmul(src: Array, weights: Array, bias: Any = None, **keywords: Any) -> Expected:
    return _multiply(src, weights, bias, by_rows=False, **keywords)


def inner_product(src: Array, weights: Array, bias: Any = None, **keywords: Any) -> Expected:
    return _multiply(src, weights, bias, by_rows=True, **keywords)


def _extreme(algorithm: str, terms: Estimate, axes: Axes, source: DType) -> Estimate:
    lowest, highest = (source.lowest, source.highest) if terms.is_integer else (-np.inf, np.inf)
    choose, identity = (np.maximum, lowest) if algorithm == "max" else (np.minimum, highest)
    if count(terms, axes):  # A zero point can move values past the ends of the source's type.
        identity = (np.min if algorithm == "max" else np.max)(terms.values, initial=identity)
    return extreme(choose, terms, axes, identity)


def _norm(algorithm: str, terms: Estimate, axes: Axes, p: float, eps: float) -> Estimate:
    sizes = activate(terms.as_float(), "abs")
    if p == np.inf:
        powers = extreme(np.maximum, sizes, axes, 0.0)
    else:
        powers = total(sizes if p == 1 else sizes * sizes if p == 2 else power(sizes, p), axes)
    guarded = real(np.maximum if algorithm.endswith("max") else np.add, powers, eps)
    if "power_p" in algorithm or p in (1, np.inf):
        return guarded
    if p == 2:
        return activate(guarded, "sqrt")
    return power(guarded, Estimate.of(1.0, terms.work) / p)


@quietly
def reduction(
    src: Array,
    algorithm: str,
    axes: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2.0,
    eps: float = 0.0,
    **keywords: Any,
) -> Expected:
    terms, attributes, dtype = begin(src, keywords, accumulates=algorithm in ("sum", "mul"))
    listed = range(src.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    reduced = tuple(axis % src.ndim for axis in listed)
    if algorithm in ("max", "min"):
        value = _extreme(algorithm, terms, reduced, type_of(src))
    elif algorithm.startswith("norm_lp"):
        value = _norm(algorithm, terms, reduced, p, eps)
    else:
        value = {"sum": total, "mul": product, "mean": average}[algorithm](terms, reduced)
    if not keepdims:
        value = value.rearranged(lambda each: each.squeeze(reduced))
    return attributes.finish(value, dtype)


def normalized_exponentials(given: Estimate, axes: Axes, log: bool, inf_as_zero: bool) -> Estimate:
    largest = extreme(np.maximum, given, axes, -np.inf)
    shifted = given - largest
    powers = activate(shifted, "exp").flushed()
    whole = total(powers, axes)
    value = shifted - activate(whole, "log") if log else (powers / whole).blurred(1)
    if inf_as_zero:
        masked = Estimate.of(-np.inf if log else 0.0, value.work)
        value = combine(masked, value, "select", largest.values == -np.inf)
    return value


@quietly
def softmax(
    src: Array, axis: int = -1, *, log: bool = False, inf_as_zero: bool = False, **keywords: Any
) -> Expected:
    given, attributes, dtype = begin(src, keywords)
    value = normalized_exponentials(given.as_float(), (axis % src.ndim,), log, inf_as_zero)
    return attributes.finish(value, dtype)


def _statistics(
    given: Estimate, mean: Any, variance: Any, rms: bool
) -> tuple[Estimate, Estimate, Estimate]:
    """The centred values, and each row's mean and variance as a column."""

    def column(fixed: Any) -> Estimate:
        return Estimate.of(fixed, given.work).as_float().rearranged(lambda each: each[..., None])

    axes = (len(given.shape) - 1,)
    centre = average(given, axes) if mean is None else column(mean)
    centred = given if rms else given - centre
    width = average(activate(centred, "square"), axes) if variance is None else column(variance)
    return centred, centre, width


@quietly
def layer_norm(
    src: Array,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    rms: bool = False,
    **keywords: Any,
) -> Expected:
    given, attributes, dtype = begin(src, keywords, operands=[scale, shift, mean, variance])
    centred, _, width = _statistics(given.as_float(), mean, variance, rms)
    value = centred / activate(width + float(eps), "sqrt").blurred(2)
    if scale is not None:
        value *= Estimate.of(scale, value.work)
    if shift is not None:
        value += Estimate.of(shift, value.work)
    return attributes.finish(value, dtype)


@quietly
def layer_norm_statistics(src: Array, *, rms: bool = False) -> tuple[Expected, Expected]:
    """The mean and biased variance that `save=True` returns."""
    work = F64 if type_of(src) is F64 else F32
    _, mean, variance = _statistics(Estimate.of(src, work).as_float(), None, None, rms)
    first, second = (row.rearranged(lambda each: each[..., 0]) for row in (mean, variance))
    return Expected(first, work), Expected(second, work)


def _begin_many(
    srcs: Sequence[Array], keywords: dict[str, Any], factors: Any = None, accumulates: bool = False
) -> tuple[list[Estimate], Attributes, DType]:
    scales, zero_points = (
        given if isinstance(given, list) else [given] * len(srcs)
        for given in (keywords.pop("src_scale", None), keywords.pop("src_zero_point", None))
    )
    attributes = Attributes(**keywords)
    dtype, work = attributes.types(srcs, scales=[*scales, factors], accumulates=accumulates)
    parts = [
        dequantize(src, work, scale, zero_point)
        for src, scale, zero_point in zip(srcs, scales, zero_points, strict=True)
    ]
    return parts, attributes, dtype


@quietly
def concat(srcs: Sequence[Array], axis: int, **keywords: Any) -> Expected:
    parts, attributes, dtype = _begin_many(srcs, keywords)
    if not all(part.is_integer for part in parts):
        parts = [part.as_float() for part in parts]
    values = np.concatenate([part.values for part in parts], axis)
    error = np.concatenate([part.error for part in parts], axis)
    return attributes.finish(Estimate(values, error, parts[0].work), dtype)


@quietly
def sum(srcs: Sequence[Array], scales: Sequence[float] | None = None, **keywords: Any) -> Expected:
    parts, attributes, dtype = _begin_many(srcs, keywords, scales, accumulates=True)
    if scales is not None:
        parts = [part * float(scale) for part, scale in zip(parts, scales, strict=True)]
    return attributes.finish(functools.reduce(operator.add, parts), dtype)
