"""The backward passes as functions.

Each takes the gradient of the result and then the forward function's arguments, and also `saved`,
`wrt` and `accumulate`. It returns a record of gradients that are named like the inputs.
"""

from __future__ import annotations

from typing import Any, Unpack

from primforge.api.backward import AttentionBackwardOptions, BackwardOptions, call_backward
from primforge.api.request import present
from primforge.api.vision_functions import Padding, PerAxis


def matmul_backward(
    diff_dst: object,
    src: object,
    weights: object,
    bias: object = None,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.weights` and `.bias`, each summed over its broadcast axes."""
    tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
    return call_backward("matmul_backward", (), tensors, options)


def inner_product_backward(
    diff_dst: object,
    src: object,
    weights: object,
    bias: object = None,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.weights` and `.bias`."""
    tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
    return call_backward("inner_product_backward", (), tensors, options)


def convolution_backward(
    diff_dst: object,
    src: object,
    weights: object,
    bias: object = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "direct",
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.weights` and `.bias`."""
    tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
    return call_backward(
        "convolution_backward", (strides, padding, dilation, groups, algorithm), tensors, options
    )


def deconvolution_backward(
    diff_dst: object,
    src: object,
    weights: object,
    bias: object = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.weights` and `.bias`."""
    tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
    return call_backward(
        "deconvolution_backward",
        (strides, padding, output_padding, dilation, groups),
        tensors,
        options,
    )


def eltwise_backward(
    diff_dst: object,
    src: object,
    algorithm: str,
    alpha: float | None = None,
    beta: float | None = None,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradient `.src`. For some algorithms `saved` can stand in for `src`."""
    return call_backward(
        "eltwise_backward", (algorithm, alpha, beta), {"diff_dst": diff_dst, "src": src}, options
    )


def softmax_backward(
    diff_dst: object,
    src: object,
    axis: int = -1,
    *,
    log: bool = False,
    inf_as_zero: bool = False,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradient `.src`. With `saved`, `src` may be None."""
    return call_backward(
        "softmax_backward", (axis, log, inf_as_zero), {"diff_dst": diff_dst, "src": src}, options
    )


def layer_norm_backward(
    diff_dst: object,
    src: object,
    scale: object = None,
    shift: object = None,
    *,
    mean: object = None,
    variance: object = None,
    eps: float = 1e-5,
    rms: bool = False,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.scale` and `.shift`."""
    tensors = present(
        {"diff_dst": diff_dst, "src": src}, scale=scale, shift=shift, mean=mean, variance=variance
    )
    return call_backward("layer_norm_backward", (eps, rms, True), tensors, options)


def batch_norm_backward(
    diff_dst: object,
    src: object,
    scale: object = None,
    shift: object = None,
    *,
    mean: object = None,
    variance: object = None,
    eps: float = 1e-5,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.scale` and `.shift`."""
    tensors = present(
        {"diff_dst": diff_dst, "src": src}, scale=scale, shift=shift, mean=mean, variance=variance
    )
    return call_backward("batch_norm_backward", (eps, True), tensors, options)


def group_norm_backward(
    diff_dst: object,
    src: object,
    groups: int,
    scale: object = None,
    shift: object = None,
    *,
    mean: object = None,
    variance: object = None,
    eps: float = 1e-5,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradients `.src`, `.scale` and `.shift`."""
    tensors = present(
        {"diff_dst": diff_dst, "src": src}, scale=scale, shift=shift, mean=mean, variance=variance
    )
    return call_backward("group_norm_backward", (groups, eps, True), tensors, options)


def pooling_backward(
    diff_dst: object,
    src: object,
    algorithm: str,
    kernel: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradient `.src`. That of a window's maximum goes to the first."""
    return call_backward(
        "pooling_backward",
        (algorithm, kernel, strides, padding, dilation, ceil_mode),
        {"diff_dst": diff_dst, "src": src},
        options,
    )


def resampling_backward(
    diff_dst: object,
    src: object,
    algorithm: str,
    sizes: PerAxis,
    *,
    coordinates: str = "half_pixel",
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradient `.src`."""
    return call_backward(
        "resampling_backward",
        (algorithm, sizes, coordinates),
        {"diff_dst": diff_dst, "src": src},
        options,
    )


def prelu_backward(
    diff_dst: object, src: object, weights: object, **options: Unpack[BackwardOptions]
) -> Any:
    """The gradients `.src` and `.weights`."""
    return call_backward(
        "prelu_backward", (), {"diff_dst": diff_dst, "src": src, "weights": weights}, options
    )


def lrn_backward(
    diff_dst: object,
    src: object,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    **options: Unpack[BackwardOptions],
) -> Any:
    """The gradient `.src`."""
    return call_backward(
        "lrn_backward",
        (size, alpha, beta, k, within_channel),
        {"diff_dst": diff_dst, "src": src},
        options,
    )


def shuffle_backward(
    diff_dst: object, src: object, groups: int, axis: int = 1, **options: Unpack[BackwardOptions]
) -> Any:
    """The gradient `.src`."""
    return call_backward(
        "shuffle_backward", (groups, axis), {"diff_dst": diff_dst, "src": src}, options
    )


def attention_backward(
    diff_dst: object,
    query: object,
    key: object,
    value: object,
    mask: object = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    kv_lengths: object = None,
    **options: Unpack[AttentionBackwardOptions],
) -> Any:
    """The gradients `.query`, `.key` and `.value`, and `.mask` if `wrt` asks."""
    tensors = present(
        {"diff_dst": diff_dst, "query": query, "key": key, "value": value},
        mask=mask,
        kv_lengths=kv_lengths,
    )
    return call_backward("attention_backward", (causal, scale, True), tensors, options)
