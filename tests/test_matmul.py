"""Matrix products. Whole-number data makes the check exact, so one dropped term shows."""

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import primforge as pf
from primforge.bench import reference
from tests.support.compare import (
    Call,
    Operand,
    Strided,
    assert_matches,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.strategies import (
    EVERY_TYPE,
    SIZES,
    cases,
    inner_products,
    matmuls,
    thinned,
)

# (M, K, N): several chunks of K, one row, one column, a long dot product, and hardly any K.
LARGE = [
    *[(150, 1100, 140), (1, 2100, 530), (5, 4200, 130), (700, 600, 1)],
    *[(2, 70_001, 3), (900, 3, 300), (1200, 70, 9), (13, 300, 1100)],
]
ORDERS = {"rows": Strided(), "columns": Strided((1, 0))}


@cases(40, matmuls(["f32"], odds=0))
def test_f32_in_any_layout(call):
    check(call)


@cases(45, matmuls(odds=3))
def test_types_and_attributes(call):
    check(call)


@cases(15, matmuls(["s8", "u8", "s8", "s32", "s4", "u4", "s16"], odds=4, fills=["bits"]))
def test_integers_of_full_range(call):
    check(call)


def test_a_scaled_sum_of_integers_does_not_wrap():
    src, weights = np.full((2, 8), 2**31 - 1, np.int32), np.full((8, 3), -(2**31), np.int32)
    assert (pf.matmul(src, weights, weights_scale=2.0**-62) == -8).all()


@cases(10, matmuls(["f32", "f32", "f64", "bf16", "f16"], odds=0, fills=["normal", "special"]))
def test_rounding_and_special_values(call):
    check(call)


@cases(25, inner_products())
def test_inner_product(call):
    check(call)


@pytest.mark.parametrize("right", ORDERS)
@pytest.mark.parametrize("left", ORDERS)
def test_every_ragged_tile(configuration, left, right):
    # The orders of the left side take turns at the sizes.
    for index, columns in list(enumerate(thinned(SIZES)))[list(ORDERS).index(left) :: len(ORDERS)]:
        for rows in (1, 2 + index % 14, 37):
            depth = SIZES[(7 * index + rows) % len(SIZES)]
            arguments = {
                "src": Operand((rows, depth), placement=ORDERS[left]),
                "weights": Operand((depth, columns), placement=ORDERS[right]),
                "out": Operand((rows, columns)),
            }
            check(Call("matmul", arguments, configuration))


@pytest.mark.parametrize("sizes", thinned(LARGE), ids=str)
def test_large_products_apply_bias_and_post_ops_once(configuration, sizes):
    rows, depth, columns = sizes
    arguments = {
        "src": Operand((rows, depth)),
        "weights": Operand((depth, columns)),
        "bias": Operand((columns,)),
        "out": Operand((rows, columns)),
        "post_ops": [reference.Sum(0.5), reference.Eltwise("abs")],
    }
    check(Call("matmul", arguments, configuration))


@cases(8, matmuls(odds=5, sizes=st.sampled_from(LARGE), styles=["function", "class"]))
def test_large_products_of_any_kind(call):
    check(call)


@cases(8, matmuls(["f32"], odds=0, fills=["normal"], sizes=st.sampled_from(LARGE)))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


def test_many_tiny_matrices(configuration):
    for size in (2, 3, 8):
        batch = Operand((700, size, size), fill="normal")
        check_on_any_threads(Call("matmul", {"src": batch, "weights": batch}, configuration))


@pytest.mark.parametrize("dtype", thinned(EVERY_TYPE))
def test_the_default_type_holds_the_product(dtype):
    src, weights = sample((3, 5), dtype), sample((5, 4), dtype)
    assert_matches(pf.matmul(src, weights), reference.matmul(src, weights))


def test_64_bit_products_are_exact():
    src, weights = np.int64([[2**31 + 1, 3], [-(2**31), 1]]), np.int64([[2**31 + 1], [-7]])
    assert_same(pf.matmul(src, weights), src @ weights)


def test_a_sum_past_32_bits_saturates():
    src, weights = np.full((2, 70_000), 255, np.uint8), np.full((70_000, 3), -128, np.int8)
    assert_array_equal(pf.matmul(src, weights), np.full((2, 3), -(2**31)))
    assert_array_equal(pf.matmul(src, weights, dtype="s64"), np.full((2, 3), -255 * 128 * 70_000))


def test_a_nan_stays_in_its_row_and_column(configuration):
    src, weights = sample((19, 21)), sample((21, 35))
    wanted = src @ weights
    src[18, 20] = weights[0, 34] = wanted[18] = wanted[:, 34] = np.nan
    assert_same(pf.matmul(src, weights), wanted)


@pytest.mark.parametrize("target", ["src", "weights", "bias"])
def test_out_may_be_an_input(target):
    names = ("src", "weights", "bias")
    given = {name: sample((150, 150), seed=seed) for seed, name in enumerate(names)}
    wanted = given["src"] @ given["weights"] + given["bias"]
    assert_same(pf.matmul(**given, out=given[target]), wanted)


def test_a_product_is_row_major_whatever_its_operands():
    src = np.asfortranarray(sample((5, 7)))
    assert pf.matmul(src, np.asfortranarray(sample((7, 6)))).flags.c_contiguous


def test_a_negative_step_survives_until_an_unsigned_result_is_stored():
    source, weights = np.array([[3, 2**63]], np.uint64), np.array([[-7, 1], [0, 1]], np.int64)
    result = pf.matmul(source, weights, np.array([25, 4], np.int8), dtype="u64")
    assert result.tolist() == [[4, 2**63 + 7]]
    shifted = pf.matmul(weights, weights, src_zero_point=2, dtype="u64")
    assert shifted.tolist() == [[63, 0], [14, 0]]


def test_a_scale_along_no_depth_is_not_read():
    scale = np.full(4, np.nan, np.float32)[:0]
    result = pf.matmul(np.ones((3, 0), np.int8), np.ones((0, 2), np.int8), src_scale=scale)
    assert result.tolist() == [[0, 0]] * 3
