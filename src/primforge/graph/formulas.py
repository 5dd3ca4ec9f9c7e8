"""Nodes that read at computed indices, for the layers that spell other libraries' operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from primforge.core.description import Desc
from primforge.core.dtypes import BOOLEAN, S64, DType
from primforge.graph.building import Graph
from primforge.ir.expr import Expr, constant, greater, where
from primforge.ops.formula import Formula, Frame

NO_FAULT = S64.lowest
_FORMULA = Formula()
_UNREAD = np.zeros((), np.uint8)


def formula(
    graph: Graph,
    function: Callable[..., Expr],
    sources: Sequence[object],
    shape: Sequence[int],
    dtype: DType,
    *arguments: Hashable,
    over: Sequence[int] = (),
) -> Any:
    """See `ops/formula.py`. The sizes in `over` are those of the reduced axes."""
    Desc(tuple(shape), dtype.name)  # It refuses what no address could reach.
    parameters = _FORMULA.parameters(function, arguments, tuple(shape), dtype.name, tuple(over))
    # A result is of its first input's kind, so there must be one even if nothing reads it.
    tensors = {f"src{number}": each for number, each in enumerate(sources or [_UNREAD])}
    value = graph._apply(_FORMULA, parameters, tensors, dtype=dtype.name)
    graph._node(value, "value").origins = (parameters.label,)
    return value


def _find_bad_index(frame: Frame, allowed: range) -> Expr:
    index = frame.read(0, range(len(frame.shape))).cast(S64)
    fits = (index >= frame.number(allowed.start)) & (index < frame.number(allowed.stop))
    fault = where(fits, NO_FAULT, greater(index, NO_FAULT + 1))
    return frame.reduce("max", fault) if frame.shape else fault


def fault_among(graph: Graph, indices: Any, allowed: range) -> Any:
    """One of the indices that is out of range, or `NO_FAULT`."""
    return formula(graph, _find_bad_index, [indices], (), S64, allowed, over=indices.shape)


def are_no_faults(graph: Graph, faults: Sequence[Any]) -> Any:
    """One truth for several results of `fault_among`."""
    worst = functools.reduce(
        lambda *both: graph._map("worse fault", greater, both, S64.name), faults
    )
    return graph._map("no fault", lambda it: it == NO_FAULT, [worst], BOOLEAN.name)


def from_either_end(frame: Frame, index: Expr, size: int) -> tuple[Expr, Expr]:
    """An index that counts from the end if it is negative, and whether it is in range."""
    index, length = index.cast(S64), frame.number(size)
    place = where(index < 0, index + length, index)
    return place, (place >= 0) & (place < length)


def all_of(conditions: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, constant(1, BOOLEAN))


def gather(frame: Frame, axis: int) -> Expr:
    """As `numpy.take`, from the data and the indices."""
    after = axis + len(frame.shape_of(1))
    index = frame.read(1, range(axis, after))
    place, valid = from_either_end(frame, index, frame.shape_of(0)[axis])
    return frame.read(0, [*range(axis), place, *range(after, frame.rank)], valid)


def gather_elements(frame: Frame, axis: int) -> Expr:
    """As `numpy.take_along_axis`."""
    index = frame.read(1, range(frame.rank))
    return frame.along(0, axis, *from_either_end(frame, index, frame.shape_of(0)[axis]))


def gather_slices(frame: Frame, batch: int, count: int) -> Expr:
    """After the data come `count` tensors of one shape, which index the axes after `batch`."""
    outer, sizes = len(frame.shape_of(1)), frame.shape_of(0)[batch:]
    found = [
        from_either_end(frame, frame.read(1 + at, range(outer)), sizes[at]) for at in range(count)
    ]
    indices = [*range(batch), *(place for place, _ in found), *range(outer, frame.rank)]
    return frame.read(0, indices, all_of([fits for _, fits in found]))
