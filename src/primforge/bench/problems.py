"""A driver, the family of problems that one descriptor stands for, and one problem of it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from primforge.bench.cases import Case
from primforge.bench.syntax.options import ATTRIBUTES, Option, key_of
from primforge.bench.syntax.settings import Settings
from primforge.bench.syntax.values import Descriptor, Shape
from primforge.core.errors import InvalidArgument

_DATA = ("src", "query", "key", "value")
_LEARNT = ("weights", "bias", "scale", "shift")


class Choice(NamedTuple):
    """One entry of an option's list."""

    option: Option
    text: str
    value: Any

    @staticmethod
    def of(option: Option, text: str = "") -> Choice:
        return Choice(option, text or option.default, option.read(text or option.default))

    @property
    def feature(self) -> str | None:
        return self.option.feature(self.value)


@dataclass(frozen=True)
class Driver:
    name: str
    options: tuple[Option, ...]
    """Without the attributes. Of a family's problems, the last option's values change quickest."""
    read: Callable[[str], Descriptor]
    build: Callable[[Problem], Case]
    csv_fields: str = ""
    """Its own columns of `--perf-template=csv`."""
    features: tuple[str, ...] = ()
    """Those of `FEATURES` that it can run."""
    takes_any_option: bool = False
    parts: Callable[[Problem], tuple[Problem, ...]] = lambda problem: (problem,)
    """The calls that a problem takes here, where oneDNN has one primitive for several of ours."""
    call: Callable[[Problem], Any] | None = None
    """Makes a problem's `Call`, where the usual ones do not serve."""

    @property
    def all_options(self) -> tuple[Option, ...]:
        return self.options + ATTRIBUTES

    @cached_property
    def defaults(self) -> Mapping[str, tuple[Choice, ...]]:
        return {key_of(option.name): (Choice.of(option),) for option in self.all_options}

    def option(self, key: str) -> Option | None:
        if key in self.defaults:
            return self.defaults[key][0].option
        return Option(key, str) if self.takes_any_option else None


@dataclass(frozen=True)
class Problem:
    driver: Driver
    choices: Mapping[str, Choice]
    text: str
    descriptor: Descriptor
    settings: Settings

    def __getitem__(self, name: str) -> Any:
        return self.choices[key_of(name)].value

    def get(self, name: str) -> Any:
        return self[name] if key_of(name) in self.choices else None

    def each(self, name: str, count: int) -> tuple[Any, ...]:
        """An option that has an entry for each of `count` tensors, or one for them all."""
        entries: tuple[Any, ...] = self[name]
        if len(entries) not in (1, count):
            raise InvalidArgument(
                f"--{name} has {len(entries)} entries, for {count} tensors. Give one for each, "
                "with colons between them, or one for all."
            )
        return entries * (count // len(entries))

    @property
    def is_backward(self) -> bool:
        return str(self.get("dir") or self.get("prop")).startswith("BWD")

    def wanted(self, inputs: Collection[str]) -> tuple[str, ...]:
        """Those of `inputs` whose gradients its direction asks for."""
        data, learnt = (tuple(filter(inputs.__contains__, each)) for each in (_DATA, _LEARNT))
        by_direction = {"BWD_D": data, "BWD_DW": data + learnt}
        return by_direction.get(self["dir"], learnt or data)

    def strides(self, count: int) -> tuple[Shape | None, ...]:
        """For each input and then the result, None where its tag holds."""
        if not any(self["strides"]):
            return (None,) * count
        return self.each("strides", count)

    @property
    def shape(self) -> Shape:
        """The descriptor's first, with `--mb` applied."""
        first, *rest = self.descriptor.shapes[0]
        return (self.get("mb") or first, *rest)

    @property
    def result_shape(self) -> Shape:
        """The descriptor's last, with `--mb` applied."""
        return (self.shape[0], *self.descriptor.shapes[-1][1:])

    def with_values(self, **values: Any) -> Problem:
        """As if its options had been read as these. Its command stays that of the whole."""
        changed = {
            key_of(name): self.choices[key_of(name)]._replace(value=value)
            for name, value in values.items()
        }
        return replace(self, choices={**self.choices, **changed})

    def options(self) -> list[str]:
        return [
            f"--{option.name}={text}"
            for option, text, _ in self.choices.values()
            if text != option.default or self.settings.canonical
        ]

    def __str__(self) -> str:
        """The arguments of `primforge bench` that run it alone."""
        return " ".join(
            [*self.settings.words(), f"--{self.driver.name}", *self.options(), self.text]
        )


@dataclass(frozen=True)
class Family:
    """Every combination of the options' lists. Any one can be had without making the others."""

    driver: Driver
    choices: Mapping[str, tuple[Choice, ...]]
    text: str
    descriptor: Descriptor
    settings: Settings
    pattern: re.Pattern[str] | None = None

    @property
    def size(self) -> int:
        return math.prod(map(len, self.choices.values()))

    def problem(self, index: int) -> Problem:
        chosen = {}
        for key, entries in reversed(list(self.choices.items())):
            index, digit = divmod(index, len(entries))
            chosen[key] = entries[digit]
        in_order = dict(reversed(chosen.items()))
        return Problem(self.driver, in_order, self.text, self.descriptor, self.settings)

    def matching(self) -> Iterator[Family]:
        """Itself, or one by one the problems in whose command `--match` finds its pattern."""
        if self.pattern is None:
            yield self
            return
        for problem in map(self.problem, range(self.size)):
            if self.pattern.search(str(problem)):
                alone = {key: (choice,) for key, choice in problem.choices.items()}
                yield replace(self, choices=alone, pattern=None)

    def without(self, features: Collection[str]) -> Family:
        if not features:
            return self
        kept = {
            key: tuple(choice for choice in entries if choice.feature not in features)
            for key, entries in self.choices.items()
        }
        return replace(self, choices=kept)
