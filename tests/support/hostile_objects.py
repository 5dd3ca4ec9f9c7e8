"""The cases of the fuzz in hostile.py that are not calls of a dense primitive."""

import functools
import math
import pickle

import numpy as np

import primforge as pf
from tests.support.compare import assert_same, sample
from tests.support.junk import damaged, junk, malformed_tag, noting
from tests.support.spoiling import PRIMITIVES, class_of, unwritten, valid_call

_LARGEST_READ = 4096


def _use(made):
    """What was accepted must be sound: it prints, and a tensor's elements lie in its buffer."""
    assert repr(made)
    if type(made) is pf.Desc:
        assert pickle.loads(pickle.dumps(made)) == made
        if made.nbytes is not None and made.nbytes <= _LARGEST_READ:
            made = pf.Tensor(made, np.zeros(_LARGEST_READ, np.uint8))
    if type(made) is pf.Tensor and made.desc.nbytes <= _LARGEST_READ:
        shape = made.desc.shape
        if math.prod(size or 1 for size in shape) <= _LARGEST_READ:
            assert made.numpy().shape == shape


@functools.cache
def _entry_points():
    """Each with valid arguments. `from_pointer` trusts its caller, and is left out."""
    desc, array = pf.Desc((4, 4), "f32"), sample((4, 4))
    tensor, primitive = pf.asarray(array), pf.Reorder(desc)
    sparse = {"shape": (4, 4), "dtype": "f32", "nnz": 2, "index_dtype": "s32"}
    box = {"shape": (2, 2), "offsets": (1, 1)}
    buffers = np.ones(2, np.float32), np.int32([0, 1]), np.int32([0, 1])
    return [
        (pf.Desc, {"shape": (4, 4), "dtype": "f32", "layout": "ba"}),
        (pf.Desc, {"shape": (4, 4), "dtype": "f32", "strides": (4, 1), "layout": None}),
        (pf.Desc.of, {"array": array}),
        (pf.Desc.csr, sparse),
        (pf.Desc.coo, sparse),
        (desc.subtensor, box),
        (desc.reshape, {"shape": (2, -1)}),
        (desc.permute, {"axes": (1, 0)}),
        (pf.Tensor, {"desc": desc, "buffer": array, "engine": None}),
        (pf.Tensor, {"desc": pf.Desc.coo((4, 4), "f32"), "buffer": buffers, "engine": None}),
        (tensor.subtensor, box),
        (tensor.__array__, {"dtype": None}),
        (tensor.__dlpack__, {"stream": None, "max_version": (1, 0), "dl_device": None}),
        (pf.asarray, {"x": array, "engine": None}),
        (pf.Engine, {"name": "cpu"}),
        (pf.Stream, {"engine": "cpu", "handle": None}),
        (_set_threads, {"n": 1}),
        (primitive.desc, {"name": "src"}),
        (primitive.source, {"language": "llvm"}),
        (pf.post.Step, {"kind": "prelu", "parameters": (), "tensors": {"": array}}),
        (pf.post.sum, {"scale": 1.0, "zero_point": 0, "dtype": None}),
        (pf.post.custom, {"fn": abs}),
    ]


def _set_threads(n):
    before = pf.get_num_threads()
    try:
        pf.set_num_threads(n)
        return pf.get_num_threads()
    finally:
        pf.set_num_threads(before)


def _spoil(random, key, value):
    if type(value) is tuple and random.random() < 0.5:
        return damaged(value, random)
    return malformed_tag(random) if key == "layout" and random.random() < 0.6 else junk(random)


def call_an_entry_point(random):
    function, arguments = random.choice(_entry_points())
    keys = random.choices(list(arguments), k=random.choice([1, 1, 2]))
    arguments = arguments | {key: _spoil(random, key, arguments[key]) for key in keys}
    with noting(function.__qualname__, arguments):
        try:
            made = function(**arguments)
        except pf.Error:
            return False
        _use(made)
        return True


def describe_vast_tensors(random):
    """A primitive for sizes that no memory holds may be made or refused, and cannot be called."""
    name, sizes = random.choice(PRIMITIVES), [2**20, 2**31, 2**32, 2**40, 2**59, 2**62]
    arguments, shape = valid_call(name)[0], random.choices(sizes, k=2)
    with noting(name, {"shape": shape}):
        try:
            desc = pf.Desc(shape, "f32", strides=random.choice([None, (0, 0), (2**61, 1)]))
            tensors = {key: each for key, each in arguments.items() if np.ndim(each)}
            descs = {key: [desc, desc] if key == "srcs" else desc for key in tensors}
            class_of(name)(**arguments | descs)(**tensors)
        except pf.Error:
            return False
    raise AssertionError(f"{name} for {shape} took small tensors")


def sparse_parts(encoding):
    """The three buffers of a 4 x 4 matrix."""
    values, columns = np.float32([1, 2, 3, 4]), np.int32([0, 3, 1, 2])
    if encoding == "csr":
        return [values, columns, np.int32([0, 2, 2, 3, 4])]
    return [values, np.int32([0, 0, 2, 3]), columns]


def sparse_matrix(encoding, parts):
    return pf.Tensor(getattr(pf.Desc, encoding)((4, 4), "f32", 4), parts)


def _densified(encoding, values, first, second):
    """None if an index breaks a rule."""
    rows, columns = first, second
    if encoding == "csr":
        if second[0] != 0 or second[-1] != len(values) or sorted(second) != list(second):
            return None
        rows, columns = np.repeat(np.arange(4), np.diff(second)), first
    if not all(0 <= index < 4 for index in (*rows, *columns)):
        return None
    dense = np.zeros((4, 4), np.float32)
    np.add.at(dense, (rows, columns), values)
    return dense


def spoil_sparse_indices(random):
    encoding, other, out = random.choice(["csr", "coo"]), sample((4, 4)), unwritten((4, 4))
    parts = sparse_parts(encoding)
    matrix, indices = sparse_matrix(encoding, parts), random.choice(parts[1:])
    indices[random.randrange(len(indices))] = random.choice([-1, 1, 4, 5, 2**31 - 1, -(2**31)])
    step, dense = random.choice([1, -1]), _densified(encoding, *parts)
    sides = [matrix, other][::step]
    ways = [
        lambda: pf.matmul(*sides, out=out),
        lambda: pf.Matmul(*sides)(out=out),
        lambda: _sparse_product(encoding, step).bind(*sides, out=out)(),
    ]
    with noting("matmul", {"encoding": encoding, "parts": parts, "step": step}):
        try:
            random.choices(ways, [4, 1, 4])[0]()
        except pf.InvalidArgument:
            assert dense is None, "sound indices were refused"
            assert (out == 7).all(), "a refused call wrote"
            return False
        assert dense is not None, "bad indices were accepted"
        assert_same(out, np.matmul(*[dense, other][::step]))
        return True


@functools.cache
def _sparse_product(encoding, step):
    return pf.Matmul(*[getattr(pf.Desc, encoding)((4, 4), "f32"), pf.Desc((4, 4), "f32")][::step])


@functools.cache
def _pickled_states():
    """Each class, with a state of it and the tensors that a call would take."""
    array, rows = sample((4, 4)), pf.Desc((None, 4), "f32")
    matrix = sparse_matrix("csr", sparse_parts("csr"))
    steps = [
        pf.post.custom(lambda x, y: pf.math.where(x > 0, pf.math.relu(x), y + 2), array),
        pf.post.binary("add", array, scale=2.0),
        pf.post.eltwise("relu", 0.5),
    ]
    descs = [
        pf.Desc((4, None), "s8", "aB8b"),
        pf.Desc((None, 4), "f32", strides=(8, 2)),
        pf.Desc((4, 4), "f32", strides=(-4, 1)),
        pf.Desc((4, 20), "f32", "aB8b").subtensor((2, 9), (1, 3)),
    ]
    things = [*descs, pf.asarray(array), pf.Tensor(descs[-1]), *steps, pf.post.sum(2.0)]
    states = [(type(each), each.__getstate__(), ()) for each in things]
    for name in PRIMITIVES:
        arguments = valid_call(name)[0]
        key, value = next(iter(arguments.items()))
        value = value[0] if key == "srcs" else value
        desc = pf.Desc((None, *value.shape[1:]), "f32")
        arguments[key] = [desc, *arguments[key][1:]] if key == "srcs" else desc
        states.append((class_of(name), class_of(name)(**arguments).__getstate__(), (value,)))
    return [
        *states,
        (pf.Reorder, pf.Reorder(rows, post_ops=steps, layout="ba").__getstate__(), (array,)),
        (pf.Matmul, pf.Matmul(matrix, pf.Desc((4, None), "f32")).__reduce__()[2], (array,)),
        (pf.Matmul, pf.Matmul(matrix.desc, array).__reduce__()[2], (matrix,)),
    ]


def open_a_damaged_pickle(random):
    """Damage may leave another sound object, so all that is asked of one is that it works."""
    kind, state, tensors = random.choice(_pickled_states())
    state, made = damaged(state, random), object.__new__(kind)
    with noting(f"{kind.__name__}.__setstate__", state if type(state) is dict else {"": state}):
        try:
            made.__setstate__(state)
            if kind is pf.post.Step:
                pf.reorder(sample((4, 4)), post_ops=[made], out=unwritten((4, 4)))
            elif tensors:
                made(*tensors)
        except pf.Error:
            return False
        _use(made)
        return True


CASES = {
    call_an_entry_point: 5,
    describe_vast_tensors: 0.2,
    spoil_sparse_indices: 0.7,
    open_a_damaged_pickle: 3,
}
