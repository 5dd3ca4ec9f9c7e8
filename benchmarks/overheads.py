"""Measure what primforge costs beside its kernels: calls, importing, compiling and memory.

Each figure comes from a new process with an empty kernel cache. This needs Linux and 3 GiB of
memory. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import primforge as pf
from primforge.targets import disk_cache

NEW_SIZES = 2000


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    limit: float
    unit: str
    detail: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        return (
            f"{'met   ' if self.met else 'MISSED'} {self.name:42} {round(self.value, 2):6g} "
            f"{self.unit:7} (goal {self.limit:g})  {self.detail}"
        ).rstrip()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def mebibytes(field: str) -> float:
    """VmRSS is the resident memory now, and VmHWM its peak."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def _call_microseconds() -> dict[str, float]:
    x, w, out = (np.ones((16, 16), np.float32) for _ in range(3))
    bound = pf.Matmul(pf.Desc.of(x), pf.Desc.of(w)).bind(x, w, out=out)
    names = {"np": np, "pf": pf, "x": x, "w": w, "out": out, "bound": bound}
    statements = ("bound()", "np.matmul(x, w, out)", "pf.matmul(x, w)", "np.matmul(x, w)")
    number = 5000
    rounds = [
        [timeit.timeit(statement, number=number, globals=names) for statement in statements]
        for _ in range(15)
    ]
    return dict(zip(statements, np.median(rounds, 0) / number * 1e6, strict=True))


def calls() -> Iterator[Figure]:
    times = in_new_process(_call_microseconds)
    # A bound call allocates nothing, so it meets the quicker of NumPy's two ways.
    in_numpy = min(times["np.matmul(x, w, out)"], times["np.matmul(x, w)"])
    for name, ours, theirs, limit in (
        ("bound call", times["bound()"], in_numpy, 1),
        ("pf.matmul", times["pf.matmul(x, w)"], times["np.matmul(x, w)"], 5),
    ):
        detail = f"{ours:.2f} us against {theirs:.2f}"
        yield Figure(f"16 x 16 {name} / np.matmul", ours / theirs, limit, "times", detail)


def _import_seconds(module: str, bytecode: str) -> float:
    # An installed package has its bytecode, so a checkout gets some whatever the environment says.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    program = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def importing() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as bytecode:
        modules = ("primforge", "numpy")
        rounds = [[_import_seconds(name, bytecode) for name in modules] for _ in range(10)][1:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f}"
    yield Figure("import primforge / import numpy", ours / theirs, 3, "times", detail)


def _mixed_work(rows: int, depth: int, columns: int) -> None:
    x, w = np.ones((rows, depth), np.float32), np.ones((depth, columns), np.float32)
    y = pf.matmul(x, w, w[0], post_ops=[pf.post.eltwise("gelu_erf")])
    y = pf.softmax(pf.layer_norm(pf.binary(y, y, "add"), w[0], w[0]))
    pf.reduction(y, "sum", 0)
    pf.reorder(y, dtype="s8", layout="ba", dst_scale=0.01)


def _compile_some() -> tuple[int, float]:
    seconds = timeit.timeit(lambda: _mixed_work(100, 200, 300), number=1)
    return disk_cache.statistics.compiled, seconds


def second_process() -> Iterator[Figure]:
    first, first_seconds = in_new_process(_compile_some)
    second, second_seconds = in_new_process(_compile_some)
    detail = f"{second_seconds:.2f} s; the first compiled {first} in {first_seconds:.2f} s"
    yield Figure("compiled by a second process", second, 0, "kernels", detail)


def _growth() -> tuple[float, int, int]:
    shape = (300, 300, 300)
    chosen = np.random.default_rng(0).choice(np.prod(shape), NEW_SIZES + 200, replace=False)
    sizes = (np.transpose(np.unravel_index(chosen, shape)) + 1).tolist()
    for size in sizes[NEW_SIZES:]:
        _mixed_work(*size)
    memory, compiled = mebibytes("VmRSS"), disk_cache.statistics.compiled
    for size in sizes[:NEW_SIZES]:
        _mixed_work(*size)
    return mebibytes("VmRSS") - memory, disk_cache.statistics.compiled - compiled, compiled


def new_sizes() -> Iterator[Figure]:
    memory, compiled, in_warm_up = in_new_process(_growth)
    yield Figure(f"memory added by {NEW_SIZES:,} new sizes", memory, 32, "MiB", "six calls a size")
    detail = f"after {in_warm_up} in 200 sizes of warming up"
    yield Figure(f"compiled for {NEW_SIZES:,} new sizes", compiled, 20, "kernels", detail)


def _transpose(source: np.ndarray) -> Callable[[], Any]:
    out = np.ones(source.shape, np.float32, order="F")
    return lambda: pf.reorder(source, out=out)


def _sum(source: np.ndarray, axes: int | None) -> Callable[[], Any]:
    return lambda: pf.reduction(source, "sum", axes)


def _peak_beyond_tensors(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> float:
    prepare(np.ones((256, 256), np.float32), *arguments)()  # Loading LLVM is not the work's cost.
    run = prepare(np.ones((1 << 14, 1 << 14), np.float32), *arguments)
    before = mebibytes("VmRSS")
    run()
    return max(mebibytes("VmHWM") - before, 0)


def large_tensors() -> Iterator[Figure]:
    for name, *work in (
        ("transposing reorder", _transpose),
        ("sum of rows", _sum, 1),
        ("sum of columns", _sum, 0),
        ("sum of all", _sum, None),
    ):
        peak = in_new_process(_peak_beyond_tensors, *work)
        yield Figure(f"beyond 1 GiB tensors, {name}", peak, 64, "MiB")


CHECKS = {
    "calls": calls,
    "import": importing,
    "second-process": second_process,
    "new-sizes": new_sizes,
    "large-tensors": large_tensors,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checks", nargs="*", metavar="CHECK", help=f"{', '.join(CHECKS)} (default: all)"
    )
    names = parser.parse_args().checks or CHECKS
    if unknown := set(names) - set(CHECKS):
        parser.error(f"no check {min(unknown)!r}: choose from {', '.join(CHECKS)}")
    met = True
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["PRIMFORGE_CACHE_DIR"] = cache
            for figure in CHECKS[name]():
                print(figure, flush=True)
                met &= figure.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
