"""prelu: a leaky ReLU whose slopes are a tensor."""

from __future__ import annotations

from primforge.core.errors import InvalidArgument
from primforge.ir.stage import Plan
from primforge.maths.post_ops import PostOp, apply_post_op
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import agree, check_spreads


class Prelu(Operation):
    name = "prelu"
    inputs = main = ("src", "weights")

    def results(self, parameters: tuple[()], tensors: Outlines) -> dict[str, Outline]:
        shape, slopes = tensors["src"].shape, tensors["weights"].shape
        is_per_channel = len(shape) >= 3 and slopes == shape[1:2] != (1,)
        if is_per_channel and not agree(slopes[0], shape[-1]):
            raise InvalidArgument(
                f"weights is {slopes} and src is {shape}: weights broadcasts as in NumPy, from the "
                "last axis. For a slope for each channel, pass "
                f"weights.reshape(-1{', 1' * (len(shape) - 2)})."
            )
        check_spreads("weights", slopes, "src", shape)
        return {"dst": tensors["src"]}

    def plan(self, parameters: tuple[()], context: Context) -> Plan:
        builder = Builder(context, context.shape("src"))
        x, slope = builder.value("src"), {"": builder.value("weights")}
        value = apply_post_op(PostOp("prelu", ()), x, slope, builder.closing(), builder.scalar)
        return Plan((builder.map(self.name, builder.finish(value)),), {})
