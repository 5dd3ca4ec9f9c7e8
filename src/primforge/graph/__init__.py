"""Many operations as one primitive: fused, laid out together, and run without Python between."""

from primforge.graph.building import Graph, Value
from primforge.graph.compiled import CompiledGraph
from primforge.graph.partitions import Partition

__all__ = ["CompiledGraph", "Graph", "Partition", "Value"]
