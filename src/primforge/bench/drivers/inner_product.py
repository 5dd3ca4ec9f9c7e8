"""`--ip`: a fully connected layer, whose descriptor names its sizes."""

from __future__ import annotations

import math
import re

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Case, Operand
from primforge.bench.drivers import products
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax import options, values
from primforge.bench.syntax.values import Descriptor

_SPATIAL = ("id", "ih", "iw")
_entry = values.one_of("the entry", ("mb", "ic", "oc", *_SPATIAL))


def _descriptor(text: str) -> Descriptor:
    numbers, _, name = text.partition("n")
    if not re.fullmatch("(?:[a-zA-Z]++[0-9]++_?)+", numbers):
        raise pf.InvalidArgument("it must be names with sizes. Write a problem like mb2ic64oc16.")
    pairs = re.findall("([a-zA-Z]+)([0-9]+)", numbers)
    sizes = {"mb": 2} | {_entry(key): values.natural(size) for key, size in pairs}
    if not {"ic", "oc"} <= sizes.keys():
        raise pf.InvalidArgument("it needs both ic and oc. Write a problem like mb2ic64oc16.")
    spatial: list[int] = []
    for key in _SPATIAL:  # A depth alone makes a cube, and a height a square.
        if key in sizes or spatial:
            spatial.append(sizes[key] if key in sizes else spatial[-1])
    return Descriptor(tuple((sizes[key], sizes["ic"], *spatial) for key in ("mb", "oc")), name)


def _multiply(src: Array, weights: Array) -> Array:
    depth = math.prod(src.shape[1:])
    left, right = (products.single(each).reshape(len(each), depth) for each in (src, weights))
    product: Array = left @ right.T
    return product


def _build(problem: Problem) -> Case:
    source, kernel = problem.shape, problem.descriptor.shapes[1]
    shapes, tags = (
        (source, kernel, (source[0], kernel[0])),
        [problem[f"{each}tag"] for each in "swd"],
    )
    src, weights, dst = map(Operand, shapes, products.types(problem), tags, problem.strides(3))
    inputs = {"src": src, "weights": weights, **products.bias(problem, kernel[0])}
    case = Case(
        pf.InnerProduct, reference.inner_product, inputs, dst, masks={("weights", "per_oc"): 1}
    )
    case = products.finished(problem, case, math.prod(source[1:]), _multiply)
    return products.differentiated(problem, case, pf.InnerProductBackward, backward.inner_product)


DRIVER = Driver(
    "ip",
    (
        options.direction("FWD_B"),
        options.dtypes("dt"),
        options.CONFIGURATION,
        options.BIAS_TYPE,
        options.tag("stag", "any"),
        options.tag("wtag", "any"),
        options.tag("dtag", "any"),
        options.STRIDES,
        options.MINIBATCH,
    ),
    _descriptor,
    _build,
    "dir sdt bia_dt stag wtag dtag",
    features=("backward",),
)
