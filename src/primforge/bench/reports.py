"""The lines that benchdnn prints: a problem's status, its performance, and the summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from primforge.bench.outcomes import Outcome, Performance
from primforge.bench.problems import Problem
from primforge.bench.syntax.options import key_of
from primforge.bench.syntax.templates import MEASURES, Field, filled

_COUNTED = ("passed", "skipped", "mistrusted", "unimplemented", "invalid_arguments", "failed")
_FAILURES = ("UNIMPLEMENTED", "INVALID_ARGUMENTS", "FAILED")
_LISTED_FAILURES = 10
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
_STATISTICS = {"": "", "-": "min_", "0": "avg_", "+": "max_"}
_FIGURES = "%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%,%-Gbw%,%0Gbw%"


class Report:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._failures: list[str] = []
        self._template = ""
        self._milliseconds: tuple[float, float] | None = None

    @property
    def count(self) -> int:
        return self._counts.total()

    @property
    def failure_count(self) -> int:
        return sum(self._counts[status.lower()] for status in _FAILURES)

    def add(self, index: int, problem: Problem, outcome: Outcome, seconds: float) -> Iterator[str]:
        """Count a problem, and give its lines."""
        status, performance = outcome.status, outcome.performance
        self._counts["passed" if status in ("EXECUTED", "INITIALIZED") else status.lower()] += 1
        reason = f" ({' '.join(outcome.reason.split())})" if outcome.reason else ""
        line = f"{index}:{status}{reason} ({int(1e3 * seconds)} ms) __REPRO: {problem}"
        if status in _FAILURES and len(self._failures) < _LISTED_FAILURES:
            self._failures.append(line)
        yield from outcome.details
        yield line
        if performance is None:
            return
        least, mean = self._milliseconds or (0, 0)
        self._milliseconds = least + performance.timing.minimum, mean + performance.timing.average
        if (template := _template(problem)) != self._template:
            self._template = template
            yield f"Template entries: {template}"
            yield filled(template, lambda each: _STATISTICS[each.statistic] + each.unit + each.name)
        cell = _quoted if template != problem.settings.template else str
        yield filled(template, lambda each: cell(_text(each, index, problem, performance)))

    def summary(self, *, lists_failures: bool) -> Iterator[str]:
        # With one problem, the line would only be said twice.
        if self._failures and lists_failures and self.count > 1:
            more = self.failure_count - len(self._failures)
            yield f"Did not pass{f' (and {more} more)' if more else ''}:"
            yield from (f"  {line}" for line in self._failures)
        if self._milliseconds:
            yield "total perf: min(ms):{:g} avg(ms):{:g}".format(*self._milliseconds)
        counts = [f"{name}:{self._counts[name]}" for name in (*_COUNTED, "listed")]
        yield " ".join([f"tests:{self.count}", *counts])


def _template(problem: Problem) -> str:
    columns = [f"%{name}%" for name in (*problem.driver.csv_fields.split(), "attr", "desc")]
    middle = {"def": "%prb%", "csv": ",".join(columns)}.get(problem.settings.template.lower())
    return (
        f"perf,%engine%,%impl%,%name%,{middle},{_FIGURES}" if middle else problem.settings.template
    )


def _quoted(text: str) -> str:
    """A comma in a problem's name must not shift the columns of the templates that are ours."""
    return '"{}"'.format(text.replace('"', '""')) if "," in text else text


def _text(field: Field, index: int, problem: Problem, performance: Performance) -> str:
    if field.name in MEASURES:
        figure = _figure(field, performance)
        return "" if figure is None else f"{figure / _UNITS[field.unit]:g}"
    known = {
        "prb": str(problem),
        "desc": problem.text,
        "name": problem.descriptor.name,
        "driver": problem.driver.name,
        "engine": problem.settings.engine,
        "impl": performance.timing.implementation,
        "idx": str(index),
        "attr": " ".join(each for each in problem.options() if each.startswith("--attr-")),
    }
    if problem.get("dir") in ("FWD_B", "BWD_WB") and "bia-dt" in problem.choices:
        known["bia_dt"] = problem["bia-dt"] or "f32"
    if field.name in known:
        return known[field.name]
    # Drivers call their source's type and tag by one name or the other.
    other = {"sdt": "dt", "cfg": "dt", "dt": "sdt", "stag": "tag", "tag": "stag", "flags": "oflag"}
    choice = problem.choices.get(key_of(field.name)) or problem.choices.get(
        other.get(field.name, "")
    )
    return choice.text if choice else ""


def _figure(field: Field, performance: Performance) -> float | None:
    """None for what needs a cycle counter."""
    timing, creation, operations, read, written = performance
    milliseconds = {"0": timing.average, "+": timing.maximum}.get(field.statistic, timing.minimum)
    return {
        "time": milliseconds,
        "ops": operations,
        "flops": 1e3 * operations / milliseconds,
        "ibytes": read,
        "obytes": written,
        "iobytes": read + written,
        "bw": 1e3 * (read + written) / milliseconds,
        "ctime": creation,
        "cptime": creation,
        "cpdtime": 0,
    }.get(field.name)
