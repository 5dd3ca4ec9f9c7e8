"""The gradients of pooling, resampling and lrn.

Each element of the source gathers from the results that read it, so nothing is scattered.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping

from primforge.core.dtypes import S64
from primforge.ir.expr import Expr, constant, greater, lesser, multiply_add, sqrt, where
from primforge.ir.stage import Access
from primforge.maths.elementary import power_by
from primforge.ops import lrn, pooling, resampling
from primforge.ops.backward.operation import Backward, Wanted
from primforge.ops.indexing import Indexed
from primforge.ops.maxima import PooledAxis, find_maxima, workspace_type
from primforge.ops.neighbours import Neighbours, Tables, tabulate
from primforge.ops.resampling import Line, neighbours_of
from primforge.ops.steps import Steps


def _gather(
    label: str,
    steps: Steps,
    tables: Mapping[int, Tables],
    result: Access,
    workspace: Access | None = None,
) -> None:
    """The tables hold weights, or the numbers that `workspace` must have."""
    readers = Neighbours(steps, result.layout.shape, tables)
    builder, terms = readers.builder, []
    placing = list(tables), readers.paces, readers.view
    incoming = Indexed(builder, steps.tensors["diff_dst"], *placing)
    maxima = workspace and Indexed(builder, workspace, *placing)
    for indices, values in readers.each():
        gradient = builder.arithmetic.to_real(incoming.at(indices))
        if maxima:
            number = functools.reduce(operator.add, values)
            terms.append(where(maxima.at(indices).cast(number.dtype) == number, gradient, 0))
        else:
            # Zero times an infinity or a NaN would not be zero.
            weight = math.prod(values, start=constant(1, builder.real))
            terms.append(where(weight == 0, 0, gradient * weight))
    readers.total(label, result, terms)


def _windows_over(steps: Steps, algorithm: str, axis: PooledAxis, places: int) -> Tables:
    """For each element of the source, the windows that may hold it."""
    sliding = axis.sliding
    overlapping = min(-(-sliding.reach(axis.taps) // sliding.stride), places)
    builder = steps.builder((min(overlapping, axis.taps), axis.whole))
    stride, dilation, before, after = (builder.scalar(each, S64) for each in sliding)
    candidate, element = builder.position(0), builder.position(1)
    last = builder.scalar(places - 1, S64)
    if overlapping <= axis.taps:
        place = lesser(greater(element + before, 0) // stride, last) - candidate
        counts = place >= 0
    else:
        start = element + before - candidate * dilation
        place = greater(start, 0) // stride
        counts = (place * stride == start) & (place <= last)
    first, count = axis.elements(builder, place)
    step = (element - first) // dilation
    counts &= (first + step * dilation == element) & (step >= 0) & (step < count)
    if algorithm == "max":
        return tabulate(steps, builder, place, places, axis.number(builder, counts, step), 1)
    if algorithm == "avg_include_padding":
        room = builder.scalar(axis.whole, S64) + before + after - place * stride
        count = lesser((room + dilation - 1) // dilation, builder.scalar(axis.taps, S64))
    weight = where(counts, 1 / greater(count, 1).cast(builder.real), 0)
    return tabulate(steps, builder, place, places, weight, 1)


class PoolingBackward(Backward):
    forward = pooling.Pooling()
    fields = ("src",)
    reuses = exact = ("workspace",)

    def gradients(self, parameters: pooling.Parameters, steps: Steps, wanted: Wanted) -> None:
        source, incoming = steps.shape("src"), steps.tensors["diff_dst"].layout
        if 0 in source:
            return
        kernel, slides = pooling.geometry(parameters, len(source) - 2)
        axes, is_max = PooledAxis.each(source, kernel, slides), parameters[0] == "max"
        workspace = steps.tensors.get("saved_workspace") if is_max else None
        last = math.prod(each.met for each in axes.values()) - 1
        if is_max and not (workspace and workspace.dtype.highest >= last):
            like = steps.tensors["src"].layout
            workspace = steps.temporary("maxima", incoming.shape, workspace_type(kernel), like)
            find_maxima(steps, axes, workspace)
        tables = {
            axis: _windows_over(steps, parameters[0], each, incoming.shape[axis])
            for axis, each in axes.items()
        }
        _gather(self.name, steps, tables, wanted["src"], workspace)


def _results_near(steps: Steps, line: Line, source: int, result: int, linear: bool) -> Tables:
    """For each element of the source, the run of results that lie within its reach."""
    count = min(-(-(1 + linear) * line.divisor // line.slope), result) if line.slope else result
    builder = steps.builder((count, source))
    place, element = builder.position(0), builder.position(1)
    pace = -(-line.divisor // line.slope) if line.slope else 1
    if line.slope:
        # The first result at or beyond the element, or with `linear` beyond the one before it.
        start = line.slope - 1 - line.start - (line.divisor - 1) * linear
        place += greater(Line(line.divisor, start, line.slope).divided(builder, element)[0], 0)
    last = builder.scalar(result - 1, S64)
    read = neighbours_of(builder, line, lesser(place, last), source, linear)
    shares = [
        where(
            read[name].cast(S64) == element, read.get(f"{name} weight", constant(1, steps.real)), 0
        )
        for name in ("first", "second")[: 1 + linear]
    ]
    weight: Expr = functools.reduce(operator.add, shares)
    return tabulate(steps, builder, place, result, where(place <= last, weight, 0), pace)


class ResamplingBackward(Backward):
    forward = resampling.Resampling()
    fields = ("src",)

    def gradients(self, parameters: resampling.Parameters, steps: Steps, wanted: Wanted) -> None:
        algorithm, _, coordinates = parameters
        source, result = steps.shape("src"), steps.shape("diff_dst")
        if 0 in source or 0 in result:
            steps.zero(self.name, wanted["src"])
            return
        tables = {
            axis: _results_near(
                steps, Line.of(algorithm, coordinates, *sizes), *sizes, algorithm == "linear"
            )
            for axis, sizes in enumerate(zip(source, result, strict=True))
            if sizes[0] != sizes[1]
        }
        _gather(self.name, steps, tables, wanted["src"])


class LrnBackward(Backward):
    """A box is symmetric, so the results that read an element are those in its own box."""

    forward = lrn.Lrn()
    fields = ("src",)

    def gradients(self, parameters: lrn.Parameters, steps: Steps, wanted: Wanted) -> None:
        like = wanted["src"].layout
        box = lrn.Box.of(parameters, like.shape)
        direct, shares = (
            steps.temporary(name, like.shape, like=like) for name in ("direct", "shares")
        )
        window = box.sum_of_squares(steps, like)
        builder, view, base = window.builder, window.view, box.base(window)
        gradient, x = (steps.read(builder, name, view) for name in ("diff_dst", "src"))
        if box.beta == 0.75:
            gradient /= sqrt(base) * sqrt(sqrt(base))
        else:
            gradient *= power_by(base, -box.beta, builder.scalar)
        found = (direct, gradient), (shares, gradient * x / base)
        writes = (steps.write(builder, *each, view) for each in found)
        steps.stages.append(window.stage(f"{self.name}, shares", *writes))

        window = box.sum(steps, shares, like)
        builder, view = window.builder, window.view
        x = steps.read(builder, "src", view) * builder.scalar(-2 * box.mean * box.beta, steps.real)
        value = multiply_add(x, window.total, steps.read(builder, direct, view))
        write = steps.write(builder, wanted["src"], value, view)
        steps.stages.append(window.stage(self.name, write))
