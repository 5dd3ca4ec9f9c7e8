"""Every primitive in plain NumPy, to check kernels against.

It imports nothing above `core`, so that it cannot share a mistake with a kernel. A function takes
the arguments of its namesake in `primforge` and returns an `Expected`: the true values, in f64 or
as exact integers, with the rounding error that a correct kernel may have added to each.
"""

from primforge.bench.reference.activations import ACTIVATIONS, activate
from primforge.bench.reference.attention import attention, attention_logsumexp
from primforge.bench.reference.attributes import (
    BINARY,
    Binary,
    Custom,
    Eltwise,
    Expected,
    Prelu,
    Sum,
)
from primforge.bench.reference.channel_norms import (
    batch_norm,
    batch_norm_statistics,
    group_norm,
    group_norm_statistics,
)
from primforge.bench.reference.conversion import convert
from primforge.bench.reference.convolutions import convolution, deconvolution
from primforge.bench.reference.interpolation import COORDINATES, resampling
from primforge.bench.reference.neighbourhoods import POOLINGS, lrn, pooling
from primforge.bench.reference.primitives import (
    REDUCTIONS,
    binary,
    concat,
    eltwise,
    inner_product,
    layer_norm,
    layer_norm_statistics,
    matmul,
    prelu,
    reduction,
    reorder,
    shuffle,
    softmax,
    sum,
)
from primforge.bench.reference.random_numbers import Dropout, Stochastic, dropout_mask
from primforge.bench.reference.scaling import Dynamic

__all__ = [
    "ACTIVATIONS",
    "BINARY",
    "COORDINATES",
    "POOLINGS",
    "REDUCTIONS",
    "Binary",
    "Custom",
    "Dropout",
    "Dynamic",
    "Eltwise",
    "Expected",
    "Prelu",
    "Stochastic",
    "Sum",
    "activate",
    "attention",
    "attention_logsumexp",
    "batch_norm",
    "batch_norm_statistics",
    "binary",
    "concat",
    "convert",
    "convolution",
    "deconvolution",
    "dropout_mask",
    "eltwise",
    "group_norm",
    "group_norm_statistics",
    "inner_product",
    "layer_norm",
    "layer_norm_statistics",
    "lrn",
    "matmul",
    "pooling",
    "prelu",
    "reduction",
    "reorder",
    "resampling",
    "shuffle",
    "softmax",
    "sum",
]
