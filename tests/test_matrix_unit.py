"""Products and convolutions on AMX, and the choice of that row."""

from unittest import mock

import pytest

from primforge.bench import reference
from primforge.core import system
from primforge.targets.cpu import instruction_sets
from tests.support.compare import INSTRUCTION_SETS, Blocked, Call, Operand, Strided
from tests.support.guarded import check_guarded
from tests.support.layers import LAYERS, NUMBERS, Layer, Numbers
from tests.support.matrix_unit import CONFIGURATION, NAME, WITHOUT

needs_the_rest_of_the_row = pytest.mark.skipif(
    not {NAME, WITHOUT} & set(INSTRUCTION_SETS), reason="only the matrix unit is emulated"
)


def product(rows, depth, columns, source, stored, fill, left=Strided(), right=None, **more):  # noqa: B008
    role = "fixed" if right else "constant"
    arguments = {
        "src": Operand((rows, depth), source, fill, left),
        "weights": Operand((depth, columns), stored, fill, right or Strided(), role=role),
    }
    return Call("matmul", arguments | more, style="class")


SHIFTED = {"src_zero_point": 7, "weights_zero_point": Operand((1, 130), "s8", "varied")}
POISONED_PANELS = Blocked((1, 0), ((1, 32), (0, 2)))
CALLS = {
    "a short strip": product(5, 256, 64, "u8", "s8", "bits"),
    "halves that share a row": product(67, 132, 48, "s8", "u8", "bits"),
    "zero points and chunks": product(35, 3301, 130, "s8", "s8", "bits", **SHIFTED),
    "rows that run backward": product(
        41, 96, 33, "bf16", "bf16", "special", Strided(steps=(-1, 1)), Strided((1, 0))
    ),
    "half of a last word": product(17, 133, 100, "bf16", "bf16", "small", right=POISONED_PANELS),
    "compressed weights": product(
        20, 1120, 16, "bf16", "s4", "small", post_ops=[reference.Eltwise("relu")], dtype="bf16"
    ),
    "padding and a zero point": Layer((2, 64, 7, 9), 48, 3, padding=1).call(
        numbers=Numbers("s8", "s8", "s32"), src_zero_point=-5
    ),
    "ragged runs from planes": LAYERS["line"].call(
        ("plain", "plain"), "fixed", NUMBERS["bf16"], fill="special"
    ),
    "strides, and a zero point that no byte holds": Layer((1, 64, 11, 9), 48, 3, 2, 1).call(
        numbers=Numbers("s8", "s8", "s32"), src_zero_point=-500
    ),
    "chunks of taps": LAYERS["deep"].call(numbers=NUMBERS["u8"]),
}


@needs_the_rest_of_the_row
@pytest.mark.parametrize("name", CALLS)
def test_results_are_right_and_stay_in_bounds(name):
    for at_end in (True, False):
        seen = check_guarded(CALLS[name], CONFIGURATION, at_end)
        assert seen & {"matrix_unit_product", "matrix_unit_windows"}


@needs_the_rest_of_the_row
@pytest.mark.parametrize(
    "layer",
    [
        Layer((1, 64, 9, 9), 64, 3, strides=1000, padding=1),
        Layer((1, 64, 9, 9), 64, 3, 16, 600, 36),
    ],
    ids=["windows", "taps"],
)
def test_what_lies_far_apart_is_left_to_the_vectors(layer):
    seen = check_guarded(layer.call(numbers=NUMBERS["u8"]), CONFIGURATION, at_end=True)
    assert "window_product" in seen


@pytest.mark.parametrize(
    ("ceiling", "is_permitted", "chosen"),
    [
        ("DEFAULT", True, NAME),
        ("DEFAULT", False, WITHOUT),
        ("AVX10_2", True, WITHOUT),
        ("AVX10_1_512_AMX", True, NAME),
        (NAME, True, NAME),
        (NAME, False, WITHOUT),
    ],
)
def test_the_row_must_be_allowed_and_permitted(ceiling, is_permitted, chosen):
    rows = [row for row in instruction_sets.INSTRUCTION_SETS if row.architecture == "x86_64"]
    with (
        mock.patch.object(instruction_sets, "_rows_of_this_processor", return_value=rows),
        mock.patch.object(system, "permits_tiles", return_value=is_permitted) as asked,
    ):
        assert instruction_sets.choose(ceiling).name == chosen
    assert asked.called == (ceiling != "AVX10_2"), "asking changes the process"
