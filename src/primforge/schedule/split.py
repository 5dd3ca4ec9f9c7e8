"""A reduction in two phases, for when its results are too few to fill the lanes or the cores.

The cut depends on the shape alone, so the order of a sum never depends on the number of threads.
"""

from __future__ import annotations

import math

from primforge.core.layout import Dimension, Layout
from primforge.ir.launch import Schedule
from primforge.ir.stage import Access, Fold, FoldMaths, Write, operand
from primforge.schedule.nest import Axis, Step
from primforge.schedule.problem import Problem


def can_split(problem: Problem) -> bool:
    return len(problem.stage.maths.passes) == 1 and not problem.stage.maths.writes


def period(axis: Axis) -> int:
    """What the length of a piece of `axis` must be a multiple of."""
    return math.lcm(*(step.block_size for step in axis.steps if isinstance(step, Dimension)))


def _leap(step: Step, length: int) -> int:
    return step * length if isinstance(step, int) else step.stride * (length // step.block_size)


def split(
    problem: Problem, axis: Axis, length: int, schedule: Schedule, *, interleaved: bool = False
) -> list[Fold]:
    """Cut a reduced axis into pieces of `length`, and combine the partial results afterwards.

    There is a partial result for each piece or, if `interleaved`, for each place within a piece.
    """
    stage, kept, offsets = problem.stage, problem.kept, problem.nest.offsets
    others = [each for each in problem.reduced if each is not axis]
    whole, rest = divmod(axis.extent, length)
    pieces = Axis(whole, tuple(_leap(step, length) for step in axis.steps))
    within = Axis(length, axis.steps)
    part, summed = (within, pieces) if interleaved else (pieces, within)

    # Interleaved parts lie next to the innermost kept axis, so that the two merge into one loop.
    place = max(0, len(kept) - 1) if interleaved else 0
    axes = [*kept[:place], part, *kept[place:]]
    shape = [each.extent for each in axes]
    shape[place] += rest > 0
    partials = Layout.row_major(shape)
    reduces = stage.maths.passes[0]
    # A phase may be split again, and then it has partial results of its own already.
    first_name = 1 + max(
        [int(name[7:]) for name in problem.names if name[:7] == "partial"], default=0
    )
    buffers = {
        f"partial{number}": (schedule.temporary(dtype.bytes_for(math.prod(shape))), dtype)
        for number, dtype in enumerate((each.result.dtype for each in reduces), first_name)
    }
    named = list(zip(buffers, reduces, strict=True))

    def first_phase(parts: Axis, first: int, summed: Axis, offsets: tuple[int, ...]) -> Fold:
        loops = [*kept[:place], parts, *kept[place:], *others, summed]
        extents = tuple(each.extent for each in loops)
        corner = [first * (number == place) for number in range(len(axes))]
        layout = partials.subtensor(extents[: len(axes)], corner)
        layout = layout.permute([*range(len(axes)), *[None] * (len(others) + 1)]).spread(extents)
        accesses = problem.accesses(loops, offsets)
        accesses.update({name: Access(*buffer, layout) for name, buffer in buffers.items()})
        writes = tuple(Write(name, reduce.result) for name, reduce in named)
        maths = FoldMaths(passes=(reduces,), row_writes=writes)
        reduced_axes = tuple(range(len(axes), len(loops)))
        return Fold(
            f"{stage.label}, in parts", extents, accesses, stage.scalars, maths, reduced_axes
        )

    stages = [first_phase(part, 0, summed, offsets)]
    still = (0,) * len(problem.names)
    if rest:
        moved = tuple(
            at + _leap(step, whole * length) for at, step in zip(offsets, axis.steps, strict=True)
        )
        stages.append(first_phase(Axis(1, still), part.extent, Axis(rest, axis.steps), moved))

    accesses = problem.accesses([*kept[:place], Axis(shape[place], still), *kept[place:]], offsets)
    accesses.update({name: Access(*buffer, partials) for name, buffer in buffers.items()})
    totals = tuple(each._replace(value=operand(name, each.result.dtype)) for name, each in named)
    maths = FoldMaths(passes=(totals,), row_writes=stage.maths.row_writes)
    label = f"{stage.label}, joining the parts"
    return [*stages, Fold(label, tuple(shape), accesses, stage.scalars, maths, (place,))]
