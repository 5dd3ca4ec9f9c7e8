"""The same ResNet in NumPy alone, with nothing folded: the check and the baseline of the demo."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from primforge.cli.demo.model import Floats
from primforge.cli.demo.resnet.model import EPSILON, LOGITS, MAXIMUM, MEAN, Layer, Model
from primforge.cli.demo.timing import Clock


def _taps(image: Floats, kernel: int, stride: int, outside: float) -> list[Floats]:
    """For each tap of a centred window, what it sees of (channels, height, width)."""
    side, margin = image.shape[1], (kernel // 2, kernel // 2)
    if kernel > 1:
        image = np.pad(image, ((0, 0), margin, margin), constant_values=outside)
    return [
        image[:, row : row + side : stride, column : column + side : stride]
        for row, column in itertools.product(range(kernel), repeat=2)
    ]


def _layer(
    model: Model, layer: Layer, image: Floats, clock: Clock, residual: Floats | None = None
) -> Floats:
    with clock(layer.step):
        taps = _taps(image, layer.kernel, layer.stride, 0)
        patches = np.stack(taps, axis=1) if len(taps) > 1 else taps[0]
        filters = model.filters(layer).reshape(layer.outputs, -1)
        rows = filters @ patches.reshape(filters.shape[1], -1)
        scale, shift, mean, variance = (each[:, None] for each in model.norm(layer))
        rows -= mean
        rows *= scale / np.sqrt(variance + EPSILON)
        rows += shift
        result: Floats = rows.reshape(layer.outputs, *taps[0].shape[1:])
        if residual is not None:
            result += residual
        if layer.has_relu:
            np.maximum(result, 0, out=result)
    return result


def logits(model: Model, picture: Floats, clock: Clock) -> Floats:
    image = _layer(model, model.sizes.stem, picture[0], clock)
    with clock(MAXIMUM):
        image = functools.reduce(np.maximum, _taps(image, 3, 2, -np.inf))
    for shortcut, (*inner, last) in model.sizes.blocks():
        residual = _layer(model, shortcut, image, clock) if shortcut else image
        for layer in inner:
            image = _layer(model, layer, image, clock)
        image = _layer(model, last, image, clock, residual)
    with clock(MEAN):
        features = image.mean((1, 2))
    with clock(LOGITS):
        weights, bias = model.classifier()
        result: Floats = weights @ features + bias
    return result
