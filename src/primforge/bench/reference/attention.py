"""Attention, one head at a time, so that only one head's scores are ever held."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from primforge.bench.reference.attributes import Attributes, Expected, dequantize, type_of
from primforge.bench.reference.conversion import Array, widen
from primforge.bench.reference.estimate import Estimate, finite_sizes, matrix_product
from primforge.bench.reference.primitives import quietly
from primforge.bench.reference.random_numbers import Dropout
from primforge.core.dtypes import BOOLEAN, F32, F64, DType

_MAIN = ("query", "key", "value")
# A running softmax rescales its sums at most once for so many keys.
_FEWEST_KEYS_OF_A_BLOCK = 16
# Weights below this may have been flushed to 0, in one step or over several rescalings.
_NEGLIGIBLE = 1e-36


class _Softmax(NamedTuple):
    weights: Estimate
    logsumexp: Estimate


def _softmax(scores: Estimate) -> _Softmax:
    """Of each row, where -inf is a key that does not count.

    What is taken off a row's scores cancels, whatever it is, so its own error is not passed on.
    """
    keys, unit = scores.shape[1], float(np.finfo(scores.work.numpy).eps)
    unit *= 1 if scores.work is F32 else 2  # In f64 the reference rounds as much as the kernel.
    largest = scores.values.max(1, keepdims=True, initial=-np.inf)
    shift = np.where(largest == -np.inf, 0.0, largest)
    shifted, counts = scores.values - shift, scores.values != -np.inf
    # A score meets its row's largest in several steps, each with a difference and an exponential.
    ulps = 2 * finite_sizes(shifted) + 16 + 2 * keys / _FEWEST_KEYS_OF_A_BLOCK
    slack = np.where(counts, scores.error + unit * ulps, 0.0)
    powers = np.exp(shifted)
    excess = np.exp(shifted + slack) - powers + _NEGLIGIBLE * counts
    total, least, surplus = (
        each.sum(1, keepdims=True) for each in (powers, np.exp(shifted - slack), excess)
    )
    is_empty = total == 0
    weights, least = powers / np.where(is_empty, 1.0, total), np.where(is_empty, 1.0, least)
    drift = surplus / least + unit * (keys / 2 + 2)
    logarithm = np.log(total)
    rounding = unit * (finite_sizes(shift) + 8 * finite_sizes(logarithm))

    def bounded(values: Array, error: Array) -> Estimate:
        error = np.where(np.isnan(values) | is_empty, 0.0, np.where(np.isnan(error), np.inf, error))
        is_unknown = np.isinf(scores.error).any(1, keepdims=True)
        return Estimate(values, np.where(is_unknown, np.inf, error), scores.work)

    return _Softmax(
        bounded(weights, excess / least + weights * drift),
        bounded(shift + logarithm, drift + rounding),
    )


def narrowed(exact: Estimate, dtype: DType | None) -> Estimate:
    """Allow for one rounding to f16 or bf16, in which tensor cores take both sides of a product."""
    if dtype is None:
        return exact
    sizes = finite_sizes(exact.values) + exact.error
    smallest_normal = 2.0 ** (2 - (1 << dtype.exponent_bits - 1))
    error = np.where(sizes > 0, np.maximum(sizes, smallest_normal), 0) / (2 << dtype.mantissa_bits)
    return replace(exact, error=exact.error + error)


def head_of(tensor: Estimate, batch: int, head: int, heads: int) -> Estimate:
    place = batch % tensor.shape[0], head * tensor.shape[1] // heads
    return tensor.rearranged(lambda each: each[place])


def _kept(tensor: Estimate, where: Array, otherwise: float) -> Estimate:
    values, error = np.where(where, tensor.values, otherwise), np.where(where, tensor.error, 0.0)
    return Estimate(values, error, tensor.work)


class Scores:
    """Of the real values of the three tensors."""

    def __init__(
        self,
        query: Estimate,
        key: Estimate,
        value: Estimate,
        mask: Any,
        causal: bool | str,
        scale: float | None,
        kv_lengths: Any,
        dropout: Dropout | None,
    ) -> None:
        self.scale = 1 / math.sqrt(max(1, query.shape[3])) if scale is None else float(scale)
        self.query, self.key, self.value = query * self.scale, key, value
        self.work, self.dropout = query.work, dropout
        self.shape = (*query.shape[:3], key.shape[2])
        """Of the scores."""
        self.mask = None if mask is None else np.broadcast_to(mask, self.shape)
        lengths = widen(np.asarray(key.shape[2] if kv_lengths is None else kv_lengths))
        self.lengths = np.broadcast_to(lengths, self.shape[:1])
        self.causal = causal

    def heads(self) -> Iterator[tuple[tuple[int, int], _Softmax, Estimate]]:
        """Each one's place, its softmax, and its values, which are 0 beyond the last key."""
        batches, heads, queries, keys = self.shape
        rows, columns = np.ogrid[:queries, :keys]
        for batch, head in np.ndindex(batches, heads):
            query, key, value = (
                head_of(each, batch, head, heads) for each in (self.query, self.key, self.value)
            )
            length = min(max(int(self.lengths[batch]), 0), keys)
            scores, sees = matrix_product(query, key.rearranged(np.transpose)), columns < length
            if self.causal:
                sees = sees & (
                    columns <= rows + (length - queries) * (self.causal == "bottom_right")
                )
            if self.mask is not None and type_of(self.mask) is BOOLEAN:
                sees = sees & self.mask[batch, head]
            elif self.mask is not None:
                bias = Estimate.of(self.mask[batch, head], self.work)
                scores, sees = scores + bias, sees & (bias.values != -np.inf)
            softmax = _softmax(_kept(scores, sees, -np.inf))
            yield (batch, head), softmax, _kept(value, length > columns.T, 0.0)

    def dropped(self, weights: Estimate, batch: int, head: int) -> Estimate:
        if (dropout := self.dropout) is None:
            return weights
        before = (batch * self.shape[1] + head) * math.prod(weights.shape)
        own = replace(dropout, offset=int(np.asarray(dropout.offset).reshape(())) + before)
        return Attributes(dropout=own).finish(weights, self.work).estimate


def _begin(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    kv_lengths: Any = None,
    **keywords: Any,
) -> tuple[Scores, Attributes, DType]:
    """With the attributes that are left for the result, and its type."""
    factors = [
        [keywords.pop(f"{name}_{kind}", None) for kind in ("scale", "zero_point")] for name in _MAIN
    ]
    attributes, first = Attributes(**keywords), type_of(query)
    dtype, work = attributes.types(
        [query, key, value], default=first if first.is_float and first.bits > 8 else F32
    )
    queries, keys, values = (
        dequantize(stored, work, *own).as_float()
        for stored, own in zip((query, key, value), factors, strict=True)
    )
    scores = Scores(queries, keys, values, mask, causal, scale, kv_lengths, attributes.dropout)
    return scores, replace(attributes, dropout=None), dtype


@quietly
def attention(*tensors: Any, rounded_to: DType | None = None, **keywords: Any) -> Expected:
    """`rounded_to` is the type in which a kernel holds the weights, if that is a narrow one."""
    problem, attributes, dtype = _begin(*tensors, **keywords)
    values, error = np.zeros((2, *problem.shape[:3], problem.value.shape[3]))
    for place, softmax, value in problem.heads():
        weights = narrowed(problem.dropped(softmax.weights, *place), rounded_to)
        mean = matrix_product(weights, value)
        # A kernel may skip a value whose weight is 0, or multiply it, which matters if it is NaN.
        may_vanish = weights.values < _NEGLIGIBLE + (weights.error if rounded_to else 0)
        may_skip = may_vanish.astype(np.float32) @ ~np.isfinite(value.values)
        values[place], error[place] = mean.values, np.where(may_skip > 0, np.inf, mean.error)
    return attributes.finish(Estimate(values, error, problem.work), dtype)


@quietly
def attention_logsumexp(query: Array, *tensors: Any, **keywords: Any) -> Expected:
    """What `save=True` returns beside the result, which is (B, H, Sq)."""
    problem, *_ = _begin(query, *tensors, **keywords)
    values, error = np.zeros((2, *problem.shape[:3]))
    for place, (_, logsumexp), _ in problem.heads():
        values[place], error[place] = logsumexp.values[:, 0], logsumexp.error[:, 0]
    return Expected(Estimate(values, error, problem.work), F64 if type_of(query) is F64 else F32)
