"""The parts of a logged problem that several kinds have, as benchdnn's options."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.bench.logs.attributes import attribute_options
from primforge.bench.logs.problems import Problem, Tensor, choice, sizes
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown

DIRECTIONS = {
    "forward_training": "FWD_D",
    "forward_inference": "FWD_I",
    "undef": "FWD_I",
    "backward": "BWD_DW",
    "backward_data": "BWD_D",
    "backward_weights": "BWD_W",
    "backward_bias": "BWD_WB",
}
_OWNERS = {
    "diff": ("data", "src"),
    "diff_src": ("src",),
    "diff_dst": ("dst", "data"),
    "diff_wei": ("wei",),
}


def shapes_of(problem: Problem, least: int, most: int | None = None) -> list[str]:
    shapes = [sizes(each, "a shape") for each in problem.sizes.split(":")]
    if "-" in problem.sizes:  # On a command line it would be an option.
        raise InvalidArgument(f"the sizes are {shown(problem.sizes)}: none can be below 0.")
    if len(shapes) < least:
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: {problem.kind} needs {least} shapes."
        )
    return shapes[:most]


def extents(shape: str) -> list[int]:
    return [int(each) for each in shape.split("x")]


def direction(problem: Problem) -> str:
    return f"--dir={DIRECTIONS[problem.propagation]}"


def note_gradients(problem: Problem) -> None:
    """In benchdnn a gradient has its tensor's type and layout, and overwrites what was there."""
    if "accumulate" in problem.auxiliary:
        problem.differs("the gradients are not added to their old values")
    for name, owners in _OWNERS.items():
        gradient, owner = problem.optional(name), problem.optional(*owners)
        if gradient and owner:
            is_alike = gradient.tag in ("any", owner.tag) or owner.tag == "any"
            if gradient.dtype != owner.dtype or not is_alike:
                problem.differs("each gradient has its tensor's type and layout")


def algorithm_of(problem: Problem, known: Sequence[str]) -> str:
    name = problem.setting("alg").lower().removeprefix(f"{problem.kind}_")
    return choice(name, f"a {problem.kind} algorithm", known)


def type_option(option: str, *tensors: Tensor) -> str:
    return f"--{option}={':'.join(each.dtype for each in tensors)}"


def layout_options(problem: Problem, **groups: Sequence[Tensor]) -> list[str]:
    """Each keyword is the option for its tensors' tags. Strides take the place of a tag."""
    words, strides = [], []
    for option, tensors in groups.items():
        tags = []
        for tensor in tensors:
            is_plain = tensor.tag.islower()
            if tensor.strides and not is_plain:
                problem.differs("a blocked tensor has no gaps")
            strides.append(tensor.strides if is_plain else "")
            tags.append("" if strides[-1] else tensor.tag)
        if any(tags):
            words.append(f"--{option}={':'.join(tag or 'any' for tag in tags)}")
    return [*words, f"--strides={':'.join(strides)}"] if any(strides) else words


def in_and_out(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.tensor("src", "data"), problem.tensor("dst", "data")


def tensor_options(problem: Problem, sources: Sequence[Tensor] = ()) -> list[str]:
    """For the drivers that describe their sources and their result apart."""
    source, result = in_and_out(problem)
    sources = sources or [source]
    types = [type_option("sdt", *sources), type_option("ddt", result)]
    return [*types, *layout_options(problem, stag=sources, dtag=[result])]


def ending(problem: Problem, shapes: Sequence[str]) -> list[str]:
    return [*attribute_options(problem), ":".join(shapes)]


def sides_of(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    source, weights, result = map(problem.tensor, ("src", "wei", "dst"))
    # Weights with sums behind them are in a format that their library made for itself.
    return source, weights._replace(tag="any", strides="") if weights.extras else weights, result


def data_options(problem: Problem) -> list[str]:
    """For the drivers with one `--dt` and `--tag`. Only our results can be unlike the source."""
    source, result = in_and_out(problem)
    is_alike = source.tag == result.tag and not source.strides and not result.strides
    return [
        type_option("dt", *([source] if source.dtype == result.dtype else [source, result])),
        *layout_options(problem, tag=[source] if is_alike else [source, result]),
    ]
