"""One block of memory for all that lives only during a call, shared out by lifetime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from primforge.ir.launch import Address, Launch, Schedule

ARENA = "arena"
_ALIGNMENT = 256


class Task(NamedTuple):
    """The launches of one node. Alike nodes share a schedule, which has its own names."""

    label: str
    schedule: Schedule
    buffers: dict[str, str]
    """The graph's name for each buffer of the schedule, its temporaries included."""
    overwritable: tuple[str, ...] = ()
    """The buffers that `dst` may lie on, if nothing reads them later."""


def lay_out(tasks: Sequence[Task], sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """The offset of each buffer in `sizes`, and the bytes of the whole.

    Each takes the lowest gap that fits, so that the few places in use stay in the cache.
    """
    last = {name: number for number, task in enumerate(tasks) for name in task.buffers.values()}
    offsets: dict[str, int] = {}
    live: dict[str, tuple[int, int]] = {}
    total = 0
    for number, task in enumerate(tasks):
        for name in task.overwritable:
            if name in live and last[name] == number:
                result = task.buffers["dst"]
                offsets[result], live[result] = offsets[name], live.pop(name)
                break
        for name in task.buffers.values():
            if name in sizes and name not in offsets:
                size, start = -(-sizes[name] // _ALIGNMENT) * _ALIGNMENT, 0
                for low, high in sorted(live.values()):
                    if start + size <= low:
                        break
                    start = max(start, high)
                offsets[name], live[name] = start, (start, start + size)
                total = max(total, start + size)
        live = {name: span for name, span in live.items() if last[name] > number}
    return offsets, total


def placed_launches(task: Task, offsets: Mapping[str, int]) -> list[Launch]:
    def moved(address: Address) -> Address:
        name = task.buffers[address.buffer]
        if name in offsets:
            return Address(ARENA, offsets[name] + address.byte_offset, address.pace)
        return address._replace(buffer=name)

    return [
        launch._replace(
            arguments={
                key: moved(value) if type(value) is Address else value
                for key, value in launch.arguments.items()
            }
        )
        for launch in task.schedule.launches
    ]
