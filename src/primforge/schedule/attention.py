"""What the attention kernels of all engines share: the running softmax, and parts of the keys.

A row keeps the largest score so far, and the sums of its weights and of its weighted values, both
relative to that score. When the largest grows, the sums shrink to match.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primforge.core.layout import Layout
from primforge.ir.attention import (
    AXES,
    BATCH,
    COLUMN,
    HEAD,
    KEY,
    PART,
    QUERY,
    Attention,
    AttentionMaths,
)
from primforge.ir.expr import Expr, lesser, substitute, where
from primforge.ir.launch import Schedule
from primforge.ir.stage import (
    Access,
    Fold,
    FoldMaths,
    Reduce,
    Write,
    operand,
    operand_names,
    reduced,
)
from primforge.maths import elementary
from primforge.schedule.nest import Axis, whole_axis
from primforge.schedule.operands import OperandsBase, Position


def names_of(maths: AttentionMaths, more: Sequence[Expr] = ()) -> list[str]:
    """The operands, the result first."""
    writes = (*maths.writes, *maths.row_writes)
    values = [maths.left, maths.right, *(each.value for each in writes), *more]
    read = [name for value in values for name in operand_names(value)]
    return list(dict.fromkeys([*(each.name for each in writes), *read]))


def loops_of(
    stage: Attention, more: Sequence[Expr] = ()
) -> tuple[list[str], list[Axis], list[int]]:
    """The operands, a loop for each axis, and the operands' offsets."""
    layouts = {name: stage.accesses[name].layout for name in names_of(stage.maths, more)}
    loops = [
        whole_axis(size, [layout.dimensions[axis] for layout in layouts.values()])
        for axis, size in enumerate(stage.shape)
    ]
    return list(layouts), loops, [layout.offset for layout in layouts.values()]


def biased(score: Expr, bias: Expr) -> Expr:
    return where(bias == -math.inf, bias, score + bias)


def shift_of(largest: Expr) -> Expr:
    """What is taken from a row's scores. Until it has a key, that must not be -inf."""
    return where(largest == -math.inf, 0, largest)


def weight_of(score: Expr, shift: Expr) -> Expr:
    return elementary.exp_nonpositive(score - shift)


def reciprocal_of(total: Expr) -> Expr:
    return 1 / where(total == 0, 1, total)


class Keys:
    """Those of one part of one batch."""

    def __init__(
        self, operands: OperandsBase[Any], maths: AttentionMaths, position: Position, span: Any
    ) -> None:
        kernel, self._is_causal = operands.kernel, maths.causal is not None
        length, parts = kernel.argument(("extent", KEY)), kernel.argument(("extent", PART))
        if maths.length is not None:
            length = operands.evaluate([maths.length], position, span, {})[0].cast(kernel.index)
        share = (length + parts - 1) // parts
        self.first = kernel.let(position[PART] * share)
        self._stop = kernel.let(lesser(self.first + share, length))
        corner = length - kernel.argument(("extent", QUERY))
        self.diagonal = kernel.let(corner * int(maths.causal == "bottom_right"))
        """Under a causal mask, query i sees the keys up to i + diagonal."""

    def stop(self, last_query: Expr) -> Expr:
        return lesser(self._stop, last_query + self.diagonal + 1) if self._is_causal else self._stop


def in_parts(stage: Attention, parts: int, schedule: Schedule) -> tuple[Attention, Fold]:
    """Each part gives its own mean, and a fold weighs those by their shares of the softmax."""
    maths, dtype = stage.maths, stage.maths.query.dtype
    shape = (*stage.shape[:PART], parts, *stage.shape[PART + 1 :])
    accesses = {
        name: each._replace(layout=each.layout.spread(shape))
        for name, each in stage.accesses.items()
    }
    rows = [BATCH, HEAD, PART, QUERY]
    for name, own in (
        ("part means", [*rows, COLUMN]),
        ("part largest", rows),
        ("part total", rows),
    ):
        sizes = [shape[axis] for axis in own]
        layout = Layout.row_major(sizes).permute(
            [own.index(at) if at in own else None for at in AXES]
        )
        buffer = schedule.temporary(dtype.bytes_for(math.prod(sizes)))
        accesses[name] = Access(buffer, dtype, layout.spread(shape))
    partial = maths._replace(
        writes=(Write("part means", maths.mean),),
        row_writes=(Write("part largest", maths.largest), Write("part total", maths.total)),
    )

    # A logsumexp would not do: beside a vast score, the logarithm of the total is rounded away.
    peak = operand("part largest", dtype)
    largest, total, weighted = (reduced(at, dtype) for at in (3, 4, 5))
    weight = weight_of(peak, shift_of(largest)) * operand("part total", dtype)
    passes = (
        (Reduce("max_of_numbers", peak, largest),),
        (
            Reduce("sum", weight * operand("part means", dtype), weighted),
            Reduce("sum", weight, total),
        ),
    )
    known = {maths.mean: weighted * reciprocal_of(total)}
    writes = [each._replace(value=substitute(each.value, known)) for each in maths.writes]
    kept = (BATCH, HEAD, QUERY, COLUMN, PART)
    joined = Fold(
        f"{stage.label}, join the parts",
        tuple(shape[axis] for axis in kept),
        {name: each._replace(layout=each.layout.permute(kept)) for name, each in accesses.items()},
        stage.scalars,
        FoldMaths(passes, row_writes=tuple(writes)),
        (len(kept) - 1,),
    )
    return stage._replace(shape=shape, accesses=accesses, maths=partial), joined


def parts_for(stage: Attention, tasks: int, enough: int, fewest_keys: int) -> int:
    """So that there are `enough` tasks. A saved logsumexp has one writer, and so needs one part."""
    if stage.maths.row_writes:
        return 1
    return max(1, min(enough // max(tasks, 1), stage.shape[KEY] // fewest_keys))
