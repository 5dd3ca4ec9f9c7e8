"""`Graph`: operations written down one by one, to be compiled together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec

import primforge as pf
from primforge.api.creation import ingest_constant
from primforge.api.dispatch import (
    Record,
    Recorder,
    call,
    float_array,
    float_type,
    integer_array,
    name_the_operation,
)
from primforge.api.encoded_product import ENCODED
from primforge.api.interchange import is_sparse
from primforge.api.operations import OPERATIONS
from primforge.api.request import Request, listed_sources, parse
from primforge.api.tracing import trace
from primforge.core.description import Desc
from primforge.core.dtypes import F32, parse_dtype
from primforge.core.encoded_descriptions import EncodedDesc
from primforge.core.errors import Error, InvalidArgument, Unsupported
from primforge.core.foreign import plain_list, shown
from primforge.graph import accounts, steps
from primforge.graph.compiled import CompiledGraph, public_shape
from primforge.graph.constants import Constants
from primforge.graph.nodes import (
    Node,
    Opaque,
    Output,
    Outputs,
    Part,
    outlines_of,
    part_of,
    requested,
)
from primforge.graph.partitions import Partition, compile_nodes, partitions_of
from primforge.ir.expr import Expr
from primforge.ir.stage import operand
from primforge.maths.conversions import value_type
from primforge.maths.post_ops import Formula
from primforge.ops.elementwise import FORMULA_MAP, TRACED_MAP
from primforge.ops.operation import Operation, row_major

_Parameters = ParamSpec("_Parameters")

_OF_A_CALL = ("out", "engine", "stream", "scratchpad")
_instances: dict[type, Operation] = {type(each): each for each in OPERATIONS.values()}


class Value:
    """A tensor of a graph, which has no elements until the compiled graph runs."""

    __module__ = "primforge.graph"
    __slots__ = ("_graph", "_node")

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node = graph, node

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes in logical order, with None for one that is known only at run time."""
        return public_shape(self._node)

    @property
    def dtype(self) -> str:
        """The name of the element type, such as "f32"."""
        return self._node.dtype.name

    def __repr__(self) -> str:
        return f"<Value {self.shape} {self.dtype}>"


def _method(function: Callable[_Parameters, Any]) -> Callable[Concatenate[Graph, _Parameters], Any]:
    """The function itself takes the arguments, so the two can never differ."""

    @functools.wraps(function, ("__name__", "__doc__"), ())
    def method(graph: Graph, /, *arguments: Any, **keywords: Any) -> Any:
        name = function.__name__
        for keyword in _OF_A_CALL:
            if keywords.get(keyword) is not None:
                raise InvalidArgument(
                    f"{name}: {keyword} is given, and a node of a graph has none of its own. "
                    "Give engine to compile(), and out and stream to the compiled graph."
                )
        for each in (*arguments, *keywords.values()):
            if type(each) is not Value and (
                isinstance(each, (*ENCODED, EncodedDesc)) or is_sparse(each)
            ):
                raise Unsupported(
                    f"{name}: a tensor is sparse, packed or grouped, and those of a graph are "
                    "dense. Make the operation an opaque() node, and call the function for it."
                )
        keywords["engine"] = Recorder(graph._record)
        return function(*arguments, **keywords)

    del method.__wrapped__  # Its signature lacks the graph, and would be shown one short.
    return method


class Graph:
    """Each method returns a `Value`. Wherever one is taken, an array or a number is a constant."""

    __module__ = "primforge.graph"

    def __init__(self, *, _constants: Constants | None = None) -> None:
        self._store = _constants
        self._inputs: dict[str, Node] = {}
        self._outputs: Outputs = {}
        self._opaque: list[Node] = []

    attention = _method(pf.attention)
    batch_norm = _method(pf.batch_norm)
    binary = _method(pf.binary)
    concat = _method(pf.concat)
    convolution = _method(pf.convolution)
    deconvolution = _method(pf.deconvolution)
    eltwise = _method(pf.eltwise)
    group_norm = _method(pf.group_norm)
    inner_product = _method(pf.inner_product)
    layer_norm = _method(pf.layer_norm)
    lrn = _method(pf.lrn)
    matmul = _method(pf.matmul)
    pooling = _method(pf.pooling)
    prelu = _method(pf.prelu)
    quantize = _method(pf.quantize)
    reduction = _method(pf.reduction)
    reorder = _method(pf.reorder)
    resampling = _method(pf.resampling)
    rnn = _method(pf.rnn)
    shuffle = _method(pf.shuffle)
    softmax = _method(pf.softmax)
    sum = _method(pf.sum)

    attention_backward = _method(pf.attention_backward)
    batch_norm_backward = _method(pf.batch_norm_backward)
    convolution_backward = _method(pf.convolution_backward)
    deconvolution_backward = _method(pf.deconvolution_backward)
    eltwise_backward = _method(pf.eltwise_backward)
    group_norm_backward = _method(pf.group_norm_backward)
    inner_product_backward = _method(pf.inner_product_backward)
    layer_norm_backward = _method(pf.layer_norm_backward)
    lrn_backward = _method(pf.lrn_backward)
    matmul_backward = _method(pf.matmul_backward)
    pooling_backward = _method(pf.pooling_backward)
    prelu_backward = _method(pf.prelu_backward)
    resampling_backward = _method(pf.resampling_backward)
    rnn_backward = _method(pf.rnn_backward)
    shuffle_backward = _method(pf.shuffle_backward)
    softmax_backward = _method(pf.softmax_backward)

    def input(self, name: str, desc: Desc) -> Value:
        """A tensor that each call passes. None in its shape is a size given at run time."""
        node = steps.input_node(name, desc, self._inputs)
        self._inputs[steps.new_name(name, (), "input")] = node
        return Value(self, node)

    def constant(self, array: object) -> Value:
        """An array as a value. It is read when the graph is compiled."""
        return Value(self, self._node(array, "array"))

    def output(self, name: str, value: object) -> None:
        """A tensor that each call returns: row-major, unless its operation was given a `layout`."""
        name, node = steps.new_name(name, self._outputs, "output"), self._node(value, "value")
        is_part = isinstance(node.step, Part)
        maker, field = (node.source, node.step.field) if is_part else (node, node.field)  # type: ignore[union-attr]
        arrangement = row_major(len(node.shape))
        if isinstance(maker.step, Request) and any(at == field for at, *_ in maker.step.layouts):
            arrangement = outlines_of(maker.step, maker.inputs)[field].arrangement
        self._outputs[name] = Output(node, arrangement)

    def reshape(self, x: object, shape: Sequence[int | None]) -> Value:
        """The elements in row-major order. None keeps the size on that axis; one may be -1."""
        return Value(self, steps.reshape_node(self._node(x, "x"), shape))

    def permute(self, x: object, axes: Sequence[int]) -> Value:
        """Axis i of the result is `axes[i]`, as in `numpy.transpose`."""
        return Value(self, steps.permute_node(self._node(x, "x"), axes))

    def expand(self, x: object, shape: Sequence[int | None]) -> Value:
        """Broadcast to `shape`, in which None keeps a size."""
        return Value(self, steps.expand_node(self._node(x, "x"), shape))

    def slice(self, x: object, *slices: object) -> Value:
        """`x[slices]`, with one of Python's slices for each of the first axes."""
        return Value(self, steps.slice_node(self._node(x, "x"), slices))

    def map(self, fn: Callable[..., Any], *operands: object, dtype: object = None) -> Value:
        """`fn` of each element of the operands, which broadcast, as in `pf.post.custom`."""
        try:
            if not operands:
                raise InvalidArgument("operands is empty: fn needs one, as in map(fn, x).")
            steps_taken, sources = trace(fn, len(operands)), listed_sources(operands)
        except Error as error:
            name_the_operation(error, TRACED_MAP)
        first = sources["src0"] = Value(self, self._node(operands[0], "src0"))
        if dtype is None and not first._node.dtype.is_float:
            dtype = F32
        value: Value = self._apply(TRACED_MAP, (steps_taken,), sources, dtype=dtype)
        return value

    def opaque(self, name: str, inputs: Sequence[object], descs: Desc | Sequence[Desc]) -> Any:
        """An operation that the caller runs. It returns a value for each of `descs`."""
        sources, listed = plain_list(inputs), plain_list(descs)
        if sources is None or listed == []:
            raise InvalidArgument(
                f"opaque: inputs is {shown(inputs)} and descs is {shown(descs)}: they must be a "
                "list of values, and a Desc or a list of them, as in opaque('sort', [x], desc)."
            )
        results = tuple([steps.checked_desc(each, "opaque") for each in listed or [descs]])
        nodes = {f"src{at}": self._node(each, "inputs") for at, each in enumerate(sources)}
        node = Node(Opaque(steps.new_name(name, (), "opaque"), results), nodes, (), F32)
        self._opaque.append(node)
        values = [
            Value(self, steps.described_node(Part(str(at)), {"src": node}, desc))
            for at, desc in enumerate(results)
        ]
        return values[0] if listed is None else values

    def partitions(self) -> list[Partition]:
        """The graph cut around its opaque nodes, in an order in which the pieces can run."""
        return partitions_of(self._inputs, self._finished(), self._opaque)

    def compile(self, engine: object = None) -> CompiledGraph:
        """One primitive for the whole graph. Without an engine, it runs where its inputs are."""
        inputs = list(self._inputs.values())
        return compile_nodes(inputs, self._finished(), engine, self._store)

    def dot(self) -> str:
        """The graph as it was written, in the language of Graphviz."""
        return accounts.drawing(self._outputs)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise Unsupported("A Graph cannot be pickled or copied. Pickle what compile() returns.")

    def _finished(self) -> Outputs:
        if not self._outputs:
            raise InvalidArgument("graph: it has no output. Name one with output(name, value).")
        return dict(self._outputs)

    def _node(self, value: Any, argument: str) -> Node:
        if type(value) is Value:
            if value._graph is not self:
                raise InvalidArgument(
                    f"{argument} is a value of another graph. Make it an output there, and an "
                    "input here."
                )
            return value._node
        if isinstance(value, Desc):
            raise InvalidArgument(
                f"{argument} is {value!r}, which has no values. Pass graph.input(name, desc)."
            )
        return steps.constant_node(ingest_constant(value, argument, None))  # type: ignore[arg-type]

    def _record(
        self,
        operation: Operation,
        parameters: tuple[Any, ...],
        tensors: dict[str, Any],
        options: Mapping[str, Any],
    ) -> Any:
        request, _ = parse(operation, parameters, tensors, options)
        steps.check_request(request)
        numbers = [name for name in request.names[1:] if type(tensors[name]) in (int, float)]
        nodes = {at: self._node(each, at) for at, each in tensors.items() if at not in numbers}
        for name in numbers:
            floats = float_type(request, {at: each.dtype for at, each in nodes.items()})
            value = tensors[name]
            is_float = type(value) is float
            array = float_array(value, floats) if is_float else integer_array(value, name)
            nodes[name] = self._node(array, name)
        node = requested(request, {name: nodes[name] for name in request.names})
        fields = [field for field, _ in node.request.dtypes if field != node.field]
        if not (fields or request.save):
            return Value(self, node)
        parts = {field: Value(self, part_of(node, field)) for field in fields}
        absent = {"zero_point": None} if request.scaling else {}
        return Record(**operation.completed({node.field: Value(self, node), **absent, **parts}))

    def _apply(
        self,
        operation: Operation,
        parameters: tuple[Any, ...],
        tensors: Mapping[str, Any],
        **options: Any,
    ) -> Any:
        """A node for any operation. Those without state are made one, so that keys can be equal."""
        if not vars(operation):
            operation = _instances.setdefault(type(operation), operation)
        return call(
            operation, parameters, dict(tensors), options | {"engine": Recorder(self._record)}
        )

    def _map(
        self, key: Hashable, fn: Callable[..., Expr], operands: Sequence[object], dtype: object
    ) -> Value:
        """As `map`, for a function of `Expr`s, each of the `value_type` of its operand."""
        nodes = [self._node(each, "an operand") for each in operands]
        terms = [operand(str(at), value_type(each.dtype)) for at, each in enumerate(nodes)]
        request = Request(
            FORMULA_MAP,
            FORMULA_MAP.parameters(Formula(fn(*terms)), key),
            (),
            dtypes=(("dst", parse_dtype(dtype)),),
        )
        label = str(key[0] if isinstance(key, tuple) and key else key)
        try:
            return Value(self, requested(request, listed_sources(nodes), (label,)))
        except Error as error:
            name_the_operation(error, FORMULA_MAP)
