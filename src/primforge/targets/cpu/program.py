"""A schedule as the words that the runner reads, with its kernels compiled or cached."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from primforge.core import system
from primforge.core.cache import BoundedCache
from primforge.core.dtypes import DType
from primforge.core.errors import OutOfMemory, Unsupported
from primforge.core.settings import MAX_THREADS
from primforge.ir.launch import Address, Launch, Schedule
from primforge.targets.cpu import compiler, index
from primforge.targets.cpu.instruction_sets import InstructionSet
from primforge.targets.cpu.interruption import make_interruptible
from primforge.targets.cpu.records import SCRATCH, Header, Version
from primforge.targets.words import word_of

_NANOSECONDS_PER_THREAD = 1500
"""Handing work to a spinning thread and hearing back takes about a third of this."""
_NANOSECONDS_UNDER_GIL = 5000
_LONGEST_RUN_NANOSECONDS = 2_000_000
_LONGEST_PLAIN_TASK_NANOSECONDS = 10_000_000
"""By an estimate that knows nothing of cache misses, and so may be fifty times too short."""
_PAGE = 4096
_SHORTEST_TEXT_TO_INDEX = 20_000
"""A shorter one is written again in a few milliseconds, which is not worth a second file."""


class _Compiled(NamedTuple):
    code: compiler.Code
    address: int
    arguments: tuple[tuple[Hashable, DType], ...]


_kernels: BoundedCache[_Compiled] = BoundedCache(1024)


def refuse_to_copy(*_: object) -> NoReturn:
    """For what holds addresses in this process. Users meet such things only in a bound call."""
    raise Unsupported(
        "A bound call cannot be pickled or deep-copied: it is tied to its tensors' memory. "
        "Copy the primitive, and bind the copy."
    )


class Program(np.ndarray[Any, np.dtype[np.int64]]):
    """The words, which keep alive the code that they point to."""

    kernels: list[_Compiled]

    __reduce_ex__ = __deepcopy__ = refuse_to_copy

    def temporary_bytes(self, threads: int) -> int:
        """Enough for any team up to this size: a call may get fewer threads than it wants."""
        threads, served, own = min(threads, int(self[Header.THREADS])), 0, 0
        version = int(Header.WORDS)
        while served < threads:
            served = min(threads, int(self[version + Version.MOST_THREADS]))
            own = max(own, served * int(self[version + Version.THREAD_BYTES]))
            version += int(self[version + Version.LENGTH])
        return int(self[Header.SHARED_BYTES]) + own


def with_scratchpad(program: Program, array: int, nbytes: int) -> Program:
    """It keeps to the threads that there is room for, should more be allowed later."""
    copy: Program = program.copy()
    copy.kernels, copy[Header.SCRATCHPAD] = program.kernels, array
    teams = range(1, int(copy[Header.THREADS]) + 1)
    if program.temporary_bytes(teams[-1]) > nbytes:
        copy[Header.THREADS] = bisect.bisect(teams, nbytes, key=program.temporary_bytes)
    return copy


def _compiled(launch: Launch, row: InstructionSet) -> _Compiled:
    fewest = min([launch.tasks, *(cut.tasks for _, cut in launch.smaller_teams)])
    has_long_tasks = launch.nanoseconds > _LONGEST_PLAIN_TASK_NANOSECONDS * fewest
    key = (launch.generate, launch.recipe, row, has_long_tasks)
    found = _kernels.get(key)
    if found is not None:
        return found
    # Beside a task that is long, generating its kernel costs nothing.
    short_cut = None if has_long_tasks else index.key_for(key, compiler.toolchain(row))
    entry = index.read(short_cut) if short_cut else None
    if entry is None or (code := compiler.load_known(entry.code, entry.function, row)) is None:
        kernel = launch.generate(launch.recipe, row.capabilities)
        if has_long_tasks:
            make_interruptible(kernel)
        code = compiler.load([kernel], row)
        arguments = tuple((name, value.dtype) for name, value in kernel.arguments.items())
        entry = index.Entry(code.key, kernel.name, arguments)
        if short_cut and code.text_length >= _SHORTEST_TEXT_TO_INDEX:
            index.write(short_cut, entry)
    return _kernels.put(key, _Compiled(code, code.address(entry.function), entry.arguments))


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _threads(launch: Launch) -> int:
    worthwhile = min(launch.tasks, int(launch.nanoseconds) // _NANOSECONDS_PER_THREAD)
    return 1 if launch.serial else max(1, min(worthwhile, MAX_THREADS))


def _steps(
    launches: Sequence[Launch], kernels: Sequence[_Compiled], places: Mapping[str, tuple[int, int]]
) -> list[int]:
    steps: list[int] = []
    starts = []
    for launch, kernel in zip(launches, kernels, strict=True):
        words: list[int] = []
        relocations: list[int] = []
        for key, dtype in kernel.arguments:
            value = launch.arguments[key]
            if isinstance(value, Address):
                array, start = places[value.buffer]
                relocations += [len(words), array, value.pace]
                words.append(start + value.byte_offset)
            else:
                words.append(word_of(value, dtype))
        words += [0] * (-len(words) % 4)  # The runner copies four at a time.
        each = min(int(launch.nanoseconds / launch.tasks) + 1, 1 << 40)
        run = max(1, _LONGEST_RUN_NANOSECONDS // each)
        starts.append(len(steps))
        loop = (launch.turns, len(steps) - starts[-launch.closes]) if launch.closes else (0, 0)
        steps += [kernel.address, launch.tasks, _threads(launch), each, run, len(words)]
        steps += [len(relocations) // 3, *loop, *words, *relocations]
    return steps


def assemble(schedule: Schedule, arrays: Mapping[str, int], row: InstructionSet) -> Program:
    """`arrays` says where each buffer comes among a call's arrays."""
    launches = schedule.launches
    kernels = [_compiled(launch, row) for launch in launches]
    argument_bytes = _pages(max([8 * len(each.arguments) + 32 for each in kernels], default=0))
    shared = 0
    places = {name: (number, 0) for name, number in arrays.items()}
    for name, size in schedule.temporaries.items():
        places[name] = SCRATCH, shared
        shared += _pages(size)
    teams = sorted({team for launch in launches for team, _ in launch.smaller_teams})
    versions = {team: [launch.for_team(team) for launch in launches] for team in teams}
    versions[MAX_THREADS] = launches
    thread_bytes = {
        team: _pages(max([launch.scratch_bytes for launch in version], default=0))
        for team, version in versions.items()
    }
    own = max(thread_bytes.values())
    if shared + own > system.memory_bytes():
        raise OutOfMemory(f"The call needs {shared + own:,} bytes of scratch. Use smaller tensors.")

    steps: list[int] = []
    for team, version in versions.items():
        words = _steps(version, kernels, places)
        steps += [team, Version.WORDS + len(words), thread_bytes[team], *words]
    most = max(map(_threads, launches), default=1)
    long = sum(launch.nanoseconds * launch.turns for launch in launches) > _NANOSECONDS_UNDER_GIL
    count = sum(launch.turns for launch in launches)
    header = [count, most, long, argument_bytes, shared, SCRATCH]
    program = np.array([*header, *steps], np.int64).view(Program)
    program.kernels = kernels
    return program


def source(launch: Launch, row: InstructionSet, *, assembly: bool) -> str:
    functions = [launch.generate(launch.recipe, row.capabilities)]
    return (compiler.assembly if assembly else compiler.llvm_text)(functions, row)
