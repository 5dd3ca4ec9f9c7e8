"""`--matmul`: batched or grouped, dense or sparse, with sizes that may be left to run time."""

from __future__ import annotations

from dataclasses import replace

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Encoding, Meaningless, Operand, broadcast, masked
from primforge.bench.drivers import groups, products
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.conversion import Array
from primforge.bench.sparse import Entries
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Shape
from primforge.core.dtypes import DTYPES

_encoding_name = values.one_of("the encoding", ("csr", "coo", "packed"))


def _encoding(text: str) -> Encoding | None:
    if text.lower() in ("", "undef"):
        return None
    name, sparsity = values.fields(text, "ENCODING+SPARSITY", "+")
    return Encoding(_encoding_name(name), values.fraction(sparsity or "0.9"))


def _encodings(text: str) -> tuple[Encoding | None, ...]:
    return tuple(map(_encoding, values.fields(text, "SRC:WEIGHTS:DST")))


def _packed(encodings: tuple[Encoding | None, ...]) -> str | None:
    return "packed" if any(each and each.name == "packed" for each in encodings) else None


def _masks(text: str) -> tuple[int, ...]:
    return tuple(values.natural(each or "0") for each in values.fields(text, "SRC:WEIGHTS"))


def _shapes(problem: Problem) -> tuple[Shape, Shape, Shape]:
    src, weights, *given = problem.descriptor.shapes
    if len(src) != len(weights) or len(src) < 2:
        raise pf.InvalidArgument(
            f"src is {src} and weights is {weights}: they need the same number of axes, two or "
            "more. Write 1 for an axis that is broadcast."
        )
    dst = (*broadcast(src[:-2], weights[:-2]), src[-2], weights[-1])
    if given and given[0] != dst:
        raise pf.InvalidArgument(f"dst is {given[0]}, and the product is {dst}. Leave dst out.")
    return src, weights, dst


def _multiply(src: Array | Entries, weights: Array | Entries) -> Array:
    if isinstance(src, Entries):
        assert not isinstance(weights, Entries)
        return src.times(weights)
    if isinstance(weights, Entries):
        return weights.transposed().times(src.T).T
    product: Array = products.single(src) @ products.single(weights)
    return product


def _with_packed_weights(case: Case, sparsity: float) -> Case:
    """The count of operations stays, since zeros are multiplied like any other weights."""
    weights = case.inputs["weights"]
    if DTYPES[weights.dtype].bits != 8 or weights.dtype == "boolean":
        raise Meaningless(f"packed weights of {weights.dtype}: they are numbers of 8 bits")
    fill = fills.thinned(weights.fill, sparsity)
    packed = Operand(weights.shape, weights.dtype, fill=fill, is_packed=True)
    return replace(case, inputs={**case.inputs, "weights": packed})


def _build(problem: Problem) -> Case:
    shapes = (groups.shapes if problem["grouped"] else _shapes)(problem)
    encodings = list(problem["encoding"])
    if problem["grouped"] and any(encodings):
        raise Meaningless("grouped, and sparse too")
    if problem.is_backward and (problem["grouped"] or any(encodings)):
        raise pf.Unsupported("the backward pass of a sparse or grouped product is not implemented")
    if encodings[0] and encodings[0].name == "packed":
        raise Meaningless("a packed source: only weights can be packed")
    packed = encodings[1] if _packed(problem["encoding"][1:2]) else None
    encodings[1] = None if packed else encodings[1]
    tags = problem["stag"], problem["wtag"], problem["dtag"]
    src, weights, dst = map(Operand, shapes, problem.each("dt", 3), tags, problem.strides(3))
    if encodings[2]:
        raise pf.Unsupported("a sparse result is not implemented")
    hidden = problem["runtime_dims_masks"]
    inputs = {
        "src": replace(src, run_time_axes=hidden[0], encoding=encodings[0]),
        "weights": replace(weights, run_time_axes=hidden[1], encoding=encodings[1]),
    }
    if problem["bia-dt"]:
        inputs["bias"] = Operand(masked(dst.shape, problem["bia_mask"]), problem["bia-dt"])
    last = 1 << len(dst.shape) - 1
    masks = {
        (whose, name): bits
        for whose in ("src", "weights", "dst", "prelu")
        for name, bits in (("per_oc", last), ("per_dim_1", last), ("per_ocic", last | last >> 1))
    }
    case = Case(pf.Matmul, reference.matmul, inputs, dst, masks=masks)
    if problem["grouped"]:
        return groups.finished(problem, case)
    case = products.finished(problem, case, src.shape[-1], _multiply)
    case = products.differentiated(problem, case, pf.MatmulBackward, backward.matmul)
    return _with_packed_weights(case, packed.sparsity) if packed else case


DRIVER = Driver(
    "matmul",
    (
        options.direction("FWD_I"),
        options.dtypes("dt"),
        options.tag("stag", "any"),
        options.tag("wtag", "any"),
        options.tag("dtag", "any"),
        options.STRIDES,
        Option("encoding", _encodings, feature=_packed),
        Option("grouped", groups.read, feature=lambda given: "grouped" if given else None),
        Option("runtime_dims_masks", _masks),
        options.BIAS_TYPE,
        Option("bia_mask", values.natural, "2"),
    ),
    values.shapes("17x64:64x48", 2, 3),
    _build,
    "sdt bia_dt stag wtag dtag",
    ("backward", "packed", "grouped"),
)
