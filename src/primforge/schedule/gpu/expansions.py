"""Packed sparse weights, expanded into a temporary that any dense product can take.

A thread has one column of one segment. Its depth lies contiguous, as tensor cores want it.
"""

from __future__ import annotations

from typing import NamedTuple

from primforge.core.dtypes import POINTER, U8, U32, U64
from primforge.core.layout import Dimension, Layout
from primforge.core.packing import CELL_COLUMNS, CELL_DEPTH, SEGMENT_CELLS
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lesser
from primforge.ir.kernel import GroupKernel, advance
from primforge.ir.launch import Address, Launch, Schedule
from primforge.ir.stage import Contraction
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import BYTES_PER_NANOSECOND, Setting, group_kernel
from primforge.schedule.packed_parts import PackedParts, packed_arguments, packed_name

_LARGEST_SHORT_BUFFER = 1 << 30


class _Recipe(NamedTuple):
    threads: int
    long: bool


def _count_ones(bits: Expr) -> Expr:
    """OpenCL 1.2 and CUDA name their instruction differently, and this is not what takes long."""
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return (bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def _generate(recipe: _Recipe, gpu: GpuCapabilities) -> GroupKernel:
    kernel = group_kernel("expansion", recipe.threads, recipe.long)
    parts, flat = PackedParts(kernel), kernel.group * recipe.threads + kernel.thread
    with kernel.when(flat < kernel.argument("threads")):
        segment, column = flat // CELL_COLUMNS, flat & CELL_COLUMNS - 1
        strip = kernel.let(segment // parts.segments)
        within = kernel.let(segment - strip * parts.segments)
        taken = kernel.variable(kernel.load(advance(parts.starts(strip), within, U64), U64))
        line = (strip * CELL_COLUMNS + column) * parts.segments * SEGMENT_CELLS
        line, shift = kernel.let(line), kernel.let((column * CELL_DEPTH).cast(U64))
        first = within * SEGMENT_CELLS
        with kernel.loop(first, lesser(first + SEGMENT_CELLS, parts.cells)) as cell:
            mask = kernel.load(advance(parts.masks(strip), cell, U64), U64)
            place = parts.values(taken.get() + _count_ones(mask & (1 << shift) - 1))
            word = constant(0, U32)
            for step in range(CELL_DEPTH):
                bit = (mask >> shift >> step & 1).cast(kernel.index)
                word |= kernel.load(place, U8, 1, bit != 0).cast(U32) << 8 * step
                place = advance(place, bit)
            kernel.store(advance(kernel.argument("expanded", POINTER), line + cell, U32), word)
            taken.set(taken.get() + _count_ones(mask))
    return kernel


def expansion(
    stage: Contraction, setting: Setting, schedule: Schedule
) -> tuple[Launch, Contraction]:
    """What fills the temporary, and the stage that reads it."""
    name, packing = packed_name(stage), stage.packing
    assert packing is not None
    line = packing.segments * SEGMENT_CELLS * CELL_DEPTH
    matrix = packing.strips * CELL_COLUMNS * line
    nbytes, access = packing.matrices * matrix, stage.accesses[name]
    *outer, columns, depth = access.layout.dimensions
    outer = [
        Dimension(size, step // (depth.size * columns.size) * matrix) for size, step, *_ in outer
    ]
    layout = Layout((*outer, Dimension(columns.size, line), Dimension(depth.size, 1)))
    dense = access._replace(buffer=schedule.temporary(nbytes), layout=layout)
    threads = nbytes // (SEGMENT_CELLS * CELL_DEPTH)
    launch = Launch(
        "expansion",
        f"{packing.matrices} x ({packing.depth} x {packing.columns}) packed weights",
        _generate,
        _Recipe(setting.threads, max(nbytes, packing.nbytes) > _LARGEST_SHORT_BUFFER),
        {**packed_arguments(stage), "expanded": Address(dense.buffer, 0), "threads": threads},
        ceiling(threads, setting.threads),
        nbytes / BYTES_PER_NANOSECOND,
    )
    return launch, stage._replace(accesses={**stage.accesses, name: dense}, packing=None)
