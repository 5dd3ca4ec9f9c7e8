"""Host memory as kernels see it: a type, a layout, and a NumPy array that keeps the bytes alive."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from primforge.core import system
from primforge.core.dtypes import DType
from primforge.core.errors import OutOfMemory
from primforge.core.layout import Layout

Array = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 64
BYTE = np.dtype(np.uint8)


class Memory(NamedTuple):
    """The elements lie at `layout`'s offsets from the data pointer of `array`.

    The array's own shape and type mean nothing; `flags.writeable` says whether it may be written.
    """

    dtype: DType
    layout: Layout
    array: Array


def _address_reader() -> Callable[[Array], int]:
    """Reads an array's data pointer where NumPy's C interface has it: just after the header."""

    def ask_numpy(array: Array) -> int:
        return array.ctypes.data

    if sys.implementation.name != "cpython":
        return ask_numpy
    words = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
    word_bytes = ctypes.sizeof(ctypes.c_size_t)

    def read_field(array: Array) -> int:
        return words[id(array) // word_bytes]  # type: ignore[no-any-return]

    probe = np.empty(2, BYTE)[1:]
    return read_field if read_field(probe) == ask_numpy(probe) else ask_numpy


address_of = _address_reader()


def allocate(nbytes: int, zeroed: bool = False) -> Array:
    """Aligned bytes. Zeroed ones cost no more until they are touched."""
    try:
        system.check_fits(nbytes)
        block = (np.zeros if zeroed else np.empty)(nbytes + ALIGNMENT, BYTE)
    except (MemoryError, ValueError, OverflowError):
        raise OutOfMemory(
            f"Could not allocate {nbytes:,} bytes. Free some memory, or work on smaller tensors."
        ) from None
    first = -address_of(block) % ALIGNMENT
    return block[first : first + nbytes]


class _Loan:
    """What NumPy keeps as the base of an array over foreign memory."""

    __slots__ = ("__array_interface__", "owner", "pin")

    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__, self.owner, self.pin = interface, owner, _pin(owner)


def _pin(owner: object) -> object:
    """NumPy will not resize an array that has a weak reference, even with `refcheck=False`."""
    root = None
    while isinstance(owner, np.ndarray | memoryview):
        root, owner = owner, owner.base if isinstance(owner, np.ndarray) else owner.obj
    return None if root is None else weakref.ref(root)


def _pointer_maker() -> Callable[[int], Any]:
    """A ctypes object has its address where an array does, and is made ten times as fast."""
    quick: Callable[[int], Any] = ctypes.c_char.from_address
    probe = np.empty(1, BYTE)
    if sys.implementation.name == "cpython" and address_of(quick(at := address_of(probe))) == at:
        return quick
    return lambda address: borrow(address, 1, None, writeable=True)


pointer_to = _pointer_maker()
"""What the runner takes for an array at this address. It keeps nothing alive."""


def pinned_view(array: Array) -> Array:
    """The same elements in an array of our own, whose memory stays put for as long as it lives."""
    interface = {
        "version": 3,
        "typestr": f"|V{array.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
        "data": (address_of(array), not array.flags.writeable),
    }
    if array.dtype.hasobject or not array.nbytes:
        return array.view()
    return np.asarray(_Loan(interface, array)).view(array.dtype)


def borrow(address: int, nbytes: int, owner: object, writeable: bool) -> Array:
    """The bytes at an address, as an array that keeps `owner` alive."""
    if nbytes == 0:
        # Producers give empty tensors a null pointer, which NumPy does not take.
        empty = allocate(0)
        empty.flags.writeable = writeable
        return empty
    data = (address, not writeable)
    return np.asarray(
        _Loan({"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}, owner)
    )


def flattened(memory: Memory) -> Memory:
    """The same elements, with `array` the run of bytes from the lowest of them to the highest."""
    dtype, layout, array = memory
    low, high = layout.span()
    first = low * dtype.storage_bits // 8
    nbytes = dtype.bytes_for(high) - first
    run = borrow(address_of(array) + first, nbytes, array, array.flags.writeable)
    return Memory(
        dtype, Layout(layout.dimensions, layout.offset - first * 8 // dtype.storage_bits), run
    )


@lru_cache(maxsize=1024)
def _numpy_form(dtype: DType, layout: Layout) -> tuple[Any, Any, int, Any] | None:
    if dtype.storage_bits < 8 or layout.is_blocked:
        return None
    itemsize = dtype.storage_bits // 8
    if layout.is_empty:
        return layout.shape, dtype.numpy, 0, None
    strides = tuple([dimension.stride * itemsize for dimension in layout.dimensions])
    return layout.shape, dtype.numpy, layout.offset * itemsize, strides


def view_of(memory: Memory) -> Array | None:
    """A NumPy view of memory whose `array` is a run of bytes; None if blocked or packed."""
    form = _numpy_form(memory[0], memory[1])
    if form is None:
        return None
    shape, dtype, offset, strides = form
    return np.ndarray(shape, dtype, memory[2], offset, strides)
