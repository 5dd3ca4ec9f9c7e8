"""Gradients beside PyTorch's autograd, on random shapes and layouts, and the digits example."""

import random
import runpy
from functools import partial
from pathlib import Path

import pytest

import primforge as pf
from tests.support.strategies import MULTIPLIER, SEED

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def case_of(name, dice):
    """The inputs' shapes, our keywords and PyTorch's function."""
    batch, groups, height, width = (dice.randint(2, top) for top in (3, 4, 11, 19))
    channels = groups * dice.randint(1, 9)
    image = {"src": (batch, channels, height + 3, width + 3)}
    affine = image | {"scale": (channels,), "shift": (channels,)}
    stride, axis, sizes = dice.randint(1, 3), dice.randrange(4), (dice.randint(1, 20), width * 2)
    window = {"kernel": 3, "strides": stride, "padding": 1, "ceil_mode": True}
    heads = (batch, groups, width, height)
    return {
        "gelu_erf": ("eltwise", image, {"algorithm": "gelu_erf"}, functional.gelu),
        "mish": ("eltwise", image, {"algorithm": "mish"}, functional.mish),
        "softmax": ("softmax", image, {"axis": axis}, lambda x: x.softmax(axis)),
        "layer_norm": (
            "layer_norm",
            image | {"scale": (width + 3,), "shift": (width + 3,)},
            {},
            lambda x, *rest: functional.layer_norm(x, x.shape[-1:], *rest),
        ),
        "batch_norm": (
            "batch_norm", affine, {},
            lambda x, *rest: functional.batch_norm(x, None, None, *rest, training=True),
        ),
        "group_norm": (
            "group_norm", affine, {"groups": groups},
            lambda x, *rest: functional.group_norm(x, groups, *rest),
        ),
        "max": (
            "pooling", image, {"algorithm": "max", **window},
            lambda x: functional.max_pool2d(x, 3, stride, 1, ceil_mode=True),
        ),
        "average": (
            "pooling", image, {"algorithm": "avg_include_padding", **window},
            lambda x: functional.avg_pool2d(x, 3, stride, 1, ceil_mode=True),
        ),
        "resampling": (
            "resampling", image, {"algorithm": "linear", "sizes": sizes},
            lambda x: functional.interpolate(x, sizes, mode="bilinear"),
        ),
        "prelu": (
            "prelu", image | {"weights": (channels, 1, 1)}, {},
            lambda x, slopes: functional.prelu(x, slopes.flatten()),
        ),
        "lrn": (
            "lrn", image, {"size": 5, "alpha": 0.5},
            lambda x: functional.local_response_norm(x, 5, 0.5),
        ),
        "shuffle": (
            "shuffle", image, {"groups": groups},
            lambda x: x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2),
        ),
        "attention": (
            "attention",
            {"query": heads, "key": (batch, 1, *heads[2:]), "value": (batch, 1, width, 5)},
            {"causal": True},
            partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        ),
    }[name]  # fmt: skip


NAMES = "gelu_erf mish softmax layer_norm batch_norm group_norm max average resampling prelu lrn"


@pytest.mark.parametrize("number", range(max(1, round(3 * MULTIPLIER))))
@pytest.mark.parametrize("name", [*NAMES.split(), "shuffle", "attention"])
def test_gradients_agree_with_autograd(name, number):
    dice = random.Random(f"{SEED} {name} {number}")
    generator = torch.Generator().manual_seed(number)
    primitive, shapes, keywords, function = case_of(name, dice)

    def tensor(shape):
        order = dice.sample(range(len(shape)), len(shape))
        values = torch.randn([shape[axis] for axis in order], generator=generator)
        return values.permute([order.index(axis) for axis in range(len(shape))])

    tensors = {key: tensor(shape) for key, shape in shapes.items()}
    leaves = [each.double().contiguous().requires_grad_() for each in tensors.values()]
    result = function(*leaves)
    gradient = tensor(result.shape)
    saved = (
        getattr(pf, primitive)(**tensors, **keywords, save=True) if dice.random() < 0.5 else None
    )
    got = getattr(pf, f"{primitive}_backward")(gradient, **tensors, **keywords, saved=saved)
    for key, each in zip(tensors, torch.autograd.grad(result, leaves, gradient), strict=True):
        largest = float(each.abs().max())
        torch.testing.assert_close(getattr(got, key), each.float(), rtol=0, atol=1e-5 * largest)


def test_the_digits_example_learns_in_both_types(tmp_path, capsys):
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/models/train_digits.py"))
    assert example["main"](["--plot", str(tmp_path / "loss.png")]) == 0
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("of held-out images right") == 2
