"""The gradients of pooling, resampling and LRN: each result hands its own back to what it read."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from primforge.bench.reference import interpolation, neighbourhoods
from primforge.bench.reference.activations import power
from primforge.bench.reference.backward.frame import Gradients, Upstream, backward_of
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, finite_sizes, total_by
from primforge.bench.reference.neighbourhoods import Box, box_counts, box_total
from primforge.bench.reference.windows import Window, per_axis, windows


def _meetings(box: Box, shape: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """For each tap in row-major order, the results whose windows have it, and where it lies."""
    along = [
        [each[1:] for each in window.meetings(steps, shape[axis] + min(window.after, 0))]
        for axis, (window, steps) in box.items()
    ]
    return [tuple(zip(*each, strict=True)) for each in itertools.product(*along)]


def _first_maxima(values: Array, box: Box, shape: tuple[int, ...]) -> Array:
    """For each result, its tap's place among the meetings. A NaN is larger than any number."""
    best, winners = np.zeros(shape), np.full(shape, -1)
    for number, (written, read) in enumerate(_meetings(box, values.shape)):
        old, new = best[..., *written], values[..., *read]
        wins = (winners[..., *written] < 0) | (new > old) | (np.isnan(new) & ~np.isnan(old))
        old[wins], winners[..., *written][wins] = new[wins], number
    return winners


@backward_of(neighbourhoods.pooling, "src")
def pooling(
    upstream: Upstream,
    src: Estimate,
    algorithm: str,
    kernel: Any,
    *,
    strides: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Gradients:
    terms, rank = upstream.gradient, len(src.shape) - 2
    along = windows(rank, kernel, kernel if strides is None else strides, padding, dilation)
    box = {axis: (window, terms.shape[axis]) for axis, window in enumerate(along, 2)}
    winners = _first_maxima(src.values, box, terms.shape) if algorithm == "max" else None
    if winners is None:
        counts = box_counts(src.shape, box, with_padding=algorithm == "avg_include_padding")
        terms = (terms / Estimate.of(np.maximum(counts, 1), terms.work)).blurred(1)

    def hand_back(given: Array) -> Array:
        result = np.zeros(src.shape)
        for number, (written, read) in enumerate(_meetings(box, src.shape)):
            takes = winners is None or winners[..., *written] == number
            result[..., *read] += np.where(takes, given[..., *written], 0.0)
        return result

    return {"src": lambda: total_by(hand_back, terms, math.prod(each.taps for each in along))}


def _added_at(places: Array, axis: int, size: int, terms: Array) -> Array:
    result = np.zeros((*terms.shape[:axis], size, *terms.shape[axis + 1 :]))
    np.add.at(np.moveaxis(result, axis, 0), places, np.moveaxis(terms, axis, 0))
    return result


def _unsampled(terms: Estimate, axis: int, size: int, algorithm: str, coordinates: str) -> Estimate:
    numerators, denominator = interpolation.positions(coordinates, size, terms.shape[axis])
    if algorithm == "nearest":
        half = 0 if coordinates == "asymmetric" else denominator
        places = (2 * numerators + half) // (2 * denominator)
    else:
        whole, rest = np.divmod(np.clip(numerators, 0, (size - 1) * denominator), denominator)
        # A neighbour of no weight gets nothing, not even a NaN.
        (between,) = np.nonzero(rest)
        places = np.concatenate([whole, whole[between] + 1])
        shares = np.concatenate([denominator - rest, rest[between]]) / denominator
        shares = shares.reshape(len(shares), *[1] * (len(terms.shape) - axis - 1))
        origins = np.concatenate([np.arange(len(whole)), between])
        taken = terms.rearranged(lambda each: each.take(origins, axis))
        # A weight is rounded at the size of 1, however small it is.
        terms = Estimate(taken.values * shares, taken.error * shares, terms.work)
        terms = terms.blurred(3, of=finite_sizes(taken.values))
    length = int(np.bincount(places).max(initial=0))
    return total_by(functools.partial(_added_at, places, axis, size), terms, length)


@backward_of(interpolation.resampling, "src")
def resampling(
    upstream: Upstream,
    src: Estimate,
    algorithm: str,
    sizes: Any,
    *,
    coordinates: str = "half_pixel",
) -> Gradients:
    value = upstream.gradient
    for axis, size in enumerate(per_axis(sizes, len(src.shape) - 2), 2):
        if size != src.shape[axis]:
            value = _unsampled(value, axis, src.shape[axis], algorithm, coordinates)
    return {"src": lambda: value}


@backward_of(neighbourhoods.lrn, "src")
def lrn(
    upstream: Upstream,
    src: Estimate,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
) -> Gradients:
    axes, half = range(2, len(src.shape)) if within_channel else [1], (int(size) - 1) // 2
    # The window is centred, so an element lies in the windows of those that lie in its own.
    box = {axis: (Window(2 * half + 1, 1, 1, half, half), src.shape[axis]) for axis in axes}
    count = float(int(size) ** len(axes))
    base = (box_total(src * src, box) * float(alpha) / count).blurred(1) + float(k)
    direct = upstream.gradient * power(base, -float(beta))
    pull = box_total((direct * src / base).blurred(2), box) * src
    return {"src": lambda: direct - (pull * float(alpha) * (2 * float(beta)) / count).blurred(2)}
