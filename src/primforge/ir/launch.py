"""What a schedule hands to a target: how to generate a kernel, and the arguments of one run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from primforge.core.dtypes import DType


class Address(NamedTuple):
    """A place in a buffer whose own address only the call knows."""

    buffer: str
    byte_offset: int


class Launch(NamedTuple):
    """`generate` is a pure function of the recipe, so a cached kernel is never generated again."""

    implementation: str
    detail: str
    generate: Callable[[Any, Any], Any]
    """From the recipe and the capabilities to a kernel, or to a `LibraryProduct`."""
    recipe: Hashable
    arguments: Mapping[Hashable, Address | float]
    """A value for each of the kernel's arguments, by name. More do no harm."""
    tasks: int
    """On a GPU, the groups of threads."""
    nanoseconds: float
    """A rough time on one core. It decides how many threads are worth waking."""
    scratch_bytes: int = 0
    """For each thread."""
    serial: bool = False
    """Tasks share bytes of the result, so one thread must run them all."""


class Matrices(NamedTuple):
    """A batch of matrices as BLAS has them: the first axis is contiguous."""

    dtype: DType
    shape: tuple[int, int]
    line: int
    batch_stride: int
    alignment: int
    """Of the first element, in bytes."""


class LibraryProduct(NamedTuple):
    """`result = first @ second + bias`, for a vendor's library. Its arguments have those names."""

    first: Matrices
    second: Matrices
    result: Matrices
    transposed: tuple[bool, bool]
    batch: int
    accumulator: DType
    has_bias: bool
    """One of the result's type, along its first axis."""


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
