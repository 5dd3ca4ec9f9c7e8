"""Seeing the writes to weights that PyTorch does not count, as through `.data`.

All of a vector or a small matrix is compared with what it was, and a few places of a large one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from primforge.api.memory import Memory, borrow
from primforge.core.layout import Layout
from primforge.torch.forms import TYPES

_Result = TypeVar("_Result")

_LARGEST_COMPARED_WHOLE = 16 << 10
_SAMPLES = np.arange(32) * (5**0.5 - 1) / 2 % 1
"""Places in a large weight, as shares of it. No stride meets these in step."""
_WORD = 4


def _layout_of(tensor: Any) -> Layout:
    return Layout.strided(tuple(tensor.shape), tensor.stride())


def _bytes_of(tensor: Any) -> int:
    return TYPES[tensor.dtype].bytes_for(_layout_of(tensor).span()[1])


def host_memory_of(tensor: Any) -> Memory:
    """A GPU's tensor is copied.

    The host's is not kept alive, and is read only in a call that brings a tensor at this address.
    """
    copy = tensor.detach().cpu() if tensor.is_cuda else None
    host = tensor if copy is None else copy
    run = borrow(host.data_ptr(), _bytes_of(host), copy, writeable=False)
    return Memory(TYPES[host.dtype], _layout_of(host), run)


def _is_compared_whole(tensor: Any) -> bool:
    return tensor.dim() < 2 or _bytes_of(tensor) <= _LARGEST_COMPARED_WHOLE


def _sampled_words(tensors: Sequence[Any]) -> Any:
    """Their addresses, divided by `_WORD`."""
    starts = np.array([each.data_ptr() // _WORD + 1 for each in tensors], np.intp)
    spans = [_bytes_of(each) // _WORD - 2 for each in tensors]
    return (starts[:, None] + np.outer(spans, _SAMPLES).astype(np.intp)).ravel()


class HostContents:
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._whole = [host_memory_of(it).array.data for it in tensors if _is_compared_whole(it)]
        places = _sampled_words([each for each in tensors if not _is_compared_whole(each)])
        self._places, self._words = places, np.empty(0, np.uint32)
        if places.size:
            # One gather, from an array that reaches from the first weight to the last.
            first, self._places = int(places.min()), places - places.min()
            nbytes = (int(self._places.max()) + 1) * _WORD
            self._words = borrow(first * _WORD, nbytes, None, writeable=False).view(np.uint32)
        self._seen = self._read()

    def _read(self) -> bytes:
        return b"".join([*self._whole, self._words.take(self._places).data])

    @property
    def have_changed(self) -> bool:
        return self._read() != self._seen


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device, priority=-1)


class DeviceContents:
    """It learns of a change only in `compared_beside`."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._device, self.have_changed = tensors[0].device, False
        small = [(it.data_ptr(), _bytes_of(it)) for it in tensors if _is_compared_whole(it)]
        unit = math.gcd(_WORD, *itertools.chain(*small))
        whole = [np.arange(start // unit, (start + size) // unit) for start, size in small]
        sampled = _sampled_words([each for each in tensors if not _is_compared_whole(each)])
        parts = sampled[:, None] * (_WORD // unit) + np.arange(_WORD // unit)
        places = np.concatenate([*whole, parts.ravel()])
        first, last = int(places.min()), int(places.max())
        interface = {
            "shape": (last + 1 - first,),
            "typestr": np.dtype(f"i{unit}").str,
            "version": 2,
        }
        interface["data"] = first * unit, False
        reach = SimpleNamespace(__cuda_array_interface__=interface)
        self._words = torch.as_tensor(reach, device=self._device)
        self._places = torch.from_numpy(places - first).to(self._device)
        self._seen = self._words.take(self._places)
        torch.cuda.current_stream(self._device).synchronize()  # Any stream may compare with it.

    def compared_beside(self, work: Callable[[], _Result]) -> _Result:
        """The host waits for what was queued before the work, so the GPU never runs dry."""
        side = _side_stream(self._device)
        side.wait_stream(torch.cuda.current_stream(self._device))
        result = work()
        with torch.cuda.stream(side):
            self.have_changed |= not torch.equal(self._words.take(self._places), self._seen)
        return result
