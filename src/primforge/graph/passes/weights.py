"""What follows a product and is constant for each column goes into its weights and its bias."""

from __future__ import annotations

import math

from primforge.api.request import Request
from primforge.core.dtypes import BF16, F16, F32, F64, DType
from primforge.graph.nodes import Node, Users, applied, permute, requested, reshape
from primforge.graph.passes.matching import function_of, is_plain, is_used_only_by, zeros


def _is_foldable(product: Node, user: Node, users: Users, keeps_roundings: bool = True) -> bool:
    """In a narrower type, the rounding between the two would be missed."""
    narrow = (BF16, F16) if product.operation == "convolution" and not keeps_roundings else ()
    return (
        product.operation in ("matmul", "inner_product", "convolution")
        and is_plain(product, product.operation)
        and product.dtype in (F32, F64, *narrow)
        and (product.shape, product.dtype) == (user.shape, user.dtype)
        and is_used_only_by(product, user, users)
    )


def fold_bias(node: Node, users: Users) -> None:
    """It would join as a post-op anyway, but only a bias lets products be joined or folded into."""
    name, arguments, _ = function_of(node)
    for product, bias in (arguments, arguments[::-1]) if name == "add" else ():
        if not bias.is_constant or not _is_foldable(product, node, users) or not node.shape:
            continue
        after = len(node.shape) - 2 if product.operation == "convolution" else 0
        columns = node.shape[-1 - after]
        fits = bias.shape[-1 - after :] == (columns, *[1] * after) and bias.dtype is node.dtype
        if fits and math.prod(bias.shape) == columns and "bias" not in product.inputs:
            inputs = {**product.inputs, "bias": reshape(bias, (columns,))}
            node.become(requested(product.request, inputs, (*product.origins, *node.origins)))
            return


def fold_batch_norm(node: Node, users: Users, *, keeps_roundings: bool) -> None:
    if not is_plain(node, "batch_norm"):
        return
    if not _is_foldable(node.source, node, users, keeps_roundings):
        return
    product, channels = node.source, node.shape[1]
    weights, statistics = product.inputs["weights"], dict(node.inputs)
    bias = product.inputs.get("bias") or zeros(node, (channels,))
    del statistics["src"]
    if (
        "mean" not in statistics
        or not all(each.is_constant for each in (weights, bias, *statistics.values()))
        or (weights.dtype, bias.shape) != (node.dtype, (channels,))
        or (product.operation == "matmul" and (len(node.shape), len(weights.shape)) != (2, 2))
        or 0 in weights.shape
    ):
        return
    parameters = node.request.parameters
    wide = F64 if node.dtype is F64 else F32
    if is_plain(weights, "reorder") and weights.source.dtype is wide:
        weights = weights.source  # They are then rounded only once.

    def normalised(source: Node, tensors: dict[str, Node], dtype: DType = node.dtype) -> Node:
        return applied("batch_norm", parameters, {"src": source, **tensors}, dtype)

    factors = {name: each for name, each in statistics.items() if name != "shift"}
    factors["mean"] = zeros(node, (channels,))
    if product.operation == "matmul":
        weights = normalised(weights, factors)
    else:
        swapped = (1, 0, *range(2, len(weights.shape)))
        weights = permute(normalised(permute(weights, swapped), factors), swapped)
    bias = reshape(normalised(reshape(bias, (1, channels)), statistics, wide), (channels,))
    inputs = {**product.inputs, "weights": weights, "bias": bias}
    node.become(requested(product.request, inputs, (*product.origins, "folded batch_norm")))


def permit_winograd(node: Node, users: Users) -> None:
    if node.operation == "convolution" and isinstance(step := node.step, Request):
        node.step = step._replace(parameters=(*step.parameters[:-1], "auto"))
