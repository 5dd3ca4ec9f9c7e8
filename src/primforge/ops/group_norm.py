"""group_norm: each group of adjacent channels normalised within each image."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.ir.stage import Plan
from primforge.ops.building import Context
from primforge.ops.channel_norms import STATISTICS, NormPlanner, batch_and_channels, norm_results
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import Unknown

Parameters = tuple[int, float, bool]


class GroupNorm(Operation):
    name = "group_norm"
    inputs = ("src", "scale", "shift", *STATISTICS)
    keyword_only = STATISTICS

    def parameters(self, *given: Any) -> Parameters:
        groups = checks.integer(given[0], "groups")
        if groups < 1:
            raise InvalidArgument(f"groups is {groups}: it must be 1 or more.")
        return groups, checks.number(given[1], "eps", 0), checks.flag(given[2], "save")

    def saves(self, parameters: Parameters) -> bool:
        return parameters[2]

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        (groups, _, save), (batch, channels) = parameters, batch_and_channels(tensors)
        if isinstance(channels, int) and channels % groups:
            raise InvalidArgument(
                f"groups is {groups} and src is {tensors['src'].shape}: groups must divide the "
                f"{channels} channels. Choose a divisor, such as 1 or {channels}."
            )
        results = norm_results(tensors, (batch, groups), "each group of each image", save)
        if isinstance(channels, Unknown):
            channels.suggest(4 * groups)
        return results

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        groups, eps, _ = parameters
        return NormPlanner(self.name, context, (context.shape("src")[0], groups), eps).plan()
