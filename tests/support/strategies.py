"""Hypothesis strategies for calls of each primitive.

The first choice of each is the plainest, so that a failure shrinks to dense f32 with no attributes.
Plain choices are also drawn most often: they are the ones that reach the tuned schedules.
"""

import math
import os
import random

import hypothesis
import numpy as np
from hypothesis import strategies as st

from primforge.bench import reference
from primforge.core.dtypes import DTYPES
from tests.support.compare import INSTRUCTION_SETS, Blocked, Call, Configuration, Operand, Strided

MULTIPLIER = float(os.environ.get("PRIMFORGE_TEST_EXAMPLES") or 1)
SEED = os.environ.get("PRIMFORGE_TEST_SEED")

INTEGERS = [name for name, row in DTYPES.items() if row.is_integer]
FLOATS = ["f32", *(name for name, row in DTYPES.items() if row.is_float and name != "f32")]
EVERY_TYPE = [*FLOATS, *INTEGERS, "boolean"]
USUAL_TYPES = ["f32"] * 12 + ["bf16", "f16", "s8", "u8", "s32"] + EVERY_TYPE

# On both sides of every vector width and of the usual tile sizes.
SIZES = [2, 1, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 97, 128, 131]


def cases(count, *strategies):
    """Run a test on about `count` seeded examples."""

    def decorate(test):
        test = hypothesis.given(*strategies)(test)
        test = hypothesis.settings(max_examples=max(2, round(count * MULTIPLIER)))(test)
        return hypothesis.seed(f"{SEED} {test.__name__}")(test) if SEED else test

    return decorate


def thinned(choices):
    """Every choice, or evenly spaced ones in a short run."""
    return list(choices)[:: max(1, round(1 / MULTIPLIER))]


class Dice:
    """It stands in for Hypothesis's `draw` in a long run, and has separate dice for the sizes.

    Calls of one `kind` differ in little but their sizes, so that most of them compile nothing.
    """

    def __init__(self, kind, variant):
        self.structure, self.sizes = random.Random(kind), random.Random(f"{kind} {variant}")


def composite(build):
    """A strategy, whose `build` also takes `Dice`."""
    strategy = st.composite(build)
    strategy.build = build
    return strategy


def pick(draw, choices, is_size=False):
    choices = list(choices)
    if isinstance(draw, Dice):
        return choices[int((draw.sizes if is_size else draw.structure).random() * len(choices))]
    return draw(st.sampled_from(choices))


def permuted(draw, items):
    if isinstance(draw, Dice):
        return sorted(items, key=lambda _: draw.structure.random())
    return draw(st.permutations(items))


def one_in(draw, count):
    return pick(draw, range(count)) == count - 1


LIKELY_CONFIGURATIONS = [
    Configuration(name, schedules)
    for schedules in ("all", "all", "general")
    for name in INSTRUCTION_SETS
]
configurations = st.sampled_from(LIKELY_CONFIGURATIONS)


def shape_of(draw, ranks=(2, 1, 2, 3, 3, 4, 4, 5, 0), limit=12_000):
    sizes = []
    for _ in range(pick(draw, ranks)):
        room = limit // math.prod(sizes)
        sizes.append(pick(draw, [size for size in SIZES if size <= room] or [1], is_size=True))
    if sizes and one_in(draw, 25):
        sizes[0] = 0
    return tuple(permuted(draw, sizes))


def broadcast_to(draw, shape):
    """A shape that broadcasts to this one."""
    sizes = [1 if one_in(draw, 3) else size for size in shape]
    return tuple(sizes[pick(draw, [0, 0, *range(len(shape) + 1)]) :])


def grouped(draw, shape):
    """The shape of a scale or zero point: one value for all, for an axis, or for each group."""
    kind = pick(draw, ["scalar", "axis", "axis", "broadcast", "groups", "groups"])
    if kind == "scalar" or not shape:
        return ()
    if kind == "axis":
        axis = pick(draw, range(len(shape)))
        return (shape[axis], *[1] * (len(shape) - axis - 1))
    if kind == "broadcast":
        return broadcast_to(draw, shape)
    return tuple(
        pick(draw, [n for n in range(1, size + 1) if size % n == 0] or [1]) for size in shape
    )


def blocked(draw, rank):
    order = tuple(permuted(draw, range(rank)))
    count = pick(draw, [0, 1, 1, 1, 2, 3])
    extents = [8, 16, 4, 2, 3] if count < 3 else [4, 2, 3]
    return Blocked(
        order, tuple((pick(draw, range(rank)), pick(draw, extents)) for _ in range(count))
    )


def placement(draw, rank, writable=False, dense=2):
    kinds = ["dense"] * dense + ["permuted", "strided", "strided", "blocked", "subtensor"]
    kind = pick(draw, kinds)
    if kind == "dense" or rank == 0:
        return Strided()
    if kind in ("blocked", "subtensor"):
        layout = blocked(draw, rank)
        if kind == "blocked":
            return layout
        choices = [(0, 0), (0, 0), (0, 1), (1, 0), (3, 2), (8, 0), (5, 9)][: 7 if rank < 4 else 5]
        return Blocked(layout.order, layout.blocks, tuple(pick(draw, choices) for _ in range(rank)))
    order = tuple(permuted(draw, range(rank)))
    if kind == "permuted":
        return Strided(order)
    steps = [1, 1, 1, 1, -1, 2, -3] + [0] * (not writable)
    return Strided(
        order,
        tuple(pick(draw, steps) for _ in range(rank)),
        tuple(pick(draw, [0, 0, 1, 3]) for _ in range(rank)),
        misaligned=one_in(draw, 4),
        swapped=one_in(draw, 12),
    )


def operand(draw, shape, dtypes=USUAL_TYPES, fills=("small",), writable=False, dense=2):
    return Operand(
        tuple(shape),
        pick(draw, dtypes),
        pick(draw, fills),
        placement(draw, len(shape), writable, dense),
        pick(draw, range(64)),
        pick(draw, ["fixed", "constant", "open", "open", "any"]),
    )


def scale(draw, shape):
    if one_in(draw, 5):
        return pick(draw, [0.5, 2.0, 0.3, -4.0])
    types = ["f32"] * 5 + ["bf16", "f16", "f64", "e8m0", "f8_e4m3"]
    return operand(draw, grouped(draw, shape), types, ["powers", "powers", "positive"], dense=12)


def zero_point(draw, shape):
    if one_in(draw, 5):
        return pick(draw, [1, -3])
    return operand(draw, grouped(draw, shape), ["s32", "s8", "u8", "s4", "u4", "s64"], dense=12)


def quantization(draw, name, shape, odds):
    """The keywords for one tensor's scale and zero point, each given once in `odds`."""
    return {
        f"{name}_{make.__name__}": make(draw, shape)
        for make in (scale, zero_point)
        if odds and one_in(draw, odds)
    }


PARAMETERS = {
    "relu": [(0.25,), (1.0,), (-2.0,)],
    "elu": [(0.5,), (0.0,), (-1.5,)],
    "soft_relu": [(2.0,), (-1.0,), (0.3,)],
    "swish": [(1.702,), (-0.5,), (0.0,)],
    "linear": [(2.0, -3.0), (0.3, 0.0), (1.0, 0.5), (-1.0, 1.0)],
    "pow": [(2.0, 2.0), (1.0, 3.0), (0.5, 0.5), (-1.0, 1.7), (3.0, 0.0)],
    "hardsigmoid": [(0.25, 0.5), (0.2, 0.3)],
    "hardswish": [(0.25, 0.5), (0.2, 0.3)],
    "clip": [(-1.0, 2.0), (0.0, 1.0), (-0.75, 1.5), (None, 1.0)],
    "clip_v2": [(0.0, 6.0)],
}


def activation(draw):
    algorithm = pick(draw, reference.ACTIVATIONS)
    return reference.Eltwise(algorithm, *pick(draw, [(), *PARAMETERS.get(algorithm, [])]))


def residual_product(x, first, second):
    return (x + first) * second - 1.5


def condition(draw, shape):
    return operand(draw, broadcast_to(draw, shape), ["boolean", "boolean", "s8", "f32"], dense=8)


def post_op(draw, shape, has_out):
    def beside(fills=("small",)):
        return operand(draw, broadcast_to(draw, shape), fills=fills, dense=8)

    kind = pick(draw, ["eltwise", "eltwise", "binary", "binary", "prelu", "custom", "sum", "sum"])
    if kind == "sum" and has_out:
        return reference.Sum(pick(draw, [1.0, 0.5, -2.0]), pick(draw, [0, 0, 2]))
    if kind == "prelu":
        return reference.Prelu(beside())
    if kind == "custom":
        return reference.Custom(residual_product, (beside(), beside()))
    if kind != "binary":
        return activation(draw)
    algorithm = pick(draw, [*reference.BINARY, "add", "mul", "select"])
    other = beside(["positive" if algorithm == "div" else "small"])
    more = quantization(draw, "", other.shape, 0 if algorithm == "div" else 6)
    more = {name.removeprefix("_"): value for name, value in more.items()}
    if algorithm == "select":
        more["condition"] = condition(draw, shape)
    return reference.Binary(algorithm, other, **more)


def finished(draw, name, arguments, shape, dtypes, odds, post_ops=0, styles=("function",)):
    """Add the result's type, place and attributes. `post_ops` is the least number of them."""
    kind = pick(draw, ["default", "dtype", "layout", "out", "out", "out"])
    if kind == "out":
        arguments["out"] = operand(draw, shape, dtypes, writable=True)
    elif kind != "default":
        arguments["dtype"] = pick(draw, dtypes)
    if kind == "layout" and shape:
        arguments["layout"] = "any" if one_in(draw, 6) else blocked(draw, len(shape))
    if post_ops or (odds and one_in(draw, odds)):
        count = max(post_ops, pick(draw, [1, 1, 2, 3]))
        arguments["post_ops"] = [post_op(draw, shape, kind == "out") for _ in range(count)]
    arguments |= quantization(draw, "dst", shape, odds and odds + 1)
    return Call(name, arguments, pick(draw, LIKELY_CONFIGURATIONS), pick(draw, styles))


def source(draw, shape, dtypes, odds, fills=("small",), name="src"):
    return {name: operand(draw, shape, dtypes, fills), **quantization(draw, name, shape, odds)}


@composite
def reorders(draw, dtypes=USUAL_TYPES, odds=4, fills=("varied",), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw)
    arguments = source(draw, shape, dtypes, odds, fills)
    results = [arguments["src"].dtype] * (len(dtypes) // 2) + list(dtypes)
    return finished(draw, "reorder", arguments, shape, results, odds, **more)


@composite
def eltwises(draw, dtypes=USUAL_TYPES, odds=5, fills=("normal", "varied"), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw)
    arguments = source(draw, shape, dtypes, odds, fills) | vars(activation(draw))
    return finished(draw, "eltwise", arguments, shape, dtypes, odds, **more)


@composite
def binaries(draw, dtypes=USUAL_TYPES, odds=6, fills=("small", "varied"), shapes=None, **more):
    whole = draw(shapes) if shapes is not None else shape_of(draw)
    left, right = broadcast_to(draw, whole) if one_in(draw, 3) else whole, broadcast_to(draw, whole)
    shape = np.broadcast_shapes(left, right)
    arguments = source(draw, left, dtypes, odds, fills)
    arguments |= source(draw, right, dtypes, odds, fills, "src1")
    arguments["algorithm"] = pick(draw, [*reference.BINARY, "select"])
    if arguments["algorithm"] == "select":
        arguments["condition"] = condition(draw, shape)
    return finished(draw, "binary", arguments, shape, dtypes, odds, **more)


def _product(draw, name, shapes, dtypes, odds, fills, more):
    left, right, result = shapes
    arguments = source(draw, left, dtypes, odds, fills)
    alike = [arguments["src"].dtype] * len(dtypes) + list(dtypes)
    arguments |= source(draw, right, alike, odds, fills, "weights")
    if one_in(draw, 2):
        per_column = name == "inner_product" or not one_in(draw, 3)
        shape = result[-1:] if per_column else broadcast_to(draw, result)
        arguments["bias"] = operand(draw, shape, dtypes, dense=8)
    return finished(draw, name, arguments, result, dtypes, odds, **more)


@composite
def matmuls(draw, dtypes=USUAL_TYPES, odds=6, fills=("small",), sizes=None, **more):
    """`sizes` draws (M, K, N)."""
    rows, depth, columns = draw(sizes) if sizes is not None else shape_of(draw, [3], 400_000)
    room = max(1, min(12, 60_000 // max(1, rows * depth, depth * columns, rows * columns)))
    batch = shape_of(draw, [0, 0, 0, 1, 1, 2], room)
    left = (depth,) if one_in(draw, 12) else (*broadcast_to(draw, batch), rows, depth)
    right = (depth,) if one_in(draw, 12) else (*broadcast_to(draw, batch), depth, columns)
    result = (*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])
    return _product(draw, "matmul", (left, right, result), dtypes, odds, fills, more)


@composite
def inner_products(draw, dtypes=USUAL_TYPES, odds=6, fills=("small",), **more):
    rows, columns = shape_of(draw, [2], 1500)
    inner = shape_of(draw, [1, 1, 2, 3, 4], 200)
    shapes = (rows, *inner), (columns, *inner), (rows, columns)
    return _product(draw, "inner_product", shapes, dtypes, odds, fills, more)


@composite
def reductions(
    draw,
    dtypes=USUAL_TYPES,
    odds=6,
    fills=("small", "normal"),
    shapes=None,
    algorithms=("sum", *reference.REDUCTIONS),
    **more,
):
    shape = draw(shapes) if shapes is not None else shape_of(draw)
    algorithm, keepdims = pick(draw, algorithms), one_in(draw, 2)
    # A scale would make a long product overflow at a point that depends on the order.
    multiplies = algorithm == "mul"
    arguments = source(
        draw, shape, dtypes, 0 if multiplies else odds, ["signs"] if multiplies else fills
    )
    order = permuted(draw, range(len(shape)))
    reduced = order[: pick(draw, [1, 1, *range(1, len(shape) + 1), 2, 0])]
    axes = tuple(axis - len(shape) * one_in(draw, 3) for axis in reduced)
    if len(axes) in (1, len(shape)) and one_in(draw, 2):
        axes = axes[0] if len(axes) == 1 else None
    arguments |= {"algorithm": algorithm, "axes": axes, "keepdims": keepdims}
    if algorithm.startswith("norm"):
        arguments |= {
            "p": pick(draw, [2.0, 1.0, 3.0, 1.5, 0.5]),
            "eps": pick(draw, [0.0, 0.5, 40.0]),
        }
    kept = [(axis, size) for axis, size in enumerate(shape) if keepdims or axis not in reduced]
    result = tuple(1 if axis in reduced else size for axis, size in kept)
    return finished(draw, "reduction", arguments, result, dtypes, odds, **more)


ROW_RANKS = (2, 1, 2, 3, 3, 4)
ROW_TYPES = (
    ["f32"] * 10 + ["bf16", "f16", "f64"] * 2 + ["f8_e4m3", "f8_e5m2", "s8", "u8", "s32", "s4"]
)


@composite
def softmaxes(draw, dtypes=ROW_TYPES, odds=6, fills=("normal", "varied"), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw, ROW_RANKS)
    arguments = source(draw, shape, dtypes, odds, fills)
    arguments["axis"] = pick(draw, [-1, *range(-len(shape), len(shape))])
    arguments |= {"log": one_in(draw, 3), "inf_as_zero": one_in(draw, 4)}
    return finished(draw, "softmax", arguments, shape, dtypes, odds, **more)


@composite
def layer_norms(draw, dtypes=ROW_TYPES, odds=6, fills=("normal", "varied"), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw, ROW_RANKS)
    arguments = source(draw, shape, dtypes, odds, fills)
    arguments |= {"rms": one_in(draw, 3), "eps": pick(draw, [1e-5, 0.5])}
    for name in ("scale", "shift"):
        if one_in(draw, 2):
            sizes = broadcast_to(draw, shape) if one_in(draw, 4) else shape[-1:]
            arguments[name] = operand(draw, sizes, dtypes, ["normal"], dense=8)
    if one_in(draw, 5):
        arguments["variance"] = operand(draw, shape[:-1], ["f32"], ["positive"], dense=8)
        if not arguments["rms"]:
            arguments["mean"] = operand(draw, shape[:-1], ["f32"], ["normal"], dense=8)
    return finished(draw, "layer_norm", arguments, shape, dtypes, odds, **more)


def _sources(draw, shapes, dtypes, odds, fills):
    alike = [pick(draw, dtypes)] * 2 * len(dtypes) + list(dtypes)
    arguments = {"srcs": [operand(draw, shape, alike, fills) for shape in shapes]}
    for name, make, shared in (("src_scale", scale, 0.5), ("src_zero_point", zero_point, 2)):
        if odds and one_in(draw, odds):
            arguments[name] = shared if one_in(draw, 3) else [make(draw, each) for each in shapes]
    return arguments


@composite
def concats(draw, dtypes=USUAL_TYPES, odds=6, fills=("varied",), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw, ROW_RANKS)
    axis = pick(draw, range(len(shape)))
    cuts = [pick(draw, range(shape[axis] + 1)) for _ in range(pick(draw, [1, 1, 2, 3, 0]))]
    widths = np.diff([0, *sorted(cuts), shape[axis]]).tolist()
    parts = [(*shape[:axis], width, *shape[axis + 1 :]) for width in widths]
    arguments = _sources(draw, parts, dtypes, odds, fills)
    arguments["axis"] = axis - len(shape) * one_in(draw, 3)
    return finished(draw, "concat", arguments, shape, dtypes, odds, **more)


@composite
def sums(draw, dtypes=USUAL_TYPES, odds=6, fills=("small", "varied"), shapes=None, **more):
    shape = draw(shapes) if shapes is not None else shape_of(draw)
    count = pick(draw, [2, 1, 3, 5])
    arguments = _sources(draw, [shape] * count, dtypes, odds, fills)
    if odds and one_in(draw, 2):
        arguments["scales"] = [pick(draw, [1.0, 0.5, -2.0, 0.25]) for _ in range(count)]
    return finished(draw, "sum", arguments, shape, dtypes, odds, **more)


# Enough work for several threads, and lopsided in each direction.
large_shapes = st.sampled_from(
    [(515, 517), (270_001,), (3, 90_001), (70_001, 3), (2, 37, 61, 59), (67, 3, 1301), (33, 8200)]
)
