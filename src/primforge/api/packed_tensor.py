"""The `Tensor` of packed sparse weights, and the way into and out of that form.

A kernel converts the weights and lays them out in cells. What is left for NumPy is what it does for
any sparse matrix: listing the places of the values, and copying those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from primforge.api.dispatch import Record, call, name_the_operation
from primforge.api.dlpack import NotExportable
from primforge.api.encoded_tensor import EncodedTensor
from primforge.api.engines import Engine, engine_of
from primforge.api.interchange import bytes_of
from primforge.api.memory import Array, allocate
from primforge.api.operations import OPERATIONS
from primforge.api.placement import home_of
from primforge.api.tensor import Tensor, asarray
from primforge.core.description import Desc, describe_arranged, element_type, not_for_packed
from primforge.core.encoded_descriptions import PackedDesc, packing_of
from primforge.core.errors import Error, InvalidArgument
from primforge.core.foreign import plain_list
from primforge.core.layout import Arrangement
from primforge.core.packing import CELL, CELL_COLUMNS, CELL_DEPTH, SEGMENT_CELLS

_WORD = np.dtype("<u8")
_CELLS_AT_ONCE = 1 << 16


class PackedTensor(EncodedTensor):
    """What `Tensor` makes of a packed description. No contents make a kernel leave its buffer."""

    __slots__ = ()

    _desc: PackedDesc

    def __init__(
        self, desc: PackedDesc, buffer: object = None, *, engine: str | Engine | None = None
    ) -> None:
        if desc.nnz is None:
            raise InvalidArgument(
                f"desc is {desc!r}: memory needs a size. Give nnz, or let "
                "pf.reorder(weights, layout=desc) count it."
            )
        parts = plain_list(buffer)
        stored = Tensor(
            desc.buffers[0], parts[0] if parts and len(parts) == 1 else buffer, engine=engine
        )
        placed = getattr(stored, "_placed", None)
        if placed and (placed.array.block.base + placed.array.address) % _WORD.itemsize:
            raise InvalidArgument(
                "buffer does not start at a multiple of 8 bytes, which a device needs for packed "
                "weights. Pass an aligned one."
            )
        self._desc, self._buffers = desc, (stored,)

    @property
    def desc(self) -> PackedDesc:
        return self._desc

    @property
    def _memory(self) -> NoReturn:  # type: ignore[override]
        raise not_for_packed(self._desc)

    _placed = _memory

    def numpy(self) -> Array:
        """All the elements, in a new array."""
        return np.array(expanded(self).numpy(), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is not None and not copy:
            raise InvalidArgument(
                f"copy is False, and NumPy cannot view {self.desc!r}. Allow a copy."
            )
        return expanded(self).__array__(dtype, True)

    def __dlpack__(self, **options: object) -> object:
        raise NotExportable(f"DLPack cannot express {self.desc!r}. Export its numpy().")


def _in_cells(desc: PackedDesc) -> tuple[Tensor, Array]:
    """Zeros on the host, in the order of the packed form, and their bytes with a row a cell."""
    *batch, depth, columns = range(len(desc.shape))
    cells = Arrangement((*batch, columns, depth), ((columns, CELL_COLUMNS), (depth, CELL_DEPTH)))
    tensor = Tensor(describe_arranged(element_type(desc), desc.shape, cells))
    return tensor, tensor._memory.array.reshape(-1, CELL)


def expanded(packed: PackedTensor) -> Tensor:
    """A dense tensor on the host."""
    (tensor, cells), packing = _in_cells(packed.desc), packing_of(packed.desc)
    stored = bytes_of(asarray(packed.buffers[0], "cpu"), "the tensor")
    masks = stored[packing.masks_offset : packing.values_offset]
    is_set = np.unpackbits(masks, bitorder="little").view(bool)
    if (count := np.count_nonzero(is_set)) > packing.capacity:
        raise InvalidArgument(
            f"The buffer of {packed.desc!r} lists {count:,} values, so it does not hold such "
            "weights. Fill it with pf.reorder(weights, out=tensor)."
        )
    cells.reshape(-1)[is_set] = stored[packing.values_offset :][:count]
    return tensor


def _packed(cells: Array, desc: PackedDesc) -> PackedTensor:
    count = int(np.count_nonzero(cells))
    if desc.nnz is None:
        desc = PackedDesc(desc.shape, desc.dtype, count)  # type: ignore[arg-type]
    packing = packing_of(desc)
    if count > packing.capacity:
        raise InvalidArgument(
            f"src has {count:,} elements that are not 0, and {desc!r} has no room for so many. "
            "Give a larger nnz, or None to have them counted."
        )
    stored = allocate(packing.nbytes, zeroed=True)
    masks = stored[packing.masks_offset : packing.values_offset].reshape(-1, CELL // 8)
    starts, taken = np.empty(len(cells), _WORD), 0
    for first in range(0, len(cells), _CELLS_AT_ONCE):
        some = slice(first, first + _CELLS_AT_ONCE)
        is_set = cells[some].astype(bool)
        masks[some] = np.packbits(is_set, axis=1, bitorder="little")
        (places,) = np.nonzero(is_set.reshape(-1))
        starts[some] = taken + np.searchsorted(places, np.arange(0, is_set.size, CELL))
        stored[packing.values_offset + taken :][: places.size] = cells[some].reshape(-1)[places]
        taken += places.size
    by_strip = starts.reshape(packing.matrices * packing.strips, packing.cells)
    stored[: packing.masks_offset].view(_WORD)[:] = by_strip[:, ::SEGMENT_CELLS].reshape(-1)
    return PackedTensor(desc, stored)


def packing_reorder(src: object, options: Mapping[str, Any]) -> Any:
    """`reorder`, of which the source or the result is packed."""
    operation, home, options = OPERATIONS["reorder"], home_of(src), dict(options)
    try:
        if isinstance(src, PackedTensor):
            src = asarray(expanded(src), src.engine)
        out, layout = options.get("out"), options.get("layout")
        desc = out.desc if isinstance(out, PackedTensor) else layout
        if not isinstance(desc, PackedDesc):
            return call(operation, (), {"src": src}, options)
        if out is not None and not isinstance(out, PackedTensor):
            raise InvalidArgument(
                f"layout is {desc!r} and out is not packed: out has a layout of its own. Give one."
            )
        dense, cells = _in_cells(desc)
        if out is not None and options.get("post_ops"):
            dense = expanded(out)  # A sum reads what it held.
            cells = dense._memory.array.reshape(-1, CELL)
        shape = Desc.of(src).shape
        if shape != desc.shape:
            raise InvalidArgument(
                f"src is {shape} and the result is to be {desc!r}: the shapes must be equal. "
                "Packed weights are (..., K, N), so transpose those that are (out, in)."
            )
        result = call(operation, (), {"src": src}, {**options, "layout": None, "out": dense})
        packed = _packed(cells, desc)
        if out is None:
            out = packed._moved(engine_of(home))
        else:
            call(operation, (), {"src": packed.buffers[0]}, {"out": out.buffers[0]})
    except Error as error:
        name_the_operation(error, operation)
    return Record(**vars(result) | {"dst": out}) if isinstance(result, Record) else out
