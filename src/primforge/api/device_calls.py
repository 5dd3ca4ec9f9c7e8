"""The path of a call on a GPU. It only queues the work, unless a tensor is on the host."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from primforge.api.device_arrays import OTHERS, OURS, DeviceMemory, library_of
from primforge.api.device_tensor import memory_on, on_device
from primforge.api.dispatch import Caller, Prepared, Record, float_array, not_writeable
from primforge.api.engines import parts_of
from primforge.api.interchange import exporter, ingest, is_literal
from primforge.api.memory import Memory, allocate, flattened
from primforge.api.placement import home_of
from primforge.api.resolve import Placed
from primforge.api.tensor import wrap
from primforge.api.transfers import compacted, download_into, has_gaps, to_read, uploaded
from primforge.core.errors import InvalidArgument
from primforge.schedule.gpu.frame import VECTOR_BYTES
from primforge.targets.device import Buffer, Device, Launcher, Queue


def _place(buffer: Buffer) -> int:
    return buffer.block.base + buffer.address


class DeviceCall:
    """One call's arguments on the device, with its results allocated. Nothing has run yet."""

    def __init__(
        self, caller: Caller, values: Sequence[Any], outs: Mapping[str, Any], stream: object
    ) -> None:
        assert caller.backend.device is not None
        self._caller, self._device = caller, caller.backend.device
        everything = [*values, *outs.values()]
        homes = [home_of(value) for value in everything]
        for number, home in enumerate(homes):
            if home is not None and home is not self._device:
                raise _elsewhere(caller.argument(number), home, self._device)
        self.uses_host = any(
            home is None and not is_literal(value)
            for value, home in zip(everything, homes, strict=True)
        )
        self.current_queue = self._queue_source(everything, homes, stream)
        self.queue = self.current_queue()
        self._downloads: list[tuple[Memory, DeviceMemory]] = []
        memories = [
            self._input(value, number)
            if home is None
            else memory_on(value, caller.argument(number), home)
            for number, (value, home) in enumerate(zip(everything, homes, strict=True))
        ]
        prepared = self._prepare(memories, list(outs))
        self._program = prepared.program
        given = [
            memory or self._number(value, prepared)
            for value, memory in zip(everything, memories, strict=True)
        ]
        self._is_foreign = bool(values) and homes[0] is not None and library_of(values[0]) is OTHERS
        self._first = values[0] if values else None
        results, fresh = dict(outs), []
        for field, placed, nbytes, as_tensor in prepared.results:
            results[field], buffer = self._result(
                placed, nbytes, as_tensor, homes[0] if values else None
            )
            fresh.append(buffer)
        self._results, self._fresh = results, [each for each in results if each not in outs]
        if self._program.scratch_bytes:
            fresh.append(self._device.allocate(self._program.scratch_bytes, self.queue))
        constants: list[Any] = [memory.array for memory in caller.constants.values()]
        self._buffers: list[Buffer] = [*(memory.array for memory in given), *constants, *fresh]
        self._device.claim(
            [each for each in self._buffers if each.block.queue is not None], self.queue
        )

    def _queue_source(
        self, values: Sequence[Any], homes: Sequence[Device | None], stream: object
    ) -> Callable[[], Queue]:
        if stream is not None:
            queue = parts_of(stream)[1]
            assert queue is not None
            return lambda: queue
        for value, home in zip(values, homes, strict=True):
            if home is not None and library_of(value) not in (OTHERS, OURS):
                return library_of(value).current_queue(value, home)
        return OTHERS.current_queue(None, self._device)

    def _input(self, value: Any, number: int) -> DeviceMemory | None:
        """A host tensor's copy; None for a Python float, whose type is not yet known."""
        caller, device = self._caller, self._device
        if type(value) is float and caller.is_weak(number):
            return None
        memory = caller.ingest(value, number)
        if number < len(caller.names):
            return to_read(memory, device, self.queue)
        if not memory.array.flags.writeable:
            raise not_writeable()
        run = flattened(memory)
        if has_gaps(run) or any(step.kind == "sum" for step in caller.request.post_ops):
            # A copy would hide that elements overlap, for which out must be refused.
            is_broadcast = any(not each.stride and each.size > 1 for each in run.layout.dimensions)
            copy = uploaded(run if is_broadcast else compacted(run), device, self.queue)
        else:
            copy = DeviceMemory(run.dtype, run.layout, device.allocate(run.array.size, self.queue))
        self._downloads.append((run, copy))
        return copy

    def _number(self, value: float, prepared: Prepared) -> DeviceMemory:
        memory = ingest(float_array(value, prepared.float_type), "a number")
        return to_read(memory, self._device, self.queue)

    def _prepare(self, memories: Sequence[DeviceMemory | None], fields: list[str]) -> Prepared:
        caller = self._caller
        forms = [memory and Placed(memory.dtype, memory.layout) for memory in memories]
        places = [_place(memory.array) if memory else 0 for memory in memories]
        misaligned = tuple(number for number, place in enumerate(places) if place % VECTOR_BYTES)
        key: tuple[Hashable, ...] = (*fields, *forms, misaligned)
        prepared = caller.prepared(key, forms, fields, (), misaligned)
        if not fields:
            return prepared
        if not all(memory and memory.array.writeable for memory in memories[len(caller.names) :]):
            raise not_writeable()
        overlapped = caller.overlapped(prepared, places, lambda *_: True)
        return (
            caller.prepared(key, forms, fields, overlapped, misaligned) if overlapped else prepared
        )

    def _result(
        self, placed: Placed, nbytes: int, as_tensor: bool, home: Device | None
    ) -> tuple[Any, Buffer]:
        """It is where the first argument is, and of its library."""
        device, first = self._device, self._first
        if home is not None and not as_tensor:
            array = library_of(first).empty(first, *placed, nbytes)
            if array is not None:
                return array, memory_on(array, "the result", device).array
        memory = DeviceMemory(*placed, device.allocate(nbytes, self.queue))
        if home is not None or (first is None and self._caller.keeps_results_on_device):
            return on_device(memory), memory.array
        host = Memory(*placed, allocate(nbytes))
        self._downloads.append((host, memory))
        self.uses_host = True
        export = self._caller.default_exporter() if first is None else exporter(first)
        return (wrap if as_tensor else export)(host), memory.array

    @property
    def result(self) -> Any:
        return self._results["dst"] if len(self._results) == 1 else Record(**self._results)

    def launchers(self, queue: Queue) -> list[Launcher]:
        return self._program.launchers(self._buffers, queue)  # type: ignore[no-any-return]

    def run(self) -> Any:
        for launch in self.launchers(self.queue):
            launch()
        for host, memory in self._downloads:
            download_into(host, memory, self.queue)
        for field in self._fresh if self._is_foreign else ():
            self._results[field] = _in_library_of(self._first, self._results[field])
        return self.result

    def bound(self) -> Callable[[], Any]:
        """It follows the current queue of its tensors' library, so that a graph can capture it."""
        for buffer in self._buffers:
            buffer.block.is_shared = True
        result, current_queue = self.result, self.current_queue
        latest = self.queue, self.launchers(self.queue)

        def run() -> Any:
            nonlocal latest
            queue, (known, launchers) = current_queue(), latest
            if queue is not known and queue.key != known.key:
                launchers = self.launchers(queue)
                latest = queue, launchers
            for launch in launchers:
                launch()
            return result

        return run


def _elsewhere(argument: str, home: Device, device: Device) -> InvalidArgument:
    where = "in another OpenCL context" if home.name == device.name else f"on {device.name}"
    return InvalidArgument(
        f"{argument} is on {home.name}, and the call runs {where}: a call's tensors must be on its "
        f"device or on the host. Move it with pf.asarray(x, engine)."
    )


def _in_library_of(example: Any, tensor: Any) -> Any:
    """The result stays ours if the library would not take it, or would change its type."""
    with contextlib.suppress(Exception):
        if not tensor._placed.layout.is_blocked:
            array = example.__array_namespace__().from_dlpack(tensor)
            if np.dtype(array.dtype) == tensor._placed.dtype.numpy:
                return array
    return tensor


def bind(
    caller: Caller, values: Sequence[Any], outs: Mapping[str, Any], stream: object
) -> Callable[[], Any]:
    call = DeviceCall(caller, values, outs, stream)
    if not call.uses_host:
        return call.bound()
    result = call.result
    outs = vars(result) if isinstance(result, Record) else {"dst": result}
    return functools.partial(caller.run, values, outs, stream)
