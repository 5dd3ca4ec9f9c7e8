"""`primforge info`: what this installation would run on. A bug report should begin with it."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

import primforge as pf
from primforge.api.engines import device_of
from primforge.cli import cache
from primforge.cli.terminal import counted, size
from primforge.core import settings, system
from primforge.targets.cpu import instruction_sets

SUMMARY = "Show the engines, instruction sets, threads and kernel cache."

_ENGINE_KINDS = ("cpu", "cuda", "opencl")

_Rows = Iterator[tuple[str, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown version)"


def _software() -> _Rows:
    yield "primforge", pf.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {system.architecture()}"
    yield (
        "Libraries",
        ", ".join(f"{name} {_version(name)}" for name in ("numpy", "ml_dtypes", "llvmlite")),
    )


def _engines() -> _Rows:
    for kind in _ENGINE_KINDS:
        try:
            pf.Engine(kind)
            devices = [device_of(each) for each in pf.engines() if str(each).startswith(kind)]
            found = [
                f"{each.name} ({each.model}, {size(each.memory_bytes)})" for each in devices if each
            ]
            state = f"available as {', '.join(found)}" if found else "available"
        except pf.EngineUnavailable as error:
            state = f"unavailable: {str(error).removeprefix(f'engine is {kind!r}: ')}"
        yield f"Engine {kind}", state


def _processor() -> _Rows:
    yield "Processor", system.processor_name()
    yield "Instruction sets", ", ".join(row.name for row in instruction_sets.supported()) or "none"
    chosen = instruction_sets.choose().capabilities
    ceiling = settings.max_cpu_isa()
    limit = "" if ceiling == "DEFAULT" else f" (PRIMFORGE_MAX_CPU_ISA is {ceiling})"
    registers = f"{chosen.registers} registers of {chosen.vector_bytes * 8} bits"
    yield "In use", f"{chosen.name}, {registers}{limit}"
    levels = enumerate((chosen.level1_bytes, chosen.level2_bytes), 1)
    yield (
        "Data caches",
        ", ".join(
            f"L{level} {size(count)}{'' if system.cache_bytes(level) else ' (assumed)'}"
            for level, count in levels
        ),
    )
    yield "Threads", f"{pf.get_num_threads()}, on {counted(system.usable_cores(), 'usable core')}"
    if settings.general_schedules_only():
        yield "Schedules", "only the general ones (PRIMFORGE_SCHEDULES is general)"


def run(options: argparse.Namespace) -> int:
    # Row by row and unwrapped: a bad setting still leaves what came before, and paths stay whole.
    for section in (_software, _engines, _processor, cache.rows):
        for name, value in section():
            print(f"{name:18}{value}", flush=True)
    return 0
