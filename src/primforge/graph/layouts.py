"""How a result should lie, given what the graph does with it next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from primforge.core.layout import Arrangement, Layout
from primforge.graph.nodes import Node, Outputs, Users
from primforge.graph.views import Permute, Reshape, View, inverse_of, reshaped
from primforge.ir.stage import Access


def _innermost(layout: Layout) -> list[int]:
    return [axis for axis in layout.memory_order() if layout.dimensions[axis].size > 1][-1:]


def suits(node: Node, layout: Layout, favourite: Layout) -> bool:
    """A map transposes as well as a copy would. Anything else would scatter its results."""
    return node.operation == "map" or _innermost(layout) == _innermost(favourite)


def _copies(node: Node, layout: Layout, users: Users) -> int:
    """How many of the views that follow cannot be taken where the elements lie."""
    count, pending = 0, [(node, layout)]
    while pending:
        node, layout = pending.pop()
        for user in users[node]:
            if user is not None and isinstance(user.step, View):
                if (seen := user.step.layout(layout, user.shape)) is None:
                    count += 1
                else:
                    pending.append((user, seen))
    return count


def _orders(node: Node, users: Users) -> Iterator[tuple[int, ...]]:
    """Those that make a later permutation of the axes row-major."""
    pending = [(node, tuple(range(len(node.shape))))]
    while pending:
        node, order = pending.pop()
        yield order
        for user in reversed(users[node]):
            if user is not None and isinstance(user.step, Permute):
                pending.append((user, tuple([order[axis] for axis in user.step.axes])))


def best_layout(node: Node, favourite: Layout, users: Users) -> Layout:
    if not _copies(node, favourite, users):
        return favourite
    orders = dict.fromkeys(_orders(node, users))
    others = [Arrangement(order).layout(node.shape) for order in orders]
    candidates = [favourite, *(each for each in others if suits(node, each, favourite))]
    return min(candidates, key=lambda layout: _copies(node, layout, users))


def places_in_results(outputs: Outputs, results: Mapping[str, Access]) -> dict[Node, Access]:
    """Where a value would have to be written, for the views that follow to be an output."""
    found: dict[Node, Access] = {}
    for name, (node, _) in outputs.items():
        layout: Layout | None = results[name].layout
        while layout is not None and node not in found:
            found[node] = results[name]._replace(layout=layout)
            if isinstance(step := node.step, Permute):
                node, layout = node.source, layout.permute(inverse_of(step.axes))
            elif isinstance(step, Reshape):
                node, layout = node.source, reshaped(layout, node.source.shape)
    return found
