"""Other libraries' arrays on a device: their memory in place, their current queue, and new ones."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from primforge.api import dlpack
from primforge.api.interchange import form_of, unknown_type
from primforge.api.placement import is_a
from primforge.api.sparse_interchange import is_sparse, not_dense
from primforge.api.tensor import Tensor
from primforge.core.dtypes import DTYPES, U8, DType
from primforge.core.errors import InvalidArgument, OutOfMemory
from primforge.core.layout import MAX_RANK, Layout
from primforge.targets.device import Buffer, Device, Queue


class DeviceMemory(NamedTuple):
    """As `Memory`, with `array` always a run of bytes that holds every element."""

    dtype: DType
    layout: Layout
    array: Buffer


@functools.lru_cache(maxsize=1024)
def _from_lowest(dtype: DType, layout: Layout) -> tuple[Layout, int, int]:
    """The layout counted from its lowest byte, where that byte is, and how many there are."""
    low, high = layout.span()
    first = low * dtype.storage_bits // 8
    moved = Layout(layout.dimensions, layout.offset - first * 8 // dtype.storage_bits)
    return moved, first, dtype.bytes_for(high) - first


def placed_at(dtype: DType, layout: Layout, origin: Buffer) -> DeviceMemory:
    """The elements that lie at `layout`'s offsets from the address of `origin`."""
    moved, first, nbytes = _from_lowest(dtype, layout)
    return DeviceMemory(dtype, moved, origin.part(first, nbytes))


def _is_plain(dtype: DType, layout: Layout) -> bool:
    forward = all(each.stride >= 0 for each in layout.dimensions)
    return dtype.bits >= 8 and not layout.is_blocked and not layout.offset and forward


def _byte_strides(dtype: DType, layout: Layout) -> tuple[int, ...]:
    return tuple(dtype.bytes_for(each.stride) for each in layout.dimensions)


def _like_numpy(value: Any, argument: str) -> tuple[DType, Layout]:
    form = form_of(value.dtype, value.shape, value.strides)
    if form is None:
        raise InvalidArgument(
            f"{argument} is {value.dtype} with strides {value.strides}: on a device it must have "
            f"one of our types, whole strides and at most {MAX_RANK} axes. Pass a copy."
        )
    return form


def _lent(
    device: Device, handle: Any, nbytes: int, lender: Callable[[], Queue], owner: object
) -> Buffer:
    buffer = device.buffer(handle, nbytes, lender(), owner)
    buffer.block.lender = lender
    return buffer


class Library:
    """Any producer of DLPack. It is told to order its work before the default queue's."""

    def read(self, value: Any, argument: str, device: Device) -> DeviceMemory:
        dtype, layout, address, writeable, capsule = dlpack.open_tensor(
            value, argument, on_cuda=True
        )
        origin = device.buffer(address, 0, device.default_queue, capsule)
        origin.block.is_on_loan = True
        return placed_at(dtype, layout, origin._replace(writeable=writeable))

    def empty(self, like: Any, dtype: DType, layout: Layout, nbytes: int) -> Any:
        """A result from the library's own allocator; None if it cannot make this one."""
        return None

    def scratch_for_a_graph(self, like: Any, nbytes: int) -> Any:
        """Bytes that the allocator keeps for the graph being captured; None if it cannot."""
        return None


@functools.cache
def _torch_types() -> tuple[dict[object, DType], dict[DType, object]]:
    torch, whole_bytes = sys.modules["torch"], [row for row in DTYPES.values() if row.bits >= 8]
    theirs = {
        row: getattr(torch, row.numpy_name) for row in whole_bytes if hasattr(torch, row.numpy_name)
    }
    return {each: row for row, each in theirs.items()}, theirs


@functools.cache
def torch_queue(device: Any) -> Callable[[], Queue]:
    torch, ordinal = sys.modules["torch"], device.ordinal
    # The public way makes an object, and takes several times as long as a launch.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    current = raw or (lambda number: torch.cuda.current_stream(number).cuda_stream)
    queues = functools.lru_cache(maxsize=256)(lambda handle: device.adopted_queue(handle, torch))
    return lambda: queues(current(ordinal))


_strided = functools.lru_cache(maxsize=1024)(Layout.strided)


class _Torch(Library):
    def read(self, value: Any, argument: str, device: Device) -> DeviceMemory:
        if is_sparse(value):
            raise not_dense(value, argument)
        if (dtype := _torch_types()[0].get(value.dtype)) is None:
            raise unknown_type(argument, value.dtype)
        tensor = value.resolve_neg() if value.is_neg() else value
        try:
            layout, storage = _strided(tensor.shape[:], tensor.stride()), tensor.untyped_storage()
            address, stop = tensor.data_ptr(), storage.data_ptr() + storage.nbytes()
        except Exception as error:
            raise InvalidArgument(
                f"{argument} is a PyTorch tensor that would not share its memory ({error}). "
                "Pass an ordinary dense tensor."
            ) from error
        origin = _lent(device, address, 0, torch_queue(device), storage)
        memory = placed_at(dtype, layout, origin._replace(writeable=tensor is value))
        if len(layout.dimensions) > MAX_RANK or (
            memory.array.nbytes and address + memory.array.nbytes > stop
        ):
            raise InvalidArgument(
                f"{argument} has more than {MAX_RANK} axes, or more elements than its storage. "
                "Pass an ordinary dense tensor."
            )
        return memory

    def empty(self, like: Any, dtype: DType, layout: Layout, nbytes: int) -> Any:
        torch, theirs = sys.modules["torch"], _torch_types()[1].get(dtype)
        if theirs is None or not _is_plain(dtype, layout):
            return None
        strides = [each.stride for each in layout.dimensions]
        with _allocating(torch.cuda.OutOfMemoryError, nbytes):
            return torch.empty_strided(layout.shape, strides, dtype=theirs, device=like.device)

    def scratch_for_a_graph(self, like: Any, nbytes: int) -> Any:
        return self.empty(like, U8, Layout.row_major((nbytes,)), nbytes)


class _Cupy(Library):
    def current_queue(self, value: Any, device: Any) -> Callable[[], Queue]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: device.adopted_queue((stream := current(device.ordinal)).ptr, stream)

    def read(self, value: Any, argument: str, device: Device) -> DeviceMemory:
        origin = _lent(device, value.data.ptr, 0, self.current_queue(value, device), value.data)
        return placed_at(*_like_numpy(value, argument), origin)

    def empty(self, like: Any, dtype: DType, layout: Layout, nbytes: int) -> Any:
        cupy = sys.modules["cupy"]
        if not _is_plain(dtype, layout):
            return None
        unknown = contextlib.suppress(TypeError, ValueError)
        with like.device, _allocating(cupy.cuda.memory.OutOfMemoryError, nbytes):
            memory, strides = cupy.cuda.alloc(nbytes), _byte_strides(dtype, layout)
            with unknown:
                return cupy.ndarray(layout.shape, dtype.numpy, memory, strides)
        return None


class _Pyopencl(Library):
    def current_queue(self, value: Any, device: Any) -> Callable[[], Queue]:
        queue = device.default_queue if value.queue is None else device.adopted_queue(value.queue)
        return lambda: queue

    def read(self, value: Any, argument: str, device: Device) -> DeviceMemory:
        if not is_a(value, "pyopencl.array", "Array"):
            raise InvalidArgument(
                f"{argument} is an OpenCL buffer, which has no shape or type. Pass "
                "pf.Tensor(desc, buffer)."
            )
        form, queue = _like_numpy(value, argument), self.current_queue(value, device)()
        if form[1].is_empty:
            return DeviceMemory(*form, device.allocate(0, queue))
        if not is_a(value.base_data, "pyopencl", "MemoryObjectHolder"):
            raise InvalidArgument(
                f"{argument} lies in shared virtual memory. Pass one in a Buffer."
            )
        if value.events:  # They may be on other queues.
            sys.modules["pyopencl"].enqueue_barrier(queue.handle, wait_for=list(value.events))
        whole = _lent(device, value.base_data, value.base_data.size, lambda: queue, value.base_data)
        memory = placed_at(*form, whole.part(value.offset, 0))
        if (
            not whole.address
            <= memory.array.address
            <= whole.address + whole.nbytes - memory.array.nbytes
        ):
            raise InvalidArgument(f"{argument} reaches outside its buffer. Correct its strides.")
        return memory

    def empty(self, like: Any, dtype: DType, layout: Layout, nbytes: int) -> Any:
        opencl, strides = sys.modules["pyopencl"], _byte_strides(dtype, layout)
        if not _is_plain(dtype, layout) or like.queue is None or not hasattr(np, dtype.numpy_name):
            return None
        with _allocating(opencl.Error, nbytes):
            data = opencl.Buffer(like.context, opencl.mem_flags.READ_WRITE, max(nbytes, 1))
        return opencl.array.Array(like.queue, layout.shape, dtype.numpy, data=data, strides=strides)


class _Ours(Library):
    def read(self, value: Any, argument: str, device: Device) -> DeviceMemory:
        if is_sparse(value):
            raise not_dense(value, argument)
        return value._placed  # type: ignore[no-any-return]


@contextlib.contextmanager
def _allocating(failure: type[Exception], nbytes: int) -> Any:
    try:
        yield
    except failure:
        raise OutOfMemory(
            f"Could not allocate {nbytes:,} bytes on the device. Free some tensors, or work on "
            "smaller ones."
        ) from None


OTHERS, OURS = Library(), _Ours()
_KNOWN = {
    ("torch", "Tensor"): _Torch(),
    ("cupy", "ndarray"): _Cupy(),
    ("pyopencl.array", "Array"): _Pyopencl(),
    ("pyopencl", "MemoryObjectHolder"): _Pyopencl(),
}


def library_of(value: object) -> Library:
    """Of a value that lies on a device."""
    if isinstance(value, Tensor):
        return OURS
    return next((library for name, library in _KNOWN.items() if is_a(value, *name)), OTHERS)
