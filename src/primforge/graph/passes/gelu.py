"""GELU spelt out around erf or tanh. The quick formula is also more accurate below zero.

The arithmetic on either side is multiplied out, so its order and grouping do not matter.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from primforge.graph.nodes import Node, Users, applied
from primforge.graph.passes.matching import function_of, power_of, scalar_in, with_number

Polynomial: TypeAlias = dict[tuple[int, int], float]
"""Coefficients, by the powers of x and of the erf or tanh."""

_DEEPEST = 6
_SLOPE = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, Polynomial]] = {
    "erf": ("gelu_erf", {(1, 0): math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}),
}
_WHOLE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


def _sum(*terms: Polynomial) -> Polynomial:
    return {key: sum(each.get(key, 0) for each in terms) for term in terms for key in term}


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    return _sum(
        *[{(a + c, b + d): x * y} for (a, b), x in left.items() for (c, d), y in right.items()]
    )


def _expanded(node: Node, known: dict[Node, Polynomial], depth: int = 0) -> Polynomial | None:
    if node in known:
        return known[node]
    if node.is_constant:
        return None if (number := scalar_in(node)) is None else {(0, 0): float(number)}
    function = function_of(node)
    if depth == _DEEPEST or not node.dtype.is_float:
        return None
    if (pair := with_number(function, "div")) and pair[1]:
        inner = _expanded(pair[0], known, depth + 1)
        return inner and _product(inner, {(0, 0): 1 / pair[1]})
    if (pair := power_of(function)) and pair[1] in (2, 3):
        if not (base := _expanded(pair[0], known, depth + 1)):
            return None
        return _product(base, base if pair[1] == 2 else _product(base, base))
    if function.name in ("add", "mul"):
        left, right = (_expanded(each, known, depth + 1) for each in function.arguments)
        return left and right and (_sum if function.name == "add" else _product)(left, right)
    return None


def _rounding(node: Node) -> float:
    """The argument's constants were rounded to the node's type, perhaps from a few digits."""
    return 2.0 ** max(1 - node.dtype.mantissa_bits, -18 if node.dtype.bits <= 32 else -40)


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    return (found or {}).keys() == wanted.keys() and all(
        math.isclose((found or {})[key], each, rel_tol=tolerance) for key, each in wanted.items()
    )


def _nearby(node: Node) -> list[Node]:
    found = [node]
    for _ in range(_DEEPEST):
        further = [each for near in found for each in function_of(near).arguments]
        found = list(dict.fromkeys([*found, *(each for each in further if not each.is_constant)]))
    return found


def recognise(node: Node, users: Users) -> None:
    """It starts from the erf or tanh, and looks back for x and ahead for the result."""
    function = function_of(node)
    if function.name not in _FORMS or not node.dtype.is_float:
        return
    (algorithm, wanted), (argument,) = _FORMS[function.name], function.arguments
    for x in _nearby(argument):
        known: dict[Node, Polynomial] = {x: {(1, 0): 1}}
        if x.dtype is node.dtype and _is_close(_expanded(argument, known), wanted, _rounding(node)):
            known[node], root = {(0, 1): 1}, node
            for _ in range(_DEEPEST):
                if len(users[root]) != 1 or (following := users[root][0]) is None:
                    return
                root = following
                # Every type holds a half exactly, and below zero the two terms must cancel.
                if root.shape == x.shape and _is_close(_expanded(root, known), _WHOLE, 0):
                    root.become(applied("eltwise", (algorithm, None, None), {"src": x}, root.dtype))
                    return
