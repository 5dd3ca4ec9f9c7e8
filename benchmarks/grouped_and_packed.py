"""Time grouped products beside a dense call for each expert, and packed weights beside dense ones.

Every call is bound, and the two sides of a case take turns. The least time of each is shown.
"""

import argparse
import time

import ml_dtypes
import numpy as np

import primforge as pf

RANDOM = np.random.default_rng(0)
TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "s8": np.int8, "s4": ml_dtypes.int4}

# Experts, rows in all, depth, columns.
MIXTURES = [(8, 1024, 1024, 1024), (64, 512, 512, 512), (64, 32, 1024, 512), (256, 512, 64, 64)]
# Rows, depth, columns.
LAYERS = [(1, 8192, 8192), (1, 1024, 1024), (4, 4096, 4096), (16, 4096, 4096), (512, 2048, 2048)]


def least_times(calls, seconds):
    best, stop = [np.inf] * len(calls), time.perf_counter() + seconds
    while time.perf_counter() < stop or np.inf in best:
        for number, call in enumerate(calls):
            for _ in range(3):
                start = time.perf_counter()
                call()
                best[number] = min(best[number], time.perf_counter() - start)
    return [1e6 * each for each in best]


def values(shape, dtype):
    return RANDOM.integers(-7, 8, shape, np.int8).astype(dtype)


def mixture(kind, experts, rows, depth, columns):
    """Weights are constant, except that "plain" ones are (out, in) and come with each call."""
    sizes = RANDOM.multinomial(rows, RANDOM.dirichlet([2] * experts))
    ends, dtype = np.cumsum(sizes), TYPES.get(kind, np.float32)
    x = values((rows, depth), {"s8": np.uint8, "s4": np.float32}.get(kind, dtype))
    w = values((experts, columns, depth), dtype).transpose(0, 2, 1)
    scales = np.ones((experts, depth // 32, columns), np.float32)

    def bound(src, pick, out=None):
        more = {"weights_scale": scales[pick]} if kind == "s4" else {}
        if kind == "plain":
            return pf.Matmul(pf.Desc.of(src), pf.Desc.of(w[pick])).bind(src, w[pick], out=out)
        return pf.Matmul(pf.Desc.of(src), w[pick], **more).bind(src, out=out)

    grouped = bound(pf.Tensor(pf.Desc.grouped(x.shape, x.dtype, experts), (x, ends)), ...)
    result = np.asarray(pf.Tensor(pf.Desc.of(grouped())))
    runs = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    each = [bound(x[run], n, result[run]) for n, run in enumerate(runs) if sizes[n]]

    def separately():
        for call in each:
            call()

    separately()
    assert np.array_equal(grouped(), result)
    return grouped, separately


def layer(zeros, rows, depth, columns):
    x = values((rows, depth), np.uint8)
    w = RANDOM.integers(1, 128, (depth, columns), np.int8)
    w *= RANDOM.random(w.shape, np.float32) >= zeros
    packed = pf.reorder(w, layout=pf.Desc.packed(w.shape, "s8"))
    calls = [pf.Matmul(pf.Desc.of(x), each).bind(x) for each in (packed, w)]
    assert np.array_equal(calls[0](), calls[1]())
    return calls, packed.desc.nbytes / w.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["grouped", "packed"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    options = parser.parse_args()

    def report(name, calls):
        columns = []
        for count in options.threads:
            pf.set_num_threads(count)
            ours, dense = least_times(calls, options.seconds)
            columns.append(f"{ours:8.0f} us, dense {dense:7.0f} us, speed {dense / ours:.2f}")
        print(f"{name:42}", " |".join(columns), flush=True)

    if options.suite == "grouped":
        for sizes in MIXTURES:
            for kind in (*TYPES, "plain"):
                name = "{} experts, {} x {} x {}".format(*sizes)
                report(f"{name}, {kind}", mixture(kind, *sizes))
        return
    for sizes in LAYERS:
        for zeros in (0.5, 0.9, 0.99):
            calls, share = layer(zeros, *sizes)
            report("{} x {} x {}".format(*sizes) + f", {zeros:.0%} zeros, size {share:.2f}", calls)


if __name__ == "__main__":
    main()
