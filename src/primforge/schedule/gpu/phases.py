"""When a reduction has too few results to occupy a GPU, and how it is cut then."""

from __future__ import annotations

import math
from collections.abc import Iterator

from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import Fold
from primforge.schedule import split
from primforge.schedule.blocks import ceiling, round_up
from primforge.schedule.gpu.frame import Setting
from primforge.schedule.gpu.reductions import ReductionRecipe, general_reduction
from primforge.schedule.problem import Problem, problems_of

_ENOUGH_GROUPS = 4096
_SMALLEST_PART, _LARGEST_PART = 1 << 14, 1 << 16
_ELEMENTS_TO_A_TOTAL = 4096
_LONGEST_UNCUT = 1 << 16
"""A group that sums no more elements than this is done before a second launch could begin."""
_SWEEP = 4096
_JOINING_WIDTH = 4
"""Partial results are few and in the cache, so their time is latency, which more groups share."""


def _part(problem: Problem, launch: Launch, setting: Setting) -> int:
    """The fewest elements for a group, which ends by combining all its threads' totals."""
    assert isinstance(launch.recipe, ReductionRecipe)
    lanes = launch.recipe.vectors.lanes if not launch.recipe.adjacent else 1
    wanted = _ELEMENTS_TO_A_TOTAL * lanes * len(problem.stage.maths.passes[0])
    available = 2 * problem.elements // (3 * setting.gpu.processors)
    return max(_SMALLEST_PART, min(wanted, available, _LARGEST_PART))


def _phases(problem: Problem, launch: Launch, setting: Setting, schedule: Schedule) -> list[Fold]:
    each_group = problem.elements // launch.tasks
    parts = min(_ENOUGH_GROUPS // launch.tasks, each_group // _part(problem, launch, setting))
    longest = max(problem.reduced, key=lambda axis: axis.extent, default=None)
    axis = next((each for each in problem.reduced if each.extent >= parts), longest)
    if parts < 3 or each_group <= _LONGEST_UNCUT or axis is None:
        return []
    # Parts of a contiguous axis must stay aligned, and should be whole sweeps of a group.
    is_long_run = axis.steps[problem.guide] == 1 and axis.extent >= _SWEEP * parts
    multiple = math.lcm(split.period(axis), _SWEEP if is_long_run else 1)
    least = round_up(ceiling(axis.extent, parts), multiple)
    # What a length leaves over takes a launch of its own.
    even = (each for each in range(least, 2 * least, multiple)[:256] if axis.extent % each == 0)
    length = next(even, least)
    return split.split(problem, axis, length, schedule) if 2 * length <= axis.extent else []


def in_phases(
    problem: Problem, setting: Setting, schedule: Schedule, *, joins: bool = False
) -> Iterator[Launch]:
    launch = general_reduction(problem, setting)
    if joins and launch.tasks < setting.gpu.processors:
        launch = general_reduction(problem, setting, _JOINING_WIDTH)
    phases = _phases(problem, launch, setting, schedule) if split.can_split(problem) else []
    if not phases:
        yield launch
    for phase in phases:
        schedule.account.append(f"{phase.label}: Fold over {phase.shape}")
        for each in problems_of(phase):
            yield from in_phases(each, setting, schedule, joins=phase is phases[-1])
