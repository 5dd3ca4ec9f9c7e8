"""The run behind `make soak`: valid and invalid calls, forward and backward, and a server's load.

Usage: python -m tests.soak [PART...] [--share 0.01] [--seed 0]
"""

import argparse
import collections
import faulthandler
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import primforge as pf
from primforge.api.operations import BACKWARD
from primforge.core import system
from primforge.targets.disk_cache import statistics
from tests.support import gradients, networks, spoiling
from tests.support.catalogue import PRIMITIVES
from tests.support.compare import check
from tests.support.junk import junk
from tests.support.strategies import LIKELY_CONFIGURATIONS, Dice, pick

PROBLEMS = INVALID_CALLS = 100_000
SIZES_OF_A_KIND = 50
BACKWARD_PROBLEMS, BACKWARD_SIZES_OF_A_KIND, INVALID_BACKWARD_CALLS = 4_000, 5, 16_000
CALLS, SHAPES, CALLERS, MOST_GROWTH = 1_000_000, 10_000, 8, 64
STYLES = ("function", "function", "function", "class", "bound", "pickled")


def in_processes(work, items):
    """A crash prints its stack, and ends the run with BrokenProcessPool."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(system.usable_cores(), context, faulthandler.enable) as pool:
        yield from pool.map(work, items)


def problem(seed, kind, variant):
    names = sorted(PRIMITIVES)
    return PRIMITIVES[names[kind % len(names)]].build(
        Dice(f"{seed} {kind}", variant), styles=STYLES
    )


def forward_problem(seed, kind, variant):
    check(problem(seed, kind, variant))


def backward_problem(seed, kind, variant):
    """A recurrent network's forward pass is checked here too."""
    name = sorted(BACKWARD)[kind % len(BACKWARD)].removesuffix("_backward")
    dice = Dice(f"{seed} {kind}", variant)
    with pick(dice, LIKELY_CONFIGURATIONS).selected():
        if name == "rnn":
            network = networks.random_network(dice.sizes.getrandbits(32))
            networks.check_both_passes(network, save=pick(dice, [True, False]))
        else:
            gradients.check_against_the_reference(gradients.case_for_the_reference(name, dice))


def _check_kind(run, sizes, seed, kind):
    counts, before = collections.Counter(), statistics.compiled
    for variant in range(sizes):
        outcome = "right"
        # A crash's stack shows no arguments, so the problem goes by the name of its frame.
        frame = compile(call := f"{run.__name__}{seed, kind, variant}", call, "eval")
        try:
            eval(frame, {run.__name__: run})
        except Exception as error:
            outcome = "refused" if isinstance(error, pf.Error) else "wrong"
            if not counts[outcome]:
                reason = "".join(traceback.format_exception_only(error))[:400].strip()
                print(f"{outcome}: {call}: {reason}", flush=True)
        counts[outcome] += 1
    counts["kernels"] = statistics.compiled - before
    return counts


def valid(share, seed, run=forward_problem, problems=PROBLEMS, sizes=SIZES_OF_A_KIND):
    kinds = range(round(share * problems / sizes))
    counts = sum(in_processes(partial(_check_kind, run, sizes, seed), kinds), collections.Counter())
    figures = ", ".join(f"{counts[name]:,} {name}" for name in ("right", "wrong", "refused"))
    return not counts["wrong"] and not counts[
        "refused"
    ], f"{figures}; {counts['kernels']:,} kernels"


def invalid(share, seed):
    from tests.support.hostile import invalid_calls

    seeds = range(100 * seed, 100 * seed + 100)
    found = in_processes(partial(invalid_calls, round(share * INVALID_CALLS / len(seeds))), seeds)
    counts = sum(map(collections.Counter, found), collections.Counter())
    return True, ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _spoil_a_backward_pass(count, seed, name):
    """One argument is junk. An answer is not checked: the reference cannot read junk."""
    dice, counts = random.Random(f"{seed} {name}"), collections.Counter()
    if name == "rnn_backward":
        arguments, shape = networks.network("vanilla_lstm"), (4, 5, 9)
    else:
        arguments, shape = spoiling.valid_call(name.removesuffix("_backward"))
    arguments["diff_dst"], first = np.ones(shape, np.float32), BACKWARD[name].fields[0]
    keywords = ["saved", "wrt", "accumulate", "dtype", "layout", "post_ops", *arguments]
    for number in range(count):
        out = spoiling.unwritten(arguments[first].shape)
        spoiled = {dice.choice(keywords): junk(dice)}
        try:
            getattr(pf, name)(**arguments | spoiled, out={first: out})
            counts["answered"] += 1
        except pf.Error:
            assert (out == 7).all(), f"refused call {number} of {name} wrote, with seed {seed}"
            counts["refused"] += 1
    return counts


def invalid_backward(share, seed):
    spoil = partial(_spoil_a_backward_pass, round(share * INVALID_BACKWARD_CALLS / len(BACKWARD)))
    counts = sum(in_processes(partial(spoil, seed), BACKWARD), collections.Counter())
    return True, ", ".join(f"{count:,} {name}" for name, count in counts.items())


def resident_mebibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def _server():
    """Returns what serves one request of any shape, in five calls that are checked as one."""
    weights = np.random.default_rng(0).integers(-2, 3, (160, 48)).astype(np.float32)
    layer = pf.Matmul(pf.Desc((None, 48), "f32"), weights.T.copy(), weights[:, 0].copy())

    def serve(rows, depth):
        x = np.ones((rows, depth), np.float32)
        y = layer(pf.matmul(x, weights[:depth]))
        shares = pf.softmax(pf.reorder(y, layout="ba"))
        assert y[-1, -1] == weights[:depth].sum(0) @ weights[-1] + weights[-1, 0]
        assert abs(pf.reduction(shares, "sum") - rows) < 1e-2

    return serve


def _load(share, seed):
    serve, requests = _server(), round(share * CALLS / 5 / CALLERS)
    everything = [(rows, depth) for rows in range(1, 161) for depth in range(1, 161)]
    shapes = random.Random(seed).sample(everything, round(share * SHAPES))

    def caller(count, number):
        dice = random.Random(f"{seed} {count} {number}")
        for _ in range(count):
            serve(*dice.choice(shapes))

    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(partial(caller, requests // 20), range(CALLERS)))
        warm = highest = resident_mebibytes()
        running = [pool.submit(caller, requests, number) for number in range(CALLERS)]
        while not all(each.done() for each in running):
            time.sleep(0.5)
            highest = max(highest, resident_mebibytes())
        for each in running:
            each.result()
    return highest - warm <= MOST_GROWTH, (
        f"{5 * requests * CALLERS:,} calls over {len(shapes):,} shapes from {CALLERS} threads; "
        f"{warm:.0f} MiB resident after warming up, and {highest:.0f} at most"
    )


def load(share, seed):
    (outcome,) = in_processes(partial(_load, share), [seed])
    return outcome


PARTS = {
    "valid": valid,
    "invalid": invalid,
    "backward": partial(
        valid, run=backward_problem, problems=BACKWARD_PROBLEMS, sizes=BACKWARD_SIZES_OF_A_KIND
    ),
    "invalid-backward": invalid_backward,
    "load": load,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--share", type=float, default=1.0, help="of the whole run")
    parser.add_argument("--seed", type=int, default=0)
    options, passed = parser.parse_args(), True
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PRIMFORGE_CACHE_DIR"] = cache
        for name in options.parts or PARTS:
            start = time.perf_counter()
            met, figures = PARTS[name](options.share, options.seed)
            seconds, passed = time.perf_counter() - start, passed and met
            print(
                f"{name:17}{'passed' if met else 'FAILED'}: {figures} ({seconds:.0f} s)", flush=True
            )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
