"""The gradients of eltwise, PReLU, shuffle and softmax."""

from __future__ import annotations

import numpy as np

from primforge.bench.reference import primitives
from primforge.bench.reference.activations import activate
from primforge.bench.reference.backward.frame import Gradients, Upstream, backward_of, summed_to
from primforge.bench.reference.backward.slopes import leak, slope_at_result, slope_at_source
from primforge.bench.reference.estimate import Estimate, real, total


@backward_of(primitives.eltwise, "src")
def eltwise(
    upstream: Upstream,
    src: Estimate | None,
    algorithm: str,
    alpha: float | None = None,
    beta: float | None = None,
) -> Gradients:
    if src is None:
        slope = slope_at_result(upstream.saved["dst"], algorithm, alpha, beta)
    else:
        slope = slope_at_source(src, algorithm, alpha, beta)
    return {"src": lambda: upstream.gradient * slope}


@backward_of(primitives.prelu, "src", "weights")
def prelu(upstream: Upstream, src: Estimate, weights: Estimate) -> Gradients:
    gradient, below = upstream.gradient, real(np.minimum, src, 0.0, ulps=0)
    return {
        "src": lambda: gradient * leak(src, weights),
        "weights": lambda: summed_to(gradient * below, weights.shape),
    }


@backward_of(primitives.shuffle, "src")
def shuffle(upstream: Upstream, src: Estimate, groups: int, axis: int = 1) -> Gradients:
    size = src.shape[axis]
    back = np.argsort(np.arange(size).reshape(groups, size // groups).T.reshape(size))
    return {"src": lambda: upstream.gradient.rearranged(lambda each: each.take(back, axis))}


@backward_of(primitives.softmax, "src")
def softmax(
    upstream: Upstream,
    src: Estimate | None,
    axis: int = -1,
    *,
    log: bool = False,
    inf_as_zero: bool = False,
) -> Gradients:
    gradient = upstream.gradient
    axes, result = (axis % len(gradient.shape),), upstream.saved.get("dst")
    if result is None:
        assert src is not None
        result = primitives.normalized_exponentials(src, axes, log, inf_as_zero)
    if log:
        return {"src": lambda: gradient - activate(result, "exp").flushed() * total(gradient, axes)}
    return {"src": lambda: result * (gradient - total(gradient * result, axes))}
