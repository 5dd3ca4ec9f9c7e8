"""The tensors of an attention stage, each with its own four axes, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.dtypes import BOOLEAN, DType
from primforge.core.layout import Dimension, Layout
from primforge.ir.attention import (
    AXES,
    BATCH,
    COLUMN,
    DEPTH,
    HEAD,
    KEY,
    QUERY,
    Attention,
    AttentionGradients,
)
from primforge.ir.launch import Declined, Schedule
from primforge.ir.stage import Access, operand_names
from primforge.schedule.blocks import round_up
from primforge.schedule.gpu.attention_groups import PIECE, Halves, halves_of

SCORES, RESULTS = (BATCH, HEAD, QUERY, KEY), (BATCH, HEAD, QUERY, COLUMN)
ROWS = (BATCH, HEAD, QUERY, None)
INPUTS = {
    "query": (BATCH, HEAD, QUERY, DEPTH),
    "key": (BATCH, HEAD, KEY, DEPTH),
    "value": (BATCH, HEAD, KEY, COLUMN),
}


def seen(access: Access, axes: Sequence[int | None]) -> Access:
    return access._replace(layout=access.layout.permute(axes))


def over_stage(access: Access, axes: Sequence[int | None], stage: Attention) -> Access:
    order = [axes.index(axis) if axis in axes else None for axis in AXES]
    return access._replace(layout=access.layout.permute(order).spread(stage.shape))


def without_repeats(access: Access, axes: Sequence[int]) -> Access:
    """Along these axes, one element for each group that has the same."""
    dimensions = list(access.layout.dimensions)
    for axis in axes:
        size, stride, blocks, start, _ = dimensions[axis]
        if not blocks and not stride:
            dimensions[axis] = Dimension(1, 0)
        elif (
            axis == HEAD and len(blocks) == 1 and not (blocks[0][1] or start or size % blocks[0][0])
        ):
            dimensions[axis] = Dimension(size // blocks[0][0], stride)
    return access._replace(layout=Layout(tuple(dimensions), access.layout.offset))


def temporary(schedule: Schedule, shape: Sequence[int], dtype: DType) -> Access:
    """Its lines are aligned, unless each is one number."""
    padded = (*shape[:-1], round_up(shape[-1], PIECE) if shape[-1] > 1 else 1)
    buffer = schedule.temporary(dtype.bytes_for(math.prod(padded)))
    strides = [each.stride for each in Layout.row_major(padded).dimensions]
    return Access(buffer, dtype, Layout.strided(shape, strides))


def written(stage: Attention) -> tuple[Access, Access | None]:
    """The result, and its logsumexp if that is saved."""
    accesses, maths = stage.accesses, stage.maths
    saved = [seen(accesses[each.name], ROWS) for each in maths.row_writes]
    return seen(accesses[maths.writes[0].name], RESULTS), next(iter(saved), None)


def has_added_mask(stage: Attention) -> bool:
    names = () if stage.maths.bias is None else operand_names(stage.maths.bias)
    return any(stage.accesses[name].dtype is not BOOLEAN for name in names)


def halves_for(whole: AttentionGradients) -> Halves | Declined:
    stage = whole.forward
    if isinstance(halves := halves_of(stage, whole.incoming.dtype), Declined):
        return halves
    if any(each.dtype is not halves.dtype for each in (whole.incoming, *whole.gradients.values())):
        return Declined("diff_dst or a gradient has another type than the query")
    shared = stage.shape[BATCH], stage.shape[HEAD] // stage.sharing
    if "mask" in whole.gradients or any(
        each.layout.shape[:2] != shared for name, each in whole.gradients.items() if name != "query"
    ):
        return Declined("a gradient is of the mask, or sums over the batch or over unlike heads")
    return halves
