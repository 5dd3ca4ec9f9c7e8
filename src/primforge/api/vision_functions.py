"""The primitives of vision models as functions. Their tensors are (N, C, spatial axes...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from primforge.api.dispatch import call
from primforge.api.operations import OPERATIONS
from primforge.api.request import Options, OptionsButSave, present

PerAxis = int | Sequence[int]
"""One number for all the spatial axes, or one for each."""

Padding = int | Sequence[int | Sequence[int]]
"""As `PerAxis`, where an axis may have a (before, after) pair."""


def convolution(
    src: object,
    weights: object,
    bias: object = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "direct",
    **options: Unpack[Options],
) -> Any:
    """`src` (N, I, ...) correlated with `weights` (O, I / groups, ...), plus `bias` (O,)."""
    return call(
        OPERATIONS["convolution"],
        (strides, padding, dilation, groups, algorithm),
        present({"src": src, "weights": weights}, bias=bias),
        options,
    )


def deconvolution(
    src: object,
    weights: object,
    bias: object = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **options: Unpack[Options],
) -> Any:
    """The transpose of a convolution: `src` is (N, I, ...) and `weights` (I, O / groups, ...)."""
    return call(
        OPERATIONS["deconvolution"],
        (strides, padding, output_padding, dilation, groups),
        present({"src": src, "weights": weights}, bias=bias),
        options,
    )


def pooling(
    src: object,
    algorithm: str,
    kernel: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    **options: Unpack[Options],
) -> Any:
    """The maximum or the average of each window. `strides` is by default the `kernel`."""
    return call(
        OPERATIONS["pooling"],
        (algorithm, kernel, strides, padding, dilation, ceil_mode),
        {"src": src},
        options,
    )


def batch_norm(
    src: object,
    scale: object = None,
    shift: object = None,
    *,
    mean: object = None,
    variance: object = None,
    eps: float = 1e-5,
    save: bool = False,
    **options: Unpack[OptionsButSave],
) -> Any:
    """Normalise each channel over the batch. `save` returns `.dst`, `.mean` and `.variance`."""
    return call(
        OPERATIONS["batch_norm"],
        (eps, save),
        present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
        options,
    )


def group_norm(
    src: object,
    groups: int,
    scale: object = None,
    shift: object = None,
    *,
    mean: object = None,
    variance: object = None,
    eps: float = 1e-5,
    save: bool = False,
    **options: Unpack[OptionsButSave],
) -> Any:
    """Normalise each group of channels of each image. The statistics are (N, groups)."""
    return call(
        OPERATIONS["group_norm"],
        (groups, eps, save),
        present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
        options,
    )


def resampling(
    src: object,
    algorithm: str,
    sizes: PerAxis,
    *,
    coordinates: str = "half_pixel",
    **options: Unpack[Options],
) -> Any:
    """`src` resized to the spatial `sizes`, by "nearest" or "linear" interpolation."""
    return call(OPERATIONS["resampling"], (algorithm, sizes, coordinates), {"src": src}, options)


def prelu(src: object, weights: object, **options: Unpack[Options]) -> Any:
    """`src` where it is positive, and `src * weights` elsewhere."""
    return call(OPERATIONS["prelu"], (), {"src": src, "weights": weights}, options)


def lrn(
    src: object,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Local response normalisation: `src * (k + alpha * mean of nearby squares) ** -beta`."""
    return call(OPERATIONS["lrn"], (size, alpha, beta, k, within_channel), {"src": src}, options)


def shuffle(src: object, groups: int, axis: int = 1, **options: Unpack[Options]) -> Any:
    """Cut `axis` into `groups`, and take an element from each group in turn."""
    return call(OPERATIONS["shuffle"], (groups, axis), {"src": src}, options)
