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
from primforge.graph.formulas import NO_FAULT
from primforge.graph.nodes import Input, Output, ordered
from primforge.graph.partitions import compile_nodes
from primforge.graph.passes import Liberties
from primforge.onnx.model import Model
from primforge.onnx.tensors import Array, dtype_of
from primforge.onnx.walk import Check, Tensor, Walk
from primforge.ops.operation import row_major

Feeds: TypeAlias = Mapping[str, Array | list[Array] | None]

_KEPT = 64


class _NeedsValues(Exception):
    """A walk without real feeds has met a shape that their values decide."""


def _shapes(feed: Any) -> Hashable:
    if isinstance(feed, list):
        return tuple([each.shape for each in feed]), list
    return None if feed is None else feed.shape


def _named(name: str, given: Any, tensors: dict[str, Any]) -> Any:
    """A feed or a result with a name in the place of each tensor, which is entered in `tensors`."""
    if isinstance(given, list):
        return [_named(f"{name}[{at}]", each, tensors) for at, each in enumerate(given)]
    if given is None:
        return None
    while name in tensors:
        name += "'"
    tensors[name] = given
    return name


def _placed(place: Any, tensors: Mapping[str, Any]) -> Any:
    """The reverse of `_named`."""
    if isinstance(place, list):
        return [_placed(each, tensors) for each in place]
    return tensors.get(place)


class Program:
    """A compiled graph, and how its outputs make up the model's."""

    def __init__(
        self, graph: Graph, results: Mapping[str, Any], checks: Sequence[Check], owner: Programs
    ) -> None:
        values: dict[str, Tensor] = {}
        self._results = [_named(name, each, values) for name, each in results.items()]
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
            list(inputs.values()), outputs, owner.engine, owner.constants, Liberties(winograd=True)
        )

    def inputs(self, feeds: Feeds) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, feed in feeds.items():
            _named(name, feed, arrays)
        return {name: arrays[name] for name in self._inputs}

    def run(self, feeds: Feeds) -> list[Any]:
        record = self.compiled(*self.inputs(feeds).values())
        fields = {
            name: each if isinstance(each, np.ndarray) else each.numpy()
            for name, each in vars(record).items()
        }
        for name, check in self._checks:
            if (index := int(fields[name])) != NO_FAULT:
                raise check.error(index)
        return [_placed(each, fields) for each in self._results]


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
        arrays: dict[str, Array] = {}
        places = {name: _named(name, feed, arrays) for name, feed in feeds.items()}
        values = {
            name: graph.input(name, Desc(each.shape, dtype_of(each).name))
            for name, each in arrays.items()
        }
        inputs = {name: _placed(place, values) for name, place in places.items()}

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
