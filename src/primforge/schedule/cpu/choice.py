"""Which schedule runs a stage: tuned ones are asked first, and a general one never declines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from primforge.ir.attention import Attention, AttentionGradients
from primforge.ir.capabilities import Capabilities
from primforge.ir.launch import Declined, Launch, Schedule
from primforge.ir.stage import Contraction, Fold, Loop, Plan, SparseProduct, Stage, WindowProduct
from primforge.schedule import split
from primforge.schedule.attention import in_parts, parts_for
from primforge.schedule.blocks import ceiling, round_up
from primforge.schedule.cpu import contractions, maps, reductions
from primforge.schedule.cpu import decoding_attention as decoding
from primforge.schedule.cpu.attention import blocks_of, general_attention
from primforge.schedule.cpu.convolutions import general_windows
from primforge.schedule.cpu.dot_product import dot_product
from primforge.schedule.cpu.expanding_product import expanding_product
from primforge.schedule.cpu.gradient_views import as_sum_over_pixels
from primforge.schedule.cpu.grouped_product import grouped_product
from primforge.schedule.cpu.loops import with_packed_sides
from primforge.schedule.cpu.matrix_convolutions import matrix_unit_windows
from primforge.schedule.cpu.small_product import small_product
from primforge.schedule.cpu.sparse_product import packed_right, sparse_product
from primforge.schedule.cpu.tallies import tallied
from primforge.schedule.cpu.weight_gradients import weights_gradient
from primforge.schedule.cpu.winograd import winograd
from primforge.schedule.problem import Problem, problems_of
from primforge.schedule.product import Product, product_of
from primforge.schedule.window_gradients import of_nothing

Subject = TypeVar("Subject")

_TUNED_MAPS = (maps.interleaving_map, maps.transposing_map)
_TUNED_PRODUCTS = (
    contractions.packed_product,
    contractions.decoding_product,
    dot_product,
    small_product,
    contractions.direct_product,
)

_SWITCHED_OFF = Declined("PRIMFORGE_SCHEDULES is general")

# These decide where a sum is cut, so they are the same on every machine.
_ENOUGH_TASKS = 32
_SMALLEST_PART = 1 << 15
_FEWEST_KEYS = 512


class _Chooser:
    def __init__(self, cpu: Capabilities, general_only: bool) -> None:
        self.cpu, self.general_only, self.schedule = cpu, general_only, Schedule()

    def stage(self, stage: Stage) -> None:
        if stage.is_empty:
            return
        self.schedule.account.append(f"{stage.label}: {type(stage).__name__} over {stage.shape}")
        if isinstance(stage, Contraction) and stage.groups:
            for launch in grouped_product(stage, self.cpu, self.dense_launch):
                self.schedule.add(launch)
        elif isinstance(stage, Contraction) and stage.packing:
            self.schedule.add(expanding_product(stage, self.cpu, self.dense_launch))
        elif isinstance(stage, Contraction):
            self.contraction(stage)
        elif isinstance(stage, SparseProduct):
            self.sparse(stage)
        elif isinstance(stage, Attention):
            self.attention(stage)
        elif isinstance(stage, AttentionGradients):
            self.schedule.temporaries.update(stage.parts.temporaries)
            for each in stage.parts.stages:
                self.stage(each)
        elif isinstance(stage, WindowProduct):
            self.gradient(stage) if stage.sums_pixels else self.windows(stage)
        elif isinstance(stage, Loop):
            self.loop(stage)
        else:
            self.fold(stage)

    def ask(
        self,
        tuned: Iterable[Callable[[Subject, Capabilities], Launch | Declined]],
        general: Callable[[Subject, Capabilities], Launch],
        subject: Subject,
    ) -> None:
        for candidate in tuned:
            answer = _SWITCHED_OFF if self.general_only else candidate(subject, self.cpu)
            if isinstance(answer, Launch):
                self.schedule.add(answer)
                return
            self.schedule.account.append(f"  passed over {candidate.__name__}: {answer.reason}")
        self.schedule.add(general(subject, self.cpu))

    def dense_launch(self, product: Product) -> Launch:
        """For another kernel to enclose. Several may be tried, so it keeps no account."""
        answers = (each(product, self.cpu) for each in _TUNED_PRODUCTS if not self.general_only)
        found = next((each for each in answers if isinstance(each, Launch)), None)
        return (found or contractions.general_product(product, self.cpu))._replace(smaller_teams=())

    def contraction(self, stage: Contraction) -> None:
        columns, depth = stage.shape[-2:]
        product = product_of(stage)
        if depth == 0 or product.rows.extent * columns == 1:
            self.schedule.account.append("  runs as a Fold: no element is used twice")
            self.fold(stage.as_fold())
        elif not self.general_only and (sums := as_sum_over_pixels(product)):
            self.gradient(sums)
        else:
            tuned = contractions.matrix_unit_product, *_TUNED_PRODUCTS
            self.ask(tuned, contractions.general_product, product)

    def attention(self, stage: Attention) -> None:
        declined = _SWITCHED_OFF if self.general_only else decoding.declined(stage)
        if declined:
            self.schedule.account.append(f"  passed over decoding_attention: {declined.reason}")
            blocks, rest = blocks_of(stage, self.cpu)
            tasks = math.prod(stage.shape[:2]) * (blocks + bool(rest))
        else:
            tasks = math.prod(decoding.tasks_of(stage))
        parts = parts_for(stage, tasks, _ENOUGH_TASKS, _FEWEST_KEYS)
        stage, joined = in_parts(stage, parts, self.schedule) if parts > 1 else (stage, None)
        cpu = self.cpu
        for launch in (
            general_attention(stage, cpu) if declined else [decoding.decoding_attention(stage, cpu)]
        ):
            self.schedule.add(launch)
        if joined:
            self.stage(joined)

    def windows(self, stage: WindowProduct) -> None:
        for candidate in (winograd, matrix_unit_windows):
            answer = (
                _SWITCHED_OFF if self.general_only else candidate(stage, self.cpu, self.schedule)
            )
            if not isinstance(answer, Declined):
                break
            self.schedule.account.append(f"  passed over {candidate.__name__}: {answer.reason}")
        else:
            answer = general_windows(stage, self.cpu, self.schedule)
        packing, launch = answer
        for each in packing:
            self.stage(each)
        self.schedule.add(launch)

    def loop(self, stage: Loop) -> None:
        if not self.general_only:
            packing, stage = with_packed_sides(stage, self.cpu, self.schedule)
            for each in packing:
                self.stage(each)
        first = len(self.schedule.launches)
        for part in stage.stages:
            self.stage(part)
        self.schedule.repeat(first, stage)

    def gradient(self, stage: WindowProduct) -> None:
        if not (last := of_nothing(stage)):
            launch, last = weights_gradient(stage, self.cpu, self.schedule)
            self.schedule.add(launch)
        if last:
            self.stage(last)

    def sparse(self, stage: SparseProduct) -> None:
        if not self.general_only and (packed := packed_right(stage, self.cpu, self.schedule)):
            packing, stage = packed
            self.fold(packing)
        for launch in sparse_product(stage, self.cpu):
            self.schedule.add(launch)

    def fold(self, stage: Fold) -> None:
        for problem in problems_of(stage):
            if not stage.maths.passes:
                if problem.elements:  # A stage with rows is not empty, even if each of them is.
                    self.ask(_TUNED_MAPS, maps.general_map, problem)
                continue
            direction = reductions.direction_of(problem, self.cpu)
            phases = self.phases(problem, direction) if split.can_split(problem) else []
            for phase in phases:
                self.stage(phase)
            if not phases:
                self.schedule.add(reductions.general_reduction(problem, direction, self.cpu))

    def phases(self, problem: Problem, direction: reductions.Direction) -> list[Fold]:
        """Split a reduction whose results cannot fill a vector, or keep many cores busy."""
        if not problem.reduced or problem.elements < _SMALLEST_PART // 8:
            return []
        guide, innermost = problem.guide, problem.reduced[-1]
        if problem.kept and not self.general_only:
            narrow = problem.kept[-1]
            side_by_side = (narrow.steps[guide], innermost.steps[guide]) == (1, narrow.extent)
            if side_by_side and narrow.extent < 32 and innermost.extent >= 512:
                length = math.lcm(64 // math.gcd(narrow.extent, 64), split.period(innermost))
                if 4 * length <= innermost.extent:
                    return split.split(problem, innermost, length, self.schedule, interleaved=True)
        rows = problem.elements // direction.row_length
        tasks = rows if direction.along else rows // min(direction.kept[-1].extent, 1024)
        # Across, each part writes a line of totals as long as the lines that it reads.
        parts = min(
            _ENOUGH_TASKS // tasks,
            problem.elements // tasks // _SMALLEST_PART,
            direction.row_length // 128,
        )
        axis = next((each for each in problem.reduced if each.extent >= 2 * parts), None)
        if parts < 4 or axis is None:
            return []
        multiple = math.lcm(split.period(axis), 64 if axis.steps[guide] == 1 else 1)
        length = round_up(ceiling(axis.extent, parts), multiple)
        return (
            split.split(problem, axis, length, self.schedule) if 2 * length <= axis.extent else []
        )


def schedule_plan(plan: Plan, cpu: Capabilities, general_only: bool) -> Schedule:
    chooser = _Chooser(cpu, general_only)
    chooser.schedule.temporaries.update(plan.temporaries)
    stages = list(reversed(plan.stages))
    while stages:
        stage = stages.pop()
        if (
            stages
            and not general_only
            and (joined := tallied(stage, stages[-1], cpu, chooser.schedule))
        ):
            chooser.schedule.account.append(f"{stage.label}: it also tallies for the next stage")
            launches, stages[-1] = joined
            for launch in launches:
                chooser.schedule.add(launch)
        else:
            chooser.stage(stage)
    return chooser.schedule
