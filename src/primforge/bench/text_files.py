"""The lines of a batch file or a log, however an editor or a shell saved it."""

from __future__ import annotations

import codecs
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import IO

from primforge.core.errors import InvalidArgument

LONGEST_LINE = 1 << 22
"""In characters. It has room for a concatenation of the most sources that there may be."""
DAMAGED = "\ufffd"
"""Stands for bytes that are no text, and for the rest of a line that is too long."""

_CHUNK_BYTES = 1 << 16
_LONE_ZERO = re.compile(rb"\0(?<!\0\0)(?!\0)")
_GZIP_MARK = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # It starts with UTF-16's mark, so it comes first.
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def _encoding(start: bytes) -> str:
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    # These files are nearly all ASCII, of which UTF-16 makes every second byte zero.
    zeros = [byte == 0 for byte in start]
    if zeros == [False, True] * 2:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False] * 2 else "utf-8"


def _texts(file: IO[bytes]) -> Iterator[str]:
    """The file in pieces, with "\\n" for every kind of line end."""
    chunk = file.read(4)
    if chunk.startswith(_GZIP_MARK):
        raise OSError("it is compressed: pipe it in through `gzip -dc`")
    encoding = _encoding(chunk)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    read = getattr(file, "read1", file.read)  # A pipe's lines are wanted as they come.
    while chunk:
        # PowerShell's >> appends UTF-16 to a file of any encoding. Without its zeros it is ASCII.
        yield newlines.decode(_LONE_ZERO.sub(b"", chunk) if encoding == "utf-8" else chunk)
        chunk = read(_CHUNK_BYTES)
    yield newlines.decode(b"", final=True)


def _lines(file: IO[bytes]) -> Iterator[str]:
    """A line that is too long is given at once: it may have no end."""
    unfinished: str | None = ""
    for text in _texts(file):
        first, *others = text.split("\n")
        if unfinished is not None:
            unfinished += first
            if len(unfinished) > LONGEST_LINE:
                yield unfinished[:LONGEST_LINE] + DAMAGED
                unfinished = None
        for line in others:
            if unfinished is not None:
                yield unfinished
            unfinished = line
    if unfinished:
        yield unfinished


def _opened(source: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if source != "-":
        return open(source, "rb")
    if sys.stdin is None:
        raise OSError("standard input is closed")
    return contextlib.nullcontext(sys.stdin.buffer)


def read_lines(source: str) -> Iterator[tuple[int, str]]:
    """Each line without its end, numbered from 1. `source` is a path, or "-" for standard input."""
    try:
        with _opened(source) as file:
            for number, line in enumerate(_lines(file), 1):
                # Files that were joined with `cat` keep their marks, each at the start of a line.
                yield number, line.lstrip("\ufeff")
    except (OSError, ValueError) as error:  # The latter is for a path with a zero in it.
        raise InvalidArgument(
            f"{source!r} cannot be read ({getattr(error, 'strerror', None) or error}): it must be "
            "a text file. Check its path and its permissions."
        ) from None
