"""Reduce a blocked tensor of awkward sizes over any axes, with post-ops.

Usage: python examples/blocked_reduction.py [ENGINE]
The default is the first GPU engine that works, or else the CPU.
"""

import sys

import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else (pf.engines()[1:] or ["cpu"])[0]
values = np.random.default_rng(0).standard_normal((5, 19, 7, 13), np.float32)
blocked = pf.reorder(pf.asarray(values, engine), layout="aBcd16b")

for axes in [(1,), (2, 3), (0, 2), (0, 1, 2, 3)]:
    post_ops = [pf.post.eltwise("abs"), pf.post.binary("add", 1.5)]
    mean = pf.reduction(blocked, "mean", axes, keepdims=True, post_ops=post_ops)
    assert np.allclose(mean.numpy(), abs(values.mean(axes, keepdims=True)) + 1.5, atol=1e-6)
    print(axes, mean)
