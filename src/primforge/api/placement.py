"""Which device an array lies on, and which one runs a call. None stands for the host."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from primforge.api.dlpack import CUDA_DEVICE_TYPES
from primforge.api.engines import device_named, device_of, parts_of
from primforge.api.tensor import Tensor
from primforge.core import checks
from primforge.core.description import Desc
from primforge.core.errors import InvalidArgument

if TYPE_CHECKING:
    from primforge.targets.device import Device

_ON_THE_HOST = frozenset((np.ndarray, float, int, list, tuple, Tensor, Desc, type(None)))


def is_a(value: object, module: str, name: str) -> bool:
    """Whoever passes a library's arrays has imported it, and nobody else should wait for that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def home_of(value: Any) -> Device | None:
    if type(value) in _ON_THE_HOST:
        return None
    if isinstance(value, Tensor):
        return device_of(value.engine)
    if is_a(value, "torch", "Tensor"):
        return device_named(f"cuda:{value.get_device()}") if value.is_cuda else None
    if is_a(value, "pyopencl.array", "Array") or is_a(value, "pyopencl", "MemoryObjectHolder"):
        from primforge.targets.opencl.device import device_in

        queue = getattr(value, "queue", None)
        return device_in(value.context, queue and queue.device)
    try:
        kind, number = value.__dlpack_device__()
        kind, number = checks.integer(kind, "a device"), checks.integer(number, "a device")
    except Exception:
        return None  # Reading it will say what is wrong.
    return device_named(f"cuda:{number}") if kind in CUDA_DEVICE_TYPES else None


def choose_device(engine: object, stream: object, values: Iterable[Any]) -> Device | None:
    """The stream's, else the engine's, else that of the first tensor which is on a device.

    An engine's name says which device, and a stream or a tensor may still say in which context.
    """
    found = None
    if stream is not None:
        found = parts_of(stream)[0]
    else:
        for value in values:
            if type(value) not in _ON_THE_HOST and (found := home_of(value)) is not None:
                break
    if engine is None:
        return found
    named = device_of(engine)
    if named and found and found.name == named.name and isinstance(engine, str):
        return found
    if stream is not None and found is not named:
        name = named.name if named else "cpu"
        raise InvalidArgument(
            f"stream is {stream!r}: it must be a stream of the engine that runs the call, in the "
            f"same context. Pass Stream({name!r}), or leave it out."
        )
    return named
