"""PRIMFORGE_VERBOSE, and the names of kernels for `perf`."""

import io
import re
import sys
import time

import numpy as np
import pytest

import primforge as pf
from primforge.api.operations import BACKWARD, OPERATIONS, RNN
from primforge.api.verbose_problems import KINDS
from primforge.core import system
from tests.support.graphs import built
from tests.support.logs import CASES, ones, verbose
from tests.support.processes import run_python

linux_only = pytest.mark.skipif(not system.IS_LINUX, reason="perf is Linux's")


def records(capsys):
    """The fields of each line after the header, from the event on."""
    lines = capsys.readouterr().out.splitlines()
    assert all(line.startswith("onednn_verbose,v1,") for line in lines)
    return [line.split(",")[3:] for line in lines if ",info," not in line]


def work():
    pf.eltwise(ones(9), "elu")
    with pytest.raises(pf.InvalidArgument):
        pf.matmul(ones(2, 3), ones(4, 5))


def test_every_operation_has_a_kind():
    assert set(KINDS) == {each.name for each in (*OPERATIONS.values(), *BACKWARD.values(), RNN)}


@pytest.mark.parametrize("name", CASES)
def test_a_line_describes_its_call(name, capsys):
    call, expected, _ = CASES[name]
    with verbose("1"):
        call()
    ((event, engine, kind, implementation, *problem, milliseconds),) = records(capsys)
    assert (event, engine) == ("exec", "cpu")
    assert ",".join([kind, *problem]) == expected
    assert implementation.startswith("primforge:cpu:")
    assert float(milliseconds) > 0


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ""),
        ("0", ""),
        ("all,none", ""),
        ("none,1", "exec"),
        ("error", "error"),
        ("warn,debuginfo=3", "error"),
        ("check", "create:check error"),
        ("1", "exec error"),
        ("profile_exec", "exec error"),
        ("profile_create", "create:cache_miss error"),
        ("2", "create:cache_miss exec error"),
        ("Profile", "create:cache_miss exec error"),
        ("dispatch, 1", "create:dispatch exec error"),
        ("all", "create:dispatch create:cache_miss exec create:check error"),
        ("1,filter=elt", "exec"),
        ("1,filter=conv|matmul", "error"),
        ("1,filter=matmul,filter=prim", "exec error"),
    ],
)
def test_the_setting_chooses_the_lines(setting, expected, capsys):
    with verbose(setting):
        work()
    assert list(dict.fromkeys(fields[0] for fields in records(capsys))) == expected.split()


@pytest.mark.parametrize(
    ("setting", "complaint", "runs"),
    [
        ("1,dispach", "Did you mean 'dispatch'?", 1),
        ("1,filter=(", "must be a regular expression", 1),
        ("1,filter=matmull", "matches none of", 0),
    ],
)
def test_a_mistake_in_the_setting_is_printed_and_stops_nothing(setting, complaint, runs, capsys):
    with verbose(setting):
        assert pf.eltwise(ones(9), "elu").tolist() == [1] * 9
    printed = capsys.readouterr().out
    assert printed.startswith("onednn_verbose,v1,common,error,")
    assert complaint in printed
    assert printed.count(",exec,") == runs


def test_the_header_comes_once_and_timestamps_are_milliseconds_since_the_epoch(capsys):
    before = time.time()
    with verbose("1", PRIMFORGE_VERBOSE_TIMESTAMP="1"):
        work()
    version, _, _, template, *lines = capsys.readouterr().out.splitlines()
    assert version == f"onednn_verbose,v1,info,primforge v{pf.__version__}"
    assert template.startswith("onednn_verbose,v1,primitive,info,template:timestamp,operation,")
    assert [line.split(",")[3:5] for line in lines] == [
        ["primitive", "exec"],
        ["primitive", "error"],
    ]
    assert all(before - 1 < float(line.split(",")[2]) / 1000 < time.time() + 1 for line in lines)


def test_an_error_has_its_message(capsys):
    with verbose("error"), pytest.raises(pf.InvalidArgument) as caught:
        pf.Softmax(pf.Desc((2, 3), "f32"))(ones(2, 4))
    ((event, kind, *message, place),) = records(capsys)
    assert (event, f"{kind}: {','.join(message)}") == ("error", str(caught.value))
    assert re.fullmatch(r"api/\w+\.py:\d+", place)


def test_dispatch_says_what_explain_says(capsys):
    with verbose("dispatch"):
        product = pf.Matmul(pf.Desc((3, 5), "f32"), pf.Desc((5, 4), "f32"))
    printed = [(each[4].rpartition(":")[2], ",".join(each[10:-1])) for each in records(capsys)]
    declined = re.findall(r"passed over (\w+): (.*)", product.explain())
    assert declined
    assert printed[:-1] == [(name, f"declined: {reason}") for name, reason in declined]
    assert product.implementation.endswith(f":{printed[-1][0]}")
    assert printed[-1][1].startswith("chosen: ")


def test_a_new_size_is_a_creation_that_finds_its_kernels(capsys):
    with verbose("profile"):
        for size in (100, 100, 200):
            pf.eltwise(ones(size), "elu")
    events = [fields[0] for fields in records(capsys)]
    assert events == ["create:cache_miss", "exec", "exec", "create:cache_hit", "exec"]


def run_every_way(engine, capsys):
    with verbose("1"):
        rows = pf.Desc((8, 64), "f32")
        product = pf.Matmul(rows, ones(64, 48), engine=engine)
        source = pf.asarray(ones(8, 64), engine=engine)
        bound = product.bind(source)
        capsys.readouterr()
        scratchpad = pf.Tensor(pf.Desc((1 << 22,), "u8"), engine=engine)
        results = [product(source), product(source, scratchpad=scratchpad), bound(), bound()]
    first, *others = (fields[:-1] for fields in records(capsys))
    assert others == [first] * 3
    assert first[3] == f"primforge:{product.implementation}"
    assert " wei:f32:a" in first[5]
    assert all((pf.asarray(each).numpy() == 64).all() for each in results)
    return first[1]


def test_classes_and_bound_calls_are_logged(capsys):
    assert run_every_way("cpu", capsys) == "cpu"


def test_calls_on_a_gpu_are_logged(device, capsys):
    assert run_every_way(device, capsys) == "gpu"


def test_a_call_with_temporaries_in_a_scratchpad_is_logged(capsys):
    with verbose("1"):
        total = pf.Reduction(pf.Desc((1 << 20,), "f32"), "sum")
        assert total.desc("scratchpad").nbytes
        assert total(ones(1 << 20), scratchpad=pf.Tensor(total.desc("scratchpad"))) == 1 << 20
    assert [fields[-2] for fields in records(capsys)] == ["1048576:1"]


def test_a_closed_output_fails_no_call(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for output in (closed, None):
        with verbose("all"), monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", output)
            np.testing.assert_array_equal(pf.eltwise(ones(9), "elu"), 1)


def test_when_unset_nothing_of_the_log_is_loaded_or_called():
    script = """
        import os, sys
        bound = pf.Eltwise(pf.Desc((9,), "f32"), "elu").bind(np.ones(9, "f4"))
        print(type(bound.func).__name__, os.path.exists(f"/tmp/perf-{os.getpid()}.map"))
        print([name for name in sys.modules if "verbose" in name or "perf_map" in name])
    """
    printed = run_python(script, PRIMFORGE_VERBOSE="", PRIMFORGE_PERF_MAP="")
    assert printed.splitlines() == ["builtin_function_or_method False", "[]"]


@linux_only
def test_kernels_are_named_for_perf_in_a_process_and_in_its_child(tmp_path):
    script = f"""
        import os
        from primforge.core import system
        system.perf_map_path = lambda: f"{tmp_path}/{{os.getpid()}}"
        bound = pf.Eltwise(pf.Desc((9,), "f32"), "elu").bind(np.ones(9, "f4"))
        if not (child := os.fork()):
            pf.softmax(np.ones((4, 8), "f4"))
            os._exit(0)
        os.waitpid(child, 0)
        print(os.getpid(), child, bound.args[0].kernels[0].address)
    """
    parent, child, address = run_python(script, PRIMFORGE_PERF_MAP=1).split()
    inherited, own = ((tmp_path / pid).read_text().splitlines() for pid in (parent, child))
    assert own[:-1] == inherited
    entries = [line.split() for line in own]
    names = [name.split(":")[1] for _, _, name in entries]
    assert names == ["launch", "worker", "poll", "map", "reduction"]
    assert int(entries[3][0], 16) == int(address)
    assert all(0 < int(size, 16) < 1 << 20 for _, size, _ in entries)


@linux_only
def test_a_link_in_the_place_of_the_perf_map_is_not_followed(tmp_path):
    (tmp_path / "map").symlink_to(tmp_path / "precious")
    script = f"""
        import warnings
        from primforge.core import system
        system.perf_map_path = lambda: "{tmp_path}/map"
        with warnings.catch_warnings(record=True) as caught:
            print(pf.eltwise(np.ones(9, "f4"), "elu").sum(), caught[0].message)
    """
    assert run_python(script, PRIMFORGE_PERF_MAP=1).startswith("9.0 PRIMFORGE_PERF_MAP is set")
    assert not (tmp_path / "precious").exists()


def test_a_grouped_product_names_its_axis_and_its_groups(capsys):
    rows = pf.Tensor(pf.Desc.grouped((5, 8), "f32", 2), (ones(5, 8), [1, 5]))
    depth = pf.Tensor(pf.Desc.grouped((3, 5), "f32", 2, axis=1), (ones(3, 5), [1, 5]))
    by_group = {"src_scale": ones(2, 1, 2), "post_ops": [pf.post.binary("mul", ones(2, 1, 1))]}
    with verbose("profile_exec"):
        pf.matmul(rows, ones(2, 8, 4), ones(2, 4), weights_scale=ones(2, 2, 4), **by_group)
        pf.matmul(depth, rows)
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert "src:f32::sparse:grouped:0:2::f0 wei:f32::blocked:abc::f0" in first
    assert ",5x8:2x8x4," in first
    assert "src:f32::sparse:grouped:1:2::f0 wei:f32::sparse:grouped:0:2::f0" in second
    assert ",3x5:5x8," in second


def check_log_of_a_graph(engine, capsys):
    def model(g, x):
        return g.softmax(g.eltwise(g.matmul(x, ones(4, 3)), "elu"))

    with verbose("1,filter=graph"):
        compiled = built(model, ones(2, 4)).compile(engine)
        results = [compiled(ones(2, 4)).y0, compiled.bind(ones(2, 4))().y0]
    np.testing.assert_allclose(results, np.full((2, 2, 3), 1 / 3), 1e-6)
    lines = [line.split(",") for line in capsys.readouterr().out.splitlines() if "info" not in line]
    kind = "cpu" if engine == "cpu" else "gpu"
    steps = [["graph", "exec", kind, *each] for each in (["1", "matmul + elu"], ["2", "softmax"])]
    assert [fields[2:7] for fields in lines] == 2 * steps
    assert all(len(it) == 10 and engine in it[7] and float(it[9]) > 0 for it in lines)


def test_a_graph_logs_each_kernel(capsys):
    check_log_of_a_graph("cpu", capsys)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_graph_on_a_device_logs_each_kernel(device, capsys):
    check_log_of_a_graph(device, capsys)
