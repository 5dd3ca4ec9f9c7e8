"""A BERT sentence encoder as plain data, and its input. Both forward passes start from these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WORDS = "embeddings.word_embeddings.weight"
POSITIONS = "embeddings.position_embeddings.weight"
TOKEN_TYPES = "embeddings.token_type_embeddings.weight"

# Attention's memory grows with the batch, so a long list of sentences goes in several.
_BATCH_SIZE = 16
# all-MiniLM-L6-v2 has 512 positions, but is published with this limit.
_LONGEST_TEXT = 256


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of all-MiniLM-L6-v2."""

    layers: int = 6
    width: int = 384
    heads: int = 12
    inner_width: int = 1536
    vocabulary: int = 30522
    positions: int = 512
    token_types: int = 2
    epsilon: float = 1e-12

    @property
    def longest_text(self) -> int:
        return min(self.positions, _LONGEST_TEXT)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """By their names in a checkpoint. A linear layer's weights are (outputs, inputs)."""
        square = (self.width, self.width)
        in_each_layer = {
            "attention.self.query": square,
            "attention.self.key": square,
            "attention.self.value": square,
            "attention.output.dense": square,
            "attention.output.LayerNorm": (self.width,),
            "intermediate.dense": (self.inner_width, self.width),
            "output.dense": (self.width, self.inner_width),
            "output.LayerNorm": (self.width,),
        }
        modules: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (self.width,)}
        for layer in range(self.layers):
            for name, shape in in_each_layer.items():
                modules[f"encoder.layer.{layer}.{name}"] = shape
        return {
            WORDS: (self.vocabulary, self.width),
            POSITIONS: (self.positions, self.width),
            TOKEN_TYPES: (self.token_types, self.width),
            **{f"{name}.weight": shape for name, shape in modules.items()},
            **{f"{name}.bias": shape[:1] for name, shape in modules.items()},
        }


@dataclass(frozen=True)
class Model:
    name: str
    sizes: Sizes
    weights: Mapping[str, Floats]
    tokenize: Callable[[str], list[int]]
    """All of a text's tokens, between a start mark and an end mark."""

    def weight_and_bias(self, module: str) -> tuple[Floats, Floats]:
        return self.weights[f"{module}.weight"], self.weights[f"{module}.bias"]


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int64]
    """(texts, length), padded with zeros."""
    mask: Floats
    """1 for a token and 0 for padding."""


def batches(texts: Sequence[list[int]], longest: int) -> list[Batch]:
    """Pad tokenized texts into batches. One that is too long is cut, and keeps its end mark."""
    cut = [[*tokens[:-1][: longest - 1], tokens[-1]] for tokens in texts]
    return [_padded(cut[first : first + _BATCH_SIZE]) for first in range(0, len(cut), _BATCH_SIZE)]


def _padded(texts: Sequence[list[int]]) -> Batch:
    shape = (len(texts), max(map(len, texts)))
    batch = Batch(np.zeros(shape, np.int64), np.zeros(shape, np.float32))
    for row, tokens in enumerate(texts):
        batch.tokens[row, : len(tokens)] = tokens
        batch.mask[row, : len(tokens)] = 1
    return batch
