"""The expressions of `--match`, whose dialect in benchdnn depends on the system.

On Windows they are much like Python's. Elsewhere they are POSIX's basic ones, in which `a+b` is
plain text and `a\\|b` a choice. An expression in the wrong dialect would find nothing and say
nothing, so both readings count.
"""

from __future__ import annotations

import contextlib
import re
import warnings

from primforge.core.errors import InvalidArgument

_ERRORS = (re.error, OverflowError, RecursionError)
_CLASSES = {
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:space:]": r"\s",
    "[:blank:]": r" \t",
}
_TOKEN = re.compile(r"\[:[a-z]+:]|\\.|.", re.DOTALL)
_SWAPPED = {
    **{sign: f"\\{sign}" for sign in "+?|(){}"},
    **{f"\\{sign}": sign for sign in "+?|(){}"},
    **_CLASSES,
}


def _from_basic(pattern: str) -> str:
    return _TOKEN.sub(lambda token: _SWAPPED.get(token[0], token[0]), pattern)


def compiled(pattern: str) -> re.Pattern[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of what later versions of Python may read otherwise.
        try:
            found = re.compile(pattern)
        except _ERRORS as error:
            raise InvalidArgument(
                f"it must be a regular expression, as in .*NCF.* ({error})."
            ) from None
        with contextlib.suppress(*_ERRORS):
            found = re.compile(f"(?:{pattern})|(?:{_from_basic(pattern)})")
        return found
