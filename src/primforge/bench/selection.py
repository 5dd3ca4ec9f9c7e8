"""Which problems of a list are run: `--exclude`, then `--sample`."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from primforge.bench.problems import Family, Problem
from primforge.bench.syntax import values
from primforge.bench.syntax.options import FEATURES
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown

_features = values.several(values.one_of("the kind", FEATURES), ",")


@dataclass
class Selection:
    sample: int | None = None
    seed: int = 0
    exclude: tuple[str, ...] = ()
    excluded: int = 0
    """How many problems `exclude` has left out so far."""
    kept: int = 0

    def take_options(self, words: Sequence[str]) -> list[str]:
        """Read its options, which hold wherever they stand, and return the other words."""
        others = []
        for word in words:
            name, has_value, value = word.lower().partition("=")
            try:
                if name in ("--sample", "--seed", "--exclude") and not has_value:
                    raise InvalidArgument(f"it needs a value, with no spaces: {name}=VALUE.")
                if name == "--sample":
                    self.sample = values.positive(value)
                elif name == "--seed":
                    self.seed = values.natural(value)
                elif name == "--exclude":
                    self.exclude += _features(value) if value else ()
                else:
                    others.append(word)
            except InvalidArgument as error:
                raise InvalidArgument(f"{shown(word)}: {error}") from None
        return others

    def filtered(self, families: Iterable[Family]) -> Iterator[Family]:
        for listed in families:
            for family in listed.matching():
                rest = family.without(self.exclude)
                self.excluded += family.size - rest.size
                self.kept += rest.size
                yield rest

    def problems(self, families: Iterable[Family]) -> Iterable[Problem]:
        """In the list's order. A sample is a list, and is drawn at once."""
        filtered = self.filtered(families)
        if self.sample is not None:
            return _drawn(filtered, self.sample, random.Random(self.seed))
        return (family.problem(index) for family in filtered for index in range(family.size))


def _drawn(families: Iterable[Family], count: int, generator: random.Random) -> list[Problem]:
    """Every problem has the same chance, in one pass that makes only those that it takes.

    Think of a random key for each problem: the reservoir holds those with the least keys. The
    greatest key in it gives the odds that a later problem gets in, and so the distance to the next.
    """

    def uniform() -> float:
        return generator.random() or 0.5

    reservoir: list[tuple[int, Problem]] = []
    first, wanted, log_odds = 0, 0, 0.0
    for family in families:
        end = first + family.size
        while wanted < end:
            entry = wanted, family.problem(wanted - first)
            if len(reservoir) < count:
                reservoir.append(entry)
            else:
                reservoir[generator.randrange(count)] = entry
            wanted += 1
            if len(reservoir) == count:
                log_odds += math.log(uniform()) / count
                odds = min(math.exp(log_odds), 1 - 2**-53)
                wanted += int(math.log(uniform()) / math.log1p(-odds))
        first = end
    return [problem for _, problem in sorted(reservoir, key=lambda entry: entry[0])]
