"""A graph for one engine and one set of sizes. To the rest of the library it is one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from primforge.api.backend import Backend
from primforge.api.dispatch import Caller, Prepared, Result, byte_span, log_of_graphs
from primforge.api.memory import Array
from primforge.api.request import Request
from primforge.api.resolve import Placed, overlaps_itself
from primforge.core.description import Desc, element_type, layout_of, simplified
from primforge.core.dtypes import F32, DType
from primforge.core.errors import InvalidArgument, unknown_name
from primforge.graph.arena import ARENA, placed_launches
from primforge.graph.constants import Constants, Supply
from primforge.graph.logged import LoggedProgram, Report, awaited, reported
from primforge.graph.lowering import Lowered, Lowerer
from primforge.graph.nodes import Outputs
from primforge.graph.pools import Pools
from primforge.ir.launch import Launch, Schedule, in_order
from primforge.ir.stage import Access
from primforge.ops.operation import Operation
from primforge.targets.cpu import team


class _Whole(Operation):
    name = "graph"
    inputs = main = ()


WHOLE = _Whole()


class HostProgram(NamedTuple):
    words: Array
    arena_bytes: int
    logged: Sequence[tuple[Array, Report]] = ()
    """If there is a log, the kernels that run in the place of `words`."""


def with_an_arena(launch: Callable[..., Any], pools: Pools) -> Callable[..., Any]:
    """The runner keeps only a small scratch between calls, and a model's may be large."""

    def run(program: HostProgram, *arguments: Any) -> Any:
        arena = pools.take_arena(program.arena_bytes)
        try:
            if not program.logged:
                return launch(program.words, *arguments, arena)
            for words, report in program.logged:
                result = reported(functools.partial(launch, words, *arguments, arena), report)
            return result
        finally:
            pools.return_arena(arena)

    return run


def input_buffer(name: str) -> str:
    return f"input {name!r}"


def check_input(name: str, desc: Desc, dtype: str, shape: Sequence[int | None]) -> None:
    if dtype != desc.dtype:
        raise InvalidArgument(
            f"{name} is {dtype}, and the graph was made for {desc.dtype}. Convert it with "
            f"pf.reorder(x, dtype={desc.dtype!r})."
        )
    if len(shape) != len(desc.shape) or any(
        wanted not in (None, size) for wanted, size in zip(desc.shape, shape, strict=True)
    ):
        raise InvalidArgument(
            f"{name} has shape {tuple(shape)}, and the graph was made for {desc.shape}. "
            "Describe a size that varies as None."
        )


def _is_alike(first: Placed, second: Placed) -> bool:
    return first.layout.is_empty or (
        first.dtype is second.dtype and simplified(first.layout) == simplified(second.layout)
    )


def _kernels(lowered: Lowered) -> list[tuple[int, str, Launch]]:
    """Each with the number and the label of its step."""
    return [
        (step, task.label, each)
        for step, task in enumerate(lowered.tasks, 1)
        for each in placed_launches(task, lowered.offsets)
    ]


class Specialised(Caller):
    def __init__(
        self,
        descs: Mapping[str, Desc],
        shapes: Mapping[str, tuple[int, ...]],
        outputs: Outputs,
        backend: Backend,
        store: Constants,
    ) -> None:
        """`outputs` have been through the passes. `shapes` are as `with_sizes` took them."""
        self.descs = {input_buffer(name): desc for name, desc in descs.items()}
        self.inputs = {
            name: Placed(element_type(desc), layout_of(desc, shapes.get(name)))
            for name, desc in descs.items()
        }
        self.results = {
            name: Placed(node.dtype, arrangement.layout(node.shape))
            for name, (node, arrangement) in outputs.items()
        }
        self.outputs, supply = outputs, Supply(store, backend)
        self._lowerer = Lowerer(outputs, backend, supply)
        self.lowered = self._lower(self.inputs, self.results)
        super().__init__(Request(WHOLE, (), tuple(self.descs), save=True), backend, supply.buffers)
        if backend.device is None:
            self.launch = with_an_arena(team.launch_function(), store.pools)
            self.allocate = store.pools.result
        self._program = self._link(self.lowered, list(self.results))

    def described_type(self, name: str) -> DType | None:
        return element_type(self.descs[name]) if name in self.descs else None

    def promised_scratchpad(self) -> int:
        """Other strides may need more, and the call then takes its own."""
        return 0

    def is_weak(self, number: int) -> bool:
        return False

    def _lower(
        self, inputs: Mapping[str, Placed], results: Mapping[str, Placed], *exceptions: Any
    ) -> Lowered:
        return self._lowerer.lower(
            {name: Access(input_buffer(name), *each) for name, each in inputs.items()},
            {name: Access(f"output {name!r}", *each) for name, each in results.items()},
            *exceptions,
        )

    def _buffers(self, fresh: Sequence[str], outs: Sequence[str] = ()) -> list[str]:
        """In the order in which a call passes them."""
        given, made = ([f"output {name!r}" for name in each] for each in (outs, fresh))
        return [*self.names, *given, *self.constants, *made]

    def _link(self, lowered: Lowered, fresh: Sequence[str], outs: Sequence[str] = ()) -> Any:
        kernels = _kernels(lowered)
        launches = [launch for *_, launch in kernels]
        buffers, size = self._buffers(fresh, outs), lowered.arena_bytes
        logged: list[tuple[Launch, Report]] = []
        if log := log_of_graphs():
            line = functools.partial(log.kernel_of_a_graph, self.backend.name)
            for number, turn in in_order(launches):
                report = functools.partial(line, *kernels[number])
                logged.append((launches[number].at_turn(turn), report))
        if (device := self.backend.device) is None:
            singly = [(self._words([each], buffers), report) for each, report in logged]
            return HostProgram(self._words(launches, buffers), size, singly)
        program = self.backend.link(Schedule(launches, {ARENA: size}), buffers)
        if logged:
            return LoggedProgram(program, [report for _, report in logged], device)
        first = len(self.names) + len(outs)
        return device.replayed(program, range(first, first + len(self.constants)))

    def _words(self, launches: list[Launch], buffers: Sequence[str]) -> Any:
        return self.backend.link(Schedule(launches), [*buffers, ARENA])

    def _check_out(self, name: str, out: Placed) -> None:
        if name not in self.results:
            raise unknown_name("a key of out", name, self.results)
        dtype, layout = self.results[name]
        if (out.dtype.name, out.layout.shape) != (dtype.name, layout.shape):
            raise InvalidArgument(
                f"out has {out.dtype.name} of shape {out.layout.shape} for {name!r}, which is "
                f"{dtype.name} of shape {layout.shape}: they must be equal. Correct or omit it."
            )
        if not out.layout.is_empty and overlaps_itself(out.layout):
            raise InvalidArgument(
                f"out has elements that overlap for {name!r}. Each needs a place of its own: pass "
                "a dense array."
            )

    def prepare(
        self,
        forms: Sequence[Placed | None],
        fields: Sequence[str],
        overlapped: Sequence[str] = (),
        misaligned: Sequence[int] = (),
    ) -> Prepared:
        given = [form for form in forms if form]
        inputs = dict(zip(self.inputs, given, strict=False))
        outs = dict(zip(fields, given[len(inputs) :], strict=True))
        for (name, desc), (dtype, layout) in zip(self.descs.items(), given, strict=False):
            check_input(name, desc, dtype.name, layout.shape)
        for name, out in outs.items():
            self._check_out(name, out)
        fresh, program = [name for name in self.results if name not in outs], self._program
        if outs or misaligned or not all(map(_is_alike, given, self.inputs.values())):
            buffers = self._buffers(fresh, fields)
            unaligned = {buffers[number] for number in misaligned}
            lowered = self._lower(inputs, self.results | outs, overlapped, unaligned)
            program = self._link(lowered, fresh, fields)
        results = tuple(
            Result(name, self.results[name], byte_span(self.results[name])[1], as_tensor=False)
            for name in fresh
        )
        spans = tuple(map(byte_span, given)) if outs else ()
        return Prepared(program, results, None, F32, spans, frozenset())

    def profile(self, values: Sequence[Any]) -> list[tuple[str, str, float]]:
        """Each kernel's label, name and seconds, in one run on inputs that lie as described."""
        kernels = _kernels(self.lowered)
        launches = [launch for *_, launch in kernels]
        order, seconds = list(in_order(launches)), [list[float]() for _ in launches]
        runs = self._runs(values, [launches[number].at_turn(turn) for number, turn in order])
        for (number, _), run in zip(order, runs, strict=True):
            reported(run, seconds[number].append)
        return [
            (label, launch.implementation, sum(each))
            for (_, label, launch), each in zip(kernels, seconds, strict=True)
        ]

    def _runs(self, values: Sequence[Any], launches: list[Launch]) -> list[Callable[[], object]]:
        if (device := self.backend.device) is None:
            _, *arguments = self.arguments(values, {})
            buffers, size = self._buffers(list(self.results)), self.lowered.arena_bytes
            programs = [HostProgram(self._words([each], buffers), size) for each in launches]
            # Being given back last, the arena is also the one that the next kernel takes.
            return [functools.partial(self.launch, each, *arguments) for each in programs]
        from primforge.api.device_calls import DeviceCall  # Most processes never need it.

        call = DeviceCall(self, values, {}, None)
        device.wait(call.queue)
        launchers = call.launchers(call.queue, singly=True)
        return [functools.partial(awaited, each, device, call.queue) for each in launchers]
