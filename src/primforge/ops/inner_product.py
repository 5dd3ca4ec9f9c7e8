"""inner_product: a fully connected layer. All axes but the first of each side are summed over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primforge.core.dtypes import DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.stage import Packable, Plan
from primforge.ops.building import Context, View, copy_stage, temporary_like
from primforge.ops.matmul import packable_weights, product_outline, product_plan
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import agree


def _flattened(layout: Layout, axes: Sequence[int]) -> tuple[Dimension, int] | None:
    """Several axes as one, and how far that moves the offset; None if an axis ends in mid-block."""
    factors: list[tuple[int, int]] = []
    dimensions, moved = [layout.dimensions[axis] for axis in axes], 0
    for dimension in dimensions:
        if dimension.size <= 1:
            moved += dimension.offset_of(0)
            continue
        count, rest = divmod(dimension.size, dimension.block_size)
        if rest or dimension.start:
            return None
        for extent, stride in ((count, dimension.stride), *dimension.blocks):
            if factors and factors[-1][1] == extent * stride:
                factors[-1] = (factors[-1][0] * extent, stride)
            elif extent > 1:
                factors.append((extent, stride))
    size = math.prod([dimension.size for dimension in dimensions])
    return Dimension(size, factors[0][1] if factors else 0, tuple(factors[1:])), moved


class InnerProduct(Operation):
    name = "inner_product"
    inputs = ("src", "weights", "bias")
    main = ("src", "weights")

    def results(self, parameters: tuple[()], tensors: Outlines) -> dict[str, Outline]:
        source, weights = tensors["src"].shape, tensors["weights"].shape
        if (
            len(source) < 2
            or len(source) != len(weights)
            or not all(map(agree, source[1:], weights[1:]))
        ):
            raise InvalidArgument(
                f"src is {source} and weights is {weights}: they must be (batch, in, ...) and "
                "(out, in, ...), equal after the first axis. If the weights are (in, out), or src "
                "has several batch axes, use matmul."
            )
        return product_outline((source[0], weights[0]), tensors)

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        depth = tuple(axis for axis in tensors["src"].arrangement.order if axis)
        return packable_weights(tensors, real, 0, depth)

    def plan(self, parameters: tuple[()], context: Context) -> Plan:
        # The depth runs in the source's memory order, which is how constant weights are packed.
        depth = [axis for axis in context.tensors["src"].layout.memory_order() if axis]
        tensors, stages, temporaries = dict(context.tensors), [], {}
        for name, tensor in context.tensors.items():
            owner = name.partition("_")[0]
            if owner in self.main and len(depth) > 1:
                spread = tensor._replace(layout=tensor.layout.spread(context.shape(owner)))
                if _flattened(spread.layout, depth) is None:
                    shape = spread.layout.shape
                    tensors[name], entry = temporary_like(f"plain {name}", shape, tensor.dtype)
                    stages.append(copy_stage(f"unblock {name}", spread, tensors[name]))
                    temporaries.update(entry)

        def view(*axes: int | None) -> View:
            def flatten(layout: Layout) -> Layout:
                if len(depth) > 1:
                    dimension, moved = _flattened(layout, depth) or (Dimension(0, 0), 0)
                    layout = Layout((layout.dimensions[0], dimension), layout.offset + moved)
                return layout.permute(axes)

            return flatten

        shape = (*context.shape("dst"), math.prod(context.shape("src")[1:]))
        product = product_plan(
            self.name, context._replace(tensors=tensors), shape,
            view(0, None, 1), view(None, 0, 1), lambda layout: layout.permute((0, 1, None)),
        )  # fmt: skip
        return Plan((*stages, *product.stages), {**temporaries, **product.temporaries})
