"""A caller's memory in the place of a call's temporaries.

It holds only numbers and never an address, so whoever writes to it during a call spoils the
result and nothing else.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from primforge.api.interchange import ingest, is_contiguous, is_literal, needs_copy
from primforge.api.memory import Memory, address_of, flattened
from primforge.api.placement import home_of
from primforge.core import checks
from primforge.core.description import Desc
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import is_text
from primforge.targets.cpu import team
from primforge.targets.cpu.program import with_scratchpad

if TYPE_CHECKING:
    from primforge.api.device_arrays import DeviceMemory
    from primforge.api.dispatch import Caller

ALIGNMENT = 256


def memory_given(scratchpad: Any) -> Any:
    """None for oneDNN's modes and for a description: any call may bring a scratchpad, or not."""
    if is_text(scratchpad):
        checks.choice(scratchpad, "scratchpad", ("library", "user"))
        return None
    if scratchpad is None or issubclass(type(scratchpad), Desc):
        return None
    if home_of(scratchpad) is None:
        ingest(scratchpad, "scratchpad")  # A class must refuse at once what is no tensor.
    return scratchpad


def bytes_wanted(program: Any) -> int:
    """With room to align it."""
    needed: int = program.temporary_bytes(team.thread_limit())
    return needed and needed + ALIGNMENT - 1


def unfit(where: str) -> InvalidArgument:
    return InvalidArgument(
        f"scratchpad must be writable and contiguous, and lie on {where}, where the call runs. "
        f"Pass pf.Tensor(prim.desc('scratchpad'), engine={where!r}), or leave it out."
    )


def usable_start(
    caller: Caller, program: Any, pad: range, tensors: Iterable[tuple[str, range]]
) -> int | None:
    """How far into these addresses the temporaries begin; None if the call takes its own."""
    for name, taken in tensors:
        if max(pad.start, taken.start) < min(pad.stop, taken.stop):
            raise InvalidArgument(
                f"scratchpad overlaps {name}, and the call overwrites it. Give it its own memory."
            )
    wanted, promised = bytes_wanted(program), caller.promised_scratchpad()
    if len(pad) < (least := wanted if promised is None else promised):
        raise InvalidArgument(
            f"scratchpad has {len(pad):,} bytes, and must have {least:,}. "
            "Pass a larger one, or leave it out."
        )
    return -pad.start % ALIGNMENT if 0 < wanted <= len(pad) else None


def addresses(memory: Memory | DeviceMemory, base: int) -> range:
    low, high = memory.layout.span()
    return range(base + low * memory.dtype.storage_bits // 8, base + memory.dtype.bytes_for(high))


def on_the_host(
    caller: Caller, values: Sequence[Any], outs: Mapping[str, Any], scratchpad: Any
) -> list[Any]:
    """`caller.arguments`, for a program that keeps its temporaries in `scratchpad`."""
    if home_of(scratchpad) is not None or is_literal(scratchpad) or needs_copy(scratchpad):
        raise unfit("cpu")
    memory = ingest(scratchpad, "scratchpad")
    if not memory.array.flags.writeable or not is_contiguous(memory.dtype, memory.layout):
        raise unfit("cpu")
    program, *arguments = caller.arguments(values, outs)
    tensors = []
    for number, value in enumerate([*values, *outs.values()]):
        each = caller.ingest(value, number)
        tensors.append((caller.argument(number), addresses(each, address_of(each.array))))
    start = usable_start(caller, program, addresses(memory, address_of(memory.array)), tensors)
    if start is None:
        return [program, *arguments]
    pad = flattened(memory).array[start:]
    return [with_scratchpad(program, len(arguments) - 1, pad.size), *arguments, pad]
