"""Rules of thumb that several schedules share: how wide to work, and how long it will take."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.core.dtypes import BF16
from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr
from primforge.maths.conversions import value_type
from primforge.schedule.patterns import Pattern
from primforge.schedule.problem import Problem, weigh
from primforge.schedule.product import Product

VECTOR_OPERATIONS_PER_NANOSECOND = 6
BYTES_PER_NANOSECOND = 64
"""From a core's own caches. Work that does not fit there is long enough for threads anyway."""


def vector_widths(
    cpu: Capabilities, values: Sequence[Expr], patterns: Sequence[Pattern], axis: int
) -> tuple[int, ...]:
    """The lanes of a main loop and of the one after it. The last is one register.

    A vector of several registers unrolls the loop with its steps interleaved, which hides the
    latency of a polynomial, and lets a narrow result be packed from full registers.
    """
    weight = weigh(*values)
    bits = max(weight.widest_bits, *(value_type(pattern.dtype).bits for pattern in patterns))
    lanes = cpu.vector_bytes * 8 // bits
    if any(pattern.steps[axis] == "any" for pattern in patterns):
        # Gathering takes an instruction a lane, so there is no latency to hide.
        return (min(lanes, 16),)
    registers = 4 if weight.operations <= cpu.registers * 3 else 2 if weight.operations < 150 else 1
    if cpu.vector_bytes == 64 and patterns[0].dtype is BF16:
        registers = min(registers, 2)  # Rounding takes two masks a register, and there are seven.
    return tuple(dict.fromkeys((min(lanes * registers, max(lanes, 128)), lanes)))


def fold_nanoseconds(problem: Problem, cpu: Capabilities) -> float:
    stage, elements = problem.stage, problem.elements
    weight = weigh(*stage.maths.values())
    vectors = elements * max(weight.widest_bits, 32) / (8 * cpu.vector_bytes)
    operations = weight.operations + 2 * len(stage.maths.passes)
    bits = sum(
        stage.accesses[name].dtype.storage_bits
        for number, name in enumerate(problem.names)
        if all(axis.steps[number] for axis in problem.nest.axes)
    )
    computing = vectors * operations / VECTOR_OPERATIONS_PER_NANOSECOND
    return computing + elements * max(bits, 16) / (8 * BYTES_PER_NANOSECOND)


def product_nanoseconds(product: Product, cpu: Capabilities) -> float:
    rows, columns, depth = (axis.extent for axis in product.axes[-3:])
    dtype = product.maths.total.dtype
    epilogue = weigh(*(write.value for write in product.maths.writes)).operations + 2
    steps = depth / product.dot.steps if product.dot else depth * (1 if dtype.is_float else 3)
    vectors = rows * -(-columns // cpu.lanes(dtype)) * (steps + epilogue)
    reading = (product.dot.left if product.dot else dtype).bytes_for(
        (rows + columns) * depth
    ) / BYTES_PER_NANOSECOND
    return product.matrices * (vectors / VECTOR_OPERATIONS_PER_NANOSECOND + reading)
