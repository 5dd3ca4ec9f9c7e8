"""Names for generated code in Linux's `perf`, which reads them from a file named by the process."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from primforge.core import system

_lines: list[str] = []
_libraries: list[object] = []
"""The file cannot say that a name has lapsed, so no other kernel may come to lie at its place."""


def _append(lines: list[str]) -> None:
    try:
        system.append_to_perf_map("".join(lines))
    except OSError as error:
        warnings.warn(
            f"PRIMFORGE_PERF_MAP is set, and {system.perf_map_path()} cannot be written "
            f"({error.strerror}), so kernels have no names in perf. Remove that file.",
            RuntimeWarning,
            stacklevel=1,
        )


def name_functions(library: object, addresses: Mapping[str, int], code_bytes: int) -> None:
    """The functions fill `code_bytes` of one section. The caller holds `system.no_fork`."""
    ordered = sorted((address, name) for name, address in addresses.items())
    ends = [address for address, _ in ordered[1:]] + [ordered[0][0] + code_bytes]
    pairs = zip(ordered, ends, strict=True)
    lines = [f"{start:x} {end - start:x} {name}\n" for (start, name), end in pairs]
    _libraries.append(library)
    _lines.extend(lines)
    _append(lines)


# A child has its parent's kernels, and a file of its own.
system.around_fork(in_child=lambda: _append(_lines))
