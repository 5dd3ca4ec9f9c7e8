"""A grouped matmul, one group after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from primforge.bench.reference.attributes import Attributes, Expected, dequantize, type_of
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, matrix_product
from primforge.core.dtypes import F32


def _by_row(given: Any, owners: Array) -> Any:
    """Each row takes its own group's part of whatever has three axes, however deep that lies."""
    if isinstance(given, list | tuple):
        return type(given)(_by_row(each, owners) for each in given)
    if is_dataclass(given) and not isinstance(given, type):
        parts = {each.name: _by_row(getattr(given, each.name), owners) for each in fields(given)}
        return replace(given, **parts)
    if not isinstance(given, np.ndarray) or given.ndim != 3:
        return given
    rows = np.arange(owners.size) * given.shape[1] // max(owners.size, 1)
    return given[owners % len(given), rows]


def _of_group(given: Any, group: int) -> Any:
    return given[group % len(given)] if np.ndim(given) == 3 else given


def _part(whole: Estimate, *index: slice | int) -> Estimate:
    return whole.rearranged(lambda each: each[index])


def _joined(parts: Sequence[Estimate], join: Callable[..., Array]) -> Estimate:
    values, errors = join([part.values for part in parts]), join([part.error for part in parts])
    return Estimate(values, errors, parts[0].work)


@np.errstate(all="ignore")
def grouped_matmul(
    src: Array, weights: Array, bias: Any = None, *, ends: Sequence[int], axis: int, **keywords: Any
) -> Expected:
    """`axis` is that of `src` which `ends` cuts. The other keywords are those of `matmul`."""
    runs = list(map(slice, [0, *ends], ends))
    of_weights = [keywords.pop(f"weights_{kind}", None) for kind in ("scale", "zero_point")]
    if axis == 0:
        # The rows after the last group are reckoned with it, and then set to 0.
        runs[-1] = slice(runs[-1].start, len(src))
        owners = np.repeat(range(len(runs)), [run.stop - run.start for run in runs])
        bias = _by_row(bias[:, None] if np.ndim(bias) == 2 else bias, owners)
        keywords = {name: _by_row(each, owners) for name, each in keywords.items()}
    of_src = [keywords.pop(f"src_{kind}", None) for kind in ("scale", "zero_point")]
    attributes = Attributes(**keywords)
    dtype, work = attributes.types(
        [src, weights],
        operands=[bias],
        scales=[of_src[0], of_weights[0]],
        accumulates=True,
        default=F32 if type_of(src).is_float and type_of(src).bits <= 8 else None,
    )
    if axis == 0:
        left, right = dequantize(src, work, *of_src), dequantize(weights, work, *of_weights)
        parts = [matrix_product(_part(left, run), _part(right, n)) for n, run in enumerate(runs)]
    else:
        parts = []
        for group, run in enumerate(runs):
            left, right = (
                dequantize(stored, work, *(_of_group(each, group) for each in factors))
                for stored, factors in ((src, of_src), (weights, of_weights))
            )
            parts.append(matrix_product(_part(left, slice(None), run), _part(right, run)))
    value = _joined(parts, np.stack if axis else np.concatenate)
    expected = attributes.finish(value if bias is None else value + Estimate.of(bias, work), dtype)
    if axis or ends[-1] == len(src):
        return expected
    counts = np.arange(len(src))[:, None] < ends[-1]
    return replace(
        expected, estimate=expected.estimate.rearranged(lambda each: np.where(counts, each, 0))
    )
