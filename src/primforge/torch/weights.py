"""Weights that are packed for inference, and the watch that is kept on them.

Dynamo passes parameters as arguments, and one graph serves every instance of a module's class. So
each call says which weights it means, and they are compared with what was packed.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from primforge.api.memory import Memory
from primforge.core.cache import BoundedCache
from primforge.graph.constants import Constants
from primforge.torch.contents import DeviceContents, HostContents, host_memory_of
from primforge.torch.device_segment import resident
from primforge.torch.forms import is_ordinary
from primforge.torch.program import Program
from primforge.torch.spelling import base_of, is_view
from primforge.torch.table import name_of

_PRODUCTS = ("mm", "addmm", "bmm")
_PACKING = (*_PRODUCTS, "convolution", "_native_batch_norm_legit_no_training")
_SETS_OF_SIZES = 128
_CALLS_TO_REPAY = 100
"""Packing and planning again cost about what so many calls gain by them."""
_FORGIVEN_CHANGES = 3


def _has_a_sibling(product: Any) -> bool:
    """Whether another product has the same source, so that the two can be joined."""
    pending, found = [base_of(product.args[-2])], 0
    while pending:
        for user in pending.pop().users:
            pending += [user] * is_view(user)
            found += name_of(user.target) in _PRODUCTS
    return found > 1


def _is_packed_by_a_user(node: Any, is_good_as_it_lies: bool) -> bool:
    """A GPU multiplies by a matrix as fast where it lies, unless it must first be converted."""

    def packs(user: Any) -> bool:
        name = name_of(user.target)
        if is_view(user) or name == "_to_copy":
            return _is_packed_by_a_user(user, is_good_as_it_lies and is_view(user))
        if is_good_as_it_lies and name in _PRODUCTS:
            return _has_a_sibling(user)
        return name in _PACKING

    return any(map(packs, node.users))


def packable(module: Any, lasting: Collection[int]) -> list[int]:
    """The places of the arguments that are worth packing, and on the first such one's device."""
    found = [
        (at, traced.device)
        for at, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if at in lasting
        and is_ordinary(traced := node.meta.get("val"))
        and all(type(each) is int for each in (*traced.shape, *traced.stride()))
        and traced.numel()
        and _is_packed_by_a_user(node, traced.is_cuda)
    ]
    return [at for at, device in found if device == found[0][1]]


class Packed:
    """The programs that share one set of constant weights, which may be empty."""

    def __init__(self, memories: dict[int, Memory]) -> None:
        self.memories, self.store = memories, Constants(resident)
        self.programs: BoundedCache[Program] = BoundedCache(_SETS_OF_SIZES)
        self.on_the_gpu: DeviceContents | None = None
        """The host does not wait for this comparison until it has queued the call's kernels."""


class _Instance:
    """The weights of one module, for as long as they stay as they are."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.packed: Packed | None = None
        self.calls = 0
        self.storages: list[weakref.ref[Any]] = []
        self._counted = [not each.is_inference() for each in tensors]
        self._marks = self._marks_of(tensors)
        self.contents = (DeviceContents if tensors[0].is_cuda else HostContents)(tensors)

    def _marks_of(self, tensors: Sequence[Any]) -> tuple[list[int], list[int]]:
        pairs = zip(tensors, self._counted, strict=True)
        return [it.data_ptr() for it in tensors], [it._version for it, counts in pairs if counts]

    def is_unchanged(self, tensors: Sequence[Any]) -> bool:
        """As far as can be told without waiting for a GPU."""
        try:
            return self._marks_of(tensors) == self._marks and not self.contents.have_changed
        except RuntimeError:  # A tensor has become one of inference mode, which has no version.
            return False

    def pack(self, places: Sequence[int], tensors: Sequence[Any]) -> None:
        self.packed = Packed(dict(zip(places, map(host_memory_of, tensors), strict=True)))
        if isinstance(self.contents, DeviceContents):
            self.packed.on_the_gpu = self.contents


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
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return self.unpacked  # The caller's graph would run on without our watch.
        key = tuple(map(id, tensors))
        instance = self._instances.get(key)
        if instance is None or not instance.is_unchanged(tensors):
            self._forget(key)
            if not all(each.data_ptr() for each in tensors):
                return self.unpacked
            instance = self._instances[key] = _Instance(tensors)
            # Once a storage is freed, another may take its address.
            instance.storages = [
                weakref.ref(each.untyped_storage(), lambda _: self._forget(key)) for each in tensors
            ]
        instance.calls += 1
        is_repaid = self._wasted < _FORGIVEN_CHANGES or instance.calls > _CALLS_TO_REPAY
        if is_repaid and instance.packed is None:
            instance.pack(self.places, tensors)
        return instance.packed or self.unpacked

    def _forget(self, key: tuple[int, ...]) -> None:
        if (instance := self._instances.pop(key, None)) is not None:
            self._wasted = 0 if instance.calls > 2 * _CALLS_TO_REPAY else self._wasted + 1
