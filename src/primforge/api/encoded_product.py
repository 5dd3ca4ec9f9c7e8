"""matmul of grouped or packed tensors, as a call of an operation on their dense buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from primforge.api.dispatch import call, name_the_operation
from primforge.api.encoded_tensor import EncodedTensor
from primforge.api.grouped_tensor import Ends, GroupedTensor, check_all
from primforge.api.operations import OPERATIONS
from primforge.api.packed_tensor import PackedTensor, checked_contents
from primforge.api.request import by_field
from primforge.api.sparse_interchange import is_sparse
from primforge.core.encoded_descriptions import EncodedDesc, GroupedDesc, PackedDesc
from primforge.core.errors import Error, InvalidArgument, Unsupported
from primforge.ops.grouped_matmul import BY_DEPTH, BY_ROWS
from primforge.ops.operation import Operation

SIDES = ("src", "weights")
ENCODED = (EncodedTensor, EncodedDesc)


class Form(NamedTuple):
    """Which operation takes the buffers."""

    operation: Operation
    parameters: tuple[Any, ...]


def encoded_sides(tensors: Mapping[str, Any]) -> dict[str, EncodedDesc]:
    sides = {name: tensors[name] for name in SIDES if isinstance(tensors[name], ENCODED)}
    return {name: getattr(each, "desc", each) for name, each in sides.items()}


def form_of(descs: Mapping[str, EncodedDesc]) -> Form:
    src, weights = descs.get("src"), descs.get("weights")
    if isinstance(src, PackedDesc) or (isinstance(weights, PackedDesc) and src is not None):
        raise Unsupported(
            f"src is {src!r}: only weights may be packed, and only with a dense src. "
            "Unpack the tensor with pf.reorder(tensor)."
        )
    if isinstance(weights, PackedDesc):
        return Form(OPERATIONS["packed_matmul"], (weights.shape,))
    assert isinstance(src, GroupedDesc | None)
    assert isinstance(weights, GroupedDesc | None)
    if weights and (weights.axis != 0 or (src and (src.axis, src.groups) != (1, weights.groups))):
        raise InvalidArgument(
            f"weights is {weights!r}{f' and src is {src!r}' * (src is not None)}: grouped weights "
            "are grouped along the axis that is summed, 0, and a grouped src then along 1, in as "
            "many groups. For groups of rows, pass dense weights of (groups, K, N)."
        )
    return Form(OPERATIONS["grouped_matmul"], (BY_ROWS if src and src.axis == 0 else BY_DEPTH,))


def refuse_sparse(tensors: Mapping[str, Any]) -> None:
    for name in SIDES:
        if not isinstance(tensors[name], ENCODED) and is_sparse(tensors[name]):
            raise Unsupported(
                f"{name} is sparse, and the other side is grouped or packed: only one of the two "
                f"may be encoded. Make {name} dense."
            )


def ends_among(tensors: Mapping[str, Any], out: object) -> dict[str, Ends]:
    """Of the grouped sides, and of a grouped `out`, which must agree with them."""
    found = {name: tensors.get(name) for name in SIDES} | {"out": by_field(out).get("dst")}
    return {name: each._ends for name, each in found.items() if type(each) is GroupedTensor}


def values_of(name: str, tensor: EncodedTensor, is_constant: bool = False) -> object:
    if isinstance(tensor, PackedTensor) and (is_constant or not tensor._is_checked):
        checked_contents(tensor, name)
    return tensor._given if isinstance(tensor, GroupedTensor) else tensor.buffers[0]


def encoded_call(tensors: dict[str, Any], options: Mapping[str, Any]) -> Any:
    """The function `matmul`, one of whose sides is grouped or packed."""
    try:
        descs = encoded_sides(tensors)
        for name, desc in descs.items():
            if tensors[name] is desc:
                raise InvalidArgument(
                    f"{name} is {desc!r}, which has no values. Pass a Tensor; descriptions are "
                    "for the classes, such as Matmul."
                )
        refuse_sparse(tensors)
        operation, parameters = form_of(descs)
        if not isinstance(tensors["weights"], PackedTensor):
            check_all(ends := ends_among(tensors, options.get("out")))
            tensors["ends"] = next(iter(ends.values())).words
        tensors.update({name: values_of(name, tensors[name]) for name in descs})
    except Error as error:
        name_the_operation(error, OPERATIONS["matmul"])
    return call(operation, parameters, tensors, options)
