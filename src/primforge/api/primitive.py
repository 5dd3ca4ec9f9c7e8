"""What all the classes share: descriptions resolved and constants packed once, then many calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primforge.api import scratchpads
from primforge.api.creation import Definition, define, implementation_of
from primforge.api.dispatch import Record, name_the_operation
from primforge.api.engines import Engine
from primforge.api.interchange import needs_copy
from primforge.api.memory import Memory, pinned_view
from primforge.api.operations import BACKWARD, OPERATIONS, RNN
from primforge.api.placement import choose_device, home_of
from primforge.api.request import Request, by_field, parse
from primforge.api.stored_requests import stored_request
from primforge.api.tensor import wrap
from primforge.core import checks
from primforge.core.description import Desc
from primforge.core.errors import Error, InvalidArgument, Unsupported, unpickling
from primforge.core.foreign import is_text, plain_list, plain_text
from primforge.ir.launch import Launch
from primforge.ops.operation import Operation

_PICKLE_VERSION = 1


class Primitive:
    """A `Desc` among the arguments is a tensor given at run time, and an array is a constant.

    Primitives are immutable, safe to share between threads, and can be pickled.
    """

    __slots__ = (
        "__weakref__",
        "_definition",
        "_elsewhere",
        "_engine",
        "_outs",
        "_positional",
        "_scratchpad",
        "_stream",
    )

    _definition: Definition
    _engine: object
    """None if it was left open: the primitive then runs wherever a call's tensors are."""
    _stream: object
    _scratchpad: object
    _elsewhere: dict[object, Definition]
    """The definitions for other devices, each made by the first call there."""
    _outs: dict[str, Any]
    _positional: list[str]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("primforge."):
            cls.__module__ = "primforge"  # A pickle must name only what is public.

    def __init__(
        self,
        operation: Operation,
        parameters: tuple[Any, ...],
        tensors: dict[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        try:
            request, outs = parse(operation, parameters, tensors, options)
            self._create(request, tensors, outs, options.get("engine"), options.get("stream"))
            scratchpad = scratchpads.memory_given(options.get("scratchpad"))
            object.__setattr__(self, "_scratchpad", scratchpad)
        except Error as error:
            name_the_operation(error, operation)

    def _create(
        self,
        request: Request,
        tensors: Mapping[str, Any],
        outs: Mapping[str, Any],
        engine: object = None,
        stream: object = None,
    ) -> None:
        engine = plain_text(engine) if is_text(engine) else engine
        device = choose_device(engine, stream, [*tensors.values(), *outs.values()])
        definition, operation = define(request, tensors, outs, device), request.operation
        object.__setattr__(
            self, "_engine", definition.backend.name if engine is None and device else engine
        )
        object.__setattr__(self, "_stream", stream)
        object.__setattr__(self, "_scratchpad", None)
        object.__setattr__(self, "_elsewhere", {})
        signature = [*operation.main_names(tensors), *operation.inputs]
        named = (*operation.keyword_only, "_scale", "_zero_point", "_condition")
        positional = [name for name in dict.fromkeys(signature) if name not in named]
        positional += [
            name for name in tensors if name.startswith("post") and not name.endswith(named)
        ]
        object.__setattr__(self, "_definition", definition)
        object.__setattr__(
            self, "_positional", [name for name in positional if name in definition.names]
        )
        arrays = {field: out for field, out in outs.items() if not isinstance(out, Desc)}
        object.__setattr__(self, "_outs", arrays)

    def __setattr__(self, name: str, value: object) -> None:
        if type(self).__module__ == "primforge" or name == "implementation":
            raise AttributeError("a primitive is immutable: make another")
        object.__setattr__(self, name, value)

    def _values(
        self, tensors: tuple[Any, ...], named: dict[str, Any], names: list[str]
    ) -> list[Any]:
        """The run-time tensors, in the order of `names`."""
        positional = self._positional
        if self._definition.request.operation.takes_list:
            tensors, named = self._spread_lists(tensors, named)
        elif not named and len(tensors) == len(names) and positional == names:
            return list(tensors)
        given = dict(zip(positional, tensors, strict=False))
        problems = [f"{name} is given twice" for name in named if name in given]
        given.update(named)
        problems += [f"{name} is not one of them" for name in given if name not in names]
        problems += [f"{name} is missing" for name in names if name not in given]
        if len(tensors) > len(positional):
            problems.insert(0, f"{len(tensors)} are given by position")
        if problems:
            by_name = [f"{name}=" for name in names if name not in positional]
            raise InvalidArgument(
                f"the run-time arguments are ({', '.join(positional + by_name)}), and "
                f"{problems[0]}. Only what was a Desc at creation is passed to a call."
            )
        return [given[name] for name in names]

    def _spread_lists(
        self, tensors: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The sources, or their scales, may come as one list, as they do at creation."""
        names, named = self._definition.names, dict(named)
        sources = self._definition.request.operation.main_names(names)
        if "srcs" in named:
            tensors = (named.pop("srcs"), *tensors)
        first = plain_list(tensors[0]) if tensors and sources else None
        if (
            first is not None
            and len(first) == len(sources)
            and not any(isinstance(each, int | float) for each in first)
        ):
            tensors = (*first, *tensors[1:])
        for kind in ("_scale", "_zero_point"):
            wanted = [name for name in names if name.startswith("src") and name.endswith(kind)]
            if f"src{kind}" in named and wanted:
                value = named.pop(f"src{kind}")
                if (values := plain_list(value)) is None:
                    values = [value] * len(wanted)
                surplus = any(each is not None for each in values[len(wanted) :])
                if surplus or named.keys() & wanted[: len(values)]:
                    raise InvalidArgument(
                        f"src{kind} has {len(values)} entries, for {', '.join(wanted)}: each of "
                        "those must be given once. Pass one list, or each by its name."
                    )
                named.update(zip(wanted, values, strict=False))
        return tensors, named

    def _take_scratchpad(self, named: dict[str, Any]) -> object:
        given = scratchpads.memory_given(named.pop("scratchpad", None))
        return self._scratchpad if given is None else given

    def _definition_for(
        self, values: list[Any], outs: dict[str, Any], stream: object
    ) -> Definition:
        home, everything = self._definition, [*values, *outs.values()]
        device = choose_device(self._engine, stream, everything)
        if device is home.backend.device:
            return home
        if stream is None and self._engine is not None and not any(map(home_of, everything)):
            return home  # Its engine's name alone would lead to another context.
        if device not in self._elsewhere:
            other = define(home.request, self._tensors(), {}, device)
            other.library = home.library
            self._elsewhere[device] = other
        return self._elsewhere[device]

    def _tensors(self) -> dict[str, object]:
        """As at creation, with the constants on the host."""
        definition, tensors = self._definition, dict[str, object]()
        for name in definition.request.names:
            constant = definition.constants.get(name)
            if constant is not None and not isinstance(constant, Memory):
                from primforge.api.transfers import downloaded

                constant = downloaded(constant)
            tensors[name] = definition.given[name] if constant is None else wrap(constant)
        return tensors

    def __call__(self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Run. Types and fixed sizes must be as described; strides may differ."""
        try:
            scratchpad = self._take_scratchpad(named) if named else self._scratchpad
            values, outs = (
                self._values(tensors, named, self._definition.names),
                self._outs if out is None else by_field(out),
            )
            stream = self._stream if stream is None else stream
            return self._definition_for(values, outs, stream).run(values, outs, stream, scratchpad)
        except Error as error:
            name_the_operation(error, self._definition.request.operation)

    def bind(
        self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Callable[[], Any]:
        """Check the arguments once. The callable reads their current values into one result."""
        definition, stream = self._definition, self._stream if stream is None else stream
        try:
            scratchpad = self._take_scratchpad(named)
            values, outs = (
                self._values(tensors, named, self._definition.names),
                self._outs if out is None else by_field(out),
            )
            # Views of our own, so that nothing done to the caller's array objects moves the memory.
            values = [pinned_view(each) if type(each) is np.ndarray else each for each in values]
            definition = self._definition_for(values, outs, stream)
            if definition.backend.device is not None:
                from primforge.api import device_calls

                return device_calls.bind(definition, values, outs, stream, scratchpad)
            if scratchpad is None:
                arguments = definition.arguments(values, outs)
            else:
                arguments = scratchpads.on_the_host(definition, values, outs, scratchpad)
        except Error as error:
            name_the_operation(error, definition.request.operation)
        if any(map(needs_copy, [*values, *outs.values()])):
            result = arguments[1]
            outs = by_field(vars(result) if isinstance(result, Record) else result)
            return functools.partial(definition.run, values, outs, None, scratchpad)
        arrays = map(pinned_view, arguments[2:])
        return functools.partial(definition.launch, *arguments[:2], *arrays)

    def _descs(self) -> dict[str, Desc]:
        """As the user knows the tensors."""
        return self._definition.descs

    def desc(self, name: str) -> Desc:
        """The description chosen for an argument or a result. It is never "any"."""
        descs = self._descs()
        public = {each.removeprefix("dst."): desc for each, desc in reversed(descs.items())}
        name = checks.choice(name, "desc: name", [*public, "scratchpad"])
        if name == "scratchpad":
            return Desc((self._definition.promised_scratchpad(),), "u8")
        return public[name]

    @property
    def implementation(self) -> str:
        """The engine, the instruction set and the kernel that does most of the work."""
        return f"{self._definition.backend.name}:{implementation_of(self._definition.schedule())}"

    def explain(self) -> str:
        """The plan: each stage, the schedules passed over and why, and the kernel that runs."""
        definition = self._definition
        lines = [f"{definition.request.operation.name} on {definition.backend.name}"]
        for name, desc in self._descs().items():
            note = ", constant" if name in definition.constants else ""
            if None in desc.shape and name in definition.examples:
                note = f", shown here for {definition.examples[name].layout.shape}"
            lines.append(f"  {name}: {desc!r}{note}")
        for entry in definition.schedule().account:
            if isinstance(entry, Launch):
                tasks = (
                    f"{entry.tasks} task{'s' * (entry.tasks != 1)}{' on one thread' * entry.serial}"
                )
                entry = f"  runs {entry.implementation}: {entry.detail}; {tasks}"
            lines.append(entry)
        return "\n".join(lines)

    def source(self, language: str = "llvm") -> str:
        """The generated code of each kernel, as "llvm" text or as the processor's "assembly"."""
        assembly = checks.choice(language, "source: language", ("llvm", "assembly")) == "assembly"
        kernels = {launch.recipe: launch for launch in self._definition.schedule().launches}
        source = self._definition.backend.source
        return "\n".join(source(launch, assembly=assembly) for launch in kernels.values())

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={desc!r}" for name, desc in self._descs().items())
        return f"<{type(self).__name__} {listed}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, descriptions and logical values: nothing of this machine or its code."""
        definition, request = self._definition, self._definition.request
        return {
            "version": _PICKLE_VERSION,
            "operation": request.operation.name,
            "parameters": request.parameters,
            "tensors": self._tensors(),
            "post_ops": tuple(map(tuple, request.post_ops)),
            "dtypes": {field: dtype.name for field, dtype in request.dtypes},
            "layouts": {field: given for field, given, _ in request.layouts},
            "save": request.save,
            "permissions": request.permissions,
            "scaling": request.scaling and tuple(request.scaling),
            "library": definition.library,
            "engine": None if self._engine is None else str(Engine(self._engine)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state)

    def _restore(self, state: dict[str, Any], operation: Operation | None = None) -> None:
        """Only a caller that has checked the indices may name an `operation` that trusts them."""
        with unpickling("primitive"):
            if state["version"] != _PICKLE_VERSION:
                raise Unsupported(
                    "This primitive was pickled by a later primforge. Upgrade to open it."
                )
            known = {**OPERATIONS, **BACKWARD, RNN.name: RNN}
            public = [key for key, each in known.items() if key == each.name]
            operation = operation or known[checks.choice(state["operation"], "it", public)]
            request, library = stored_request(operation, state), plain_text(state["library"])
            self._create(request, state["tensors"], {}, state.get("engine"))
        self._definition.library = library
