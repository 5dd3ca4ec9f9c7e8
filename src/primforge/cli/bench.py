"""`primforge bench`: check or time the problems of a benchdnn command line."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import stat
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING

import primforge as pf
from primforge.cli.terminal import console, counted

if TYPE_CHECKING:
    from primforge.bench.problems import Family, Problem
    from primforge.bench.reports import Report
    from primforge.bench.syntax.settings import Settings

SUMMARY = "Check or time problems that are written as for oneDNN's benchdnn."

_LOOK_AHEAD = 10_000
"""How many descriptors are read before the first one runs."""

_USAGE = """\
usage: primforge bench --DRIVER [OPTION...] PROBLEM...

{summary}
An option holds for the problems after it, and lists with commas give every combination:

  primforge bench --matmul --dt=f32,u8:s8:f32 --attr-post-ops=,relu 17x64:64x48

  --batch=FILE     read options and problems from a file, or with - from standard input
  --mode=C|P|L     check against NumPy (the default), time, or only list
  --engine=NAME    cpu (the default), gpu, cuda:N or opencl:N
  --match=REGEX    run only the problems whose commands match
  --reset          give the driver's options their defaults again
  --sample=N       run N problems, drawn evenly from the whole list
  --seed=S         draw another sample
  --exclude=KINDS  first leave out any of backward,packed,grouped
  --max-ms-per-prb=MS, --perf-template=def|csv|TEXT    for --mode=P

The drivers, and their options:

{drivers}"""


def configure(parser: argparse.ArgumentParser) -> None:
    # The order of these words has a meaning, so argparse must take none of them for an option.
    parser.prefix_chars = "\0"
    parser.add_argument("words", nargs="*")


def _usage() -> str:
    import textwrap

    from primforge.bench.drivers import IMPLEMENTED
    from primforge.bench.syntax.options import ATTRIBUTES

    rows = {f"--{name}": driver.options for name, driver in IMPLEMENTED.items()}
    lines = [
        textwrap.fill(
            " ".join(f"--{option.name}" for option in options),
            width=96,
            initial_indent=f"  {name:13}",
            subsequent_indent=" " * 15,
            break_on_hyphens=False,
        )
        for name, options in (rows | {"all of them": ATTRIBUTES}).items()
    ]
    return _USAGE.format(summary=SUMMARY, drivers="\n".join(lines))


def _look_ahead(words: Sequence[str]) -> list[Family] | None:
    """A mistake should not wait for the problems before it, nor the first problem for a long list.

    The result is the whole list, unless that is long or can be read only once.
    """
    from primforge.bench.syntax.commands import Reader, ReadOnce

    try:
        families = list(itertools.islice(Reader(looking_ahead=True).families(words), _LOOK_AHEAD))
    except ReadOnce:
        return None
    return families if len(families) < _LOOK_AHEAD else None


def _length(families: list[Family] | None, exclude: tuple[str, ...]) -> int | None:
    """How many status lines there will be, if that is quick to find."""
    from primforge.bench.selection import Selection

    if families is None or sum(each.size for each in families if each.pattern) > _LOOK_AHEAD:
        return None
    kept = Selection(exclude=exclude).filtered(families)
    return _runs((each.size, each.settings) for each in kept)


def _runs(groups: Iterable[tuple[int, Settings]]) -> int:
    """As many as `_numbered` gives, for so many problems with each of these settings."""
    end = runs = 0
    for size, settings in groups:
        first, end = end, end + size * settings.repeats
        runs += max(0, end - max(first, settings.start))
    return runs


def _has_room_for_a_bar() -> bool:
    """The lines that go to a pipe may come out on the terminal, in the middle of the bar."""
    if sys.stdout is None or sys.stderr is None or not sys.stderr.isatty():
        return False
    try:
        return sys.stdout.isatty() or stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False


@contextlib.contextmanager
def _progress(length: Callable[[], int | None]) -> Iterator[Callable[[], None]]:
    """Yields what to call after each problem. Only a terminal gets a bar."""
    if not _has_room_for_a_bar():
        yield lambda: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    terminal = console(stderr=not sys.stdout.isatty())
    terminal.soft_wrap = True  # A command that is broken in two cannot be pasted.
    with Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=terminal,
        transient=True,
        auto_refresh=False,  # A thread that redraws the bar would disturb the timings.
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=length())
        yield lambda: bar.update(task, advance=1, refresh=True)


def _numbered(problems: Iterable[Problem]) -> Iterator[tuple[int, Problem]]:
    repeated = (problem for problem in problems for _ in range(problem.settings.repeats))
    return ((index, each) for index, each in enumerate(repeated) if index >= each.settings.start)


def _warn(message: str) -> None:
    print(f"primforge bench: warning: {message}", file=sys.stderr)


def _warn_of_late_options(words: Sequence[str]) -> None:
    is_problem = [not word.startswith("-") or word.lower().startswith("--batch") for word in words]
    if any(is_problem) and not is_problem[-1]:
        late = " ".join(words[len(words) - is_problem[::-1].index(True) :])
        _warn(f"{late} applies to nothing. Put it before the problems.")


def _attempt_all(problems: Iterable[Problem], report: Report, advance: Callable[[], None]) -> None:
    from primforge.bench.outcomes import Outcome, attempt

    for index, problem in _numbered(problems):
        if problem.settings.verbosity:
            print(f"run: {problem}", flush=True)
        started = time.perf_counter()
        try:
            outcome = attempt(problem)
        except pf.Error:
            raise
        except Exception as error:  # A defect of ours is a finding, and needs its command.
            outcome = Outcome("FAILED", repr(error), tuple(traceback.format_exc().splitlines()))
        lines = report.add(index, problem, outcome, time.perf_counter() - started)
        print("\n".join(lines), flush=True)
        advance()


def run(options: argparse.Namespace) -> int:
    # The other commands should not wait for the drivers to be imported.
    from primforge.bench.reports import Report
    from primforge.bench.selection import Selection
    from primforge.bench.syntax.commands import Reader

    if not options.words or {"-h", "--help"} & set(options.words):
        print(_usage(), file=sys.stdout if options.words else sys.stderr)
        return 0 if options.words else 2
    selection, reader, report = Selection(), Reader(), Report()
    words = selection.take_options(options.words)
    _warn_of_late_options(words)
    families = _look_ahead(words) if selection.sample is None else None
    problems = selection.problems(reader.families(words))

    def length() -> int | None:
        if isinstance(problems, Sized):
            return _runs((1, each.settings) for each in problems)
        return _length(families, selection.exclude)

    try:
        with _progress(length) as advance:
            _attempt_all(problems, report, advance)
    except (pf.Error, KeyboardInterrupt):
        if report.count:  # What hours have found should not have to be counted by hand.
            print("Stopped before the end of the list.")
            print("\n".join(report.summary(lists_failures=reader.settings.lists_failures)))
        raise
    if not reader.descriptors:
        raise pf.InvalidArgument("there is no problem to run. Give one, as in --matmul 4x8:8x16.")
    if not report.count:
        _warn("no problem is left after --match, --exclude and --start.")
    if selection.exclude:
        print(
            f"Excluded {counted(selection.excluded, 'problem')} ({', '.join(selection.exclude)})."
        )
    if isinstance(problems, Sized):
        drawn = f"{len(problems):,} of {counted(selection.kept, 'problem')}"
        print(f"Sampled {drawn}, with --seed={selection.seed}.")
    print("\n".join(report.summary(lists_failures=reader.settings.lists_failures)))
    return 1 if report.failure_count else 0
