"""AMX in NumPy, for a processor that has the rest of that row: each instruction becomes a call.

It keeps one state, so kernels must run on one thread, as they do under `guarded`.
"""

import ctypes
import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

from primforge.core.dtypes import POINTER
from primforge.ir.kernel import Function, integer, opaque
from primforge.targets.cpu import index, instruction_sets
from tests.support.compare import INSTRUCTION_SETS, POISON, Configuration

NAME, WITHOUT = "AVX512_CORE_AMX", "AVX512_CORE_BF16"
_INSTRUCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


class Unit:
    """Where the processor would raise a fault, an assertion fails."""

    def __init__(self):
        self.faults, self.tiles = [], None

    def configure_tiles(self, address, *_):
        raw = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        assert raw[0] == 1, "the palette"
        assert not np.r_[raw[1:16], raw[32:48], raw[56:]].any(), "reserved bytes"
        shapes = list(zip(raw[48:56], raw[16:32].view(np.uint16), strict=True))
        assert all(0 < rows <= 16 and width in range(4, 65, 4) for rows, width in shapes)
        self.tiles = [np.full(shape, POISON, np.uint8) for shape in shapes]

    def release_tiles(self, *_):
        self.tiles = None

    def zero_tile(self, number, *_):
        self.tiles[number][:] = 0

    def load_tile(self, number, address, stride):
        for row, line in enumerate(self.tiles[number]):
            ctypes.memmove(line.ctypes.data, address + row * stride, line.size)

    stream_tile = load_tile

    def store_tile(self, number, address, stride):
        for row, line in enumerate(self.tiles[number]):
            ctypes.memmove(address + row * stride, line.ctypes.data, line.size)

    def _multiply(self, *numbers, types):
        assert len(set(numbers)) == 3
        sums, left, right = (self.tiles[n].view(t) for n, t in zip(numbers, types, strict=True))
        words = right.reshape(len(right), sums.shape[1], -1).transpose(0, 2, 1)
        assert len(sums) == len(left)
        with np.errstate(all="ignore"):
            sums += left.astype(sums.dtype) @ words.reshape(-1, sums.shape[1]).astype(sums.dtype)

    tdpbusd = functools.partialmethod(_multiply, types=("i4", "u1", "i1"))
    tdpbsud = functools.partialmethod(_multiply, types=("i4", "i1", "u1"))
    tdpbf16ps = functools.partialmethod(_multiply, types=("f4", *[ml_dtypes.bfloat16] * 2))


_unit = Unit()


@functools.cache
def _function(name):
    def run(*arguments):
        try:
            getattr(_unit, name)(*arguments)
        except Exception as fault:  # It cannot pass through machine code.
            _unit.faults.append(fault)

    return _INSTRUCTION(run)


def _call(self, function, *arguments, original=Function.call):
    if isinstance(function, str) and hasattr(Unit, function):
        address = ctypes.cast(_function(function), ctypes.c_void_p).value
        function = opaque(integer(address)).cast(POINTER)  # The only constant pointer is null.
    original(self, function, *arguments)


@functools.cache
def _row():
    (real,) = (row for row in instruction_sets.INSTRUCTION_SETS if row.name == NAME)
    row = instruction_sets.choose(WITHOUT)
    capabilities = replace(row.capabilities, dot_products=real.capabilities.dot_products)
    return replace(row, capabilities=capabilities)


class _Emulated(Configuration):
    @contextmanager
    def selected(self):
        with (
            mock.patch.object(instruction_sets, "choose", return_value=_row()),
            mock.patch.object(Function, "call", _call),
            # The index would lead another process to code that has this one's addresses.
            mock.patch.object(index, "key_for", return_value=None),
            super().selected(),
        ):
            _unit.faults.clear()
            yield
        assert not _unit.faults
        assert _unit.tiles is None, "the registers were not released"


CONFIGURATION = Configuration(NAME) if NAME in INSTRUCTION_SETS else _Emulated(WITHOUT)
"""The processor's own unit, if it has one."""
