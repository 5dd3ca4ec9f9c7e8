"""The path of a call on a GPU. It only queues the work, unless a tensor is on the host."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from primforge.api import scratchpads
from primforge.api.device_arrays import OTHERS, DeviceMemory, library_of
from primforge.api.device_tensor import memory_on, on_device
from primforge.api.dispatch import Caller, Prepared, Record, float_array, not_writeable
from primforge.api.engines import parts_of
from primforge.api.interchange import exporter, ingest, is_contiguous, is_literal
from primforge.api.memory import Memory, address_of, allocate, borrow, flattened, view_of
from primforge.api.placement import home_of
from primforge.api.request import by_field
from primforge.api.resolve import Placed
from primforge.api.tensor import wrap
from primforge.api.transfers import compacted, download_into, has_gaps, to_read, uploaded
from primforge.core.errors import InvalidArgument, OutOfMemory, Unsupported
from primforge.schedule.gpu.frame import VECTOR_BYTES
from primforge.targets.device import Buffer, Device, Launcher, Queue


def _place(buffer: Buffer) -> int:
    return buffer.block.base + buffer.address


def _share(first: Memory | DeviceMemory, second: Memory | DeviceMemory, distance: int) -> bool:
    """Whether two tensors, whose bytes start so far apart, may have an element in common."""
    views, ranges = [], []
    for (dtype, layout, _), start in ((first, 0), (second, distance)):
        low, high = (dtype.bytes_for(end) for end in layout.span())
        ranges.append(range(start + low, start + high))
        # NumPy only compares these addresses, and never follows them.
        views.append(view_of(Memory(dtype, layout, borrow((1 << 62) + start, high, None, False))))
    if max(each.start for each in ranges) >= min(each.stop for each in ranges):
        return False
    return views[0] is None or views[1] is None or np.shares_memory(views[0], views[1])


class DeviceCall:
    """One call's arguments on the device, with its results allocated. Nothing has run yet."""

    def __init__(
        self,
        caller: Caller,
        values: Sequence[Any],
        outs: Mapping[str, Any],
        stream: object,
        scratchpad: object = None,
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
        resident = [
            None if home is None else memory_on(value, caller.argument(number), home)
            for number, (value, home) in enumerate(zip(everything, homes, strict=True))
        ]
        self.current_queue = self._queue_source(resident, stream)
        self.queue = self.current_queue()
        self._downloads: list[tuple[Memory, DeviceMemory]] = []
        memories = [
            each or self._input(everything[number], number) for number, each in enumerate(resident)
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
        if scratchpad is not None and (lent := self._lent(scratchpad, resident)) is not None:
            fresh.append(lent)
        elif self._program.scratch_bytes:
            fresh.append(self._scratch(everything, homes))
        constants: list[Any] = [memory.array for memory in caller.constants.values()]
        self._buffers: list[Buffer] = [*(memory.array for memory in given), *constants, *fresh]
        # What is settled, as a constant is, may be read on any queue.
        self._unsettled = [each for each in self._buffers if each.block.queue is not None]
        self._written = [
            each.block for each in (*(out.array for out in given[len(values) :]), *fresh)
        ]

    def _scratch(self, everything: Sequence[Any], homes: Sequence[Device | None]) -> Buffer:
        device, nbytes = self._device, self._program.scratch_bytes
        if not device.is_captured(self.queue):
            return device.allocate(nbytes, self.queue)
        # Our pool would hand the block on, while the caller's graph still writes to it.
        for value, home in zip(everything, homes, strict=True):
            if home and (found := library_of(value).scratch_for_a_graph(value, nbytes)) is not None:
                return memory_on(found, "scratch", device).array
        raise Unsupported(
            "the stream is being captured, and this call needs scratch that lasts as long as the "
            "graph. Bind the call before the capture, or pass a scratchpad."
        )

    def _lent(self, scratchpad: object, resident: Sequence[DeviceMemory | None]) -> Buffer | None:
        """The part of a scratchpad that the temporaries take, if they take any."""
        caller, device = self._caller, self._device
        pad = memory_on(scratchpad, "scratchpad", device) if home_of(scratchpad) is device else None
        if not pad or not pad.array.writeable or not is_contiguous(pad.dtype, pad.layout):
            raise scratchpads.unfit(device.name)
        tensors = [
            (caller.argument(number), scratchpads.addresses(memory, _place(memory.array)))
            for number, memory in enumerate(resident)
            if memory
        ]
        places = scratchpads.addresses(pad, _place(pad.array))
        if (start := scratchpads.usable_start(caller, self._program, places, tensors)) is None:
            return None
        return pad.array.part(places.start - _place(pad.array) + start, len(places) - start)

    def _queue_source(
        self, resident: Sequence[DeviceMemory | None], stream: object
    ) -> Callable[[], Queue]:
        if stream is None:
            lenders = [each.array.block.lender for each in resident if each]
            queue = self._device.default_queue
            return next(filter(None, lenders), lambda: queue)
        given = parts_of(stream)[1]
        assert given is not None
        return lambda: given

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
        run, request = flattened(memory), caller.request
        is_read = request.operation.accumulates(request.parameters)
        if is_read or has_gaps(run) or any(step.kind == "sum" for step in request.post_ops):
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
        runs = [run for run, _ in self._downloads]
        for first, second in itertools.combinations(runs, 2):
            if _share(first, second, address_of(second.array) - address_of(first.array)):
                raise InvalidArgument("out has two fields that overlap. Give each its own.")

        def share(first: int, second: int) -> bool:
            one, other = memories[first], memories[second]
            return bool(one and other and _share(one, other, places[second] - places[first]))

        overlapped = caller.overlapped(prepared, places, share)
        return (
            caller.prepared(key, forms, fields, overlapped, misaligned) if overlapped else prepared
        )

    def _result(
        self, placed: Placed, nbytes: int, as_tensor: bool, home: Device | None
    ) -> tuple[Any, Buffer]:
        """It is where the first argument is, and of its library."""
        device, first = self._device, self._first
        if home is not None and not as_tensor:
            try:
                array = library_of(first).empty(first, *placed, nbytes)
            except OutOfMemory:
                device.pool.release()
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
        return self._caller.packaged(self._results)

    def launchers(self, queue: Queue, *, singly: bool = False) -> list[Launcher]:
        """Unless `singly`, one may stand for many kernels."""
        program = getattr(self._program, "program", self._program) if singly else self._program
        return program.launchers(self._buffers, queue)  # type: ignore[no-any-return]

    def run(self) -> Any:
        launchers = self.launchers(self.queue)
        with self._device.using(self._unsettled, self.queue):
            for launch in launchers:
                launch()
        for host, memory in self._downloads:
            download_into(host, memory, self.queue)
        for field in self._fresh if self._is_foreign else ():
            self._results[field] = _in_library_of(self._first, self._results[field])
        return self.result

    def bound(self) -> Callable[[], Any]:
        """It follows the current queue of its tensors' library, so that a graph can capture it."""
        self._device.claim(self._unsettled, self.queue)
        for buffer in self._buffers:
            buffer.block.is_shared = True
        result, current_queue, written = self.result, self.current_queue, self._written
        latest = self.queue, self.launchers(self.queue)

        def run() -> Any:
            nonlocal latest
            queue, (known, launchers) = current_queue(), latest
            if queue is not known and queue.key != known.key:
                launchers = self.launchers(queue)
                latest = queue, launchers
            for launch in launchers:
                launch()
            for block in written:
                block.queue = queue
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
    caller: Caller, values: Sequence[Any], outs: Mapping[str, Any], *where: object
) -> Callable[[], Any]:
    """`where` is the stream and the scratchpad."""
    call = DeviceCall(caller, values, outs, *where)
    if not call.uses_host:
        return call.bound()
    result = call.result
    outs = by_field(vars(result) if isinstance(result, Record) else result)
    return functools.partial(caller.run, values, outs, *where)
