"""`Tensor`: memory with a description, for what no array library can express."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.api import dlpack
from primforge.api.engines import CPU, Engine, device_of
from primforge.api.memory import (
    BYTE,
    Array,
    Memory,
    address_of,
    allocate,
    borrow,
    flattened,
    view_of,
)
from primforge.core.description import Desc, describe, element_type, layout_of, simplified
from primforge.core.dtypes import DType, unpacked
from primforge.core.encoded_descriptions import EncodedDesc, PackedDesc
from primforge.core.errors import InvalidArgument, Unsupported, unpickling
from primforge.core.foreign import shown
from primforge.core.layout import Layout
from primforge.core.sparse_description import SparseDesc

_PICKLE_VERSION = 1


class Tensor:
    """Memory with a description.

    Without `buffer` the memory is new and zero. Otherwise the tensor lies, without a copy, over
    the bytes of any contiguous array or buffer, whatever type and shape that has itself.
    """

    __module__ = "primforge"
    __slots__ = ("__weakref__", "_desc", "_memory")

    _desc: Desc | None
    # Its array is always a run of bytes, and the one from which the description counts.
    _memory: Memory

    def __new__(
        cls,
        desc: object = None,
        buffer: object = None,
        *_: object,
        engine: object = None,
        **__: object,
    ) -> Tensor:
        if cls is Tensor and isinstance(desc, SparseDesc):
            from primforge.api.sparse_tensor import SparseTensor  # That module imports this one.

            return object.__new__(SparseTensor)
        if cls is Tensor and isinstance(desc, EncodedDesc):
            from primforge.api.grouped_tensor import GroupedTensor  # So do these.
            from primforge.api.packed_tensor import PackedTensor

            return object.__new__(PackedTensor if isinstance(desc, PackedDesc) else GroupedTensor)
        if cls is Tensor and (engine is not None or buffer is not None):
            from primforge.api.placement import choose_device

            if choose_device(engine, None, [buffer]) is not None:
                from primforge.api.device_tensor import DeviceTensor

                return object.__new__(DeviceTensor)
        return object.__new__(cls)

    def __init__(
        self, desc: Desc, buffer: object = None, *, engine: str | Engine | None = None
    ) -> None:
        nbytes = size_of(desc)
        if buffer is None:
            array = allocate(nbytes, zeroed=True)
        else:
            from primforge.api.interchange import bytes_of  # That module imports this one.

            array = bytes_of(buffer, "buffer")
            check_buffer_size(array.size, desc)
        self._desc = desc
        self._memory = Memory(element_type(desc), layout_of(desc), array[:nbytes])

    @staticmethod
    def from_pointer(
        desc: Desc,
        address: int,
        nbytes: int,
        *,
        engine: str | Engine | None = None,
        owner: object = None,
    ) -> Tensor:
        """A tensor over the buffer of `nbytes` at `address`, which keeps `owner` alive.

        Nothing can check that the memory exists: a wrong address may crash the process.
        """
        if isinstance(desc, Desc) and (encoding := getattr(desc, "encoding", None)):
            if encoding != "packed":
                raise InvalidArgument(
                    f"desc is {desc!r}, which needs several buffers. Make a dense tensor of each "
                    "with from_pointer, and pass those to Tensor(desc, buffers)."
                )
            raw = Desc((size_of(desc),), "u8")
            return Tensor(
                desc, Tensor.from_pointer(raw, address, nbytes, engine=engine, owner=owner)
            )
        needed = size_of(desc)
        address, nbytes = _unsigned(address, "address"), _unsigned(nbytes, "nbytes")
        if nbytes < needed:
            raise InvalidArgument(
                f"nbytes is {nbytes:,}, and {desc!r} needs {needed:,}. "
                "Pass a buffer of at least desc.nbytes."
            )
        if needed and not address:
            raise InvalidArgument("address is 0: it must be that of the buffer's first byte.")
        if (device := device_of(engine)) is not None:
            from primforge.api.device_tensor import over_pointer

            return over_pointer(desc, address, owner, device)
        return Tensor(desc, borrow(address, needed, owner, True))

    @property
    def desc(self) -> Desc:
        """The shape, element type and layout."""
        if self._desc is None:
            self._desc = describe(self._memory.dtype, self._memory.layout)
        return self._desc

    @property
    def engine(self) -> Engine:
        """The device that holds the memory."""
        return CPU

    @property
    def data_ptr(self) -> int:
        """The address of the element whose indices are all 0, or of the byte that holds it."""
        dtype, layout, array = self._memory
        first = layout.offset + sum(each.offset_of(0) for each in layout.dimensions)
        return address_of(array) + (0 if layout.is_empty else first * dtype.storage_bits // 8)

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Tensor:
        """The box of this shape that starts at `offsets`. It shares this tensor's memory."""
        desc = self.desc.subtensor(shape, offsets)
        return wrap(self._memory._replace(layout=layout_of(desc)))

    def numpy(self) -> Array:
        """The logical values: a view where NumPy can express the layout and type, else a copy."""
        view = view_of(_plainest(self._memory))
        return self._values() if view is None else view

    def _values(self) -> Array:
        """A row-major copy."""
        dtype, layout, _ = self._memory
        values = view_of(_fresh(unpacked(dtype), layout.shape))
        assert values is not None
        if (view := view_of(_plainest(self._memory))) is not None:
            values[...] = view
        elif values.size:
            _reorder(self, values)
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        view = view_of(_plainest(self._memory))
        try:
            wanted = self._memory.dtype.numpy if dtype is None else np.dtype(dtype)
        except Exception:
            raise InvalidArgument(f"dtype is {shown(dtype)}: it must be a NumPy type.") from None
        if view is not None and view.dtype == wanted and not copy:
            return view
        if copy is not None and not copy:
            raise InvalidArgument(
                f"copy is False, and NumPy cannot view {self.desc!r} as {wanted}. Allow a copy."
            )
        return self._values().astype(wanted, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if stream is not None and not (type(stream) is int and stream == -1):
            raise dlpack.NotExportable(f"stream is {shown(stream)}: on the CPU it must be None.")
        if dl_device is not None and pair_of(dl_device, "dl_device") != dlpack.CPU_DEVICE:
            raise dlpack.NotExportable(
                f"dl_device is {shown(dl_device)}: the tensor is on the CPU, {dlpack.CPU_DEVICE}. "
                "Take it there, and then move it."
            )
        versioned = max_version is not None and pair_of(max_version, "max_version")[0] >= 1
        memory = _plainest(self._memory)
        if copy is None:
            # PyTorch aborts the process on a negative stride, so those go only on request.
            copy = any(each.stride < 0 for each in memory.layout.dimensions) or None
        if not copy and dlpack.can_export(memory):
            return dlpack.export_capsule(memory, versioned, is_copy=False)
        if copy is not None and not copy:
            raise dlpack.NotExportable(
                f"copy is False, and DLPack cannot express {self.desc!r}. Allow a copy, or "
                "reorder the tensor to a layout without blocks."
            )
        if memory.dtype.storage_bits < 8:
            copied = Tensor(Desc(self.desc.shape, memory.dtype))
            _reorder(self, copied)
        else:
            copied = asarray(self._values())
        return dlpack.export_capsule(copied._memory, versioned, is_copy=True)

    def __repr__(self) -> str:
        return f"Tensor({self.desc!r}, engine={str(self.engine)!r})"

    def __getstate__(self) -> tuple[object, ...]:
        # What lies before a subtensor is its parent's business, and is not stored.
        contents = flattened(self._memory).array.tobytes()
        return _PICKLE_VERSION, self.desc, str(self.engine), contents

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with unpickling("Tensor"):
            if state[0] != _PICKLE_VERSION:
                raise Unsupported(
                    "This Tensor was pickled by a later primforge. Upgrade to open it."
                )
            _, desc, engine, contents = state
            nbytes, (low, _) = size_of(desc), layout_of(desc).span()
            needed = nbytes - low * element_type(desc).storage_bits // 8
            if type(contents) is not bytes or len(contents) != needed:
                raise ValueError(f"its contents are not the {needed:,} bytes of {desc!r}")
            Tensor.__init__(self, desc, engine=engine)
            flattened(self._memory).array[:] = np.frombuffer(contents, BYTE)


def asarray(x: object, engine: str | Engine | None = None) -> Tensor:
    """Any array as a `Tensor`, sharing its memory unless `engine` moves it.

    An ml_dtypes array of a 4-bit type is copied, two elements to a byte.
    """
    from primforge.api.interchange import ingest, is_sparse  # That module imports this one.
    from primforge.api.placement import choose_device, home_of

    if is_sparse(x):
        from primforge.api.sparse_tensor import as_sparse_tensor

        return as_sparse_tensor(x, engine)
    if isinstance(x, Tensor) and isinstance(x._desc, EncodedDesc):
        return x._moved(engine)  # type: ignore[attr-defined,no-any-return]
    home, device = home_of(x), choose_device(engine, None, [x])
    if home is not None or device is not None:
        from primforge.api.device_tensor import moved

        return moved(x, home, device)
    if isinstance(x, Tensor):
        return x
    memory = ingest(x, "x", private=True)
    if not memory.dtype.unpacked:
        return wrap(flattened(memory))
    tensor = Tensor(Desc(memory.layout.shape, memory.dtype))
    _reorder(x, tensor)
    return tensor


def wrap(memory: Memory) -> Tensor:
    """A tensor, unchecked, over memory whose `array` is a run of bytes that holds every element."""
    tensor = object.__new__(Tensor)
    tensor._desc, tensor._memory = None, memory
    return tensor


def _reorder(source: object, out: object) -> None:
    from primforge.api.functions import reorder  # That module imports this one.

    reorder(source, out=out)


def _fresh(dtype: DType, shape: tuple[int, ...]) -> Memory:
    layout = Layout.row_major(shape)
    return Memory(dtype, layout, allocate(dtype.bytes_for(layout.span()[1])))


def _plainest(memory: Memory) -> Memory:
    """Without padding, and without the blocks that are strides in disguise."""
    dtype, layout, array = memory
    if not layout.is_blocked:
        return memory
    if layout.is_empty:
        return Memory(dtype, Layout.row_major(layout.shape), array)
    dimensions = tuple([dimension._replace(padding=0) for dimension in layout.dimensions])
    return Memory(dtype, simplified(Layout(dimensions, layout.offset)), array)


def size_of(desc: object) -> int:
    if not isinstance(desc, Desc):
        raise InvalidArgument(
            f"desc is a {type(desc).__name__}: it must be a Desc, as in "
            "Tensor(Desc((2, 3), 'f32')). To wrap an array, use asarray(array)."
        )
    nbytes = desc.nbytes
    if nbytes is None:
        raise InvalidArgument(
            f"desc is {desc!r}: memory needs fixed sizes and a layout. Give every size, and in "
            "place of 'any' use the description that a primitive chose, prim.desc(name)."
        )
    return nbytes


def check_buffer_size(nbytes: int, desc: Desc) -> None:
    if nbytes < size_of(desc):
        raise InvalidArgument(
            f"buffer has {nbytes:,} bytes, and {desc!r} needs {desc.nbytes:,}. "
            "Pass one of at least desc.nbytes, or none to have it allocated."
        )


def _unsigned(given: Any, argument: str) -> int:
    try:
        if 0 <= (value := operator.index(given)) < 1 << 64:
            return value
    except Exception:
        pass
    raise InvalidArgument(
        f"{argument} is {shown(given)}: it must be an integer from 0 to 2**64 - 1."
    )


def pair_of(given: Any, argument: str) -> tuple[int, int]:
    try:
        first, second = given
        return operator.index(first), operator.index(second)
    except Exception:
        raise dlpack.NotExportable(
            f"{argument} is {shown(given)}: it must be two integers."
        ) from None
