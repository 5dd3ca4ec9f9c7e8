"""Writing down a graph for cuDNN, and making a launch of it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from primforge.core.dtypes import F32, DType
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.launch import Address, Declined, Launch, Schedule
from primforge.ir.library_graph import (
    Edge,
    Element,
    GraphOperation,
    GraphTensor,
    LibraryGraph,
    Trial,
)
from primforge.schedule.gpu.frame import VECTOR_BYTES, Setting

INEXACT = (
    "NONDETERMINISTIC",
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "FFT",
    "WINOGRAD",
    "WINOGRAD_TILE_4x4",
    "WINOGRAD_TILE_6x6",
    "WINOGRAD_TILE_13x13",
)
"""Plans that differ from run to run, or round more than a plain sum of products does."""


def _as_described(description: LibraryGraph, gpu: GpuCapabilities) -> LibraryGraph:
    return description


class GraphBuilder:
    def __init__(
        self,
        accumulator: DType = F32,
        barred: Sequence[str] = INEXACT,
        required: Sequence[str] = (),
    ) -> None:
        self._accumulator, self._notes = accumulator, (tuple(barred), tuple(required))
        self.trial = Trial()
        self._tensors: list[GraphTensor] = []
        self._operations: list[GraphOperation] = []
        self._arguments: dict[Hashable, Address | float] = {}

    def tensor(
        self, name: str, at: Address, dtype: DType, shape: Sequence[int], strides: Sequence[int]
    ) -> Edge:
        """One to be read, or to be written by the operation that has `name` among its results."""
        self._tensors.append(GraphTensor(name, dtype, tuple(shape), tuple(strides)))
        self._arguments[name] = at
        return Edge(name)

    def element(self, name: str, index: Sequence[int], value: str) -> Element:
        strides = next(each.strides for each in self._tensors if each.name == name)
        return Element(name, sum(at * step for at, step in zip(index, strides, strict=True)), value)

    def number(self, name: str, value: float, rank: int) -> Edge:
        self._tensors.append(GraphTensor(name, F32, (1,) * rank, (1,) * rank, is_number=True))
        self._arguments[name] = value
        return Edge(name)

    def operation(self, method: str, /, *results: str, **parameters: Hashable) -> Edge:
        """It returns the first of its results."""
        self._operations.append(GraphOperation(method, tuple(parameters.items()), results))
        return Edge(results[0])

    def launch(
        self, name: str, detail: str, nanoseconds: float, setting: Setting, schedule: Schedule
    ) -> Launch | Declined:
        if setting.library is None:
            return Declined("the engine has no vendor's library")
        if any(
            isinstance(at, Address)
            and (at.byte_offset % VECTOR_BYTES or at.buffer in setting.misaligned)
            for at in self._arguments.values()
        ):
            return Declined(f"a tensor does not start at a multiple of {VECTOR_BYTES} bytes")
        graph = LibraryGraph(
            tuple(self._tensors),
            tuple(self._operations),
            self._accumulator,
            *self._notes,
            self.trial,
        )
        size = setting.library(graph)
        if isinstance(size, Declined):
            return size
        arguments = dict(self._arguments)
        arguments["workspace"] = Address(schedule.temporary(size), 0)
        arguments["workspace_bytes"] = size
        return Launch(name, detail, _as_described, graph, arguments, 1, nanoseconds)
