"""Building, calling, cutting and pickling graphs, and what is refused."""

import copy
import gc
import inspect
import mmap
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import primforge as pf
from primforge.core import system
from primforge.graph import CompiledGraph, Graph, constants
from tests.support.graphs import OneByOne, assert_close, built, checked_steps, normal, steps_of
from tests.support.processes import run_python

X, W, B = normal(6, 32), normal(32, 32) / 6, normal(32)
ROWS = pf.Desc((None, 32), "f32")
FROZEN = Path(__file__).parent / "data" / "version_1_graph.bin"


def block(g, x):
    return g.layer_norm(g.binary(g.matmul(x, W, B), x, "add"))


def expected(x):
    return block(OneByOne(), x)


def test_every_function_is_a_method():
    functions = {name for name in pf.__all__ if inspect.isfunction(getattr(pf, name))}
    others = {"asarray", "engines", "get_num_threads", "set_num_threads"}
    assert {name for name in functions if not hasattr(Graph, name)} == others


def test_keywords_and_records():
    def model(g, x):
        norm, packed = g.layer_norm(x, save=True), g.quantize(x, "s8", -1)
        assert packed.zero_point is None
        post_ops = [pf.post.binary("add", norm.dst)]
        y = g.matmul(packed.dst, W, src_scale=packed.scale, post_ops=post_ops)
        return y, norm.variance, packed.dst, g.sum([x, y], [2.0, 3.0])

    checked_steps(model, X)


def test_outputs_may_be_inputs_constants_or_the_same_value():
    def model(g, x):
        y = g.eltwise(x, "relu")
        return x, y, y, g.permute(y, (1, 0)), g.eltwise(B, "abs"), g.expand(B, (2, 32))

    checked_steps(model, X, tolerance=0)


def test_a_layout_is_kept_only_for_an_output():
    def model(g, x):
        return g.reorder(x, layout="ba"), g.reorder(x, layout="aB8b"), g.eltwise(x, "abs")

    compiled = built(model, X.T.copy().T).compile()
    result = compiled(X)
    assert result.y0.flags.f_contiguous
    assert result.y2.flags.c_contiguous
    assert result.y1.desc == compiled.desc("y1") == pf.Desc(X.shape, "f32", "aB8b")
    assert_close(result.y1.numpy(), X, 0)


def test_run_time_sizes_share_packed_weights():
    def model(g, x):
        y = g.reshape(block(g, x), (None, 4, -1))
        assert (y.shape, y.dtype) == ((None, 4, 8), "f32")
        return y

    compiled, held = built(model, ROWS).compile(), set()
    assert compiled.desc("y0") == pf.Desc((None, 4, 8), "f32")
    assert steps_of(compiled) == ["matmul + add", "layer_norm"]
    for rows in (1, 6, 0, 6):
        assert_close(compiled(X[:rows]).y0, expected(X[:rows]).reshape(rows, 4, 8))
        held.update(id(each.array) for each in compiled._latest.constants.values())
    assert len(held) == 2


def test_sizes_that_disagree_at_run_time():
    compiled = built(lambda g, x, y: g.binary(x, y, "add"), ROWS, ROWS).compile()
    with pytest.raises(pf.InvalidArgument, match=r"graph: .*\(6, 32\).*\(4, 32\)"):
        compiled(X, X[:4])


def test_a_value_beyond_any_memory_is_refused():
    graph = built(lambda g, x: g.resampling(x, "nearest", (1 << 62,)), X[None])
    with pytest.raises(pf.OutOfMemory, match="resampling gives a tensor"):
        graph.compile()


def test_constants_are_copied_by_compile():
    weights = W.copy()
    compiled = built(lambda g, x: g.matmul(x, weights), ROWS).compile()
    weights[:] = 0
    assert_close(compiled(X).y0, X @ W)


def test_mapped_weights_are_packed_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "_PIECE_BYTES", 4096)
    weights = normal(150, 70)
    (tmp_path / "weights").write_bytes(b"?" + weights.tobytes())
    with (tmp_path / "weights").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped = np.frombuffer(memory, np.float32, offset=1).reshape(weights.shape)
    checked_steps(lambda g, x, y: (g.matmul(x, mapped), g.matmul(y, mapped.T)), weights.T, weights)


@pytest.mark.skipif(not system.IS_LINUX, reason="it reads /proc")
def test_the_neighbours_of_packed_weights_do_not_stay_mapped(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(W.tobytes() * 64)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped = np.frombuffer(memory, np.float32).reshape(64, *W.shape)[29]
    assert_close(built(lambda g, x: g.matmul(x, mapped), X).compile()(X).y0, X @ W)
    entry = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    assert entry.partition("Rss:")[2].split()[0] == "0"


def test_any_string_names_an_input():
    graph = Graph()
    out, other = (graph.input(name, ROWS) for name in ("out", "self"))
    graph.output("a/b", graph.binary(out, other, "sub"))
    assert_close(getattr(graph.compile()(self=X, out=2 * X), "a/b"), X, 0)


def test_out_may_be_an_input():
    def model(g, x):
        return block(g, x), g.softmax(x)

    x = X.copy()
    result = built(model, X).compile()(x, out={"y0": x})
    assert result.y0 is x
    assert_close(x, expected(X))
    assert_close(result.y1, pf.softmax(X))


@pytest.fixture(params=["cpu", "cuda", "opencl"])
def engine(request):
    if request.param not in {str(each).partition(":")[0] for each in pf.engines()}:
        pytest.skip(f"{request.param} is not available")
    return request.param


def test_bind_reads_current_values_where_they_lie(engine):
    x = pf.asarray(np.zeros_like(X), engine)
    run = built(block, ROWS).compile("cpu" if engine == "cpu" else None).bind(x)
    gc.collect()
    pf.reorder(X, out=x)
    assert run() is run()
    assert run().y0.engine == x.engine
    assert_close(run().y0.numpy(), expected(X))


def test_large_results_are_recycled_only_once_they_are_dropped():
    x = normal(9000, 32)
    compiled = built(lambda g, x: g.eltwise(x, "abs"), x).compile()
    row, address = compiled(x).y0[7], compiled(2 * x).y0.ctypes.data
    assert compiled(3 * x).y0.ctypes.data == address
    assert_close(row, abs(x[7]), 0)


def test_threads_share_a_graph():
    compiled, inputs = built(block, ROWS).compile(), [normal(200 + at, 32) for at in range(4)] * 8
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs), strict=True):
            assert_close(result.y0, expected(x))


def test_a_log_is_not_upset_by_a_graph():
    script = """
        from primforge.graph import Graph
        graph, ones = Graph(), np.ones(3, np.float32)
        x = graph.input("x", pf.Desc.of(ones))
        graph.output("y", graph.binary(x, graph.map(lambda each: each * 2, ones), "add"))
        compiled = graph.compile()
        try:
            compiled(ones[:2])
        except pf.InvalidArgument:
            print(compiled(ones).y.tolist())
    """
    assert run_python(script, PRIMFORGE_VERBOSE="all").endswith("[3.0, 3.0, 3.0]")


def test_accounts():
    graph = built(block, X)
    compiled = graph.compile("cpu")
    assert compiled.implementation.startswith("cpu:")
    assert compiled.source().count("define ") == 2
    assert [label for label, _, _ in compiled._profile(x0=X)] == steps_of(compiled)
    assert graph.dot().count("shape=box") == 3
    assert compiled.dot().count("shape=box") == 2
    assert 'label="matmul + add\\nf32 (6, 32)"' in compiled.dot()


def test_partitions_run_in_order_around_opaque_nodes():
    def model(g, x):
        y = block(g, x)
        values, order = g.opaque("sort", [y, B], [ROWS, pf.Desc((None, 32), "s64")])
        again = g.opaque("double", [values], ROWS)
        return g.binary(g.binary(again, y, "add"), B, "mul"), order, g.eltwise(x, "abs")

    graph, tensors = built(model, ROWS), {"x0": X}
    ours = {"sort": lambda y, b: (np.sort(y + b), np.argsort(y)), "double": lambda y: [2 * y]}
    for each in (partitions := graph.partitions()):
        given = [tensors[name] for name in each.inputs]
        if each.supported:
            tensors |= vars(each.compile()(*given))
        else:
            tensors |= zip(each.outputs, ours[each.name](*given), strict=True)
    assert [each.name for each in partitions] == [None, "sort", None, "double", None]
    assert_close(tensors["y0"], (2 * np.sort(expected(X) + B) + expected(X)) * B)
    assert_close(tensors["y1"], np.argsort(expected(X)))
    assert_close(tensors["y2"], abs(X))
    for refused in (graph, partitions[1]):
        with pytest.raises(pf.Unsupported, match="opaque"):
            refused.compile()


def test_partitions_refuse_a_name_with_two_meanings_and_pickling():
    graph = Graph()
    x = graph.input("x", ROWS)
    graph.output("y", graph.binary(graph.opaque("sort", [x], ROWS), x, "add"))
    with pytest.raises(pf.Unsupported, match="compile"):
        pickle.dumps(graph.partitions()[1])
    graph.output("x", graph.eltwise(x, "abs"))
    with pytest.raises(pf.InvalidArgument, match="both an input and an output"):
        graph.partitions()


def test_a_long_chain_of_constants_is_freed_quietly(monkeypatch):
    def model(g, x):
        bias = B
        for _ in range(1100):
            bias = g.slice(bias, slice(None, None, -1))
        return g.binary(x, g.eltwise(bias, "abs"), "add")

    monkeypatch.setattr("sys.unraisablehook", (complaints := []).append)
    checked_steps(model, X)
    gc.collect()
    assert not complaints


def everything(g, x):
    y = g.map(lambda a, b: pf.math.erf(a) * b, g.layer_norm(x, save=True).mean, 2.0)
    y = g.expand(g.reshape(g.slice(y, slice(None, None, -1)), (1, -1)), (3, None))
    return g.permute(y, (1, 0)), g.matmul(x, W, post_ops=[pf.post.eltwise("relu")], layout="ba")


def test_a_pickle_holds_only_the_description():
    compiled = built(everything, ROWS).compile("cpu")
    stored = pickle.dumps(compiled)
    assert b"primforge.graph." not in stored
    assert b"primforge.api" not in stored
    for other in (pickle.loads(stored), copy.deepcopy(compiled)):
        assert other.desc("y1") == compiled.desc("y1")
        for name, wanted in vars(compiled(X)).items():
            assert_close(getattr(other(X), name), wanted, 0)


def test_the_first_format_gives_its_stored_results():
    """The file was written once. Never write it again: if this fails, users' files fail too."""
    stored, x, wanted = pickle.loads(FROZEN.read_bytes())
    names = {text for code, text, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert names == {"primforge.graph CompiledGraph", "primforge Desc", "primforge Tensor"}
    compiled = pickle.loads(stored)
    results = vars(compiled(np.array(*x)))
    assert results.keys() == wanted.keys()
    for name, each in wanted.items():
        assert_close(results[name], np.array(*each))
    assert compiled.desc("columns") == pf.Desc((None, 6), "f32", "ba")


def test_damaged_and_later_pickles_are_refused():
    state = built(everything, X).compile().__getstate__()
    with pytest.raises(pf.Unsupported, match="later primforge"):
        object.__new__(CompiledGraph).__setstate__(state | {"version": 2})
    nodes = state["nodes"]
    changed = [("reshape", 0, (7, 32)), ("part", 0, "dst"), ("permute", 99, (0,)), ("call", "", {})]
    for damage in (*({"nodes": [nodes[0], each]} for each in changed), {"outputs": None}):
        with pytest.raises(pf.InvalidArgument, match="damaged"):
            object.__new__(CompiledGraph).__setstate__(state | damage)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda g, x: g.matmul(x, W[:5]), r"matmul: src is \(6, 32\) and weights is \(5, 32\)"),
        (lambda g, x: g.matmul(x, ROWS), "weights is Desc.*graph.input"),
        (lambda g, x: g.matmul(x, scipy.sparse.csr_array(W)), "opaque"),
        (lambda g, x: g.softmax(x, out=X), "out is given"),
        (lambda g, x: g.softmax(x, post_ops=[pf.post.sum()]), "has no out"),
        (lambda g, x: g.softmax(Graph().input("x", ROWS)), "another graph"),
        (lambda g, x: g.input("x", ROWS), "which another has"),
        (lambda g, x: g.input(3, ROWS), "must be a string"),
        (lambda g, x: g.input("y", X), "must be a Desc"),
        (lambda g, x: g.input("y", pf.Desc.csr((2, 2), "f32")), "sparse"),
        (lambda g, x: g.reshape(x, (5, -1)), "same number of elements"),
        (lambda g, x: g.reshape(x, (6, 32, None)), "no such axis"),
        (lambda g, x: g.permute(x, (0, 0)), "each axis of x once"),
        (lambda g, x: g.expand(x, (3, 32)), "must be 1 or"),
        (lambda g, x: g.slice(x, 0), "must be a slice"),
        (lambda g, x: g.slice(x, slice(0, 4, 0)), "no step is 0"),
        (lambda g, x: g.map(abs), "operands is empty"),
        (lambda g, x: g.map(lambda a, b: a + b, x, X[:5]), "equal or 1"),
        (lambda g, x: g.opaque("sort", x, ROWS), "list of values"),
        (lambda g, x: g.compile(), "no output"),
        (lambda g, x: pickle.dumps(g), "compile"),
        (lambda g, x: pf.softmax(x), "src is"),
    ],
)
def test_mistakes_in_building(step, message):
    graph = Graph()
    with pytest.raises(pf.Error, match=message):
        step(graph, graph.input("x", pf.Desc.of(X)))


@pytest.mark.parametrize("desc", [ROWS, pf.Desc.of(X)], ids=["varying", "fixed"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run(), "'x0' is missing"),
        (lambda run: run(X, X), "2 are given by position"),
        (lambda run: run(X, x0=X), "given twice"),
        (lambda run: run(X, z=X), "'z' is not one of them"),
        (lambda run: run(X.astype(np.float64)), "input 'x0' is f64"),
        (lambda run: run(X[:, :8]), r"input 'x0' has shape \(6, 8\)"),
        (lambda run: run.bind(X[0]), r"input 'x0' has shape \(32,\)"),
        (lambda run: run("text"), "input 'x0' is 'text'"),
        (lambda run: run(X, out={"y": X.copy()}), "a key of out"),
        (lambda run: run(X, out=X[:3].copy()), r"out has f32 of shape \(3, 32\)"),
        (lambda run: run(X, out=np.broadcast_to(X, X.shape)), "read-only"),
        (lambda run: run.desc("y"), "Did you mean 'y0'"),
    ],
)
def test_mistakes_in_calling(desc, call, message):
    with pytest.raises(pf.InvalidArgument, match=message):
        call(built(block, desc).compile())
