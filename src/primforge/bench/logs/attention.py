"""A logged attention as benchdnn's words."""

from __future__ import annotations

from primforge.bench.drivers.attention import BUFFERS, CORNERS
from primforge.bench.logs.options import (
    direction,
    ending,
    extents,
    layout_options,
    shapes_of,
    type_option,
)
from primforge.bench.logs.problems import Problem, choice


def _buffer(problem: Problem, bits: int | None, scores: list[int]) -> str:
    """Only our lines say along which axes a mask varies."""
    if bits is None:
        return choice(problem.auxiliary.get("msk", "buffer"), "a mask", BUFFERS)
    longer = sum(1 << axis for axis, size in enumerate(scores) if size != 1)
    for name in sorted(BUFFERS, key=BUFFERS.__getitem__):
        if BUFFERS[name] & longer == bits:
            return name
    problem.differs("the mask is broadcast along other axes")
    return "buffer_2d" if bits & 0b0100 else "buffer_1d"


def attention(problem: Problem) -> list[str]:
    query, key, value, result = tensors = [*map(problem.tensor, ("query", "key", "val", "dst"))]
    shapes, masks = shapes_of(problem, 3, 3), []
    words = ["--sdpa", direction(problem).replace("BWD_DW", "BWD_D"), type_option("dt", *tensors)]
    words += layout_options(problem, qtag=[query], ktag=[key], vtag=[value], dtag=[result])
    if mask := problem.optional("msk"):
        words.append(type_option("mdt", mask))
        masks.append(_buffer(problem, mask.mask, extents(shapes[0])[:3] + extents(shapes[1])[3:]))
    if corner := problem.auxiliary.get("also_msk" if mask else "msk"):
        masks.append(choice(corner, "a mask", CORNERS))
    words += [f"--mask={'+'.join(masks)}"] if masks else []
    words += ["--scale=div"] if problem.auxiliary.get("scl", "").startswith("div") else []
    if problem.optional("kv_lengths"):
        problem.differs("every key counts, whatever kv_lengths held")
    return [*words, *ending(problem, shapes)]
