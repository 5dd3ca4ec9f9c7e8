"""ONNX's operators against its reference evaluator, and at edges that its own tests leave out.

All of those run by tools/onnx_conformance.py, which takes minutes.
"""

import math
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import primforge as pf
from primforge.onnx import Session
from tests.support.onnx_models import Net, assert_agrees, assert_close, ints, result_of, single

ROOT = Path(__file__).parent.parent
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


def case(kind, *arrays, **options):
    return pytest.param(kind, arrays, options, id=kind)


BOX, IMAGE, HEADS = floats(3, 5, 37), floats(2, 4, 7, 9), floats(2, 4, 5, 8)
WHOLE = RANDOM.integers(-100, 100, (3, 37))
TENTH = np.float32(0.1)

MOVEMENT = [
    case("Gather", BOX, RANDOM.integers(-37, 37, (2, 21)).astype(np.int32), axis=-1),
    case("GatherND", WHOLE, ints(2, -1, 0).reshape(3, 1), batch_dims=1),
    case("Pad", BOX, ints(0, 4, 2, 0, 1, 30), mode="reflect", fed=1),
    case("ScatterND", BOX, ints(0, 1, 2, -1, 0, 1).reshape(3, 2), floats(3, 37), reduction="add"),
    case("CumSum", WHOLE, np.int64(1), exclusive=1, reverse=1, fed=1),
    case("TopK", WHOLE // 9, ints(11), outputs=2, fed=1),
    case("Where", BOX > 0, WHOLE[0], np.int64(1 << 60)),
]
OTHERS = [
    case("ArgMin", WHOLE // 9, axis=1, select_last_index=1, keepdims=0),
    case("Attention", HEADS, HEADS[:, :2], HEADS[:, 2:], is_causal=1, opset=23),
    case("Attention", HEADS, HEADS, HEADS, floats(5, 5), softcap=2.0, opset=23),
    case("AveragePool", IMAGE, kernel_shape=(3, 2), strides=(2, 2), auto_pad="SAME_LOWER"),
    case("BitShift", codes(40), codes(40) % 8, direction="LEFT"),
    case("Cast", WHOLE * 77, to=TensorProto.INT8),
    case("Cast", BOX * 400, to=TensorProto.FLOAT8E4M3FN, saturate=0),
    case("Clip", BOX, "", TENTH, fed=1),
    case("Col2Im", floats(1, 12, 12), ints(5, 5), ints(2, 3), fed=1),
    case("Compress", BOX, BOX[0, 0] > 0, axis=2),
    case("ConvInteger", codes(1, 2, 5, 5), codes(3, 2, 2, 2), np.uint8(3), pads=(1, 0, 1, 1)),
    case("ConvTranspose", IMAGE, floats(4, 3, 3, 3), strides=(2, 2), output_padding=(1, 0), fed=1),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("DequantizeLinear", codes(3, 7, dtype=ml_dtypes.int4), floats(3, 2), block_size=4, fed=0),
    case("DynamicQuantizeLinear", BOX, outputs=3),
    case("Einsum", floats(2, 3, 3), floats(3, 5), floats(2, 5), equation="bii,ij,bj->jb"),
    case("Einsum", floats(2, 1, 3, 4), floats(5, 4, 2), equation="...ij,...jk"),
    case("Expand", floats(3, 1), ints(2, 1, 4), fed=1),
    case("Gemm", floats(4, 3), floats(5, 4), floats(5), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("GridSample", IMAGE, floats(2, 3, 5, 2), padding_mode="reflection"),
    case("Hardmax", BOX, axis=1),
    case("LayerNormalization", BOX, floats(5, 37), floats(37), axis=1, outputs=3, fed=1),
    case("LogSoftmax", BOX * 9, axis=1),
    case("MatMulInteger", codes(5, 37), codes(37, 9, dtype=np.int8), np.uint8(131), fed=1),
    case("MaxPool", IMAGE[:1, :1], kernel_shape=(2, 3), strides=(2, 2), outputs=2),
    case("Mul", WHOLE.astype(np.int8), WHOLE[0].astype(np.int8)),
    case("NonZero", WHOLE > 60),
    case("OneHot", WHOLE[:, :4] // 30, np.int64(4), np.float32([-1, 2]), axis=1),
    case("Pow", WHOLE[0], np.abs(WHOLE[1]) % 13),
    case("QuantizeLinear", np.arange(9, dtype=np.float32) / 2, np.float32(1), np.uint8(3), fed=1),
    case("ReduceLogSumExp", BOX * 50, ints(0, 2), fed=1),
    case("ReduceSum", WHOLE.astype(np.int32), ints(1), keepdims=0, fed=1),
    case("Resize", IMAGE, "", np.float32([1, 1, 2, 2]), mode="linear", fed=1),
    case("Resize", IMAGE, "", np.float32([1, 1, 0.6, 1.7]), fed=1),
    case("Resize", IMAGE, "", "", ints(2, 4, 3, 4), mode="cubic", antialias=1, fed=1),
    case("ScatterElements", BOX, ints(4, 0).reshape(2, 1, 1), floats(2, 1, 1), axis=1),
    case("Selu", BOX),
    case("Slice", BOX, ints(-1, 30), ints(-(1 << 63), 2), ints(0, 2), ints(-1, -3), fed=1),
    case("Split", BOX, axis=2, num_outputs=3, outputs=3),
    case("Tile", WHOLE, ints(2, 3), fed=1),
    case("Trilu", BOX, np.int64(-1), upper=0),
]


@pytest.mark.parametrize(("kind", "arrays", "options"), MOVEMENT + OTHERS)
def test_an_operator_matches_the_reference(kind, arrays, options):
    assert_agrees(*single(kind, *arrays, **options))


@pytest.mark.parametrize(("kind", "arrays", "options"), MOVEMENT)
def test_data_moves_on_a_device(kind, arrays, options, device):
    assert_agrees(*single(kind, *arrays, **options), engine=device)


@pytest.mark.parametrize(
    ("kind", "arrays", "options"),
    [
        case("Gather", BOX, ints(3), fed=1),
        case("GatherElements", WHOLE, ints(37).reshape(1, 1), axis=1),
        case("GatherND", BOX, ints(0, 5)),
        case("ScatterElements", WHOLE, ints(-4).reshape(1, 1), ints(0).reshape(1, 1)),
        case("ScatterND", WHOLE, ints(0, 37), np.int64(0)),
        case("ReverseSequence", WHOLE, ints(1, 38, 1), batch_axis=0, time_axis=1),
        case("TensorScatter", HEADS, HEADS[:, :, :2], ints(0, 4), opset=24),
    ],
)
def test_an_index_out_of_range_is_an_error(kind, arrays, options):
    with pytest.raises(pf.InvalidArgument, match=rf"{kind} node.*index -?\d+ is out of range"):
        result_of(kind, *arrays, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trigonometry_is_accurate_everywhere(dtype):
    largest = 1e38
    spread = np.geomspace(1e-38, largest, 2000)
    near = np.concatenate([np.arange(200) * (math.pi / 2), RANDOM.uniform(0, 3, 2000)])
    x = np.concatenate([spread, near, [1, 89, 710, np.inf, np.nan]]).astype(dtype)
    x, net = np.concatenate([x, -x]), Net()
    kinds = ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]
    source = net.input("x", dtype, x.shape)
    results = Session(net.model(*(getattr(net, it)(source) for it in kinds))).run(None, {"x": x})
    for kind, found in zip(kinds, results, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, kind.lower())(x.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(found, expected, rtol=6 * np.finfo(dtype).eps, err_msg=kind)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_of_floats_is_exact(dtype):
    left, right = (RANDOM.normal(size=(2, 500)) * 10 ** RANDOM.uniform(-37, 37, (2, 500))).astype(
        dtype
    )
    np.testing.assert_array_equal(result_of("Mod", left, right, fmod=1), np.fmod(left, right))


def test_integer_division_truncates_and_never_traps():
    lowest = -(1 << 63)
    left, right = ints(-7, 7, 5, lowest, lowest + 1), ints(2, -2, 0, -1, 1)
    for fed in (0, 2):
        assert result_of("Div", left, right, fed=fed).tolist() == [-3, -3, 0, lowest, lowest + 1]
        assert result_of("Mod", left, right, fed=fed).tolist() == [1, -1, 0, 0, 0]


@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_a_long_axis_keeps_equals_in_order(largest):
    x = RANDOM.integers(-300, 300, (2, 5001)).astype(np.float32)
    x[1, 2:] = -np.inf if largest else np.nan
    model, feeds = single("TopK", x, ints(20), largest=largest, outputs=2, fed=1)
    places = np.argsort(-x if largest else x, kind="stable")[:, :20]
    assert_close(Session(model).run(None, feeds), [np.take_along_axis(x, places, 1), places])


def test_softmax_of_an_old_opset_spans_the_trailing_axes():
    powers = np.exp(BOX)
    expected = powers / powers.sum((1, 2), keepdims=True)
    assert_close([result_of("Softmax", BOX, axis=1, opset=11)], [expected])


def test_a_quantized_product_between_pairs_runs_on_integers():
    net = Net()
    scale, zero = np.float32(0.02), np.uint8(128)
    stored = net.QuantizeLinear(net.input("x", np.float32, BOX.shape), scale, zero)
    weights = net.DequantizeLinear(codes(37, 20, dtype=np.int8), np.abs(floats(20)), axis=1)
    model = net.model(net.MatMul(net.DequantizeLinear(stored, scale, zero), weights))
    assert_agrees(model, {"x": BOX})


@pytest.mark.parametrize(
    ("bits", "depth", "has_zero_points"),
    [(4, 96, True), (4, 40, False), (2, 64, True), (8, 32, False)],
)
def test_a_product_with_weights_of_few_bits(bits, depth, has_zero_points):
    def packed(values):
        per_byte = 8 // bits
        values = np.pad(values, [(0, 0), (0, -values.shape[1] % per_byte)])
        shifted = values.reshape(len(values), -1, per_byte) << np.arange(per_byte) * bits
        return shifted.sum(-1).astype(np.uint8)

    blocks, x, bias = -(-depth // 32), floats(2, 3, depth), floats(7)
    stored, scales = RANDOM.integers(1 << bits, size=(7, blocks * 32)), floats(7, blocks)
    zeros = RANDOM.integers(1 << bits, size=(7, blocks))
    zeros = zeros if has_zero_points else np.full_like(zeros, 1 << bits - 1)
    weights = ((stored - zeros.repeat(32, 1)) * scales.repeat(32, 1))[:, :depth]
    inputs = [packed(stored).reshape(7, blocks, -1), scales.ravel()]
    inputs += [packed(zeros).ravel() if has_zero_points else "", "", bias]
    sizes = {"K": depth, "N": 7, "bits": bits, "block_size": 32}
    found = result_of("MatMulNBits", x, *inputs, fed=1, domain="com.microsoft", **sizes)
    assert_close([found], [(x @ weights.T + bias).astype(np.float32)])


def test_the_table_in_the_docs_is_current():
    pytest.importorskip("onnx", "1.24", reason="the table has the functions that 1.24 defines")
    tool = runpy.run_path(str(ROOT / "tools" / "onnx_operators.py"))
    page = (ROOT / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert tool["updated"](page) == page, "Run python tools/onnx_operators.py."
