"""A graph for people to read: as a list of kernels, or as a drawing."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from primforge.api.functions import reorder
from primforge.api.resolve import Placed
from primforge.core.description import Desc, describe
from primforge.graph.nodes import Input, Node, Opaque, Outputs, Part, ordered
from primforge.graph.views import View

if TYPE_CHECKING:
    from primforge.graph.specialised import Specialised


def lying_as(value: Any, form: Placed) -> Any:
    desc = describe(*form)
    return value if Desc.of(value) == desc else reorder(value, dtype=desc.dtype, layout=desc)


def explanation(graph: Specialised) -> str:
    tasks = graph.lowered.tasks
    kernels = sum(len(task.schedule.launches) for task in tasks)
    held = sum(each.dtype.bytes_for(each.layout.span()[1]) for each in graph.constants.values())
    lines = [
        f"graph on {graph.backend.name}: {kernels} kernel{'s' * (kernels != 1)}, "
        f"{graph.lowered.arena_bytes:,} bytes of intermediates, {held:,} of constants"
    ]
    for kind, tensors in (("input", graph.inputs), ("output", graph.results)):
        lines += [f"  {kind} {name!r}: {describe(*each)!r}" for name, each in tensors.items()]
    for number, task in enumerate(tasks, 1):
        lines.append(f"{number}: {task.label}")
        lines += [f"  runs {each.implementation}: {each.detail}" for each in task.schedule.launches]
    return "\n".join(lines)


def _caption(node: Node) -> str:
    step = node.step
    if isinstance(step, Opaque):
        return step.name
    if isinstance(step, Input | Part):
        title = step.name if isinstance(step, Input) else step.field
    else:
        title = type(step).__name__.lower() if isinstance(step, View) else node.label
    return f"{title}\n{node.dtype.name} {node.shape}"


def drawing(outputs: Outputs) -> str:
    """Constants are left out, since they would be most of the picture."""

    def statement(name: str, caption: str, shape: str) -> str:
        return f"  {name} [label={json.dumps(caption, ensure_ascii=False)}, shape={shape}];"

    nodes = ordered((each.node for each in outputs.values()), constants=False)
    names, lines = {node: f"node{number}" for number, node in enumerate(nodes)}, []
    for node, name in names.items():
        shapes = ((Input, "ellipse"), (Opaque, "octagon"), (View | Part, "plaintext"))
        shape = next((shape for kind, shape in shapes if isinstance(node.step, kind)), "box")
        lines.append(statement(name, _caption(node), shape))
        sources = dict.fromkeys(each for each in node.inputs.values() if each in names)
        lines += [f"  {names[each]} -> {name};" for each in sources]
    for number, (name, (node, _)) in enumerate(outputs.items()):
        lines.append(statement(f"output{number}", name, "ellipse"))
        if node in names:
            lines.append(f"  {names[node]} -> output{number};")
    return "\n".join(["digraph {", *lines, "}"])
