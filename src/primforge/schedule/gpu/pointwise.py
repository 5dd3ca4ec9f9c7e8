"""A convolution whose window is one pixel, seen as the matrix product that it is."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.core.layout import Layout
from primforge.ir.launch import Declined, Launch, Schedule
from primforge.ir.stage import Access, Contraction, Stage, Window, WindowProduct, operand_names
from primforge.schedule.gpu.frame import Setting
from primforge.schedule.gpu.library import library_product
from primforge.schedule.nest import merge, whole_axis
from primforge.schedule.product import product_of
from primforge.schedule.window_gradients import finished_names
from primforge.schedule.windows import Sizes, stored

_FEWEST_CHANNELS = 32


def _seen(access: Access, pixels: Sequence[int], others: Sequence[int | None]) -> Access | None:
    """The pixels become one axis, before the others, unless they lie in no single run."""
    dimensions = [access.layout.dimensions[axis] for axis in pixels]
    merged = merge([whole_axis(each.size, [each]) for each in dimensions])
    if len(merged) != 1 or any(each.blocks for each in dimensions):
        return None
    rest = access.layout.permute(others)
    return access._replace(layout=Layout((merged[0].dimension(0), *rest.dimensions), rest.offset))


def _weights_gradient(stage: WindowProduct) -> Contraction | None:
    axes, maths, sizes = stage.axes, stage.maths, Sizes.of(stage)
    shape, accesses = (sizes.columns, sizes.depth, sizes.pixels), {}
    for side, pixels, others in (
        (maths.left, axes.source, (None, axes.channel)),
        (maths.right, axes.result, (axes.column, None)),
    ):
        for name in operand_names(side):
            if (seen := _seen(stage.accesses[name], (0, *pixels), others)) is None:
                return None
            accesses[name] = seen._replace(layout=seen.layout.permute((1, 2, 0)).spread(shape))
    for name in finished_names(stage):
        layout = stage.accesses[name].layout.permute((axes.column, axes.depth, None))
        accesses[name] = stage.accesses[name]._replace(layout=layout.spread(shape))
    exchanged = maths._replace(left=maths.right, right=maths.left)
    return Contraction(stage.label, shape, accesses, stage.scalars, exchanged)


def _forward(stage: WindowProduct) -> Contraction:
    axes, maths, sizes = stage.axes, stage.maths, Sizes.of(stage)
    shape, accesses = (sizes.batch, *sizes.result, sizes.columns, sizes.depth), {}
    for names, view in (
        (operand_names(maths.left), (0, *axes.source, None, axes.channel)),
        (operand_names(maths.right), (axes.column, axes.depth)),
        (finished_names(stage), (0, *axes.result, axes.column, None)),
    ):
        for name in names:
            layout = stage.accesses[name].layout.permute(view).spread(shape)
            accesses[name] = stage.accesses[name]._replace(layout=layout)
    return Contraction(stage.label, shape, accesses, stage.scalars, maths)


def pointwise_product(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> Sequence[Stage | Launch] | Declined:
    maths, sizes = stage.maths, Sizes.of(stage)
    is_pointwise = all(each._replace(dilation=1) == Window(1, 1, 0) for each in stage.windows)
    if not is_pointwise or sizes.groups > 1 or sizes.source != sizes.result or max(sizes.taps) > 1:
        return Declined("the window is not one pixel, or there are groups")
    if setting.library is None or min(sizes.columns, sizes.depth) < _FEWEST_CHANNELS:
        return Declined("the engine has no library of products, or the channels are few")
    if stage.sums_pixels:
        # Only the library cuts a product's long sums in parts.
        if (product := _weights_gradient(stage)) is None:
            return Declined("the pixels lie in no single run")
        return library_product(product_of(product), setting, schedule)
    if stored(stage, maths.left).dtype.bits == 16 and maths.writes[0].value is not maths.total:
        return Declined("the library of convolutions fuses more of an epilogue")
    return [_forward(stage)]
