"""Everything that depends on the operating system. Each Linux answer has a portable stand-in."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import platform
import stat
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

IS_LINUX = sys.platform == "linux"
"""Tests clear this, to run the stand-ins."""

# The entry of the auxiliary vector (AT_HWCAP or AT_HWCAP2), and the bit in it.
_ARM_FEATURE_BITS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
_MADV_HUGEPAGE = 14
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_ELF_64_LITTLE_ENDIAN, _ELF_WRITABLE = b"\x7fELF\x02\x01", 2
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return ""


def _cgroup_cores() -> float:
    """The tightest CPU quota on this process's control group or on any above it."""
    groups = {Path()}
    for line in _read(_CGROUP_MEMBERSHIP).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    quotas = [math.inf]
    for group in groups:
        first_version = _CGROUP_ROOT / "cpu" / group
        words = _read(_CGROUP_ROOT / group / "cpu.max").split() or [
            _read(first_version / "cpu.cfs_quota_us"),
            _read(first_version / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def usable_cores() -> int:
    if not IS_LINUX:
        return os.cpu_count() or 1
    return math.ceil(min(len(os.sched_getaffinity(0)), _cgroup_cores()))


def cache_bytes(level: int) -> int | None:
    """The size of one core's data cache, where the system tells."""
    if IS_LINUX:
        for entry in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
            size = _read(entry / "size").removesuffix("K")
            holds_data = _read(entry / "type") != "Instruction"
            if _read(entry / "level") == str(level) and holds_data and size.isdigit():
                return int(size) << 10 or None
    return None


@functools.cache
def memory_bytes() -> int:
    """All the memory and swap space, or more than any if the system does not tell."""
    lines = _read(Path("/proc/meminfo")).splitlines() if IS_LINUX else []
    found = [line.split()[1] for line in lines if line.startswith(("MemTotal:", "SwapTotal:"))]
    return 1024 * sum(map(int, found)) or 1 << 50


def check_fits(nbytes: int) -> None:
    """A system that overcommits would grant any amount, and kill the process when it is used."""
    if nbytes > memory_bytes():
        raise MemoryError


def processor_name() -> str:
    if IS_LINUX:
        for line in _read(Path("/proc/cpuinfo")).splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write there. Windows has no such bits, but private profiles."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def perf_map_path() -> str:
    """`perf` looks there, whatever TMPDIR is."""
    return f"/tmp/perf-{os.getpid()}.map"


def append_to_perf_map(text: str) -> None:
    """Python's `-X perf` shares the file. Its name is easy to guess, so it may be another's."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(perf_map_path(), flags, 0o600), "wb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_nlink > 1:
            raise PermissionError(errno.EPERM, "it is not a plain file of this user's")
        file.write(text.encode())


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def arm_features() -> set[str]:
    """By LLVM's names. NEON is part of every 64-bit Arm processor."""
    if not IS_LINUX:
        return {"neon"}
    read = _c_library().getauxval
    read.restype = ctypes.c_ulong
    found = (name for name, (word, bit) in _ARM_FEATURE_BITS.items() if read(word) >> bit & 1)
    return {"neon", *found}


def permits_tiles() -> bool:
    """Ask for AMX's registers, for the whole process. Signal stacks must then hold them too."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return IS_LINUX and _c_library().syscall(*request) == 0


def yield_function() -> int:
    """The address of the C function that offers this core to another thread."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return ctypes.cast(getattr(_c_library(), name), ctypes.c_void_p).value or 0


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For memory that another library has just allocated. It is only advice, and may be ignored."""
    if IS_LINUX:
        skipped = -address % mmap.PAGESIZE
        length = ctypes.c_size_t((nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)
        _c_library().madvise(ctypes.c_void_p(address + skipped), length, _MADV_HUGEPAGE)


def _writable_parts(library: str) -> list[tuple[int, int]]:
    """The offsets in the file between which the loader, or the library itself, may write."""
    with open(library, "rb") as file:
        magic, table, entry_bytes, count = struct.unpack("<6s26xQ14xHH", file.read(58))
        if magic != _ELF_64_LITTLE_ENDIAN:
            raise ValueError(library)
        file.seek(table)
        segments = [struct.unpack_from("<4xIQ16xQ", file.read(entry_bytes)) for _ in range(count)]
    return [(first, first + size) for flags, first, size in segments if flags & _ELF_WRITABLE]


def give_back_library_pages(name: str) -> None:
    """Unmap a loaded library's code and constants. Those used again come from the file's cache.

    A mapping's permissions do not tell which these are: relocated tables are read-only too.
    """
    with contextlib.suppress(OSError, ValueError, struct.error):  # It is only a saving.
        for line in _read(Path("/proc/self/maps")).splitlines() if IS_LINUX else ():
            if not line.endswith(f"/{name}"):
                continue
            addresses, _, offset, _, _, library = line.split(maxsplit=5)
            low, high = (int(each, 16) for each in addresses.split("-"))
            first, last = int(offset, 16), int(offset, 16) + high - low
            if all(last <= start or end <= first for start, end in _writable_parts(library)):
                length = ctypes.c_size_t(high - low)
                _c_library().madvise(ctypes.c_void_p(low), length, mmap.MADV_DONTNEED)


def around_fork(
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object] = lambda: None,
) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


no_fork = threading.RLock()
"""A fork waits for whoever holds this. Its child would inherit a half-changed LLVM, or the lock of
a half-imported module, with no thread left to finish the job."""
around_fork(no_fork.acquire, no_fork.release, no_fork._at_fork_reinit)  # type: ignore[attr-defined]


def never_forked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def locked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with no_fork:
            return function(*arguments, **keywords)

    return locked
