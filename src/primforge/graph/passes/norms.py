"""Layer norm and RMS norm, spelt out along the last axis. Their scale and shift join later."""

from __future__ import annotations

from primforge.graph.nodes import Node, Users, applied
from primforge.graph.passes.matching import (
    function_of,
    is_plain,
    is_wide_float,
    power_of,
    with_number,
)
from primforge.graph.views import Reshape


def _averaged(node: Node) -> Node | None:
    """What the node is the mean of, for each row, with the last axis kept."""
    mean = node.source if isinstance(node.step, Reshape) else node
    if not is_plain(mean, "reduction") or mean.source.dtype is not node.dtype:
        return None
    (algorithm, axes, *_), shape = mean.request.parameters, mean.source.shape
    last = len(shape) - 1
    is_along_rows = axes in ((-1,), (last,)) or (axes is None and last == 0)
    fits = algorithm == "mean" and is_along_rows and node.shape == (*shape[:-1], 1)
    return mean.source if fits and is_wide_float(mean) else None


def _under_the_root(node: Node, exponent: float) -> Node | None:
    """x, if the node is x to the power of `exponent`, in one step or in two."""
    for _ in range(2):
        if (pair := power_of(function_of(node))) is None or pair[1] not in (0.5, -0.5, -1):
            break
        node, exponent = pair[0], exponent / pair[1]
        if exponent == 1:
            return node
    return None


def recognise(node: Node, users: Users) -> None:
    name, arguments, _ = function_of(node)
    if name not in ("div", "mul") or not node.dtype.is_float:
        return
    for centred, factor in [arguments] if name == "div" else [arguments, arguments[::-1]]:
        floored = _under_the_root(factor, 0.5 if name == "div" else -0.5)
        if floored is None or not (pair := with_number(function_of(floored), "add")):
            continue
        squares, eps = _averaged(pair[0]), pair[1]
        if squares is None or power_of(function_of(squares)) != (centred, 2):
            continue
        if not eps >= 0 or centred.shape != node.shape or centred.dtype is not node.dtype:
            continue
        step = function_of(centred)
        is_centred = step.name == "sub" and _averaged(step.arguments[1]) is step.arguments[0]
        source = step.arguments[0] if is_centred else centred
        parameters, origin = (
            (eps, not is_centred, False),
            "layer_norm" if is_centred else "rms_norm",
        )
        node.become(applied("layer_norm", parameters, {"src": source}, node.dtype, (origin,)))
        return
