"""What a schedule hands to a target: how to generate a kernel, and the arguments of one run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from primforge.core.dtypes import DType
from primforge.ir.library_graph import LibraryGraph
from primforge.ir.stage import Loop


class Address(NamedTuple):
    """A place in a buffer whose own address only the call knows."""

    buffer: str
    byte_offset: int
    pace: int = 0
    """How many bytes it moves from one turn of a loop to the next."""


class Cut(NamedTuple):
    """One way to share out a CPU kernel's work. The fields are as in `Launch`."""

    arguments: Mapping[Hashable, Address | float]
    """Those that depend on it. None is an address."""
    tasks: int
    scratch_bytes: int


class Launch(NamedTuple):
    """`generate` is a pure function of the recipe, so a cached kernel is never generated again."""

    implementation: str
    detail: str
    generate: Callable[[Any, Any], Any]
    """From the recipe and the capabilities to a kernel, or to a `LibraryCall`."""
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
    turns: int = 1
    """Of the loop that it is in."""
    closes: int = 0
    """If it is the last of a loop, how many launches that has."""
    smaller_teams: tuple[tuple[int, Cut], ...] = ()
    """Better cuts for at most so many threads, the fewest first."""

    def for_team(self, threads: int) -> Launch:
        for most, (arguments, tasks, scratch_bytes) in self.smaller_teams:
            if threads <= most:
                merged = {**self.arguments, **arguments}
                return self._replace(arguments=merged, tasks=tasks, scratch_bytes=scratch_bytes)
        return self

    def at_turn(self, turn: int) -> Launch:
        """One run of it, outside its loop."""
        arguments = {
            key: Address(at.buffer, at.byte_offset + turn * at.pace) if type(at) is Address else at
            for key, at in self.arguments.items()
        }
        return self._replace(arguments=arguments, turns=1, closes=0)


def in_order(launches: Sequence[Launch]) -> Iterator[tuple[int, int]]:
    """The number and the turn of each launch, as often as it runs."""
    for number, launch in enumerate(launches):
        yield number, 0
        for turn in range(1, launch.turns if launch.closes else 0):
            yield from ((each, turn) for each in range(number + 1 - launch.closes, number + 1))


class Matrices(NamedTuple):
    """A batch of matrices as BLAS has them: the first axis is contiguous."""

    dtype: DType
    shape: tuple[int, int]
    line: int
    batch_stride: int
    alignment: int
    """Of the first element, in bytes."""


class LibraryProduct(NamedTuple):
    """`result = first_scale * second_scale * (first @ second) + bias`, for a vendor's library.

    Its arguments have those names.
    """

    first: Matrices
    second: Matrices
    result: Matrices
    transposed: tuple[bool, bool]
    batch: int
    accumulator: DType
    bias: DType | None = None
    """It lies along the result's first axis."""
    scales: tuple[bool, bool] = (False, False)
    """Which sides have one, of f32."""
    scales_by_line: bool = False
    """Both have one for each of the result's lines, and not one for the whole tensor."""
    rounds_to_tf32: bool = False


LibraryCall: TypeAlias = LibraryProduct | LibraryGraph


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

    def repeat(self, first: int, loop: Loop) -> None:
        """Make a loop of the launches from the `first` on."""

        def placed(value: Address | float) -> Address | float:
            if not isinstance(value, Address) or value.buffer not in loop.moving:
                return value
            buffer, pace = loop.moving[value.buffer]
            return Address(buffer, value.byte_offset, pace)

        body = self.launches[first:]
        self.launches[first:] = [
            launch._replace(
                arguments={key: placed(value) for key, value in launch.arguments.items()},
                turns=loop.turns,
                closes=len(body) * (number == len(body)),
            )
            for number, launch in enumerate(body, 1)
        ]
        self.account.append(f"  the last {len(body)} kernels run {loop.turns} times")

    def temporary(self, size: int) -> str:
        name = f"temporary{len(self.temporaries)}"
        self.temporaries[name] = size
        return name
