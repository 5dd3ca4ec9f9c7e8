"""Running out of memory is an error like any other, after which everything still works."""

import sys

import numpy as np
import pytest

import primforge as pf
from primforge.core import system
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on addresses")

# Each needs a gibibyte in a different place, and is given a few bytes.
CALLS = {
    "a result": "pf.eltwise(wide, 'abs')",
    "a tensor": "pf.Tensor(pf.Desc(wide.shape, 'f32'))",
    "a constant": "pf.Binary(pf.Desc((1,), 'f32'), wide, 'add')",
    "packed weights": "pf.Matmul(pf.Desc((None, 1 << 14), 'f32'), wide)",
    "swapped bytes": "pf.reduction(np.broadcast_to(one.astype('>f4'), wide.shape), 'sum')",
    "scratch": "pf.reduction(np.broadcast_to(out[0, ::-1], wide.shape), 'max', 0, out=out[0])",
    "the values of a blocked tensor": "blocked.numpy()",
    "a sparse matrix's pointers": "pf.matmul(tall, np.ones((1, 0), 'f'))",
}


def test_the_pages_that_start_llvm_are_given_back_and_it_still_compiles(tmp_path):
    script = """
        import re
        from primforge.targets.cpu import compiler

        def resident():
            pattern = r"libllvmlite.so\\n(?:.*\\n)*?Rss: +(\\d+)"
            return sum(map(int, re.findall(pattern, open("/proc/self/smaps").read())))

        compiler._llvm()
        before = resident()
        compiler._linker()
        print(resident() < before / 2, pf.eltwise(np.float32([-1, 2]), "relu"))
    """
    if system.architecture() != "x86_64":
        pytest.skip("an emulator does not count resident pages")
    assert run_python(script, PRIMFORGE_CACHE_DIR=tmp_path) == "True [0. 2.]"


def test_each_failed_allocation_is_out_of_memory_and_writes_nothing():
    script = f"""
        import resource
        one, out = np.ones(1, np.float32), np.ones((2, 1 << 14), np.float32)
        wide = np.broadcast_to(one, (1 << 14, 1 << 14))
        blocked = pf.Tensor(pf.Desc(wide.shape, "f32", "AB8a8b"))
        zero = np.zeros(1, np.int32)
        tall = pf.Tensor(pf.Desc.coo((1 << 29, 1), "f32", 1), (one, zero, zero))
        assert pf.reduction(out, "sum") == out.size  # LLVM and the threads need addresses too.
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29),) * 2)
        for name, call in {CALLS!r}.items():
            try:
                eval(call)
                print(name, "succeeded")
            except pf.OutOfMemory:
                assert (out == 1).all() and pf.reduction(out, "sum") == out.size
        print("done")
    """
    assert run_python(script) == "done"


def test_more_than_the_machine_has_is_refused_even_if_the_system_would_promise_it(monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 1 << 20)
    one, out, zero = np.ones(1, np.float32), np.ones((2, 1 << 10), np.float32), np.zeros(1, "i4")
    names = {
        "wide": np.broadcast_to(one, (1 << 10, 1 << 10)),
        "tall": pf.Tensor(pf.Desc.coo((1 << 19, 1), "f32", 1), (one, zero, zero)),
    }
    for name in (
        "a result",
        "a tensor",
        "a constant",
        "swapped bytes",
        "scratch",
        "a sparse matrix's pointers",
    ):
        with pytest.raises(pf.OutOfMemory):
            eval(CALLS[name], {"pf": pf, "np": np, "one": one, "out": out, **names})
