"""The language of `--perf-template`: text in which `%name%` stands for a field."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from primforge.core.errors import InvalidArgument, unknown_name
from primforge.core.foreign import shown

MEASURES = (
    *("time", "flops", "bw", "ops", "ibytes", "obytes", "iobytes"),
    *("ctime", "cptime", "cpdtime", "clocks", "freq"),
)
_DESCRIPTIONS = (
    *("prb", "desc", "name", "driver", "engine", "impl", "idx", "attr", "dir", "alg", "axis", "mb"),
    *("flags", "dt", "sdt", "ddt", "bia_dt", "cfg", "tag", "stag", "wtag", "dtag", "stat_tag"),
    *("eps", "group", "prop", "activation", "direction"),
)
_FIELD = re.compile(r"%([-0+]?)([KMG]?)(\w+)%")


class Field(NamedTuple):
    statistic: str
    """The least of the times is "-", their mean "0" and the greatest "+"."""
    unit: str
    name: str


def filled(template: str, text_of: Callable[[Field], str]) -> str:
    return _FIELD.sub(lambda found: text_of(Field(*found.groups())), template)


def checked(template: str) -> str:
    if "%" not in template and template.lower() not in ("def", "csv"):
        raise unknown_name("a template without a %field%", template, ("def", "csv"))
    if malformed := re.search(r"%[-+@\w]+%", _FIELD.sub(" ", template)):
        raise InvalidArgument(
            f"{shown(malformed[0])} is no field. Write one of - 0 + if you like, then one of K M G "
            "if you like, and then the name, as in %-Gflops%."
        )
    for *_, name in _FIELD.findall(template):
        if name not in MEASURES + _DESCRIPTIONS:
            raise unknown_name("a field", name, MEASURES + _DESCRIPTIONS)
    return template
