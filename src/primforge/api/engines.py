"""Devices and their in-order queues. A GPU's runtime is imported when it is first named."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
import threading
from typing import TYPE_CHECKING, Any

from primforge.core import system
from primforge.core.errors import EngineUnavailable, InvalidArgument, Unsupported, unknown_name
from primforge.core.foreign import is_text, plain_text, shown

if TYPE_CHECKING:
    from primforge.targets.device import Device, Queue

_NAME = "cpu(:0)?|(cuda|opencl)(:[0-9]{1,9})?"

# Two objects for one device would not know each other's memory.
_opening = threading.RLock()
system.around_fork(in_child=_opening._at_fork_reinit)  # type: ignore[attr-defined]


class Engine:
    """A device that runs primitives. Its name is accepted wherever an engine is.

    A `pyopencl.Context` in place of a name gives the first device of that context.
    """

    __module__ = "primforge"
    __slots__ = ("_device",)

    _device: Device | None

    def __init__(self, name: object = "cpu") -> None:
        self._device = name._device if isinstance(name, Engine) else _device_for(name)

    def __eq__(self, other: object) -> bool:
        return self._device is other._device if isinstance(other, Engine) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return "cpu" if self._device is None else self._device.name

    def __repr__(self) -> str:
        return f"Engine({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Engine, (str(self),)


class Stream:
    """An in-order queue of work on an engine: a new one, or the caller's `handle`.

    On the CPU a call ends before it returns.
    """

    __module__ = "primforge"
    __slots__ = ("_device", "_queue")

    _device: Device | None
    _queue: Queue | None

    def __init__(self, engine: object, handle: object = None) -> None:
        device = parse_engine(engine)._device
        if device is None and handle is not None:
            raise InvalidArgument(
                f"handle is {shown(handle)}: the CPU engine has no queue to adopt. Leave it out."
            )
        if device is None or handle is None:
            self._device, self._queue = device, None if device is None else device.new_queue()
        elif device.name.startswith("cuda"):
            self._device, self._queue = device, _adopt_cuda_stream(device, handle)
        else:
            self._device, self._queue = _adopt_opencl_queue(device, handle)

    @property
    def engine(self) -> Engine:
        """With an adopted OpenCL queue, it is in that queue's context."""
        return engine_of(self._device)

    @property
    def handle(self) -> object:
        """The native queue: an integer on CUDA, a `pyopencl.CommandQueue`, or None on the CPU."""
        return None if self._queue is None else self._queue.handle

    def wait(self) -> None:
        """Return once everything submitted so far has finished."""
        if self._device is not None and self._queue is not None:
            self._device.wait(self._queue)

    def __repr__(self) -> str:
        return f"Stream({str(self.engine)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        if self._device is not None:
            raise Unsupported("A GPU's stream belongs to its process. Make one in the other.")
        return Stream, ("cpu",)


def _adopt_cuda_stream(device: Any, given: Any) -> Queue:
    try:
        protocol = getattr(given, "__cuda_stream__", None)
        if protocol is not None:
            handle = (protocol() if callable(protocol) else protocol)[1]
        else:  # PyTorch's and CuPy's names, from before that protocol.
            handle = getattr(given, "cuda_stream", getattr(given, "ptr", given))
        number = -1 if isinstance(handle, bool) else operator.index(handle)
    except Exception:
        number = -1
    if not 0 <= number < 1 << 63:
        raise InvalidArgument(
            f"handle is {shown(given)}: it must be a CUDA stream, as an integer or an "
            "object with __cuda_stream__. Pass torch.cuda.current_stream(), or leave it out."
        )
    queue: Queue = device.adopted_queue(number, None if handle is given else given)
    return queue


def _adopt_opencl_queue(device: Device, given: Any) -> tuple[Device, Queue]:
    from primforge.targets.opencl.device import device_in

    if not isinstance(given, sys.modules["pyopencl"].CommandQueue):
        raise InvalidArgument(
            f"handle is {shown(given)}: it must be a pyopencl.CommandQueue. For a native "
            "one, pass pyopencl.CommandQueue.from_int_ptr(pointer)."
        )
    found = device_in(given.context, given.device)
    if found.name != device.name:
        raise InvalidArgument(
            f"handle is a queue of {found.name}, and engine is {device.name!r}: they must be one "
            f"device. Pass Stream({found.name!r}, handle)."
        )
    return found, found.adopted_queue(given)


def _count(kind: str) -> int:
    if kind == "cuda":
        from primforge.targets.cuda.device import device_count

        return device_count()
    from primforge.targets.opencl.device import native_devices

    return len(native_devices())


@functools.cache
def _open(kind: str, number: int) -> Device:
    if number >= (count := _count(kind)):
        known = ", ".join(f"{kind}:{each}" for each in range(count)) or "none"
        raise EngineUnavailable(f"there is no such device. This machine has {known}.")
    if kind == "cuda":
        from primforge.targets.cuda.device import CudaDevice

        return CudaDevice(number)
    from primforge.targets.opencl.device import default_device

    return default_device(number)


@functools.lru_cache(maxsize=64)
def device_named(name: str) -> Device | None:
    if not re.fullmatch(_NAME, name):
        raise unknown_name("engine", name, ("cpu", "cuda:0", "opencl:0"))
    kind, _, number = name.partition(":")
    try:
        with _opening:
            return None if kind == "cpu" else _open(kind, int(number or 0))
    except EngineUnavailable as reason:
        raise EngineUnavailable(f"engine is {name!r}: {reason}") from None


def _device_for(given: object) -> Device | None:
    if isinstance(given, getattr(sys.modules.get("pyopencl"), "Context", ())):
        from primforge.targets.opencl.device import device_in

        return device_in(given)
    if not is_text(given):
        raise unknown_name("engine", given, ("cpu", "cuda:0", "opencl:0"))
    return device_named(plain_text(given))


CPU = Engine("cpu")


def engine_of(device: Device | None) -> Engine:
    engine = object.__new__(Engine)
    engine._device = device
    return engine


def engines() -> list[Engine]:
    """The engines that work on this machine, the CPU first."""
    found = [CPU]
    for kind in ("cuda", "opencl"):
        with contextlib.suppress(EngineUnavailable):
            for number in range(_count(kind)):
                with contextlib.suppress(EngineUnavailable):
                    found.append(Engine(f"{kind}:{number}"))
    return found


def parse_engine(value: object) -> Engine:
    """The engine that an `engine=` argument names."""
    return CPU if value is None else value if isinstance(value, Engine) else Engine(value)


def device_of(engine: object) -> Device | None:
    """The runtime behind an `engine=` argument; None for the CPU."""
    return device_named(engine) if type(engine) is str else parse_engine(engine)._device


def parts_of(stream: object) -> tuple[Device | None, Queue | None]:
    """What lies behind a `stream=` argument."""
    if not isinstance(stream, Stream):
        raise InvalidArgument(
            f"stream is {shown(stream)}: it must be a Stream of the engine that runs the "
            "call. Adopt another library's with Stream(engine, handle), or leave it out."
        )
    return stream._device, stream._queue
