"""The rewrites that a graph goes through once its sizes are known, in order."""

from __future__ import annotations

from primforge.graph.nodes import Outputs


def optimised(outputs: Outputs, winograd: bool) -> Outputs:
    return outputs
