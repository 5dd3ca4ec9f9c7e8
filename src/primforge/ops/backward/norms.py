"""The gradients of layer, batch and group norm. Fixed statistics are constants."""

from __future__ import annotations

from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, multiply_add, sqrt
from primforge.ir.stage import Access, FoldMaths, Reduce, Write, reduced
from primforge.ops import batch_norm, group_norm, layer_norm
from primforge.ops.backward.operation import SAVED, Backward, Wanted
from primforge.ops.building import Builder
from primforge.ops.channel_norms import STATISTICS, NormPlanner
from primforge.ops.steps import Steps, seen_as, spread_over


def _known(steps: Steps, names: tuple[str, ...]) -> dict[str, Access]:
    """The fixed statistics, or else the saved ones, or else none."""
    for prefix in ("", SAVED):
        if all(prefix + name in steps.tensors for name in names):
            return {name: steps.tensors[prefix + name] for name in names}
    return {}


def _inverse_deviation(builder: Builder, variance: Expr, eps: float) -> Expr:
    return 1 / sqrt(variance + builder.scalar(eps, builder.real))


class LayerNormBackward(Backward):
    forward = layer_norm.LayerNorm()
    fields = ("src", "scale", "shift")
    reuses = STATISTICS

    def gradients(self, parameters: layer_norm.Parameters, steps: Steps, wanted: Wanted) -> None:
        eps, rms, _ = parameters
        shape, real = steps.shape("src"), steps.real
        known = _known(steps, ("variance",) if rms else STATISTICS)
        per_row = (*range(len(shape) - 1), None)
        rows = {
            name: seen_as(spread_over(each, shape[:-1]), *per_row) for name, each in known.items()
        }
        rows["factor"] = steps.temporary("factor of each row", (*shape[:-1], 1))
        builder = steps.builder(shape)
        gradient, centred = (steps.read(builder, name) for name in ("diff_dst", "src"))
        length = builder.scalar(shape[-1], real)
        passes: list[tuple[Reduce, ...]] = []
        kept: list[Write] = []
        if known:
            small = steps.builder((*shape[:-1], 1))
            factor = _inverse_deviation(small, steps.read(small, rows["variance"]), eps)
            steps.map(f"{self.name}, factors", small, steps.write(small, rows["factor"], factor))
            centred = centred if rms else centred - steps.read(builder, rows["mean"])
            factor = steps.read(builder, rows["factor"])
        else:
            total, squares = reduced(0, real), reduced(1, real)
            if not rms:
                passes.append((Reduce("sum", centred, total),))
                centred -= total / length
                rows["mean"] = steps.temporary("mean of each row", (*shape[:-1], 1))
                kept.append(steps.write(builder, rows["mean"], total / length))
            passes.append((Reduce("sum", centred * centred, squares),))
            factor = _inverse_deviation(builder, squares / length, eps)
            kept.append(steps.write(builder, rows["factor"], factor))

        writes: tuple[Write, ...] = ()
        if "src" in wanted:
            if "scale" in steps.tensors:
                gradient *= steps.read(builder, "scale")
            if "variance" not in steps.tensors:
                along, level = reduced(2, real), reduced(3, real)
                sums = [Reduce("sum", gradient * centred, along)]
                sums += [] if rms else [Reduce("sum", gradient, level)]
                passes.append((*(passes.pop() if passes else ()), *sums))
                gradient = multiply_add(centred, -along * (factor * factor / length), gradient)
                gradient = gradient if rms else gradient - level / length
            writes = (steps.write(builder, wanted["src"], gradient * factor),)
        maths = FoldMaths(tuple(passes), writes, tuple(kept) * ("scale" in wanted))
        if maths.writes or maths.row_writes:
            steps.fold(self.name, builder, maths, [len(shape) - 1] * bool(passes))
        self._of_scale_and_shift(steps, rows, wanted)

    def _of_scale_and_shift(self, steps: Steps, rows: dict[str, Access], wanted: Wanted) -> None:
        builder = steps.builder(steps.shape("src"))
        gradient, centred = (steps.read(builder, name) for name in ("diff_dst", "src"))
        if "mean" in rows:
            centred -= steps.read(builder, rows["mean"])
        normalised = centred * steps.read(builder, rows["factor"])
        found = {"scale": gradient * normalised, "shift": gradient}
        terms = [(wanted[name], value) for name, value in found.items() if name in wanted]
        steps.total(f"{self.name}, scale and shift", builder, *terms)


class _ChannelGradients:
    """Only two sums of each channel take a pass over the data. All else is as small as they are."""

    def __init__(self, label: str, steps: Steps, rows: tuple[int, ...], eps: float) -> None:
        self.label, self.steps = label, steps
        self.norm = NormPlanner(label, steps.context, rows, eps)
        self.is_fixed = "variance" in steps.tensors
        names = "centre", "inverse deviation", "factor", "level", "along", "slope", "offset"
        self.channels = {
            name: steps.temporary(f"{name} of each channel", self.norm.channels) for name in names
        }

    def add(self, wanted: Wanted) -> None:
        if 0 in self.norm.shape:
            # The statistics of nothing are NaN, and no gradient depends on them.
            for each in wanted.values():
                self.steps.zero(self.label, each)
            return
        self._tabulate()
        source, norm = wanted.get("src"), self.norm
        at_once = not self.is_fixed and norm.members == 1 and norm.suits_one_stage()
        if wanted.keys() - {"src"} or not self.is_fixed:
            self._sum(source if at_once else None)
        builder = self.steps.builder(norm.channels)
        level, along, inverse = self._read(builder, "level", "along", "inverse deviation")
        found = {"scale": along * inverse, "shift": level}
        terms = [(wanted[name], value) for name, value in found.items() if name in wanted]
        self.steps.total(f"{self.label}, scale and shift", builder, *terms)
        if source and not at_once:
            self._of_source(source)

    def _at(self, builder: Builder, name: str) -> Access:
        return seen_as(self.channels[name], 0, 1, *[None] * (len(builder.shape) - 2))

    def _read(self, builder: Builder, *names: str) -> list[Expr]:
        return [self.steps.read(builder, self._at(builder, name)) for name in names]

    def _tabulate(self) -> None:
        steps, norm = self.steps, self.norm
        known = [norm.as_rows(each) for each in _known(steps, STATISTICS).values()]
        if not known:
            known = norm.statistics()
            steps.stages += norm.stages
            steps.temporaries |= norm.temporaries
        builder = steps.builder(norm.channels)
        mean, variance = (steps.read(builder, each) for each in known)
        inverse = _inverse_deviation(builder, variance, norm.eps)
        factor = inverse * steps.read(builder, "scale") if "scale" in steps.tensors else inverse
        found = {"centre": mean, "inverse deviation": inverse, "factor": factor}
        writes = (steps.write(builder, self.channels[name], value) for name, value in found.items())
        steps.map(f"{self.label}, factors", builder, *writes)

    def _data(self) -> tuple[Builder, Expr, Expr]:
        """A stage over the whole tensor, the incoming gradient, and the centred source."""
        builder = self.steps.builder(self.norm.shape)
        gradient, x = (self.steps.read(builder, name) for name in ("diff_dst", "src"))
        return builder, gradient, x - self._read(builder, "centre")[0]

    def _corrections(self, builder: Builder, level: Expr, along: Expr, inverse: Expr) -> list[Expr]:
        """What the variance and the mean give back: a slope for the source, and an offset."""
        length = builder.scalar(self.norm.length, builder.real)
        return [-along * inverse * inverse / length, -level / length]

    def _sum(self, source: Access | None) -> None:
        """With a `source`, its gradient is written too, while each channel is in the cache."""
        steps, (builder, gradient, centred) = self.steps, self._data()
        level, along = reduced(0, steps.real), reduced(1, steps.real)
        sums = Reduce("sum", gradient, level), Reduce("sum", gradient * centred, along)
        kept = tuple(
            steps.write(builder, self._at(builder, name), value)
            for name, value in (("level", level), ("along", along))
        )
        writes = []
        if source:
            factor, inverse = self._read(builder, "factor", "inverse deviation")
            slope, offset = self._corrections(builder, level * factor, along * factor, inverse)
            value = multiply_add(gradient, factor, multiply_add(centred, slope, offset))
            writes.append(steps.write(builder, source, value))
        maths = FoldMaths((sums,), tuple(writes), kept)
        steps.fold(
            self.label if source else f"{self.label}, sums", builder, maths, self.norm.summed
        )

    def _of_groups(self) -> None:
        steps, members = self.steps, self.norm.members

        def grouped(name: str) -> Access:
            batch, _ = self.channels[name].layout.dimensions
            groups = Dimension(self.norm.rows[-1], members), Dimension(members, 1)
            return self.channels[name]._replace(layout=Layout((batch, *groups)))

        builder = steps.builder(grouped("level").layout.shape)
        level, along, factor, inverse = (
            steps.read(builder, grouped(name))
            for name in ("level", "along", "factor", "inverse deviation")
        )
        totals = reduced(0, steps.real), reduced(1, steps.real)
        sums = Reduce("sum", level * factor, totals[0]), Reduce("sum", along * factor, totals[1])
        found = zip(("slope", "offset"), self._corrections(builder, *totals, inverse), strict=True)
        writes = tuple(steps.write(builder, grouped(name), value) for name, value in found)
        steps.fold(f"{self.label}, groups", builder, FoldMaths((sums,), writes), [2])

    def _of_source(self, source: Access) -> None:
        if not self.is_fixed:
            self._of_groups()
        builder, gradient, centred = self._data()
        factor, slope, offset = self._read(builder, "factor", "slope", "offset")
        value = gradient * factor
        if not self.is_fixed:
            value = multiply_add(gradient, factor, multiply_add(centred, slope, offset))
        self.steps.map(self.label, builder, self.steps.write(builder, source, value))


class BatchNormBackward(Backward):
    forward = batch_norm.BatchNorm()
    fields = ("src", "scale", "shift")
    reuses = STATISTICS

    def gradients(self, parameters: batch_norm.Parameters, steps: Steps, wanted: Wanted) -> None:
        _ChannelGradients(self.name, steps, steps.shape("src")[1:2], parameters[0]).add(wanted)


class GroupNormBackward(Backward):
    forward = group_norm.GroupNorm()
    fields = ("src", "scale", "shift")
    reuses = STATISTICS

    def gradients(self, parameters: group_norm.Parameters, steps: Steps, wanted: Wanted) -> None:
        groups, eps, _ = parameters
        _ChannelGradients(self.name, steps, (steps.shape("src")[0], groups), eps).add(wanted)
