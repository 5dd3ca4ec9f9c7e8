"""A ResNet as plain data. Both forward passes start from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from primforge.cli.demo.model import Floats

SIDE = 224
"""Of the square picture that the model sees."""
EPSILON = 1e-5
CLASSIFIER = "classifier.1"
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")

# The steps that are not convolutions, as the table of times names them.
MAXIMUM, MEAN, LOGITS = "3x3/2 max pooling", "mean", "inner_product"


class Layer(NamedTuple):
    """A convolution and the batch normalization after it."""

    module: str
    inputs: int
    outputs: int
    kernel: int
    stride: int
    side: int
    """Of its result."""
    has_relu: bool = True
    adds_residual: bool = False

    @property
    def step(self) -> Layer:
        """Layers that differ only in their weights are timed together."""
        return self._replace(module="")

    @property
    def operations(self) -> int:
        return 2 * self.inputs * self.outputs * (self.kernel * self.side) ** 2


class Block(NamedTuple):
    shortcut: Layer | None
    layers: tuple[Layer, ...]


def _shrunk(side: int, stride: int) -> int:
    return -(-side // stride)


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of ResNet-50, version 1.5."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    stem_width: int = 64
    classes: int = 1000
    has_bottlenecks: bool = True

    @property
    def stem(self) -> Layer:
        return Layer("resnet.embedder.embedder", 3, self.stem_width, 7, 2, _shrunk(SIDE, 2))

    def blocks(self) -> Iterator[Block]:
        inputs, side = self.stem_width, _shrunk(self.stem.side, 2)
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                module = f"resnet.encoder.stages.{stage}.layers.{index}"
                yield self._block(module, inputs, width, stride, side)
                inputs, side = width, _shrunk(side, stride)

    def _block(self, module: str, inputs: int, outputs: int, stride: int, side: int) -> Block:
        after, narrow = _shrunk(side, stride), outputs // 4
        shapes = [(inputs, outputs, 3, stride, after), (outputs, outputs, 3, 1, after)]
        if self.has_bottlenecks:
            shapes = [
                (inputs, narrow, 1, 1, side),
                (narrow, narrow, 3, stride, after),
                (narrow, outputs, 1, 1, after),
            ]
        *inner, last = (Layer(f"{module}.layer.{n}", *shape) for n, shape in enumerate(shapes))
        shortcut = Layer(f"{module}.shortcut", inputs, outputs, 1, stride, after, has_relu=False)
        keeps_shape = inputs == outputs and stride == 1
        return Block(None if keeps_shape else shortcut, (*inner, last._replace(adds_residual=True)))

    def layers(self) -> list[Layer]:
        rest = [layer for each in self.blocks() for layer in (each.shortcut, *each.layers) if layer]
        return [self.stem, *rest]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """By their names in a checkpoint."""
        shapes: dict[str, tuple[int, ...]] = {}
        for module, inputs, outputs, kernel, *_ in self.layers():
            shapes[f"{module}.convolution.weight"] = (outputs, inputs, kernel, kernel)
            shapes |= {f"{module}.normalization.{part}": (outputs,) for part in NORM_PARTS}
        shapes[f"{CLASSIFIER}.weight"] = (self.classes, self.widths[-1])
        return shapes | {f"{CLASSIFIER}.bias": (self.classes,)}


@dataclass(frozen=True)
class Model:
    name: str
    sizes: Sizes
    weights: Mapping[str, Floats]
    labels: Sequence[str]

    def filters(self, layer: Layer) -> Floats:
        return self.weights[f"{layer.module}.convolution.weight"]

    def norm(self, layer: Layer) -> list[Floats]:
        """The scale, the shift, the mean and the variance."""
        return [self.weights[f"{layer.module}.normalization.{part}"] for part in NORM_PARTS]

    def classifier(self) -> tuple[Floats, Floats]:
        return self.weights[f"{CLASSIFIER}.weight"], self.weights[f"{CLASSIFIER}.bias"]
