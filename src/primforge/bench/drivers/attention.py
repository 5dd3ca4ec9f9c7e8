"""`--sdpa`: attention. oneDNN's keys are (B, H, D, S), so their last two axes change places."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand, masked, transposed
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Shape
from primforge.core.dtypes import BOOLEAN, DTYPES, DType
from primforge.core.layout import Arrangement
from primforge.core.tags import format_tag, parse_tag

BUFFERS = {"buffer": 0b1111, "buffer_1d": 0b1000, "buffer_2d": 0b1100}
"""With a bit for each axis of the scores along which such a mask varies."""
CORNERS = {"causal_top_left": "top_left", "causal_bottom_right": "bottom_right"}

_ON_TENSOR_CORES = (":tensor_attention", ":tensor_gradients", ":library_attention")
_mask_names = values.several(values.one_of("the mask", ("none", *BUFFERS, *CORNERS)), "+")


def _mask(text: str) -> tuple[int, str | bool]:
    """The bits of the buffer, and the corner."""
    names = _mask_names(text)
    buffers = [BUFFERS[name] for name in names if name in BUFFERS]
    corners = [CORNERS[name] for name in names if name in CORNERS]
    if max(len(buffers), len(corners)) > 1:
        raise pf.InvalidArgument(
            "it may have one buffer and one corner, as in buffer_1d+causal_top_left."
        )
    return sum(buffers), corners[0] if corners else False


def _mask_values(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    """A quarter of the keys are left out. The others' biases differ, so a misplaced one shows."""
    attends = generator.random(count) >= 0.25
    if dtype is BOOLEAN:
        return attends
    return np.where(attends, fills.steps(2, 0.25)(generator, count, dtype), -np.inf)


def _shapes(problem: Problem) -> tuple[Shape, Shape, Shape, Shape]:
    query, key, value = given = problem.descriptor.shapes
    if any(len(each) != 4 for each in given) or key[2:] != (query[3], value[2]):
        raise pf.InvalidArgument(
            f"the queries are {query}, the keys {key} and the values {value}: they must be "
            "BxHxSxD:BxHxDxT:BxHxTxE, as in 1x8x32x64:1x8x64x48:1x8x48x64."
        )
    return query, transposed(key), value, (*query[:3], value[3])


def _key_layout(tag: str, strides: Shape | None) -> tuple[str, Shape | None]:
    if tag not in ("any", "undef"):
        (order, blocks), ours = parse_tag(tag, 4, "--ktag"), (0, 1, 3, 2)
        blocks = tuple((ours[axis], extent) for axis, extent in blocks)
        tag = format_tag(Arrangement(tuple(ours[axis] for axis in order), blocks))
    return tag, strides and transposed(strides)


def _build(problem: Problem) -> Case:
    shapes, types, strides = _shapes(problem), problem.each("dt", 4), problem.strides(4)
    (bits, causal), dropout = problem["mask"], problem["attr-dropout"]
    if dropout and dropout.tag != "undef" and not problem.is_backward:
        raise pf.Unsupported("attention does not return its dropout's mask: give it the tag undef")
    (*rows, depth), (keys, columns) = shapes[0], shapes[2][2:]
    # The scores spread by about 2, so that a few keys outweigh the rest however many there are.
    inputs = {
        "query": Operand(shapes[0], types[0], problem["qtag"], strides[0], fills.steps(2, 0.25)),
        "key": Operand(
            shapes[1], types[1], *_key_layout(problem["ktag"], strides[1]), fills.steps(3, 0.5)
        ),
        "value": Operand(shapes[2], types[2], problem["vtag"], strides[2]),
    }
    if bits:
        inputs["mask"] = Operand(masked((*rows, keys), bits), problem["mdt"], fill=_mask_values)
    scale = None if problem["scale"] == "library" else 1 / math.sqrt(max(1, depth))
    parameters: dict[str, Any] = {"causal": causal, "scale": scale}
    logsumexp = Operand(tuple(rows), "f64" if types[0] == "f64" else "f32")

    def expected_logsumexp(given: Mapping[str, Array]) -> dict[str, reference.Expected]:
        own = {name: each for name, each in given.items() if not name.startswith("post")}
        return {"logsumexp": reference.attention_logsumexp(**own, **parameters, dtype=types[3])}

    def leeway(primitive: Any) -> dict[str, DType]:
        rounds = primitive.implementation.endswith(_ON_TENSOR_CORES)
        return {"rounded_to": DTYPES[types[0]]} if rounds else {}

    return Case(
        pf.Attention,
        reference.attention,
        inputs,
        Operand(shapes[3], types[3], problem["dtag"], strides[3]),
        parameters,
        operations=2 * math.prod(rows) * keys * (depth + columns),
        saved={"logsumexp": logsumexp} if problem["dir"] != "FWD_I" and not dropout else {},
        saved_reference=expected_logsumexp,
        leeway=leeway,
        reference_elements=sum(map(math.prod, shapes[:3])) + 2 * rows[2] * keys,
        transposed=("key",),
        backward=Backward(
            pf.AttentionBackward,
            backward.attention,
            ("dst", "logsumexp"),
            operations=2 * math.prod(rows) * keys * (3 * depth + 2 * columns),
        ),
    )


DRIVER = Driver(
    "sdpa",
    (
        options.direction("FWD_I"),
        options.dtypes("dt"),
        *(options.tag(name, "abx") for name in ("qtag", "ktag", "vtag", "dtag")),
        options.STRIDES,
        Option("mask", _mask, "none"),
        options.dtype("mdt"),
        Option("scale", values.one_of("the scale", ("library", "mul", "div")), "library"),
    ),
    values.shapes("1x8x32x64:1x8x64x48:1x8x48x64", 3, 3),
    _build,
    "dir dt",
    features=("backward",),
)
