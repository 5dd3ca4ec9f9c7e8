"""From a function's or a class's arguments to a `Request` and the tensors that go with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from primforge.api.quantizing import Dynamic
from primforge.api.randomness import Dropout, Stochastic, random_tensors
from primforge.api.stored_steps import stored_post_op
from primforge.core import checks
from primforge.core.description import Desc, arrangement_of
from primforge.core.dtypes import DType, parse_dtype
from primforge.core.errors import InvalidArgument, Unsupported, unknown_name, unpickling
from primforge.core.foreign import plain_list, plain_text, reason, shown
from primforge.maths.post_ops import PostOp
from primforge.ops.dynamic_scales import Scaling, scaling_of
from primforge.ops.operation import Operation

MAX_POST_OPS = 64
MAX_SOURCES = 1 << 16
_PICKLE_VERSION = 1

# They permit less precision. Computing in full precision is always within what they ask.
_PERMISSIONS = {
    "fpmath": ("strict", "tf32", "bf16", "f16", "any"),
    "accumulation": ("strict", "relaxed", "any", "f32", "s32", "f16"),
}


class _Common(TypedDict, total=False):
    """The keywords that every function and class takes, but for those that some name."""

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
    dropout: Dropout | None
    rounding: Stochastic | None
    scratchpad: object


class OptionsButSave(_Common, total=False):
    dtype: object


class OptionsButDtype(_Common, total=False):
    save: bool


class Options(OptionsButSave, OptionsButDtype):
    pass


class Step:
    """A post-op with its tensors, as `pf.post` makes it."""

    __module__ = "primforge.post"
    __slots__ = ("_post_op", "_tensors")

    def __init__(self, kind: Any, parameters: tuple[Any, ...], tensors: dict[str, object]) -> None:
        try:
            self._tensors = {key: each for key, each in dict.items(tensors) if each is not None}
            self._post_op = stored_post_op(kind, parameters, tuple(self._tensors))
        except Exception as error:
            raise InvalidArgument(
                f"kind, parameters and tensors are not those of a post-op ({reason(error)}). "
                "Make one with a function of pf.post, as in pf.post.eltwise('relu')."
            ) from error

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
        with unpickling("post-op"):
            if state[0] != _PICKLE_VERSION:
                raise Unsupported(
                    "This post-op was pickled by a later primforge. Upgrade to open it."
                )
            _, kind, parameters, tensors = state
            Step.__init__(self, kind, parameters, tensors)


def step_of(kind: Any, parameters: tuple[Any, ...], tensors: dict[str, object]) -> Step:
    """A step whose parts have been checked. Calls make these anew, so nothing is checked twice."""
    step = object.__new__(Step)
    step._tensors = {suffix: each for suffix, each in tensors.items() if each is not None}
    step._post_op = PostOp(kind, parameters, tuple(step._tensors))
    return step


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
    save: bool = False
    """The results come as a record, with what a backward pass can use."""
    permissions: tuple[tuple[str, str], ...] = ()
    """`fpmath` and `accumulation`, unless they are "strict"."""
    scaling: Scaling | None = None
    """How the call computes its result's scales, if it does."""


def by_field(given: Any, argument: str = "out") -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"dst": given}
    try:
        return {plain_text(field): value for field, value in given.items() if value is not None}
    except Exception:
        raise InvalidArgument(
            f"{argument} is {shown(given)}: its keys must be the names of results, as in "
            "{'dst': ...}."
        ) from None


def present(tensors: dict[str, Any], **optional: Any) -> dict[str, Any]:
    for name, value in optional.items():
        if value is not None:
            tensors[name] = value
    return tensors


def listed_sources(srcs: Any) -> dict[str, Any]:
    sources = plain_list(srcs)
    if not sources:
        raise InvalidArgument(
            f"srcs is {shown(srcs)}: it must be a list of one or more tensors, as in [x, y]."
        )
    if len(sources) > MAX_SOURCES:
        raise InvalidArgument(
            f"srcs has {len(sources):,} tensors: the limit is {MAX_SOURCES:,}. Use several calls."
        )
    return {f"src{number}": source for number, source in enumerate(sources)}


def layout_entry(field: str, given: object) -> tuple[str, str | Desc, object]:
    if not issubclass(type(given), (str, Desc)):
        raise InvalidArgument(
            f"layout is {shown(given)}: it must be a tag such as 'nhwc', 'any', or a Desc. "
            "For strides, pass Desc(shape, dtype, strides=...)."
        )
    if isinstance(given, Desc):
        return field, given, arrangement_of(given)
    return field, plain_text(given), None


def _post_ops(given: Any, tensors: dict[str, Any]) -> tuple[PostOp, ...]:
    steps = plain_list(given)
    if steps is None or not all(type(step) is Step for step in steps):
        raise InvalidArgument(
            f"post_ops is {shown(given)}: it must be a list of steps from pf.post, "
            "as in [pf.post.eltwise('relu')]."
        )
    if len(steps) > MAX_POST_OPS:
        raise InvalidArgument(
            f"post_ops has {len(steps)} steps: the limit is {MAX_POST_OPS}. Use a second call."
        )
    for number, step in enumerate(steps):
        for suffix, tensor in step._tensors.items():
            tensors[f"post{number}{suffix}"] = tensor
    return tuple([step._post_op for step in steps])


def _quantization(operation: Operation, keyword: str, value: Any, tensors: dict[str, Any]) -> bool:
    """Add a scale or zero point to the tensors, if that is what `keyword` is."""
    owner, _, kind = keyword.partition("_")
    if kind not in ("scale", "zero_point"):
        return False
    sources = operation.main_names(tensors)
    if owner == "src" and operation.takes_list:
        if (values := plain_list(value)) is None:
            values = [value] * len(sources)
        if len(values) != len(sources):
            raise InvalidArgument(
                f"{keyword} has {len(values)} entries and srcs has {len(sources)}: give one for "
                "each source, or one array for all."
            )
        pairs = zip(sources, values, strict=True)
        added = {f"{name}_{kind}": each for name, each in pairs if each is not None}
    elif owner != "dst" and owner not in sources:
        return False
    else:
        added = {} if value is None else {keyword: value}
    for name, each in added.items():
        if name in tensors:
            raise InvalidArgument(
                f"{name} is given twice, by name and in src_{kind}: a source has only one. "
                f"Pass one list as src_{kind}."
            )
        tensors[name] = each
    return True


def _scaling(keyword: str, given: Dynamic, options: Mapping[str, Any]) -> Scaling:
    if keyword != "dst_scale":
        raise InvalidArgument(
            f"{keyword} is a pf.Dynamic, which only dst_scale may be. To compute an input's "
            "scales, call pf.quantize on it first."
        )
    if options.get("dst_zero_point") is not None:
        raise InvalidArgument(
            "dst_zero_point is given and dst_scale is computed: the two belong together. Leave it "
            "out, and pass symmetric=False to have it computed too."
        )
    return scaling_of(given.group, given.symmetric, given.scale_dtype)


def _unknown_keyword(operation: Operation, keyword: str) -> InvalidArgument:
    quantized = [
        f"{name}_{kind}" for name in (*operation.main, "dst") for kind in ("scale", "zero_point")
    ]
    known = ["dtype", "layout", "out", "post_ops", *quantized, "engine", "stream", *_PERMISSIONS]
    known += ["dropout", "rounding", "save", "scratchpad"]
    return unknown_name("a keyword", keyword, known)


def permission(keyword: str, given: object) -> tuple[tuple[str, str], ...]:
    chosen = checks.choice("strict" if given is None else given, keyword, _PERMISSIONS[keyword])
    return () if chosen == "strict" else ((keyword, chosen),)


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
    permissions: tuple[tuple[str, str], ...] = ()
    save, scaling = False, None
    for keyword, value in options.items():
        if keyword == "out":
            outs = by_field(value)
        elif keyword == "post_ops":
            post_ops = () if value is None else _post_ops(value, tensors)
        elif keyword == "dtype":
            named = by_field(value, keyword)
            dtypes = tuple([(field, parse_dtype(each)) for field, each in named.items()])
        elif keyword == "layout":
            layouts = tuple([layout_entry(*pair) for pair in by_field(value, keyword).items()])
        elif keyword in ("engine", "stream", "scratchpad"):
            continue  # They say where a request runs, and are no part of it.
        elif keyword in _PERMISSIONS:
            permissions += permission(keyword, value)
        elif keyword in ("dropout", "rounding"):
            tensors.update(random_tensors(keyword, value))
        elif keyword == "save":
            save = checks.flag(value, keyword)
        elif type(value) is Dynamic:
            scaling = _scaling(keyword, value, options)
        elif not _quantization(operation, keyword, value, tensors):
            raise _unknown_keyword(operation, keyword)
    parameters = operation.parameters(*given)
    attributes = post_ops, dtypes, layouts, save or operation.saves(parameters), permissions
    return Request(operation, parameters, tuple(tensors), *attributes, scaling), outs
