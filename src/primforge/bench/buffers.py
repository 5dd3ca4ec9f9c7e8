"""A dense operand in memory. NumPy lays it out and reads it back, so no kernel checks itself."""

from __future__ import annotations

import copy
import math
from types import EllipsisType

import numpy as np

import primforge as pf
from primforge.bench import fills
from primforge.bench.reference.conversion import Array
from primforge.core.description import layout_of
from primforge.core.dtypes import DTYPES

# The gaps of an input hold NaNs, which spoil any sum that they reach. A result starts as a large
# number, because one that is never written must not pass for a NaN or a 0.
_POISON, _UNWRITTEN = 0xFF, 0x5B
_ALIGNMENT = 64


def _aligned(nbytes: int) -> Array:
    """As a library would allocate it: vectors that straddle cache lines would spoil a timing."""
    room = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:nbytes]


class Buffer:
    def __init__(self, desc: pf.Desc, engine: pf.Engine) -> None:
        self.desc, self._engine = desc, engine
        self._type, self._layout = DTYPES[desc.dtype], layout_of(desc)
        assert desc.nbytes is not None
        self._bytes = _aligned(desc.nbytes)
        self._background = _POISON
        self._moved: pf.Tensor | None = None
        self._owner: Buffer | None = None

    def alias(self, desc: pf.Desc) -> Buffer:
        """The same places, perhaps as another type. Ask for its `tensor` after this one's."""
        other = copy.copy(self)
        other.desc, other._type, other._owner = desc, DTYPES[desc.dtype], self
        return other

    def _units(self) -> Array:
        """An unsigned integer for each place. Only those of a 4-bit type are a copy."""
        if self._type.bits == 4:
            return np.stack([self._bytes & 15, self._bytes >> 4], axis=1).reshape(-1)
        return self._bytes.view(f"u{self._type.bits // 8}")

    @property
    def _padded_shape(self) -> list[int]:
        return [each.size + each.padding for each in self._layout.dimensions]

    @property
    def _box(self) -> tuple[slice | EllipsisType, ...]:
        return (*map(slice, self._layout.shape), ...)

    def _places(self, units: Array) -> Array:
        """A view of the elements and the padding, with an axis for each stride of the layout."""
        factors = [
            factor
            for each, size in zip(self._layout.dimensions, self._padded_shape, strict=True)
            for factor in [(size // each.block_size, each.stride), *each.blocks]
        ]
        steps = [stride * units.itemsize for _, stride in factors]
        start = units[self._layout.offset :]
        return np.lib.stride_tricks.as_strided(start, [extent for extent, _ in factors], steps)

    def _padded(self) -> Array:
        return self._places(self._units()).reshape(self._padded_shape)

    def values(self) -> Array:
        """What the host's memory holds. It may be a view."""
        return self._padded()[self._box].view(self._type.numpy)

    def clear(self) -> None:
        self._bytes[:] = self._background = _UNWRITTEN

    def fill(self, fill: fills.Fill, name: str, dtype: str | None = None) -> None:
        """Draw the values, as `dtype` if they are to be read as that, and zero the padding."""
        shape, element = self._layout.shape, dtype or self._type.name
        if self._type.bits > 4 and self._is_dense():
            fills.draw(fill, name, element, self._units())
            return
        self._bytes[:] = self._background
        units = self._units()
        drawn = np.empty(math.prod(shape), units.dtype)
        padded = np.zeros(self._padded_shape, units.dtype)
        fills.draw(fill, name, element, drawn)
        padded[self._box] = drawn.reshape(shape)
        places = self._places(units)
        places[...] = padded.reshape(places.shape)
        if self._type.bits == 4:
            self._bytes[:] = units[0::2] & 15 | units[1::2] << 4

    def _is_dense(self) -> bool:
        return math.prod(self._padded_shape) == math.prod(self._layout.shape) == self._place_count

    @property
    def _place_count(self) -> int:
        return self._bytes.size * 8 // self._type.bits

    def tensor(self) -> pf.Tensor:
        """Over this memory, or on a device over a copy of it that `fetch` brings back."""
        if str(self._engine) == "cpu":
            return pf.Tensor(self.desc, self._bytes)
        self._moved = self._owner._moved if self._owner else pf.asarray(self._bytes, self._engine)
        return pf.Tensor(self.desc, self._moved)

    def fetch(self) -> None:
        if self._moved is not None:
            self._bytes[:] = self._moved.numpy()

    def damage(self) -> str | None:
        """What is wrong with the memory between and around the elements."""
        if self._is_dense():
            return None
        padded = self._padded()
        if count := np.count_nonzero(padded) - np.count_nonzero(padded[self._box]):
            return f"{count} elements of the padding are not zero"
        units = self._units()
        untouched = np.full(8, self._background, np.uint8).view(units.dtype)[0]
        changed = units != (untouched if self._type.bits > 4 else self._background_halves())
        self._places(changed)[...] = False
        return (
            f"{changed.sum()} places between its elements were written" if changed.any() else None
        )

    def _background_halves(self) -> Array:
        return np.tile(np.array([self._background & 15, self._background >> 4]), self._bytes.size)
