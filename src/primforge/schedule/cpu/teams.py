"""Cutting one kernel's work for teams of several sizes.

Tasks small enough for every core read their operands more often than two threads need to. A call's
team is known only when it runs, so a launch brings a cut for each, and the runner picks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from primforge.ir.capabilities import Capabilities
from primforge.ir.launch import Cut
from primforge.schedule.blocks import ceiling

Candidate = TypeVar("Candidate")

_LATE_SHARE = 0.1
"""Of a task: how long a team waits for its slowest thread, for each doubling of its size."""


def smaller_teams(
    cpu: Capabilities, cut_for: Callable[[Capabilities], Cut], smallest: int = 2
) -> tuple[tuple[int, Cut], ...]:
    """For `Launch.smaller_teams`. Every cut must sum in the same order."""
    sizes = (each for each in (1, 2, 8, 32) if smallest <= each < cpu.cores)
    return tuple((each, cut_for(replace(cpu, cores=each))) for each in sizes)


def quickest(
    candidates: Iterable[Candidate], cost: Callable[[Candidate], tuple[int, float]], cores: int
) -> Candidate:
    """`cost` gives the number of tasks, and the time of one."""

    def time(candidate: Candidate) -> float:
        tasks, each = cost(candidate)
        return (ceiling(tasks, cores) + _LATE_SHARE * math.log2(cores)) * each

    return min(candidates, key=time)
