"""Packing, once before a loop, the weights that each of its turns would otherwise stage anew."""

from __future__ import annotations

from primforge.core.dtypes import packed
from primforge.core.layout import Layout
from primforge.ir.capabilities import Capabilities
from primforge.ir.launch import Schedule
from primforge.ir.stage import Contraction, Fold, FoldMaths, Loop, Packable, Write, operand
from primforge.maths.conversions import value_type
from primforge.schedule.cpu.panels import packed_arrangement, panels_of
from primforge.schedule.product import product_of

_MOST_ROWS_TO_READ_IN_PLACE = 3
"""So few wait for memory, however the right side lies."""


def _packed(
    stage: Contraction, loop: Loop, cpu: Capabilities, schedule: Schedule
) -> tuple[Fold, Contraction] | None:
    product = product_of(stage)
    left, name = (product.names[product.main_operand(side)] for side in stage.maths[:2])
    source = stage.accesses[name]
    changing = {
        each.accesses[write.name].buffer for each in loop.stages for write in each.maths.writes
    }
    changing |= {*loop.moving, *(each.buffer for each in loop.moving.values())}
    if source.buffer in changing or product.batch or source.dtype.kind == "boolean":
        return None
    shape, dtype = stage.shape[-2:], packed(source.dtype)
    layout = Layout(source.layout.dimensions[-2:], source.layout.offset)
    is_quick = product.rows.extent <= _MOST_ROWS_TO_READ_IN_PLACE and not layout.is_blocked
    if is_quick or 0 in shape or panels_of(product, cpu):
        return None
    role = Packable(0, (1,), stage.maths.total.dtype, stage.accesses[left].dtype)
    panels = packed_arrangement(shape, role, dtype, cpu).layout(shape)
    buffer = schedule.temporary(dtype.bytes_for(panels.span()[1]))
    copy = source._replace(buffer=buffer, dtype=dtype, layout=panels)
    accesses = {"side": source._replace(layout=layout), "panels": copy}
    maths = FoldMaths(writes=(Write("panels", operand("side", value_type(dtype))),))
    seen = {**stage.accesses, name: copy._replace(layout=panels.spread(stage.shape))}
    return Fold("pack a side", shape, accesses, {}, maths), stage._replace(accesses=seen)


def with_packed_sides(loop: Loop, cpu: Capabilities, schedule: Schedule) -> tuple[list[Fold], Loop]:
    """The stages that pack, and the loop that reads what they write."""
    before, stages = [], []
    for stage in loop.stages:
        found = None
        if isinstance(stage, Contraction) and loop.turns > 1:
            found = _packed(stage, loop, cpu, schedule)
        before += [found[0]] if found else []
        stages.append(found[1] if found else stage)
    return before, loop._replace(stages=tuple(stages))
