"""Time attention beside PyTorch's `scaled_dot_product_attention`, on the CPU.

    python benchmarks/attention.py [--threads N] [--dtype f32|bf16|f16]

A ratio is PyTorch's time over ours. The exit status is 1 if the mean for prompts misses the goal.
"""

import argparse
import statistics
import sys
import time

import torch

import primforge as pf

GOAL = 1.2
TYPES = {"f32": (torch.float32, 1e-5), "bf16": (torch.bfloat16, 2e-2), "f16": (torch.float16, 2e-3)}
# The batch, the heads, those of the keys, the queries, the keys, the features, and the mask.
PROMPTS = [
    (1, 12, 12, 512, 512, 64, ""),
    (2, 12, 12, 512, 512, 64, "padding"),
    (1, 8, 8, 777, 777, 80, "dense"),
    (1, 12, 12, 1024, 1024, 64, "causal"),
    (1, 6, 6, 1500, 1500, 64, ""),
    (1, 8, 2, 2048, 2048, 128, "causal"),
    (1, 2, 2, 4096, 4096, 64, ""),
    (1, 4, 4, 4096, 4096, 128, "causal"),
]
DECODING = [
    (1, 12, 12, 1, 1024, 64, ""),
    (1, 32, 8, 1, 4096, 128, ""),
    (8, 8, 8, 1, 2048, 128, "padding"),
    (1, 8, 1, 4, 16384, 128, ""),
]


def seconds(call):
    time.sleep(0.03)  # Let the other side's threads stop spinning.
    times, end = [], time.perf_counter() + 0.05
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ratio(case, dtype, tolerance):
    batch, heads, shared, queries, keys, features, kind = case
    query = torch.randn(batch, heads, queries, features).to(dtype)
    key, value = torch.randn(2, batch, shared, keys, features).to(dtype)
    masks = {
        "padding": torch.rand(batch, 1, 1, keys) > 0.1,
        "dense": torch.randn(queries, keys).to(dtype),
    }
    tensors = [query, key, value, *([masks[kind]] if kind in masks else [])]
    ours = pf.Attention(*map(pf.Desc.of, tensors), causal=kind == "causal").bind(*tensors)

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(
            *tensors, is_causal=kind == "causal", enable_gqa=shared != heads
        )

    torch.testing.assert_close(ours(), theirs(), atol=tolerance, rtol=tolerance)
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(3)]
    found = statistics.median(other / own for own, other in rounds)
    print(f"{found:6.2f} {min(rounds)[0] * 1e3:9.3f} ms  {case}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=pf.get_num_threads())
    parser.add_argument("--dtype", choices=TYPES, default="f32")
    options, means = parser.parse_args(), {}
    pf.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    for name, cases in (("prompts", PROMPTS), ("decoding", DECODING)):
        ratios = [ratio(case, *TYPES[options.dtype]) for case in cases]
        means[name] = statistics.geometric_mean(ratios)
        print(f"{name}: mean {means[name]:.2f}, worst {min(ratios):.2f}")
    return int(means["prompts"] < GOAL)


if __name__ == "__main__":
    sys.exit(main())
