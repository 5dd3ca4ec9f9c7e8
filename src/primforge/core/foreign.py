"""Looking at a caller's object, any of whose methods may raise or lie."""

from __future__ import annotations

import reprlib
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxtuple, _BRIEF.maxstring, _BRIEF.maxother = 3, 32, 80, 120


def shown(value: object) -> str:
    """For a message: short, and there even if `repr` fails, as it does of a very long integer."""
    try:
        return _BRIEF.repr(value)
    except Exception:
        return f"an unprintable {type(value).__name__}"


def reason(error: BaseException) -> str:
    """For a message: what another's exception says."""
    try:
        return plain_text(str(error))
    except Exception:
        return type(error).__name__


def offers(value: object, attribute: str) -> bool:
    """`hasattr`, which by itself lets through all but an AttributeError."""
    try:
        return hasattr(value, attribute)
    except Exception:
        return False


def is_text(value: object) -> bool:
    """`isinstance` would believe a proxy's `__class__`."""
    return issubclass(type(value), str)


def plain_text(text: Any) -> str:
    """The characters alone: a subclass could equal a name that it does not spell."""
    return str.__str__(text)


def plain_list(value: Any) -> list[Any] | tuple[Any, ...] | None:
    """What a list or a tuple holds, whatever a subclass says of it; None for anything else."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, list):
        return list.copy(value)
    return tuple(tuple.__iter__(value)) if issubclass(kind, tuple) else None
