"""Cut the last tokens out of a language model's s64 output, and convert them, on the device.

Usage: python examples/s64_subtensor.py [ENGINE]
The default is the first GPU engine that works, or else the CPU.
"""

import sys

import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else (pf.engines()[1:] or ["cpu"])[0]
tokens = np.random.default_rng(0).integers(-(2**40), 2**40, (4, 129))

last = pf.asarray(tokens, engine).subtensor((4, 17), (0, 112))
converted = pf.reorder(last, dtype="f32")
assert np.array_equal(converted.numpy(), tokens[:, 112:].astype(np.float32))
print(converted)
