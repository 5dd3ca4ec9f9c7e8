"""Strategies for the primitives that take images of (N, C, spatial axes)."""

import math
from dataclasses import replace

from primforge.bench import reference
from primforge.bench.reference.windows import Window
from tests.support.compare import Blocked, Strided
from tests.support.strategies import (
    ROW_TYPES,
    USUAL_TYPES,
    broadcast_to,
    composite,
    finished,
    one_in,
    operand,
    pick,
    quantization,
    shape_of,
)

SPATIAL_RANKS = (2, 2, 2, 1, 3)
# On both sides of one vector, and of a panel of four.
CHANNELS = [3, 16, 1, 2, 4, 7, 8, 15, 17, 32, 33, 48, 63, 64, 65, 80]
EXTENTS = [5, 1, 2, 3, 4, 6, 7, 8, 9, 12, 13, 14, 16, 17, 23, 28, 33, 65]


def channels_last(rank):
    return Strided((0, *range(2, rank), 1))


def channel_blocks(rank, extent=16):
    return Blocked(tuple(range(rank)), ((1, extent),))


def image_shape(draw, channels, ranks=SPATIAL_RANKS, limit=12_000):
    rank, batch = pick(draw, ranks), pick(draw, [1, 2, 1, 3] * 6 + [0])
    side = max(3, 1.5 * (limit / max(1, batch * channels)) ** (1 / max(rank, 1)))
    extents = [extent for extent in EXTENTS if extent <= side]
    return (batch, channels, *(pick(draw, extents, is_size=True) for _ in range(rank)))


def _laid_as_an_image(draw, given):
    """Layouts drawn at random are seldom the few that images have, and that are tuned for."""
    rank = len(given.shape)
    usual = [Strided(), *[channels_last(rank)] * 3, channel_blocks(rank), channel_blocks(rank, 8)]
    return replace(given, placement=pick(draw, [*usual, *[given.placement] * 3]))


def _by_channel(draw, name, shape, axis, odds):
    """A scale and a zero point, most often with one value for all or for each channel."""
    channels = [size if each == axis else 1 for each, size in enumerate(shape)]
    return quantization(draw, name, shape if one_in(draw, 4) else channels, odds)


def _image(draw, shape, dtypes, odds, fills):
    src = _laid_as_an_image(draw, operand(draw, shape, dtypes, fills, dense=0))
    return {"src": src, **_by_channel(draw, "src", shape, 1, odds)}


def _finished(draw, name, arguments, shape, dtypes, odds, more):
    call = finished(draw, name, arguments, tuple(shape), dtypes, odds, **more)
    if "out" in arguments:
        arguments["out"] = _laid_as_an_image(draw, arguments["out"])
    elif "layout" in arguments and one_in(draw, 2):
        rank = len(shape)
        arguments["layout"] = pick(draw, [Blocked(channels_last(rank).order), channel_blocks(rank)])
    return call


def _window(draw, rank):
    taps = pick(draw, [3, 1, 3, 2, 5, 4, 7][: 7 if rank < 3 else 4])
    window = Window(taps, pick(draw, [1, 1, 1, 2, 2, 3]), pick(draw, [1, 1, 1, 1, 2, 3]), 0, 0)
    half = window.reach // 2
    if one_in(draw, 3):
        before, after = (pick(draw, [0, 1, half, -1, -2, window.reach + 1]) for _ in range(2))
    else:
        before = after = pick(draw, [0, half, half])
    return window._replace(before=before, after=after)


def _windows(draw, sizes, shortfall):
    """A window for each axis, with its padding moved by what `shortfall` finds missing."""
    along = [_window(draw, len(sizes)) for _ in sizes]
    along = along[:1] * len(sizes) if one_in(draw, 2) else along
    return [
        window._replace(after=window.after + shortfall(window, size))
        for window, size in zip(along, sizes, strict=True)
    ]


def _to_fit(window, size):
    return max(0, window.covered(1) - size)


def _to_leave_a_result(window, size):
    return min(0, window.covered(size) - 1)


def _spelled(draw, numbers):
    """One number stands for all the axes."""
    is_shared = len(set(numbers)) == 1 and isinstance(numbers[0], int)
    return numbers[0] if is_shared and not one_in(draw, 4) else tuple(numbers)


def _window_keywords(draw, along):
    padding = [(each.before, each.after) for each in along]
    if all(before == after for before, after in padding):
        padding = [before for before, _ in padding]
    return {
        "strides": _spelled(draw, [each.stride for each in along]),
        "padding": _spelled(draw, padding),
        "dilation": _spelled(draw, [each.dilation for each in along]),
    }


def _groups(draw):
    """How many groups there are, and the inputs and outputs of each."""
    kind = pick(draw, ["dense", "dense", "dense", "depthwise", "multiplied", "grouped", "grouped"])
    if kind == "dense":
        return 1, pick(draw, CHANNELS), pick(draw, [*CHANNELS, 130])
    if kind != "grouped":
        return pick(draw, CHANNELS), 1, 1 if kind == "depthwise" else pick(draw, [2, 3, 4])
    groups = pick(draw, [2, 3, 4, 8, 16, 17, 32])
    widths = [4, 2, 3, 8, 1, 16, 17, 32][: 8 if groups < 16 else 5]
    inputs = pick(draw, widths)
    return groups, inputs, pick(draw, [inputs] * len(widths) + widths)


def _convolved(draw, name, shapes, dtypes, odds, fills, keywords, more):
    image, filters, result = shapes
    arguments = _image(draw, image, dtypes, odds, fills)
    dtype = arguments["src"].dtype
    alike = ["s8" if dtype == "u8" else dtype] * 2 * len(dtypes) + list(dtypes)
    arguments["weights"] = operand(draw, filters, alike, fills, dense=8)
    if one_in(draw, 2):
        arguments["weights"] = replace(arguments["weights"], role="constant")
    arguments |= _by_channel(draw, "weights", filters, int(name == "deconvolution"), odds)
    if one_in(draw, 2):
        spread = tuple(1 if one_in(draw, 2) else size for size in result)
        shape = pick(draw, [result[1:2]] * 4 + [(), spread])
        arguments["bias"] = operand(draw, shape, dtypes, dense=8)
    return _finished(draw, name, arguments | keywords, result, dtypes, odds, more)


@composite
def convolutions(draw, dtypes=USUAL_TYPES, odds=6, fills=("small",), **more):
    groups, inputs, outputs = _groups(draw)
    batch, _, *sizes = image_shape(draw, groups * max(inputs, outputs))
    along = _windows(draw, sizes, _to_fit)
    shapes = (
        (batch, groups * inputs, *sizes),
        (groups * outputs, inputs, *(each.taps for each in along)),
        (batch, groups * outputs, *map(Window.steps, along, sizes)),
    )
    keywords = _window_keywords(draw, along) | {"groups": groups}
    return _convolved(draw, "convolution", shapes, dtypes, odds, fills, keywords, more)


@composite
def winograd_convolutions(draw, dtypes=ROW_TYPES, odds=6, fills=("normal",), **more):
    """Layers that are large enough for the transforms to pay."""
    groups, batch = pick(draw, [1, 1, 1, 2, 3]), pick(draw, [1, 2])
    inputs = pick(draw, [64, 33, 48, 65, 96])
    outputs = pick(draw, [64, 32, 48, 80] + [37, 70, 130] * (groups == 1))
    sizes = [pick(draw, [16, 17, 18, 19, 23, 30], is_size=True) for _ in range(2)]
    along = [Window(3, 1, 1, *(pick(draw, [1, 1, 0, 2, -1, 5]) for _ in range(2))) for _ in sizes]
    shapes = (
        (batch, groups * inputs, *sizes),
        (groups * outputs, inputs, 3, 3),
        (batch, groups * outputs, *map(Window.steps, along, sizes)),
    )
    keywords = _window_keywords(draw, along) | {"groups": groups, "algorithm": "auto"}
    return _convolved(draw, "convolution", shapes, dtypes, odds, fills, keywords, more)


@composite
def deconvolutions(draw, dtypes=USUAL_TYPES, odds=6, fills=("small",), **more):
    groups, inputs, outputs = _groups(draw)
    batch, _, *sizes = image_shape(draw, groups * max(inputs, outputs), limit=3000)
    along = _windows(draw, sizes, _to_leave_a_result)
    extras = [pick(draw, [0, 0, each.stride - 1, 1, 4]) for each in along]
    results = map(sum, zip(map(Window.covered, along, sizes), extras, strict=True))
    shapes = (
        (batch, groups * inputs, *sizes),
        (groups * inputs, outputs, *(each.taps for each in along)),
        (batch, groups * outputs, *results),
    )
    keywords = _window_keywords(draw, along)
    keywords |= {"groups": groups, "output_padding": _spelled(draw, extras)}
    return _convolved(draw, "deconvolution", shapes, dtypes, odds, fills, keywords, more)


@composite
def poolings(draw, dtypes=USUAL_TYPES, odds=6, fills=("varied", "normal"), **more):
    shape = image_shape(draw, pick(draw, CHANNELS))
    along, ceil_mode = _windows(draw, shape[2:], _to_fit), one_in(draw, 3)
    if one_in(draw, 8):
        along = [Window(size, size, 1, 0, 0) for size in shape[2:]]
    arguments = _image(draw, shape, dtypes, odds, fills) | _window_keywords(draw, along)
    arguments["algorithm"] = pick(draw, ["max", *reference.POOLINGS])
    arguments |= {"kernel": _spelled(draw, [each.taps for each in along]), "ceil_mode": ceil_mode}
    if all(each.stride == each.taps for each in along):
        del arguments["strides"]
    sizes = [each.steps(size, ceil_mode) for each, size in zip(along, shape[2:], strict=True)]
    return _finished(draw, "pooling", arguments, (*shape[:2], *sizes), dtypes, odds, more)


def _normalized(draw, shape, statistics, dtypes, odds, fills):
    arguments = _image(draw, shape, dtypes, odds, fills) | {"eps": pick(draw, [1e-5, 0.5])}
    for name in ("scale", "shift"):
        if one_in(draw, 2):
            arguments[name] = operand(draw, shape[1:2], dtypes, ["normal"], dense=8)
    if one_in(draw, 3):
        arguments["mean"] = operand(draw, statistics, ["f32"], ["normal"], dense=8)
        arguments["variance"] = operand(draw, statistics, ["f32"], ["positive"], dense=8)
    return arguments


@composite
def batch_norms(draw, dtypes=ROW_TYPES, odds=6, fills=("normal", "varied"), **more):
    shape = image_shape(draw, pick(draw, CHANNELS), (*SPATIAL_RANKS, 0))
    arguments = _normalized(draw, shape, shape[1:2], dtypes, odds, fills)
    return _finished(draw, "batch_norm", arguments, shape, dtypes, odds, more)


@composite
def group_norms(draw, dtypes=ROW_TYPES, odds=6, fills=("normal", "varied"), **more):
    groups = pick(draw, [2, 1, 3, 4, 8, 32])
    shape = image_shape(draw, groups * pick(draw, [4, 1, 2, 3, 10, 16]), (*SPATIAL_RANKS, 0))
    arguments = _normalized(draw, shape, (shape[0], groups), dtypes, odds, fills)
    return _finished(draw, "group_norm", arguments | {"groups": groups}, shape, dtypes, odds, more)


@composite
def resamplings(draw, dtypes=USUAL_TYPES, odds=6, fills=("varied", "normal"), **more):
    shape = image_shape(draw, pick(draw, CHANNELS), limit=3000)
    sizes = [pick(draw, [2 * n, n, -(-n // 2), n + 1, 1, 7, 12], is_size=True) for n in shape[2:]]
    arguments = _image(draw, shape, dtypes, odds, fills) | {"sizes": _spelled(draw, sizes)}
    arguments["algorithm"] = pick(draw, ["nearest", "linear"])
    arguments["coordinates"] = pick(draw, reference.COORDINATES)
    return _finished(draw, "resampling", arguments, (*shape[:2], *sizes), dtypes, odds, more)


@composite
def prelus(draw, dtypes=USUAL_TYPES, odds=6, fills=("varied", "normal"), **more):
    shape = image_shape(draw, pick(draw, CHANNELS), (*SPATIAL_RANKS, 0))
    slopes = broadcast_to(draw, shape) if one_in(draw, 2) else (shape[1], *[1] * len(shape[2:]))
    arguments = _image(draw, shape, dtypes, odds, fills)
    arguments["weights"] = operand(draw, slopes, dtypes, ["small", "normal"], dense=8)
    arguments |= quantization(draw, "weights", slopes, odds)
    return _finished(draw, "prelu", arguments, shape, dtypes, odds, more)


@composite
def lrns(draw, dtypes=ROW_TYPES, odds=6, fills=("normal", "varied"), **more):
    within_channel = one_in(draw, 3)
    shape = image_shape(draw, pick(draw, CHANNELS))
    arguments = _image(draw, shape, dtypes, odds, fills) | {
        "size": pick(draw, [5, 3, 1, 2, 4, 9]),
        "alpha": pick(draw, [0.5, 1e-4, 2.0]),
        "beta": pick(draw, [0.75, 0.75, 0.5, 1.0, 1.3]),
        "k": pick(draw, [1.0, 2.0, 0.25]),
        "within_channel": within_channel,
    }
    return _finished(draw, "lrn", arguments, shape, dtypes, odds, more)


@composite
def shuffles(draw, dtypes=USUAL_TYPES, odds=6, fills=("varied",), **more):
    groups = pick(draw, [2, 3, 4, 1, 8, 16])
    size = groups * pick(draw, [4, 1, 2, 3, 8, 17], is_size=True)
    shape = list(shape_of(draw, [3, 3, 2, 1, 4], math.ceil(12_000 / size)))
    axis = pick(draw, [1, 1, *range(len(shape) + 1)])
    shape.insert(axis, size)
    arguments = _image(draw, tuple(shape), dtypes, odds, fills)
    arguments |= {"groups": groups, "axis": axis - len(shape) * one_in(draw, 3)}
    return _finished(draw, "shuffle", arguments, shape, dtypes, odds, more)
