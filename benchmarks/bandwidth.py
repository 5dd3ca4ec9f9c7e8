"""How fast a one-row product reads compressed weights, beside a plain sum of as many bytes.

    python benchmarks/bandwidth.py [--threads N]

Only the weights count as read, and not their scales. The exit status is 1 if one misses the goal.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import primforge as pf

GOAL = 0.7
WEIGHT_BYTES = 256 << 20
COLUMNS = 16384
# The source's type, the weights', and the steps of the depth that share a scale.
CASES = [
    ("f32", "s4", 128),
    ("f32", "u4", 32),
    ("f32", "s8", 0),
    ("u8", "s8", 0),
    ("s8", "s4", 128),
    ("f32", "f8_e4m3", 0),
    ("f32", "f8_e5m2", 0),
]


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def product(noise, source, stored, group):
    depth = WEIGHT_BYTES // pf.Desc((COLUMNS,), stored).nbytes
    weights = pf.Tensor(pf.Desc((depth, COLUMNS), stored), noise)
    scale = np.ones((depth // (group or depth), COLUMNS), np.float16)
    row = pf.reorder(np.ones((1, depth), np.float32), dtype=source)
    return pf.Matmul(pf.Desc.of(row), weights, weights_scale=scale).bind(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=pf.get_num_threads())
    pf.set_num_threads(parser.parse_args().threads)
    noise = np.random.default_rng(0).integers(0x20, 0x48, WEIGHT_BYTES, np.uint8)
    floats = np.ones(WEIGHT_BYTES // 4, np.float32)
    plain, shares = pf.Reduction(pf.Desc.of(floats), "sum").bind(floats), []
    for case in CASES:
        call = product(noise, *case)
        rounds = [(seconds(plain), seconds(call)) for _ in range(15)]
        shares.append(statistics.median(total / ours for total, ours in rounds))
        speeds = [
            WEIGHT_BYTES / statistics.median(each) / 1e9 for each in zip(*rounds, strict=True)
        ]
        print(f"{case!s:28} {speeds[1]:5.1f} GB/s, {shares[-1]:4.0%} of the sum's {speeds[0]:.1f}")
    return int(min(shares) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
