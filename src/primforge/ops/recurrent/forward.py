"""rnn: one product for the inputs of all steps, then a product and a map for each step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from primforge.core import checks
from primforge.core.dtypes import DType
from primforge.ir.expr import Expr, multiply_add, where
from primforge.ir.stage import Packable, Plan
from primforge.ops.building import Context, real_type
from primforge.ops.matmul import packable_weights
from primforge.ops.operation import Operation, Outline, Outlines, row_major
from primforge.ops.recurrent import network
from primforge.ops.recurrent.cells import GATE, Maths
from primforge.ops.recurrent.script import Map, Values, at_every_step
from primforge.ops.recurrent.settings import Settings, settings_of
from primforge.ops.recurrent.tracks import History, Network, Now, Track, read_each


class Forward(Network):
    def run(self, workspace: Values | None) -> None:
        """Fill the states of all steps, the final ones if they are results, and a workspace."""
        for layer in range(self.sizes.layers):
            for direction, source in enumerate(self.sources(layer)):
                track = self.track(layer, direction)
                self.run_track(track, source, workspace and self.saved_parts(workspace, track))

    def biases(self, track: Track) -> tuple[Values | None, Values | None]:
        """Of the input's product and, if the reset gate applies to that, of the state's."""
        size, width = self.sizes.hidden, len(self.cell.gates) * self.sizes.hidden
        bias, own = track.weights.get("bias"), track.weights.get("iter_bias")
        extra = bias.part(0, width, size) if bias and bias.shape[0] > width else None
        bias = bias and bias.part(0, 0, width)
        first, second = [bias] if bias else [], [own] if own else []
        if not self.cell.resets_late:
            first, second = first + second, []
        sums = [
            terms[0]
            if len(terms) == 1 and not any(terms[0][1:]) and not (extra and number)
            else self.add_up("bias", self.temporary(f"bias {number}", (width,)), *terms)
            if terms or (extra and number)
            else None
            for number, terms in enumerate((first, second))
        ]
        if extra and sums[1]:
            candidate = self.gates(sums[1])["n"]
            self.add_up("bias of the candidate", candidate, candidate, extra)
        return sums[0], sums[1]

    def run_track(self, track: Track, source: Values, saved: dict[str, Values] | None) -> None:
        steps, size = self.steps, self.sizes.hidden
        shape, (bias, late_bias) = (self.batch, len(self.cell.gates) * size), self.biases(track)
        inputs = saved["gates"] if saved else self.temporary("inputs", (steps, *shape))
        self.product("inputs of all steps", inputs, source, track.weights["layer"], bias)
        # What is not saved stays in one place, and so in the cache.
        totals = at_every_step(self.temporary("gates", shape), steps)
        if saved:
            totals = saved["late" if self.cell.resets_late else "gates"]
        cells = None
        if self.cell.is_lstm:
            slots = self.temporary("cells", (*[steps + 2] * bool(saved), self.batch, size))
            cells = self.cell_history(track, slots if saved else at_every_step(slots, steps + 2))
        with self.loop("steps", steps, track.falls) as now:
            if self.cell.is_gru and not self.cell.resets_late:
                self.reset_first(track, now, now(inputs), now(totals))
            else:
                addend = late_bias if self.cell.resets_late else now(inputs)
                state = now(track.hidden.before)
                self.product("state", now(totals), state, track.weights["iter"], addend)
            if cells:
                self.lstm(track, now, now(totals), cells)
            elif self.cell.resets_late:
                self.gru(track, now, now(inputs), now(totals))
            elif self.cell.is_gru:
                self.gru(track, now, now(totals), None)
            else:
                with self.map("cell", shape) as stage:
                    gate = Maths(self.settings, stage.builder).gate(GATE, stage.read(now(totals)))
                    self.advance(stage, now, track.hidden, gate.value)
        if final := self.state_of("dst.state", track):
            self.add_up("final state", self.quantized(final), track.hidden.final)
        if cells and (final := self.state_of("dst.cell_state", track)):
            self.add_up("final cell state", final, cells.final)
        if saved:
            self.add_up("save the states", saved["outputs"], track.hidden.after)
            if cells:
                self.add_up("save the cell states", saved["cells"], cells.after)

    def advance(self, stage: Map, now: Now, history: History, value: Expr) -> None:
        """Past the end of its sequence, a state stays as it is."""
        if (valid := self.is_valid(stage, now)) is not None:
            value = where(valid, value, stage.read(now(history.before)))
        stage.write(now(history.after), value)

    def lstm(self, track: Track, now: Now, totals: Values, cells: History) -> None:
        shape, projection = (self.batch, self.sizes.hidden), track.weights.get("projection")
        with self.map("cell", shape) as stage:
            step = Maths(self.settings, stage.builder).lstm(
                read_each(stage, self.gates(totals)),
                read_each(stage, self.peepholes(track.weights.get("peephole"))),
                stage.read(now(cells.before)),
            )
            self.advance(stage, now, cells, step.cell)
            if projection is None:
                self.advance(stage, now, track.hidden, step.output)
                return
            stage.write(wide := self.held("before the projection", shape), step.output)
        if self.valid is None:
            self.product("projection", now(track.hidden.after), wide, projection)
            return
        narrow = self.temporary("projected", (self.batch, self.sizes.output))
        self.product("projection", narrow, wide, projection)
        with self.map("state", narrow.shape) as stage:
            self.advance(stage, now, track.hidden, stage.read(narrow))

    def reset_first(self, track: Track, now: Now, inputs: Values, totals: Values) -> None:
        """The candidate's product must wait for the reset gate."""
        size, state, weights = self.sizes.hidden, now(track.hidden.before), track.weights["iter"]
        result, addend = (each.part(-1, 0, 2 * size) for each in (totals, inputs))
        self.product("state", result, state, weights.part(0, 0, 2 * size), addend)
        with self.map("reset", state.shape) as stage:
            gate = Maths(self.settings, stage.builder).gate(
                GATE, stage.read(self.gates(totals)["r"])
            )
            stage.write(reset := self.held("reset", state.shape), gate.value * stage.read(state))
        result, addend = (self.gates(each)["n"] for each in (totals, inputs))
        self.product("reset state", result, reset, self.gates(weights, 0)["n"], addend)

    def gru(self, track: Track, now: Now, totals: Values, late: Values | None) -> None:
        with self.map("cell", (self.batch, self.sizes.hidden)) as stage:
            gates = Maths(self.settings, stage.builder).gru(
                read_each(stage, self.gates(totals)),
                read_each(stage, self.gates(late) if late else {}),
            )
            kept, before = gates["z"].value, stage.read(now(track.hidden.before))
            if self.attention:
                kept *= 1 - stage.read(now(self.attention))
            value = multiply_add(kept, before, (1 - kept) * gates["n"].value)
            self.advance(stage, now, track.hidden, value)

    def joined(self, stage: Map) -> Expr:
        """The result before its post-ops."""
        outputs = self.outputs(self.sizes.layers - 1)
        if self.settings.direction == "bidirectional_sum":
            value = stage.read(self.share(outputs, 0)) + stage.read(self.share(outputs, 1))
        else:
            value = stage.read(outputs)
        valid = self.is_valid(stage, lambda values: values)
        return value if valid is None else where(valid, value, 0)


class Rnn(Operation):
    name = "rnn"
    keyword_only = ("state", "cell_state", "lengths", "attention", *network.HIDDEN)
    inputs = ("src", *keyword_only)

    def parameters(self, *given: Any) -> tuple[Any, ...]:
        return (*settings_of(*given[:-1]), checks.flag(given[-1], "save"))

    def saves(self, parameters: Any) -> bool:
        return True  # There are always several results.

    def completed(self, results: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(("dst", "state", "cell_state")) | results

    def main_names(self, names: Iterable[str]) -> list[str]:
        return ["src", *network.weight_names(names)]

    def results(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        settings = Settings(*parameters[:-1])
        sizes = network.sizes_of(settings, tensors)
        results = network.result_outlines(settings, tensors, sizes)
        if parameters[-1]:
            types = [tensors[name].dtype for name in self.main_names(tensors)]
            dtype = real_type(types, results["dst"].dtype)
            shape = network.workspace_shape(settings, sizes)
            results["workspace"] = Outline(shape, dtype, row_major(4))
        return results

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        source, found = tensors["src"], dict[str, Packable]()
        held = source if network.quantizer_of(tensors) else source._replace(dtype=real)
        for name in network.weight_names(tensors):
            if name.endswith(network.MATRICES):
                own = {
                    at.replace(name, "weights"): each
                    for at, each in tensors.items()
                    if at.startswith(name)
                }
                left = source if name.startswith("weights[0]") and name.endswith("layer") else held
                roles = packable_weights({**own, "src": left}, real, 0, (1,))
                found |= {at.replace("weights", name): role for at, role in roles.items()}
        return found

    def plan(self, parameters: Any, context: Context) -> Plan:
        forward, saved = Forward(Settings(*parameters[:-1]), context), None
        if wanted := context.tensors.get("dst.workspace"):
            saved = Values(wanted)
            saved = saved if forward.is_plain(saved) else forward.temporary("saved", saved.shape)
        forward.run(saved)
        if wanted and saved and saved.stored != wanted:
            forward.add_up("save", Values(wanted), saved)
        with forward.map("result", context.shape("dst")) as stage:
            stage.writes.append(stage.builder.finish(forward.joined(stage)))
        return forward.plan()
