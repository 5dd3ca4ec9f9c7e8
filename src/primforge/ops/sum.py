"""sum: several tensors, each times its scale, added element by element."""

from __future__ import annotations

from primforge.core.dtypes import F32
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import Expr
from primforge.ir.stage import Access, Plan, Write, operand
from primforge.ops.binary import broadcast_outline
from primforge.ops.building import Builder, Context, temporary_like
from primforge.ops.operation import Operation, Outline, Outlines, summing_type
from primforge.ops.sizes import agree, broadcast

_SOURCES_PER_STAGE = 16
"""More streams than this outrun the prefetchers, and make a kernel that is slow to compile."""


class Sum(Operation):
    name = "sum"
    inputs = ("scales",)
    takes_list = True

    def results(self, parameters: tuple[()], tensors: Outlines) -> dict[str, Outline]:
        names = self.main_names(tensors)
        if "scales" in tensors:
            shape = tensors["scales"].shape
            if len(shape) > 1 or not all(agree(size, len(names)) for size in shape):
                raise InvalidArgument(
                    f"scales has shape {shape} and srcs has {len(names)} tensors: "
                    "give one number for each of them."
                )
        shape = broadcast([(name, tensors[name].shape) for name in names])
        result = broadcast_outline(shape, [tensors[name] for name in names])
        scaled = "scales" in tensors and not result.dtype.is_float
        dtype = result.dtype
        if not dtype.is_float:  # As in a product, an integer of 64 bits is not narrowed.
            dtype = next(
                (each for name in names if (each := tensors[name].dtype).bits == 64), dtype
            )
        floats = scaled or (dtype.is_float and not result.dtype.is_float)
        return {"dst": result._replace(dtype=F32 if floats else summing_type(dtype))}

    def plan(self, parameters: tuple[()], context: Context) -> Plan:
        names, shape = self.main_names(context.tensors), context.shape("dst")
        stages, temporaries = [], {}
        carried: Access | None = None
        for first in range(0, len(names), _SOURCES_PER_STAGE):
            builder = Builder(context, shape)
            total = None if carried is None else operand(builder.add(carried), carried.dtype)
            for number, name in enumerate(names[first : first + _SOURCES_PER_STAGE], first):
                value, scale = builder.value(name), _scale(builder, number, len(names))
                arithmetic = builder.closing() if name == names[-1] else builder.arithmetic
                total = arithmetic.scale_and_shift(value, scale, total)
            assert total is not None
            if first + _SOURCES_PER_STAGE >= len(names):
                write = builder.finish(total)
            else:
                carried, entry = temporary_like(f"total in {total.dtype}", shape, total.dtype)
                temporaries.update(entry)
                write = Write(builder.add(carried), total)
            stages.append(builder.map(self.name, write))
        return Plan(tuple(stages), temporaries)


def _scale(builder: Builder, number: int, count: int) -> Expr | None:
    def pick(layout: Layout) -> Layout:
        return Layout((), layout.offset + layout.spread([count]).dimensions[0].offset_of(number))

    return builder.optional("scales", pick)
