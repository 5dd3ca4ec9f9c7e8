"""The command's frame, and `primforge info`."""

import subprocess
import sys

import pytest

import primforge as pf
from primforge.cli import info, main, terminal
from primforge.targets.cpu import instruction_sets


def info_rows(capsys):
    assert main(["info"]) == 0
    return {line[:18].strip(): line[18:] for line in capsys.readouterr().out.splitlines()}


def test_the_module_runs_as_the_command():
    printed = subprocess.check_output([sys.executable, "-m", "primforge", "--version"], text=True)
    assert printed == f"primforge {pf.__version__}\n"


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 2
    assert {"demo", "info"} <= set(capsys.readouterr().err.split())


def test_info_says_what_would_run(capsys):
    rows = info_rows(capsys)
    assert rows["Engine cpu"] == "available"
    assert rows["In use"].startswith(instruction_sets.choose().name)
    assert rows["Threads"].startswith(f"{pf.get_num_threads()},")


def test_info_says_why_an_engine_is_missing(capsys, monkeypatch):
    def missing(kind):
        raise pf.EngineUnavailable(f"engine is {kind!r}: there is no driver.")

    monkeypatch.setattr(pf, "Engine", missing)
    assert info_rows(capsys)["Engine cuda"] == "unavailable: there is no driver."


def test_info_shows_a_ceiling_on_the_instruction_set(capsys, monkeypatch):
    least = instruction_sets.supported()[-1].name
    monkeypatch.setenv("PRIMFORGE_MAX_CPU_ISA", least)
    chosen = info_rows(capsys)["In use"]
    assert chosen.startswith(least)
    assert "PRIMFORGE_MAX_CPU_ISA" in chosen


def test_info_measures_the_kernel_cache_or_says_why_it_is_unused(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PRIMFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PRIMFORGE_CACHE_BYTES", str(1 << 20))
    (tmp_path / "one.kernel").write_bytes(bytes(1536))
    rows = info_rows(capsys)
    assert (rows["Kernel cache"], rows[""]) == (str(tmp_path), "1 kernel, 1.5 KiB of 1 MiB")
    tmp_path.chmod(0o777)
    assert "other users can write" in info_rows(capsys)[""]


@pytest.mark.parametrize("variable", ["PRIMFORGE_MAX_CPU_ISA", "PRIMFORGE_CACHE_BYTES"])
def test_a_bad_setting_is_one_line_and_status_2(capsys, monkeypatch, variable):
    monkeypatch.setenv(variable, "plenty")
    assert main(["info"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"primforge info: error: {variable} is")


@pytest.mark.parametrize(
    ("failure", "status", "printed"),
    [
        (pf.Unsupported("not\nyet"), 1, "primforge info: error: not yet\n"),
        (MemoryError(), 1, "primforge info: error: out of memory\n"),
        (OSError("no space left"), 1, "primforge info: error: no space left\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_shows_no_traceback(capsys, monkeypatch, failure, status, printed):
    def fail(options):
        raise failure

    monkeypatch.setattr(info, "run", fail)
    assert main(["info"]) == status
    assert capsys.readouterr().err == printed


def test_sizes_read_well():
    sizes = [terminal.size(count) for count in (0, 1, 1024, 1280 << 10, 3 << 30)]
    assert sizes == ["0 bytes", "1 byte", "1 KiB", "1.2 MiB", "3 GiB"]
