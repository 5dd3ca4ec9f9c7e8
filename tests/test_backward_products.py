"""The gradients of convolutions and products. Whole-number data makes the checks exact."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from primforge.bench.reference import backward
from tests.support.compare import (
    CONFIGURATIONS,
    ENGINE,
    Call,
    Operand,
    Placed,
    Strided,
    assert_matches,
    assert_same,
    expected_of,
    sample,
    substitute,
    threads,
)
from tests.support.guarded import guarded
from tests.support.layers import LAYERS, LAYOUTS, Layer, Numbers
from tests.support.strategies import (
    cases,
    composite,
    inner_products,
    matmuls,
    one_in,
    operand,
    pick,
    thinned,
)
from tests.support.vision_strategies import convolutions, deconvolutions

FIELDS = ("src", "weights", "bias")
FLOATS = ["f32", "f32", "f32", "bf16", "bf16", "f16", "f64"]
MORE_LAYERS = {
    "many_pixels": Layer((4, 8, 61, 67), 16, 3, padding=1),
    "one_channel": Layer((6, 1, 8, 8), 32, 3, padding=1),
    "one_result": Layer((2, 48, 9, 9), 1, 3, padding=1),
    "many_weights": Layer((2, 272, 4, 5), 320, 3, padding=1),
    "mostly_padding": Layer((2, 32, 2, 1), 32, 5, padding=4, dilation=2),
    "depthwise_in_parts": Layer((4, 32, 45, 47), 32, 3, padding=1, groups=32),
    "merged_groups": Layer((2, 64, 9, 10), 64, 3, padding=1, groups=16),
}


def matmul_gradients(diff_dst, src, weights, bias=None, wrt=FIELDS):
    """Exact sums, by field."""
    left, right = (np.asarray(each, np.float64) for each in (src, weights))
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    upstream = np.asarray(diff_dst, np.float64)
    gradient = upstream.reshape((left @ right).shape)

    def summed(full, shape):
        padded = (1,) * (full.ndim - len(shape)) + shape
        return full.sum(tuple(axis for axis, size in enumerate(padded) if size == 1))

    found = {
        "src": summed(gradient @ right.swapaxes(-1, -2), left.shape).reshape(src.shape),
        "weights": summed(left.swapaxes(-1, -2) @ gradient, right.shape).reshape(weights.shape),
    }
    if bias is not None:
        found["bias"] = summed(upstream, bias.shape).reshape(bias.shape)
    return {field: found[field] for field in wrt}


def check(call, outs, thread_counts=(), at_end=True):
    """`call` is of the forward pass, with `diff_dst` added. Returns the kernels that ran."""
    placed, results, seen = {}, [], set()

    def place(name, given):
        placed[name] = Placed(replace(given, seed=given.seed & ~3 | (0 if at_end else 3)))
        return placed[name].values

    values = substitute(call.arguments, "", place)
    given = substitute(call.arguments, "", lambda name, _: placed[name].argument)
    written = {
        field: Placed(replace(each, seed=0 if at_end else 3), is_result=True)
        for field, each in outs.items()
    }
    function = getattr(pf, f"{call.name}_backward")
    settings = [threads(count) for count in thread_counts] or [guarded(at_end)]
    with call.configuration.selected():
        for setting in settings:
            with setting as kernels:
                out = {field: each.argument for field, each in written.items()}
                function(**given, wrt=list(outs), out=out)
            seen |= kernels or set()
            results.append({field: each.read() for field, each in written.items()})
            for each in written.values():
                each.assert_only_elements_written()
                each.reset()
    if call.name == "matmul":
        for field, sums in matmul_gradients(**values, wrt=outs).items():
            assert_same(results[0][field], reference.convert(sums, outs[field].dtype))
    else:
        dtypes = {field: each.dtype for field, each in outs.items()}
        expected = getattr(backward, call.name)(**values, wrt=list(outs), dtype=dtypes)
        for field, wanted in expected.items():
            assert_matches(results[0][field], wanted)
    for field in outs:
        assert len({each[field].tobytes() for each in results}) == 1, "the threads change the bits"
    for each in placed.values():
        each.assert_unchanged()
    return seen


@composite
def gradients_of(draw, forward):
    call = draw(forward)
    arguments = {
        name: each
        for name, each in call.arguments.items()
        if name not in ("out", "dtype", "layout")
    }
    source, shape = arguments["src"], expected_of(Call(call.name, arguments)).estimate.shape
    upstream = operand(draw, shape, [source.dtype] * 8 + FLOATS, [source.fill])
    if len(shape) == len(source.shape) and not one_in(draw, 3):
        upstream = replace(upstream, placement=source.placement)
    outs = {
        field: operand(draw, given.shape, [given.dtype, "f32"], writable=True)
        for field in FIELDS
        if (given := arguments.get(field))
    }
    outs = {
        field: each if each.dtype in FLOATS else replace(each, dtype="f32")
        for field, each in outs.items()
    }
    call = replace(call, arguments={"diff_dst": upstream, **arguments})
    return call, outs, (), pick(draw, [True, False])


@cases(5, gradients_of(convolutions(FLOATS, odds=0, fills=["small", "small", "special"])))
def test_convolution(case):
    check(*case)


@cases(3, gradients_of(deconvolutions([*FLOATS, "s8"], odds=0, fills=["small", "special"])))
def test_deconvolution(case):
    check(*case)


@cases(4, gradients_of(matmuls([*FLOATS, "s8"], odds=0)))
def test_matmul(case):
    check(*case)


@cases(3, gradients_of(inner_products(FLOATS, odds=0)))
def test_inner_product(case):
    check(*case)


def weights_gradient(layer, layout, dtype="f32", **more):
    call = layer.call((layout, layout), "fixed", Numbers(dtype, dtype, dtype), **more)
    arguments = dict(call.arguments)
    upstream = replace(arguments.pop("out"), fill=arguments["src"].fill)
    out = replace(arguments["weights"], placement=LAYOUTS[layout](len(layer.src)))
    return replace(call, arguments={"diff_dst": upstream, **arguments}), {"weights": out}


@pytest.mark.parametrize(("number", "name"), thinned(enumerate([*LAYERS, *MORE_LAYERS])))
def test_the_weights_of_layers(number, name):
    layer = (LAYERS | MORE_LAYERS)[name]
    layout = ["last", "plain", "last", "blocked", "last"][number % 5]
    dtype = ["f32", "bf16", "f32"][number % 3]
    configuration = CONFIGURATIONS[number % len(CONFIGURATIONS) * (number % 2)]
    for at_end in (True, False):
        case = weights_gradient(layer, layout, dtype, configuration=configuration)
        assert any("gradient" in kernel for kernel in check(*case, at_end=at_end))
    case = weights_gradient(layer, layout, dtype, configuration=configuration, fill="normal")
    check(*case, thread_counts=(1, 2, 3))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 7, 5), (5, 9)),
        ((7, 5), (2, 3, 5, 9)),
        ((2, 1, 7, 5), (3, 5, 9)),
        ((5,), (3, 5, 9)),
        ((3, 7, 5), (5,)),
        ((5,), (5,)),
        ((0, 7, 5), (5, 9)),
        ((3, 900, 20), (20, 33)),
    ],
    ids=str,
)
def test_matmul_sums_over_what_was_broadcast(left, right):
    shape = (np.ones(left) @ np.ones(right)).shape
    shapes = {"diff_dst": shape, "src": left, "weights": right, "bias": shape[-1:]}
    arguments = {name: Operand(each) for name, each in shapes.items()}
    kernels = check(Call("matmul", arguments), {field: arguments[field] for field in FIELDS})
    assert any("gradient" in each for each in kernels) == (900 in left), "a long sum is cut"


@pytest.mark.skipif(ENGINE != "cpu", reason="it is about the CPU's schedules")
@pytest.mark.parametrize(("dtype", "rows"), [("f32", 601), ("bf16", 602), ("bf16", 601)])
def test_a_large_matrix_of_weights_transposes_nothing(dtype, rows):
    shapes = {"diff_dst": (rows, 150), "src": (rows, 131), "weights": (131, 150)}
    arguments = {name: Operand(shape, dtype) for name, shape in shapes.items()}
    assert "weights_gradient" in check(Call("matmul", arguments), {"weights": arguments["weights"]})


def test_an_inner_product_whose_tensors_lie_differently():
    last, shapes = Strided((0, 2, 3, 1)), {"src": (4, 6, 3, 5), "weights": (7, 6, 3, 5)}
    arguments = {
        "diff_dst": Operand((4, 7)),
        "src": Operand(shapes["src"], placement=last),
        "weights": Operand(shapes["weights"]),
    }
    gaps = Strided(gaps=(0, 0, 1, 2))
    outs = {field: Operand(shape, placement=gaps) for field, shape in shapes.items()}
    check(Call("inner_product", arguments), outs)


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_an_infinity_reaches_only_the_taps_that_meet_the_source_there(groups):
    src, upstream = np.ones((2, 2, 16, 4, 4), "f")
    upstream[0, :, 0, 0] = np.inf
    weights = np.ones((16, 16 // groups, 3, 3), "f")
    got = pf.convolution_backward(upstream, src, weights, padding=1, groups=groups, wrt="weights")
    taps = np.float32([[18, 24, 18], [24, np.inf, np.inf], [18, np.inf, np.inf]])
    assert_same(got.weights, np.broadcast_to(taps, weights.shape))


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 4, 0)])
def test_no_pixels_give_zeros_and_add_nothing(shape):
    src, weights = np.ones(shape, "f"), np.ones((3, 4, 2), "f")
    upstream = np.ones((shape[0], 3, shape[2] + 1), "f")
    assert_same(pf.convolution_backward(upstream, src, weights, padding=1).weights, 0 * weights)
    out = {"weights": 7 * weights}
    pf.convolution_backward(
        upstream, src, weights, padding=1, wrt="weights", out=out, accumulate=True
    )
    assert_same(out["weights"], 7 * weights)


@pytest.mark.parametrize("name", ["convolution", "deconvolution"])
def test_accumulating(name):
    src, weights, bias = sample((2, 16, 9)), sample((16, 16, 3)), sample((16,))
    given = sample((2, 16, 9), seed=1), src, weights, bias
    expected = getattr(backward, name)(*given, padding=1)
    out = {field: sample(each.shape, seed=2) for field, each in zip(FIELDS, given[1:], strict=True)}
    before = {field: each.copy() for field, each in out.items()}
    getattr(pf, f"{name}_backward")(*given, padding=1, out=out, accumulate=True)
    for field in FIELDS:
        assert_same(out[field], before[field] + expected[field].values)


def test_many_pixels_are_summed_accurately():
    src = np.full((64, 1, 128, 128), 0.1, "f")
    got = pf.convolution_backward(np.ones_like(src), src, src[:1, :, :1, :1], wrt="weights")
    assert got.weights.item() == pytest.approx(0.1 * src.size, rel=1e-4)


@pytest.mark.parametrize("name", ["convolution", "deconvolution"])
def test_against_autograd(name):
    torch = pytest.importorskip("torch")
    theirs = torch.conv2d if name == "convolution" else torch.conv_transpose2d
    for stride, groups in itertools.product((1, 2), (1, 6)):
        shapes = (2, 12, 9, 11), (12, 12 // groups, 3, 2), (12,)
        inputs = [torch.from_numpy(sample(each)).requires_grad_() for each in shapes]
        window = {"padding": (1, 0), "dilation": (1, 2), "groups": groups}
        result = theirs(*inputs, stride=stride, **window)
        upstream = torch.from_numpy(sample(tuple(result.shape), seed=1))
        detached = [each.detach() for each in inputs]
        got = getattr(pf, f"{name}_backward")(upstream, *detached, strides=stride, **window)
        for field, wanted in zip(
            FIELDS, torch.autograd.grad(result, inputs, upstream), strict=True
        ):
            assert torch.equal(getattr(got, field), wanted)
