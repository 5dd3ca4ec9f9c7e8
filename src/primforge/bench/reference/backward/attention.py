"""The gradients of attention, one head at a time."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from primforge.bench.reference.attention import Scores, head_of, narrowed
from primforge.bench.reference.attention import attention as forward
from primforge.bench.reference.backward.frame import Gradients, Upstream, backward_of, summed_to
from primforge.bench.reference.estimate import Estimate, finite_sizes, matrix_product, total
from primforge.core.dtypes import DType


def _inner(left: Estimate, right: Estimate) -> Estimate:
    """Of each row with its namesake, added in any order."""
    rows = left.rearranged(lambda each: each[:, None])
    columns = right.rearranged(lambda each: each[..., None])
    return matrix_product(rows, columns).rearranged(lambda each: each[..., 0])


def _gathered(by_head: Estimate, shape: tuple[int, ...]) -> Estimate:
    """Summed over the heads and the batches that share a key or a value."""
    batches, heads, *rest = by_head.shape
    split = (batches, shape[1], heads // max(1, shape[1]), *rest)
    return summed_to(
        by_head.rearranged(lambda each: each.reshape(split)), (*shape[:2], 1, *rest)
    ).rearranged(lambda each: each.reshape(shape))


@backward_of(forward, "query", "key", "value", drops_inside=True)
def attention(
    upstream: Upstream,
    query: Estimate,
    key: Estimate,
    value: Estimate,
    mask: Any = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    kv_lengths: Any = None,
    rounded_to: DType | None = None,
) -> Gradients:
    tensors = {"query": query, "key": key, "value": value}
    scores = Scores(query, key, value, mask, causal, scale, kv_lengths, upstream.dropout)
    heads, work = query.shape[1], query.work
    found = {
        name: Estimate.of(np.zeros((*query.shape[:2], *each.shape[2:])), work)
        for name, each in tensors.items()
    }
    for place, softmax, values in scores.heads():
        gradient, queries, keys = (
            head_of(each, *place, heads) for each in (upstream.gradient, scores.query, key)
        )
        # The weights may come back from the logsumexp, whose error is theirs as a share.
        logsumexp, weights = softmax.logsumexp, softmax.weights
        weights = weights.blurred(2, of=weights.values * finite_sizes(logsumexp.values))
        weights = Estimate(weights.values, weights.error + weights.values * logsumexp.error, work)
        dropped = narrowed(scores.dropped(weights, *place), rounded_to)
        pulls = scores.dropped(matrix_product(gradient, values.rearranged(np.transpose)), *place)
        mean = total(weights * pulls, (1,))
        # That is also the result's product with its gradient, and a saved result has been rounded.
        result = narrowed(matrix_product(dropped, values), rounded_to)
        if "dst" in upstream.saved:
            result = head_of(upstream.saved["dst"], *place, heads)
        other = _inner(gradient, result)
        reach = np.maximum(mean.error, abs(other.values - mean.values) + other.error)
        of_scores = weights * (pulls - Estimate(mean.values, reach, work))
        if rounded_to:  # That may be before or after they are scaled.
            scaled = narrowed(of_scores * scores.scale, rounded_to).error / abs(scores.scale)
            of_scores = narrowed(of_scores, rounded_to)
            of_scores = replace(of_scores, error=np.maximum(of_scores.error, scaled))
        for name, each in {
            "query": matrix_product(of_scores, keys) * scores.scale,
            "key": matrix_product(of_scores.rearranged(np.transpose), queries),
            "value": matrix_product(dropped.rearranged(np.transpose), gradient),
        }.items():
            # Each head's share is stored before it is added to anything.
            share = narrowed(each, rounded_to)
            found[name].values[place], found[name].error[place] = share.values, share.error
    return {
        name: functools.partial(_gathered, found[name], each.shape)
        for name, each in tensors.items()
    }
