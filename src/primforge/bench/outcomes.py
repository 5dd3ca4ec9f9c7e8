"""Running one problem in its mode, and judging what came of it."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.bench.backward_calls import call_of
from primforge.bench.cases import Meaningless
from primforge.bench.problems import Problem
from primforge.bench.reference import Expected
from primforge.bench.reference.conversion import Array, widen
from primforge.bench.timing import Timing, measure
from primforge.bench.trials import Trial, stored_bytes

_SHOWN_ERRORS = 5


class Performance(NamedTuple):
    timing: Timing
    creation_milliseconds: float
    operations: int
    input_bytes: int
    output_bytes: int


class Outcome(NamedTuple):
    status: str
    """benchdnn's word for it, such as "PASSED"."""
    reason: str = ""
    details: tuple[str, ...] = ()
    performance: Performance | None = None


def attempt(problem: Problem) -> Outcome:
    """A missing engine is raised, since every later problem would meet it too."""
    if problem.settings.mode == "L":
        return Outcome("LISTED")
    try:
        return functools.reduce(_joined, map(_run, problem.driver.parts(problem)))
    except pf.EngineUnavailable:
        raise
    except Meaningless as error:
        return Outcome("SKIPPED", str(error))
    except pf.Unsupported as error:
        return Outcome("UNIMPLEMENTED", str(error))
    except (pf.InvalidArgument, MemoryError) as error:
        return Outcome("INVALID_ARGUMENTS", str(error) or "too large for memory")
    except pf.Error as error:
        return Outcome("FAILED", str(error))


def _joined(first: Outcome, second: Outcome) -> Outcome:
    """Of two parts of a problem: the worse status, and what they take together."""
    worse = max(first, second, key=lambda each: (each.status == "FAILED", bool(each.reason)))
    if first.performance is None or second.performance is None:
        return worse._replace(performance=None)
    (timing, *figures), (other_timing, *others) = first.performance, second.performance
    sums = map(operator.add, figures, others)
    return worse._replace(performance=Performance(timing.then(other_timing), *sums))


def _run(problem: Problem) -> Outcome:
    settings = problem.settings
    if settings.buffer_prefix:
        raise pf.Unsupported("data from files (--buffer-prefix) is not implemented")
    if settings.cold_cache and settings.times:
        raise pf.Unsupported("timing with cold caches (--cold-cache) is not implemented")
    trial = Trial(call_of(problem))
    if settings.mode == "I":
        return Outcome("INITIALIZED")
    trial.fill()
    outcome = Outcome("EXECUTED")
    if settings.checks:
        outcome = _checked(trial)
    elif settings.mode == "B":
        outcome = _repeated(trial)
    elif not settings.times:
        trial.run()
    if settings.times and outcome.status != "FAILED":
        call = trial.call
        traffic = (sum(map(stored_bytes, each)) for each in (call.read, call.results.values()))
        figures = measure(trial), trial.creation_milliseconds, call.operations
        outcome = outcome._replace(performance=Performance(*figures, *traffic))
    return outcome


def _repeated(trial: Trial) -> Outcome:
    def bits() -> list[bytes]:
        trial.run()
        return [buffer.values().tobytes() for buffer in trial.results.values()]

    first = bits()
    trial.fill()
    return Outcome("PASSED") if bits() == first else Outcome("FAILED", "two runs differ")


def _checked(trial: Trial) -> Outcome:
    expected = trial.expected()
    trial.run()
    errors, total, details = 0, 0, []
    for name, buffer in trial.results.items():
        got = buffer.values()
        wrong = np.argwhere(expected[name].wrong(got))
        errors, total = errors + len(wrong), total + got.size
        details += [
            _describe(name, tuple(each), got, expected[name]) for each in wrong[:_SHOWN_ERRORS]
        ]
        if damage := buffer.damage():
            errors += 1
            details.append(f"[{name.upper()}] {damage}")
    if errors:
        return Outcome("FAILED", f"errors:{errors} total:{total}", tuple(details))
    if _is_lax(expected[trial.call.leading]):
        return Outcome("MISTRUSTED", "the error bounds would let most wrong values pass")
    return Outcome("PASSED")


def _describe(name: str, index: tuple[int, ...], got: Array, expected: Expected) -> str:
    exact, bound = expected.estimate.values[index], expected.estimate.error[index]
    return (
        f"[{name.upper()}][{':'.join(map(str, index))}] got:{widen(got)[index]} "
        f"expected:{widen(expected.values)[index]} before rounding:{exact} bound:{bound:.3g}"
    )


def _is_lax(expected: Expected) -> bool:
    """Whether most elements could hold another element's value and still pass."""
    estimate = expected.estimate
    if not estimate.error.any():
        return False
    if np.isinf(estimate.error).mean() > 0.5:
        return True
    picks = np.random.default_rng(0).integers(0, estimate.values.size, 1024)
    some = Expected(
        estimate.rearranged(lambda each: np.broadcast_to(each, estimate.shape).flat[picks]),
        expected.dtype,
    )
    others = np.roll(some.values, 1)
    differing = widen(others) != widen(some.values)
    differing &= widen(others) == widen(others)  # A NaN differs from itself.
    return bool(2 * (differing & ~some.wrong(others)).sum() > differing.sum())
