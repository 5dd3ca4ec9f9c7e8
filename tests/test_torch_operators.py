"""Each of ATen's operations in the table against eager PyTorch, with its gradient."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as nn  # noqa: E402

from primforge.torch.table import OPERATORS  # noqa: E402
from tests.support.pytorch import assert_agrees, compiled, recorded  # noqa: E402


def floats(*shape, grad=True):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def views(x):
    y = x + 1
    first, second = y.split([1, 3], 2)
    return (
        y.permute(2, 0, 1).reshape(4, -1).t() + 1,
        first.squeeze(2).unsqueeze(0).expand(2, -1, -1) + 1,
        second.transpose(-1, 0)[1:, -2, ::2] + 1,
        torch.cat([torch.empty(0), *y.split(3, -1)[::-1]], -1),
        torch.stack(y.unbind(1), -1),
    )


def writes(x):
    y = torch.zeros_like(x)
    y[:, 1:-1] = x[:, :2]
    y[-1] = x[0]
    y = y + torch.nn.functional.pad(x.detach()[1:, 1:3], (0, 2, 1, 0), value=-2.5)
    counts, threes = torch.arange(2, 10, 2, device=x.device), torch.full((2,), 3, device=x.device)
    return y + counts, threes + x.new_ones(2), x[:, 1:3][-1] + 1


def activations(x):
    smooth = nn.gelu(x) + nn.gelu(x, approximate="tanh") + nn.silu(x) + x.tanh() + x.sigmoid()
    return smooth, x.relu() + nn.leaky_relu(x, 0.1) + nn.hardswish(x) + nn.relu6(x) + nn.elu(x)


def functions(x):
    size = x.abs() + 1
    return (
        x.exp() + x.erf() + x.expm1() + x.sin() + x.cos() + nn.mish(x) + nn.hardsigmoid(x),
        size.log() + size.log1p() + size.sqrt() + size.rsqrt() + size.reciprocal() + size**-0.5,
        x.floor() - x.ceil() * x**3,
        torch.sub(2 - x, -size, alpha=3) / size + x.clamp(-0.5, 0.25) + x.maximum(size - 2),
    )


def integers(x, y):
    mask = (x > 3) & ~(x == 100) | (y <= 0.5) ^ y.isnan()
    return (
        x * 3 + 100,
        x / 4,
        -x.to(torch.int64) + ~x,
        torch.where(mask, x, y),
        y.masked_fill(mask.logical_not().logical_and(x), -math.inf),
        (x >= 2.5).float() * y.bool(),
    )


def products(x, weights, bias):
    scaled = torch.addmm(bias, x[0], weights.t(), beta=0.5, alpha=2)
    return nn.linear(x, weights, bias), x @ x.mT, scaled


def attention(query, key, value, mask):
    attend = nn.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=0.3, enable_gqa=True)


def reductions(x):
    return x.sum((0, -1)), x.mean(1, keepdim=True), x.mean(), x.softmax(1), x.log_softmax(-1)


def gathers(table, indices):
    return (
        nn.embedding(indices, table),
        table.index_select(-1, indices[0]),
        table.gather(1, indices),
        table[indices - 3, indices[:1]],
        table[:, indices - 4],
        table.view(5, 2, 2)[:, indices[0] & 1, indices[:, :1] & 1],
    )


def norms(x, scale, shift):
    rows = nn.layer_norm(x, (3, 2), scale.view(3, 2), shift.view(3, 2))
    return (
        rows,
        nn.group_norm(x, 2, scale, shift),
        nn.batch_norm(x, None, None, scale, training=True),
    )


def fixed_batch_norm(x, scale, mean, variance):
    return nn.batch_norm(x, mean, variance, scale, eps=0.1)


def convolutions(x, weights, bias):
    y = nn.conv2d(x, weights, bias, (2, 1), (1, 2), (1, 2), groups=2)
    return nn.conv_transpose2d(y, weights, None, 2, 1, 1, groups=2)


def pooling(x):
    average = nn.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False)
    return nn.max_pool2d(x, 3, 2, 1, ceil_mode=True), average, nn.adaptive_avg_pool2d(x, (3, 2))


SMALL = torch.tensor([1, 2, 3, 100, -128, 7], dtype=torch.int8)
SPECIAL = torch.tensor([0.0, math.nan, 0.5, -math.inf, 2.0, -1.0])
SEES = torch.tensor([[True, False, True], [False, False, False]])
CASES = {
    views: [floats(2, 3, 4, grad=False)],
    writes: [floats(3, 4)],
    activations: [floats(40)],
    functions: [floats(40, grad=False)],
    integers: [SMALL, SPECIAL],
    products: [floats(2, 3, 4), floats(5, 4), floats(5)],
    attention: [floats(1, 4, 2, 8), floats(1, 2, 3, 8), floats(1, 2, 3, 8).flip(2).detach(), SEES],
    reductions: [floats(2, 3, 4)],
    gathers: [floats(5, 4, grad=False), torch.tensor([[0, 3, 1], [2, 2, 0]])],
    norms: [floats(2, 6, 3, 2), floats(6), floats(6)],
    fixed_batch_norm: [floats(2, 3, 4), floats(3), floats(3, grad=False), torch.arange(3.0)],
    convolutions: [floats(2, 4, 5, 6), floats(6, 2, 3, 3), floats(6)],
    pooling: [floats(2, 3, 6, 4)],
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_family_agrees_and_none_of_it_stays_in_pytorch(case):
    with recorded() as plans:
        assert_agrees(case, *CASES[case], fullgraph=True)
    assert plans.segments()
    assert plans.left <= {"empty.memory_format"}


def test_every_name_in_the_table_is_one_of_pytorchs():
    for name in OPERATORS.keys() - {"primforge.torch.rewrites.max_pool2d_backward"}:
        space = torch.ops.prims if name.startswith("prims.") else torch.ops.aten
        kind, _, overload = name.removeprefix("prims.").partition(".")
        assert (overload or "default") in getattr(space, kind).overloads(), name


def test_what_is_doubtful_stays_in_pytorch():
    def doubtful(x, counts):
        _, indices = nn.max_pool2d(x, 2, return_indices=True)
        spectrum = torch.fft.rfft(x) * 2
        return indices, (x * 9).int(), counts.sum(), counts < x, spectrum, x[:0] + 1, x[x > 0] * 2

    with recorded() as plans, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_agrees(doubtful, floats(1, 1, 4, 4, grad=False), torch.arange(4), fullgraph=True)
    assert plans.left >= {"max_pool2d_with_indices", "_to_copy", "sum", "lt.Tensor", "index.Tensor"}


@pytest.mark.parametrize("index", [-1, 5, 1 << 40])
def test_an_index_out_of_range_is_reported(index):
    with pytest.raises(IndexError, match=f"embedding: the index {index} is out of range"):
        compiled(lambda *both: nn.embedding(*both))(torch.tensor([0, index]), torch.ones(5, 4))
