"""The table of operations, by name."""

from primforge.ops.attention import Attention
from primforge.ops.backward import (
    attention,
    convolution,
    elementwise,
    neighbourhoods,
    norms,
    products,
)
from primforge.ops.backward.operation import Backward
from primforge.ops.batch_norm import BatchNorm
from primforge.ops.binary import Binary
from primforge.ops.concat import Concat
from primforge.ops.convolution import Convolution, Deconvolution
from primforge.ops.eltwise import Eltwise
from primforge.ops.group_norm import GroupNorm
from primforge.ops.grouped_matmul import GroupedMatmul
from primforge.ops.inner_product import InnerProduct
from primforge.ops.layer_norm import LayerNorm
from primforge.ops.lrn import Lrn
from primforge.ops.matmul import Matmul
from primforge.ops.operation import Operation
from primforge.ops.packed_matmul import PackedMatmul
from primforge.ops.pooling import Pooling
from primforge.ops.prelu import Prelu
from primforge.ops.recurrent.backward import RnnBackward
from primforge.ops.reduction import Reduction
from primforge.ops.reorder import Reorder
from primforge.ops.resampling import Resampling
from primforge.ops.shuffle import Shuffle
from primforge.ops.softmax import Softmax
from primforge.ops.sparse_matmul import SparseInnerProduct, SparseMatmul
from primforge.ops.sum import Sum

OPERATIONS: dict[str, Operation] = {
    kind.name: kind()
    for kind in (
        BatchNorm,
        Attention,
        Binary,
        Concat,
        Convolution,
        Deconvolution,
        Eltwise,
        GroupNorm,
        InnerProduct,
        LayerNorm,
        Lrn,
        Matmul,
        Pooling,
        Prelu,
        Reduction,
        Reorder,
        Resampling,
        Shuffle,
        Softmax,
        Sum,
    )
}

# These trust their indices, so only api/sparse_product.py may call them. Errors show the public
# name, which they share with the dense operation; the key is what a pickle finds them by.
OPERATIONS.update({f"sparse_{kind.name}": kind() for kind in (SparseInnerProduct, SparseMatmul)})
OPERATIONS.update(grouped_matmul=GroupedMatmul(), packed_matmul=PackedMatmul())

BACKWARD: dict[str, Backward] = {
    kind.name: kind()
    for kind in (
        attention.AttentionBackward,
        convolution.ConvolutionBackward,
        convolution.DeconvolutionBackward,
        elementwise.EltwiseBackward,
        elementwise.PreluBackward,
        elementwise.ShuffleBackward,
        elementwise.SoftmaxBackward,
        neighbourhoods.LrnBackward,
        neighbourhoods.PoolingBackward,
        neighbourhoods.ResamplingBackward,
        norms.BatchNormBackward,
        norms.GroupNormBackward,
        norms.LayerNormBackward,
        products.InnerProductBackward,
        products.MatmulBackward,
        RnnBackward,
    )
}

# Its weights are nested and its results several, so what goes through OPERATIONS cannot call it.
RNN = RnnBackward.forward
