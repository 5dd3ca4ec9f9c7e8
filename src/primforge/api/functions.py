"""The primitives as functions: one call, arrays in and out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from numpy import ndarray

from primforge.api.dispatch import call
from primforge.api.encoded_product import ENCODED, encoded_call
from primforge.api.operations import OPERATIONS
from primforge.api.packed_tensor import PackedTensor, packing_reorder
from primforge.api.quantizing import Dynamic, as_a_reorder
from primforge.api.request import Options, OptionsButDtype, OptionsButSave, listed_sources, present
from primforge.api.sparse_interchange import is_sparse
from primforge.api.sparse_product import sparse_call
from primforge.api.tensor import Tensor
from primforge.core.encoded_descriptions import PackedDesc

_DENSE = frozenset((ndarray, Tensor))
"""The usual arguments, which are spared the two calls that would tell the same."""


def reorder(src: object, **options: Unpack[Options]) -> Any:
    """The values of `src` in another `dtype` or `layout`."""
    layout, out = options.get("layout"), options.get("out")
    layout = layout.get("dst") if type(layout) is dict else layout
    out = out.get("dst") if type(out) is dict else out
    if type(src) is PackedTensor or type(layout) is PackedDesc or type(out) is PackedTensor:
        return packing_reorder(src, options)
    return call(OPERATIONS["reorder"], (), {"src": src}, options)


def quantize(
    src: object,
    dtype: object,
    group: int | Sequence[int] | None = None,
    *,
    symmetric: bool = True,
    scale_dtype: object = "f32",
    **options: Unpack[OptionsButDtype],
) -> Any:
    """`src` in `dtype`, as `.dst` with a `.scale` and a `.zero_point` for each block of `group`."""
    scale = Dynamic(group, symmetric=symmetric, scale_dtype=scale_dtype)
    with as_a_reorder(dtype, scale, options) as keywords:
        return reorder(src, **keywords)


def matmul(src: object, weights: object, bias: object = None, **options: Unpack[Options]) -> Any:
    """`src @ weights + bias`, with NumPy's rules for batches and for vectors.

    One side may be sparse, `weights` may be packed, and either or both may be grouped.
    """
    tensors = present({"src": src, "weights": weights}, bias=bias)
    if type(src) is not type(weights) or type(src) not in _DENSE:
        if isinstance(src, ENCODED) or isinstance(weights, ENCODED):
            return encoded_call(tensors, options)
        if is_sparse(src) or is_sparse(weights):
            return sparse_call("matmul", tensors, options)
    return call(OPERATIONS["matmul"], (), tensors, options)


def inner_product(
    src: object, weights: object, bias: object = None, **options: Unpack[Options]
) -> Any:
    """A fully connected layer: `src` (N, I, ...) and `weights` (O, I, ...) give (N, O)."""
    tensors = present({"src": src, "weights": weights}, bias=bias)
    if type(src) is type(weights) in _DENSE or not (is_sparse(src) or is_sparse(weights)):
        return call(OPERATIONS["inner_product"], (), tensors, options)
    return sparse_call("inner_product", tensors, options)


def reduction(
    src: object,
    algorithm: str,
    axes: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2.0,
    eps: float = 0.0,
    **options: Unpack[Options],
) -> Any:
    """A sum, product, extremum, mean or norm over `axes`, by default over all."""
    return call(OPERATIONS["reduction"], (algorithm, axes, keepdims, p, eps), {"src": src}, options)


def eltwise(
    src: object,
    algorithm: str,
    alpha: float | None = None,
    beta: float | None = None,
    **options: Unpack[Options],
) -> Any:
    """A function of each element, by oneDNN's name for it."""
    return call(OPERATIONS["eltwise"], (algorithm, alpha, beta), {"src": src}, options)


def binary(
    src: object,
    src1: object,
    algorithm: str,
    *,
    condition: object = None,
    **options: Unpack[Options],
) -> Any:
    """A function of each pair of elements. "select" takes `src` where `condition` holds."""
    return call(
        OPERATIONS["binary"],
        (algorithm,),
        present({"src": src, "src1": src1}, condition=condition),
        options,
    )


def softmax(
    src: object,
    axis: int = -1,
    *,
    log: bool = False,
    inf_as_zero: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Softmax along `axis`. With `inf_as_zero`, a row of -inf has weights 0, not NaN."""
    return call(OPERATIONS["softmax"], (axis, log, inf_as_zero), {"src": src}, options)


def layer_norm(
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
) -> Any:
    """Normalise along the last axis. `save` returns `.dst`, `.mean` and `.variance`."""
    return call(
        OPERATIONS["layer_norm"],
        (eps, rms, save),
        present({"src": src}, scale=scale, shift=shift, mean=mean, variance=variance),
        options,
    )


def concat(srcs: Sequence[object], axis: int, **options: Unpack[Options]) -> Any:
    """The tensors of `srcs`, joined along `axis`."""
    return call(OPERATIONS["concat"], (axis,), listed_sources(srcs), options)


def sum(srcs: Sequence[object], scales: object = None, **options: Unpack[Options]) -> Any:
    """The tensors of `srcs`, each times its number in `scales`, added up."""
    return call(OPERATIONS["sum"], (), present(listed_sources(srcs), scales=scales), options)
