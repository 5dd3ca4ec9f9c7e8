"""Combining one value from each thread of a team, through shared memory, in a fixed order.

A group is cut into teams of a size that only the launch knows, so one kernel serves every size.
OpenCL 1.2 has no shuffles between threads, and two rounds here cost little more than they would.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, MutableMapping
from typing import Any

from primforge.ir.expr import Expr
from primforge.ir.kernel import GroupKernel, advance, broadcast
from primforge.ir.stage import ReduceKind
from primforge.maths.reductions import combine


def add_team(arguments: MutableMapping[Hashable, Any], size: int, threads: int) -> None:
    """The arguments of a `Team` of this size, a power of two."""
    arguments["team"], arguments["teams"] = size, threads // size
    arguments["team_shift"] = size.bit_length() - 1
    arguments["teams_shift"] = (threads // size).bit_length() - 1
    arguments["leaders"] = 1 << (size.bit_length() - 1) // 2


class Team:
    def __init__(self, kernel: GroupKernel, *, adjacent: bool) -> None:
        """Members are `adjacent` threads, or else adjacent threads belong to adjacent teams."""
        self._kernel, argument, thread = kernel, kernel.argument, kernel.thread
        self.size, teams = argument("team"), argument("teams")
        self.member = thread & self.size - 1 if adjacent else thread >> argument("teams_shift")
        within = thread >> argument("team_shift") if adjacent else thread & teams - 1
        self.number = kernel.group * teams + within
        """Among all the teams of the launch."""
        self._stride = 1 if adjacent else teams

    def combined(self, kind: ReduceKind, value: Expr) -> Expr:
        """The same total for every member. Every thread of the group must get here."""
        kernel, dtype, lanes = self._kernel, value.dtype, value.lanes
        total, leaders = kernel.variable(value), kernel.argument("leaders")
        shared = kernel.share(dtype.bytes_for(kernel.threads * lanes))
        own = advance(shared, kernel.thread * lanes, dtype)
        merge = functools.partial(combine, kind)

        def of(distance: Expr) -> Expr:
            return kernel.load(advance(own, distance * self._stride * lanes, dtype), dtype, lanes)

        kernel.store(own, broadcast(total.get(), lanes))
        kernel.barrier()
        with kernel.when(self.member < leaders):
            with kernel.loop(leaders, self.size, leaders) as distance:
                total.set(merge(total.get(), of(distance)))
            kernel.store(own, total.get())
        kernel.barrier()
        total.set(of(-self.member))
        with kernel.loop(1, leaders) as leader:
            total.set(merge(total.get(), of(leader - self.member)))
        return total.get()
