"""A graph as the passes see it: nodes that point to their inputs, and nothing else.

A node is also its own value. A pass rewrites a node in place, so that its users need not be told,
and what no output reaches any longer is simply gone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from primforge.api.memory import Memory
from primforge.api.operations import OPERATIONS
from primforge.api.request import Request
from primforge.api.resolve import outline_results
from primforge.core.description import Desc
from primforge.core.dtypes import DType, packed
from primforge.core.errors import OutOfMemory
from primforge.core.layout import Arrangement
from primforge.graph.views import Permute, Reshape, View
from primforge.ops.operation import Operation, Outline, leading, row_major
from primforge.ops.sizes import Shape

_BEYOND_ANY_MEMORY = 1 << 50
"""Elements. Kernels are linked before memory is asked for, and their offsets must fit 64 bits."""


@dataclass(frozen=True)
class Input:
    name: str
    desc: Desc


@dataclass(frozen=True, eq=False)
class Constant:
    memory: Memory


@dataclass(frozen=True)
class Part:
    """A result of its source other than that node's own value."""

    field: str


@dataclass(frozen=True, eq=False)
class Opaque:
    """What the caller runs. It has no value of its own, only a `Part` for each result."""

    name: str
    descs: tuple[Desc, ...]


Step: TypeAlias = Input | Constant | Part | Opaque | View | Request
"""A request's `names` are those of the node's inputs, and are filled in only when it is used."""


class Node:
    __slots__ = ("dtype", "inputs", "is_constant", "origins", "shape", "step")

    def __init__(
        self,
        step: Step,
        inputs: dict[str, Node],
        shape: Shape,
        dtype: DType,
        origins: tuple[str, ...] = (),
    ) -> None:
        self.step, self.inputs, self.dtype = step, inputs, dtype
        self.shape: tuple[Any, ...] = shape
        """Only while a graph is being built may a size be `Unknown`."""
        self.origins = origins
        """The user's operations that it carries out."""
        self.is_constant: bool = not isinstance(step, Input | Opaque) and all(
            each.is_constant for each in inputs.values()
        )

    @property
    def source(self) -> Node:
        return self.inputs["src"]

    @property
    def request(self) -> Request:
        assert isinstance(self.step, Request)
        return self.step._replace(names=tuple(self.inputs))

    @property
    def operation(self) -> str | None:
        return self.step.operation.name if isinstance(self.step, Request) else None

    @property
    def field(self) -> str:
        """The result that is its own value: "dst", or else the first gradient."""
        return self.step.dtypes[0][0] if isinstance(self.step, Request) else "dst"

    @property
    def label(self) -> str:
        return " + ".join(self.origins)

    def become(self, other: Node) -> None:
        """Take the place of a new node that has the same value, and no user."""
        assert (self.shape, self.dtype) == (other.shape, other.dtype), (self.label, other.label)
        self.step, self.inputs, self.origins = other.step, other.inputs, other.origins

    def forward(self, other: Node) -> None:
        """Have the value of a node that others may use too."""
        self.become(Node(Reshape(other.shape), {"src": other}, other.shape, other.dtype))


class Output(NamedTuple):
    node: Node
    arrangement: Arrangement


Outputs: TypeAlias = dict[str, Output]
Users: TypeAlias = dict[Node, list[Node | None]]
"""One entry for each use. None stands for the caller."""


def ordered(roots: Iterable[Node], *, constants: bool = True) -> list[Node]:
    """All that `roots` need, inputs before their users."""
    found: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            found.append(node)
        elif node not in seen and (constants or not node.is_constant):
            seen.add(node)
            pending.append((node, True))
            pending.extend([(each, False) for each in reversed(node.inputs.values())])
    return found


def computed(outputs: Outputs) -> tuple[list[Node], Users]:
    """The nodes that depend on an input, in order, and who uses each."""
    roots = [each.node for each in outputs.values()]
    nodes = ordered(roots, constants=False)
    users: Users = {node: [] for node in nodes}
    for node in nodes:
        for each in node.inputs.values():
            if not each.is_constant:
                users[each].append(node)
    for root in roots:
        if not root.is_constant:
            users[root].append(None)
    return nodes, users


def outlines_of(request: Request, inputs: Mapping[str, Node]) -> dict[str, Outline]:
    return _outlines(request, tuple([(at, each.shape, each.dtype) for at, each in inputs.items()]))


@functools.lru_cache(maxsize=512)
def _outlines(
    request: Request, tensors: tuple[tuple[str, Shape, DType], ...]
) -> dict[str, Outline]:
    """The layers of a model repeat."""
    given = {name: Outline(shape, dtype, row_major(len(shape))) for name, shape, dtype in tensors}
    return outline_results(request, given)


def requested(request: Request, inputs: dict[str, Node], origins: tuple[str, ...] = ()) -> Node:
    """A node whose result types are settled, whatever a pass later does to its inputs."""
    results = outlines_of(request, inputs)
    dtypes = tuple([(field, packed(each.dtype)) for field, each in results.items()])
    step = request._replace(names=(), dtypes=dtypes)
    shape, dtype, _ = leading(results)
    return Node(step, inputs, shape, packed(dtype), origins or (_name_of(request),))


def _name_of(request: Request) -> str:
    name = request.operation.name
    return str(request.parameters[0]) if name in ("eltwise", "binary") else name


def applied(
    operation: str | Operation,
    parameters: tuple[Any, ...],
    inputs: dict[str, Node],
    dtype: DType,
    origins: tuple[str, ...] = (),
) -> Node:
    """For a pass: an operation without post-ops."""
    kind = OPERATIONS[operation] if isinstance(operation, str) else operation
    request = Request(kind, kind.parameters(*parameters), (), dtypes=(("dst", dtype),))
    return requested(request, inputs, origins)


def part_of(node: Node, field: str) -> Node:
    assert isinstance(node.step, Request)
    shape, dtype, _ = outlines_of(node.step, node.inputs)[field]
    return Node(Part(field), {"src": node}, shape, packed(dtype))


def viewed(step: View, source: Node) -> Node:
    return Node(step, {"src": source}, step.shape(source.shape), source.dtype)


def reshape(node: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    return node if shape == node.shape else viewed(Reshape(shape), node)


def permute(node: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    return node if axes == tuple(range(len(axes))) else viewed(Permute(axes), node)


def with_sizes(outputs: Outputs, shapes: Mapping[str, tuple[int, ...]]) -> Outputs:
    """A copy for the passes to work on. `shapes` has those of the inputs with run-time sizes."""
    copies: dict[Node, Node] = {}
    for node in ordered(each.node for each in outputs.values()):
        step, inputs = node.step, {name: copies[each] for name, each in node.inputs.items()}
        shape = node.shape
        if shapes and not node.is_constant:
            if isinstance(step, Input):
                shape = shapes.get(step.name, shape)
            elif isinstance(step, Request):
                shape = outlines_of(step, inputs)[node.field].shape
            elif isinstance(step, Part):
                shape = part_of(inputs["src"], step.field).shape
            elif isinstance(step, View):
                shape = step.shape(inputs["src"].shape)
        if isinstance(step, Request) and math.prod(shape) >= _BEYOND_ANY_MEMORY:
            raise OutOfMemory(
                f"{node.label} gives a tensor of shape {shape}, which no memory could hold. "
                "Work on smaller tensors."
            )
        if isinstance(step, Request) and step.layouts:
            # The outputs have theirs, and a `Desc` would hold a rewritten node to its old shape.
            step = step._replace(layouts=())
        copies[node] = Node(step, inputs, shape, node.dtype, node.origins)
    return {name: each._replace(node=copies[each.node]) for name, each in outputs.items()}
