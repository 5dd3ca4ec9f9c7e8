"""Products of one source with several constant matrices become one, whose result is sliced."""

from __future__ import annotations

from collections.abc import Hashable

from primforge.graph.nodes import Node, Outputs, applied, computed, requested, viewed
from primforge.graph.passes.matching import is_plain, zeros
from primforge.graph.views import Slice

_COLUMNS = {"matmul": 1, "inner_product": 0}
"""The axis of the weights."""


def _key(node: Node) -> Hashable:
    """Equal for products that can be joined; None for any other node."""
    if node.operation not in _COLUMNS or not is_plain(node, node.operation):
        return None
    weights, bias = node.inputs["weights"], node.inputs.get("bias")
    if not weights.is_constant or len(weights.shape) != 2 or 0 in weights.shape:
        return None
    if bias and not (
        bias.is_constant and (bias.shape, bias.dtype) == (node.shape[-1:], node.dtype)
    ):
        return None
    return (node.step, node.source, weights.dtype) if node.dtype.is_float else None


def _concatenated(parts: list[Node], axis: int) -> Node:
    sources = {f"src{number}": each for number, each in enumerate(parts)}
    return applied("concat", (axis,), sources, parts[0].dtype)


def join_products(outputs: Outputs) -> None:
    groups: dict[Hashable, list[Node]] = {}
    for node in computed(outputs)[0]:
        if (key := _key(node)) is not None:
            groups.setdefault(key, []).append(node)
    for first, *others in (group for group in groups.values() if len(group) > 1):
        members, axis = [first, *others], _COLUMNS[first.request.operation.name]
        weights = _concatenated([each.inputs["weights"] for each in members], axis)
        inputs = {"src": first.source, "weights": weights}
        if any("bias" in each.inputs for each in members):
            biases = [each.inputs.get("bias") or zeros(each, each.shape[-1:]) for each in members]
            inputs["bias"] = _concatenated(biases, 0)
        label = f"{len(members)} joined ({', '.join(each.label for each in members)})"
        whole, start = requested(first.request, inputs, (label,)), 0
        for member in members:
            rows, stop = [(None, None, None)] * (len(member.shape) - 1), start + member.shape[-1]
            member.become(viewed(Slice((*rows, (start, stop, None))), whole))
            start = stop
