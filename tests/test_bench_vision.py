"""The vision drivers of `primforge bench`: descriptors, oneDNN's weights, and the data."""

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from primforge.bench.calls import Call
from primforge.bench.drivers import DRIVERS
from primforge.bench.syntax.commands import Reader
from primforge.bench.timing import time_command
from tests.support.benching import bench, call_of, drawn, trial_of


@pytest.mark.parametrize(
    ("line", "result", "padding"),
    [
        ("--conv ic3oc4ih9kh3", (7, 7), [(0, 0)] * 2),
        ("--conv ic3oc4id8kd3sd2pd1", (4, 4, 4), [(1, 0)] * 3),
        ("--conv ic3oc4_ih9oh9kh4_iw9kw3dw1", (9, 5), [(1, 2), (0, 0)]),
        ("--conv ic3oc4iw9ow2kw3sw3", (2,), [(-1, -2)]),  # Half of -3 is rounded towards 0.
        ("--conv ic3oc4iw2kw3sw2", (1,), [(0, 1)]),
        ("--conv ic3oc4iw5ow8kw3pw3", (8,), [(3, 2)]),
        ("--deconv ic3oc4iw5kw3sw2pw1", (9,), [(1, 1)]),
        ("--deconv ic3oc4iw5ow10kw3sw2", (10,), [(0, 1)]),
        ("--deconv ic3oc4iw5ow13kw3sw2pw0", (13,), [(0, -2)]),
        ("--pool IC3_ih3oh3_kh3ph1_dh2dw2", (3, 3), [(1, 5)] * 2),
    ],
)
def test_what_a_descriptor_leaves_out_is_deduced(line, result, padding):
    case = call_of(line).case
    assert (case.dst.shape[2:], list(case.parameters["padding"])) == (result, padding)


@pytest.mark.parametrize(
    ("line", "shape", "eps"),
    [
        ("--bnorm ic5", (2, 5), 0.0625),
        ("--bnorm --mb=7 mb1ic5id3eps1e-3_nname", (7, 5, 3, 3, 3), 0.001),
        ("--gnorm g5ic5iw4_eps.5", (2, 5, 4), 0.5),
    ],
)
def test_a_norms_descriptor_has_any_rank_and_an_eps(line, shape, eps):
    case = call_of(line).case
    assert (case.dst.shape, case.parameters["eps"]) == (shape, eps)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--conv ic3ih5kh3", "it needs oc"),
        ("--conv ic3oc4", "a spatial axis"),
        ("--conv ic3oc4ih5", "it needs kh"),
        ("--conv ic3oc4ih5kh3sh0", "stride must be above 0"),
        ("--conv ic3oc4ih2kh5", "no result"),
        ("--conv ic3oc4ih5kh3dw1", "it has dw"),
        ("--conv ic3oc4ih5kh1.5", "whole number"),
        ("--conv ic3oc4ih-5kh1", "must be from 0"),
        ("--conv g2ic3oc4ih5kh3", "must divide ic and oc"),
        ("--conv g0ic3oc4ih5kh3", "g is 0"),
        ("--conv --attr-post-ops=dw:k3 ic3oc4ih5kh1", "dw:k3s1p1"),
        ("--deconv ic3oc4id5kd1ih5kh1", "both a height and a width"),
        ("--pool ic3oc4ih5kh3", "the entry is 'oc'"),
        ("--resampling ic3ih5", "it needs oh"),
        ("--gnorm ic3", "it needs g"),
        ("--gnorm --flags=R g1ic3", "the flags are"),
        ("--lrn 2x3x4", "names with sizes"),
    ],
)
def test_a_bad_descriptor_gets_one_line(line, complaint):
    run = bench(line)
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)
    assert complaint in run.err


@pytest.mark.parametrize(
    ("line", "shape", "tag", "scales"),
    [
        ("--conv --wtag=hwio ic4oc6", (6, 4), "cdba", (6, 1)),
        ("--conv --wtag=goihw g1ic4oc6", (6, 4), "abcd", (6, 1)),
        ("--conv --wtag=hwigo g2ic4oc6", (6, 2), "cdba", (6, 1)),
        ("--conv --wtag=Goihw8g g4ic4oc4", (4, 1), "Abcd8a", (4, 1)),
        ("--conv --wtag=gOIhw4i8o g2ic4oc32", (32, 2), "ABcd4b8a", (32, 1)),
        ("--deconv --wtag=oihw ic4oc6", (4, 6), "bacd", (1, 6)),
        ("--deconv --wtag=giohw g2ic4oc6", (4, 3), "abcd", (2, 3)),
    ],
)
def test_the_weights_their_tag_and_their_mask_are_translated(line, shape, tag, scales):
    inputs = call_of(f"{line}ih5kh3".replace(" ", " --attr-scales=wei:per_oc ", 1)).inputs
    assert (inputs["weights"].shape, inputs["weights"].tag) == ((*shape, 3, 3), tag)
    assert inputs["weights_scale"].shape == (*scales, 1, 1)


@pytest.mark.parametrize(
    ("tag", "is_kept"), [("goiw", True), ("gOiw2o", True), ("gOiw4o", False), ("gwio", False)]
)
def test_only_groups_that_lie_just_outside_their_channels_keep_their_place(tag, is_kept):
    assert DRIVERS["conv"].read("g2ic4oc12iw5kw3").parameters["filters"].keeps(tag) == is_kept


@pytest.mark.parametrize("driver", ["conv", "deconv"])
@pytest.mark.parametrize(
    "sizes",
    [
        "g2ic6oc4_ih7oh5kh3sh2dh1ph4_iw6ow3kw2sw3pw-1",
        "g3ic3oc6_id3od4kd2sd2",
        "ic5oc2_iw2ow9kw7pw8",
    ],
)
def test_the_short_cut_and_the_count_of_operations_agree_with_the_reference(driver, sizes):
    call = call_of(f"--{driver} {sizes}")
    general = getattr(reference, f"{driver}olution")
    inputs = {name: drawn(call, name) for name in call.inputs}
    quick = call.expected(inputs, None)["dst"]
    assert not quick.estimate.error.any()
    assert np.array_equal(quick.values, general(**inputs, **call.case.parameters).values)
    ones = [np.ones_like(inputs[name]) for name in ("src", "weights")]
    assert call.case.operations == 2 * general(*ones, **call.case.parameters).values.sum()


@pytest.mark.parametrize(
    "line",
    [
        "--conv --dt=u8:s8:s8 --wtag=gOIhw4i4o --attr-scales=wei:per_oc "
        "--attr-zero-points=src:per_dim_1 g2ic6oc10ih5oh8kh3ph3",
        "--conv --alg=wino --strides=999x1x60x9:99x1x30x9: ic8oc8ih6kh3ph1",
        "--deconv --cfg=s8s8f32 --wtag=goiw --attr-scales=wei:per_oc g2ic4oc6iw5ow13kw3sw2pw0",
        "--pool --dt=s8:f32 --tag=axb:aBx4b --alg=max,avg_p ic5iw4ow8kw3pw3",
        "--bnorm --dt=s8:f32 --flags=CA --attr-scales=src:per_oc --tag=axb mb3ic5iw4",
        "--prelu --sdt=s8:bf16:f32 --stag=axb:any:abx 2x3x4:1x3",
        "--lrn --alg=WITHIN ic3 ic3iw9ls4alpha0.5k2",
    ],
)
def test_problems_pass(line):
    run = bench(line)
    assert run.counts.keys() == {"tests", "passed"}, run.out


DEPTHWISE = (
    "--conv --dt=u8:s8:u8 --attr-post-ops=relu+dw:k3s2p1:s8+add:f32:per_tensor "
    "--attr-scales=dst:common:2+attr_post_op_dw_wei:per_oc ic3oc8ih7kh1"
)


def test_a_depthwise_post_op_is_a_second_convolution():
    [family] = Reader().families(DEPTHWISE.split())
    first, second = map(Call, family.driver.parts(family.problem(0)))
    assert list(first.inputs) == ["src", "weights", "bias", "dst_scale"]
    assert {name: (each.shape, each.dtype) for name, each in second.inputs.items()} == {
        "src": ((2, 8, 7, 7), "u8"),
        "weights": ((8, 1, 3, 3), "s8"),
        "bias": ((8,), "f32"),
        "src_scale": ((), "f32"),
        "weights_scale": ((8, 1, 1, 1), "f32"),
        "post0": ((2, 8, 4, 4), "f32"),
    }
    run = bench(f"--mode=CP --fix-times-per-prb=1 --perf-template=%ops% {DEPTHWISE}")
    assert run.statuses == ["PASSED"]
    assert f"\n{first.case.operations + second.case.operations}\n" in run.out
    assert time_command(DEPTHWISE.split(), max_milliseconds=0.01).implementation.count("+") == 1


@pytest.mark.parametrize("side", [7, 4])
def test_an_error_in_either_of_the_two_fails_the_problem(side, monkeypatch):
    bind = pf.Convolution.bind

    def spoiling_bind(self, *, out, **named):
        right = bind(self, out=out, **named)

        def run():
            right()
            out.numpy()[1, 2, 3, 3] ^= out.desc.shape[-1] == side

        return run

    monkeypatch.setattr(pf.Convolution, "bind", spoiling_bind)
    assert bench(DEPTHWISE).reasons == [f"errors:1 total:{16 * side**2}"]


def test_a_shuffles_group_is_a_size():
    call = call_of("--shuffle --group=3 --axis=0 6")
    source = np.arange(6, dtype="f4")
    assert call.expected({"src": source}, None)["dst"].values.tolist() == [0, 3, 1, 4, 2, 5]


def test_the_flags_of_batch_norm_add_and_then_clip():
    plain, clipped = (
        trial_of(f"--bnorm --flags={each} ic5iw9").expected()["dst"].values for each in ("", "R")
    )
    assert np.array_equal(clipped, np.maximum(plain, 0))
    added = trial_of("--bnorm --flags=A ic5iw9")
    wanted = np.maximum(plain + drawn(added.call, "post0"), 0)
    np.testing.assert_allclose(added.expected()["dst"].values, wanted, atol=1e-6)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s8"])
def test_padding_that_a_maximum_takes_for_zero_shows(dtype):
    call = call_of(f"--pool --dt={dtype} ic40ih2kh3ph1")
    expected = call.expected({"src": drawn(call, "src")}, None)["dst"]
    assert expected.wrong(np.maximum(expected.values, 0).astype(expected.values.dtype)).mean() > 0.3


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_lrn_with_the_wrong_window_shows_despite_its_small_alpha(dtype):
    call = call_of(f"--lrn --dt={dtype} ic40ih3")
    source = drawn(call, "src")
    narrow = reference.lrn(source, **call.case.parameters | {"size": 3}).values
    assert call.expected({"src": source}, None)["dst"].wrong(narrow).mean() > 0.8
