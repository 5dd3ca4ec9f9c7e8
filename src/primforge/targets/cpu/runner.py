"""The generated code that runs a program: a Python builtin, and the loop of a worker thread.

Each thread starts on its own share of the tasks, so that repeated calls find their data in the same
core's cache, and then helps with the others' shares. The caller never waits for a worker that has
not started: it takes the job back. So a worker that is asleep, or has lost its core to another
process, costs only its help. Threads and locks are CPython's, which has them on every system.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from primforge.core.dtypes import POINTER, S32, S64
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.ir.kernel import Function, Variable, advance, integer
from primforge.targets.cpu.records import SCRATCH, Header, Member, Pool, State, Step, Version, Watch

PYTHON_FUNCTIONS = (
    "Py_IncRef",
    "PyErr_CheckSignals",
    "PyErr_SetString",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_free_lock",
    "PyThread_get_thread_ident",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
)

OPENMP_FUNCTIONS = ("GOMP_parallel_start", "GOMP_parallel_end", "omp_get_thread_num")
"""GNU's entry points, which LLVM's and Intel's runtimes have too."""

_SPINS_BEFORE_SLEEP = 1 << 14
"""About 0.3 ms, which bridges the Python between two calls."""
_SPINS_BETWEEN_YIELDS = 1 << 12
"""Yielding sooner would hand a busy neighbour our share of the core between two short calls."""
_SPINS_BETWEEN_POLLS = 1 << 18
_RUNS_PER_SHARE = 8
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 10_000_000
_LARGEST_SPARE_SCRATCH = 32 << 20
_PAGE = 4096
_ABANDONED = 1 << 62
# NumPy's C interface fixes an array's data pointer as the first field after the object's header.
_ARRAY_DATA = object.__basicsize__
# The control bits of the floating-point mode, and their usual values.
_FLOAT_MODES = {"x86_64": (~0x3F, 0x1F80), "aarch64": (-1, 0)}


class _Runner(Function):
    """What the caller's and the workers' functions have in common."""

    def get(self, record: Expr, field: Expr | int) -> Expr:
        return self.load(advance(record, field, S64), S64)

    def set(self, record: Expr, field: Expr | int, value: Expr | int) -> None:
        stored = value.cast(S64) if isinstance(value, Expr) else integer(value)
        self.store(advance(record, field, S64), stored)

    def array_data(self, array: Expr) -> Expr:
        return self.load(advance(array, _ARRAY_DATA), POINTER)

    def spin(self, spins: Variable) -> Expr:
        self.call("pause")
        spins.set(count := spins.get() + 1)
        with self.when(count & _SPINS_BETWEEN_YIELDS - 1 == 0):
            self.call("yield_core")
        return count

    @contextmanager
    def usual_float_mode(self, architecture: str) -> Iterator[None]:
        """Another library may have this thread flush subnormals, and its neighbours not."""
        mask, usual = _FLOAT_MODES[architecture]
        saved, wanted = self.allocate(4), self.allocate(4)
        self.call("save_float_mode", saved)
        unusual = self.load(saved, S32) & mask != usual
        with self.when(unusual):
            self.store(wanted, constant(usual, S32))
            self.call("load_float_mode", wanted)
        yield
        with self.when(unusual):
            self.call("load_float_mode", saved)

    def ask_for(self, first_member: Expr, field: int, threads: Expr) -> None:
        """Lines that other cores hold then arrive together, and not one after another."""
        with self.loop(0, threads, never_empty=True) as number:
            self.prefetch(advance(first_member, number * Member.WORDS + field, S64), 1)

    def work(self, member: Expr, after_run: Callable[[Expr], None]) -> None:
        """Run tasks until no share has any left."""
        kernel, arguments, scratch = (
            self.get(member, field).cast(POINTER)
            for field in (Member.KERNEL, Member.ARGUMENTS, Member.SCRATCH)
        )
        threads, run, number = (
            self.get(member, field) for field in (Member.THREADS, Member.RUN, Member.NUMBER)
        )
        with self.loop(0, threads, never_empty=True) as turn:
            with self.when(turn == 1):
                self.ask_for(
                    advance(member, -Member.WORDS * number, S64), Member.NEXT_TASK, threads
                )
            distance = where(number + turn < threads, turn, turn - threads)
            share = self.let(advance(member, distance * Member.WORDS, S64))
            next_task, stop = (
                advance(share, Member.NEXT_TASK, S64),
                self.get(share, Member.STOP_TASK),
            )
            # Many cores can read a line at once, but must take turns to change it.
            with self.when(self.atomic("load", next_task) < stop), self.repeat() as claiming:
                first = self.atomic("add", next_task, run)
                with self.when(first < stop):
                    self.call(kernel, arguments, first, lesser(first + run, stop), scratch)
                    after_run(run)
                claiming.condition = first + run < stop

    def accept(self, member: Expr) -> None:
        """Do the job, unless the caller has taken it back."""
        found = self.atomic("compare_exchange", member, State.ASSIGNED, State.RUNNING)
        with self.when(found == State.ASSIGNED):
            self.work(member, lambda _: None)
            self.atomic("store", member, State.IDLE)

    def sleep(self, member: Expr) -> None:
        """Each side writes its own word and then reads the other's, so one of them sees both."""
        asleep, waits = advance(member, Member.ASLEEP, S64), self.variable(1)
        self.atomic("exchange", asleep, 1)
        with self.when(self.atomic("add", member, 0) == State.ASSIGNED):
            waits.set(1 - self.atomic("exchange", asleep, 0))
        with self.when(waits.get() != 0):
            alarm = self.get(member, Member.ALARM).cast(POINTER)
            self.call_for(S32, "PyThread_acquire_lock", alarm, constant(1, S32))

    def wake(self, member: Expr) -> None:
        asleep = advance(member, Member.ASLEEP, S64)
        with (
            self.when(self.atomic("load", asleep) != 0),
            self.when(self.atomic("exchange", asleep, 0) != 0),
        ):
            self.call("PyThread_release_lock", self.get(member, Member.ALARM).cast(POINTER))


def _member(pool: Expr, number: Expr | int) -> Expr:
    return advance(pool, integer(number) * Member.WORDS + Pool.WORDS, S64)


def worker(architecture: str) -> Function:
    code = _Runner("worker", [POINTER])
    (member,) = code.parameters
    with code.usual_float_mode(architecture):
        spins = code.variable(0)
        with code.repeat() as forever:
            with code.when(code.atomic("load", member) == State.ASSIGNED):
                code.accept(member)
                spins.set(0)
            with code.otherwise(), code.when(code.spin(spins) > _SPINS_BEFORE_SLEEP):
                code.sleep(member)
                spins.set(0)
            forever.condition = integer(0) == 0
    return code


def guest(architecture: str) -> Function:
    """A thread of OpenMP's team, which is a worker until the call ends. It never sleeps."""
    code = _Runner("guest", [POINTER])
    (pool,) = code.parameters
    number = code.call_for(S32, "omp_get_thread_num").cast(S64)
    with code.usual_float_mode(architecture):
        spins = code.variable(0)
        with code.repeat() as staying:
            with code.when(code.atomic("load", _member(pool, number)) == State.ASSIGNED):
                code.accept(_member(pool, number))
            code.spin(spins)
            staying.condition = number <= code.atomic("load", advance(pool, Pool.STARTED, S64))
    return code


def poll() -> Function:
    code = _Runner("poll", [POINTER])
    (watch,) = code.parameters
    interrupted = advance(watch, Watch.INTERRUPTED, S64)
    is_watcher = code.get(watch, Watch.WATCHER) == code.call_for(S64, "PyThread_get_thread_ident")
    with code.when(is_watcher & (code.atomic("load", interrupted) == 0)):
        code.call("PyEval_RestoreThread", code.get(watch, Watch.PYTHON_STATE).cast(POINTER))
        code.atomic("store", interrupted, code.call_for(S32, "PyErr_CheckSignals").cast(S64))
        pool = code.get(watch, Watch.POOL).cast(POINTER)
        has_forked = code.get(pool, Pool.FORKS) != code.get(watch, Watch.FORKS)
        with code.when(has_forked & (code.atomic("load", interrupted) == 0)):
            fields = Pool.FORK_ERROR, Pool.FORK_MESSAGE
            code.call("PyErr_SetString", *(code.get(pool, at).cast(POINTER) for at in fields))
            code.atomic("store", interrupted, 1)
        code.call_for(POINTER, "PyEval_SaveThread")
    code.result = where(code.atomic("load", interrupted) == 0, integer(1), 0)
    return code


class _Launcher(_Runner):
    """`launch(program, result, *arrays) -> result`, a METH_FASTCALL builtin bound to the pool."""

    def __init__(self, architecture: str) -> None:
        super().__init__("launch", [POINTER, POINTER, S64])
        pool, objects, _ = self.parameters
        self.pool, self.arrays = self.array_data(pool), advance(objects, 2, POINTER)
        self.program = self.array_data(self.load(objects, POINTER))
        self.failed, self.unchecked = self.variable(0), self.variable(0)
        self.python_state = self.variable(constant(0, POINTER))
        self.releases_gil = self.get(self.program, Header.RELEASES_GIL) != 0
        self.scratchpad = self.get(self.program, Header.SCRATCHPAD)
        with self.team() as threads, self.block(threads) as arguments:
            self.watch = advance(arguments, -Watch.WORDS, S64)
            own_scratch = advance(arguments, self.get(self.program, Header.ARGUMENT_BYTES))
            self.scratch = self.buffer(self.scratchpad, own_scratch)
            self.own = advance(self.scratch, self.get(self.program, Header.SHARED_BYTES))
            self.set(self.watch, Watch.INTERRUPTED, 0)
            self.set(self.watch, Watch.WATCHER, 0)
            with self.when(self.releases_gil):
                self.python_state.set(self.call_for(POINTER, "PyEval_SaveThread"))
                self.set(self.watch, Watch.PYTHON_STATE, self.python_state.get())
                self.set(self.watch, Watch.POLL, self.get(self.pool, Pool.POLL))
                self.set(self.watch, Watch.POOL, self.pool)
                self.set(self.watch, Watch.FORKS, self.get(self.pool, Pool.FORKS))
                thread = self.call_for(S64, "PyThread_get_thread_ident")
                with self.when(thread == self.get(self.pool, Pool.MAIN_THREAD)):
                    self.set(self.watch, Watch.WATCHER, thread)
            with self.usual_float_mode(architecture):
                self.steps(threads, arguments)
            with self.when(self.releases_gil):
                self.call("PyEval_RestoreThread", self.python_state.get())
        result = self.variable(constant(0, POINTER))
        with self.when(self.failed.get() == 0):
            result.set(self.load(advance(objects, 1, POINTER), POINTER))
            self.call("Py_IncRef", result.get())
        self.result = result.get()

    @contextmanager
    def team(self) -> Iterator[Expr]:
        """How many threads this call has. While another call has the pool, that is one."""
        wanted = lesser(self.get(self.program, Header.THREADS), self.get(self.pool, Pool.LIMIT))
        taken = advance(self.pool, Pool.TAKEN, S64)
        threads, owns = self.variable(1), self.variable(0)
        with self.when(wanted > 1), self.when(self.atomic("exchange", taken, 1) == 0):
            owns.set(1)
            threads.set(self.recruit(wanted))
        self.version = self.version_for(threads.get())
        yield threads.get()
        with self.when(owns.get() != 0):
            self.dismiss()
            self.atomic("store", taken, 0)

    def recruit(self, wanted: Expr) -> Expr:
        with self.loop(self.get(self.pool, Pool.STARTED) + 1, wanted):
            self.start_worker()
        return lesser(wanted, self.get(self.pool, Pool.STARTED) + 1)

    def dismiss(self) -> None:
        """Our own workers stay for the next call."""

    def start_worker(self) -> None:
        """If the system has no thread to give, the call goes on with those that it has."""
        number = self.get(self.pool, Pool.STARTED) + 1
        member, alarm = _member(self.pool, number), self.call_for(POINTER, "PyThread_allocate_lock")
        with self.when(alarm.cast(S64) != 0):
            self.call_for(S32, "PyThread_acquire_lock", alarm, constant(1, S32))
            self.set(member, Member.STATE, State.IDLE)
            self.set(member, Member.ASLEEP, 0)
            self.set(member, Member.ALARM, alarm)
            entry = self.get(self.pool, Pool.WORKER).cast(POINTER)
            with self.when(self.call_for(S32, "PyThread_start_new_thread", entry, member) != -1):
                self.set(self.pool, Pool.STARTED, number)
            with self.otherwise():
                self.call("PyThread_free_lock", alarm)

    @contextmanager
    def block(self, threads: Expr) -> Iterator[Expr]:
        """The call's own memory: a step's arguments, and then scratch."""
        spare = advance(self.pool, Pool.SPARE_SCRATCH, S64)
        each = self.get(self.version, Version.THREAD_BYTES)
        size = self.get(self.program, Header.SHARED_BYTES) + threads * each
        size = where(self.scratchpad == SCRATCH, size, 0) + 2 * _PAGE
        size += self.get(self.program, Header.ARGUMENT_BYTES)
        block = self.variable(self.atomic("exchange", spare, 0))
        with self.when(block.get() != 0), self.when(self.get(block.get().cast(POINTER), 0) < size):
            self.call("PyMem_RawFree", block.get().cast(POINTER))
            block.set(0)
        with self.when(block.get() == 0):
            block.set(self.call_for(POINTER, "PyMem_RawMalloc", size).cast(S64))
            with self.when(block.get() != 0):
                self.set(block.get().cast(POINTER), 0, size)
        address = block.get()
        with self.when(address != 0):
            yield ((address + 8 * (1 + Watch.WORDS) + _PAGE - 1) & -_PAGE).cast(POINTER)
            unwanted = self.variable(address)
            with self.when(self.get(address.cast(POINTER), 0) <= _LARGEST_SPARE_SCRATCH):
                unwanted.set(self.atomic("exchange", spare, address))
            with self.when(unwanted.get() != 0):
                self.call("PyMem_RawFree", unwanted.get().cast(POINTER))
        with self.otherwise():
            fields = Pool.MEMORY_ERROR, Pool.MEMORY_MESSAGE
            self.call("PyErr_SetString", *(self.get(self.pool, at).cast(POINTER) for at in fields))
            self.failed.set(1)

    def version_for(self, threads: Expr) -> Expr:
        following = self.variable(advance(self.program, Header.WORDS, S64))
        with self.repeat() as seeking:
            version = following.get()
            seeking.condition = self.get(version, Version.MOST_THREADS) < threads
            length = where(seeking.condition, self.get(version, Version.LENGTH), 0)
            following.set(advance(version, length, S64))
        return following.get()

    def steps(self, threads: Expr, arguments: Expr) -> None:
        cursor = self.variable(advance(self.version, Version.WORDS, S64))
        own, turn = self.own, self.variable(0)
        with self.loop(0, self.get(self.program, Header.STEPS)), self.when(self.failed.get() == 0):
            step = cursor.get()
            cursor.set(self.relocate(step, arguments, turn.get()))
            with self.when(turn.get() + 1 < self.get(step, Step.TURNS)):
                turn.set(turn.get() + 1)
                cursor.set(advance(step, -self.get(step, Step.BACK), S64))
            with self.otherwise(), self.when(self.get(step, Step.TURNS) != 0):
                turn.set(0)
            team = lesser(threads, self.get(step, Step.THREADS))
            with self.when(team > 1):
                self.run_together(step, team, arguments, own)
            with self.otherwise():
                kernel = self.get(step, Step.KERNEL).cast(POINTER)
                tasks, run = self.get(step, Step.TASKS), self.get(step, Step.LONGEST_RUN)
                with self.loop(0, tasks, run) as first, self.when(self.failed.get() == 0):
                    last = lesser(first + run, tasks)
                    self.call(kernel, arguments, first, last, own)
                    self.look_for_signals(step, last - first)

    def buffer(self, number: Expr, scratch: Expr) -> Expr:
        base = self.variable(scratch)
        with self.when(number != SCRATCH):
            base.set(self.array_data(self.load(advance(self.arrays, number, POINTER), POINTER)))
        return base.get()

    def relocate(self, step: Expr, arguments: Expr, turn: Expr) -> Expr:
        """Write the step's arguments, and return where the next step is."""
        words, count = advance(step, Step.WORDS, S64), self.get(step, Step.ARGUMENTS)
        with self.loop(0, count, 4) as index:
            self.store(
                advance(arguments, index, S64), self.load(advance(words, index, S64), S64, 4)
            )
        entries, stop = advance(words, count, S64), 3 * self.get(step, Step.RELOCATIONS)
        with self.loop(0, stop, 3) as index:
            argument = self.get(entries, index)
            base = self.buffer(self.get(entries, index + 1), self.scratch)
            offset = self.get(words, argument) + turn * self.get(entries, index + 2)
            self.set(arguments, argument, advance(base, offset))
        return advance(entries, stop, S64)

    def run_together(self, step: Expr, team: Expr, arguments: Expr, own: Expr) -> None:
        tasks, each = self.get(step, Step.TASKS), self.get(self.version, Version.THREAD_BYTES)
        run = lesser(
            greater(tasks // (team * _RUNS_PER_SHARE), 1), self.get(step, Step.LONGEST_RUN)
        )
        with self.loop(0, team) as number:
            self.set(_member(self.pool, number), Member.NEXT_TASK, tasks * number // team)
            self.set(_member(self.pool, number), Member.STOP_TASK, tasks * (number + 1) // team)
        with self.loop(0, team) as number:
            member = _member(self.pool, number)
            self.set(member, Member.KERNEL, self.get(step, Step.KERNEL))
            self.set(member, Member.ARGUMENTS, arguments)
            self.set(member, Member.SCRATCH, advance(own, number * each))
            self.set(member, Member.THREADS, team)
            self.set(member, Member.RUN, run)
            self.set(member, Member.NUMBER, number)
            with self.when(number > 0):
                self.atomic("store", member, State.ASSIGNED)
        self.call("fence")
        with self.loop(1, team) as number:
            self.wake(_member(self.pool, number))

        def stop_if_interrupted(count: Expr) -> None:
            self.look_for_signals(step, count)
            with self.when(self.failed.get() != 0), self.loop(0, team) as number:
                next_task = advance(_member(self.pool, number), Member.NEXT_TASK, S64)
                self.atomic("store", next_task, _ABANDONED)

        self.work(_member(self.pool, 0), stop_if_interrupted)
        self.ask_for(_member(self.pool, 0), Member.STATE, team)
        with self.loop(1, team) as number:
            member, spins = _member(self.pool, number), self.variable(0)
            with self.when(self.atomic("load", member) == State.ASSIGNED):
                self.atomic("compare_exchange", member, State.ASSIGNED, State.IDLE)
            with self.when(self.atomic("load", member) == State.RUNNING), self.repeat() as waiting:
                with self.when(self.spin(spins) & _SPINS_BETWEEN_POLLS - 1 == 0):
                    self.unchecked.set(_NANOSECONDS_BETWEEN_SIGNAL_CHECKS + 1)
                    stop_if_interrupted(integer(0))
                waiting.condition = self.atomic("load", member) == State.RUNNING

    def look_for_signals(self, step: Expr, tasks: Expr) -> None:
        self.unchecked.set(self.unchecked.get() + tasks * self.get(step, Step.TASK_NANOSECONDS))
        due = self.unchecked.get() > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS
        with self.when(due):
            self.unchecked.set(0)
            self.call_for(S64, self.get(self.pool, Pool.POLL).cast(POINTER), self.watch)
        self.failed.set(self.get(self.watch, Watch.INTERRUPTED))  # A kernel may have polled too.


class _OpenMpLauncher(_Launcher):
    """The whole call is one parallel region, so only its end waits for a thread that is late."""

    def recruit(self, wanted: Expr) -> Expr:
        self.set(self.pool, Pool.STARTED, wanted - 1)
        # Asked for fewer than its whole team, OpenMP would end the others and start them again.
        whole = self.get(self.pool, Pool.LIMIT).cast(S32)
        entry = self.get(self.pool, Pool.WORKER).cast(POINTER)
        self.call("GOMP_parallel_start", entry, self.pool, whole)
        return wanted

    def dismiss(self) -> None:
        self.atomic("store", advance(self.pool, Pool.STARTED, S64), 0)
        self.call("GOMP_parallel_end")


def launcher(architecture: str, on_openmp: bool) -> Function:
    return (_OpenMpLauncher if on_openmp else _Launcher)(architecture)
