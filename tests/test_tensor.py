"""`Tensor`: allocation, buffers, views and export."""

import array
import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import primforge as pf
from primforge import Desc, Tensor
from primforge.api.interchange import ingest
from primforge.api.memory import address_of, allocate
from primforge.core.dtypes import DTYPES


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


class Offer:
    """A producer that exports a tensor with fixed options."""

    def __init__(self, tensor, **options):
        self.tensor, self.options = tensor, options

    def __dlpack__(self, **_):
        return self.tensor.__dlpack__(**self.options)


@pytest.mark.parametrize("nbytes", [0, 1, 100, 1 << 20])
def test_allocations_are_aligned(nbytes):
    block = allocate(nbytes)
    assert block.shape == (nbytes,) and address_of(block) == block.ctypes.data
    assert nbytes == 0 or address_of(block) % 64 == 0


def test_a_failed_allocation_is_out_of_memory():
    with pytest.raises(pf.OutOfMemory):
        Tensor(Desc((2**60,), "f32"))
    with pytest.raises(pf.OutOfMemory):
        allocate(2**70)


@pytest.mark.parametrize("name", [name for name, row in DTYPES.items() if row.bits >= 8])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_a_new_tensor_is_zero_and_survives_dlpack(name, shape):
    tensor = Tensor(Desc(shape, name, "xba"))
    values = tensor.numpy()
    assert (values.shape, values.dtype) == (shape, DTYPES[name].numpy)
    assert not any(values.tobytes()) and tensor.engine == pf.Engine("cpu")
    assert pf.asarray(Offer(tensor, max_version=(1, 0))).desc == tensor.desc


def test_only_the_documented_members_are_public():
    names = {name for name in dir(Tensor) if not name.startswith("_")}
    assert names == {"desc", "engine", "data_ptr", "subtensor", "numpy", "from_pointer"}


@pytest.mark.parametrize(
    "present",
    [
        lambda x: x,
        lambda x: x.transpose(1, 0, 2),
        lambda x: x[::-1],
        lambda x: x.view(np.complex64),
        memoryview,
        pf.asarray,
        lambda x: Offer(x, max_version=(1, 0)),
    ],
)
def test_a_buffer_is_used_in_place(present):
    x = counting(2, 3, 4)
    tensor = Tensor(Desc((4, 6), "f32", "ba"), present(x))
    assert tensor.data_ptr == x.ctypes.data
    tensor.numpy()[1, 0] = -1
    assert x[0, 0, 1] == -1
    with pytest.raises(pf.InvalidArgument, match=r"96 bytes.*needs 100"):
        Tensor(Desc((25,), "f32"), present(x))


def test_python_buffers():
    assert not Tensor(Desc(2, "u8"), b"abc").numpy().flags.writeable
    assert Tensor(Desc(0, "u8"), b"").numpy().size == 0
    assert_array_equal(Tensor(Desc(2, "s16"), array.array("h", [4, 5])), [4, 5])
    growing = bytearray(4)
    tensor = Tensor(Desc(4, "u8"), growing)
    with pytest.raises(BufferError):
        growing.extend(bytes(1000))
    assert tensor.numpy().flags.writeable


@pytest.mark.parametrize(
    "buffer",
    [
        [0] * 64,
        "text" * 64,
        7,
        Tensor,
        np.zeros(64, "f")[::2],
        np.broadcast_to(np.float32(0), 64),
        memoryview(bytes(64))[::2],
        np.zeros(64, object),
        memoryview(np.zeros(64, object)),
        np.zeros(64, np.dtype("f").newbyteorder()),
        np.zeros(64, ml_dtypes.int4),
        Tensor(Desc((8, 8), "f32")).subtensor((4, 4), (1, 1)),
        Tensor(Desc(64, "u4")).subtensor(32, 1),
    ],
    ids=type,
)
def test_what_is_no_buffer_is_refused(buffer):
    with pytest.raises(pf.InvalidArgument, match=r"^buffer"):
        Tensor(Desc(4, "u8"), buffer)


@pytest.mark.parametrize("desc", [Desc((None,), "f32"), Desc(2, "f32", "any"), np.ones(2), None])
def test_memory_needs_a_settled_description(desc):
    with pytest.raises(pf.InvalidArgument, match=r"^desc"):
        Tensor(desc)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, ::2], np.s_[1:, ::-1]])
def test_subtensors_share_the_parents_memory(index):
    x = counting(5, 8)[index]
    parent = pf.asarray(x)
    desc = parent.desc.subtensor((2, 3), (1, 1))
    for part in (parent.subtensor((2, 3), (1, 1)), Tensor(desc, parent)):
        assert_array_equal(part, x[1:3, 1:4])
        assert part.desc == desc and part.data_ptr == x[1:, 1:].ctypes.data
        assert_array_equal(np.from_dlpack(part), x[1:3, 1:4])
    assert parent.subtensor((0, 0), x.shape).numpy().shape == (0, 0)


def test_blocks_that_are_only_strides_are_viewed():
    memory = counting(32)
    tensor = Tensor(Desc((1, 3, 2, 2), "f32", "nChw8c"), memory)
    assert np.shares_memory(tensor.numpy(), memory)
    assert_array_equal(np.from_dlpack(tensor)[0], memory.reshape(2, 2, 8).transpose(2, 0, 1)[:3])


def test_a_blocked_tensor_gives_its_logical_values():
    memory = counting(3, 5, 4)
    tensor, want = Tensor(Desc((5, 10), "f32", "Ba4b"), memory), np.hstack(memory)[:, :10]
    for got in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert_array_equal(got, want)
    assert_array_equal(tensor.subtensor((2, 6), (1, 3)), want[1:3, 3:9])
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, copy=False)
    with pytest.raises(BufferError, match="copy"):
        tensor.__dlpack__(copy=False)


def test_4_bit_arrays_are_packed_low_half_first():
    tensor = pf.asarray(np.array([1, -2, 3, 4, 5], ml_dtypes.int4))
    assert Tensor(Desc(2, "u8"), tensor).numpy().tobytes() == b"\xe1\x43"
    assert tensor.numpy().dtype == ml_dtypes.int4
    for first in (1, 2):
        again = pf.asarray(Offer(tensor.subtensor(3, first)))
        assert again.numpy().tolist() == [1, -2, 3, 4, 5][first : first + 3]


def test_the_array_protocol_copies_only_on_request():
    x = counting(2, 3)
    tensor = pf.asarray(x)
    assert pf.asarray(tensor) is tensor and np.shares_memory(np.asarray(tensor, copy=False), x)
    for copied in (np.array(tensor), np.asarray(tensor, "f8"), np.from_dlpack(tensor, copy=True)):
        assert_array_equal(copied, x)
        assert not np.shares_memory(copied, x)
    assert pf.asarray([1, 2]).numpy().flags.writeable


def test_negative_strides_are_exported_only_on_request():
    x = counting(4)[::-1]
    assert np.from_dlpack(pf.asarray(x)).strides == (4,)
    view = np.from_dlpack(pf.asarray(x), copy=False)
    assert view.strides == (-4,) and np.shares_memory(view, x)


def test_export_keeps_a_tensor_read_only():
    tensor = Tensor(Desc(4, "u8"), b"abcd")
    assert not np.from_dlpack(tensor).flags.writeable
    assert not ingest(Offer(tensor, max_version=(1, 0)), "src").array.flags.writeable
    for options in ({}, {"stream": 1}, {"dl_device": (2, 0)}, {"max_version": 1}):
        with pytest.raises(BufferError) as caught:
            tensor.__dlpack__(**options)
        assert isinstance(caught.value, pf.Error)


@pytest.mark.parametrize("take", [Tensor.__dlpack__, np.from_dlpack, Tensor.numpy])
def test_memory_lives_as_long_as_its_last_user_on_any_thread(take):
    x = counting(4)
    held = [take(Tensor.from_pointer(Desc(4, "f32"), x.ctypes.data, 16, owner=x))]
    alive = weakref.ref(x)
    del x
    gc.collect(0)
    assert alive() is not None
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert alive() is None


def test_exports_may_outlive_the_interpreter():
    script = (
        "import sys, numpy as np, primforge as pf; t = pf.Tensor(pf.Desc(4, 'f32'));"
        "sys.kept = [np.from_dlpack(t), t.__dlpack__()]; sys.kept.append(sys.kept)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("address", "nbytes"), [(0, 16), (-8, 16), (2**64, 16), (None, 16), (64, 15), (64, 16.0)]
)
def test_from_pointer_checks_what_it_can(address, nbytes):
    with pytest.raises(pf.InvalidArgument):
        Tensor.from_pointer(Desc(4, "f32"), address, nbytes)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_pickling(protocol):
    whole = pf.asarray(counting(100, 8)[:, ::-1])
    for tensor in (whole, whole.subtensor((1, 3), (90, 2)), whole.subtensor((0, 3), (1, 2))):
        for twin in (pickle.loads(pickle.dumps(tensor, protocol)), copy.deepcopy(tensor)):
            assert twin.desc == tensor.desc and not np.shares_memory(twin, tensor)
            assert_array_equal(twin, tensor)
    nibbles = Tensor(Desc(6, "u4"), b"\x21\x43\x65").subtensor(2, 3)
    assert ingest(pickle.loads(pickle.dumps(nibbles)), "src").array.tobytes() == b"\0\x43\x65"
