"""A convolution or one of its two gradients by cuDNN, with stages of our own before and after it.

The library is asked only for its tensor cores: without them our own kernels are the faster. It gets
plain numbers on both sides, and an epilogue of additions and ReLUs. Any other is one map over the
sums, which stay unrounded until then.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from primforge.core.dtypes import BF16, F16, F32, S8, S32, DType
from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.ir.expr import greater
from primforge.ir.launch import Declined, Launch, Schedule
from primforge.ir.library_graph import Trial
from primforge.ir.stage import Access, Fold, Packable, Window, WindowProduct, Write, operand
from primforge.schedule.blocks import round_up
from primforge.schedule.gpu.frame import VECTOR_BYTES, Setting
from primforge.schedule.gpu.library import plain_name
from primforge.schedule.gpu.library_graphs import GraphBuilder
from primforge.schedule.gpu.library_images import Images, channels_last, copy, corner, lies_as
from primforge.schedule.gpu.mending import mender
from primforge.schedule.gpu.products import OPERATIONS_PER_NANOSECOND
from primforge.schedule.gpu.windows import (
    finishing,
    multiply_adds,
    seen_along,
    thinned,
    written_axes,
)
from primforge.schedule.windows import Sizes

_ACCUMULATORS = {F32: F32, F16: F32, BF16: F32, S8: S32}
_FEWEST_PRODUCTS = 1 << 23
"""Below this our own kernel has finished before the library would have launched its."""
_FIRST_LAYER = 4
"""The library has kernels of their own for images with no more channels."""
_SHORT_WINDOW = 9
"""With no more taps, filling out such an image's channels costs more than it saves."""
_MOST_ELEMENTS = (1 << 31) - 1


def weights_arrangement(
    shape: tuple[int, ...], role: Packable, dtype: DType, has_library: bool
) -> Arrangement:
    """The library wants the second axis contiguous, and our own kernels the columns."""
    is_taken = dtype.bits < 32 and _ACCUMULATORS.get(dtype) is role.accumulator
    if has_library and is_taken and dtype is role.source and shape[1] > 1:
        return channels_last(len(shape))
    return Arrangement((*role.depth, role.columns))


class _Convolution(NamedTuple):
    """The forward pass of which a stage computes one tensor from the other two."""

    method: str
    sides: dict[str, Access]
    """By the method's names for them."""
    roles: tuple[str, str, str]
    """Which of "source", "weights" and "result" the two sides are, and then what is computed."""


def _by_input(weights: Access, groups: int) -> Access | None:
    """A deconvolution's (out, in / groups, ...) as (in, out / groups, ...)."""
    columns, depth, *taps = weights.layout.dimensions
    count = columns.size // groups
    if groups == 1:
        first, second = depth, columns
    elif count == depth.size == 1:
        return weights
    else:
        extent, stride = columns.blocks[0] if columns.blocks else (1, 0)
        is_grouped = len(columns.blocks) <= 1 and extent == count and not columns.start
        if not is_grouped or depth.blocks or columns.stride != depth.size * depth.stride:
            return None
        first, second = Dimension(groups * depth.size, depth.stride), Dimension(count, stride)
    return weights._replace(layout=Layout((first, second, *taps), weights.layout.offset))


def _unflipped(stage: WindowProduct, name: str) -> WindowProduct:
    """The weights' strides run backward instead."""
    weights = stage.accesses[name]
    kept = {axis: range(stage.shape[axis])[::-1] for axis in stage.axes.taps}
    return stage._replace(accesses={**stage.accesses, name: thinned(weights, kept)}, flipped=False)


def _convolution(stage: WindowProduct, left: Access, right: Access) -> _Convolution | None:
    axes = stage.axes
    left = seen_along(left, (0, axes.channel, *axes.source))
    result, weights = (0, axes.column, *axes.result), (axes.column, axes.depth, *axes.taps)
    if stage.sums_pixels:
        sides = {"image": left, "loss": seen_along(right, result)}
        return _Convolution("conv_wgrad", sides, ("source", "result", "weights"))
    if not stage.flipped:
        sides = {"image": left, "weight": seen_along(right, weights)}
        return _Convolution("conv_fprop", sides, ("source", "weights", "result"))
    if (turned := _by_input(seen_along(right, weights), stage.groups)) is None:
        return None
    sides = {"loss": left, "filter": turned}
    return _Convolution("conv_dgrad", sides, ("result", "weights", "source"))


def _sliding(stage: WindowProduct) -> dict[str, Hashable] | None:
    """The forward pass's windows, unless they crop a tensor. The library takes two axes or more."""
    sizes, found = Sizes.of(stage), [(0, 0, 1, 1)] * (len(stage.windows) == 1)
    for window, size, count, taps in zip(stage.windows, *sizes[1:4], strict=True):
        stride, dilation, before, other = window
        span = (taps - 1) * dilation
        if stage.flipped:
            stride, other, before, size, count = other, stride, span - before, count, size
        least = (count - 1) * stride + span + 1 - size - before
        # Any of `stride` paddings gives the same size. More plans take one that is symmetric.
        after = before if 0 <= before - least < stride else max(least, 0)
        if other != 1 or before < 0 or after - least >= stride:
            return None
        found.append((before, after, stride, dilation))
    names = "pre_padding", "post_padding", "stride", "dilation"
    return dict(zip(names, zip(*found, strict=True), strict=True))


def _meeting(window: Window, size: int, count: int, taps: int) -> tuple[int, int, int] | None:
    """An element of the source, with a result and a tap that read it."""
    for tap in range(taps):
        start = tap * window.dilation - window.padding
        result = max(0, -(start // window.stride))
        if result < count and (index := start + result * window.stride) < size:
            return index, result, tap
    return None


def _fusible(stage: WindowProduct) -> list[str | None] | None:
    """The epilogue's steps, if each adds an operand (its name) or is a ReLU (None)."""
    ((_, value), *others), steps = stage.maths.writes, []
    while value is not stage.maths.total and not others:
        if value.operation == "where" and value is greater(0, value.arguments[-1]):
            value, name = value.arguments[-1], None
        elif value.operation == "add" and (name := plain_name(value.arguments[1])):
            value = value.arguments[0]
            if stage.accesses[name].dtype not in (F32, F16, BF16):
                return None
        else:
            return None
        steps.append(name)
    return None if others else steps[::-1]


class _Planner:
    def __init__(
        self, stage: WindowProduct, convolution: _Convolution, setting: Setting, schedule: Schedule
    ) -> None:
        self.stage, self.convolution = stage, convolution
        self.setting, self.schedule = setting, schedule
        first, second = convolution.sides.values()
        self.dtype, self.axes = first.dtype, written_axes(stage)
        self.shape = tuple(stage.shape[axis] for axis in self.axes)
        self.arrangement = channels_last(len(self.shape))
        self.mend = mender(stage) if self.dtype.is_float else None
        shapes = first.layout.shape, second.layout.shape, self.shape
        *self.side_shapes, self.padded = map(self.filled_out, convolution.roles, shapes)

    def filled_out(self, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.stage.groups > 1:
            return shape
        multiple = VECTOR_BYTES * 8 // self.dtype.bits
        first, second = (round_up(each, multiple) for each in shape[:2])
        image = self.convolution.sides.get("image")
        if image and role != "result" and shape[1] <= _FIRST_LAYER and self.has_first_layers():
            is_short = math.prod(Sizes.of(self.stage).taps) <= _SHORT_WINDOW
            is_ready = is_short and lies_as(image.layout, self.arrangement)
            second = shape[1] if is_ready else _FIRST_LAYER
        return first if role == "weights" else shape[0], second, *shape[2:]

    def has_first_layers(self) -> bool:
        return self.convolution.method == "conv_fprop" and self.dtype.is_float

    def finished(self, name: str) -> Access:
        return seen_along(self.stage.accesses[name], self.axes)

    def addend(self, name: str) -> tuple[Access, Sequence[int]]:
        """A bias keeps only its channels."""
        access, others = self.finished(name), (0, *range(2, len(self.shape)))
        if not access.layout.is_steady(others):
            return access, self.padded
        ones = [1] * (len(self.shape) - 2)
        return corner(access, (1, self.shape[1], *ones)), (1, self.padded[1], *ones)

    def reordered(self, fused: list[str | None]) -> list[str | None]:
        """The library has kernels ready that add a whole tensor and then a bias. It would compile
        one for the other order."""
        first, second, *rest = [*fused, None, None]
        if first and second and self.addend(first)[1] != self.addend(second)[1] == self.padded:
            return [second, first, *rest[:-2]]
        return fused

    def may_overwrite(self, fused: list[str | None]) -> bool:
        """Whether the result may lie on an addend, whatever their buffers are called."""
        return any(self.addend(name)[1] == self.padded for name in fused if name)

    def mending(self, written: Access, *, is_finished: bool) -> list[Launch]:
        stage, own = self.stage, corner(written, self.shape).layout
        dimensions = [Dimension(size, 0) for size in stage.shape]
        for axis, dimension in zip(self.axes, own.dimensions, strict=True):
            dimensions[axis] = dimension
        seen = written._replace(layout=Layout(tuple(dimensions), own.offset))
        write = Write("written", stage.maths.writes[0].value if is_finished else stage.maths.total)
        accesses, maths = {**stage.accesses, "written": seen}, stage.maths._replace(writes=(write,))
        stage = stage._replace(accesses=accesses, maths=maths)
        return [self.mend(stage, self.setting)] if self.mend else []

    def trial(self, graph: GraphBuilder, result: str, is_rectified: bool) -> Trial:
        """One element of the source is 1, and meets the weights -inf and NaN of two columns."""
        meetings = [(0, 0, 0)] * (len(self.stage.windows) == 1)
        for window, *sizes in zip(self.stage.windows, *Sizes.of(self.stage)[1:4], strict=True):
            if (found := _meeting(window, *sizes)) is None:
                return Trial()
            meetings.append(found)
        source, pixel, tap = zip(*meetings, strict=True)
        given, expected = [graph.element("image", (0, 0, *source), "1")], []
        for column, value in enumerate(("-inf", "nan")):
            given.append(graph.element("weight", (column, 0, *tap), value))
            value = "0" if is_rectified and value == "-inf" else value
            expected.append(graph.element(result, (0, column, *pixel), value))
        return Trial(tuple(given), tuple(expected))

    def attempt(
        self, sliding: dict[str, Hashable], fused: list[str | None] | None
    ) -> list[Fold | Launch] | Declined:
        """Without steps to be `fused`, the library writes the sums and a map finishes them."""
        stage, (method, sides, _), total = self.stage, self.convolution, self.stage.maths.total
        graph = GraphBuilder(total.dtype, required=["TENSOR_CORE"])
        images = Images(graph, self.arrangement, self.setting, self.schedule)
        edges = {
            name: images.read(name, access, shape)
            for (name, access), shape in zip(sides.items(), self.side_shapes, strict=True)
        }
        value = graph.operation(method, "sums", **edges, **sliding)
        for number, name in enumerate(fused or ()):
            if name is None:
                value = graph.operation("relu", f"step{number}", input=value)
            else:
                addend = images.read(f"addend{number}", *self.addend(name))
                value = graph.operation("add", f"step{number}", a=value, b=addend)
        result = written = self.finished(stage.maths.writes[0].name)
        after: list[Fold | Launch] = []
        if fused is None:
            written = images.temporary(total.dtype, self.padded)
            sums = corner(written, self.shape)
            after.append(finishing(stage, operand("sums", total.dtype), sums=sums))
        elif not images.fits(result, self.padded) or (self.mend and self.may_overwrite(fused)):
            written = images.temporary(result.dtype, self.padded)
            after.append(copy("arrange the result", corner(written, self.shape), result))
        images.declare(value.name, written)
        if method == "conv_fprop" and self.dtype.is_float:
            graph.trial = self.trial(graph, value.name, None in (fused or ()))
        words = ["ReLU" if name is None else "addition" for name in fused or ()]
        detail = ", ".join([f"{method} from {self.dtype} to {written.dtype}", *words])
        time = 2 * multiply_adds(stage) / OPERATIONS_PER_NANOSECOND
        launch = graph.launch("library_convolution", detail, time, self.setting, self.schedule)
        if isinstance(launch, Declined):
            return launch
        self.schedule.temporaries.update(images.temporaries)
        return [
            *images.before,
            launch,
            *self.mending(written, is_finished=fused is not None),
            *after,
        ]


def library_convolution(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> list[Fold | Launch] | Declined:
    if setting.library is None:
        return Declined("the engine has no library of convolutions")
    maths, accesses = stage.maths, stage.accesses
    left, right = plain_name(maths.left), plain_name(maths.right)
    if left is None or right is None or accesses[left].dtype is not accesses[right].dtype:
        return Declined("the sides are not plain numbers of one type")
    dtype, accumulator = accesses[left].dtype, maths.total.dtype
    if _ACCUMULATORS.get(dtype) is not accumulator:
        return Declined(f"the library does not sum {dtype} in {accumulator}")
    if dtype is F32 and not maths.may_use_tf32:
        return Declined("tensor cores would round f32, and without them our own kernel is faster")
    if multiply_adds(stage) < _FEWEST_PRODUCTS:
        return Declined("the convolution is small, and our own kernel starts sooner")
    sizes = Sizes.of(stage)
    is_thin = sizes.groups > 1 and 1 in (sizes.depth, sizes.columns)
    if is_thin or (dtype is S8 and sizes.depth <= _FIRST_LAYER):
        return Declined("so few channels leave tensor cores idle")
    stored = accesses[maths.writes[0].name].dtype
    fused = _fusible(stage) if dtype.is_float and stored in (dtype, accumulator) else None
    if stage.flipped and (fused != [] or stored is not dtype):
        # Only the library's forward pass has epilogues. Spaced-out sources come back in phases.
        if any(accesses[right].layout.dimensions[axis].blocks for axis in stage.axes.taps):
            return Declined("the taps have blocks")
        stage = _unflipped(stage, right)
    convolution = _convolution(stage, accesses[left], stage.accesses[right])
    if convolution is None or (sliding := _sliding(stage)) is None:
        return Declined("the library has no such windows or groups")
    planner = _Planner(stage, convolution, setting, schedule)
    if max(map(math.prod, (*planner.side_shapes, planner.padded))) > _MOST_ELEMENTS:
        return Declined("a tensor has more elements than the library can count")
    if fused is not None:
        answer = planner.attempt(sliding, planner.reordered(fused))
        if not isinstance(answer, Declined):
            return answer
    return planner.attempt(sliding, None)
