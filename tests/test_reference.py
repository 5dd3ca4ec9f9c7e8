"""Every kernel is judged by the reference, so that is judged by arithmetic done another way."""

import bisect
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from primforge.bench import reference
from primforge.core.dtypes import DTYPES
from tests.support.compare import Blocked, assert_matches, sample

INF, NAN = np.inf, np.nan


def converted(values, dtype):
    return reference.convert(np.array(values), dtype).astype(np.float64).tolist()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8_e4m3", "f8_e5m2", "f4_e2m1"])
def test_conversion_finds_the_nearest_code_and_breaks_ties_to_even(dtype):
    row = DTYPES[dtype]
    codes = np.arange(2 ** (row.bits - 1), dtype=f"u{row.numpy.itemsize}")
    with np.errstate(invalid="ignore"):
        grid = codes.view(row.numpy).astype(np.float64)
    grid = grid[np.isfinite(grid)]
    below, above = grid[:-1], grid[1:]
    ties, even = (below + above) / 2, np.where(np.arange(len(below)) % 2, above, below)
    nudged = [(np.nextafter(ties, 0), below), (np.nextafter(ties, INF), above)]
    for given, wanted in [(grid, grid), (ties, even), *nudged]:
        assert converted(given, dtype) == wanted.tolist()
        assert converted(-given, dtype) == (-wanted).tolist()


@pytest.mark.parametrize(
    ("dtype", "given", "wanted"),
    [
        ("f16", [65519.9, 65520, -1e9, NAN], [65504, INF, -INF, NAN]),
        ("f8_e5m2", [61439, 61440], [57344, INF]),
        ("f8_e4m3", [465, -INF, NAN], [448, -448, NAN]),
        ("f4_e2m1", [7, -INF, NAN], [6, -6, 0]),
        ("e8m0", [1.49, 1.5, 0, -4, INF, NAN], [1, 2, 2**-127, 2**-127, 2.0**127, NAN]),
        ("s4", [7.5, -9, 2.5, NAN], [7, -8, 2, 0]),
        ("u8", [-0.6, 254.5, 1e30], [0, 254, 255]),
        ("boolean", [0, -0.0, 1e-300, NAN], [0, 0, 1, 1]),
    ],
)
def test_conversion_at_the_ends_of_a_type(dtype, given, wanted):
    assert_array_equal(converted(given, dtype), wanted)


def test_64_bit_integers_convert_exactly():
    floats = np.array([2.0**63, -1e30, 2.0**62, 2.0**64])
    assert reference.convert(floats, "s64").tolist() == [2**63 - 1, -(2**63), 2**62, 2**63 - 1]
    assert reference.convert(floats, "u64").tolist() == [2**63, 0, 2**62, 2**64 - 1]
    assert reference.convert(np.uint64([2**64 - 1, 5]), "s64").tolist() == [2**63 - 1, 5]


@pytest.mark.parametrize(("dtype", "digits"), [("f32", 24), ("bf16", 8)])
def test_a_long_integer_is_rounded_once(dtype, digits):
    tie = 2**62 + 2 ** (62 - digits)
    grid = [2**62, 2**62 + 2 ** (63 - digits)]
    given = [tie - 1, tie, tie + 1]
    assert converted(given, dtype) == [grid[bisect.bisect_left([tie], each)] for each in given]


DEFINITIONS = {
    "relu": lambda x: max(x, 0),
    "abs": abs,
    "clip": lambda x: x,
    "clip_v2": lambda x: x,
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "exp": math.exp,
    "gelu_erf": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "hardsigmoid": lambda x: min(max(x + 3, 0), 6) / 6,
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "linear": lambda x: x,
    "log": lambda x: math.log(x) if x > 0 else NAN,
    "logistic": lambda x: 1 / (1 + math.exp(-x)),
    "mish": lambda x: x * math.tanh(math.log(1 + math.exp(x))),
    "pow": lambda x: x,
    "round": round,
    "soft_relu": lambda x: math.log(1 + math.exp(x)),
    "sqrt": lambda x: math.sqrt(x) if x > 0 else NAN,
    "square": lambda x: x * x,
    "swish": lambda x: x / (1 + math.exp(-x)),
    "tanh": math.tanh,
}


@pytest.mark.parametrize("algorithm", reference.ACTIVATIONS)
def test_activations_agree_with_their_textbook_forms(algorithm):
    points = [-3.5, -2.5, -0.3, 0.5, 1.5, 4.0]
    got = reference.eltwise(np.array(points), algorithm).values
    assert_allclose(got, [DEFINITIONS[algorithm](x) for x in points], 1e-11)


def test_a_quantized_product_agrees_with_loops_over_fractions():
    src, weights = sample((2, 4), "u8", "varied"), sample((4, 3), "s8", "varied")
    scale, zero, bias = sample((2, 3), "f32", "powers"), sample((3,), "s8"), sample((3,))
    got = reference.matmul(
        src,
        weights,
        bias,
        src_zero_point=3,
        weights_scale=scale,
        weights_zero_point=zero,
        post_ops=[reference.Eltwise("abs")],
        dst_scale=512.0,
        dst_zero_point=-5,
        dtype="s8",
    ).values
    for row, column in np.ndindex(2, 3):
        terms = [
            (int(src[row, k]) - 3)
            * (int(weights[k, column]) - int(zero[column]))
            * Fraction(float(scale[k // 2, column]))
            for k in range(4)
        ]
        assert got[row, column] == min(127, round(abs(sum(terms) + int(bias[column])) / 512 - 5))


@pytest.mark.parametrize(
    ("algorithm", "wanted"),
    {
        **{"sum": -1, "max": 3, "min": -4, "mul": -12, "mean": -0.5},
        **{"norm_lp_max": 5, "norm_lp_sum": 6},
        **{"norm_lp_power_p_max": 25, "norm_lp_power_p_sum": 36},
    }.items(),
)
def test_reductions_of_two_numbers(algorithm, wanted):
    assert reference.reduction(np.float32([3, -4]), algorithm, eps=11.0).values == wanted


def in_f32(name):
    """Arguments, and the result by NumPy's own f32 arithmetic."""
    x, weights = sample((9, 50), "f32", "normal"), sample((50, 7), "f32", "normal")
    powers = np.exp(x - x.max(1, keepdims=True))
    centred = x - x.mean(1, keepdims=True)
    return {
        "matmul": ((x, weights), x @ weights),
        "inner_product": ((x.reshape(9, 5, 10), weights.T.reshape(7, 5, 10)), x @ weights),
        "reduction": ((x, "norm_lp_sum", 1), np.linalg.norm(x, axis=1)),
        "softmax": ((x,), powers / powers.sum(1, keepdims=True)),
        "layer_norm": ((x,), centred / np.sqrt(x.var(1, keepdims=True) + np.float32(1e-5))),
        "eltwise": ((x, "tanh"), np.tanh(x)),
        "binary": ((x, x[0], "div"), x / x[0]),
        "sum": (([x, centred], [0.5, 3.0]), x / 2 + 3 * centred),
        "concat": (([x, centred], 1), np.hstack([x, centred])),
    }[name]


@pytest.mark.parametrize(
    "name",
    "matmul inner_product reduction softmax layer_norm eltwise binary sum concat".split(),  # noqa: SIM905
)
def test_the_bound_admits_f32_rounding_and_nothing_much_larger(name):
    arguments, got = in_f32(name)
    expected = getattr(reference, name)(*arguments)
    assert_matches(got, expected)
    assert expected.wrong(got + np.float32(3e-5) * abs(got).max()).all()
    assert expected.wrong(np.full_like(got, NAN)).all()


def test_whole_numbers_are_checked_exactly():
    expected = reference.matmul(sample((5, 3000)), sample((3000, 4)), src_scale=0.25)
    assert expected.wrong(np.nextafter(expected.values, np.float32(INF))).all()


def test_a_tie_may_fall_either_way_only_after_rounding_errors():
    def admitted(scale):
        expected = reference.reorder(np.float32([2.5 / scale]), src_scale=scale, dtype="s8")
        return [each for each in range(5) if not expected.wrong(np.int8([each]))]

    assert admitted(0.5) == [2]
    assert admitted(0.1) == [2, 3]


def test_integer_sums_keep_all_64_bits():
    given = np.uint64([2**63, 2**53, 1])
    assert reference.reduction(given, "sum").values.item() == 2**63 + 2**53 + 1
    assert reference.matmul(given, np.uint64([1, 1, 3])).values.item() == 2**63 + 2**53 + 3


def test_the_tests_own_blocked_layout():
    layout = Blocked((1, 0), ((1, 2),))
    assert layout.tag == "Ba2b"
    assert layout.places((2, 3)).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
