"""The errors that users catch. A message names the argument, the rule and a way out."""

import contextlib
from collections.abc import Iterable, Iterator

from primforge.core import system
from primforge.core.foreign import is_text, plain_text, reason, shown


class Error(Exception):
    """The base of every error that primforge raises."""

    __module__ = "primforge"


class InvalidArgument(Error, ValueError):
    """An argument breaks a rule. Nothing has been written."""

    __module__ = "primforge"


class Unsupported(Error, NotImplementedError):
    """The request has a meaning, but this version cannot run it."""

    __module__ = "primforge"


class EngineUnavailable(Error):
    """The engine's driver, library or device is missing."""

    __module__ = "primforge"


class OutOfMemory(Error, MemoryError):
    """An allocation failed. The library stays usable."""

    __module__ = "primforge"


def unknown_name(argument: str, given: object, known: Iterable[str]) -> InvalidArgument:
    """The error for a name that is not in a table, with the nearest one that is."""
    with system.no_fork:
        import difflib  # Only mistakes need it, and importing primforge must stay quick.

    names = list(known)
    spelling = (plain_text(given)[:80] if is_text(given) else shown(given)).lower()
    nearest = difflib.get_close_matches(spelling, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InvalidArgument(
        f"{argument} is {shown(given)}: it must be one of {', '.join(names)}.{hint}"
    )


@contextlib.contextmanager
def unpickling(what: str) -> Iterator[None]:
    """Around the reading of a pickled state, whose parts may be missing or of any type."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, InvalidArgument):
            raise
        raise InvalidArgument(
            f"The pickle of this {what} is damaged ({reason(error)}): it must be as primforge "
            "wrote it. Pickle the original again."
        ) from error
