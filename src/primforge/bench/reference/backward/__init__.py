"""The backward passes, from their textbook formulas.

A function takes the arguments of `primforge.<name>_backward`, and returns an `Expected` for each
gradient by its input's name. What `saved` holds is taken as exact, as any other input is, but
integers and 8-bit floats are used only where there is no source.
"""

from primforge.bench.reference.backward.attention import attention
from primforge.bench.reference.backward.neighbourhoods import lrn, pooling, resampling
from primforge.bench.reference.backward.norms import batch_norm, group_norm, layer_norm
from primforge.bench.reference.backward.pointwise import eltwise, prelu, shuffle, softmax
from primforge.bench.reference.backward.products import (
    convolution,
    deconvolution,
    inner_product,
    matmul,
)

__all__ = [
    "attention",
    "batch_norm",
    "convolution",
    "deconvolution",
    "eltwise",
    "group_norm",
    "inner_product",
    "layer_norm",
    "lrn",
    "matmul",
    "pooling",
    "prelu",
    "resampling",
    "shuffle",
    "softmax",
]
