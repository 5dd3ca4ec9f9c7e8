"""How each operation appears in a log: a function for each, and a row of `KINDS`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from primforge.api import verbose_vision as vision
from primforge.api.operations import BACKWARD
from primforge.api.request import Request
from primforge.api.resolve import Placed
from primforge.api.verbose_backward import BackwardLine
from primforge.api.verbose_recurrent import RecurrentLine
from primforge.api.verbose_tensors import Fields, Tensors, activation, number, with_rank
from primforge.core.layout import Layout
from primforge.core.packing import Packing


class Kind(NamedTuple):
    name: str
    """oneDNN's."""
    fields: Callable[[Any, Any], Fields]
    """From the `Tensors`, which it may give more axes, and the operation's parameters."""
    has_direction: bool = False
    """Whether oneDNN tells a forward pass from a backward one."""


def _entries(tensors: Tensors) -> str:
    if tensors.encodings.get("weights") == "packed":
        (nbytes,) = tensors.given_shapes["weights"]
        return f"nnz:{nbytes - Packing.of(tensors.shape('weights')).nbytes}"
    return f"nnz:{tensors.given_shapes[tensors.sparse][0]}" if tensors.sparse else ""


def _along_last_axis(tensors: Tensors, name: str, owner: str, label: str = "") -> str:
    """oneDNN has one value for each channel. Any other shape is shown by a mask."""
    tensors.layouts[name] = with_rank(tensors.layouts[name], tensors.rank(owner))
    *others, last = tensors.layouts[name].dimensions
    if any(each.size != 1 for each in others) or last.size != tensors.shape(owner)[-1]:
        return tensors.masked_descriptor(name, label)
    tensors.layouts[name] = Layout((last,))
    return tensors.descriptor(name, label)


def _reorder(tensors: Tensors, _: tuple[()]) -> Fields:
    return Fields(tensors.in_and_out(), tensors.sizes("src"))


def _matmul(tensors: Tensors, _: object) -> Fields:
    has_rows, has_columns = tensors.rank("src") > 1, tensors.rank("weights") > 1
    if not has_columns:
        tensors.permute("weights", (0, None))
    if has_rows != has_columns:
        *batch, last = range(tensors.rank("dst"))
        tensors.permute("dst", (*batch, last, None) if has_rows else (*batch, None, last))
    if not tensors.groups:
        tensors.widen(max(2, tensors.rank("dst")), "src", "weights", "dst")
    bias = [tensors.masked_descriptor("bias", "bia")] if "bias" in tensors else []
    source, result = tensors.in_and_out()
    descriptors = [source, tensors.descriptor("weights", "wei"), *bias, result]
    return Fields(descriptors, tensors.sizes("src", "weights"), _entries(tensors))


def _inner_product(tensors: Tensors, _: object) -> Fields:
    bias = tensors.descriptor("bias", "bia")
    if "bias" in tensors:
        bias = _along_last_axis(tensors, "bias", "dst", "bia")
    source, result = tensors.in_and_out()
    return Fields(
        [source, tensors.descriptor("weights", "wei"), bias, result],
        f"{tensors.named_sizes()}oc{tensors.shape('weights')[0]}",
        _entries(tensors),
    )


def _reduction(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    algorithm, given, keepdims, p, eps = parameters
    if not keepdims and (rank := len(tensors.given_shapes["src"])):
        reduced = range(rank) if given is None else [axis % rank for axis in given]
        kept = [axis for axis in range(rank) if axis not in reduced]
        tensors.permute("dst", [kept.index(axis) if axis in kept else None for axis in range(rank)])
    p, eps = (p, eps) if algorithm.startswith("norm") else (0, 0)
    auxiliary = f"alg:reduction_{algorithm} p:{number(p)} eps:{number(eps)}"
    return Fields(tensors.in_and_out(), tensors.sizes("src", "dst"), auxiliary)


def _eltwise(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    auxiliary = "alg:{} alpha:{} beta:{}".format(*activation(*parameters))
    return Fields(tensors.data(), tensors.sizes("src"), auxiliary)


def _binary(tensors: Tensors, parameters: tuple[str]) -> Fields:
    names = [name for name in ("src", "src1", "condition") if name in tensors]
    tensors.widen(tensors.rank("dst"), *names)
    descriptors = [*(tensors.descriptor(name, "src") for name in names), tensors.descriptor("dst")]
    return Fields(descriptors, tensors.sizes(*names), f"alg:binary_{parameters[0]}")


def _softmax(tensors: Tensors, parameters: tuple[int, bool, bool]) -> Fields:
    axis, log, inf_as_zero = parameters
    algorithm = "log" if log else "accurate" + "_inf_as_zero" * inf_as_zero
    auxiliary = f"alg:softmax_{algorithm} axis:{axis % tensors.rank('src')}"
    auxiliary += " inf_as_zero:1" * (log and inf_as_zero)
    return Fields(tensors.in_and_out(), tensors.sizes("src"), auxiliary)


def _layer_norm(tensors: Tensors, parameters: tuple[float, bool, bool]) -> Fields:
    eps, rms, _ = parameters
    tensors.widen(2, "src", "dst")
    statistic = "variance" if "variance" in tensors else "dst.variance"
    if statistic in tensors:
        tensors.widen(tensors.rank("src") - 1, statistic)
    affine = [name for name in ("scale", "shift") if name in tensors]
    descriptors = [*tensors.in_and_out(), tensors.descriptor(statistic, "stats")]
    descriptors += [_along_last_axis(tensors, name, "src") for name in affine]
    letters = {"variance": "G", "scale": "C", "shift": "H"}
    flags = "".join([letter for name, letter in letters.items() if name in tensors]) + "M" * rms
    return Fields(descriptors, tensors.sizes("src"), f"flags:{flags} eps:{number(eps)}")


def _attention(tensors: Tensors, parameters: tuple[Any, ...]) -> Fields:
    """oneDNN's keys are transposed, and it has either a mask in memory or a causal one."""
    tensors.permute("key", (0, 1, 3, 2))
    descriptors = [*map(tensors.descriptor, ("query", "key")), tensors.descriptor("value", "val")]
    masks = [f"causal_{parameters[0]}"] if parameters[0] else []
    if "mask" in tensors:
        tensors.widen(4, "mask")
        descriptors.append(tensors.masked_descriptor("mask", "msk"))
        masks.insert(0, "buffer_1d" if tensors.shape("mask")[2] == 1 else "buffer_2d")
    descriptors += [tensors.descriptor(name) for name in ("kv_lengths", "dst") if name in tensors]
    settings = [f"{name}:{mask}" for name, mask in zip(("msk", "also_msk"), masks, strict=False)]
    auxiliary = " ".join(["alg:softmax_accurate_inf_as_zero", *settings, "scl:mul:f32:host"])
    return Fields(descriptors, tensors.sizes("query", "key", "value"), auxiliary)


def _listed(tensors: Tensors) -> tuple[list[str], list[str]]:
    names = tensors.request.operation.main_names(tensors.layouts)
    return names, [*(tensors.descriptor(name, "src") for name in names), tensors.descriptor("dst")]


def _concat(tensors: Tensors, parameters: tuple[int]) -> Fields:
    names, descriptors = _listed(tensors)
    return Fields(descriptors, tensors.sizes(*names), f"axis:{parameters[0] % tensors.rank('dst')}")


def _sum(tensors: Tensors, _: tuple[()]) -> Fields:
    # The line has only the result's sizes, so a source that is broadcast has strides of 0.
    for name in tensors.request.operation.main_names(tensors.layouts):
        tensors.widen(tensors.rank("dst"), name)
        tensors.layouts[name] = tensors.layouts[name].spread(tensors.shape("dst"))
    auxiliary = f"scales:{tensors.types['scales']}" if "scales" in tensors else ""
    return Fields(_listed(tensors)[1], tensors.sizes("dst"), auxiliary)


KINDS = {
    "attention": Kind("sdpa", _attention, has_direction=True),
    "batch_norm": Kind("batch_normalization", vision.batch_norm, has_direction=True),
    "binary": Kind("binary", _binary),
    "concat": Kind("concat", _concat),
    "convolution": Kind("convolution", vision.convolution, has_direction=True),
    "deconvolution": Kind("deconvolution", vision.deconvolution, has_direction=True),
    "eltwise": Kind("eltwise", _eltwise, has_direction=True),
    "group_norm": Kind("group_normalization", vision.group_norm, has_direction=True),
    "inner_product": Kind("inner_product", _inner_product, has_direction=True),
    "layer_norm": Kind("layer_normalization", _layer_norm, has_direction=True),
    "lrn": Kind("lrn", vision.lrn, has_direction=True),
    "matmul": Kind("matmul", _matmul),
    "pooling": Kind("pooling", vision.pooling, has_direction=True),
    "prelu": Kind("prelu", vision.prelu, has_direction=True),
    "reduction": Kind("reduction", _reduction),
    "reorder": Kind("reorder", _reorder),
    "resampling": Kind("resampling", vision.resampling, has_direction=True),
    "rnn": Kind("rnn", lambda line, _: line.fields(), has_direction=True),
    "shuffle": Kind("shuffle", vision.shuffle, has_direction=True),
    "softmax": Kind("softmax", _softmax, has_direction=True),
    "sum": Kind("sum", _sum),
}
KINDS |= {name: KINDS[each.forward.name] for name, each in BACKWARD.items()}


def problem_text(request: Request, placed: Mapping[str, Placed], chosen: Collection[str]) -> str:
    """The five fields between a line's implementation and its time."""
    kind = KINDS[request.operation.name]
    tensors: Tensors
    if kind is KINDS["rnn"]:
        tensors = RecurrentLine(request, placed, chosen)
        fields, direction = kind.fields(tensors, ()), tensors.direction
    elif request.operation.name in BACKWARD:
        line = BackwardLine(request, placed, chosen)
        tensors, direction = line.tensors, line.direction
        fields = line.completed(kind.fields(tensors, tensors.request.parameters))
    else:
        tensors = Tensors(request, placed, chosen)
        fields = kind.fields(tensors, request.parameters)
        direction = "forward_training" if request.save else "forward_inference"
        direction = direction if kind.has_direction else "undef"
    descriptors, sizes, auxiliary = fields
    return ",".join([direction, " ".join(descriptors), tensors.attributes(), auxiliary, sizes])
