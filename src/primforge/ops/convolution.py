"""convolution and deconvolution: contractions that read their source through windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from primforge.core import checks
from primforge.core.dtypes import DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.ir.stage import Fold, Packable, Plan, Window, WindowProduct
from primforge.ops import windows
from primforge.ops.building import Context, copy_stage, temporary_like
from primforge.ops.matmul import accumulator_of, product_outline, product_plan
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import Shape, Size, Unknown, agree, example
from primforge.ops.windows import Box, Padding, PerAxis, Sliding

ALGORITHMS = ("direct", "auto", "winograd")


def _groups(given: Any) -> int:
    groups = checks.integer(given, "groups")
    if groups < 1:
        raise InvalidArgument(f"groups is {groups}: it must be 1 or more. For none, leave it out.")
    return groups


def _times(size: Size, groups: int) -> Size:
    if isinstance(size, int) or groups == 1:
        return size * groups if isinstance(size, int) else size
    product = Unknown()
    product.suggest(example(size) * groups)
    return product


class _Filter(Operation):
    inputs = ("src", "weights", "bias")
    main = ("src", "weights")

    def favourite(self, rank: int) -> Arrangement:
        return windows.channels_last(rank)

    def _check(self, tensors: Outlines, groups: int, channels: Size, form: str) -> None:
        """`channels` are those that the weights expect of the source."""
        source, weights = tensors["src"].shape, tensors["weights"].shape
        if weights and isinstance(weights[0], Unknown) and groups > 1:
            weights[0].suggest(example(source[1]) if self.name == "deconvolution" else 16 * groups)
        fits = len(source) == len(weights) and agree(source[1], channels)
        if not fits or (isinstance(weights[0], int) and weights[0] % groups):
            raise InvalidArgument(
                f"src is {source}, weights is {weights} and groups is {groups}: the weights must "
                f"be {form}, with as many axes as src and a first size that groups divides. Axes "
                "are in this order whatever the layout: transpose a channels-last array first."
            )
        if 0 in weights[2:]:
            raise InvalidArgument(f"weights is {weights}: each spatial size must be 1 or more.")

    def _outline(self, tensors: Outlines, shape: Shape) -> dict[str, Outline]:
        tensors = dict(tensors)
        if (bias := tensors.get("bias")) and len(bias.shape) == 1:
            if bias.shape[0] != 1 and not agree(bias.shape[0], shape[1]):
                raise InvalidArgument(
                    f"bias is {bias.shape} and the result is {shape}: it must have one value for "
                    "each channel, or more axes and broadcast to the result."
                )
            del tensors["bias"]
        result = product_outline(shape, tensors)["dst"]
        return {"dst": result._replace(arrangement=tensors["src"].arrangement)}

    def _packable(
        self, tensors: Outlines, real: DType, columns: int, groups: int
    ) -> dict[str, Packable]:
        depth = (*range(2, len(tensors["weights"].shape)), 1 - columns)
        accumulator, source = accumulator_of(tensors, real), tensors["src"].dtype
        return {"weights": Packable(columns, depth, accumulator, source, groups=groups)}

    def _plan(
        self, context: Context, slides: Sequence[Window], groups: int, **permissions: Any
    ) -> Plan:
        """The weights in `context` are (out, in / groups, ...)."""
        box = Box.of(*map(context.shape, ("src", "weights", "dst")))
        if (bias := context.tensors.get("bias")) and len(bias.layout.shape) == 1:
            bias = bias._replace(layout=bias.layout.permute((0, *[None] * len(slides))))
            context = context._replace(tensors={**context.tensors, "bias": bias})
        stage = functools.partial(
            WindowProduct, windows=tuple(slides), groups=groups, **permissions
        )
        return product_plan(self.name, context, *box, summed=2 * len(slides) + 3, stage=stage)


class Convolution(_Filter):
    name = "convolution"
    Parameters = tuple[PerAxis, Padding, PerAxis, int, str]

    def parameters(self, *given: Any) -> Parameters:
        strides, padding, dilation, groups, algorithm = given
        return (
            windows.per_axis(strides, "strides"),
            windows.padding_of(padding),
            windows.per_axis(dilation, "dilation"),
            _groups(groups),
            checks.choice(algorithm, "algorithm", ALGORITHMS),
        )

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        strides, padding, dilation, groups, _ = parameters
        source, weights = tensors["src"].shape, tensors["weights"].shape
        slides = Sliding.each(windows.spatial_rank(source), strides, dilation, padding)
        channels = _times(weights[1], groups) if len(weights) > 1 else 0
        self._check(tensors, groups, channels, "(out, in / groups, ...)")
        sizes = [
            windows.result_size(each.places, size, taps, _least_size(each, taps))
            for each, size, taps in zip(slides, source[2:], weights[2:], strict=True)
        ]
        return self._outline(tensors, (source[0], weights[0], *sizes))

    def packable(
        self, parameters: Parameters, tensors: Outlines, real: DType
    ) -> dict[str, Packable]:
        return self._packable(tensors, real, 0, parameters[3])

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        strides, padding, dilation, groups, algorithm = parameters
        slides = Sliding.each(len(context.shape("src")) - 2, strides, dilation, padding)
        placed = [each.window() for each in slides]
        return self._plan(context, placed, groups, may_transform=algorithm != "direct")


def _least_size(sliding: Sliding, taps: Size) -> int:
    return sliding.reach(taps if isinstance(taps, int) else 1) - sliding.before - sliding.after


def _grown_size(sliding: Sliding, extra: int, size: int, taps: int) -> int:
    whole = (size - 1) * sliding.stride + sliding.reach(taps) + extra
    if whole - sliding.before - sliding.after < 0:
        if whole < 0:
            raise InvalidArgument(
                f"src has a spatial size of 0, which with a stride of {sliding.stride} gives the "
                f"result {whole} elements before its padding is cut off. Add output_padding."
            )
        raise InvalidArgument(
            f"padding is {sliding[2:]} along an axis where the result has {whole} elements without "
            "it: a deconvolution's padding is cut off its result. Use less."
        )
    return whole - sliding.before - sliding.after


def _by_output(layout: Layout, groups: int) -> Layout | None:
    """(in, out / groups, ...) as (out, in / groups, ...), unless blocks are in the way."""
    inputs, outputs, *taps = layout.dimensions
    if groups == 1:
        return Layout((outputs, inputs, *taps), layout.offset)
    depth, count = inputs.size // groups, outputs.size
    if depth == count == 1:
        return layout
    if inputs.blocks or outputs.blocks:
        return None
    within = ((count, outputs.stride),) if count > 1 else ()
    moves = inputs.stride or outputs.stride
    columns = Dimension(groups * count, inputs.stride * depth, within if moves else ())
    return Layout((columns, Dimension(depth, inputs.stride), *taps), layout.offset)


class Deconvolution(_Filter):
    """The convolution of the source, spaced out by the strides, with the weights turned round."""

    name = "deconvolution"
    Parameters = tuple[PerAxis, Padding, PerAxis, PerAxis, int]

    def parameters(self, *given: Any) -> Parameters:
        strides, padding, output_padding, dilation, groups = given
        return (
            windows.per_axis(strides, "strides"),
            windows.padding_of(padding),
            windows.per_axis(output_padding, "output_padding", 0),
            windows.per_axis(dilation, "dilation"),
            _groups(groups),
        )

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        strides, padding, output_padding, dilation, groups = parameters
        source, weights = tensors["src"].shape, tensors["weights"].shape
        slides = Sliding.each(windows.spatial_rank(source), strides, dilation, padding)
        self._check(tensors, groups, weights[0] if weights else 0, "(in, out / groups, ...)")
        extras = windows.spread(output_padding, len(slides), "output_padding")
        for each, taps in zip(slides, weights[2:], strict=True):
            if isinstance(taps, Unknown):  # Its example must leave something after the padding.
                taps.suggest(max(each.before + each.after, 0) + each.stride)
        sizes = [
            windows.result_size(
                functools.partial(_grown_size, each, extra), size, taps, each.before + each.after
            )
            for each, extra, size, taps in zip(slides, extras, source[2:], weights[2:], strict=True)
        ]
        return self._outline(tensors, (source[0], _times(weights[1], groups), *sizes))

    def packable(
        self, parameters: Parameters, tensors: Outlines, real: DType
    ) -> dict[str, Packable]:
        groups = parameters[4]
        if groups == 1:
            return self._packable(tensors, real, 1, 1)
        is_depthwise = tensors["weights"].shape[:2] == (groups, 1)
        return self._packable(tensors, real, 0, groups) if is_depthwise else {}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        strides, padding, _, dilation, groups = parameters
        shape, tensors = context.shape("weights"), dict(context.tensors)
        copies: list[Fold] = []
        temporaries: dict[str, int] = {}
        for name in (each for each in context.tensors if each.startswith("weights")):
            tensor = tensors[name]._replace(layout=tensors[name].layout.spread(shape))
            if (layout := _by_output(tensor.layout, groups)) is None:
                plain, entry = temporary_like(f"plain {name}", shape, tensor.dtype)
                copies += [copy_stage(f"unblock {name}", tensor, plain)] * bool(math.prod(shape))
                temporaries.update(entry)
                tensor, layout = plain, _by_output(plain.layout, groups)
            assert layout is not None
            tensors[name] = tensor._replace(layout=layout)
        slides = Sliding.each(len(shape) - 2, strides, dilation, padding)
        placed = [
            Window(1, each.dilation, each.reach(taps) - 1 - each.before, each.stride)
            for each, taps in zip(slides, shape[2:], strict=True)
        ]
        plan = self._plan(context._replace(tensors=tensors), placed, groups, flipped=True)
        return Plan((*copies, *plan.stages), {**temporaries, **plan.temporaries})
