"""reorder: the same values in another type or layout."""

from __future__ import annotations

from primforge.ir.stage import Plan
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation


class Reorder(Operation):
    name = "reorder"

    def plan(self, parameters: tuple[()], context: Context) -> Plan:
        builder = Builder(context, context.shape("src"))
        return Plan((builder.map(self.name, builder.finish(builder.value("src", last=True))),), {})
