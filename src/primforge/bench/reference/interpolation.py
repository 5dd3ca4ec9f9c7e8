"""Resampling, an axis at a time. Positions are fractions of integers, so none is rounded."""

from __future__ import annotations

from typing import Any

import numpy as np

from primforge.bench.reference.attributes import Expected
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, finite_sizes, real
from primforge.bench.reference.primitives import begin, quietly
from primforge.bench.reference.windows import per_axis

COORDINATES = ("half_pixel", "align_corners", "asymmetric")


def positions(coordinates: str, old: int, new: int) -> tuple[Array, int]:
    """Where each result lies in the source, as numerators and their denominator."""
    steps = np.arange(new)
    if coordinates == "half_pixel":
        return (2 * steps + 1) * old - new, 2 * max(new, 1)
    if coordinates == "align_corners":
        return steps * (old - 1), max(new - 1, 1)
    return steps * old, max(new, 1)


def _taken(given: Estimate, axis: int, places: Array) -> Estimate:
    return given.rearranged(lambda each: each.take(places, axis))


def _nearest(given: Estimate, axis: int, size: int, coordinates: str) -> Estimate:
    numerators, denominator = positions(coordinates, given.shape[axis], size)
    half = 0 if coordinates == "asymmetric" else denominator
    return _taken(given, axis, (2 * numerators + half) // (2 * denominator))


def _linear(given: Estimate, axis: int, size: int, coordinates: str) -> Estimate:
    numerators, denominator = positions(coordinates, given.shape[axis], size)
    clamped = np.clip(numerators, 0, (given.shape[axis] - 1) * denominator)
    whole, rest = np.divmod(clamped, denominator)
    # A neighbour of no weight is not read, so that its NaN goes nowhere.
    below, above = (_taken(given.as_float(), axis, each) for each in (whole, whole + (rest > 0)))
    if size == given.shape[axis]:
        return below
    share = (rest / denominator).reshape(size, *[1] * (len(given.shape) - axis - 1))
    mixed = real(lambda a, b: np.where(share > 0, a * (1 - share) + b * share, a), below, above)
    # A weight is rounded at the size of 1, however small it is.
    return mixed.blurred(2, of=finite_sizes(below.values) + finite_sizes(above.values))


@quietly
def resampling(
    src: Array, algorithm: str, sizes: Any, *, coordinates: str = "half_pixel", **keywords: Any
) -> Expected:
    value, attributes, dtype = begin(src, keywords)
    resample = {"nearest": _nearest, "linear": _linear}[algorithm]
    for axis, size in enumerate(per_axis(sizes, src.ndim - 2), 2):
        value = resample(value, axis, int(size), coordinates)
    return attributes.finish(value, dtype)
