"""The gradients of convolution and deconvolution. Each of the two is the other's for its source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primforge.ir.stage import Access, ContractionMaths, Window, WindowProduct, reduced
from primforge.ops.backward.operation import Backward, Wanted
from primforge.ops.building import Builder
from primforge.ops.convolution import Convolution, Deconvolution
from primforge.ops.steps import Steps, seen_as
from primforge.ops.windows import Box, Sliding


def sum_over_pixels(
    steps: Steps,
    label: str,
    result: Access,
    sides: tuple[Access, Access],
    windows: Sequence[Window],
    groups: int = 1,
) -> None:
    """The gradient of a convolution's weights, from its source and the gradient of its result."""
    source, gradient = sides
    box = Box.of(source.layout.shape, result.layout.shape, gradient.layout.shape)
    builder = Builder(steps.context_for(result, {}), box.shape)
    left, right = steps.read(builder, source, box.source), steps.read(builder, gradient, box.result)
    write = steps.write(builder, result, reduced(0, steps.real), box.weights)
    described = (
        box.shape,
        builder.accesses,
        builder.scalars,
        ContractionMaths(left, right, (write,), may_use_tf32=steps.context.may_use_tf32),
    )
    steps.stages.append(WindowProduct(label, *described, tuple(windows), groups, sums_pixels=True))


def sum_for_bias(steps: Steps, label: str, result: Access) -> None:
    builder = steps.builder(steps.shape("diff_dst"))
    steps.total(f"{label}, bias", builder, (result, steps.read(builder, "diff_dst")))


class _FilterBackward(Backward):
    def weights_and_bias(
        self, steps: Steps, wanted: Wanted, sides: tuple[str, str], parameters: Sequence[Any]
    ) -> None:
        """The first of `sides` is read through windows."""
        strides, padding, dilation, groups = parameters
        rank = len(steps.shape("src")) - 2
        if result := wanted.get("weights"):
            windows = [each.window() for each in Sliding.each(rank, strides, dilation, padding)]
            both = steps.tensors[sides[0]], steps.tensors[sides[1]]
            sum_over_pixels(steps, f"{self.name}, weights", result, both, windows, groups)
        if result := wanted.get("bias"):
            is_by_channel = len(result.layout.shape) == 1
            result = seen_as(result, 0, *[None] * rank) if is_by_channel else result
            sum_for_bias(steps, self.name, result)


def _filter_inputs(steps: Steps) -> dict[str, Access]:
    return {"src": steps.tensors["diff_dst"], "weights": steps.tensors["weights"]}


class ConvolutionBackward(_FilterBackward):
    forward = Convolution()
    fields = ("src", "weights", "bias")

    def gradients(self, parameters: Convolution.Parameters, steps: Steps, wanted: Wanted) -> None:
        strides, padding, dilation, groups, _ = parameters
        if result := wanted.get("src"):
            turned = strides, padding, 0, dilation, groups
            steps.run(Deconvolution(), turned, result, _filter_inputs(steps))
        self.weights_and_bias(steps, wanted, ("src", "diff_dst"), parameters[:4])


class DeconvolutionBackward(_FilterBackward):
    forward = Deconvolution()
    fields = ("src", "weights", "bias")

    def gradients(self, parameters: Deconvolution.Parameters, steps: Steps, wanted: Wanted) -> None:
        strides, padding, _, dilation, groups = parameters
        turned = strides, padding, dilation, groups
        if result := wanted.get("src"):
            steps.run(Convolution(), (*turned, "direct"), result, _filter_inputs(steps))
        self.weights_and_bias(steps, wanted, ("diff_dst", "src"), turned)
