"""The `Tensor` of a sparse matrix: three dense tensors, on any engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from primforge.api.dlpack import NotExportable
from primforge.api.engines import Engine
from primforge.api.memory import Array
from primforge.api.placement import is_a
from primforge.api.sparse_interchange import matrix_of, not_dense
from primforge.api.sparse_product import densified
from primforge.api.tensor import Tensor, asarray
from primforge.core.description import Desc, element_type
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import offers, plain_list
from primforge.core.sparse_description import BUFFER_NAMES, SparseDesc


class SparseTensor(Tensor):
    """What `Tensor` makes of a sparse description. Its indices are checked each time it is used."""

    __slots__ = ("_buffers", "_sparse_desc")

    def __init__(
        self, desc: SparseDesc, buffer: object = None, *, engine: str | Engine | None = None
    ) -> None:
        names = BUFFER_NAMES[desc.encoding]
        if None in desc.shape or (desc.nnz is None and buffer is None):
            raise InvalidArgument(
                f"desc is {desc!r}: memory needs fixed sizes. Give both, and nnz or a buffer."
            )
        if buffer is None:
            buffers = [Tensor(each, engine=engine) for each in desc.buffers]
        elif (parts := plain_list(buffer)) and len(parts) == 3:
            if desc.nnz is None:
                count = _count_values(parts[0], desc)
                desc = SparseDesc(desc.encoding, desc.shape, desc.dtype, count, desc.index_dtype)
            buffers = [
                _laid_over(*each, engine) for each in zip(desc.buffers, parts, names, strict=True)
            ]
        else:
            raise InvalidArgument(
                f"buffer is a {type(buffer).__name__}: for {desc!r} it must be three arrays, "
                f"({', '.join(names)}). To wrap a SciPy or PyTorch matrix, use asarray(matrix)."
            )
        self._sparse_desc, self._buffers = desc, tuple(buffers)

    @property
    def desc(self) -> SparseDesc:
        return self._sparse_desc

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        """(values, indices, pointers) for CSR, and (values, rows, columns) for COO."""
        return self._buffers

    @property
    def engine(self) -> Engine:
        """The device that holds the values."""
        return self._buffers[0].engine

    @property
    def data_ptr(self) -> int:
        """The address of the first stored value."""
        return self._buffers[0].data_ptr

    @property
    def _memory(self) -> NoReturn:  # type: ignore[override]
        raise not_dense(self, "tensor")

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Tensor:
        raise InvalidArgument(
            f"subtensor: {self.desc!r} is sparse, so a part of it would need other indices. "
            "Cut it with SciPy or PyTorch, or cut its numpy()."
        )

    def numpy(self) -> Array:
        """All the elements, in a new array. Entries that share a place are added up."""
        return densified(matrix_of(self, "the tensor"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is not None and not copy:
            raise InvalidArgument(
                f"copy is False, and NumPy cannot view {self.desc!r}. Allow a copy."
            )
        values = self.numpy()
        return values if dtype is None else asarray(values).__array__(dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._buffers[0].__dlpack_device__()

    def __dlpack__(self, **options: object) -> object:
        raise NotExportable(
            f"DLPack cannot express {self.desc!r}. Export each of its buffers, or its numpy()."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Tensor, (self.desc, self._buffers)


def _typed(buffer: Any, desc: Desc, name: str) -> Tensor | None:
    """The array in `buffer`; None if that is mere bytes, which take any type."""
    if not offers(buffer, "__dlpack__") and not is_a(buffer, "pyopencl.array", "Array"):
        return None
    tensor = asarray(buffer)
    if tensor.desc.dtype == "u8" != desc.dtype:
        return None
    if tensor.desc.dtype != desc.dtype or len(tensor.desc.shape) != 1:
        raise InvalidArgument(
            f"buffer has {name} of type {tensor.desc.dtype} and shape {tensor.desc.shape}: they "
            f"must be one row of {desc.dtype}, or its bytes. Convert them, or correct desc."
        )
    return tensor


def _count_values(buffer: Any, desc: SparseDesc) -> int | None:
    if (tensor := _typed(buffer, desc, "values")) is not None:
        return tensor.desc.shape[0]
    raise InvalidArgument(
        f"buffer has values that are not an array of {desc.dtype}, and desc does not say how "
        "many there are. Pass such an array, or give nnz."
    )


def _laid_over(desc: Desc, buffer: Any, name: str, engine: str | Engine | None) -> Tensor:
    if buffer is None:
        raise InvalidArgument(f"buffer has None for its {name}. Pass all three arrays, or none.")
    tensor = _typed(buffer, desc, name)
    if tensor is None:
        return Tensor(desc, buffer, engine=engine)
    needed, given = desc.shape[0] or 0, tensor.desc.shape[0] or 0
    if given < needed:
        raise InvalidArgument(
            f"buffer has {given:,} {name}, and desc needs {needed:,}. Pass more, or correct desc."
        )
    return asarray(tensor if given == needed else tensor.subtensor((needed,), (0,)), engine)


def as_sparse_tensor(value: object, engine: str | Engine | None) -> Tensor:
    """`asarray` of anything sparse."""
    if isinstance(value, SparseTensor) and (engine is None or Engine(engine) == value.engine):
        return value
    matrix = matrix_of(value, "x")
    desc = matrix.describe()
    indices = [matrix.first, matrix.second]
    for number, each in enumerate(indices):
        if Desc.of(each).dtype != desc.index_dtype and element_type(Desc.of(each)).is_integer:
            indices[number] = asarray(each).numpy().astype(np.int64)
    return SparseTensor(desc, (matrix.values, *indices), engine=engine)
