"""Weights that are packed for inference, and the watch that is kept on them.

Dynamo passes parameters as arguments, and one graph serves every instance of a module's class. So
each call says which weights it means, and they are compared with what was packed.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from primforge.api.memory import Memory, borrow
from primforge.core.cache import BoundedCache
from primforge.core.layout import Layout
from primforge.graph.constants import Constants
from primforge.torch.forms import TYPES, is_ordinary
from primforge.torch.program import Program
from primforge.torch.spelling import is_view
from primforge.torch.table import name_of

_PACKING = ("mm", "addmm", "bmm", "convolution", "_native_batch_norm_legit_no_training")
_SETS_OF_SIZES = 128
_LARGEST_COMPARED_WHOLE = 16 << 10
_SAMPLES = np.arange(32) * (5**0.5 - 1) / 2 % 1
"""Places in a large weight, as shares of it. No stride meets these in step."""
_WORD = 4
_CALLS_TO_REPAY = 100
"""Packing and planning again cost about what so many calls gain by them."""
_FORGIVEN_CHANGES = 3


def _is_packed_by_a_user(node: Any) -> bool:
    return any(
        _is_packed_by_a_user(user)
        if is_view(user) or name_of(user.target) == "_to_copy"
        else name_of(user.target) in _PACKING
        for user in node.users
    )


def packable(module: Any, lasting: Collection[int]) -> list[int]:
    """The places of the arguments that are worth packing. A GPU reads weights where they lie."""
    return [
        at
        for at, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if at in lasting
        and is_ordinary(traced := node.meta.get("val"))
        and traced.device.type == "cpu"
        and all(type(each) is int for each in (*traced.shape, *traced.stride()))
        and traced.numel()
        and _is_packed_by_a_user(node)
    ]


def _memory_of(tensor: Any) -> Memory:
    """It keeps nothing alive, and is read only in a call that brings a tensor at this address."""
    dtype, layout = TYPES[tensor.dtype], Layout.strided(tuple(tensor.shape), tensor.stride())
    nbytes = dtype.bytes_for(layout.span()[1])
    return Memory(dtype, layout, borrow(tensor.data_ptr(), nbytes, None, writeable=False))


class Packed:
    """The programs that share one set of constant weights, which may be empty."""

    def __init__(self, memories: dict[int, Memory]) -> None:
        self.memories, self.store = memories, Constants()
        self.programs: BoundedCache[Program] = BoundedCache(_SETS_OF_SIZES)


class _Contents:
    """Sees the writes that PyTorch does not count, as through `.data`: all of those to a vector or
    a small matrix, and those that touch most of a large one."""

    def __init__(self, memories: Collection[Memory]) -> None:
        self._whole, starts, spans = [], [], []
        for _, layout, array in memories:
            if len(layout.shape) < 2 or array.size <= _LARGEST_COMPARED_WHOLE:
                self._whole.append(array.data)
            else:
                starts.append(array.ctypes.data // _WORD + 1)
                spans.append(array.size // _WORD - 2)
        # One gather, from an array that reaches from the first weight to the last.
        first, self._words = min(starts, default=0), np.empty(0, np.uint32)
        places = np.array(starts, np.intp)[:, None] + np.outer(spans, _SAMPLES).astype(np.intp)
        self._places = (places - first).ravel()
        if starts:
            nbytes = (int(self._places.max()) + 1) * _WORD
            self._words = borrow(first * _WORD, nbytes, None, writeable=False).view(np.uint32)

    def read(self) -> bytes:
        return b"".join([*self._whole, self._words.take(self._places).data])


class _Instance:
    """The weights of one module, for as long as they stay as they are."""

    def __init__(self, places: Sequence[int], tensors: Sequence[Any]) -> None:
        self.packed = Packed(dict(zip(places, map(_memory_of, tensors), strict=True)))
        self.calls, self.is_packed = 0, False
        self.storages: list[weakref.ref[Any]] = []
        self._counted = [not each.is_inference() for each in tensors]
        self._marks = self._marks_of(tensors)
        self._contents = _Contents(self.packed.memories.values())
        self._seen = self._contents.read()

    def _marks_of(self, tensors: Sequence[Any]) -> tuple[list[int], list[int]]:
        pairs = zip(tensors, self._counted, strict=True)
        return [it.data_ptr() for it in tensors], [it._version for it, counts in pairs if counts]

    def is_unchanged(self, tensors: Sequence[Any]) -> bool:
        try:
            return self._marks_of(tensors) == self._marks and self._contents.read() == self._seen
        except RuntimeError:  # A tensor has become one of inference mode, which has no version.
            return False


class Watch:
    def __init__(self, places: Sequence[int]) -> None:
        self.places, self.unpacked = places, Packed({})
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._wasted = 0
        """How often in a row weights have changed before their packing was repaid."""

    def packed_for(self, arguments: Sequence[Any]) -> Packed:
        if not self.places:
            return self.unpacked
        tensors = [arguments[at] for at in self.places]
        key = tuple(map(id, tensors))
        instance = self._instances.get(key)
        if instance is None or not instance.is_unchanged(tensors):
            self._forget(key)
            if not all(each.data_ptr() for each in tensors):
                return self.unpacked
            instance = self._instances[key] = _Instance(self.places, tensors)
            # Once a storage is freed, another may take its address.
            instance.storages = [
                weakref.ref(each.untyped_storage(), lambda _: self._forget(key)) for each in tensors
            ]
        instance.calls += 1
        if self._wasted < _FORGIVEN_CHANGES or instance.calls > _CALLS_TO_REPAY:
            instance.is_packed = True
        return instance.packed if instance.is_packed else self.unpacked

    def _forget(self, key: tuple[int, ...]) -> None:
        if (instance := self._instances.pop(key, None)) is not None:
            self._wasted = 0 if instance.calls > 2 * _CALLS_TO_REPAY else self._wasted + 1
