"""The arguments of a recurrent network that are not tensors, and the table of its cells."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from primforge.core import checks
from primforge.core.errors import InvalidArgument, unknown_name
from primforge.core.foreign import is_text, plain_list, plain_text, shown
from primforge.maths.activations import ACTIVATIONS

Function: TypeAlias = tuple[str, float | None, float | None]
"""An element-wise algorithm, with its alpha and beta."""


class Cell(NamedTuple):
    gates: str
    """A letter for each, in PyTorch's order."""
    functions: tuple[str, ...]
    """Of the gates, of the candidate, and of the cell state."""
    resets_late: bool = False
    """The reset gate applies to the state's product, and not to the state."""
    attends: bool = False
    couples: bool = False
    """The forget gate is one minus the input gate."""

    @property
    def is_lstm(self) -> bool:
        return len(self.gates) == 4

    @property
    def is_gru(self) -> bool:
        return len(self.gates) == 3


_LSTM, _GRU = Cell("ifgo", ("logistic", "tanh", "tanh")), Cell("rzn", ("logistic", "tanh"))
CELLS = {
    "vanilla_rnn": Cell("h", ("tanh",)),
    "vanilla_lstm": _LSTM,
    "coupled_lstm": _LSTM._replace(couples=True),
    "vanilla_gru": _GRU,
    "lbr_gru": _GRU._replace(resets_late=True),
    "vanilla_augru": _GRU._replace(attends=True),
    "lbr_augru": _GRU._replace(resets_late=True, attends=True),
}
_DIRECTIONS = ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")
_SPELLINGS = {
    **{name.removeprefix("vanilla_"): name for name in CELLS},
    "vanilla": "vanilla_rnn",
    **{name.removeprefix("bidirectional_"): name for name in _DIRECTIONS},
    **{f"unidirectional_{name}": name for name in _DIRECTIONS[:2]},
    "bidirectional": "bidirectional_concat",
}
# By the number of gates, with the peepholes last.
_ORDERS = {
    "pytorch": ("h", "rzn", "ifgo", "ifo"),
    "onednn": ("h", "zrn", "ifgo", "ifo"),
    "onnx": ("h", "zrn", "iofg", "iof"),
}


class Settings(NamedTuple):
    kind: str
    direction: str
    join: str
    gate_order: str
    functions: tuple[Function, ...]
    alpha: None
    """It has become a part of `functions`."""
    clip: float | None

    @property
    def cell(self) -> Cell:
        return CELLS[self.kind]

    @property
    def gates(self) -> str:
        """In the order in which the weights have them."""
        count = len(self.cell.gates)
        return next(each for each in _ORDERS[self.gate_order] if len(each) == count)

    @property
    def peepholes(self) -> str:
        return _ORDERS[self.gate_order][-1]

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each direction, whether it starts from the last step."""
        return {"left2right": (False,), "right2left": (True,)}.get(self.direction, (False, True))

    @property
    def concatenates(self) -> bool:
        return self.direction == "bidirectional_concat"


def _spelled(given: Any, argument: str, known: Any) -> str:
    name = plain_text(given).lower() if is_text(given) else ""
    if (name := _SPELLINGS.get(name, name)) not in known:
        raise unknown_name(
            argument,
            given,
            [*known, *(at for at in _SPELLINGS if at not in known and _SPELLINGS[at] in known)],
        )
    return name


def cell_name(given: Any) -> str:
    return _spelled(given, "cell", CELLS)


def _function(given: Any) -> Function:
    name, *numbers = plain_list(given) or [given]
    entry = ACTIVATIONS[checks.choice(name, "activation", ACTIVATIONS)]
    if len(numbers) > 2:
        raise InvalidArgument(
            f"activation has {shown(given)}: each entry must be a name, or (name, alpha, beta)."
        )
    alpha, beta = (
        None if each is None else float(checks.number(each, f"activation's {argument}"))
        for argument, each in zip(("alpha", "beta"), (*numbers, None, None), strict=False)
    )
    for argument, value, default in (("alpha", alpha, entry.alpha), ("beta", beta, entry.beta)):
        if value and default is None:
            raise InvalidArgument(
                f"{argument} is {value}, and the activation {entry.name} has none. Leave it out."
            )
    return entry.name, alpha, beta


def _functions(kind: str, activation: Any, alpha: Any) -> tuple[Function, ...]:
    usual = CELLS[kind].functions
    listed = usual if activation is None else plain_list(activation) or [activation]
    if len(listed) != len(usual):
        raise InvalidArgument(
            f"activation is {shown(activation)}, and {kind} has {len(usual)}, by default "
            f"{list(usual)}. Give a list of as many, or leave it out."
        )
    if alpha is None:
        return tuple(map(_function, listed))
    if len(listed) > 1 or not is_text(listed[0]):
        raise InvalidArgument(
            "alpha is given, and belongs to the one named activation of a vanilla_rnn. Leave it "
            "out, and give activation as a list of (name, alpha, beta)."
        )
    return (_function((listed[0], checks.number(alpha, "alpha"))),)


def settings_of(*given: Any) -> Settings:
    cell, direction, join, gate_order, activation, alpha, clip = given
    kind = cell_name(cell)
    return Settings(
        kind,
        _spelled(direction, "direction", _DIRECTIONS),
        checks.choice(join, "join", ("each_layer", "last_layer")),
        checks.choice(gate_order, "gate_order", _ORDERS),
        _functions(kind, activation, alpha),
        None,
        None if clip is None else float(checks.number(clip, "clip", 0)),
    )
