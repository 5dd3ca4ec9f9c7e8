"""Time the race's cases on more and more threads, beside oneDNN.

For each suite and number of threads it gives the mean and the worst of oneDNN's time over ours, and
each side's mean gain over its own time on the fewest threads. Run this on an idle machine, with
oneDNN set up as for `race.py`. Exit status: 1 if a mean on the most threads misses the goal.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onednn_peer as peer
import primforge as pf
from primforge.core import system
from problems import Problem
from race import CAP, checked_call
from suites import SUITES

GOAL = 0.95
SECONDS_A_CASE = 0.012
SECONDS_OF_SPINNING = 0.1
"""Each side's threads go on spinning after its last call."""


class Case(NamedTuple):
    label: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]


def use_threads(count: int) -> None:
    pf.set_num_threads(count)
    peer.library().omp_set_num_threads(count)


def built(problem: Problem) -> Case:
    """oneDNN cuts its work for the threads that it has now."""
    work = problem.build()
    primitive = work.with_fixed_sizes()
    run = checked_call(primitive, work, pf.Tensor(primitive.desc("dst")))
    return Case(str(problem), run, work.peer.run)


def seconds(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < SECONDS_A_CASE:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times[1:])


def timed(sides: Sequence[Sequence[Callable[[], Any]]], rounds: int) -> list[list[float]]:
    """The sides take turns, each with all of its cases."""
    found: list[list[list[float]]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, times in zip(sides, found, strict=True):
            time.sleep(SECONDS_OF_SPINNING)
            times.append([seconds(run) for run in side])
    return [[statistics.median(each) for each in zip(*times, strict=True)] for times in found]


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=["matmul", "conv"])
    counts = [1 << shift for shift in range(system.usable_cores().bit_length())]
    parser.add_argument("--threads", type=int, nargs="+", default=counts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", action="store_true", help="print each case too")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}: choose from {', '.join(SUITES)}")

    is_met = True
    for name in options.suites:
        first: list[list[float]] = []
        for count in sorted(options.threads):
            use_threads(count)
            labels, *sides = zip(*map(built, SUITES[name].listed), strict=True)
            ours, theirs = times = timed(sides, options.rounds)
            first, leads = first or times, ratios(theirs, ours)
            for label, lead, our, their in zip(labels, leads, ours, theirs, strict=True):
                if options.cases:
                    print(f"{lead:7.2f} {our * 1e6:9.1f} us {their * 1e6:9.1f} us  {label}")
            mean = statistics.geometric_mean(min(each, CAP) for each in leads)
            gains = [
                statistics.geometric_mean(ratios(*each)) for each in zip(first, times, strict=True)
            ]
            print(
                f"{name:10} threads {count:3}: mean {mean:.2f}, worst {min(leads):.2f}; "
                f"we gain {gains[0]:.1f} and oneDNN {gains[1]:.1f}",
                flush=True,
            )
        is_met &= mean >= GOAL
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
