"""What every operation provides. An operation knows shapes, types and meaning, and no target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from primforge.core.dtypes import F32, S32, DType, packed
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Arrangement
from primforge.ir.stage import Packable, Plan
from primforge.ops.building import Context
from primforge.ops.sizes import Shape, agree, check_spreads


class Outline(NamedTuple):
    """As much of a tensor as is known before every size is."""

    shape: Shape
    dtype: DType
    arrangement: Arrangement


Outlines: TypeAlias = Mapping[str, Outline]
Result = TypeVar("Result")


DROPOUT = ("dropout_p", "dropout_seed", "dropout_offset")
RANDOM = (*DROPOUT, "rounding_seed")


def _check_random(name: str, tensor: Outline) -> None:
    if not all(agree(size, 1) for size in tensor.shape):
        raise InvalidArgument(f"{name} has shape {tensor.shape}: it must be a single number.")
    if name != "dropout_p" and not tensor.dtype.is_integer:
        raise InvalidArgument(f"{name} is {tensor.dtype.name}: it must be an integer, such as s64.")


def leading(results: Mapping[str, Result]) -> Result:
    """That of "dst", or else the first gradient."""
    return results["dst"] if "dst" in results else next(iter(results.values()))


def row_major(rank: int) -> Arrangement:
    return Arrangement(tuple(range(rank)))


def summing_type(dtype: DType) -> DType:
    """The default type of sums and products: at least s32, if they are of integers."""
    return dtype if dtype.is_float or dtype.bits >= 32 else S32


class Operation:
    """Its `parameters` are a tuple of plain values: they are cache keys, and they are pickled."""

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("src",)
    """In the signature's order. Those that are not `main` may be absent."""
    main: ClassVar[tuple[str, ...]] = ("src",)
    """The inputs that take a scale and a zero point, and whose types decide the precision."""
    keyword_only: ClassVar[tuple[str, ...]] = ()
    internal: ClassVar[tuple[str, ...]] = ()
    """Further inputs, which the library makes and no user passes."""
    takes_list: ClassVar[bool] = False
    """Its first argument is a list, of main inputs named src0, src1 and so on."""
    takes_post_ops: ClassVar[bool] = False
    """For one outside the table of operations: whether its plan ends with `Builder.finish`."""
    drops_its_result: ClassVar[bool] = True
    """Whether that is where dropout falls."""
    fields: ClassVar[tuple[str, ...]] = ()
    """Of an operation whose results have no "dst": all that it can give. The rest are None."""

    def parameters(self, *given: Any) -> tuple[Any, ...]:
        """Check and normalise the arguments that are not tensors. It accepts its own results."""
        assert not given, f"{self.name} has no parameters"
        return ()

    def results(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        """Check the shapes, and outline each result in its default type and layout."""
        return {"dst": tensors["src"]}

    def plan(self, parameters: Any, context: Context) -> Plan:
        raise NotImplementedError

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        """The inputs whose layout a schedule should choose, if they are constant or "any"."""
        return {}

    def favourite(self, rank: int) -> Arrangement | None:
        """What "any" means for `src` and for the result, if one layout is the fastest."""
        return None

    def saves(self, parameters: Any) -> bool:
        """Whether `save=True` is among its parameters."""
        return False

    def saved_results(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        """What `save=True` adds to `results`, where it is not among the parameters."""
        return {}

    def accumulates(self, parameters: Any) -> bool:
        """Whether every result is added to what its `out` holds."""
        return False

    def completed(self, results: dict[str, Any]) -> dict[str, Any]:
        """The fields of a record of results."""
        return dict.fromkeys(self.fields) | results

    def main_names(self, names: Iterable[str]) -> list[str]:
        if self.takes_list:
            return [name for name in names if name.removeprefix("src").isdecimal()]
        return list(self.main)

    def outline(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        """`results`, with the rules that scales, zero points and post-ops add to all operations."""
        results = self.results(parameters, tensors)
        shape, dtype, arrangement = results["dst"]
        floats = False
        for name, tensor in tensors.items():
            owner = name.removesuffix("_scale").removesuffix("_zero_point")
            if owner != name:
                # The scale of what `out` held has no tensor of its own to go by.
                target = tensors[owner].shape if owner in tensors else shape
                check_spreads(name, tensor.shape, owner, target, groups=True)
            elif name in RANDOM:
                _check_random(name, tensor)
                floats |= name == "dropout_p"
            elif name.startswith("post"):
                check_spreads(name, tensor.shape, "the result", shape)
            if owner != "dst" and not name.endswith("condition"):
                floats |= tensor.dtype.is_float or name.endswith("_scale")
        dtype = F32 if floats and not dtype.is_float else packed(dtype)
        return {**results, "dst": Outline(shape, dtype, arrangement)}
