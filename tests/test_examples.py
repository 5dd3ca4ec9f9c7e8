"""The short examples check their own results, on each engine. GPT-2 runs as a tiny model."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import primforge as pf

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(FOLDER.glob("*.py"))
GENERATE_TEXT = FOLDER / "models" / "generate_text.py"

WORDS = ["?", "the", "and", "of", "in", "to", ".", ",", *(f"word{n}" for n in range(120))]
WIDTH, HEADS, LAYERS, POSITIONS = 64, 2, 2, 20
CONFIG = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "eos_token_id": 0,
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "n_positions": POSITIONS,
}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_on_the_device(path, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path.name, device])
    runpy.run_path(str(path))
    assert f"engine='{device}:0'" in capsys.readouterr().out


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_without_a_gpu_an_example_runs_on_the_cpu(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path.name])
    monkeypatch.setattr(pf, "engines", lambda: [pf.Engine("cpu")])
    runpy.run_path(str(path))
    assert "engine='cpu'" in capsys.readouterr().out


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(GENERATE_TEXT)))


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(0)

    def normal(spread, *shape):
        return spread * random.standard_normal(shape, np.float32)

    # As in GPT-2, the words have a large part in common.
    result = {"wte.weight": normal(0.2, len(WORDS), WIDTH) + normal(0.6, WIDTH)}
    result["wpe.weight"] = normal(0.5, POSITIONS, WIDTH)
    norms = ["ln_f", *(f"h.{layer}.ln_{number}" for layer in range(LAYERS) for number in (1, 2))]
    for name in norms:
        result |= {f"{name}.weight": 1 + normal(0.1, WIDTH), f"{name}.bias": normal(0.1, WIDTH)}
    linears = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(LAYERS):
        for name, multiples in linears.items():
            inputs, outputs = (multiple * WIDTH for multiple in multiples)
            result[f"h.{layer}.{name}.weight"] = normal(inputs**-0.5, inputs, outputs)
            result[f"h.{layer}.{name}.bias"] = normal(0.1, outputs)
    return result


@pytest.fixture
def folder(weights, tmp_path):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": "?",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: number for number, word in enumerate(WORDS)},
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    stored = {f"transformer.{name}": array for name, array in weights.items()}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture
def generate_text(monkeypatch, capsys):
    def unreachable(*arguments):
        raise ConnectionError("no route")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [GENERATE_TEXT.name, *map(str, arguments)])
        runpy.run_path(str(GENERATE_TEXT), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    return run


def log_softmax(values):
    return values - np.logaddexp.reduce(values, axis=-1, keepdims=True)


def expected_logarithms(weights, tokens):
    """Of each next token's probabilities: in f64, for all positions at once, with no cache."""

    def norm(rows, name):
        rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        return rows * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(rows, name):
        return rows @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    count = len(tokens)
    hidden = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][:count]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        projected = linear(norm(hidden, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        query, key, value = projected.reshape(count, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(count), query @ key.mT / (WIDTH / HEADS) ** 0.5, -np.inf)
        context = (np.exp(log_softmax(scores)) @ value).swapaxes(0, 1).reshape(count, WIDTH)
        hidden += linear(context, f"{layer}.attn.c_proj")
        inner = linear(norm(hidden, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        inner *= (1 + np.tanh((2 / np.pi) ** 0.5 * (inner + 0.044715 * inner**3))) / 2
        hidden += linear(inner, f"{layer}.mlp.c_proj")
    return log_softmax(norm(hidden, "ln_f") @ weights["wte.weight"].T)


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("f32", 0, 1e-5), ("s8", 1e-3, 0.03), ("u4", 0.03, 0.3)]
)
def test_the_decoder_is_as_close_to_numpy_as_its_weights_allow(
    example, weights, dtype, least, most
):
    tokens = np.random.default_rng(1).integers(len(WORDS), size=POSITIONS)
    decoder = example.Decoder(CONFIG, weights, dtype)
    logits = [decoder.read(token, position).copy() for position, token in enumerate(tokens)]
    errors = log_softmax(np.float64(logits)) - expected_logarithms(weights, tokens)
    assert least <= np.sqrt(np.mean(errors**2)) < most


def test_it_prints_the_likeliest_text_and_its_figures(example, generate_text, weights, folder):
    printed = generate_text("the word7 of", "--tokens", 12, "--model", folder)

    tokens = [WORDS.index(word) for word in ("the", "word7", "of")]
    for _ in range(12):
        logarithms = expected_logarithms(weights, tokens)[-1]
        logarithms[tokens] -= example.REPEAT_PENALTY
        tokens.append(1 + logarithms[1:].argmax())  # Token 0 would end the text.
    assert f"f32: {' '.join(WORDS[token] for token in tokens)}\n" in printed
    assert "s8: the word7 of " in printed and "u4: the word7 of " in printed

    table = {
        dtype: np.float64(re.findall(r"([\d.]+) \(([\d.]+)x\)", cells))
        for dtype, cells in re.findall(r"^(f32|s8|u4) (.*)", printed, re.MULTILINE)
    }
    pieces = re.findall(r"\w+|\S", example.PARAGRAPH)[:POSITIONS]
    paragraph = [WORDS.index(piece) if piece in WORDS else 0 for piece in pieces]
    chosen = expected_logarithms(weights, paragraph)[range(POSITIONS - 1), paragraph[1:]]
    assert table["f32"][2, 0] == pytest.approx(np.exp(-chosen.mean()), rel=1e-4)
    memory = [table[dtype][1, 1] for dtype in ("f32", "s8", "u4")]
    assert memory == pytest.approx([1, 1 / 4, (16 + 2 + 1) / (32 * 4)], abs=0.02)


def test_it_asks_the_hub_by_name_and_needs_no_prompt(generate_text, folder, monkeypatch):
    files = {("distilbert/distilgpt2", path.name): str(path) for path in folder.iterdir()}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *request: files[request])
    assert "f32: ? " in generate_text("", "--tokens", 1)


def test_it_says_why_it_has_no_model(generate_text, folder, monkeypatch):
    with pytest.raises(SystemExit, match="Cannot load distilbert/distilgpt2: no route\n--model"):
        generate_text()
    with pytest.raises(SystemExit, match=r"Cannot load .*missing.*config\.json"):
        generate_text("--model", folder / "missing")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "bert"}))
    with pytest.raises(SystemExit, match="not a GPT-2 model"):
        generate_text("--model", folder)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match=r"pip install '\.\[demo\]'"):
        generate_text("--model", folder)


@pytest.mark.parametrize("count", [0, POSITIONS])
def test_it_refuses_a_count_that_does_not_fit(generate_text, folder, capsys, count):
    with pytest.raises(SystemExit):
        generate_text("the", "--tokens", count, "--model", folder)
    assert f"fit into the model's {POSITIONS} positions" in capsys.readouterr().err
