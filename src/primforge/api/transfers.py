"""Copies between the host and a device. They keep a tensor's layout, unless it is mostly gaps."""

from __future__ import annotations

import math

import numpy as np

from primforge.api.device_arrays import DeviceMemory, placed_at
from primforge.api.memory import Memory, allocate, flattened, view_of
from primforge.core.cache import BoundedCache
from primforge.core.layout import Arrangement
from primforge.targets.device import Buffer, Device, Queue

_LARGEST_REMEMBERED = 64
_remembered: BoundedCache[Buffer] = BoundedCache(1024)


def has_gaps(memory: Memory | DeviceMemory) -> bool:
    """Whether its run of bytes holds anything but its elements and their padding."""
    count = math.prod([each.size + each.padding for each in memory.layout.dimensions])
    low, high = memory.layout.span()
    return high - low > count or (memory.dtype.storage_bits < 8 and bool((low | high) & 1))


def compacted(memory: Memory) -> Memory:
    """A run of bytes with the same values, which is a dense copy if that saves much."""
    run = flattened(memory)
    dtype, layout, array = run
    nbytes = dtype.bytes_for(math.prod(layout.shape))
    if array.size <= 2 * nbytes + 4096 or (view := view_of(run)) is None:
        return run
    dense = Memory(dtype, Arrangement(layout.memory_order()).layout(layout.shape), allocate(nbytes))
    np.copyto(view_of(dense), view)  # type: ignore[arg-type]
    return dense


def uploaded(run: Memory, device: Device, queue: Queue) -> DeviceMemory:
    """`run` is as `flattened` leaves it."""
    buffer = device.allocate(run.array.size, queue)
    device.upload(buffer, run.array, queue)
    return DeviceMemory(run.dtype, run.layout, buffer)


def settled(buffer: Buffer) -> Buffer:
    """For what is complete and never written again: any queue may read it without waiting."""
    buffer.block.queue, buffer.block.is_shared = None, True
    return buffer._replace(writeable=False)


def to_read(memory: Memory, device: Device, queue: Queue) -> DeviceMemory:
    """A host input. Scales and the like are remembered by value, as a copy makes the host wait."""
    run = compacted(memory)
    if run.array.size > _LARGEST_REMEMBERED:
        return uploaded(run, device, queue)
    key = device, run.array.tobytes()
    buffer = _remembered.get(key) or _remembered.put(
        key, settled(uploaded(run, device, queue).array)
    )
    return DeviceMemory(run.dtype, run.layout, buffer)


def download_into(run: Memory, memory: DeviceMemory, queue: Queue) -> None:
    """The gaps of `run` may be another thread's, so they are left alone where NumPy can."""
    device, view = memory.array.block.device, view_of(run)
    if view is None or (memory.layout == run.layout and not has_gaps(run)):
        device.download(run.array, memory.array, queue)
    else:
        copy = Memory(memory.dtype, memory.layout, allocate(memory.array.nbytes))
        device.download(copy.array, memory.array, queue)
        np.copyto(view, view_of(copy))  # type: ignore[arg-type]


def downloaded(memory: DeviceMemory) -> Memory:
    """A copy on the host, made after all the work that may write to it."""
    dtype, layout, buffer = placed_at(*memory)
    device, block = buffer.block.device, buffer.block
    device.check_process()
    if block.queue is not None:
        if block.is_shared:
            device.synchronize()
        device.claim([buffer], device.default_queue)
    copy = Memory(dtype, layout, allocate(buffer.nbytes))
    device.download(copy.array, buffer, device.default_queue)
    return copy
