"""A backward pass in a log: the line of its forward pass, with the gradients in it.

For some primitives oneDNN shows a gradient in its input's place, and for others after the inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from primforge.api.request import Request
from primforge.api.resolve import Placed
from primforge.api.verbose_tensors import GRADIENT, Fields, Tensors
from primforge.core.layout import Layout
from primforge.maths.derivatives import follows_from_result
from primforge.ops.backward.operation import SAVED, Backward

_LABELS = {
    "batch_norm": {"src": "diff"},
    "eltwise": {"src": "diff"},
    "group_norm": {"src": "diff_src"},
    "layer_norm": {"src": "diff_src", "scale": "diff_scale", "shift": "diff_shift"},
    "lrn": {"src": "diff"},
    "prelu": {"src": "diff", "weights": "diff_wei"},
}
"""Of the gradients that come after the inputs."""
_LEARNT = {"weights", "bias", "scale", "shift"}


class BackwardLine:
    def __init__(
        self, request: Request, placed: Mapping[str, Placed], chosen: Collection[str]
    ) -> None:
        assert isinstance(request.operation, Backward)
        self._request, self._placed = request, placed
        forward, parameters = request.operation.forward, request.parameters[0]
        self._name = forward.name
        gradients = {
            field: placed[f"dst.{field}"]
            for field in request.operation.fields
            if f"dst.{field}" in placed
        }
        self._learns, self._passes_on = (
            bool(each) for each in (gradients.keys() & _LEARNT, gradients.keys() - _LEARNT)
        )
        seen = {"dst": placed["diff_dst"]} | {
            name: each for name, each in placed.items() if not name.startswith(("dst.", SAVED))
        }
        if "saved_variance" in placed:
            seen["dst.variance"] = placed["saved_variance"]
        if "saved_workspace" in placed:
            seen["dst.workspace"] = placed["saved_workspace"]
        if self._name == "softmax":
            seen["dst"] = placed.get("saved_dst", seen["dst"])
        elif self._reads_result():
            seen["src"] = placed["saved_dst"]
        if self._name in _LABELS:
            seen |= {field + GRADIENT: each for field, each in gradients.items()}
        elif self._name != "attention":
            seen = {name: each for name, each in seen.items() if name != "bias"} | gradients
        self.tensors = Tensors(
            request._replace(operation=forward, parameters=parameters),
            seen,
            {*chosen, *["dst"] * ("diff_dst" in chosen)},
            rounded=["diff_src"] * self._passes_on + ["diff_weights"] * self._learns,
        )

    def _reads_result(self) -> bool:
        request = self._request
        return (
            self._name == "eltwise"
            and "saved_dst" in self._placed
            and not request.post_ops
            and follows_from_result(*request.parameters[0][:2])
        )

    @property
    def direction(self) -> str:
        if self._name == "attention" or (self._learns and self._passes_on):
            return "backward"
        return "backward_weights" if self._learns else "backward_data"

    def completed(self, forward: Fields) -> Fields:
        tensors, (descriptors, sizes, auxiliary) = self.tensors, forward
        for field, label in _LABELS.get(self._name, {}).items():
            if (name := field + GRADIENT) not in tensors:
                continue
            if field in ("scale", "shift") and tensors.rank(field) == 1:
                tensors.layouts[name] = Layout(tensors.layouts[name].dimensions[-1:])
            descriptors.append(tensors.descriptor(name, label))
        if self._name == "softmax":
            descriptors.append(tensors.descriptor("diff_dst"))
        if self._reads_result():
            auxiliary = auxiliary.replace(" ", "_use_dst_for_bwd ", 1)
        if self._request.operation.accumulates(self._request.parameters):
            auxiliary = f"{auxiliary} accumulate:1".lstrip()
        return Fields(descriptors, sizes, auxiliary)
