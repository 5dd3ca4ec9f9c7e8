"""What `Graph.compile` returns: a primitive that is specialised for each set of sizes it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primforge.api.backend import backend_for
from primforge.api.creation import implementation_of
from primforge.api.dispatch import name_the_operation
from primforge.api.engines import Engine
from primforge.api.interchange import ingest, needs_copy
from primforge.api.memory import pinned_view
from primforge.api.placement import choose_device, home_of
from primforge.api.request import by_field
from primforge.core import checks
from primforge.core.cache import BoundedCache
from primforge.core.description import (
    Desc,
    arrangement_of,
    describe_arranged,
    element_type,
    is_any,
)
from primforge.core.errors import Error, InvalidArgument, Unsupported, unpickling
from primforge.graph import accounts, passes
from primforge.graph.constants import Constants
from primforge.graph.nodes import Input, Node, Outputs, with_sizes
from primforge.graph.specialised import WHOLE, Specialised, check_input, input_buffer
from primforge.graph.stored import restored_nodes, stored_nodes
from primforge.ir.launch import Schedule
from primforge.ops.sizes import example

_PICKLE_VERSION = 1
_SETS_OF_SIZES = 64


def public_shape(node: Node) -> tuple[int | None, ...]:
    return tuple([size if isinstance(size, int) else None for size in node.shape])


def _shape_of(value: object, name: str) -> tuple[Any, ...]:
    if type(value) is np.ndarray:
        return tuple(value.shape)
    if home_of(value) is not None:
        return Desc.of(value).shape
    return ingest(value, input_buffer(name)).layout.shape


class CompiledGraph:
    """A whole graph as one primitive. It is immutable, safe to share, and can be pickled."""

    __module__ = "primforge.graph"
    __slots__ = (
        "__weakref__", "_descs", "_engine", "_inputs", "_latest", "_liberties", "_outputs",
        "_specialised", "_store", "_varying",
    )  # fmt: skip

    def __init__(self) -> None:
        raise InvalidArgument("A CompiledGraph is not made directly. Use Graph.compile().")

    def _create(
        self,
        inputs: list[Node],
        outputs: Outputs,
        engine: object,
        store: Constants,
        liberties: passes.Liberties,
    ) -> None:
        self._inputs, self._outputs, self._store = inputs, outputs, store
        self._liberties = liberties
        self._engine = None if engine is None else Engine(engine)
        steps = [each.step for each in inputs if isinstance(each.step, Input)]
        self._descs = {step.name: step.desc for step in steps}
        self._varying = {at: step.name for at, step in enumerate(steps) if None in step.desc.shape}
        self._specialised: BoundedCache[Specialised] = BoundedCache(_SETS_OF_SIZES)
        self._latest: Specialised | None = None
        if not self._varying:
            self._example()  # Compile now, so that the first call is as quick as any.

    def _for(self, shapes: tuple[tuple[int, ...], ...], device: Any) -> Specialised:
        found = self._specialised.get((shapes, device))
        if found is None:
            sizes = dict(zip(self._varying.values(), shapes, strict=True))
            for name, shape in sizes.items():
                desc = self._descs[name]
                check_input(input_buffer(name), desc, desc.dtype, shape)
            has_library = device is not None and device.has_library
            outputs = with_sizes(self._outputs, sizes)
            outputs = passes.optimised(outputs, self._liberties, has_library)
            found = Specialised(self._descs, sizes, outputs, backend_for(device), self._store)
            self._specialised.put((shapes, device), found)
        self._latest = found
        return found

    def _example(self) -> Specialised:
        """That of the last call, or else one for sizes that would do."""
        shapes = tuple(tuple(map(example, self._inputs[at].shape)) for at in self._varying)
        try:
            return self._latest or self._for(shapes, choose_device(self._engine, None, ()))
        except InvalidArgument as error:
            if shapes:
                error.args = (f"{error} These sizes were a guess: call the graph once first.",)
            name_the_operation(error, WHOLE)

    def _arguments(
        self, tensors: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Specialised, list[Any], dict[str, Any], object]:
        """An input's name comes before the keyword that is spelt the same."""
        descs = self._descs
        out = None if "out" in descs else named.pop("out", None)
        stream = None if "stream" in descs else named.pop("stream", None)
        given = dict(zip(descs, tensors, strict=False), **named)
        if given.keys() != descs.keys() or len(tensors) + len(named) != len(descs):
            problems = [f"{len(tensors)} are given by position"] * (len(tensors) > len(descs))
            problems += [f"{name!r} is not one of them" for name in given if name not in descs]
            problems += [f"{name!r} is missing" for name in descs if name not in given]
            raise InvalidArgument(
                f"the inputs are {list(descs)}, and {(problems or ['one is given twice'])[0]}. "
                "Pass each once, in that order or by name."
            )
        values, outs = [given[name] for name in descs], by_field(out)
        if outs and not isinstance(out, Mapping):
            if len(self._outputs) > 1:
                raise InvalidArgument(
                    f"out is one tensor, and the outputs are {list(self._outputs)}: it must say "
                    "which it is for. Pass a dict by name."
                )
            outs = dict.fromkeys(self._outputs, out)
        shapes = tuple([_shape_of(values[at], name) for at, name in self._varying.items()])
        device = choose_device(self._engine, stream, [*values, *outs.values()])
        return self._for(shapes, device), values, outs, stream

    def __call__(self, /, *tensors: Any, **named: Any) -> Any:
        """Run, and return a `Record` by output. It also takes `out=`, by output, and `stream=`."""
        try:
            graph, values, outs, stream = self._arguments(tensors, named)
            return graph.run(values, outs, stream)
        except Error as error:
            name_the_operation(error, WHOLE)

    def bind(self, /, *tensors: Any, **named: Any) -> Callable[[], Any]:
        """Check the arguments once. The callable reads their current values into one result."""
        try:
            graph, values, outs, stream = self._arguments(tensors, named)
            # Views of our own, so that nothing done to the caller's array objects moves the memory.
            values = [pinned_view(each) if type(each) is np.ndarray else each for each in values]
            if graph.backend.device is not None:
                from primforge.api import device_calls  # Most processes never need it.

                return device_calls.bind(graph, values, outs, stream, None)
            program, result, *arrays = graph.arguments(values, outs)
        except Error as error:
            name_the_operation(error, WHOLE)
        if any(map(needs_copy, [*values, *outs.values()])):
            return functools.partial(graph.run, values, dict(vars(result)))
        return functools.partial(graph.launch, program, result, *map(pinned_view, arrays))

    def _profile(self, /, **inputs: Any) -> list[tuple[str, str, float]]:
        """Each kernel's label, implementation and seconds, in one run."""
        graph, values, _, _ = self._arguments((), inputs)
        graph.run(values, {})
        pairs = zip(values, graph.inputs.values(), strict=True)
        return graph.profile([accounts.lying_as(value, form) for value, form in pairs])

    def desc(self, name: str) -> Desc:
        """The description of an input or an output."""
        name = checks.choice(name, "desc: name", [*self._descs, *self._outputs])
        if (desc := self._descs.get(name)) is not None:
            if is_any(desc):
                return describe_arranged(element_type(desc), desc.shape, arrangement_of(desc))
            return desc
        node, arrangement = self._outputs[name]
        return describe_arranged(node.dtype, public_shape(node), arrangement)

    def _schedule(self) -> Schedule:
        tasks = self._example().lowered.tasks
        return Schedule([launch for task in tasks for launch in task.schedule.launches])

    @property
    def implementation(self) -> str:
        """The engine, the instruction set and the kernel that takes longest."""
        return f"{self._example().backend.name}:{implementation_of(self._schedule())}"

    def explain(self) -> str:
        """Each step, with the operations fused in it and its kernels, for the latest sizes."""
        return accounts.explanation(self._example())

    def dot(self) -> str:
        """The graph after fusion, in the language of Graphviz."""
        return accounts.drawing(self._example().outputs)

    def source(self, language: str = "llvm") -> str:
        """The generated code of each kernel, as "llvm" text or as the processor's "assembly"."""
        assembly = checks.choice(language, "source: language", ("llvm", "assembly")) == "assembly"
        kernels = {launch.recipe: launch for launch in self._schedule().launches}
        source = self._example().backend.source
        return "\n".join(source(launch, assembly=assembly) for launch in kernels.values())

    def __repr__(self) -> str:
        return f"<CompiledGraph from {list(self._descs)} to {list(self._outputs)}>"

    def __getstate__(self) -> dict[str, Any]:
        """The operations as they were written, and the constants' values: no fusion, no code."""
        return {
            "version": _PICKLE_VERSION,
            **stored_nodes(self._inputs, self._outputs),
            "engine": None if self._engine is None else str(self._engine),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        with unpickling("graph"):
            if state["version"] != _PICKLE_VERSION:
                raise Unsupported(
                    "This graph was pickled by a later primforge. Upgrade to open it."
                )
            self._create(*restored_nodes(state), state["engine"], Constants(), passes.Liberties())
