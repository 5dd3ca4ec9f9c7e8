"""A `WindowProduct` that sums over pixels has few results and long sums, so it is cut in parts.

The cut depends on the shape alone. A fold adds up the parts, and writes the result in any layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.ir.expr import Expr, constant, substitute
from primforge.ir.launch import Schedule
from primforge.ir.stage import (
    Access,
    Fold,
    FoldMaths,
    Reduce,
    WindowProduct,
    Write,
    operand,
    operand_names,
)
from primforge.schedule.windows import Sizes

PARTS = "parts"


def finished_names(stage: WindowProduct) -> list[str]:
    """What the epilogue writes and reads."""
    writes = stage.maths.writes
    return [name for each in writes for name in (each.name, *operand_names(each.value))]


def _weights_axes(stage: WindowProduct) -> range:
    return range(stage.axes.column, len(stage.shape))


def _epilogue(stage: WindowProduct, label: str, total: Expr, parts: Access | None = None) -> Fold:
    """Over the parts and the weights' axes. With several parts, `total` is summed over them."""
    axes, count = _weights_axes(stage), parts.layout.shape[0] if parts else 1
    shape = (count, *stage.shape[axes.start :])
    accesses = {PARTS: parts} if parts else {}
    for name in finished_names(stage):
        layout = stage.accesses[name].layout.permute(axes).spread(shape)
        accesses[name] = stage.accesses[name]._replace(layout=layout)
    if count > 1:
        passes = ((Reduce("sum", total, stage.maths.total),),)
        maths = FoldMaths(passes, row_writes=stage.maths.writes)
        return Fold(label, shape, accesses, stage.scalars, maths, (0,))
    writes = tuple(
        each._replace(value=substitute(each.value, {stage.maths.total: total}))
        for each in stage.maths.writes
    )
    return Fold(label, shape, accesses, stage.scalars, FoldMaths(writes=writes))


def of_nothing(stage: WindowProduct) -> Fold | None:
    """The whole stage, if one of its sides is empty."""
    sizes = Sizes.of(stage)
    if sizes.pixels * math.prod(sizes.source):
        return None
    return _epilogue(stage, f"{stage.label}, of no pixels", constant(0, stage.maths.total.dtype))


def with_groups_merged(stage: WindowProduct, merged: int) -> WindowProduct:
    """So many groups count as one. Only `in_parts` can pick out the sums that are wanted."""
    shape = (*stage.shape[:-1], stage.shape[-1] * merged)
    return stage._replace(shape=shape, groups=stage.groups // merged)


def in_parts(
    stage: WindowProduct, parts: int, order: Sequence[int], schedule: Schedule, merged: int = 1
) -> tuple[WindowProduct, Fold]:
    """The stage now writes plain sums, in which the batch's axis counts the parts.

    `order` has that axis and the weights', from the outermost in memory.
    """
    dtype, sizes, wide = stage.maths.total.dtype, Sizes.of(stage), with_groups_merged(stage, merged)
    own = [0, *_weights_axes(stage)]
    shape = [parts, *wide.shape[own[1] :]]
    layout = Arrangement(tuple(map(own.index, order))).layout(shape)
    sums = Access(schedule.temporary(dtype.bytes_for(math.prod(shape))), dtype, layout)

    part, columns, *taps, depth = layout.dimensions
    still = [Dimension(size, 0) for size in stage.shape[1 : own[1]]]
    written = sums._replace(layout=Layout((part, *still, columns, *taps, depth)))
    first = wide._replace(
        accesses={**stage.accesses, PARTS: written},
        maths=stage.maths._replace(writes=(Write(PARTS, stage.maths.total),)),
    )
    if merged > 1:
        step = sizes.columns * columns.stride
        diagonal = (merged, step + sizes.depth * depth.stride), (sizes.columns, columns.stride)
        blocks = tuple(each for each in diagonal if each[0] > 1)
        columns = Dimension(columns.size, merged * step, blocks)
    read = sums._replace(layout=Layout((part, columns, *taps, depth._replace(size=sizes.depth))))
    return first, _epilogue(stage, f"{stage.label}, joining the parts", operand(PARTS, dtype), read)
