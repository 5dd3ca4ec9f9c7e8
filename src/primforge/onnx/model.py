"""A model as plain Python data, read and checked once so that each walk over it is quick."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper

from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown
from primforge.onnx import tensors, wire
from primforge.onnx.arguments import Argument, element_codes
from primforge.onnx.files import Files
from primforge.onnx.table import OLDEST_OPSET, OPERATORS, Schema, schema_of


class Reference(NamedTuple):
    """In a function's body, the value of one of the calling node's attributes."""

    name: str


class Node(NamedTuple):
    kind: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    opsets: Mapping[str, int]
    schema: Schema | None
    function: tuple[str, str, str] | None
    """The key of the model's own function that it calls."""

    def __str__(self) -> str:
        return f"{self.kind} node {self.name or next(iter(self.outputs), '')!r}"


class Body(NamedTuple):
    """Of a graph or a function. Each node comes after those that it reads."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Any]
    nodes: list[Node]
    free: frozenset[str]
    """The names that it takes from the graphs around it."""
    defaults: Mapping[str, Any] = {}
    source: onnx.GraphProto | None = None
    """Of a graph that is an attribute."""


def damaged(problem: str) -> InvalidArgument:
    return InvalidArgument(f"The model is inconsistent: {problem}. Export or fetch it again.")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _reads(node: Node) -> list[str]:
    bodies = [each for each in node.attributes.values() if isinstance(each, Body)]
    return [name for name in node.inputs if name] + [name for each in bodies for name in each.free]


def _ordered(
    nodes: list[Node], given: Collection[str], outputs: Iterable[str]
) -> tuple[list[Node], frozenset[str]]:
    """The nodes in an order that can run, and the names that are defined nowhere here."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise damaged(f"{node} defines {name!r}, which is already defined")
            makers[name] = number
    reads = [_reads(node) for node in nodes]
    free = frozenset(outputs).union(*reads).difference(makers, given)
    for name in (*given, *makers, *free):
        if not isinstance(name, str):  # Protobuf gives bytes for what it cannot decode.
            raise damaged(f"the name {name!r} is not UTF-8 text")
    needs = {at: [makers[name] for name in each if name in makers] for at, each in enumerate(reads)}
    if all(earlier < number for number, each in needs.items() for earlier in each):
        return nodes, free
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()], free
    except graphlib.CycleError as error:
        raise damaged(f"{nodes[error.args[1][0]]} depends on its own result") from None


def _check(node: Node, schema: Schema, given: Iterable[AttributeProto]) -> None:
    for noun, names, allowed in (
        ("inputs", node.inputs, schema.inputs),
        ("outputs", node.outputs, schema.outputs),
    ):
        if len(names) not in allowed:
            raise damaged(f"{node} has {len(names)} {noun}, which that operator cannot have")
    if any(not name and at not in schema.optional for at, name in enumerate(node.inputs)):
        raise damaged(f"{node} leaves out an input that is not optional")
    if missing := schema.required - node.attributes.keys():
        raise damaged(f"{node} lacks the attribute {min(missing)!r}")
    for each in given:
        if each.name not in schema.kinds:
            raise damaged(f"{node} has an attribute {each.name!r}, unknown to its opset")
        if each.type != schema.kinds[each.name] and not each.ref_attr_name:
            raise damaged(f"the attribute {each.name!r} of {node} is of the wrong type")


class Reader:
    """Turns protobuf messages into bodies, and notes all that is not supported on the way."""

    def __init__(self, files: Files, functions: Collection[tuple[str, str, str]] = ()) -> None:
        self._files, self._functions = files, functions
        self._lacking: dict[str, None] = {}

    def refuse_unsupported(self) -> None:
        if self._lacking:
            raise Unsupported(
                f"The model uses what primforge does not support: {', '.join(self._lacking)}. "
                "docs/onnx.md lists what it does. Export the model without these, or cut it there."
            )

    def _has_type(self, code: int) -> bool:
        try:
            return bool(tensors.element_type(code))
        except Unsupported:
            self._lacking[f"the element type {tensors.spelling(code)}"] = None
            return False

    def _tensor(self, tensor: onnx.TensorProto, raw: memoryview | None = None) -> Any:
        is_known = self._has_type(tensor.data_type)
        return tensors.stored(tensor, self._files, raw) if is_known else None

    def _attribute(self, attribute: AttributeProto, opsets: Mapping[str, int]) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == AttributeProto.TENSOR:
            return self._tensor(attribute.t)
        if attribute.type == AttributeProto.GRAPH:
            return self.graph(attribute.g, opsets)._replace(source=attribute.g)
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _node(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> Node:
        kind, domain = proto.op_type, _domain(proto.domain)
        attributes = {each.name: self._attribute(each, opsets) for each in proto.attribute}
        key = (domain, kind, proto.overload)
        function = key if key in self._functions else None
        schema = None if function else schema_of(domain, kind, opsets.get(domain, 0))
        names = tuple(proto.input), tuple(proto.output)
        node = Node(kind, domain, proto.name, *names, attributes, opsets, schema, function)
        if function:
            return node
        if not domain and domain not in opsets:
            raise damaged("it does not say which opset its operators are from")
        title, entry = f"{domain}.{kind}".lstrip("."), OPERATORS.get((domain, kind))
        if entry is None:
            if schema is None or not schema.has_body:
                self._lacking[title] = None
                return node
        elif not domain and (schema is None or opsets[domain] < entry.since):
            self._lacking[f"{title} of opset {opsets[domain]}"] = None
        else:
            for name in attributes.keys() - entry.attributes:
                self._lacking[f"{title} with {name}"] = None
        if schema is not None:
            _check(node, schema, proto.attribute)
        return node

    def graph(
        self,
        proto: onnx.GraphProto,
        opsets: Mapping[str, int],
        weights: list[memoryview | None] | None = None,
    ) -> Body:
        raws = weights or [None] * len(proto.initializer)
        constants = {
            each.name: self._tensor(each, raw)
            for each, raw in zip(proto.initializer, raws, strict=True)
        }
        if len(constants) < len(raws):
            raise damaged("two initializers have the same name")
        if proto.sparse_initializer:
            self._lacking["sparse initializers"] = None
        for value in (*proto.input, *proto.output):
            for code in element_codes(value.type):
                self._has_type(code)
        inputs = tuple(each.name for each in proto.input)
        outputs = tuple(each.name for each in proto.output)
        listed = [self._node(each, opsets) for each in proto.node]
        nodes, free = _ordered(listed, {*inputs, *constants}, outputs)
        return Body(inputs, outputs, constants, nodes, free)

    def function(self, proto: onnx.FunctionProto, opsets: Mapping[str, int]) -> Body:
        opsets = {**opsets, **_opsets(proto.opset_import)}
        listed = [self._node(each, opsets) for each in proto.node]
        nodes, free = _ordered(listed, set(proto.input), ())
        if free:
            raise damaged(f"the function {proto.name!r} reads {min(free)!r}, which nothing defines")
        defaults = {each.name: self._attribute(each, opsets) for each in proto.attribute_proto}
        return Body(tuple(proto.input), tuple(proto.output), {}, nodes, free, defaults)

    def check_opset(self, opsets: Mapping[str, int], nodes: Iterable[Node]) -> None:
        """An old opset is fine for operators that have not changed since."""
        opset, newest = opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if opset > newest:
            self._lacking[f"opset {opset} (the installed onnx package ends at {newest})"] = None
        for node in nodes if opset < OLDEST_OPSET else ():
            later = schema_of(node.domain, node.kind, OLDEST_OPSET)
            if node.schema and later and later.version != node.schema.version:
                self._lacking[f"{node.kind} of opset {opset}"] = None


class Model:
    def __init__(self, source: object) -> None:
        proto, weights = self._parse(source)
        opsets = _opsets(proto.opset_import)
        functions = {(_domain(it.domain), it.name, it.overload): it for it in proto.functions}
        reader = Reader(self.files, functions)
        self.body = reader.graph(proto.graph, opsets, weights)
        self.functions = {key: reader.function(each, opsets) for key, each in functions.items()}
        reader.check_opset(opsets, self.body.nodes)
        reader.refuse_unsupported()
        if self.body.free:
            raise damaged(f"it reads {min(self.body.free)!r}, which nothing defines")
        for (_, name, _), body in self.functions.items():
            made = {each for node in body.nodes for each in node.outputs}
            if lacking := set(body.outputs).difference(made, body.inputs):
                raise damaged(f"the function {name!r} never defines its output {lacking.pop()!r}")
        self.inputs = {each.name: Argument(each) for each in proto.graph.input}
        self.outputs = [Argument(each) for each in proto.graph.output]
        if len(self.inputs) < len(proto.graph.input):
            raise damaged("two inputs have the same name")

    def _parse(self, source: object) -> tuple[onnx.ModelProto, list[memoryview | None] | None]:
        self.files, name, weights = Files(), "model", None
        if isinstance(source, str | os.PathLike):
            name = os.fsdecode(source)
            self.files = Files(Path(name).parent)
            source = self.files.read(Path(name))
        elif isinstance(source, bytes | bytearray | memoryview):
            source = memoryview(bytes(source))
        elif not isinstance(source, onnx.ModelProto):
            raise InvalidArgument(
                f"model is {shown(source)}: it must be a path, bytes or an onnx.ModelProto."
            )
        try:
            proto: Any = source
            if isinstance(source, memoryview):
                outline, weights = wire.without_weights(source)
                proto = onnx.ModelProto.FromString(outline)
            if not proto.graph.output:
                raise ValueError("it has no graph with outputs")
        except (ValueError, DecodeError) as error:
            raise InvalidArgument(
                f"{name} is truncated, or is not an ONNX model ({error}). Export or fetch it again."
            ) from error
        return proto, weights
