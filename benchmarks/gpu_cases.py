"""The problems of gpu.py, each with the quickest way that eager PyTorch has to do the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import primforge as pf

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "s8": torch.int8}
_TOLERANCES = {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2, "s8": 1e-2}


@dataclass(frozen=True)
class Case:
    label: str
    create: Callable[..., Any]
    """Takes a description of each input, and the engine."""
    inputs: Sequence[torch.Tensor]
    rival: Callable[[], torch.Tensor]
    tolerance: float
    operations: int = 0


def _sample(shape: Sequence[int], dtype: str = "f32") -> torch.Tensor:
    if dtype == "s8":
        return torch.randint(-127, 128, tuple(shape), device="cuda", dtype=torch.int8)
    return torch.randn(tuple(shape), device="cuda", dtype=_TYPES[dtype])


def _label(shape: Sequence[int], *words: object) -> str:
    return " ".join(map(str, ["x".join(map(str, shape)), *words]))


def _reorder(shape: Sequence[int], source: str, result: str, layout: str) -> Case:
    x, order = _sample(shape, source), [ord(letter) - ord("a") for letter in layout]
    out = torch.empty_permuted(shape, order, dtype=_TYPES[result], device="cuda")
    options, rival = {}, partial(out.copy_, x)
    if result == "s8":
        scale = torch.linspace(0.02, 0.04, shape[1], device="cuda").reshape(1, -1, 1, 1)
        options = {"dst_scale": scale}

        def rival() -> torch.Tensor:
            return out.copy_((x / scale).round_().clamp_(-128, 127))

    create = partial(pf.Reorder, dtype=result, layout=layout, **options)
    return Case(
        _label(shape, source, "to", result, layout), create, [x], rival, _TOLERANCES[result]
    )


def reorder() -> Iterator[Case]:
    yield _reorder((8192, 16384), "f32", "f32", "ba")
    yield _reorder((10007, 9973), "f32", "f32", "ba")
    yield _reorder((128, 256, 56, 56), "f16", "f16", "acdb")
    yield _reorder((128, 256, 56, 56), "f32", "s8", "acdb")
    yield _reorder((512, 3, 227, 227), "f32", "s8", "acdb")
    yield _reorder((32, 2048, 16, 128), "bf16", "bf16", "acbd")
    yield _reorder((10007, 9973), "f32", "bf16", "ab")


def reduction() -> Iterator[Case]:
    for shape, dtype, algorithm, axes in [
        ((32768, 4096), "f32", "sum", (1,)),
        ((32768, 4096), "f32", "sum", (0,)),
        ((10007, 9973), "f32", "max", (1,)),
        ((10007, 9973), "f32", "sum", (0,)),
        ((100_000_007,), "f32", "sum", (0,)),
        ((256, 256, 56, 56), "bf16", "mean", (0, 2, 3)),
        ((1024, 2048, 7, 7), "f32", "mean", (2, 3)),
    ]:
        x = _sample(shape, dtype)
        rival = partial(getattr(x, "amax" if algorithm == "max" else algorithm), axes)
        create = partial(pf.Reduction, algorithm=algorithm, axes=axes)
        label = _label(shape, dtype, algorithm, "over", ",".join(map(str, axes)))
        yield Case(label, create, [x], rival, max(1e-3, _TOLERANCES[dtype]))


def softmax() -> Iterator[Case]:
    for shape, dtype, axis in [
        ((65536, 1024), "f32", -1),
        ((32, 16, 512, 512), "f16", -1),
        ((768, 197, 197, 2), "f32", 2),
        ((300_001, 197), "f32", -1),
        ((8192, 8191), "f32", -1),
        ((2048, 50257), "f32", -1),
        ((64, 21, 256, 256), "f32", 1),
    ]:
        x, label = _sample(shape, dtype), _label(shape, dtype, "over", axis)
        rival = partial(torch.softmax, x, axis)
        yield Case(label, partial(pf.Softmax, axis=axis), [x], rival, _TOLERANCES[dtype])


def layer_norm() -> Iterator[Case]:
    for shape, dtype in [
        ((131072, 768), "f32"),
        ((32768, 4096), "bf16"),
        ((131072, 1024), "f16"),
        ((65537, 1001), "f32"),
        ((1_000_003, 96), "f32"),
        ((8191, 12288), "f32"),
    ]:
        x, scale, shift = (_sample(each, dtype) for each in (shape, shape[1:], shape[1:]))
        rival = partial(functional.layer_norm, x, shape[1:], scale, shift)
        create = partial(pf.LayerNorm, scale=scale, shift=shift)
        yield Case(_label(shape, dtype), create, [x], rival, _TOLERANCES[dtype])


def eltwise() -> Iterator[Case]:
    for shape, dtype, algorithm, function in [
        ((8192, 16384), "f32", "relu", torch.relu),
        ((10007, 9973), "f32", "gelu_erf", functional.gelu),
        ((100_000_007,), "f32", "tanh", torch.tanh),
        ((16384, 11008), "bf16", "swish", functional.silu),
        ((16384, 12288), "f16", "gelu_erf", functional.gelu),
        ((14009, 13999), "f16", "relu", torch.relu),
    ]:
        x, create = _sample(shape, dtype), partial(pf.Eltwise, algorithm=algorithm)
        yield Case(
            _label(shape, dtype, algorithm), create, [x], partial(function, x), _TOLERANCES[dtype]
        )


def _matmul(sizes: tuple[int, int, int], dtype: str, fused: bool) -> Case:
    rows, depth, columns = sizes
    x, weights = _sample((rows, depth), dtype), _sample((columns, depth), dtype)
    real = "f32" if dtype == "s8" else dtype
    bias, residual = _sample((columns,), real), _sample((rows, columns), real)

    def rival() -> torch.Tensor:
        if dtype != "s8":
            y = functional.linear(x, weights, bias if fused else None)
        else:
            y = torch._int_mm(x, weights.T)
            y = torch.add(bias, y, alpha=2.0**-12) if fused else y
        return functional.gelu(y).add_(residual) if fused else y

    def create(source: pf.Desc, *added: pf.Desc, engine: str) -> pf.Matmul:
        if not fused:
            return pf.Matmul(source, weights.T, engine=engine)
        post_ops = [pf.post.eltwise("gelu_erf"), pf.post.binary("add", *added)]
        scale = 2.0**-12 if dtype == "s8" else None
        return pf.Matmul(source, weights.T, bias, src_scale=scale, post_ops=post_ops, engine=engine)

    inputs = [x, residual] if fused else [x]
    return Case(
        _label(sizes, dtype), create, inputs, rival, _TOLERANCES[real], 2 * rows * depth * columns
    )


def matmul(dtype: str, fused: bool = False) -> Iterator[Case]:
    # PyTorch's 8-bit product takes only depths and widths that are multiples of 8.
    odd = (3001, 2008, 4104) if dtype == "s8" else (3001, 2003, 4099)
    sizes = [(4096, 4096, 4096), (8192, 768, 3072), (2048, 11008, 4096), (128, 4096, 11008)]
    for each in [*sizes, (1999, 4096, 1024), odd]:
        yield _matmul(each, dtype, fused)


def large_matmul() -> Iterator[Case]:
    for sizes in [(2048,) * 3, (4096,) * 3, (8192,) * 3, (2049, 2051, 2053), (5000, 3001, 4100)]:
        yield _matmul(sizes, "f32", False)


def _sparse(rows: int, depth: int, columns: int, entries: int, skewed: bool, encoding: str) -> Case:
    # Cubing crowds the entries into the first rows, as in a graph with a few hubs.
    heights = (torch.rand(entries, device="cuda") ** (3 if skewed else 1) * (rows - 1)).long()
    places = torch.stack([heights, torch.randint(depth, (entries,), device="cuda")])
    matrix = torch.sparse_coo_tensor(places, _sample([entries]), (rows, depth)).coalesce()
    matrix, dense = (
        matrix.to_sparse_csr() if encoding == "csr" else matrix,
        _sample((depth, columns)),
    )
    rivals = partial(torch.mm, matrix, dense)
    label = _label((rows, depth, columns), f"{entries:,} entries", *["skewed"] * skewed)
    return Case(label, pf.Matmul, [matrix, dense], rivals, 1e-4, 2 * entries * columns)


def sparse(encoding: str) -> Iterator[Case]:
    yield _sparse(8192, 8192, 256, 671_088, False, encoding)
    yield _sparse(4096, 11008, 128, 4_500_000, False, encoding)
    yield _sparse(200_003, 200_003, 64, 4_000_000, False, encoding)
    yield _sparse(200_003, 200_003, 32, 4_000_000, True, encoding)
    yield _sparse(1_000_003, 1_000_003, 1, 20_000_000, False, encoding)
    yield _sparse(20011, 30011, 131, 1_000_000, False, encoding)


def small() -> Iterator[Case]:
    x, w, odd = _sample((64, 64)), _sample((64, 64)), _sample((33, 101))
    large, wide = _sample((128, 256), "f16"), _sample((256, 256), "f16")
    for label, create, inputs, function in [
        ("add", partial(pf.Binary, algorithm="add"), [x, w], torch.add),
        ("tanh", partial(pf.Eltwise, algorithm="tanh"), [odd], torch.tanh),
        ("softmax", pf.Softmax, [odd], partial(torch.softmax, dim=-1)),
        ("sum", partial(pf.Reduction, algorithm="sum", axes=1), [odd], partial(torch.sum, dim=1)),
        ("matmul", pf.Matmul, [x, w], torch.mm),
        ("f16 matmul", pf.Matmul, [large, wide], torch.mm),
    ]:
        rival = partial(function, *inputs, out=function(*inputs))
        yield Case(_label(inputs[0].shape, label), create, inputs, rival, 4e-3)
