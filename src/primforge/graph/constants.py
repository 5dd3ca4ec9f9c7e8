"""Values that depend on no input: folded by our kernels when first needed, and kept once.

Only the form that a kernel reads is kept. The steps on the way to it are not, and the pages of a
mapped file that they have read are given back.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from primforge.api.backend import Backend, backend_for
from primforge.api.creation import own_copy
from primforge.api.dispatch import Caller, Record
from primforge.api.functions import reorder
from primforge.api.memory import BYTE, Array, Memory, address_of, allocate, flattened
from primforge.api.request import Request
from primforge.api.tensor import Tensor, wrap
from primforge.core.layout import Arrangement, Layout
from primforge.graph.nodes import Constant, Node, Part, ordered
from primforge.graph.pools import Pools
from primforge.graph.views import View
from primforge.ops.operation import row_major

if TYPE_CHECKING:
    from primforge.api.device_arrays import DeviceMemory
    from primforge.targets.device import Device

_LARGEST_KNOWN_BY_CONTENT = 256
_SMALLEST_USED_IN_PLACE = 1 << 20
"""Bytes. Anything smaller is worth a copy that is aligned."""
_PIECE_BYTES = 8 << 20
_FAULT_REACH = 2 << 20
"""Reading one page of a file maps its neighbours too, within an aligned block of this size."""


class Known:
    """One constant, however many nodes of however many graphs spell it."""

    __slots__ = ("__weakref__", "forms", "source", "token")

    def __init__(self, source: object) -> None:
        self.source = source
        """What its key refers to, which must stay where it is."""
        self.token = object()
        """Stands for it in other keys, lest a long chain be freed by nested calls."""
        self.forms: dict[Hashable, Memory | DeviceMemory] = {}


class Constants:
    """What several compiled graphs share. An entry lives for as long as one of them uses it."""

    def __init__(self, upload: Callable[[Memory, Device], DeviceMemory] | None = None) -> None:
        self.upload = upload
        """Puts a packed constant on a device, if it is not to come from the device's pool."""
        self.known: weakref.WeakValueDictionary[Hashable, Known] = weakref.WeakValueDictionary()
        self.pools = Pools()


def key_of(constant: Constant) -> Hashable:
    dtype, layout, array = constant.memory
    low, high = layout.span()
    if dtype.bytes_for(high - low) > _LARGEST_KNOWN_BY_CONTENT:
        return dtype, layout, address_of(array)
    dtype, layout, array = flattened(constant.memory)
    return dtype, layout, array.tobytes()


def _read_only_map(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def snapshot(memory: Memory) -> Memory:
    """A copy that the caller cannot change, unless the memory is a file mapped to be read."""
    if _read_only_map(memory.array) is not None and not memory.dtype.unpacked:
        return memory
    return own_copy(memory, Arrangement(memory.layout.memory_order()))


def _give_back_pages(memory: Memory) -> None:
    if (mapped := _read_only_map(memory.array)) is None or not hasattr(mmap, "MADV_DONTNEED"):
        return
    run, origin = flattened(memory).array, address_of(np.frombuffer(mapped, BYTE))
    low, high = address_of(run), address_of(run) + run.size
    start = max(low - low % _FAULT_REACH - origin, 0)
    end = min(high + -high % _FAULT_REACH - origin, len(mapped))
    with contextlib.suppress(OSError, ValueError):  # It is only advice.
        mapped.madvise(mmap.MADV_DONTNEED, start, end - start)


def _run(node: Node, values: dict[Node, Any], outs: dict[str, Tensor]) -> dict[str, Memory]:
    caller = Caller(node.request._replace(layouts=()), backend_for(None))
    tensors = [wrap(flattened(values[each][each.field])) for each in node.inputs.values()]
    results = caller.run(tensors, outs)
    fields = vars(results) if isinstance(results, Record) else {"dst": results}
    return {field: each._memory for field, each in fields.items() if each is not None}


def _seen_through(node: Node, step: View, memory: Memory) -> Memory:
    if (layout := step.layout(memory.layout, node.shape)) is None:
        memory = own_copy(memory, row_major(len(memory.layout.shape)))
        layout = step.layout(memory.layout, node.shape)
    assert layout is not None
    return memory._replace(layout=layout)


def evaluate(root: Node, result: Memory | None = None) -> Memory:
    """The values on the host. If the last step computes them, it may be told where to write."""
    values: dict[Node, dict[str, Memory]] = {}
    for node in ordered([root]):
        step = node.step
        if isinstance(step, Constant):
            values[node] = {"dst": step.memory}
        elif isinstance(step, Part):
            values[node] = {"dst": values[node.source][step.field]}
        elif isinstance(step, View):
            values[node] = {
                "dst": _seen_through(node, step, values[node.source][node.source.field])
            }
        else:
            outs = {node.field: wrap(result)} if result and node is root else {}
            values[node] = _run(node, values, outs)
    return values[root][root.field]


def as_array(node: Node) -> Array:
    """For a pattern that must see the numbers."""
    return wrap(flattened(own_copy(evaluate(node), row_major(len(node.shape))))).numpy()


def _pack(source: Memory, result: Memory) -> None:
    """In pieces, so that a mapped file and its copy are never both in memory whole."""
    shape = source.layout.shape
    nbytes = source.dtype.bytes_for(math.prod(shape))
    pieces = [(source, result)]
    if nbytes >= 2 * _PIECE_BYTES:
        axis = next(axis for axis in source.layout.memory_order() if shape[axis] > 1)
        unit, pieces = result.layout.dimensions[axis].block_size, []
        step = -(-shape[axis] * _PIECE_BYTES // (nbytes * unit)) * unit
        for first in range(0, shape[axis], step):
            sizes, corner = list(shape), [0] * len(shape)
            sizes[axis], corner[axis] = min(step, shape[axis] - first), first
            one, other = (each.layout.subtensor(sizes, corner) for each in (source, result))
            pieces.append((source._replace(layout=one), result._replace(layout=other)))
    for piece, place in pieces:
        reorder(wrap(flattened(piece)), out=wrap(place))
        _give_back_pages(piece)


def _on_the_host(node: Node, arrangement: Arrangement | None) -> Memory:
    is_computed = isinstance(node.step, Request)
    if arrangement is None:
        memory = evaluate(node)
        is_large = node.dtype.bytes_for(math.prod(node.shape)) >= _SMALLEST_USED_IN_PLACE
        if is_computed or (is_large and not memory.dtype.unpacked):
            return memory
        return own_copy(memory, Arrangement(memory.layout.memory_order()))
    layout = arrangement.layout(node.shape)
    # No piece owns the padding, so that must start as zero.
    run = allocate(node.dtype.bytes_for(layout.span()[1]), zeroed=True)
    result = Memory(node.dtype, layout, run)
    memory = evaluate(node, result)
    if not is_computed:
        _pack(memory, result)
    return result


def _form(
    node: Node, arrangement: Arrangement | None, backend: Backend, store: Constants
) -> Memory | DeviceMemory:
    form: Memory | DeviceMemory
    if backend.device is None:
        form = _on_the_host(node, arrangement)
    elif store.upload:
        form = store.upload(_on_the_host(node, arrangement), backend.device)
    else:
        from primforge.api.device_tensor import constant_copy  # Most processes never need it.

        memory = evaluate(node)
        chosen = arrangement or Arrangement(memory.layout.memory_order())
        form = constant_copy(memory, chosen, backend.device)
    for each in ordered([node]):
        if isinstance(each.step, Constant):
            _give_back_pages(each.step.memory)
    return form


class Supply:
    """The constants of one compiled graph, as the buffers that its program is given."""

    def __init__(self, store: Constants, backend: Backend) -> None:
        self._store, self._backend = store, backend
        self._known: dict[Node, Known] = {}
        self._names: dict[tuple[Known, Arrangement | None], str] = {}
        self.buffers: dict[str, Memory | DeviceMemory] = {}

    def _identified(self, root: Node) -> Known:
        for node in [] if root in self._known else ordered([root]):
            step = node.step
            if isinstance(step, Constant):
                key = key_of(step)
            else:
                key = step, *[(name, self._known[each].token) for name, each in node.inputs.items()]
            self._known[node] = self._store.known.setdefault(key, Known(step))
        return self._known[root]

    def place(self, node: Node, arrangement: Arrangement | None = None) -> tuple[str, Layout]:
        """Without an arrangement, a view is one of its source's buffer wherever strides allow."""
        views: list[tuple[Node, View]] = []
        while arrangement is None and isinstance(node.step, View):
            views.append((node, node.step))
            node = node.source
        name, layout = self._buffer(node, arrangement)
        for view, step in reversed(views):
            seen = step.layout(layout, view.shape)
            name, layout = self._buffer(view, None) if seen is None else (name, seen)
        return name, layout

    def _buffer(self, node: Node, arrangement: Arrangement | None) -> tuple[str, Layout]:
        known, key = self._identified(node), (self._backend.device, arrangement)
        if key not in known.forms:
            known.forms.setdefault(key, _form(node, arrangement, self._backend, self._store))
        name = self._names.setdefault((known, arrangement), f"constant {len(self._names)}")
        self.buffers[name] = known.forms[key]
        return name, known.forms[key].layout
