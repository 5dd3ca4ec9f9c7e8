"""The options that say how problems are run. `--reset` leaves them as they are."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primforge.bench.syntax import templates, values
from primforge.core.errors import unknown_name

_REPRODUCED = (
    *("mode", "engine", "max-ms-per-prb", "fix-times-per-prb"),
    *("mem-check", "cold-cache", "buffer-prefix"),
)


@dataclass(frozen=True)
class Settings:
    engine: str = "cpu"
    mode: str = "C"
    max_milliseconds: float | None = None
    fixed_runs: int = 0
    repeats: int = 1
    template: str = "def"
    canonical: bool = False
    checks_memory: bool = True
    verbosity: int = 0
    start: int = 0
    lists_failures: bool = True
    cold_cache: str = ""
    buffer_prefix: str = ""

    @property
    def checks(self) -> bool:
        return "C" in self.mode

    @property
    def times(self) -> bool:
        return self.mode in ("P", "CP", "F", "S")

    def words(self) -> list[str]:
        """Those that a problem needs to be run in the same way again."""
        usual, words = Settings(), []
        for name in _REPRODUCED:
            field = SETTERS[name][0]
            value = getattr(self, field)
            if value != getattr(usual, field) or (self.canonical and name in ("mode", "engine")):
                text = f"{value:g}" if isinstance(value, float) else str(value)
                words.append(f"--{name}={text.lower() if isinstance(value, bool) else text}")
        return words


def engine(text: str) -> str:
    if not re.fullmatch("cpu(:0)?|(gpu|cuda|opencl)(:[0-9]{1,4})?", text.lower()):
        raise unknown_name("the engine", text, ("cpu", "gpu", "gpu:1", "cuda", "opencl"))
    return text.lower().removesuffix(":0")


def _lists_failures(text: str) -> bool:
    names = [head + name for name in ("failures", "impl", "impl-csv") for head in ("", "no-")]
    parts = values.several(values.one_of("the summary", names), "+")(text)
    return [True, *[each == "failures" for each in parts if "failures" in each]][-1]


_mode = values.one_of("the mode", ("C", "P", "CP", "L", "F", "S", "R", "I", "B"), {"pc": "CP"})

# The field that each option sets, and its reader.
SETTERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "engine": ("engine", engine),
    "mode": ("mode", _mode),
    "max-ms-per-prb": ("max_milliseconds", lambda text: min(max(values.real(text), 10), 60_000)),
    "fix-times-per-prb": ("fixed_runs", values.natural),
    "repeats-per-prb": ("repeats", values.positive),
    "perf-template": ("template", templates.checked),
    "canonical": ("canonical", values.truth),
    "mem-check": ("checks_memory", values.truth),
    "verbose": ("verbosity", values.natural),
    "start": ("start", values.natural),
    "summary": ("lists_failures", _lists_failures),
    "cold-cache": ("cold_cache", lambda text: "" if text.lower() == "none" else text),
    "buffer-prefix": ("buffer_prefix", str),
}

# These choose among oneDNN's implementations, runtimes and reference paths.
WITHOUT_EFFECT = (
    *("allow-enum-tags-only", "attr-same-pd-check", "check-ref-impl", "cpu-isa-hints", "ctx-exe"),
    *("ctx-init", "execution-mode", "fast-ref", "fast-ref-gpu", "global-impl", "global-skip-impl"),
    *("impl", "memory-kind", "mode-modifier", "num-streams", "skip-impl", "stream-kind"),
    *("check-alg", "debug-check-ws"),
)
