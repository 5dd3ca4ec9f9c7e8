"""Write the table of operators in docs/onnx.md, from the one in primforge.onnx."""

from __future__ import annotations

import collections
import re
from pathlib import Path

from onnx import defs

from primforge.onnx.table import OLDEST_OPSET, OPERATORS, schema_of

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"
GENERATED = re.compile(
    r"(?<=<!-- Written by tools/onnx_operators.py -->\n).*?(?=<!-- End -->)", re.S
)
NEWEST_OPSET = 29
"""The table does not change with the installed onnx, as long as that has this opset."""


def cell(names):
    return " ".join(f"`{name}`" for name in sorted(names))


def table():
    families, limits = collections.defaultdict(list), collections.defaultdict(list)
    for (domain, name), entry in OPERATORS.items():
        title = f"{domain}.{name}".lstrip(".")
        families[entry.function.__module__.rpartition(".")[2].capitalize()].append(title)
        since = f"From opset {entry.since}." * (entry.since > OLDEST_OPSET)
        if note := f"{since} {entry.limits}".strip():
            limits[note].append(title)
    rows, others = sorted(families.items()), {True: [], False: []}
    for name in {each.name for each in defs.get_all_schemas() if not each.domain}:
        if ("", name) not in OPERATORS and (schema := schema_of("", name, NEWEST_OPSET)):
            others[schema.has_body].append(name)
    rows += [("Through ONNX's own definitions", others[True]), ("**Not supported**", others[False])]
    lines = ["| Family | Operators |", "|---|---|"]
    lines += [f"| {family} | {cell(names)} |" for family, names in rows]
    lines += ["", "| Operators | Limits |", "|---|---|"]
    lines += sorted(f"| {cell(names)} | {note} |" for note, names in limits.items())
    return "\n".join(["", *lines, "", ""])


def updated(page):
    text, count = GENERATED.subn(lambda _: table(), page)
    assert count == 1, "the page has lost its markers"
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
