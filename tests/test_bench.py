"""`primforge bench` runs what it is told, and notices when a result is wrong."""

import contextlib
import csv
import ctypes
import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import primforge as pf
from primforge.api.primitive import Primitive
from primforge.bench.drivers import IMPLEMENTED
from primforge.bench.syntax.options import ATTRIBUTES
from primforge.bench.syntax.settings import SETTERS, WITHOUT_EFFECT
from primforge.bench.timing import time_command
from tests.support.benching import bench, call_of, drawn, listed, trial_of

MANUAL = (Path(__file__).parents[1] / "docs" / "bench.md").read_text(encoding="utf-8")

# Long sums, where a tolerance that grew with the length would hide the most.
PROBLEMS = {
    "binary": "--alg=div 5x7x9:1x7",
    "bnorm": "--flags=CHA mb3ic5ih15",
    "concat": "3x5x7:3x4x7",
    "conv": "g2ic600oc18ih5kh3ph1",
    "deconv": "g2ic600oc18ih3kh3sh2",
    "eltwise": "--alg=gelu_erf 5x7x9",
    "gnorm": "--flags=CH g2ic6ih15",
    "ip": "mb3ic500ih2oc17",
    "lnorm": "--flags=CH 5x700",
    "lrn": "ic17ih3",
    "matmul": "9x3000:3000x17",
    "pool": "--alg=avg_np ic5ih20kh15sh2ph1",
    "prelu": "5x7x9:1x7",
    "reduction": "7x5000:7x1",
    "reorder": "--dtag=axb 5x7x9",
    "resampling": "--alg=linear ic3ih5oh9",
    "rnn": "--alg=VANILLA_LSTM l2t3mb2sic17",
    "sdpa": "--mask=buffer 1x2x9x16:1x1x16x200:1x1x200x7",
    "shuffle": "--group=3 5x12x7",
    "softmax": "5x700",
    "sum": "--scales=0.3:2 5x7x9",
}


@pytest.fixture
def after_each_call(monkeypatch):
    """Install a function that gets a call's `out` once the kernel has written it."""

    def install(spoil):
        bind = Primitive.bind

        def spoiling_bind(self, *tensors, out, **named):
            run = bind(self, *tensors, out=out, **named)
            return lambda: (run(), spoil(out))

        monkeypatch.setattr(Primitive, "bind", spoiling_bind)

    return install


def raw_floats(tensor):
    count = tensor.desc.nbytes // 4
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr))


@pytest.mark.parametrize("driver", IMPLEMENTED)
@pytest.mark.parametrize("position", [0, 0.5, 1])
def test_an_error_planted_in_one_element_fails_the_check(driver, position, after_each_call):
    line = f"--{driver} {PROBLEMS[driver]}"
    assert bench(line).statuses == ["PASSED"]
    planted = []

    def spoil(out):
        values = (out["dst"] if isinstance(out, dict) else out).numpy()
        index = np.unravel_index(round(position * (values.size - 1)), values.shape)
        values[index] += 1e-3 * max(abs(values[index]), 0.1)
        planted.append(":".join(map(str, index)))

    after_each_call(spoil)
    run = bench(line)
    assert (run.code, run.counts) == (1, {"tests": 1, "failed": 1})
    assert run.reasons[0].startswith("errors:1 ")
    assert run.out.startswith(f"[DST][{planted[0]}] got:")


@pytest.mark.parametrize("scales", ["mx:e8m0:1x32", "dynamic_fp:f8_e4m3:1x16"])
def test_computed_scales_are_checked(scales, after_each_call):
    line = f"--matmul --dt=bf16:f4_e2m1:f8_e4m3 --attr-scales=dst:{scales} 5x40:40x64"
    assert bench(line).statuses == ["PASSED"]

    def spoil(out):
        out["scale"].numpy().view(np.uint8)[3, 1] += 1

    after_each_call(spoil)
    assert bench(line).out.startswith("[SCALE][3:1] got:")


@pytest.mark.parametrize(
    "line",
    [
        "--matmul --dt=u8:s8:s8 --attr-zero-points=src:common:2+wei:common:-1 9x3000:3000x17",
        "--matmul --dt=u8:u8:u8 9x3000:3000x17",
        "--matmul --dt=bf16 9x3000:3000x17",
        "--conv --dt=u8:s8:s8 ic300oc8ih5kh3ph1",
        "--matmul --dt=f16 --encoding=csr+0.5:: 9x3000:3000x17",
        "--reduction --sdt=u8 --ddt=u8 40x3000:40x1",
        "--reduction --sdt=s8 --ddt=s8 --alg=mul 40x3000:40x1",
    ],
)
def test_long_sums_fit_a_narrow_result_so_that_a_lost_term_shows(line):
    expected = trial_of(line).expected()["dst"]
    stored = expected.values.astype(np.float64)
    assert (stored == expected.estimate.values).mean() > 0.9
    assert len(np.unique(stored)) > 8


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("--lnorm 5x7", "mean"),
        ("--bnorm ic5ih3", "variance"),
        ("--gnorm g3ic6ih3", "mean"),
        ("--lnorm --flags=M 5x7", "variance"),
        ("--sdpa --dir=FWD_D 1x2x3x4:1x2x4x5:1x2x5x4", "logsumexp"),
        ("--eltwise --attr-dropout=0.5:1 5x7", "mask"),
    ],
)
def test_further_results_are_checked(line, field, after_each_call):
    def spoil(out):
        out[field].numpy().flat[3] += 1

    after_each_call(spoil)
    run = bench(line)
    assert run.statuses == ["FAILED"]
    assert run.out.startswith(f"[{field.upper()}]")


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [("--dtag=aB8b", "1 elements of the padding"), ("--strides=:8x1", "1 places between")],
)
def test_padding_and_gaps_are_checked(layout, complaint, after_each_call):
    assert bench(f"--reorder {layout} 2x5").statuses == ["PASSED"]
    after_each_call(lambda out: raw_floats(out).put(6, 1))
    run = bench(f"--reorder {layout} 2x5")
    assert run.statuses == ["FAILED"]
    assert complaint in run.out


def test_a_result_that_is_never_written_fails_even_where_it_should_be_zero(monkeypatch):
    monkeypatch.setattr(Primitive, "bind", lambda self, **named: lambda: None)
    assert bench("--eltwise --alg=linear 5x7").reasons == ["errors:35 total:35"]


def test_bounds_that_let_anything_pass_are_mistrusted():
    # The large constant swallows every digit, and is then taken away again.
    run = bench("--eltwise --alg=tanh --attr-post-ops=linear:1:1e9+linear:1:-1e9 5x7")
    assert (run.code, run.counts) == (0, {"tests": 1, "mistrusted": 1})


@pytest.mark.parametrize(
    "line",
    [
        "--matmul --dt=f32:s4:bf16 --attr-scales=wei:per_ocic:bf16:4x1 --attr-fpmath=bf16:true "
        "--attr-zero-points=wei:per_ocic:s4:4x1 --bia-dt=f16 6x8:8x5",
        "--matmul --runtime_dims_masks=7:6 --strides=40x9x1::40x1x4 --wtag=acb "
        "--attr-post-ops=select:f32.per_oc:3.acb+sum:2+mul:s8:7:abx:60x20x2 2x3x4:1x4x5",
        "--matmul --dt=s64,boolean 3x0:0x4 5x7:7x3",
        "--matmul --dt=u8:s8:s32 --encoding=:packed+0.9: 2x3x70:1x70x20",
        "--matmul --grouped=0:3:1+0+2:2 --bia-dt=f32 --attr-scales=src:1+wei:7:f32:8x1 "
        "--attr-post-ops=mul:f32:0+mul:f16:3:grouped 3x16:3x16x5",
        "--matmul --grouped=1:3:4+0+2 --dtag=acb 3x6:6x5",
        "--matmul --encoding=coo+0.5::,:csr: --attr-scales=,wei:per_oc --bia-dt=f32 20x30:30x10",
        "--matmul --dt=bf16 --attr-dropout=0.25:2:ba:5 --attr-rounding-mode=dst:stochastic:3 "
        "--attr-scratchpad=user 20x70:70x30",
        "--ip --dir=FWD_I --cfg=u8s8s32 --wtag=ABx4b4a --attr-scales=wei:per_oc mb2ic3ih4oc5",
        "--reorder --sdt=s4 --ddt=u4,f32 --stag=aBx4b --dtag=ABx2a16b --oflag=zp_comp:1 3x5x3 0x3",
        "--reorder --sdt=u16 --ddt=s4 --strides=-5x1:1x7,0x1: --runtime-dim-mask=1 3x5",
        "--reorder --ddt=s8 --attr-post-ops=sum:2:1:u8 3x5",
        "--eltwise --dt=f32:s8 --tag=abx:axb --alg=pow --alpha=2 --beta=0.5 --mb=3 2x3x4",
        "--binary --alg=SELECT --inplace=true --attr-post-ops=sum 3x4:1x4 3x4:1x4:3x1",
        "--softmax --alg=SOFTMAX_INF_AS_ZERO,LOGSOFTMAX --attr-scales=src:common:64 40x3",
        "--lnorm --dt=u8:f32 --flags=GCH,M --stat_tag=ba --attr-scales=src:common:2 2x3x4",
        "--lnorm --dt=u8:f32 --attr-zero-points=src:common:3 2x3x4",
        "--reduction --alg=norm_lp_max --p=2 --eps=0.5 --stag=axb 3x4x5:3",
        "--concat --sdt=f32:s8 --dtag=aBx16b --attr-scales=msrc1:common:2 2x3x2:2x5x2",
        "--sum --sdt=s8:u8:f16 --ddt=s8 --inplace=true --stag=axb --scales=0.5 2x3x4",
        "--eltwise --alg=exp,relu --alpha=0.25f --beta=2 5x7",
        "--reduction --alg=norm_lp_sum,norm_lp_max --p=inf --eps=0.5 30x4:1x4 0x4:1x4",
        "--softmax --axis=-1 --alg=SOFTMAX_INF_AS_ZERO 40x3 --concat --axis=-2 2x3:4x3",
        "--lnorm --flags=G --attr-dropout=0.5:1:aBx4b 2x6x0",
        "--sdpa --dt=f16:s8:u4:f32 --mask=buffer_1d+causal_bottom_right --mdt=boolean --scale=div "
        "--attr-scales=key:15:f16:4x1+val:15:f32:1x2 --attr-zero-points=val:common:2 "
        "--ktag=abDc4d --strides=::0x99x8x1: 2x4x3x8:2x2x8x9:2x2x9x6",
        "--sdpa --dir=FWD_D --attr-dropout=0.25:2:undef:5 --strides=:99x45x1x9:: "
        "1x2x9x8:1x2x8x5:1x2x5x3",
        "--mode=B --sum --inplace=true 3x4 --mode=I 3x4 --mode=R 3x4 --mode=S 3x4",
    ],
)
def test_problems_pass(line):
    run = bench(line)
    assert run.counts.keys() == {"tests", "passed"}, run.out
    assert run.code == 0


IN_PLACE_TO_ANOTHER_TYPE = (
    "--sum --inplace=true --sdt=f32:s8 --ddt=s32 --stag=aBx4b 2x3x4 --sdt=s4:s4 --ddt=u4 2x3x4 "
    "--softmax --inplace=true --sdt=u8 --ddt=s8 --attr-scales=src:common:64 5x7"
)


def test_a_result_in_place_may_have_another_type_of_the_same_size():
    assert bench(IN_PLACE_TO_ANOTHER_TYPE).counts == {"tests": 3, "passed": 3}


def test_so_it_may_on_a_device(device):
    assert bench(f"--engine={device} {IN_PLACE_TO_ANOTHER_TYPE}").statuses == ["PASSED"] * 3


@pytest.mark.parametrize("dtype", ["f32", "s32"])
def test_a_result_in_place_is_in_its_sources_memory(dtype, monkeypatch):
    monkeypatch.setattr(Primitive, "bind", lambda self, **named: named)
    given = trial_of(f"--sum --inplace=true --ddt={dtype} 3x4").bind()
    assert (given["out"].data_ptr, given["out"].desc.dtype) == (given["src0"].data_ptr, dtype)


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "s8"])
def test_a_softmax_that_does_not_take_off_the_largest_is_wrong(dtype):
    signs = set()
    for width in range(20, 30):
        call = call_of(f"--softmax --sdt={dtype} 3x{width}")
        source = drawn(call, "src")
        with np.errstate(all="ignore"):
            powers = np.exp(source.astype(np.float64 if dtype == "f64" else np.float32))
            naive = (powers / powers.sum(1, keepdims=True)).astype(np.float32)
        assert call.expected({"src": source}, None)["dst"].wrong(naive).all()
        assert len(np.unique(source)) > 6
        signs.add(bool(source[0, 0] > 0))
    assert signs == {True, False}


@pytest.mark.parametrize("types", ["--ddt=u8", "--sdt=s8 --ddt=s8", "--sdt=bf16 --ddt=f4_e2m1"])
def test_a_long_softmax_leaves_something_in_a_narrow_result(types):
    trial = trial_of(f"--softmax {types} --attr-scales=src:common:64 40x5000")
    assert trial.expected()["dst"].values.astype(np.float32).any(axis=1).mean() > 0.9


def test_the_keys_of_sdpa_are_described_as_onednn_has_them():
    call = call_of("--sdpa --attr-scales=key:12:f32:4x1 --mask=buffer_2d 2x3x5x8:2x3x8x7:2x3x7x6")
    assert call.inputs["key"].desc() == pf.Desc((2, 3, 8, 7), "f32").permute((0, 1, 3, 2))
    assert call.inputs["key_scale"].shape == (1, 1, 7, 2)
    assert call.inputs["mask"].shape == (1, 1, 5, 7)


@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_a_comparison_with_any_one_value_goes_each_way(dtype):
    call = call_of(f"--binary --alg=GE --sdt={dtype} 200:200")
    left, right = (drawn(call, name).astype(int) for name in ("src", "src1"))
    assert [set(np.sign(left - each)) for each in right] == [{-1, 0, 1}] * 200


@pytest.mark.parametrize("problem", ["--sum 2x3", "--concat 2x3:2x3"])
@pytest.mark.parametrize(
    ("options", "dtype"), [("", "bf16"), ("--dtag=abx", "f32"), ("--ddt=s8", "s8")]
)
def test_a_result_without_a_tag_has_its_first_sources_type(problem, options, dtype):
    driver, sizes = problem.split()
    assert call_of(f"{driver} --sdt=bf16:f32 {options} {sizes}").case.dst.dtype == dtype


def test_a_devices_results_are_checked(device):
    line = "--reorder --dtag=aBx4b --cross-engine=none,cpu2gpu,gpu2cpu --attr-post-ops=sum 2x3x4"
    assert bench(f"--engine={device} {line}").counts == {"tests": 3, "passed": 3}
    run = bench(f"--engine={device} --mode=CP --fix-times-per-prb=2 --perf-template=%impl% {line}")
    assert f"\n{device}:0:" in run.out


def test_gpu_is_the_first_cuda_engine_or_else_opencls(monkeypatch):
    from primforge.bench.trials import engine_named

    monkeypatch.setattr(pf, "engines", lambda: ["cpu", "opencl:0", "cuda:0"])
    find = engine_named.__wrapped__
    assert [find("gpu"), find("gpu:1")] == ["cuda:0", "opencl:0"]
    with pytest.raises(pf.EngineUnavailable, match="cuda:0, opencl:0"):
        find("gpu:2")


def test_a_missing_engine_stops_the_run():
    run = bench("--engine=cuda:99 --sum 1 2 3")
    assert (run.code, run.out, run.err.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("line", ["--softmax {} 5x7", "--lnorm {} 5x7", "--gnorm {} g2ic8iw3"])
def test_the_sources_scale_comes_after_the_operation(line):
    results = []
    for scales in ("", "src:common:64"):
        trial = trial_of(line.format(f"--attr-scales={scales}"))
        trial.run()
        results.append(trial.results["dst"].values())
    np.testing.assert_allclose(results[1], 64 * results[0], rtol=1e-6)


def test_a_post_ops_parameters_default_to_zero_and_its_scale_multiplies():
    def values(post_ops):
        return trial_of(f"--reorder --attr-post-ops={post_ops} 5x7").expected()["dst"].values

    assert np.array_equal(values("swish"), values("") / 2)
    assert np.array_equal(values("abs:7:7:4"), abs(values("")) * 4)


@pytest.mark.parametrize(
    ("line", "status", "reason"),
    [
        ("--softmax --ddt=s8 --inplace=true 2x3", "SKIPPED", "from f32 to s8"),
        ("--sum --dtag=ba --inplace=true 2x3", "SKIPPED", "one layout to another"),
        ("--binary --inplace=true 1x3:2x3", "SKIPPED", "smaller"),
        ("--eltwise --alg=clip --alpha=1 2", "SKIPPED", "bound"),
        ("--eltwise --alg=soft_relu 2", "SKIPPED", "divides by alpha"),
        ("--reorder --cross-engine=cpu2gpu 2", "SKIPPED", "the engine is the CPU"),
        ("--brgemm --bs=2 4x4:4x4", "UNIMPLEMENTED", "--brgemm"),
        ("--pool --attr-post-ops=dw:k3s1p1 ic3ih5kh1", "INVALID_ARGUMENTS", "only --conv"),
        ("--shuffle --group=5 2x12", "INVALID_ARGUMENTS", "must divide the size of axis 1"),
        ("--gnorm g5ic12ih3", "INVALID_ARGUMENTS", "divide"),
        ("--conv --wtag=oihw g2ic4oc4ih5kh3", "INVALID_ARGUMENTS", "the tensor has 5"),
        ("--conv --strides=:9x3x1: ic4oc4ih5kh3", "INVALID_ARGUMENTS", "3 strides"),
        ("--conv --strides=:3x24x6x1: g2ic4oc4iw5kw3", "UNIMPLEMENTED", "share no stride"),
        ("--conv ic9oc9iw999999999999kw99999999999", "INVALID_ARGUMENTS", "too large"),
        ("--sdpa 1x1x3x4:1x1x5x4:1x1x5x4", "INVALID_ARGUMENTS", "BxHxDxT"),
        ("--sdpa 3x4:4x5:5x4", "INVALID_ARGUMENTS", "BxHxDxT"),
        ("--sdpa --attr-dropout=0.5:1 1x1x3x4:1x1x4x5:1x1x5x4", "UNIMPLEMENTED", "tag undef"),
        ("--matmul --dir=BWD_D --encoding=csr:: 2x2:2x2", "UNIMPLEMENTED", "backward"),
        ("--matmul --encoding=:packed+0.5: 2x2:2x2", "SKIPPED", "numbers of 8 bits"),
        ("--matmul --dt=s8 --encoding=packed:: 2x2:2x2", "SKIPPED", "only weights"),
        ("--matmul --encoding=csr:: --grouped=0:2:1+1 2x2:2x2x2", "SKIPPED", "sparse too"),
        ("--matmul --grouped=0:2:1+2 2x2:2x2x2", "INVALID_ARGUMENTS", "add up to 3"),
        ("--matmul --grouped=1:2:1+1 2x2:2x2x2", "INVALID_ARGUMENTS", "MxK:KxN"),
        (
            "--matmul --attr-scales=src:mx:e8m0:1x32 2x32:32x2",
            "INVALID_ARGUMENTS",
            "only the scale",
        ),
        ("--mode=P --cold-cache=all --sum 2", "UNIMPLEMENTED", "--cold-cache"),
        ("--matmul 4x5:6x7", "INVALID_ARGUMENTS", "src is (4, 5)"),
        ("--matmul --attr-scales=wei:3:f32:3x1 4x4:4x4", "INVALID_ARGUMENTS", "divide"),
        ("--matmul --dt=f32:f32 4x4:4x4", "INVALID_ARGUMENTS", "2 entries, for 3 tensors"),
        ("--reorder --stag=abc 4x4", "INVALID_ARGUMENTS", "3 axes"),
        ("--reorder --attr-scales=wei:per_oc 4x4", "INVALID_ARGUMENTS", "no argument wei"),
        ("--matmul 1000000x1000000:1000000x1000000", "INVALID_ARGUMENTS", "too large for memory"),
        ("--mode=P --reorder --strides=:1x1000000000000000 2x2", "INVALID_ARGUMENTS", "too large"),
    ],
)
def test_a_problem_that_is_not_run_says_why(line, status, reason):
    run = bench(line)
    assert (run.statuses, run.code) == ([status], int(status != "SKIPPED"))
    assert reason in run.reasons[0]
    assert run.counts == {"tests": 1, status.lower(): 1}
    assert bench(run.commands[0]).reasons == run.reasons


def test_a_defect_fails_its_problem_and_the_list_goes_on(after_each_call):
    after_each_call(lambda out: 1 // (out.desc.shape[0] - 2))
    run = bench("--sum 1 2 3")
    assert (run.code, run.statuses) == (1, ["PASSED", "FAILED", "PASSED"])
    assert (run.reasons[1][:17], run.commands[1]) == ("ZeroDivisionError", "--sum 2")


def test_an_interrupted_run_has_its_summary(after_each_call):
    def interrupt(out):
        if out.desc.shape == (3,):
            raise KeyboardInterrupt

    after_each_call(interrupt)
    run = bench("--sum 1 2 3 4")
    assert (run.code, run.counts) == (130, {"tests": 2, "passed": 2})
    assert "Stopped before the end" in run.out


def test_the_columns_of_csv_hold_a_name_with_a_comma_and_an_implied_bias():
    run = bench('--mode=S --perf-template=csv --ip ic3oc4n"a,b"')
    [row] = csv.DictReader(line for line in run.out.splitlines() if line.startswith("perf,"))
    assert (row["name"], row["desc"], row["bia_dt"]) == ('"a,b"', 'ic3oc4n"a,b"', "f32")


def test_a_failure_does_not_stop_the_list_and_is_repeated_at_its_end():
    line = "--matmul 4x5:6x7 4x5:5x7"
    run = bench(line)
    assert run.counts == {"tests": 2, "passed": 1, "invalid_arguments": 1}
    assert run.out.count("INVALID_ARGUMENTS") == 2
    assert bench(f"--summary=no-failures {line}").out.count("INVALID_ARGUMENTS") == 1


@pytest.mark.parametrize("template", ["def", "csv"])
def test_the_figures_of_a_timing_agree_with_each_other(template):
    run = bench(f"--mode=F --perf-template={template} --matmul --bia-dt=f32 100x50:50x10nfirst")
    [row] = csv.DictReader(line for line in run.out.splitlines() if line.startswith("perf,"))
    assert (row["name"], row["engine"], float(row["Gops"])) == ("first", "cpu", 1e-4)
    assert template == "def" or (row["sdt"], row["bia_dt"]) == ("f32", "f32")
    assert float(row["min_time"]) <= float(row["avg_time"])
    for kind in ("min", "avg"):
        seconds = float(row[f"{kind}_time"]) / 1e3
        assert float(row[f"{kind}_Gflops"]) * seconds == pytest.approx(1e-4, rel=1e-4)
        assert float(row[f"{kind}_Gbw"]) * seconds == pytest.approx(26_040e-9, rel=1e-4)


def test_a_fixed_number_of_calls_is_timed_after_one_to_warm_up(after_each_call):
    calls = []
    after_each_call(calls.append)
    assert bench("--mode=P --fix-times-per-prb=7 --sum 3x4").statuses == ["EXECUTED"]
    assert len(calls) == 8


def test_time_command_takes_exactly_one_problem():
    timing = time_command(["--sum", "3x4"], max_milliseconds=1)
    assert 0 < timing.minimum <= timing.maximum
    assert timing.implementation.startswith("cpu:")
    for words in (["--sum"], ["--sum", "--ddt=f32,s8", "3x4"]):
        with pytest.raises(pf.InvalidArgument, match="it must have one"):
            time_command(words, max_milliseconds=1)
    with pytest.raises(pf.Unsupported):
        time_command(["--matmul", "--encoding=::csr", "2x2:2x2"], max_milliseconds=1)


def shown_on_a_terminal(line, stdout=None):
    reader, writer = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "primforge", "bench", "--mode=L", *line.split()]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    shown = b""
    with subprocess.Popen(command, stdout=stdout or writer, stderr=writer, env=environment):
        os.close(writer)
        with contextlib.suppress(OSError):  # That is how Linux reports the end.
            while more := os.read(reader, 4096):
                shown += more
    os.close(reader)
    return shown.decode()


def test_a_terminal_gets_a_progress_bar_and_whole_lines():
    name = "n" + "long" * 40
    shown = shown_on_a_terminal(f"--sum 1 2 3{name}")
    assert "2/3" in shown
    assert f"__REPRO: --mode=L --sum 3{name}" in shown


@pytest.mark.parametrize("sample", ["", "--sample=9"])
def test_the_bar_counts_the_lines_that_go_to_a_file(sample, tmp_path):
    with open(tmp_path / "lines", "w") as file:
        shown = shown_on_a_terminal(f"{sample} --sum --repeats-per-prb=3 --start=1 1 2", file)
    assert "4/5" in shown
    assert "REPRO" not in shown
    lines = (tmp_path / "lines").read_text()
    assert (lines.count("REPRO"), lines.count("\x1b")) == (5, 0)


def test_lines_in_a_pipe_get_no_bar():
    assert shown_on_a_terminal("--sum 1 2", subprocess.PIPE) == ""


@pytest.mark.parametrize(("line", "shown"), re.findall(r"\$ primforge bench (.*)\n([^`]*)", MANUAL))
def test_the_manuals_examples_print_what_they_show(line, shown):
    wanted, printed = re.sub(r"\d+ ms", "... ms", shown), bench(line).out
    assert doctest.OutputChecker().check_output(wanted, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("driver", IMPLEMENTED)
def test_the_manual_has_each_drivers_options_with_their_defaults(driver):
    example, options = re.search(rf"^\| `--{driver}` \| `(.*?)` \|(.*)", MANUAL, re.M).groups()
    defaults = {f"--{each.name}={each.default}" for each in IMPLEMENTED[driver].options}
    assert {*re.findall("`(.*?)`", options), "--strides="} == defaults
    assert len(listed(f"--{driver} {example}")) == 1


def test_the_manual_has_every_other_option():
    names = [*SETTERS, *WITHOUT_EFFECT, *[option.name for option in ATTRIBUTES]]
    assert [name for name in names if f"`--{name}`" not in MANUAL] == []
