"""`primforge demo --model resnet50`, on a tiny ResNet and without a network."""

import dataclasses
import json
import math
import re
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from primforge.bench import reference
from primforge.cli import main
from primforge.cli.demo import timing
from primforge.cli.demo.resnet import numpy_network, pictures, weights
from primforge.cli.demo.resnet.model import EPSILON, Sizes
from primforge.cli.demo.resnet.network import Network
from tests.support.logs import verbose

TINY = Sizes(depths=(2, 1), widths=(16, 32), stem_width=4, classes=7)
seeded = weights.seeded


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    def unreachable(*arguments, **keywords):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    for name, value in (("_ROUNDS", 1), ("_BLOCK_SECONDS", 1e-9), ("_SPIN_SECONDS", 0)):
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setenv("COLUMNS", "300")
    model = seeded(TINY)
    monkeypatch.setattr(weights, "seeded", lambda: model)
    return model


def saved(folder, sizes, **changes):
    config = {
        "model_type": "resnet",
        "layer_type": "bottleneck" if sizes.has_bottlenecks else "basic",
        "depths": sizes.depths,
        "hidden_sizes": sizes.widths,
        "embedding_size": sizes.stem_width,
        "id2label": {number: f"bird {number}" for number in range(sizes.classes)},
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    safetensors.numpy.save_file(dict(seeded(sizes).weights), folder / "model.safetensors")
    return str(folder)


def demo(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 0
    printed = capsys.readouterr().out
    assert "Check passed" in printed
    return printed


def refusal(capsys, *arguments, status=2):
    assert main(["demo", *map(str, arguments)]) == status
    printed, error = capsys.readouterr()
    assert (printed, error.count("\n")) == ("", 1)
    return error


def test_the_default_sizes_are_resnet_50s():
    layers = Sizes().layers()
    assert (len(layers), layers[-1].side) == (53, 7)
    assert round(sum(layer.operations for layer in layers) / 2e9, 1) == 4.1


def test_it_prints_the_top_classes_and_every_layer(capsys, tiny):
    printed = demo(capsys, "--model", "resnet50", "--seeded")
    assert "a generated picture" in printed
    logits = numpy_network.logits(tiny, pictures.generated(), timing.Clock())
    assert re.findall(r"% +class (\d)", printed) == list(map(str, np.argsort(-logits)[:5]))
    counts = re.findall(r"^ *\dx\d\S* \d+>\d+(?: \+ add)? +\d+ +(\d+)", printed, re.MULTILINE)
    assert sum(map(int, counts)) == len(TINY.layers()) == 12


def test_the_numpy_pass_agrees_with_the_reference_of_each_primitive(tiny):
    def layer(each, image):
        geometry = {"strides": each.stride, "padding": each.kernel // 2}
        image = reference.convolution(image, tiny.filters(each), **geometry).values
        scale, shift, mean, variance = tiny.norm(each)
        statistics = {"mean": mean, "variance": variance, "eps": EPSILON}
        return reference.batch_norm(image, scale, shift, **statistics).values

    picture = pictures.generated()[..., 50:83, 50:83]
    image = layer(TINY.stem, picture).clip(0)
    image = reference.pooling(image, "max", 3, strides=2, padding=1).values
    for shortcut, (first, second, third) in TINY.blocks():
        inner = layer(third, layer(second, layer(first, image).clip(0)).clip(0))
        image = (inner + (layer(shortcut, image) if shortcut else image)).clip(0)
    expected = reference.inner_product(image.mean((2, 3)), *tiny.classifier()).values[0]
    ours = numpy_network.logits(tiny, picture, timing.Clock())
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_second_pass_repeats_the_first_though_residuals_are_added_in_place(tiny):
    network = Network(tiny, pictures.generated())
    assert np.array_equal(network.logits(timing.Clock()), network.logits(timing.Clock()))


@pytest.mark.parametrize("error", [1e-3, math.nan])
def test_one_wrong_logit_fails_the_check(capsys, monkeypatch, error):
    logits = Network.logits
    spoilt = np.float32([0, 0, error, 0, 0, 0, 0])
    monkeypatch.setattr(Network, "logits", lambda *arguments: logits(*arguments) + spoilt)
    assert main(["demo", "--model", "resnet50", "--seeded"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_without_a_network_or_the_extra_it_says_so_and_runs(capsys, monkeypatch, tmp_path):
    assert "microsoft/resnet-50 cannot be downloaded" in demo(capsys, "--model", "resnet50")
    for package in ("huggingface_hub", "safetensors", "threadpoolctl", "PIL"):
        monkeypatch.setitem(sys.modules, package, None)
    printed = demo(capsys, "--model", "resnet50")
    assert "[demo] extra is not installed" in printed
    assert "the classes mean nothing" in printed
    assert "missing: PIL" in refusal(capsys, "--model", "resnet50", tmp_path, status=1)


@pytest.mark.parametrize("has_bottlenecks", [True, False])
def test_a_folder_and_an_image_of_the_users(capsys, tmp_path, has_bottlenecks):
    folder = saved(tmp_path, dataclasses.replace(TINY, has_bottlenecks=has_bottlenecks))
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.jpg")
    printed = demo(capsys, "--model", folder, tmp_path / "red.jpg")
    assert (printed.count("bird"), "generated" in printed) == (5, False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"depths": [2, 2]}, "has no resnet.encoder.stages.1.layers.1"),
        ({"depths": [2, 10**12]}, "1 to 1000 blocks"),
        ({"id2label": None}, "TypeError"),
    ],
)
def test_a_folder_with_another_model_is_refused(capsys, tmp_path, change, reason):
    assert reason in refusal(capsys, "--model", saved(tmp_path, TINY, **change))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--model resnet50 --sentence a", "--sentence is for"),
        ("--model resnet50 --dtype s8", "only in f32"),
        ("--model resnet51", "it must be resnet50, or a folder"),
        ("--model . --seeded", "Give only one"),
    ],
)
def test_options_that_do_not_go_together_are_refused(capsys, arguments, reason):
    assert reason in refusal(capsys, *arguments.split())


@pytest.mark.parametrize("name", ["absent.png", ".", "empty", "text", "cut"])
def test_a_bad_image_gets_one_line(capsys, tmp_path, name):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.png")
    whole = (tmp_path / "whole.png").read_bytes()
    for file, content in {"empty": b"", "text": b"a cat", "cut": whole[:500]}.items():
        (tmp_path / file).write_bytes(content)
    assert "it must be an image file" in refusal(capsys, "--model", "resnet50", tmp_path / name)


@pytest.mark.parametrize(
    ("mode", "colour", "size"),
    [
        ("RGB", (102,) * 3, (1, 1)),
        ("L", 102, (3, 20000)),
        ("RGBA", (102, 102, 102, 255), (300, 200)),
        ("I;16", 102 * 257, (50, 50)),
    ],
)
def test_an_image_of_any_size_and_kind_has_its_colours(tmp_path, mode, colour, size):
    Image.new(mode, size, colour).save(tmp_path / "grey.png")
    picture = pictures.from_file(str(tmp_path / "grey.png"))
    assert (picture.shape, picture.dtype) == ((1, 3, 224, 224), np.float32)
    np.testing.assert_allclose(picture[0, 0], (0.4 - 0.485) / 0.229, atol=1e-6)


def test_a_photograph_is_turned_upright_and_cut_to_its_centre(tmp_path):
    image, metadata = Image.new("L", (600, 200)), Image.Exif()
    image.paste(255, (200, 0, 300, 200))
    metadata[0x0112] = 6  # Its left edge is the top.
    image.save(tmp_path / "turned.png", exif=metadata)
    red = pictures.from_file(str(tmp_path / "turned.png"))[0, 0]
    assert red[:108].min() > 2 and red[116:].max() < -2


def test_its_log_replays_with_nothing_left_out(capsys, tmp_path):
    with verbose("1"):
        (tmp_path / "log").write_text(demo(capsys, "--model", "resnet50", "--seeded"))
    assert main(["replay", "--max-ms-per-prb=0.01", str(tmp_path / "log")]) == 0
    assert "--attr-post-ops=sum+relu" in capsys.readouterr().out


def test_it_runs_on_a_gpu_engine(capsys, device):
    printed = demo(capsys, "--model", "resnet50", "--seeded", "--engine", device)
    assert f"ours on {device}:0" in printed
