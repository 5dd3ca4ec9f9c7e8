"""The whole ResNet on primforge's public interface, as an application would write it.

Batch normalization is folded into the weights, which are constants and so are packed once. The ReLU
and the residual addition are post-ops. Each result lies as its convolution likes, and the next
layer is told so. Every call is bound to its tensors, and the same code runs on every engine.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

import primforge as pf
from primforge.cli.demo.model import Floats
from primforge.cli.demo.resnet.model import EPSILON, LOGITS, MAXIMUM, MEAN, Layer, Model
from primforge.cli.demo.timing import Clock

_Primitive = pf.Convolution | pf.Pooling | pf.Reduction | pf.InnerProduct


def _folded(model: Model, layer: Layer) -> tuple[Floats, Floats]:
    """The weights and the bias of one convolution that does the normalization too."""
    scale, shift, mean, variance = model.norm(layer)
    factor = scale / np.sqrt(variance + np.float32(EPSILON))
    return model.filters(layer) * factor[:, None, None, None], shift - mean * factor


class Network:
    def __init__(self, model: Model, picture: Floats, engine: str = "cpu") -> None:
        self._model, self._engine = model, pf.Engine(engine)
        self._calls: list[tuple[Hashable, Callable[[], object]]] = []
        self._tensors: dict[Hashable, pf.Tensor] = {}

        hidden = self._convolve(model.sizes.stem, pf.asarray(picture, self._engine), "stem")
        maximum = pf.Pooling(hidden.desc, "max", 3, strides=2, padding=1, engine=self._engine)
        hidden = self._bind(MAXIMUM, maximum, hidden)
        for shortcut, (*inner, last) in model.sizes.blocks():
            # The last layer adds to the block's input where that lies, so a stage has one result.
            total = self._convolve(shortcut, hidden, shortcut.module) if shortcut else hidden
            for place, layer in enumerate(inner):
                hidden = self._convolve(layer, hidden, place)
            hidden = self._convolve(last, hidden, total)
        mean = pf.Reduction(hidden.desc, "mean", (2, 3), engine=self._engine)
        hidden = self._bind(MEAN, mean, hidden)
        classifier = pf.InnerProduct(hidden.desc, *model.classifier(), engine=self._engine)
        self._logits = self._bind(LOGITS, classifier, hidden)

    def _bind(
        self, step: Hashable, primitive: _Primitive, source: pf.Tensor, out: object = None
    ) -> pf.Tensor:
        """`out` is a tensor, or a name for one: results alike that share a name share memory."""
        if not isinstance(out, pf.Tensor):
            key = step if out is None else out, primitive.desc("dst")
            if key not in self._tensors:
                self._tensors[key] = pf.Tensor(key[1], engine=self._engine)
            out = self._tensors[key]
        self._calls.append((step, primitive.bind(source, out=out)))
        return out

    def _convolve(self, layer: Layer, source: pf.Tensor, out: object) -> pf.Tensor:
        post_ops = [pf.post.sum()] * layer.adds_residual
        convolution = pf.Convolution(
            source.desc,
            *_folded(self._model, layer),
            strides=layer.stride,
            padding=layer.kernel // 2,
            algorithm="auto",
            post_ops=post_ops + [pf.post.eltwise("relu")] * layer.has_relu,
            layout=out.desc if isinstance(out, pf.Tensor) else "any",
            engine=self._engine,
        )
        return self._bind(layer.step, convolution, source, out)

    def logits(self, clock: Clock) -> Floats:
        for step, call in self._calls:
            with clock(step):
                call()
        return np.array(self._logits.numpy()[0])
