"""Estimates that remember how they were made, so that the chain rule can be run over them.

A recurrent network's reference is written once on these. Its gradients then share no formula with
the kernels', which were derived by hand.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primforge.bench.reference.activations import activate
from primforge.bench.reference.backward.frame import summed_to
from primforge.bench.reference.backward.slopes import slope_at_source
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, matrix_product

Rule = Callable[[Estimate], Estimate]
"""From the gradient of a result to its share of an argument's."""

_serials = itertools.count()


class Taped:
    def __init__(self, estimate: Estimate, *sources: tuple[Taped, Rule]) -> None:
        self.estimate, self.sources, self.serial = estimate, sources, next(_serials)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.estimate.shape

    def _spread(self, rule: Rule) -> tuple[Taped, Rule]:
        return self, lambda gradient: summed_to(rule(gradient), self.shape)

    def __add__(self, other: Taped) -> Taped:
        sources = (each._spread(lambda gradient: gradient) for each in (self, other))
        return Taped(self.estimate + other.estimate, *sources)

    def __mul__(self, other: Taped) -> Taped:
        return Taped(
            self.estimate * other.estimate,
            self._spread(lambda gradient: gradient * other.estimate),
            other._spread(lambda gradient: gradient * self.estimate),
        )

    def complement(self) -> Taped:
        return Taped(self.estimate * -1.0 + 1.0, (self, lambda gradient: gradient * -1.0))

    def __getitem__(self, index: Any) -> Taped:
        def placed(part: Array) -> Array:
            whole = np.zeros(self.shape)
            whole[index] = part
            return whole

        part = self.estimate.rearranged(lambda each: each[index])
        return Taped(part, (self, lambda gradient: gradient.rearranged(placed)))

    def reshape(self, *shape: int) -> Taped:
        return Taped(
            self.estimate.rearranged(lambda each: each.reshape(shape)),
            (self, lambda gradient: gradient.rearranged(lambda each: each.reshape(self.shape))),
        )

    def activate(self, *function: Any) -> Taped:
        return Taped(
            activate(self.estimate, *function),
            (self, lambda gradient: gradient * slope_at_source(self.estimate, *function)),
        )

    def replaced(self, estimate: Estimate) -> Taped:
        """For a rounding, through which the gradient goes as it is."""
        return Taped(estimate, (self, lambda gradient: gradient))

    def only_where(self, kept: Array) -> Taped:
        def rule(estimate: Estimate) -> Estimate:
            return estimate.rearranged(lambda each: np.where(kept, each, 0.0))

        return Taped(rule(self.estimate), (self, rule))

    def times_transposed(self, weights: Taped, ulps: float) -> Taped:
        """Each side of each product may first be rounded by so many `ulps`."""

        def multiply(left: Estimate, right: Estimate) -> Estimate:
            return matrix_product(*(each.blurred(ulps) if ulps else each for each in (left, right)))

        return Taped(
            multiply(self.estimate, weights.estimate.rearranged(np.transpose)),
            (self, lambda gradient: multiply(gradient, weights.estimate)),
            (weights, lambda gradient: multiply(gradient.rearranged(np.transpose), self.estimate)),
        )


def joined(parts: list[Taped], axis: int) -> Taped:
    """Parts of one shape, one after another along an axis."""
    values, error = (
        np.concatenate([getattr(each.estimate, field) for each in parts], axis)
        for field in ("values", "error")
    )

    def rule(number: int) -> Rule:
        return lambda gradient: gradient.rearranged(
            lambda each: np.split(each, len(parts), axis)[number]
        )

    sources = ((each, rule(number)) for number, each in enumerate(parts))
    return Taped(Estimate(values, error, parts[0].estimate.work), *sources)


def gradients(given: Mapping[Taped, Estimate]) -> dict[Taped, Estimate]:
    """Of every leaf that the results with these gradients were made from."""
    reached, pending = set(given), list(given)
    while pending:
        new = {source for source, _ in pending.pop().sources} - reached
        reached |= new
        pending += new
    found = dict(given)
    for each in sorted(reached, key=lambda each: -each.serial):
        gradient = found.pop(each) if each.sources else found[each]
        for source, rule in each.sources:
            found[source] = found[source] + rule(gradient) if source in found else rule(gradient)
    return found
