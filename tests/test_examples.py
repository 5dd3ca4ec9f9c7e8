"""Each example checks its own results, on each GPU engine."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_on_the_device(path, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path.name, device])
    runpy.run_path(str(path))
    assert f"engine='{device}:0'" in capsys.readouterr().out
