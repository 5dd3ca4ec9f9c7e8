"""`primforge bench` in the backward directions, and the logs of backward passes."""

import numpy as np
import pytest

import primforge as pf
from primforge.api.backward import BackwardPrimitive
from primforge.bench.drivers import IMPLEMENTED
from primforge.bench.logs.tally import tally_of
from primforge.cli import main
from tests.support.benching import bench, call_of, trial_of
from tests.support.logs import ones, verbose

# Long sums, where a bound that grew with the length would hide the most.
PROBLEMS = {
    "bnorm": ("--flags=CHR mb3ic5ih15", "src scale shift"),
    "conv": ("--bia-dt=f32 g2ic18oc200ih9kh3sh2ph1", "src weights bias"),
    "deconv": ("g2ic18oc200ih5kh3sh2", "src weights"),
    "eltwise": ("--alg=gelu_erf 5x7x9", "src"),
    "gnorm": ("--flags=CH g2ic6ih15", "src scale shift"),
    "ip": ("--bia-dt=f32 mb300ic5ih2oc170", "src weights bias"),
    "lnorm": ("--flags=CH 5x700", "src scale shift"),
    "lrn": ("ic17ih3", "src"),
    "matmul": ("3x90x7:1x7x300", "src weights"),
    "pool": ("--dt=bf16:f32 ic5ih9kh3sh2ph1", "src"),
    "prelu": ("5x7x90:1x7", "src weights"),
    "resampling": ("--alg=linear ic3ih5oh19", "src"),
    "sdpa": ("--mask=buffer 1x2x9x16:1x1x16x70:1x1x70x7", "query key value"),
    "shuffle": ("--group=3 5x12x7", "src"),
    "softmax": ("5x700", "src"),
}


def test_every_driver_with_a_direction_is_there():
    assert set(PROBLEMS) == {name for name, each in IMPLEMENTED.items() if "dir" in each.defaults}


@pytest.mark.parametrize("driver", PROBLEMS)
def test_an_error_planted_in_one_element_of_each_gradient_fails_the_check(driver, monkeypatch):
    problem, fields = PROBLEMS[driver]
    line, bind, planted = f"--{driver} --dir=BWD_DW {problem}", BackwardPrimitive.bind, []
    assert bench(line).statuses == ["PASSED"]

    def spoil(out):
        for field, tensor in out.items():
            values = tensor.numpy()
            index = np.unravel_index(values.size // 2, values.shape)
            share = 1e-3 if values.itemsize == 4 else 1e-2
            values[index] += share * max(abs(float(values[index])), 0.1)
            planted.append(f"[DIFF_{field.upper()}][{':'.join(map(str, index))}]")

    def spoiling_bind(self, *, out, **named):
        assert list(out) == fields.split()
        run = bind(self, out=out, **named)
        return lambda: (run(), spoil(out))

    monkeypatch.setattr(BackwardPrimitive, "bind", spoiling_bind)
    run = bench(line)
    assert run.reasons[0].startswith(f"errors:{len(planted)} ")
    assert [each.split()[0] for each in run.out.splitlines()[: len(planted)]] == planted


@pytest.mark.parametrize(
    ("line", "gradients", "saved"),
    [
        ("--conv --dir=BWD_D ic2oc2iw5kw3", "src", ""),
        ("--conv --dir=BWD_W ic2oc2iw5kw3", "weights", ""),
        ("--deconv --dir=BWD_WB ic2oc2iw5kw3", "weights bias", ""),
        ("--ip --dir=BWD_W --bia-dt=bf16 ic2oc2", "weights bias", ""),
        ("--lnorm --dir=BWD_D --flags=CHM 2x3", "src", "variance"),
        ("--gnorm --dir=BWD_DW --flags=GH g2ic4", "src shift", ""),
        ("--bnorm --dir=BWD_W --flags=R ic4", "src", "mean variance dst"),
        ("--eltwise --dir=BWD_D --alg=tanh 3", "src", ""),
        ("--eltwise --dir=BWD_D --alg=tanh_dst 3", "src", "dst"),
        ("--softmax --dir=BWD_D --attr-post-ops=exp 2x3", "src", ""),
        ("--pool --dir=BWD_D ic2iw5kw3", "src", "workspace"),
        ("--sdpa --dir=BWD_D 1x1x3x4:1x1x4x5:1x1x5x4", "query key value", "dst logsumexp"),
    ],
)
def test_the_direction_chooses_the_gradients(line, gradients, saved):
    call = call_of(line)
    assert list(call.results) == [f"diff_{name}" for name in gradients.split()]
    assert list(call.saved) == [f"saved_{name}" for name in saved.split()]


@pytest.mark.parametrize(
    "line",
    [
        "--eltwise --dir=BWD_D --alg=clip,clip_v2_dst --alpha=-2 --beta=3 --inplace=true 5x70",
        "--eltwise --dir=BWD_D --alg=exp_dst --dt=bf16 --attr-dropout=0.5:1 "
        "--attr-post-ops=mul:f32:per_oc+tanh --attr-scales=src:common:0.25+dst:common:2 "
        "--attr-rounding-mode=diff_src:stochastic:3 --tag=aB8b 5x7",
        "--bnorm --dir=BWD_DW --flags=CHA mb3ic5ih15",
        "--mode=B --softmax --dir=BWD_D 5x700 --mode=I 5x700 --mode=S 5x700",
    ],
)
def test_problems_pass(line):
    run = bench(line)
    assert run.counts.keys() == {"tests", "passed"}, run.out


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--eltwise --dir=BWD_D --alg=relu_dst --alpha=-1 2", "the source's sign"),
        ("--ip --dir=BWD_D --attr-post-ops=sum ic2oc2", "the post-op sum"),
        ("--softmax --dir=BWD_D --ddt=bf16 --inplace=true 2x3", "from bf16 to f32"),
        ("--lnorm --dir=BWD_W --flags=C --inplace=true 2x3", "not asked for"),
    ],
)
def test_a_backward_problem_without_a_meaning_is_skipped(line, reason):
    run = bench(line)
    assert run.statuses == ["SKIPPED"]
    assert reason in run.reasons[0]


@pytest.mark.parametrize("direction", ["BWD_D", "BWD_W"])
def test_long_sums_fit_a_narrow_gradient_so_that_a_lost_term_shows(direction):
    call = f"--ip --dir={direction} --dt=bf16 mb900ic9oc900"
    [expected] = trial_of(call).expected().values()
    assert (expected.values.astype(np.float64) == expected.estimate.values).mean() > 0.9
    assert len(np.unique(expected.values)) > 8


def test_a_timing_counts_what_the_gradients_need():
    run = bench(
        "--mode=S --perf-template=%ops%,%ibytes%,%obytes% --ip --dir=BWD_D,BWD_DW mb2ic3oc5"
    )
    assert {"60,100,24", "120,124,84"} <= set(run.out.splitlines())


IMAGE, ROWS = ones(2, 4, 5, 5), ones(5, 8)
PLAIN, MATRIX, VECTOR = (f"f32::blocked:{tag}::f0" for tag in ("abcd", "ab", "a"))
WINDOWS = "ih5oh5kh1sh1dh0ph0_iw5ow5kw1sw1dw0pw0"

# A call; its line from the kind on, without the implementation and the time; and its command.
CALLS = {
    "weights": (
        lambda: pf.convolution_backward(
            IMAGE, IMAGE, ones(4, 2, 1, 1), ones(4), groups=2, wrt=["weights", "bias"]
        ),
        f"convolution,backward_weights,src:{PLAIN} wei:f32::blocked:abcde::f0 bia:{VECTOR} "
        f"dst:{PLAIN},,alg:convolution_direct,g2mb2_ic4oc4_{WINDOWS}",
        "--conv --dir=BWD_W --alg=direct --dt=f32:f32:f32 --stag=abcd --wtag=abcde --dtag=abcd "
        f"--bia-dt=f32 g2mb2_ic4oc4_{WINDOWS}",
    ),
    "data": (
        lambda: pf.matmul_backward(ROWS, ROWS, ones(8, 8), ones(8), wrt="src", layout="ba"),
        f"matmul,backward_data,src:f32::blocked:ba::f0 wei:{MATRIX} dst:{MATRIX},,,5x8:8x8",
        "--matmul --dir=BWD_D --dt=f32:f32:f32 --stag=ba --wtag=ab --dtag=ab 5x8:8x8",
    ),
    "result": (
        lambda: pf.eltwise_backward(ROWS, None, "clip_v2", 0, 6, saved={"dst": ROWS}),
        f"eltwise,backward_data,data:{MATRIX} diff:{MATRIX},,"
        "alg:eltwise_clip_v2_use_dst_for_bwd alpha:0 beta:6,5x8",
        "--eltwise --dir=BWD_D --alg=clip_v2_dst --alpha=0 --beta=6 --dt=f32 --tag=ab 5x8",
    ),
    "softmax": (
        lambda: pf.softmax_backward(ROWS, None, saved={"dst": ROWS}),
        f"softmax,backward_data,src:{MATRIX} dst:{MATRIX} diff_dst:{MATRIX},,"
        "alg:softmax_accurate axis:1,5x8",
        "--softmax --dir=BWD_D --alg=SOFTMAX --axis=1 --sdt=f32 --ddt=f32 --stag=ab --dtag=ab 5x8",
    ),
    "norm": (
        lambda: pf.layer_norm_backward(
            ROWS, ROWS, ones(8), saved={"mean": ones(5), "variance": ones(5)}
        ),
        f"layer_normalization,backward,src:{MATRIX} dst:{MATRIX} stats:{VECTOR} scale:{VECTOR} "
        f"diff_src:{MATRIX} diff_scale:{VECTOR},,flags:C eps:1e-05,5x8",
        "--lnorm --dir=BWD_DW --dt=f32:f32 --tag=ab:ab --stat_tag=a --ss_dt=f32 --flags=C 5x8",
    ),
    "slopes": (
        lambda: pf.prelu_backward(ROWS, ROWS, ones(8)),
        f"prelu,backward,data:{MATRIX} wei:{MATRIX} diff:{MATRIX} diff_wei:{MATRIX},,,5x8:1x8",
        "--prelu --dir=BWD_DW --sdt=f32:f32 --stag=ab:ab 5x8:1x8",
    ),
}


def commands(log):
    found = tally_of(enumerate(log.split("\n"), 1))
    assert not found.left_out
    return list(found.problems)


@pytest.mark.parametrize("name", CALLS)
def test_a_line_describes_its_call_and_gives_its_command(name, capsys):
    call, line, command = CALLS[name]
    with verbose("1"):
        call()
    log = capsys.readouterr().out
    kind, _, *problem, _ = log.splitlines()[-1].split(",")[5:]
    assert ",".join([kind, *problem]) == line
    assert [(" ".join(words), notes) for words, notes in commands(log)] == [(command, ())]


@pytest.mark.parametrize("driver", PROBLEMS)
def test_the_log_of_a_problem_replays_as_that_problem(driver, capsys):
    trial = trial_of(f"--{driver} --dir=BWD_DW {PROBLEMS[driver][0]}")
    with verbose("1"):
        trial_of(str(trial.call.problem)).run()
    again = call_of(" ".join(commands(capsys.readouterr().out)[-1].words))
    for ours, theirs in ((trial.call.inputs, again.inputs), (trial.call.results, again.results)):
        assert {name: (each.shape, each.dtype) for name, each in ours.items()} == {
            name: (each.shape, each.dtype) for name, each in theirs.items()
        }


def test_what_a_command_cannot_say_is_noted(capsys):
    with verbose("1"):
        pf.eltwise_backward(ROWS, ROWS, "relu", out=ones(8, 5).T, accumulate=True)
    [(_, notes)] = commands(capsys.readouterr().out)
    assert [each.split()[-1] for each in notes] == ["values", "layout"]


# From PyTorch, under ONEDNN_VERBOSE=1.
ONEDNN = {
    "deconvolution,conv:any+jit:avx2,backward_weights,src:f32:a:blocked:aBcd8b::f0 "
    "wei:f32:a:blocked:BAcd8a8b::f0 bia:f32:a:blocked:a::f0 dst:f32:a:blocked:aBcd8b::f0,"
    "attr-scratchpad:user,alg:deconvolution_direct,"
    "mb4_ic16oc8_ih7oh15kh3sh2dh0ph0_iw7ow15kw3sw2dw0pw0": "--deconv --dir=BWD_W",
    f"pooling,jit:avx512_core,backward_data,src:{PLAIN} dst:{PLAIN} ws:u8::blocked:abcd::f0,"
    "attr-scratchpad:user,alg:pooling_max,"
    "mb4ic8_ih10oh5kh2sh2dh0ph0_iw10ow5kw2sw2dw0pw0": "--pool --dir=BWD_D",
    f"batch_normalization,ncsp_bnorm:any,backward,data:{PLAIN} diff:{PLAIN},attr-scratchpad:user,"
    "flags:CH,mb4ic8ih10iw10": "--bnorm --dir=BWD_DW",
}


def test_onednns_backward_lines_replay(tmp_path, capsys):
    log = tmp_path / "log"
    log.write_text("".join(f"onednn_verbose,v1,primitive,exec,cpu,{each},1\n" for each in ONEDNN))
    assert main(["replay", "--max-ms-per-prb=0.01", str(log)]) == 0
    printed = capsys.readouterr().out
    assert [each for each in ONEDNN.values() if each not in printed] == []
    assert "approximate" not in printed
