"""Recurrent networks, forward and backward. Most cases share their sizes, and so their kernels."""

import pickle
import random
from itertools import chain

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from primforge.bench.reference import recurrent
from primforge.graph import Graph
from primforge.targets.cpu import program
from tests.support import junk
from tests.support.benching import bench
from tests.support.compare import ENGINE, assert_matches, assert_same, threads
from tests.support.guarded import guarded, guarded_bytes
from tests.support.networks import (
    assert_backward,
    assert_forward,
    changed,
    check_both_passes,
    incoming,
    network,
    random_network,
)
from tests.support.strategies import MULTIPLIER

LENGTHS = np.int32([4, 1, 3, 0, 2])
BOTH = {"direction": "bidirectional_concat", "layers": 2, "lengths": LENGTHS}
NETWORKS = {
    "relu": lambda: network("vanilla_rnn", "f64", activation="relu", alpha=0.25, **BOTH),
    "lstm": lambda: network("vanilla_lstm", "f64", keys=("bias", "peephole"), projection=7, **BOTH),
    "augru": lambda: network("vanilla_augru", "f64", **BOTH | {"direction": "bidirectional_sum"}),
    "lbr_gru": lambda: network("lbr_gru", "f64", seed=1, join="last_layer", **BOTH),
}
LSTM = network("vanilla_lstm")


def assert_all_same(found, wanted):
    assert vars(found).keys() == vars(wanted).keys()
    for name, each in vars(wanted).items():
        if each is not None:
            assert_same(getattr(found, name), each)


def fenced(at_end):
    def place(array):
        copy = guarded_bytes(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    return place


@pytest.mark.parametrize("name", NETWORKS)
def test_both_passes_match_the_reference_and_stay_in_bounds(name):
    keywords = NETWORKS[name]()
    keywords["src"][np.arange(4)[:, None] >= LENGTHS] = np.nan  # Padding must reach nothing.
    result, gradients = check_both_passes(keywords)
    assert np.isfinite(gradients.weights[0][1]["layer"]).all()
    for at_end in (True, False):
        with guarded(at_end):
            again = check_both_passes(keywords, fenced(at_end))
        assert_all_same(again[0], result)
        assert_all_same(again[1], gradients)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_finite_differences(name):
    keywords, generator = NETWORKS[name](), np.random.default_rng(2)
    result = pf.rnn(**keywords, save=True)
    weights = incoming(result)
    found = pf.rnn_backward(**keywords, **weights, saved=result)
    pairs = [
        (keywords.get(at), getattr(found, at)) for at in ("src", "state", "cell_state", "attention")
    ]
    for own, gradients in zip(chain(*keywords["weights"]), chain(*found.weights), strict=True):
        pairs += [(own[key], gradients[key]) for key in own]

    def loss(array, step):
        moved = changed(keywords, lambda each: each + step if each is array else each)
        fields = vars(pf.rnn(**moved, save=True))
        return sum((fields[at.removeprefix("diff_")] * each).sum() for at, each in weights.items())

    for array, gradient in (pair for pair in pairs if pair[0] is not None):
        step = generator.standard_normal(array.shape) * 1e-6
        slope = (loss(array, step) - loss(array, -step)) / 2
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-6, abs=1e-13)


@pytest.mark.parametrize("seed", range(max(1, round(MULTIPLIER))))
def test_random_networks(seed):
    def by_columns(array):
        return np.asfortranarray(array) if array.ndim else array

    with guarded(at_end=seed % 2 == 0):
        place = by_columns if seed % 3 == 2 else fenced(seed % 2 == 0)
        check_both_passes(random_network(seed), place, save=seed % 5 < 3)


@pytest.mark.parametrize(
    ("kind", "cell", "options"), [("LSTM", "lstm", {"proj_size": 7}), ("GRU", "lbr_gru", {})]
)
def test_pytorchs_weights_give_its_results_and_gradients(kind, cell, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(6, 9, 2, bidirectional=True, **options).double()
    src, lengths = torch.randn(4, 5, 6).double().requires_grad_(), np.int32([4, 1, 3, 2, 2])
    packed, state = module(torch.nn.utils.rnn.pack_padded_sequence(src, lengths, False, False))
    fields = [torch.nn.utils.rnn.pad_packed_sequence(packed)[0], *(state if options else [state])]
    given = dict(zip(("dst", "state", "cell_state"), map(torch.randn_like, fields), strict=False))
    torch.autograd.backward(fields, list(given.values()))
    arguments = src.detach(), cell, module.state_dict()
    result = pf.rnn(*arguments, direction="concat", lengths=lengths, save=True)
    found = pf.rnn_backward(given, *arguments, direction="concat", lengths=lengths, saved=result)
    names = {"layer": "weight_ih", "iter": "weight_hh", "projection": "weight_hr"}
    names |= {"bias": "bias_ih", "iter_bias": "bias_hh"}
    ours = [*(getattr(result, field) for field in given), found.src]
    theirs = [*fields, src.grad]
    for layer, direction in np.ndindex(2, 2):
        for key, gradient in found.weights[layer][direction].items():
            ours.append(gradient)
            theirs.append(getattr(module, f"{names[key]}_l{layer}{'_reverse' * direction}").grad)
    assert len(ours) == len(fields) + 1 + len(module.state_dict())
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dtype", ["bf16", "u8"])
def test_narrow_states(dtype):
    keywords = network("vanilla_lstm", dtype, batch=7, channels=16, hidden=32)
    if dtype == "u8":
        keywords |= {"dtype": {"dst": "s8", "state": "u8"}, "dst_scale": np.float32(1 / 127)}
    assert_forward(pf.rnn(**keywords), keywords)


def test_a_class_takes_any_length_and_compiles_nothing_for_it():
    keywords = network(
        "vanilla_lstm", steps=100, batch=12, channels=64, hidden=128, has_state=False
    )
    src, weights = keywords["src"], keywords["weights"]
    primitive = pf.Rnn(pf.Desc((None, None, 64), "f32"), "lstm", weights)
    assert_forward(primitive(src[:9]), keywords | {"src": src[:9]})
    assert "kernels run 128 times" in primitive.explain()
    kernels = len(program._kernels.recent)
    bound = primitive.bind(src)
    assert len(program._kernels.recent) == kernels
    whole = bound()
    assert_forward(whole, keywords)
    assert_all_same(pickle.loads(pickle.dumps(primitive))(src), whole)
    before = whole.dst.copy()
    src[50:] = 0
    assert bound().dst is whole.dst
    assert_same(whole.dst[:50], before[:50])
    assert not np.array_equal(whole.dst[50], before[50])


def test_results_do_not_depend_on_the_threads():
    keywords = network("vanilla_lstm", steps=3, batch=12, channels=64, hidden=128)
    found = []
    for count in (1, 3):
        with threads(count):
            found.append(pf.rnn(**keywords))
    assert_forward(found[0], keywords)
    assert_all_same(*found)


def test_the_backward_class_pickles_and_accumulates():
    forward = pf.rnn(**LSTM, save=True)
    given = LSTM | incoming(forward)
    saved = {"workspace": pf.Desc.of(forward.workspace)}
    primitive = pf.RnnBackward(**changed(given, pf.Desc.of), saved=saved)
    tensors = [given.pop(name) for name in ("diff_dst", "src", "weights")]
    del given["cell"]
    found = pickle.loads(pickle.dumps(primitive)).bind(*tensors, **given, saved=forward)()
    assert_backward(found, LSTM | incoming(forward))
    out = changed(found.weights, np.ones_like)
    only = pf.rnn_backward(
        **LSTM,
        **incoming(forward),
        saved=forward,
        wrt="weights",
        out={"weights": out},
        accumulate=True,
    )
    assert (only.src, only.state) == (None, None)
    for key, each in found.weights[0][0].items():
        assert only.weights[0][0][key] is out[0][0][key]
        assert_same(out[0][0][key], each + 1)


def test_post_ops_apply_to_dst_alone_and_are_differentiated():
    result = pf.rnn(**LSTM, post_ops=[pf.post.eltwise("square")])
    assert_forward(result, LSTM | {"post_ops": [reference.Eltwise("square")]})
    plain = pf.rnn(**LSTM).dst
    found = pf.rnn_backward(plain, **LSTM, post_ops=[pf.post.eltwise("square")], wrt="src")
    assert found.weights is None
    assert_matches(found.src, recurrent.rnn_backward(2 * plain * plain, **LSTM)["src"])


def test_a_graph_runs_pickles_and_profiles_one():
    graph = Graph()
    node = graph.rnn(**LSTM | {"src": graph.input("x", pf.Desc((None, 5, 6), "f32"))})
    for field, value in vars(node).items():
        graph.output(field, value)
    compiled = pickle.loads(pickle.dumps(graph.compile()))
    assert_forward(compiled(LSTM["src"]), LSTM)
    assert {label for label, _, _ in compiled._profile(x=LSTM["src"])} == {"rnn"}


@pytest.mark.parametrize(("kind", "cell"), [("LSTM", "coupled_lstm"), ("GRU", "vanilla_gru")])
def test_onnx_operators(kind, cell):
    pytest.importorskip("onnx")
    from primforge.onnx import Session
    from tests.support.onnx_models import single

    is_lstm = kind == "LSTM"
    keywords = network(
        cell, keys=("bias", "iter_bias", *["peephole"] * is_lstm), lengths=LENGTHS, clip=0.5,
        direction="bidirectional_concat", gate_order="onnx",
        activation=[("hardsigmoid", 0.25, 0.5), "tanh", "tanh"][: 2 + is_lstm],
    )  # fmt: skip
    both = {
        key: np.stack([own[key] for own in keywords["weights"][0]])
        for key in keywords["weights"][0][0]
    }
    inputs = [keywords["src"], both["layer"], both["iter"]]
    inputs += [np.hstack([both["bias"], both["iter_bias"]]), LENGTHS, keywords["state"]]
    inputs += [keywords["cell_state"], both["peephole"].reshape(2, -1)] if is_lstm else []
    model, feeds = single(
        kind, *inputs, fed=1, outputs=2 + is_lstm, direction="bidirectional", clip=0.5,
        activations=["HardSigmoid", "Tanh", "Tanh"][: 2 + is_lstm] * 2, activation_alpha=[0.25] * 2,
        **({"input_forget": 1} if is_lstm else {}),
    )  # fmt: skip
    dst, *states = Session(model, ENGINE).run(None, feeds)
    fields = dict(zip(("state", "cell_state"), states, strict=False))
    assert_forward(pf.Record(dst=dst.transpose(0, 2, 1, 3).reshape(4, 5, 18), **fields), keywords)


def test_the_driver():
    run = bench(f"--engine={ENGINE} --rnn --prop=FWD_I,BWD_DW l1t1mb5sic6dhc9 l1t2mb5sic6dhc9")
    assert run.counts == {"tests": 4, "passed": 2, "skipped": 2}


def with_weights(**own):
    return {"weights": [[LSTM["weights"][0][0] | own]]}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"cell": "lsmt"}, "Did you mean 'lstm'"),
        ({"cell": "gru", "weights": {}}, "lbr_gru"),
        ({"cell": "gru"}, "cell_state is given, and cell is vanilla_gru"),
        ({"cell": "augru", "cell_state": None}, "attention is missing"),
        ({"cell": "rnn", "cell_state": None, "state": None}, "each step feeds the next"),
        ({"src": np.ones((4, 6))}, r"src is \(4, 6\): it must be \(steps, batch, channels\)"),
        ({"src": np.ones((4, 5, 7))}, r"\[0\]\[0\].layer is \(36, 6\).*\(36, 7\) here"),
        ({"state": np.ones((5, 9))}, r"state is \(5, 9\).*\(1, 5, 9\) here"),
        ({"direction": "sum", "state": None, "cell_state": None}, r"\[0\]\[1\].layer is missing"),
        ({"weights": [LSTM["weights"][0] * 2]}, "weights has two directions"),
        ({"weights": LSTM["weights"][0][0]}, r"Wrap a single dict as \[\[weights\]\]"),
        ({"weights": [*LSTM["weights"], [{}]]}, r"\[1\]\[0\].layer is missing"),
        (with_weights(bais=1), "Did you mean 'bias'"),
        (with_weights(bias=np.ones(45)), r"bias is \(45,\)"),
        (with_weights(projection_scale=1.0), "projection_scale is given"),
        ({"lengths": np.ones(5)}, "lengths is f64"),
        ({"lengths": [1, 2]}, r"lengths is \(2,\)"),
        ({"activation": "relu"}, "vanilla_lstm has 3"),
        ({"alpha": 0.1}, "alpha is given"),
        ({"clip": -1}, "clip is -1"),
        ({"hidden_scale": 0.1}, "hidden_scale is given, and src is f32"),
        ({"diff_dst": None}, "every gradient would be 0"),
        ({"diff_dst": np.ones((4, 5, 6))}, r"diff_dst is \(4, 5, 6\).*dst is \(4, 5, 9\)"),
        ({"diff_dst": np.ones((4, 5, 9)), "wrt": "attention"}, "wrt names attention"),
        ({"diff_dst": np.ones((4, 5, 9)), "saved": {"workspace": 1}}, "saved.workspace is"),
    ],
)
def test_errors_name_the_argument(wrong, message):
    function = pf.rnn_backward if "diff_dst" in wrong else pf.rnn
    with pytest.raises(pf.InvalidArgument, match=f"^{function.__name__}: .*{message}"):
        function(**LSTM | wrong)


def test_junk_and_damaged_pickles_raise_only_our_errors():
    # A size that is left open keeps what is valid by chance from being compiled.
    valid = LSTM | {"src": pf.Desc((None, 5, 6), "f32")}
    names = [*valid, "direction", "join", "lengths", "attention", "activation", "alpha", "clip"]
    names += ["gate_order", "hidden_scale", "weights_scale", "out", "dtype", "layout"]
    attempts = []
    for value in junk.all_junk():
        nested = [{"weights": [value]}, {"weights": [[value]]}, with_weights(iter=value)]
        for wrong in [*({name: value} for name in names), *nested]:
            attempts.append((pf.Rnn, valid | wrong))
        for name in ("diff_dst", "diff_state", "saved", "wrt"):
            given = valid | {"diff_dst": pf.Desc((None, 5, 9), "f32"), name: value}
            attempts += [
                (pf.RnnBackward, given),
                (pf.RnnBackward, given | {"out": {"weights": value}}),
            ]
    state, generator = pf.Rnn(**valid).__getstate__(), random.Random(0)
    for _ in range(300):
        attempts.append(
            (object.__new__(pf.Rnn).__setstate__, {"state": junk.damaged(state, generator)})
        )
    refused = 0
    for function, keywords in attempts:
        try:
            function(**keywords)
        except pf.Error:
            refused += 1
    assert refused > 0.8 * len(attempts)
