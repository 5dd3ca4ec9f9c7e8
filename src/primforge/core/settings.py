"""The environment variables. Each is read when it is first needed, not at import."""

from __future__ import annotations

import os
from pathlib import Path

from primforge.core import system
from primforge.core.errors import InvalidArgument, unknown_name

MAX_THREADS = 1024
_DEFAULT_CACHE_BYTES = 256 << 20


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _whole_number(name: str, least: int) -> int | None:
    text = _text(name)
    if not text:
        return None
    if not text.isdecimal() or int(text) < least:
        raise InvalidArgument(
            f"{name} is {text!r}: it must be a whole number, {least} or more. Correct or unset it."
        )
    return int(text)


def default_threads() -> int:
    threads = _whole_number("PRIMFORGE_NUM_THREADS", 1)
    if threads is None:
        # OpenMP's variable is a list, by nesting level. It is not ours, so a bad one is no error.
        outermost = _text("OMP_NUM_THREADS").partition(",")[0].strip()
        threads = int(outermost) if outermost.isdecimal() else 0
    return min(threads or system.usable_cores(), MAX_THREADS)


def max_cpu_isa() -> str:
    return _text("PRIMFORGE_MAX_CPU_ISA").upper() or "DEFAULT"


def general_schedules_only() -> bool:
    choice = _text("PRIMFORGE_SCHEDULES").lower() or "all"
    if choice not in ("all", "general"):
        raise unknown_name("PRIMFORGE_SCHEDULES", choice, ("all", "general"))
    return choice == "general"


def _is_on(name: str) -> bool:
    return _text(name).lower() not in ("", "0", "false", "no", "off")


def verbose() -> str:
    return _text("PRIMFORGE_VERBOSE")


def verbose_timestamps() -> bool:
    return _is_on("PRIMFORGE_VERBOSE_TIMESTAMP")


def perf_map() -> bool:
    return _is_on("PRIMFORGE_PERF_MAP") and system.IS_LINUX


@system.never_forked
def cache_directory() -> Path:
    if given := _text("PRIMFORGE_CACHE_DIR"):
        return Path(os.path.expanduser(given))  # Path's own raises if there is no such home.
    import platformdirs  # Only compiling needs it, and importing primforge must stay quick.

    return platformdirs.user_cache_path("primforge")


def cache_bytes() -> int:
    given = _whole_number("PRIMFORGE_CACHE_BYTES", 0)
    return _DEFAULT_CACHE_BYTES if given is None else given
