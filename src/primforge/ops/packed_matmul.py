"""matmul with packed sparse weights. `weights` is their buffer, and the parameter their shape."""

from __future__ import annotations

from typing import Any

from primforge.core.dtypes import DType
from primforge.core.encoded_descriptions import PackedDesc, sizes_of
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.core.packing import Packing
from primforge.ir.stage import Contraction, Packable, Plan
from primforge.ops.building import Context
from primforge.ops.matmul import Matmul
from primforge.ops.operation import Outline, Outlines, row_major
from primforge.ops.sizes import Unknown


class PackedMatmul(Matmul):
    def parameters(self, *given: Any) -> tuple[Any, ...]:
        (shape,) = given
        is_plain = type(shape) is tuple and len(shape) > 1
        is_plain = is_plain and all(type(size) is int and size >= 0 for size in shape)
        return (shape if is_plain else sizes_of(PackedDesc(shape, "s8", None)),)

    def outline(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        (shape,), ((nbytes,), dtype, _) = parameters, tensors["weights"]
        least = Packing.of(shape).nbytes
        if isinstance(nbytes, Unknown):
            nbytes.suggest(least)
        elif nbytes < least or dtype.bits != 8:
            raise InvalidArgument(f"weights is not a buffer of packed weights of shape {shape}")
        weights = Outline(shape, dtype, row_major(len(shape)))
        return super().outline((), {**tensors, "weights": weights})

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        return {}

    def plan(self, parameters: Any, context: Context) -> Plan:
        (shape,), stored = parameters, context.tensors["weights"]
        packing = Packing.of(shape, stored.layout.shape[0] - Packing.of(shape).nbytes)
        layout = Layout.row_major(shape)._replace(offset=stored.layout.first_element().offset)
        tensors = {**context.tensors, "weights": stored._replace(layout=layout)}
        plan = super().plan((), context._replace(tensors=tensors))
        if not packing.depth:
            return plan  # It reads no weight.
        stages = [
            each._replace(packing=packing) for each in plan.stages if isinstance(each, Contraction)
        ]
        return plan._replace(stages=tuple(stages))
