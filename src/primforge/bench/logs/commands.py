"""From a logged problem to benchdnn's words: a function for each kind, and a row of `KINDS`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from primforge.bench.logs import vision
from primforge.bench.logs.attention import attention
from primforge.bench.logs.attributes import SCALE, activation, number
from primforge.bench.logs.options import (
    DIRECTIONS,
    algorithm_of,
    data_options,
    direction,
    ending,
    extents,
    in_and_out,
    layout_options,
    note_gradients,
    shapes_of,
    sides_of,
    tensor_options,
    type_option,
)
from primforge.bench.logs.problems import (
    Problem,
    Tensor,
    choice,
    parse_problem,
    whole_number,
)
from primforge.bench.logs.recurrent import rnn
from primforge.bench.syntax.commands import Reader
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown
from primforge.maths.arithmetic import BINARY_ALGORITHMS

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


def _reorder(problem: Problem) -> list[str]:
    source, result = in_and_out(problem)
    if "any" in (source.tag, result.tag) or source.encoding or result.encoding:
        raise Unsupported("a reorder to or from a sparse or opaque format cannot be run yet.")
    words = ["--reorder", *tensor_options(problem)]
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
    return [*words, *ending(problem, shapes_of(problem, 1, 1))]


def _encodings(problem: Problem, sides: Sequence[Tensor], shapes: Sequence[str]) -> list[str]:
    if not any(each.encoding for each in sides):
        return []
    problem.differs("the sparse matrix's entries lie at random")
    encodings = [each.encoding for each in sides]
    if "nnz" in problem.auxiliary:
        entries = whole_number(problem.auxiliary["nnz"], "nnz")
        for place, shape in enumerate(shapes):
            sparsity = max(0, 1 - entries / max(1, entries, math.prod(extents(shape))))
            encodings[place] += f"+{sparsity:.9f}".rstrip("0").rstrip(".") * bool(encodings[place])
    return [f"--encoding={':'.join(encodings)}"]


def _matmul(problem: Problem) -> list[str]:
    if early := re.fullmatch(r"(?:b(\d+))?m(\d+)n(\d+)k(\d+)", problem.sizes):  # Before 2.0.
        batch, (m, n, k) = f"{early[1]}x" if early[1] else "", early.groups()[1:]
        problem.sizes = f"{batch}{m}x{k}:{batch}{k}x{n}"
    source, weights, result = sides = sides_of(problem)
    shapes, words = shapes_of(problem, 2, 2), ["--matmul", type_option("dt", *sides)]
    words[1:1] = [direction(problem)] * problem.is_backward
    if (source.encoding or weights.encoding) and shapes[0].count("x") > 1:
        return _batch_of_sparse_products(problem, *map(extents, shapes))
    words += layout_options(problem, stag=[source], wtag=[weights], dtag=[result])
    if bias := problem.optional("bia"):
        mask = 1 << shapes[0].count("x") if bias.mask is None else bias.mask
        words += [type_option("bia-dt", bias), f"--bia_mask={mask}"]
    if masks := problem.auxiliary.get("runtime_dims_masks"):
        words.append(f"--runtime_dims_masks={masks}")
    return [*words, *_encodings(problem, sides, shapes), *ending(problem, shapes)]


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
    source, weights, result = sides = sides_of(problem)
    if source.encoding or weights.encoding:
        return _sparse_inner_product(problem)
    if re.fullmatch(r"\d+(x\d+){5,}oc\d+", problem.sizes):
        raise Unsupported("benchdnn cannot describe an inner product of more than five axes.")
    if not re.fullmatch(r"mb\d+_?ic\d+(_?i[dhw]\d+){0,3}_?oc\d+", problem.sizes, re.ASCII):
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: they must be like mb2ic16oc8."
        )
    words = ["--ip", direction(problem), type_option("dt", *sides)]
    words += layout_options(problem, stag=[source], wtag=[weights], dtag=[result])
    if bias := problem.optional("bia"):
        words.append(type_option("bia-dt", bias))
        if bias.mask is not None:
            problem.differs("the bias has one value for each output")
    return [*words, *ending(problem, [problem.sizes])]


def _reduction(problem: Problem) -> list[str]:
    algorithm = algorithm_of(problem, _REDUCTIONS)
    words = ["--reduction", f"--alg={algorithm}"]
    if algorithm.startswith("norm"):
        words += [f"--{name}={number(problem.setting(name), name)}" for name in ("p", "eps")]
    return [*words, *tensor_options(problem), *ending(problem, shapes_of(problem, 2, 2))]


def _eltwise(problem: Problem) -> list[str]:
    algorithm = activation(problem.setting("alg"))
    if problem.is_backward and "_use_dst" in problem.setting("alg").lower():
        algorithm += "_dst"
    alpha, beta = (number(problem.auxiliary.get(name, "0"), name) for name in ("alpha", "beta"))
    words = ["--eltwise", direction(problem), f"--alg={algorithm}", f"--alpha={alpha}"]
    words += [f"--beta={beta}", *data_options(problem)]
    return [*words, *ending(problem, shapes_of(problem, 1, 1))]


def _sources(problem: Problem) -> list[Tensor]:
    return [each for each in problem.tensors if each.name == "src"]


def _binary(problem: Problem) -> list[str]:
    algorithm, shapes = algorithm_of(problem, list(BINARY_ALGORITHMS)), shapes_of(problem, 2)
    sources = _sources(problem)
    # benchdnn makes the condition of a select by itself, in the shape and layout of the first.
    is_usual = shapes[2:] == shapes[:1] and sources[2:] == [
        each._replace(dtype="s8") for each in sources[:1]
    ]
    count = 3 if algorithm == "select" and not is_usual else 2
    words = ["--binary", f"--alg={algorithm}", *tensor_options(problem, sources[:count])]
    return [*words, *ending(problem, shapes[:count])]


def _softmax(problem: Problem) -> list[str]:
    name = problem.auxiliary.get("alg", problem.kind)
    algorithm = _SOFTMAX[choice(name, "a softmax algorithm", _SOFTMAX)]
    axis = whole_number(problem.setting("axis"), "axis")
    words = ["--softmax", direction(problem), f"--alg={algorithm}", f"--axis={axis}"]
    return [*words, *tensor_options(problem), *ending(problem, shapes_of(problem, 1, 1))]


def _layer_norm(problem: Problem) -> list[str]:
    tensors = in_and_out(problem)
    # Before 3.0, S was a scale and a shift in one tensor.
    flags = problem.auxiliary.get("flags", "").upper().replace("S", "CH")
    words = ["--lnorm", direction(problem), type_option("dt", *tensors)]
    words += layout_options(problem, tag=tensors)
    if statistics := problem.optional("stats"):
        words.append(f"--stat_tag={statistics.tag}")
    if affine := [each for each in problem.tensors if each.name in ("scale", "shift")]:
        words.append(type_option("ss_dt", affine[0]))
        if any(each.mask is not None or each.dtype != affine[0].dtype for each in affine):
            problem.differs("scale and shift have one type, and one value for each channel")
    words += [f"--flags={flags}"] if flags else []
    return [*words, *ending(problem, shapes_of(problem, 1, 1))]


def _concat(problem: Problem) -> list[str]:
    sources, axis = _sources(problem), whole_number(problem.setting("axis"), "axis")
    types, *rest = tensor_options(problem, sources)
    if len({each.dtype for each in sources}) == 1:  # benchdnn takes no more than one.
        types = type_option("sdt", sources[0])
    return ["--concat", f"--axis={axis}", types, *rest, *ending(problem, shapes_of(problem, 1))]


def _sum(problem: Problem) -> list[str]:
    words = ["--sum", *tensor_options(problem, _sources(problem))]
    words += [f"--scales={SCALE}"] if "scales" in problem.auxiliary else []
    return [*words, *ending(problem, shapes_of(problem, 1, 1))]


KINDS: dict[str, Callable[[Problem], list[str]] | None] = {
    "batch_normalization": vision.batch_norm,
    "binary": _binary,
    "concat": _concat,
    "convolution": vision.convolution,
    "deconvolution": vision.convolution,
    "eltwise": _eltwise,
    "gemm_api": _gemm,
    "group_normalization": vision.group_norm,
    "inner_product": _inner_product,
    "layer_normalization": _layer_norm,
    "logsoftmax": _softmax,
    "lrn": vision.lrn,
    "matmul": _matmul,
    "pooling": vision.pooling,
    "prelu": vision.prelu,
    "reduction": _reduction,
    "reorder": _reorder,
    "resampling": vision.resampling,
    "rnn": rnn,
    "sdpa": attention,
    "shuffle": vision.shuffle,
    "softmax": _softmax,
    "sum": _sum,
    "gated_mlp": None,
    "gemm": None,
    "zero_pad": None,
}
"""By their names in a log. None is a kind that is spelt right, and has no driver yet."""


def command_of(fields: tuple[str, ...]) -> Command:
    """`fields` are those of an `Execution` of a primitive."""
    kind = choice(fields[1].lower().removesuffix("_v2"), "the primitive", KINDS)
    if (translate := KINDS[kind]) is None:
        raise Unsupported(f"{kind} cannot be run yet.")
    choice(fields[3], "the propagation kind", DIRECTIONS)
    problem = parse_problem(kind, fields)
    note_gradients(problem)
    words = tuple(translate(problem))
    list(Reader().families(words))  # One bad word would spoil a whole batch file.
    return Command(words, tuple(problem.differences))
