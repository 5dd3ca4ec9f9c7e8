"""Cut the last tokens out of a language model's s64 output, and convert them, on the device.

Usage: python s64_subtensor.py [ENGINE]
"""

import sys

import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else "cuda"
tokens = np.random.default_rng(0).integers(-(2**40), 2**40, (4, 129))

last = pf.asarray(tokens, engine).subtensor((4, 17), (0, 112))
converted = pf.reorder(last, dtype="f32")
assert np.array_equal(converted.numpy(), tokens[:, 112:].astype(np.float32))
print(converted)
