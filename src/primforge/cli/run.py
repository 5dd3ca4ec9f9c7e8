"""`primforge run`: run an ONNX model, save its outputs, and show where its time goes."""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import primforge as pf
from primforge.cli import terminal
from primforge.cli.feeds import feeds_for

SUMMARY = "Run an ONNX model, and profile it by kernel."

_Profile = Sequence[tuple[str, str, float]]


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add(
        "--input",
        "-i",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file for one input, or a .npz file with several; the rest are random",
    )
    add(
        "--size",
        action="append",
        default=[],
        metavar="NAME=COUNT",
        help="a named size of the random inputs, such as batch=8; by default as in the files, or 1",
    )
    add("--seed", type=lambda text: _count(text, 0), default=0, help="of the random inputs")
    add("--output", "-o", type=Path, metavar="FILE", help="a .npz file, or .npy for one output")
    add("--engine", default="cpu", help="cpu, cuda or opencl")
    add("--threads", type=_count, metavar="COUNT")
    add("--runs", type=_count, default=10, metavar="COUNT", help="to time, after the first")
    add("--rows", type=_count, default=15, metavar="COUNT", help="of the profile")
    add("--trace", type=Path, metavar="FILE", help="one run's kernels, as JSON for Perfetto")


def _save(path: Path, outputs: Mapping[str, Any]) -> None:
    arrays = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays.update({f"{name}.{at}": each for at, each in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    # NumPy's files cannot name ml_dtypes' types, and f32 holds all their values.
    arrays = {
        name: each if each.dtype.isbuiltin == 1 else pf.reorder(each, dtype="f32")
        for name, each in arrays.items()
    }
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise pf.InvalidArgument(
                f"--output is {path}, and the model gave {list(arrays)}: a .npy file holds one "
                "array. Name a .npz file."
            )
        np.save(path, *arrays.values())
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would refuse an output named "file".
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _write_trace(path: Path, profile: _Profile) -> None:
    events, start = [], 0.0
    for label, kernel, seconds in profile:
        place = {"ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": seconds * 1e6}
        events.append({"name": label, "cat": kernel, "args": {"kernel": kernel}, **place})
        start += seconds
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def _described(value: Any) -> tuple[str, str]:
    if isinstance(value, np.ndarray):
        return value.dtype.name, str(value.shape)
    return ("", "empty") if value is None else ("", terminal.counted(len(value), "tensor"))


def _print_profile(profile: _Profile, rows: int) -> None:
    times = collections.defaultdict(list)
    for label, kernel, seconds in profile:
        times[label, kernel].append(seconds)
    ranked = sorted(times.items(), key=lambda each: -sum(each[1]))
    if rest := [seconds for _, each in ranked[rows:] for seconds in each]:
        ranked[rows:] = [(("all others", ""), rest)]
    total = sum(seconds for _, _, seconds in profile) or 1
    numbers = ("Calls", "ms", "Share")
    table = terminal.table("Operations", "Kernel", *numbers, numeric=numbers)
    for names, each in ranked:
        table.add_row(*names, str(len(each)), f"{sum(each) * 1e3:.3f}", f"{sum(each) / total:.0%}")
    terminal.console().print(table)


def run(options: argparse.Namespace) -> int:
    from primforge.onnx import Session  # It needs a package that the other commands do not.

    if options.threads:
        pf.set_num_threads(options.threads)
    started = time.perf_counter()
    session = Session(options.model, options.engine)
    loading = time.perf_counter() - started
    feeds, sources = feeds_for(session, options.input, options.size, options.seed)
    times = []
    for _ in range(options.runs + 1):
        started = time.perf_counter()
        results = session.run(None, feeds)
        times.append(time.perf_counter() - started)
    outputs = {it.name: value for it, value in zip(session.get_outputs(), results, strict=True)}
    if options.output:
        _save(options.output, outputs)
    table = terminal.table("", "Name", "Type", "Shape", "")
    for name, value in feeds.items():
        table.add_row("input", name, *_described(value), sources[name])
    for name, value in outputs.items():
        table.add_row("output", name, *_described(value), str(options.output or ""))
    terminal.console().print(table)
    print(
        f"\nLoaded in {loading:.2f} s. The first run took {times[0]:.2f} s, and the next "
        f"{terminal.counted(options.runs, 'run')} a median of "
        f"{statistics.median(times[1:]) * 1e3:.3f} ms.\n"
    )
    profile = session._profile(feeds)
    _print_profile(profile, options.rows)
    if options.trace:
        _write_trace(options.trace, profile)
        print(f"\nWrote {options.trace}, which Perfetto opens.")
    return 0
