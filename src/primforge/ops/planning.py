"""What surrounds every operation's own plan: zeroed padding, and inputs that a result lies on."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

from primforge.core.layout import Layout
from primforge.ir.attention import AttentionGradients
from primforge.ir.expr import constant
from primforge.ir.stage import Access, Fold, FoldMaths, Loop, Plan, Write, operand_names
from primforge.maths.conversions import value_type
from primforge.ops.building import Builder, Context, copy_stage, raw_type, temporary_like
from primforge.ops.dynamic_scales import Scaling, plan_with_scales
from primforge.ops.operation import Operation


def is_result(name: str) -> bool:
    return name == "dst" or name.startswith("dst.")


def _zero_padding(result: Access) -> Iterator[Fold]:
    dimensions, dtype = list(result.layout.dimensions), raw_type(result.dtype)
    maths = FoldMaths(writes=(Write("padding", constant(0, value_type(dtype))),))
    for axis, dimension in enumerate(dimensions):
        if dimension.padding:
            dimensions[axis], moved = dimension.cut(dimension.size, dimension.padding)
            layout = Layout(tuple(dimensions), result.layout.offset + moved)
            accesses = {"padding": Access(result.buffer, dtype, layout)}
            yield Fold("zero the padding", layout.shape, accesses, {}, maths)
            # Later axes cover the corners that they share with this one.
            dimensions[axis] = dimension._replace(
                size=dimension.size + dimension.padding, padding=0
            )


def complete_plan(
    operation: Operation,
    parameters: Any,
    context: Context,
    overlapped: Collection[str] = (),
    scaling: Scaling | None = None,
) -> Plan:
    """The `overlapped` inputs share memory with a result, so they are copied first."""
    tensors, before, temporaries = dict(context.tensors), [], {}
    for name in overlapped:
        source = tensors[name]
        tensors[name], entry = temporary_like(f"copy of {name}", source.layout.shape, source.dtype)
        before.append(copy_stage(f"copy {name}, which out overlaps", source, tensors[name]))
        temporaries.update(entry)
    context = context._replace(tensors=tensors)
    if "dst.mask" in tensors and "dst" in tensors:
        builder = Builder(context, context.shape("dst"))
        before.append(builder.map("mask", Write(builder.add(tensors["dst.mask"]), builder.kept())))
    own_plan = functools.partial(operation.plan, parameters)
    plan = own_plan(context) if scaling is None else plan_with_scales(scaling, context, own_plan)
    after = [
        stage
        for name, tensor in tensors.items()
        if is_result(name) and not tensor.layout.is_empty
        for stage in _zero_padding(tensor)
    ]
    return Plan((*before, *plan.stages, *after), {**temporaries, **plan.temporaries})


def _places(access: Access) -> tuple[object, ...]:
    dimensions = [each for each in access.layout.dimensions if each.size > 1 or each.blocks]
    return access.dtype.storage_bits, dimensions


def may_lie_on(plan: Plan, source: str, result: str) -> bool:
    """Whether the two may start at one address: each element is read before its place is written.

    That holds where a single stage writes the result, and sees the source at the same places.
    """
    writers = [
        (number, stage)
        for number, stage in enumerate(plan.stages)
        if any(access.buffer == result for access in stage.accesses.values())
    ]
    if len(writers) != 1 or writers[0][0] != len(plan.stages) - 1:
        return False
    if isinstance(stage := writers[0][1], Loop | AttentionGradients):
        return False
    written = next(access for access in stage.accesses.values() if access.buffer == result)
    read = [name for name, access in stage.accesses.items() if access.buffer == source]
    if not isinstance(stage, Fold):
        summed = operand_names(stage.maths.left) + operand_names(stage.maths.right)
        if any(name in summed for name in read):
            return False
    elif (stage.maths.writes and stage.maths.row_writes) or stage.maths.loaded() & set(read):
        return False
    return all(_places(stage.accesses[name]) == _places(written) for name in read)
