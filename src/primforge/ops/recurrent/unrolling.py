"""Back through time: a loop finds the gradients of all gates, and the rest are whole products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, where
from primforge.ops.building import Context
from primforge.ops.recurrent.cells import GATE, Maths, kept_share
from primforge.ops.recurrent.network import weight_name
from primforge.ops.recurrent.script import Map, Values
from primforge.ops.recurrent.settings import Settings
from primforge.ops.recurrent.tracks import History, Network, Now, Track, read_each


class _Pass(NamedTuple):
    """One track's tensors. All but the last three have an axis of time."""

    track: Track
    saved: dict[str, Values]
    incoming: Values
    gates: Values
    """The gradient of the input's product."""
    late: Values
    """That of the state's, which is the same unless the reset gate applies to it."""
    inner: Values
    """What the projection or the candidate's weights multiplied."""
    projected: Values
    """The gradient of the projection's product."""
    attended: Values
    """Each channel's share of the attention's gradient."""
    cells: History | None
    state: Values
    """The gradient that reaches a step from the next."""
    cell_state: Values


def _or_else(valid: Expr | None, value: Expr, otherwise: Expr) -> Expr:
    return value if valid is None else where(valid, value, otherwise)


class Unrolling(Network):
    def __init__(self, settings: Settings, context: Context, wanted: Mapping[str, Values]) -> None:
        super().__init__(settings, context)
        self.wanted = wanted

    def run(self, workspace: Values) -> None:
        layers, directions = range(self.sizes.layers), range(self.directions)
        for layer in layers:
            for direction in directions:
                saved = self.saved_parts(workspace, self.track(layer, direction))["outputs"]
                self.add_up("saved states", self.share(self.outputs(layer), direction), saved)
        incoming = self.between(self.sizes.layers, self.settings.concatenates)
        given = [self.given("diff_dst")] if "diff_dst" in self.context.tensors else []
        self.add_up("incoming gradient", incoming, *given)
        are_apart = self.settings.join == "last_layer" and self.directions > 1
        for layer in reversed(layers):
            below = self.between(layer, self.settings.concatenates or are_apart) if layer else None
            below = below or self.wanted.get("src")
            for direction, source in enumerate(self.sources(layer)):
                track, is_wide = (
                    self.track(layer, direction),
                    incoming.shape[-1] > self.sizes.output,
                )
                own = self.share(incoming, direction) if is_wide else incoming
                gates = self.run_track(track, source, own, self.saved_parts(workspace, track))
                if below:
                    result = self.share(below, direction) if layer and are_apart else below
                    addend = result if direction and result is below else None
                    weights = track.weights["layer"].permute(1, 0)
                    self.product("gradient of the inputs", result, gates, weights, addend)
            incoming = below or incoming

    def between(self, layer: int, is_wide: bool) -> Values:
        """For the gradient of what a layer takes."""
        shape = self.steps, self.batch, self.sizes.output * (1 + is_wide)
        return self.temporary(f"gradient between layers {layer % 2}", shape)

    def start(self, track: Track, incoming: Values, saved: dict[str, Values]) -> _Pass:
        size, output, cell = self.sizes.hidden, self.sizes.output, self.cell
        width, projects = len(cell.gates) * size, "projection" in track.weights

        def over_time(name: str, width: int) -> Values:
            return self.temporary(name, (self.steps, self.batch, width))

        def carried(name: str, width: int) -> Values:
            given, shape = self.state_of(f"diff_{name}", track), (self.batch, width)
            result = self.temporary(f"gradient of {name}", shape)
            return self.add_up("gradient at the end", result, *([given] if given else []))

        cells = None
        if cell.is_lstm:
            slots = self.temporary("cells", (self.steps + 2, self.batch, size))
            cells = self.cell_history(track, slots)
            self.add_up("saved cell states", cells.after, saved["cells"])
        gates = over_time("gradient of gates", width)
        has_inner = projects or (cell.is_gru and not cell.resets_late)
        return _Pass(
            track, saved, incoming, gates,
            over_time("gradient of late gates", width) if cell.resets_late else gates,
            self.held("inner", (self.steps * has_inner, self.batch, size)),
            over_time("gradient of projected", output * projects),
            over_time("attended", size * cell.attends),
            cells, carried("state", output), carried("cell_state", size * cell.is_lstm),
        )  # fmt: skip

    def run_track(
        self, track: Track, source: Values, incoming: Values, saved: dict[str, Values]
    ) -> Values:
        """Returns the gradient of the input's product."""
        own, size = self.start(track, incoming, saved), self.sizes.hidden
        before, addend = own.state, own.state if self.valid or self.cell.is_gru else None
        if self.sizes.first != self.sizes.output:
            before = self.temporary("gradient of first state", (self.batch, self.sizes.first))
        with self.loop("steps, backward", self.steps, not track.falls) as now:
            gates, weights = now(own.late), track.weights["iter"].permute(1, 0)
            if own.cells:
                self.lstm(own, own.cells, now)
            elif self.cell.is_gru:
                self.gru(own, now)
            else:
                self.vanilla(own, now)
            if self.cell.is_gru and not self.cell.resets_late:
                self.reset(own, now)
                gates, weights = (each.part(-1, 0, 2 * size) for each in (gates, weights))
            self.product("gradient of the state", before, gates, weights, addend)
        for name, gradient in (("state", before), ("cell_state", own.cell_state)):
            if result := self.wanted.get(name):
                self.add_up(f"gradient of {name}", self.place_in(result, track), gradient)
        if result := self.wanted.get("attention"):
            is_first = track.layer + 1 == self.sizes.layers and not track.direction
            result = result.permute(0, 1, None)
            self.total("gradient of attention", result, (2,), own.attended, adds=not is_first)
        if weight_name(0, 0, "layer") in self.wanted:
            self.weights(own, source)
        return own.gates

    def arriving(self, stage: Map, own: _Pass, now: Now, valid: Expr | None) -> Expr:
        """The gradient of a step's state. Past the end of a sequence it goes on unchanged."""
        carried = stage.read(own.state)
        if valid is not None:
            stage.write(own.state, where(valid, 0, carried))
        return stage.read(now(own.incoming)) + carried

    def write_gates(
        self, stage: Map, valid: Expr | None, result: Values, gradients: Mapping[str, Expr]
    ) -> None:
        for name, gradient in gradients.items():
            stage.write(self.gates(result)[name], _or_else(valid, gradient, stage.zero))

    def vanilla(self, own: _Pass, now: Now) -> None:
        with self.map("cell, backward", own.state.shape) as stage:
            maths, valid = Maths(self.settings, stage.builder), self.is_valid(stage, now)
            gate = maths.gate(GATE, stage.read(now(own.saved["gates"])))
            gradient = maths.through(gate, self.arriving(stage, own, now, valid))
            self.write_gates(stage, valid, now(own.gates), {"h": gradient})

    def lstm(self, own: _Pass, cells: History, now: Now) -> None:
        shape, weights, wide = own.cell_state.shape, own.track.weights, None
        if projection := weights.get("projection"):
            with self.map("projection, backward", own.state.shape) as stage:
                valid = self.is_valid(stage, now)
                arriving = _or_else(valid, self.arriving(stage, own, now, valid), stage.zero)
                stage.write(now(own.projected), arriving)
            wide = self.temporary("gradient before the projection", shape)
            self.product("projection, backward", wide, now(own.projected), projection.permute(1, 0))
        with self.map("cell, backward", shape) as stage:
            maths, valid = Maths(self.settings, stage.builder), self.is_valid(stage, now)
            peepholes = read_each(stage, self.peepholes(weights.get("peephole")))
            before, carried = stage.read(now(cells.before)), stage.read(own.cell_state)
            totals = read_each(stage, self.gates(now(own.saved["gates"])))
            gates, _, squashed, output = maths.lstm(totals, peepholes, before)
            arriving = stage.read(wide) if wide else self.arriving(stage, own, now, valid)
            found = {"o": maths.through(gates["o"], arriving * squashed.value), "f": stage.zero}
            cell = carried + maths.through(squashed, arriving * gates["o"].value)
            cell = cell + found["o"] * peepholes["o"] if peepholes else cell
            admitted = gates["g"].value - before if self.cell.couples else gates["g"].value
            for name, factor in (("i", admitted), ("g", gates["i"].value), ("f", before)):
                if name in gates:
                    found[name] = maths.through(gates[name], cell * factor)
            cell *= kept_share(gates)
            if peepholes:
                cell += found["i"] * peepholes["i"] + found["f"] * peepholes["f"]
            self.write_gates(stage, valid, now(own.gates), found)
            stage.write(own.cell_state, _or_else(valid, cell, carried))
            if wide:
                stage.write(now(own.inner), _or_else(valid, output, stage.zero))

    def gru(self, own: _Pass, now: Now) -> None:
        with self.map("cell, backward", own.state.shape) as stage:
            maths, valid = Maths(self.settings, stage.builder), self.is_valid(stage, now)
            resets_late, carried = self.cell.resets_late, stage.read(own.state)
            late = read_each(stage, self.gates(now(own.saved["late"])) if resets_late else {})
            gates = maths.gru(read_each(stage, self.gates(now(own.saved["gates"]))), late)
            arriving, kept = stage.read(now(own.incoming)) + carried, gates["z"].value
            of_kept = arriving * (stage.read(now(own.track.hidden.before)) - gates["n"].value)
            if self.attention:
                stage.write(now(own.attended), _or_else(valid, -of_kept * kept, stage.zero))
                rest = 1 - stage.read(now(self.attention))
                kept, of_kept = kept * rest, of_kept * rest
            found = {"z": maths.through(gates["z"], of_kept)}
            found["n"] = maths.through(gates["n"], arriving * (1 - kept))
            if resets_late:
                found["r"] = maths.through(gates["r"], found["n"] * late["n"])
                of_late = found | {"n": found["n"] * gates["r"].value}
                self.write_gates(stage, valid, now(own.late), of_late)
            self.write_gates(stage, valid, now(own.gates), found)
            stage.write(own.state, _or_else(valid, arriving * kept, carried))

    def reset(self, own: _Pass, now: Now) -> None:
        product = self.temporary("gradient of reset", own.state.shape)
        weights = self.gates(own.track.weights["iter"], 0)["n"].permute(1, 0)
        self.product("reset state, backward", product, self.gates(now(own.gates))["n"], weights)
        with self.map("reset, backward", product.shape) as stage:
            maths, valid = Maths(self.settings, stage.builder), self.is_valid(stage, now)
            gate = maths.gate(GATE, stage.read(self.gates(now(own.saved["gates"]))["r"]))
            arriving, before = stage.read(product), stage.read(now(own.track.hidden.before))
            found = {"r": maths.through(gate, arriving * before)}
            self.write_gates(stage, valid, now(own.gates), found)
            stage.write(now(own.inner), _or_else(valid, gate.value * before, stage.zero))
            carried = stage.read(own.state)
            stage.write(own.state, _or_else(valid, carried + arriving * gate.value, carried))

    def cleaned(self, values: Values) -> Values:
        """With the steps and the batch fit to be one axis, and 0 past the end of a sequence."""
        (steps, batch, _), dtype = values.stored.layout.dimensions, values.stored.dtype
        is_even = steps.stride == batch.size * batch.stride and not (steps.blocks or batch.blocks)
        if is_even and not self.valid and not any(values[1:]):
            return values
        is_exact = dtype.is_float and dtype.bits > 8 and not any(values[1:])
        copy = self.temporary("rows", values.shape, dtype if is_exact else None)
        with self.map("rows of all steps", copy.shape) as stage:
            valid = self.is_valid(stage, lambda each: each)
            stage.write(copy, _or_else(valid, stage.read(values), stage.zero))
        return copy

    def weights(self, own: _Pass, source: Values) -> None:
        track, size, width = own.track, self.sizes.hidden, own.gates.shape[-1]
        wanted = {key: self.wanted[weight_name(*track[:2], key)] for key in track.weights}

        def product(key: str, result: Values, gradient: Values, inputs: Values) -> None:
            self.product(f"gradient of {key}", result, gradient.seen(_across), inputs.seen(_across))

        product("layer", wanted["layer"], own.gates, self.cleaned(source))
        result, gradient = wanted["iter"], own.late
        if self.cell.is_gru and not self.cell.resets_late:
            product("iter", self.gates(result, 0)["n"], self.gates(gradient)["n"], own.inner)
            result, gradient = result.part(0, 0, 2 * size), gradient.part(-1, 0, 2 * size)
        product("iter", result, gradient, self.cleaned(track.hidden.before))
        if "projection" in wanted:
            product("projection", wanted["projection"], own.projected, own.inner)
        if bias := wanted.get("bias"):
            self.total("gradient of bias", bias.part(0, 0, width), (0, 1), own.gates)
            if bias.shape[0] > width:
                late = self.gates(own.late)["n"]
                self.total("gradient of bias", bias.part(0, width, size), (0, 1), late)
        if bias := wanted.get("iter_bias"):
            self.total("gradient of iter_bias", bias, (0, 1), own.late)
        for name, result in self.peepholes(wanted.get("peephole")).items():
            assert own.cells is not None
            cells = self.cleaned(own.cells.after if name == "o" else own.cells.before)
            self.total("gradient of peephole", result, (0, 1), self.gates(own.gates)[name], cells)


def _across(layout: Layout) -> Layout:
    """From (steps, batch, channels) to (channels, steps x batch)."""
    steps, batch, channels = layout.dimensions
    return Layout((channels, Dimension(steps.size * batch.size, batch.stride)), layout.offset)
