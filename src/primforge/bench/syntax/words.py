"""The words of a batch file, one at a time, without its comments and line breaks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from primforge.bench.text_files import read_lines

_JOINTS = (",", "+", ":", "=")


class Word(NamedTuple):
    text: str
    file: str = ""
    """Empty on the command line."""
    line: int = 0

    @property
    def place(self) -> str:
        """What a message about it begins with."""
        name = "standard input" if self.file == "-" else self.file
        return f"{name}:{self.line}: " if name else ""


def _pieces(file: str) -> Iterator[Word]:
    """A backslash is left on the piece that it continues, and an empty piece ends each line."""
    for number, line in read_lines(file):
        for text in line.split():
            if text.startswith("#"):
                break
            yield Word(text, file, number)
        yield Word("", file, number)


def words_in(file: str) -> Iterator[Word]:
    """A backslash joins the two halves of a word. Between whole words it only breaks the line."""
    held, continues, touches = None, False, False
    for piece in _pieces(file):
        text = piece.text.removesuffix("\\")
        if text:
            cut = held and (touches or held.text.endswith(_JOINTS) or text.startswith(_JOINTS))
            if held and continues and cut and not text.startswith("--"):
                held = held._replace(text=held.text + text)
            else:
                yield from [held] if held else []
                held = piece._replace(text=text)
        if piece.text:
            continues, touches = text != piece.text, bool(text)
        elif held and not continues:  # Whoever writes to a pipe should not wait for a next line.
            yield held
            held = None
    yield from [held] if held else []
