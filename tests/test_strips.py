"""Narrow groups in strips, and deconvolutions in phases, which otherwise need large tensors."""

import pytest

from primforge.api import dispatch
from primforge.schedule.gpu import strips, window_phases
from tests.support.convolution_cases import Case, launches

SIXTEEN = {"padding": 1, "groups": 16}
CASES = {
    "line": Case((2, 3, 23), (3, 1, 3), {"strides": 3, "padding": 1, "groups": 3}, "f32"),
    "depthwise": Case((2, 16, 9, 19), (16, 1, 3, 3), SIXTEEN),
    "planar": Case((2, 16, 11, 9), (16, 1, 5, 3), SIXTEEN | {"strides": 2}, "f32", is_last=False),
    "multiplied": Case((2, 16, 7, 9), (48, 1, 2, 3), SIXTEEN | {"dilation": 2}, "bf16"),
    "groups_of_4": Case((2, 64, 7, 13), (64, 4, 3, 3), SIXTEEN | {"strides": (1, 2)}, "f32"),
    "gaps": Case((2, 6, 9, 14), (9, 6, 1, 2), {"strides": (2, 3)}, "f64"),
    "volume": Case((1, 8, 5, 6, 7), (3, 8, 2, 3, 3), {"padding": ((0, 1), (2, -1), (1, 1))}, "f32"),
}
# A processor that stands in for a GPU takes seconds to compile each case.
WAYS = [("opencl", "line"), *(("cuda", name) for name in CASES)]


@pytest.fixture(autouse=True)
def _even_if_small(monkeypatch):
    for schedule in (strips, window_phases):
        monkeypatch.setattr(schedule, "_FEWEST_PRODUCTS", 1)
    dispatch.reset()
    yield
    dispatch.reset()


@pytest.mark.parametrize(("device", "name"), WAYS[1:], indirect=["device"])
def test_forward(device, name):
    assert launches(CASES[name].check_forward(device), "window_strips") == 1


@pytest.mark.parametrize(("device", "name"), WAYS, indirect=["device"])
def test_both_gradients_leave_out_the_taps_that_miss(device, name):
    layer = CASES[name].check_backward(device, with_infinities=True)
    assert launches(layer, "strip_gradient") == 1
    assert launches(layer, "window_strips") >= 1
    assert launches(layer, "direct_window") == launches(layer, "implicit_product") == 0


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_planar_source_with_many_uses_is_first_interleaved(device):
    layer = Case((4, 32, 32, 32), (64, 32, 3, 3), {"padding": 1}, "f64", False).check_forward(
        device
    )
    assert "interleave the source" in layer.explain()
