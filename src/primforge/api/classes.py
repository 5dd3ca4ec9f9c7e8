"""The primitives as classes, with their functions' parameters: describe once, run many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from primforge.api.operations import OPERATIONS
from primforge.api.primitive import Primitive
from primforge.api.request import Options, listed_sources, present


class Reorder(Primitive):
    """`reorder` as a primitive."""

    def __init__(self, src: object, **options: Unpack[Options]) -> None:
        super().__init__(OPERATIONS["reorder"], (), {"src": src}, options)


class Matmul(Primitive):
    """`matmul` as a primitive."""

    def __init__(
        self, src: object, weights: object, bias: object = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(
            OPERATIONS["matmul"], (), present({"src": src, "weights": weights}, bias=bias), options
        )


class InnerProduct(Primitive):
    """`inner_product` as a primitive."""

    def __init__(
        self, src: object, weights: object, bias: object = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(
            OPERATIONS["inner_product"],
            (),
            present({"src": src, "weights": weights}, bias=bias),
            options,
        )


class Reduction(Primitive):
    """`reduction` as a primitive."""

    def __init__(
        self,
        src: object,
        algorithm: str,
        axes: int | Sequence[int] | None = None,
        *,
        keepdims: bool = False,
        p: float = 2.0,
        eps: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["reduction"], (algorithm, axes, keepdims, p, eps), {"src": src}, options
        )


class Eltwise(Primitive):
    """`eltwise` as a primitive."""

    def __init__(
        self,
        src: object,
        algorithm: str,
        alpha: float | None = None,
        beta: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(OPERATIONS["eltwise"], (algorithm, alpha, beta), {"src": src}, options)


class Binary(Primitive):
    """`binary` as a primitive."""

    def __init__(
        self,
        src: object,
        src1: object,
        algorithm: str,
        *,
        condition: object = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["binary"],
            (algorithm,),
            present({"src": src, "src1": src1}, condition=condition),
            options,
        )


class Softmax(Primitive):
    """`softmax` as a primitive."""

    def __init__(
        self,
        src: object,
        axis: int = -1,
        *,
        log: bool = False,
        inf_as_zero: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(OPERATIONS["softmax"], (axis, log, inf_as_zero), {"src": src}, options)


class LayerNorm(Primitive):
    """`layer_norm` as a primitive."""

    def __init__(
        self,
        src: object,
        scale: object = None,
        shift: object = None,
        *,
        mean: object = None,
        variance: object = None,
        eps: float = 1e-5,
        rms: bool = False,
        save: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            OPERATIONS["layer_norm"],
            (eps, rms, save),
            present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
            options,
        )


class Concat(Primitive):
    """`concat` as a primitive."""

    def __init__(self, srcs: Sequence[object], axis: int, **options: Unpack[Options]) -> None:
        super().__init__(OPERATIONS["concat"], (axis,), listed_sources(srcs), options)


class Sum(Primitive):
    """`sum` as a primitive."""

    def __init__(
        self, srcs: Sequence[object], scales: object = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(
            OPERATIONS["sum"], (), present(listed_sources(srcs), scales=scales), options
        )
