"""Sparse descriptions and tensors, other libraries' matrices, pickles, and what is refused."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import primforge as pf
from tests.support.compare import assert_same, sample

ELEMENTS = np.float32([[1, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 4], [5, 0, 0, 0]] * 2)[:6]
RIGHT, LEFT = sample((4, 3)), sample((3, 6))
CSR = pf.Desc.csr((6, 4), "f32")


def buffers():
    rows, columns = np.nonzero(ELEMENTS)
    pointers = np.searchsorted(rows, np.arange(7))
    return ELEMENTS[rows, columns], columns.astype("i4"), pointers.astype("i4")


def matrix():
    return pf.Tensor(CSR, buffers())


def through_a_pickle(value):
    data = pickle.dumps(value)
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert not [text for text in texts if text.startswith("primforge.")]
    return pickle.loads(data)


def test_descriptions():
    descs = [CSR, pf.Desc.coo((6, 4), "f32"), pf.Desc.csr((6, 4), np.float32, 7)]
    descs += [pf.Desc.csr((6, 4), "f32", 7, np.int64), pf.Desc.coo((None, 4), "s4", 0)]
    assert len({*descs, pf.Desc((6, 4), "f32")}) == 6
    for desc in descs:
        assert desc == eval(f"pf.{desc!r}") == through_a_pickle(desc) == pf.Desc.of(desc)
    desc = descs[3]
    assert (desc.encoding, desc.nnz, desc.index_dtype, desc.nbytes) == ("csr", 7, "s64", 140)
    assert CSR.nbytes is None


def test_a_tensor_lies_over_its_buffers():
    values, indices, pointers = buffers()
    tensor = pf.Tensor(pf.Desc.csr((6, 4), "f32", 7), (values, indices.view("u1"), bytes(pointers)))
    assert isinstance(tensor, pf.Tensor) and pf.asarray(tensor) is tensor
    assert (tensor.desc, tensor.data_ptr) == (matrix().desc, values.ctypes.data)
    values *= 2
    for each in (tensor, through_a_pickle(tensor), copy.deepcopy(tensor)):
        assert_same(each.numpy(), 2 * ELEMENTS)
    assert_same(np.asarray(tensor, "f8"), 2 * ELEMENTS.astype("f8"))
    assert_same(pf.Tensor(pf.Desc.coo((2, 2), "f32", 3)).numpy(), np.zeros((2, 2), "f"))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s4", "u64"])
def test_numpy_adds_up_repeats(dtype):
    values = pf.reorder(np.float32([1, 2, 3, 4]), dtype=dtype)
    indices = np.int32([1, 0, 1, 0]), np.int32([0, 1, 0, 0])
    got = pf.Tensor(pf.Desc.coo((2, 2), dtype), (values, *indices)).numpy()
    assert pf.Desc.of(got).dtype == dtype and got.astype("f8").tolist() == [[4, 2], [4, 0]]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("encoding", ["csr", "coo", "csc", "bsr", "dia", "lil", "dok"])
def test_scipy(kind, encoding):
    scipy = pytest.importorskip("scipy.sparse")
    given = getattr(scipy, f"csr_{kind}")(ELEMENTS)
    given = given.tobsr((3, 2)) if encoding == "bsr" else given.asformat(encoding)
    assert_same(pf.matmul(given, RIGHT), ELEMENTS @ RIGHT)
    assert_same(pf.matmul(LEFT, given), LEFT @ ELEMENTS)
    assert_same(pf.asarray(given).numpy(), ELEMENTS)
    assert pf.asarray(given).desc == pf.Desc.of(given)
    primitive = pf.Matmul(pf.Desc.of(given), RIGHT)
    assert type(primitive(given)) is np.ndarray
    if encoding in ("dia", "lil", "dok"):
        with pytest.raises(pf.InvalidArgument, match="Convert it to COO"):
            primitive.bind(given)
        return
    run = primitive.bind(given)
    given.data *= 2
    assert_same(run(), 2 * ELEMENTS @ RIGHT)


@pytest.mark.parametrize("encoding", ["csr", "csc", "bsr"])
@pytest.mark.parametrize("name", ["indices", "indptr"])
@pytest.mark.parametrize("damage", [lambda x: x + 9, lambda x: x[:-1], lambda x: x.astype("f")])
def test_a_damaged_scipy_matrix_is_refused(encoding, name, damage):
    given = pytest.importorskip("scipy.sparse").csr_array(ELEMENTS).asformat(encoding)
    setattr(given, name, damage(getattr(given, name)))
    with pytest.raises(pf.InvalidArgument, match=r"^matmul: src has"):
        pf.matmul(given, RIGHT)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("encoding", ["coo", "csr", "csc", "bsr", "bsc"])
def test_pytorch(encoding):
    torch = pytest.importorskip("torch")
    blocks = {"blocksize": (3, 2)} if encoding.startswith("b") else {}
    layout, right = getattr(torch, f"sparse_{encoding}"), torch.from_numpy(RIGHT).bfloat16()
    given = torch.from_numpy(ELEMENTS).bfloat16().to_sparse(layout=layout, **blocks)
    got = pf.matmul(given.requires_grad_(), right)
    assert got.dtype == torch.bfloat16
    assert_array_equal(got.float(), ELEMENTS @ RIGHT)
    assert_same(pf.matmul(LEFT, given), LEFT @ ELEMENTS)
    assert_array_equal(pf.asarray(given).numpy().astype("f"), ELEMENTS)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorch_repeats_and_other_ranks():
    torch = pytest.importorskip("torch")
    given = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], [1.0, 2.0, 4.0], (2, 2))
    run = pf.Matmul(pf.Desc.of(given), pf.Desc((2,), "f32")).bind(given, torch.ones(2))
    given._values().mul_(2)
    assert run().tolist() == [4, 10]
    for other in (torch.ones(2, 2, 2).to_sparse(), torch.ones(2, 2).to_sparse(1)):
        with pytest.raises(pf.InvalidArgument, match="axes"):
            pf.matmul(other, torch.ones(2))


@pytest.mark.parametrize("weights", [matrix(), CSR], ids=["constant", "described"])
def test_a_primitive_shows_and_pickles_only_what_was_given(weights):
    steps = [pf.post.eltwise("relu")]
    first = pf.Matmul(pf.Desc((None, 6), "f32"), weights, np.ones(4, "f"), post_ops=steps)
    for primitive in (first, through_a_pickle(first), through_a_pickle(copy.deepcopy(first))):
        assert isinstance(primitive, pf.Matmul) and repr(primitive) == repr(first)
        assert primitive.desc("weights") == pf.Desc.of(weights)
        assert primitive.desc("dst") == pf.Desc((None, 4), "f32")
        assert "Desc.csr" in primitive.explain() and "extent" not in primitive.explain()
        assert "sparse_product" in primitive.source() and primitive.implementation
        got = primitive(LEFT, matrix()) if weights is CSR else primitive(LEFT)
        assert_same(got, np.maximum(LEFT @ ELEMENTS + 1, 0))
    with pytest.raises(AttributeError, match="immutable"):
        first.anything = 1


def test_the_indices_in_a_pickle_are_checked_again():
    data = pickle.dumps(pf.Matmul(matrix(), pf.Desc.of(RIGHT)))
    indices = buffers()[1]
    assert data.count(indices.tobytes()) == 1
    with pytest.raises(pf.InvalidArgument, match="indices"):
        pickle.loads(data.replace(indices.tobytes(), (indices + 4).tobytes()))


class Doubled(pf.Matmul):
    def __call__(self, *tensors):
        return 2 * super().__call__(*tensors)


def test_a_subclass_keeps_its_methods():
    primitive = through_a_pickle(Doubled(matrix(), pf.Desc.of(RIGHT)))
    assert_same(primitive(RIGHT), 2 * ELEMENTS @ RIGHT)


def described(desc=CSR):
    return pf.Matmul(desc, RIGHT)


INVALID = [
    ("two axes", lambda: pf.Desc.csr((2,), "f32")),
    ("nnz", lambda: pf.Desc.coo((2, 2), "f32", -1)),
    ("nnz", lambda: pf.Desc.coo((2, 2), "f32", 1.5)),
    ("s32 or s64", lambda: pf.Desc.csr((2, 2), "f32", 1, "u8")),
    ("reshape", lambda: CSR.reshape((4, 6))),
    ("subtensor", lambda: matrix().subtensor((1, 1), (0, 0))),
    ("fixed sizes", lambda: pf.Tensor(CSR)),
    ("three arrays", lambda: pf.Tensor(CSR, buffers()[:2])),
    ("6 pointers", lambda: pf.Tensor(CSR, (*buffers()[:2], buffers()[2][:-1]))),
    ("one row of s64", lambda: pf.Tensor(pf.Desc.csr((6, 4), "f32", 7, "s64"), buffers())),
    ("no values", lambda: pf.matmul(CSR, RIGHT)),
    (r"src is \(6, 4\) and weights is \(3, 6\)", lambda: pf.matmul(matrix(), LEFT)),
    (r"src is \(3, 6\) and weights is \(3, 4\)", lambda: pf.Matmul(LEFT, CSR.coo((3, 4), "f32"))),
    ("src_zero_point", lambda: pf.matmul(matrix(), RIGHT, src_zero_point=1)),
    ("src_scale", lambda: pf.matmul(matrix(), RIGHT, src_scale=np.ones(7, "f"))),
    ("Pass a sparse matrix", lambda: described()(ELEMENTS)),
    ("src is missing", lambda: described()()),
    ("2 are given by position", lambda: described()(matrix(), RIGHT)),
    ("indices is not one of them", lambda: described()(matrix(), indices=[9])),
    ("varies as None", lambda: described(pf.Desc.csr((6, 4), "f32", 8))(matrix())),
    ("varies as None", lambda: described(pf.Desc.csr((5, 4), "f32"))(matrix())),
    ("Convert it", lambda: described(pf.Desc.coo((6, 4), "f32"))(matrix())),
    ("Convert it", lambda: described(pf.Desc.csr((6, 4), "f16"))(matrix())),
]
UNSUPPORTED = [
    lambda: pf.matmul(matrix(), matrix()),
    lambda: pf.Matmul(CSR, pf.Desc.csr((4, 4), "f32")),
    lambda: pf.matmul(ELEMENTS, np.eye(4, dtype="f"), matrix()),
    lambda: pf.matmul(ELEMENTS, np.eye(4, dtype="f"), out=matrix()),
    lambda: pf.Matmul(pf.Desc.of(ELEMENTS), RIGHT)(matrix()),
    lambda: pf.softmax(matrix()),
    lambda: pf.Softmax(CSR),
    lambda: pf.reorder(ELEMENTS, layout=CSR),
    lambda: pf.Tensor(pf.Desc((1,), "f32"), matrix()),
]


@pytest.mark.parametrize("words, attempt", INVALID)
def test_invalid(words, attempt):
    with pytest.raises(pf.InvalidArgument, match=words):
        attempt()


@pytest.mark.parametrize("attempt", UNSUPPORTED)
def test_nothing_else_takes_a_sparse_tensor(attempt):
    with pytest.raises(pf.Unsupported, match="is sparse, and only one of src and weights"):
        attempt()


def test_more_rows_than_memory():
    empty = np.empty(0, "i4")
    huge = pf.Tensor(pf.Desc.coo((2**55, 4), "f32"), (np.empty(0, "f"), empty, empty))
    for attempt in (lambda: pf.matmul(huge, RIGHT), huge.numpy):
        with pytest.raises(pf.OutOfMemory):
            attempt()
