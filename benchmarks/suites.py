"""The suites of the race and their goals. A new suite is one entry in `SUITES`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import other_shapes
import window_problems as windows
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
    Softmax,
    Sparse,
)


@dataclass(frozen=True)
class Goal:
    """As multiples of the other side's speed."""

    mean: float
    worst: float


@dataclass(frozen=True)
class Suite:
    goal: Goal
    listed: Sequence[Problem]
    other: Callable[[Random], Iterable[Problem]]


_MATMUL = [
    Linear(128, 768, 768),
    Linear(128, 768, 3072),
    Linear(128, 3072, 768),
    Linear(32, 384, 1536),
    Linear(512, 1024, 1024),
    Linear(1, 768, 3072),
    Linear(1, 4096, 4096),
    Linear(4, 2048, 2048),
    Linear(16, 4096, 1024),
    Linear(16, 16, 16),
    Linear(64, 64, 64),
    Linear(127, 333, 509),
    Linear(2048, 13, 512),
    Linear(4096, 256, 1),
    Linear(2048, 2048, 2048),
    Linear(128, 768, 3072, "gelu_erf"),
    Batched(12, 128, 64, 128, "acb"),
    Batched(12, 128, 128, 64),
    Batched(1, 512, 512, 512, "acb"),
    Batched(1024, 8, 8, 8),
]

_REORDER = [
    Reorder((3, 3, 227, 227), "abcd", "acdb", "s8"),
    Reorder((1, 64, 56, 56), "abcd", "acdb", "s8"),
    Reorder((8, 256, 56, 56), "abcd", "acdb", "s8"),
    Reorder((1, 256, 28, 28), "acdb", "abcd"),
    Reorder((4, 67, 31, 31), "abcd", "aBcd16b"),
    Reorder((256, 256, 3, 3), "abcd", "ABcd16b16a"),
    Reorder((2048, 2048), "ab", "ba"),
    Reorder((512, 768), "ab", "ab", "bf16"),
    Reorder((8, 3, 224, 224), "acdb", "abcd", "f32", "u8"),
    Reorder((8, 128, 12, 64), "abcd", "acbd"),
]

_REDUCTION = [
    Reduction((4096, 1024), "sum", (1,)),
    Reduction((4096, 1024), "sum", (0,)),
    Reduction((16, 512, 256), "sum", (1,)),
    Reduction((8, 2048, 7, 7), "mean", (2, 3)),
    Reduction((16, 64, 28, 28), "mean", (0, 2, 3)),
    Reduction((128, 768), "max", (1,)),
    Reduction((100_000, 3), "max", (0,)),
    Reduction((1024, 1024), "sum", (0, 1)),
    Reduction((256, 384), "norm_lp_sum", (1,)),
]

_ROWS = [
    Softmax((12, 128, 128)),
    Softmax((8, 50257)),
    Softmax((4096, 10)),
    Softmax((2, 21, 64, 64), 1),
    LayerNorm((128, 768)),
    LayerNorm((1, 4096)),
    LayerNorm((4096, 96)),
    *(Eltwise((128, 1024), name) for name in ("gelu_erf", "tanh", "swish", "relu")),
    Binary((128, 768), (128, 768)),
    Binary((8, 64, 28, 28), (1, 64, 1, 1)),
]

_SPARSE = [
    Sparse(4096, 4096, 64, 0.01),
    Sparse(4096, 4096, 64, 0.01, "coo"),
    Sparse(768, 3072, 128, 0.1),
    Sparse(20_000, 20_000, 16, 0.0005),
    Sparse(20_000, 20_000, 1, 0.001),
    Sparse(4, 100_000, 131, 0.01, "coo"),
]

_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# Without these instructions oneDNN emulates bf16, and its 8-bit products are fast but inexact.
_BF16_GOAL = Goal(1.05 if _FLAGS & {"avx512_bf16", "bf16"} else 1.5, 0.85)
_INT8_GOAL = (
    Goal(1.05, 0.85) if _FLAGS & {"avx512_vnni", "avx_vnni", "asimddp"} else Goal(0.7, 0.55)
)
if "amx_tile" in _FLAGS:
    _BF16_GOAL = _INT8_GOAL = Goal(0.9, 0.6)


def _narrow(goal: Goal, shapes: Sequence[Problem], *types: str | int) -> Suite:
    listed = [Narrow(*astuple(each)[:3], *types) for each in shapes]
    return Suite(goal, listed, partial(other_shapes.narrow, *types))


def _convolutions(
    goal: Goal, shapes: Sequence[windows.Convolution], **changes: str | bool
) -> Suite:
    listed = [replace(each, **changes) for each in shapes]
    return Suite(goal, listed, partial(windows.other_convolutions, **changes))


SUITES = {
    "matmul": Suite(Goal(1.15, 0.85), _MATMUL, other_shapes.matmul),
    "reorder": Suite(Goal(1.5, 0.9), _REORDER, other_shapes.reorder),
    "reduction": Suite(Goal(1.5, 0.9), _REDUCTION, other_shapes.reduction),
    "rows": Suite(Goal(1.1, 0.85), _ROWS, other_shapes.rows),
    "bf16": _narrow(_BF16_GOAL, _MATMUL[:9], "bf16", "bf16", 0),
    "int8": _narrow(_INT8_GOAL, _MATMUL[:9], "u8", "s8", 0),
    "int4": _narrow(Goal(1.9, 0.85), _MATMUL[5:9] + _MATMUL[:2], "f32", "s4", 64),
    "sparse": Suite(Goal(1.5, 0.9), _SPARSE, other_shapes.sparse),
    "conv": Suite(Goal(1.1, 0.85), windows.RESNET + windows.MOBILE, windows.other_convolutions),
    "winograd": Suite(Goal(2.3, 1.7), windows.VGG, windows.other_winograd),
    "conv-int8": _convolutions(_INT8_GOAL, windows.RESNET[1:11] + windows.MOBILE[1:4], source="u8"),
    "conv-bf16": _convolutions(Goal(0.9, 0.6), windows.RESNET, source="bf16"),
    "pooling": Suite(Goal(1.0, 0.85), windows.POOLING, windows.other_pooling),
}
if importlib.util.find_spec("torch"):
    SUITES["conv-nchw"] = _convolutions(Goal(1.0, 0.0), windows.RESNET, plain=True)
