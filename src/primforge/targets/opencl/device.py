"""One OpenCL device in one context: our own, or one that the caller's queue or buffer brings."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from primforge.core import system
from primforge.core.errors import EngineUnavailable, Error, InvalidArgument, OutOfMemory
from primforge.ir.capabilities import GpuCapabilities
from primforge.targets.c_emitter import Source
from primforge.targets.device import Block, Buffer, Device, Exclusive, HostBytes, Launcher, Queue
from primforge.targets.disk_cache import compiled
from primforge.targets.opencl.dialect import DIALECT

_LARGEST_GROUP = 1024


@functools.cache
def _opencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise EngineUnavailable(
            "pyopencl is missing. Install primforge with its [opencl] extra."
        ) from None
    return pyopencl


def _is_usable(device: Any) -> bool:
    version = device.opencl_c_version.split()[2]
    has_long = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    ready = device.available and device.compiler_available and device.endian_little
    return bool(ready and has_long and version not in ("1.0", "1.1"))


@functools.cache
def native_devices() -> list[Any]:
    """Those of every platform, GPUs first. An engine's number is a place in this list."""
    opencl, found = _opencl(), list[Any]()
    with contextlib.suppress(opencl.Error):
        for platform in opencl.get_platforms():
            with contextlib.suppress(opencl.Error):
                found += filter(_is_usable, platform.get_devices())
    if not found:
        raise EngineUnavailable(
            "no driver offers a device with OpenCL 1.2. Install your GPU maker's, or PoCL "
            "(pocl-opencl-icd on Debian and Ubuntu) to run on the processor."
        )
    # A driver that is registered twice offers its devices twice.
    return sorted(dict.fromkeys(found), key=lambda device: not device.type & opencl.device_type.GPU)


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    opencl = _opencl()
    try:
        yield
    except opencl.MemoryError:
        raise OutOfMemory(
            "The OpenCL device is out of memory. Free some tensors, or work on smaller ones."
        ) from None
    except opencl.Error as error:
        raise Error(
            f"The OpenCL driver failed ({str(error)[:2000]}). Check the queues and buffers that "
            "were passed; the fault may also lie in earlier work on this device."
        ) from error


class _Code(NamedTuple):
    kernel: Any
    threads: int
    lock: Exclusive
    """A kernel holds its arguments, from their being set until the launch."""


class _KnownQueue:
    """It lives as long as anything of ours refers to the queue."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class OpenclDevice(Device):
    def __init__(self, native: Any, context: Any) -> None:
        opencl, listed = _opencl(), native_devices()
        root = native
        while root not in listed and (root := root.parent_device) is not None:
            pass
        if root is None:
            raise EngineUnavailable(f"{native.name} lacks OpenCL 1.2. Use one of pf.engines().")
        super().__init__(
            f"opencl:{listed.index(root)}", native.name.strip(), native.global_mem_size
        )
        self.native, self.context = native, context
        threads = min(native.max_work_group_size, native.max_work_item_sizes[0], _LARGEST_GROUP)
        self.capabilities = GpuCapabilities(
            1 << threads.bit_length() - 1, native.local_mem_size, native.max_compute_units
        )
        self.dialect = DIALECT._replace(parameter_bytes=min(native.max_parameter_size, 4096))
        self.has_double = "cl_khr_fp64" in native.extensions
        exact = native.single_fp_config & opencl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-std=CL1.2", "-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(
            exact
        )
        self._queues: weakref.WeakValueDictionary[int, _KnownQueue] = weakref.WeakValueDictionary()
        self.default_queue = self.new_queue()

    def adopted_queue(self, handle: Any) -> Queue:
        known = self._queues.get(handle.int_ptr)
        if known is None:
            if handle.properties & _opencl().command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                raise InvalidArgument(
                    "the OpenCL queue runs its commands out of order, and the kernels of a call "
                    "depend on each other. Pass a queue made without that property."
                )
            known = self._queues.setdefault(handle.int_ptr, _KnownQueue(handle))
        return Queue(handle.int_ptr, handle, known)

    def new_queue(self) -> Queue:
        self.check_process()
        with _reported():
            return self.adopted_queue(_opencl().CommandQueue(self.context, self.native))

    def buffer(self, handle: Any, nbytes: int, queue: Queue, owner: object = None) -> Buffer:
        flags, offset = _opencl().mem_flags, 0
        writeable = not handle.flags & flags.READ_ONLY
        if handle.associated_memobject is not None:  # Only in their parent can two be compared.
            handle, offset, owner = handle.associated_memobject, handle.offset, (owner, handle)
        # A buffer over the caller's own memory is aligned only as that is.
        skew = (
            handle.get_host_array(1, np.uint8).ctypes.data
            if handle.flags & flags.USE_HOST_PTR
            else 0
        )
        block = Block(self, handle, (handle.int_ptr << 64) + skew % 16, queue, owner)
        return Buffer(block, offset, nbytes, writeable)

    def reserve(self, size: int, queue: Queue) -> Any:
        opencl = _opencl()
        if size > self.native.max_mem_alloc_size:
            return None
        try:
            with _reported():
                handle = opencl.Buffer(self.context, opencl.mem_flags.READ_WRITE, size)
                # Drivers put off allocating until the first use, when a result may be half written.
                opencl.enqueue_migrate_mem_objects(
                    queue.handle, [handle], opencl.mem_migration_flags.CONTENT_UNDEFINED
                )
                return handle
        except OutOfMemory:
            return None

    def release(self, handle: Any) -> None:
        """pyopencl frees a buffer with its last reference, which another library may hold."""

    def order(self, before: Queue, after: Queue) -> None:
        with _reported():
            done = _opencl().enqueue_marker(before.handle)
            before.handle.flush()
            _opencl().enqueue_barrier(after.handle, wait_for=[done])

    def wait(self, queue: Queue) -> None:
        self.check_process()
        with _reported():
            queue.handle.finish()

    def synchronize(self) -> None:
        for known in list(self._queues.values()):
            self.wait(Queue(0, known.handle))

    def upload(self, buffer: Buffer, host: HostBytes, queue: Queue) -> None:
        if host.size:
            with _reported():
                _opencl().enqueue_copy(
                    queue.handle, buffer.block.handle, host, dst_offset=buffer.address
                )

    def download(self, host: HostBytes, buffer: Buffer, queue: Queue) -> None:
        if host.size:
            with _reported():
                _opencl().enqueue_copy(
                    queue.handle, host, buffer.block.handle, src_offset=buffer.address
                )

    def zero(self, buffer: Buffer, queue: Queue) -> None:
        if buffer.nbytes:
            with _reported():
                _opencl().enqueue_fill_buffer(
                    queue.handle, buffer.block.handle, np.uint8(0), buffer.address, buffer.nbytes
                )

    def _built(self, *content: Any) -> Any:
        # Compilers chatter. Two threads that set the filters at once would leave them changed.
        with system.no_fork, _reported(), warnings.catch_warnings(action="ignore"):
            program = _opencl().Program(self.context, *content)
            return program.build(self._options, [self.native], cache_dir=False)

    def _binary(self, program: Any) -> bytes:
        return bytes(program.binaries[program.devices.index(self.native)])

    def compile(self, source: Source, threads: int) -> _Code:
        native, built = self.native, []

        def translate() -> bytes:
            built.append(self._built(source.text))
            return self._binary(built[0])

        origin = (native.platform.version, native.name, native.driver_version, self._options)
        # PoCL has a cache of its own, and would compile everything twice to hand out a binary.
        if native.platform.name != "Portable Computing Language":
            binary = compiled((*origin, source.text), translate)
            with contextlib.suppress(Error):  # A driver may refuse its own binary after an update.
                built = built or [self._built([native], [binary])]
        with _reported():
            kernel = _opencl().Kernel(built[0] if built else self._built(source.text), source.name)
        return _Code(kernel, threads, Exclusive())

    def assembly(self, source: Source) -> str:
        binary = self._binary(self._built(source.text)).rstrip(b"\0")
        return binary.decode() if binary.isascii() else "// This driver's code is not text.\n"

    def launcher(
        self,
        code: _Code,
        words: bytes | Buffer,
        buffers: Sequence[Buffer],
        groups: int,
        queue: Queue,
    ) -> Launcher:
        opencl, (kernel, threads, lock) = _opencl(), code
        first = (
            words
            if isinstance(words, bytes)
            else words.block.handle.get_sub_region(words.address, words.nbytes)
        )
        arguments = list(enumerate([first, *(buffer.block.handle for buffer in buffers)]))

        def launch() -> None:
            self.check_process()
            with lock, _reported():
                for argument in arguments:
                    kernel.set_arg(*argument)
                opencl.enqueue_nd_range_kernel(
                    queue.handle, kernel, (groups * threads,), (threads,)
                )
                queue.handle.flush()

        return launch


_in_contexts: weakref.WeakValueDictionary[tuple[int, int], OpenclDevice]
_in_contexts = weakref.WeakValueDictionary()


def device_in(context: Any, native: Any = None) -> OpenclDevice:
    """The one object for a device, by default the first, of a context."""
    native = context.devices[0] if native is None else native
    key = context.int_ptr, native.int_ptr
    if (found := _in_contexts.get(key)) is None:
        # Our caches keep a context for a while after its maker has dropped it, but not its memory.
        for other in list(_in_contexts.values()):
            other.pool.release()
        found = _in_contexts.setdefault(key, OpenclDevice(native, context))
    return found


def default_device(number: int) -> OpenclDevice:
    native = native_devices()[number]
    with _reported():
        return device_in(_opencl().Context([native]))
