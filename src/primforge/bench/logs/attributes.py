"""A log's attributes as benchdnn's options. Logs hold no data, so the values are made up here."""

from __future__ import annotations

import re
from collections.abc import Callable

from primforge.bench.logs.problems import Problem, choice, element_type, sizes, whole_number, word
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown
from primforge.maths.activations import ACTIVATIONS
from primforge.maths.arithmetic import BINARY_ALGORITHMS

# Neither is the neutral value, for which a library might skip the work.
SCALE, _ZERO_POINT = "0.5", "1"
_DROPOUT, _DROPOUT_OFFSET = "0.5:1", "1"

_POLICIES = {"host_scalar": "host_scalar", "dynamic_mx": "mx", "dynamic_fp": "dynamic_fp"}
_BEFORE_2_3 = {
    "scratchpad_mode": "attr-scratchpad",
    "oscale": "attr-oscale",
    "scales": "attr-scales",
    "zero_points": "attr-zero-points",
    "post_ops": "attr-post-ops",
}
_POST_OPS = [
    *("sum", "prelu", "dw", "custom"),
    *(f"binary_{name}" for name in BINARY_ALGORITHMS),
    *(f"eltwise_{name}" for name in ACTIVATIONS),
]
_FOR_BACKWARD = "_use_dst_for_bwd"


def activation(text: str) -> str:
    """The variants that keep their result for a backward pass are the same function."""
    name = text.lower().removeprefix("eltwise_").removesuffix(_FOR_BACKWARD)
    return choice(name, "an eltwise algorithm", ACTIVATIONS)


def number(text: str, argument: str) -> str:
    try:
        value = float(text)
    except ValueError:
        raise InvalidArgument(f"{argument} is {shown(text)}: it must be a number.") from None
    return repr(value).replace("e+", "e").removesuffix(".0")  # A plus would end a post-op.


def _entries(text: str) -> list[list[str]]:
    return [entry.split(":") for entry in re.split(r"\+(?!\d)", text) if entry]  # Not in 1e+10.


def _quantization(text: str, value: str, usual_type: str) -> str:
    """From "tensor:mask[:type][:groups][:mode]". Old releases have a value in the type's place."""
    found = []
    for tensor, mask, *rest in (
        entry + [""] * (len(entry) < 2) for entry in _entries(text.lower())
    ):
        policy = str(whole_number(mask, f"the mask of {shown(tensor)}") or "common")
        dtype, groups = usual_type, ""
        for part in rest:
            if part in _POLICIES:
                policy = _POLICIES[part]
            elif part[:1].isalpha():
                dtype = element_type(part)
            elif "x" in part:
                groups = sizes(part, f"the groups of {shown(tensor)}")
        parts = [{"src0": "src", "wei0": "wei"}.get(tensor, tensor), policy]
        parts += [value] if policy in ("common", "host_scalar") else []
        parts += [dtype] if groups or dtype != usual_type else []
        found.append(":".join([*parts, groups] if groups else parts))
    return "+".join(found)


def _output_scale(text: str, problem: Problem) -> str:
    """Before 3.0 one scale multiplied the result. Its successor belongs to an input."""
    mask = whole_number(text.partition(":")[0], "the mask of oscale")
    if problem.kind in ("inner_product", "convolution", "deconvolution"):
        mask >>= 1  # The result's second axis is the weights' first, or with groups the first two.
        mask *= 3 if re.search(r"g\d", problem.sizes) else 1
    return _quantization(f"{'wei' if problem.optional('wei') else 'src'}:{mask}", SCALE, "f32")


def _binary(algorithm: str, arguments: list[str]) -> list[str]:
    dtype, mask, tag, strides = [*arguments, "", "", "", ""][:4]
    parts = [element_type(dtype), str(whole_number(mask or "0", f"the mask of {algorithm}"))]
    parts += [tag] if tag and (strides or tag != "any") else []
    parts += [sizes(strides, "a post-op's strides")] if strides else []
    return [algorithm, ".".join(parts)] if algorithm == "select" else [algorithm, *parts]


def _post_ops(text: str, problem: Problem, given: dict[str, str]) -> str:
    # Our sums take their scale and zero point as tensors, which are listed apart.
    scaled, shifted = (
        {entry[0] for entry in _entries(given.get(f"attr-post-op-{kind}", ""))}
        for kind in ("scales", "zero-points")
    )
    found = []
    for place, (name, *arguments) in enumerate(_entries(text)):
        name = choice(name.lower().removesuffix(_FOR_BACKWARD), "a post-op", _POST_OPS)
        family, _, algorithm = name.partition("_")
        has_scale, has_zero_point = f"post{place}" in scaled, f"post{place}" in shifted
        if family == "eltwise":
            parts = [algorithm, *(number(each, f"{algorithm}'s alpha") for each in arguments)]
        elif family == "binary":
            parts = _binary(algorithm, arguments)
            if has_scale or has_zero_point:
                problem.differs("a post-op's operand is not scaled or shifted")
        elif family == "sum":
            scale, zero_point = [*arguments, *["1", "0"][len(arguments) :]][:2]
            scale = SCALE if has_scale else number(scale, "sum's scale")
            zero_point = _ZERO_POINT if has_zero_point else number(zero_point, "sum's zero point")
            parts = [name, scale, zero_point, *map(element_type, arguments[2:3])]
            parts = [name] if parts[1:] == ["1", "0"] else parts
        elif family == "prelu":
            parts = [name, *(str(whole_number(each, "prelu's mask")) for each in arguments[:1])]
        elif family == "custom":
            raise Unsupported("a log does not hold the function of a custom post-op.")
        else:
            problem.differs("the depthwise post-op is a convolution of its own")
            parts = [name, *arguments]
        found.append(":".join(parts))
    return "+".join(found)


def _dropout(text: str, _: Problem) -> str:
    tag, _seed_type, has_offset, on_host = [*text.split(":"), "", "", ""][:4]
    offset = _DROPOUT_OFFSET if has_offset == "1" else "0"
    return f"{_DROPOUT}:{tag or 'any'}:{offset}:{'true' if on_host == '1' else 'false'}"


def _prescales(text: str, problem: Problem) -> str:
    problem.differs("the source's scale comes after the operation, as in oneDNN")
    return _quantization(re.sub(r":\d+x[\dx]+", "", text), SCALE, "f32")  # It has no groups there.


def _dynamic_zero_points(_: str, problem: Problem) -> str:
    problem.differs("only the result's scales are computed, and not its zero points")
    return ""


def _as_it_is(text: str, _: Problem) -> str:
    return text.lower()


_Translation = Callable[[str, Problem], str]
_OPTIONS: dict[str, tuple[str, _Translation]] = {
    "attr-scales": ("scales", lambda text, _: _quantization(text, SCALE, "f32")),
    "attr-oscale": ("scales", _output_scale),
    "attr-prescales": ("scales", _prescales),
    "attr-zero-points": ("zero-points", lambda text, _: _quantization(text, _ZERO_POINT, "s32")),
    "attr-dynamic-zero-points": ("zero-points", _dynamic_zero_points),
    "attr-precomputed-reductions": (
        "precomputed-reductions",
        lambda text, _: _quantization(text, _ZERO_POINT, ""),
    ),
    "attr-dropout": ("dropout", _dropout),
    "attr-scratchpad": ("scratchpad", _as_it_is),
    "attr-fpmath": ("fpmath", _as_it_is),
    "attr-acc-mode": ("acc-mode", _as_it_is),
    "attr-acc": ("acc-mode", _as_it_is),
    "attr-rounding-mode": ("rounding-mode", _as_it_is),
    "attr-deterministic": ("deterministic", lambda text, _: "false" if text == "0" else "true"),
}
_OF_POST_OPS = ("attr-post-ops", "attr-post-op-scales", "attr-post-op-zero-points")


def _by_name(text: str) -> dict[str, str]:
    if ";" in text:  # As in "oscale:2;post_ops:'sum;eltwise_relu;';".
        text = re.sub("'([^']*)(?:'|$)", lambda quoted: quoted[1].replace(";", "+"), text)
    given = {}
    for attribute in text.replace(";", " ").split():
        name, _, value = word(attribute, "an attribute").partition(":")
        name = choice(_BEFORE_2_3.get(name, name), "an attribute", [*_OPTIONS, *_OF_POST_OPS])
        given[name] = value
    return given


def attribute_options(problem: Problem) -> list[str]:
    given, values = _by_name(problem.attributes), dict[str, list[str]]()
    for name, text in given.items():
        if name in _OPTIONS:
            option, translate = _OPTIONS[name]
            values.setdefault(option, []).append(translate(text, problem))
    values["post-ops"] = [_post_ops(given.get("attr-post-ops", ""), problem, given)]
    joined = {option: "+".join(filter(None, parts)) for option, parts in values.items()}
    return [f"--attr-{option}={value}" for option, value in joined.items() if value]
