"""`Matmul` and `InnerProduct` with a sparse side: a front for a primitive on checked indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from primforge.api.dispatch import name_the_operation
from primforge.api.engines import Engine
from primforge.api.memory import Array
from primforge.api.primitive import Primitive
from primforge.api.request import Step
from primforge.api.sparse_interchange import Matrix, is_sparse, matrix_of
from primforge.api.sparse_product import (
    checked_rows,
    dense_first,
    index_tensors,
    on_engine,
    running_engine,
    sparse_operation,
    sparse_side,
)
from primforge.api.tensor import asarray
from primforge.core import checks
from primforge.core.description import Desc
from primforge.core.errors import Error, InvalidArgument, Unsupported, unpickling
from primforge.core.foreign import plain_list
from primforge.core.sparse_description import SparseDesc
from primforge.ops.sparse_matmul import INDEX_RANKS, SparseOperation

_PICKLE_VERSION = 1
_INTERNAL = SparseOperation.internal


class Front(NamedTuple):
    """All that a sparse primitive holds."""

    operation: SparseOperation
    side: str
    desc: SparseDesc
    positional: tuple[str, ...]
    """The run-time arguments that may come by position."""
    engine: object
    """As it was given: a name leaves the context to a call's tensors."""
    """The one that was named at creation, if any."""
    pointers: Array | None
    """Of a constant matrix, in the order in which `inner` holds its entries."""
    inner: Primitive


def _positional(tensors: Mapping[str, Any], post_ops: Any) -> tuple[str, ...]:
    everything = dict(tensors)
    for number, step in enumerate(plain_list(post_ops) or ()):
        assert isinstance(step, Step)
        for suffix, tensor in step._tensors.items():
            if not suffix.endswith(("_scale", "_zero_point", "_condition")):
                everything[f"post{number}{suffix}"] = tensor
    return tuple(name for name, value in everything.items() if isinstance(value, Desc))


def make_front(name: str, tensors: dict[str, Any], options: Mapping[str, Any]) -> Front:
    operation, pointers = sparse_operation(name), None
    inner: dict[str, Any]
    try:
        side = sparse_side(tensors)
        engine = options.get("engine")
        if isinstance(desc := tensors[side], SparseDesc):
            inner = {side: desc.buffers[0], "extent": Desc((*desc.shape, 0), "u8")}
            inner |= {each: Desc((None,) * rank, "s32") for each, rank in INDEX_RANKS.items()}
        else:
            matrix = matrix_of(tensors[side], side)
            rows, desc = checked_rows(operation, side, matrix), matrix.describe()
            inner, pointers = {side: matrix.values}, rows.pointers
            home = running_engine(engine, options.get("stream"), {**tensors, **inner}.values())
            if rows.order is not None:  # These values never change, so they are put in order now.
                inner = {side: asarray(matrix.values).numpy()[rows.order]}
                inner = dict(on_engine(inner, home))
            inner |= on_engine(index_tensors(rows._replace(order=None), matrix.shape), home)
    except Error as error:
        name_the_operation(error, operation)
    primitive = Primitive(operation, (side,), dense_first(tensors, side) | inner, options)
    positional = _positional(tensors, options.get("post_ops"))
    return Front(operation, side, desc, positional, engine, pointers, primitive)


def _check_matches(side: str, matrix: Matrix, wanted: SparseDesc) -> None:
    given = matrix.describe()
    sizes = zip((*wanted.shape, wanted.nnz), (*given.shape, given.nnz), strict=True)
    if any(fixed not in (None, size) for fixed, size in sizes):
        way_out = "Describe a size or an nnz that varies as None."
    elif any(getattr(given, each) != getattr(wanted, each) for each in _MUST_MATCH):
        way_out = "Convert it, or make another primitive with Desc.of(matrix)."
    else:
        return
    raise InvalidArgument(
        f"{side} is {given!r}, and the primitive was made for {wanted!r}. {way_out}"
    )


_MUST_MATCH = ("encoding", "dtype", "index_dtype")


class SparsePrimitive(Primitive):
    """It comes before the public class among the bases, and hands all the work to another."""

    _front: Front
    _public: ClassVar[type]

    def _named(
        self, tensors: tuple[Any, ...], named: dict[str, Any], stream: Any, *, binding: bool
    ) -> dict[str, Any]:
        """The arguments of the inner primitive."""
        operation, side, desc, positional, engine, pointers, _ = self._front
        given = dict(zip(positional, tensors, strict=False))
        problems = [f"{len(tensors)} are given by position"] * (len(tensors) > len(positional))
        problems += [f"{name} is given twice" for name in named if name in given]
        # Whoever could name these could pass indices that nobody has checked.
        problems += [f"{name} is not one of them" for name in named if name in _INTERNAL]
        given |= named
        problems += [f"{name} is missing" for name in positional if name not in given]
        try:
            if problems:
                raise InvalidArgument(
                    f"the run-time arguments are ({', '.join(positional)}), and {problems[0]}. "
                    "Only what was a Desc at creation is passed to a call."
                )
            if pointers is not None:
                return given
            if not is_sparse(given[side]):
                raise InvalidArgument(
                    f"{side} is a {type(given[side]).__name__}, and the primitive was made for "
                    f"{desc!r}. Pass a sparse matrix, or make another primitive."
                )
            matrix = matrix_of(given[side], side)
            _check_matches(side, matrix, desc)
            if binding and not matrix.shares_values:
                raise InvalidArgument(
                    f"{side} does not keep its values in one array, so a bound call could not see "
                    "them change. Convert it to COO first."
                )
            given[side] = matrix.values
            indices = index_tensors(checked_rows(operation, side, matrix), matrix.shape)
            return given | dict(on_engine(indices, running_engine(engine, stream, given.values())))
        except Error as error:
            name_the_operation(error, operation)

    def __call__(self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Check the indices, and run."""
        named = self._named(tensors, named, stream, binding=False)
        return self._front.inner(out=out, stream=stream, **named)

    def bind(
        self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Callable[[], Any]:
        """Check, sort and copy the indices once. The callable reads the current values."""
        named = self._named(tensors, named, stream, binding=True)
        return self._front.inner.bind(out=out, stream=stream, **named)

    def _descs(self) -> dict[str, Desc]:
        front = self._front
        descs = {**front.inner._definition.descs, front.side: front.desc}
        names = dict.fromkeys(["src", "weights", *descs])
        return {name: descs[name] for name in names if name not in _INTERNAL}

    def desc(self, name: str) -> Desc:
        descs = {each.removeprefix("dst."): desc for each, desc in self._descs().items()}
        descs["scratchpad"] = self._front.inner.desc("scratchpad")
        return descs[checks.choice(name, "desc: name", descs)]

    @property
    def implementation(self) -> str:
        return self._front.inner.implementation

    def explain(self) -> str:
        front, lines = self._front, []
        for line in front.inner.explain().splitlines():
            if line.startswith(f"  {front.side}: "):
                note = "shown here for short rows" if front.pointers is None else "constant"
                lines.append(f"  {front.side}: {front.desc!r}, {note}")
            elif line.partition(":")[0].strip() not in _INTERNAL:
                lines.append(line)
        return "\n".join(lines)

    def source(self, *language: Any, **named: Any) -> str:
        return self._front.inner.source(*language, **named)

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={desc!r}" for name, desc in self._descs().items())
        return f"<{type(self).__name__} {listed}>"

    def __reduce__(self) -> tuple[object, ...]:
        """As the public class. Segments are left out, since how rows are cut may change."""
        front = self._front
        inner = front.inner.__getstate__()
        kept = {name: each for name, each in inner["tensors"].items() if name not in _INTERNAL}
        constant = None if front.pointers is None else (inner["tensors"]["indices"], front.pointers)
        engine = None if front.engine is None else str(Engine(front.engine))
        sparse = _PICKLE_VERSION, front.side, front.desc, front.positional, engine, constant
        state = {**inner, "tensors": kept, "sparse": sparse}
        return object.__new__, (self._public,), state


@unpickling("primitive")
def restore_front(state: dict[str, Any]) -> Front:
    """A constant's indices are checked again: the pickle may have been damaged."""
    if state["sparse"][0] != _PICKLE_VERSION:
        raise Unsupported("This primitive was pickled by a later primforge. Upgrade to open it.")
    _, side, desc, positional, engine, constant = state["sparse"]
    # The indices are checked for one side, and the kernel must take them for the same.
    side = checks.choice(side, "its sparse side", ("src", "weights"))
    if not issubclass(type(desc), SparseDesc) or state["parameters"] != (side,):
        raise ValueError("it does not describe one sparse side")
    if type(positional) is not tuple or not set(positional) <= state["tensors"].keys():
        raise ValueError("its run-time arguments are not among its tensors")
    operation, tensors, pointers = (
        sparse_operation(state["operation"]),
        dict(state["tensors"]),
        None,
    )
    values = tensors[side]
    if len(Desc.of(values).shape) != 1 or not (
        isinstance(values, Desc) == (side in positional) == (constant is None)
    ):
        raise ValueError("its values do not go with its indices")
    if constant is None:
        tensors["extent"] = Desc((*desc.shape, 0), "u8")
        tensors |= {each: Desc((None,) * rank, "s32") for each, rank in INDEX_RANKS.items()}
    else:
        words = constant[0].numpy().copy()
        indices = words.view(f"i{4 * words.shape[1]}")[:, 0]
        shape = desc.shape[::-1] if operation.axes(side, 2).sparse_rows else desc.shape
        rows = Matrix("csr", shape, tensors[side], indices, constant[1]).checked(side)
        tensors |= on_engine(index_tensors(rows, desc.shape), tensors[side].engine)
        pointers = rows.pointers
    inner = Primitive.__new__(Primitive)
    inner._restore({**state, "tensors": tensors}, operation)
    named = None if engine is None else str(Engine(engine))
    return Front(operation, side, desc, positional, named, pointers, inner)
