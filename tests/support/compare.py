"""Run a call through the public interface and hold its result against the NumPy reference.

An `Operand` is a recipe for a tensor, so that a failing `Call` prints short and can be pasted into
a test. Its memory is laid out here, by arithmetic that owes nothing to `Layout`, next to a page
that cannot be touched: a kernel that reads or writes past that end crashes.
"""

import ctypes
import math
import mmap
import os
import pickle
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import primforge as pf
from primforge.bench import reference
from primforge.core.dtypes import DTYPES
from primforge.targets.cpu import instruction_sets

ENGINE = os.environ.get("PRIMFORGE_TEST_ENGINE", "cpu")
INSTRUCTION_SETS = [row.name for row in instruction_sets.supported()][
    : None if ENGINE == "cpu" else 1
]
if INSTRUCTION_SETS[:2] == ["AVX512_CORE_AMX", "AVX512_CORE_BF16"]:
    # Most problems are too small for the matrix unit, and would get the same kernels twice.
    del INSTRUCTION_SETS[1]

# Between a source's elements lie NaNs, which spoil any sum that they reach. An unwritten result
# must not pass for a NaN or for 0, so it starts as a large number instead.
POISON, UNWRITTEN = 0xFF, 0x5B


class Configuration(NamedTuple):
    instruction_set: str = INSTRUCTION_SETS[0]
    schedules: str = "all"

    def __str__(self):
        return f"{self.instruction_set}-{self.schedules}"

    @contextmanager
    def selected(self):
        from primforge.api import dispatch

        chosen = {
            "PRIMFORGE_MAX_CPU_ISA": self.instruction_set,
            "PRIMFORGE_SCHEDULES": self.schedules,
        }
        try:
            with mock.patch.dict(os.environ, chosen):
                dispatch.reset()
                yield
        finally:
            dispatch.reset()


CONFIGURATIONS = [*map(Configuration, INSTRUCTION_SETS), Configuration(schedules="general")]


@contextmanager
def threads(count):
    before = pf.get_num_threads()
    pf.set_num_threads(count)
    try:
        yield
    finally:
        pf.set_num_threads(before)


def sample(shape, dtype="f32", fill="small", seed=0):
    """Seeded values. Those of "small", "powers" and "signs" keep arithmetic exact."""
    row, random = DTYPES[dtype], np.random.default_rng([seed, *shape])
    if fill == "bits":
        raw = random.integers(0, 256, (*shape, row.numpy.itemsize), np.uint8)
        mask = 1 if dtype == "boolean" else 15 if row.bits == 4 else 255
        return (raw & mask).view(row.numpy)[..., 0]
    if fill == "small":
        values = random.integers(-4, 5, shape)
    elif fill == "varied":
        values = random.integers(-127, 128, shape) / (4 if row.is_float else 1)
        values = np.fmod(values, 7.5) if row.bits == 4 else values
    elif fill == "sparse":  # From no zeros in the first column to no values in the last.
        is_kept = random.random(shape) >= np.linspace(0, 1, shape[-1])
        values = random.integers(-128, 128, shape) * is_kept
    elif fill == "normal":
        values = random.standard_normal(shape) * (1 if row.is_float else 3)
    elif fill == "powers":
        values = 2.0 ** random.integers(-2, 3, shape)
    elif fill == "positive":
        values = random.uniform(0.6, 3, shape)
    elif fill == "masking":
        values = np.where(random.random(shape) < 0.3, -np.inf, random.integers(-8, 9, shape) / 4)
    elif fill == "counts":  # Of keys, with a few beyond either end.
        values = random.integers(-2, random.choice([12, 120], shape))
    elif fill == "signs":  # With so few twos that no product overflows, however long.
        twos = random.random(shape) * math.prod(shape) < 12
        values = random.choice([-1, 1], shape) * (1 + twos)
    else:
        assert fill == "special"
        rare = random.random(shape) < 0.06
        specials = random.choice([np.nan, np.inf, -np.inf], shape)
        values = np.where(rare, specials, random.integers(-4, 5, shape))
    if dtype == "boolean" and fill != "signs":
        values = values > 0
    elif row.kind == "unsigned" or not row.has_sign:
        values = np.where(values == 0, 0 if row.has_sign else 1, abs(values))
    return reference.convert(np.asarray(values), dtype)


def fenced(nbytes, byte, at_end):
    """Memory that ends, or starts, where the address space does."""
    page = mmap.PAGESIZE
    inside = (nbytes // page + 1) * page
    whole = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    whole[page:-page] = byte
    for first in (0, page + inside):
        address = ctypes.c_void_p(whole.ctypes.data + first)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = inside - nbytes if at_end else 0
    return whole[page:-page], first


@dataclass(frozen=True)
class Strided:
    """A NumPy view: `order` names the axes from outermost to innermost, the rest go by axis."""

    order: tuple = ()
    steps: tuple = ()
    gaps: tuple = ()
    misaligned: bool = False
    swapped: bool = False

    def strides(self, shape):
        strides, reach = [0] * len(shape), 1
        for axis in reversed(self.order or range(len(shape))):
            step = self.steps[axis] if self.steps else 1
            strides[axis] = step * reach
            reach *= max(1, abs(step) * shape[axis]) + (self.gaps[axis] if self.gaps else 0)
        return strides


@dataclass(frozen=True)
class Blocked:
    """A `pf.Tensor` with (axis, extent) blocks, cut from a parent that is larger by `margins`."""

    order: tuple
    blocks: tuple = ()
    margins: tuple = ()

    @property
    def tag(self):
        blocked = {axis for axis, _ in self.blocks}
        outer = [chr(axis + ord("A" if axis in blocked else "a")) for axis in self.order]
        return "".join(outer + [f"{extent}{chr(axis + ord('a'))}" for axis, extent in self.blocks])

    def places(self, shape):
        """The offset of every element, in an array that includes the padding."""
        extents = [[e for axis, e in self.blocks if axis == each] for each in range(len(shape))]
        counts = [-(-size // math.prod(each)) for size, each in zip(shape, extents, strict=True)]
        factors = [(axis, counts[axis]) for axis in self.order] + list(self.blocks)
        sizes = [size for _, size in factors]
        by_axis = sorted(range(len(factors)), key=lambda position: factors[position][0])
        padded = [count * math.prod(each) for count, each in zip(counts, extents, strict=True)]
        return np.arange(math.prod(sizes)).reshape(sizes).transpose(by_axis).reshape(padded)


@dataclass(frozen=True)
class Operand:
    shape: tuple
    dtype: str = "f32"
    fill: str = "small"
    placement: Strided | Blocked = Strided()
    seed: int = 0
    role: str = "fixed"
    """In a class: "constant", or a description that is "fixed", "open" (to any size) or "any"."""


class Placed:
    """An operand in memory. `argument` is what a user would pass, and `values` what it held."""

    def __init__(self, operand, is_result=False):
        self.operand, self.row = operand, DTYPES[operand.dtype]
        self.values = sample(operand.shape, operand.dtype, operand.fill, operand.seed)
        self.byte, self.at_end = UNWRITTEN if is_result else POISON, operand.seed % 4 != 3
        self.padding = np.zeros(0, int)
        if isinstance(operand.placement, Blocked):
            self._lay_blocked(operand.placement)
        else:
            self._lay_strided(operand.placement)
        self.before, self.host, self.copy = self.memory.copy(), self.argument, None

    def _lay_strided(self, placement):
        shape, size = self.operand.shape, self.row.numpy.itemsize
        strides = placement.strides(shape)
        offsets = np.zeros(shape, int)
        for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
            offsets += index * stride
        origin = -int(offsets.min(initial=0))
        self.offsets, self.bits = np.asarray(offsets + origin), 8 * size
        self.nbytes = (int(self.offsets.max(initial=-1)) + 1) * size
        self.memory, self.first = fenced(self.nbytes + placement.misaligned, self.byte, self.at_end)
        self.first += placement.misaligned and not self.at_end
        dtype = self.row.numpy
        if placement.swapped and dtype.type.__module__ == "numpy":
            dtype = dtype.newbyteorder()
        start, steps = self.first + origin * size, [stride * size for stride in strides]
        self.argument = np.ndarray(shape, dtype, self.memory, start, steps)
        self.argument[...] = self.values
        # Where a stride is 0, the value written last is the one that stays.
        self.values = self.argument.astype(self.row.numpy, order="C")

    def _lay_blocked(self, placement):
        shape, self.bits = self.operand.shape, self.row.bits
        margins = placement.margins or [(0, 0)] * len(shape)
        parent = [size + sum(margin) for size, margin in zip(shape, margins, strict=True)]
        places = placement.places(parent)
        self.nbytes = (places.size * self.bits + 7) // 8
        self.memory, self.first = fenced(self.nbytes, self.byte, self.at_end)
        firsts = [before for before, _ in margins]
        box = [slice(first, first + size) for first, size in zip(firsts, shape, strict=True)]
        owned = [each if any(m) else slice(None) for each, m in zip(box, margins, strict=True)]
        self.offsets = places[tuple(box)]
        if self.offsets.size:
            self.padding = without(places[tuple(owned)], self.offsets)
        units = self._units(self.memory)
        units[self.offsets] = self.values.view(units.dtype) & (2**self.bits - 1)
        buffer = self.memory[self.first : self.first + self.nbytes]
        if self.bits == 4:
            buffer[:] = units[0::2] | units[1::2] << 4
        self.argument = pf.Tensor(pf.Desc(parent, self.operand.dtype, placement.tag), buffer)
        if placement.margins:
            self.argument = self.argument.subtensor(shape, firsts)

    def move_to(self, engine):
        """From now on the argument is a tensor over a copy of the memory, gaps and all."""
        array = self.argument
        if isinstance(array, np.ndarray):
            if self.row.bits < 8 or not array.flags.aligned or not array.dtype.isnative:
                return
            desc = pf.Desc.of(array)
        else:
            desc = array.desc
        if self.first % self.row.bytes_for(1):
            return
        self.copy = pf.asarray(self.memory, engine)
        self.host, self.argument = (
            array,
            pf.Tensor(desc, self.copy.subtensor([self.nbytes], [self.first])),
        )

    def fetch(self):
        if self.copy is not None:
            self.memory[:] = self.copy.numpy()

    def reset(self):
        self.memory[:] = self.before
        if self.copy is not None:
            pf.reorder(self.before, out=self.copy)

    def _units(self, memory):
        return units_of(memory[self.first : self.first + self.nbytes], self.bits)

    def read(self):
        if isinstance(self.host, np.ndarray):
            return self.host.astype(self.row.numpy)
        return self._units(self.memory)[self.offsets].view(self.row.numpy)

    def assert_unchanged(self):
        self.fetch()
        assert np.array_equal(self.memory, self.before), "an input was written"

    def assert_only_elements_written(self):
        for outside in (slice(self.first), slice(self.first + self.nbytes, None)):
            assert (self.memory[outside] == self.byte).all(), "memory around out was written"
        now = self._units(self.memory)
        assert not now[self.padding].any(), "the padding of out is not zero"
        changed = now != self._units(self.before)
        changed[self.offsets] = changed[self.padding] = False
        assert not changed.any(), f"gaps in out were written, at {np.flatnonzero(changed)[:8]}"


def without(places, taken):
    return places[np.isin(places, taken, invert=True, kind="table")]


def units_of(memory, bits):
    """Bytes as one unsigned integer for each element."""
    if bits == 4:
        return np.stack([memory & 15, memory >> 4], axis=1).reshape(-1)
    return memory.view(f"u{bits // 8}")


def assert_matches(got, expected):
    got = np.asarray(got)
    assert got.dtype == expected.dtype.numpy, f"the type is {got.dtype}, not {expected.dtype}"
    assert got.shape == expected.estimate.shape
    wrong = expected.wrong(got)
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} are wrong. At {index}: got {got[index]!r}, not "
            f"{expected.values[index]!r} ({expected.estimate.values[index]!r} "
            f"+- {expected.estimate.error[index]:.3g})"
        )


def assert_same(got, wanted):
    """Equal in type, shape and value, with NaN equal to NaN."""
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    comparable = np.float64 if reference.convert(np.array(0.5), got.dtype) == 0.5 else object
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got.astype(comparable), wanted.astype(comparable))


def post_op(step):
    """The reference's post-op as primforge's."""
    match step:
        case reference.Eltwise():
            return pf.post.eltwise(step.algorithm, step.alpha, step.beta)
        case reference.Binary():
            more = {name: getattr(step, name) for name in ("scale", "zero_point", "condition")}
            return pf.post.binary(step.algorithm, step.operand, **more)
        case reference.Sum():
            return pf.post.sum(step.scale, step.zero_point, step.dtype)
        case reference.Prelu():
            return pf.post.prelu(step.weights)
    return pf.post.custom(step.function, *step.operands)


def substitute(given, name, change):
    """Put `change(name, operand)` in place of each operand, under its name in a class's call."""
    if isinstance(given, Operand):
        return change(name, given)
    if isinstance(given, dict):
        return {key: substitute(each, key, change) for key, each in given.items()}
    if isinstance(given, list):
        stem = {"post_ops": "post{}", "srcs": "src{}"}.get(name) or name.replace("_", "{}_", 1)
        return [substitute(each, stem.format(i), change) for i, each in enumerate(given)]
    if isinstance(given, reference.Custom):
        names = [f"{name}_{i}" if i else name for i in range(len(given.operands))]
        return replace(given, operands=tuple(map(change, names, given.operands)))
    if is_dataclass(given) and not isinstance(given, Blocked):
        parts = {}
        for part in (each.name for each in fields(given)):
            label = name if part in ("operand", "weights") else f"{name}_{part}"
            parts[part] = substitute(getattr(given, part), label, change)
        return replace(given, **parts)
    return given


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict
    """By keyword. Tensors are `Operand`s, post-ops the reference's, and `layout` a `Blocked`."""
    configuration: Configuration = CONFIGURATIONS[0]
    style: str = "function"
    """Or "class", "bound" or "pickled"."""
    form: object = None
    """One of tests/support/encodings.py, which turns dense operands into grouped or packed ones."""


def keywords_of(arguments):
    keywords = dict(arguments)
    if "post_ops" in keywords:
        keywords["post_ops"] = [post_op(step) for step in keywords["post_ops"]]
    for name, kind in (("dropout", pf.Dropout), ("rounding", pf.Stochastic)):
        if name in keywords:
            keywords[name] = kind(**vars(keywords[name]))
    if isinstance(keywords.get("dst_scale"), reference.Dynamic):
        keywords["dst_scale"] = pf.Dynamic(**vars(keywords["dst_scale"]))
    if isinstance(keywords.get("layout"), Blocked):
        keywords["layout"] = keywords["layout"].tag
    return keywords


def _run_as_class(call, placed):
    run_time = {}

    def declare(name, operand):
        if name != "out" and operand.role == "constant":
            return placed[name].argument
        run_time[name] = placed[name].argument
        if operand.role == "open":
            shape = [
                None if (operand.seed + axis) % 3 else n for axis, n in enumerate(operand.shape)
            ]
            return pf.Desc(shape, operand.dtype)
        if operand.role == "any":
            return pf.Desc(operand.shape, operand.dtype, "any")
        return pf.Desc.of(placed[name].argument)

    keywords = keywords_of(substitute(call.arguments, "", declare))
    if "out" in keywords:
        keywords["dtype"] = keywords.pop("out").dtype
    primitive = getattr(pf, call.name.title().replace("_", ""))(**keywords)
    if call.style == "pickled":
        primitive = pickle.loads(pickle.dumps(primitive))
    return primitive.bind(**run_time)() if call.style == "bound" else primitive(**run_time)


def _read_laid_out(result, layout, expected):
    """The values of a result whose layout was asked for, found where that layout puts them."""
    shape, row = expected.estimate.shape, expected.dtype
    if not math.prod(shape):
        return np.asarray(result)
    assert pf.Desc.of(result) == pf.Desc(shape, row.name, layout.tag)
    places = layout.places(shape)
    on_host = pf.asarray(result, "cpu")
    memory = ctypes.string_at(on_host.data_ptr, row.bytes_for(places.size))
    units = units_of(np.frombuffer(memory, np.uint8), row.bits)
    offsets = places[tuple(map(slice, shape))]
    assert not units[without(places, offsets)].any(), "the result's padding is not zero"
    return units[offsets].view(row.numpy)


def _run(call, placed, expected):
    if call.style == "function":
        given = substitute(call.arguments, "", lambda name, _: placed[name].argument)
        result = getattr(pf, call.name)(**keywords_of(given))
    else:
        result = _run_as_class(call, placed)
    for name, wanted in expected.computed.items():
        assert_matches(getattr(result, name), wanted)
    result = result.dst if expected.computed else result
    if out := placed.get("out"):
        assert result is out.argument
        out.fetch()
        out.assert_only_elements_written()
        got = out.read()
        out.reset()
        return got
    if isinstance(layout := call.arguments.get("layout"), Blocked):
        return _read_laid_out(result, layout, expected)
    return np.asarray(result)


def expected_of(call, place=lambda _, operand: Placed(operand).values):
    arguments = substitute(call.arguments, "", place)
    arguments.pop("layout", None)
    if ENGINE == "cuda" and call.name == "attention" and not call.form:
        dtype, *others = {call.arguments[name].dtype for name in ("query", "key", "value")}
        if dtype in ("f16", "bf16") and not others:  # Tensor cores take the weights in that type.
            arguments["rounded_to"] = DTYPES[dtype]
    return (call.form.expected if call.form else getattr(reference, call.name))(**arguments)


def check(call, thread_counts=()):
    """Assert that the result is right, and that nothing else was written."""
    placed = {}

    def place(name, operand):
        placed[name] = Placed(operand, is_result=name == "out")
        # On a device, two tensors in three lie there, and the third is copied by the call.
        if ENGINE != "cpu" and (operand.seed + len(placed)) % 3:
            placed[name].move_to(ENGINE)
        if call.form:
            placed[name].argument = call.form.encoded(name, placed[name].argument)
        return placed[name].values

    expected, results = expected_of(call, place), []
    with call.configuration.selected():
        for count in thread_counts or [pf.get_num_threads()]:
            with threads(count):
                results.append(_run(call, placed, expected))
    assert_matches(results[0], expected)
    distinct = len({each.tobytes() for each in results})
    assert distinct == 1, "the bits depend on the number of threads"
    for each in placed.values():
        each.assert_unchanged()


def check_on_any_threads(call):
    check(call, (1, 2, 3))
