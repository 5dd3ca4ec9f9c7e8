"""The same encoder in NumPy alone: the answer to check against, and the time to compare with.

It is written to be fast, so that the comparison is fair: f32 throughout, one BLAS call for each
linear layer, and updates in place.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from primforge.cli.demo.model import POSITIONS, TOKEN_TYPES, WORDS, Batch, Floats, Model
from primforge.cli.demo.timing import Clock, Step

# Abramowitz and Stegun's approximation 7.1.26 of erf, good to 1.5e-7. Highest power first.
_ERF_RATE = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_ROWS = 32
"""Few enough to stay in the cache through GELU's twenty passes."""


def gelu_in_place(values: Floats) -> None:
    """NumPy has no erf. This uses gelu(x) = max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2."""
    magnitude = np.abs(values)
    ratio = magnitude * np.float32(_ERF_RATE * 0.5**0.5)
    ratio += 1
    np.reciprocal(ratio, out=ratio)
    tail = ratio * np.float32(_ERF_COEFFICIENTS[0] / 2)
    for coefficient in _ERF_COEFFICIENTS[1:]:
        tail += coefficient / 2
        tail *= ratio
    bell = np.square(values, out=ratio)
    bell *= -0.5
    tail *= np.exp(bell, out=bell)
    tail *= magnitude
    np.maximum(values, 0, out=values)
    values -= tail


class NumpyEncoder:
    def __init__(self, model: Model) -> None:
        self._model, self._sizes = model, model.sizes
        self._projections = []
        for index in range(model.sizes.layers):
            modules = [
                f"encoder.layer.{index}.attention.self.{name}" for name in ("query", "key", "value")
            ]
            weights, biases = zip(*map(model.weight_and_bias, modules), strict=True)
            self._projections.append((np.concatenate(weights), np.concatenate(biases)))

    def rank(self, batches: Sequence[Batch], clock: Clock) -> tuple[Floats, Floats]:
        embeddings = np.concatenate([self._embed(batch, clock) for batch in batches])
        with clock(Step.POOLING):
            return embeddings, embeddings[1:] @ embeddings[0]

    def _embed(self, batch: Batch, clock: Clock) -> Floats:
        weights = self._model.weights
        with clock(Step.EMBEDDING):
            tokens = weights[WORDS][batch.tokens]
            tokens += weights[POSITIONS][: tokens.shape[1]] + weights[TOKEN_TYPES][0]
            mask_bias = np.where(batch.mask, np.float32(0), np.float32(-np.inf))[:, None, None]
        hidden = self._norm(tokens.reshape(-1, self._sizes.width), "embeddings.LayerNorm", clock)
        for index in range(self._sizes.layers):
            hidden = self._layer(index, hidden, mask_bias, clock)
        with clock(Step.POOLING):
            mean: Floats = (batch.mask[:, None] @ hidden.reshape(tokens.shape))[:, 0]
            mean /= batch.mask.sum(1, keepdims=True)
            mean /= np.maximum(np.linalg.norm(mean, axis=1, keepdims=True), 1e-12)
        return mean

    def _layer(self, index: int, hidden: Floats, mask_bias: Floats, clock: Clock) -> Floats:
        prefix = f"encoder.layer.{index}"
        with clock(Step.PROJECTION):
            projected = _linear(hidden, *self._projections[index])
        context = self._attend(projected, mask_bias, clock)
        hidden = self._add_and_norm(context, hidden, f"{prefix}.attention.output", clock)
        with clock(Step.GELU):
            inner = _linear(hidden, *self._model.weight_and_bias(f"{prefix}.intermediate.dense"))
            for first in range(0, len(inner), _GELU_ROWS):
                gelu_in_place(inner[first : first + _GELU_ROWS])
        return self._add_and_norm(inner, hidden, f"{prefix}.output", clock)

    def _attend(self, projected: Floats, mask_bias: Floats, clock: Clock) -> Floats:
        shape = (len(mask_bias), mask_bias.shape[-1], self._sizes.heads, -1)
        query, key, value = (
            part.reshape(shape).transpose(0, 2, 1, 3) for part in np.split(projected, 3, axis=1)
        )
        with clock(Step.SCORES):
            scores = query @ key.transpose(0, 1, 3, 2)
            scores /= query.shape[-1] ** 0.5
            scores += mask_bias
        with clock(Step.SOFTMAX):
            scores -= scores.max(-1, keepdims=True)
            np.exp(scores, out=scores)
            scores /= scores.sum(-1, keepdims=True)
        with clock(Step.CONTEXT):
            context = np.empty((len(projected), self._sizes.width), np.float32)
            np.matmul(scores, value, out=context.reshape(shape).transpose(0, 2, 1, 3))
        return context

    def _add_and_norm(self, rows: Floats, residual: Floats, module: str, clock: Clock) -> Floats:
        with clock(Step.RESIDUAL):
            summed = _linear(rows, *self._model.weight_and_bias(f"{module}.dense"))
            summed += residual
        return self._norm(summed, f"{module}.LayerNorm", clock)

    def _norm(self, rows: Floats, module: str, clock: Clock) -> Floats:
        scale, shift = self._model.weight_and_bias(module)
        with clock(Step.NORM):
            rows -= rows.mean(1, keepdims=True)
            variance = np.vecdot(rows, rows) / rows.shape[1]
            rows *= 1 / np.sqrt(variance + self._sizes.epsilon)[:, None]
            rows *= scale
            rows += shift
        return rows


def _linear(rows: Floats, weights: Floats, bias: Floats) -> Floats:
    result = rows @ weights.T
    result += bias
    return result
