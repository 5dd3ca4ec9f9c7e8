"""Arrays in and out. Memory is read the way a kernel does: a pointer plus the layout's offsets."""

import array
import ctypes
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import primforge as pf
from primforge.api import dlpack
from primforge.api.interchange import exporter, ingest, needs_copy
from primforge.api.memory import Memory, address_of, allocate
from primforge.core.dtypes import DTYPES, F32, S4, unpacked
from primforge.core.layout import Arrangement, Layout

X = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = [X, X.T, X[::-1, ::-2], X[1:3, 2:], X[:0], X[1, 1, ...], np.broadcast_to(X[:, :1], (4, 5))]
WHOLE_BYTE_TYPES = [row for row in DTYPES.values() if row.bits >= 8]


def read(memory):
    dtype, layout, array = memory
    size, contents = dtype.numpy.itemsize, b""
    for index in np.ndindex(layout.shape):
        offsets = [each.offset_of(i) for each, i in zip(layout.dimensions, index, strict=True)]
        address = address_of(array) + size * (layout.offset + sum(offsets))
        contents += ctypes.string_at(address, size)
    return np.frombuffer(contents, dtype.numpy).reshape(layout.shape)


def result(dtype, layout):
    return Memory(dtype, layout, allocate(dtype.bytes_for(layout.span()[1]), zeroed=True))


class Producer:
    """Offers an array through DLPack alone, with any of the capsule's fields replaced."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return self.fields.get("device_type", 1), 0

    def __dlpack__(self, max_version=None):
        capsule = self.array.__dlpack__(max_version=max_version)
        tensor, header = dlpack._open(capsule)
        for name, value in self.fields.items():
            setattr(header if name in ("major", "flags") else tensor, name, value)
        return capsule


class LegacyProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


class Broken:
    def __dlpack__(self, **_):
        raise RuntimeError("not today")


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("present", [lambda x: x, Producer, Convertible, pf.asarray, np.ma.array])
def test_views_are_used_in_place(view, present):
    memory = ingest(present(view), "src")
    assert_array_equal(read(memory), view, strict=True)
    assert memory.array.flags.writeable == view.flags.writeable and not needs_copy(present(view))
    assert view.size == 0 or address_of(memory.array) + 4 * memory.layout.offset == address_of(view)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_numpy_type(dtype):
    x = np.ones(3, dtype.numpy)
    assert ingest(x, "src") == (unpacked(dtype), Layout.row_major((3,)), x)
    assert ingest(x[0], "src")[:2] == (unpacked(dtype), Layout(()))


def test_only_swapped_bytes_and_fractional_strides_are_copied():
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    assert ingest(unaligned, "src").array is unaligned and not needs_copy(unaligned)
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = X
    for awkward in (records["value"], X.astype(X.dtype.newbyteorder())):
        assert needs_copy(awkward) and needs_copy(Convertible(awkward))
        assert_array_equal(read(ingest(awkward, "src")), X)
    assert not needs_copy(records["value"][:1, :1])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "f64"),
        (True, "boolean"),
        (2**63, "u64"),
        ([[1, 2]], "s64"),
        ((), "f64"),
        (array.array("h", [1]), "s16"),
        (bytearray(b"ab"), "u8"),
    ],
)
def test_lists_scalars_and_buffers(value, dtype):
    memory = ingest(value, "src")
    assert memory.dtype.name == dtype
    assert memory.array.flags.writeable == isinstance(value, array.array | bytearray)
    assert_array_equal(read(memory), value)
    assert type(exporter(value)(result(F32, Layout(())))) is np.ndarray


@pytest.mark.parametrize(
    "value",
    [
        None,
        "text",
        {1: 2},
        1j,
        2**64,
        pytest.param(10**5000, id="endless"),
        [[1], [1, 2]],
        [None],
        np.ndarray,
        pf.Desc(2, "f32"),
        np.zeros(2, "M8[s]"),
        np.zeros(2, [("a", "f4")]),
        np.zeros(2, ml_dtypes.float8_e4m3fnuz),
        np.zeros((1,) * 33),
        np.ma.array([1, 2], mask=[0, 1]),
        Broken(),
        Producer(np.zeros((1,) * 33)),
        Producer(np.zeros(2, np.complex64)),
        Producer(X, lanes=2),
        Producer(X, major=2),
        Producer(X, data=0),
    ],
    ids=type,
)
def test_refusals_name_the_argument(value):
    assert not needs_copy(value)
    with pytest.raises(pf.InvalidArgument, match=r"^weights"):
        ingest(value, "weights")


def test_a_list_that_contains_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(pf.InvalidArgument, match="depth"):
        ingest(endless, "src")


def test_the_corners_of_dlpack():
    shifted = Producer(X[:2], byte_offset=48, strides=None)
    assert_array_equal(read(ingest(shifted, "src")), X[2:])
    legacy = ingest(LegacyProducer(X), "src")
    assert_array_equal(read(legacy), X)
    assert not legacy.array.flags.writeable
    nibbles = np.zeros(4, np.int8)
    assert ingest(Producer(nibbles, bits=4), "src").dtype is S4
    assert ingest(Producer(nibbles, bits=4, flags=4), "src").dtype is unpacked(S4)
    with pytest.raises(pf.EngineUnavailable, match=r"^src"):
        ingest(Producer(X, device_type=10), "src")


def test_a_producers_memory_is_released_with_ours():
    x = X.copy()
    memory, alive = ingest(Producer(x), "src"), weakref.ref(x)
    del x
    assert alive() is not None
    del memory
    assert alive() is None


def test_results_are_of_the_sources_library_if_it_can_express_them():
    plain = result(F32, Arrangement((1, 0)).layout((4, 6)))
    got = exporter(X)(plain)
    assert got.flags.f_contiguous and got.shape == (4, 6) and np.shares_memory(got, plain.array)
    assert type(exporter(pf.asarray(X))(plain)) is type(exporter(Producer(X))(plain)) is pf.Tensor
    blocked = result(F32, Arrangement((0,), ((0, 8),)).layout((8,)))
    for memory in (blocked, result(S4, Layout.row_major((3,)))):
        assert type(exporter(X)(memory)) is pf.Tensor


def test_array_api_libraries_get_their_own_arrays_back():
    class Library(Producer):
        def __array_namespace__(self):
            return self

        def from_dlpack(self, tensor):
            values = np.from_dlpack(tensor)
            return Library(values.astype("f4") if values.dtype == "f8" else values)

    present, layout = exporter(Library(X)), Layout.row_major((3,))
    assert type(present(result(F32, layout))) is Library
    for lacking in ("f64", "bf16"):
        assert type(present(result(DTYPES[lacking], layout))) is pf.Tensor


def test_sparse_is_not_taken_for_dense():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(pf.Unsupported, match="toarray"):
        ingest(sparse.csr_array(X), "src")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", WHOLE_BYTE_TYPES, ids=str)
def test_pytorch_in_and_out(torch, dtype):
    want = (X % 2 + 1).astype(dtype.numpy).T[1:]
    tensor = torch.from_dlpack(pf.asarray(want))
    assert tensor.dtype == getattr(torch, dtype.numpy.name)
    assert tensor.float().tolist() == want.astype("f4").tolist()
    for memory in (ingest(tensor, "src"), ingest(Producer(tensor), "src")):
        assert memory.dtype is dtype and address_of(memory.array) == address_of(want)
        assert read(memory).tobytes() == want.tobytes()
    for shape in [(), (0, 2), (2, 3)]:
        memory = result(dtype, Arrangement(tuple(range(len(shape)))[::-1]).layout(shape))
        got = exporter(tensor)(memory)
        assert (got.dtype, got.shape) == (tensor.dtype, shape)
        assert pf.Desc.of(got).shape == shape
    assert got.data_ptr() == address_of(memory.array) and got.stride() == (1, 2)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_pytorch_gradients_and_lazy_negation(torch, name):
    weights = torch.nn.Parameter(torch.ones(3, dtype=getattr(torch, name)))
    assert address_of(ingest(weights, "src").array) == weights.data_ptr()
    negated = torch._neg_view(weights)
    assert needs_copy(negated) and read(ingest(negated, "src")).tolist() == [-1] * 3
    assert pf.Tensor(pf.Desc(3, name), weights).data_ptr == weights.data_ptr()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_pytorch_cannot_give_or_take(torch):
    for tensor in (
        torch.ones(2, device="meta"),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.zeros(2, dtype=torch.float8_e5m2fnuz),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    ):
        with pytest.raises(pf.InvalidArgument, match=r"^src"):
            ingest(tensor, "src")
    with pytest.raises(pf.Unsupported, match="to_dense"):
        ingest(torch.eye(2).to_sparse(), "src")
    backwards = result(F32, Layout.strided((3,), (-1,), 2))
    assert type(exporter(torch.ones(1))(backwards)) is pf.Tensor


def test_jax_in_and_out():
    jax = pytest.importorskip("jax")
    x = jax.device_put(X.astype(ml_dtypes.bfloat16), jax.devices("cpu")[0])
    memory = ingest(x, "src")
    assert_array_equal(read(memory).astype("f4"), X)
    assert address_of(memory.array) == x.unsafe_buffer_pointer()
    assert not memory.array.flags.writeable
    assert ingest(x.astype("int4"), "src").dtype.name == "s4"
    for name in ("f32", "bf16", "f8_e4m3", "boolean"):
        assert isinstance(exporter(x)(result(DTYPES[name], Layout.row_major((2, 3)))), jax.Array)
    assert pf.Desc.of(exporter(x)(result(DTYPES["s64"], Layout.row_major((2,))))).dtype == "s64"
