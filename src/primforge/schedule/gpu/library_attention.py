"""Attention in f16 and bf16 by cuDNN's fused kernels.

Tensors that the library cannot take as they lie are copied. It only adds a mask, so a NaN that is
hidden spoils its row, and it overflows on vast masks. Both show in the logsumexp, so our own kernel
follows, and computes again the few tiles that have such a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from primforge.core.dtypes import BOOLEAN, F32, DType
from primforge.core.layout import Dimension, Layout
from primforge.ir.attention import (
    AXES,
    BATCH,
    COLUMN,
    DEPTH,
    HEAD,
    KEY,
    QUERY,
    Attention,
    Earlier,
)
from primforge.ir.expr import Expr, constant
from primforge.ir.launch import Address, Declined, Launch, Schedule
from primforge.ir.library_graph import Edge, Member
from primforge.ir.stage import Access, Fold, FoldMaths, Write, operand, operand_names
from primforge.maths import elementary
from primforge.schedule.blocks import round_up
from primforge.schedule.gpu.attention import tiled_attention
from primforge.schedule.gpu.attention_groups import PIECE, VAST, Grid, halves_of, multiply_adds
from primforge.schedule.gpu.decoding_attention import MOST_QUERIES
from primforge.schedule.gpu.frame import VECTOR_BYTES, Setting
from primforge.schedule.gpu.library_graphs import GraphBuilder

Steps: TypeAlias = list[Fold | Launch]

_FEWEST_MULTIPLY_ADDS = 1 << 30
"""Below this our own kernel is about as fast, and needs no new plan for each length."""

_SCORES, _RESULTS = (BATCH, HEAD, QUERY, KEY), (BATCH, HEAD, QUERY, COLUMN)
_ROWS = (BATCH, HEAD, QUERY, None)
_INPUTS = {
    "query": (BATCH, HEAD, QUERY, DEPTH),
    "key": (BATCH, HEAD, KEY, DEPTH),
    "value": (BATCH, HEAD, KEY, COLUMN),
}
_SOURCE = operand("source", F32)


def _seen(access: Access, axes: Sequence[int | None]) -> Access:
    return access._replace(layout=access.layout.permute(axes))


def _over_stage(access: Access, axes: Sequence[int | None], stage: Attention) -> Access:
    order = [axes.index(axis) if axis in axes else None for axis in AXES]
    return access._replace(layout=access.layout.permute(order).spread(stage.shape))


def _without_repeats(access: Access, axes: Sequence[int]) -> Access:
    """Along these axes, one element for each group that has the same."""
    dimensions = list(access.layout.dimensions)
    for axis in axes:
        size, stride, blocks, start, _ = dimensions[axis]
        if not blocks and not stride:
            dimensions[axis] = Dimension(1, 0)
        elif (
            axis == HEAD and len(blocks) == 1 and not (blocks[0][1] or start or size % blocks[0][0])
        ):
            dimensions[axis] = Dimension(size // blocks[0][0], stride)
    return access._replace(layout=Layout(tuple(dimensions), access.layout.offset))


def address_of(access: Access) -> Address:
    return Address(access.buffer, access.dtype.bytes_for(access.layout.offset))


def is_packed(layout: Layout) -> bool:
    pairs = zip(layout.dimensions, Layout.row_major(layout.shape).dimensions, strict=True)
    return all(not own.blocks and (own.size == 1 or own.stride == it.stride) for own, it in pairs)


def _add_to(graph: GraphBuilder, name: str, access: Access) -> Edge:
    """The library checks the stride even of an axis with one element."""
    layout = access.layout
    beyond = max(each.size * each.stride for each in layout.dimensions)
    strides = [each.stride if each.size > 1 else beyond for each in layout.dimensions[:-1]]
    if is_packed(layout):
        strides = [math.prod(layout.shape[axis + 1 :]) for axis in range(len(strides))]
    return graph.tensor(name, address_of(access), access.dtype, layout.shape, [*strides, 1])


def _plain_inputs(stage: Attention) -> tuple[dict[str, Access], float] | Declined:
    """The query, the key and the value, with their own axes; and the scale."""
    if isinstance(halves := halves_of(stage), Declined):
        return halves
    if stage.maths.length is not None:
        return Declined("the library reads beyond kv_lengths")
    if stage.shape[QUERY] <= MOST_QUERIES or multiply_adds(stage.shape) < _FEWEST_MULTIPLY_ADDS:
        return Declined("the problem is small, and our own kernel starts sooner")
    found = {
        name: _without_repeats(_seen(stage.accesses[own], axes), [HEAD] * (name != "query"))
        for (name, axes), own in zip(_INPUTS.items(), halves.names, strict=True)
    }
    return found, stage.scalars[halves.scale.attribute]


class Planner:
    def __init__(
        self,
        stage: Attention,
        inputs: Mapping[str, Access],
        scale: float,
        setting: Setting,
        schedule: Schedule,
    ) -> None:
        self.stage, self.scale, self.setting, self.schedule = stage, scale, setting, schedule
        self.given, self.dtype = inputs, inputs["query"].dtype
        self.steps: Steps = []
        self.masks = {} if stage.maths.bias is None else {"bias": self.mask(stage.maths.bias)}

    @classmethod
    def planned(
        cls,
        stage: Attention,
        setting: Setting,
        schedule: Schedule,
        plan: Callable[[Planner], Declined | None],
    ) -> Steps | Declined:
        if setting.library is None:
            return Declined("the engine has no vendor's library")
        if isinstance(found := _plain_inputs(stage), Declined):
            return found
        trial = Schedule(temporaries=dict(schedule.temporaries))
        planner = cls(stage, *found, setting, trial)
        if declined := plan(planner):
            return declined
        schedule.temporaries.update(trial.temporaries)
        return planner.steps

    def temporary(self, shape: Sequence[int], dtype: DType) -> Access:
        """Its lines are aligned, unless each is one number."""
        padded = (*shape[:-1], round_up(shape[-1], PIECE) if shape[-1] > 1 else 1)
        buffer = self.schedule.temporary(dtype.bytes_for(math.prod(padded)))
        strides = [each.stride for each in Layout.row_major(padded).dimensions]
        return Access(buffer, dtype, Layout.strided(shape, strides))

    def is_aligned(self, access: Access) -> bool:
        start = address_of(access).byte_offset
        return start % VECTOR_BYTES == 0 and access.buffer not in self.setting.misaligned

    def fits(self, access: Access) -> bool:
        *outer, line = dimensions = access.layout.dimensions
        return (
            self.is_aligned(access)
            and not any(each.blocks for each in dimensions)
            and line.stride == 1
            and all(each.stride > 0 and each.stride % PIECE == 0 for each in outer if each.size > 1)
        )

    def map(self, label: str, result: Access, value: Expr, **sources: Access) -> Access:
        maths, accesses = FoldMaths(writes=(Write("result", value),)), {**sources, "result": result}
        self.steps.append(
            Fold(f"{self.stage.label}, {label}", result.layout.shape, accesses, {}, maths)
        )
        return result

    def readable(self, name: str, source: Access, value: Expr = _SOURCE) -> Access:
        if value is _SOURCE and self.fits(source):
            return source
        copy = self.temporary(source.layout.shape, source.dtype)
        return self.map(f"copy the {name}", copy, value, source=source)

    def mask(self, bias: Expr) -> Access:
        (name,) = operand_names(bias)
        source = _without_repeats(_seen(self.stage.accesses[name], _SCORES), range(3))
        if source.dtype is self.dtype and self.fits(source):
            return source
        copy = self.temporary(
            source.layout.shape, self.dtype if source.dtype in (BOOLEAN, self.dtype) else F32
        )
        return self.map("the mask as numbers", copy, bias, **{name: source})

    def has_boolean_mask(self) -> bool:
        names = () if self.stage.maths.bias is None else operand_names(self.stage.maths.bias)
        return any(self.stage.accesses[name].dtype is BOOLEAN for name in names)

    def launch(
        self,
        method: str,
        inputs: Mapping[str, Access],
        results: Mapping[str, Access],
        **parameters: Hashable,
    ) -> Launch | Declined:
        graph, causal = GraphBuilder(), self.stage.maths.causal
        parameters |= {name: _add_to(graph, name, each) for name, each in inputs.items()}
        parameters["attn_scale"] = graph.number("scale", self.scale, 4)
        if causal:
            parameters["diagonal_alignment"] = Member("diagonal_alignment", causal.upper())
            parameters["diagonal_band_right_bound"] = 0
        for name, each in results.items():
            _add_to(graph, name, each)
        if any(
            each.layout.span()[1] - each.layout.offset >= 1 << 31
            for each in (*inputs.values(), *results.values())
        ):
            return Declined("a tensor is too large for the library's indices")
        graph.operation(method, *results, **parameters)
        batch, heads, queries, _ = inputs["q"].layout.shape
        detail = f"{method} of {batch} x {heads} heads, {queries} queries, {self.dtype}"
        # Copies of ours must not pass for the main work, however fast the library is.
        time = Grid(self.stage, self.setting).nanoseconds()
        return graph.launch("library_attention", detail, time, self.setting, self.schedule)

    def forward(self, result: Access, logsumexp: Access | None) -> Declined | None:
        inputs = {name[0]: self.readable(name, each) for name, each in self.given.items()}
        results = {"o": result}
        if (
            logsumexp
            and not self.masks
            and self.is_aligned(logsumexp)
            and is_packed(logsumexp.layout)
            and logsumexp.dtype is F32
        ):
            results["stats"] = logsumexp
        elif logsumexp or self.masks:
            results["stats"] = self.temporary((*result.layout.shape[:3], 1), F32)
        launch = self.launch(
            "sdpa", inputs | self.masks, results, generate_stats="stats" in results
        )
        if isinstance(launch, Declined):
            return launch
        self.steps.append(launch)
        if self.masks:
            self.mend(result, results["stats"], logsumexp)
        elif logsumexp and results["stats"] is not logsumexp:
            self.map("store the logsumexp", logsumexp, _SOURCE, source=results["stats"])
        return None

    def mend(self, result: Access, found: Access, logsumexp: Access | None) -> None:
        stage, maths, earlier = self.stage, self.stage.maths, operand("found", F32)
        more = {
            "result": _over_stage(result, _RESULTS, stage),
            "found": _over_stage(found, _ROWS, stage),
        }
        row_writes: tuple[Write, ...] = ()
        if logsumexp:
            more["logsumexp"] = _over_stage(logsumexp, _ROWS, stage)
            row_writes = (Write("logsumexp", maths.largest + elementary.log(maths.total)),)
        is_sound = abs(earlier) < VAST
        if self.has_boolean_mask():
            is_sound |= earlier == -math.inf
        maths = maths._replace(
            writes=(Write("result", maths.mean),),
            row_writes=row_writes,
            earlier=Earlier(earlier, is_sound == constant(0, BOOLEAN)),
        )
        stage = stage._replace(accesses={**stage.accesses, **more}, maths=maths)
        grid = Grid(stage, self.setting)
        self.steps.append(grid.launch(tiled_attention(grid)))

    def written(self) -> tuple[Access, Access | None]:
        """The stage's result, and its logsumexp if that is saved."""
        accesses, maths = self.stage.accesses, self.stage.maths
        saved = [_seen(accesses[each.name], _ROWS) for each in maths.row_writes]
        return _seen(accesses[maths.writes[0].name], _RESULTS), next(iter(saved), None)

    def attention(self) -> Declined | None:
        (result, logsumexp), maths = self.written(), self.stage.maths
        is_plain = maths.writes[0].value is maths.mean and result.dtype is self.dtype
        if not (is_plain and self.fits(result)):
            return Declined("the result has attributes, or another type, or an unusual layout")
        return self.forward(result, logsumexp)


def library_attention(stage: Attention, setting: Setting, schedule: Schedule) -> Steps | Declined:
    return Planner.planned(stage, setting, schedule, Planner.attention)
