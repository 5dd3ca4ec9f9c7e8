"""A product of dequantized values multiplies what is stored, and scales the sums.

The quantizing that follows needs no pattern: it is element-wise, and joins the product as any does.
"""

from __future__ import annotations

import math

from primforge.core.dtypes import F32
from primforge.graph.nodes import Node, Users, permute, requested, reshape, viewed
from primforge.graph.passes.matching import is_plain
from primforge.graph.views import Permute, View

_FACTORS = ("src_scale", "src_zero_point")
_PRODUCTS = ("matmul", "inner_product", "convolution", "deconvolution")


def _stored(node: Node) -> dict[str, Node] | None:
    """The tensors of a dequantization by their suffixes, seen through the views that follow it."""
    views: list[View] = []
    while isinstance(node.step, View):
        views.append(node.step)
        node = node.source
    if not is_plain(node, "reorder", _FACTORS) or "src_scale" not in node.inputs:
        return None
    if node.source.dtype.bits > 8 or node.dtype is not F32:
        return None
    found: dict[str, Node] | None
    found = {name.removeprefix("src"): each for name, each in node.inputs.items()}
    for step in reversed(views):
        found = found and _seen_through(step, found)
    return found


def _seen_through(step: View, found: dict[str, Node]) -> dict[str, Node] | None:
    seen = {"": viewed(step, found.pop(""))}
    for suffix, factor in found.items():
        if math.prod(factor.shape) == 1:
            seen[suffix] = reshape(factor, ())
        elif isinstance(step, Permute):
            padded = (1,) * (len(step.axes) - len(factor.shape)) + factor.shape
            seen[suffix] = permute(reshape(factor, padded), step.axes)
        else:
            return None
    return seen


def absorb(node: Node, users: Users) -> None:
    if node.operation not in _PRODUCTS:
        return
    if any(name.startswith(("src_", "weights_")) for name in node.inputs):
        return
    sides = {name: _stored(node.inputs[name]) for name in ("src", "weights")}
    # A convolution of floats would decode its weights in every call, so those are folded instead.
    if not sides["weights"] or (not sides["src"] and "convolution" in node.operation):
        return
    inputs = dict(node.inputs)
    for name, tensors in sides.items():
        inputs |= {name + suffix: each for suffix, each in (tensors or {}).items()}
    node.become(requested(node.request, inputs, ("dequantize", *node.origins)))
