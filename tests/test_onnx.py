"""`Session` and `Backend`: whole models, their files, their feeds, and what they refuse."""

import contextlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import primforge as pf
from primforge.onnx import Backend, Session, files, programs
from tests.support import onnx_models as models
from tests.support.onnx_models import Net, assert_close, ints, result_of, single

ARCHITECTURES = {
    "encoder": (models.text_model(False), [models.text_feeds(1, 5), models.text_feeds(3, 17)]),
    "decoder": (models.text_model(True), [models.text_feeds(1, 1), models.text_feeds(2, 19)]),
    "residual": (models.residual_model(), [models.image_feeds(1), models.image_feeds(3)]),
    "patches": (models.patch_model(), [models.image_feeds(1), models.image_feeds(3)]),
}
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def product(columns=400):
    net = Net()
    weights = net.weights(3, columns)
    return net.model(net.MatMul(net.input("x", np.float32, ["batch", 3]), weights)), X @ weights


def parsed(text, opsets='"": 21'):
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each walk over a model."""
    calls, build = [], programs.Programs._build
    monkeypatch.setattr(
        programs.Programs,
        "_build",
        lambda *given, **named: calls.append(1) or build(*given, **named),
    )
    return calls


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_the_reference_at_several_sizes(name):
    model, cases = ARCHITECTURES[name]
    session = Session(model)
    for feeds in cases:
        assert_close(session.run(None, feeds), ReferenceEvaluator(model).run(None, feeds))
    assert ("convolution" if name == "residual" else "attention") in session.explain()


@pytest.mark.parametrize("name", ["decoder", "residual"])
def test_an_architecture_on_a_device_matches_the_cpu(name, device):
    model, (_, feeds) = ARCHITECTURES[name]
    assert_close(Session(model, device).run(None, feeds), Session(model, "cpu").run(None, feeds))


def test_inputs_and_outputs_are_described_and_chosen_by_name():
    session = Session(
        parsed("""g (float[n, 3] x, float[3] b) => (float[n, 3] sum, float[?, 3] same)
            <float[3] b = {1, 2, 3}> { sum = Add(x, b)  same = Identity(x) }""")
    )
    assert [(it.name, it.type, it.shape) for it in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", 3])
    ]
    assert [it.shape for it in session.get_outputs()] == [["n", 3], [None, 3]]
    same, total = session.run(["same", "sum"], {"x": X})
    assert_close([same, total], [X, X + np.float32([1, 2, 3])])
    assert not np.shares_memory(same, X)
    assert_close(session.run(["sum"], {"x": X, "b": X[1]}), [X + X[1]])


def test_an_output_that_is_constant_is_fresh_each_time():
    session = Session(parsed("g (float[2, 3] x) => (int64[2] y) { y = Shape(x) }"))
    session.run(None, {"x": X})[0][:] = 0
    assert session.run(None, {"x": X})[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    "feed",
    [X.tolist(), np.asfortranarray(X), X[::-1].copy()[::-1], X.astype(">f4"), pf.asarray(X)],
    ids=["list", "columns", "backward", "swapped", "tensor"],
)
def test_a_feed_may_be_any_kind_of_array(feed):
    model, expected = product()
    assert_close(Session(model).run(None, {"x": feed}), [expected])


@pytest.mark.parametrize(
    ("names", "feeds", "words"),
    [
        (None, {}, "feeds lacks 'x'"),
        (None, {"x": X, "y": X}, "a key of feeds is 'y'"),
        (None, [X], "must be a dict"),
        (None, {"x": X.astype(np.float64)}, r"is float64.*tensor\(float\)"),
        (None, {"x": X.T}, r"shape \(3, 2\).*\['batch', 3\]"),
        (None, {"x": X[0]}, r"shape \(3,\)"),
        (None, {"x": "text"}, "cannot be read"),
        (None, {"x": None}, "cannot be read"),
        (["z"], {"x": X}, "a name in output_names is 'z'"),
        ("z", {"x": X}, "must be a list"),
    ],
)
def test_a_wrong_feed_is_named(names, feeds, words):
    with pytest.raises(pf.InvalidArgument, match=words):
        Session(product()[0]).run(names, feeds)


@pytest.mark.parametrize("index", [50, -51, 1 << 40, -(1 << 63)])
def test_a_token_out_of_range_is_an_error_and_the_session_lives_on(index):
    model, (feeds, _) = ARCHITECTURES["encoder"]
    session, tokens = Session(model), feeds["tokens"].copy()
    tokens[0, 3] = index
    with pytest.raises(pf.InvalidArgument, match=r"Gather node.*out of range.*from -50 to 49"):
        session.run(None, {**feeds, "tokens": tokens})
    assert np.isfinite(session.run(None, feeds)[0]).all()


def test_a_sequence_longer_than_the_table_of_positions_is_an_error():
    with pytest.raises(pf.InvalidArgument, match="the index 64 is out of range"):
        Session(ARCHITECTURES["encoder"][0]).run(None, models.text_feeds(1, 65))


def test_an_index_out_of_range_is_found_on_a_device(device):
    with pytest.raises(pf.InvalidArgument, match="the index 9 is out of range"):
        result_of("Gather", X, ints(0, 9), engine=device)


def test_each_set_of_shapes_is_built_once(builds):
    session = Session(product()[0])
    for rows in (2, 1, 2, 1):
        session.run(None, {"x": X[:rows]})
    assert len(builds) == 2


def test_values_that_decide_a_shape_join_the_key(builds):
    session = Session(
        parsed("""g (float[?, ?] x, int64[1] rows) => (float[?, ?] y) <int64[1] rest = {-1}>
            { more = Abs(rows)  shape = Concat<axis = 0>(more, rest)  y = Reshape(x, shape) }""")
    )
    for rows in (3, 6, -3, 6):
        assert_close(session.run(None, {"x": X, "rows": ints(rows)}), [X.reshape(abs(rows), -1)])
    assert len(builds) == 2
    with pytest.raises(pf.InvalidArgument, match=r"Reshape node 'y'.*cannot take the shape"):
        session.run(None, {"x": X, "rows": ints(4)})


def test_a_branch_follows_the_data():
    session = Session(
        parsed("""g (float[2, 3] x) => (float[2, 3] y) <float zero = {0}> {
            total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
            y = If(is_positive) <then_branch = a () => (float[2, 3] p) { p = Add(x, x) },
                else_branch = b () => (float[2, 3] q) { q = Neg(x) }> }""")
    )
    for x, expected in [(X, 2 * X), (-X, X), (X + 1, 2 * X + 2)]:
        assert_close(session.run(None, {"x": x}), [expected])


def test_a_loop_stops_on_its_data_and_an_endless_one_is_refused():
    text = """g (float x) => (float y, float[?] all) <bool on = {1}, float limit = {20}> {
        y, all = Loop("", on, x) <body = b (int64 i, bool go, float v) => (bool c, float w, float s)
            { w = Add(v, v)  c = Less(w, limit)  s = Identity(v) }> }"""
    results = Session(parsed(text)).run(None, {"x": 3.0})
    assert [each.tolist() for each in results] == [24, [3, 6, 12]]
    with pytest.raises(pf.Unsupported, match="loops are unrolled"):
        Session(parsed(text.replace("Less(w, limit)", "Identity(go)")))


def test_a_models_own_functions_are_called_with_their_attributes():
    text = """g (float[2, 3] x) => (float[2, 3] y) { h = own.Leak<slope = 0.5>(x)  y = own.Leak(h) }
        <domain: "own", opset_import: ["": 21, "own": 1]> Leak <slope: float = 0.25> (a) => (b)
        { b = LeakyRelu<alpha: float = @slope>(a) }"""
    opsets = '"": 21, "own": 1'
    assert_close(Session(parsed(text, opsets)).run(None, {"x": -X}), [-X / 8])
    with pytest.raises(pf.InvalidArgument, match="a function calls itself"):
        Session(parsed(text.replace("LeakyRelu<alpha: float = @slope>", "own.Leak"), opsets))


def test_nodes_may_come_in_any_order():
    model = parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(h)  h = Add(x, x) }")
    assert_close(Session(model).run(None, {"x": X}), [-2 * X])


def test_threads_share_a_session():
    model, expected = product()
    session = Session(model)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda at: session.run(None, {"x": X[: at % 3]})[0], range(24)))
    assert_close(found, [expected[: at % 3] for at in range(24)])


def test_all_that_is_unsupported_is_named_at_once():
    model = parsed(
        """g (float[2, 2] x, string[1] s) => (float[?] y) { d = Det(x)  m = own.Mystery(d)
            y = If(m) <then_branch = a () => (float[?] p) { p = Unique(x) },
                else_branch = b () => (float[?] q) { q = Det(x) }> }""",
        '"": 21, "own": 1',
    )
    with pytest.raises(pf.Unsupported, match=r"type string, Det, own\.Mystery, Unique\. "):
        Session(model)


@pytest.mark.parametrize(("opset", "words"), [(6, "Add of opset 6"), (1000, "opset 1000")])
def test_an_opset_out_of_reach_is_refused(opset, words):
    with pytest.raises(pf.Unsupported, match=words):
        Session(single("Add", X, X, opset=opset)[0])


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Neg(nowhere)", "reads 'nowhere', which nothing defines"),
        ("z = Neg(x)", "reads 'y', which nothing defines"),
        ("y = Neg(x)  y = Abs(x)", "already defined"),
        ("y = Neg(z)  z = Neg(y)", "depends on its own result"),
        ("y = Add(x)", "has 1 inputs"),
        ('y = Add(x, "")', "leaves out an input"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Softmax<axis = 1.0>(x)", "wrong type"),
        ("y = Softmax<beta = 1.0>(x)", "unknown to its opset"),
        ("y = Softmax<axis = 2>(x)", "Softmax node 'y': axis"),
        ("s = Shape(x)  y = Add(x, s)", r"B is tensor\(int64\), and must be tensor\(float\)"),
        ("y = MatMul(x, x)", "MatMul node 'y'"),
        ("y = Transpose<perm = [0, 0]>(x)", "Transpose node 'y'"),
    ],
)
def test_an_inconsistent_model_is_an_error(nodes, words):
    with pytest.raises(pf.InvalidArgument, match=words):
        Session(parsed(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}"))


@pytest.mark.parametrize("dims", [(3, 401), (-3, -400), (1 << 40, 1 << 40)])
def test_weights_that_do_not_fill_their_shape_are_an_error(dims):
    model, _ = product()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(pf.InvalidArgument, match=r"'stored0'.*does not fit"):
        Session(model.SerializeToString())


def test_a_model_cut_short_anywhere_is_an_error():
    data = product(2)[0].SerializeToString()
    for length in range(len(data)):
        with pytest.raises(pf.InvalidArgument, match=r"truncated|inconsistent"):
            Session(data[:length])


def test_a_model_with_any_byte_changed_runs_or_is_an_error():
    data = product(2)[0].SerializeToString()
    for at in range(len(data)):
        for flip in (1, 0x80):
            with contextlib.suppress(pf.Error):
                Session(data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]).run(None, {"x": X})


def test_a_name_that_is_not_text_is_an_error():
    with pytest.raises(pf.InvalidArgument, match="not UTF-8"):
        model = parsed("g (float[2, 3] x) => (float[2, 3] cafe) { cafe = Neg(x) }")
        Session(model.SerializeToString().replace(b"cafe", b"caf\xe9"))


def test_an_input_without_a_type_is_an_error():
    model, _ = product()
    model.graph.input[0].ClearField("type")
    with pytest.raises(pf.InvalidArgument, match="no element type"):
        Session(model).run(None, {"x": X.astype(np.float64)})


def test_a_function_that_lacks_its_output_is_an_error():
    text = """g (float[2, 3] x) => (float[2, 3] y) { y = own.Forget(x) }
        <domain: "own", opset_import: ["": 21]> Forget (a) => (b) { c = Neg(a) }"""
    with pytest.raises(pf.InvalidArgument, match="never defines its output 'b'"):
        Session(parsed(text, '"": 21, "own": 1'))


def test_a_result_beyond_any_address_is_an_error():
    with pytest.raises(pf.InvalidArgument, match="Pad node"):
        result_of("Pad", X, ints(*[1 << 62] * 4))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("kind", ["MatMul", "Gemm"])
def test_products_of_integers_wrap(kind, dtype):
    x = np.array([[np.iinfo(dtype).max - 2] * 3, [1, 2, 3], [np.iinfo(dtype).min] * 3], dtype)
    np.testing.assert_array_equal(np.reshape(result_of(kind, x, x.T), (3, 3)), x @ x.T, strict=True)


def test_what_is_not_a_model_is_an_error(tmp_path):
    for given, words in [(7, "must be a path"), (tmp_path, "regular"), (tmp_path / "a", "No such")]:
        with pytest.raises(pf.InvalidArgument, match=words):
            Session(given)


@pytest.fixture(params=["read", "mapped"])
def saved(request, tmp_path, monkeypatch):
    """A model with external data, in a folder of its own."""
    if request.param == "mapped":
        monkeypatch.setattr(files, "_MAPPED_FROM", 1)
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(product()[0], path, save_as_external_data=True, location="weights")
    return path


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_found_beside_the_model(saved):
    (saved.parent / "inner").mkdir()
    (saved.parent / "inner" / "link").symlink_to("../weights")
    for location in ("weights", "inner/../weights", "inner/link"):
        relocate(saved, location=location)
        assert_close(Session(str(saved)).run(None, {"x": X}), [product()[1]])


@pytest.mark.parametrize("location", ["../copy", "link", "up/copy", "absolute", "../model2/copy"])
def test_external_data_outside_the_folder_is_refused(saved, location):
    outside = saved.parent.parent
    (outside / "model2").mkdir()
    for copy in (outside / "copy", outside / "model2" / "copy"):
        copy.write_bytes((saved.parent / "weights").read_bytes())
    (saved.parent / "link").symlink_to(outside / "copy")
    (saved.parent / "up").symlink_to(outside)
    relocate(saved, location=str(outside / "copy") if location == "absolute" else location)
    with pytest.raises(pf.InvalidArgument, match="outside the model's folder"):
        Session(saved)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"offset": "4"}, "truncated"),
        ({"offset": "-4"}, "truncated"),
        ({"length": "8"}, "does not fit"),
        ({"location": "missing"}, "cannot be read"),
    ],
)
def test_external_data_that_is_not_all_there_is_an_error(saved, entries, words):
    relocate(saved, **entries)
    with pytest.raises(pf.InvalidArgument, match=words):
        Session(saved)


@pytest.mark.parametrize("text", [b"weights", b"4800"])
def test_external_data_whose_place_is_not_text_is_an_error(saved, text):
    saved.write_bytes(saved.read_bytes().replace(text, b"\xff" + text[1:]))
    with pytest.raises(pf.InvalidArgument, match="not UTF-8"):
        Session(saved)


def test_a_model_in_memory_has_no_external_data(saved):
    with pytest.raises(pf.InvalidArgument, match="no folder"):
        Session(saved.read_bytes())


def test_a_mapped_file_may_be_removed_but_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAPPED_FROM", 1)
    (model, expected), paths = product(), [tmp_path / "removed", tmp_path / "overwritten"]
    for path in paths:
        path.write_bytes(model.SerializeToString())
    removed, overwritten = map(Session, paths)
    os.remove(paths[0])
    paths[1].write_bytes(b"")
    assert_close(removed.run(None, {"x": X}), [expected])
    with pytest.raises(pf.Error, match="has changed since"):
        overwritten.run(None, {"x": X})


def test_a_session_keeps_nothing_of_a_proto_that_is_changed_later():
    model, expected = product()
    session = Session(model)
    model.graph.initializer[0].raw_data = bytes(4800)
    assert_close(session.run(None, {"x": X}), [expected])


def test_a_session_is_not_pickled():
    with pytest.raises(pf.Unsupported, match="Make another"):
        pickle.dumps(Session(product()[0]))
    with pytest.raises(pf.Unsupported, match="Keep its name"):
        pickle.dumps(Session(product()[0]).get_inputs())


def test_the_backend_runs_models_and_nodes():
    model, expected = product()
    assert issubclass(Backend, onnx.backend.base.Backend)
    assert Backend.supports_device("CPU") and not Backend.supports_device("TPU")
    for inputs in ([X], {"x": X}, X):
        assert_close(Backend.run_model(model, inputs), [expected])
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.INT8)
    assert_close([Backend.run_node(node, [X + 0.9])["y"]], [X.astype(np.int8)])
    with pytest.raises(pf.InvalidArgument, match="inputs has 2 entries"):
        Backend.prepare(model).run([X, X])


def test_without_the_onnx_package_the_error_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; import primforge.onnx"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install ".[onnx]"' in printed
