"""The gradients of eltwise, prelu, softmax and shuffle."""

from __future__ import annotations

import math
from typing import Any

from primforge.core.errors import InvalidArgument
from primforge.core.foreign import plain_text
from primforge.ir.expr import multiply_add, where
from primforge.ir.stage import FoldMaths, Reduce, reduced
from primforge.maths import elementary
from primforge.maths.derivatives import follows_from_result, through_activation
from primforge.ops import eltwise, shuffle, softmax
from primforge.ops.backward.operation import Backward, Wanted
from primforge.ops.prelu import Prelu
from primforge.ops.steps import Steps


class EltwiseBackward(Backward):
    forward = eltwise.Eltwise()
    fields = ("src",)
    reuses = ("dst",)

    def forward_parameters(self, given: tuple[Any, ...]) -> eltwise.Parameters:
        """The two clips are one function, and differ in the gradient at the upper bound."""
        name, alpha, beta = eltwise.activation_parameters(*given)
        return "clip_v2" if plain_text(given[0]).startswith("clip_v2") else name, alpha, beta

    def gradients(self, parameters: eltwise.Parameters, steps: Steps, wanted: Wanted) -> None:
        name, alpha, _ = parameters
        from_result = "saved_dst" in steps.tensors and follows_from_result(name, alpha)
        if not from_result and "src" not in steps.tensors:
            raise InvalidArgument(
                f"src is None, and the gradient of {name} does not follow from its result, as "
                "those of tanh, sqrt, logistic, exp and clip_v2 do, and of relu and elu unless "
                "alpha is negative. Pass src."
            )
        builder = steps.builder(steps.shape("diff_dst"))
        gradient = steps.read(builder, "diff_dst")
        value = steps.read(builder, "saved_dst" if from_result else "src")
        gradient = through_activation(
            parameters, gradient, value, builder.scalar, is_result=from_result
        )
        steps.map(self.name, builder, steps.write(builder, wanted["src"], gradient))


class PreluBackward(Backward):
    forward = Prelu()
    fields = ("src", "weights")

    def gradients(self, parameters: tuple[()], steps: Steps, wanted: Wanted) -> None:
        builder = steps.builder(steps.shape("src"))
        gradient, x, slope = (steps.read(builder, name) for name in ("diff_dst", *self.fields))
        found = {
            "src": where(x > 0, gradient, gradient * slope),
            "weights": where(x > 0, 0, gradient * x),
        }
        steps.total(self.name, builder, *((each, found[name]) for name, each in wanted.items()))


class SoftmaxBackward(Backward):
    forward = softmax.Softmax()
    fields = ("src",)
    reuses = ("dst",)

    def gradients(self, parameters: softmax.Parameters, steps: Steps, wanted: Wanted) -> None:
        axis, log, inf_as_zero = parameters
        builder, real = steps.builder(steps.shape("diff_dst")), steps.real
        gradient, inner = steps.read(builder, "diff_dst"), reduced(2, real)
        passes: list[tuple[Reduce, ...]] = []
        if "saved_dst" in steps.tensors:
            weight = steps.read(builder, "saved_dst")
            weight, costly = (elementary.exp(weight) if log else weight), None
            passes.append((Reduce("sum", gradient if log else gradient * weight, inner),))
            share = inner
        else:
            x, largest, total = steps.read(builder, "src"), reduced(0, real), reduced(1, real)
            shift, divisor = largest, total
            if inf_as_zero:
                shift = where(largest == -math.inf, 0, largest)
                divisor = where(total == 0, 1, total)
            costly = elementary.exp_nonpositive(x - shift)
            terms = gradient if log else gradient * costly
            passes.append((Reduce("max_of_numbers", x, largest),))
            passes.append((Reduce("sum", costly, total), Reduce("sum", terms, inner)))
            weight, share = costly * (1 / divisor), inner if log else inner / divisor
        value = multiply_add(weight, -share, gradient) if log else weight * (gradient - share)
        writes = (steps.write(builder, wanted["src"], value),)
        maths = FoldMaths(tuple(passes), writes, costly=costly)
        steps.fold(self.name, builder, maths, [axis % len(builder.shape)])


class ShuffleBackward(Backward):
    forward = shuffle.Shuffle()
    fields = ("src",)

    def gradients(self, parameters: shuffle.Parameters, steps: Steps, wanted: Wanted) -> None:
        groups, axis = parameters
        inverse = max(steps.shape("src")[axis] // groups, 1), axis
        steps.run(self.forward, inverse, wanted["src"], {"src": steps.tensors["diff_dst"]})
