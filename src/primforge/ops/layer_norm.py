"""layer_norm and RMS norm, along the last axis."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.core.dtypes import F32, F64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import sqrt
from primforge.ir.stage import FoldMaths, Plan, Reduce, Write, reduced
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines, row_major
from primforge.ops.sizes import check_spreads

Parameters = tuple[float, bool, bool]


def _statistics(rms: bool) -> tuple[str, ...]:
    return ("variance",) if rms else ("mean", "variance")


def _per_row(layout: Layout) -> Layout:
    return layout.permute([*range(len(layout.dimensions)), None])


class LayerNorm(Operation):
    name = "layer_norm"
    inputs = ("src", "scale", "shift", "mean", "variance")
    keyword_only = ("mean", "variance")

    def parameters(self, *given: Any) -> Parameters:
        eps, rms, save = given
        return checks.number(eps, "eps", 0), checks.flag(rms, "rms"), checks.flag(save, "save")

    def saves(self, parameters: Parameters) -> bool:
        return parameters[2]

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        _, rms, save = parameters
        source = tensors["src"]
        if not source.shape:
            raise InvalidArgument("src is a scalar: it needs a last axis to normalise along.")
        rows = source.shape[:-1]
        given = tuple(name for name in self.keyword_only if name in tensors)
        if given and given != _statistics(rms):
            raise InvalidArgument(
                f"{' and '.join(given)} given: fixed statistics are mean and variance together, or "
                "with rms=True variance alone. Leave them out to have them computed."
            )
        for name in given:
            check_spreads(name, tensors[name].shape, "src without its last axis", rows)
        for name in ("scale", "shift"):
            if name in tensors:
                check_spreads(name, tensors[name].shape, "src", source.shape)
        statistic = Outline(rows, F64 if source.dtype is F64 else F32, row_major(len(rows)))
        return {"dst": source, **dict.fromkeys(_statistics(rms) if save else (), statistic)}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        eps, rms, _ = parameters
        builder = Builder(context, context.shape("src"))
        real, to_real = builder.real, builder.arithmetic.to_real
        x, length = to_real(builder.value("src")), builder.scalar(builder.shape[-1], real)
        passes = []
        if "variance" in context.tensors:
            found = {name: to_real(builder.read(name, _per_row)) for name in _statistics(rms)}
            centred = x if rms else x - found["mean"]
        else:
            # The variance is of centred values: a sum of squares cancels badly far from zero.
            total, squares = reduced(0, real), reduced(1, real)
            found = {"mean": total / length, "variance": squares / length}
            centred = x if rms else x - found["mean"]
            passes += [] if rms else [(Reduce("sum", x, total),)]
            passes += [(Reduce("sum", centred * centred, squares),)]
        value = centred * (1 / sqrt(found["variance"] + builder.scalar(eps, real)))
        affine = builder.optional("scale"), builder.optional("shift")
        write = builder.finish(builder.arithmetic.scale_and_shift(value, *affine))
        saved = tuple(
            Write(builder.add(context.tensors[f"dst.{name}"], _per_row), found[name])
            for name in _statistics(rms)
            if f"dst.{name}" in context.tensors
        )
        if not passes and not saved:
            return Plan((builder.map(self.name, write),), {})
        maths = FoldMaths(tuple(passes), (write,), saved)
        return Plan((builder.fold(self.name, maths, [len(builder.shape) - 1]),), {})
