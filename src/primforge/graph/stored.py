"""A graph as plain data, for a pickle. What is read back is held to the rules of building one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from primforge.api.interchange import ingest
from primforge.api.memory import flattened
from primforge.api.operations import BACKWARD, OPERATIONS, RNN
from primforge.api.request import Request
from primforge.api.stored_requests import stored_request
from primforge.api.stored_steps import stored_post_op
from primforge.api.tensor import wrap
from primforge.core import checks
from primforge.core.errors import Unsupported
from primforge.core.stored_layouts import stored_arrangement
from primforge.graph import steps
from primforge.graph.nodes import (
    Constant,
    Input,
    Node,
    Output,
    Outputs,
    Part,
    ordered,
    part_of,
    requested,
)
from primforge.graph.views import View
from primforge.ops.elementwise import TRACED_MAP

# The others trust indices that nothing here has checked.
_STORABLE = {name: each for name, each in OPERATIONS.items() if "_matmul" not in name}
_STORABLE = {name: each for name, each in _STORABLE.items() if name == each.name}
_STORABLE |= {"map": TRACED_MAP, RNN.name: RNN, **BACKWARD}
_VIEWS: dict[str, Callable[[Node, Any], Node]] = {
    "reshape": steps.reshape_node,
    "permute": steps.permute_node,
    "expand": steps.expand_node,
    "slice": lambda source, bounds: steps.slice_node(
        source, [slice(*checks.stored_items(each)) for each in checks.stored_items(bounds)]
    ),
}


def _entry(node: Node, numbers: dict[Node, int]) -> tuple[Any, ...]:
    step = node.step
    if isinstance(step, Input):
        return "input", step.name, step.desc
    if isinstance(step, Constant):
        return "constant", wrap(flattened(step.memory))
    if isinstance(step, Part):
        return "part", numbers[node.source], step.field
    if isinstance(step, View):
        return type(step).__name__.lower(), numbers[node.source], dataclasses.astuple(step)[0]
    if not isinstance(step, Request) or _STORABLE.get(step.operation.name) is not step.operation:
        raise Unsupported(
            f"This graph has a private operation, {node.label}, which cannot be pickled. "
            "Build it again from its model."
        )
    state = {
        "parameters": step.parameters,
        "tensors": {name: numbers[each] for name, each in node.inputs.items()},
        "post_ops": tuple(map(tuple, step.post_ops)),
        "dtypes": {field: dtype.name for field, dtype in step.dtypes},
        "layouts": {},
        "save": step.save,
        "permissions": step.permissions,
        "scaling": step.scaling and tuple(step.scaling),
    }
    return "call", step.operation.name, state


def stored_nodes(inputs: list[Node], outputs: Outputs) -> dict[str, Any]:
    nodes = ordered([*inputs, *(each.node for each in outputs.values())])
    numbers = {node: number for number, node in enumerate(nodes)}
    return {
        "nodes": [_entry(node, numbers) for node in nodes],
        "outputs": {name: (numbers[node], *order) for name, (node, order) in outputs.items()},
    }


def _call(name: str, state: dict[str, Any], nodes: dict[int, Node]) -> Node:
    request = stored_request(_STORABLE[name], state)
    inputs = {name: nodes[number] for name, number in state["tensors"].items()}
    if request.operation is TRACED_MAP:
        count = len(TRACED_MAP.main_names(inputs))
        suffixes = tuple([f"_{number}" if number else "" for number in range(count - 1)])
        checked = stored_post_op("custom", request.parameters, suffixes)
        request = request._replace(parameters=checked.parameters)
    steps.check_request(request)
    return requested(request, inputs)


def restored_nodes(state: dict[str, Any]) -> tuple[list[Node], Outputs]:
    """A broken rule raises any exception, which the caller reports as a damaged pickle."""
    nodes: dict[int, Node] = {}
    inputs: dict[str, Node] = {}
    for number, entry in enumerate(checks.stored_items(state["nodes"])):
        kind, first, *rest = checks.stored_items(entry)
        if kind == "input":
            node = inputs[first] = steps.input_node(first, rest[0], inputs)
        elif kind == "constant":
            node = steps.constant_node(ingest(first, "a constant"))
        elif kind == "part":
            node = part_of(nodes[first], rest[0])
        elif kind == "call":
            node = _call(first, rest[0], nodes)
        else:
            node = _VIEWS[checks.choice(kind, "a step", _VIEWS)](nodes[first], rest[0])
        nodes[number] = node
    outputs: Outputs = {}
    for name, entry in state["outputs"].items():
        number, *arrangement = checks.stored_items(entry)
        chosen = stored_arrangement(len(nodes[number].shape), *arrangement)
        outputs[steps.new_name(name, outputs, "output")] = Output(nodes[number], chosen)
    return list(inputs.values()), outputs
