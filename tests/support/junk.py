"""Things that do not belong in a parameter, and what each means where a call accepts it anyway."""

import collections
import contextlib
import itertools
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

import primforge as pf
from primforge.core.foreign import shown


class Mischief(Exception):
    """Neither a TypeError nor a ValueError, so that no narrow `except` catches it by luck."""


def fail(*_, **__):
    raise Mischief("a method of the argument failed")


class Unprintable(Exception):
    __str__ = fail


def fail_unprintably(*_, **__):
    raise Unprintable


def with_methods(base=object, value=None, /, **methods):
    """An object of a new class. Of a built-in base, it means what the plain `value` does."""
    name = "_".join([base.__name__, "with", *(each.strip("_") for each in methods)])
    if base is object:
        return type(name, (), methods)()
    return type(name, (base,), {"meaning": value, **methods})(value)


class Fickle:
    """Smaller when first asked than ever after."""

    def __init__(self):
        self.meaning, self.asked = np.ones(1, np.float32), 0

    def __array__(self, *_, **__):
        self.asked += 1
        return self.meaning if self.asked == 1 else np.ones((4, 4), np.float32)


class BrokenMapping(Mapping):
    __getitem__ = __iter__ = __len__ = fail


def _nested(depth):
    value = 1.0
    for _ in range(depth):
        value = [value]
    return value


def _containing_itself():
    value = []
    value += [value, value]
    return value


def _producer(device, export=fail):
    return with_methods(__dlpack_device__=lambda _: device, __dlpack__=export)


_SPECIAL = ["index", "int", "float", "eq", "hash", "len", "bool", "iter", "repr", "str"]
_SPECIAL += ["array", "dlpack", "dlpack_device", "getattr", "getitem"]

# None of these is changed by being passed, so one of each serves every call.
_LASTING = [
    *(None, True, False, Ellipsis, NotImplemented, object(), int, np.ndarray, len, np, slice(2)),
    *("", "junk", "1", "any", "\0", "\ud800", "x" * 10_000, b"ab", np.str_("junk")),
    *(0, 1, -1, -3, 33, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 10**5000, -(10**5000)),
    *(0.0, -0.0, -2.5, 1e300, math.nan, math.inf, -math.inf, 1j, Fraction(1, 2)),
    *(np.int8(-1), np.uint64(2**64 - 1), np.float32("nan"), np.True_, np.datetime64(1, "s")),
    *([], (), {}, set(), {1}, [[]], [None], ["junk"], [1, [2]], [10**5000], (0, 0), [-1, 2**62]),
    *({"dst": "junk"}, {"junk": "f32"}, {1: 2, None: 3}, {10**5000: "f32"}, BrokenMapping()),
    *(_nested(33), _nested(2000), _containing_itself(), range(10**15), range(10**30)),
    *(np.zeros(0, np.float32), np.zeros((1,) * 33, np.float32), np.zeros(4, np.complex64)),
    *(np.zeros(4, object), np.zeros(4, "U2"), np.zeros(4, "f4,f4"), np.zeros(4, "V0")),
    *(np.zeros(4, np.longdouble), np.ma.masked_array(np.ones(4), [0, 1, 0, 0]), np.dtype("f4")),
    *(pf.Desc((5, 7), "f32"), pf.Desc((None,), "s8", "any"), pf.Desc.csr((5, 7), "f32")),
    *(pf.Engine(), pf.Stream("cpu"), pf.post.eltwise("relu"), pf.Record(dst=1)),
    *(with_methods(**{f"__{name}__": fail}) for name in _SPECIAL),
    *(with_methods(**{f"__{name}__": lambda *_, **__: "junk"}) for name in _SPECIAL),
    with_methods(__len__=lambda _: 2, __iter__=fail, __getitem__=fail),
    with_methods(__len__=lambda _: 2, __iter__=lambda _: itertools.repeat(1)),
    with_methods(__eq__=lambda *_: True, __hash__=lambda _: hash("relu")),
    with_methods(__array__=fail_unprintably),
    with_methods(__array_interface__={"shape": "junk"}),
    with_methods(__cuda_array_interface__={}),
    *(_producer(device) for device in (None, (1,), (99, 0), (2, "junk"), (np.ones(2), 0))),
    *(_producer((1, 0), export) for export in (fail_unprintably, lambda *_, **__: 10**5000)),
    *(
        with_methods(type(value), value, **{f"__{name}__": fail})
        for value in ("relu", "f32", "cpu", "ab", 1, 1.0, [0], (0,))
        for name in ("eq", "hash", "len", "iter", "str", "repr", "bool")
    ),
    with_methods(str, "junk", __eq__=lambda *_: True, __hash__=lambda _: hash("relu")),
    with_methods(str, "relu", __str__=lambda _: "junk"),
]
_FRESH = [Fickle, itertools.count, lambda: collections.deque([1.0] * 4), lambda: bytearray(4)]


def junk(random):
    number = random.randrange(len(_LASTING) + len(_FRESH))
    return _LASTING[number] if number < len(_LASTING) else _FRESH[number - len(_LASTING)]()


def all_junk():
    return [*_LASTING, *(make() for make in _FRESH)]


def meaning_of(value):
    """The plain value for which one of the objects here stands."""
    if isinstance(value, Fickle):
        return value.meaning
    return vars(type(value)).get("meaning", value)


def malformed_tag(random):
    pieces = ["a", "b", "c", "A", "B", "x", "n", "h", "0", "8", "16", "9" * 12, "-", " ", "\n", "ω"]
    return "".join(random.choices(pieces, k=random.randrange(7)))


def damaged(state, random):
    """A pickled state with one part, at any depth, replaced, dropped or repeated."""
    if isinstance(state, dict | tuple) and state and random.random() < 0.93:
        keys = list(state) if isinstance(state, dict) else list(range(len(state)))
        entries, place = [(key, state[key]) for key in keys], random.randrange(len(keys))
        key, value = entries[place]
        other = random.choice(["src1", "post0", "weights", "indices", "src_scale", 7])
        entries[place : place + 1] = random.choices(
            [[(key, damaged(value, random))], [], [(key, value), (other, value)]], [10, 1, 1]
        )[0]
        return dict(entries) if isinstance(state, dict) else tuple(each for _, each in entries)
    if type(state) is int and random.random() < 0.6:
        return random.choice([state - 1, state + 1, -state, 0, state * 2**40, 2**62])
    if type(state) is str and random.random() < 0.4:
        return random.choice(["sparse_matmul", "matmul", "weights", "src", "placed", "sum", "s4"])
    if type(state) is bytes and random.random() < 0.6:
        return random.choice([state[:1], state[:-1], state + b"\0"])
    return junk(random)


@contextlib.contextmanager
def noting(callee, arguments):
    """Add the call to a failure's report."""
    try:
        yield
    except Exception as error:
        listed = ", ".join(f"{key}={shown(value)}" for key, value in arguments.items())
        error.add_note(f"The call was {callee}({listed})")
        raise
