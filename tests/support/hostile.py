"""A seeded fuzz of the public interface: each call gives the right answer or a `pf.Error`.

A case is a function of a `random.Random` that makes one spoiled call, and says whether it was
answered. `one_call(seed)` repeats the case that a failure names.
"""

import collections
import dataclasses
import random as random_module
import warnings

import numpy as np

import primforge as pf
from primforge.bench import reference
from tests.support import hostile_objects
from tests.support.compare import assert_matches
from tests.support.junk import junk, meaning_of, noting
from tests.support.spoiling import (
    PRIMITIVES,
    SPOILERS,
    Steps,
    class_of,
    is_tensor,
    overflowing_sizes,
    unwritten,
    valid_call,
    wrong_out,
    wrong_tensor,
)

# They do not change the values of a result, so the reference does not take them.
_NOT_MATHS = {"layout", "engine", "stream", "fpmath", "accumulation", "save"}
_NOT_MATHS |= {"rounding", "dropout", "scratchpad"}


def _as_tensor(value):
    value = meaning_of(value)
    if value is None or type(value) is float:
        return value
    array = np.array(memoryview(value) if isinstance(value, bytes) else value)
    assert array.dtype.kind not in "OUSc", "what is no tensor was taken for one"
    return array.astype(array.dtype.newbyteorder("="))


def _as_parameter(value):
    value = meaning_of(value)
    if isinstance(value, np.generic):
        return value.item()
    return float(value) if type(value).__name__ == "Fraction" else value


def _plain_step(step):
    parts = {}
    for name in (each.name for each in dataclasses.fields(step)):
        value = getattr(step, name)
        if name == "operands":
            parts[name] = tuple(map(_as_tensor, value))
        elif name in ("operand", "weights", "scale"):
            parts[name] = _as_tensor(value)
        else:
            parts[name] = meaning_of(value) if name == "dtype" else _as_parameter(value)
    return dataclasses.replace(step, **parts)


def _expected(name, arguments, result_type):
    """The reference's answer to a call that ours accepted."""
    plain = {}
    for key, value in arguments.items():
        listed = isinstance(value, list | tuple) and "srcs" in arguments and key.startswith("src")
        if key in _NOT_MATHS or (value is None and key not in ("src", "axes")):
            continue
        if key == "post_ops":
            plain[key] = list(map(_plain_step, value.steps)) if isinstance(value, Steps) else []
        elif listed:
            plain[key] = list(map(_as_tensor, meaning_of(value)))
        else:
            plain[key] = _as_tensor(value) if is_tensor(name, key) else _as_parameter(value)
    if "src" in plain:
        plain["src"] = np.asarray(plain["src"])
    if "srcs" in plain:
        plain["srcs"] = list(map(np.asarray, plain["srcs"]))
        for kind in ("scale", "zero_point"):
            if f"src1_{kind}" in plain:  # The second source's, as in a primitive's call.
                shared = plain.get(f"src_{kind}")
                listed = shared if type(shared) is list else [shared] * 2
                plain[f"src_{kind}"] = [listed[0], plain.pop(f"src1_{kind}")]
        if "scales" in plain:
            plain["scales"] = np.broadcast_to(plain["scales"], len(plain["srcs"]))
    # A Python float takes the precision of the call, which as an array it would set instead.
    if "weights" in plain and type(plain["weights"]) is not float:
        plain["weights"] = np.asarray(plain["weights"])
    if type(plain.get("out")) is not np.ndarray:
        plain.pop("out", None)
    return getattr(reference, name)(**plain | {"dtype": result_type})


def _arrays_in(value):
    if type(value) in (list, dict):
        entries = value.values() if type(value) is dict else value
        return [each for each in entries if type(each) is np.ndarray and each.size < 4096]
    return _arrays_in([np.asarray(value) if type(value) is pf.Tensor else value])


def _as_it_was(value):
    if type(value) is list and _arrays_in(value):
        return [_as_it_was(each) if type(each) is np.ndarray else each for each in value]
    return value.copy() if type(value) is np.ndarray and value.size < 4096 else value


def _has_two_answers(arguments):
    """An infinite scale makes a product infinite if it follows the sum, and NaN if it leads."""
    if "weights" not in arguments:
        return False
    scales = [_as_tensor(arguments.get(f"{side}_scale")) for side in ("src", "weights")]
    return any(np.isinf(np.float32(each)).any() for each in scales if each is not None)


def judge(name, arguments, run):
    """Whether `run` answered. It must be right, or have refused and written nothing."""
    before = {key: _as_it_was(value) for key, value in arguments.items()}
    watched = [(each, each.tobytes()) for value in arguments.values() for each in _arrays_in(value)]
    try:
        steps = arguments.get("post_ops")
        result = run(arguments | {"post_ops": steps.made()} if type(steps) is Steps else arguments)
    except pf.Error:
        assert all(each.tobytes() == held for each, held in watched), "a refused call wrote"
        return False
    result = result.dst if type(result) is pf.Record else result
    if type(arguments.get("out")) is np.ndarray:
        assert result is arguments["out"]
    got = np.asarray(result)
    got = got.astype(got.dtype.newbyteorder("="))
    if not _has_two_answers(before):
        assert_matches(got, _expected(name, before, got.dtype))
    return True


def _spoiled(random, name, spoilers):
    arguments, shape = valid_call(name)
    arguments["out"] = unwritten(shape)
    if random.random() < 0.01 and spoilers is SPOILERS:
        overflowing_sizes(random, name, arguments, shape)
        return arguments
    for spoil in random.choices(list(spoilers), spoilers.values(), k=random.choice([1, 1, 2])):
        spoil(random, name, arguments, shape)
    return arguments


def call_a_function(random, name=None, spoilers=SPOILERS, **fixed):
    name = name or random.choice(PRIMITIVES)
    arguments = fixed | _spoiled(random, name, spoilers)
    with noting(name, arguments):
        return judge(name, arguments, lambda given: getattr(pf, name)(**given))


def make_a_class(random):
    """Every tensor is a constant, so the call has nothing left to be given."""
    name = random.choice(PRIMITIVES)
    arguments = _spoiled(random, name, SPOILERS)
    with noting(class_of(name).__name__, arguments):
        return judge(name, arguments, lambda given: class_of(name)(**given)())


def _junk_at_run_time(random, name, arguments, shape):
    arguments[random.choice([*arguments, "stream", "junk", "dst_scale"])] = junk(random)


_AT_RUN_TIME = {_junk_at_run_time: 4, wrong_tensor: 3, wrong_out: 2}
_described = {}


def described(name, engine=None):
    """A primitive that takes the valid call's tensors at run time, and its other parameters."""
    if (name, engine) not in _described:
        arguments, descs = valid_call(name)[0], {}
        for key, value in arguments.items():
            if key == "srcs" or is_tensor(name, key):
                descs[key] = list(map(pf.Desc.of, value)) if key == "srcs" else pf.Desc.of(value)
        fixed = {key: value for key, value in arguments.items() if key not in descs}
        _described[name, engine] = class_of(name)(**descs, **fixed, engine=engine), fixed
    return _described[name, engine]


def call_a_primitive(random, name=None, engine=None):
    name = name or random.choice(PRIMITIVES)
    primitive, fixed = described(name, engine)
    arguments, binds = _spoiled(random, name, _AT_RUN_TIME) | fixed, random.random() < 0.5

    def run(given):
        given = {key: value for key, value in given.items() if key not in fixed}
        result = primitive.bind(**given)() if binds else primitive(**given)
        for key in given.keys() - {"out", "stream", "srcs"}:
            found, wanted = np.asarray(given[key]), primitive.desc(key)
            assert (found.shape, found.dtype.name) == (wanted.shape, "float32"), f"{key} differs"
        return result

    with noting(f"{primitive!r}{'.bind' * binds}", arguments):
        return judge(name, arguments, run)


CASES = {call_a_function: 10, make_a_class: 2, call_a_primitive: 3, **hostile_objects.CASES}


def one_call(seed, case=None, **keywords):
    """Whether the call that `seed` chooses was answered."""
    random = random_module.Random(seed)
    chosen = case or random.choices(list(CASES), CASES.values())[0]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy has much to say of junk.
            return chosen(random, **keywords)
    except Exception as error:
        error.add_note(f"Repeat it with one_call({seed!r}, {case and case.__name__}, **{keywords})")
        raise


def invalid_calls(count, seed):
    """Make `count` spoiled calls, and return how many were "refused" and how many "answered"."""
    counts = collections.Counter(one_call(f"{seed}:{number}") for number in range(count))
    return {"refused": counts[False], "answered": counts[True]}
