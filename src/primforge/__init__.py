"""Deep-learning primitives whose kernels are generated at run time.

The names here are the whole public interface. Every other module is private, and may change.
"""

from primforge import math, post
from primforge.api.attention import Attention, attention
from primforge.api.classes import (
    Binary,
    Concat,
    Eltwise,
    InnerProduct,
    LayerNorm,
    Matmul,
    Quantize,
    Reduction,
    Reorder,
    Softmax,
    Sum,
)
from primforge.api.dispatch import Record
from primforge.api.engines import Engine, Stream, engines
from primforge.api.functions import (
    binary,
    concat,
    eltwise,
    inner_product,
    layer_norm,
    matmul,
    quantize,
    reduction,
    reorder,
    softmax,
    sum,
)
from primforge.api.quantizing import Dynamic
from primforge.api.randomness import Dropout, Stochastic
from primforge.api.tensor import Tensor, asarray
from primforge.api.threads import get_num_threads, set_num_threads
from primforge.api.vision_classes import (
    BatchNorm,
    Convolution,
    Deconvolution,
    GroupNorm,
    Lrn,
    Pooling,
    Prelu,
    Resampling,
    Shuffle,
)
from primforge.api.vision_functions import (
    batch_norm,
    convolution,
    deconvolution,
    group_norm,
    lrn,
    pooling,
    prelu,
    resampling,
    shuffle,
)
from primforge.core.description import Desc
from primforge.core.errors import (
    EngineUnavailable,
    Error,
    InvalidArgument,
    OutOfMemory,
    Unsupported,
)

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "BatchNorm",
    "Binary",
    "Concat",
    "Convolution",
    "Deconvolution",
    "Desc",
    "Dropout",
    "Dynamic",
    "Eltwise",
    "Engine",
    "EngineUnavailable",
    "Error",
    "GroupNorm",
    "InnerProduct",
    "InvalidArgument",
    "LayerNorm",
    "Lrn",
    "Matmul",
    "OutOfMemory",
    "Pooling",
    "Prelu",
    "Quantize",
    "Record",
    "Reduction",
    "Reorder",
    "Resampling",
    "Shuffle",
    "Softmax",
    "Stochastic",
    "Stream",
    "Sum",
    "Tensor",
    "Unsupported",
    "asarray",
    "attention",
    "batch_norm",
    "binary",
    "concat",
    "convolution",
    "deconvolution",
    "eltwise",
    "engines",
    "get_num_threads",
    "group_norm",
    "inner_product",
    "layer_norm",
    "lrn",
    "math",
    "matmul",
    "pooling",
    "post",
    "prelu",
    "quantize",
    "reduction",
    "reorder",
    "resampling",
    "set_num_threads",
    "shuffle",
    "softmax",
    "sum",
]

# A pickle finds a class or a function by its module, and the private modules may move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
