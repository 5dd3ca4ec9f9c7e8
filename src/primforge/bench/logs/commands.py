"""From a logged problem to benchdnn's words: a function for each kind, and a row of `KINDS`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from primforge.bench.logs.attributes import SCALE, activation, attribute_options, number
from primforge.bench.logs.problems import (
    Problem,
    Tensor,
    choice,
    parse_problem,
    sizes,
    whole_number,
)
from primforge.bench.syntax.commands import Reader
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown
from primforge.maths.arithmetic import BINARY_ALGORITHMS

_DIRECTIONS = {"forward_training": "FWD_D", "forward_inference": "FWD_I", "undef": "FWD_I"}
_BACKWARD = ("backward", "backward_data", "backward_weights", "backward_bias")
_REDUCTIONS = [
    *("max", "min", "sum", "mul", "mean"),
    *(f"norm_lp_{power}{floor}" for power in ("", "power_p_") for floor in ("max", "sum")),
]
_SOFTMAX = {
    "softmax": "SOFTMAX",
    "softmax_accurate": "SOFTMAX",
    "softmax_accurate_inf_as_zero": "SOFTMAX_INF_AS_ZERO",
    "softmax_log": "LOGSOFTMAX",
    "logsoftmax": "LOGSOFTMAX",
}
_COMPENSATIONS = {"s8m": "s8s8_comp", "zpm": "zp_comp"}


class Command(NamedTuple):
    words: tuple[str, ...]
    differences: tuple[str, ...]
    """How its work differs from what was logged, where benchdnn's syntax cannot say that."""


def _shapes(problem: Problem, least: int, most: int | None = None) -> list[str]:
    shapes = [sizes(each, "a shape") for each in problem.sizes.split(":")]
    if "-" in problem.sizes:  # On a command line it would be an option.
        raise InvalidArgument(f"the sizes are {shown(problem.sizes)}: none can be below 0.")
    if len(shapes) < least:
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: {problem.kind} needs {least} shapes."
        )
    return shapes[:most]


def _extents(shape: str) -> list[int]:
    return [int(each) for each in shape.split("x")]


def _direction(problem: Problem) -> str:
    return f"--dir={_DIRECTIONS[problem.propagation]}"


def _algorithm(problem: Problem, known: Sequence[str]) -> str:
    name = problem.setting("alg").lower().removeprefix(f"{problem.kind}_")
    return choice(name, f"a {problem.kind} algorithm", known)


def _types(option: str, *tensors: Tensor) -> str:
    return f"--{option}={':'.join(each.dtype for each in tensors)}"


def _layouts(problem: Problem, **groups: Sequence[Tensor]) -> list[str]:
    """Each keyword is the option for its tensors' tags. Strides take the place of a tag."""
    words, strides = [], []
    for option, tensors in groups.items():
        tags = []
        for tensor in tensors:
            is_plain = tensor.tag.islower()
            if tensor.strides and not is_plain:
                problem.differs("a blocked tensor has no gaps")
            strides.append(tensor.strides if is_plain else "")
            tags.append("" if strides[-1] else tensor.tag)
        if any(tags):
            words.append(f"--{option}={':'.join(tag or 'any' for tag in tags)}")
    return [*words, f"--strides={':'.join(strides)}"] if any(strides) else words


def _in_and_out(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.tensor("src", "data"), problem.tensor("dst", "data")


def _tensors(problem: Problem, sources: Sequence[Tensor] = ()) -> list[str]:
    """For the drivers that describe their sources and their result apart."""
    source, result = _in_and_out(problem)
    sources = sources or [source]
    types = [_types("sdt", *sources), _types("ddt", result)]
    return [*types, *_layouts(problem, stag=sources, dtag=[result])]


def _ending(problem: Problem, shapes: Sequence[str]) -> list[str]:
    return [*attribute_options(problem), ":".join(shapes)]


def _reorder(problem: Problem) -> list[str]:
    source, result = _in_and_out(problem)
    if "any" in (source.tag, result.tag) or source.encoding or result.encoding:
        raise Unsupported("a reorder to or from a sparse or opaque format cannot be run yet.")
    words = ["--reorder", *_tensors(problem)]
    flags = [
        f"{_COMPENSATIONS[extra[:3]]}:{whole_number(extra[3:], 'the mask of a compensation')}"
        for extra in result.extras
        if extra[:3] in _COMPENSATIONS
    ]
    if flags:
        words.append(f"--oflag={'+'.join(flags)}")
        problem.differs("we compute no compensation, which only oneDNN's kernels need")
    if problem.engine in ("cpu2gpu", "gpu2cpu"):
        words.append(f"--cross-engine={problem.engine}")
    if mask := problem.auxiliary.get("runtime-dim-mask"):
        words.append(f"--runtime-dim-mask={whole_number(mask, 'runtime-dim-mask')}")
    return [*words, *_ending(problem, _shapes(problem, 1, 1))]


def _sides(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    source, weights, result = map(problem.tensor, ("src", "wei", "dst"))
    # Weights with sums behind them are in a format that their library made for itself.
    return source, weights._replace(tag="any", strides="") if weights.extras else weights, result


def _encodings(problem: Problem, sides: Sequence[Tensor], shapes: Sequence[str]) -> list[str]:
    if not any(each.encoding for each in sides):
        return []
    problem.differs("the sparse matrix's entries lie at random")
    encodings = [each.encoding for each in sides]
    if "nnz" in problem.auxiliary:
        entries = whole_number(problem.auxiliary["nnz"], "nnz")
        for place, shape in enumerate(shapes):
            sparsity = max(0, 1 - entries / max(1, entries, math.prod(_extents(shape))))
            encodings[place] += f"+{sparsity:.9f}".rstrip("0").rstrip(".") * bool(encodings[place])
    return [f"--encoding={':'.join(encodings)}"]


def _matmul(problem: Problem) -> list[str]:
    if early := re.fullmatch(r"(?:b(\d+))?m(\d+)n(\d+)k(\d+)", problem.sizes):  # Before 2.0.
        batch, (m, n, k) = f"{early[1]}x" if early[1] else "", early.groups()[1:]
        problem.sizes = f"{batch}{m}x{k}:{batch}{k}x{n}"
    source, weights, result = sides = _sides(problem)
    shapes, words = _shapes(problem, 2, 2), ["--matmul", _types("dt", *sides)]
    if (source.encoding or weights.encoding) and shapes[0].count("x") > 1:
        return _batch_of_sparse_products(problem, *map(_extents, shapes))
    words += _layouts(problem, stag=[source], wtag=[weights], dtag=[result])
    if bias := problem.optional("bia"):
        mask = 1 << shapes[0].count("x") if bias.mask is None else bias.mask
        words += [_types("bia-dt", bias), f"--bia_mask={mask}"]
    if masks := problem.auxiliary.get("runtime_dims_masks"):
        words.append(f"--runtime_dims_masks={masks}")
    return [*words, *_encodings(problem, sides, shapes), *_ending(problem, shapes)]


def _batch_of_sparse_products(problem: Problem, source: list[int], weights: list[int]) -> list[str]:
    """In benchdnn they have two axes, so the batch joins the dense side's rows or columns."""
    if len(source) != len(weights) or re.search(r"\w:[1-9]\d*:|binary|prelu", problem.attributes):
        raise Unsupported("benchdnn cannot describe a batch of sparse products with such operands.")
    problem.differs("the batch is one row-major matrix")
    problem.tensors = [
        each._replace(tag=each.tag and "ab", strides="", mask=None) for each in problem.tensors
    ]
    rows, columns = math.prod(source[:-1]), math.prod(weights[:-2]) * weights[-1]
    problem.sizes = f"{rows}x{source[-1]}:{source[-1]}x{columns}"
    return _matmul(problem)


def _gemm(problem: Problem) -> list[str]:
    """The BLAS functions give their leading dimensions, if not the least, among the attributes."""
    lines = dict(re.findall(r"\bld([ab]):(\d{1,19})\b", problem.attributes))
    problem.attributes = re.sub(r"\bld[ab]:\d+", "", problem.attributes).replace(":common:", ":0:")
    for place, (side, tensor) in enumerate(zip("ab", problem.tensors, strict=False)):
        if side in lines:
            strides = f"{lines[side]}x1" if tensor.tag == "ab" else f"1x{lines[side]}"
            problem.tensors[place] = tensor._replace(strides=strides)
    return _matmul(problem)


def _sparse_inner_product(problem: Problem) -> list[str]:
    """Only benchdnn's matmul takes a sparse side, so the weights are transposed."""
    found = re.fullmatch(r"mb(\d+)ic(\d+)oc(\d+)", problem.sizes)
    if not found:
        raise InvalidArgument(f"the sizes are {shown(problem.sizes)}: a sparse side has two axes.")
    weights = problem.tensor("wei")
    problem.tensors[problem.tensors.index(weights)] = weights._replace(
        tag={"ab": "ba", "ba": "ab", "": ""}.get(weights.tag, "any"),
        strides="x".join(reversed(weights.strides.split("x"))),
    )
    problem.attributes = re.sub(
        r"\bwei:([12])\b", lambda mask: f"wei:{3 - int(mask[1])}", problem.attributes
    )
    problem.attributes = re.sub(r"\b(wei:\d+:\w+):(\d+)x(\d+)", r"\1:\3x\2", problem.attributes)
    problem.sizes = "{0}x{1}:{1}x{2}".format(*found.groups())
    return _matmul(problem)


def _inner_product(problem: Problem) -> list[str]:
    source, weights, result = sides = _sides(problem)
    if source.encoding or weights.encoding:
        return _sparse_inner_product(problem)
    if re.fullmatch(r"\d+(x\d+){5,}oc\d+", problem.sizes):
        raise Unsupported("benchdnn cannot describe an inner product of more than five axes.")
    if not re.fullmatch(r"mb\d+_?ic\d+(_?i[dhw]\d+){0,3}_?oc\d+", problem.sizes, re.ASCII):
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: they must be like mb2ic16oc8."
        )
    words = ["--ip", _direction(problem), _types("dt", *sides)]
    words += _layouts(problem, stag=[source], wtag=[weights], dtag=[result])
    if bias := problem.optional("bia"):
        words.append(_types("bia-dt", bias))
        if bias.mask is not None:
            problem.differs("the bias has one value for each output")
    return [*words, *_ending(problem, [problem.sizes])]


def _reduction(problem: Problem) -> list[str]:
    algorithm = _algorithm(problem, _REDUCTIONS)
    words = ["--reduction", f"--alg={algorithm}"]
    if algorithm.startswith("norm"):
        words += [f"--{name}={number(problem.setting(name), name)}" for name in ("p", "eps")]
    return [*words, *_tensors(problem), *_ending(problem, _shapes(problem, 2, 2))]


def _eltwise(problem: Problem) -> list[str]:
    algorithm, (source, result) = activation(problem.setting("alg")), _in_and_out(problem)
    alpha, beta = (number(problem.auxiliary.get(name, "0"), name) for name in ("alpha", "beta"))
    # Only our own logs have a result that is unlike the source.
    types = _types("dt", *([source] if source.dtype == result.dtype else [source, result]))
    is_alike = source.tag == result.tag and not source.strides and not result.strides
    words = ["--eltwise", _direction(problem), f"--alg={algorithm}", f"--alpha={alpha}"]
    words += [f"--beta={beta}", types]
    words += _layouts(problem, tag=[source] if is_alike else [source, result])
    return [*words, *_ending(problem, _shapes(problem, 1, 1))]


def _sources(problem: Problem) -> list[Tensor]:
    return [each for each in problem.tensors if each.name == "src"]


def _binary(problem: Problem) -> list[str]:
    algorithm, shapes = _algorithm(problem, list(BINARY_ALGORITHMS)), _shapes(problem, 2)
    sources = _sources(problem)
    # benchdnn makes the condition of a select by itself, in the shape and layout of the first.
    is_usual = shapes[2:] == shapes[:1] and sources[2:] == [
        each._replace(dtype="s8") for each in sources[:1]
    ]
    count = 3 if algorithm == "select" and not is_usual else 2
    words = ["--binary", f"--alg={algorithm}", *_tensors(problem, sources[:count])]
    return [*words, *_ending(problem, shapes[:count])]


def _softmax(problem: Problem) -> list[str]:
    name = problem.auxiliary.get("alg", problem.kind)
    algorithm = _SOFTMAX[choice(name, "a softmax algorithm", _SOFTMAX)]
    axis = whole_number(problem.setting("axis"), "axis")
    words = ["--softmax", _direction(problem), f"--alg={algorithm}", f"--axis={axis}"]
    return [*words, *_tensors(problem), *_ending(problem, _shapes(problem, 1, 1))]


def _layer_norm(problem: Problem) -> list[str]:
    tensors = _in_and_out(problem)
    # Before 3.0, S was a scale and a shift in one tensor.
    flags = problem.auxiliary.get("flags", "").upper().replace("S", "CH")
    words = ["--lnorm", _direction(problem), _types("dt", *tensors)]
    words += _layouts(problem, tag=tensors)
    if statistics := problem.optional("stats"):
        words.append(f"--stat_tag={statistics.tag}")
    if affine := [each for each in problem.tensors if each.name in ("scale", "shift")]:
        words.append(_types("ss_dt", affine[0]))
        if any(each.mask is not None or each.dtype != affine[0].dtype for each in affine):
            problem.differs("scale and shift have one type, and one value for each channel")
    words += [f"--flags={flags}"] if flags else []
    return [*words, *_ending(problem, _shapes(problem, 1, 1))]


def _concat(problem: Problem) -> list[str]:
    sources, axis = _sources(problem), whole_number(problem.setting("axis"), "axis")
    types, *rest = _tensors(problem, sources)
    if len({each.dtype for each in sources}) == 1:  # benchdnn takes no more than one.
        types = _types("sdt", sources[0])
    return ["--concat", f"--axis={axis}", types, *rest, *_ending(problem, _shapes(problem, 1))]


def _sum(problem: Problem) -> list[str]:
    words = ["--sum", *_tensors(problem, _sources(problem))]
    words += [f"--scales={SCALE}"] if "scales" in problem.auxiliary else []
    return [*words, *_ending(problem, _shapes(problem, 1, 1))]


KINDS: dict[str, Callable[[Problem], list[str]] | None] = {
    "binary": _binary,
    "concat": _concat,
    "eltwise": _eltwise,
    "gemm_api": _gemm,
    "inner_product": _inner_product,
    "layer_normalization": _layer_norm,
    "logsoftmax": _softmax,
    "matmul": _matmul,
    "reduction": _reduction,
    "reorder": _reorder,
    "softmax": _softmax,
    "sum": _sum,
    "batch_normalization": None,
    "convolution": None,
    "deconvolution": None,
    "gated_mlp": None,
    "gemm": None,
    "group_normalization": None,
    "lrn": None,
    "pooling": None,
    "prelu": None,
    "resampling": None,
    "rnn": None,
    "sdpa": None,
    "shuffle": None,
    "zero_pad": None,
}
"""By their names in a log. None is a kind that is spelt right, and has no driver yet."""


def command_of(fields: tuple[str, ...]) -> Command:
    """`fields` are those of an `Execution` of a primitive."""
    kind = choice(fields[1].lower().removesuffix("_v2"), "the primitive", KINDS)
    if (translate := KINDS[kind]) is None:
        raise Unsupported(f"{kind} cannot be run yet.")
    if choice(fields[3], "the propagation kind", [*_DIRECTIONS, *_BACKWARD]) in _BACKWARD:
        raise Unsupported(f"the backward pass of {kind} cannot be run yet.")
    problem = parse_problem(kind, fields)
    words = tuple(translate(problem))
    list(Reader().families(words))  # One bad word would spoil a whole batch file.
    return Command(words, tuple(problem.differences))
