"""Race whole ONNX models against ONNX Runtime and OpenVINO: f32, batch 1, on the CPU.

    python benchmarks/models.py minilm.onnx resnet50.onnx [--tokens 128] [--threads 2]

It needs Linux, `onnxruntime` and `openvino`; `tools/export_models.py` makes the files. The three
take turns in one process. Peak memory and the time from opening the file to the first result, with
warm caches, come from a new process for each. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], list[np.ndarray]]
Loader = Callable[[str, Feeds], Run]

_ROUNDS = 5
_SPINNING_SECONDS = 0.15
"""Each runtime's threads spin for a while after a run, and would slow the next one's."""


def primforge(threads: int) -> Loader:
    import primforge as pf
    from primforge.onnx import Session

    def load(path: str, example: Feeds) -> Run:
        session = Session(path)
        return lambda feeds: session.run(None, feeds)

    pf.set_num_threads(threads)
    return load


def onnxruntime(threads: int) -> Loader:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as runtime

    def load(path: str, example: Feeds) -> Run:
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)

    runtime.disable_telemetry_events()
    return load


def openvino(threads: int) -> Loader:
    sys.modules["openvino_telemetry"] = None  # Without it, importing sends no report.
    import openvino as runtime

    def load(path: str, example: Feeds) -> Run:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        core = runtime.Core()
        model = core.read_model(path)
        # It is fastest when it is told the shapes beforehand.
        model.reshape({name: each.shape for name, each in example.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_outputs=True).values())

    return load


RUNTIMES = (primforge, onnxruntime, openvino)


def feeds_for(path: str, tokens: int) -> Feeds:
    from primforge.onnx import Session

    random, feeds = np.random.default_rng(0), {}
    for each in Session(path).get_inputs():
        free = [1, *[tokens] * len(each.shape)]
        shape = [it if isinstance(it, int) else free[at] for at, it in enumerate(each.shape)]
        if "float" in each.type:
            feeds[each.name] = random.standard_normal(shape, np.float32)
        elif each.name == "input_ids":
            feeds[each.name] = random.integers(1000, 20000, shape)
        else:
            feeds[each.name] = np.full(shape, int("mask" in each.name), np.int64)
    return feeds


def _seconds(run: Run, feeds: Feeds, budget: float) -> float:
    time.sleep(_SPINNING_SECONDS)
    run(feeds)
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        started = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def race(path: str, feeds: Feeds, threads: int, seconds: float) -> tuple[list[float], float]:
    """Each runtime's time, and our largest error as a part of ONNX Runtime's largest output."""
    runs = [runtime(threads)(path, feeds) for runtime in RUNTIMES]
    pairs = zip(runs[0](feeds), runs[1](feeds), strict=True)
    error = max(float(abs(ours - theirs).max() / abs(theirs).max()) for ours, theirs in pairs)
    rounds = [[_seconds(run, feeds, seconds / _ROUNDS) for run in runs] for _ in range(_ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)], error


def start_up(number: int, path: str, feeds: Feeds, threads: int) -> tuple[float, float]:
    """The seconds to the first result, imports apart, and the process's peak in MiB."""
    load = RUNTIMES[number](threads)
    started = time.perf_counter()
    run = load(path, feeds)
    run(feeds)
    seconds = time.perf_counter() - started
    run(feeds)
    status = Path("/proc/self/status").read_text()
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=128, help="for sequences of free length")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runtime and model")
    parser.add_argument("--only", choices=("speed", "start-up"))
    options = parser.parse_args()
    missed, ratios = [], []
    for path in options.models:
        name, feeds = Path(path).stem, feeds_for(path, options.tokens)
        if options.only != "start-up":
            times, error = in_new_process(race, path, feeds, options.threads, options.seconds)
            ratios.append([each / times[0] for each in times[1:]])
            print(
                f"{name:<18} {times[0] * 1e3:7.2f} ms; ONNX Runtime {times[1] * 1e3:7.2f} "
                f"({ratios[-1][0]:.2f} times ours), OpenVINO {times[2] * 1e3:7.2f} "
                f"({ratios[-1][1]:.2f}); error {error:.1e}"
            )
            missed += [f"{name}: agreement to 1e-4"] * (not error <= 1e-4)
            missed += [f"{name}: 0.9 of ONNX Runtime's speed"] * (ratios[-1][0] < 0.9)
        if options.only != "speed":
            (load, peak), (their_load, their_peak) = (
                min(in_new_process(start_up, at, path, feeds, options.threads) for _ in range(3))
                for at in range(2)
            )
            print(
                f"{name:<18} first result in {load:.2f} s, peak {peak:.0f} MiB; "
                f"ONNX Runtime {their_load:.2f} s, {their_peak:.0f} MiB"
            )
            missed += [f"{name}: ONNX Runtime's memory"] * (peak > their_peak)
            missed += [f"{name}: twice ONNX Runtime's load"] * (load > 2 * their_load)
    peers = zip(("ONNX Runtime", "OpenVINO"), (1.25, 1), zip(*ratios, strict=True), strict=False)
    for peer, goal, each in peers:
        mean = statistics.geometric_mean(each)
        print(f"geometric mean: {mean:.2f} times the speed of {peer}")
        missed += [f"{goal} times the speed of {peer}"] * (mean < goal)
    for goal in missed:
        print(f"missed: {goal}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
