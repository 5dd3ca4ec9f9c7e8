"""The `Tensor` of packed sparse weights, and the way into and out of that form.

A kernel converts the weights and lays them out in cells. What is left for NumPy is what it does for
any sparse matrix: listing the places of the values, and copying those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from primforge.api.dispatch import Record, call, name_the_operation, not_writeable
from primforge.api.dlpack import NotExportable
from primforge.api.encoded_tensor import EncodedTensor
from primforge.api.engines import CPU, Engine, engine_of
from primforge.api.interchange import bytes_of, ingest
from primforge.api.memory import Array, allocate
from primforge.api.operations import OPERATIONS
from primforge.api.placement import home_of
from primforge.api.request import Step, by_field
from primforge.api.tensor import Tensor, asarray
from primforge.core.description import Desc, describe_arranged, element_type, not_for_packed
from primforge.core.dtypes import parse_dtype
from primforge.core.encoded_descriptions import PackedDesc, packing_of
from primforge.core.errors import Error, InvalidArgument
from primforge.core.foreign import plain_list
from primforge.core.layout import Arrangement
from primforge.core.packing import CELL, CELL_COLUMNS, CELL_DEPTH, SEGMENT_CELLS, Packing

_WORD = np.dtype("<u8")
_CELLS_AT_ONCE = 1 << 16


class PackedTensor(EncodedTensor):
    """What `Tensor` makes of a packed description. No contents make a kernel leave its buffer."""

    __slots__ = ("_is_checked",)

    _desc: PackedDesc
    _is_checked: bool
    """A caller's buffer may be filled after its tensor is made, so its first use checks it."""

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
        self._desc, self._buffers, self._is_checked = desc, (stored,), buffer is None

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

    def _moved(self, engine: str | Engine | None) -> Tensor:
        moved = super()._moved(engine)
        assert isinstance(moved, PackedTensor)
        moved._is_checked = self._is_checked
        return moved


def _starts(masks: Array, packing: Packing) -> tuple[Array, int]:
    """How many values come before each segment, and how many there are."""
    counts = np.bitwise_count(masks.view(_WORD))
    if not counts.size:
        return np.empty(0, _WORD), 0
    firsts = np.arange(0, packing.cells, SEGMENT_CELLS)
    sizes = np.add.reduceat(counts.reshape(-1, packing.cells), firsts, 1, _WORD).reshape(-1)
    ends = np.cumsum(sizes)
    return ends - sizes, int(ends[-1])


def checked_contents(packed: PackedTensor, argument: str) -> Array:
    """Its bytes, on the host. Kernels would make wrong weights of others, and say nothing."""
    packing, stored = packing_of(packed.desc), bytes_of(asarray(packed.buffers[0], CPU), argument)
    starts, count = _starts(stored[packing.masks_offset : packing.values_offset], packing)
    if count > packing.capacity or starts.tobytes() != stored[: packing.masks_offset].tobytes():
        problem = f"lists {count:,} values" if count > packing.capacity else "contradicts itself"
        raise InvalidArgument(
            f"{argument} is {packed.desc!r}, and its buffer {problem}, so it does not hold such "
            "weights. Fill it with pf.reorder(weights, out=tensor)."
        )
    packed._is_checked = True
    return stored


def _in_cells(desc: PackedDesc) -> tuple[Tensor, Array]:
    """Zeros on the host, in the order of the packed form, and their bytes with a row a cell."""
    *batch, depth, columns = range(len(desc.shape))
    cells = Arrangement((*batch, columns, depth), ((columns, CELL_COLUMNS), (depth, CELL_DEPTH)))
    tensor = Tensor(describe_arranged(element_type(desc), desc.shape, cells))
    return tensor, tensor._memory.array.reshape(-1, CELL)


def expanded(packed: PackedTensor, argument: str = "the tensor") -> Tensor:
    """A dense tensor on the host."""
    (tensor, cells), packing = _in_cells(packed.desc), packing_of(packed.desc)
    stored = checked_contents(packed, argument)
    masks = stored[packing.masks_offset : packing.values_offset]
    is_set = np.unpackbits(masks, bitorder="little").view(bool)
    cells.reshape(-1)[is_set] = stored[packing.values_offset :][: np.count_nonzero(is_set)]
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
    taken = 0
    for first in range(0, len(cells), _CELLS_AT_ONCE):
        some = slice(first, first + _CELLS_AT_ONCE)
        is_set = cells[some].astype(bool)
        masks[some] = np.packbits(is_set, axis=1, bitorder="little")
        (places,) = np.nonzero(is_set.reshape(-1))
        stored[packing.values_offset + taken :][: places.size] = cells[some].reshape(-1)[places]
        taken += places.size
    stored[: packing.masks_offset].view(_WORD)[:], _ = _starts(masks.reshape(-1), packing)
    packed = PackedTensor(desc, stored)
    packed._is_checked = True
    return packed


def _check_request(src: object, desc: PackedDesc, out: object, options: Mapping[str, Any]) -> None:
    """`reorder` itself sees a dense `out`, which is not what the caller gave."""
    if out is not None and not isinstance(out, PackedTensor):
        raise InvalidArgument(
            f"layout is {desc!r} and out is not packed: out has a layout of its own. Give one."
        )
    if out is not None and out.engine == CPU and not out.buffers[0]._memory.array.flags.writeable:
        raise not_writeable()
    dtype = by_field(options.get("dtype"), "dtype").get("dst", desc.dtype)
    if (name := parse_dtype(dtype).name) != desc.dtype:
        raise InvalidArgument(
            f"dtype is {name} and the result is to be {desc!r}: the types must be equal. "
            "Correct one of them."
        )
    if out is None:
        # With no `out` to add to, a sum is refused here as it is anywhere.
        steps = plain_list(options.get("post_ops")) or ()
        if any(type(step) is Step and step._post_op.kind == "sum" for step in steps):
            raise InvalidArgument(
                "post_ops has a sum, which adds what out holds, and out is missing. "
                "Pass a packed out, or add an array with pf.post.binary('add', array)."
            )
    shape = (Desc.of(src) if home_of(src) else ingest(src, "src").layout).shape
    if shape != desc.shape:
        raise InvalidArgument(
            f"src is {shape} and the result is to be {desc!r}: the shapes must be equal. "
            "Packed weights are (..., K, N), so transpose those that are (out, in)."
        )


def _pack(src: object, desc: PackedDesc, out: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """What `reorder` returns, and the packed form of its `dst`. `options` have the other fields."""
    is_read = out is not None and options.get("post_ops")  # By a sum.
    dense = expanded(out, "out") if is_read else _in_cells(desc)[0]
    outs = {**options["out"], "dst": dense}
    result = call(OPERATIONS["reorder"], (), {"src": src}, {**options, "out": outs})
    return result, _packed(dense._memory.array.reshape(-1, CELL), desc)


def packing_reorder(src: object, options: Mapping[str, Any]) -> Any:
    """`reorder`, of which the source or the result is packed."""
    operation, home = OPERATIONS["reorder"], home_of(src)
    try:
        outs, layouts = by_field(options.get("out")), by_field(options.get("layout"), "layout")
        if isinstance(src, PackedTensor):
            src = asarray(expanded(src, "src"), src.engine)
            layouts.setdefault("dst", "abx")  # The order of the cells is nobody else's business.
        options, out = {**options, "out": outs, "layout": layouts}, outs.get("dst")
        desc = out.desc if isinstance(out, PackedTensor) else layouts.get("dst")
        if not isinstance(desc, PackedDesc):
            return call(operation, (), {"src": src}, options)
        layouts.pop("dst", None)
        _check_request(src, desc, out, options)
        if others := {field: Desc.of(each) for field, each in outs.items() if field != "dst"}:
            # A lack of room must be found before any of them is written.
            spare = {field: Tensor(Desc(each.shape, each.dtype)) for field, each in others.items()}
            _pack(src, desc, out, {**options, "out": spare})
        result, packed = _pack(src, desc, out, options)
        if out is None:
            out = packed._moved(engine_of(home))
        else:
            call(operation, (), {"src": packed.buffers[0]}, {"out": out.buffers[0]})
            out._is_checked = True
    except Error as error:
        name_the_operation(error, operation)
    return Record(**vars(result) | {"dst": out}) if isinstance(result, Record) else out
