"""Normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.errors import Unsupported
from primforge.ir.expr import sqrt, where
from primforge.onnx.operators.axes import one_axis
from primforge.onnx.operators.casts import converted
from primforge.onnx.operators.elementwise import number, real_for
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of, element_type
from primforge.onnx.walk import Tensor, Walk


def _over_rows(
    walk: Walk, x: Tensor, factors: Sequence[Tensor], axis: int, epsilon: float, rms: bool
) -> Tensor:
    """The trailing axes normalised as one, times the first factor and plus the second."""
    row, graph = x.shape[axis:], walk.graph
    rows = walk.reshape(x, (*x.shape[:axis], math.prod(row)))
    if all(math.prod(each.shape[: -len(row)]) == 1 for each in factors):
        spread = [walk.expand(walk.reshape(each, each.shape[-len(row) :]), row) for each in factors]
        lines = [walk.reshape(each, rows.shape[-1:]) for each in spread]
        return walk.reshape(graph.layer_norm(rows, *lines, eps=epsilon, rms=rms), x.shape)
    result = walk.reshape(graph.layer_norm(rows, eps=epsilon, rms=rms), x.shape)
    for each, algorithm in zip(factors, ("mul", "add"), strict=False):
        result = graph.binary(result, walk.expand(each, x.shape), algorithm)
    return result


def _moments(walk: Walk, x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    graph, real = walk.graph, real_for(x)
    mean = graph.reduction(x, "mean", axes, keepdims=True, dtype=real.name)
    squares = walk.map("squared difference", lambda x, y: (x - y) * (x - y), x, mean, dtype=real)
    return mean, graph.reduction(squares, "mean", axes, keepdims=True)


@operator("LayerNormalization")
def layer_norm(
    walk: Walk,
    x: Tensor,
    scale: Tensor,
    shift: Tensor = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Tensor, ...]:
    axis = one_axis(axis, len(x.shape))
    result = _over_rows(walk, x, [scale] if shift is None else [scale, shift], axis, epsilon, False)
    if not (walk.wants(1) or walk.wants(2)):
        return (result,)
    mean, variance = _moments(walk, x, tuple(range(axis, len(x.shape))))
    floor = number(epsilon, real_for(x))
    inverse = walk.map("inverse deviation", lambda x, floor: 1 / sqrt(x + floor), variance, floor)
    return result, *(converted(walk, each, element_type(stash_type)) for each in (mean, inverse))


@operator("RMSNormalization")
def rms_norm(
    walk: Walk, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    result = _over_rows(walk, x, [scale], one_axis(axis, len(x.shape)), epsilon, True)
    return converted(walk, result, dtype_of(scale))


@operator("BatchNormalization", since=7, limits="Not in training.")
def batch_norm(
    walk: Walk,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    if training_mode or not spatial:
        raise Unsupported(
            "only fixed statistics for each channel are supported. Export the model in "
            "evaluation mode."
        )
    image = x if len(x.shape) > 1 else walk.reshape(x, (*x.shape, 1))
    result = walk.graph.batch_norm(image, scale, shift, mean=mean, variance=variance, eps=epsilon)
    return walk.reshape(result, x.shape)


@operator("InstanceNormalization")
def instance_norm(walk: Walk, x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float) -> Tensor:
    return walk.graph.group_norm(x, x.shape[1], scale, shift, eps=epsilon)


@operator("GroupNormalization")
def group_norm(
    walk: Walk,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    if walk.version < 21:  # The factors were given for each group then.
        grouped = (num_groups, x.shape[1] // num_groups)
        scale, shift = (
            walk.reshape(walk.expand(walk.reshape(each, (num_groups, 1)), grouped), x.shape[1:2])
            for each in (scale, shift)
        )
    return walk.graph.group_norm(x, num_groups, scale, shift, eps=epsilon)


@operator("LRN")
def local_response_norm(
    walk: Walk, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    return walk.graph.lrn(x, size, alpha=alpha, beta=beta, k=bias)


@operator("LpNormalization")
def lp_norm(walk: Walk, x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = walk.graph.reduction(x, "norm_lp_sum", axis, keepdims=True, p=p, dtype=real_for(x).name)
    return walk.map("over norm", lambda x, norm: where(norm == 0, 0, x / norm), x, norm)
