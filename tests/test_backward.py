"""Every backward pass, against finite differences and the reference, and what they all share."""

import inspect
import itertools
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import primforge as pf
from primforge.api.operations import BACKWARD
from primforge.bench import reference
from primforge.bench.reference import backward
from primforge.graph import Graph
from tests.support import spoiling
from tests.support.compare import ENGINE, Operand, sample
from tests.support.gradients import (
    NAMES,
    Case,
    case_for_the_reference,
    case_of,
    check_against_differences,
    check_against_the_reference,
    in_double,
)
from tests.support.guarded import guarded
from tests.support.junk import junk
from tests.support.strategies import LIKELY_CONFIGURATIONS, MULTIPLIER, SEED, Dice, pick

RANDOM = np.random.default_rng(0)


def numbers(count):
    return range(max(1, round(count * MULTIPLIER)))


def is_smooth(step):
    """Differences cannot follow a jump, nor a function that is NaN for half of its sources."""
    rough = ("round", "log", "sqrt", "pow", "exp", "ge", "gt", "le", "lt", "eq", "ne")
    return getattr(step, "algorithm", None) not in rough


@pytest.mark.parametrize("number", numbers(1))
@pytest.mark.parametrize("name", [name for name in NAMES if name != "eltwise"])
def test_random_problems_agree_with_finite_differences(name, number):
    case = case_of(name, Dice(f"{SEED} {name} differences {number}", 0), odds=4)
    case.forward["post_ops"] = list(filter(is_smooth, case.forward.get("post_ops", [])))
    check_against_differences(name, in_double(case), case.fields, case.saves)


@pytest.mark.parametrize("number", numbers(3))
@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(backward, name)])
def test_random_problems_match_the_reference(name, number):
    dice = Dice(f"{SEED} {name} {number}", 0)
    case = case_for_the_reference(name, dice)
    with pick(dice, LIKELY_CONFIGURATIONS).selected():
        if number % 2:
            check_against_the_reference(case)
        else:
            with guarded(at_end=not number % 4):
                check_against_the_reference(case, [1])


@pytest.mark.parametrize("algorithm", reference.ACTIVATIONS)
def test_the_slope_of_each_activation(algorithm):
    x = RANDOM.standard_normal(70) * 3
    x = abs(x) + 0.1 if algorithm in ("log", "sqrt", "pow") else x
    entry = pf.maths.activations.ACTIVATIONS[algorithm]
    arguments = {"src": x, "algorithm": algorithm}
    arguments |= {"alpha": (entry.alpha is not None and 0.25) or None}
    arguments |= {"beta": (entry.beta is not None and 0.75) or None}
    check_against_differences("eltwise", arguments, ["src"], saves=algorithm in ("tanh", "elu"))


def test_slopes_have_their_limits_at_infinity_and_pass_a_nan_on():
    x, ones = np.float32([-np.inf, -1e30, 1e30, np.inf, np.nan]), np.ones(5, np.float32)
    for algorithm in ("swish", "gelu_tanh", "gelu_erf", "mish", "soft_relu", "elu"):
        assert_allclose(
            pf.eltwise_backward(ones, x, algorithm).src, [0, 0, 1, 1, np.nan], atol=1e-37
        )
    for algorithm in ("tanh", "logistic"):
        assert_allclose(
            pf.eltwise_backward(ones, x, algorithm).src, [0, 0, 0, 0, np.nan], atol=1e-37
        )


def test_the_slope_of_gelu_tanh_is_not_flushed_early():
    x = np.linspace(-10.2, -9.9, 301, dtype=np.float32)
    wide, factor = x.astype(np.float64), 2 * np.sqrt(2 / np.pi)
    steepness = factor * wide * (1 + 3 * 0.044715 * wide**2)
    slope = (1 + steepness) * np.exp(factor * (wide + 0.044715 * wide**3))
    got = pf.eltwise_backward(np.ones_like(x), x, "gelu_tanh").src
    assert_allclose(got[slope < -1e-36], slope[slope < -1e-36], rtol=4e-5)


def test_kinks_and_a_gradient_that_stops_where_a_function_is_flat():
    x, ones = np.float32([0, 1, 2]), np.ones(3, np.float32)
    assert pf.eltwise_backward(ones, x, "clip", 0, 2).src.tolist() == [0, 1, 1]
    assert pf.eltwise_backward(ones, x, "clip_v2", 0, 2).src.tolist() == [0, 1, 0]
    assert pf.eltwise_backward(ones * np.inf, x - 1, "relu").src.tolist() == [0, 0, np.inf]
    image = np.float32([[[1, 3, 3, 0]]])
    grads = pf.pooling_backward(np.float32([[[1, 2, np.inf]]]), image, "max", 2, strides=1)
    assert grads.src.tolist() == [[[0, 3, np.inf, 0]]]


@pytest.mark.parametrize("rows", [(128,), (3, 47)])
def test_a_layer_norm_sums_its_columns_while_it_has_the_rows(rows):
    src, line = Operand((*rows, 83), fill="normal"), Operand((83,), fill="normal")
    forward = {"src": src, "scale": line, "shift": replace(line, dtype="bf16")}
    case = Case("layer_norm", forward, replace(src, seed=1), list(forward), True, {}, "function")
    with guarded(at_end=True):
        check_against_the_reference(case, [1])
    check_against_the_reference(case)
    whole, saved = pf.Desc(src.shape, "f32"), pf.Desc(rows, "f32")
    saved = {"mean": saved, "variance": saved}
    primitive = pf.LayerNormBackward(whole, whole, np.ones(83, np.float32), saved=saved)
    assert ENGINE != "cpu" or "tallies" in primitive.explain()


def every_function(x, other):
    mixed = pf.math.maximum(x, other) + pf.math.minimum(other, x * x) - other / (x * x + 1)
    curved = pf.math.erf(x) + pf.math.expm1(-x) + pf.math.log1p(abs(x)) + pf.math.floor(x)
    return pf.math.where(x > other, mixed, curved) * (abs(x) + 1) ** pf.math.tanh(x)


def test_the_gradient_of_a_custom_post_op():
    x, other = RANDOM.standard_normal((2, 40))
    steps = [pf.post.custom(every_function, other)]
    check_against_differences("softmax", {"src": x, "log": True, "post_ops": steps}, ["src"])


@pytest.mark.parametrize(("causal", "keys"), [(True, 200), ("bottom_right", 290)])
def test_attention_over_several_blocks_of_queries(causal, keys):
    shapes = {"query": (1, 2, 270, 3), "key": (1, 1, keys, 3), "value": (1, 2, keys, 2)}
    arguments = {name: RANDOM.standard_normal(shape) for name, shape in shapes.items()}
    arguments |= {"causal": causal, "dropout": pf.Dropout(0.25, 1)}
    check_against_differences("attention", arguments, list(shapes), saves=keys > 270)
    arguments["mask"] = RANDOM.standard_normal((270, keys)[keys > 270 :])
    check_against_differences("attention", arguments, ["mask"])


def test_attention_needs_memory_in_proportion_to_the_sequence():
    def scratch(tokens):
        tensor = pf.Desc((1, 8, tokens, 16), "f32")
        return pf.AttentionBackward(*[tensor] * 4, causal=True).desc("scratchpad").nbytes

    assert scratch(2048) < 2.2 * scratch(1024)


def test_attention_ignores_what_lies_beyond_a_cache_and_rows_without_keys():
    query, key, value = (sample((2, 1, 4, 8), fill="normal", seed=seed) for seed in range(3))
    wanted = pf.attention_backward(query[:1], query[:1], key[:1, :, :3], value[:1, :, :3])
    key[0, :, 3:] = value[0, :, 3:] = key[1] = np.nan
    got = pf.attention_backward(query, query, key, value, kv_lengths=np.int32([3, 0]))
    assert_allclose(got.query[:1], wanted.query, atol=1e-6)
    assert_allclose(got.key[:1, :, :3], wanted.key, atol=1e-6)
    assert not (got.query[1].any() or got.key[0, :, 3:].any() or got.value[1].any())


def test_a_result_stands_in_for_the_source():
    x, gradient = (sample((5, 33), fill="normal", seed=seed) for seed in range(2))
    for name, more in [("softmax", ()), ("eltwise", ("logistic",))]:
        forward, back = getattr(pf, name), getattr(pf, f"{name}_backward")
        got = back(gradient, None, *more, saved=forward(x, *more)).src
        assert_allclose(got, back(gradient, x, *more).src, atol=1e-6)


def test_a_gradient_may_overwrite_the_incoming_one():
    x, scale = sample((9, 33), fill="normal"), sample((33,), fill="normal")
    for call in (
        lambda given, **more: pf.eltwise_backward(given, x, "tanh", **more),
        lambda given, **more: pf.layer_norm_backward(given, x, scale, **more),
        lambda given, **more: pf.prelu_backward(given, x, x * 2, **more),
    ):
        gradient = sample(x.shape, seed=1)
        wanted, got = call(gradient), call(gradient, out={"src": gradient})
        assert got.src is gradient
        for field, each in vars(wanted).items():
            assert_array_equal(getattr(got, field), each)


def test_the_types_and_layouts_of_gradients():
    x = sample((2, 3, 4, 5), "bf16", "normal").transpose(0, 3, 1, 2)
    grads = pf.batch_norm_backward(x, x, np.ones(5, np.float32))
    assert (grads.src.dtype, grads.src.strides) == (x.dtype, x.strides)
    assert (grads.scale.dtype, grads.shift) == (np.float32, None)
    assert pf.batch_norm_backward(x, x, np.ones(5, x.dtype), dtype="f32").scale.dtype == np.float32
    assert pf.eltwise_backward(np.float32([2]), np.int8([3]), "square").src.tolist() == [12]
    described = pf.Desc(x.shape, "f32", "any")
    pooling = pf.PoolingBackward(described, described, "max", 1)
    assert pooling.desc("diff_src") == pooling.desc("diff_dst") == pf.Desc(x.shape, "f32", "nhwc")


def test_stochastic_rounding_of_a_gradient_keeps_its_mean():
    ones = np.ones(4096, np.float32)
    more = {"dtype": "bf16", "rounding": pf.Stochastic(1)}
    got = pf.eltwise_backward(ones * 1.002, ones, "relu", **more).src.astype(np.float32)
    assert abs(got.mean() - 1.002) < 3e-4


def test_classes_take_their_functions_parameters():
    for name in BACKWARD:
        forward = list(spoiling.parameters_of(name.removesuffix("_backward")).values())
        listed = list(spoiling.parameters_of(name).values())
        assert list(inspect.signature(spoiling.class_of(name)).parameters.values())[:-1] == listed
        assert listed[1:] == [each for each in forward if each.name != "save"]


X = np.ones((2, 4, 6), np.float32)
FIXED = {"diff_dst": X, "src": X}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("softmax", {"diff_dst": X[0]}, r"diff_dst is \(4, 6\) and the forward pass's result"),
        ("softmax", {"src": None}, "src"),
        ("softmax", {"saved": X[0]}, r"saved.dst is \(4, 6\)"),
        ("softmax", {"saved": {"dest": X}}, "Did you mean 'dst'"),
        ("softmax", {"save": True}, "for the forward pass alone"),
        ("softmax", {"wrt": []}, "one or more of src"),
        ("softmax", {"accumulate": True}, "out lacks src"),
        ("softmax", {"post_ops": [pf.post.sum()]}, "accumulate=True"),
        ("softmax", {"saved": {"dst": X, "mask": X > 0}}, "dropout= again"),
        ("softmax", {"src": None, "saved": X, "dst_scale": 2.0}, "Pass src"),
        ("eltwise", {"src": None, "saved": X, "algorithm": "swish"}, "Pass src"),
        ("layer_norm", {"wrt": "scale"}, "wrt names scale, which is not given"),
        ("layer_norm", {"wrt": "weights"}, "one of src, scale, shift"),
        ("layer_norm", {"shift": X[0, 0], "out": X + 1}, "pass a dict"),
        ("pooling", {"algorithm": "max", "kernel": 1, "saved": {"workspace": X}}, "integers"),
    ],
)
def test_errors_name_the_argument(name, arguments, message):
    with pytest.raises(pf.InvalidArgument, match=f"^{name}_backward: .*{message}"):
        getattr(pf, f"{name}_backward")(**FIXED | arguments)


@pytest.mark.parametrize("name", NAMES)
def test_junk_is_answered_or_refused_with_nothing_written(name):
    dice, (valid, shape) = random.Random(f"{SEED} {name}"), spoiling.valid_call(name)
    valid["diff_dst"], first = np.ones(shape, np.float32), BACKWARD[f"{name}_backward"].fields[0]
    keywords = ["diff_dst", "saved", "wrt", "accumulate", "dtype", "layout", "post_ops", *valid]
    refused = 0
    for keyword in itertools.islice(itertools.cycle(keywords), len(numbers(40))):
        out, thing = spoiling.unwritten(valid[first].shape), junk(dice)
        if keyword == "saved" and dice.random() < 0.5:
            thing = dict.fromkeys(["dst", "mean", "variance", "workspace", "logsumexp"], thing)
        try:
            getattr(pf, f"{name}_backward")(**valid | {keyword: thing}, out={first: out})
        except pf.Error:
            refused += 1
            assert (out == 7).all()
    assert refused or MULTIPLIER < 0.2


def step_of_training(library, x, weights, scale, gradient):
    """`library` is primforge or a graph."""
    filtered = library.convolution(x, weights, padding=1)
    normalised = library.batch_norm(filtered, scale, save=True)
    active = library.eltwise(normalised.dst, "swish")
    pooled = library.pooling(active, "max", 2, save=True)
    gradient = library.pooling_backward(gradient, active, "max", 2, saved=pooled).src
    gradient = library.eltwise_backward(gradient, normalised.dst, "swish").src
    grads = library.batch_norm_backward(gradient, filtered, scale, saved=normalised)
    last = library.convolution_backward(grads.src, x, weights, padding=1, wrt="weights")
    assert last.src is None
    return {"scale": grads.scale, "weights": library.sum([weights, last.weights], [1.0, -0.5])}


def test_a_graph_holds_a_whole_step_of_training():
    shapes = {"x": (2, 3, 6, 6), "weights": (5, 3, 3, 3), "scale": (5,), "gradient": (2, 5, 3, 3)}
    arrays = {name: sample(shape, fill="normal") for name, shape in shapes.items()}
    graph, wanted = Graph(), step_of_training(pf, **arrays)
    open_shapes = {name: (None, *shapes[name][1:]) for name in ("x", "gradient")}
    values = {
        name: graph.input(name, pf.Desc(each, "f32"))
        for name, each in (shapes | open_shapes).items()
    }
    for name, value in step_of_training(graph, **values).items():
        graph.output(f"new_{name}", value)
    constant = graph.prelu_backward(arrays["scale"], -abs(arrays["scale"]), np.float32([2]))
    graph.output("folded", constant.src)
    got = pickle.loads(pickle.dumps(graph.compile()))(**arrays)
    for name, each in wanted.items():
        assert_allclose(getattr(got, f"new_{name}"), each, atol=1e-4)
    assert_array_equal(got.folded, 2 * arrays["scale"])
    with pytest.raises(pf.Unsupported, match="accumulate"):
        graph.softmax_backward(values["x"], values["x"], accumulate=True)
