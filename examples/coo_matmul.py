"""A sparse matrix in COO form times dense weights, in both orders and in f32 and f16.

Usage: python examples/coo_matmul.py [ENGINE]
The default is the first GPU engine that works, or else the CPU.
"""

import sys

import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else (pf.engines()[1:] or ["cpu"])[0]
random = np.random.default_rng(0)
shape, entries = (60, 200), 500
# The entries are in no order, and some share a place.
rows, columns = (random.integers(0, size, entries, np.int32) for size in shape)

for dtype in (np.float32, np.float16):
    values = random.integers(-4, 5, entries).astype(dtype)
    source = pf.Tensor(pf.Desc.coo(shape, dtype, entries), (values, rows, columns))
    dense = np.zeros(shape)
    np.add.at(dense, (rows, columns), values)
    for layout in ("ab", "ba"):
        weights = pf.reorder(random.integers(-4, 5, (200, 24)), dtype=dtype, layout=layout)
        result = pf.matmul(pf.asarray(source, engine), pf.asarray(weights, engine))
        assert np.array_equal(result.numpy(), dense @ weights)
        print(layout, result)
