"""The rewrites that a graph goes through once its sizes are known, in order.

First the patterns, which read operations as the user wrote them; then fusion, which sees only
expressions. Constants are folded last, by whatever asks for their values.
"""

from __future__ import annotations

from collections.abc import Callable

from primforge.graph.nodes import Node, Outputs, Users, computed
from primforge.graph.passes import (
    attention,
    chains,
    epilogues,
    gelu,
    joining,
    norms,
    quantization,
    weights,
)
from primforge.graph.passes.tidying import tidied


def _each(outputs: Outputs, *rules: Callable[[Node, Users], None]) -> Outputs:
    """`users` is of the graph as it was, and a rule only ever takes users away from a node."""
    nodes, users = computed(outputs)
    for node in nodes:
        for rule in rules:
            if node.operation is not None:
                rule(node, users)
    return outputs


def optimised(outputs: Outputs, winograd: bool) -> Outputs:
    outputs = tidied(outputs)
    _each(outputs, gelu.recognise, norms.recognise, quantization.absorb)
    outputs = tidied(_each(outputs, attention.recognise))
    _each(outputs, weights.fold_bias, weights.fold_batch_norm)
    if winograd:
        _each(outputs, weights.permit_winograd)
    joining.join_products(outputs)
    outputs = tidied(_each(outputs, chains.as_formula))
    chains.merge(outputs)
    outputs = tidied(_each(outputs, chains.move_before_views))
    chains.merge(outputs)
    _each(outputs, epilogues.join_stage_before)
    return _each(outputs, epilogues.join_stage_after)
