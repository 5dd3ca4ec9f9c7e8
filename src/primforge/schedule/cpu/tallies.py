"""Sums down the columns, taken by the stage before while it has the rows in the cache.

Each task adds its block of rows to a line of its own, and a last fold adds up the lines. So the
gradients of a layer norm's scale and shift need no second pass over memory.
"""

from __future__ import annotations

import math

from primforge.core.dtypes import INDEX, S64
from primforge.core.layout import Dimension, Layout
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, substitute, walk, where
from primforge.ir.launch import Launch, Schedule
from primforge.ir.stage import Access, Fold, FoldMaths, Stage, Write, operand, scalar
from primforge.schedule.cpu import reductions
from primforge.schedule.nest import Axis, Nest
from primforge.schedule.problem import Problem, problems_of

# These decide where a sum is cut, so they are the same on every machine.
_BLOCK_ELEMENTS = 1 << 15
_FEWEST_ROWS, _MOST_ROWS = 8, 32
_FEWEST_COLUMNS = 64
_PLACE = "place in the block"


def _suit(rows: Fold, columns: Fold) -> bool:
    last = len(rows.shape) - 1
    written = {rows.accesses[it.name].buffer for it in rows.maths.writes + rows.maths.row_writes}
    return (
        rows.shape == columns.shape
        and rows.reduced_axes == (last,)
        and columns.reduced_axes == tuple(axis for axis in range(last) if rows.shape[axis] != 1)
        and bool(rows.maths.writes)
        and not (columns.maths.writes or rows.maths.loaded() or columns.maths.loaded())
        and [{each.kind for each in reduces} for reduces in columns.maths.passes] == [{"sum"}]
        and not any(each.layout.is_blocked for each in columns.accesses.values())
        and written.isdisjoint(each.buffer for each in columns.accesses.values())
        and rows.shape[-1] >= _FEWEST_COLUMNS
        and math.prod(rows.shape[:-1]) >= 4 * _MOST_ROWS
    )


def _joined(rows: Fold, columns: Fold) -> tuple[Fold, list[Expr]]:
    """`rows` with all that `columns` reads, and the terms of the latter's sums."""
    accesses, scalars, leaves = dict(rows.accesses), dict(rows.scalars), {}
    names = {access: name for name, access in accesses.items()}
    terms = [each.value for each in columns.maths.passes[0]]
    for leaf in walk(terms):
        name = f"{leaf.attribute} of the columns"
        if leaf.operation == "operand":
            access = columns.accesses[leaf.attribute]
            accesses[names.setdefault(access, name)] = access
            leaves[leaf] = operand(names[access], leaf.dtype)
        elif leaf.operation == "scalar":
            scalars[name], leaves[leaf] = columns.scalars[leaf.attribute], scalar(name, leaf.dtype)
    terms = [substitute(term, leaves) for term in terms]
    return rows._replace(accesses=accesses, scalars=scalars), terms


def _in_blocks(
    problem: Problem, lines: dict[str, Access], height: int, cpu: Capabilities
) -> list[Launch]:
    """The loops are the blocks, the rows of one, and the columns. The last block may be shorter."""
    (down,), (along,), launches = problem.kept, problem.reduced, []
    whole, rest = divmod(down.extent, height)
    for first, count, extent in [(0, whole, height), (whole, 1, rest)][: 1 + bool(rest)]:
        leaps, steps, offsets = [], [], []
        for name, step, offset in zip(problem.names, down.steps, problem.nest.offsets, strict=True):
            assert isinstance(step, int)
            leaps.append(along.extent if name in lines else 0 if name == _PLACE else step * height)
            steps.append(1 if name == _PLACE else step)
            offsets.append(offset + first * leaps[-1])
        kept = [Axis(count, tuple(leaps)), Axis(extent, tuple(steps))]
        part = problem._replace(nest=Nest([*kept, along], tuple(offsets)))
        direction = reductions.Direction(kept, [along], along=True)
        launches.append(reductions.general_reduction(part, direction, cpu, extent))
    return launches


def tallied(
    rows: Stage, columns: Stage, cpu: Capabilities, schedule: Schedule
) -> tuple[list[Launch], Fold] | None:
    """What takes the place of two stages, if the first is over rows and the second sums them."""
    if not (isinstance(rows, Fold) and isinstance(columns, Fold) and _suit(rows, columns)):
        return None
    (stage, terms), width = _joined(rows, columns), rows.shape[-1]
    line = Layout.row_major((width,)).spread(rows.shape)
    lines = {f"tally{number}": Access("", term.dtype, line) for number, term in enumerate(terms)}
    is_first = operand(_PLACE, S64) == 0
    tallies = [
        Write(name, where(is_first, term, operand(name, term.dtype) + term))
        for name, term in zip(lines, terms, strict=True)
    ]
    accesses = {**stage.accesses, _PLACE: Access("index", INDEX, Layout(()).spread(rows.shape))}
    maths = stage.maths._replace(writes=(*stage.maths.writes, *tallies))
    problem, *others = problems_of(stage._replace(accesses=accesses | lines, maths=maths))
    steps = [step for axis in problem.nest.axes for step in axis.steps]
    if others or (len(problem.kept), len(problem.reduced)) != (1, 1):
        return None
    if problem.reduced[0].steps[problem.guide] != 1 or not all(type(it) is int for it in steps):
        return None

    height = min(max(_BLOCK_ELEMENTS // width, _FEWEST_ROWS), _MOST_ROWS)
    shape = -(-problem.kept[0].extent // height), width
    lines = {
        name: Access(
            schedule.temporary(dtype.bytes_for(math.prod(shape))), dtype, Layout.row_major(shape)
        )
        for name, (_, dtype, _) in lines.items()
    }
    problem = problem._replace(stage=problem.stage._replace(accesses=accesses | lines))
    sums = tuple(
        each._replace(value=operand(name, each.value.dtype))
        for name, each in zip(lines, columns.maths.passes[0], strict=True)
    )
    results = {
        name: each._replace(
            layout=Layout((Dimension(shape[0], 0), each.layout.dimensions[-1]), each.layout.offset)
        )
        for name, each in columns.accesses.items()
    }
    maths = FoldMaths((sums,), row_writes=columns.maths.row_writes)
    last = Fold(columns.label, shape, results | lines, columns.scalars, maths, (0,))
    return _in_blocks(problem, lines, height, cpu), last
