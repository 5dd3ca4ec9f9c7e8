"""What `--conv` and `--deconv` share, which is all but the way that a window faces."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import primforge as pf
from primforge.bench.cases import Case, Operand
from primforge.bench.drivers import products
from primforge.bench.filters import Filters
from primforge.bench.problems import Problem
from primforge.bench.reference import Expected
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax import named_sizes, options, values
from primforge.bench.syntax.named_sizes import Entries, Window
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Descriptor

_SPELLINGS = {
    f"{kind}_{long}": short
    for kind in ("convolution", "deconvolution")
    for long, short in (
        ("direct", "direct"),
        ("auto", "auto"),
        ("wino", "wino"),
        ("winograd", "wino"),
    )
}
_MOST_COUNTED_TAPS = 1 << 16

OPTIONS = (
    options.direction("FWD_B"),
    options.dtypes("dt"),
    options.CONFIGURATION,
    options.BIAS_TYPE,
    options.tag("stag", "any"),
    options.tag("wtag", "any"),
    options.tag("dtag", "any"),
    options.STRIDES,
    Option("alg", values.one_of("the algorithm", ("direct", "wino", "auto"), _SPELLINGS), "direct"),
    options.MINIBATCH,
)
CSV_FIELDS = "dir sdt bia_dt stag wtag dtag alg"


def describe(entries: Entries, *, is_transposed: bool) -> Descriptor:
    """The shapes are those of the source and the result. Without `g`, it is -1."""
    axes, is_grouped = named_sizes.windows(entries, is_transposed=is_transposed), entries["g"] >= 0
    groups, inputs, outputs = abs(entries["g"]), entries["ic"], entries["oc"]
    if not groups or inputs % groups or outputs % groups:
        raise pf.InvalidArgument(f"g is {groups}: it must divide ic and oc.")
    source = (entries["mb"], inputs, *(each.source for each in axes))
    result = (entries["mb"], outputs, *(each.result for each in axes))
    weights = (groups, outputs // groups, inputs // groups, *(each.kernel for each in axes))
    filters = Filters(weights[not is_grouped :], is_grouped, is_transposed)
    return Descriptor((source, result), "", {"axes": axes, "groups": groups, "filters": filters})


def reader(*, is_transposed: bool) -> Callable[[str], Descriptor]:
    return named_sizes.reader(
        "mb2ic16ih9oc32kh3ph1",
        functools.partial(describe, is_transposed=is_transposed),
        needed=("ic", "oc"),
        optional={"g": -1},
        per_axis="ioksdp",
    )


def _overlaps(axis: Window, is_transposed: bool) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that meets more than padding, what it reads, and the results that it adds to."""
    windows, covered = (axis.source, axis.result) if is_transposed else (axis.result, axis.source)
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.padding[0]
        first = max(0, -(shift // axis.stride))
        end = min(windows, (covered - 1 - shift) // axis.stride + 1)
        if first < end:
            dense = slice(first, end)
            spaced = slice(
                first * axis.stride + shift, (end - 1) * axis.stride + shift + 1, axis.stride
            )
            yield (tap, dense, spaced) if is_transposed else (tap, spaced, dense)


def _products(axis: Window, is_transposed: bool) -> int:
    """Along one axis. Like benchdnn, it leaves out those with padding."""
    if axis.kernel > _MOST_COUNTED_TAPS:  # A problem of any size must be refused quickly.
        return axis.kernel * (axis.source if is_transposed else axis.result)
    return sum(len(range(axis.result)[written]) for *_, written in _overlaps(axis, is_transposed))


def _convolve(
    axes: Sequence[Window], groups: int, is_transposed: bool, src: Array, weights: Array
) -> Array:
    """A matrix product for each tap. The images are (G, N, spatial, C / G) meanwhile."""
    batch, inputs = len(src), src.shape[1] // groups
    images = products.single(src).reshape(batch, groups, inputs, *src.shape[2:])
    images = np.ascontiguousarray(np.moveaxis(images, (1, 2), (0, -1)))
    matrices = products.single(weights).reshape(groups, len(weights) // groups, *weights.shape[1:])
    matrices = matrices if is_transposed else matrices.swapaxes(1, 2)
    sizes, outputs = [each.result for each in axes], matrices.shape[2]
    total = np.zeros((groups, batch, *sizes, outputs), np.float32)
    for overlap in itertools.product(*[_overlaps(each, is_transposed) for each in axes]):
        tap, read, written = zip(*overlap, strict=True)
        part = images[:, :, *read]
        rows = part.reshape(groups, math.prod(part.shape[1:-1]), inputs)
        matrix = np.ascontiguousarray(matrices[..., *tap])
        product = rows * matrix if inputs == 1 else rows @ matrix  # BLAS is slow at a depth of 1.
        total[:, :, *written] += product.reshape(*part.shape[:-1], outputs)
    return np.moveaxis(total, (0, -1), (1, 2)).reshape(batch, groups * outputs, *sizes)


def case_of(
    problem: Problem,
    primitive: Callable[..., Any],
    reference: Callable[..., Expected],
    *,
    is_exact: bool = True,
    **parameters: object,
) -> Case:
    """`is_exact` says that the algorithm only multiplies and adds what it is given."""
    axes, groups, filters = (
        problem.descriptor.parameters[key] for key in ("axes", "groups", "filters")
    )
    source, result = problem.shape, problem.result_shape
    types, strides = products.types(problem), problem.strides(3)
    weights = Operand(
        filters.our_shape(filters.shape),
        types[1],
        "any" if strides[1] else filters.our_tag(problem["wtag"]),
        filters.our_strides(strides[1]),
    )
    src = Operand(source, types[0], problem["stag"], strides[0])
    case = Case(
        primitive,
        reference,
        {"src": src, "weights": weights, **products.bias(problem, result[1])},
        Operand(result, types[2], problem["dtag"], strides[2]),
        {**named_sizes.window_parameters(axes), "groups": groups, **parameters},
        masks={("weights", "per_oc"): 3 if filters.is_grouped else 1},
        filters=filters,
    )
    channels, taps = source[1] // groups, math.prod(each.kernel for each in axes)
    convolve = functools.partial(_convolve, axes, groups, filters.is_transposed)
    case = products.finished(problem, case, channels * taps, convolve if is_exact else None)
    pairs = math.prod(_products(each, filters.is_transposed) for each in axes)
    return replace(case, operations=2 * math.prod(result[:2]) * channels * pairs)
