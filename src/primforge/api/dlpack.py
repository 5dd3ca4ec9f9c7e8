"""DLPack capsules in and out, for the types that NumPy's own support lacks as well.

No deleter here is written in Python, because one may run on any thread, or after the interpreter
has gone. On the way in we hold the capsule itself, whose destructor calls the producer's deleter.
On the way out NumPy makes the capsule, for unsigned integers, and we write the true type into it.
"""

from __future__ import annotations

import ctypes
import operator
from typing import Any

import numpy as np

from primforge.api.memory import Memory, address_of, borrow
from primforge.core import dtypes
from primforge.core.errors import EngineUnavailable, InvalidArgument
from primforge.core.foreign import reason, shown
from primforge.core.layout import MAX_RANK, Layout

CPU_DEVICE = (1, 0)
# Ordinary memory, and the pinned host memory of CUDA and ROCm.
_HOST_DEVICE_TYPES = (1, 3, 11)
# A GPU's own memory, and managed memory.
CUDA_DEVICE_TYPES = (2, 13)
_LEGACY_STREAM = 1

# 1.1 added the 8-bit and 4-bit floats.
_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED, _IS_PADDED = 1, 2, 4

_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2, "boolean": 6}
_OWN_CODES = {"bf16": 4, "f8_e4m3": 10, "f8_e5m2": 12, "e8m0": 14, "f4_e2m1": 17}
_CODES = {name: _OWN_CODES.get(name, _KIND_CODES[row.kind]) for name, row in dtypes.DTYPES.items()}
_TYPES = {(_CODES[name], row.bits, 1): row for name, row in dtypes.DTYPES.items()}


class NotExportable(InvalidArgument, BufferError):
    """The protocol asks for a BufferError, and our users catch `pf.Error`."""


class _Tensor(ctypes.Structure):
    """DLTensor, with which the legacy DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set the types of `ctypes.pythonapi`'s shared ones.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor | None, _Versioned | None]:
    held = ctypes.py_object(capsule)
    if _is_capsule(held, b"dltensor_versioned"):
        header = _Versioned.from_address(_capsule_pointer(held, b"dltensor_versioned"))
        return header.tensor if header.major == _VERSION[0] else None, header
    if _is_capsule(held, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(held, b"dltensor")), None
    return None, None


def on_a_device(argument: str) -> EngineUnavailable:
    return EngineUnavailable(
        f"{argument} is not in the host's memory, where the CPU engine needs it. Copy it to the "
        "CPU or, if it is on CUDA or OpenCL, leave out engine."
    )


def import_memory(producer: Any, argument: str) -> Memory:
    """The memory of an object on the host that has `__dlpack__`, in place."""
    dtype, layout, address, writeable, capsule = open_tensor(producer, argument, on_cuda=False)
    low, high = layout.span()
    first = low * dtype.storage_bits // 8
    array = borrow(address + first, dtype.bytes_for(high) - first, capsule, writeable)
    return Memory(dtype, Layout(layout.dimensions, -first * 8 // dtype.storage_bits), array)


def open_tensor(
    producer: Any, argument: str, *, on_cuda: bool
) -> tuple[dtypes.DType, Layout, int, bool, object]:
    """The type, the layout, its origin, whether it may be written, and what keeps it alive."""
    kinds = CUDA_DEVICE_TYPES if on_cuda else _HOST_DEVICE_TYPES
    try:
        device_type, _ = getattr(producer, "__dlpack_device__", lambda: CPU_DEVICE)()
        device_type = operator.index(device_type)
        capsule = _ask(producer, on_cuda) if device_type in kinds else None
    except Exception as error:
        raise InvalidArgument(
            f"{argument} is a {type(producer).__name__} that would not share its memory "
            f"({reason(error)}). Convert it to a NumPy array."
        ) from error
    tensor, header = _open(capsule)
    if (device_type if tensor is None else tensor.device_type) not in kinds:
        raise on_a_device(argument)
    if tensor is None:
        raise InvalidArgument(
            f"{argument}.__dlpack__() gave {shown(capsule)}: it must give an unused capsule of "
            "DLPack 0.x or 1.x. Convert the data to a NumPy array."
        )
    dtype = _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise InvalidArgument(
            f"{argument} has DLPack's type {tensor.code} with {tensor.lanes} x {tensor.bits} bits: "
            f"the element types are {', '.join(dtypes.DTYPES)}. Convert it to one of them."
        )
    # A legacy capsule cannot say that writing is allowed, and JAX's immutable arrays come in one.
    flags = _READ_ONLY if header is None else header.flags
    if flags & _IS_PADDED:
        dtype = dtypes.unpacked(dtype)
    layout = _layout(tensor, argument)
    low, high = layout.span()
    first = low * dtype.storage_bits // 8
    address, nbytes = tensor.data + tensor.byte_offset + first, dtype.bytes_for(high) - first
    if nbytes and not (tensor.data and 0 < address <= address + nbytes < 1 << 63):
        raise InvalidArgument(f"{argument} has a shape but no memory. Pass a tensor with data.")
    # What is written to a copy never reaches the producer.
    return dtype, layout, address - first, not flags & (_READ_ONLY | _IS_COPIED), capsule


def _ask(producer: Any, on_cuda: bool) -> object:
    ordering = {"stream": _LEGACY_STREAM} if on_cuda else {}
    try:
        return producer.__dlpack__(max_version=_VERSION, **ordering)
    except TypeError:
        return producer.__dlpack__(**ordering)


def _layout(tensor: _Tensor, argument: str) -> Layout:
    rank = tensor.ndim
    if rank == 0:
        return Layout(())
    if not (0 < rank <= MAX_RANK and tensor.shape and min(tensor.shape[:rank]) >= 0):
        raise InvalidArgument(
            f"{argument} has {rank} axes: a tensor has at most {MAX_RANK}, each of a size of 0 "
            "or more. Merge some of them."
        )
    shape = tensor.shape[:rank]
    if not tensor.strides:
        return Layout.row_major(shape)
    return Layout.strided(shape, tensor.strides[:rank])


def can_export(memory: Memory) -> bool:
    """DLPack has strides and an address in bytes, and no blocks."""
    dtype, layout, _ = memory
    return not layout.is_blocked and layout.offset * dtype.storage_bits % 8 == 0


def export_capsule(
    memory: Memory, versioned: bool, is_copy: bool, device: tuple[int, int] = CPU_DEVICE
) -> object:
    """A capsule over memory for which `can_export` holds."""
    dtype, layout, array = memory
    if not (versioned or array.flags.writeable):
        raise NotExportable(
            "The tensor is read-only, which DLPack can say only from version 1.0. "
            "Pass max_version=(1, 0) or copy=True."
        )
    itemsize = dtype.bytes_for(1)
    start = address_of(array) + layout.offset * dtype.storage_bits // 8
    # Nothing reads through this array: with packed elements its strides overshoot.
    first = borrow(start, 0 if layout.is_empty else itemsize, array, array.flags.writeable)
    carrier = np.lib.stride_tricks.as_strided(
        first.view(f"u{itemsize}"),
        layout.shape,
        [dimension.stride * itemsize for dimension in layout.dimensions],
    )
    capsule = carrier.__dlpack__(max_version=_VERSION if versioned else None)
    tensor, header = _open(capsule)
    assert tensor is not None
    tensor.code, tensor.bits = _CODES[dtype.name], dtype.bits
    tensor.device_type, tensor.device_id = device
    if header is not None:
        header.minor = max(header.minor, _VERSION[1])
        header.flags |= _IS_COPIED * is_copy | _IS_PADDED * dtype.unpacked
    return capsule
