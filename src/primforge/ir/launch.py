"""What a schedule hands to a target: how to generate a kernel, and the arguments of one run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from primforge.ir.capabilities import Capabilities
from primforge.ir.kernel import Kernel


class Address(NamedTuple):
    """A place in a buffer whose own address only the call knows."""

    buffer: str
    byte_offset: int


class Launch(NamedTuple):
    """`generate` is a pure function of the recipe, so a cached kernel is never generated again."""

    implementation: str
    detail: str
    generate: Callable[[Any, Capabilities], Kernel]
    recipe: Hashable
    arguments: Mapping[Hashable, Address | float]
    """A value for each of the kernel's arguments, by name. More do no harm."""
    tasks: int
    nanoseconds: float
    """A rough time on one core. It decides how many threads are worth waking."""
    scratch_bytes: int = 0
    """For each thread."""
    serial: bool = False
    """Tasks share bytes of the result, so one thread must run them all."""


class Declined(NamedTuple):
    reason: str


@dataclass
class Schedule:
    """The launches of a plan, in order, and the account of how they were chosen."""

    launches: list[Launch] = field(default_factory=list)
    temporaries: dict[str, int] = field(default_factory=dict)
    account: list[str | Launch] = field(default_factory=list)

    def add(self, launch: Launch) -> None:
        self.launches.append(launch)
        self.account.append(launch)

    def temporary(self, size: int) -> str:
        name = f"temporary{len(self.temporaries)}"
        self.temporaries[name] = size
        return name
