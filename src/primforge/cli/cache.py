"""`primforge cache`: show the compiled kernels that are kept on disk, or remove them."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import primforge as pf
from primforge.cli.terminal import counted, size
from primforge.targets.disk_cache import INDEX, DiskCache

SUMMARY = "Show the cache of compiled kernels, or clear it."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["show", "clear"],
        default="show",
        help="clear removes the kernels and no other file; running programs are not disturbed",
    )
    parser.add_argument("--clear", action="store_true", help="the same as clear")


def _contents(cache: DiskCache) -> str:
    entries = cache.entries()
    kernels = sum(path.suffix != INDEX for _, _, path in entries)
    return f"{counted(kernels, 'kernel')}, {size(sum(count for _, count, _ in entries))}"


def rows() -> Iterator[tuple[str, str]]:
    cache = DiskCache()
    yield "Kernel cache", str(cache.directory)
    if problem := cache.problem():
        yield "", f"not used, so every process compiles again: {problem}"
    else:
        yield "", f"{_contents(cache)} of {size(cache.limit)}"


def run(options: argparse.Namespace) -> int:
    if options.clear or options.action == "clear":
        cache = DiskCache()
        contents = _contents(cache)
        if errors := cache.clear():
            raise pf.Error(
                f"{counted(len(errors), 'file')} in {cache.directory} could not be removed "
                f"({errors[0].strerror}). Check its permissions, or set PRIMFORGE_CACHE_DIR."
            )
        print(f"Removed {contents}.")
    for name, value in rows():
        print(f"{name:18}{value}")
    return 0
