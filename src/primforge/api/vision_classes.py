"""The primitives of vision models as classes, with their functions' parameters."""

from __future__ import annotations

from typing import Unpack

from primforge.api.operations import OPERATIONS
from primforge.api.primitive import Primitive
from primforge.api.request import Options, OptionsButSave, present
from primforge.api.vision_functions import Padding, PerAxis


class Convolution(Primitive):
    """`convolution` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            OPERATIONS["convolution"],
            (strides, padding, dilation, groups, algorithm),
            present({"src": src, "weights": weights}, bias=bias),
            options,
        )


class Deconvolution(Primitive):
    """`deconvolution` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            OPERATIONS["deconvolution"],
            (strides, padding, output_padding, dilation, groups),
            present({"src": src, "weights": weights}, bias=bias),
            options,
        )


class Pooling(Primitive):
    """`pooling` as a primitive."""

    def __init__(
        self,
        src: object,
        algorithm: str,
        kernel: PerAxis,
        *,
        strides: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["pooling"],
            (algorithm, kernel, strides, padding, dilation, ceil_mode),
            {"src": src},
            options,
        )


class BatchNorm(Primitive):
    """`batch_norm` as a primitive."""

    def __init__(
        self,
        src: object,
        scale: object = None,
        shift: object = None,
        *,
        mean: object = None,
        variance: object = None,
        eps: float = 1e-5,
        save: bool = False,
        **options: Unpack[OptionsButSave],
    ) -> None:
        super().__init__(
            OPERATIONS["batch_norm"],
            (eps, save),
            present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
            options,
        )


class GroupNorm(Primitive):
    """`group_norm` as a primitive."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            OPERATIONS["group_norm"],
            (groups, eps, save),
            present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
            options,
        )


class Resampling(Primitive):
    """`resampling` as a primitive."""

    def __init__(
        self,
        src: object,
        algorithm: str,
        sizes: PerAxis,
        *,
        coordinates: str = "half_pixel",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["resampling"], (algorithm, sizes, coordinates), {"src": src}, options
        )


class Prelu(Primitive):
    """`prelu` as a primitive."""

    def __init__(self, src: object, weights: object, **options: Unpack[Options]) -> None:
        super().__init__(OPERATIONS["prelu"], (), {"src": src, "weights": weights}, options)


class Lrn(Primitive):
    """`lrn` as a primitive."""

    def __init__(
        self,
        src: object,
        size: int,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        within_channel: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["lrn"], (size, alpha, beta, k, within_channel), {"src": src}, options
        )


class Shuffle(Primitive):
    """`shuffle` as a primitive."""

    def __init__(self, src: object, groups: int, axis: int = 1, **options: Unpack[Options]) -> None:
        super().__init__(OPERATIONS["shuffle"], (groups, axis), {"src": src}, options)
