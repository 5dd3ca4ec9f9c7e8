"""ATen's operations as nodes of a graph, a file for each family. Importing one fills the table."""

from primforge.torch.operators import (
    elementwise,
    gathers,
    norms,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = ["elementwise", "gathers", "norms", "products", "reductions", "shapes", "windows"]
