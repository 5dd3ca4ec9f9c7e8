"""A graph cut into what we compile and what stays with the caller."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

from primforge.core.description import Desc
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.graph.compiled import CompiledGraph, public_shape
from primforge.graph.constants import Constants, key_of, snapshot
from primforge.graph.nodes import Constant, Input, Node, Opaque, Output, Outputs, Part, ordered
from primforge.graph.passes import Liberties
from primforge.ops.operation import row_major


def _with_own_constants(outputs: Outputs) -> Outputs:
    copies: dict[Node, Node] = {}
    taken: dict[object, Constant] = {}
    for node in ordered(each.node for each in outputs.values()):
        step, inputs = node.step, {name: copies[each] for name, each in node.inputs.items()}
        if isinstance(step, Constant):
            if (key := key_of(step)) not in taken:
                taken[key] = Constant(snapshot(step.memory))
            step = taken[key]
        copy = Node(step, inputs, node.shape, node.dtype, node.origins)
        copies[node] = node if isinstance(step, Input) else copy
    return {name: each._replace(node=copies[each.node]) for name, each in outputs.items()}


def compile_nodes(
    inputs: list[Node],
    outputs: Outputs,
    engine: object,
    store: Constants | None = None,
    liberties: Liberties | None = None,
) -> CompiledGraph:
    """Whoever brings a store promises not to change the constants, which are then not copied."""
    for node in ordered((each.node for each in outputs.values()), constants=False):
        if isinstance(node.step, Opaque):
            raise Unsupported(
                f"graph: {node.step.name!r} is opaque, so the graph cannot be compiled whole. "
                "Compile each of its partitions() that is supported, and run the others yourself."
            )
    if store is None:
        outputs, store = _with_own_constants(outputs), Constants()
    compiled = object.__new__(CompiledGraph)
    compiled._create(inputs, outputs, engine, store, liberties or Liberties())
    return compiled


class Partition:
    """A piece of a graph. Its tensors have names, by which the pieces pass them to each other."""

    __module__ = "primforge.graph"
    __slots__ = ("_graph", "inputs", "name", "outputs")

    def __init__(
        self,
        name: str | None,
        inputs: Sequence[str],
        outputs: Sequence[str],
        graph: tuple[list[Node], Outputs] | None = None,
    ) -> None:
        self.name = name
        """That of the opaque node, or None."""
        self.inputs, self.outputs, self._graph = tuple(inputs), tuple(outputs), graph

    @property
    def supported(self) -> bool:
        """False for an opaque node, which the caller runs."""
        return self._graph is not None

    def compile(self, engine: object = None) -> CompiledGraph:
        """As `Graph.compile`."""
        if self._graph is None:
            raise Unsupported(
                f"graph: the partition {self.name!r} is opaque, and only a supported one can be "
                f"compiled. Compute {list(self.outputs)} from {list(self.inputs)} yourself."
            )
        return compile_nodes(*self._graph, engine)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise Unsupported("A Partition cannot be pickled or copied. Pickle what compile() returns.")

    def __repr__(self) -> str:
        kind = "supported" if self.supported else f"opaque {self.name!r}"
        return f"<Partition, {kind}, from {list(self.inputs)} to {list(self.outputs)}>"


class _Cutter:
    """A node's level is the most opaque nodes on any way to it. Each level is one partition."""

    def __init__(self, inputs: Mapping[str, Node], outputs: Outputs, opaque: list[Node]) -> None:
        self.nodes = ordered([*opaque, *(each.node for each in outputs.values())])
        self.levels: dict[Node, int] = {}
        for node in self.nodes:
            below = max((self.levels[each] for each in node.inputs.values()), default=0)
            self.levels[node] = below + isinstance(node.step, Opaque)
        self.names = {node: name for name, node in inputs.items()}
        self.taken, self.outputs = {*inputs, *outputs}, outputs
        self.results = {
            node: [self.new_name(f"{step.name}_{at}") for at in range(len(step.descs))]
            for node in self.nodes
            if isinstance(step := node.step, Opaque)
        }
        for node in self.nodes:
            if isinstance(node.step, Part) and node.source in self.results:
                self.names[node] = self.results[node.source][int(node.step.field)]
        self.given = set(self.names)
        """What no supported partition computes."""
        self.exports: dict[int, Outputs] = {}
        for name, output in outputs.items():
            self.exports.setdefault(self.levels[output.node], {})[name] = output
            if name not in inputs:
                self.names.setdefault(output.node, name)
        for node in self.nodes:
            for each in node.inputs.values():
                if node in self.results or self.crosses(each, self.levels[node]):
                    self.export(each)

    def new_name(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def crosses(self, node: Node, level: int) -> bool:
        """Each partition computes the constants that it needs, and a record stays together."""
        return not node.is_constant and (node in self.given or self.levels[node] < level)

    def export(self, node: Node) -> None:
        if node not in self.names:
            name = self.names[node] = self.new_name(f"value_{len(self.names)}")
            output = Output(node, row_major(len(node.shape)))
            self.exports.setdefault(self.levels[node], {})[name] = output

    def supported(self, level: int) -> Partition:
        outputs, copies = self.exports[level], dict[Node, Node]()
        inputs: dict[str, Node] = {}
        needed = {each.node for each in outputs.values()}
        for node in reversed(self.nodes):
            if node in needed and not self.crosses(node, level):
                needed.update(node.inputs.values())
        for node in (each for each in self.nodes if each in needed):
            if self.crosses(node, level):
                name, desc = self.names[node], Desc(public_shape(node), node.dtype)
                step = node.step if isinstance(node.step, Input) else Input(name, desc)
                copies[node] = inputs[name] = Node(step, {}, node.shape, node.dtype)
            else:
                sources = {name: copies[each] for name, each in node.inputs.items()}
                copies[node] = Node(node.step, sources, node.shape, node.dtype, node.origins)
        own = {name: each._replace(node=copies[each.node]) for name, each in outputs.items()}
        return Partition(None, list(inputs), list(own), (list(inputs.values()), own))


def partitions_of(
    inputs: Mapping[str, Node], outputs: Outputs, opaque: list[Node]
) -> list[Partition]:
    for name, (node, _) in outputs.items():
        if opaque and inputs.get(name, node) is not node:
            raise InvalidArgument(
                f"partitions: {name!r} names both an input and an output, and the pieces pass "
                "tensors by name. Rename one of the two."
            )
    cutter, found = _Cutter(inputs, outputs, opaque), []
    for level in range(max(cutter.levels.values()) + 1):
        for node, results in cutter.results.items():
            if isinstance(node.step, Opaque) and cutter.levels[node] == level:
                sources = [cutter.names[each] for each in node.inputs.values()]
                found.append(Partition(node.step.name, sources, results))
        if level in cutter.exports:
            found.append(cutter.supported(level))
    return found
