"""Convolutions chosen to meet each schedule at its edges, in each layout and kind of number."""

from dataclasses import replace
from typing import NamedTuple

from primforge.bench.reference.windows import windows
from tests.support.compare import CONFIGURATIONS, Call, Operand, Strided
from tests.support.vision_strategies import channel_blocks, channels_last

LAYOUTS = {"plain": lambda _: Strided(), "last": channels_last, "blocked": channel_blocks}


class Numbers(NamedTuple):
    """The types of a layer. `zero_points` is None, "scalar" or "channels", for both sides."""

    src: str = "f32"
    weights: str = "f32"
    dst: str = "f32"
    zero_points: str | None = None
    is_scaled: bool = False


NUMBERS = {
    "u8": Numbers("u8", "s8", "s32"),
    "s8": Numbers("s8", "s8", "s32"),
    "u8_shifted": Numbers("u8", "s8", "u8", "scalar", is_scaled=True),
    "s8_shifted_by_channel": Numbers("s8", "u8", "s32", "channels"),
    "bf16": Numbers("bf16", "bf16", "bf16"),
    "f16": Numbers("f16", "f16", "f32"),
    "f64": Numbers("f64", "f64", "f64"),
}


class Layer(NamedTuple):
    src: tuple
    outputs: int
    kernel: int | tuple
    strides: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    groups: int = 1
    algorithm: str = "direct"

    def call(self, layouts=("last", "last"), role="constant", numbers=Numbers(), **more):  # noqa: B008
        """`more` has further arguments, and may have a `fill` and a `configuration`."""
        configuration = more.pop("configuration", CONFIGURATIONS[0])
        is_integer, (batch, channels, *sizes) = numbers.src in ("u8", "s8"), self.src
        fill = more.pop("fill", "bits" if is_integer else "small")
        along = windows(len(sizes), self.kernel, self.strides, self.padding, self.dilation)
        results = [window.steps(size) for window, size in zip(along, sizes, strict=True)]
        filters = (self.outputs, channels // self.groups, *(window.taps for window in along))
        source, result = (LAYOUTS[each](len(self.src)) for each in layouts)
        arguments = {
            "src": Operand(self.src, numbers.src, fill, source),
            "weights": Operand(filters, numbers.weights, fill, role=role),
            "bias": Operand((self.outputs,), "s32" if is_integer else "f32", role=role),
            "out": Operand((batch, self.outputs, *results), numbers.dst, placement=result),
            **{name: getattr(self, name) for name in self._fields[3:]},
        }
        by_input = Operand((channels, *[1] * len(sizes)), "s8", role=role)
        by_output = Operand((self.outputs, 1, *[1] * len(sizes)), "s8", role=role)
        if numbers.zero_points == "scalar":
            arguments |= {"src_zero_point": 131, "weights_zero_point": -3}
        elif numbers.zero_points:
            arguments |= {"src_zero_point": by_input, "weights_zero_point": by_output}
        if numbers.is_scaled:
            arguments |= {"src_scale": 2.0**-10, "dst_zero_point": 128}
            arguments["weights_scale"] = replace(by_output, dtype="f32", fill="powers")
        return Call("convolution", arguments | more, configuration, style="class")


LAYERS = {
    "first": Layer((2, 3, 29, 37), 64, 7, strides=2, padding=3),
    "pointwise": Layer((2, 65, 7, 9), 130, 1),
    "pointwise_strided": Layer((2, 32, 9, 14), 48, 1, strides=2),
    "whole_vectors": Layer((2, 16, 14, 14), 64, 3, padding=1),
    "ragged": Layer((1, 17, 6, 23), 79, (3, 5), strides=(1, 2), padding=((0, 2), (3, 1))),
    "narrow": Layer((3, 15, 11, 2), 5, 3, padding=4, dilation=(3, 2)),
    "line": Layer((2, 63, 131), 33, 5, padding=((7, -2),)),
    "volume": Layer((1, 20, 5, 6, 7), 17, 3, strides=(2, 1, 1), padding=1),
    "deep": Layer((1, 530, 5, 7), 70, 3, padding=1),
    "wide": Layer((1, 5, 43, 301), 16, 3, padding=1),
    "depthwise": Layer((2, 67, 9, 19), 67, 3, padding=1, groups=67),
    "depthwise_strided": Layer((1, 32, 15, 16), 32, 5, strides=2, padding=2, groups=32),
    "depthwise_in_place": Layer((1, 64, 6, 29), 64, 3, strides=2, padding=1, groups=64),
    "multiplied": Layer((1, 19, 8, 9), 57, 3, padding=1, groups=19),
    "two_groups": Layer((2, 48, 7, 8), 130, 3, padding=1, groups=2),
    "groups_of_3": Layer((1, 9, 10, 7), 15, 2, padding=1, groups=3),
    "groups_of_4": Layer((2, 68, 7, 13), 68, 3, padding=1, groups=17),
    "groups_of_8": Layer((1, 64, 9, 9), 64, 3, strides=2, padding=1, groups=8),
    "groups_of_16": Layer((1, 64, 6, 9), 64, 3, padding=1, groups=4),
}
WINOGRAD_LAYERS = {
    "whole_tiles": Layer((2, 64, 16, 16), 64, 3, padding=1, algorithm="auto"),
    "ragged": Layer((1, 37, 19, 30), 75, 3, padding=((0, 3), (2, -1)), algorithm="winograd"),
    "deep": Layer((1, 520, 18, 22), 48, 3, algorithm="winograd"),
}
