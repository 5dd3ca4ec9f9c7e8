"""Time the backward passes of convolution and matmul beside PyTorch's, on the CPU.

    python benchmarks/convolution_backward.py [--suite NAME] [--threads N] [--dtype f32|bf16]

A ratio is PyTorch's time over ours. Each side is timed channels-last and channels-first, and counts
with the faster. The exit status is 1 if ResNet-50's layers miss their goal.
"""

import argparse
import statistics
import sys
import time
from typing import NamedTuple

import torch

import primforge as pf

GOAL, WORST = 1.0, 0.7
TYPES = {"f32": (torch.float32, 1e-4), "bf16": (torch.bfloat16, 3e-2)}
LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}


class Layer(NamedTuple):
    channels: int
    size: int
    results: int
    kernel: int
    stride: int = 1
    groups: int = 1
    batch: int = 8

    def __str__(self):
        shape = f"{self.batch}x{self.channels}x{self.size}x{self.size}"
        return f"{shape} to {self.results} k{self.kernel} s{self.stride} g{self.groups}"

    def sides(self, options, layout):
        size, padding = (self.size - 1) // self.stride + 1, self.kernel // 2
        shapes = (
            (self.batch, self.results, size, size),
            (self.batch, self.channels, self.size, self.size),
            (self.results, self.channels // self.groups, self.kernel, self.kernel),
        )
        tensors = [random(each, options).to(memory_format=LAYOUTS[layout]) for each in shapes]
        window = {"strides": self.stride, "padding": padding, "groups": self.groups}
        mask = [field in options.wrt for field in ("src", "weights", "bias")]

        def theirs():
            return torch.ops.aten.convolution_backward(
                *tensors, None, [self.stride] * 2, [padding] * 2, [1, 1], False, [0, 0],
                self.groups, mask,
            )  # fmt: skip

        return lambda: pf.convolution_backward(*tensors, wrt=options.wrt, **window), theirs


class Product(NamedTuple):
    rows: tuple
    depth: int
    columns: int

    def __str__(self):
        return f"{(*self.rows, self.depth)} by {(self.depth, self.columns)}"

    def sides(self, options, _):
        shapes = (*self.rows, self.columns), (*self.rows, self.depth), (self.depth, self.columns)
        upstream, source, weights = (random(each, options) for each in shapes)

        def theirs():
            return (
                upstream @ weights.T if "src" in options.wrt else None,
                source.flatten(0, -2).T @ upstream.flatten(0, -2)
                if "weights" in options.wrt
                else None,
            )

        return lambda: pf.matmul_backward(upstream, source, weights, wrt=options.wrt), theirs


def _stage(width, size):
    """The distinct layers of a stage of ResNet-50 that halves the image to `size`."""
    return [
        Layer(2 * width, 2 * size, width, 1),
        Layer(width, 2 * size, width, 3, 2),
        Layer(2 * width, 2 * size, 4 * width, 1, 2),
        Layer(width, size, 4 * width, 1),
        Layer(4 * width, size, width, 1),
        Layer(width, size, width, 3),
    ]


SUITES = {
    "resnet": [
        Layer(3, 224, 64, 7, 2),
        Layer(64, 56, 64, 1),
        Layer(64, 56, 64, 3),
        Layer(64, 56, 256, 1),
        Layer(256, 56, 64, 1),
        *_stage(128, 28),
        *_stage(256, 14),
        *_stage(512, 7),
    ],
    "depthwise": [
        Layer(32, 112, 32, 3, 1, 32),
        Layer(144, 56, 144, 3, 2, 144),
        Layer(384, 14, 384, 3, 1, 384),
        Layer(960, 7, 960, 3, 1, 960),
        Layer(192, 28, 192, 7, 1, 192),
    ],
    "grouped": [
        Layer(128, 56, 128, 3, 1, 32),
        Layer(256, 28, 256, 3, 1, 32),
        Layer(512, 14, 512, 3, 1, 32),
        Layer(96, 27, 256, 5, 1, 2),
    ],
    "narrow": [
        Layer(3, 224, 32, 3, 2),
        Layer(1, 28, 32, 3, batch=64),
        Layer(16, 8, 32, 3, batch=64),
        Layer(16, 128, 16, 3, batch=4),
        Layer(8, 256, 8, 3, batch=2),
        Layer(24, 56, 144, 1),
        Layer(32, 128, 3, 3, batch=4),
        Layer(100, 19, 75, 5, batch=3),
    ],
    "matmul": [
        Product((8, 128), 384, 1536),
        Product((8, 128), 1536, 384),
        Product((8, 128), 384, 384),
        Product((4, 512), 768, 768),
        Product((64,), 1024, 1024),
        Product((32, 1024), 64, 64),
        Product((16, 512), 256, 256),
    ],
}


def random(shape, options):
    return torch.rand(shape).sub_(0.5).to(TYPES[options.dtype][0])


def seconds(call):
    time.sleep(0.02)  # Let the other side's threads stop spinning.
    # One thread has a clock of its own, which leaves out what other processes take.
    clock = time.thread_time if pf.get_num_threads() == 1 else time.perf_counter
    times, end = [], time.perf_counter() + 0.03
    while len(times) < 2 or time.perf_counter() < end:
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def ratio(case, options):
    layouts = options.layouts if isinstance(case, Layer) else options.layouts[:1]
    pairs, tolerance = [case.sides(options, each) for each in layouts], TYPES[options.dtype][1]
    for ours, theirs in pairs:
        got = ours()
        for field, wanted in zip(("src", "weights"), theirs(), strict=False):
            if field in options.wrt:
                error = (getattr(got, field) - wanted).abs().max()
                assert error <= tolerance * wanted.abs().max(), (case, field)
    times = [list(map(seconds, pair)) for _ in range(options.rounds) for pair in pairs]
    own, other = map(min, zip(*times, strict=True))
    print(f"{other / own:6.2f} {own * 1e3:9.3f} ms  {case}", flush=True)
    return other / own


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["resnet"])
    parser.add_argument("--threads", type=int, default=pf.get_num_threads())
    parser.add_argument("--dtype", choices=TYPES, default="f32")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--wrt", nargs="+", choices=["src", "weights"], default=["src", "weights"])
    parser.add_argument("--rounds", type=int, default=3)
    options, misses = parser.parse_args(), False
    pf.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    for name in options.suite:
        ratios = [ratio(case, options) for case in SUITES[name]]
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: mean {mean:.2f}, worst {min(ratios):.2f}")
        misses |= name == "resnet" and (mean < GOAL or min(ratios) < WORST)
    return int(misses)


if __name__ == "__main__":
    sys.exit(main())
