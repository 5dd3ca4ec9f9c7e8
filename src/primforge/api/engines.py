"""Devices and their in-order queues."""

from __future__ import annotations

import re

from primforge.core.errors import EngineUnavailable, InvalidArgument, unknown_name

_NAME = "cpu(:0)?|(cuda|opencl)(:[0-9]+)?"


class Engine:
    """A device that runs primitives. Its name is accepted wherever an engine is."""

    __module__ = "primforge"
    __slots__ = ("_name",)

    def __init__(self, name: str | Engine = "cpu") -> None:
        self._name = _available_name(name)

    def __eq__(self, other: object) -> bool:
        return self._name == other._name if isinstance(other, Engine) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Engine({self._name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Engine, (self._name,)


class Stream:
    """An in-order queue of work on an engine. On the CPU a call ends before it returns."""

    __module__ = "primforge"
    __slots__ = ("_engine",)

    def __init__(self, engine: str | Engine, handle: object = None) -> None:
        self._engine = parse_engine(engine)
        if handle is not None:
            raise InvalidArgument(
                f"handle is {handle!r}: the CPU engine has no queue to adopt. Leave it out."
            )

    @property
    def handle(self) -> object:
        """The native queue; None on the CPU."""
        return None

    def wait(self) -> None:
        """Return once everything submitted so far has finished."""

    def __repr__(self) -> str:
        return f"Stream({str(self._engine)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Stream, (str(self._engine),)


def _available_name(given: object) -> str:
    if isinstance(given, Engine):
        return given._name
    if not isinstance(given, str) or not re.fullmatch(_NAME, given):
        raise unknown_name("engine", given, ("cpu", "cuda:0", "opencl:0"))
    if given not in ("cpu", "cpu:0"):
        raise EngineUnavailable(
            f"engine is {given!r}: this version of primforge has only the CPU engine. "
            "Use engine='cpu'."
        )
    return "cpu"


CPU = Engine("cpu")


def engines() -> list[Engine]:
    """The engines that work on this machine, the CPU first."""
    return [CPU]


def parse_engine(value: object) -> Engine:
    """The engine that an `engine=` argument names."""
    if value is None or (type(value) is str and value == "cpu"):
        return CPU
    return value if isinstance(value, Engine) else Engine(_available_name(value))


def check_stream(stream: object, engine: Engine) -> None:
    """Refuse a `stream=` argument that cannot order work on this engine."""
    if stream is not None and not (isinstance(stream, Stream) and stream._engine == engine):
        raise InvalidArgument(
            f"stream is {stream!r}: it must be a stream of the engine that runs the call. "
            f"Pass Stream({str(engine)!r}), or leave it out."
        )
