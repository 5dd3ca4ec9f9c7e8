"""Batch and group normalisation, which differ in the elements that share their statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primforge.bench.reference.activations import activate
from primforge.bench.reference.attributes import Expected
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Axes, Estimate, average
from primforge.bench.reference.primitives import begin, quietly


def populations(given: Estimate, groups: int | None) -> tuple[Estimate, Axes]:
    """The values with three axes, and those of the three along which statistics are taken."""
    batch, channels, *spatial = given.shape
    count, axes = (channels, (0, 2)) if groups is None else (groups, (2,))
    shape = (batch, count, math.prod(spatial) * (1 if groups is None else channels // groups))
    return given.as_float().rearranged(lambda each: each.reshape(shape)), axes


def moments(rows: Estimate, axes: Axes, mean: Any, variance: Any) -> tuple[Estimate, Estimate]:
    def column(fixed: Any) -> Estimate:
        return Estimate.of(fixed, rows.work).as_float().rearranged(lambda each: each[..., None])

    centre = average(rows, axes) if mean is None else column(mean)
    if variance is not None:
        return centre, column(variance)
    return centre, average(activate(rows - centre, "square"), axes)


@quietly
def _normalized(
    src: Array,
    groups: int | None,
    scale: Any,
    shift: Any,
    mean: Any,
    variance: Any,
    eps: float,
    keywords: dict[str, Any],
) -> Expected:
    given, attributes, dtype = begin(src, keywords, operands=[scale, shift, mean, variance])
    rows, axes = populations(given, groups)
    centre, width = moments(rows, axes, mean, variance)
    value = (rows - centre) / activate(width + float(eps), "sqrt").blurred(2)
    value = value.rearranged(lambda each: each.reshape(src.shape))

    def by_channel(numbers: Any) -> Estimate:
        return Estimate.of(np.reshape(numbers, (-1, *[1] * (src.ndim - 2))), value.work)

    if scale is not None:
        value *= by_channel(scale)
    if shift is not None:
        value += by_channel(shift)
    return attributes.finish(value, dtype)


def batch_norm(
    src: Array,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    **keywords: Any,
) -> Expected:
    return _normalized(src, None, scale, shift, mean, variance, eps, keywords)


def group_norm(
    src: Array,
    groups: int,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    **keywords: Any,
) -> Expected:
    return _normalized(src, int(groups), scale, shift, mean, variance, eps, keywords)


@quietly
def _statistics(
    src: Array, groups: int | None, keywords: dict[str, Any]
) -> tuple[Expected, Expected]:
    rows, axes = populations(begin(src, keywords)[0], groups)
    mean, variance = (
        Expected(moment.rearranged(lambda each: each.squeeze(axes)), rows.work)
        for moment in moments(rows, axes, None, None)
    )
    return mean, variance


def batch_norm_statistics(src: Array, **keywords: Any) -> tuple[Expected, Expected]:
    """The mean and biased variance that `save=True` returns, each (C,)."""
    return _statistics(src, None, keywords)


def group_norm_statistics(src: Array, groups: int, **keywords: Any) -> tuple[Expected, Expected]:
    """The mean and biased variance that `save=True` returns, each (N, groups)."""
    return _statistics(src, int(groups), keywords)
