"""The indices of a sparse matrix, checked and put in order on the host.

Everything here works on private copies, so no other thread can change an index after its check.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from primforge.api.memory import Array
from primforge.api.tensor import asarray
from primforge.core.errors import InvalidArgument


class Compressed(NamedTuple):
    """Checked CSR indices. The columns of a row may come in any order, and may repeat."""

    shape: tuple[int, int]
    pointers: Array
    indices: Array
    order: Array | None = None
    """Where each entry's value lies, unless that is at the entry's own place."""


def index_type(largest: int) -> type[np.signedinteger]:
    return np.int32 if largest < 1 << 31 else np.int64


def _copy(indices: object, argument: str, name: str, count: int) -> Array:
    copy = np.array(indices if type(indices) is np.ndarray else asarray(indices).numpy())
    if copy.dtype.kind not in "iu" or copy.shape != (count,):
        raise InvalidArgument(
            f"{argument} has {name} of shape {copy.shape} and type {copy.dtype}: they must be "
            f"{count:,} integers in a row. Build the matrix again."
        )
    return copy


def checked_indices(indices: object, argument: str, name: str, count: int, size: int) -> Array:
    """A copy of `count` indices into an axis of `size`."""
    copy = _copy(indices, argument, name, count)
    if count and (copy.min() < 0 or int(copy.max()) >= size):
        place = int(np.argmax((copy < 0) | (copy >= size)))
        raise InvalidArgument(
            f"{argument} has {copy[place]} at place {place:,} of its {name}: an index must be 0 "
            f"or more and less than its axis's size, {size:,}. Correct the index, or the shape."
        )
    return copy.astype(index_type(size), copy=False)


def checked_pointers(pointers: object, argument: str, lines: int, entries: int) -> Array:
    """A copy of the pointers that share `entries` among `lines` rows or columns."""
    copy = _copy(pointers, argument, "pointers", lines + 1)
    falls = copy[1:] < copy[:-1]
    if copy[0] != 0 or copy[-1] != entries:
        problem = f"run from {copy[0]} to {copy[-1]}"
    elif falls.any():
        place = int(np.argmax(falls))
        problem = f"fall from {copy[place]} to {copy[place + 1]} at place {place + 1:,}"
    else:
        return copy.astype(index_type(entries), copy=False)
    raise InvalidArgument(
        f"{argument} has pointers that {problem}: they must start at 0, never fall, and end at "
        f"the number of values, {entries:,}. Correct them, or list the entries as COO."
    )


def expanded(pointers: Array) -> Array:
    """The row of each entry."""
    rows = pointers.size - 1
    return np.repeat(np.arange(rows, dtype=index_type(rows)), np.diff(pointers))


def _stable_order(keys: Array, size: int) -> Array:
    """NumPy sorts 16 bits in linear time and anything wider in much more, so go by digits."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, (size - 1).bit_length(), 16):
        order = order[np.argsort((keys >> shift).astype(np.uint16)[order], kind="stable")]
    return order.astype(index_type(keys.size))


def compressed(shape: tuple[int, int], rows: Array, columns: Array) -> Compressed:
    """Checked coordinates by row. Within a row they keep their order, which is that of its sum."""
    order = None
    if (rows[1:] < rows[:-1]).any():
        order = _stable_order(rows, shape[0])
        rows, columns = rows[order], columns[order]
    pointers = np.searchsorted(rows, np.arange(shape[0] + 1, dtype=rows.dtype))
    return Compressed(shape, pointers.astype(index_type(rows.size)), columns, order)
