"""Combining one value from each thread of a team, in a fixed order.

Threads that run in step exchange registers where the device allows it. The rest, which in
OpenCL 1.2 is everything, goes through shared memory.
"""

from __future__ import annotations

import functools

from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr
from primforge.ir.kernel import GroupKernel, advance
from primforge.ir.stage import ReduceKind
from primforge.maths.reductions import combine

_MOST_IN_ONE_ROUND = 8


class Team:
    def __init__(
        self,
        kernel: GroupKernel,
        gpu: GpuCapabilities,
        size: int,
        *,
        adjacent: bool,
        thread: Expr | None = None,
    ) -> None:
        """Members are `adjacent` threads, or else adjacent threads belong to adjacent teams.

        In the second case, `thread` may number the group's threads in another order.
        """
        self._thread = thread = kernel.thread if thread is None else thread
        self._kernel, self.size, teams = kernel, size, kernel.threads // size
        self._in_step = min(size, gpu.exchanging_threads) if adjacent else 1
        self._stride = 1 if adjacent else teams
        low = thread & (size if adjacent else teams) - 1
        high = thread >> (size if adjacent else teams).bit_length() - 1
        self.member, within = (low, high) if adjacent else (high, low)
        self.number = kernel.group * teams + within
        """Among all the teams of the launch."""

    def combined(self, kind: ReduceKind, value: Expr) -> Expr:
        """The total, for every member. Every thread of the group must get here."""
        kernel, dtype, lanes = self._kernel, value.dtype, value.lanes
        merge, value = functools.partial(combine, kind), kernel.variable(value).get()

        def exchanged(value: Expr, count: int) -> Expr:
            for level in range(count.bit_length() - 1):
                value = merge(value, kernel.exchange(value, 1 << level))
            return value

        value, count = exchanged(value, self._in_step), self.size // self._in_step
        if count == 1:
            return value
        shared = kernel.share(dtype.bytes_for(kernel.threads // self._in_step * lanes))
        shift, step = self._in_step.bit_length() - 1, self._stride * lanes
        own = advance(shared, (self._thread >> shift) * lanes, dtype)
        first = advance(own, (self.member >> shift) * -step, dtype)

        def gathered(start: Expr, places: range) -> Expr:
            values = [kernel.load(advance(start, at * step, dtype), dtype, lanes) for at in places]
            return functools.reduce(merge, values)

        kernel.store(own, value, self.member & self._in_step - 1 == 0)
        kernel.barrier()
        if _MOST_IN_ONE_ROUND < count <= self._in_step:
            spread = advance(first, (self.member & count - 1) * step, dtype)
            return exchanged(kernel.load(spread, dtype, lanes), count)
        if count > _MOST_IN_ONE_ROUND:
            leaders = 1 << (count.bit_length() - 1) // 2
            place = advance(first, self.member * step, dtype)
            with kernel.when(self.member < leaders):
                kernel.store(place, gathered(place, range(0, count, leaders)))
            kernel.barrier()
            count = leaders
        return gathered(first, range(count))
