"""The backward passes as classes, with their functions' parameters."""

from __future__ import annotations

from typing import Unpack

from primforge.api.backward import AttentionBackwardOptions, BackwardOptions, BackwardPrimitive
from primforge.api.request import present
from primforge.api.vision_functions import Padding, PerAxis


class MatmulBackward(BackwardPrimitive):
    """`matmul_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        weights: object,
        bias: object = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
        super().__init__("matmul_backward", (), tensors, options)


class InnerProductBackward(BackwardPrimitive):
    """`inner_product_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        weights: object,
        bias: object = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
        super().__init__("inner_product_backward", (), tensors, options)


class ConvolutionBackward(BackwardPrimitive):
    """`convolution_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
        super().__init__(
            "convolution_backward",
            (strides, padding, dilation, groups, algorithm),
            tensors,
            options,
        )


class DeconvolutionBackward(BackwardPrimitive):
    """`deconvolution_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        tensors = present({"diff_dst": diff_dst, "src": src, "weights": weights}, bias=bias)
        super().__init__(
            "deconvolution_backward",
            (strides, padding, output_padding, dilation, groups),
            tensors,
            options,
        )


class EltwiseBackward(BackwardPrimitive):
    """`eltwise_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        algorithm: str,
        alpha: float | None = None,
        beta: float | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__(
            "eltwise_backward",
            (algorithm, alpha, beta),
            {"diff_dst": diff_dst, "src": src},
            options,
        )


class SoftmaxBackward(BackwardPrimitive):
    """`softmax_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        axis: int = -1,
        *,
        log: bool = False,
        inf_as_zero: bool = False,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__(
            "softmax_backward",
            (axis, log, inf_as_zero),
            {"diff_dst": diff_dst, "src": src},
            options,
        )


class LayerNormBackward(BackwardPrimitive):
    """`layer_norm_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        tensors = present(
            {"diff_dst": diff_dst, "src": src},
            scale=scale,
            shift=shift,
            mean=mean,
            variance=variance,
        )
        super().__init__("layer_norm_backward", (eps, rms, True), tensors, options)


class BatchNormBackward(BackwardPrimitive):
    """`batch_norm_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        scale: object = None,
        shift: object = None,
        *,
        mean: object = None,
        variance: object = None,
        eps: float = 1e-5,
        **options: Unpack[BackwardOptions],
    ) -> None:
        tensors = present(
            {"diff_dst": diff_dst, "src": src},
            scale=scale,
            shift=shift,
            mean=mean,
            variance=variance,
        )
        super().__init__("batch_norm_backward", (eps, True), tensors, options)


class GroupNormBackward(BackwardPrimitive):
    """`group_norm_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        tensors = present(
            {"diff_dst": diff_dst, "src": src},
            scale=scale,
            shift=shift,
            mean=mean,
            variance=variance,
        )
        super().__init__("group_norm_backward", (groups, eps, True), tensors, options)


class PoolingBackward(BackwardPrimitive):
    """`pooling_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            "pooling_backward",
            (algorithm, kernel, strides, padding, dilation, ceil_mode),
            {"diff_dst": diff_dst, "src": src},
            options,
        )


class ResamplingBackward(BackwardPrimitive):
    """`resampling_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        algorithm: str,
        sizes: PerAxis,
        *,
        coordinates: str = "half_pixel",
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__(
            "resampling_backward",
            (algorithm, sizes, coordinates),
            {"diff_dst": diff_dst, "src": src},
            options,
        )


class PreluBackward(BackwardPrimitive):
    """`prelu_backward` as a primitive."""

    def __init__(
        self, diff_dst: object, src: object, weights: object, **options: Unpack[BackwardOptions]
    ) -> None:
        super().__init__(
            "prelu_backward", (), {"diff_dst": diff_dst, "src": src, "weights": weights}, options
        )


class LrnBackward(BackwardPrimitive):
    """`lrn_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        size: int,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        within_channel: bool = False,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__(
            "lrn_backward",
            (size, alpha, beta, k, within_channel),
            {"diff_dst": diff_dst, "src": src},
            options,
        )


class ShuffleBackward(BackwardPrimitive):
    """`shuffle_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        groups: int,
        axis: int = 1,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__(
            "shuffle_backward", (groups, axis), {"diff_dst": diff_dst, "src": src}, options
        )


class AttentionBackward(BackwardPrimitive):
    """`attention_backward` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        tensors = present(
            {"diff_dst": diff_dst, "query": query, "key": key, "value": value},
            mask=mask,
            kv_lengths=kv_lengths,
        )
        super().__init__("attention_backward", (causal, scale, True), tensors, options)
