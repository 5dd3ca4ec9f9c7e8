"""The demo of a sentence encoder: it ranks sentences against a query."""

from __future__ import annotations

import argparse
import functools
import time
from pathlib import Path

import numpy as np
from rich.console import Console

import primforge as pf
from primforge.cli import terminal
from primforge.cli.demo import pretrained, report, seeded, timing
from primforge.cli.demo.encoder import Encoder
from primforge.cli.demo.model import Floats, Sizes, batches
from primforge.cli.demo.numpy_encoder import NumpyEncoder
from primforge.cli.demo.precision import F32, PRECISIONS, Precision

TOLERANCE = 2e-5
"""For one element of a unit vector, or one cosine. Rounding alone gives about 3e-7."""

QUERY = "Why is my program slow on large matrices?"
_SENTENCES = (
    "Let the dough rise overnight in the fridge for a better crust.",
    "Walking down the columns of a big array misses the cache on every step.",
    "The night train to the coast leaves from platform four.",
    "A profiler shows where the code spends most of its time.",
    "Tomatoes need full sun and regular watering to ripen well.",
    "Multiplying two square matrices takes a cubic number of operations.",
    "The goalkeeper saved a penalty in the last minute of the final.",
)


def _check_groups(sizes: Sizes, precision: Precision) -> None:
    if precision.group and (sizes.width % precision.group or sizes.inner_width % precision.group):
        raise pf.InvalidArgument(
            f"--dtype is {precision.weights}, whose groups of {precision.group} must divide the "
            f"model's widths, {sizes.width} and {sizes.inner_width}. Try --dtype s8."
        )


def _check(
    console: Console, name: str, results: tuple[Floats, Floats], expected: tuple[Floats, Floats]
) -> bool:
    differences = np.append(results[0] - expected[0], results[1] - expected[1])
    difference = float(abs(differences).max())
    if not difference <= TOLERANCE:
        console.print(
            f"FAILED: the results differ from NumPy's by {difference:.1e}, more than "
            f"{TOLERANCE:.0e}. This is a bug: please report it with `primforge info`."
        )
        return False
    console.print(f"Check passed: the {name} match NumPy's forward pass to {difference:.1e}.\n")
    return True


def run(options: argparse.Namespace, folder: Path | None) -> int:
    query = QUERY if options.subject is None else options.subject
    # Bytes that were not text on the command line arrive as surrogates, which tokenizers refuse.
    texts = [
        text.encode(errors="replace").decode()
        for text in (query, *(options.sentences or _SENTENCES))
    ]
    engine = str(pf.Engine(options.engine))  # A missing one should not cost a download first.
    console = terminal.console()
    model = pretrained.SOURCE.chosen(folder, options.seeded, seeded.model, "the ranking means")
    precision = PRECISIONS[options.dtype]
    _check_groups(model.sizes, precision)
    tokens = [model.tokenize(text) for text in texts]
    report.model(console, model, tokens)
    inputs = batches(tokens, model.sizes.longest_text)

    start = time.perf_counter()
    ours = Encoder(model, engine, precision)
    embeddings, cosines = ours.rank(inputs, timing.Clock())
    first_run_seconds = time.perf_counter() - start
    report.ranking(console, texts[0], texts[1:], cosines)

    our_pass = functools.partial(ours.rank, inputs)
    numpy_pass = functools.partial(NumpyEncoder(model).rank, inputs)
    if precision is F32:
        if not _check(console, "embeddings", (embeddings, cosines), numpy_pass(timing.Clock())):
            return 1
        comparison = timing.compare(our_pass, numpy_pass, engine, "cpu")
        report.times(console, comparison, first_run_seconds)
        return 0

    # A narrow type is measured against our own f32, so that is what NumPy checks.
    baseline = Encoder(model, engine)
    f32_pass = functools.partial(baseline.rank, inputs)
    f32_results = f32_pass(timing.Clock())
    if not _check(console, "f32 embeddings", f32_results, numpy_pass(timing.Clock())):
        return 1
    agreement = np.vecdot(embeddings, f32_results[0])
    report.narrowing(console, precision, agreement, ours.weight_bytes, baseline.weight_bytes)
    comparison = timing.compare(our_pass, f32_pass, engine, engine)
    report.narrow_times(console, precision, comparison, first_run_seconds)
    return 0
