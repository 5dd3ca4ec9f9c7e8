"""Seeded random problems of the listed families, which show whether the tuning generalises."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from problems import (
    Batched,
    Binary,
    Eltwise,
    LayerNorm,
    Linear,
    Narrow,
    Problem,
    Reduction,
    Reorder,
    Shape,
    Softmax,
    Sparse,
)

_MOST_ELEMENTS = 6_000_000
_LEAST_ELEMENTS = 20_000


def _size(random: Random, least: int, most: int) -> int:
    """Even on a log scale. Half are multiples of 16, as in real models; the rest are anything."""
    size = round(math.exp(random.uniform(math.log(least), math.log(most))))
    return size // 16 * 16 if size >= 16 and random.random() < 0.5 else size


def _shape(random: Random, *ranges: tuple[int, int]) -> Shape:
    while True:
        shape = tuple(_size(random, *limits) for limits in ranges)
        if _LEAST_ELEMENTS <= math.prod(shape) <= _MOST_ELEMENTS:
            return shape


def _image(random: Random, channels: tuple[int, int] = (16, 512)) -> Shape:
    return _shape(random, (1, 16), channels, (7, 112), (7, 112))


def _matrix(random: Random) -> Shape:
    return _shape(random, (32, 4096), (32, 4096))


def matmul(random: Random) -> Iterator[Problem]:
    def sizes(*ranges: tuple[int, int]) -> list[int]:
        return [_size(random, *limits) for limits in ranges]

    wide = (256, 3072)
    for activation in ("", "", "", "", "relu", "gelu_tanh"):
        yield Linear(*sizes((24, 600), wide, wide), activation)
    for rows in ((1, 1), (1, 1), (2, 8), (2, 8), (9, 24)):
        yield Linear(*sizes(rows, (512, 4096), (512, 4096)))
    for _ in range(3):
        yield Linear(*sizes((4, 100), (4, 100), (4, 100)))
    yield Linear(*sizes((1024, 4096), (3, 32), (128, 1024)))
    yield Linear(*sizes((1024, 8192), (64, 1024), (1, 4)))
    yield Linear(*sizes((256, 2048), (256, 2048), (5, 40)))
    for layout in ("abc", "acb"):
        yield Batched(*sizes((4, 32), (32, 256), (32, 128), (32, 256)), layout)
        yield Batched(1, *sizes((128, 1024), (128, 1024), (128, 1024)), layout)
        yield Batched(*sizes((1, 16), (1, 4), (64, 1024), (64, 1024)), layout)
        yield Batched(*sizes((128, 2048), (3, 20), (3, 20), (3, 20)), layout)
        yield Batched(*sizes((1, 4), (64, 512), (64, 512), (64, 512)), layout, "acb")


def narrow(source: str, weights: str, group: int, random: Random) -> Iterator[Problem]:
    for rows in ((24, 600), (24, 600), (24, 600), (1, 1), (1, 1), (2, 8), (2, 8), (9, 24)):
        size = random.choice([32, 64, 128]) if group else 1
        sizes = (_size(random, *limits) for limits in (rows, (384, 4096), (256, 4096)))
        count, depth, columns = sizes
        yield Narrow(
            count,
            depth // size * size,
            columns + columns % 2 * bool(group),
            source,
            weights,
            group and size,
        )


def reorder(random: Random) -> Iterator[Problem]:
    for channels in ((3, 4), (5, 64), (64, 512)):
        yield Reorder(_image(random, channels), "abcd", "acdb", "s8")
        yield Reorder(_image(random, channels), "abcd", "acdb")
        yield Reorder(_image(random, channels), "acdb", "abcd")
    yield Reorder(_image(random, (3, 4)), "acdb", "abcd", "f32", "u8")
    yield Reorder(_image(random), "acdb", "abcd", "bf16")
    yield Reorder(_image(random), "abcd", "abcd", "s8")
    for source, blocked in (("abcd", "aBcd16b"), ("abcd", "aBcd8b"), ("acdb", "aBcd16b")):
        yield Reorder(_image(random), source, blocked)
    for layout, kernel in (("ABcd16b16a", 3), ("ABcd8b8a", 1), ("cdba", 3)):
        shape = _shape(random, (64, 768), (64, 768))
        yield Reorder((*shape, kernel, kernel), "abcd", layout)
    for layout, dtype in (("ba", "f32"), ("ba", "f32"), ("ba", "bf16"), ("ab", "bf16")):
        yield Reorder(_matrix(random), "ab", layout, dtype)
    yield Reorder(_matrix(random), "ab", "ab", "f32", "bf16")
    for layout in ("acbd", "acdb"):
        yield Reorder(_shape(random, (1, 16), (32, 512), (4, 32), (32, 128)), "abcd", layout)


def reduction(random: Random) -> Iterator[Problem]:
    def algorithm() -> str:
        return random.choice(["sum", "sum", "mean", "max", "min", "norm_lp_sum"])

    for axes in ((0,), (0,), (1,), (1,), (0, 1)):
        yield Reduction(_matrix(random), algorithm(), axes)
    for axis in (0, 1):
        yield Reduction(_matrix(random), algorithm(), (axis,), "ba")
        yield Reduction(_shape(random, (10_000, 200_000), (2, 15)), algorithm(), (axis,))
        yield Reduction(_shape(random, (2, 15), (10_000, 200_000)), algorithm(), (axis,))
    for axes in ((0,), (1,), (2,), (0, 2)):
        yield Reduction(_shape(random, (2, 64), (16, 512), (16, 768)), algorithm(), axes)
    for layout in ("", "acdb"):
        for axes in ((2, 3), (0, 2, 3), (1,), (1, 2, 3)):
            yield Reduction(_image(random), algorithm(), axes, layout)


def rows(random: Random) -> Iterator[Problem]:
    for width in ((3, 16), (17, 128), (129, 2048), (8192, 130_000)):
        yield Softmax(_shape(random, (1, 16_384), width))
    yield Softmax(_matrix(random), log=True)
    yield Softmax(_matrix(random), 0)
    for layout in ("", "acdb"):
        yield Softmax(_image(random, (2, 150)), 1, layout)
    for width in ((16, 128), (129, 1024), (1025, 8192)):
        yield LayerNorm(_shape(random, (4, 8192), width))
    yield LayerNorm((1, _size(random, 512, 8192)))
    yield LayerNorm(_shape(random, (2, 8), (16, 256), (256, 2048)), rms=True)
    activations = ["elu", "exp", "gelu_erf", "gelu_tanh", "hardswish", "logistic", "mish", "relu"]
    for name in random.sample([*activations, "soft_relu", "swish", "tanh"], 6):
        yield Eltwise(_shape(random, (16, 1024), (64, 2048)), name)
    yield Eltwise(_image(random), "relu", "acdb")
    for name, kept in (("add", (0, 1)), ("mul", (1,)), ("sub", (0,))):
        shape = _matrix(random)
        yield Binary(shape, _broadcast(shape, kept), name)
    for layout, kept in (("", (1,)), ("acdb", (1,)), ("", (0, 1)), ("", (0, 3))):
        shape = _image(random)
        yield Binary(shape, _broadcast(shape, kept), random.choice(["add", "mul", "max"]), layout)


def sparse(random: Random) -> Iterator[Problem]:
    def problem(
        sides: tuple[int, int], length: tuple[int, int], columns: tuple[int, int]
    ) -> Sparse:
        rows, depth = _size(random, *sides), _size(random, *sides)
        density = _size(random, *length) / depth
        return Sparse(rows, depth, _size(random, *columns), density)

    for columns in ((1, 1), (2, 12), (13, 64), (65, 600)):
        yield problem((768, 4096), (30, 400), columns)
        yield problem((5000, 50_000), (3, 30), columns)
        yield replace(problem((5000, 50_000), (3, 30), columns), skewed=True)
        yield replace(problem((1000, 10_000), (5, 100), columns), encoding="coo")


def _broadcast(shape: Shape, kept_axes: tuple[int, ...]) -> Shape:
    return tuple(size if axis in kept_axes else 1 for axis, size in enumerate(shape))
