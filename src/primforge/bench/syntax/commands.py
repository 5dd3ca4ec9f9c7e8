"""benchdnn's state machine: options hold until they change, and each descriptor takes them all."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from primforge.bench.drivers import DRIVERS, IMPLEMENTED
from primforge.bench.problems import Choice, Driver, Family
from primforge.bench.syntax import patterns
from primforge.bench.syntax.options import Option, key_of
from primforge.bench.syntax.settings import SETTERS, WITHOUT_EFFECT, Settings
from primforge.bench.syntax.words import Word, words_in
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown

SELECTORS = ("sample", "seed", "exclude")
_DEEPEST = 64
_PROGRAM = re.compile(r"(.*[/\\])?benchdnn(\.exe)?", re.IGNORECASE)


class ReadOnce(Exception):
    """A batch file is a pipe, which a look ahead would use up."""


class Reader:
    def __init__(self, settings: Settings | None = None, *, looking_ahead: bool = False) -> None:
        self.settings = settings or Settings()
        self.descriptors = 0
        self._looking_ahead = looking_ahead
        self._driver: Driver | None = None
        self._choices: dict[str, tuple[Choice, ...]] = {}
        self._pattern: re.Pattern[str] | None = None

    def families(self, words: Iterable[str]) -> Iterator[Family]:
        """One for each descriptor, as soon as it has been read."""
        return self._read(map(Word, words), ())

    def _read(self, words: Iterable[Word], inside: tuple[str, ...]) -> Iterator[Family]:
        for word in words:
            try:
                found = self._take(word, inside)
            except InvalidArgument as error:
                raise InvalidArgument(f"{word.place}{shown(word.text)}: {error}") from None
            if isinstance(found, str):
                yield from self._read(words_in(found), (*inside, found))
            elif found is not None:
                self.descriptors += 1
                yield found

    def _take(self, word: Word, inside: tuple[str, ...]) -> Family | str | None:
        """A descriptor gives its family, and `--batch` the file to read."""
        text = re.sub("^-v(?=[0-9])", "--verbose=", word.text)
        if not text.startswith("-"):
            # A command that was pasted whole begins with the program's name.
            return None if _PROGRAM.fullmatch(text) else self._family(text)
        name, has_value, value = text.partition("=")
        key = key_of(name.removeprefix("--"))
        if key in DRIVERS or key == "reset":
            if has_value:
                raise InvalidArgument(f"it takes no value. Write --{key}.")
            if self._driver or key == "reset":  # One before the first driver is meant for it.
                self._pattern = None
            self._driver = DRIVERS.get(key, self._driver)
            self._choices = dict(self._driver.defaults if self._driver else {})
        elif key in SELECTORS:
            raise InvalidArgument("it applies to the whole run. Put it on the command line.")
        else:
            common = key in SETTERS or key in WITHOUT_EFFECT or key in ("batch", "match")
            option = None if common else self._option(name, key)
            if not has_value:
                raise InvalidArgument(f"it needs a value, with no spaces: {name}=VALUE.")
            if key == "batch":
                return self._located(value, inside)
            self._set(key, option, value)
        return None

    def _family(self, text: str) -> Family:
        try:
            driver = self._named_driver()
            descriptor = driver.read(text)
        except InvalidArgument as error:
            raise InvalidArgument(_mistaken_for_a_problem(text) or str(error)) from None
        return Family(driver, dict(self._choices), text, descriptor, self.settings, self._pattern)

    def _set(self, key: str, option: Option | None, value: str) -> None:
        if option is not None:
            self._choices[key] = tuple(Choice.of(option, each) for each in value.split(","))
        elif key == "match":
            self._pattern = patterns.compiled(value) if value else None
        elif key in SETTERS:
            field, read = SETTERS[key]
            given = read(value) if value else getattr(Settings(), field)
            self.settings = replace(self.settings, **{field: given})

    def _named_driver(self) -> Driver:
        if self._driver is None:
            raise InvalidArgument("no driver has been named yet. Put one, such as --matmul, first.")
        return self._driver

    def _option(self, name: str, key: str) -> Option:
        driver = self._driver
        if driver is not None and name.startswith("--") and (option := driver.option(key)):
            return option
        if driver is None and any(key in each.defaults for each in DRIVERS.values()):
            self._named_driver()
        if name == "-v":
            raise InvalidArgument("it needs a level, with no spaces: -v1.")
        own = [option.name for option in driver.all_options] if driver else []
        known = [*own, *DRIVERS, *SETTERS, *SELECTORS, *WITHOUT_EFFECT, "batch", "match", "reset"]
        nearest = difflib.get_close_matches(key[:80].lstrip("-"), known, n=1, cutoff=0.65)
        hint = f" Did you mean '--{nearest[0]}'?" if nearest else ""
        if driver is None:
            names = " ".join(f"--{each}" for each in IMPLEMENTED)
            raise InvalidArgument(f"there is no such option, and the drivers are {names}.{hint}")
        names = " ".join(f"--{option.name}" for option in driver.options)
        raise InvalidArgument(f"--{driver.name} has no such option. Its own are {names}.{hint}")

    def _located(self, name: str, inside: tuple[str, ...]) -> str:
        name = os.path.expanduser(name.strip("\"'"))  # Shells leave a ~ after an = as it is.
        folders = [*map(os.path.dirname, reversed(inside)), ""]
        folders += [os.path.join("inputs", self._driver.name)] if self._driver else []
        places = [os.path.join(folder, name) for folder in folders]
        paths = [each for each in places if os.path.exists(each) and not os.path.isdir(each)]
        if name == "-":
            paths = [name]
        elif name and not paths and any(map(os.path.isdir, places)):
            raise InvalidArgument("it is a folder. Name a file in it.")
        elif not paths:
            raise InvalidArgument(f"there is no such file.{_nearest_file(places[0])}")
        if os.path.realpath(paths[0]) in map(os.path.realpath, inside):
            chain = " > ".join([*inside, paths[0]])
            raise InvalidArgument(f"the file includes itself ({chain}). Remove this word.")
        if len(inside) >= _DEEPEST:
            raise InvalidArgument(f"files nest at most {_DEEPEST} deep. Include them side by side.")
        # Where /dev/stdin is a file, some systems share its position with whoever opens it.
        if self._looking_ahead and (paths[0].startswith("/dev/") or not os.path.isfile(paths[0])):
            raise ReadOnce
        return paths[0]


def _mistaken_for_a_problem(text: str) -> str | None:
    if "_verbose," in text:
        return "this is a log. Give it to `primforge replay`."
    if text.startswith(("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")):
        return "its dash is a word processor's. An option starts with two hyphens."
    return "it is a file. To read it, write --batch=FILE." if os.path.isfile(text) else None


def _nearest_file(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        files = [entry.name for entry in os.scandir(folder or ".") if entry.is_file()]
    except (OSError, ValueError):
        files = []
    nearest = difflib.get_close_matches(name[:80], files, n=1)
    where = " It is looked for beside the files that name it, here, and in inputs/DRIVER."
    return f" Did you mean {nearest[0]!r}?" if nearest else where
