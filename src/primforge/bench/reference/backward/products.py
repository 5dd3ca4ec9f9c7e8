"""The gradients of the layers that multiply, each of which is another sum of products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.bench.reference import convolutions, primitives
from primforge.bench.reference.backward.frame import Gradients, Upstream, backward_of, summed_to
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.convolutions import Multiply, in_groups, sliding, with_winograd
from primforge.bench.reference.estimate import Estimate, contraction, count, matrix_product
from primforge.bench.reference.windows import Window, windows

Moves = Sequence[Sequence[tuple[int, slice, slice]]]
"""For each axis, the taps with the steps at which they lie on the image, and where they lie."""


def _moves(along: Sequence[Window], steps: Estimate, image: Estimate) -> Moves:
    sizes = zip(along, steps.shape[2:], image.shape[2:], strict=True)
    return [list(window.meetings(count, size)) for window, count, size in sizes]


def _correlating(moves: Moves, groups: int, shape: tuple[int, ...]) -> Multiply:
    """For each tap, the product over the batch and the steps, in the shape of the weights."""

    def multiply(steps: Array, image: Array) -> Array:
        def rows(part: Array) -> Array:
            length = len(part) * math.prod(part.shape[2:])
            return part.swapaxes(0, 1).reshape(groups, part.shape[1] // groups, length)

        result = np.zeros(shape)
        for move in itertools.product(*moves):
            tap, at, on = zip(*move, strict=True)
            product = rows(steps[..., *at]) @ rows(image[..., *on]).swapaxes(1, 2)
            result[..., *tap] = product.reshape(shape[:2])
        return result

    return multiply


def _of_weights(
    steps: Estimate, image: Estimate, moves: Moves, groups: int, shape: tuple[int, ...]
) -> Estimate:
    depth = steps.shape[0] * math.prod(steps.shape[2:])
    return contraction(_correlating(moves, groups, shape), steps, image, depth)


def _of_bias(gradient: Estimate, bias: Estimate | None) -> Estimate:
    assert bias is not None
    shape = bias.shape + (1,) * (len(gradient.shape) - 2) * (len(bias.shape) == 1)
    return summed_to(gradient, shape).rearranged(lambda each: each.reshape(bias.shape))


@backward_of(convolutions.convolution, "src", "weights", "bias")
def convolution(
    upstream: Upstream,
    src: Estimate,
    weights: Estimate,
    bias: Estimate | None = None,
    *,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    algorithm: str = "direct",
) -> Gradients:
    gradient = upstream.gradient
    along = windows(len(src.shape) - 2, weights.shape[2:], strides, padding, dilation)
    moves = _moves(along, gradient, src)

    def of_source() -> Estimate:
        back = [[(tap, on, at) for tap, at, on in axis] for axis in moves]
        multiply = sliding(back, src.shape[2:])
        turned = in_groups(weights, groups).rearranged(lambda each: each.swapaxes(1, 2))
        value = contraction(multiply, gradient, turned, math.prod(turned.shape[2:]))
        return with_winograd(value, algorithm, along, multiply, gradient, turned)

    return {
        "src": of_source,
        "weights": lambda: _of_weights(gradient, src, moves, groups, weights.shape),
        "bias": lambda: _of_bias(gradient, bias),
    }


@backward_of(convolutions.deconvolution, "src", "weights", "bias")
def deconvolution(
    upstream: Upstream,
    src: Estimate,
    weights: Estimate,
    bias: Estimate | None = None,
    *,
    strides: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Gradients:
    gradient, depth = upstream.gradient, math.prod(weights.shape[1:])
    along = windows(len(src.shape) - 2, weights.shape[2:], strides, padding, dilation)
    moves = _moves(along, src, gradient)
    multiply = sliding(moves, src.shape[2:])
    return {
        "src": lambda: contraction(multiply, gradient, in_groups(weights, groups), depth),
        "weights": lambda: _of_weights(src, gradient, moves, groups, weights.shape),
        "bias": lambda: _of_bias(gradient, bias),
    }


@backward_of(primitives.matmul, "src", "weights", "bias")
def matmul(
    upstream: Upstream, src: Estimate, weights: Estimate, bias: Estimate | None = None
) -> Gradients:
    gradient, rows, columns = upstream.gradient, src, weights
    if len(weights.shape) == 1:
        columns, gradient = (
            it.rearranged(lambda each: each[..., None]) for it in (weights, gradient)
        )
    if len(src.shape) == 1:
        rows, gradient = (it.rearranged(lambda each: each[..., None, :]) for it in (src, gradient))

    def product(left: Estimate, right: Estimate, like: Estimate) -> Estimate:
        shape = (1,) * (len(gradient.shape) - len(like.shape)) + like.shape
        axes = tuple(axis for axis, size in enumerate(shape[:-2]) if size == 1)
        # A kernel may join a batch to the summed axis, and add all their terms in any order.
        depth = left.shape[-1] * count(gradient, axes)
        return contraction(lambda a, b: (a @ b).sum(axes).reshape(like.shape), left, right, depth)

    def turned(side: Estimate) -> Estimate:
        return side.rearranged(lambda each: each.swapaxes(-1, -2))

    def of_bias() -> Estimate:
        assert bias is not None
        return summed_to(upstream.gradient, bias.shape)

    return {
        "src": lambda: product(gradient, turned(columns), src),
        "weights": lambda: product(turned(rows), gradient, weights),
        "bias": of_bias,
    }


@backward_of(primitives.inner_product, "src", "weights", "bias")
def inner_product(
    upstream: Upstream, src: Estimate, weights: Estimate, bias: Estimate | None = None
) -> Gradients:
    gradient, depth = upstream.gradient, math.prod(src.shape[1:])

    def product(left: Estimate, right: Estimate, like: Estimate) -> Estimate:
        value = matrix_product(left, right.rearranged(lambda each: each.reshape(len(each), depth)))
        return value.rearranged(lambda each: each.reshape(like.shape))

    return {
        "src": lambda: product(gradient, weights, src),
        "weights": lambda: product(gradient.rearranged(np.transpose), src, weights),
        "bias": lambda: _of_bias(gradient, bias),
    }
