"""The values of the `--attr-*` options, as plain records."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from primforge.bench import reference
from primforge.bench.syntax import values
from primforge.bench.syntax.values import Shape, fields, one_of
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown

Mask = int | str
"""A bit for each axis along which a tensor varies, or the name of a rule that gives those bits."""

POLICIES = {
    "common": 0,
    "host_scalar": 0,
    "per_oc": 2,
    "per_ocic": 3,
    "per_dim_01": 3,
    **{f"per_dim_{axis}": 1 << axis for axis in range(4)},
    **dict.fromkeys(("per_tensor", "mx", "dynamic_fp"), -1),
}

_FROM_DST = ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")
# The forms that let a backward pass read the result compute the same forward.
ELTWISE_SPELLINGS = {
    **{f"eltwise_{name}": name for name in reference.ACTIVATIONS},
    **{f"{name}_dst": name for name in _FROM_DST},
    **{f"{head}{name}_use_dst_for_bwd": name for name in _FROM_DST for head in ("", "eltwise_")},
    "srelu": "soft_relu",
}
BINARY_ALGORITHMS = (*reference.BINARY, "select")
BINARY_SPELLINGS = {f"binary_{name}": name for name in BINARY_ALGORITHMS}

_policy = one_of("the mask", POLICIES)
_post_op_kind = one_of(
    "the post-op",
    ("sum", "prelu", "dw", *reference.ACTIVATIONS, *BINARY_ALGORITHMS),
    ELTWISE_SPELLINGS | BINARY_SPELLINGS,
)
_argument = one_of(
    "the argument",
    (
        *("src", "src1", "wei", "dst", "msrc0", "query", "key", "val"),
        *("attr_post_op_dw_wei", "attr_post_op_dw_dst"),
    ),
    {"src0": "src"},
)
_rounded_argument = one_of("the argument", ("dst", "diff_src", "diff_weights"))
_rounding_mode = one_of("the rounding mode", ("environment", "stochastic"))
_math_mode = one_of("the mode", ("strict", "bf16", "f16", "tf32", "any"))
_NUMBERED_SOURCE = re.compile("msrc(0|[1-9][0-9]{0,5})")


def mask(text: str) -> Mask:
    return values.natural(text) if text[:1].isdigit() else _policy(text or "common")


def _seed(text: str) -> int:
    """Signed or not, it is 64 bits."""
    return values.integer(text or "0", most=2**64 - 1) % 2**64


class Quantization(NamedTuple):
    """The scales or the zero points of one argument."""

    mask: Mask
    value: float | None
    """Given where the mask is 0."""
    dtype: str
    groups: Shape
    """Along the last axes."""


def _quantizations(
    read: Callable[[str], float], neutral: str, dtype: str
) -> Callable[[str], dict[str, Quantization]]:
    def entry(text: str) -> tuple[str, Quantization]:
        argument, _, rest = text.partition(":")
        name = argument.lower()
        name = name if _NUMBERED_SOURCE.fullmatch(name) else _argument(argument)
        if not rest:
            raise InvalidArgument(f"{name} needs a mask, as in {name}:per_oc or {name}:common:2.")
        bits, value = mask(rest.partition(":")[0]), None
        if bits in (0, "common", "host_scalar"):
            *_, number, kind, groups = fields(text, "ARGUMENT:MASK:VALUE:TYPE:GROUPS")
            value = read(number or neutral)
        else:
            *_, kind, groups = fields(text, "ARGUMENT:MASK:TYPE:GROUPS")
        extents = values.several(values.positive, "x")(groups) if groups else ()
        return name, Quantization(bits, value, values.dtype(kind or dtype), extents)

    return lambda text: dict(map(entry, _terms(text)))


def _terms(text: str) -> list[str]:
    """The parts between plus signs, except the sign of an exponent, as in 1e+10."""
    return re.split(r"(?<![0-9.][eE])\+", text) if text else []


scales = _quantizations(values.real, "1", "f32")
zero_points = _quantizations(values.integer, "0", "s32")


class Spread(NamedTuple):
    """A post-op's tensor, which is broadcast over the result."""

    dtype: str
    mask: Mask
    tag: str = "any"
    strides: Shape | None = None


class PostOp(NamedTuple):
    kind: str
    """Either "sum", "eltwise", "binary", "prelu" or "dw"."""
    parameters: tuple[object, ...] = ()
    operand: Spread | None = None
    condition: Spread | None = None


def _spread(dtype: str, bits: str, tag: str, strides: str = "") -> Spread:
    layout = "any" if tag in ("", "grouped") else values.tag(tag)
    return Spread(values.dtype(dtype), mask(bits), layout, values.strides(strides))


def _depthwise(text: str) -> PostOp:
    """Its parameters are the kernel, the stride, the padding and the result's type."""
    _, window, dtype = fields(text, "dw:kKsSpP:TYPE")
    if not (found := re.fullmatch("k([0-9]+)s([0-9]+)p([0-9]+)", window.lower())):
        raise InvalidArgument(f"{shown(text)} needs a kernel, a stride and a padding: dw:k3s1p1.")
    numbers = values.positive(found[1]), values.positive(found[2]), values.natural(found[3])
    return PostOp("dw", (*numbers, values.dtype(dtype or "f32")))


def _post_op(text: str) -> list[PostOp]:
    kind = _post_op_kind(text.partition(":")[0])
    if kind == "sum":
        _, scale, zero_point, dtype = fields(text, "sum:SCALE:ZERO_POINT:TYPE")
        numbers = values.real(scale or "1"), values.integer(zero_point or "0")
        return [PostOp(kind, (*numbers, values.optional_dtype(dtype)))]
    if kind == "prelu":
        return [PostOp(kind, (), Spread("f32", mask(fields(text, "prelu:MASK")[1])))]
    if kind == "dw":
        return [_depthwise(text)]
    if kind in reference.ACTIVATIONS:
        _, alpha, beta, scale = fields(text, f"{kind}:ALPHA:BETA:SCALE")
        # As in oneDNN, a parameter that is left off is 0, and one that is not used is ignored.
        used = [values.real(each or "0") for each in (alpha, beta)][: parameter_count(kind)]
        factor = values.real(scale or "1")
        scaling = [PostOp("eltwise", ("linear", factor, 0.0))] * (factor != 1)
        return [PostOp("eltwise", (kind, *used)), *scaling]
    if ":" not in text:
        raise InvalidArgument(f"{shown(text)} needs the type of its operand, as in {kind}:f32.")
    if kind != "select":
        return [
            PostOp("binary", (kind,), _spread(*fields(text, f"{kind}:TYPE:MASK:TAG:STRIDES")[1:]))
        ]
    _, other, condition = fields(text, "select:TYPE.MASK.TAG:MASK.TAG")
    operand = _spread(*fields(other, "TYPE.MASK.TAG.STRIDES", "."))
    chooser = _spread("s8", *fields(condition or "per_tensor", "MASK.TAG.STRIDES", "."))
    return [PostOp("binary", (kind,), operand, chooser)]


def parameter_count(algorithm: str) -> int:
    """Whether an eltwise algorithm has no parameter, alpha, or alpha and beta."""
    return len(reference.ACTIVATIONS[algorithm][1])


def post_ops(text: str) -> tuple[PostOp, ...]:
    return tuple(step for term in _terms(text) for step in _post_op(term))


class Dropout(NamedTuple):
    probability: float
    seed: int
    offset: int
    tag: str
    """Of the mask. With "undef" none is written."""


def dropout(text: str) -> Dropout | None:
    if not text:
        return None
    probability, seed, tag, offset, on_host = fields(text, "P:SEED:TAG:OFFSET:HOST_SCALARS")
    values.truth(on_host or "false")
    return Dropout(
        values.fraction(probability), _seed(seed), _seed(offset), values.tag(tag or "any")
    )


def rounding(text: str) -> dict[str, int]:
    """The seed of each argument that is rounded stochastically."""
    seeds = {}
    for term in _terms(text):
        argument, mode, seed = fields(term, "ARGUMENT:MODE:SEED")
        name, number = _rounded_argument(argument), _seed(seed)
        if _rounding_mode(mode) == "stochastic":
            seeds[name] = number
    return seeds


def fpmath(text: str) -> str:
    mode, for_integers = fields(text, "MODE:APPLY_TO_INTEGERS")
    values.truth(for_integers or "false")
    return _math_mode(mode)
