"""The model with random weights, for when the pretrained ones cannot be had."""

from __future__ import annotations

import re
import zlib

import numpy as np

from primforge.cli.demo.model import Floats, Model, Sizes

_START, _END, _FIRST_WORD = 1, 2, 3


def model(sizes: Sizes | None = None) -> Model:
    sizes = sizes or Sizes()
    random = np.random.default_rng(0)
    words = sizes.vocabulary - _FIRST_WORD

    def values(name: str, shape: tuple[int, ...]) -> Floats:
        # Each layer keeps its input's variance, so that a mistake in any reaches the result.
        spread = (12 / shape[1]) ** 0.5 if len(shape) == 2 else 0.2
        centre = 1 if name.endswith("LayerNorm.weight") else 0
        result = random.random(shape, np.float32)
        result *= spread
        result += centre - spread / 2
        return result

    def tokenize(text: str) -> list[int]:
        pieces = re.findall(r"\w+|\S", text.casefold())
        return [_START, *(_FIRST_WORD + zlib.crc32(one.encode()) % words for one in pieces), _END]

    weights = {name: values(name, shape) for name, shape in sizes.weight_shapes().items()}
    return Model("all-MiniLM-L6-v2 with seeded weights", sizes, weights, tokenize)
