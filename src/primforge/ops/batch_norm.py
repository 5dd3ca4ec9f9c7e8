"""batch_norm: each channel normalised over the batch and the spatial axes."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.ir.stage import Plan
from primforge.ops.building import Context
from primforge.ops.channel_norms import STATISTICS, NormPlanner, batch_and_channels, norm_results
from primforge.ops.operation import Operation, Outline, Outlines

Parameters = tuple[float, bool]


class BatchNorm(Operation):
    name = "batch_norm"
    inputs = ("src", "scale", "shift", *STATISTICS)
    keyword_only = STATISTICS

    def parameters(self, *given: Any) -> Parameters:
        return checks.number(given[0], "eps", 0), checks.flag(given[1], "save")

    def saves(self, parameters: Parameters) -> bool:
        return parameters[1]

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        return norm_results(tensors, batch_and_channels(tensors)[1:], "each channel", parameters[1])

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        return NormPlanner(self.name, context, context.shape("src")[1:2], parameters[0]).plan()
