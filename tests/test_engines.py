"""Engines and streams."""

import pickle

import pytest

import primforge as pf
from primforge.api.engines import check_stream, parse_engine


def test_the_cpu_is_one_engine_by_any_route():
    cpu = pf.Engine("cpu")
    others = [pf.Engine(cpu), pf.Engine("cpu:0"), pickle.loads(pickle.dumps(cpu)), pf.engines()[0]]
    assert {*others, parse_engine(None), parse_engine("cpu"), parse_engine(cpu)} == {cpu}
    assert (str(cpu), repr(cpu)) == ("cpu", "Engine('cpu')")


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "opencl:0"])
def test_a_missing_engine_says_so(name):
    with pytest.raises(pf.EngineUnavailable, match="only the CPU"):
        pf.Engine(name)


@pytest.mark.parametrize("name", ["gpu", "CPU", "cuda:", "cuda:-1", "cpu:1", "", 0, [], b"cpu"])
def test_an_unknown_engine_is_refused(name):
    with pytest.raises(pf.InvalidArgument, match="engine is"):
        parse_engine(name)


def test_streams():
    stream, cpu = pf.Stream("cpu"), pf.Engine("cpu")
    stream.wait()
    assert stream.handle is None
    check_stream(stream, cpu)
    check_stream(None, cpu)
    with pytest.raises(pf.InvalidArgument, match="stream is 7"):
        check_stream(7, cpu)
    with pytest.raises(pf.InvalidArgument, match="handle is 7"):
        pf.Stream("cpu", 7)
