"""A `Tensor` whose memory is on a GPU, and moving tensors between engines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.api import dlpack
from primforge.api.device_arrays import DeviceMemory, library_of
from primforge.api.engines import Engine, engine_of
from primforge.api.interchange import ingest, is_contiguous
from primforge.api.memory import Array, Memory, borrow
from primforge.api.placement import choose_device, home_of, is_a
from primforge.api.tensor import Tensor, asarray, check_buffer_size, pair_of, size_of, wrap
from primforge.api.transfers import compacted, downloaded, settled, uploaded
from primforge.core.description import Desc, describe, element_type, layout_of, simplified
from primforge.core.dtypes import packed
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Arrangement
from primforge.targets.device import Buffer, Device

_DLPACK_CUDA, _DLPACK_OPENCL = 2, 4


class DeviceTensor(Tensor):
    """To users it is just a `Tensor`: that class makes one where its arguments ask for it."""

    __slots__ = ("_placed",)

    _placed: DeviceMemory

    def __init__(self, desc: Desc, buffer: object = None, *, engine: object = None) -> None:
        nbytes, device = size_of(desc), choose_device(engine, None, [buffer])
        assert device is not None
        if buffer is None:
            run = device.allocate(nbytes, device.default_queue)
            device.zero(run, device.default_queue)
        else:
            run = _bytes_of(buffer, device)
            check_buffer_size(run.nbytes, desc)
        self._desc = desc
        self._placed = DeviceMemory(element_type(desc), layout_of(desc), run.part(0, nbytes))

    @property
    def desc(self) -> Desc:
        if self._desc is None:
            self._desc = describe(self._placed.dtype, self._placed.layout)
        return self._desc

    @property
    def engine(self) -> Engine:
        return engine_of(self._placed.array.block.device)

    @property
    def data_ptr(self) -> int:
        """On CUDA, as on the host. OpenCL has no addresses, so there it is the `cl_mem`."""
        dtype, layout, (block, address, *_) = self._placed
        block.is_shared = True
        if not isinstance(block.handle, int):
            return int(block.handle.int_ptr)
        first = layout.offset + sum(each.offset_of(0) for each in layout.dimensions)
        return address + (0 if layout.is_empty else first * dtype.storage_bits // 8)

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Tensor:
        desc = self.desc.subtensor(shape, offsets)
        return on_device(self._placed._replace(layout=layout_of(desc)))

    def _on_host(self) -> Tensor:
        return wrap(downloaded(self._placed))

    def numpy(self) -> Array:
        """A copy of the logical values, made once the work that writes them has finished."""
        return self._values()

    def _values(self) -> Array:
        from primforge.api.functions import reorder  # That module imports this one.

        dtype, layout, (block, *_) = self._placed
        low, high = layout.span()
        is_mostly_gaps = high - low > 4 * math.prod(layout.shape) + 4096
        if not (layout.is_blocked or dtype.bits < 8 or is_mostly_gaps):
            return self._on_host().numpy()
        if block.is_shared and block.queue is not None:
            block.device.synchronize()
        return reorder(self, out=np.empty(layout.shape, dtype.numpy))  # type: ignore[no-any-return]

    def _copy(self) -> DeviceTensor:
        from primforge.api.functions import reorder

        copy = DeviceTensor(Desc(self.desc.shape, self.desc.dtype), engine=self.engine)
        reorder(self, out=copy)
        return copy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is not None and not copy:
            raise InvalidArgument(
                f"copy is False, and the tensor is on {self.engine}. Allow a copy."
            )
        return self._values() if dtype is None else asarray(self._values()).__array__(dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, number = str(self.engine).partition(":")
        return _DLPACK_CUDA if kind == "cuda" else _DLPACK_OPENCL, int(number)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        here = self.__dlpack_device__()
        wanted, may_copy = (
            here if dl_device is None else pair_of(dl_device, "dl_device"),
            copy is None or copy,
        )
        if wanted == dlpack.CPU_DEVICE and may_copy:
            return self._on_host().__dlpack__(max_version=max_version, copy=True)
        if wanted != here or here[0] != _DLPACK_CUDA:
            raise dlpack.NotExportable(
                f"The tensor is on {self.engine}, from where DLPack can share it only with the "
                "same CUDA device, or copy it to the host. Use numpy(), or pass your array as out."
            )
        if not (stream is None or (isinstance(stream, int) and (stream > 0 or stream == -1))):
            raise dlpack.NotExportable(
                f"stream is {stream!r}: it must be None, -1 or a CUDA stream."
            )
        dtype, layout, buffer = self._placed
        layout = simplified(layout) if layout.is_blocked else layout
        backward = any(each.stride < 0 for each in layout.dimensions) and copy is None
        # The host never follows this address: the array only carries it into the capsule.
        carrier = Memory(
            dtype, layout, borrow(buffer.address, buffer.nbytes, buffer, buffer.writeable)
        )
        if copy or backward or not dlpack.can_export(carrier):
            if not may_copy:
                raise dlpack.NotExportable(
                    f"copy is False, and DLPack cannot express {self.desc!r}. Allow a copy."
                )
            return self._copy().__dlpack__(stream=stream, max_version=max_version)
        device: Any = buffer.block.device
        if stream != -1 and buffer.block.queue is not None:
            if buffer.block.is_shared:
                device.synchronize()
            device.claim([buffer], device.adopted_queue(stream or 0, None))
        buffer.block.is_shared = True
        versioned = max_version is not None and pair_of(max_version, "max_version")[0] >= 1
        return dlpack.export_capsule(carrier, versioned, is_copy=False, device=here)

    def __reduce__(self) -> tuple[object, ...]:
        return asarray, (self._on_host(), str(self.engine))


def on_device(memory: DeviceMemory) -> DeviceTensor:
    """A tensor, unchecked, over memory of a device."""
    tensor = object.__new__(DeviceTensor)
    tensor._desc, tensor._placed = None, memory
    return tensor


def memory_on(value: Any, argument: str, device: Device) -> DeviceMemory:
    """Of a value that lies on this device, in place."""
    memory = library_of(value).read(value, argument, device)
    block, address, nbytes, _ = memory.array
    if nbytes and (block.base + address) % memory.dtype.bytes_for(1):
        raise InvalidArgument(
            f"{argument} does not start at a multiple of its elements' size, which a device needs. "
            "Pass an aligned tensor."
        )
    return memory


def _bytes_of(given: Any, device: Device) -> Buffer:
    if home_of(given) is not device:
        raise InvalidArgument(
            f"buffer is not on {device.name}, or in another context, and a tensor uses its buffer "
            "in place. To copy it there, use asarray(Tensor(desc, buffer), engine)."
        )
    if is_a(given, "pyopencl", "MemoryObjectHolder"):
        return device.buffer(given, given.size, device.default_queue, given)
    memory = library_of(given).read(given, "buffer", device)
    starts_it = isinstance(given, Tensor) and memory.layout.span()[0] == 0
    if not starts_it and (memory.dtype.unpacked or not is_contiguous(memory.dtype, memory.layout)):
        raise InvalidArgument(
            "buffer is not one run of whole bytes, as a buffer must be. Pass the array that it is "
            "a view of, or use asarray(array), which keeps any strides."
        )
    low, high = (memory.dtype.bytes_for(end) for end in memory.layout.span())
    return memory.array.part(low, high - low)


def over_pointer(desc: Desc, address: int, owner: object, device: Any) -> Tensor:
    if device.name.startswith("opencl"):
        import pyopencl

        if not address:
            return DeviceTensor(desc, engine=engine_of(device))
        tensor = DeviceTensor(desc, pyopencl.Buffer.from_int_ptr(address))
        tensor._placed.array.block.owner = tensor._placed.array.block.owner, owner
        return tensor
    buffer = device.buffer(address, size_of(desc), device.default_queue, owner)
    buffer.block.is_shared = True
    return on_device(DeviceMemory(element_type(desc), layout_of(desc), buffer))


def constant_copy(
    memory: Memory | DeviceMemory, arrangement: Arrangement, device: Device
) -> DeviceMemory:
    """A primitive's own copy, complete when this returns, so that any queue may read it."""
    from primforge.api.functions import reorder  # That module imports this one.

    dtype, queue = packed(memory.dtype), device.default_queue
    layout = arrangement.layout(memory.layout.shape)
    if isinstance(memory, Memory):
        memory = uploaded(compacted(memory), device, queue)
        if memory[:2] == (dtype, layout) and not layout.is_blocked:
            return memory._replace(array=settled(memory.array))
    copy = DeviceMemory(dtype, layout, device.allocate(dtype.bytes_for(layout.span()[1]), queue))
    reorder(on_device(memory), out=on_device(copy))
    device.wait(queue)
    return copy._replace(array=settled(copy.array))


def moved(value: Any, home: Device | None, device: Device | None) -> Tensor:
    """`asarray`, where either end is a device."""
    if home is None:
        host = ingest(value, "x")
    else:
        memory = memory_on(value, "x", home)
        if home is device and not memory.dtype.unpacked:
            return value if isinstance(value, Tensor) else on_device(memory)
        host = downloaded(memory)
    if device is not None:
        placed = uploaded(compacted(host), device, device.default_queue)
        tensor = on_device(placed)
        return tensor._copy() if host.dtype.unpacked else tensor
    return asarray(wrap(host).numpy()) if host.dtype.unpacked else wrap(host)
