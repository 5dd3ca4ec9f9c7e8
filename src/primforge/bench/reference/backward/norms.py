"""The gradients of the normalisations, which differ in the elements that share their statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primforge.bench.reference import channel_norms, primitives
from primforge.bench.reference.activations import activate
from primforge.bench.reference.backward.frame import Gradients, Upstream, backward_of, summed_to
from primforge.bench.reference.estimate import Axes, Estimate, average

Gather = Callable[[Estimate], tuple[Estimate, Axes]]
"""Reshapes a tensor, and says along which axes statistics are then taken. The last is one."""


def _column(row: Estimate) -> Estimate:
    return row.rearranged(lambda each: each[..., None])


def _normalization(
    upstream: Upstream,
    src: Estimate,
    affine: tuple[Estimate | None, Estimate | None],
    fixed: tuple[Estimate | None, Estimate | None],
    eps: float,
    gather: Gather,
    *,
    trailing: int = 0,
    rms: bool = False,
) -> Gradients:
    """`trailing` is the number of the source's axes that follow those of the scale and shift."""
    rows, axes = gather(src)
    mean, variance = (
        upstream.saved.get(name) if given is None else given
        for name, given in zip(("mean", "variance"), fixed, strict=True)
    )
    centred = rows if rms else rows - (average(rows, axes) if mean is None else _column(mean))
    width = average(centred * centred, axes) if variance is None else _column(variance)
    deviation = activate(width + float(eps), "sqrt").blurred(2)
    normal, gradient, (scale, shift) = centred / deviation, upstream.gradient, affine

    def aligned(parameter: Estimate) -> Estimate:
        return parameter.rearranged(lambda each: each.reshape(each.shape + (1,) * trailing))

    def like_source(value: Estimate) -> Estimate:
        return value.rearranged(lambda each: each.reshape(src.shape))

    def of_source() -> Estimate:
        own, _ = gather(gradient if scale is None else gradient * aligned(scale))
        # A kernel may scale each term by itself before it takes one from the other.
        value = own.blurred(2)
        if fixed[0] is None and not rms:
            value -= average(own, axes).blurred(2)
        if fixed[1] is None:
            share = average(own * normal, axes)
            value -= (normal * share).blurred(2)
        return like_source(value / deviation)

    def of(parameter: Estimate | None, terms: Estimate) -> Estimate:
        assert parameter is not None
        found = summed_to(terms, aligned(parameter).shape)
        return found.rearranged(lambda each: each.reshape(parameter.shape))

    return {
        "src": of_source,
        "scale": lambda: of(scale, gradient * like_source(normal)),
        "shift": lambda: of(shift, gradient),
    }


def _fixed(src: Estimate, *statistics: Any) -> tuple[Estimate | None, Estimate | None]:
    mean, variance = (
        None if each is None else Estimate.of(each, src.work).as_float() for each in statistics
    )
    return mean, variance


@backward_of(primitives.layer_norm, "src", "scale", "shift")
def layer_norm(
    upstream: Upstream,
    src: Estimate,
    scale: Estimate | None = None,
    shift: Estimate | None = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    rms: bool = False,
) -> Gradients:
    fixed, axes = _fixed(src, mean, variance), (len(src.shape) - 1,)
    return _normalization(
        upstream, src, (scale, shift), fixed, eps, lambda each: (each, axes), rms=rms
    )


def _by_channel(
    upstream: Upstream,
    src: Estimate,
    groups: int | None,
    scale: Estimate | None = None,
    shift: Estimate | None = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
) -> Gradients:
    return _normalization(
        upstream,
        src,
        (scale, shift),
        _fixed(src, mean, variance),
        eps,
        lambda each: channel_norms.populations(each, groups),
        trailing=len(src.shape) - 2,
    )


group_norm = backward_of(channel_norms.group_norm, "src", "scale", "shift")(_by_channel)


@backward_of(channel_norms.batch_norm, "src", "scale", "shift")
def batch_norm(
    upstream: Upstream,
    src: Estimate,
    scale: Estimate | None = None,
    shift: Estimate | None = None,
    *,
    mean: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
) -> Gradients:
    return _by_channel(upstream, src, None, scale, shift, mean=mean, variance=variance, eps=eps)
