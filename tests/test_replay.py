"""`primforge replay`, on logs of oneDNN's releases, on ours, and on what becomes of both."""

import gzip
import io
import os
import random
import re
import sys
import tracemalloc

import numpy as np
import pytest

import primforge as pf
from primforge.bench.logs.tally import tally_of
from primforge.bench.syntax.commands import Reader
from primforge.bench.text_files import DAMAGED, LONGEST_LINE, read_lines
from primforge.cli import main
from primforge.cli.demo import seeded, timing
from primforge.cli.demo.model import Sizes
from tests.support.logs import CASES, LSTM, ones, verbose

HEAD = "onednn_verbose,v1,primitive,exec,cpu,"
PLAIN = "src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0"
COPY = f"{HEAD}reorder,jit:uni,undef,src:f32::blocked:ab::f0 dst:f32::blocked:ba::f0,,,24x40"
RELU = (
    f"{HEAD}eltwise,jit:avx2,forward_inference,data:f32::blocked:ab::f0,,"
    "alg:eltwise_relu alpha:0 beta:0,24x40"
)
MLP = f"{HEAD}gated_mlp,ref,undef,{PLAIN},,alg:eltwise_swish,mb3ic4oc8"
IMAGES = "src:f32::blocked:acdb::f0 dst:f32::blocked:acdb::f0"
LOG = f"""\
onednn_verbose,v1,info,oneDNN v3.9.0 (commit N/A)
{COPY.replace("exec", "create:cache_miss")},7.5
{COPY},0.25
{RELU},0.5
{COPY},1.5e+00
"""
BATCH = """\
# 2 calls, 1.750 ms
--reorder --reset --allow-enum-tags-only=0 --sdt=f32 --ddt=f32 --stag=ab --dtag=ba 24x40
# 1 call, 0.500 ms
--eltwise --reset --allow-enum-tags-only=0 --dir=FWD_I --alg=relu --alpha=0 --beta=0 --dt=f32 \
--tag=ab 24x40
"""

# A line without its time, and its command.
LINES = {
    "int8 product": (
        f"{HEAD}matmul,brg_matmul:avx2,undef,src:u8::blocked:abc:400x64x1:f0 "
        "wei:s8::blocked:aCB16b64c4b::f8:zpm5 bia:f32::blocked:abc::f0_mask4 "
        "dst:s8:a:blocked:abc::f0,attr-scratchpad:user "
        "attr-scales:src0:0:f32:host_scalar+wei:4:bf16 attr-zero-points:src0:0:s32 "
        "attr-post-ops:eltwise_linear:1e+20:-2+sum:1:3:u8,,4x5x32:1x32x8",
        "--matmul --dt=u8:s8:s8 --wtag=any --dtag=any --strides=400x64x1:: --bia-dt=f32 "
        "--bia_mask=4 --attr-scratchpad=user --attr-scales=src:host_scalar:0.5+wei:4:bf16 "
        "--attr-zero-points=src:common:1 --attr-post-ops=linear:1e20:-2+sum:1:3:u8 4x5x32:1x32x8",
    ),
    "run-time sizes": (
        f"{HEAD}matmul,gemm:jit,undef,{PLAIN} wei:f32::blocked:ba::f0,attr-deterministic:1 "
        "attr-dropout:ab:s32:0:0,runtime_dims_masks:1:0,5x32:32x8",
        "--matmul --dt=f32:f32:f32 --stag=ab --wtag=ba --dtag=ab --runtime_dims_masks=1:0 "
        "--attr-deterministic=true --attr-dropout=0.5:1:ab:0:false 5x32:32x8",
    ),
    "recurrent": (
        f"{HEAD}rnn,brgemm:avx2,forward_inference,src_layer:u8::blocked:abc::f0 "
        "src_iter:f32::blocked:abcd::f0 wei_layer:s8:a:blocked:abdEC32e4c::f0 "
        "wei_iter:s8:a:blocked:abdEC32e4c::f0 bias:f32::blocked:abcd::f0 "
        "dst_layer:u8::blocked:abc::f0 dst_iter:f32::blocked:abcd::f0,rnn_data_qparams:63:64;,"
        "alg:vanilla_rnn direction:unidirectional_right2left activation:eltwise_tanh flags:,"
        "l1t2mb3sic4slc4dhc4dic4",
        "--rnn --prop=FWD_I --cfg=f32u8f32u8 --alg=VANILLA_RNN --direction=right2left "
        "--activation=TANH --tag=abc:any:abc --trivial-strides=true l1t2mb3sic4slc4dhc4dic4",
    ),
    "sgemm": (
        "onednn_verbose,v1,primitive,exec,cpu,gemm_api,,undef,src_f32::blocked:ab:f0 "
        "wei_f32::blocked:ba:f0 dst_f32::blocked:ab:f0,lda:20 ldb:24 attr-scales:src:common:2 "
        "attr-post-ops:sum:1 ,,4x16:16x8",
        "--matmul --dt=f32:f32:f32 --dtag=ab --strides=20x1:1x24: --attr-scales=src:common:0.5 "
        "--attr-post-ops=sum 4x16:16x8",
    ),
    "compensation": (
        f"{HEAD}reorder,simple:any,undef,src:s8::blocked:ab::f0 "
        "dst:s8:p:blocked:AB16a16b4a::f9:s8m2:zpm2:sa0.5,,,64x24",
        "--reorder --sdt=s8 --ddt=s8 --stag=ab --dtag=AB16a16b4a "
        "--oflag=s8s8_comp:2+zp_comp:2 64x24",
    ),
    "select": (
        f"{HEAD}binary,jit:uni,undef,src:f32::blocked:ab::f0 src:f32::blocked:ab::f0 "
        "src:s8::blocked:ab::f0 dst:f32::blocked:ab::f0,attr-post-ops:binary_select:f32:3:ab,"
        "alg:binary_select,5x7:1x7:5x7",
        "--binary --alg=select --sdt=f32:f32 --ddt=f32 --stag=ab:ab --dtag=ab "
        "--attr-post-ops=select:f32.3.ab 5x7:1x7",
    ),
    "norm": (
        f"{HEAD}reduction,ref:any,undef,{PLAIN},,alg:reduction_norm_lp_max p:3 eps:1e-06,5x7:1x7",
        "--reduction --alg=norm_lp_max --p=3 --eps=1e-06 --sdt=f32 --ddt=f32 --stag=ab --dtag=ab "
        "5x7:1x7",
    ),
    "version 0, with a timestamp": (
        "onednn_verbose,v0,1700000000123.456787,primitive,exec,cpu,reorder,jit:uni,undef,"
        "src_f8_e4m3::blocked:ab::f0 dst_bf16::blocked:ba::f0,attr-scales:src0:0 ,,5x7",
        "--reorder --sdt=f8_e4m3 --ddt=bf16 --stag=ab --dtag=ba --attr-scales=src:common:0.5 5x7",
    ),
    "no version": (
        "onednn_verbose,exec,cpu,softmax_v2,jit:avx2,forward_training,src_f32::blocked:ab:f0 "
        "dst_f32::blocked:ab:f0 diff_dst_undef::undef::,,alg:softmax_log axis:1,5x7",
        "--softmax --dir=FWD_D --alg=LOGSOFTMAX --axis=1 --sdt=f32 --ddt=f32 "
        "--stag=ab --dtag=ab 5x7",
    ),
    "release 2, with an output scale": (
        "dnnl_verbose,exec,cpu,inner_product,gemm:jit,forward_inference,src_u8::blocked:ab:f0 "
        "wei_s8::blocked:ab:f0 bia_undef::undef::f0 dst_u8::blocked:ab:f0,"
        "scratchpad_mode:user;oscale:2;post_ops:'sum:0.25;eltwise_relu;';,,mb4ic16oc8",
        "--ip --dir=FWD_I --dt=u8:s8:u8 --stag=ab --wtag=ab --dtag=ab --attr-scratchpad=user "
        "--attr-scales=wei:1 --attr-post-ops=sum:0.25:0+relu mb4ic16oc8",
    ),
    "release 2, with one tensor": (
        "dnnl_verbose,exec,cpu,layer_normalization,simple:any,forward_inference,"
        "data_f32::blocked:abc:f0 stats_undef::undef::f0 diff_undef::undef::f0,,flags:S,2x5x8",
        "--lnorm --dir=FWD_I --dt=f32:f32 --tag=abc:abc --flags=CH 2x5x8",
    ),
    "grouped int8 convolution": (
        f"{HEAD}convolution,jit:avx2,forward_inference,src:u8:a:blocked:acdb::f0 "
        "wei:s8:a:blocked:aBCde2c8b4c::f8:zpm3 bia:f32::blocked:a::f0 dst:u8::blocked:acdb::f0,"
        "attr-scales:wei:3:f32 attr-zero-points:src0:0:s32,alg:convolution_direct,"
        "g2mb1_ic16oc16_ih9oh11kh3sh1dh0ph2_iw9ow2kw3sw2dw1pw-1",
        "--conv --dir=FWD_I --alg=direct --dt=u8:s8:u8 --stag=any --wtag=any --dtag=acdb "
        "--bia-dt=f32 --attr-scales=wei:3 --attr-zero-points=src:common:1 "
        "g2mb1_ic16oc16_ih9oh11kh3sh1dh0ph2_iw9ow2kw3sw2dw1pw-1",
    ),
    "fused depthwise convolution": (
        f"{HEAD}convolution,jit_1x1:avx2,forward_inference,src:u8::blocked:acdb::f0 "
        "wei:s8:a:blocked:ABcd2b8a4b::f0 bia:undef::undef::: src_fused:u8:a:blocked:acdb::f0 "
        "wei_fused:s8::blocked:Abcde8a::f0 bia_fused:undef::undef::: dst:s8::blocked:acdb::f0,"
        "attr-scales:attr_post_op_dw_wei:3:f32 attr-post-ops:eltwise_relu+dw:k3s2p1:s8,"
        "alg:convolution_direct,mb1_ic8oc16_ih9oh9kh1sh1dh0ph0_iw9ow9kw1sw1dw0pw0",
        "--conv --dir=FWD_I --alg=direct --dt=u8:s8:u8 --stag=acdb --wtag=any --dtag=any "
        "--attr-scales=attr_post_op_dw_wei:3 --attr-post-ops=relu+dw:k3s2p1:s8 "
        "mb1_ic8oc16_ih9oh9kh1sh1dh0ph0_iw9ow9kw1sw1dw0pw0",
    ),
    "pooling with a workspace": (
        f"{HEAD}pooling,jit:avx2,forward_training,{IMAGES} ws:u8::blocked:acdb::f0,,"
        "alg:pooling_max,mb1ic8_ih8oh4kh3sh2dh0ph1_iw8ow4kw3sw2dw0pw1",
        "--pool --dir=FWD_D --alg=max --dt=f32 --tag=acdb "
        "mb1ic8_ih8oh4kh3sh2dh0ph1_iw8ow4kw3sw2dw0pw1",
    ),
    "batch norm with an addition": (
        f"{HEAD}batch_normalization,jit:avx2,forward_training,data:f32::blocked:aBcd8b::f0,,"
        "flags:CHA,mb2ic8ih3iw3",
        "--bnorm --dir=FWD_D --dt=f32 --tag=aBcd8b --flags=CHA mb2ic8ih3iw3",
    ),
    "release 2, with groups and an output scale": (
        "dnnl_verbose,exec,cpu,deconvolution,ref:any,forward_inference,src_u8::blocked:acb:f0 "
        "wei_s8::blocked:abcd:f0 bia_undef::undef::f0 dst_f32::blocked:acb:f0,oscale:2;,"
        "alg:deconvolution_direct,mb1_g2ic4oc6_iw4ow9kw3sw2dw0pw0",
        "--deconv --dir=FWD_I --alg=direct --dt=u8:s8:f32 --stag=acb --wtag=abcd --dtag=acb "
        "--attr-scales=wei:3 mb1_g2ic4oc6_iw4ow9kw3sw2dw0pw0",
    ),
    "attention": (
        "onednn_verbose,v1,primitive,exec,gpu,sdpa,ocl:micro,forward_inference,"
        "query:f16::blocked:abcd::f0 key:s8::blocked:abcd::f0 val:f16::blocked:abcd::f0 "
        "msk:f16::blocked:abcd::f0 dst:f16::blocked:acbd::f0,attr-scales:key:11:f16 "
        "attr-scratchpad:user,alg:softmax_accurate msk:buffer_2d scl:div:f16:device,"
        "1x2x3x8:1x2x8x5:1x2x5x8",
        "--sdpa --dir=FWD_I --dt=f16:s8:f16:f16 --qtag=abcd --ktag=abcd --vtag=abcd --dtag=acbd "
        "--mdt=f16 --mask=buffer_2d --scale=div --attr-scales=key:11:f16 --attr-scratchpad=user "
        "1x2x3x8:1x2x8x5:1x2x5x8",
    ),
    "release 1": (
        "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,src_f32::blocked:abc:f0 "
        "wei_f32::blocked:abc:f0 dst_f32::blocked:abc:f0,,,b2m3n4k5",
        "--matmul --dt=f32:f32:f32 --stag=abc --wtag=abc --dtag=abc 2x3x5:2x5x4",
    ),
}


def tally(text):
    return tally_of(enumerate(text.split("\n"), 1))


def commands(text):
    found = tally(text)
    assert found.left_out == {}
    return [" ".join(command.words) for command in found.problems]


@pytest.fixture
def replay(tmp_path, monkeypatch, capsys):
    """The exit status and both outputs, for a log called `log`."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["replay", "--max-ms-per-prb=0.01", *(arguments or ["log"])])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", LINES)
def test_a_line_of_onednn_gives_its_command(name):
    line, expected = LINES[name]
    assert commands(f"{line},0.5") == [expected]


def test_those_commands_run(replay):
    status, printed, _ = replay("".join(f"{line},0.5\n" for line, _ in LINES.values()))
    assert (status, printed.splitlines()[-1]) == (0, "Left out: 0 lines.")
    assert f"total of {len(LINES)} problems" in printed
    assert "the depthwise post-op is a convolution of its own" in printed
    assert printed.count("the weights' groups lie beside their channels") == 1


@pytest.mark.parametrize("name", CASES)
def test_a_line_of_ours_gives_its_command_which_runs(name, replay, capsys):
    call, _, expected = CASES[name]
    with verbose("all"):
        call()
    log = capsys.readouterr().out
    assert commands(log) == [expected]
    status, printed, _ = replay(log)
    assert status == 0
    approximate = ("sparse", "scale before", "aligned", "cache", "network beyond")
    assert ("# approximate: " in printed) == name.startswith(approximate)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: pf.batch_norm(ones(2, 2, 1, 2, 1, 2)), "more than five axes"),
        (lambda: pf.lrn(ones(2, 2, 0, 2), 3), "an empty image"),
        (lambda: pf.rnn(ones(0, 3, 5), "lstm", LSTM["weights"]), "an empty recurrent network"),
    ],
)
def test_sizes_that_benchdnn_would_misread_are_left_out(call, reason, capsys):
    with verbose("1"):
        call()
    [given] = tally(capsys.readouterr().out).left_out
    assert reason in given


@pytest.mark.parametrize(
    ("shape", "name", "is_exact"),
    [
        ((2, 3, 4, 4), "buffer", True),
        ((4, 4), "buffer_2d", True),
        ((2, 1, 4, 4), "buffer_2d", False),
        ((2, 1, 1, 4), "buffer_1d", False),
    ],
)
def test_a_mask_of_attention_becomes_the_nearest_of_benchdnns(shape, name, is_exact, capsys):
    with verbose("1"):
        pf.attention(*[ones(2, 3, 4, 8)] * 3, ones(*shape))
    [command] = tally(capsys.readouterr().out).problems
    assert f"--mask={name}" in command.words
    assert is_exact == (not command.differences)


def test_computed_scales_replay(replay, capsys):
    with verbose("all"):
        pf.quantize(np.ones(64, "f"), "f8_e4m3", 32, scale_dtype="e8m0")
        pf.quantize(np.ones((3, 4, 64), "f"), "u8", symmetric=False)
    status, printed, _ = replay(capsys.readouterr().out)
    assert status == 0
    assert "--attr-scales=dst:mx:e8m0:1x32 64" in printed
    assert "--attr-scales=dst:dynamic_fp:f32:3x4x64 3x4x64" in printed
    assert printed.count("# approximate: ") == 1


def test_the_log_of_the_demo_replays_with_nothing_left_out(replay, capsys, monkeypatch):
    model = seeded.model(
        Sizes(layers=2, width=64, heads=2, inner_width=96, vocabulary=50, positions=24)
    )
    monkeypatch.setattr(seeded, "model", lambda: model)
    for name, value in (("_ROUNDS", 1), ("_BLOCK_SECONDS", 1e-9), ("_SPIN_SECONDS", 0)):
        monkeypatch.setattr(timing, name, value)
    with verbose("all", PRIMFORGE_VERBOSE_TIMESTAMP="1"):
        assert main(["demo", "--seeded"]) == 0
        log = capsys.readouterr().out
        status, printed, _ = replay(log)  # With the log still on, as after an `export`.
        assert os.environ["PRIMFORGE_VERBOSE"] == "all"
    assert (status, printed.splitlines()[-1]) == (0, "Left out: 0 lines.")
    assert re.search(rf"^ *{log.count(',exec,'):,} .* total of", printed, re.MULTILINE)
    assert "approximate" not in printed
    assert "onednn_verbose" not in printed
    drivers = set(re.findall(r"  --(\w+)", printed))
    assert drivers >= {"ip", "matmul", "softmax", "lnorm", "binary", "eltwise", "reduction"}


def test_the_table_is_by_total_time(replay):
    status, printed, _ = replay(LOG)
    header, *rows = (line.split() for line in printed.splitlines()[:4])
    assert (status, header) == (0, ["count", "logged", "ms", "ours", "ms", "ratio", "problem"])
    assert [(row[0], row[1], row[4]) for row in rows] == [
        ("2", "1.7500", "--reorder"),
        ("1", "0.5000", "--eltwise"),
        ("3", "2.2500", "total"),
    ]
    for _, logged, ours, ratio, *_ in rows:
        assert float(logged) / float(ratio) == pytest.approx(float(ours), rel=0.1, abs=1e-4)


def test_a_log_replays_on_a_gpu(replay, device):
    upload = COPY.replace("exec,cpu", "exec,cpu2gpu")
    status, printed, _ = replay(f"{LOG}{upload},1\n", "log", f"--engine={device}")
    assert status == 0
    assert "--cross-engine=cpu2gpu" in printed
    assert "The log is of cpu and cpu2gpu" in printed


def test_what_cannot_run_is_counted_and_named(replay):
    padding = COPY.replace("reorder", "zero_pad")
    huge = COPY.replace("24x40", "9000000x9000000")
    graph = "onednn_verbose,v1,graph,exec,cpu,7,sdp,a;b,,in0_f32:0,fpm:strict,kernel,backend"
    lines = [f"{MLP},4", f"{padding},3", f"{MLP},4", f"{huge},2", f"{graph},1"]
    status, printed, _ = replay(LOG + "\n".join(lines))
    head, mlp, padding, huge, graph = printed.splitlines()[-5:]
    assert (status, head) == (1, "Left out: 5 lines:")
    assert "total of 2 problems" in printed
    assert mlp == "log:6: gated_mlp cannot be run yet. (2 lines, 8.000 ms)"
    assert padding.startswith("log:7: zero_pad cannot be run yet.")
    assert re.match("log:9: .*memory", huge)
    assert graph.startswith("log:10: executions of the graph API")


def test_a_custom_post_op_is_left_out(replay, capsys):
    with verbose("1"):
        pf.reorder(ones(9), post_ops=[pf.post.custom(lambda x: x * x)])
    status, printed, _ = replay(capsys.readouterr().out)
    assert status == 1
    assert "the function of a custom post-op" in printed


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        (COPY.replace("reorder", "reoder"), "reorder"),
        (COPY.replace("exec", "exce"), "exec"),
        (COPY.replace("exec", "execc"), "exec"),
        (COPY.replace("dst:f32", "dst:fp32"), "f32"),
        (COPY.replace("blocked", "bloked"), "blocked"),
        (COPY.replace(",,,", ",attr-scale:src0:0,,"), "attr-scales"),
        (COPY.replace(",,,", ",attr-post-ops:eltwise_gelu_erff,,"), "eltwise_gelu_erf"),
        (COPY.replace(",,,", ",attr-fpmath:bf17,,"), "bf16"),
        (RELU.replace("_relu", "_rellu"), "relu"),
        (RELU.replace("inference", "inferenc"), "forward_inference"),
    ],
)
def test_a_mistake_gets_its_file_its_line_and_the_nearest_word(wrong, nearest, replay):
    status, batch, report = replay(f"{LOG}{wrong},1\n", "log", "--emit")
    assert (status, batch) == (1, BATCH)
    assert re.search(rf"^log:6: .*Did you mean '{nearest}'\?", report, re.MULTILINE)


SAVED = {
    "clean": LOG,
    "CRLF": LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "no last line end": LOG.rstrip(),
    **{
        f"{encoding}{mark!r}": (mark + LOG.replace("\n", "\r\n")).encode(encoding)
        for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
        for mark in ("\ufeff", "")
        if mark or "32" not in encoding
    },
    "UTF-16 after UTF-8": LOG[:200].encode() + LOG[200:].replace("\n", "\r\n").encode("utf-16-le"),
    "tabs for spaces": LOG.replace(" ", "\t").replace("\n", "\t\n\t"),
    "tabs for commas": LOG.replace(",", "\t"),
    "spreadsheet": re.sub("[^,\n]+", r'"\g<0>"', LOG).replace("\n", ",,,\n"),
    "upper case": re.sub(r"eltwise\w*|f32|reorder", lambda found: found[0].upper(), LOG),
    "timestamps": LOG.replace("v1,primitive", "v1,1700000000123.456787,primitive"),
    "decimal commas": LOG.replace("v1,primitive", "v1,1700000000123.45,primitive").replace(
        ".", ","
    ),
    "a spoilt timestamp": LOG.replace("v1,primitive", "v1,n/a,primitive"),
    "other output": b"caf\xe9 \xff\n" + LOG.replace("\n", "\nloss, 0.5\n 45%|##|").encode(),
    "debugging lines": f"onednn_verbose,v1,cpu,debuginfo,{'cache,' * 9}\n{LOG}",
    "colours": LOG.replace("exec", "\x1b[1mexec\x1b[0m").replace("\n", "\x1b[0m\n"),
    "a container's log": "".join(f'{{"log":"{line}\\n","n":1}}\n' for line in LOG.splitlines()),
    "lines run together": LOG.replace("\n", ""),
    "a huge line": "x" * (LONGEST_LINE + 100_000) + "\n" + LOG,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_log_as_people_save_it_gives_the_same_result(name, replay):
    assert replay(SAVED[name], "log", "--emit") == (0, BATCH, "Left out: 0 lines.\n")


def test_a_log_may_break_off_anywhere():
    whole = tally(LOG).problems
    for length in range(len(RELU) + 2):
        cut = LOG + f"{RELU},"[:length]
        for ending in ("", "\nKilled\n", LOG.splitlines()[0]):
            found = tally(cut + ending)
            assert (found.problems, found.left_out) == (whole, {})
        assert found.cut_lines == [6] or length < len(HEAD)


def test_a_broken_line_is_a_fault_only_in_mid_run(replay):
    status, batch, report = replay(LOG + RELU[:70], "log", "--emit")
    assert (status, batch) == (0, BATCH)
    assert report.startswith("log:6: the log breaks off")
    status, _, report = replay(f"{LOG}{RELU[:70]}\n{RELU[70:]},1\n{RELU},1\n", "log", "--emit")
    assert status == 1
    assert "log:6: the line is cut or wrapped" in report


def test_a_batch_file_runs_in_bench(replay, tmp_path, capsys):
    assert replay(LOG, "--emit", "batch", "log")[0] == 0
    assert (tmp_path / "batch").read_text() == BATCH
    assert main(["bench", "--batch=batch"]) == 0
    assert "tests:2 passed:2" in capsys.readouterr().out


def test_the_log_is_never_overwritten(replay, tmp_path):
    assert replay(LOG, "--emit", "log")[:2] == (0, BATCH)
    status, _, error = replay(LOG, "log", "--emit", "./log")
    assert status == 2
    assert "which is the log" in error
    assert (tmp_path / "log").read_text() == LOG
    (tmp_path / "other").write_text(LOG)
    status, _, error = replay(LOG, "--emit", "other", "log")
    assert (status, (tmp_path / "other").read_text()) == (2, LOG)
    assert "which holds a log" in error


def test_an_earlier_batch_file_is_overwritten(replay, tmp_path):
    (tmp_path / "batch").write_text(BATCH * 2)
    assert replay(LOG, "log", "--emit", "batch")[0] == 0
    assert (tmp_path / "batch").read_text() == BATCH


def test_a_parameter_that_an_algorithm_does_not_use_is_ignored(replay):
    status, printed, _ = replay(RELU.replace("relu alpha:0 beta:0", "tanh alpha:1 beta:1") + ",1")
    assert status == 0
    assert "total of 1 problem" in printed


def test_a_size_below_zero_is_not_taken_for_an_option():
    [reason] = tally(COPY.replace("24x40", "-24x40") + ",1").left_out
    assert "none can be below 0" in reason


def test_gpu_names_an_engine_as_it_does_in_bench(replay, device):
    status, printed, _ = replay(LOG, "log", "--engine=GPU")
    assert status == 0
    assert re.search("on (cuda|opencl):0", printed)


@pytest.mark.parametrize("arguments", [["-", "--emit"], ["--emit"]])
def test_a_log_may_come_from_standard_input(arguments, replay, monkeypatch):
    content = f"{LOG}{MLP},1".encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, batch, report = replay("", *arguments)
    assert (status, batch) == (1, BATCH)
    assert "<stdin>:6: gated_mlp" in report


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", ["absent"], "'absent' cannot be read"),
        ("", ["."], "'.' cannot be read"),
        ("", ["log"], "ONEDNN_VERBOSE=1"),
        (LOG.replace(",exec,", ",create:cache_hit,"), ["log"], "ONEDNN_VERBOSE=1"),
        (gzip.compress(LOG.encode(), mtime=0), ["log"], "it is compressed"),
        (LOG, ["log", "--emit", "absent/batch"], "cannot be written"),
        (LOG, ["log", "--engine", "opnecl"], "opencl"),
    ],
)
def test_a_bad_request_is_refused(content, arguments, message, replay):
    status, printed, error = replay(content, *arguments)
    assert (status, printed) == (2, "")
    assert message in error


def test_a_long_log_is_streamed(tmp_path):
    (tmp_path / "log").write_text(text := (LOG + "-" * 9000 + "\n") * 500)
    tally(LOG)  # What is imported or cached once does not count.
    tracemalloc.start()
    try:
        found = tally_of(read_lines(str(tmp_path / "log")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [total.count for total in found.problems.values()] == [1000, 500]
    assert peak < len(text) / 10


def test_a_line_that_is_too_long_is_cut_and_marked(tmp_path):
    (tmp_path / "log").write_text("a" * 2 * LONGEST_LINE + "\nb")
    assert list(read_lines(str(tmp_path / "log"))) == [(1, "a" * LONGEST_LINE + DAMAGED), (2, "b")]


JUNK = [
    *",:+x_;.*-'\"\t #\\\0\u0661\u00b2\ufffd", "", "", "0", "-1", "9" * 30, "9" * 5000,
    "1e999", "nan", "undef", "any", "sparse", "f0", "--batch=log", "onednn_verbose,",
]  # fmt: skip


def test_damaged_lines_give_a_command_or_a_reason():
    generator = random.Random(os.environ.get("PRIMFORGE_TEST_SEED", 0))
    lines = [line for line, _ in LINES.values()]
    lines += [HEAD + line.replace(",", ",ours,", 1) for _, line, _ in CASES.values()]
    pieces = [re.split(r"([,: +]|(?<=\d)x)", f"{line},0.5") for line in lines]
    words, accepted, refused = sorted({piece for each in pieces for piece in each}), 0, 0
    for _ in range(int(6000 * float(os.environ.get("PRIMFORGE_TEST_EXAMPLES", 1)))):
        parts = list(generator.choice(pieces))
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(parts))
            stop = start + generator.choice([0, 1, 1, 1, 2, 6])
            parts[start:stop] = [generator.choice(generator.choice([JUNK, words]))]
        found = tally("".join(parts))
        for command in found.problems:
            # A batch file must read it back as the same words, and as one problem.
            assert all(re.fullmatch(r"[\w.:+*=-]+", word) for word in command.words), parts
            assert [family.size for family in Reader().families(command.words)] == [1], parts
        assert all(len(reason) < 2000 for reason in found.left_out), parts
        accepted, refused = accepted + len(found.problems), refused + len(found.left_out)
    assert accepted > refused / 10 > 0
