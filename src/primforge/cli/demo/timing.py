"""Time two forward passes step by step, on equal terms."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum

import primforge as pf
from primforge.api.engines import device_of

_ROUNDS = 3
_BLOCK_SECONDS = 0.2
_ENOUGH_SECONDS = 5.0
_SPIN_SECONDS = 0.15
"""Idle BLAS threads spin for about a tenth of a second, on the cores that the next side needs."""


class Step(Enum):
    """Of the sentence encoder."""

    EMBEDDING = "table look-up, binary"
    PROJECTION = "inner_product + bias"
    SCORES = "matmul + scale + mask"
    SOFTMAX = "softmax"
    CONTEXT = "matmul into heads"
    RESIDUAL = "inner_product + bias + residual"
    GELU = "inner_product + bias + GELU"
    NORM = "layer_norm"
    POOLING = "mean, length and cosines"


class Clock:
    """The seconds that one pass spends in each step, until `wait` says that its work is done."""

    def __init__(self, wait: Callable[[], object] = lambda: None) -> None:
        self.seconds, self._wait = defaultdict[Hashable, float](float), wait

    @contextlib.contextmanager
    def __call__(self, step: Hashable) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._wait()
        self.seconds[step] += time.perf_counter() - start


Pass = Callable[[Clock], object]


@dataclass(frozen=True)
class Times:
    """Medians, in seconds. The whole includes the Python between the steps."""

    steps: dict[Hashable, float]
    whole: float


@dataclass(frozen=True)
class Comparison:
    ours: Times
    baseline: Times
    threads: int
    same_threads: bool
    device: str | None = None
    """What we ran on, if not the CPU."""


@contextlib.contextmanager
def _blas_threads(count: int) -> Iterator[bool]:
    """Hold NumPy's BLAS to our number of threads, and say whether that was possible."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        yield False
        return
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=count):
        yield {library["num_threads"] for library in blas.info()} == {count}


def _block(forward: Pass, engine: str) -> list[Times]:
    device = device_of(engine)
    wait = (lambda: None) if device is None else device.synchronize
    time.sleep(_SPIN_SECONDS)
    passes: list[Times] = []
    while sum(times.whole for times in passes) < _BLOCK_SECONDS:
        clock, start = Clock(wait), time.perf_counter()
        forward(clock)
        passes.append(Times(clock.seconds, time.perf_counter() - start))
    return passes


def _median(passes: list[Times]) -> Times:
    steps = {
        step: statistics.median(times.steps[step] for times in passes) for step in passes[0].steps
    }
    return Times(steps, statistics.median(times.whole for times in passes))


def compare(ours: Pass, baseline: Pass, engine: str, baseline_engine: str) -> Comparison:
    """Both have run before. They take turns, so that a busy moment falls on both alike."""
    threads, start = pf.get_num_threads(), time.perf_counter()
    our_passes, baseline_passes = [], []
    with _blas_threads(threads) as same_threads:
        for _ in range(_ROUNDS):
            our_passes += _block(ours, engine)
            baseline_passes += _block(baseline, baseline_engine)
            if time.perf_counter() - start > _ENOUGH_SECONDS:
                break
    device = device_of(engine)
    model = None if device is None else f"{device.name} ({device.model})"
    return Comparison(_median(our_passes), _median(baseline_passes), threads, same_threads, model)
