"""Recurrent networks and their backward pass, as functions and as classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from primforge.api.backward import BackwardOptions, BackwardPrimitive, call_backward
from primforge.api.dispatch import Record, call, name_the_operation
from primforge.api.operations import BACKWARD, RNN
from primforge.api.primitive import Primitive
from primforge.api.request import OptionsButSave, by_field, present
from primforge.api.rnn_weights import checked_weights, named_weights, share_factors
from primforge.core import checks
from primforge.core.errors import Error, InvalidArgument
from primforge.core.foreign import plain_list
from primforge.ops.operation import Operation
from primforge.ops.recurrent.network import HIDDEN, weight_names
from primforge.ops.recurrent.settings import cell_name

_BACKWARD = "rnn_backward"


class _OfTheCell(TypedDict, total=False):
    attention: object
    """An AUGRU's, (T, N)."""
    activation: str | Sequence[object] | None
    """A vanilla cell's, or a list of an LSTM's three or a GRU's two."""
    alpha: float | None
    clip: float | None
    """The largest magnitude that a gate's activation is given."""
    gate_order: str
    """Of the weights: "pytorch", "onnx" or "onednn"."""
    hidden_scale: object
    hidden_zero_point: object


class RnnOptions(OptionsButSave, _OfTheCell, total=False):
    save: bool


class RnnBackwardOptions(BackwardOptions, _OfTheCell, total=False):
    diff_state: object
    diff_cell_state: object


def _arguments(
    operation: Operation,
    tensors: dict[str, Any],
    network: tuple[Any, Any, Any, Any],
    given: Mapping[str, Any],
    **optional: Any,
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    (cell, weights, direction, join), options = network, dict(given)
    try:
        if isinstance(weights, Mapping) and cell_name(cell) == "vanilla_gru":
            raise InvalidArgument(
                "cell is the GRU that resets the state before its product, and weights is a "
                "state_dict of PyTorch, whose GRU resets after it. Pass cell='lbr_gru'."
            )
        tensors |= checked_weights(weights)
    except Error as error:
        name_the_operation(error, operation)
    share_factors(options, tensors)
    present(
        tensors, **optional, **{name: options.pop(name, None) for name in ("attention", *HIDDEN)}
    )
    rest = [options.pop(name, None) for name in ("activation", "alpha", "clip")]
    save = options.pop("save", False) if operation is RNN else True
    return (
        (cell, direction, join, options.pop("gate_order", "pytorch"), *rest, save),
        tensors,
        options,
    )


def _incoming(diff_dst: object, options: dict[str, Any]) -> dict[str, Any]:
    """The results' gradients by their tensors' names. `diff_dst` may have all three."""
    fields = by_field(vars(diff_dst) if isinstance(diff_dst, Record) else diff_dst, "diff_dst")
    found = {
        "diff_" + checks.choice(field, "a key of diff_dst", ("dst", "state", "cell_state")): each
        for field, each in fields.items()
    }
    for name in ("diff_state", "diff_cell_state"):
        if (value := options.pop(name, None)) is not None and found.setdefault(
            name, value
        ) is not value:
            raise InvalidArgument(f"{name} is given twice, also within diff_dst. Give it once.")
    return found


def _by_name(given: object, names: Sequence[str], argument: str) -> object:
    """`out`, `dtype` or `layout`, with what it says of the weights' gradients spelled out."""
    if argument == "out" and plain_list(given):
        return named_weights(given)
    if not isinstance(given, Mapping) or "weights" not in (fields := by_field(given, argument)):
        return given
    entry = fields.pop("weights")
    if argument == "out" or isinstance(entry, Mapping) or plain_list(entry) is not None:
        return fields | named_weights(entry)
    return fields | dict.fromkeys(weight_names(names), entry)


def _backward_arguments(
    diff_dst: object, src: object, network: Any, given: Mapping[str, Any], **optional: Any
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    operation, options = BACKWARD[_BACKWARD], dict(given)
    try:
        incoming = _incoming(diff_dst, options)
        first = present({}, diff_dst=incoming.pop("diff_dst", None)) | {"src": src}
        parameters, tensors, options = _arguments(
            operation, first, network, options, **optional, **incoming
        )
        for keyword in options.keys() & {"out", "dtype", "layout"}:
            options[keyword] = _by_name(options[keyword], list(tensors), keyword)
    except Error as error:
        name_the_operation(error, operation)
    return parameters, tensors, options


def rnn(
    src: object,
    cell: str,
    weights: object,
    *,
    state: object = None,
    cell_state: object = None,
    direction: str = "left2right",
    join: str = "each_layer",
    lengths: object = None,
    **options: Unpack[RnnOptions],
) -> Any:
    """Layers of recurrent cells over (T, N, C). It returns `.dst`, `.state` and `.cell_state`.

    `weights[layer][direction]` is a dict in PyTorch's shapes. PyTorch's GRU is "lbr_gru".
    """
    sequences = {"state": state, "cell_state": cell_state, "lengths": lengths}
    network = cell, weights, direction, join
    return call(RNN, *_arguments(RNN, {"src": src}, network, options, **sequences))


def rnn_backward(
    diff_dst: object,
    src: object,
    cell: str,
    weights: object,
    *,
    state: object = None,
    cell_state: object = None,
    direction: str = "left2right",
    join: str = "each_layer",
    lengths: object = None,
    **options: Unpack[RnnBackwardOptions],
) -> Any:
    """The gradients `.src`, `.weights[layer][direction]`, `.state`, `.cell_state`, `.attention`."""
    sequences = {"state": state, "cell_state": cell_state, "lengths": lengths}
    network = cell, weights, direction, join
    arguments = _backward_arguments(diff_dst, src, network, options, **sequences)
    return call_backward(_BACKWARD, *arguments)


class _Recurrent(Primitive):
    """A call takes the weights that were described as one argument, nested as at creation."""

    __slots__ = ()

    def _values(
        self, tensors: tuple[Any, ...], named: dict[str, Any], names: list[str]
    ) -> list[Any]:
        if not named and len(tensors) == len(names) == 1 and names[0] == "src":
            return list(tensors)
        order = list(dict.fromkeys(name.partition("[")[0] for name in self._positional))
        if len(tensors) > len(order) or named.keys() & order[: len(tensors)]:
            raise InvalidArgument(
                f"{len(tensors)} tensors are given by position, for ({', '.join(order)}): each "
                "must come once. Only what was a Desc at creation is passed to a call."
            )
        given = dict(zip(order, tensors, strict=False)) | named
        if isinstance(self, BackwardPrimitive):
            given |= _incoming(given.pop("diff_dst", None), given)
        if "weights" in given:
            given |= named_weights(given.pop("weights"))
        for suffix in ("_scale", "_zero_point"):
            served = [
                name for name in names if name.startswith("weights") and name.endswith(suffix)
            ]
            if served and "weights" + suffix in given:
                given = dict.fromkeys(served, given.pop("weights" + suffix)) | given
        return super()._values((), given, names)


class Rnn(_Recurrent):
    """`rnn` as a primitive."""

    def __init__(
        self,
        src: object,
        cell: str,
        weights: object,
        *,
        state: object = None,
        cell_state: object = None,
        direction: str = "left2right",
        join: str = "each_layer",
        lengths: object = None,
        **options: Unpack[RnnOptions],
    ) -> None:
        sequences = {"state": state, "cell_state": cell_state, "lengths": lengths}
        network = cell, weights, direction, join
        super().__init__(RNN, *_arguments(RNN, {"src": src}, network, options, **sequences))


class RnnBackward(_Recurrent, BackwardPrimitive):
    """`rnn_backward` as a primitive."""

    def __init__(
        self,
        diff_dst: object,
        src: object,
        cell: str,
        weights: object,
        *,
        state: object = None,
        cell_state: object = None,
        direction: str = "left2right",
        join: str = "each_layer",
        lengths: object = None,
        **options: Unpack[RnnBackwardOptions],
    ) -> None:
        sequences = {"state": state, "cell_state": cell_state, "lengths": lengths}
        network = cell, weights, direction, join
        arguments = _backward_arguments(diff_dst, src, network, options, **sequences)
        BackwardPrimitive.__init__(self, _BACKWARD, *arguments)

    def _keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        try:
            if "out" in keywords:
                keywords["out"] = _by_name(keywords["out"], (), "out")
        except Error as error:
            name_the_operation(error, BACKWARD[_BACKWARD])
        return super()._keywords(keywords)
