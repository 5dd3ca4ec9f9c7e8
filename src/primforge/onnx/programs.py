"""The compiled graphs of one model: one for each set of shapes, and of values that decide shapes.

Where a walk needs a value that feeds decide, the part of the graph that gives it is compiled as a
probe. A later run goes from probe to probe, adding each value to its key, until it finds a program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from primforge.api.engines import Engine
from primforge.core.cache import BoundedCache
from primforge.core.description import Desc
from primforge.graph import Graph
from primforge.graph.constants import Constants, as_array
from primforge.graph.nodes import Input, Output, ordered
from primforge.graph.partitions import compile_nodes
from primforge.onnx.model import Model
from primforge.onnx.tensors import Array, dtype_of
from primforge.onnx.walk import NO_FAULT, Check, Tensor, Walk
from primforge.ops.operation import row_major

Feeds: TypeAlias = Mapping[str, Array | list[Array] | None]

_KEPT = 64


class _NeedsValues(Exception):
    """A walk without real feeds has met a shape that their values decide."""


def _flat(feeds: Feeds) -> dict[str, Array]:
    """The graph's inputs. The quotes keep a sequence's parts apart from any other name."""
    arrays = {}
    for name, feed in feeds.items():
        if isinstance(feed, list):
            arrays.update({f"{name!r}[{at}]": each for at, each in enumerate(feed)})
        elif feed is not None:
            arrays[repr(name)] = feed
    return arrays


def _shapes(feed: Any) -> Hashable:
    if isinstance(feed, list):
        return tuple([each.shape for each in feed]), list
    return None if feed is None else feed.shape


def _named(name: str, result: Any, values: dict[str, Tensor]) -> Any:
    """The result with a name in the place of each tensor, which is entered in `values`."""
    if isinstance(result, list):
        return [_named(f"{name}[{at}]", each, values) for at, each in enumerate(result)]
    if result is not None:
        values[name] = result
    return None if result is None else name


def _fetched(place: Any, fields: Mapping[str, Any]) -> Any:
    if isinstance(place, list):
        return [_fetched(each, fields) for each in place]
    found = fields.get(place)
    return found if found is None or isinstance(found, np.ndarray) else found.numpy()


class Program:
    """A compiled graph, and how its outputs make up the model's."""

    def __init__(
        self, graph: Graph, results: Mapping[str, Any], checks: Sequence[Check], owner: Programs
    ) -> None:
        values: dict[str, Tensor] = {}
        self._results = [_named(repr(name), each, values) for name, each in results.items()]
        self._checks = [
            (_named(f"check {at}", each.fault, values), each._replace(fault=None))
            for at, each in enumerate(checks)
        ]
        outputs = {
            name: Output(graph._node(each, name), row_major(len(each.shape)))
            for name, each in values.items()
        }
        used = ordered(each.node for each in outputs.values())
        inputs = {node.step.name: node for node in used if isinstance(node.step, Input)}
        self._inputs = list(inputs)
        self.compiled = compile_nodes(
            list(inputs.values()), outputs, owner.engine, owner.constants, winograd=True
        )

    def inputs(self, feeds: Feeds) -> dict[str, Array]:
        arrays = _flat(feeds)
        return {name: arrays[name] for name in self._inputs}

    def run(self, feeds: Feeds) -> list[Any]:
        fields = vars(self.compiled(*self.inputs(feeds).values()))
        for name, check in self._checks:
            if (index := int(_fetched(name, fields))) != NO_FAULT:
                raise check.error(index)
        return [_fetched(each, fields) for each in self._results]


class _Probe(Program):
    """Its one output decides a shape."""


class Programs:
    def __init__(self, model: Model, engine: Engine) -> None:
        self._model, self.engine, self.constants = model, engine, Constants()
        self._cache: BoundedCache[Program] = BoundedCache(_KEPT)

    def find(self, outputs: tuple[str, ...], feeds: Feeds) -> Program:
        first = key = self._key(outputs, feeds)
        while type(found := self._cache.get(key)) is _Probe:
            key = (*key, found.run(feeds)[0].tobytes())
        return found or self._build(first, outputs, feeds, has_values=True)

    def prepare(self, outputs: tuple[str, ...], examples: Feeds) -> None:
        """Compile for the shapes of `examples`, unless their values matter too."""
        with contextlib.suppress(_NeedsValues):
            self._build(self._key(outputs, examples), outputs, examples, has_values=False)

    @staticmethod
    def _key(outputs: tuple[str, ...], feeds: Feeds) -> tuple[Hashable, ...]:
        return outputs, *[(name, _shapes(feed)) for name, feed in feeds.items()]

    def _build(
        self, key: tuple[Hashable, ...], outputs: tuple[str, ...], feeds: Feeds, *, has_values: bool
    ) -> Program:
        graph = Graph(_constants=self.constants)
        values = {
            name: graph.input(name, Desc(each.shape, dtype_of(each).name))
            for name, each in _flat(feeds).items()
        }
        inputs: dict[str, Any] = {name: values.get(repr(name)) for name in feeds}
        for name, feed in feeds.items():
            if isinstance(feed, list):
                inputs[name] = [values[each] for each in _flat({name: feed})]

        def evaluate(value: Tensor, checks: list[Check]) -> Array:
            nonlocal key
            if (node := graph._node(value, "value")).is_constant:
                return as_array(node)
            if not has_values:
                raise _NeedsValues
            probe = self._cache.get(key) or _Probe(graph, {"decision": value}, checks, self)
            found: Array = self._cache.put(key, probe).run(feeds)[0]
            key = (*key, found.tobytes())
            return found

        walk, body = Walk(self._model, graph, evaluate), self._model.body
        results = dict(zip(body.outputs, walk.named(body, inputs), strict=True))
        program = Program(graph, {name: results[name] for name in outputs}, walk.checks, self)
        return self._cache.put(key, program)
