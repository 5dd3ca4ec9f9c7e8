"""The process's threads, and the builtin that runs programs on them."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from primforge.core import settings, system
from primforge.core.errors import Error, OutOfMemory
from primforge.targets.cpu.records import Member, Pool, State

_Words: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

_METH_FASTCALL = 0x80
_NO_SCRATCH = ctypes.create_string_buffer(
    b"Could not allocate a call's scratch memory. Free some memory, or use fewer threads."
)
_FORKED = ctypes.create_string_buffer(
    b"A signal handler forked during this call, and the child has none of its work. Call again."
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def _new_pool() -> _Words:
    line = Pool.WORDS
    words = np.zeros(2 * line + settings.MAX_THREADS * Member.WORDS, np.int64)
    return words[-words.ctypes.data // 8 % line :]


_pool, _openmp_pool = _new_pool(), _new_pool()


def _forget_workers() -> None:
    """A child of `fork` has none of the parent's threads, and starts its own when it needs them."""
    for pool in (_pool, _openmp_pool):
        pool[[Pool.STARTED, Pool.TAKEN]] = 0
        # If a signal handler forked, a call is still under way, and must not wait for its workers.
        pool[Pool.WORDS + Member.STATE :: Member.WORDS] = State.IDLE
        pool[Pool.WORDS + Member.ASLEEP :: Member.WORDS] = 0
        pool[Pool.FORKS] += 1
        pool[Pool.MAIN_THREAD] = threading.get_ident()


system.around_fork(in_child=_forget_workers)


def thread_limit() -> int:
    if not _pool[Pool.LIMIT]:
        set_thread_limit(settings.default_threads())
    return int(_pool[Pool.LIMIT])


def set_thread_limit(count: int) -> None:
    _pool[Pool.LIMIT] = count


@system.never_forked
@functools.cache
def launch_function() -> Callable[..., Any]:
    """`launch(program, result, *arrays)`, which returns `result`. It checks nothing."""
    thread_limit()
    return _builtin(_pool, {})


@system.never_forked
@functools.cache
def openmp_launch_function(library: str) -> Callable[..., Any] | None:
    """As `launch_function`, on the team of the OpenMP that a loaded library uses, if it has one."""
    from primforge.targets.cpu.runner import OPENMP_FUNCTIONS

    try:
        return _builtin(_openmp_pool, _addresses(ctypes.CDLL(library), OPENMP_FUNCTIONS))
    except (AttributeError, OSError):
        return None


def set_openmp_threads(count: int) -> None:
    _openmp_pool[Pool.LIMIT] = min(count, settings.MAX_THREADS)


def _addresses(library: ctypes.CDLL, names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names}


def _builtin(pool: _Words, openmp: dict[str, int]) -> Callable[..., Any]:
    from primforge.targets.cpu import compiler, instruction_sets, runner

    instruction_sets.choose()  # Says so if there is no row for this processor.
    baseline = instruction_sets.supported()[-1]
    imports = _addresses(ctypes.pythonapi, runner.PYTHON_FUNCTIONS) | openmp
    worker = (runner.guest if openmp else runner.worker)(baseline.architecture)
    functions = [runner.launcher(baseline.architecture, bool(openmp)), worker, runner.poll()]
    code = compiler.load(functions, baseline, {**imports, "yield_core": system.yield_function()})
    pool[Pool.WORKER] = code.address(worker.name)
    pool[Pool.POLL] = code.address("poll")
    pool[Pool.MAIN_THREAD] = threading.main_thread().ident or 0
    pool[Pool.FORK_ERROR] = id(Error)
    pool[Pool.FORK_MESSAGE] = ctypes.addressof(_FORKED)
    pool[Pool.MEMORY_ERROR] = id(OutOfMemory)
    pool[Pool.MEMORY_MESSAGE] = ctypes.addressof(_NO_SCRATCH)
    definition = _MethodDefinition(b"launch", code.address("launch"), _METH_FASTCALL, None)
    # Workers never end, so their code and their pool must outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, definition, pool, _NO_SCRATCH, _FORKED)))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_builtin(ctypes.addressof(definition), pool, None)  # type: ignore[no-any-return]
