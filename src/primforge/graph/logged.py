"""A graph's kernels one at a time, each with its line in the log of PRIMFORGE_VERBOSE."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from primforge.targets.device import Buffer, Device, Launcher, Queue

Report = Callable[[float], None]
"""It prints a kernel's line, given its seconds."""


def reported(run: Callable[[], Any], report: Report) -> Any:
    started = time.perf_counter()
    result = run()
    report(time.perf_counter() - started)
    return result


def awaited(launch: Launcher, device: Device, queue: Queue) -> None:
    launch()
    device.wait(queue)


class LoggedProgram:
    """Stands for a `DeviceProgram`, and waits for its queue before and after each kernel."""

    def __init__(self, program: Any, reports: Sequence[Report], device: Device) -> None:
        self.program, self._reports, self._device = program, reports, device
        self.scratch_bytes, self.temporary_bytes = program.scratch_bytes, program.temporary_bytes

    def launchers(self, buffers: Sequence[Buffer], queue: Queue) -> list[Launcher]:
        return [functools.partial(self._run, self.program.launchers(buffers, queue), queue)]

    def run(self, addresses: Sequence[int], queue: Queue) -> None:
        self._run(self.program.launchers_at(addresses, queue), queue)

    def _run(self, launchers: Sequence[Launcher], queue: Queue) -> None:
        if self._device.is_captured(queue):  # Nothing runs now, and waiting would spoil it.
            for launch in launchers:
                launch()
            return
        self._device.wait(queue)
        for launch, report in zip(launchers, self._reports, strict=True):
            reported(functools.partial(awaited, launch, self._device, queue), report)
