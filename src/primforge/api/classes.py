"""The primitives as classes, with their functions' parameters: describe once, run many times."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from primforge.api import encoded_primitive
from primforge.api.encoded_product import ENCODED, SIDES
from primforge.api.operations import OPERATIONS
from primforge.api.primitive import Primitive
from primforge.api.quantizing import Dynamic, as_a_reorder
from primforge.api.request import Options, OptionsButDtype, OptionsButSave, listed_sources, present
from primforge.api.sparse_interchange import is_sparse
from primforge.api.sparse_primitive import Front, SparsePrimitive, make_front, restore_front


class Reorder(Primitive):
    """`reorder` as a primitive."""

    def __init__(self, src: object, **options: Unpack[Options]) -> None:
        super().__init__(OPERATIONS["reorder"], (), {"src": src}, options)


class Quantize(Reorder):
    """`quantize` as a primitive."""

    def __init__(
        self,
        src: object,
        dtype: object,
        group: int | Sequence[int] | None = None,
        *,
        symmetric: bool = True,
        scale_dtype: object = "f32",
        **options: Unpack[OptionsButDtype],
    ) -> None:
        scale = Dynamic(group, symmetric=symmetric, scale_dtype=scale_dtype)
        with as_a_reorder(dtype, scale, options) as keywords:
            super().__init__(src, **keywords)


class _Product(Primitive):
    """With a side that is not dense it turns into a subclass, so that dense calls pay nothing."""

    def _describe(self, name: str, tensors: dict[str, Any], options: Mapping[str, Any]) -> None:
        if name == "matmul" and any(isinstance(tensors[side], ENCODED) for side in SIDES):
            self._become_encoded(encoded_primitive.create(self, tensors, options))
        elif is_sparse(tensors["src"]) or is_sparse(tensors["weights"]):
            self._become_sparse(make_front(name, tensors, options))
        else:
            super().__init__(OPERATIONS[name], (), tensors, options)

    def _become_sparse(self, front: Front) -> None:
        public: type = type(self)
        object.__setattr__(self, "__class__", _twin(public, SparsePrimitive))
        object.__setattr__(self, "_front", front)

    def _become_encoded(self, encodings: encoded_primitive.Encodings) -> None:
        public: type = type(self)
        object.__setattr__(self, "__class__", _twin(public, encoded_primitive.EncodedPrimitive))
        object.__setattr__(self, "_encodings", encodings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if type(state) is dict and "sparse" in state:
            self._become_sparse(restore_front(state))
        elif type(state) is dict and "encoded" in state:
            self._become_encoded(encoded_primitive.restore(self, state))
        else:
            super().__setstate__(state)


@functools.cache
def _twin(public: type, kind: type) -> type:
    """What a user's subclass overrides must still come first."""
    ours = next(each for each in public.__mro__ if each in (Matmul, InnerProduct))
    bases = (kind, public) if public is ours else (public, _twin(ours, kind))
    return type(public.__name__, bases, {"__module__": public.__module__, "_public": public})


class Matmul(_Product):
    """`matmul` as a primitive."""

    def __init__(
        self, src: object, weights: object, bias: object = None, **options: Unpack[Options]
    ) -> None:
        self._describe("matmul", present({"src": src, "weights": weights}, bias=bias), options)


class InnerProduct(_Product):
    """`inner_product` as a primitive."""

    def __init__(
        self, src: object, weights: object, bias: object = None, **options: Unpack[Options]
    ) -> None:
        tensors = present({"src": src, "weights": weights}, bias=bias)
        self._describe("inner_product", tensors, options)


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
        **options: Unpack[OptionsButSave],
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
