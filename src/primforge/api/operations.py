"""The table of operations, by name."""

from primforge.ops.binary import Binary
from primforge.ops.concat import Concat
from primforge.ops.eltwise import Eltwise
from primforge.ops.grouped_matmul import GroupedMatmul
from primforge.ops.inner_product import InnerProduct
from primforge.ops.layer_norm import LayerNorm
from primforge.ops.matmul import Matmul
from primforge.ops.operation import Operation
from primforge.ops.packed_matmul import PackedMatmul
from primforge.ops.reduction import Reduction
from primforge.ops.reorder import Reorder
from primforge.ops.softmax import Softmax
from primforge.ops.sparse_matmul import SparseInnerProduct, SparseMatmul
from primforge.ops.sum import Sum

OPERATIONS: dict[str, Operation] = {
    kind.name: kind()
    for kind in (
        Binary,
        Concat,
        Eltwise,
        InnerProduct,
        LayerNorm,
        Matmul,
        Reduction,
        Reorder,
        Softmax,
        Sum,
    )
}

# These trust their indices, so only api/sparse_product.py may call them. Errors show the public
# name, which they share with the dense operation; the key is what a pickle finds them by.
OPERATIONS.update({f"sparse_{kind.name}": kind() for kind in (SparseInnerProduct, SparseMatmul)})
OPERATIONS.update(grouped_matmul=GroupedMatmul(), packed_matmul=PackedMatmul())
