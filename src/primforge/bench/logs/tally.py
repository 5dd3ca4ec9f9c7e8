"""A log summed up by problem, in memory that grows with the problems and not with the lines."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from primforge.bench.logs.commands import Command, command_of
from primforge.bench.logs.records import EVENTS, Execution, UnknownEvent, executions
from primforge.core.errors import Error, Unsupported, unknown_name

Key = TypeVar("Key")

_NOT_WHOLE = "the line is cut or wrapped: an execution has all its fields and its time on one line."


@dataclass
class Total:
    first_line: int
    count: int = 0
    milliseconds: float = 0.0

    def add(self, count: int, milliseconds: float) -> None:
        self.count += count
        self.milliseconds += milliseconds


def _by_time(totals: dict[Key, Total]) -> list[tuple[Key, Total]]:
    return sorted(totals.items(), key=lambda item: (-item[1].milliseconds, item[1].first_line))


@dataclass
class Tally:
    problems: dict[Command, Total] = field(default_factory=dict)
    left_out: dict[str, Total] = field(default_factory=dict)
    """By the reason."""
    cut_lines: list[int] = field(default_factory=list)
    """Where a program was stopped in mid-line. That loses one execution, and is no fault."""
    engines: set[str] = field(default_factory=set)

    def problems_by_time(self) -> list[tuple[Command, Total]]:
        return _by_time(self.problems)

    def reasons_by_time(self) -> list[tuple[str, Total]]:
        return _by_time(self.left_out)

    def leave_out(self, reason: str, total: Total) -> None:
        known = self.left_out.setdefault(reason, Total(total.first_line))
        known.first_line = min(known.first_line, total.first_line)
        known.add(total.count, total.milliseconds)

    def total_for(self, execution: Execution) -> Total:
        fresh = Total(execution.line)
        try:
            if execution.component != "primitive":
                raise Unsupported(f"executions of the {execution.component} API cannot be run yet.")
            command = command_of(execution.fields)
        except Error as error:
            return self.left_out.setdefault(str(error), fresh)
        self.engines.add(execution.fields[0].lower().partition(":")[0])
        return self.problems.setdefault(command, fresh)


def tally_of(lines: Iterable[tuple[int, str]]) -> Tally:
    tally, known = Tally(), dict[tuple[str, ...], Total]()
    for record in executions(lines):
        if isinstance(record, Execution):
            key = record.fields if record.component == "primitive" else (record.component,)
            if key not in known:
                known[key] = tally.total_for(record)
            known[key].add(1, record.milliseconds)
        elif isinstance(record, UnknownEvent):
            reason = unknown_name("the event", record.event, EVENTS)
            tally.leave_out(str(reason), Total(record.line, 1))
        elif record.ends_a_run:
            tally.cut_lines.append(record.line)
        else:
            tally.leave_out(_NOT_WHOLE, Total(record.line, 1))
    return tally
