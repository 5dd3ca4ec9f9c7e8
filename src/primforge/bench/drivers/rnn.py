"""`--rnn`: recurrent networks. oneDNN's weights of all layers are a tensor each here."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import primforge as pf
from primforge.bench import fills
from primforge.bench.backward_calls import BackwardCall
from primforge.bench.calls import Call
from primforge.bench.cases import Backward, Case, Meaningless, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import Expected, recurrent
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate
from primforge.bench.syntax import named_sizes, options, values
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Descriptor, Shape
from primforge.core.tags import parse_tag
from primforge.ops.recurrent.network import MATRICES, Sizes, place_of, saved_widths, weight_name
from primforge.ops.recurrent.settings import CELLS, settings_of

_ALGORITHMS = tuple(name.upper() for name in CELLS if name != "coupled_lstm")
_DIRECTIONS = ("left2right", "right2left", "concat", "sum")
FLOATS = ("f32", "f64", "bf16", "f16", "bf16f32", "f16f32")
INTEGERS = tuple(
    f"{state}{src}{state}{dst}"
    for src in ("u8", "s8")
    for state in (src, "f32")
    for dst in (src, "f32")
)
_RELU_SLOPE = 0.9
_UNIT = 1 / 64
"""The scale of 8-bit states, which then reach to 2."""
_TERMS = 4
"""About so many weights of a row are not 0. With more, the error bounds double at every step."""
_SIGNAL = fills.steps(1, 1 / 16)


def _describe(entries: named_sizes.Entries) -> Descriptor:
    sizes = {key: entries[key] or entries["sic"] for key in ("slc", "dhc")}
    return Descriptor((), parameters={**entries, **sizes, "dic": entries["dic"] or sizes["dhc"]})


def _sizes(problem: Problem) -> tuple[Sizes, int]:
    """Also the channels of the source."""
    given, cell = problem.descriptor.parameters, CELLS[problem["alg"].lower()]
    steps, batch, layers = (problem[key] or given[key] for key in ("t", "mb", "l"))
    if not cell.is_lstm and (problem["with-peephole"] or problem["with-projection"]):
        raise Meaningless("only an LSTM has peepholes or a projection")
    if given["dic"] != given["dhc"] and not problem["with-projection"]:
        raise Meaningless("dic differs from dhc, and there is no projection")
    if given["sic"] != given["dic"] and (steps != 1 or cell.is_gru):
        raise Meaningless("sic differs from dic, but the state goes from one to the other")
    if not 0 < layers <= 1024:
        raise pf.InvalidArgument(f"l is {layers}: there must be from 1 to 1024 layers.")
    return Sizes(steps, batch, layers, given["dhc"], given["dic"], given["sic"]), given["slc"]


def types_of(configuration: str) -> dict[str, str]:
    names = re.findall("b?f16|f32|f64|[us]8", configuration)
    if configuration in INTEGERS:
        state, src, _, dst = names
        return {"src": src, "state": state, "dst": dst, "matrix": "s8", "other": "f32"}
    return {**dict.fromkeys(("src", "state", "dst", "matrix"), names[0]), "other": names[-1]}


def _sequence(
    problem: Problem, shape: Shape, dtype: str, tag: str, strides: Shape | None = None
) -> Operand:
    """Unless the strides are trivial, there is a gap after each row."""
    fill = _SIGNAL if "8" not in dtype else fills.steps(64, centre=128 * (dtype == "u8"))
    operand = Operand(shape, dtype, tag, strides, fill)
    if problem["trivial-strides"] or strides or operand.is_open:
        return operand
    wider = pf.Desc((*shape[:-1], shape[-1] + 1), dtype, tag).strides
    return replace(operand, strides=tuple(each or 0 for each in wider) if wider else None)


def _weights(problem: Problem, sizes: Sizes, channels: int, tracks: int) -> dict[str, Operand]:
    cell, types = CELLS[problem["alg"].lower()], types_of(problem["cfg"])
    width, tag = len(cell.gates) * sizes.hidden, problem.each("tag", 3)[1]
    if tag not in ("any", "undef"):
        tag = "ab" if parse_tag(tag, 5, "--tag").order[-1] == 2 else "ba"
    found = {}
    for layer in range(sizes.layers):
        shapes: dict[str, Shape] = {
            "layer": (width, sizes.output if layer else channels),
            "iter": (width, sizes.first),
            "bias": (width + sizes.hidden * cell.resets_late,),
        }
        shapes |= {"peephole": (3, sizes.hidden)} if problem["with-peephole"] else {}
        shapes |= {"projection": (sizes.output, sizes.hidden)} if problem["with-projection"] else {}
        for key, shape in shapes.items():
            for name in (weight_name(layer, direction, key) for direction in range(tracks)):
                if key not in MATRICES:
                    found[name] = Operand(shape, types["other"], fill=fills.steps(0.5, 1 / 16))
                    continue
                is_stored, density = types["matrix"] == "s8", _TERMS / max(1, shape[1])
                fill = fills.steps(127 if is_stored else 0.5, 1 / 16, density=density)
                found[name] = Operand(shape, types["matrix"], tag, fill=fill)
                if is_stored:
                    policy = problem["scaling-proj" if key == "projection" else "scaling"]
                    rows = shape[0] if policy == "per_oc" else 1
                    fill = fills.steps(1 / 1024, 1 / 1024, centre=3 / 1024)
                    found[f"{name}_scale"] = Operand((rows, 1), "f32", fill=fill)
    return found


def _parameters(problem: Problem) -> dict[str, Any]:
    kind, direction = problem["alg"].lower(), problem["direction"]
    activation = None
    if problem["skip-nonlinear"]:
        activation = [("linear", 0.5)] * len(CELLS[kind].functions)
    elif kind == "vanilla_rnn":
        if problem["activation"] == "UNDEF":
            raise Meaningless("a vanilla cell needs an activation")
        name = problem["activation"].lower()
        activation = [(name, _RELU_SLOPE) if name == "relu" else name]
    return {
        "cell": kind,
        "direction": direction if "2" in direction else f"bidirectional_{direction}",
        "join": "last_layer",
        "gate_order": "onednn",
        "activation": activation,
    }


def _nested(function: Any, **keywords: Any) -> Any:
    """Call with the weights as lists of dicts."""
    weights: dict[int, dict[int, dict[str, Any]]] = {}
    for name in list(keywords):
        if place := place_of(name.removesuffix("_scale")):
            own = weights.setdefault(place[0], {}).setdefault(place[1], {})
            own[name.rpartition(".")[2]] = keywords.pop(name)
    return function(weights=[list(each.values()) for each in weights.values()], **keywords)


def _build(problem: Problem) -> Case:
    (sizes, channels), parameters = _sizes(problem), _parameters(problem)
    settings = settings_of(*list(parameters.values())[:5], None, None)
    types, (src_tag, _, dst_tag) = types_of(problem["cfg"]), problem.each("tag", 3)
    tracks, is_quantized = len(settings.reversals), problem["cfg"] in INTEGERS
    strides = problem.strides(2)
    steps, batch = (size for size in sizes[:2] if isinstance(size, int))

    def states(dtype: str, width: int) -> Operand:
        return _sequence(problem, (sizes.layers, tracks, batch, width), dtype, "abcd")

    weights = _weights(problem, sizes, channels, tracks)
    inputs = {
        "src": _sequence(problem, (steps, batch, channels), types["src"], src_tag, strides[0]),
        **weights,
    }
    inputs["state"] = states(types["state"], sizes.first)
    saved = {"state": states(types["state"], sizes.output)}
    if settings.cell.is_lstm:
        inputs["cell_state"] = saved["cell_state"] = states(types["other"], sizes.hidden)
    if settings.cell.attends:
        dtype, fill = "f32" if is_quantized else types["src"], fills.steps(0.5, 1 / 8, centre=0.5)
        inputs["attention"] = Operand((steps, batch, 1), dtype, fill=fill)
    for name in (each for each in ("src", "dst") if "8" in types[each]):
        inputs[f"{name}_scale"] = Operand((), "f32", fill=fills.constant(_UNIT))
        if types[name] == "u8":
            inputs[f"{name}_zero_point"] = Operand((), "s32", fill=fills.constant(128))
    if problem.is_backward:
        shape = (sizes.layers * tracks, steps, batch, sum(saved_widths(settings, sizes).values()))
        saved["workspace"] = Operand(shape, "f64" if types["src"] == "f64" else "f32")
    products = [each for name, each in weights.items() if name.endswith(MATRICES)]
    operations = 2 * steps * batch * sum(math.prod(each.shape) for each in products)
    result = steps, batch, sizes.output * (1 + settings.concatenates)
    fpmath, saves = problem["attr-fpmath"], problem["prop"] != "FWD_I"
    final = {name: each.dtype for name, each in saved.items()}

    def reference(dtype: str, **keywords: Any) -> Any:
        return _nested(recurrent.rnn, **keywords, dtype={"dst": dtype, **final}, fpmath=fpmath)

    def backward(wrt: object, **keywords: Any) -> Any:
        return _nested(pf.RnnBackward, **keywords, accumulate=not problem["flags"])

    def gradients(wrt: object, saved: object = None, **keywords: Any) -> Any:
        return _nested(recurrent.rnn_backward, **keywords, fpmath=fpmath)

    return Case(
        lambda **keywords: _nested(pf.Rnn, **keywords | {"save": saves}),
        reference,
        inputs,
        _sequence(problem, result, types["dst"], dst_tag, strides[1]),
        parameters,
        operations,
        saved=saved,
        backward=Backward(
            backward, gradients, ("workspace",), fill=_SIGNAL, operations=2 * operations
        ),
    )


class _BackwardCall(BackwardCall):
    """The final states have gradients too. Without `--flags=O`, all are added to what is there."""

    def __init__(self, problem: Problem) -> None:
        if problem["cfg"] in INTEGERS:
            raise Meaningless("8 bits are for inference")
        if problem["attr-post-ops"] or problem["attr-dropout"] or problem["attr-scales"]:
            raise pf.Unsupported("the backward pass of --rnn is checked without attributes")
        super().__init__(problem)
        final = {name: each for name, each in self.case.saved.items() if name != "workspace"}
        self.inputs |= {f"diff_{name}": each for name, each in final.items()}
        self.added_to = () if problem["flags"] else tuple(self.results)

    def wanted(self) -> tuple[str, ...]:
        return tuple(self.case.inputs)

    def expected(self, inputs: Mapping[str, Any], old: Array | None) -> dict[str, Expected]:
        before = {name: inputs[f"old {name}"] for name in self.added_to}
        given = {name: each for name, each in inputs.items() if not name.startswith("old ")}
        found = super().expected(given, old)
        for name, array in before.items():
            estimate = found[name].estimate
            found[name] = replace(
                found[name], estimate=estimate + Estimate.of(array, estimate.work)
            )
        return found


def _switch(name: str) -> Option:
    return Option(name, values.truth, "false")


_policy = values.one_of("the policy", ("common", "per_oc"))

DRIVER = Driver(
    "rnn",
    (
        options.direction("FWD_I", "prop"),
        Option("cfg", values.one_of("the configuration", (*FLOATS, *INTEGERS)), "f32"),
        options.tags("tag", "any:any:any"),
        Option("alg", values.one_of("the algorithm", _ALGORITHMS), "VANILLA_RNN"),
        Option("direction", values.one_of("the direction", _DIRECTIONS), "left2right"),
        Option(
            "activation",
            values.one_of("the activation", ("RELU", "LOGISTIC", "TANH", "UNDEF")),
            "RELU",
        ),
        *(Option(name, _policy, "common") for name in ("scaling", "scaling-proj")),
        *map(_switch, ("skip-nonlinear", "trivial-strides", "with-peephole", "with-projection")),
        Option("flags", lambda text: text and values.one_of("the flag", ("O",))(text)),
        *(Option(name, values.natural, "0") for name in ("l", "t")),
        options.MINIBATCH,
        options.STRIDES,
    ),
    named_sizes.reader(
        "l2t8mb4sic16slc32",
        _describe,
        needed=("sic",),
        optional={"l": 1, "t": 1, "slc": 0, "dhc": 0, "dic": 0},
        per_axis="",
    ),
    _build,
    "prop cfg alg activation direction",
    features=("backward",),
    call=lambda problem: (_BackwardCall if problem.is_backward else Call)(problem),
)
