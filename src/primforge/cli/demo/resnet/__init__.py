"""The demo of a ResNet: it classifies a picture."""

from __future__ import annotations

import argparse
import functools
import time
from collections import Counter
from pathlib import Path

import numpy as np
from rich.console import Console

import primforge as pf
from primforge.cli import terminal
from primforge.cli.demo import report, timing
from primforge.cli.demo.model import Floats
from primforge.cli.demo.resnet import numpy_network, pictures, weights
from primforge.cli.demo.resnet.model import Layer, Model
from primforge.cli.demo.resnet.network import Network

TOLERANCE = 5e-5
"""For one logit, as a share of the largest."""

_SHOWN_CLASSES = 5


def _check_options(options: argparse.Namespace) -> None:
    if options.sentences:
        raise pf.InvalidArgument("--sentence is for the sentence encoder. Give a ResNet an image.")
    if options.dtype != "f32":
        raise pf.InvalidArgument(
            f"--dtype is {options.dtype}: the demo runs a ResNet only in f32. Leave it out."
        )


def _print_classes(console: Console, model: Model, logits: Floats) -> None:
    probabilities = pf.softmax(logits)
    rows = terminal.table("Probability", "Class", numeric=["Probability"])
    for number in np.argsort(-logits)[:_SHOWN_CLASSES]:
        rows.add_row(f"{probabilities[number]:.1%}", report.shown(model.labels[number]))
    console.print(rows)
    console.print()


def _check(console: Console, logits: Floats, expected: Floats) -> bool:
    difference = float(abs(logits - expected).max()) / (float(abs(expected).max()) or 1)
    if not difference <= TOLERANCE:
        console.print(
            f"FAILED: the logits differ from NumPy's by {difference:.1e} of the largest, more than "
            f"{TOLERANCE:.0e}. This is a bug: please report it with `primforge info`."
        )
        return False
    console.print(
        f"Check passed: the logits match NumPy's forward pass to {difference:.1e} of the largest.\n"
    )
    return True


def _layer_name(layer: Layer) -> str:
    window = f"{layer.kernel}x{layer.kernel}{f'/{layer.stride}' * (layer.stride > 1)}"
    return f"{window} {layer.inputs}>{layer.outputs}{' + add' * layer.adds_residual}"


def _print_times(console: Console, model: Model, comparison: timing.Comparison) -> None:
    ours, baseline = comparison.ours, comparison.baseline
    counts = Counter(layer.step for layer in model.sizes.layers())
    headers = ("Side", "Count", "GFLOP/s", "primforge ms", "NumPy ms", "Speed-up")
    rows = terminal.table("Layer", *headers, numeric=headers)
    rows.collapse_padding = True  # It then fits 80 columns.
    for step, seconds in ours.steps.items():
        cells = [str(step), "", "1", ""]
        if isinstance(step, Layer):
            speed = counts[step] * step.operations / seconds / 1e9
            cells = [_layer_name(step), str(step.side), str(counts[step]), f"{speed:.0f}"]
        rows.add_row(*cells, *report.figures(seconds, baseline.steps[step]))
    speed = sum(count * step.operations for step, count in counts.items()) / ours.whole / 1e9
    whole = report.figures(ours.whole, baseline.whole)
    rows.add_row("whole model", "", "", f"{speed:.0f}", *whole, style="bold")
    console.print(rows)


def run(options: argparse.Namespace, folder: Path | None) -> int:
    # Nothing that can be refused should cost a download first.
    _check_options(options)
    engine, path = str(pf.Engine(options.engine)), options.subject
    picture = pictures.generated() if path is None else pictures.from_file(path)
    model = weights.SOURCE.chosen(folder, options.seeded, weights.seeded, "the classes mean")

    console, parameters = terminal.console(), sum(each.size for each in model.weights.values())
    layers = terminal.counted(len(model.sizes.layers()), "convolution")
    console.print(
        f"Model: {model.name} ({layers}, {parameters / 1e6:.1f}M weights)", soft_wrap=True
    )
    made_up = "a generated picture of an orange ball. Name an image file for your own."
    console.print(f"Input: {made_up if path is None else report.shown(path)}\n", soft_wrap=True)

    start = time.perf_counter()
    network = Network(model, picture, engine)
    logits = network.logits(timing.Clock())
    first_run_seconds = time.perf_counter() - start
    _print_classes(console, model, logits)

    numpy_pass = functools.partial(numpy_network.logits, model, picture)
    if not _check(console, logits, numpy_pass(timing.Clock())):
        return 1
    comparison = timing.compare(network.logits, numpy_pass, engine, "cpu")
    _print_times(console, model, comparison)
    report.conditions(console, comparison, "copies each window for them", first_run_seconds)
    return 0
