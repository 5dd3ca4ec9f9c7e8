"""The errors that users catch. A message names the argument, the rule and a way out."""

from collections.abc import Iterable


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
    import difflib  # Only mistakes need it, and importing primforge must stay quick.

    names = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InvalidArgument(f"{argument} is {given!r}: it must be one of {', '.join(names)}.{hint}")
