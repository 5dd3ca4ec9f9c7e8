"""A stage's loops made ready for a GPU kernel: patterns, alignment, and indices without division.

A thread finds its place by taking a flat number apart. GPUs divide slowly, so each divisor comes
with a multiplier that does the same, and indices have 32 bits wherever that is enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from primforge.core.dtypes import S32, S64, U32, U64
from primforge.core.layout import Dimension, Layout
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import GroupKernel
from primforge.ir.launch import Declined, LibraryCall
from primforge.ir.stage import Access, load_fact
from primforge.schedule.gpu.operands import Vectors
from primforge.schedule.nest import Axis, Step
from primforge.schedule.patterns import describe

VECTOR_BYTES = 16
BYTES_PER_NANOSECOND = 1000
"""It only has to tell which of a plan's kernels does most of the work."""

_MOST_LANES = 16
# The last group's indices overshoot, so there must be room above the largest.
_LARGEST_SHORT_INDEX = (1 << 31) - (1 << 20)


class Setting(NamedTuple):
    """What a schedule knows besides the stage."""

    gpu: GpuCapabilities
    misaligned: Collection[str] = ()
    """The buffers that do not start at a multiple of `VECTOR_BYTES`."""
    library: Callable[[LibraryCall], int | Declined] | None = None
    """Asks the vendor's libraries how many bytes of workspace a call needs."""

    @property
    def threads(self) -> int:
        """The usual size of a group."""
        return min(256, self.gpu.group_threads)


def _strides(step: Step) -> list[int]:
    return (
        [step.stride, *(each for _, each in step.blocks)] if isinstance(step, Dimension) else [step]
    )


class Frame:
    def __init__(
        self,
        accesses: Mapping[str, Access],
        names: Sequence[str],
        axes: Sequence[Axis],
        offsets: Sequence[int],
        scalars: Mapping[str, float],
        setting: Setting,
    ) -> None:
        self.accesses, self.names, self.axes, self.offsets = accesses, names, axes, offsets
        self.setting, self._scalars = setting, scalars
        self.patterns, self.arguments = describe(
            accesses, names, axes, offsets, scalars, inner=len(axes), lane_axes=()
        )
        self.arguments["half"] = 0
        reach = max(
            abs(end) + int(scalars.get(load_fact(name, "reach"), 0))
            for number, name in enumerate(names)
            for end in self._span(number)
        )
        self.reach = max(reach, *(axis.extent for axis in axes))

    def _span(self, number: int) -> tuple[int, int]:
        dimensions = tuple(axis.dimension(number) for axis in self.axes)
        is_narrow = self.accesses[self.names[number]].dtype.storage_bits < 8
        return Layout(dimensions, self.offsets[number] * is_narrow).span()

    def widen_reach(self) -> None:
        """For a box in which tensors have axes of their own: it may be empty where they are not."""
        for name in self.names:
            own = [each for each in self.accesses[name].layout.dimensions if each.size]
            self.reach = max(self.reach, sum(max(map(abs, each.reach())) for each in own))

    def is_long(self, *counts: int) -> bool:
        """Whether indices need 64 bits, given the flat numbers that the kernel counts to."""
        return max(self.reach, *counts) >= _LARGEST_SHORT_INDEX

    def bits(self, name: str) -> int:
        return self.accesses[name].dtype.storage_bits

    def distinct_elements(self, name: str) -> int:
        number = self.names.index(name)
        return math.prod([axis.extent for axis in self.axes if axis.steps[number] != 0])

    def nanoseconds(self) -> float:
        bits = sum(self.distinct_elements(name) * self.bits(name) for name in self.names)
        return bits / (8 * BYTES_PER_NANOSECOND)

    def starts_aligned(self, name: str, lanes: int) -> bool:
        return self.offsets[self.names.index(name)] % lanes == 0 and not self._is_misplaced(name)

    def _is_misplaced(self, name: str) -> bool:
        return self.accesses[name].buffer in self.setting.misaligned

    def _is_aligned(self, name: str, axis: int, lanes: int) -> bool:
        steps = [each.steps[self.names.index(name)] for each in self.axes]
        return (
            steps.pop(axis) == 1
            and self.offsets[self.names.index(name)] % lanes == 0
            and self._scalars.get(load_fact(name, "grain"), 0) % lanes == 0
            and all(stride % lanes == 0 for step in steps for stride in _strides(step))
        )

    def most_lanes(self, names: Iterable[str]) -> int:
        """So many that the widest of these operands takes one access."""
        return min(_MOST_LANES, 8 * VECTOR_BYTES // max(map(self.bits, names), default=32))

    def vectors(self, axis: int, names: Sequence[str], most: int = _MOST_LANES) -> Vectors:
        """The most lanes for which the largest operands that run along `axis` are aligned.

        Otherwise a single lane is better: neighbouring threads then touch neighbouring elements.
        The lanes bear on the order of a sum, so they do not depend on where a buffer starts.
        """
        along = [name for name in names if self.axes[axis].steps[self.names.index(name)] == 1]
        largest = max(map(self.distinct_elements, along), default=0)
        large = [name for name in along if self.distinct_elements(name) == largest]
        lanes = min(most, self.most_lanes(large)) if large else 1
        while lanes > 1:
            aligned = frozenset(name for name in along if self._is_aligned(name, axis, lanes))
            if self.axes[axis].extent % lanes == 0 and aligned.issuperset(large):
                return Vectors(axis, lanes, aligned - set(filter(self._is_misplaced, aligned)))
            lanes //= 2
        return Vectors(axis)

    def count(self, key: Hashable, extents: Sequence[int]) -> int:
        """Add the arguments with which `unflatten` takes apart a number that counts to these."""
        for number, extent in enumerate(extents):
            shift = max(extent - 1, 0).bit_length()
            multiplier = ((1 << 32) * ((1 << shift) - extent)) // extent + 1 if extent else 0
            self.arguments[key, "divisor", number] = max(extent, 1)
            self.arguments[key, "multiplier", number] = multiplier
            self.arguments[key, "shift", number] = shift
        self.arguments[key] = math.prod(extents)
        return math.prod(extents)


def group_kernel(name: str, threads: int, long: bool) -> GroupKernel:
    return GroupKernel(name, threads, S64 if long else S32)


def unflatten(kernel: GroupKernel, key: Hashable, flat: Expr, rank: int) -> list[Expr]:
    """The digits of `flat`, outermost first, in the extents that `Frame.count` was given."""
    digits = []
    for number in reversed(range(1, rank)):
        divisor = kernel.argument((key, "divisor", number))
        if kernel.index is S64:
            quotient = flat // divisor
        else:
            # Granlund and Montgomery's division by an invariant, for numbers below 2^31.
            natural, multiplier = flat.cast(U32), kernel.argument((key, "multiplier", number), U32)
            high = (natural.cast(U64) * multiplier.cast(U64) >> 32).cast(U32)
            quotient = (high + natural >> kernel.argument((key, "shift", number), U32)).cast(S32)
        digits.append(flat - quotient * divisor)
        flat = quotient
    return [flat, *reversed(digits)] if rank else []
