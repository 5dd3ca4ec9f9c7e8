"""From a user's arguments to nodes, with the checks that building and unpickling share."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from primforge.api.memory import Memory
from primforge.api.request import Request
from primforge.core import checks
from primforge.core.description import Desc, arrangement_of, element_type
from primforge.core.dtypes import packed
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import is_text, plain_list, plain_text, shown
from primforge.core.layout import MAX_RANK
from primforge.graph.nodes import Constant, Input, Node, Step, viewed
from primforge.graph.views import Expand, Permute, Reshape, Slice
from primforge.ops.sizes import Unknown


def new_name(name: object, taken: Container[str], step: str) -> str:
    if not is_text(name):
        raise InvalidArgument(f"{step}: name is {shown(name)}: it must be a string, such as 'x'.")
    if (text := plain_text(name)) in taken:
        raise InvalidArgument(f"{step}: name is {text!r}, which another has. Choose a new one.")
    return text


def checked_desc(desc: object, step: str) -> Desc:
    if not isinstance(desc, Desc):
        raise InvalidArgument(
            f"{step}: desc is {shown(desc)}: it must be a Desc, as in Desc((None, 768), 'f32'). "
            "For that of an array, use Desc.of(array)."
        )
    arrangement_of(desc)  # It refuses those that are not dense.
    return desc


def described_node(step: Step, inputs: dict[str, Node], desc: Desc) -> Node:
    shape = tuple([Unknown() if size is None else size for size in desc.shape])
    return Node(step, inputs, shape, element_type(desc))


def input_node(name: object, desc: object, taken: Container[str]) -> Node:
    step = Input(new_name(name, taken, "input"), checked_desc(desc, "input"))
    return described_node(step, {}, step.desc)


def constant_node(memory: Memory) -> Node:
    return Node(Constant(memory), {}, memory.layout.shape, packed(memory.dtype))


def check_request(request: Request) -> None:
    if request.operation.accumulates(request.parameters):
        raise Unsupported(
            "accumulate adds to what out holds, and a node of a graph has no out. Add the "
            "gradient to a value with binary()."
        )
    if any(step.kind == "sum" for step in request.post_ops):
        raise Unsupported(
            "post_ops has a sum, which adds what out holds, and a node of a graph has no out. "
            "Use pf.post.binary('add', value)."
        )


def _sizes(given: Any, argument: str) -> tuple[int | None, ...]:
    listed = plain_list(given)
    sizes = [given] if listed is None else listed
    if len(sizes) > MAX_RANK:
        raise InvalidArgument(
            f"{argument} has {len(sizes)} entries: a tensor has at most {MAX_RANK} axes. "
            "Merge some."
        )
    return tuple([None if size is None else checks.integer(size, argument) for size in sizes])


def reshape_node(source: Node, shape: object) -> Node:
    return viewed(Reshape(_sizes(shape, "reshape: shape")), source)


def expand_node(source: Node, shape: object) -> Node:
    node = viewed(Expand(_sizes(shape, "expand: shape")), source)
    Desc([size if isinstance(size, int) else None for size in node.shape], node.dtype)
    return node


def permute_node(source: Node, axes: object) -> Node:
    rank = len(source.shape)
    given = [checks.integer(axis, "permute: axes") for axis in _sizes(axes, "permute: axes")]
    return viewed(Permute(tuple([axis + rank * (axis < 0) for axis in given])), source)


def slice_node(source: Node, slices: Sequence[object]) -> Node:
    bounds: list[Any] = []
    for each in slices:
        if not isinstance(each, slice):
            raise InvalidArgument(
                f"slice: one of slices is {shown(each)}: each must be a slice, as in "
                "slice(0, 4). To drop an axis, take one element of it and reshape."
            )
        bounds.append(_sizes([each.start, each.stop, each.step], "slice: a bound"))
    return viewed(Slice(tuple(bounds)), source)
