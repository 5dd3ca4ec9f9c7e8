"""Products with a sparse side, as calls of a dense operation on checked indices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from primforge.api.dispatch import call, name_the_operation
from primforge.api.engines import CPU, Engine, engine_of
from primforge.api.memory import Array
from primforge.api.operations import OPERATIONS
from primforge.api.placement import choose_device
from primforge.api.sparse_indices import Compressed, compressed, expanded, index_type
from primforge.api.sparse_interchange import Matrix, is_sparse, matrix_of, not_dense
from primforge.api.tensor import asarray
from primforge.core import system
from primforge.core.description import Desc
from primforge.core.errors import Error, OutOfMemory
from primforge.ops.sparse_matmul import LONGEST_SEGMENT, SparseOperation

_BYTES_PER_ROW = 16
"""At the least: a pointer, and the first entry, the stop and the number of a segment."""


def sparse_operation(name: str) -> SparseOperation:
    operation = OPERATIONS[f"sparse_{name}"]
    assert isinstance(operation, SparseOperation)
    return operation


def sparse_side(tensors: Mapping[str, Any]) -> str:
    if not is_sparse(tensors["src"]):
        return "weights"
    if is_sparse(tensors["weights"]) and not isinstance(tensors["weights"], Desc):
        raise not_dense(tensors["weights"], "weights")
    return "src"


def dense_first(tensors: Mapping[str, Any], side: str) -> dict[str, Any]:
    """The result is of the library of the first tensor, so the sparse one goes last."""
    return {**{name: each for name, each in tensors.items() if name != side}, side: tensors[side]}


def running_engine(engine: object, stream: object, tensors: Iterable[object]) -> Engine:
    """Where a call will run, and so where its indices must lie."""
    return engine_of(choose_device(engine, stream, tensors))


def _segments(pointers: Array) -> dict[str, Array]:
    """Each row that is too long for one segment is cut into equal parts."""
    rows = np.arange(pointers.size - 1, dtype=index_type(pointers.size))
    whole, lengths = np.stack([pointers[:-1], pointers[1:], rows]), np.diff(pointers)
    (long,) = np.nonzero(lengths > LONGEST_SEGMENT)
    if not long.size:
        return {"whole": whole, "parts": whole[:, :0], "joins": whole[:, :0]}
    counts = -(-lengths[long].astype(np.int64) // LONGEST_SEGMENT)
    stops = np.cumsum(counts)
    owners, numbers = np.repeat(long, counts), np.arange(stops[-1])
    numbers -= np.repeat(stops - counts, counts)
    size, rest = np.divmod(lengths[owners], np.repeat(counts, counts))
    edges = [pointers[owners] + n * size + np.minimum(n, rest) for n in (numbers, numbers + 1)]
    return {
        "whole": whole[:, lengths <= LONGEST_SEGMENT],
        "parts": np.stack([*edges, owners]).astype(whole.dtype),
        "joins": np.stack([stops - counts, stops, long]).astype(whole.dtype),
    }


def _in_words(indices: Array) -> Array:
    return np.ascontiguousarray(indices)[..., None].view(np.int32)


def index_tensors(rows: Compressed, shape: tuple[int, int]) -> dict[str, Array]:
    """What ops/sparse_matmul.py takes beside the values. `shape` is the user's."""
    order = np.empty(0, np.int32) if rows.order is None else rows.order
    lists = {"indices": rows.indices, "order": order, **_segments(rows.pointers)}
    tensors = {name: _in_words(each) for name, each in lists.items()}
    return {**tensors, "extent": np.empty((*shape, 0), np.uint8)}


def checked_rows(operation: SparseOperation, side: str, matrix: Matrix) -> Compressed:
    """The indices by the axis that the result keeps."""
    Desc(matrix.shape, "u8")  # It refuses a shape whose size overflows.
    try:
        kept = operation.axes(side, 2).sparse_rows
        system.check_fits(_BYTES_PER_ROW * matrix.shape[kept] + 4 * matrix.nnz)
        return matrix.checked(side, transposed=kept == 1)
    except MemoryError:
        raise OutOfMemory(
            f"{side} has shape {matrix.shape} and {matrix.nnz:,} entries, and there is no memory "
            "for a copy of its indices. Split it."
        ) from None


def on_engine(tensors: dict[str, Array], engine: Engine) -> Mapping[str, object]:
    if engine == CPU:
        return tensors  # Arrays are the quickest way in.
    return {name: asarray(each, engine=engine) for name, each in tensors.items()}


def sparse_call(name: str, tensors: dict[str, Any], options: Mapping[str, Any]) -> Any:
    """The function `name`, one of whose sides is sparse."""
    operation = sparse_operation(name)
    try:
        side = sparse_side(tensors)
        matrix = matrix_of(tensors[side], side)
        tensors = dense_first({**tensors, side: matrix.values}, side)
        engine = running_engine(options.get("engine"), options.get("stream"), tensors.values())
        indices = index_tensors(checked_rows(operation, side, matrix), matrix.shape)
        tensors.update(on_engine(indices, engine))
    except Error as error:
        name_the_operation(error, operation)
    return call(operation, (side,), tensors, options)


def densified(matrix: Matrix) -> Array:
    """All the elements, on the host. Entries that share a place are added up."""
    stored = asarray(matrix.values)
    values = stored.numpy()
    try:
        system.check_fits(math.prod(matrix.shape) * values.itemsize)
        dense = np.zeros(matrix.shape, values.dtype)
    except (MemoryError, ValueError):
        raise OutOfMemory(
            f"There is no memory for all the elements of {matrix.shape}. Use the tensor's buffers."
        ) from None
    rows = matrix.checked("the tensor")
    places = expanded(rows.pointers).astype(np.int64) * matrix.shape[1] + rows.indices
    values = values if rows.order is None else values[rows.order]
    distinct, targets = np.unique(places, return_inverse=True)
    if distinct.size < places.size:
        # A matrix with a row for each place and one column, times 1, is the sums that are wanted.
        shape, places = (distinct.size, 1), distinct
        indices = index_tensors(compressed(shape, targets, np.zeros_like(targets)), shape)
        tensors = {"weights": np.ones(1, np.uint8), "src": values, **indices}
        sums = call(sparse_operation("matmul"), ("src",), tensors, {"dtype": stored.desc.dtype})
        values = asarray(sums).numpy()
    dense.reshape(-1)[places] = values
    return dense
