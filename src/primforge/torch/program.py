"""A graph for one set of sizes: our segments and PyTorch's operations, in the order of running."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    function: Callable[..., Sequence[Any]]
    """It takes a value for each of `reads`, and returns one for each of `writes`."""
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]


class Program:
    def __init__(
        self,
        inputs: Sequence[Hashable],
        steps: Sequence[Step],
        outputs: Sequence[Hashable],
        reasons: Mapping[Any, str],
    ) -> None:
        self.reasons = reasons
        """Why each operation that stays in PyTorch does."""
        self.functions = [each.function for each in steps]
        names = [*inputs, *(name for each in steps for name in each.writes)]
        slots = {name: number for number, name in enumerate(names)}
        self._blanks = [None] * (len(names) - len(inputs))
        self._outputs = [slots[name] for name in outputs]
        self._steps: list[tuple[Callable[..., Sequence[Any]], list[int], slice, list[int]]] = []
        needed, stop = set(self._outputs), len(names)
        for function, reads, writes in reversed(steps):
            read, start = [slots[name] for name in reads], stop - len(writes)
            dropped = {*read, *range(start, stop)} - needed
            self._steps.append((function, read, slice(start, stop), list(dropped)))
            needed.update(read)
            stop = start
        self._steps.reverse()

    def run(self, arguments: list[Any]) -> list[Any]:
        """It empties the list, so that a saved tensor is freed after its last use."""
        slots = arguments + self._blanks
        arguments.clear()
        for function, reads, writes, dropped in self._steps:
            slots[writes] = function(*[slots[at] for at in reads])
            for at in dropped:
                slots[at] = None
        return [slots[at] for at in self._outputs]
