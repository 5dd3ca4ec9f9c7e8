"""Repeated nodes become one, and views and copies that change nothing go."""

from __future__ import annotations

from collections.abc import Hashable

from primforge.core.layout import Layout
from primforge.graph.constants import key_of
from primforge.graph.nodes import Constant, Node, Outputs, ordered, permute
from primforge.graph.passes.matching import is_plain
from primforge.graph.views import Expand, Permute, Reshape, Slice

_LONGEST_DETOUR = 4


def _as_permutation(node: Node) -> Node | None:
    """Exporters transpose by way of a reshape to three axes and back, which might need a copy."""
    detour = [node]
    while isinstance(detour[-1].step, Reshape | Permute) and len(detour) <= _LONGEST_DETOUR:
        detour.append(start := detour[-1].source)
        if len(detour) == 2 or sorted(start.shape) != sorted(node.shape) or 0 in node.shape:
            continue
        whole = Layout.row_major(start.shape)
        seen: Layout | None = whole
        for each in reversed(detour[:-1]):
            assert isinstance(each.step, Reshape | Permute)
            seen = seen and each.step.layout(seen, each.shape)
        if seen is None:
            continue
        old, new = (
            [(size, stride * (size > 1)) for size, stride, *_ in each.dimensions]
            for each in (whole, seen)
        )
        if sorted(old) == sorted(new):
            axes: list[int] = []
            for pair in new:
                axes.append(next(at for at, it in enumerate(old) if it == pair and at not in axes))
            return permute(start, axes)
    return None


def _simpler(node: Node) -> Node:
    step = node.step
    if isinstance(step, Reshape | Permute):
        if (shorter := _as_permutation(node)) is not None:
            return shorter
        if isinstance(step, Permute):
            return node.source if step.axes == tuple(range(len(step.axes))) else node
        if isinstance(node.source.step, Reshape):
            node.inputs = node.source.inputs
        node.step = Reshape(node.shape)
    is_reversed = isinstance(step, Slice) and any((by or 1) < 0 for *_, by in step.bounds)
    is_view = isinstance(step, Reshape | Expand | Slice) and not is_reversed
    is_copy = is_plain(node, "reorder") and node.source.dtype is node.dtype
    return node.source if (is_view or is_copy) and node.source.shape == node.shape else node


def tidied(outputs: Outputs) -> Outputs:
    kept: dict[Node, Node] = {}
    found: dict[Hashable, Node] = {}
    for node in ordered(each.node for each in outputs.values()):
        node.inputs = {name: kept[each] for name, each in node.inputs.items()}
        simpler = _simpler(node)
        step = simpler.step
        key = key_of(step) if isinstance(step, Constant) else (step, *simpler.inputs.items())
        kept[node] = found.setdefault(key, simpler)
    return {name: each._replace(node=kept[each.node]) for name, each in outputs.items()}
