"""Other libraries' arrays as `Memory`, and results as other libraries' arrays, without copies.

PyTorch and SciPy are looked up among the loaded modules: whoever passes their arrays has
imported them, and nobody else should wait for that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from primforge.api import dlpack
from primforge.api.memory import BYTE, Array, Memory, address_of, borrow, flattened, view_of
from primforge.api.placement import home_of
from primforge.api.resolve import overlaps_itself
from primforge.api.sparse_interchange import is_sparse as is_sparse
from primforge.api.sparse_interchange import matrix_of, not_dense
from primforge.api.tensor import Tensor, wrap
from primforge.core import system
from primforge.core.description import ARRAY_DESCRIBERS, Desc, describe, simplified
from primforge.core.dtypes import BF16, DTYPES, E8M0, F8_E4M3, F8_E5M2, DType, unpacked
from primforge.core.errors import Error, InvalidArgument, OutOfMemory
from primforge.core.foreign import offers, plain_list, reason, shown
from primforge.core.layout import MAX_RANK, Layout

_BY_NUMPY_NAME = {row.numpy_name: unpacked(row) for row in DTYPES.values()}

# PyTorch and NumPy exchange these types only as integers of the same width.
_CARRIERS = {BF16: "int16", F8_E4M3: "uint8", F8_E5M2: "uint8", E8M0: "uint8"}

_LITERALS = (float, int, list, tuple, np.generic)

# The generated `Memory.__new__` is a Python function, which every call would pay for.
_new = tuple.__new__


def ingest(value: Any, argument: str, private: bool = False) -> Memory:
    """The memory of any accepted array, list or scalar.

    Memory made from a list or a scalar is read-only, since nobody would see what is written
    there, unless the caller keeps it (`private`).
    """
    kind = type(value)
    if kind is not np.ndarray:
        if kind is Tensor:
            return value._memory  # type: ignore[no-any-return]
        value = _convert(value, argument, private)
        if type(value) is Memory:
            return value
    form = form_of(value.dtype, value.shape, value.strides)
    if form is None:
        return ingest(_native_copy(value, argument), argument)
    return _new(Memory, (*form, value))


def is_literal(value: object) -> bool:
    """Whether it is a number or a list, whose later changes no call would see."""
    return isinstance(value, _LITERALS)


def needs_copy(value: Any) -> bool:
    """Whether `ingest` would copy this array, and so miss later changes to it."""
    if isinstance(value, np.ndarray):
        if form_of(value.dtype, value.shape, value.strides) is not None:
            return False
        return value.dtype.name in _BY_NUMPY_NAME and value.ndim <= MAX_RANK
    if _is_torch(value):
        return bool(value.is_neg())
    if isinstance(value, _LITERALS) or offers(value, "__dlpack__") or home_of(value):
        return False
    try:
        return needs_copy(np.asarray(value))
    except Exception:
        return False


def exporter(value: object) -> Callable[[Memory], object]:
    """The function that presents a result, lying in a run of bytes, in the library of `value`."""
    if isinstance(value, np.ndarray):
        return _to_numpy
    if isinstance(value, Tensor):
        return wrap
    if _is_torch(value):
        return _to_torch
    if not offers(value, "__dlpack__"):
        return _to_numpy
    try:
        return partial(_to_library, value.__array_namespace__().from_dlpack)  # type: ignore[attr-defined]
    except Exception:
        return wrap


def bytes_of(buffer: Any, argument: str) -> Array:
    """The bytes of a contiguous array or buffer, in place and in the order of their addresses."""
    if home_of(buffer) is not None:
        raise dlpack.on_a_device(argument)
    if isinstance(buffer, Tensor) and not is_sparse(buffer):
        layout = buffer._memory.layout
        if layout.span()[0] == 0:
            return flattened(buffer._memory).array
    if isinstance(buffer, np.ndarray):
        array = np.asarray(buffer)
        element = _BY_NUMPY_NAME.get(array.dtype.name)
        if array.dtype.hasobject or not array.dtype.isnative or (element and element.unpacked):
            raise InvalidArgument(
                f"{argument} has the type {array.dtype}, whose bytes are not what a description "
                "means by them. Use asarray(array), which converts it."
            )
        if array.flags.c_contiguous or array.flags.f_contiguous:
            return borrow(address_of(array), array.nbytes, array, array.flags.writeable)
    elif not offers(buffer, "__dlpack__"):
        try:
            view = memoryview(buffer)
            if view.format == "O":
                raise TypeError("These bytes are references to Python objects.")
            return np.frombuffer(view, BYTE)
        except Exception:
            raise InvalidArgument(
                f"{argument} is {shown(buffer)}: it must be a contiguous array or buffer, "
                "which is used in place. To copy values into a tensor, use asarray or reorder."
            ) from None
    memory = ingest(buffer, argument)
    if needs_copy(buffer) or not is_contiguous(memory.dtype, memory.layout):
        raise InvalidArgument(
            f"{argument} is not one run of whole bytes, as a buffer must be. Pass the array that "
            "it is a view of, or use asarray(array), which keeps any strides."
        )
    return flattened(memory).array


def is_contiguous(dtype: DType, layout: Layout) -> bool:
    if layout.is_empty:
        return True
    if layout.span()[0] * dtype.storage_bits % 8:
        return False
    factors = []
    for each in simplified(layout).dimensions:
        count, rest = divmod(each.size + each.padding, each.block_size)
        if rest or each.start:
            return False
        factors += [(count, each.stride), *each.blocks]
    covered = 1
    for step, extent in sorted([(abs(stride), extent) for extent, stride in factors if extent > 1]):
        if step != covered:
            return False
        covered *= extent
    return True


@lru_cache(maxsize=1024)
def form_of(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[DType, Layout] | None:
    """The type and layout of a NumPy array; None if kernels cannot read it where it lies."""
    element = _BY_NUMPY_NAME.get(dtype.name)
    if element is None or not dtype.isnative or len(shape) > MAX_RANK:
        return None
    itemsize = dtype.itemsize
    if 0 in shape:
        return element, Layout.row_major(shape)
    if any(size > 1 and stride % itemsize for size, stride in zip(shape, strides, strict=True)):
        return None
    return element, Layout.strided(shape, [stride // itemsize for stride in strides])


def _native_copy(array: Array, argument: str) -> Array:
    if array.dtype.name not in _BY_NUMPY_NAME:
        raise unknown_type(argument, array.dtype)
    if array.ndim > MAX_RANK:
        raise InvalidArgument(
            f"{argument} has {array.ndim} axes: a tensor has at most {MAX_RANK}. Merge some."
        )
    if argument == "out" and array.size:
        _refuse_overlap(array)
    try:
        system.check_fits(array.nbytes)
        copy = array.astype(_BY_NUMPY_NAME[array.dtype.name].numpy)
    except MemoryError:
        raise _too_large(argument) from None
    copy.flags.writeable = array.flags.writeable
    return copy


def _refuse_overlap(out: Array) -> None:
    """Its copy, which is all that a kernel sees, has a place for every element."""
    in_bytes = Layout.strided((*out.shape, out.itemsize), (*out.strides, 1))
    if overlaps_itself(in_bytes):
        raise InvalidArgument(
            f"out has strides of {out.strides} bytes for shape {out.shape}, so its elements "
            "overlap. Each needs a place of its own: pass a dense array."
        )


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _convert(value: Any, argument: str, private: bool) -> Array | Memory:
    """Whatever is neither a plain NumPy array nor exactly a `Tensor`."""
    if _is_torch(value):
        return _from_torch(value, argument)
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and value.dtype.names is None and masked.is_masked(value):
            raise InvalidArgument(
                f"{argument} has masked elements, which a kernel would read like any others. "
                f"Say what they stand for with {argument}.filled(value)."
            )
        return np.asarray(value)
    is_copy = isinstance(value, _LITERALS)
    # NumPy would never finish with a list that contains itself twice.
    if is_copy and _depth(value) > MAX_RANK:
        raise _not_an_array(value, argument, f" The greatest depth is {MAX_RANK}.")
    if not is_copy:
        _refuse_other_things(value, argument)
        if home_of(value) is not None:
            raise dlpack.on_a_device(argument)
        if isinstance(value, Tensor):
            return value._memory
        if offers(value, "__dlpack__"):
            try:
                return dlpack.import_memory(value, argument)
            except InvalidArgument:
                # Producers refuse some of their own types, and may still offer them to NumPy.
                if not offers(value, "__array__"):
                    raise
                is_copy = True
    try:
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except MemoryError:
        raise _too_large(argument) from None
    except Exception as error:
        raise _not_an_array(value, argument, f" NumPy says: {reason(error)}") from error
    if array.dtype.kind in "OUS":
        raise _not_an_array(value, argument)
    if argument == "out" and not is_copy:
        # What gives other memory when asked again has given a copy, as a range or a file does.
        is_copy = not _lasts(value, array)
    if is_copy and not private:
        array = array.view()
        array.setflags(write=False)
    return array


def _lasts(value: object, array: Array) -> bool:
    try:
        return not array.size or address_of(np.asarray(value)) == address_of(array)
    except Exception:
        return False


def _refuse_other_things(value: object, argument: str) -> None:
    if isinstance(value, Desc):
        raise InvalidArgument(
            f"{argument} is {value!r}, which has no values. Pass an array or a Tensor; "
            "descriptions are for the classes, such as Matmul."
        )
    if isinstance(value, type):
        raise _not_an_array(value, argument)
    if is_sparse(value):
        raise not_dense(value, argument)
    if hasattr(type(value), "__cuda_array_interface__") and not offers(value, "__dlpack__"):
        raise dlpack.on_a_device(argument)


def _from_torch(tensor: Any, argument: str) -> Array:
    # `numpy` is three times as fast as DLPack, and it pins the storage, so that a later
    # `resize_` raises an error instead of freeing memory that a bound call still reads.
    if not tensor.is_cpu:
        if tensor.is_meta:
            raise InvalidArgument(f"{argument} is a meta tensor, without values. Pass a real one.")
        raise dlpack.on_a_device(argument)
    try:
        carried = _torch_carriers().get(tensor.dtype)
        if carried is None:
            return tensor.numpy(force=True)  # type: ignore[no-any-return]
        carrier, dtype = carried
        integers = (tensor.resolve_neg() if tensor.is_neg() else tensor).view(carrier)
        return integers.numpy(force=True).view(dtype.numpy)  # type: ignore[no-any-return]
    except Exception as error:
        if is_sparse(tensor):
            raise not_dense(tensor, argument) from None
        if str(tensor.dtype).removeprefix("torch.") not in _BY_NUMPY_NAME:
            raise unknown_type(argument, tensor.dtype) from None
        raise InvalidArgument(
            f"{argument} is a PyTorch tensor that would not share its memory ({error}). "
            "Pass an ordinary dense tensor."
        ) from error


@lru_cache(maxsize=1)
def _torch_carriers() -> dict[object, tuple[object, DType]]:
    torch = sys.modules["torch"]
    return {
        getattr(torch, dtype.numpy_name): (getattr(torch, carrier), dtype)
        for dtype, carrier in _CARRIERS.items()
        if hasattr(torch, dtype.numpy_name)
    }


def _to_numpy(memory: Memory) -> object:
    view = view_of(memory)
    return wrap(memory) if view is None else view


def _to_torch(memory: Memory) -> object:
    torch, view = sys.modules["torch"], view_of(memory)
    if view is not None:
        carrier = _CARRIERS.get(memory.dtype)
        try:
            if carrier is None:
                return torch.from_numpy(view)
            dtype = getattr(torch, memory.dtype.numpy_name)
            return torch.from_numpy(view.view(carrier)).view(dtype)
        except (AttributeError, TypeError, ValueError):
            pass  # A type that this PyTorch lacks, or a negative stride.
    return wrap(memory)


def _to_library(from_dlpack: Callable[[object], object], memory: Memory) -> object:
    tensor = wrap(memory)
    if memory.layout.is_blocked or memory.dtype.bits < 8:
        return tensor
    try:
        result = from_dlpack(tensor)
        # Unless told otherwise, JAX narrows 64-bit types without a word.
        return result if ingest(result, "dst").dtype is memory.dtype else tensor
    except Exception:
        return tensor


def _depth(value: object) -> int:
    """How deeply lists are nested, up to one more than the highest rank."""
    depth = 0
    while (entries := plain_list(value)) and depth <= MAX_RANK:
        value, depth = entries[0], depth + 1
    return depth


def unknown_type(argument: str, dtype: object) -> Error:
    return InvalidArgument(
        f"{argument} has the type {dtype}: the element types are {', '.join(DTYPES)}. "
        "Convert it to one of them."
    )


def _not_an_array(value: object, argument: str, detail: str = "") -> Error:
    if type(value).__name__ == "Record" and type(value).__module__ == "primforge":
        return InvalidArgument(
            f"{argument} is a pf.Record, which holds several results: it must be one tensor. Pass "
            "its .dst, and any .scale and .zero_point as keywords, such as weights_scale."
        )
    return InvalidArgument(
        f"{argument} is {shown(value)}: it must be an array, a Tensor, a number of at "
        f"most 64 bits, or lists of such numbers that are equally long at each depth.{detail}"
    )


def _too_large(argument: str) -> Error:
    return OutOfMemory(f"{argument} must be copied, and there is no memory for that. Split it.")


def _describe_array(array: object) -> Desc:
    if isinstance(array, Tensor):
        return array.desc
    if is_sparse(array):
        return matrix_of(array, "array").describe()
    if (home := home_of(array)) is not None:
        from primforge.api.device_tensor import memory_on  # That module imports this one.

        return describe(*memory_on(array, "array", home)[:2])
    dtype, layout, _ = ingest(array, "array")
    return describe(dtype, layout)


ARRAY_DESCRIBERS.append(_describe_array)
