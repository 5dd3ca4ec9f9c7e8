"""`primforge demo`, without a network. Most tests use a small model of the same kind."""

import dataclasses
import io
import json
import math
import re
import sys
import threading

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import primforge as pf
from primforge.cli import main
from primforge.cli.demo import numpy_encoder, pretrained, seeded, sources, timing
from primforge.cli.demo.encoder import Encoder
from primforge.cli.demo.linear import Linear, Rows
from primforge.cli.demo.model import Sizes, batches
from primforge.cli.demo.precision import PRECISIONS

SMALL = Sizes(layers=2, width=64, heads=2, inner_width=96, vocabulary=50, positions=24)
NARROW = ["bf16", "s8", "s4"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "red", "green", "fox", "sea"]


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch):
    def unreachable(*arguments, **keywords):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_BLOCK_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_SPIN_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "300")


@pytest.fixture
def small(monkeypatch):
    model = seeded.model(SMALL)
    monkeypatch.setattr(seeded, "model", lambda: model)
    return model


@pytest.fixture
def folder(small, tmp_path):
    """The small model in the pretrained one's three files."""
    config = {key: getattr(SMALL, field) for field, key in pretrained._SIZES_IN_CONFIG.items()}
    config |= {"model_type": "bert", "hidden_act": "gelu", "layer_norm_eps": SMALL.epsilon}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: number for number, word in enumerate(VOCABULARY)},
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    safetensors.numpy.save_file(dict(small.weights), tmp_path / "model.safetensors")
    return tmp_path


def demo(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 0
    printed = capsys.readouterr().out
    assert "Check passed" in printed
    return printed


def test_the_full_size_model_is_checked_and_timed(capsys):
    printed = demo(capsys, "--seeded")
    assert "6 layers, 22.6M weights" in printed
    assert all(step.value in printed for step in timing.Step)


def test_the_query_itself_ranks_first(capsys, folder):
    sentences = ["--sentence", "green sea", "--sentence", "red fox"]
    printed = demo(capsys, "red fox", *sentences, "--model", folder)
    assert "3 texts, 12 tokens" in printed
    lines = [line.split() for line in printed.splitlines()]
    assert ["1.000", "red", "fox"] in lines
    assert printed.rindex("red fox") < printed.index("green sea")


def test_padding_and_batches_change_no_embedding(small):
    texts = [small.tokenize(" ".join(map(str, range(count)))) for count in range(20)]
    encoder = Encoder(small)
    together, _ = encoder.rank(batches(texts, SMALL.longest_text), timing.Clock())
    alone = [batch for text in texts for batch in batches([text], SMALL.longest_text)]
    np.testing.assert_allclose(together, encoder.rank(alone, timing.Clock())[0], atol=2e-6)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("", "(empty)"),
        ("red " * 5000, "Cut to the model's limit of 24 tokens: 2 texts"),
        ("Übergröße 行列 🦊", "Übergröße 行列 🦊"),
        ("half \udcff a letter", "half ? a letter"),
        ("[/bold] :smile: \x1b[2J", "[/bold] :smile: ?[2J"),
    ],
    ids=["empty", "long", "unicode", "not text", "markup"],
)
@pytest.mark.parametrize("source", ["seeded", "files"])
def test_any_text_is_accepted(capsys, folder, source, text, shown):
    options = ["--seeded"] if source == "seeded" else ["--model", folder]
    assert shown in demo(capsys, text, "--sentence", text, *options)


def test_an_ascii_terminal_is_enough(small, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["demo", "行列", "--seeded"]) == 0


@pytest.mark.parametrize("error", [1e-3, math.nan])
def test_one_wrong_element_fails_the_check(capsys, small, monkeypatch, error):
    rank = Encoder.rank

    def spoiled(*arguments):
        embeddings, cosines = rank(*arguments)
        embeddings[-1, -1] += error
        return embeddings, cosines

    monkeypatch.setattr(Encoder, "rank", spoiled)
    assert main(["demo", "--seeded"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_without_the_extra_it_says_so_and_runs(capsys, small, monkeypatch):
    for package in ("huggingface_hub", "safetensors", "threadpoolctl", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    printed = demo(capsys)
    assert "[demo] extra is not installed" in printed
    assert "seeded weights" in printed
    assert "NumPy's default" in printed


def test_without_a_network_it_says_so_and_runs(capsys, small):
    printed = demo(capsys)
    assert "cannot be downloaded (ConnectionError: no route)" in printed
    assert "seeded weights" in printed


def test_a_silent_network_is_not_waited_for(capsys, small, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: released.wait(60))
    monkeypatch.setattr(sources, "_PATIENCE_SECONDS", 0.05)
    try:
        assert "no answer in 0.05 seconds" in demo(capsys)
    finally:
        released.set()


def test_cached_files_need_no_network_and_damaged_ones_are_named(capsys, folder, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda model, name: str(folder / name)
    )
    assert "seeded" not in demo(capsys)
    (folder / "model.safetensors").write_bytes(b"cut off")
    assert f"the files in {folder} cannot be read" in demo(capsys)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "FileNotFoundError"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"num_attention_heads": 5}, "heads must divide"),
        ({"num_hidden_layers": 3}, "has no encoder.layer.2"),
    ],
)
def test_a_folder_with_another_model_is_refused(capsys, folder, change, reason):
    config = folder / "config.json"
    if change:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    else:
        config.unlink()
    assert main(["demo", "--model", str(folder)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line


def test_the_numpy_gelu_is_accurate():
    values = np.linspace(-9, 9, 2001, dtype=np.float32)
    expected = [value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in values.tolist()]
    numpy_encoder.gelu_in_place(values)
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_it_runs_on_a_gpu_engine(capsys, small, device):
    assert main(["demo", "--seeded", "--engine", device]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Check passed" in printed
    assert f"ours on {device}:0" in printed


def rounded(values, dtype, group=None):
    """What is left of each row of `values` after a trip through `dtype`, in NumPy alone."""
    if dtype == "bf16":
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)
    groups = values.reshape(-1, group or values.shape[1])
    low, high = (extreme(groups, 1, keepdims=True, initial=0) for extreme in (np.min, np.max))
    if dtype == "s8":
        scale = np.maximum(high, -low) / 127
        return (np.rint(groups / scale) * scale).reshape(values.shape)
    steps, scale_type = {"u8": (255, np.float32), "s4": (15, np.float16)}[dtype]
    scale = ((high - low) / steps).astype(scale_type).astype(np.float32)
    zero = np.rint(-low / scale)
    return (((np.rint(groups / scale) + zero).clip(0, steps) - zero) * scale).reshape(values.shape)


@pytest.mark.parametrize(
    ("dtype", "activations", "group", "weight_bytes"),
    [
        ("bf16", "bf16", None, 64 * 96 * 2),
        ("s8", "u8", None, 64 * 96 + 64 * 4),
        ("s4", "bf16", 32, 64 * 96 // 2 + 64 * 3 * (2 + 1)),
    ],
)
def test_a_linear_layer_is_what_the_manual_says(dtype, activations, group, weight_bytes):
    random, engine = np.random.default_rng(0), pf.Engine("cpu")
    rows, weights = (random.standard_normal((count, 96), np.float32) for count in (20, 64))
    bias, result = weights[:, 0].copy(), np.empty((20, 64), np.float32)
    layer = Linear(PRECISIONS[dtype], weights, bias, engine)
    layer.of_floats(rows, Rows(PRECISIONS[dtype], 20, 96, engine), out=result)

    rows, weights = rounded(rows, activations), rounded(weights, dtype, group)
    # Decoded 4-bit weights may be rounded to bf16. Any other product only adds in another order.
    bound = (abs(rows) @ abs(weights).T) * (2**-9 if dtype == "s4" else 1e-6)
    assert (abs(result - (rows @ weights.T + bias)) <= bound).all()
    # A processor's panels may pad the outputs.
    assert weight_bytes <= layer.weight_bytes <= 1.15 * weight_bytes


def reported_cosines(printed):
    found = re.search(r"f32 embeddings: (\S+) on average, (\S+) at worst", printed)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize(("dtype", "least"), [("bf16", 0.9999), ("s8", 0.999), ("s4", 0.98)])
def test_a_narrow_type_is_reported_beside_f32(capsys, small, dtype, least):
    texts = ["red fox", "green sea", "a fox in the sea"]
    options = ["--sentence", texts[1], "--sentence", texts[2], "--seeded", "--dtype", dtype]
    printed = demo(capsys, texts[0], *options)

    inputs = batches([small.tokenize(text) for text in texts], SMALL.longest_text)
    narrow, full = Encoder(small, "cpu", PRECISIONS[dtype]), Encoder(small)
    ours, exact = (each.rank(inputs, timing.Clock())[0] for each in (narrow, full))
    cosines = (ours * exact).sum(1)
    assert cosines.min() > least and not np.allclose(ours, exact, atol=1e-5)
    assert reported_cosines(printed) == pytest.approx((cosines.mean(), cosines.min()), abs=1e-5)
    assert f"in f32 ({full.weight_bytes / narrow.weight_bytes:.2f}x)" in printed
    assert re.search(rf"{dtype} ms +f32 ms +Speed-up", printed)


def test_quantizing_by_row_keeps_a_text_apart_from_its_batch(small):
    texts = [small.tokenize(text) for text in ("red fox", "the green sea and the red fox")]
    encoder = Encoder(small, "cpu", PRECISIONS["s8"])
    other = [texts[0], small.tokenize("a b c d e f g")]
    first, second = (
        encoder.rank(batches(each, SMALL.longest_text), timing.Clock())[0]
        for each in (texts, other)
    )
    assert np.array_equal(first[0], second[0]) and not np.array_equal(first[1], second[1])


def test_widths_that_make_no_groups_are_refused(capsys, monkeypatch):
    model = seeded.model(dataclasses.replace(SMALL, inner_width=80))
    monkeypatch.setattr(seeded, "model", lambda: model)
    assert main(["demo", "--seeded", "--dtype", "s4"]) == 2
    assert "groups of 32 must divide the model's widths, 64 and 80" in capsys.readouterr().err
    demo(capsys, "--seeded", "--dtype", "s8")


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_type_is_as_accurate_on_a_gpu_engine(capsys, small, device, dtype):
    there, here = (
        reported_cosines(demo(capsys, "--seeded", "--dtype", dtype, "--engine", engine))
        for engine in (device, "cpu")
    )
    assert there == pytest.approx(here, abs=2e-4)
