"""How the primitives of vision models appear in a log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primforge.api.verbose_tensors import Fields, Tensors, number
from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.core.tags import nearest_arrangement
from primforge.ops.windows import Sliding, spread


def _spatial(tensors: Tensors, windows: Sequence[str] = ()) -> str:
    """Each axis of the source and the result, followed by its window's entries, with {0} for it."""
    sizes = tensors.shape("src")[2:], tensors.shape("dst")[2:]
    rank = len(sizes[0])
    rows = zip("dhw"[3 - rank :], *sizes, windows or [""] * rank, strict=True)
    return "_".join([f"i{axis}{i}o{axis}{o}{rest.format(axis)}" for axis, i, o, rest in rows])


def _windows(tensors: Tensors, kernel: Sequence[int], *placement: Any) -> str:
    """oneDNN counts dilation from 0, and leaves the padding after to follow from the sizes."""
    pairs = zip(kernel, Sliding.each(len(kernel), *placement), strict=True)
    return _spatial(
        tensors,
        [
            f"k{{0}}{taps}s{{0}}{each.stride}d{{0}}{each.dilation - 1}p{{0}}{each.before}"
            for taps, each in pairs
        ],
    )


def _with_groups(layout: Layout, groups: int) -> Layout:
    """The first axis of weights, or of their scales, cut in two. Blocks go with the longer part."""
    first, *others = layout.dimensions
    outer = groups if first.size % groups == 0 else first.size
    inner = first.size // outer
    if not first.blocks:
        parts = Dimension(outer, inner * first.stride), Dimension(inner, first.stride)
        return Layout((*parts, *others))
    order, blocks = nearest_arrangement(layout)
    split = Arrangement(
        tuple([new for axis in order for new in ((axis + 1,) if axis else (0, 1))]),
        tuple([(axis + 1 if axis or inner > 1 else 0, extent) for axis, extent in blocks]),
    )
    return split.layout((outer, inner, *layout.shape[1:]))


def _bias(tensors: Tensors) -> str:
    """oneDNN has one value for each channel. Any other shape is shown by a mask."""
    if "bias" not in tensors:
        return tensors.descriptor("bias", "bia")
    layout, rank = tensors.layouts["bias"], tensors.rank("dst")
    if len(tensors.given_shapes["bias"]) == 1:
        tensors.layouts["bias"] = layout = layout.permute([None, rank - 1, *[None] * (rank - 2)])
    if layout.shape != (1, tensors.shape("dst")[1], *[1] * (rank - 2)):
        return tensors.masked_descriptor("bias", "bia")
    tensors.layouts["bias"] = Layout(layout.dimensions[1:2])
    return tensors.descriptor("bias", "bia")


def _filtering(tensors: Tensors, algorithm: str, groups: int, *placement: Any) -> Fields:
    """oneDNN's weights are (out, in, ...) in either direction, after any axis of groups."""
    kernel, first = tensors.shape("weights")[2:], int(groups > 1)
    if groups > 1:
        tensors.rearrange("weights", lambda layout: _with_groups(layout, groups))
    if algorithm.startswith("deconvolution"):
        rest = range(first + 2, tensors.rank("weights"))
        tensors.permute("weights", (*range(first), first + 1, first, *rest))
    source, result = tensors.in_and_out()
    (batch, inputs, *_), outputs = tensors.shape("src"), tensors.shape("dst")[1]
    sizes = f"mb{batch}_ic{inputs}oc{outputs}_{_windows(tensors, kernel, *placement)}"
    return Fields(
        [source, tensors.descriptor("weights", "wei"), _bias(tensors), result],
        f"g{groups}{sizes}" if groups > 1 else sizes,
        f"alg:{algorithm}",
    )


def convolution(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    strides, padding, dilation, groups, algorithm = parameters
    return _filtering(tensors, f"convolution_{algorithm}", groups, strides, dilation, padding)


def deconvolution(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    strides, padding, _, dilation, groups = parameters
    return _filtering(tensors, "deconvolution_direct", groups, strides, dilation, padding)


def _batch_and_channels(tensors: Tensors) -> str:
    return "mb{}ic{}".format(*tensors.shape("src"))


def pooling(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    algorithm, kernel, strides, padding, dilation, _ = parameters
    kernel = spread(kernel, tensors.rank("src") - 2, "kernel")
    windows = _windows(tensors, kernel, strides or kernel, dilation, padding)
    sizes = f"{_batch_and_channels(tensors)}_{windows}"
    workspace = [tensors.descriptor("dst.workspace", "ws")] if "dst.workspace" in tensors else []
    return Fields([*tensors.in_and_out(), *workspace], sizes, f"alg:pooling_{algorithm}")


def resampling(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    algorithm, _, coordinates = parameters
    auxiliary = f"alg:resampling_{algorithm}"
    auxiliary += f" coordinates:{coordinates}" * (coordinates != "half_pixel")
    sizes = f"{_batch_and_channels(tensors)}_{_spatial(tensors)}"
    return Fields(tensors.in_and_out(), sizes, auxiliary)


def _flags(tensors: Tensors, eps: float) -> str:
    letters = {"variance": "G", "scale": "C", "shift": "H"}
    flags = "".join([letter for name, letter in letters.items() if name in tensors])
    return f"flags:{flags} eps:{number(eps)}"


def batch_norm(tensors: Tensors, parameters: tuple[float, bool]) -> Fields:
    return Fields(tensors.data(), tensors.named_sizes(), _flags(tensors, parameters[0]))


def group_norm(tensors: Tensors, parameters: tuple[int, float, bool]) -> Fields:
    groups, eps, _ = parameters
    return Fields(tensors.in_and_out(), f"g{groups}{tensors.named_sizes()}", _flags(tensors, eps))


def lrn(tensors: Tensors, parameters: tuple[int, float, float, float, bool]) -> Fields:
    size, _, beta, _, within_channel = parameters
    algorithm = "within_channel" if within_channel else "across_channels"
    sizes = f"{tensors.named_sizes()}ls{size}beta{number(beta)}"
    return Fields(tensors.data(), sizes, f"alg:lrn_{algorithm}")


def prelu(tensors: Tensors, _: tuple[()]) -> Fields:
    tensors.widen(tensors.rank("src"), "weights")
    source, *result = tensors.data()
    descriptors = [source, tensors.descriptor("weights", "wei"), *result]
    return Fields(descriptors, tensors.sizes("src", "weights"))


def shuffle(tensors: Tensors, parameters: tuple[int, int]) -> Fields:
    """oneDNN gives the size of a group, and not their number."""
    groups, axis = parameters[0], parameters[1] % tensors.rank("src")
    auxiliary = f"axis:{axis} group:{max(1, tensors.shape('src')[axis] // groups)}"
    return Fields(tensors.data(), tensors.sizes("src"), auxiliary)
