"""The pool of threads: how many there are, and how it lives among threads, signals and forks."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import primforge as pf
from primforge.api import dispatch
from primforge.core import settings, system
from primforge.core.dtypes import S64
from primforge.ir.expr import constant
from primforge.targets.cpu import instruction_sets, interruption, program
from tests.support.compare import Call, Operand, assert_same, check, sample, threads
from tests.support.layers import Layer
from tests.support.processes import PATIENCE_SECONDS, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and affinity")
with_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

# For scripts. Whole numbers keep the product exact, and it is large enough for any number of
# threads that a test asks for. Its answer is found without BLAS, which has threads of its own.
PRODUCT = """
        import os
        square = np.arange(400 * 400, dtype=np.float32).reshape(400, 400) % 7
        answer = np.einsum("ik,kj", square, square)

        def multiply():
            assert np.array_equal(pf.matmul(square, square), answer)

        def thread_names():
            return set(os.listdir("/proc/self/task"))
"""


@pytest.fixture
def environment(monkeypatch):
    """No variable names a number of threads."""
    for name in ("PRIMFORGE_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.fixture
def restless():
    """Python switches threads as often as it can, so that a rare race becomes a likely one."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def at_once(work, count):
    start = threading.Barrier(count, timeout=PATIENCE_SECONDS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_the_number_of_threads_is_one_setting_for_the_process():
    for count in (1, np.int64(5), settings.MAX_THREADS):
        with threads(count):
            assert at_once(lambda _: pf.get_num_threads(), 2) == [count, count]


@pytest.mark.parametrize(
    ("ours", "openmp", "wanted"),
    [
        ("3", "5", 3),
        (" 3 ", "", 3),
        ("", "5", 5),
        ("", "5,2", 5),
        ("", "", 11),
        ("", "0", 11),
        ("", "many", 11),
        ("1000000", "", settings.MAX_THREADS),
    ],
)
def test_our_variable_comes_before_openmps_and_the_cores_last(environment, ours, openmp, wanted):
    environment.setenv("PRIMFORGE_NUM_THREADS", ours)
    environment.setenv("OMP_NUM_THREADS", openmp)
    environment.setattr(system, "usable_cores", lambda: 11)
    assert settings.default_threads() == wanted


@pytest.mark.parametrize("text", ["0", "-2", "1.5", "two"])
def test_a_bad_number_in_our_variable_is_named(environment, text):
    environment.setenv("PRIMFORGE_NUM_THREADS", text)
    with pytest.raises(pf.InvalidArgument, match=f"PRIMFORGE_NUM_THREADS is '{text}'"):
        settings.default_threads()


@on_linux
@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, 8),
        ({"jobs/one/cpu.max": "max 100000"}, 8),
        ({"jobs/one/cpu.max": "250000 100000"}, 3),
        ({"jobs/one/cpu.max": "400000 100000", "jobs/cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_heeds_affinity_and_the_tightest_quota(environment, tmp_path, files, wanted):
    for name, text in {"membership": "0::/jobs/one", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    environment.setattr(system, "_CGROUP_ROOT", tmp_path)
    environment.setattr(system, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    environment.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert settings.default_threads() == wanted


@on_linux
def test_threads_are_started_only_as_the_work_and_the_limit_allow():
    script = """
        others = thread_names()
        print(pf.get_num_threads())
        pf.matmul(square[:4, :4], square[:4, :4])
        print(len(thread_names() - others))
        multiply()
        print(len(thread_names() - others))
        for count in (1, 4, 2):
            pf.set_num_threads(count)
            multiply()
            print(len(thread_names() - others))
    """
    limit, *workers = run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=3).split()
    assert (limit, workers) == ("3", ["0", "2", "2", "3", "3"])


@on_linux
def test_idle_workers_sleep_and_work_wakes_them():
    script = """
        import time

        def wait_for_sleep(worker, naps_before):
            '''A thread that spins or yields stays runnable, and never stops of its own accord.'''
            while True:
                with open(f"/proc/self/task/{worker}/status") as lines:
                    status = dict(line.split(":", 1) for line in lines)
                naps = int(status["voluntary_ctxt_switches"])
                if status["State"].split()[0] == "S" and naps > naps_before:
                    return naps
                time.sleep(0.05)

        others = thread_names()
        multiply()
        (worker,) = thread_names() - others
        naps = wait_for_sleep(worker, 0)
        time.sleep(0.2)
        print(wait_for_sleep(worker, 0) - naps)
        multiply()
        wait_for_sleep(worker, naps)
    """
    assert run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=2) == "0"


SPLIT_WORK = {
    "a square product": lambda x: pf.matmul(x[:300], x[:300].T),
    "a deep product": lambda x: pf.matmul(x.reshape(5, -1), x.reshape(-1, 5)),
    "a full sum": lambda x: pf.reduction(x, "sum"),
    "sums of columns": lambda x: pf.reduction(x, "sum", 0),
    "long rows": lambda x: pf.softmax(x.reshape(2, -1)),
}


@pytest.mark.parametrize("name", SPLIT_WORK)
def test_the_bits_are_the_same_with_more_threads_than_cores_or_tasks(name):
    src, results = sample((1000, 700), "f32", "normal"), set()
    for count in (1, 2, 7, 33, 3):
        with threads(count):
            results.add(SPLIT_WORK[name](src).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", ["product", "dense", "depthwise", "winograd"])
def test_each_size_of_team_has_its_own_cut_and_the_same_bits(name, monkeypatch):
    row = instruction_sets.choose()
    many = replace(row, capabilities=replace(row.capabilities, cores=16))
    monkeypatch.setattr(instruction_sets, "choose", lambda: many)
    programs, assemble = [], program.assemble

    def note(schedule, *rest):
        programs.append(
            [{launch.for_team(each).tasks for each in (2, 8, 16)} for launch in schedule.launches]
        )
        return assemble(schedule, *rest)

    monkeypatch.setattr(program, "assemble", note)
    if name == "product":
        arguments = {
            "src": Operand((200, 90), fill="normal"),
            "weights": Operand((90, 600), fill="normal"),
        }
        call = Call("matmul", arguments)
    else:
        groups, algorithm = (
            64 if name == "depthwise" else 1,
            "auto" if name == "winograd" else "direct",
        )
        call = Layer((1, 64, 40, 40), 64, 3, padding=1, groups=groups, algorithm=algorithm).call(
            fill="normal"
        )
    check(call, (16, 1, 2, 5))
    assert len(programs[-1][-1]) > 1


def test_threads_that_meet_at_the_same_new_kernels_are_all_right(restless):
    src, weights = sample((200, 150)), sample((150, 90))
    product = src @ weights

    def work(number):
        # No other test has these post-ops, so the threads plan and compile side by side.
        step = pf.post.custom(lambda x: abs(-x) - x + 2 - x)
        for turn in range(8):
            rows = 20 * number + turn + 4
            pf.set_num_threads(1 + (number + turn) % 3)
            wanted = product[:rows]
            got = pf.matmul(src[:rows], weights, post_ops=[step])
            assert_same(got, abs(wanted) - 2 * wanted + 2)
            got = pf.reduction(wanted, "max", 1, post_ops=[step])
            assert_same(got, abs(wanted.max(1)) - 2 * wanted.max(1) + 2)

    with threads(2):
        at_once(work, 8)


def test_threads_that_build_the_same_maths_get_the_same_nodes(restless):
    """Generators find a value by its node's identity, so a twin would be a different value."""
    built = at_once(lambda _: [constant(10**12 + number, S64) for number in range(20_000)], 4)
    assert all(len(set(map(id, nodes))) == 1 for nodes in zip(*built, strict=True))


@on_linux
@with_fork
def test_children_forked_in_the_middle_of_a_call_start_their_own_workers():
    script = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        multiply()
        stop, large = threading.Event(), np.ones((1000, 1000), np.float32)
        call = pf.Matmul(pf.Desc.of(large), pf.Desc.of(large)).bind(large, large)

        def keep_the_pool_busy():
            while not stop.is_set():
                call()

        def fork(generations):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            signal.alarm(60)
            others = thread_names()
            multiply()
            assert len(thread_names() - others) == 2
            assert np.array_equal(pf.reorder(square, dtype="u16"), square)
            os._exit(fork(generations - 1) if generations > 1 else 0)

        busy = threading.Thread(target=keep_the_pool_busy)
        busy.start()
        print(fork(1), fork(1), fork(2))
        stop.set()
        busy.join()
        multiply()
    """
    assert run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=3) == "0 0 0"


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="threads take no signals here")
@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_stops_a_call_part_of_the_way_and_the_next_one_works(count):
    script = """
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Seconds of work in a few megabytes: every matrix of the batch is the same one.
        src = np.broadcast_to(np.ones((64, 1 << 14), np.float32), (1 << 12, 64, 1 << 14))
        weights = np.broadcast_to(src[0].T.copy(), (1 << 12, 1 << 14, 64))
        out = np.zeros((1 << 12, 64, 64), np.float32)

        def interrupt_once_it_has_begun():
            while not out[0].any():
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt_once_it_has_begun, daemon=True).start()
        try:
            pf.matmul(src, weights, out=out)
        except KeyboardInterrupt:
            print("finished" if out.all() else "stopped")
        out[:] = 0
        multiply()
        assert not out.any(), "a worker went on with the abandoned call"
    """
    assert run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=count) == "stopped"


def test_the_interpreter_may_exit_while_a_daemon_thread_computes():
    script = """
        import threading
        running = threading.Event()

        def forever():
            while True:
                pf.matmul(square, square)
                running.set()

        threading.Thread(target=forever, daemon=True).start()
        print(running.wait())
    """
    assert run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=2) == "True"


# Which 32-bit word of glibc's fenv_t holds the mode, and the bits that flush subnormals and
# round toward zero.
FLOAT_MODES = {"x86_64": (7, 0x8040 | 0x6000), "aarch64": (0, 1 << 24 | 3 << 22)}


@contextmanager
def flushing_and_truncating():
    """The mode that a library built for fast maths may leave a thread in."""
    word, bits = FLOAT_MODES[system.architecture()]
    library, (usual, changed) = ctypes.CDLL("libm.so.6"), ((ctypes.c_uint32 * 8)() for _ in "ab")
    library.fegetenv(usual)
    changed[:] = usual
    changed[word] |= bits
    library.fesetenv(changed)
    try:
        yield
    finally:
        library.fesetenv(usual)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it knows only glibc's fenv_t")
@pytest.mark.parametrize("count", [1, 3])
def test_the_callers_floating_point_mode_is_neither_used_nor_lost(count):
    # The first workers are born in that mode, and inherit it.
    script = """
        from tests.test_threads import flushing_and_truncating
        src = np.resize(np.float32([1e-40, 1, 2e-38, 5]), 1 << 21)
        divisor = np.float32([3])
        wanted = (src / divisor).tobytes()
        call = pf.Binary(pf.Desc.of(src), divisor, "div").bind(src)
        with flushing_and_truncating():
            ours = [call().tobytes() == wanted for _ in range(5)]
            numpys = (src / divisor).tobytes() == wanted
        print(all(ours), numpys)
    """
    assert run_python(script, PRIMFORGE_NUM_THREADS=count) == "True False"


def test_the_stand_ins_for_other_systems_are_enough(environment):
    script = """
        from primforge.core import system

        def absent(*arguments):
            raise AssertionError(f"only Linux has this: {arguments}")

        system.IS_LINUX, system._read, os.sched_getaffinity = False, absent, absent
        os.cpu_count = lambda: 3
        multiply()
        assert np.array_equal(pf.Matmul(pf.Desc.of(square), square)(square), answer)
        assert system.processor_name()
        print(pf.get_num_threads(), system.cache_bytes(1))
    """
    assert run_python(PRODUCT + script) == "3 None"


ZEROS = """
        import mmap

        def zeros(rows):
            # Contiguous rows of 2^34 elements, in pages that are never written.
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            line = np.frombuffer(mmap.mmap(-1, (4 << 34) + 4 * rows, flags, mmap.PROT_READ), "f")
            return np.lib.stride_tricks.as_strided(line, (rows, 1 << 34), (4, 4))
"""
# Each has single tasks that would take minutes or more.
ENDLESS = {
    "sum": "pf.reduction(ones(1 << 44), 'sum')",
    "maximum of columns": "pf.reduction(np.broadcast_to(square[0], (1 << 40, 400)), 'max', 0)",
    "product": "pf.matmul(ones(64, 1 << 36), ones(1 << 36, 64))",
    "few rows": "pf.matmul(ones(2, 1 << 40), ones(1 << 40, 3))",
    "dot products": "pf.matmul(zeros(4), zeros(64).T)",
}


@on_linux
@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_reaches_into_a_task(count):
    script = f"""
        import signal
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        for call in {ENDLESS!r}.values():
            run = eval("lambda: " + call)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.7)  # Enough to compile, and to begin.
            try:
                run()
            except KeyboardInterrupt:
                multiply()
                print("stopped")
    """
    printed = run_python(PRODUCT + ZEROS + script, PRIMFORGE_NUM_THREADS=count)
    assert printed.split() == ["stopped"] * 5


@on_linux
def test_no_worker_answers_a_signal_in_the_callers_place():
    # A worker that did would now and then wipe out the caller's "stop", and run on for hours.
    script = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        call = pf.Matmul(pf.Desc((4, None), "f32"), pf.Desc((None, 64), "f32"))
        call = call.bind(zeros(4), zeros(64).T)
        stopped = 0
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                call()
            except KeyboardInterrupt:
                stopped += 1
        multiply()
        print(stopped)
    """
    assert run_python(PRODUCT + ZEROS + script, PRIMFORGE_NUM_THREADS=4) == "300"


def test_a_kernel_that_can_be_interrupted_gives_the_same_bits(monkeypatch):
    def results():
        dispatch.reset()
        x, w = sample((70, 40_001), fill="normal"), sample((40_001, 70), fill="normal")
        return pf.matmul(x, w), pf.softmax(x.ravel()), pf.reduction(x, "sum", 0)

    wanted = results()
    monkeypatch.setattr(program, "_LONGEST_PLAIN_TASK_NANOSECONDS", 0)
    monkeypatch.setattr(program, "_NANOSECONDS_UNDER_GIL", 0)
    monkeypatch.setattr(interruption, "TURNS_BETWEEN_POLLS", 100)
    for got, each in zip(results(), wanted, strict=True):
        assert_same(got, each)
    dispatch.reset()


def test_the_number_of_threads_may_change_during_calls(restless):
    x, done = sample((300, 300)), threading.Event()
    wanted = x @ x

    def work(number):
        while number == 0 and not done.is_set():
            for count in (5, 1, 2, 9):
                pf.set_num_threads(count)
        try:
            for _ in range(60 * bool(number)):
                assert_same(pf.matmul(x, x), wanted)
        finally:
            done.set()

    with threads(2):
        at_once(work, 3)


@with_fork
def test_children_forked_while_another_thread_imports_and_compiles_can_compile():
    script = """
        import threading, time, warnings
        warnings.simplefilter("ignore")

        def compile_many():
            for dtype in ("bf16", "f8_e4m3", "s8", "f16", "s4", "f64"):
                pf.Softmax(pf.Desc((40, 50), dtype))(pf.reorder(np.ones((40, 50)), dtype=dtype))

        thread, children = threading.Thread(target=compile_many), []
        thread.start()
        for _ in range(6):
            if not (child := os.fork()):
                multiply()
                os._exit(int(pf.reorder(square, dtype="bf16")[0, 1] != 1))
            children.append(child)
            time.sleep(0.04)
        print(*(os.waitpid(child, 0)[1] for child in children))
        thread.join()
    """
    assert run_python(PRODUCT + script, PRIMFORGE_CACHE_BYTES=0) == "0 0 0 0 0 0"


def test_a_spawned_worker_runs_a_primitive_that_it_is_sent():
    x, w = sample((200, 300)), sample((300, 100))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(pf.Matmul(pf.Desc.of(x), w), x).result(PATIENCE_SECONDS), x @ w)


@with_fork
def test_a_child_forked_by_a_signal_handler_gets_an_error_and_can_go_on():
    script = """
        import signal, warnings
        warnings.simplefilter("ignore")
        ones = np.broadcast_to(np.float32(1), 1 << 44)

        def fork(*_):
            if child := os.fork():
                print(os.waitpid(child, 0)[1])
                raise KeyboardInterrupt

        signal.signal(signal.SIGVTALRM, fork)
        primitive = pf.Reduction(pf.Desc.of(ones), "sum")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        try:
            primitive(ones)
        except pf.Error as error:
            multiply()
            os._exit("forked" not in str(error))
        except KeyboardInterrupt:
            multiply()
    """
    assert run_python(PRODUCT + script, PRIMFORGE_NUM_THREADS=2) == "0"
