"""Element-wise operations become formulas, and neighbouring formulas become one.

An operation's own plan supplies its formula, so there is no second list of what each one means.
"""

from __future__ import annotations

import functools
import math

from primforge.api.request import Request
from primforge.api.resolve import Placed, resolve
from primforge.core.dtypes import DType
from primforge.core.layout import Layout
from primforge.graph.nodes import Node, Outputs, Users, computed, permute, reshape, viewed
from primforge.graph.passes.matching import has_one_result, is_used_only_by, scalar_in
from primforge.graph.views import Expand, Permute, Reshape, Slice, inverse_of, reshaped
from primforge.ir.expr import Expr, substitute, walk
from primforge.ir.stage import Fold, operand, scalar
from primforge.maths.conversions import value_type
from primforge.maths.post_ops import Formula, as_stored
from primforge.ops.elementwise import FORMULA_MAP, Mapping
from primforge.ops.operation import RANDOM, leading

_ELEMENT_WISE = ("binary", "eltwise", "map", "prelu", "reorder", "sum")
# Beyond these a kernel would spill its registers, and take long to compile.
_MOST_OPERANDS = 12
_MOST_STEPS = 400


class Terms:
    """Collects the operands and the numbers of a new formula."""

    def __init__(self) -> None:
        self.operands: dict[Node, Expr] = {}
        self.numbers: list[float] = []

    def number(self, value: float, dtype: DType) -> Expr:
        self.numbers.append(value)
        return scalar(str(len(self.numbers) - 1), dtype)

    def read(self, node: Node) -> Expr:
        dtype, number = value_type(node.dtype), scalar_in(node)
        # Formulas are compared as tuples, in which -0.0 would equal 0.0.
        if number is not None and dtype.bits >= 32 and (number or math.copysign(1, number) > 0):
            return self.number(number, dtype)
        return self.operands.setdefault(node, operand(str(len(self.operands)), dtype))

    def node(self, value: Expr, like: Node, origins: tuple[str, ...]) -> Node:
        mapping = Mapping(Formula(value, tuple(self.numbers)), None, like.shape)
        step = Request(FORMULA_MAP, mapping, (), dtypes=(("dst", like.dtype),))
        inputs = {f"src{number}": each for number, each in enumerate(self.operands)}
        return Node(step, inputs, like.shape, like.dtype, origins)


def formula_of(node: Node) -> Formula | None:
    """For the passes that follow `as_formula`."""
    step = node.step
    if isinstance(step, Request) and step.operation is FORMULA_MAP and not node.is_constant:
        return step.parameters[0] if step.parameters[2] is not None else None
    return None


@functools.lru_cache(maxsize=512)
def _planned(request: Request, types: tuple[DType, ...]) -> Formula | None:
    """The request's maths on single elements, with its tensors as operands in their order."""
    names = request.names
    inputs = {name: Placed(dtype, Layout(())) for name, dtype in zip(names, types, strict=True)}
    results, (stages, _) = resolve(request, inputs, {})
    if len(stages) != 1 or not isinstance(stage := stages[0], Fold):
        return None
    ((written, value),), leaves, numbers = stage.maths.writes, {}, list[float]()
    is_raw = stage.accesses[written].dtype is not leading(results).dtype
    for each in walk([value]):
        if each.operation == "operand":
            number = names.index(stage.accesses[each.attribute].buffer)
            leaves[each] = operand(str(number), value_type(types[number]) if is_raw else each.dtype)
        elif each.operation == "scalar":
            leaves[each] = scalar(str(len(numbers)), each.dtype)
            numbers.append(stage.scalars[each.attribute])
    return Formula(substitute(value, leaves), tuple(numbers))


def as_formula(node: Node, users: Users) -> None:
    is_forward = node.operation in _ELEMENT_WISE and has_one_result(node)
    if not is_forward and node.operation != "eltwise_backward":
        return
    if not node.inputs.keys().isdisjoint((*RANDOM, "scales")):
        return
    sources = list(node.inputs.values())
    formula = _planned(node.request._replace(layouts=()), tuple([each.dtype for each in sources]))
    if formula is not None:
        terms = Terms()
        value = formula.of(list(map(terms.read, sources)), terms.number)
        node.become(terms.node(value, node, node.origins))


def is_broadcast(node: Node, shape: tuple[int, ...]) -> bool:
    """As opposed to scales in groups."""
    pairs = zip(reversed(node.shape), reversed(shape), strict=False)
    return all(size in (1, whole) for size, whole in pairs)


def _merged(members: list[Node]) -> Node:
    """The members come in order, and the last is the result."""
    terms, values = Terms(), dict[Node, Expr]()
    for member in members:
        formula = formula_of(member)
        assert formula is not None
        sources = [
            as_stored(values[each], each.dtype) if each in values else terms.read(each)
            for each in member.inputs.values()
        ]
        values[member] = formula.of(sources, terms.number)
    origins = tuple([name for member in members for name in member.origins])
    return terms.node(values[members[-1]], members[-1], origins)


@functools.lru_cache(maxsize=512)
def steps_in(value: Expr) -> int:
    return sum(bool(each.arguments) for each in walk([value]))


def merge(outputs: Outputs) -> None:
    """A formula joins those that use it, if they are all to be one and it is not broadcast."""
    nodes, users = computed(outputs)
    roots: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}
    steps: dict[Node, int] = {}
    for node in reversed(nodes):
        if (formula := formula_of(node)) is None:
            continue
        root, *others = {roots.get(user) for user in users[node]}
        if root is not None and not others and root.shape == node.shape:
            members = [*groups[root], node]
            operands = {each for member in members for each in member.inputs.values()}
            is_short = steps[root] + steps_in(formula.value) <= _MOST_STEPS
            root = root if is_short and len(operands - set(members)) <= _MOST_OPERANDS else node
        else:
            root = node
        roots[node], steps[root] = root, steps.get(root, 0) + steps_in(formula.value)
        groups.setdefault(root, []).append(node)
    for root, members in groups.items():
        if len(members) > 1:
            root.become(_merged(members[::-1]))


def _seen_before(view: Node, other: Node) -> Node | None:
    """`other`, which is used beside `view`, as it would be used beside the view's source."""
    if other is view:
        return view.source
    if not is_broadcast(other, view.shape):
        return None
    if isinstance(view.step, Permute):
        padded = (1,) * (len(view.shape) - len(other.shape)) + other.shape
        return permute(reshape(other, padded), inverse_of(view.step.axes))
    if isinstance(other.step, Permute | Slice | Expand) and not other.is_constant:
        return None  # Reshaping it would most likely take a copy.
    layout = reshaped(Layout.row_major(other.shape).spread(view.shape), view.source.shape)
    if layout is None or layout.is_empty:
        return None
    return reshape(other, [each.size if each.stride else 1 for each in layout.dimensions])


def _leads_to_a_stage(view: Node, user: Node, users: Users) -> bool:
    while is_used_only_by(view, user, users) and not view.is_constant:
        if not isinstance(view.step, Reshape | Permute):
            return isinstance(view.step, Request)
        view, user = view.source, view
    return False


def move_before_views(node: Node, users: Users) -> None:
    """A formula of a reshaped or permuted result moves up, to where it can join that result."""
    moved = node if formula_of(node) is not None else None
    while moved is not None:
        moved = _moved_before_a_view(moved, users)


def _moved_before_a_view(node: Node, users: Users) -> Node | None:
    sources = [each for each in node.inputs.values() if each.shape == node.shape]
    sources = [each for each in sources if _leads_to_a_stage(each, node, users)]
    if not sources or any(isinstance(each.step, Request) for each in sources):
        return None
    view = sources[0]
    before = {name: _seen_before(view, each) for name, each in node.inputs.items()}
    inputs = {name: each for name, each in before.items() if each is not None}
    if len(inputs) < len(before):
        return None
    source, request = view.source, node.request
    step = request._replace(names=(), parameters=Mapping(request.parameters[0], None, source.shape))
    moved = Node(step, inputs, source.shape, node.dtype, node.origins)
    assert isinstance(view.step, Reshape | Permute)
    node.become(viewed(view.step, moved))
    users[source], users[moved] = [moved], [node]
    return moved
