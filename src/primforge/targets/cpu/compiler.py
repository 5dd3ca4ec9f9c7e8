"""From kernel IR to machine code in this process, by way of the disk cache."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from primforge.core import settings, system
from primforge.ir.kernel import Function
from primforge.targets.cpu.emitter import emit
from primforge.targets.cpu.instruction_sets import InstructionSet
from primforge.targets.disk_cache import compiled, found_on_disk, key_of

# Every call into LLVM holds `system.no_fork`, which also keeps them from each other.
_MACHINE_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}
_library_numbers = itertools.count()
_unused_libraries: list[Any] = []


class Code:
    """Loaded machine code. It is unloaded some time after the last reference to this goes."""

    key = ""
    """In the disk cache."""
    text_length = 0

    def __init__(self, library: Any) -> None:
        self._library = library

    def address(self, function: str) -> int:
        return int(self._library[function])

    def __del__(self, unused: list[Any] = _unused_libraries) -> None:
        # The collector can run anywhere, even inside LLVM, so the next load does the unloading.
        unused.append(self._library)


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding  # Loading LLVM takes longer than importing NumPy.

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@functools.cache
def _machine(row: InstructionSet) -> Any:
    llvm = _llvm()
    triple = llvm.get_process_triple()
    if row.architecture != system.architecture():  # Its code cannot run here, but can be read.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{row.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{feature}" for feature in row.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(
        features=features, **_MACHINE_OPTIONS
    )
    machine.set_asm_verbosity(True)  # The comments mark loops and spills.
    return machine


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's code and constants together, which the small code model needs.
    linker = _llvm().create_lljit_compiler(use_jit_link=True)
    # Starting LLVM touches some 30 MiB of its code, most of which never runs again.
    system.give_back_library_pages("libllvmlite.so")
    return linker


def llvm_text(functions: Sequence[Function], row: InstructionSet) -> str:
    bits = str(row.capabilities.vector_bytes * 8)
    attributes = {"min-legal-vector-width": bits, "prefer-vector-width": bits}
    return emit(functions, row.architecture, attributes)


def _translate(text: str, row: InstructionSet, *, to_assembly: bool) -> Any:
    llvm, machine = _llvm(), _machine(row)
    # A context keeps every constant and type that it ever saw, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_assembly(module) if to_assembly else machine.emit_object(module)


def assembly(functions: Sequence[Function], row: InstructionSet) -> str:
    with system.no_fork:
        return str(_translate(llvm_text(functions, row), row, to_assembly=True))


def toolchain(row: InstructionSet) -> tuple[object, ...]:
    """All but the text that shapes machine code."""
    with system.no_fork:
        llvm = _llvm()
        return llvm.llvm_version_info, llvm.get_process_triple(), row.features, _MACHINE_OPTIONS


def load(
    functions: Sequence[Function], row: InstructionSet, imports: Mapping[str, int] | None = None
) -> Code:
    """Compile `functions`, or find them on disk, and link them against `imports`."""
    text = llvm_text(functions, row)
    # The text is all that our generators contribute, so no change to them can go unnoticed.
    origin = (*toolchain(row), text)
    with system.no_fork:
        image = compiled(origin, lambda: _translate(text, row, to_assembly=False))
        code = _link(image, [function.name for function in functions], row, imports or {})
    code.key, code.text_length = key_of(origin), len(text)
    return code


def load_known(key: str, function: str, row: InstructionSet) -> Code | None:
    """What an earlier `load` left on disk under this key, if it is still there."""
    with system.no_fork:
        image = found_on_disk(key)
        return None if image is None else _link(image, [function], row, {})


def _link(
    image: bytes, functions: Sequence[str], row: InstructionSet, imports: Mapping[str, int]
) -> Code:
    while _unused_libraries:
        _unused_libraries.pop().close()
    builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for function in functions:
        builder.export_symbol(function)
    code = Code(builder.link(_linker(), f"primforge{next(_library_numbers)}"))
    if settings.perf_map():
        _name_in_perf(code, functions, row, image)
    return code


def _name_in_perf(code: Code, functions: Sequence[str], row: InstructionSet, image: bytes) -> None:
    """The checksum tells apart the kernels of one generator, and is the same in every run."""
    from primforge.targets.cpu import perf_map  # Importing it makes every fork write a file.

    suffix = f"{row.name.lower()}:{zlib.crc32(image):08x}"
    addresses = {f"primforge:{each}:{suffix}": code.address(each) for each in functions}
    sections = _llvm().ObjectFileRef.from_data(image).sections()
    perf_map.name_functions(
        code, addresses, sum(each.size() for each in sections if each.is_text())
    )
