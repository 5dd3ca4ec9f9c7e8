"""The whole encoder on primforge's public interface, as an application would write it.

Each primitive is created once, with `None` for the sizes that the input decides and with its
weights as constants, which packs them. Heads are strided views, so nothing is transposed or copied.
The same code runs on every engine: tokens' vectors go there, and only embeddings come back.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

import primforge as pf
from primforge.cli.demo.linear import Linear, Rows
from primforge.cli.demo.model import POSITIONS, TOKEN_TYPES, WORDS, Batch, Floats, Model, Sizes
from primforge.cli.demo.precision import F32, Precision
from primforge.cli.demo.timing import Clock, Step


def _f32(*shape: int | None, layout: str | None = None) -> pf.Desc:
    return pf.Desc(shape, "f32", layout)


def _layer_norm(model: Model, module: str, engine: pf.Engine) -> pf.LayerNorm:
    rows, eps = _f32(None, model.sizes.width), model.sizes.epsilon
    return pf.LayerNorm(rows, *model.weight_and_bias(module), eps=eps, engine=engine)


class _Workspace:
    """The tensors of a batch of one shape, and the views of them. Every layer uses the same."""

    def __init__(
        self, sizes: Sizes, precision: Precision, texts: int, length: int, engine: pf.Engine
    ) -> None:
        def new(*shape: int) -> pf.Tensor:
            return pf.Tensor(_f32(*shape), engine=engine)

        rows, width, heads = texts * length, sizes.width, sizes.heads
        self.hidden, self.context, self.summed = (new(rows, width) for _ in range(3))
        self.projected = new(rows, 3 * width)
        # The residuals need f32, so a product reads a narrow copy. Only one product reads `inner`.
        self.spare = Rows(precision, rows, width, engine)
        self.inner = Rows(precision, rows, sizes.inner_width, engine)
        self.scores, self.mask = new(texts, heads, length, length), new(texts, 1, length)
        self.mask_bias = new(texts, 1, length)
        self.score_bias = pf.Tensor(_f32(texts, 1, 1, length), self.mask_bias)
        self.tokens = pf.Tensor(_f32(texts, length, width), self.hidden)

        def by_head(tensor: pf.Tensor, first: int) -> pf.Desc:
            columns = tensor.desc.subtensor((rows, width), (0, first))
            return columns.reshape((texts, length, heads, -1)).permute((0, 2, 1, 3))

        query, key, value = (by_head(self.projected, part * width) for part in range(3))
        self.query, self.key, self.value = (
            pf.Tensor(each, self.projected) for each in (query, key.permute((0, 1, 3, 2)), value)
        )
        self.mixed = pf.Tensor(by_head(self.context, 0), self.context)


class _Attention:
    """It has no weights, so one serves every layer."""

    def __init__(self, sizes: Sizes, engine: pf.Engine) -> None:
        heads, head_width = sizes.heads, sizes.width // sizes.heads
        by_head = _f32(None, heads, None, head_width, layout="acbd")
        transposed = _f32(None, heads, head_width, None, layout="adbc")
        scores = _f32(None, heads, None, None)
        scale_and_mask = [
            pf.post.eltwise("linear", head_width**-0.5, 0.0),
            pf.post.binary("add", _f32(None, 1, 1, None)),
        ]
        self._score = pf.Matmul(by_head, transposed, post_ops=scale_and_mask, engine=engine)
        self._softmax = pf.Softmax(scores, engine=engine)
        self._mix = pf.Matmul(scores, by_head, layout="acbd", engine=engine)

    def __call__(self, space: _Workspace, clock: Clock) -> None:
        with clock(Step.SCORES):
            self._score(space.query, space.key, space.score_bias, out=space.scores)
        with clock(Step.SOFTMAX):
            self._softmax(space.scores, out=space.scores)
        with clock(Step.CONTEXT):
            self._mix(space.scores, space.value, out=space.mixed)


class _Layer:
    def __init__(
        self,
        model: Model,
        prefix: str,
        attention: _Attention,
        precision: Precision,
        engine: pf.Engine,
    ) -> None:
        def parameters(module: str) -> tuple[Floats, Floats]:
            return model.weight_and_bias(f"{prefix}.{module}")

        residual = [pf.post.binary("add", _f32(None, model.sizes.width))]
        gelu = [pf.post.eltwise("gelu_erf")]
        three = [parameters(f"attention.self.{name}") for name in ("query", "key", "value")]
        weights, bias = (pf.concat(parts, 0, engine=engine) for parts in zip(*three, strict=True))
        linear = functools.partial(Linear, precision, engine=engine)
        self._project, self._attention = linear(weights, bias), attention
        self._merge = linear(*parameters("attention.output.dense"), post_ops=residual)
        self._first_norm = _layer_norm(model, f"{prefix}.attention.output.LayerNorm", engine)
        self._widen = linear(*parameters("intermediate.dense"), post_ops=gelu, gives_rows=True)
        self._narrow = linear(*parameters("output.dense"), post_ops=residual)
        self._second_norm = _layer_norm(model, f"{prefix}.output.LayerNorm", engine)
        products = (self._project, self._merge, self._widen, self._narrow)
        self.weight_bytes = sum(product.weight_bytes for product in products)

    def __call__(self, space: _Workspace, clock: Clock) -> None:
        """Update `space.hidden`, which has a row for each token."""
        with clock(Step.PROJECTION):
            self._project.of_floats(space.hidden, space.spare, out=space.projected)
        self._attention(space, clock)
        with clock(Step.RESIDUAL):
            self._merge.of_floats(space.context, space.spare, space.hidden, out=space.summed)
        with clock(Step.NORM):
            self._first_norm(space.summed, out=space.hidden)
        with clock(Step.GELU):
            self._widen.of_floats(space.hidden, space.spare, out=space.inner.out)
        with clock(Step.RESIDUAL):
            self._narrow.of_rows(space.inner, space.hidden, out=space.summed)
        with clock(Step.NORM):
            self._second_norm(space.summed, out=space.hidden)


class Encoder:
    def __init__(self, model: Model, engine: str = "cpu", precision: Precision = F32) -> None:
        self._sizes, on = model.sizes, pf.Engine(engine)
        self._words, self._positions = model.weights[WORDS], model.weights[POSITIONS]
        width = model.sizes.width
        tokens, vectors, mask = _f32(None, None, width), _f32(None, width), _f32(None, 1, None)
        means, counts = _f32(None, 1, width), _f32(None, 1, 1)
        self._workspace = functools.lru_cache(maxsize=1)(
            functools.partial(_Workspace, model.sizes, precision, engine=on)
        )

        token_type = [pf.post.binary("add", model.weights[TOKEN_TYPES][0])]
        self._place = pf.Binary(tokens, vectors, "add", post_ops=token_type, engine=on)
        self._norm = _layer_norm(model, "embeddings.LayerNorm", on)
        self._copy_mask = pf.Reorder(mask, engine=on)
        # The logarithm turns a mask's 1 and 0 into the 0 and minus infinity that scores need.
        self._mask_bias = pf.Eltwise(mask, "log", engine=on)
        attention = _Attention(model.sizes, on)
        self._layers = [
            _Layer(model, f"encoder.layer.{index}", attention, precision, on)
            for index in range(model.sizes.layers)
        ]
        self.weight_bytes = sum(layer.weight_bytes for layer in self._layers)
        """Of the linear layers, as packed, with their scales."""
        self._count = pf.Reduction(mask, "sum", 2, keepdims=True, engine=on)
        self._mean = pf.Matmul(mask, tokens, post_ops=[pf.post.binary("div", counts)], engine=on)
        self._length = pf.Reduction(means, "norm_lp_max", 2, keepdims=True, eps=1e-24, engine=on)
        self._divide = pf.Binary(means, counts, "div", engine=on)
        self._cosines = pf.InnerProduct(_f32(1, width), vectors, engine=on)

    def rank(self, batches: Sequence[Batch], clock: Clock) -> tuple[Floats, Floats]:
        """Each text's embedding, and the cosines between the first and the others."""
        count = sum(len(batch.mask) for batch in batches)
        embeddings, done = np.empty((count, self._sizes.width), np.float32), 0
        for batch in batches:
            self._embed(batch, embeddings[done : done + len(batch.mask), None], clock)
            done += len(batch.mask)
        with clock(Step.POOLING):
            return embeddings, self._cosines(embeddings[:1], embeddings[1:])[0]

    def _embed(self, batch: Batch, out: Floats, clock: Clock) -> None:
        texts, length = batch.mask.shape
        space = self._workspace(texts, length)
        with clock(Step.EMBEDDING):
            self._place(self._words[batch.tokens], self._positions[:length], out=space.tokens)
            self._copy_mask(batch.mask[:, None], out=space.mask)
            self._mask_bias(space.mask, out=space.mask_bias)
        with clock(Step.NORM):
            self._norm(space.hidden, out=space.hidden)
        for layer in self._layers:
            layer(space, clock)
        with clock(Step.POOLING):
            mean = self._mean(space.mask, space.tokens, self._count(space.mask))
            self._divide(mean, self._length(mean), out=out)
