"""`RNN`, `GRU` and `LSTM`. Each direction is one `rnn`, which reads ONNX's order of gates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primforge.core.errors import Unsupported
from primforge.onnx.table import operator
from primforge.onnx.walk import Tensor, Walk

_DIRECTIONS = {
    "forward": ("left2right",),
    "reverse": ("right2left",),
    "bidirectional": ("left2right", "right2left"),
}
# Our name, and the defaults of the parameters that each takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("relu", ()),
    "tanh": ("tanh", ()),
    "sigmoid": ("logistic", ()),
    "affine": ("linear", (1.0, 0.0)),
    "leakyrelu": ("relu", (0.01,)),
    "hardsigmoid": ("hardsigmoid", (0.2, 0.5)),
    "elu": ("elu", (1.0,)),
    "softplus": ("soft_relu", ()),
}


def _functions(
    names: Sequence[str | bytes], alphas: Sequence[float], betas: Sequence[float]
) -> list[tuple[Any, ...]]:
    found, numbers = [], (iter(alphas), iter(betas))
    for name in (each.decode() if isinstance(each, bytes) else each for each in names):
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name} is not among {', '.join(_ACTIVATIONS)}.")
        ours, defaults = _ACTIVATIONS[name.lower()]
        found.append((ours, *map(next, numbers, defaults)))
    return found


def _part(walk: Walk, x: Tensor, direction: int) -> Tensor:
    if x is None:
        return None
    return walk.reshape(walk.slice(x, {0: slice(direction, direction + 1)}), x.shape[1:])


@operator(
    "RNN", "GRU", "LSTM", since=7, limits="Not with `ThresholdedRelu`, `ScaledTanh` or `Softsign`."
)
def recurrent(
    walk: Walk,
    *inputs: Tensor,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str | bytes] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    padded: list[Tensor] = [*inputs, *[None] * 5]
    x, layer, iterated, bias, lengths, state, cell_state, peephole = padded[:8]
    cell, count = {
        "RNN": ("rnn", 1),
        "GRU": ("lbr_gru" if linear_before_reset else "gru", 2),
        "LSTM": ("coupled_lstm" if input_forget else "lstm", 3),
    }[walk.node.kind]
    ways, (_, width, hidden) = _DIRECTIONS[direction], iterated.shape
    if layout:
        x = walk.permute(x, (1, 0, 2))
        state, cell_state = (
            None if each is None else walk.permute(each, (1, 0, 2)) for each in (state, cell_state)
        )
    by_direction = layer, iterated, bias, state, cell_state, peephole
    if any(each is not None and each.shape[0] != len(ways) for each in by_direction):
        raise ValueError(f"the weights and the states must be for {len(ways)} directions")
    if hidden_size not in (None, hidden):
        raise ValueError(f"hidden_size is {hidden_size}")
    if lengths is not None:
        walk.check_indices(lengths, range(x.shape[0] + 1))
    functions, results = _functions(activations, activation_alpha, activation_beta), []
    for number, way in enumerate(ways):
        tensors = {"layer": layer, "iter": iterated, "peephole": peephole}
        weights = {key: _part(walk, each, number) for key, each in tensors.items()}
        if bias is not None:
            halves = {"bias": slice(width), "iter_bias": slice(width, None)}
            own = _part(walk, bias, number)
            weights |= {key: walk.slice(own, {0: half}) for key, half in halves.items()}
        initial = {
            name: walk.slice(each, {0: slice(number, number + 1)})
            for name, each in (("state", state), ("cell_state", cell_state))
            if each is not None
        }
        listed = functions[number * count : (number + 1) * count] if functions else None
        record = walk.graph.rnn(
            x, cell, [[weights]], direction=way, lengths=lengths, gate_order="onnx",
            activation=listed, clip=clip, **initial,
        )  # fmt: skip
        steps = walk.reshape(record.dst, (x.shape[0], 1, x.shape[1], hidden))
        results.append([steps, record.state, *[record.cell_state] * (count == 3)])
    joined = [
        walk.graph.concat(list(parts), int(number == 0)) if len(parts) > 1 else parts[0]
        for number, parts in enumerate(zip(*results, strict=True))
    ]
    if layout:
        joined = [
            walk.permute(each, (1, 0, 2) if at else (2, 0, 1, 3)) for at, each in enumerate(joined)
        ]
    return tuple(joined)
