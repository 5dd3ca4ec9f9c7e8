"""`--matmul --grouped`: groups of rows with a matrix of weights each, or groups of the depth."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import primforge as pf
from primforge.bench.cases import Case, Grouping, Operand, masked
from primforge.bench.drivers import products
from primforge.bench.problems import Problem
from primforge.bench.reference.groups import grouped_matmul
from primforge.bench.syntax import values
from primforge.bench.syntax.values import Shape


class Groups(NamedTuple):
    axis: int
    number: int
    sizes: tuple[int, ...]


def read(text: str) -> Groups | None:
    """oneDNN's hint of the largest size is of no use to kernels that look at every group."""
    if not text:
        return None
    axis, count, sizes, largest = values.fields(text, "AXIS:COUNT:SIZE+SIZE:LARGEST")
    values.natural(largest or "0")
    each = tuple(map(values.natural, sizes.split("+")))
    return Groups(values.natural(axis), values.natural(count), each)


def shapes(problem: Problem) -> tuple[Shape, Shape, Shape]:
    (src, weights, *given), (axis, count, sizes) = problem.descriptor.shapes, problem["grouped"]
    if axis > 1 or (len(src), len(weights)) != (2, 3 - axis):
        raise pf.InvalidArgument(
            f"--grouped has the axis {axis}, src is {src} and weights is {weights}: write "
            "MxK:GxKxN for axis 0, and MxK:KxN for axis 1."
        )
    if len(sizes) != count or sum(sizes) != src[axis]:
        raise pf.InvalidArgument(
            f"--grouped has {len(sizes)} sizes that add up to {sum(sizes)}: it needs one for each "
            f"of its {count} groups, and {src[axis]} in all. Correct it, or the problem."
        )
    dst = (count,) * axis + (src[0], weights[-1])
    if given and given[0] != dst:
        raise pf.InvalidArgument(f"dst is {given[0]}, and the product is {dst}. Leave dst out.")
    return src, weights, dst


def finished(problem: Problem, case: Case) -> Case:
    """From the case that the same tensors would make without groups."""
    (axis, count, sizes), inputs, dst = problem["grouped"], dict(case.inputs), case.dst
    ends = tuple(itertools.accumulate(sizes))
    for name, own in {"src": axis, "weights": 0 if axis else None}.items():
        if own is not None:
            tag = ("ab", "ba")[own] if inputs[name].is_open else inputs[name].tag
            inputs[name] = replace(inputs[name], tag=tag, grouping=Grouping(own, ends))
    if "bias" in inputs and axis == 0:
        shape = count, *masked(dst.shape, problem["bia_mask"])
        inputs["bias"] = Operand(shape, inputs["bias"].dtype)
    last = 1 << len(inputs["weights"].shape) - 1
    named = {("weights", "per_oc"): last, ("weights", "per_ocic"): last | last >> 1}
    reference = functools.partial(grouped_matmul, ends=ends, axis=axis)
    case = replace(case, inputs=inputs, reference=reference, masks={**case.masks, **named})
    case = products.finished(problem, case, max(sizes) if axis else inputs["src"].shape[1], None)
    operations = 2 * inputs["src"].count * dst.shape[-1]
    return replace(case, operations=operations, lone_operand=(count, 1, 1))
