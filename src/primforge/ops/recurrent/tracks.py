"""What both passes share: the states of all steps, and where each direction finds its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from primforge.core.dtypes import BF16, F16, S64, U8, DType
from primforge.ir.expr import Expr
from primforge.ir.stage import Write
from primforge.maths.conversions import convert
from primforge.ops.building import Context
from primforge.ops.operation import Outline, row_major
from primforge.ops.recurrent.network import (
    KEYS,
    quantizer_of,
    saved_widths,
    sizes_of,
    weight_name,
)
from primforge.ops.recurrent.script import Map, Script, Values, values_of
from primforge.ops.recurrent.settings import Settings

Now = Callable[[Values], Values]
"""Inside a loop: from a tensor over all steps to its part for the current one."""


class History(NamedTuple):
    """A state before and after each step, in the order of time, and at the two ends of a run."""

    before: Values
    after: Values
    initial: Values
    final: Values


def history_in(slots: Values, falls: bool) -> History:
    """There is a slot for each step, and one at each end for a direction to start from."""
    steps = slots.shape[0] - 2
    ends = (steps + 1, 1) if falls else (0, steps)
    return History(slots.part(0, 2 * falls, steps), slots.part(0, 1, steps), *map(slots.at, ends))


class Track(NamedTuple):
    """One direction of one layer."""

    layer: int
    direction: int
    falls: bool
    weights: dict[str, Values]
    hidden: History


class Network(Script):
    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(context)
        self.settings, self.cell = settings, settings.cell
        outlines = {
            name: Outline(layout.shape, dtype, row_major(len(layout.shape)))
            for name, (_, dtype, layout) in context.tensors.items()
            if not name.startswith("dst.")
        }
        self.sizes, self.quantizer = sizes_of(settings, outlines), quantizer_of(outlines)
        self.steps, self.batch, _ = context.shape("src")
        self.hidden_type, self.directions = self._hidden_type(), len(settings.reversals)
        shape = self.steps + 2, self.batch, self.directions * self.sizes.output
        self.slots = [self.held(f"states {at}", shape) for at in range(self.sizes.layers)]
        self.valid = self._valid() if "lengths" in context.tensors else None
        self.attention = self._attention() if self.cell.attends else None

    def _hidden_type(self) -> DType:
        """Products are fastest if the state has the weights' width, which src shows is enough."""
        source, weights = (
            self.context.tensors[at].dtype for at in ("src", weight_name(0, 0, "iter"))
        )
        is_half = source in (BF16, F16) and weights.bits <= 16 and self.real.bits == 32
        return source if self.quantizer or is_half else self.real

    def _valid(self) -> Values:
        valid = self.temporary("valid", (self.steps, self.batch), U8)
        with self.map("steps within lengths", valid.shape) as stage:
            builder = stage.builder
            is_within = builder.position(0) < convert(builder.read("lengths"), S64)
            stage.writes.append(Write(builder.add(valid.stored), is_within.cast(U8)))
        return valid.permute(0, 1, None)

    def _attention(self) -> Values:
        copy = self.temporary("attention", (self.steps, self.batch))
        self.add_up("attention", copy, self.given("attention").permute(0, 1))
        return copy.permute(0, 1, None)

    def given(self, name: str) -> Values:
        return values_of(self.context, name)

    def quantized(self, values: Values) -> Values:
        """With the hidden state's scale and zero point, if it is of integers."""
        if self.quantizer is None or not values.stored.dtype.is_integer:
            return values
        factors = (
            self.context.tensors.get(f"{self.quantizer}_{at}") for at in ("scale", "zero_point")
        )
        return Values(
            values.stored,
            *(
                each and each._replace(layout=each.layout.first_element().spread(values.shape))
                for each in factors
            ),
        )

    def held(self, name: str, shape: tuple[int, ...]) -> Values:
        """A temporary for what enters a product as the hidden state does."""
        return self.quantized(self.temporary(name, shape, self.hidden_type))

    def share(self, values: Values, direction: int) -> Values:
        """One direction's channels."""
        return values.part(-1, direction * self.sizes.output, self.sizes.output)

    def outputs(self, layer: int) -> Values:
        return self.slots[layer].part(0, 1, self.steps)

    def state_of(self, name: str, track: Track) -> Values | None:
        if name not in self.context.tensors:
            return None
        return self.place_in(Values(self.context.tensors[name]), track)

    def place_in(self, values: Values, track: Track) -> Values:
        """One track's part of the states of all."""
        if len(values.shape) == 4:
            return values.at(track.layer).at(track.direction)
        return values.at(track.layer * self.directions + track.direction)

    def track(self, layer: int, direction: int) -> Track:
        """With its initial state in place."""
        falls, names = self.settings.reversals[direction], self.context.tensors
        weights = {
            key: self.given(name)
            for key in KEYS
            if (name := weight_name(layer, direction, key)) in names
        }
        hidden = history_in(self.share(self.slots[layer], direction), falls)
        if self.sizes.first != self.sizes.output:
            first = self.held("first state", (1, self.batch, self.sizes.first))
            hidden = hidden._replace(before=first, initial=first.at(0))
        track = Track(layer, direction, falls, weights, hidden)
        state = self.state_of("state", track)
        self.add_up("initial state", hidden.initial, *([self.quantized(state)] if state else []))
        return track

    def cell_history(self, track: Track, slots: Values) -> History:
        history, state = history_in(slots, track.falls), self.state_of("cell_state", track)
        self.add_up("initial cell state", history.initial, *([state] if state else []))
        return history

    def sources(self, layer: int) -> list[Values]:
        """What each direction of a layer takes."""
        if not layer:
            return [self.given("src")] * self.directions
        below = self.outputs(layer - 1)
        shares = [self.share(below, direction) for direction in range(self.directions)]
        if self.settings.join == "last_layer":
            return shares
        if self.settings.direction == "bidirectional_sum":
            # A sum could leave the range that 8 bits were scaled for.
            dtype = self.hidden_type if self.hidden_type.is_float else self.real
            below = self.add_up("sum", self.temporary("sum", shares[0].shape, dtype), *shares)
        return [below] * self.directions

    def saved_parts(self, workspace: Values, track: Track) -> dict[str, Values]:
        own, parts, first = workspace.at(track.layer * self.directions + track.direction), {}, 0
        for name, width in saved_widths(self.settings, self.sizes).items():
            parts[name], first = own.part(-1, first, width), first + width
        return parts

    def is_plain(self, workspace: Values) -> bool:
        """Whether a loop can use it where it is."""
        return workspace.stored.dtype is self.real and not workspace.stored.layout.is_blocked

    def gates(self, values: Values, axis: int = -1) -> dict[str, Values]:
        size = self.sizes.hidden
        return {
            name: values.part(axis, at * size, size) for at, name in enumerate(self.settings.gates)
        }

    def peepholes(self, values: Values | None) -> dict[str, Values]:
        if values is None:
            return {}
        size, is_flat = self.sizes.hidden, len(values.shape) == 1
        return {
            name: values.part(0, at * size, size) if is_flat else values.at(at)
            for at, name in enumerate(self.settings.peepholes)
        }

    def is_valid(self, stage: Map, now: Now) -> Expr | None:
        return None if self.valid is None else stage.builder.operand(now(self.valid).stored) != 0


def read_each(stage: Map, named: dict[str, Values]) -> dict[str, Expr]:
    return {name: stage.read(each) for name, each in named.items()}
