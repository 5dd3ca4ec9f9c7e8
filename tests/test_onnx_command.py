"""`primforge run`."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from primforge.cli import main
from tests.support.onnx_models import assert_close, text_feeds, text_model

MODEL, FEEDS = text_model(False), text_feeds(1, 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    onnx.save(MODEL, "model.onnx")
    np.savez("both.npz", **FEEDS)
    np.save("tokens.npy", FEEDS["tokens"])
    np.save("other.npy", FEEDS["mask"])
    np.save("objects.npy", np.array([None]))
    return tmp_path


def run(line):
    return main(["run", "--runs", "1", *line.split()])


@pytest.mark.parametrize("inputs", ["-i both.npz", "-i tokens.npy -i mask=other.npy"])
def test_files_go_in_and_come_out(inputs):
    assert run(f"model.onnx {inputs} -o out.npz") == run(f"model.onnx {inputs} -o out.npy") == 0
    with np.load("out.npz") as saved:
        found = [saved[MODEL.graph.output[0].name], np.load("out.npy")]
    assert_close(found, ReferenceEvaluator(MODEL).run(None, FEEDS) * 2)


@pytest.mark.parametrize("options", ["--size sequence=5", "-i tokens.npy"])
def test_other_inputs_are_random_with_the_sizes_given(options, capsys):
    assert run(f"model.onnx {options}") == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "input mask int64 (1, 5) random" in rows


def test_the_profile_and_the_trace_name_the_kernels(folder, capsys):
    assert run("model.onnx -i both.npz --trace trace.json --rows 50") == 0
    events, printed = (
        json.loads((folder / "trace.json").read_text())["traceEvents"],
        capsys.readouterr(),
    )
    assert {"attention", "gather"} <= {word for each in events for word in each["name"].split()}
    assert all(
        each["ph"] == "X" and each["dur"] > 0 and each["cat"] in printed.out for each in events
    )
    assert [each["ts"] for each in events] == sorted(each["ts"] for each in events)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("missing.onnx", "cannot be read"),
        ("both.npz", "not an ONNX model"),
        ("model.onnx -i other.npy", "Pass NAME=other.npy"),
        ("model.onnx -i mask=missing.npy", "cannot be read"),
        ("model.onnx -i mask=objects.npy", "cannot be read"),
        ("model.onnx -i musk=other.npy", "Did you mean 'mask'?"),
        ("model.onnx --size bach=2", "Did you mean 'batch'?"),
        ("model.onnx --size batch=-2", "must be NAME=COUNT"),
    ],
)
def test_a_mistake_is_one_line_and_status_two(line, words, capsys):
    assert run(line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
