"""`Matmul` with a grouped or packed side: a primitive on the buffers, which takes the tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from primforge.api.dispatch import name_the_operation
from primforge.api.encoded_product import (
    SIDES,
    encoded_sides,
    ends_among,
    form_of,
    refuse_sparse,
    values_of,
)
from primforge.api.encoded_tensor import EncodedTensor
from primforge.api.grouped_tensor import Ends, check_all
from primforge.api.operations import OPERATIONS
from primforge.api.packed_tensor import PackedTensor, checked_contents
from primforge.api.primitive import Primitive
from primforge.api.tensor import asarray
from primforge.core.description import Desc
from primforge.core.encoded_descriptions import EncodedDesc, GroupedDesc, PackedDesc
from primforge.core.errors import Error, InvalidArgument, Unsupported, unpickling
from primforge.core.foreign import shown

_PICKLE_VERSION = 1
_MATMUL = OPERATIONS["matmul"]


class Encodings(NamedTuple):
    """What such a primitive holds beyond any other."""

    descs: Mapping[str, EncodedDesc]
    fixed_ends: Mapping[str, Ends]
    """A copy of those of a constant side, if there is one."""


def _fixed_ends(descs: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Ends]:
    if isinstance(tensors.get("ends", Desc((), "s32")), Desc):
        return {}
    name = next(name for name in descs if not isinstance(tensors[name], Desc))
    fixed = {name: Ends(asarray(np.array(tensors["ends"])), descs[name].shape[descs[name].axis])}
    check_all(fixed)
    return fixed


def create(primitive: Primitive, tensors: dict[str, Any], options: Mapping[str, Any]) -> Encodings:
    try:
        descs: dict[str, Any] = encoded_sides(tensors)
        refuse_sparse(tensors)
        operation, parameters = form_of(descs)
        if ends := ends_among(tensors, None):
            check_all(ends)
            name, first = next(iter(ends.items()))
            tensors["ends"] = first.checked(name).astype(np.int32)
        elif isinstance(desc := next(iter(descs.values())), GroupedDesc):
            tensors["ends"] = desc.buffers[1]
        for name, desc in descs.items():
            given = tensors[name]
            tensors[name] = (
                desc.buffers[0] if given is desc else values_of(name, given, is_constant=True)
            )
        encodings = Encodings(descs, _fixed_ends(descs, tensors))
    except Error as error:
        name_the_operation(error, _MATMUL)
    Primitive.__init__(primitive, operation, parameters, tensors, options)
    return encodings


@unpickling("primitive")
def restore(primitive: Primitive, state: dict[str, Any]) -> Encodings:
    if state["encoded"][0] != _PICKLE_VERSION:
        raise Unsupported("This primitive was pickled by a later primforge. Upgrade to open it.")
    _, descs = state["encoded"]
    if not descs or any(
        name not in SIDES or type(desc) not in (GroupedDesc, PackedDesc)
        for name, desc in descs.items()
    ):
        raise ValueError("it describes no grouped or packed side")
    operation, parameters = form_of(descs)
    if (state["operation"], state["parameters"]) != (operation.name, parameters):
        raise ValueError("its parameters do not go with its descriptions")
    primitive._restore(state, operation)
    weights = state["tensors"]["weights"]
    if isinstance(descs.get("weights"), PackedDesc) and not isinstance(weights, Desc):
        checked_contents(PackedTensor(descs["weights"], weights), "weights")
    return Encodings(dict(descs), _fixed_ends(descs, state["tensors"]))


def _check_matches(name: str, given: Any, wanted: Any) -> None:
    """The sizes and the type of a grouped tensor's values are checked as a dense one's are."""
    own: Any = given.desc if isinstance(given, EncodedTensor) else None
    if own is None or own.encoding != wanted.encoding:
        fits = False
    elif isinstance(wanted, GroupedDesc):
        fits = (own.groups, own.axis) == (wanted.groups, wanted.axis)
    else:
        fits = (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
        fits &= wanted.nnz in (None, own.nnz)
    if not fits:
        way_out = "Pass pf.reorder(weights, layout=desc)"
        if isinstance(wanted, GroupedDesc):
            way_out = "Pass pf.Tensor(desc, (values, ends))"
        raise InvalidArgument(
            f"{name} is {shown(own) if own else f'a {type(given).__name__}'}, and the primitive "
            f"was made for {wanted!r}. {way_out} with that description, or make another primitive."
        )


def _check_and_run(ends: Mapping[str, Ends], run: Callable[[], Any]) -> Any:
    try:
        check_all(ends)
    except Error as error:
        name_the_operation(error, _MATMUL)
    return run()


class EncodedPrimitive(Primitive):
    """It comes before the public class among the bases."""

    _encodings: Encodings
    _public: ClassVar[type]

    def _values(
        self, tensors: tuple[Any, ...], named: dict[str, Any], names: list[str]
    ) -> list[Any]:
        public = [name for name in names if name != "ends"]
        given = dict(zip(public, super()._values(tensors, named, public), strict=True))
        for name, desc in self._encodings.descs.items():
            if name in given:
                _check_matches(name, tensor := given[name], desc)
                given[name] = values_of(name, tensor)
                if isinstance(desc, GroupedDesc):
                    given["ends"] = tensor._ends.words
        return [given[name] for name in names]

    def _checked_ends(
        self, tensors: tuple[Any, ...], named: dict[str, Any], out: Any
    ) -> dict[str, Ends]:
        """Those that may change before another call."""
        if "ends" not in self._definition.request.names:
            return {}
        given = dict(zip(self._positional, tensors, strict=False)) | named
        try:
            if ends := ends_among(given, self._outs if out is None else out):
                check_all(ends := {**self._encodings.fixed_ends, **ends})
        except Error as error:
            name_the_operation(error, _MATMUL)
        return ends

    def __call__(self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Check the ends of any groups, and run."""
        self._checked_ends(tensors, named, out)
        return super().__call__(*tensors, out=out, stream=stream, **named)

    def bind(
        self, *tensors: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Callable[[], Any]:
        """The callable reads the current ends of any groups too, and checks them each time."""
        ends = self._checked_ends(tensors, named, out)
        run = super().bind(*tensors, out=out, stream=stream, **named)
        return functools.partial(_check_and_run, ends, run) if ends else run

    def _descs(self) -> dict[str, Desc]:
        descs = {**self._definition.descs, **self._encodings.descs}
        return {name: desc for name, desc in descs.items() if name != "ends"}

    def __reduce__(self) -> tuple[object, ...]:
        """As the public class."""
        encoded = _PICKLE_VERSION, dict(self._encodings.descs)
        return object.__new__, (self._public,), {**self.__getstate__(), "encoded": encoded}
