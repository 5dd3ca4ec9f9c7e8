"""Compiled code on disk, so that a second process compiles nothing.

The files are executed, so the directory must be private, and each file is written atomically and
carries a checksum. The cache is disposable: any failure here costs a compilation and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from primforge.core import settings, system

KERNEL = ".kernel"
INDEX = ".index"
_PARTIAL = ".partial"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


class DiskCache:
    def __init__(self) -> None:
        self.directory = settings.cache_directory()
        self.limit = settings.cache_bytes()
        self._room = 0
        """What may still be written before the directory is measured again."""

    def problem(self) -> str | None:
        """Why the cache is not used, if it is not."""
        if self.limit == 0:
            return "PRIMFORGE_CACHE_BYTES is 0"
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            private = system.is_private(self.directory.stat())
        except OSError as error:
            return f"the directory cannot be made ({error.strerror})"
        return None if private else "other users can write to the directory"

    def entries(self) -> list[tuple[float, int, Path]]:
        """The time of last use, size and path of each file of ours, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.directory.iterdir():
                if path.suffix in (KERNEL, INDEX, _PARTIAL):
                    with contextlib.suppress(OSError):
                        status = path.stat()
                        found.append((status.st_mtime, status.st_size, path))
        return sorted(found)

    def read(self, key: str, suffix: str = KERNEL) -> bytes | None:
        if self.problem():
            return None
        path = self.directory / (key + suffix)
        try:
            with path.open("rb") as file:
                # Whoever can write to a directory above ours could have exchanged it just now.
                content = file.read() if system.is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        code = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return code

    def write(self, key: str, code: bytes, suffix: str = KERNEL) -> None:
        content = _checksum(key, code) + code
        if self.problem() or len(content) > self.limit:
            return
        if len(content) > self._room:
            self._make_room(len(content))
        self._room -= len(content)
        with contextlib.suppress(OSError):
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.directory)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(content)
                os.replace(partial, self.directory / (key + suffix))
            finally:
                Path(partial).unlink(missing_ok=True)

    def clear(self) -> list[OSError]:
        """Remove every file of ours, and return what went wrong."""
        errors = []
        for _, _, path in self.entries():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                errors.append(error)
        return errors

    def _make_room(self, needed: int) -> None:
        # Listing the directory on every write would be quadratic. A sixteenth at a time also
        # bounds how far processes that write at once can overshoot the limit.
        self._room = max(needed, self.limit // 16)
        entries = self.entries()
        excess = sum(size for _, size, _ in entries) + self._room - self.limit
        for _, size, path in entries:
            if excess <= 0:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= size


@dataclass
class Statistics:
    compiled: int = 0
    read_from_disk: int = 0


statistics = Statistics()


@functools.cache
def disk_cache() -> DiskCache:
    return DiskCache()


def key_of(origin: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(origin).encode()).hexdigest()[:40]


def found_on_disk(key: str) -> bytes | None:
    code = disk_cache().read(key)
    statistics.read_from_disk += code is not None
    return code


def compiled(origin: tuple[object, ...], translate: Callable[[], bytes]) -> bytes:
    """The code from disk, or else from `translate`. `origin` is everything that shapes it."""
    code = found_on_disk(key := key_of(origin))
    if code is None:
        disk_cache().write(key, code := translate())
        statistics.compiled += 1
    return code
