"""Seeded recurrent networks, as the keywords of `pf.rnn`, and their check against the reference."""

import numpy as np

import primforge as pf
from primforge.bench.reference import convert, recurrent
from primforge.ops.recurrent.settings import CELLS
from tests.support.compare import assert_matches

DIRECTIONS = ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")


def network(
    cell, dtype="f32", *, steps=4, batch=5, channels=6, hidden=9, layers=1, projection=0,
    keys=("bias",), has_state=True, seed=0, **keywords,
):  # fmt: skip
    """With "s8" or "u8" for `dtype`, the source and the matrices are quantized."""
    random, row = np.random.default_rng(seed), CELLS[cell]
    floats = "f32" if dtype in ("s8", "u8") else dtype

    def draw(*shape, reach=1.0, dtype=floats):
        return convert(random.uniform(-reach, reach, shape), dtype)

    def matrix(key, rows, columns):
        reach = 2 / max(columns, 2)  # So that the reference's bounds do not grow with each step.
        if floats == dtype:
            return {key: draw(rows, columns, reach=reach)}
        scale = np.float32(random.uniform(0.5, 1, (rows, 1)) * reach / 127)
        return {key: draw(rows, columns, reach=127, dtype="s8"), f"{key}_scale": scale}

    direction = keywords.get("direction", "")
    tracks, output, width = 1 + ("bi" in direction), projection or hidden, len(row.gates) * hidden
    widens = direction == "bidirectional_concat" and keywords.get("join") != "last_layer"
    shapes = {"bias": (width,), "iter_bias": (width,), "peephole": (3, hidden)}
    shapes["bias"] = (width + hidden * (row.resets_late and seed % 2),)
    keywords["weights"] = [
        [
            matrix("layer", width, output * (1 + widens) if layer else channels)
            | matrix("iter", width, output)
            | (matrix("projection", projection, hidden) if projection else {})
            | {key: draw(*shapes[key]) for key in keys}
            for _ in range(tracks)
        ]
        for layer in range(layers)
    ]
    keywords |= {"src": draw(steps, batch, channels), "cell": cell}
    if floats != dtype:
        zero_point = 120 if dtype == "u8" else -3
        keywords["src"] = convert(keywords["src"] * 100 + zero_point, dtype)
        keywords |= {"src_scale": np.float32(0.01), "src_zero_point": zero_point}
    if has_state:
        keywords["state"] = draw(layers * tracks, batch, output)
        keywords |= {"cell_state": draw(layers * tracks, batch, hidden)} if row.is_lstm else {}
    return keywords | ({"attention": abs(draw(steps, batch))} if row.attends else {})


def random_network(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    cell, steps, batch = (
        pick(*CELLS, "vanilla_lstm"),
        pick(0, 1, 2, 3, 5),
        pick(0, 1, 1, 2, 4, 7, 19),
    )
    row = CELLS[cell]
    keys = [key for key in ("bias", "iter_bias", *["peephole"] * row.is_lstm) if pick(0, 1)]
    others = ("tanh", "logistic", ("relu", 0.25), ("hardsigmoid", 0.2, 0.5), "elu")
    return network(
        cell, pick("f32", "f32", "f64", "bf16", "f16", "u8", "s8"),
        steps=steps, batch=batch, channels=pick(0, 1, 5, 16, 37), hidden=pick(1, 3, 16, 33, 64, 70),
        layers=pick(1, 1, 2, 3), projection=pick(0, 0, 1, 7, 32) * row.is_lstm, keys=keys,
        has_state=pick(True, False), seed=seed, direction=pick(*DIRECTIONS),
        join=pick("each_layer", "last_layer"), gate_order=pick("pytorch", "onnx", "onednn"),
        lengths=pick(None, random.integers(-1, steps + 2, batch)), clip=pick(None, None, 0.7),
        activation=pick(None, [pick(*others) for _ in row.functions]),
    )  # fmt: skip


def changed(keywords, change):
    """With `change` applied to every array."""

    def visit(value):
        if isinstance(value, dict):
            return {key: visit(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(visit, value))
        return change(value) if isinstance(value, np.ndarray) else value

    return visit(keywords)


def incoming(result):
    """A gradient for each of the forward pass's results, as `rnn_backward` names them."""
    random = np.random.default_rng(1)
    return {
        f"diff_{field}": random.uniform(-1, 1, each.shape).astype(each.dtype)
        for field in ("dst", "state", "cell_state")
        if (each := getattr(result, field)) is not None
    }


def assert_forward(result, keywords):
    expected = recurrent.rnn(**keywords)
    for field, each in {"dst": expected, **expected.computed}.items():
        assert_matches(getattr(result, field), each)


def assert_backward(found, keywords):
    expected = recurrent.rnn_backward(**keywords)
    assert {name for name, each in vars(found).items() if each is not None} == set(expected)
    for name, each in expected.items():
        assert_matches(getattr(found, name), each)


def check_both_passes(keywords, place=lambda array: array, save=True, **options):
    result = pf.rnn(**changed(keywords, place), save=save, **options)
    assert_forward(result, keywords)
    keywords = keywords | incoming(result)
    found = pf.rnn_backward(**changed(keywords, place), saved=result, **options)
    assert_backward(found, keywords)
    return result, found
