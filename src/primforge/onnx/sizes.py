"""Arithmetic on shapes, the only kind that runs in Python.

Exporters spell `x.view(batch, -1, 64)` as a dozen nodes on short integer tensors. Where all of a
node's inputs are such tensors, and known before any data is, it is evaluated here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from primforge.onnx.tensors import TYPES, Array

LONGEST = 64
"""Twice the greatest rank, which is what `Pad` takes."""
_TYPES = {np.dtype(name) for name in ("int64", "int32", "bool")}


def is_short(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size <= LONGEST and value.dtype in _TYPES


def _cast(values: Array, to: int, **_: object) -> Array | None:
    return values.astype(TYPES[to].numpy) if to in TYPES and TYPES[to].numpy in _TYPES else None


def _gather(values: Array, indices: Array, axis: int) -> Array | None:
    fits = values.ndim and all(-len(values) <= each < len(values) for each in indices.flat)
    return np.take(values, indices, axis) if fits else None


_RULES: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": lambda left, right: (left - np.fmod(left, right)) // right,
    "Equal": np.equal,
    "Gather": _gather,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
    "Mod": lambda left, right, fmod: (np.fmod if fmod else np.mod)(left, right),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}


def evaluate(kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Array | None:
    """None if the node is not arithmetic on shapes."""
    if kind not in _RULES or not all(is_short(each) and each.ndim <= 1 for each in inputs):
        return None
    with np.errstate(all="ignore"):
        result = _RULES[kind](*inputs, **attributes)
    return None if result is None else np.asarray(result)
