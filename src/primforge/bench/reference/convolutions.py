"""Convolution and its transpose, as one matrix product for each tap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from primforge.bench.reference.attributes import Attributes, Expected
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, contraction, finite_sizes
from primforge.bench.reference.primitives import begin_product, quietly
from primforge.bench.reference.windows import Window, per_axis, windows
from primforge.core.dtypes import DType

# Of the largest sum of absolute products in the result, when working in f32.
_WINOGRAD_ERROR = 2e-5

Multiply = Callable[[Array, Array], Array]


def sliding(moves: Sequence[Iterable[tuple[int, slice, slice]]], sizes: Sequence[int]) -> Multiply:
    """The product of a source and weights of (groups, outputs, inputs, ...).

    `moves` has, for each axis, the taps with the part of the result and of the source they join.
    """
    taps = [tuple(zip(*each, strict=True)) for each in itertools.product(*moves)]

    def multiply(src: Array, weights: Array) -> Array:
        batch, (groups, outputs, inputs) = len(src), weights.shape[:3]
        result = np.zeros((batch, groups * outputs, *sizes), src.dtype)
        for tap, written, read in taps:
            part, matrices = src[..., *read], np.ascontiguousarray(weights[..., *tap])
            pixels = part.reshape(batch, groups, inputs, math.prod(part.shape[2:]))
            # NumPy's matmul is slow on the many tiny matrices of a depthwise layer.
            products = matrices * pixels if inputs == 1 else matrices @ pixels
            result[..., *written] += products.reshape(batch, groups * outputs, *part.shape[2:])
        return result

    return multiply


def in_groups(weights: Estimate, groups: int) -> Estimate:
    first, *rest = weights.shape
    return weights.rearranged(lambda each: each.reshape(groups, first // groups, *rest))


def _winograd_error(multiply: Multiply, left: Estimate, right: Estimate) -> float:
    """The transforms mix a tile's pixels, so each may inherit its largest neighbour's error."""
    sides = [each.as_float().values for each in (left, right)]
    if not all(np.isfinite(each).all() for each in sides):
        return math.inf
    finer = float(np.finfo(left.work.numpy).eps / np.finfo(np.float32).eps)
    return _WINOGRAD_ERROR * finer * float(multiply(*map(finite_sizes, sides)).max(initial=0.0))


def with_winograd(
    value: Estimate, algorithm: str, along: Sequence[Window], multiply: Multiply, *sides: Estimate
) -> Estimate:
    """The product of `sides`, with room for the transforms if they are permitted and apply."""
    is_dense_3x3 = [(each.taps, each.stride, each.dilation) for each in along] == [(3, 1, 1)] * 2
    if algorithm == "direct" or not is_dense_3x3 or value.is_integer:
        return value
    return Estimate(value.values, value.error + _winograd_error(multiply, *sides), value.work)


def _finish(value: Estimate, bias: Any, attributes: Attributes, dtype: DType) -> Expected:
    if bias is not None:
        addend = Estimate.of(bias, value.work)
        if len(addend.shape) == 1:
            spatial = tuple(range(1, len(value.shape) - 1))
            addend = addend.rearranged(lambda each: np.expand_dims(each, spatial))
        value += addend
    return attributes.finish(value, dtype)


@quietly
def convolution(
    src: Array,
    weights: Array,
    bias: Any = None,
    *,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    algorithm: str = "direct",
    **keywords: Any,
) -> Expected:
    left, right, attributes, dtype = begin_product(src, weights, bias, **keywords)
    along = windows(src.ndim - 2, weights.shape[2:], strides, padding, dilation)
    axes = list(zip(along, src.shape[2:], strict=True))
    sizes = [window.steps(size) for window, size in axes]
    multiply = sliding([window.meetings(window.steps(size), size) for window, size in axes], sizes)
    right = in_groups(right, groups)
    value = contraction(multiply, left, right, math.prod(weights.shape[1:]))
    value = with_winograd(value, algorithm, along, multiply, left, right)
    return _finish(value, bias, attributes, dtype)


@quietly
def deconvolution(
    src: Array,
    weights: Array,
    bias: Any = None,
    *,
    strides: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **keywords: Any,
) -> Expected:
    left, right, attributes, dtype = begin_product(src, weights, bias, **keywords)
    along = windows(src.ndim - 2, weights.shape[2:], strides, padding, dilation)
    sizes, moves = [], []
    extras = per_axis(output_padding, len(along))
    for window, steps, extra in zip(along, src.shape[2:], extras, strict=True):
        sizes.append(window.covered(steps) + int(extra))
        # The window slides over the result, and takes one step for each pixel of the source.
        moves.append([(tap, to, at) for tap, at, to in window.meetings(steps, sizes[-1])])
    right = in_groups(right, groups).rearranged(lambda each: each.swapaxes(1, 2))
    value = contraction(sliding(moves, sizes), left, right, math.prod(right.shape[2:]))
    return _finish(value, bias, attributes, dtype)
