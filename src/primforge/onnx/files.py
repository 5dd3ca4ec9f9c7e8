"""The files of one model. Large ones are mapped, and none may lie outside the model's folder."""

from __future__ import annotations

import mmap
import os
import stat
from pathlib import Path

from primforge.core.errors import Error, InvalidArgument

_MAPPED_FROM = 8 << 20
"""A smaller file is read, so that what becomes of it later does not matter."""


class Files:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._contents: dict[Path, memoryview] = {}
        self._mapped: dict[Path, os.stat_result] = {}

    def read(self, path: Path) -> memoryview:
        if path not in self._contents:
            try:
                self._contents[path] = self._open(path)
            except (OSError, ValueError) as error:
                raise InvalidArgument(
                    f"{path} cannot be read ({getattr(error, 'strerror', None) or error}). "
                    "Check the path, and that the model's data files lie beside it."
                ) from error
        return self._contents[path]

    def _open(self, path: Path) -> memoryview:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _MAPPED_FROM:
                return memoryview(file.read())
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapped[path.resolve()] = status
        return memoryview(memory)

    def external(self, tensor: str, entries: dict[str, str], length: int) -> memoryview:
        """The bytes that a tensor's `external_data` names."""
        if not all(isinstance(each, str) for each in entries.values()):
            raise InvalidArgument(
                f"The place of the tensor {tensor!r} is not UTF-8 text. The model is damaged: "
                "export or fetch it again."
            )
        location = entries.get("location", "")
        if self._folder is None:
            raise InvalidArgument(
                f"The tensor {tensor!r} is stored in {location!r}, and a model given in memory has "
                "no folder to look in. Pass the model's path, or load its external data first."
            )
        folder = Path(os.path.realpath(self._folder))
        is_name = "\0" not in location and not os.path.isabs(location)
        path = Path(os.path.realpath(folder / location)) if is_name else None
        if path is None or not path.is_relative_to(folder):
            raise InvalidArgument(
                f"The tensor {tensor!r} is stored in {location!r}, which is outside the model's "
                f"folder, {folder}: external data must have a relative path that stays inside it, "
                "also through symbolic links. Copy the file there."
            )
        offset, stated = entries.get("offset", "0"), entries.get("length", str(length))
        contents = self.read(path)
        if not all(each.isdecimal() and len(each) < 20 for each in (offset, stated)) or (
            int(offset) + int(stated) > len(contents)
        ):
            raise InvalidArgument(
                f"The tensor {tensor!r} is {stated} bytes at offset {offset} of {path}, which has "
                f"{len(contents)}: the file is truncated, or is another model's. Fetch it again."
            )
        return contents[int(offset) : int(offset) + int(stated)]

    def check_unchanged(self) -> None:
        """A mapped file that was overwritten would give other weights, or end the process."""
        for path, before in self._mapped.items():
            try:
                now = path.stat()
            except OSError:  # A removed file lives on for as long as it is mapped.
                continue
            is_same = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
            if os.path.samestat(now, before) and not is_same:
                raise Error(
                    f"{path} has changed since the session was made, and the session reads its "
                    "weights from there. Make a new session."
                )
