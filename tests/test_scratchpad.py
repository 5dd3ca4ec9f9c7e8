"""A caller's memory for a call's temporaries."""

import numpy as np
import pytest

import primforge as pf
from tests.support.compare import fenced, sample, threads

LONG = sample((1 << 21,))
X, W = sample((200, 300)), sample((300, 500))


def long_sum(engine="cpu"):
    """It is cut into parts, whose totals are temporaries."""
    return pf.Reduction(pf.Desc.of(LONG), "sum", engine=engine)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_the_described_size_is_enough_and_is_used(count, at_end):
    with threads(count):
        product = pf.Matmul(pf.Desc.of(X), pf.Desc.of(W))
        for primitive, tensors, wanted in (
            (product, (X, W), X @ W),
            (long_sum(), [LONG], LONG.sum()),
        ):
            size = primitive.desc("scratchpad").nbytes
            memory, first = fenced(size, 0xA5, at_end)
            pad = memory[first : first + size]
            assert np.array_equal(primitive(*tensors, scratchpad=pad), wanted)
            assert (pad != 0xA5).any()


def test_it_stays_enough_when_threads_are_added():
    with threads(1):
        product = pf.Matmul(pf.Desc.of(X), pf.Desc.of(W))
        memory, first = fenced(product.desc("scratchpad").nbytes, 0, True)
        call = product.bind(X, W, scratchpad=memory[first:])
    with threads(4):
        assert np.array_equal(call(), X @ W)
        assert np.array_equal(product(X, W, scratchpad=memory[first:]), X @ W)


def test_run_time_sizes_promise_nothing_and_take_any():
    product = pf.Matmul(pf.Desc((None, 300), "f32"), pf.Desc.of(W), scratchpad="user")
    assert product.desc("scratchpad").nbytes == 0
    pad = np.zeros(1 << 24, np.uint8)
    for given in (pf.Tensor(product.desc("scratchpad")), pad):
        assert np.array_equal(product(X, W, scratchpad=given), X @ W)
    assert pad.any()


def test_one_given_to_a_function_or_at_creation():
    first, second = np.zeros((2, 1 << 22), np.float32)
    assert np.array_equal(pf.matmul(X, W, scratchpad=first), X @ W)
    assert np.array_equal(pf.Matmul(pf.Desc.of(X), pf.Desc.of(W), scratchpad=second)(X, W), X @ W)
    assert first.any() and second.any()


@pytest.mark.parametrize(
    ("pad", "rule"),
    [
        (np.zeros(8, np.uint8), "has 8 bytes"),
        (np.zeros(1 << 22, np.uint8)[::2], "contiguous"),
        (np.frombuffer(bytes(1 << 20), np.uint8), "writable"),
        ([0] * 10, "writable"),
        (LONG[5:], "overlaps src"),
        ("mine", "library"),
    ],
)
def test_refusals(pad, rule):
    out = np.full((), 7, np.float32)
    for run in (long_sum(), long_sum().bind, lambda *x, **named: pf.reduction(*x, "sum", **named)):
        with pytest.raises(pf.InvalidArgument, match=f"scratchpad.*{rule}"):
            run(LONG, out=out, scratchpad=pad)
    assert out == 7


def test_on_a_device(device):
    total, src = long_sum(device), pf.asarray(LONG, device)
    size = total.desc("scratchpad").nbytes
    pad = pf.asarray(np.full(size + 3, 0xA5, np.uint8), device).subtensor([size], [3])
    assert total(src, scratchpad=pad).numpy() == LONG.sum()
    assert (pad.numpy() != 0xA5).any()
    assert total.bind(src, scratchpad=pad)().numpy() == LONG.sum()
    for wrong, rule in ((np.zeros(size, np.uint8), "lie on"), (src, "overlaps src")):
        with pytest.raises(pf.InvalidArgument, match=rule):
            total(src, scratchpad=wrong)
