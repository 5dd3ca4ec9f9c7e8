"""One pass over a model with every size known, which spells its nodes out in a `Graph`.

A tensor is an array if the model stores it or shapes decide it, and else a value of the graph.
A sequence is a list and an empty optional is None. Branches and loops are decided and unrolled.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper

from primforge.api.tensor import Tensor as Stored
from primforge.core.dtypes import DType
from primforge.core.errors import Error, InvalidArgument, Unsupported
from primforge.graph import Graph
from primforge.graph.formulas import fault_among, formula
from primforge.ir.expr import Expr
from primforge.onnx import sizes
from primforge.onnx.files import Files
from primforge.onnx.model import Body, Model, Node, Reader, Reference, damaged
from primforge.onnx.table import OPERATORS, Schema
from primforge.onnx.tensors import CODES, Array, dtype_of, spelling

Tensor: TypeAlias = Any
"""An array or a graph's value: both have `shape`, and `dtype_of` gives their type."""

_DEEPEST = 64
_MISFITS = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError),
)
"""What comes of taking apart a shape or an attribute that is not as the operator demands."""
_TYPE_NAMES = {dtype: f"tensor({spelling(code)})" for dtype, code in CODES.items()}


class Check(NamedTuple):
    """Indices that only a kernel can see. `fault` is one that is out of range, or `NO_FAULT`."""

    fault: Tensor
    node: str
    allowed: range

    def error(self, index: int) -> InvalidArgument:
        return InvalidArgument(f"{self.node}: {_out_of_range(index, self.allowed)}")


def _out_of_range(index: int, allowed: range) -> str:
    return (
        f"the index {index} is out of range: it must be from {allowed.start} to "
        f"{allowed.stop - 1}. Check the inputs that the indices come from."
    )


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    return helper.make_tensor_type_proto(CODES[dtype_of(value)], value.shape)


@functools.lru_cache(maxsize=256)
def _standard_body(
    schema: Schema, opsets: tuple[tuple[str, int], ...], node: bytes, types: tuple[bytes, ...]
) -> Body:
    """The function that ONNX defines an operator by."""
    source, opset = schema.source, dict(opsets)[schema.source.domain]
    fixed = [each for each in source.function_opset_versions if each <= opset]
    built = [each for each in source.context_dependent_function_opset_versions if each <= opset]
    if built:
        text = source.get_context_dependent_function_with_opset_version(max(built), node, types)
    else:
        later = source.function_opset_versions
        text = source.get_function_with_opset_version(max(fixed or later[:1] or [opset]))
    if not text:
        raise Unsupported("ONNX has no definition of it for these inputs and attributes.")
    reader = Reader(Files())
    proto = onnx.FunctionProto.FromString(text)
    if source.domain and "" in dict(opsets):  # It holds the model's own graphs, of its opset.
        proto.ClearField("opset_import")
    body = reader.function(proto, dict(opsets))
    reader.refuse_unsupported()
    return body


def _check_types(schema: Schema, inputs: Sequence[Any]) -> None:
    seen: dict[str, str] = {}
    for number, value in enumerate(inputs):
        if value is not None and not isinstance(value, list):
            name, variable, allowed = schema.formals[min(number, len(schema.formals) - 1)]
            given = _TYPE_NAMES[dtype_of(value)]
            if variable and seen.setdefault(variable, given) != given:
                allowed = frozenset([seen[variable]])
            if given not in allowed:
                raise damaged(f"{name} is {given}, and must be {' or '.join(sorted(allowed))}")


class Walk:
    """What an operator's function works with."""

    node: Node
    _attributes: dict[str, Any]

    def __init__(
        self, model: Model, graph: Graph, evaluate: Callable[[Tensor, list[Check]], Array]
    ) -> None:
        self.graph: Any = graph
        self.checks: list[Check] = []
        self._model, self._evaluate = model, evaluate
        self._scope: ChainMap[str, Any] = ChainMap()
        self._bindings: Mapping[str, Any] = {}
        self._evaluated: dict[int, tuple[Tensor, Array]] = {}

    def body(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a graph, which sees the names of those around it."""
        if len(inputs) != len(body.inputs):
            raise damaged(f"its body takes {len(body.inputs)} inputs and is given {len(inputs)}")
        return self.named(body, dict(zip(body.inputs, inputs, strict=True)))

    def named(self, body: Body, inputs: Mapping[str, Any]) -> list[Any]:
        if len(self._scope.maps) > _DEEPEST:
            raise damaged("a function calls itself")
        names = {name: self.held(each) for name, each in body.constants.items()} | dict(inputs)
        outer, scope = self._scope, self._scope.new_child(names)
        self._scope = scope
        for node in body.nodes:
            given = [scope.get(name) if name else None for name in node.inputs]
            names.update(zip(node.outputs, self._run(node, given), strict=False))
        self._scope = outer
        return [scope.get(name) for name in body.outputs]

    def _run(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        self.node, attributes = node, dict(node.schema.defaults if node.schema else ())
        for name, value in node.attributes.items():
            bound = self._bindings.get(value.name) if isinstance(value, Reference) else value
            if bound is not None:
                attributes[name] = bound
        self._attributes = attributes
        try:
            results = self._results(node, inputs, attributes)
            if any(node.outputs[len(results) :]):
                raise Unsupported(f"only its first {len(results)} outputs are supported.")
            return results
        except Error as error:
            error.args = (f"{node}: {error}",)
            raise
        except _MISFITS as error:
            shapes = [getattr(each, "shape", None) for each in inputs]
            raise InvalidArgument(
                f"{node}: its inputs, of shapes {shapes}, do not fit each other or its attributes "
                f"({error}). Check the feeds' shapes, or export the model again."
            ) from error

    def _results(self, node: Node, inputs: list[Any], attributes: dict[str, Any]) -> Sequence[Any]:
        if node.function:
            return self._call(self._model.functions[node.function], inputs, attributes)
        if node.schema:
            _check_types(node.schema, inputs)
        if (entry := OPERATORS.get((node.domain, node.kind))) is None:
            return self.expand_definition(inputs)
        results = sizes.evaluate(node.kind, inputs, attributes)
        if results is None:
            results = entry.function(self, *inputs, **attributes)
        return results if isinstance(results, tuple) else (results,)

    def expand_definition(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The current node's results, by the function that ONNX defines its operator by."""
        node, attributes = self.node, self._attributes
        assert node.schema is not None
        proto = helper.make_node(
            node.kind,
            ["" if each is None else f"input{at}" for at, each in enumerate(inputs)],
            [each and f"output{at}" for at, each in enumerate(node.outputs)],
            domain=node.domain,
        )
        for name, value in attributes.items():
            if name not in node.attributes:
                continue
            value = value.source if isinstance(value, Body) else value
            kind: Any = node.schema.kinds[name]
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        types = tuple(_type_of(each).SerializeToString() for each in inputs)
        opsets = tuple(node.opsets.items())
        body = _standard_body(node.schema, opsets, proto.SerializeToString(), types)
        return self._call(body, inputs, attributes)

    def _call(
        self, body: Body, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        outer, self._bindings = self._bindings, {**body.defaults, **attributes}
        absent = [None] * (len(body.inputs) - len(inputs))
        results = self.body(body, [*inputs, *absent])
        self._bindings = outer
        return tuple(results)

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    @property
    def version(self) -> int:
        """The opset in which the current operator last changed."""
        return self.node.schema.version if self.node.schema else 1

    def held(self, constant: Array | Stored) -> Tensor:
        return self.graph.constant(constant) if isinstance(constant, Stored) else constant

    def is_constant(self, value: Tensor) -> bool:
        return isinstance(value, np.ndarray) or self.graph._node(value, "value").is_constant

    def known(self, value: Tensor) -> Array:
        """The elements, for they decide a shape. If feeds decide them, they join the cache key."""
        if isinstance(value, np.ndarray | list | tuple | int | float):
            return np.asarray(value)
        if id(value) not in self._evaluated:
            self._evaluated[id(value)] = value, self._evaluate(value, self.checks)
        return self._evaluated[id(value)][1]

    def integers(self, value: Tensor) -> list[int]:
        return [int(each) for each in self.known(value).flat]

    def integer(self, value: Tensor) -> int:
        return int(self.known(value).item())

    def check_indices(self, indices: Tensor, allowed: range) -> None:
        if math.prod(indices.shape) == 0:
            return
        if isinstance(indices, np.ndarray):
            for index in (int(indices.min()), int(indices.max())):
                if index not in allowed:
                    raise InvalidArgument(_out_of_range(index, allowed))
            return
        fault = fault_among(self.graph, indices, allowed)
        self.checks.append(Check(fault, str(self.node), allowed))

    def map(
        self, key: Hashable, function: Callable[..., Expr], *operands: Tensor, dtype: Any = None
    ) -> Tensor:
        """Element-wise, with broadcasting. The `key` must tell functions apart."""
        result = dtype or dtype_of(operands[0])
        key = key if isinstance(key, tuple) else (key,)
        return self.graph._map(key, function, list(operands), result.name)

    def formula(
        self,
        function: Callable[..., Expr],
        sources: Sequence[Tensor],
        shape: Sequence[int],
        dtype: DType,
        *arguments: Hashable,
        over: Sequence[int] = (),
    ) -> Tensor:
        """See `ops/formula.py`. The sizes in `over` are those of the reduced axes."""
        if min(shape, default=0) < 0:
            raise ValueError(f"the result would have the shape {tuple(shape)}")
        return formula(self.graph, function, sources, shape, dtype, *arguments, over=over)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == x.shape:
            return x
        return x.reshape(shape) if sizes.is_short(x) else self.graph.reshape(x, tuple(shape))

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if list(axes) == list(range(len(x.shape))):
            return x
        return x.transpose(axes) if sizes.is_short(x) else self.graph.permute(x, tuple(axes))

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == x.shape:
            return x
        if sizes.is_short(x) and len(shape) == 1 and shape[0] <= sizes.LONGEST:
            return np.broadcast_to(x, shape)
        return self.graph.expand(x, tuple(shape))

    def slice(self, x: Tensor, parts: Mapping[int, slice]) -> Tensor:
        """By Python's rules, along the axes that are named."""
        slices = tuple(parts.get(axis, slice(None)) for axis in range(len(x.shape)))
        return x[(*slices, ...)] if sizes.is_short(x) else self.graph.slice(x, *slices)
