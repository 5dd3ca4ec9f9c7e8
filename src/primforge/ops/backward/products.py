"""The gradients of matmul and inner_product."""

from __future__ import annotations

from primforge.ops.backward.operation import Backward
from primforge.ops.inner_product import InnerProduct
from primforge.ops.matmul import Matmul


class MatmulBackward(Backward):
    forward = Matmul()
    fields = ("src", "weights", "bias")


class InnerProductBackward(Backward):
    forward = InnerProduct()
    fields = ("src", "weights", "bias")
