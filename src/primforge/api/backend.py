"""Where schedules meet a target: the CPU's answer to "run this plan"."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from primforge.core import settings
from primforge.core.layout import Arrangement
from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import Packable, Plan
from primforge.schedule.cpu.choice import schedule_plan
from primforge.schedule.cpu.contractions import packed_arrangement
from primforge.targets.cpu import instruction_sets, program, team


class CpuBackend:
    """The settings as they were when it was made. A primitive keeps the one that it packed for."""

    __reduce_ex__ = program.refuse_to_copy

    def __init__(self) -> None:
        self.row = instruction_sets.choose()
        self.general_only = settings.general_schedules_only()
        self.name = f"cpu:{self.row.name.lower()}"
        self.launch = team.launch_function()

    def packed_arrangement(self, shape: tuple[int, ...], role: Packable) -> Arrangement:
        return packed_arrangement(shape, role, self.row.capabilities)

    def schedule(self, plan: Plan) -> Schedule:
        return schedule_plan(plan, self.row.capabilities, self.general_only)

    def assemble(self, plan: Plan, buffers: Sequence[str]) -> program.Program:
        """What `launch` runs, given an array for each of `buffers` in this order."""
        places = {name: number for number, name in enumerate(buffers)}
        return program.assemble(self.schedule(plan), places, self.row)

    def source(self, launch: Launch, *, assembly: bool) -> str:
        return program.source(launch, self.row, assembly=assembly)


@functools.cache
def cpu_backend() -> CpuBackend:
    return CpuBackend()
