"""The description of a sparse matrix, as `Desc.csr` and `Desc.coo` make it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from primforge.core.description import Desc, Shape
from primforge.core.dtypes import S32, S64, parse_dtype
from primforge.core.errors import InvalidArgument

BUFFER_NAMES = {"csr": ("values", "indices", "pointers"), "coo": ("values", "rows", "columns")}


class SparseDesc(Desc):
    """A matrix of which only some entries are stored, in three buffers."""

    __slots__ = ("_encoding", "_index_dtype", "_nnz")

    def __init__(
        self, encoding: str, shape: Sequence[int | None], dtype: object, nnz: Any, index_dtype: Any
    ) -> None:
        super().__init__(shape, dtype)
        if len(self._shape) != 2:
            raise InvalidArgument(
                f"shape is {self._shape}: a sparse matrix has two axes. "
                "Describe a vector as one row or one column."
            )
        self._encoding, self._nnz = encoding, _count(nnz)
        self._index_dtype = parse_dtype(index_dtype, "index_dtype")
        if self._index_dtype not in (S32, S64):
            raise InvalidArgument(
                f"index_dtype is {self._index_dtype.name}: it must be s32 or s64. "
                "Convert the indices to one of those."
            )
        # Without an arrangement, whatever takes this for a dense description finds out.
        self._arrangement = None
        self._identity = (encoding, self._shape, self._dtype, self._nnz, self._index_dtype)

    @property
    def encoding(self) -> str:
        """How the entries are listed: "csr" or "coo"."""
        return self._encoding

    @property
    def nnz(self) -> int | None:
        """The number of stored entries, repeats included; None if it is given at run time."""
        return self._nnz

    @property
    def index_dtype(self) -> str:
        """The type of both buffers of indices: "s32" or "s64"."""
        return self._index_dtype.name

    @property
    def strides(self) -> Shape:
        return (None, None)

    @property
    def nbytes(self) -> int | None:
        """The size of the three buffers together; None with run-time sizes."""
        sizes = [each.nbytes for each in self.buffers]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def buffers(self) -> tuple[Desc, Desc, Desc]:
        """(values, indices, pointers) for CSR, and (values, rows, columns) for COO."""
        rows, last = self._shape[0], self._nnz
        if self._encoding == "csr":
            last = None if rows is None else rows + 1
        entries, index = (self._nnz,), self._index_dtype
        return Desc(entries, self._dtype), Desc(entries, index), Desc((last,), index)

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Desc:
        self._refuse("subtensor")

    def reshape(self, shape: Sequence[int] | int) -> Desc:
        self._refuse("reshape")

    def permute(self, axes: Sequence[int]) -> Desc:
        self._refuse("permute")

    def _refuse(self, method: str) -> NoReturn:
        raise InvalidArgument(
            f"{method}: {self!r} is sparse, so another view of it would need other indices. "
            "Make that matrix with SciPy or PyTorch, and describe it."
        )

    def __repr__(self) -> str:
        count = "" if self._nnz is None else f", nnz={self._nnz}"
        index = "" if self._index_dtype is S32 else f", index_dtype={self.index_dtype!r}"
        return f"Desc.{self._encoding}({self._shape}, {self.dtype!r}{count}{index})"

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle must name only what is public.
        arguments = self._shape, self.dtype, self._nnz, self.index_dtype
        return operator.methodcaller(self._encoding, *arguments), (Desc,)


def _count(nnz: Any) -> int | None:
    try:
        count = None if nnz is None else operator.index(nnz)
        if count is None or (type(nnz) is not bool and 0 <= count < 1 << 60):
            return count
    except Exception:
        pass
    raise InvalidArgument(
        "nnz is not an integer from 0 to 2**60 - 1: it counts the stored entries. "
        "Write None if that is given at run time."
    )
