"""Run an expression through the real code generator, with no schedule or API in between."""

import ctypes

import numpy as np

from primforge.core.dtypes import BOOLEAN, POINTER, U8, parse_dtype
from primforge.ir.kernel import Kernel, advance, broadcast
from primforge.targets.cpu import compiler, instruction_sets

_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


def _build(function, dtypes, row):
    lanes = row.capabilities.vector_bytes // 4
    kernel = Kernel("evaluate")
    *inputs, output = (kernel.argument(f"array{n}", POINTER) for n in range(len(dtypes) + 1))
    with kernel.loop(kernel.first_task, kernel.last_task, lanes) as index:
        pairs = zip(inputs, dtypes, strict=True)
        result = function(*(kernel.load(advance(at, index, t), t, lanes) for at, t in pairs))
        result = result.cast(U8) if result.dtype is BOOLEAN else result
        kernel.store(advance(output, index, result.dtype), broadcast(result, lanes))
    return kernel, result.dtype


def evaluate(function, *arrays, isa=None):
    """`function` of 1-D arrays, element by element. A boolean result comes back as u8."""
    row = instruction_sets.choose(isa)
    kernel, dtype = _build(function, [parse_dtype(array.dtype) for array in arrays], row)
    size = len(arrays[0])
    padded = [np.resize(array, size + 16) for array in arrays]
    padded.append(np.empty(size + 16, dtype.numpy))
    addresses = np.array([array.ctypes.data for array in padded], np.uint64)
    code = compiler.load([kernel], row)
    _SIGNATURE(code.address(kernel.name))(addresses.ctypes.data, 0, size, None)
    return padded[-1][:size]


def assembly(function, *dtypes, isa=None):
    row = instruction_sets.choose(isa)
    return compiler.assembly([_build(function, [parse_dtype(t) for t in dtypes], row)[0]], row)
