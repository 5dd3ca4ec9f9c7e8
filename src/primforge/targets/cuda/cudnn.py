"""cuDNN through its front end: build a graph's first few plans, and keep the fastest.

The library's first guess can be twice as slow as its second, so they are timed. Some lose an
infinity or a NaN, and no note says which, so a graph may bring a trial. The winner's name goes into
the disk cache. The caller makes the device's context current.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from primforge.core.cache import BoundedCache
from primforge.core.dtypes import BF16, F16, F32, F64, S8, S32, S64, U8, DType
from primforge.core.errors import Error, OutOfMemory
from primforge.ir.launch import Declined
from primforge.ir.library_graph import Edge, Element, GraphTensor, LibraryGraph, Member
from primforge.targets import disk_cache
from primforge.targets.device import Buffer, Exclusive, HostBytes, Launcher

if TYPE_CHECKING:
    from primforge.targets.cuda.device import CudaDevice

_TYPES = {
    F64: "DOUBLE", F32: "FLOAT", F16: "HALF", BF16: "BFLOAT16",
    S64: "INT64", S32: "INT32", S8: "INT8", U8: "UINT8",
}  # fmt: skip
_TIMED_PLANS, _PLANS_OF_AN_ENGINE = 6, 3
_COMPILED_PLANS = 2
"""Most plans are ready at once, but one that the library compiles takes a second or so."""
_MOST_WORKSPACE = 1 << 30
_ROUNDS, _RUNS = 3, 6


class Choice(NamedTuple):
    graph: Any
    plan: int
    workspace_bytes: int


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _bytes_of(tensor: GraphTensor) -> int:
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return tensor.dtype.bytes_for(1 + sum((size - 1) * stride for size, stride in steps))


class Library:
    def __init__(self, front_end: Any, device: CudaDevice) -> None:
        self._cudnn, self._device, self._handle = front_end, device, front_end.create_handle()
        self._refusals = (front_end.cudnnGraphNotSupportedError, RuntimeError, ValueError)
        self._choices: BoundedCache[Choice | Declined] = BoundedCache(512)
        self._lock, self._stream = Exclusive(), 0
        """The stream is part of the handle, from being set until the launch."""

    def choice(self, description: LibraryGraph) -> Choice | Declined:
        return self._choices.get(description) or self._choices.put(
            description, self._choose(description, _MOST_WORKSPACE)
        )

    def _value(self, value: Any, edges: Mapping[str, Any]) -> Any:
        if isinstance(value, Edge):
            return edges[value.name]
        if isinstance(value, Member):
            return getattr(getattr(self._cudnn, value.enumeration), value.name)
        if isinstance(value, DType):
            return getattr(self._cudnn.data_type, _TYPES[value])
        return list(value) if isinstance(value, tuple) else value

    def _graph(self, description: LibraryGraph) -> Any:
        """A tensor's identifier is its place among the description's, counted from 1."""
        wide, edges = self._value(description.accumulator, {}), {}
        graph = self._cudnn.pygraph(
            intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )
        written = {name for each in description.operations for name in each.results}
        for name, dtype, shape, strides, is_number in description.tensors:
            if name not in written:
                edges[name] = graph.tensor(
                    list(shape), list(strides), self._value(dtype, {}), is_pass_by_value=is_number
                )
        for method, parameters, names in description.operations:
            given = {key: self._value(value, edges) for key, value in parameters}
            results = getattr(graph, method)(**given)
            listed = results if isinstance(results, list | tuple) else [results]
            edges.update(zip(names, listed, strict=False))
        for number, (name, dtype, shape, strides, _) in enumerate(description.tensors, 1):
            edges[name].set_uid(number).set_name(name)
            if name in written:
                edges[name].set_output(True).set_dim(list(shape)).set_stride(list(strides))
                edges[name].set_data_type(self._value(dtype, {}))
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([self._cudnn.heur_mode.A, self._cudnn.heur_mode.FALLBACK])
        notes = self._cudnn.numerical_note
        graph.deselect_numeric_notes([getattr(notes, each) for each in description.barred])
        graph.select_numeric_notes([getattr(notes, each) for each in description.required])
        return graph

    def _built(self, graph: Any, plans: list[int]) -> Iterator[Choice]:
        for plan in plans:
            try:
                graph.build_plan_at_index(plan)
            except self._refusals:
                continue
            yield Choice(graph, plan, graph.get_workspace_size_plan_at_index(plan))

    def _candidates(self, graph: Any, names: list[bytes]) -> list[Choice]:
        """An engine's plans differ less among themselves than from another engine's."""
        found: list[Choice] = []
        engines, compiled = collections.Counter[bytes](), 0
        for plan, name in enumerate(names):
            engine, notes = (
                name.partition(b"_")[0],
                graph.get_behavior_notes_for_plan_at_index(plan),
            )
            compiles = self._cudnn.behavior_note.RUNTIME_COMPILATION in notes
            if engines[engine] == _PLANS_OF_AN_ENGINE or compiled + compiles > _COMPILED_PLANS:
                continue
            for choice in self._built(graph, [plan]):
                found.append(choice)
                engines[engine] += 1
                compiled += compiles
            if len(found) == _TIMED_PLANS:
                break
        return found

    def _choose(self, description: LibraryGraph, most_workspace: int) -> Choice | Declined:
        with self._lock:
            try:
                graph = self._graph(description)
            except self._refusals as error:
                return Declined(f"cuDNN refuses the graph: {_reason(error)}")
            graph.deselect_workspace_greater_than(most_workspace)
            plans = list(range(graph.get_execution_plan_count()))
            names = [graph.get_plan_name_at_index(plan).encode() for plan in plans]
            key = disk_cache.key_of(
                ("cudnn", self._cudnn.backend_version(), self._device.model, description)
            )
            winner = disk_cache.disk_cache().read(key, disk_cache.INDEX)
            for found in self._built(graph, [plan for plan in plans if names[plan] == winner]):
                return found
            candidates = self._candidates(graph, names)
        if len(candidates) > 1 or (candidates and description.trial.expected):
            try:
                candidates = self._ranked(description, candidates)
            except OutOfMemory:  # The call may fit, where a second set of its tensors does not.
                if description.trial.expected:
                    return Declined("there is no room to try cuDNN's plans")
                return candidates[0]
        if not candidates:
            return Declined("cuDNN has no fast plan that is deterministic and rounds as we do")
        disk_cache.disk_cache().write(key, names[candidates[0].plan], disk_cache.INDEX)
        return candidates[0]

    def _ranked(self, description: LibraryGraph, candidates: list[Choice]) -> list[Choice]:
        """Those that pass the trial, from the fastest on."""
        device, queue = self._device, self._device.new_queue()
        sizes = {each.name: _bytes_of(each) for each in description.tensors if not each.is_number}
        sizes["workspace"] = max(each.workspace_bytes for each in candidates)
        buffers = {name: device.allocate(size, queue) for name, size in sizes.items()}
        arguments: dict[Hashable, float] = {each.name: 1.0 for each in description.tensors}
        for name, buffer in buffers.items():
            device.zero(buffer, queue)
            arguments[name] = buffer.address
        types = {each.name: each.dtype for each in description.tensors}

        def located(element: Element) -> tuple[Buffer, HostBytes]:
            value = np.array([float(element.value)], types[element.tensor].numpy)
            return buffers[element.tensor].part(element.offset * value.nbytes, value.nbytes), value

        def holds(element: Element) -> bool:
            place, expected = located(element)
            device.download((got := np.empty_like(expected)).view(np.uint8), place, queue)
            return np.array_equal(got.astype(float), expected.astype(float), equal_nan=True)

        for place, value in map(located, description.trial.given):
            device.upload(place, value.view(np.uint8), queue)
        starts = {}
        for choice in candidates:
            start = self._launcher(description, choice, arguments, queue.handle)
            start()
            if all(map(holds, description.trial.expected)):
                starts[choice] = start
        least = dict.fromkeys(starts, math.inf)
        for _, (choice, start) in itertools.product(range(_ROUNDS), starts.items()):
            least[choice] = min(least[choice], device.milliseconds(start, _RUNS, queue))
        for buffer in buffers.values():  # The queue is idle, and no call will ever come on it.
            buffer.block.queue = device.default_queue
        return sorted(starts, key=least.__getitem__)

    def launcher(
        self, description: LibraryGraph, arguments: Mapping[Hashable, float], stream: int
    ) -> Launcher:
        choice, room = self.choice(description), int(arguments["workspace_bytes"])
        # If the choice has left the cache since the launch was scheduled, another may have won.
        if isinstance(choice, Declined) or choice.workspace_bytes > room:
            choice = self._choose(description, room)
        if isinstance(choice, Declined):
            raise Error(f"{choice.reason}. PRIMFORGE_SCHEDULES=general does without it.")
        return self._launcher(description, choice, arguments, stream)

    def _launcher(
        self,
        description: LibraryGraph,
        choice: Choice,
        arguments: Mapping[Hashable, float],
        stream: int,
    ) -> Callable[[], None]:
        pointers, numbers = {}, []
        for identifier, tensor in enumerate(description.tensors, 1):
            if tensor.is_number:
                numbers.append(ctypes.c_float(arguments[tensor.name]))
            pointers[identifier] = (
                ctypes.addressof(numbers[-1]) if tensor.is_number else arguments[tensor.name]
            )
        # The public method only converts arrays to these pointers, which takes as long again.
        start, workspace = choice.graph._execute_plan_at_index, arguments["workspace"]

        def launch(kept_alive: object = numbers) -> None:
            with self._lock:
                try:
                    if stream != self._stream:
                        self._cudnn.set_stream(self._handle, stream)
                        self._stream = stream
                    start(pointers, workspace, choice.plan, self._handle)
                except self._refusals as error:
                    raise Error(
                        f"cuDNN failed: {_reason(error)}. PRIMFORGE_SCHEDULES=general does "
                        "without it."
                    ) from None

        return launch


def open_library(device: CudaDevice) -> Library | Declined:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # The front end asks the system's loader for it, which does not look among packages.
        load_nvidia_dynamic_lib("cudart")
        import cudnn

        return Library(cudnn, device)
    except (ImportError, RuntimeError, OSError, ValueError):
        return Declined("cuDNN could not be loaded: it comes with the [cuda] extra")
