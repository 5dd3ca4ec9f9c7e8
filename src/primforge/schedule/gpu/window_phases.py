"""A convolution of a spaced-out source, as several plain ones that multiply none of its gaps.

Results that lie a spacing apart meet the source with the same taps. Each such phase is a
convolution with those taps alone.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from primforge.ir.expr import constant
from primforge.ir.launch import Declined, Schedule
from primforge.ir.stage import Fold, Window, WindowProduct
from primforge.schedule.gpu.frame import Setting
from primforge.schedule.gpu.windows import finishing, multiply_adds, thinned
from primforge.schedule.windows import Sizes

_MOST_PHASES = 64
_FEWEST_PRODUCTS = 1 << 20
"""For each phase. With fewer, its launch takes longer than the gaps would."""


class _Phase(NamedTuple):
    """Along one axis. The taps are counted as they are stored."""

    results: range
    taps: range
    window: Window


def _along(window: Window, count: int, taps: int, flipped: bool) -> list[_Phase]:
    (_, dilation, padding, spacing), found = window, []
    common = math.gcd(dilation, spacing)
    step = spacing // common
    for first in range(min(spacing, count)):
        meeting = (tap for tap in range(step) if (first - padding + tap * dilation) % spacing == 0)
        tap = next(meeting, taps)
        used = range(tap, taps, step)
        if flipped and used:
            used = range(taps - 1 - used[-1], taps - tap, step)
        start = (first - padding + tap * dilation) // spacing
        found.append(
            _Phase(range(first, count, spacing), used, Window(1, dilation // common, -start))
        )
    return found


def _stage_of(stage: WindowProduct, phase: tuple[_Phase, ...]) -> WindowProduct | Fold:
    results, taps, windows = zip(*phase, strict=True)
    kept = dict(zip((*stage.axes.result, *stage.axes.taps), results + taps, strict=True))
    part = stage._replace(
        label=f"{stage.label}, phase {tuple(each.start for each in results)}",
        shape=tuple(len(kept[at]) if at in kept else size for at, size in enumerate(stage.shape)),
        accesses={name: thinned(access, kept) for name, access in stage.accesses.items()},
        windows=windows,
    )
    return part if all(taps) else finishing(part, constant(0, stage.maths.total.dtype))


def window_phases(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> list[WindowProduct | Fold] | Declined:
    """The source is spaced out along some axis."""
    sizes, axes = Sizes.of(stage), (*stage.axes.result, *stage.axes.taps)
    count = math.prod(each.spacing for each in stage.windows)
    if count > _MOST_PHASES or multiply_adds(stage) < count * _FEWEST_PRODUCTS:
        return Declined("each phase would be too small for a launch")
    spatial = [each.layout.dimensions[axis] for each in stage.accesses.values() for axis in axes]
    if stage.kind != "sum" or any(each.stride != 1 for each in stage.windows):
        return Declined("it is no deconvolution")
    if any(each.blocks for each in spatial):
        return Declined("a spatial axis has blocks")
    each_axis = zip(stage.windows, sizes.result, sizes.taps, strict=True)
    phases = itertools.product(*(_along(*each, stage.flipped) for each in each_axis))
    return [_stage_of(stage, phase) for phase in phases]
