"""The families of problems in the race. Each builds the same work for primforge and for oneDNN."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import scipy.sparse

import onednn_peer as peer
import primforge as pf

Shape = tuple[int, ...]

TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "s8": np.int8, "u8": np.uint8}
TYPES["s4"] = ml_dtypes.int4
_RANDOM = np.random.default_rng(0)


@dataclass
class Work:
    """One problem, built. `create` takes a description of each of `inputs`."""

    create: Callable[..., Any]
    inputs: Sequence[Any]
    peer: peer.Primitive
    operations: int = 0
    """Floating-point operations, where those rather than memory set the pace."""
    tolerance: float = 1e-4
    """As a share of the result's largest value."""
    pinned_axes: dict[int, Collection[int]] = field(default_factory=dict)
    """By input: the axes whose sizes stay fixed, because a constant or a broadcast sets them."""
    rivals: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """Other libraries' calls. We race the fastest of these and oneDNN."""
    truth: Callable[[], np.ndarray] | None = None
    """What to check our result against, if not oneDNN's."""

    @property
    def bytes_moved(self) -> int:
        result = int(np.prod(self.peer.shape)) * self.peer.dtype.itemsize
        return result + sum(pf.Desc.of(array).nbytes or 0 for array in self.inputs)

    def with_fixed_sizes(self) -> Any:
        return self.create(*map(pf.Desc.of, self.inputs))

    def with_runtime_sizes(self) -> Any:
        descriptions = []
        for position, array in enumerate(self.inputs):
            pinned = self.pinned_axes.get(position, ())
            shape = tuple(size if axis in pinned else None for axis, size in enumerate(array.shape))
            if scipy.sparse.issparse(array):
                descriptions.append(getattr(pf.Desc, array.format)(shape, array.dtype))
            else:
                descriptions.append(pf.Desc(shape, array.dtype, _tag(array)))
        return self.create(*descriptions)


class Problem(Protocol):
    """Anything with a label (its `str`) that can be built. Building allocates, so it is late."""

    def build(self) -> Work: ...


def row_major(rank: int) -> str:
    return "abcdefghijkl"[:rank]


def _tag(array: np.ndarray) -> str:
    letters = row_major(array.ndim)
    if array.flags.c_contiguous:
        return letters
    return "".join(sorted(letters, key=lambda letter: -array.strides[letters.index(letter)]))


def sample(shape: Shape, dtype: str = "f32", layout: str = "") -> np.ndarray:
    """Random values on a cache line. u8 stays below 128, where oneDNN's sums do not saturate."""
    order = [ord(letter) - ord("a") for letter in layout or row_major(len(shape))]
    stored = [shape[axis] for axis in order]
    limits = {"u8": (0, 128), "s8": (-127, 128), "s4": (-8, 8)}.get(dtype)
    values = _RANDOM.integers(*limits, stored) if limits else _RANDOM.standard_normal(stored, "f4")
    raw = np.empty(values.size * np.dtype(TYPES[dtype]).itemsize + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: raw.size - 64].view(TYPES[dtype]).reshape(stored)
    array[...] = values.astype(TYPES[dtype])
    return array.transpose(np.argsort(order))


def _label(*parts: str | Shape) -> str:
    return " ".join(
        part if isinstance(part, str) else "x".join(map(str, part)) for part in parts if part
    )


@dataclass(frozen=True)
class Linear:
    """Constant weights, which each library packs once, and a bias."""

    rows: int
    depth: int
    columns: int
    activation: str = ""

    def __str__(self) -> str:
        return _label("linear", (self.rows, self.depth, self.columns), self.activation)

    def build(self) -> Work:
        source, weights = sample((self.rows, self.depth)), sample((self.depth, self.columns))
        bias = sample((self.columns,))
        activations = [self.activation] if self.activation else []
        post_ops = [pf.post.eltwise(name) for name in activations]
        return Work(
            lambda desc: pf.Matmul(desc, weights, bias, post_ops=post_ops),
            [source],
            peer.matmul(source, weights, bias, weights_layout="any", post_ops=activations),
            operations=2 * self.rows * self.depth * self.columns,
            pinned_axes={0: [1]},
        )


@dataclass(frozen=True)
class Narrow:
    """A `Linear` in narrow types, with an f32 result. Integer weights have scales."""

    rows: int
    depth: int
    columns: int
    source: str
    weights: str
    group: int = 0
    """Steps of the depth that share a scale; 0 for all."""
    packed: bool = True

    def __str__(self) -> str:
        shape, types = (self.rows, self.depth, self.columns), f"{self.source}:{self.weights}"
        return _label(
            "linear",
            shape,
            types,
            f"/{self.group}" * bool(self.group),
            "unpacked" * (not self.packed),
        )

    def build(self) -> Work:
        source = sample((self.rows, self.depth), self.source)
        weights, bias = sample((self.depth, self.columns), self.weights), sample((self.columns,))
        ours, theirs = {"dtype": "f32"}, {"dtype": np.float32}
        if self.weights[0] == "s":
            scale = (
                0.01 + abs(sample((self.depth // (self.group or self.depth), self.columns))) / 100
            )
            ours["weights_scale"], theirs["scales"] = scale, {"weights": scale}
            theirs |= (
                {}
                if self.source[0] in "su"
                else {"fpmath": "bf16" if self.source == "bf16" else "strict"}
            )
        # oneDNN refuses the 4-bit reorder that it asks for.
        theirs["weights_layout"] = "any" if self.packed and self.weights != "s4" else None
        constants = [weights] * self.packed
        return Work(
            lambda *descs: pf.Matmul(*descs, *constants, bias, **ours),
            [source] if self.packed else [source, weights],
            peer.matmul(source, weights, bias, **theirs),
            operations=2 * self.rows * self.depth * self.columns,
            pinned_axes={0: [1], 1: [0, 1]},
        )


@dataclass(frozen=True)
class Batched:
    """Both operands come at run time, so any packing is timed."""

    batch: int
    rows: int
    depth: int
    columns: int
    weights_layout: str = "abc"
    source_layout: str = "abc"

    def __str__(self) -> str:
        shape = (self.batch, self.rows, self.depth, self.columns)
        return _label("batched", shape, f"{self.source_layout}:{self.weights_layout}")

    def build(self) -> Work:
        source = sample((self.batch, self.rows, self.depth), layout=self.source_layout)
        weights = sample((self.batch, self.depth, self.columns), layout=self.weights_layout)
        operations = 2 * source.size * self.columns
        return Work(pf.Matmul, [source, weights], peer.matmul(source, weights), operations)


@dataclass(frozen=True)
class Sparse:
    """A sparse source times dense weights. Both come at run time, and SciPy is a rival."""

    rows: int
    depth: int
    columns: int
    density: float
    encoding: str = "csr"
    skewed: bool = False
    """Row lengths follow a power law, as in a graph: a few rows hold much of the matrix."""

    def __str__(self) -> str:
        sizes = self.rows, self.depth, self.columns
        return _label(self.encoding, sizes, f"{100 * self.density:.2g}%", "skewed" * self.skewed)

    def build(self) -> Work:
        shape, count = (self.rows, self.depth), round(self.rows * self.depth * self.density)
        shares = 1 / np.arange(1, self.rows + 1) if self.skewed else np.ones(self.rows)
        rows = _RANDOM.choice(self.rows, count, p=shares / shares.sum()).astype(np.int32)
        columns = _RANDOM.integers(0, self.depth, count, np.int32)
        listed = scipy.sparse.coo_array((sample((count,)), (rows, columns)), shape)
        source, weights = listed.tocsr().asformat(self.encoding), sample((self.depth, self.columns))
        return Work(
            pf.Matmul,
            [source, weights],
            peer.matmul(source, weights),
            operations=2 * source.nnz * self.columns,
            rivals={"scipy": lambda: source @ weights},
        )


@dataclass(frozen=True)
class Reorder:
    """An s8 result has a scale for each channel."""

    shape: Shape
    source_layout: str
    layout: str
    dtype: str = "f32"
    source_dtype: str = "f32"

    def __str__(self) -> str:
        source, result = f"{self.source_dtype}:{self.source_layout}", f"{self.dtype}:{self.layout}"
        return _label("reorder", self.shape, source, "to", result)

    def build(self) -> Work:
        source = sample(self.shape, self.source_dtype, self.source_layout)
        scales = {}
        if self.dtype == "s8":
            # Powers of two divide exactly, so the two results must be equal.
            shape = (1, self.shape[1]) + (1,) * (len(self.shape) - 2)
            scales["dst"] = 2.0 ** _RANDOM.integers(-6, -3, shape).astype(np.float32)
        keywords = {f"{name}_scale": scale for name, scale in scales.items()}
        return Work(
            partial(pf.Reorder, dtype=self.dtype, layout=self.layout, **keywords),
            [source],
            peer.reorder(source, TYPES[self.dtype], self.layout, scales=scales),
            tolerance=0,
            pinned_axes={0: [1] if scales else []},
        )


@dataclass(frozen=True)
class Reduction:
    shape: Shape
    algorithm: str
    axes: tuple[int, ...]
    layout: str = ""

    def __str__(self) -> str:
        axes = ",".join(map(str, self.axes))
        return _label(self.algorithm, self.shape, self.layout, f"over {axes}")

    def build(self) -> Work:
        source = sample(self.shape, layout=self.layout)
        in_numpy = getattr(source, self.algorithm, None)
        return Work(
            lambda desc: pf.Reduction(desc, self.algorithm, self.axes, keepdims=True),
            [source],
            peer.reduction(source, self.algorithm, self.axes),
            tolerance=1e-3,
            # oneDNN's norms add term after term in f32, which is too rough to check a long one by.
            truth=None if in_numpy else partial(_norm, source, self.axes),
            rivals={"numpy": partial(in_numpy, self.axes)} if in_numpy else {},
        )


def _norm(source: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return np.sqrt(np.square(source, dtype=np.float64).sum(axes, keepdims=True))


@dataclass(frozen=True)
class Softmax:
    shape: Shape
    axis: int = -1
    layout: str = ""
    log: bool = False

    def __str__(self) -> str:
        axis = "" if self.axis == -1 else f"over {self.axis}"
        return _label("log_softmax" if self.log else "softmax", self.shape, self.layout, axis)

    def build(self) -> Work:
        source = sample(self.shape, layout=self.layout)
        return Work(
            lambda desc: pf.Softmax(desc, self.axis, log=self.log),
            [source],
            peer.softmax(source, self.axis, log=self.log),
        )


@dataclass(frozen=True)
class LayerNorm:
    shape: Shape
    rms: bool = False

    def __str__(self) -> str:
        return _label("rms_norm" if self.rms else "layer_norm", self.shape)

    def build(self) -> Work:
        source, scale = sample(self.shape), sample(self.shape[-1:])
        shift = None if self.rms else sample(self.shape[-1:])
        return Work(
            lambda desc: pf.LayerNorm(desc, scale, shift, rms=self.rms),
            [source],
            peer.layer_norm(source, scale, shift, rms=self.rms),
            pinned_axes={0: [source.ndim - 1]},
        )


@dataclass(frozen=True)
class Eltwise:
    shape: Shape
    algorithm: str
    layout: str = ""

    def __str__(self) -> str:
        return _label(self.algorithm, self.shape, self.layout)

    def build(self) -> Work:
        source = sample(self.shape, layout=self.layout)
        return Work(
            lambda desc: pf.Eltwise(desc, self.algorithm),
            [source],
            peer.eltwise(source, self.algorithm),
        )


@dataclass(frozen=True)
class Binary:
    shape: Shape
    other: Shape
    algorithm: str = "add"
    layout: str = ""

    def __str__(self) -> str:
        return _label(self.algorithm, self.shape, self.layout, "and", self.other)

    def build(self) -> Work:
        first, second = (sample(shape, layout=self.layout) for shape in (self.shape, self.other))
        return Work(
            lambda *descriptions: pf.Binary(*descriptions, self.algorithm),
            [first, second],
            peer.binary(first, second, self.algorithm),
            pinned_axes={1: [axis for axis, size in enumerate(self.other) if size == 1]},
        )
