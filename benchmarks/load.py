"""Measure primforge beside a busy process, and at ten times the usual size.

This needs Linux, two cores and 3 GiB of memory. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import primforge as pf
from overheads import Figure, in_new_process, mebibytes
from primforge.api.operations import BACKWARD, OPERATIONS, RNN

_USUAL_ROWS, _WIDTH = 16_000, 512
"""Beyond the caches already, so that the larger run meets nothing new but its size."""


def _seconds(run: Callable[[], Any], number: int = 1) -> float:
    return statistics.median(timeit.repeat(run, number=number, repeat=5)) / number


def _beside_others(sizes: tuple[int, int, int], others: int) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    pf.set_num_threads(2)
    x, w = np.ones(sizes[:2], np.float32), np.ones(sizes[1:], np.float32)
    run = pf.Matmul(pf.Desc.of(x), w).bind(x)
    number = 1 + int(0.3 / _seconds(run))  # Many slices of the scheduler's time.
    idle = _seconds(run, number)
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(others)]
    try:
        return idle, _seconds(run, number)
    finally:
        for process in busy:
            process.kill()
            process.wait()


def contention() -> Iterator[Figure]:
    for sizes in ((32, 384, 384), (128, 768, 768), (1024, 1024, 1024)):
        for others in (1, 2):
            idle, loaded = in_new_process(_beside_others, sizes, others)
            name = f"matmul {'x'.join(map(str, sizes))} beside {others} busy"
            yield Figure(name, loaded / idle, 3, "times", f"{idle * 1e6:.0f} us when idle")


def _calls(x: np.ndarray) -> dict[str, tuple[Any, list[Any]]]:
    """What makes each primitive for rows like these, and its arguments."""
    rows, w = pf.Desc.of(x), np.ones((_WIDTH, _WIDTH), np.float32)
    entries = np.arange(20 * len(x))
    indices = entries * 7 % _WIDTH, np.arange(len(x) + 1) * 20
    sparse = scipy.sparse.csr_array((np.ones(entries.size, np.float32), *indices), x.shape)
    ends = np.arange(1, 5, dtype=np.int32) * (len(x) // 4)
    grouped = pf.Tensor(pf.Desc.grouped(x.shape, "f32", 4), (x, ends))
    packed = pf.Desc.packed(w.shape, "s8")
    pixels, heads = x.reshape(-1, 32, 16, 16), x.reshape(-1, 8, 16, 64)
    images, filters = pf.Desc.of(pixels), np.ones((32, 32, 3, 3), np.float32)
    steps = x.reshape(-1, 16, _WIDTH)
    cell = {"layer": w / _WIDTH, "iter": w[:, : _WIDTH // 4] / _WIDTH}
    return {
        "grouped_matmul": (lambda: pf.Matmul(grouped.desc, np.stack([w] * 4)), [grouped]),
        "packed_matmul": (lambda: pf.Matmul(rows, pf.reorder(np.int8(w), layout=packed)), [x]),
        "attention": (partial(pf.Attention, *[pf.Desc.of(heads)] * 3), [heads] * 3),
        "convolution": (partial(pf.Convolution, images, filters, padding=1), [pixels]),
        "deconvolution": (partial(pf.Deconvolution, images, filters, padding=1), [pixels]),
        "pooling": (partial(pf.Pooling, images, "max", 3, strides=2), [pixels]),
        "resampling": (partial(pf.Resampling, images, "linear", 12), [pixels]),
        "batch_norm": (partial(pf.BatchNorm, images), [pixels]),
        "group_norm": (partial(pf.GroupNorm, images, 4), [pixels]),
        "lrn": (partial(pf.Lrn, images, 5), [pixels]),
        "shuffle": (partial(pf.Shuffle, images, 4), [pixels]),
        "prelu": (partial(pf.Prelu, rows, w[0]), [x]),
        "reorder": (partial(pf.Reorder, rows, layout="ba"), [x]),
        "matmul": (partial(pf.Matmul, rows, w), [x]),
        "inner_product": (partial(pf.InnerProduct, rows, w), [x]),
        "sparse_matmul": (partial(pf.Matmul, pf.Desc.of(sparse), w), [sparse]),
        "sparse_inner_product": (partial(pf.InnerProduct, pf.Desc.of(sparse), w), [sparse]),
        "reduction": (partial(pf.Reduction, rows, "sum", 0), [x]),
        "eltwise": (partial(pf.Eltwise, rows, "gelu_erf"), [x]),
        "binary": (partial(pf.Binary, rows, w[0], "add"), [x]),
        "softmax": (partial(pf.Softmax, rows), [x]),
        "layer_norm": (partial(pf.LayerNorm, rows), [x]),
        "concat": (partial(pf.Concat, [rows, rows], 1), [x, x]),
        "sum": (partial(pf.Sum, [rows, rows]), [x, x]),
        "rnn": (partial(pf.Rnn, pf.Desc.of(steps), "lstm", [[cell]]), [steps]),
    }


def _filled(desc: pf.Desc) -> pf.Tensor:
    tensor = pf.Tensor(desc)
    pf.reorder(np.broadcast_to(np.float32(1), desc.shape), out=tensor)
    return tensor


def _binder(name: str, rows: int) -> Callable[[], Callable[[], Any]]:
    """All tensors that grow with the rows are in memory before it is called."""
    forward = BACKWARD[name].forward.name if name in BACKWARD else name
    create, inputs = _calls(np.ones((rows, _WIDTH), np.float32))[forward]
    primitive = create()
    result = _filled(primitive.desc("dst"))
    if name not in BACKWARD:
        return partial(primitive.bind, *inputs, out=result)
    backward = getattr(pf, f"{create.func.__name__}Backward")
    primitive = backward(result.desc, *create.args, **create.keywords)
    fields = BACKWARD[name].fields[: len(inputs)]
    out = {field: _filled(primitive.desc(f"diff_{field}")) for field in fields}
    return partial(primitive.bind, result, *inputs, out=out)


def _at_size(name: str, rows: int) -> tuple[float, float]:
    """The seconds of a call, and the MiB that binding and running take beyond the tensors."""
    bind = _binder(name, rows)
    before = mebibytes("VmRSS")
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    return _seconds(bind()), max(mebibytes("VmHWM") - before, 0)


def scaling() -> Iterator[Figure]:
    for name in (*OPERATIONS, RNN.name, *BACKWARD):
        usual, large = (in_new_process(_at_size, name, _USUAL_ROWS * each) for each in (1, 10))
        detail = f"{usual[0] * 1e3:.1f} ms, then {large[0] * 1e3:.1f}"
        yield Figure(
            f"{name}, time at ten times the size", large[0] / usual[0], 20, "times", detail
        )
        detail = f"{usual[1]:.1f} MiB at the usual size"
        yield Figure(
            f"{name}, memory beyond its tensors", large[1], round(16 + 10 * usual[1]), "MiB", detail
        )


def main() -> int:
    met = True
    for check in (contention, scaling):
        for figure in check():
            print(figure, flush=True)
            met &= figure.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
