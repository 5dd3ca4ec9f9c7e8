"""Reading nodes as patterns need them, however an operation happens to be spelt."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from primforge.api.interchange import ingest
from primforge.api.memory import flattened, view_of
from primforge.api.request import Request
from primforge.core.dtypes import BOOLEAN
from primforge.graph.constants import as_array
from primforge.graph.nodes import Constant, Node, Users
from primforge.graph.steps import constant_node
from primforge.graph.views import Expand, Permute, Reshape
from primforge.maths.activations import ACTIVATIONS
from primforge.ops.elementwise import FORMULA_MAP, TRACED_MAP


def has_one_result(node: Node) -> bool:
    step = node.step
    return isinstance(step, Request) and len(step.dtypes) == 1 and not step.save


def is_plain(node: Node, operation: str, also: Iterable[str] = ()) -> bool:
    """Whether it is this operation, with no post-op and no tensors but its own and `also`."""
    step = node.step
    if not isinstance(step, Request) or step.operation.name != operation:
        return False
    known = {*step.operation.inputs, *step.operation.main_names(node.inputs), *also}
    return has_one_result(node) and not step.post_ops and known.issuperset(node.inputs)


def is_wide_float(node: Node) -> bool:
    """Rounding to any other type is quantization, which no pattern may leave out."""
    return node.dtype.is_float and node.dtype.bits >= 16


def is_used_only_by(node: Node, user: Node, users: Users) -> bool:
    return all(each is user for each in users.get(node, [None]))


class Function(NamedTuple):
    name: str
    arguments: tuple[Node, ...] = ()
    numbers: tuple[Any, ...] = ()
    """An activation's alpha and beta."""


def _activation(x: Node, algorithm: str, alpha: float | None, beta: float | None) -> Function:
    entry = ACTIVATIONS[algorithm]
    numbers = entry.alpha if alpha is None else alpha, entry.beta if beta is None else beta
    return Function(algorithm, (x,), numbers)


def function_of(node: Node) -> Function:
    """Nameless, unless it is one element-wise function or test of floats, and converts none."""
    function = _spelt_as(node)
    is_rounded = node.dtype is BOOLEAN and function.name not in ("isnan", "ne")
    return Function("") if is_rounded else function


def _spelt_as(node: Node) -> Function:
    step, sources = node.step, tuple(node.inputs.values())
    if not isinstance(step, Request) or not is_plain(node, step.operation.name):
        return Function("")
    floats = {each.dtype for each in sources if each.dtype.is_float and not each.is_constant}
    if node.dtype is not BOOLEAN and (floats - {node.dtype} or not is_wide_float(node)):
        return Function("")
    if node.operation == "binary":
        return Function(step.parameters[0], sources)
    if node.operation == "eltwise":
        return _activation(node.source, *step.parameters)
    if step.operation is FORMULA_MAP and isinstance(mark := step.parameters[1], tuple) and mark:
        if mark[0] == "where":
            return Function("select", (*sources[1:], sources[0]))
        return Function(mark[0], sources) if len(mark) == 1 else Function("")
    if step.operation is TRACED_MAP and len(step.parameters[0]) == len(sources) + 1:
        name, *places = step.parameters[0][-1]
        # An operand that the function ignores still has a say in the shape.
        if name == "eltwise" and len(sources) == 1:
            return _activation(sources[0], *places[1:])
        if name not in ("input", "number", "eltwise") and len(set(places)) == len(sources):
            return Function(name, tuple([sources[place] for place in places]))
    return Function("")


def scalar_in(node: Node) -> Any:
    """The one element of a constant, even a broadcast one, as a Python number; else None."""
    while node.is_constant and isinstance(node.step, Expand | Reshape | Permute):
        node = node.source
    if not node.is_constant or math.prod(node.shape) != 1:
        return None
    array = view_of(flattened(node.step.memory)) if isinstance(node.step, Constant) else None
    return (as_array(node) if array is None else array).item()


def with_number(function: Function, name: str) -> tuple[Node, float] | None:
    """The other argument and the number, if it is `name` of a value and one constant number."""
    if function.name == name:
        for first, second in (function.arguments, function.arguments[::-1]):
            if (number := scalar_in(second)) is not None and len(second.shape) <= len(first.shape):
                return (first, float(number)) if math.prod(second.shape) == 1 else None
            if name not in ("add", "mul"):
                break
    return None


def power_of(function: Function) -> tuple[Node, float] | None:
    name, arguments, numbers = function
    if name in ("square", "sqrt"):
        return arguments[0], 2 if name == "square" else 0.5
    if name == "pow" and numbers:
        return (arguments[0], numbers[1]) if numbers[0] == 1 else None
    if name == "mul" and arguments[0] is arguments[1]:
        return arguments[0], 2
    if name == "div" and scalar_in(arguments[0]) == 1 and math.prod(arguments[0].shape) == 1:
        return arguments[1], -1
    return (arguments[0], -1) if name == "reciprocal" else with_number(function, "pow")


def zeros(like: Node, shape: tuple[int, ...]) -> Node:
    return constant_node(ingest(np.broadcast_to(np.zeros((), like.dtype.numpy), shape), "zeros"))
