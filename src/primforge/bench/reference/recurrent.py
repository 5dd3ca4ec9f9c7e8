"""Recurrent networks, a step at a time. Names are the full ones, and weights are nested lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from primforge.bench.reference.attributes import Attributes, Expected, dequantize, spread, type_of
from primforge.bench.reference.conversion import Array, convert, widen
from primforge.bench.reference.estimate import Estimate, real
from primforge.bench.reference.primitives import quietly
from primforge.bench.reference.tape import Taped, gradients, joined
from primforge.core.dtypes import BF16, F16, F32, F64, DType, parse_dtype

Weights = Sequence[Sequence[Mapping[str, Any]]]

_BFLOAT_ULPS = 2.0**15
# Where each of an LSTM's gates (input, forget, candidate, output) and of a GRU's (reset, update,
# candidate) lies, and each peephole (input, forget, output).
_PLACES = {
    "pytorch": ((0, 1, 2, 3), (0, 1, 2), (0, 1, 2)),
    "onednn": ((0, 1, 2, 3), (1, 0, 2), (0, 1, 2)),
    "onnx": ((0, 2, 3, 1), (1, 0, 2), (0, 2, 1)),
}


@dataclass(frozen=True, kw_only=True)
class _Arguments:
    src: Array
    cell: str
    weights: Weights
    state: Array | None = None
    cell_state: Array | None = None
    attention: Array | None = None
    lengths: Any = None
    direction: str = "left2right"
    join: str = "each_layer"
    gate_order: str = "pytorch"
    activation: Any = None
    alpha: float | None = None
    clip: float | None = None
    src_scale: Any = None
    src_zero_point: Any = None
    hidden_scale: Any = None
    hidden_zero_point: Any = None
    fpmath: str | None = None

    def learnt(self) -> dict[str, tuple[Any, Any, Any]]:
        """Each of the weights by its name, with its scale and its zero point."""
        return {
            f"weights[{layer}][{direction}].{key}": (
                each, own.get(f"{key}_scale"), own.get(f"{key}_zero_point")
            )
            for layer, directions in enumerate(self.weights)
            for direction, own in enumerate(directions)
            for key, each in own.items()
            if not key.endswith(("_scale", "_zero_point"))
        }  # fmt: skip

    def quantization(self) -> tuple[Any, Any] | None:
        """The hidden state's scale and zero point, if it is held in 8 bits."""
        if self.hidden_scale is not None:
            return self.hidden_scale, self.hidden_zero_point
        factors = self.src_scale, self.src_zero_point
        is_single = self.src_scale is not None and all(np.size(each) == 1 for each in factors)
        return factors if is_single and type_of(self.src).name in ("u8", "s8") else None


class _Network:
    def __init__(self, given: _Arguments, *others: DType) -> None:
        self.given, tensors = given, given.learnt()
        types = [type_of(given.src), *(type_of(each[0]) for each in tensors.values()), *others]
        self.work = F64 if F64 in types else F32
        self.quantization = given.quantization()
        self.ulps = _BFLOAT_ULPS * (given.fpmath in ("bf16", "any"))
        tensors["src"] = given.src, given.src_scale, given.src_zero_point
        for name in ("state", "cell_state", "attention"):
            if (array := getattr(given, name)) is not None:
                is_held = name == "state" and self.quantization and type_of(array).is_integer
                tensors[name] = (
                    (array, *(self.quantization or ())) if is_held else (array, None, None)
                )
        self.stored = tensors
        self.leaves = {
            name: Taped(dequantize(array, self.work, *factors).as_float())
            for name, (array, *factors) in tensors.items()
        }
        self.steps, self.batch, _ = given.src.shape
        lengths = np.full(self.batch, self.steps) if given.lengths is None else given.lengths
        self.valid = (np.arange(self.steps)[:, None] < np.asarray(lengths))[..., None]
        self.count = 4 if "lstm" in given.cell else 3 if "gru" in given.cell else 1
        usual = ["logistic", "tanh", "tanh"][: self.count - 1] or ["tanh"]
        listed = given.activation or usual
        self.functions = [
            (each, given.alpha) if isinstance(each, str) else tuple(each)
            for each in ([listed] if isinstance(listed, str) else listed)
        ]

    def zeros(self, *shape: int) -> Taped:
        return Taped(Estimate.of(np.zeros(shape), self.work))

    def stored_as(self, value: Estimate) -> Estimate:
        """In the units of the 8-bit state, before rounding."""
        assert self.quantization is not None
        scale, zero_point = (
            spread(each or 0, (), self.work).as_float() for each in self.quantization
        )
        return value / scale + zero_point

    def held(self, value: Taped) -> Taped:
        """Rounded as a state is before it enters a product."""
        dtype, weights = type_of(self.given.src), type_of(self.given.weights[0][0]["iter"])
        is_half = dtype in (BF16, F16) and weights.bits <= 16 and self.work is F32
        if not (is_half or self.quantization):
            return value
        exact = self.stored_as(value.estimate) if self.quantization else value.estimate
        rounded = real(lambda each: widen(convert(each, dtype)), exact, ulps=0)
        if self.quantization:
            scale, zero_point = (spread(each or 0, (), self.work) for each in self.quantization)
            rounded = (rounded - zero_point) * scale
        return value.replaced(rounded)

    def gate(self, function: int, total: Taped) -> Taped:
        if self.given.clip is not None and function < 2:
            total = total.activate("clip", -self.given.clip, self.given.clip)
        return total.activate(*self.functions[function])

    def split(self, whole: Taped, places: Sequence[int], axis: int = -1) -> list[Taped]:
        size = whole.shape[axis] // len(places)
        parts = [slice(at * size, (at + 1) * size) for at in places]
        return [whole[(..., each) if axis else each] for each in parts]

    def product(self, left: Taped, weights: Taped, bias: Taped | None = None) -> Taped:
        total = left.times_transposed(weights, self.ulps)
        return total if bias is None else total + bias

    def lstm(self, own: Mapping[str, Taped], total: Taped, cell: Taped) -> tuple[Taped, Taped]:
        places, _, eyes = _PLACES[self.given.gate_order]
        admit, forget, candidate, emit = self.split(total, places)
        peepholes = self.split(own["peephole"].reshape(-1), eyes) if "peephole" in own else []
        if peepholes:
            admit, forget = admit + peepholes[0] * cell, forget + peepholes[1] * cell
        admit = self.gate(0, admit)
        forget = admit.complement() if self.given.cell == "coupled_lstm" else self.gate(0, forget)
        cell = forget * cell + admit * self.gate(1, candidate)
        state = self.gate(0, emit + peepholes[2] * cell if peepholes else emit) * self.gate(2, cell)
        if "projection" in own:
            state = self.product(self.held(state), own["projection"])
        return state, cell

    def gru(
        self, own: Mapping[str, Taped], inputs: Taped, product: Taped, state: Taped, step: int
    ) -> Taped:
        places = _PLACES[self.given.gate_order][1]
        ours, theirs = self.split(inputs, places), self.split(product, places)
        reset, update = (self.gate(0, ours[at] + theirs[at]) for at in (0, 1))
        if self.given.cell.startswith("lbr"):
            late = theirs[2] + own["last bias"] if "last bias" in own else theirs[2]
            late = reset * late
        else:
            bias = self.split(own["iter_bias"], places)[2] if "iter_bias" in own else None
            weights = self.split(own["iter"], places, 0)[2]
            late = self.product(self.held(reset * state), weights, bias)
        if "attention" in self.leaves:
            attention = self.leaves["attention"].reshape(self.steps, self.batch, 1)[step]
            update = update * attention.only_where(self.valid[step]).complement()
        return update * state + update.complement() * self.gate(1, ours[2] + late)

    def track(
        self, layer: int, direction: int, source: list[Taped]
    ) -> tuple[list[Taped], Taped, Taped]:
        """The state after each step, and the two final ones."""
        prefix, directions = f"weights[{layer}][{direction}].", len(self.given.weights[0])
        own = {
            at.removeprefix(prefix): each
            for at, each in self.leaves.items()
            if at.startswith(prefix)
        }
        width, first = own["iter"].shape
        if "bias" in own and own["bias"].shape[0] > width:
            own["bias"], own["last bias"] = own["bias"][:width], own["bias"][width:]
        tracks, number = len(self.given.weights) * directions, layer * directions + direction
        state, cell = (
            self.leaves[name].reshape(tracks, self.batch, size)[number]
            if name in self.leaves
            else self.zeros(self.batch, size)
            for name, size in (("state", first), ("cell_state", width // self.count))
        )
        state, outputs = self.held(state), list(source)
        falls = direction or self.given.direction == "right2left"
        for step in range(self.steps)[:: -1 if falls else 1]:
            inputs = self.product(source[step], own["layer"], own.get("bias"))
            product, before = self.product(state, own["iter"], own.get("iter_bias")), (state, cell)
            if self.count == 4:
                state, cell = self.lstm(own, inputs + product, cell)
            elif self.count == 3:
                state = self.gru(own, inputs, product, state, step)
            else:
                state = self.gate(0, inputs + product)
            state, valid = self.held(state), self.valid[step]
            outputs[step] = state.only_where(valid)
            if not valid.all():
                state, cell = (
                    new.only_where(valid) + old.only_where(~valid)
                    for new, old in zip((state, cell), before, strict=True)
                )
        return outputs, state, cell

    def results(self) -> dict[str, Taped]:
        given, whole = self.given, self.leaves["src"].only_where(self.valid)
        sources = [[whole[step] for step in range(self.steps)]] * 2
        finals: list[tuple[Taped, Taped]] = []
        for layer, directions in enumerate(given.weights):
            tracks = [self.track(layer, at, sources[at]) for at in range(len(directions))]
            sources, finals = [each[0] for each in tracks], finals + [each[1:] for each in tracks]
            is_last = layer + 1 == len(given.weights)
            if len(tracks) == 1 or not (is_last or given.join == "each_layer"):
                continue
            pairs = list(zip(*sources, strict=True))
            if given.direction == "bidirectional_concat":
                sources = [[joined(list(pair), 1) for pair in pairs]] * 2
                continue
            sums = [one + other for one, other in pairs]
            sources = [sums if is_last or self.quantization else list(map(self.held, sums))] * 2
        width = finals[0][0].shape[1] * (1 + (given.direction == "bidirectional_concat"))
        steps = [each.reshape(1, *each.shape) for each in sources[0]]
        found = {"dst": joined(steps, 0) if steps else self.zeros(0, self.batch, width)}
        for number, name in enumerate(("state", "cell_state")[: 1 + (self.count == 4)]):
            model = self.leaves.get(name) or self.leaves.get("state")
            counts = model.shape[:-2] if model else (len(finals),)
            parts = [each[number] for each in finals]
            found[name] = joined(parts, 0).reshape(*counts, *parts[0].shape)
        return found


@quietly
def rnn(src: Array, cell: str, weights: Weights, **keywords: Any) -> Expected:
    """The final states are among `computed`. `dtype` may be a dict by field."""
    names = [name for name in Attributes.__dataclass_fields__ if name in keywords]
    attributes = {name: keywords.pop(name) for name in names}
    asked = attributes.pop("dtype", None)
    asked = asked if isinstance(asked, Mapping) else {"dst": asked}
    usual = type_of(src) if type_of(src).is_float and type_of(src).bits > 8 else F32
    dtype = parse_dtype(asked.get("dst") or usual)
    network = _Network(_Arguments(src=src, cell=cell, weights=weights, **keywords), dtype)
    (_, dst), *states = network.results().items()
    computed = {}
    for name, value in states:
        given = type_of(keywords[name]) if keywords.get(name) is not None else usual
        may_be_held = name == "state" and network.quantization is not None
        own = parse_dtype(asked.get(name) or (given if given.is_float or may_be_held else usual))
        is_held = may_be_held and own.is_integer
        computed[name] = Expected(
            network.stored_as(value.estimate) if is_held else value.estimate, own
        )
    result = Attributes(**attributes).finish(dst.estimate, dtype)
    return replace(result, computed={**result.computed, **computed})


@quietly
def rnn_backward(
    diff_dst: Array | None,
    src: Array,
    cell: str,
    weights: Weights,
    *,
    diff_state: Array | None = None,
    diff_cell_state: Array | None = None,
    dtype: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> dict[str, Expected]:
    """Every gradient, with those of the weights by names such as "weights[0][1].bias"."""
    incoming = {"dst": diff_dst, "state": diff_state, "cell_state": diff_cell_state}
    given = {name: each for name, each in incoming.items() if each is not None}
    arguments = _Arguments(src=src, cell=cell, weights=weights, **keywords)
    network = _Network(arguments, *[type_of(given["dst"])] if "dst" in given else [])
    results, work = network.results(), network.work
    found = gradients(
        {results[at]: Estimate.of(each, work).as_float() for at, each in given.items()}
    )
    expected = {}
    for name, leaf in network.leaves.items():
        array, scale, _ = network.stored[name]
        gradient = found.get(leaf) or network.zeros(*leaf.shape).estimate
        if scale is not None:
            gradient *= spread(scale, leaf.shape, work)
        usual = type_of(array) if type_of(array).is_float else F32
        expected[name] = Expected(gradient, parse_dtype((dtype or {}).get(name) or usual))
    return expected
