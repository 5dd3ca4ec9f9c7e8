"""Pooling and local response normalisation. Both reduce a box, which is done an axis at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from primforge.bench.reference.activations import activate, power
from primforge.bench.reference.attributes import Expected, type_of
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, total_by
from primforge.bench.reference.primitives import begin, quietly
from primforge.bench.reference.windows import Window, windows

POOLINGS = ("max", "avg_include_padding", "avg_exclude_padding")

Box = Mapping[int, tuple[Window, int]]
"""By axis, the window and its number of steps."""


def _reduced(values: Array, box: Box, combine: np.ufunc = np.add, start: Any = 0) -> Array:
    for axis, (window, steps) in box.items():
        lines = np.moveaxis(values, axis, -1)
        result = np.full_like(lines, start, shape=(*lines.shape[:-1], steps))
        # What negative padding cuts off is gone, also for a window that `ceil_mode` adds.
        for _, written, read in window.meetings(steps, lines.shape[-1] + min(window.after, 0)):
            combine(result[..., written], lines[..., read], out=result[..., written])
        values = np.moveaxis(result, -1, axis)
    return values


def box_total(terms: Estimate, box: Box) -> Estimate:
    taps = math.prod(window.taps for window, _ in box.values())
    return total_by(lambda each: _reduced(each, box), terms, taps)


def box_counts(shape: tuple[int, ...], box: Box, with_padding: bool = False) -> Array:
    """How many elements each window holds."""
    sizes = [1] * len(shape)
    for axis, (window, _) in box.items():
        sizes[axis] = shape[axis] + with_padding * (window.before + window.after)
    if with_padding:
        box = {axis: (each._replace(before=0, after=0), n) for axis, (each, n) in box.items()}
    return _reduced(np.ones(sizes, np.int64), box)


def _largest(terms: Estimate, box: Box, of_nothing: float) -> Estimate:
    # A zero point can move values past the end of the source's type.
    start = terms.values.min(initial=of_nothing) if terms.is_integer else of_nothing
    values = _reduced(terms.values, box, np.maximum, start)
    values = np.where(box_counts(terms.shape, box) > 0, values, of_nothing)
    return Estimate(values, _reduced(terms.error, box, np.maximum), terms.work)


@quietly
def pooling(
    src: Array,
    algorithm: str,
    kernel: Any,
    *,
    strides: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **keywords: Any,
) -> Expected:
    terms, attributes, dtype = begin(src, keywords)
    along = windows(src.ndim - 2, kernel, kernel if strides is None else strides, padding, dilation)
    box = {
        axis: (window, window.steps(src.shape[axis], ceil_mode))
        for axis, window in enumerate(along, 2)
    }
    if algorithm == "max":
        value = _largest(terms, box, type_of(src).lowest if terms.is_integer else -np.inf)
    else:
        counts = box_counts(src.shape, box, with_padding=algorithm == "avg_include_padding")
        value = box_total(terms.as_float(), box) / Estimate.of(np.maximum(counts, 1), terms.work)
    return attributes.finish(value, dtype)


@quietly
def lrn(
    src: Array,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    **keywords: Any,
) -> Expected:
    given, attributes, dtype = begin(src, keywords)
    given, axes = given.as_float(), range(2, src.ndim) if within_channel else [1]
    # As in oneDNN, the window is centred, so an even size spans one less than it divides by.
    half = (int(size) - 1) // 2
    box = {axis: (Window(2 * half + 1, 1, 1, half, half), src.shape[axis]) for axis in axes}
    squares = box_total(activate(given, "square"), box)
    # A kernel may round alpha / n before it multiplies.
    share = (squares * float(alpha) / float(int(size) ** len(axes))).blurred(1)
    return attributes.finish(given * power(share + float(k), -float(beta)), dtype)
