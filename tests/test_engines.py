"""Engines and streams."""

import pickle
import subprocess
import sys

import pytest

import primforge as pf
from primforge.api.engines import parse_engine


def test_the_cpu_is_one_engine_by_any_route():
    cpu = pf.Engine("cpu")
    others = [pf.Engine(cpu), pf.Engine("cpu:0"), pickle.loads(pickle.dumps(cpu)), pf.engines()[0]]
    assert {*others, parse_engine(None), parse_engine("cpu"), parse_engine(cpu)} == {cpu}
    assert (str(cpu), repr(cpu)) == ("cpu", "Engine('cpu')")


@pytest.mark.parametrize(("kind", "module"), [("cuda", "cuda"), ("opencl", "pyopencl")])
def test_a_missing_library_says_what_to_install(kind, module):
    program = f"""
import sys
sys.modules[{module!r}] = sys.modules["cuda.bindings"] = None
import primforge as pf
assert not any(str(engine).startswith({kind!r}) for engine in pf.engines())
try:
    pf.reorder([1.0], engine={kind!r})
except pf.EngineUnavailable as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert f"[{kind}] extra" in printed


@pytest.mark.parametrize("name", ["gpu", "CPU", "cuda:", "cuda:-1", "cpu:1", "", 0, [], b"cpu"])
def test_an_unknown_engine_is_refused(name):
    with pytest.raises(pf.InvalidArgument, match="engine is"):
        parse_engine(name)


def test_streams():
    stream, cpu = pf.Stream("cpu"), pf.Engine("cpu")
    stream.wait()
    assert stream.handle is None
    assert stream.engine == cpu
    assert pf.reorder([1], stream=stream).tolist() == [1]
    with pytest.raises(pf.InvalidArgument, match="stream is 7"):
        pf.reorder([1], stream=7)
    with pytest.raises(pf.InvalidArgument, match="handle is 7"):
        pf.Stream("cpu", 7)
