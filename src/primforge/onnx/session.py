"""`Session`: a loaded model, with the methods of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from primforge.api.engines import Engine
from primforge.core.errors import InvalidArgument, Unsupported, unknown_name
from primforge.core.foreign import shown
from primforge.onnx import operators  # noqa: F401  They enter themselves in the table.
from primforge.onnx.arguments import Argument
from primforge.onnx.model import Model
from primforge.onnx.programs import Feeds, Program, Programs


class Session:
    """`model` is a path, bytes or an `onnx.ModelProto`. A session is safe to share between threads.

    It compiles once for each set of input shapes: at once if the model fixes them, and else in the
    first run that has them.
    """

    __module__ = "primforge.onnx"

    def __init__(self, model: object, engine: str | Engine | None = None) -> None:
        chosen = Engine("cpu" if engine is None else engine)
        self._model = Model(model)
        self._programs = Programs(self._model, chosen)
        self._latest: Program | None = None
        self._outputs = tuple(each.name for each in self._model.outputs)
        examples = {each.name: each._example() for each in self.get_inputs()}
        if all(each is not None for each in examples.values()):
            self._programs.prepare(self._outputs, examples)

    def get_inputs(self) -> list[Argument]:
        """Those that `run` must be fed, each with a `name`, a `type` and a `shape`."""
        stored = self._model.body.constants
        return [each for name, each in self._model.inputs.items() if name not in stored]

    def get_outputs(self) -> list[Argument]:
        return list(self._model.outputs)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """The named outputs in that order, or all of them, as NumPy arrays."""
        names, checked = self._names(output_names), self._checked(feeds)
        distinct = tuple(dict.fromkeys(names))
        results = self._program(distinct, checked).run(checked)
        return [results[distinct.index(name)] for name in names]

    def explain(self) -> str:
        """The kernels of the latest run, and the operations that were fused in each."""
        if self._latest is None:
            raise InvalidArgument("explain: the kernels depend on the feeds. Call run() first.")
        return self._latest.compiled.explain()

    def _profile(self, feeds: Mapping[str, Any]) -> list[tuple[str, str, float]]:
        checked = self._checked(feeds)
        program = self._program(tuple(dict.fromkeys(self._outputs)), checked)
        return program.compiled._profile(**program.inputs(checked))

    def _program(self, outputs: tuple[str, ...], feeds: Feeds) -> Program:
        self._model.files.check_unchanged()
        program = self._latest = self._programs.find(outputs, feeds)
        return program

    def _names(self, given: Sequence[str] | None) -> Sequence[str]:
        if given is not None and not isinstance(given, list | tuple):
            raise InvalidArgument(
                f"output_names is {shown(given)}: it must be a list of names, or None for all. "
                "Call run(None, feeds)."
            )
        for name in given or ():
            if not isinstance(name, str) or name not in self._outputs:
                raise unknown_name("a name in output_names", name, self._outputs)
        return given or self._outputs

    def _checked(self, feeds: Mapping[str, Any]) -> Feeds:
        inputs, stored = self._model.inputs, self._model.body.constants
        if not isinstance(feeds, Mapping):
            raise InvalidArgument(
                f"feeds is {shown(feeds)}: it must be a dict of arrays by name. The model's inputs "
                f"are {[each.name for each in self.get_inputs()]}."
            )
        for name in feeds:
            if name not in inputs:
                raise unknown_name("a key of feeds", name, inputs)
        needed = {
            name: each for name, each in inputs.items() if name in feeds or name not in stored
        }
        missing = [name for name, it in needed.items() if name not in feeds and not it._is_optional]
        if missing:
            raise InvalidArgument(
                f"feeds lacks {', '.join(map(repr, missing))}: every input of the model needs an "
                "array. get_inputs() gives their shapes and types."
            )
        return {name: each._checked(feeds.get(name)) for name, each in needed.items()}

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise Unsupported("A Session cannot be pickled or copied. Make another from its model.")

    def __repr__(self) -> str:
        return f"<Session from {[it.name for it in self.get_inputs()]} to {list(self._outputs)}>"
