"""`primforge demo`: a pretrained sentence encoder on our primitives, checked and timed."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np

import primforge as pf
from primforge.cli import terminal
from primforge.cli.demo import pretrained, report, seeded, timing
from primforge.cli.demo.encoder import Encoder
from primforge.cli.demo.model import Model, batches
from primforge.cli.demo.numpy_encoder import NumpyEncoder

SUMMARY = "Rank sentences against a query with a pretrained model, checked and timed against NumPy."

TOLERANCE = 2e-5
"""For one element of a unit vector, or one cosine. Rounding alone gives about 3e-7."""

_QUERY = "Why is my program slow on large matrices?"
_SENTENCES = (
    "Let the dough rise overnight in the fridge for a better crust.",
    "Walking down the columns of a big array misses the cache on every step.",
    "The night train to the coast leaves from platform four.",
    "A profiler shows where the code spends most of its time.",
    "Tomatoes need full sun and regular watering to ripen well.",
    "Multiplying two square matrices takes a cubic number of operations.",
    "The goalkeeper saved a penalty in the last minute of the final.",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "query", nargs="?", default=_QUERY, metavar="QUERY", help="default: %(default)s"
    )
    parser.add_argument(
        "--sentence",
        action="append",
        dest="sentences",
        metavar="TEXT",
        help="a sentence to rank instead of the built-in ones; repeat it for more",
    )
    parser.add_argument(
        "--engine", default="cpu", help="cpu (the default), cuda or opencl, perhaps with :NUMBER"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        type=Path,
        metavar="FOLDER",
        help=f"read {', '.join(pretrained.FILES)} from here, and download nothing",
    )
    source.add_argument(
        "--seeded", action="store_true", help="use random weights, and download nothing"
    )


def _chosen_model(options: argparse.Namespace) -> Model:
    if options.model:
        return pretrained.from_folder(options.model)
    if not options.seeded:
        try:
            return pretrained.from_hub()
        except pretrained.Unavailable as reason:
            print(f"No pretrained weights: {reason}")
    print("Running the same model on seeded weights. The times hold; the ranking means nothing.")
    return seeded.model()


def run(options: argparse.Namespace) -> int:
    # Bytes that were not text on the command line arrive as surrogates, which tokenizers refuse.
    texts = [
        text.encode(errors="replace").decode()
        for text in (options.query, *(options.sentences or _SENTENCES))
    ]
    engine = str(pf.Engine(options.engine))  # A missing one should not cost a download first.
    console = terminal.console()
    model = _chosen_model(options)
    tokens = [model.tokenize(text) for text in texts]
    report.model(console, model, tokens)
    inputs = batches(tokens, model.sizes.longest_text)

    start = time.perf_counter()
    ours = Encoder(model, engine)
    embeddings, cosines = ours.rank(inputs, timing.Clock())
    first_run_seconds = time.perf_counter() - start
    report.ranking(console, texts[0], texts[1:], cosines)

    theirs = NumpyEncoder(model)
    expected_embeddings, expected_cosines = theirs.rank(inputs, timing.Clock())
    differences = np.append(embeddings - expected_embeddings, cosines - expected_cosines)
    difference = float(abs(differences).max())
    if not difference <= TOLERANCE:
        console.print(
            f"FAILED: the results differ from NumPy's by {difference:.1e}, more than "
            f"{TOLERANCE:.0e}. This is a bug: please report it with `primforge info`."
        )
        return 1
    console.print(f"Check passed: the embeddings match NumPy's forward pass to {difference:.1e}.\n")

    comparison = timing.compare(
        lambda clock: ours.rank(inputs, clock), lambda clock: theirs.rank(inputs, clock), engine
    )
    report.times(console, comparison, first_run_seconds)
    return 0
