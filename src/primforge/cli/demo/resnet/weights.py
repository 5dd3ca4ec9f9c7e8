"""A ResNet's weights: from a checkpoint, or drawn at random when none can be had."""

from __future__ import annotations

import json
import math
from pathlib import Path

import numpy as np

from primforge.cli.demo.model import Floats
from primforge.cli.demo.resnet.model import Model, Sizes
from primforge.cli.demo.sources import Source, read_weights

_FIXED = {
    "model_type": "resnet",
    "hidden_act": "relu",
    "num_channels": 3,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_MOST_BLOCKS = 1000


def _read(name: str, config_file: Path, weights_file: Path) -> Model:
    config = json.loads(config_file.read_bytes())
    for key, wanted in _FIXED.items():
        if config.get(key, wanted) != wanted:
            raise ValueError(f"{key} is {config[key]!r}, not {wanted!r}")
    labels = [str(config["id2label"][str(number)]) for number in range(len(config["id2label"]))]
    depths, widths = (tuple(map(int, config[key])) for key in ("depths", "hidden_sizes"))
    if (
        len(depths) != len(widths)
        or not labels
        or not 0 < min(depths) <= sum(depths) <= _MOST_BLOCKS
    ):
        raise ValueError(f"it needs a class, a size for each depth, and 1 to {_MOST_BLOCKS} blocks")
    has_bottlenecks = config.get("layer_type", "bottleneck") == "bottleneck"
    sizes = Sizes(depths, widths, int(config["embedding_size"]), len(labels), has_bottlenecks)
    return Model(name, sizes, read_weights(weights_file, sizes.weight_shapes()), labels)


SOURCE = Source(
    "microsoft/resnet-50",
    "ResNet",
    ("config.json", "model.safetensors"),
    megabytes=100,
    packages=("safetensors",),
    read=_read,
)


def seeded(sizes: Sizes | None = None) -> Model:
    sizes = sizes or Sizes()
    random = np.random.default_rng(0)

    def values(name: str, shape: tuple[int, ...]) -> Floats:
        # Each layer keeps its input's variance, so that a mistake in any reaches the result.
        spread = (12 / math.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.4
        centre = 1 if name.endswith(("normalization.weight", "running_var")) else 0
        result = random.random(shape, np.float32)
        result *= spread
        result += centre - spread / 2
        return result

    weights = {name: values(name, shape) for name, shape in sizes.weight_shapes().items()}
    labels = [f"class {number}" for number in range(sizes.classes)]
    return Model("ResNet-50 with seeded weights", sizes, weights, labels)
