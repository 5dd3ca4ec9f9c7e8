"""The race's convolutions and pooling: the families, the listed cases and the random ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import onednn_peer as peer
import primforge as pf
from problems import Problem, Shape, Work, sample


@dataclass(frozen=True)
class Convolution:
    """Square, with a bias and a ReLU and an f32 result. Each library packs its weights once."""

    batch: int
    channels: int
    size: int
    results: int
    kernel: int
    stride: int = 1
    groups: int = 1
    source: str = "f32"
    algorithm: str = "direct"
    plain: bool = False
    """NCHW in and out, with PyTorch as a further rival. Otherwise each library has its way."""

    def __str__(self) -> str:
        return (
            f"conv {self.batch}x{self.channels}x{self.size}x{self.size} {self.source} to "
            f"{self.results} k{self.kernel} s{self.stride} g{self.groups}{' nchw' * self.plain}"
        )

    def build(self) -> Work:
        shape = (self.batch, self.channels, self.size, self.size)
        source = sample(shape, self.source, "abcd" if self.plain else "acdb")
        shape = (self.results, self.channels // self.groups, self.kernel, self.kernel)
        weights = sample(shape, "s8" if self.source == "u8" else self.source)
        bias, window = sample((self.results,)), {"padding": self.kernel // 2, "groups": self.groups}
        scales = {}
        if self.source == "u8":
            scales["weights"] = 0.01 + abs(sample((self.results, 1, 1, 1))) / 100
        theirs = peer.convolution(
            source, weights, bias, stride=self.stride, layout="abcd" if self.plain else "any",
            post_ops=["relu"], scales=scales, **window,
        )  # fmt: skip
        ours = partial(
            pf.Convolution, weights=weights, bias=bias, strides=self.stride, dtype="f32",
            algorithm=self.algorithm, post_ops=[pf.post.eltwise("relu")],
            weights_scale=scales.get("weights"), **window,
        )  # fmt: skip
        pixels = self.batch * theirs.shape[2] * theirs.shape[3]
        work = Work(ours, [source], theirs, 2 * pixels * weights.size, pinned_axes={0: [1]})
        if self.plain:
            import torch

            torch.set_num_threads(pf.get_num_threads())
            tensors = map(torch.from_numpy, (source, weights, bias))
            work.rivals["torch"] = partial(torch.conv2d, *tensors, stride=self.stride, **window)
        return work


@dataclass(frozen=True)
class Pooling:
    """Channels last."""

    shape: Shape
    algorithm: str
    kernel: int
    stride: int
    padding: int

    def __str__(self) -> str:
        sizes = "x".join(map(str, self.shape))
        return f"{self.algorithm} pool {sizes} k{self.kernel} s{self.stride} p{self.padding}"

    def build(self) -> Work:
        source, window = sample(self.shape, layout="acdb"), (self.algorithm, self.kernel)
        return Work(
            lambda desc: pf.Pooling(desc, *window, strides=self.stride, padding=self.padding),
            [source],
            peer.pooling(source, *window, self.stride, self.padding),
        )


RESNET = [
    Convolution(1, 3, 224, 64, 7, 2),
    Convolution(1, 64, 56, 64, 3),
    Convolution(1, 64, 56, 256, 1),
    Convolution(1, 256, 56, 64, 1),
    Convolution(1, 128, 56, 128, 3, 2),
    Convolution(1, 128, 28, 128, 3),
    Convolution(1, 512, 28, 1024, 1, 2),
    Convolution(1, 256, 14, 256, 3),
    Convolution(1, 1024, 14, 256, 1),
    Convolution(1, 512, 7, 512, 3),
    Convolution(1, 512, 7, 2048, 1),
    Convolution(8, 64, 56, 64, 3),
    Convolution(8, 256, 14, 1024, 1),
]
MOBILE = [
    Convolution(1, 3, 224, 32, 3, 2),
    Convolution(1, 32, 112, 32, 3, 1, 32),
    Convolution(1, 144, 56, 144, 3, 2, 144),
    Convolution(1, 384, 14, 384, 3, 1, 384),
    Convolution(1, 24, 56, 144, 1),
    Convolution(1, 128, 56, 128, 3, 1, 32),
]
VGG = [
    Convolution(*sizes, 3, algorithm="auto")
    for sizes in ((1, 64, 112, 128), (1, 256, 56, 256), (1, 512, 28, 512), (8, 128, 28, 128))
]
POOLING = [
    Pooling((1, 64, 112, 112), "max", 3, 2, 1),
    Pooling((8, 256, 56, 56), "max", 2, 2, 0),
    Pooling((1, 288, 35, 35), "avg_exclude_padding", 3, 1, 1),
]


def _channels(random: Random, size: int) -> int:
    """As in networks, smaller images have more. Most are multiples of 16, and all are of 8."""
    unit = random.choice([8, 16, 16, 32, 64])
    return max(1, round(random.uniform(2000, 7000) / size / unit)) * unit


def other_convolutions(random: Random, **changes: str | bool) -> Iterator[Problem]:
    def drawn() -> Iterator[Convolution]:
        for kernel, stride in ((1, 1), (1, 1), (1, 1), (1, 2), (3, 1), (3, 1), (3, 2), (5, 1)):
            size, batch = random.randint(7, 80), random.choice([1, 1, 2, 4])
            channels, results = _channels(random, size), _channels(random, size)
            yield Convolution(batch, channels, size, results, kernel, stride)
        for kernel, results in ((3, 24), (5, 64), (7, 96)):
            yield Convolution(1, 3, random.randint(96, 320), results, kernel, 2)
        for kernel, stride, depth in ((3, 1, 1), (3, 2, 1), (5, 1, 1), (7, 1, 1), (3, 1, 8)):
            channels = 2 * _channels(random, size := random.randint(7, 80))
            yield Convolution(1, channels, size, channels, kernel, stride, channels // depth)

    return (replace(each, **changes) for each in drawn())


def other_winograd(random: Random) -> Iterator[Problem]:
    for _ in range(6):
        size, batch = random.randint(24, 128), random.choice([1, 1, 2, 4])
        channels, results = (2 * _channels(random, size) for _ in range(2))
        yield Convolution(batch, channels, size, results, 3, algorithm="auto")


def other_pooling(random: Random) -> Iterator[Problem]:
    for window in ((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2)):
        for algorithm in ("max", random.choice(["avg_include_padding", "avg_exclude_padding"])):
            size = random.randint(13, 112)
            shape = (random.choice([1, 2, 4]), 2 * _channels(random, size), size, size)
            yield Pooling(shape, algorithm, *window)
