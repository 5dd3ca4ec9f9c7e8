"""The logged problems of vision models as benchdnn's words. Their sizes are written alike."""

from __future__ import annotations

import re

from primforge.bench.drivers import DRIVERS
from primforge.bench.logs.options import (
    algorithm_of,
    data_options,
    direction,
    ending,
    in_and_out,
    layout_options,
    shapes_of,
    sides_of,
    type_option,
)
from primforge.bench.logs.problems import Problem, whole_number
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown

_POOLINGS = {"max": "max", "avg_exclude_padding": "avg_np", "avg_include_padding": "avg_p"}
_LRNS = {"across_channels": "ACROSS", "within_channel": "WITHIN"}


def _named_sizes(problem: Problem) -> list[str]:
    """The attributes, and then the descriptor."""
    if re.match(r"(g\d+)?\d+x", problem.sizes):
        raise Unsupported(f"benchdnn cannot describe a {problem.kind} of more than five axes.")
    if not re.fullmatch(r"(g\d+)?mb\d[\w.+-]*", problem.sizes, re.ASCII):
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: they must begin like mb2ic16."
        )
    if re.search(r"[io][dhw]0", problem.sizes):  # It would take that for a size left out.
        raise Unsupported(f"benchdnn cannot describe a {problem.kind} of an empty image.")
    return ending(problem, [problem.sizes])


def convolution(problem: Problem) -> list[str]:
    """A deconvolution too."""
    driver, (source, weights, result) = problem.kind.removesuffix("olution"), sides_of(problem)
    algorithm = algorithm_of(problem, ("direct", "winograd", "auto")).removesuffix("grad")
    # With a depthwise post-op, `--dt` ends with the type between the two convolutions.
    if between := problem.optional("src_fused"):
        result = between._replace(strides="")
    words = [f"--{driver}", direction(problem), f"--alg={algorithm}"]
    words.append(type_option("dt", source, weights, result))
    words += layout_options(problem, stag=[source], wtag=[weights], dtag=[result])
    if bias := problem.optional("bia"):
        words.append(type_option("bia-dt", bias))
        if bias.mask is not None:
            problem.differs("the bias has one value for each output")
    words += _named_sizes(problem)
    filters = DRIVERS[driver].read(problem.sizes).parameters["filters"]
    if not weights.strides and not filters.keeps(weights.tag):
        problem.differs("the weights' groups lie beside their channels")
    return words


def pooling(problem: Problem) -> list[str]:
    algorithm = _POOLINGS[algorithm_of(problem, list(_POOLINGS))]
    words = ["--pool", direction(problem), f"--alg={algorithm}", *data_options(problem)]
    return [*words, *_named_sizes(problem)]


def resampling(problem: Problem) -> list[str]:
    algorithm, (source, result) = algorithm_of(problem, ("nearest", "linear")), in_and_out(problem)
    if "coordinates" in problem.auxiliary:
        problem.differs("the coordinates are half_pixel")
    _, *layouts = data_options(problem)
    words = ["--resampling", direction(problem), f"--alg={algorithm}", type_option("sdt", source)]
    return [*words, type_option("ddt", result), *layouts, *_named_sizes(problem)]


def _flags(problem: Problem) -> list[str]:
    # Before 3.0, S was a scale and a shift in one tensor.
    flags = problem.auxiliary.get("flags", "").upper().replace("S", "CH")
    return [f"--flags={flags}"] if flags else []


def batch_norm(problem: Problem) -> list[str]:
    words = ["--bnorm", direction(problem), *data_options(problem), *_flags(problem)]
    return [*words, *_named_sizes(problem)]


def group_norm(problem: Problem) -> list[str]:
    tensors = in_and_out(problem)
    words = ["--gnorm", direction(problem), type_option("dt", *tensors)]
    return [*words, *layout_options(problem, tag=tensors), *_flags(problem), *_named_sizes(problem)]


def lrn(problem: Problem) -> list[str]:
    algorithm = _LRNS[algorithm_of(problem, list(_LRNS))]
    words = ["--lrn", direction(problem), f"--alg={algorithm}", *data_options(problem)]
    return [*words, *_named_sizes(problem)]


def prelu(problem: Problem) -> list[str]:
    (source, result), weights = in_and_out(problem), problem.tensor("wei")
    is_usual = source == result and not source.strides and not weights.strides
    tensors = [source, weights] if is_usual else [source, weights, result]
    words = ["--prelu", direction(problem), type_option("sdt", *tensors)]
    words += layout_options(problem, stag=tensors)
    return [*words, *ending(problem, shapes_of(problem, 2, 2))]


def shuffle(problem: Problem) -> list[str]:
    words = ["--shuffle", direction(problem), *data_options(problem)]
    words += [f"--{key}={whole_number(problem.setting(key), key)}" for key in ("group", "axis")]
    return [*words, *ending(problem, shapes_of(problem, 1, 1))]
