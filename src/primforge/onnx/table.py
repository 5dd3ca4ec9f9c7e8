"""The table of operators, and what ONNX's schemas say about them.

An operator is a function of a `Walk`, of the node's inputs in order (None for one that is left
out), and of its attributes by name, with ONNX's defaults filled in. So a parameter serves both an
attribute and the input that replaced it in a later opset, and an attribute that no parameter is
named for is refused when the model is loaded.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from onnx import defs, helper

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET = 7
"""Before it, operators broadcast by other rules."""

_RANDOM_FUNCTIONS = {"Bernoulli"}


class Operator(NamedTuple):
    function: Callable[..., Any]
    since: int
    """The oldest opset whose meaning the function has."""
    limits: str
    """What it refuses or does slowly, for the docs."""

    @property
    def attributes(self) -> Collection[str]:
        return _parameters(self.function)


OPERATORS: dict[tuple[str, str], Operator] = {}


@functools.cache
def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters.keys()


def operator(
    *names: str, domain: str = "", since: int = 1, limits: str = ""
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update({(domain, name): Operator(function, since, limits) for name in names})
        return function

    return register


class Schema:
    """One version of an operator. ONNX's own object builds each of these anew when asked."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self.source, self.version = schema, int(schema.since_version)
        self.inputs = range(schema.min_input, schema.max_input + 1)
        self.outputs = range(schema.min_output, schema.max_output + 1)
        self.formals = [
            (each.name, each.type_str if each.is_homogeneous else "", frozenset(each.types))
            for each in schema.inputs
        ]
        self.optional = {
            number
            for number, each in enumerate(schema.inputs)
            if each.option == defs.OpSchema.FormalParameterOption.Optional
        }
        attributes = schema.attributes.items()
        self.kinds = {name: int(each.type) for name, each in attributes}
        self.required = {name for name, each in attributes if each.required}
        defaults = {name: each.default_value for name, each in attributes}
        values = {
            name: helper.get_attribute_value(each) for name, each in defaults.items() if each.type
        }
        self.defaults = {
            name: each.decode() if isinstance(each, bytes) else each
            for name, each in values.items()
        }
        has_body = schema.has_function or schema.has_context_dependent_function
        self.has_body = has_body and schema.name not in _RANDOM_FUNCTIONS


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(name, opset, domain))
    except (defs.SchemaError, TypeError):
        return None
