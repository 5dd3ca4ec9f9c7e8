"""Matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from primforge.core.dtypes import S64, U64
from primforge.ir.expr import Expr
from primforge.onnx.operators.casts import converted
from primforge.onnx.operators.elementwise import combine, number, real_for
from primforge.onnx.operators.reductions import reduced
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame

_Term = tuple[Tensor, Sequence[str]]


@operator("MatMul")
def matmul(walk: Walk, left: Tensor, right: Tensor, bias: Tensor = None) -> Tensor:
    dtype = wide = dtype_of(left)
    if dtype.is_integer:  # A narrow result would saturate, and ONNX's integers wrap.
        wide = S64 if dtype.lowest else U64
    return converted(walk, walk.graph.matmul(left, right, bias, dtype=wide.name), dtype)


@operator("Gemm")
def gemm(
    walk: Walk,
    left: Tensor,
    right: Tensor,
    bias: Tensor = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    rank = len(left.shape)
    if len(right.shape) != 2:
        raise ValueError("the right side must be a matrix")
    graph, dtype, real = walk.graph, dtype_of(left), real_for(left)
    if transA and rank > 1:
        left = walk.permute(left, (*range(rank - 2), rank - 1, rank - 2))
    right = walk.permute(right, (1, 0)) if transB else right
    bias = bias if beta else None
    if alpha == 1 and (beta == 1 or bias is None):
        return matmul(walk, left, right, bias)
    result = graph.binary(graph.matmul(left, right, dtype=real.name), number(alpha, real), "mul")
    if bias is not None:
        addend = graph.binary(number(beta, real), walk.expand(bias, result.shape), "mul")
        result = graph.binary(result, addend, "add")
    return converted(walk, result, dtype)


def _labels(subscripts: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, dots, after = subscripts.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots) or not all(map(str.isalpha, before + after)):
        raise ValueError(f"the subscripts {subscripts!r} are not for {rank} axes")
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _diagonal(frame: Frame, axes: tuple[int, ...]) -> Expr:
    indices = [frame.position(axis) if axis in axes[:at] else axis for at, axis in enumerate(axes)]
    return frame.read(0, indices)


def _without_repeats(walk: Walk, x: Tensor, labels: Sequence[str]) -> _Term:
    lengths = dict(zip(labels, x.shape, strict=True))
    if len(lengths) == len(labels):
        return x, labels
    if tuple(lengths[each] for each in labels) != x.shape:
        raise ValueError("the axes of a diagonal differ in size")
    axes = tuple(map(list(lengths).index, labels))
    return walk.formula(_diagonal, [x], list(lengths.values()), dtype_of(x), axes), list(lengths)


def _summed(walk: Walk, term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    axes = [axis for axis, each in enumerate(labels) if each not in kept]
    return reduced(walk, x, "sum", axes, 0), [each for each in labels if each in kept]


def _contracted(walk: Walk, left: _Term, right: _Term, kept: set[str]) -> _Term:
    """Two terms as one batched product."""
    left, right = _summed(walk, left, kept | {*right[1]}), _summed(walk, right, kept | {*left[1]})
    ours, theirs = (dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right))
    lengths = {
        each: np.broadcast_shapes(ours.get(each, 1), theirs.get(each, 1))[0]
        for each in ours | theirs
    }
    batch = [each for each in ours if each in theirs and each in kept]
    depth = [each for each in ours if each in theirs and each not in kept]
    rows = [each for each in ours if each not in theirs]
    columns = [each for each in theirs if each not in ours]

    def matrices(term: _Term, first: list[str], second: list[str]) -> Tensor:
        order = [*batch, *first, *second]
        moved = walk.permute(term[0], [term[1].index(each) for each in order])
        whole = walk.expand(moved, [lengths[each] for each in order])
        sides = [math.prod(lengths[each] for each in side) for side in (first, second)]
        return walk.reshape(whole, [*whole.shape[: len(batch)], *sides])

    sides, labels = (matrices(left, rows, depth), matrices(right, depth, columns)), batch + rows
    product = matmul(walk, *sides) if depth else combine(walk, "mul", *sides)
    return walk.reshape(product, [lengths[each] for each in labels + columns]), labels + columns


@operator("Einsum", limits="Operands are multiplied from left to right.")
def einsum(walk: Walk, *operands: Tensor, equation: str) -> Tensor:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    pairs = zip(sources.split(","), operands, strict=True)
    labelled = [_labels(text, len(x.shape)) for text, x in pairs]
    named = [each for labels in labelled for each in labels]
    if not arrow:
        once = [each for each in named if named.count(each) == 1 and each.isalpha()]
        target = "..." + "".join(sorted(once))
    hidden = len({each for each in named if each.isdigit()}) * ("..." in target)
    wanted = _labels(target, len(target.replace("...", "")) + hidden)
    term, *rest = map(functools.partial(_without_repeats, walk), operands, labelled)
    while rest:
        other = rest.pop(0)
        term = _contracted(walk, term, other, set(wanted).union(*(each[1] for each in rest)))
    x, labels = _summed(walk, term, set(wanted))
    return walk.permute(x, [labels.index(each) for each in wanted])
