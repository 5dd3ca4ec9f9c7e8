"""A kernel whose single tasks are so long that Ctrl-C cannot wait for their end.

Its loops count their turns, and now and then ask the runner whether to go on. On a no, every loop
ends at once: what follows then computes rubbish, but only at places that it would have visited.
"""

from __future__ import annotations

from primforge.core.dtypes import POINTER, S64
from primforge.ir import kernel as ir
from primforge.targets.cpu.records import Watch

TURNS_BETWEEN_POLLS = 1 << 19
_TURNS_OF_A_SHORT_LOOP = 256


def _loops(statements: list[ir.Statement]) -> list[ir.Repeat]:
    """The outermost ones."""
    found: list[ir.Repeat] = []
    for statement in statements:
        if isinstance(statement, ir.Repeat):
            found.append(statement)
        elif isinstance(statement, ir.Branch):
            found += _loops(statement.then + statement.otherwise)
    return found


def make_interruptible(kernel: ir.Kernel) -> None:
    with kernel.inside(kernel.prologue):
        turns = kernel.variable(TURNS_BETWEEN_POLLS)
        watch = kernel.let(ir.advance(kernel.parameters[0], -Watch.WORDS, S64))
    pending = _loops(kernel.body)
    while pending:
        loop = pending.pop()
        inner = _loops(loop.body)
        pending += [each for each in inner if not each.is_short]
        assert loop.condition is not None
        with kernel.inside(loop.body):
            turns.set(
                turns.get()
                - (_TURNS_OF_A_SHORT_LOOP if any(each.is_short for each in inner) else 1)
            )
            with kernel.when(turns.get() <= 0):
                poll = kernel.load(ir.advance(watch, Watch.POLL, S64), POINTER)
                turns.set(kernel.call_for(S64, poll, watch) * TURNS_BETWEEN_POLLS)
            loop.condition &= turns.get() > 0
