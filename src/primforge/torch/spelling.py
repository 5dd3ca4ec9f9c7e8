"""One segment as it grows: PyTorch's nodes, spelt one by one in a graph of ours."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

import primforge.torch.operators  # noqa: F401
from primforge.api.memory import Memory
from primforge.api.tensor import wrap
from primforge.core.description import Desc
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.graph import Graph
from primforge.torch.forms import SYMBOLIC, Declined, Form, Sizes, require
from primforge.torch.table import OPERATORS, Check, Operator, Site, Value, name_of


def entry_of(node: Any) -> Operator | None:
    return OPERATORS.get(name_of(node.target)) if node.op == "call_function" else None


def is_view(node: Any) -> bool:
    """Such a node is spelt again wherever it is needed, by us or by PyTorch."""
    entry = entry_of(node.args[0] if node.target is operator.getitem else node)
    return entry is not None and entry.is_view


def base_of(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def arguments_of(node: Any) -> list[Any]:
    """All those of the schema, in its order."""
    schema = getattr(node.target, "_schema", None)
    later = schema.arguments[len(node.args) :] if schema else []
    return [*node.args, *[node.kwargs.get(each.name, each.default_value) for each in later]]


def _is_only_scattered(node: Any) -> bool:
    """As is what a slice is overwritten with. It is traced with the slice's strides."""
    scatters = "slice_scatter", "select_scatter"
    return all(name_of(it.target) in scatters and it.args[0] is not node for it in node.users)


def _results_of(node: Any) -> list[list[Any]]:
    """For each result, the nodes that stand for it."""
    if not isinstance(traced := node.meta.get("val"), tuple | list):
        return [[node]]
    require(all(user.target is operator.getitem for user in node.users), "it is used as a tuple")
    found: list[list[Any]] = [[] for _ in traced]
    for user in node.users:
        found[user.args[1]] += [user] * bool(user.users)
    return found


class Draft:
    def __init__(self, sizes: Sizes, laid: Mapping[Any, Form], weights: Mapping[Any, Memory]):
        """`laid` has the tensors whose strides are known, and may not be those that were traced."""
        self.graph, self._sizes, self._laid, self._weights = Graph(), sizes, laid, weights
        self.device: Any = None
        self.inputs: dict[str, Any] = {}
        self.made: dict[Any, Value] = {}
        """What the segment computes, without the views."""
        self.checks: list[Check] = []
        self._values: dict[Any, Any] = {}

    def form(self, node: Any) -> Form:
        return self._sizes.form(node.meta.get("val"))

    def add(self, node: Any) -> list[Any]:
        """Returns the nodes that now have a value, or raises `Declined` and changes nothing."""
        require(entry_of(node), "primforge has no such operation")
        results = _results_of(node)
        site, values = self._spell(node, results)
        forms = [form for form in site.forms if form and not form.is_empty]
        require(forms, "its result is empty")
        is_whole = all(form.is_dense for form in forms) and not any(
            self._sizes.number(each[0].meta["val"].storage_offset()) for each in results if each
        )
        require(is_whole or _is_only_scattered(node), "its result is part of a larger tensor")
        require(self.device in (None, forms[0].device), "it is on another device")
        self.device = forms[0].device
        self.checks += site.checks
        for nodes, value in zip(results, values, strict=True):
            made = {} if value is None else dict.fromkeys(nodes, value)
            self.made |= made
            self._values |= made
        return [each for nodes in results for each in nodes]

    def _spell(self, node: Any, results: list[list[Any]]) -> tuple[Site, list[Value]]:
        entry, forms = entry_of(node), [self.form(each[0]) if each else None for each in results]
        assert entry is not None
        tensors: list[Any] = [*forms, *[each.meta.get("val") for each in node.all_input_nodes]]
        devices = {each.device for each in tensors if hasattr(each, "device")}
        require(len(devices) == 1, "its tensors are on several devices")
        require(not node.kwargs.get("pin_memory"), "it pins memory")
        site = Site(self.graph, name_of(node.target), forms)
        try:
            arguments = [self._argument(each, entry) for each in arguments_of(node)]
            found = entry.function(site, *arguments)
        except (InvalidArgument, Unsupported) as error:
            raise Declined(str(error)) from None
        values = list(found) if isinstance(found, tuple) else [found]
        for at, form in enumerate(forms):
            if form is None or form.is_empty:
                values[at] = None
            else:
                require(values[at].shape == form.shape, "its result has another shape than ours")
                values[at] = site.cast(values[at], form.dtype)
        return site, values

    def _argument(self, given: Any, entry: Operator) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each, entry) for each in given]
        if not isinstance(given, torch.fx.Node):
            require(not isinstance(given, complex), "it has a complex number")
            return self._sizes.number(given)
        if isinstance(traced := given.meta.get("val"), (*SYMBOLIC, int, float)):
            return self._sizes.number(traced)
        if self.form(given).is_empty:
            require(entry.takes_empty, "a tensor is empty")
            return None
        return self._value(given)

    def _value(self, node: Any) -> Value:
        if node not in self._values:
            self._values[node] = self._view(node) if is_view(node) else self._border(node)
        return self._values[node]

    def _view(self, node: Any) -> Any:
        if node.target is operator.getitem:
            return self._value(node.args[0])[node.args[1]]
        _, values = self._spell(node, _results_of(node))
        return values if isinstance(node.meta["val"], list | tuple) else values[0]

    def _border(self, node: Any) -> Value:
        if node in self._weights:
            return self.graph.constant(wrap(self._weights[node]))
        form, name = self._laid.get(node) or self.form(node), f"tensor {node.name}"
        self.inputs[name] = node
        return self.graph.input(name, Desc(form.shape, form.dtype.name, strides=form.strides))
