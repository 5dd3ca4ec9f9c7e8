"""A call made ready on an engine: its primitive, its filled tensors, and a way to run it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import primforge as pf
from primforge.bench.buffers import Buffer
from primforge.bench.calls import Call
from primforge.bench.cases import Operand
from primforge.bench.reference import Expected
from primforge.bench.sparse import Entries
from primforge.core import system
from primforge.core.description import describe, element_type, layout_of
from primforge.core.dtypes import DTYPES

# The reference holds values and bounds in f64, and several temporaries of that size.
_REFERENCE_BYTES = 72
_ENTRY_BYTES = 64


@functools.cache
def engine_named(name: str) -> pf.Engine:
    """The index in "gpu:N" counts the devices of CUDA and then those of OpenCL."""
    kind, _, number = name.partition(":")
    if kind != "gpu":
        return pf.Engine(name)
    devices = [each for each in pf.engines() if str(each) != "cpu"]
    devices.sort(key=lambda each: not str(each).startswith("cuda"))
    if int(number or 0) >= len(devices):
        found = ", ".join(map(str, devices)) or "none"
        raise pf.EngineUnavailable(
            f"engine is {name!r}, and the GPU engines here are: {found}. "
            "`primforge info` says why one is missing."
        )
    return devices[int(number or 0)]


def stored_bytes(operand: Operand) -> int:
    """Of the values and any indices, without padding or gaps."""
    nbytes = DTYPES[operand.dtype].bytes_for(operand.count)
    if operand.encoding is None:
        return nbytes
    rows = operand.shape[0] + 1 if operand.encoding.name == "csr" else operand.count
    return nbytes + DTYPES[operand.index_dtype].bytes_for(operand.count + rows)


def _check_fits(call: Call) -> None:
    """A system that overcommits would grant the memory, and kill the process as it is filled."""
    operands = [*call.inputs.values(), *call.results.values()]
    needed = sum(
        stored_bytes(each) + _ENTRY_BYTES * (each.count + each.shape[0])
        if each.encoding
        else each.desc().nbytes or stored_bytes(each)
        for each in operands
    )
    checks, whose = call.problem.settings.checks, "its tensors"
    if checks:
        widened = call.case.reference_elements
        if widened is None:
            widened = sum(math.prod(each.shape) for each in call.inputs.values())
        needed += _REFERENCE_BYTES * (widened + sum(each.count for each in call.results.values()))
        whose += " and the reference"
    if needed > system.memory_bytes() * 0.75:
        raise pf.OutOfMemory(
            f"too large for memory: {whose} need {needed / 2**30:,.1f} GiB, and may take three "
            f"quarters of the {system.memory_bytes() / 2**30:,.1f} GiB here. Use smaller sizes"
            f"{', or --mode=P, which needs no reference' * checks}."
        )


class Trial:
    def __init__(self, call: Call) -> None:
        self.call, self._engine = call, engine_named(call.problem.settings.engine)
        if call.problem.settings.checks_memory and call.problem.settings.mode != "I":
            _check_fits(call)
        started = time.perf_counter()
        self.primitive = call.create(self._engine)
        self.creation_milliseconds = 1e3 * (time.perf_counter() - started)
        self.results: dict[str, Buffer] = {}
        self._inputs: dict[str, Buffer | Entries] = {}
        self._stream = pf.Stream(self._engine)

    def _home(self, operand: Operand) -> pf.Engine:
        return pf.Engine("cpu") if operand.on_host else self._engine

    def _buffer(self, name: str, operand: Operand) -> Buffer:
        desc = operand.desc()
        if operand.is_open:
            chosen = self.primitive.desc(name)
            desc = describe(element_type(chosen), layout_of(chosen, operand.shape))
        return Buffer(desc, self._home(operand))

    def _run_forward(self) -> None:
        buffers = {name: each for name, each in self._inputs.items() if isinstance(each, Buffer)}
        for name in self.call.forward_inputs.keys() - buffers.keys():
            operand = self.call.forward_inputs[name]
            operand = replace(operand, tag="abx") if operand.is_open else operand
            buffers[name] = self._buffer(name, operand)
            buffers[name].fill(operand.fill, name)
        self.call.run_forward({name: each.tensor() for name, each in buffers.items()}, self._stream)
        self.wait()
        for name in self.call.saved:
            buffers[name].fetch()

    def fill(self) -> None:
        leading = self.call.leading
        for name, operand in self.call.inputs.items():
            if operand.encoding:
                self._inputs[name] = Entries.of(operand, name)
                continue
            self._inputs[name] = buffer = self._buffer(name, operand)
            buffer.fill(operand.fill, name)
            if name == self.call.overwritten:
                self.results[leading] = buffer.alias(self.call.results[leading].desc())
        if self.call.saved:
            self._run_forward()
        for name, operand in self.call.results.items():
            if name == leading and self.call.overwritten:
                continue
            self.results[name] = buffer = self._buffer(name, operand)
            buffer.clear()
            if name == "dst" and self.call.summed_type:
                buffer.fill(operand.fill, name, self.call.summed_type)
            elif name in self.call.added_to:
                buffer.fill(operand.fill, f"old {name}")

    def expected(self) -> dict[str, Expected]:
        """To be asked before the run, which may overwrite what it reads."""
        inputs = {
            name: each.values() if isinstance(each, Buffer) else each
            for name, each in self._inputs.items()
        }
        inputs |= {f"old {name}": self.results[name].values() for name in self.call.added_to}
        self.call.leeway = self.call.case.leeway(self.primitive)
        return self.call.expected(
            inputs, self.results["dst"].values() if self.call.summed_type else None
        )

    def bind(self) -> Callable[[], object]:
        tensors: dict[str, Any] = {}
        for name, each in self._inputs.items():
            operand = self.call.inputs[name]
            tensors[name] = (
                operand.encoded(each.tensor())
                if isinstance(each, Buffer)
                else each.tensor(operand, self._engine)
            )
        outs = {name: buffer.tensor() for name, buffer in self.results.items()}
        if self.call.problem["attr-scratchpad"] == "user":
            tensors["scratchpad"] = pf.Tensor(
                self.primitive.desc("scratchpad"), engine=self._engine
            )
        out = self.call.outs(outs)
        bound: Callable[[], object] = self.primitive.bind(**tensors, out=out, stream=self._stream)
        return bound

    def wait(self) -> None:
        self._stream.wait()

    def run(self) -> None:
        """Run once, and bring the results to the host."""
        self.bind()()
        self.wait()
        for buffer in self.results.values():
            buffer.fetch()
