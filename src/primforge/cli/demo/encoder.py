"""The whole encoder on primforge's public interface, as an application would write it.

Each primitive is created once, with `None` for the sizes that the input decides and with its
weights as constants, which packs them. Heads are strided views, so nothing is transposed or copied.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import primforge as pf
from primforge.cli.demo.model import POSITIONS, TOKEN_TYPES, WORDS, Batch, Floats, Model, Sizes
from primforge.cli.demo.timing import Clock, Step


def _f32(*shape: int | None, layout: str | None = None) -> pf.Desc:
    return pf.Desc(shape, "f32", layout)


def _layer_norm(model: Model, module: str) -> pf.LayerNorm:
    rows = _f32(None, model.sizes.width)
    return pf.LayerNorm(rows, *model.weight_and_bias(module), eps=model.sizes.epsilon)


class _Attention:
    """It has no weights, so one serves every layer."""

    def __init__(self, sizes: Sizes) -> None:
        self._heads, self._head_width = sizes.heads, sizes.width // sizes.heads
        by_head = _f32(None, self._heads, None, self._head_width, layout="acbd")
        transposed = _f32(None, self._heads, self._head_width, None, layout="adbc")
        scores = _f32(None, self._heads, None, None)
        scale_and_mask = [
            pf.post.eltwise("linear", self._head_width**-0.5, 0.0),
            pf.post.binary("add", _f32(None, 1, 1, None)),
        ]
        self._score = pf.Matmul(by_head, transposed, post_ops=scale_and_mask)
        self._softmax = pf.Softmax(scores)
        self._mix = pf.Matmul(scores, by_head, layout="acbd")

    def __call__(self, projected: Floats, mask_bias: Floats, clock: Clock) -> Floats:
        texts, length = len(mask_bias), mask_bias.shape[-1]
        split = projected.reshape(texts, length, 3, self._heads, self._head_width)
        query, key, value = split.transpose(2, 0, 3, 1, 4)
        with clock(Step.SCORES):
            scores = self._score(query, key.swapaxes(2, 3), mask_bias)
        with clock(Step.SOFTMAX):
            self._softmax(scores, out=scores)
        with clock(Step.CONTEXT):
            context = np.empty((texts, length, self._heads, self._head_width), np.float32)
            self._mix(scores, value, out=context.swapaxes(1, 2))
        return context.reshape(texts * length, -1)


class _Layer:
    def __init__(self, model: Model, prefix: str, attention: _Attention) -> None:
        def parameters(module: str) -> tuple[Floats, Floats]:
            return model.weight_and_bias(f"{prefix}.{module}")

        rows, inner_rows = _f32(None, model.sizes.width), _f32(None, model.sizes.inner_width)
        residual, gelu = [pf.post.binary("add", rows)], [pf.post.eltwise("gelu_erf")]
        three = [parameters(f"attention.self.{name}") for name in ("query", "key", "value")]
        weights, bias = (pf.concat(parts, 0) for parts in zip(*three, strict=True))
        self._project = pf.InnerProduct(rows, weights, bias)
        self._attention = attention
        self._merge = pf.InnerProduct(
            rows, *parameters("attention.output.dense"), post_ops=residual
        )
        self._first_norm = _layer_norm(model, f"{prefix}.attention.output.LayerNorm")
        self._widen = pf.InnerProduct(rows, *parameters("intermediate.dense"), post_ops=gelu)
        self._narrow = pf.InnerProduct(inner_rows, *parameters("output.dense"), post_ops=residual)
        self._second_norm = _layer_norm(model, f"{prefix}.output.LayerNorm")

    def __call__(self, hidden: Floats, mask_bias: Floats, clock: Clock) -> None:
        """Update `hidden`, which has a row for each token, in place."""
        with clock(Step.PROJECTION):
            projected = self._project(hidden)
        context = self._attention(projected, mask_bias, clock)
        with clock(Step.RESIDUAL):
            summed = self._merge(context, hidden)
        with clock(Step.NORM):
            self._first_norm(summed, out=hidden)
        with clock(Step.GELU):
            inner = self._widen(hidden)
        with clock(Step.RESIDUAL):
            self._narrow(inner, hidden, out=summed)
        with clock(Step.NORM):
            self._second_norm(summed, out=hidden)


class Encoder:
    def __init__(self, model: Model) -> None:
        self._width = width = model.sizes.width
        self._words, self._positions = model.weights[WORDS], model.weights[POSITIONS]
        tokens, vectors, mask = _f32(None, None, width), _f32(None, width), _f32(None, 1, None)

        token_type = [pf.post.binary("add", model.weights[TOKEN_TYPES][0])]
        self._place = pf.Binary(tokens, vectors, "add", post_ops=token_type)
        self._norm = _layer_norm(model, "embeddings.LayerNorm")
        # The logarithm turns a mask's 1 and 0 into the 0 and minus infinity that scores need.
        self._mask_bias = pf.Eltwise(mask, "log")
        attention = _Attention(model.sizes)
        self._layers = [
            _Layer(model, f"encoder.layer.{index}", attention)
            for index in range(model.sizes.layers)
        ]
        self._count = pf.Reduction(mask, "sum", 2, keepdims=True)
        self._mean = pf.Matmul(mask, tokens, post_ops=[pf.post.binary("div", _f32(None, 1, 1))])
        self._length = pf.Reduction(vectors, "norm_lp_max", 1, keepdims=True, eps=1e-24)
        self._divide = pf.Binary(vectors, _f32(None, 1), "div")
        self._cosines = pf.InnerProduct(_f32(1, width), vectors)

    def rank(self, batches: Sequence[Batch], clock: Clock) -> tuple[Floats, Floats]:
        """Each text's embedding, and the cosines between the first and the others."""
        embeddings = np.empty((sum(len(batch.mask) for batch in batches), self._width), np.float32)
        done = 0
        for batch in batches:
            self._embed(batch, embeddings[done : done + len(batch.mask)], clock)
            done += len(batch.mask)
        with clock(Step.POOLING):
            return embeddings, self._cosines(embeddings[:1], embeddings[1:])[0]

    def _embed(self, batch: Batch, out: Floats, clock: Clock) -> None:
        mask = batch.mask[:, None]
        with clock(Step.EMBEDDING):
            tokens = self._words[batch.tokens]
            self._place(tokens, self._positions[: mask.shape[-1]], out=tokens)
            mask_bias = self._mask_bias(mask)[:, None]
        hidden = tokens.reshape(-1, self._width)
        with clock(Step.NORM):
            self._norm(hidden, out=hidden)
        for layer in self._layers:
            layer(hidden, mask_bias, clock)
        with clock(Step.POOLING):
            mean = self._mean(mask, hidden.reshape(tokens.shape), self._count(mask))[:, 0]
            self._divide(mean, self._length(mean), out=out)
