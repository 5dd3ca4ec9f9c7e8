"""Quantize an image per channel and turn it channels-last.

Usage: python examples/quantize_image.py [ENGINE]
The default is the first GPU engine that works, or else the CPU.
"""

import sys

import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else (pf.engines()[1:] or ["cpu"])[0]
image = np.random.default_rng(0).standard_normal((3, 3, 227, 227), np.float32)
scales = np.float32([0.02, 0.03, 0.05]).reshape(1, 3, 1, 1)
wanted = np.rint(image / scales).clip(-128, 127)

# Where the tensors are is where the call runs, and where its result stays.
resident = pf.asarray(image, engine)
quantized = pf.reorder(resident, dtype="s8", layout="acdb", dst_scale=pf.asarray(scales, engine))
assert quantized.engine == pf.Engine(engine) and np.array_equal(quantized.numpy(), wanted)

# From the host to the device and back, in one call.
returned = pf.reorder(image, dtype="s8", layout="acdb", dst_scale=scales, engine=engine)
assert isinstance(returned, np.ndarray) and np.array_equal(returned, wanted)
print(quantized)
