"""The log that PRIMFORGE_VERBOSE asks for. Nothing imports this while that is unset.

No call tests whether it is logged. A caller that is made while the log is on gets programs, and a
function to launch them, that print, and so a bound call is as direct as ever when it is off.
"""

from __future__ import annotations

import contextlib
import re
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primforge.api.creation import Definition, implementation_of
from primforge.api.dispatch import Caller
from primforge.api.resolve import Placed
from primforge.api.verbose_problems import KINDS, problem_text
from primforge.core.cache import BoundedCache
from primforge.core.description import is_any
from primforge.core.errors import Error, InvalidArgument, Unsupported, unknown_name
from primforge.ir.launch import Launch, Schedule
from primforge.ops.recurrent.network import MATRICES
from primforge.targets.cpu import instruction_sets, team
from primforge.targets.cpu.program import Program

if TYPE_CHECKING:
    from primforge.targets.device import Buffer, Device, Launcher, Queue

_MARKER = "onednn_verbose,v1"
"""The tools that people have for these logs look for this."""
_TEMPLATE = (
    "operation,engine,primitive,implementation,prop_kind,memory_descriptors,attributes,auxiliary,"
    "problem_desc,exec_time"
)
_EVERYTHING = ("error", "check", "dispatch", "create", "exec")
_TOPICS = {
    "all": _EVERYTHING,
    "-1": _EVERYTHING,
    "error": ("error",),
    "check": ("check",),
    "dispatch": ("dispatch",),
    "profile": ("create", "exec"),
    "profile_create": ("create",),
    "profile_exec": ("exec",),
    "1": ("exec",),
    "2": ("create", "exec"),
    # We have nothing to say on these, but one setting should serve both libraries.
    "warn": (),
    "debuginfo": (),
    "profile_externals": (),
}
_GRAPH = "graph"
_SILENCE = ("none", "0")
_PASSED_OVER = "  passed over "


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _write(text: str) -> None:
    # A closed pipe, or a signal handler that interrupts a print, must not fail the call.
    with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):
        sys.stdout.write(text.encode("ascii", "backslashreplace").decode())
        sys.stdout.flush()  # The last line before a crash is the one that is wanted.


class Log:
    def __init__(self, setting: str, timestamps: bool) -> None:
        self._timestamps, self._has_header = timestamps, False
        self._kernels: BoundedCache[bool] = BoundedCache(1024)
        self._topics, self._kinds = {"error"}, {*KINDS, _GRAPH}
        for token in filter(None, map(str.strip, setting.split(","))):
            name, _, value = token.partition("=")
            if (name := name.lower()) in _SILENCE:
                self._topics = set()
            elif name == "filter":
                self._filter(value)
            elif name in _TOPICS:
                self._topics.update(_TOPICS[name])
            else:
                known = [*_SILENCE, *_TOPICS, "filter"]
                self._complain(str(unknown_name("a word of PRIMFORGE_VERBOSE", token, known)))

    def _complain(self, message: str) -> None:
        """A slip in a setting for diagnosis is no reason to stop the program."""
        _write(f"{_MARKER},common,error,{message}\n")

    def _filter(self, pattern: str) -> None:
        try:
            search = re.compile(pattern, re.IGNORECASE).search
        except (re.error, OverflowError, RecursionError) as error:
            self._complain(
                f"PRIMFORGE_VERBOSE's filter is {pattern!r} ({error}): it must be a regular "
                "expression such as matmul|reorder. It is ignored."
            )
            return
        self._kinds = {
            key for key, kind in KINDS.items() if search("primitive") or search(kind.name)
        }
        self._kinds.update([_GRAPH] if search(_GRAPH) else [])
        if not self._kinds:
            names = " ".join([*dict.fromkeys(kind.name for kind in KINDS.values()), _GRAPH])
            self._complain(
                f"PRIMFORGE_VERBOSE's filter is {pattern!r}: it matches none of {names}."
            )

    def _wants(self, topic: str, operation: str) -> bool:
        return topic in self._topics and operation in self._kinds

    def _header(self) -> str:
        lines = [f"info,primforge v{sys.modules['primforge'].__version__}"]
        with contextlib.suppress(Error):  # The error to be logged may be about these settings.
            lines.append(f"info,cpu,runtime:primforge,nthr:{team.thread_limit()}")
            lines.append(f"info,cpu,isa:{instruction_sets.choose().name}")
        lines.append(f"primitive,info,template:{'timestamp,' * self._timestamps}{_TEMPLATE}")
        return "".join(f"{_MARKER},{line}\n" for line in lines)

    def _print(self, text: str, seconds_ago: float = 0, component: str = "primitive") -> None:
        if not self._has_header:
            self._has_header = True
            _write(self._header())
        stamp = f"{(time.time() - seconds_ago) * 1000:f}," if self._timestamps else ""
        _write(f"{_MARKER},{stamp}{component},{text}\n")

    def timed(self, text: str, seconds: float) -> None:
        self._print(f"{text},{seconds * 1000:g}", seconds)

    def knows(self, operation: str) -> bool:
        return operation in KINDS

    def wants_graphs(self) -> bool:
        return self._wants("exec", _GRAPH)

    def kernel_of_a_graph(
        self, engine: str, step: int, label: str, launch: Launch, seconds: float
    ) -> None:
        kind = "cpu" if engine.startswith("cpu") else "gpu"
        fields = (
            "exec",
            kind,
            str(step),
            label,
            f"primforge:{engine}:{launch.implementation}",
            launch.detail,
        )
        text = ",".join(_one_line(each).replace(",", ";") for each in fields)
        self._print(f"{text},{seconds * 1000:g}", seconds, _GRAPH)

    def failed(self, operation: str, error: Error) -> None:
        text = f"{KINDS[operation].name},{_one_line(str(error))}"
        if frames := traceback.extract_tb(error.__traceback__):
            text += f",{'/'.join(Path(frames[-1].filename).parts[-2:])}:{frames[-1].lineno}"
        if isinstance(error, InvalidArgument | Unsupported) and self._wants("check", operation):
            self._print(f"create:check,{text}")
        if self._wants("error", operation):
            self._print(f"error,{text}")

    def launch_function(self, operation: str, launch: Callable[..., Any]) -> Callable[..., Any]:
        """In the place of the builtin that runs a program on the CPU."""

        def logged_launch(program: _HostProgram, *arguments: Any) -> Any:
            start = time.perf_counter()
            result = launch(program, *arguments)
            self.timed(program.line, time.perf_counter() - start)
            return result

        return logged_launch if self._wants("exec", operation) else launch

    def created(
        self,
        caller: Caller,
        tensors: Mapping[str, Placed],
        schedule: Schedule,
        program: Any,
        seconds: float,
    ) -> Any:
        """Print how `program` came about, and return the one to run in its place."""
        operation, backend = caller.request.operation.name, caller.backend
        if not any(self._wants(topic, operation) for topic in ("dispatch", "create", "exec")):
            return program
        kind = KINDS[operation].name
        problem = problem_text(caller.request, tensors, _left_to_us(caller, tensors))
        head = f"{'cpu' if backend.device is None else 'gpu'},{kind},primforge:{backend.name}"
        if self._wants("dispatch", operation):
            for candidate, verdict, stage in _verdicts(schedule):
                self._print(
                    f"create:dispatch,{kind},{head}:{candidate},{problem},{verdict},{stage}"
                )
        text = f"{head}:{implementation_of(schedule)},{problem}"
        keys = [(each.generate, each.recipe, backend.name) for each in schedule.launches]
        new = [self._kernels.put(key, True) for key in keys if not self._kernels.get(key)]
        if self._wants("create", operation):
            self.timed(f"create:cache_{'miss' if new else 'hit'},{text}", seconds)
        if not self._wants("exec", operation):
            return program
        if backend.device is not None:
            return _DeviceProgram(program, backend.device, self, f"exec,{text}")
        logged = program.view(_HostProgram)
        logged.kernels, logged.line = program.kernels, f"exec,{text}"
        return logged


def _left_to_us(caller: Caller, tensors: Mapping[str, Placed]) -> Collection[str]:
    """The inputs that oneDNN would mark as "any": packed constants, and those described so."""
    if not isinstance(caller, Definition):
        return ()
    return {name for name in caller.constants if name == "weights" or name.endswith(MATRICES)} | {
        name
        for name, desc in caller.given.items()
        if is_any(desc)
        and tensors[name].outline().arrangement == caller.examples[name].outline().arrangement
    }


def _verdicts(schedule: Schedule) -> list[tuple[str, str, str]]:
    """Each schedule that was asked, what became of it, and for which stage."""
    found, stage = [], ""
    for entry in schedule.account:
        if isinstance(entry, Launch):
            found.append((entry.implementation, _one_line(f"chosen: {entry.detail}"), stage))
        elif entry.startswith(_PASSED_OVER):
            candidate, _, reason = entry.removeprefix(_PASSED_OVER).partition(": ")
            found.append((candidate, _one_line(f"declined: {reason}"), stage))
        elif not entry.startswith(" "):
            stage = _one_line(f"stage:{entry.partition(':')[0]}")
    return found


class _HostProgram(Program):
    line: str

    def __array_finalize__(self, original: object) -> None:
        self.line = getattr(original, "line", "")  # A call with a scratchpad runs a copy.


class _DeviceProgram:
    """It waits for its queue before and after its kernels, which would otherwise only be queued."""

    def __init__(self, program: Any, device: Device, log: Log, line: str) -> None:
        self._program, self._device, self._log, self._line = program, device, log, line
        self.scratch_bytes, self.temporary_bytes = program.scratch_bytes, program.temporary_bytes

    def launchers(self, buffers: Sequence[Buffer], queue: Queue) -> list[Launcher]:
        launchers = self._program.launchers(buffers, queue)

        def logged_launch() -> None:
            self._device.wait(queue)
            start = time.perf_counter()
            for launch in launchers:
                launch()
            self._device.wait(queue)
            self._log.timed(self._line, time.perf_counter() - start)

        return [logged_launch]
