"""SciPy's and PyTorch's sparse matrices as three arrays, with the values left where they lie."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from primforge.api.sparse_indices import (
    Compressed,
    checked_indices,
    checked_pointers,
    compressed,
    expanded,
)
from primforge.api.tensor import Tensor
from primforge.core.description import Desc
from primforge.core.errors import Error, InvalidArgument, Unsupported
from primforge.core.sparse_description import SparseDesc


class Matrix(NamedTuple):
    """A sparse matrix whose indices have not been checked."""

    encoding: str
    shape: tuple[int, int]
    values: Any
    first: Any
    """CSR's indices, or COO's rows."""
    second: Any
    """CSR's pointers, or COO's columns."""
    shares_values: bool = True
    """Whether a later change to the user's matrix shows in `values`."""

    @property
    def nnz(self) -> int:
        values = self.values
        return int((values.desc if isinstance(values, Tensor) else values).shape[0] or 0)

    def describe(self) -> SparseDesc:
        narrow = Desc.of(self.first).dtype == Desc.of(self.second).dtype == "s32"
        dtype = Desc.of(self.values).dtype
        return SparseDesc(self.encoding, self.shape, dtype, self.nnz, "s32" if narrow else "s64")

    def checked(self, argument: str, transposed: bool = False) -> Compressed:
        """A copy of the indices, by row; or by column, as the rows of the transpose."""
        (height, width), count = self.shape, self.nnz
        if self.encoding == "csr":
            pointers = checked_pointers(self.second, argument, height, count)
            columns = checked_indices(self.first, argument, "indices", count, width)
            if not transposed:
                return Compressed(self.shape, pointers, columns)
            rows = expanded(pointers)
        else:
            rows = checked_indices(self.first, argument, "rows", count, height)
            columns = checked_indices(self.second, argument, "columns", count, width)
        if transposed:
            return compressed((width, height), columns, rows)
        return compressed(self.shape, rows, columns)


def is_sparse(value: Any) -> bool:
    """Whether this is a sparse matrix of any library, or the description of one."""
    kind = type(value)
    if kind is np.ndarray or kind is Tensor:
        return False
    torch: Any = sys.modules.get("torch")
    if issubclass(kind, getattr(torch, "Tensor", ())):
        return value.layout is not torch.strided and "sparse" in str(value.layout)
    if isinstance(value, Desc | Tensor):
        return isinstance(value if isinstance(value, Desc) else value.desc, SparseDesc)
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(value))


def not_dense(value: object, argument: str) -> Error:
    """The error for a sparse matrix in a place that takes only dense tensors."""
    method = "to_dense" if hasattr(value, "to_dense") else "toarray"
    return Unsupported(
        f"{argument} is sparse, and only one of src and weights in matmul or inner_product may "
        f"be. Pass {argument}.{'numpy' if isinstance(value, Tensor) else method}()."
    )


def matrix_of(value: Any, argument: str) -> Matrix:
    """The parts of anything that `is_sparse`. Encodings other than CSR become COO."""
    if isinstance(value, Desc):
        raise InvalidArgument(
            f"{argument} is {value!r}, which has no values. Pass a sparse matrix; "
            "descriptions are for the classes, such as Matmul."
        )
    if isinstance(value, Tensor):
        sparse: Any = value
        return Matrix(sparse.desc.encoding, sparse.desc.shape, *sparse.buffers)
    if len(value.shape) != 2:
        raise InvalidArgument(
            f"{argument} is sparse and has shape {tuple(value.shape)}: a sparse matrix has two "
            "axes. Reshape it, or make it dense."
        )
    shape = int(value.shape[0]), int(value.shape[1])
    read = _from_torch if hasattr(value, "layout") else _from_scipy
    matrix = read(value, shape, argument)
    _check_rank(matrix.values, 1, argument)
    return matrix


def _check_rank(values: Any, rank: int, argument: str) -> None:
    if getattr(values, "ndim", None) != rank:
        raise InvalidArgument(
            f"{argument} has values of shape {tuple(np.shape(values))}: they must be an array "
            "with one number for each stored entry. Make both of its axes sparse."
        )


def _from_scipy(value: Any, shape: tuple[int, int], argument: str) -> Matrix:
    if value.format == "coo":
        return Matrix("coo", shape, value.data, value.row, value.col)
    if value.format in ("csr", "csc", "bsr"):
        parts = value.data, value.indices, value.indptr
        return _from_pointers(value.format, shape, argument, *parts)
    listed = value.tocoo()
    return Matrix("coo", shape, listed.data, listed.row, listed.col, shares_values=False)


def _from_torch(value: Any, shape: tuple[int, int], argument: str) -> Matrix:
    value, encoding = value.detach(), str(value.layout).removeprefix("torch.sparse_")
    if encoding == "coo":
        # The public accessors insist on a matrix that is sorted and has no repeats.
        values, coordinates = value._values(), value._indices()
        _check_rank(values, 1, argument)
        return Matrix("coo", shape, values, coordinates[0], coordinates[1])
    if encoding.endswith("r"):
        indices, pointers = value.col_indices(), value.crow_indices()
    else:
        indices, pointers = value.row_indices(), value.ccol_indices()
    return _from_pointers(encoding, shape, argument, value.values(), indices, pointers)


def _from_pointers(
    encoding: str, shape: tuple[int, int], argument: str, values: Any, indices: Any, pointers: Any
) -> Matrix:
    """Any of csr, csc, bsr and bsc: compressed rows or columns, of numbers or of blocks."""
    _check_rank(values, 3 if encoding.startswith("b") else 1, argument)
    if encoding == "csr":
        return Matrix("csr", shape, values, indices, pointers)
    count, *block = values.shape
    height, width = block or (1, 1)
    if not height or not width or shape[0] % height or shape[1] % width:
        raise InvalidArgument(
            f"{argument} has blocks of {height} x {width}: they must divide its shape, {shape}. "
            "Build the matrix again."
        )
    step = 1 if encoding.endswith("r") else -1
    lines, size = (shape[0] // height, shape[1] // width)[::step]
    outer = expanded(checked_pointers(pointers, argument, lines, count))
    rows, columns = (outer, checked_indices(indices, argument, "indices", count, size))[::step]
    if not block:
        return Matrix("coo", shape, values, rows, columns)
    down, across = np.divmod(np.arange(math.prod(block)), width)
    rows = (rows.astype(np.int64)[:, None] * height + down).ravel()
    columns = (columns.astype(np.int64)[:, None] * width + across).ravel()
    in_place = values.flags.c_contiguous if hasattr(values, "flags") else values.is_contiguous()
    return Matrix("coo", shape, values.reshape(-1), rows, columns, in_place)
