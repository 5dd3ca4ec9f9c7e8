"""ONNX's own interface to a runtime, through which its tests run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from primforge.api.engines import engines
from primforge.core.errors import InvalidArgument
from primforge.onnx.session import Session


class _Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only input."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self._session.get_inputs()]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise InvalidArgument(
                    f"inputs has {len(given)} entries, and the model takes {len(names)}: pass one "
                    f"for each of {names}, in that order."
                )
            inputs = dict(zip(names, given, strict=True))
        fields = [each.name for each in self._session.get_outputs()]
        results: tuple[Any, ...] = base.namedtupledict("Outputs", fields)(
            *self._session.run(None, inputs)
        )
        return results


class Backend(base.Backend):  # type: ignore[misc]
    """A device is an engine's name in either case, such as "CPU", "CUDA:0" or "opencl"."""

    __module__ = "primforge.onnx"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> _Prepared:
        return _Prepared(Session(model, device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=False))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for name, it in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = options.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        name = device.lower()
        return name == "cpu" or any(
            name in (str(it), str(it).partition(":")[0]) for it in engines()
        )
