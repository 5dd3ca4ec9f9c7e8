"""The table of instruction sets, and the choice among them at run time."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from primforge.core import settings, system
from primforge.core.errors import EngineUnavailable, unknown_name
from primforge.ir.capabilities import Capabilities


@dataclass(frozen=True, eq=False)
class InstructionSet:
    architecture: str
    features: tuple[str, ...]
    """LLVM's names. Code uses these and no others, whatever else the processor has."""
    capabilities: Capabilities
    ceilings: tuple[str, ...]
    """The values of PRIMFORGE_MAX_CPU_ISA that make this the best row allowed."""

    @property
    def name(self) -> str:
        return self.capabilities.name


_SSE41 = ("sse2", "sse3", "ssse3", "sse4.1")
_AVX2 = (*_SSE41, "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_EVERY_WIDTH = (8, 16, 32, 64)

# Within an architecture, the best comes first.
INSTRUCTION_SETS = (
    InstructionSet(
        "x86_64",
        _AVX512,
        Capabilities("AVX512_CORE", 64, 32, True, True, _EVERY_WIDTH, _EVERY_WIDTH),
        (
            *("AVX512_CORE", "AVX512_CORE_VNNI", "AVX512_CORE_BF16", "AVX512_CORE_FP16"),
            *("AVX512_CORE_AMX", "AVX512_CORE_AMX_FP16", "AVX10_1_512", "AVX10_1_512_AMX"),
            *("AVX10_1_512_AMX_FP16", "AVX10_2", "AVX10_2_512", "AVX10_2_AMX_2"),
            "AVX10_2_512_AMX_2",
        ),
    ),
    # AVX2 has masked stores too, but on AMD processors they are slower than storing in pieces.
    InstructionSet(
        "x86_64",
        _AVX2,
        Capabilities("AVX2", 32, 16, True, True, masked_load_bits=(32, 64)),
        ("AVX2", "AVX2_VNNI", "AVX2_VNNI_2"),
    ),
    InstructionSet("x86_64", _SSE41, Capabilities("SSE41", 16, 16, False, False), ("SSE41", "AVX")),
    InstructionSet(
        "aarch64",
        ("neon",),
        Capabilities("NEON", 16, 32, True, True),
        ("NEON", "ADVANCED_SIMD", "SVE_128", "SVE_256", "SVE_512"),
    ),
)


@functools.cache
@system.never_forked
def supported() -> tuple[InstructionSet, ...]:
    """The rows that this processor runs, best first, with its caches and cores filled in."""
    architecture = system.architecture()
    rows = [row for row in INSTRUCTION_SETS if row.architecture == architecture]
    if architecture == "x86_64":  # NEON is part of every 64-bit Arm processor.
        from llvmlite import binding

        present = binding.get_host_cpu_features()
        rows = [row for row in rows if all(present.get(feature) for feature in row.features)]
    return tuple(replace(row, capabilities=_on_this_machine(row.capabilities)) for row in rows)


def _on_this_machine(capabilities: Capabilities) -> Capabilities:
    # On Zen, 512-bit loads take up to twice as long when stores run a line or three ahead of them
    # within a page, as they do between neighbours on the heap. 256-bit ones are never slower.
    is_zen = capabilities.vector_bytes > 32 and system.processor_name().startswith("AMD")
    return replace(
        capabilities,
        streaming_bytes=32 if is_zen else 0,
        level1_bytes=system.cache_bytes(1) or capabilities.level1_bytes,
        level2_bytes=system.cache_bytes(2) or capabilities.level2_bytes,
        cores=system.usable_cores(),
    )


def choose(ceiling: str | None = None) -> InstructionSet:
    """The best supported row that `ceiling`, by default the environment's, allows."""
    ceiling = ceiling or settings.max_cpu_isa()
    known = ["DEFAULT", "ALL", *(name for row in INSTRUCTION_SETS for name in row.ceilings)]
    if ceiling not in known:
        raise unknown_name("PRIMFORGE_MAX_CPU_ISA", ceiling, known)
    rows = supported()
    if not rows:
        raise EngineUnavailable(
            f"the CPU engine cannot run on this {system.architecture()} processor: "
            "it needs x86-64 with SSE4.1, or 64-bit Arm."
        )
    # A ceiling that this processor does not reach, or another architecture's, limits nothing.
    return next((row for row in rows if ceiling in row.ceilings), rows[0])
