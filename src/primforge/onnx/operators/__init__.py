"""The operators, a file for each family. Importing one enters its operators in the table."""

from primforge.onnx.operators import (
    casts,
    control,
    elementwise,
    gathers,
    norms,
    products,
    quantized,
    reductions,
    resizing,
    scatters,
    shapes,
    windows,
)

__all__ = [
    "casts",
    "control",
    "elementwise",
    "gathers",
    "norms",
    "products",
    "quantized",
    "reductions",
    "resizing",
    "scatters",
    "shapes",
    "windows",
]
