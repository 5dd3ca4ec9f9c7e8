"""The operators, a file for each family. Importing one enters its operators in the table."""

from primforge.onnx.operators import (
    attention,
    casts,
    control,
    elementwise,
    gathers,
    norms,
    products,
    quantized,
    ranking,
    recurrent,
    reductions,
    resizing,
    sampling,
    scatters,
    shapes,
    windows,
)

__all__ = [
    "attention",
    "casts",
    "control",
    "elementwise",
    "gathers",
    "norms",
    "products",
    "quantized",
    "ranking",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "scatters",
    "shapes",
    "windows",
]
