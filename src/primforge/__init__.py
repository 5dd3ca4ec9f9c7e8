"""Deep-learning primitives whose kernels are generated at run time.

The names here are the whole public interface. Every other module is private, and may change.
"""

from primforge import math, post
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
    "Binary",
    "Concat",
    "Desc",
    "Dropout",
    "Dynamic",
    "Eltwise",
    "Engine",
    "EngineUnavailable",
    "Error",
    "InnerProduct",
    "InvalidArgument",
    "LayerNorm",
    "Matmul",
    "OutOfMemory",
    "Quantize",
    "Record",
    "Reduction",
    "Reorder",
    "Softmax",
    "Stochastic",
    "Stream",
    "Sum",
    "Tensor",
    "Unsupported",
    "asarray",
    "binary",
    "concat",
    "eltwise",
    "engines",
    "get_num_threads",
    "inner_product",
    "layer_norm",
    "math",
    "matmul",
    "post",
    "quantize",
    "reduction",
    "reorder",
    "set_num_threads",
    "softmax",
    "sum",
]

# A pickle finds a class or a function by its module, and the private modules may move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
