"""From a function's or a class's arguments to a `Request` and the tensors that go with it."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from primforge.core import checks
from primforge.core.description import Desc, arrangement_of
from primforge.core.dtypes import DType, parse_dtype
from primforge.core.errors import InvalidArgument, Unsupported, unknown_name
from primforge.maths.post_ops import PostOp
from primforge.ops.operation import Operation

MAX_POST_OPS = 64
_PICKLE_VERSION = 1

# They permit less precision. Computing in full precision is always within what they ask.
_PERMISSIONS = {
    "fpmath": ("strict", "tf32", "bf16", "f16", "any"),
    "accumulation": ("strict", "relaxed", "any", "f32", "s32", "f16"),
}
_NOT_YET = ("rounding", "dropout", "scratchpad")


class Options(TypedDict, total=False):
    """The keywords that every function and class takes."""

    dtype: object
    layout: str | Desc | Mapping[str, str | Desc] | None
    out: object
    post_ops: Sequence[Step] | None
    src_scale: object
    src_zero_point: object
    src1_scale: object
    src1_zero_point: object
    weights_scale: object
    weights_zero_point: object
    dst_scale: object
    dst_zero_point: object
    engine: object
    stream: object
    fpmath: str | None
    accumulation: str | None


class Step:
    """A post-op with its tensors, as `pf.post` makes it."""

    __module__ = "primforge.post"
    __slots__ = ("_post_op", "_tensors")

    def __init__(self, kind: Any, parameters: tuple[Any, ...], tensors: dict[str, object]) -> None:
        self._tensors = {suffix: each for suffix, each in tensors.items() if each is not None}
        self._post_op = PostOp(kind, parameters, tuple(self._tensors))

    def __repr__(self) -> str:
        kind, parameters, _ = self._post_op
        return (
            f"<pf.post.{kind} {parameters[0]}>"
            if kind in ("eltwise", "binary")
            else f"<pf.post.{kind}>"
        )

    def __getstate__(self) -> tuple[object, ...]:
        return _PICKLE_VERSION, self._post_op.kind, self._post_op.parameters, self._tensors

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_VERSION:
            raise Unsupported("This post-op was pickled by a later primforge. Upgrade to open it.")
        Step.__init__(self, *state[1:])


class Request(NamedTuple):
    """All that a call says besides its tensors' sizes and contents. It is a cache key."""

    operation: Operation
    parameters: tuple[Any, ...]
    names: tuple[str, ...]
    """Of the input tensors."""
    post_ops: tuple[PostOp, ...] = ()
    dtypes: tuple[tuple[str, DType], ...] = ()
    """By the result's field."""
    layouts: tuple[tuple[str, str | Desc, object], ...] = ()
    """By the result's field. Equal descriptions may differ in arrangement, so that comes too."""


def by_field(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"dst": given}
    return {field: value for field, value in given.items() if value is not None}


def present(tensors: dict[str, Any], **optional: Any) -> dict[str, Any]:
    for name, value in optional.items():
        if value is not None:
            tensors[name] = value
    return tensors


def listed_sources(srcs: Any) -> dict[str, Any]:
    if not isinstance(srcs, list | tuple) or not srcs:
        raise InvalidArgument(
            f"srcs is {reprlib.repr(srcs)}: it must be a list of one or more tensors, as in [x, y]."
        )
    return {f"src{number}": source for number, source in enumerate(srcs)}


def _layout(field: str, given: object) -> tuple[str, str | Desc, object]:
    if not isinstance(given, str | Desc):
        raise InvalidArgument(
            f"layout is {reprlib.repr(given)}: it must be a tag such as 'nhwc', 'any', or a Desc. "
            "For strides, pass Desc(shape, dtype, strides=...)."
        )
    if isinstance(given, Desc):
        return field, given, arrangement_of(given)
    return field, str.__str__(given), None  # A subclass of str would be named in a pickle.


def _post_ops(given: Any, tensors: dict[str, Any]) -> tuple[PostOp, ...]:
    if not isinstance(given, list | tuple) or not all(type(step) is Step for step in given):
        raise InvalidArgument(
            f"post_ops is {reprlib.repr(given)}: it must be a list of steps from pf.post, "
            "as in [pf.post.eltwise('relu')]."
        )
    if len(given) > MAX_POST_OPS:
        raise InvalidArgument(
            f"post_ops has {len(given)} steps: the limit is {MAX_POST_OPS}. Use a second call."
        )
    for number, step in enumerate(given):
        for suffix, tensor in step._tensors.items():
            tensors[f"post{number}{suffix}"] = tensor
    return tuple([step._post_op for step in given])


def _quantization(operation: Operation, keyword: str, value: Any, tensors: dict[str, Any]) -> bool:
    """Add a scale or zero point to the tensors, if that is what `keyword` is."""
    owner, _, kind = keyword.partition("_")
    if kind not in ("scale", "zero_point"):
        return False
    sources = operation.main_names(tensors)
    if owner == "src" and operation.takes_list:
        values = value if isinstance(value, list | tuple) else [value] * len(sources)
        if len(values) != len(sources):
            raise InvalidArgument(
                f"{keyword} has {len(values)} entries and srcs has {len(sources)}: give one for "
                "each source, or one array for all."
            )
        pairs = zip(sources, values, strict=True)
        tensors.update({f"{name}_{kind}": each for name, each in pairs if each is not None})
    elif owner != "dst" and owner not in sources:
        return False
    elif value is not None:
        tensors[keyword] = value
    return True


def _unknown_keyword(operation: Operation, keyword: str) -> InvalidArgument:
    quantized = [
        f"{name}_{kind}" for name in (*operation.main, "dst") for kind in ("scale", "zero_point")
    ]
    known = ["dtype", "layout", "out", "post_ops", *quantized, "engine", "stream", *_PERMISSIONS]
    return unknown_name("a keyword", keyword, known)


def parse(
    operation: Operation,
    given: tuple[Any, ...],
    tensors: dict[str, Any],
    options: Mapping[str, Any],
) -> tuple[Request, dict[str, Any]]:
    """The request and `out` by field. Scales and post-op operands are added to `tensors`."""
    outs: dict[str, Any] = {}
    post_ops: tuple[PostOp, ...] = ()
    dtypes: tuple[tuple[str, DType], ...] = ()
    layouts: tuple[tuple[str, str | Desc, object], ...] = ()
    for keyword, value in options.items():
        if keyword == "out":
            outs = by_field(value)
        elif keyword == "post_ops":
            post_ops = () if value is None else _post_ops(value, tensors)
        elif keyword == "dtype":
            dtypes = tuple([(field, parse_dtype(each)) for field, each in by_field(value).items()])
        elif keyword == "layout":
            layouts = tuple([_layout(*pair) for pair in by_field(value).items()])
        elif keyword in ("engine", "stream"):
            continue  # They say where a request runs, and are no part of it.
        elif keyword in _PERMISSIONS:
            checks.choice("strict" if value is None else value, keyword, _PERMISSIONS[keyword])
        elif keyword in _NOT_YET:
            if value is not None:
                raise Unsupported(f"{keyword} is given, and this version has none. Leave it out.")
        elif not _quantization(operation, keyword, value, tensors):
            raise _unknown_keyword(operation, keyword)
    parameters = operation.parameters(*given)
    return Request(operation, parameters, tuple(tensors), post_ops, dtypes, layouts), outs
