"""`primforge replay`: time the problems of a verbose log, or write them as a batch file."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

import primforge as pf
from primforge.api import dispatch
from primforge.bench.text_files import read_lines
from primforge.cli.terminal import counted

# The drivers are imported where they are used, since every command pays for what is imported here.
if TYPE_CHECKING:
    from primforge.bench.logs.commands import Command
    from primforge.bench.logs.tally import Tally

SUMMARY = "Run the problems of a ONEDNN_VERBOSE or PRIMFORGE_VERBOSE log, and compare the times."

_ROW = "{:>8} {:>11} {:>11} {:>7}  {}"


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument(
        "--emit",
        nargs="?",
        const="-",
        metavar="FILE",
        help="run nothing, and write a batch file for `primforge bench` "
        "(without FILE, to standard output)",
    )
    parser.add_argument(
        "--engine", default="cpu", help="cpu (the default), gpu, cuda or opencl, perhaps with :N"
    )
    parser.add_argument(
        "--max-ms-per-prb",
        type=_positive,
        default=100.0,
        metavar="MS",
        help="how long to time each problem (default: %(default)g)",
    )


def _files(options: argparse.Namespace) -> tuple[str, str | None]:
    """The log, and where the batch file goes."""
    if options.log is not None:
        return options.log, options.emit
    if options.emit not in (None, "-"):  # As in `--emit LOG`: the one name is of a file to read.
        return options.emit, "-"
    if sys.stdin is None or sys.stdin.isatty():
        raise pf.InvalidArgument(
            "LOG is missing. Make one with `ONEDNN_VERBOSE=1 program > LOG`, or pipe it in."
        )
    return "-", options.emit


def _differences(command: Command) -> str:
    return f"approximate: {'; '.join(command.differences)}"


def _batch_lines(tally: Tally) -> Iterator[str]:
    for command, total in tally.problems_by_time():
        note = f", {_differences(command)}" if command.differences else ""
        yield f"# {counted(total.count, 'call')}, {total.milliseconds:.3f} ms{note}\n"
        driver, *words = command.words
        # benchdnn takes a tag that has no name in oneDNN only when it is told to.
        yield f"{driver} --reset --allow-enum-tags-only=0 {' '.join(words)}\n"


def _holds_a_log(path: str) -> bool:
    from primforge.bench.logs.records import executions

    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    return next(executions(read_lines(path)), None) is not None


def _emit(tally: Tally, log: str, target: str) -> None:
    if target == "-":
        sys.stdout.writelines(_batch_lines(tally))
        return
    if log != "-" and os.path.exists(target) and os.path.samefile(log, target):
        raise pf.InvalidArgument(f"--emit is {target!r}, which is the log. Name another file.")
    if _holds_a_log(target):  # As after `--emit first.log second.log`.
        raise pf.InvalidArgument(f"--emit is {target!r}, which holds a log. Name another file.")
    try:
        with open(target, "w", encoding="utf-8") as file:
            file.writelines(_batch_lines(tally))
    except OSError as error:
        raise pf.InvalidArgument(
            f"--emit is {target!r}, which cannot be written ({error.strerror}). Name another file."
        ) from None
    print(f"Wrote {counted(len(tally.problems), 'problem')} to {target}.")


@contextlib.contextmanager
def _without_our_log() -> Iterator[None]:
    """Whoever has just made a log may still have it on, and printing would be all that is timed."""
    setting = os.environ.pop("PRIMFORGE_VERBOSE", None)
    dispatch.reset()
    try:
        yield
    finally:
        if setting is not None:
            os.environ["PRIMFORGE_VERBOSE"] = setting
        dispatch.reset()


def _print_row(count: int, logged: float, ours: float, text: str) -> None:
    ratio = f"{logged / ours:.2f}" if ours else "-"
    print(_ROW.format(f"{count:,}", f"{logged:.4f}", f"{ours:.4f}", ratio, text), flush=True)


def _replay(tally: Tally, engine: str, milliseconds: float) -> None:
    """Each row is printed when it is known, and unwrapped, so that its command can be copied."""
    from primforge.bench.timing import time_command

    calls, problems, logged, ours = 0, 0, 0.0, 0.0
    for command, total in tally.problems_by_time():
        try:
            timing = time_command(command.words, engine=engine, max_milliseconds=milliseconds)
        except pf.Error as error:
            tally.leave_out(" ".join(str(error).splitlines()), total)
            continue
        if not problems:
            print(_ROW.format("count", "logged ms", "ours ms", "ratio", "problem"))
        note = f"  # {_differences(command)}" if command.differences else ""
        spent = total.count * timing.average
        _print_row(total.count, total.milliseconds, spent, " ".join(command.words) + note)
        calls, problems = calls + total.count, problems + 1
        logged, ours = logged + total.milliseconds, ours + spent
    if problems:
        _print_row(calls, logged, ours, f"total of {counted(problems, 'problem')}")
        print(
            f"\nTimes are totals of all calls, and a ratio above 1 favours ours, on {engine}. Ours "
            "are of\nrepeated calls, with warm caches, which those in the log may not have had."
        )
        if tally.engines - {"cpu" if engine == "cpu" else "gpu"}:
            print(f"The log is of {' and '.join(sorted(tally.engines))}: see --engine.")


def _report_the_rest(tally: Tally, name: str, file: TextIO) -> None:
    for line in tally.cut_lines:
        print(f"{name}:{line}: the log breaks off in this line, which is ignored.", file=file)
    lines = sum(total.count for total in tally.left_out.values())
    print(f"Left out: {counted(lines, 'line')}{':' if lines else '.'}", file=file)
    for reason, total in tally.reasons_by_time():
        amount = f"{counted(total.count, 'line')}, {total.milliseconds:.3f} ms"
        print(f"{name}:{total.first_line}: {reason} ({amount})", file=file)


def run(options: argparse.Namespace) -> int:
    from primforge.bench.logs.tally import tally_of
    from primforge.bench.syntax import settings
    from primforge.bench.trials import engine_named

    log, target = _files(options)
    name = "<stdin>" if log == "-" else log
    # A missing one should not wait for a long log.
    engine = str(engine_named(settings.engine(options.engine)))
    tally = tally_of(read_lines(log))
    if not tally.problems and not tally.left_out:
        raise pf.InvalidArgument(
            f"{name} has no whole line of an execution, such as onednn_verbose,v1,primitive,exec,"
            "... Run the program with ONEDNN_VERBOSE=1 or PRIMFORGE_VERBOSE=1, and keep its "
            "standard output."
        )
    if target is None:
        with _without_our_log():
            _replay(tally, engine, options.max_ms_per_prb)
    else:
        _emit(tally, log, target)
    _report_the_rest(tally, name, sys.stderr if target == "-" else sys.stdout)
    return 1 if tally.left_out else 0
