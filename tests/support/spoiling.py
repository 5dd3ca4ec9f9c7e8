"""A small valid call of each primitive, found from its signature, and the ways to spoil one."""

import functools
import inspect
import itertools
import math
from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.api.operations import OPERATIONS
from primforge.api.request import Options
from primforge.bench import reference
from tests.support.compare import post_op, sample
from tests.support.junk import fail, fail_unprintably, junk, malformed_tag, meaning_of

PRIMITIVES = [key for key, operation in OPERATIONS.items() if key == operation.name]
KEYWORDS = [*Options.__annotations__, "junk"]

# What to try for a parameter that is not a tensor. A new name needs a line here only if it has no
# default, and a new primitive none at all if its parameters have these names.
_GUESSES = {
    "algorithm": ["relu", "add", "sum", "max", "nearest", "direct"],
    "axis": [0],
    "axes": [0],
    "groups": [2, 1],
    **{name: [2] for name in ("kernel", "size", "sizes")},
}
_SHAPES = [(4, 4), (4, 4, 4), (4, 4, 4, 4)]


def class_of(name):
    return getattr(pf, name.title().replace("_", ""))


@functools.cache
def parameters_of(name):
    listed = inspect.signature(getattr(pf, name)).parameters.values()
    return {each.name: each for each in listed if each.kind is not each.VAR_KEYWORD}


def is_tensor(name, parameter):
    return parameter in OPERATIONS[name].inputs or parameter.endswith(("_scale", "_zero_point"))


@functools.cache
def _valid_call(name):
    wanted = [
        parameter
        for parameter, each in parameters_of(name).items()
        if each.default is each.empty or parameter in _GUESSES
    ]
    for shape in _SHAPES:
        tensors = [sample(shape, seed=seed) for seed in range(len(wanted) + 1)]
        choices = [
            [tensors[number : number + 2]] if each == "srcs" else _GUESSES.get(each, [tensor])
            for number, (each, tensor) in enumerate(zip(wanted, tensors, strict=False))
        ]
        for values in itertools.product(*choices):
            arguments = dict(zip(wanted, values, strict=True))
            try:
                return arguments, getattr(pf, name)(**arguments).shape
            except pf.InvalidArgument:
                continue
    raise AssertionError(f"no valid call of {name} was found: add to _GUESSES or _SHAPES")


def valid_call(name):
    """Fresh arguments by keyword, and the result's shape."""
    arguments, shape = _valid_call(name)
    fresh = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, np.ndarray | list):
            fresh[key] = value.copy() if key != "srcs" else [each.copy() for each in value]
    return fresh, shape


def unwritten(shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


class Steps(NamedTuple):
    """The reference's post-ops. Ours are made within the call, since that may be refused."""

    steps: list

    def made(self):
        return [post_op(step) for step in self.steps]


def _odd_tensor(random, like):
    shape = like.shape
    return random.choice(
        [
            lambda: like[0],
            lambda: like[None, None, ..., :3],
            lambda: like[..., :3],
            lambda: like[:0, :3],
            lambda: like.astype(np.complex64),
            lambda: like.astype(np.float64),
            lambda: like.astype(">f4"),
            lambda: np.ones((*shape, 5), np.float32),
            lambda: np.ones([size + 1 for size in shape], np.float32),
            lambda: np.float32(2),
            lambda: pf.Tensor(pf.Desc((3, 5), "s4", "aB8b")),
        ]
    )()


def _put(random, arguments, parameter, value):
    """In a list of sources it may take the place of one."""
    if parameter == "srcs" and type(arguments["srcs"]) is list and random.random() < 0.6:
        value = [*arguments["srcs"][:1], value][:: random.choice([1, -1])]
    arguments[parameter] = value


def _tensor_names(name):
    own = [each for each in parameters_of(name) if each == "srcs" or is_tensor(name, each)]
    return [*own, *own, "src_scale", "dst_zero_point"]


def junk_in_a_parameter(random, name, arguments, shape):
    _put(random, arguments, random.choice(list(parameters_of(name))), junk(random))


def junk_in_a_keyword(random, name, arguments, shape):
    arguments[random.choice(KEYWORDS)] = junk(random)


def wrong_tensor(random, name, arguments, shape):
    value = _odd_tensor(random, sample((4, 4)))
    _put(random, arguments, random.choice(_tensor_names(name)), value)


def odd_scale(random, name, arguments, shape):
    value = random.choice([math.nan, 0.0, -0.0, -2.0, math.inf, np.ones(3), np.ones((0, 4))])
    arguments[random.choice(["src_scale", "dst_scale"])] = value


def wrong_place(random, name, arguments, shape):
    engines = ["gpu", "CPU", "cpu:1", "cuda:-1", "cuda:99", "opencl:99", "cuda:" + "9" * 30]
    key, value = random.choice([("engine", random.choice(engines)), ("stream", "cpu")])
    arguments[key] = value


def wrong_layout(random, name, arguments, shape):
    rank = len(shape)
    arguments["layout"] = random.choice(
        [
            *[malformed_tag(random)] * 6,
            pf.Desc(shape, "f32", strides=(0,) * rank),
            pf.Desc((*shape, 2), "f32"),
            pf.Desc(shape, "f32", strides=[2**56 >> 4 * axis for axis in range(rank)]),
        ]
    )


def wrong_out(random, name, arguments, shape):
    def read_only():
        out = unwritten(shape, random.choice([np.float32, ">f4"]))
        out.flags.writeable = False
        return random.choice([out, pf.asarray(out), memoryview(out)])

    def strided(step):
        return np.lib.stride_tricks.as_strided(unwritten(256), shape, (step,) * len(shape))

    arguments["out"] = random.choice(
        [
            read_only,
            lambda: strided(0),
            lambda: strided(4 if len(shape) > 1 else 2),
            lambda: strided(2),
            lambda: strided(40),
            lambda: unwritten(shape)[..., :-1],
            lambda: unwritten((2, *shape)),
            lambda: unwritten(shape, np.complex64),
            lambda: unwritten(shape).tolist(),
            lambda: {"dst": unwritten(shape), "junk": unwritten(shape)},
        ]
    )()


def out_over_an_input(random, name, arguments, shape):
    """This is allowed, and the answer must be that of the input as it was."""
    key = next(iter(arguments))
    source = arguments[key][0] if key == "srcs" and _is_list(arguments[key]) else arguments[key]
    if type(source) is np.ndarray and source.dtype == np.float32:
        memory = unwritten(source.size + math.prod(shape) + 8)
        moved = memory[4 : 4 + source.size].reshape(source.shape)
        moved[...] = source
        arguments[key] = [moved, *arguments[key][1:]] if source is not arguments[key] else moved
        out = memory[random.choice([0, 3, 4, 5]) :][: math.prod(shape)].reshape(shape)
        arguments["out"] = out[::-1] if random.random() < 0.3 else out


def _is_list(value):
    return type(value) is list and len(value) > 0


def _branching(x):
    return x if x > 0 else -x


def _recursing(x):
    return _recursing(x)


def _endless(x):
    while True:
        x = x + 1


_BAD_FUNCTIONS = [
    *(_branching, _recursing, _endless, fail, fail_unprintably, math.exp, np.exp, int, sorted),
    *(lambda x: max(x, 0), lambda x: x // 2, lambda x: x[0], lambda: 0, lambda x: (x, x)),
    *(lambda x: x * np.ones(4), lambda x: pf.math.junk(x), lambda x: pf.math.elu(x, x)),
]


def wrong_post_op(random, name, arguments, shape):
    thing = junk(random)
    step = random.choice(
        [
            *[reference.Custom(random.choice(_BAD_FUNCTIONS))] * 3,
            reference.Custom(lambda x: x + _as_number(x, thing)),
            reference.Custom(lambda x: "junk" if _is_number(thing) else thing),
            reference.Custom(lambda x, other: x + other, (thing,)),
            reference.Eltwise(thing),
            reference.Eltwise("relu", thing),
            reference.Binary(thing, 2.0),
            reference.Binary("add", thing),
            reference.Binary("add", 2.0, scale=thing),
            reference.Binary("add", np.ones(5, np.float32)),
            reference.Prelu(thing),
            reference.Sum(dtype=thing),
        ]
    )
    arguments["post_ops"] = Steps([step])


def _is_number(value):
    return hasattr(type(value), "__float__")


def _as_number(x, thing):
    """The reference's values take only plain numbers."""
    return thing if type(x).__name__ == "Traced" else float(meaning_of(thing))


def overflowing_sizes(random, name, arguments, shape):
    """No result of this fits in any memory, however one axis is reduced."""
    vast = np.broadcast_to(np.float32(1), (4,) * 30)
    for key in arguments:
        if key == "srcs" or key in OPERATIONS[name].main:
            arguments[key] = [vast] * 40 if key == "srcs" else vast
    if "weights" in arguments:  # A product may sum over all the axes but two.
        tall = np.broadcast_to(np.float32(1), (2**40, 4))
        arguments["src"], arguments["weights"] = tall, random.choice([tall, tall.T])
    del arguments["out"]


SPOILERS = {
    junk_in_a_parameter: 8,
    junk_in_a_keyword: 8,
    wrong_tensor: 2,
    odd_scale: 0.5,
    wrong_place: 1,
    wrong_layout: 2,
    wrong_out: 3,
    out_over_an_input: 0.5,
    wrong_post_op: 3,
}
"""With how often each is chosen. Those that leave a meaning cost a kernel, and are the rarer."""
