"""Sums, extrema and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.torch.forms import require
from primforge.torch.table import Site, Value, operator

_ALGORITHMS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def _floats(site: Site, x: Value) -> Value:
    require(site.result.dtype.is_float and x.shape, "it reduces integers, or a single number")
    return site.cast(x, site.result.dtype)


@operator("sum.dim_IntList", "mean.dim", "amax", "amin")
def reduce(site: Site, x: Value, axes: Sequence[int] | None, keep: bool, *_: object) -> Value:
    algorithm = _ALGORITHMS[site.kind]
    return site.graph.reduction(_floats(site, x), algorithm, axes or None, keepdims=keep)


@operator("sum", "mean")
def reduce_all(site: Site, x: Value, _: object) -> Value:
    return reduce(site, x, None, False)


@operator("_softmax", "_log_softmax", "_safe_softmax")
def softmax(site: Site, x: Value, axis: int, _: object) -> Value:
    return site.graph.softmax(
        _floats(site, x), axis, log="log" in site.name, inf_as_zero="safe" in site.name
    )


@operator("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(site: Site, gradient: Value, result: Value, axis: int, _: object) -> Value:
    require(result.shape, "it is of a single number")
    log = "log" in site.name
    return site.graph.softmax_backward(gradient, None, axis, log=log, saved=result).src
