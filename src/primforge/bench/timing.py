"""How long a problem takes, once its primitive is made and its arguments are bound."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import primforge as pf
from primforge.bench.backward_calls import call_of
from primforge.bench.problems import Problem
from primforge.bench.selection import Selection
from primforge.bench.syntax import settings
from primforge.bench.syntax.commands import Reader
from primforge.bench.trials import Trial

# Shorter calls are timed in batches, which must outlast a look at the clock or a wait for a GPU.
_CPU_BATCH_SECONDS, _GPU_BATCH_SECONDS = 20e-6, 1e-3


class Timing(NamedTuple):
    """Of one call, in milliseconds."""

    minimum: float
    average: float
    maximum: float
    implementation: str

    def then(self, other: Timing) -> Timing:
        """Of this call and another after it."""
        return Timing(
            self.minimum + other.minimum,
            self.average + other.average,
            self.maximum + other.maximum,
            f"{self.implementation}+{other.implementation}",
        )


def measure(trial: Trial) -> Timing:
    chosen, run = trial.call.problem.settings, trial.bind()
    budget = (chosen.max_milliseconds or (10 if chosen.mode == "F" else 3000)) / 1e3
    fixed_runs = 1 if chosen.mode == "S" else chosen.fixed_runs
    shortest = _CPU_BATCH_SECONDS if chosen.engine == "cpu" else _GPU_BATCH_SECONDS

    def seconds_of(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            run()
        trial.wait()
        return time.perf_counter() - started

    if chosen.mode != "S":
        seconds_of(1)  # Pages are touched, and with run-time sizes the kernel is compiled.
    batch = 1
    while not fixed_runs and seconds_of(batch) < shortest:
        batch *= 2
    least, most, total, runs = float("inf"), 0.0, 0.0, 0
    while runs < fixed_runs if fixed_runs else total < budget:
        seconds = seconds_of(batch)
        least, most = min(least, seconds / batch), max(most, seconds / batch)
        total, runs = total + seconds, runs + batch
    return Timing(1e3 * least, 1e3 * total / runs, 1e3 * most, trial.primitive.implementation)


def time_command(words: Sequence[str], *, engine: str = "cpu", max_milliseconds: float) -> Timing:
    """Time the one problem of a command line, such as `["--matmul", "17x64:64x48"]`."""
    if not max_milliseconds > 0:
        raise pf.InvalidArgument(f"max_milliseconds is {max_milliseconds}: it must be above 0.")
    reader = Reader(settings.Settings(settings.engine(engine), "P", max_milliseconds))
    problems = list(itertools.islice(Selection().problems(reader.families(words)), 2))
    if len(problems) != 1:
        raise pf.InvalidArgument(
            f"words has {'several problems' if problems else 'no problem'}: it must have one. "
            "Give a driver, options with one value each, and one descriptor."
        )
    return functools.reduce(Timing.then, map(_timed, problems[0].driver.parts(problems[0])))


def _timed(problem: Problem) -> Timing:
    trial = Trial(call_of(problem))
    trial.fill()
    return measure(trial)
