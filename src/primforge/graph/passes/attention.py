"""Attention spelt out as two products around a softmax, with any scales and a mask."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from primforge.graph.constants import as_array
from primforge.graph.nodes import Node, Users, applied, permute, reshape, viewed
from primforge.graph.passes.matching import (
    function_of,
    is_plain,
    is_wide_float,
    scalar_in,
    with_number,
)
from primforge.graph.views import Expand, View

_LARGEST_MASK_TO_READ = 1 << 22


def _scaled(node: Node) -> tuple[Node, float] | None:
    function = function_of(node)
    for name in ("mul", "div"):
        pair = with_number(function, name)
        if pair and pair[0].dtype is node.dtype and 0 < abs(pair[1]) < math.inf:
            return pair[0], pair[1] if name == "mul" else 1 / pair[1]
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    """The node as a value times a number, even if views come between the two."""
    views: list[View] = []
    found, factor, after = node, 1.0, 0
    while True:
        if isinstance(node.step, View) and not node.is_constant:
            views.append(node.step)
            node = node.source
        elif scaled := _scaled(node):
            found = node = scaled[0]
            factor, after = factor * scaled[1], len(views)
        else:
            break
    for step in reversed(views[:after]):
        found = viewed(step, found)
    return found, factor


def _softmax_in(node: Node, users: Users) -> Node | None:
    """PyTorch follows it by a step that gives 0 for a row that is all masked, as attention does."""
    name, arguments, _ = function_of(node)
    uses = 1
    if name == "select" and scalar_in(arguments[0]) == 0 and arguments[1].shape == node.shape:
        test, tested, _ = function_of(arguments[2])
        if test not in ("isnan", "ne") or set(tested) != {arguments[1]} or len(users[node]) > 1:
            return None
        node, uses = arguments[1], 1 + len(tested)
    if not is_plain(node, "softmax") or len(users[node]) > uses:
        return None
    axis, log, _ = node.request.parameters
    return node if not log and axis in (-1, len(node.shape) - 1) else None


class _Scores(NamedTuple):
    product: Node
    factor: float
    mask: Node | None = None


def _product_in(node: Node, mask: Node | None = None) -> _Scores | None:
    product, factor = _unscaled(node)
    fits = is_plain(product, "matmul") and not product.is_constant and is_wide_float(product)
    return _Scores(product, factor, mask) if fits and "bias" not in product.inputs else None


def _scores_in(node: Node) -> _Scores | None:
    name, arguments, _ = function_of(node)
    if name == "select" and scalar_in(arguments[1]) == -math.inf:
        return _product_in(arguments[0], arguments[2]) if _is_truth(arguments[2]) else None
    if name == "add":
        pairs = (each for each in (arguments, arguments[::-1]) if each[1].dtype.is_float)
        return next(filter(None, (_product_in(*pair) for pair in pairs)), None)
    return _product_in(node)


def _is_truth(node: Node) -> bool:
    return node.dtype.kind == "boolean"


def _read_mask(mask: Node | None, scores: tuple[int, ...]) -> tuple[Node | None, bool]:
    """The mask that is left, and whether attention is causal, which skips half of the work."""
    distinct = mask
    while distinct is not None and isinstance(distinct.step, Expand):
        distinct = distinct.source
    if (
        not distinct
        or not distinct.is_constant
        or math.prod(distinct.shape) > _LARGEST_MASK_TO_READ
    ):
        return mask, False
    values = as_array(distinct)
    attends = values if _is_truth(distinct) else values == 0
    if attends.all():
        return None, False
    is_binary = _is_truth(distinct) or (attends | (values == -np.inf)).all()
    rows, columns = scores[-2:]
    if (
        is_binary
        and distinct.shape[-2:] == (rows, columns)
        and (attends == np.tri(rows, columns)).all()
    ):
        return None, True
    return mask, False


def drop_constant_mask(node: Node, users: Users) -> None:
    """Traced models spell out the masks that they would not make in eager mode."""
    if not is_plain(node, "attention") or "mask" not in node.inputs:
        return
    causal, scale, save = node.request.parameters
    inputs = {name: each for name, each in node.inputs.items() if name != "mask"}
    scores = node.inputs["query"].shape[-2], node.inputs["key"].shape[-2]
    mask, is_triangle = _read_mask(node.inputs["mask"], scores)
    if mask is None and not (is_triangle and causal == "bottom_right"):
        parameters = causal or is_triangle, scale, save
        node.become(applied("attention", parameters, inputs, node.dtype, node.origins))


def _in_four_axes(node: Node) -> Node:
    return reshape(node, (1,) * (4 - len(node.shape)) + node.shape)


def recognise(node: Node, users: Users) -> None:
    if not is_plain(node, "matmul") or "bias" in node.inputs or node.source.is_constant:
        return
    softmax = _softmax_in(node.source, users)
    scores = softmax and _scores_in(softmax.source)
    if not softmax or not scores or not is_wide_float(softmax):
        return
    product, factor, mask = scores
    (query, first), (key, second) = (_unscaled(product.inputs[at]) for at in ("src", "weights"))
    value, rank = node.inputs["weights"], len(node.shape)
    if (
        product.shape != softmax.shape
        # Those are layers with weights, which are faster packed.
        or key.is_constant
        or value.is_constant
        or not all(2 <= len(each.shape) <= 4 for each in (query, key, value))
        or not all(map(is_wide_float, (query, key, value, softmax.source, node.source)))
        or not 0 < abs(factor * first * second) < 1e30
        or 0 in (*node.shape, *product.shape)
    ):
        return
    mask, causal = _read_mask(mask, product.shape)
    query, heads = _in_four_axes(query), ((1,) * (4 - rank) + node.shape)[:2]
    inputs = {
        "query": viewed(Expand((*heads, *query.shape[2:])), query),
        "key": permute(_in_four_axes(key), (0, 1, 3, 2)),
        "value": _in_four_axes(value),
        **({} if mask is None else {"mask": mask}),
    }
    parameters, origin = (causal, factor * first * second, False), "causal " * causal + "attention"
    whole = applied("attention", parameters, inputs, node.dtype, (origin,))
    node.forward(reshape(whole, node.shape))
