"""The caller's own OpenCL context, queue, buffers and arrays."""

import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse

import primforge as pf
from primforge.api import dispatch
from primforge.api.engines import device_of
from tests.support.compare import assert_same, sample

pytestmark = pytest.mark.parametrize("device", ["opencl"], indirect=True)
X, W = sample((37, 20)), sample((20, 12), seed=1)


@pytest.fixture
def opencl(device):
    import pyopencl
    import pyopencl.array

    return pyopencl


@pytest.fixture
def queue(opencl):
    return opencl.CommandQueue(opencl.Context([device_of("opencl").native]))


def test_arrays_are_used_in_place_on_their_own_queue(opencl, queue):
    x = opencl.array.to_device(queue, X)
    for result in (pf.matmul(x, W), pf.Matmul(pf.Desc.of(x), W, engine="opencl")(x)):
        assert isinstance(result, opencl.array.Array)
        assert result.queue == queue
        assert_same(result.get(), X @ W)
    pf.eltwise(x[3:, ::2], "abs", out=x[3:, ::2])
    wanted = X.copy()
    wanted[3:, ::2] = abs(X[3:, ::2])
    assert_same(x.get(), wanted)


def test_buffers_and_an_adopted_queue(opencl, queue):
    stream, flags = pf.Stream("opencl", queue), opencl.mem_flags
    source = opencl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=X)
    result = opencl.Buffer(queue.context, flags.READ_WRITE, 37 * 12 * 4)
    x, out = pf.Tensor(pf.Desc.of(X), source), pf.Tensor(pf.Desc((37, 12), "f32"), result)
    assert stream.handle == queue
    assert x.engine == stream.engine == pf.Engine(queue.context) != pf.Engine("opencl")
    pf.matmul(x, W, out=out, stream=stream)
    opencl.enqueue_copy(queue, got := np.empty((37, 12), "f"), result)
    assert_same(got, X @ W)
    again = pf.Tensor.from_pointer(out.desc, out.data_ptr, result.size, engine="opencl")
    assert_same(again.numpy(), X @ W)
    with pytest.raises(pf.InvalidArgument, match="read-only"):
        pf.reorder(X, out=x)
    with pytest.raises(pf.InvalidArgument, match="another OpenCL context"):
        pf.matmul(x, pf.asarray(W, "opencl"))


def test_a_buffer_over_misaligned_host_memory(opencl, queue):
    host = np.arange(4097, dtype="f")[1:]
    buffer = opencl.Buffer(queue.context, opencl.mem_flags.USE_HOST_PTR, hostbuf=host)
    assert_same(pf.reorder(pf.Tensor(pf.Desc.of(host), buffer)).numpy(), host)


def test_a_queue_must_be_in_order(opencl, queue):
    with pytest.raises(pf.InvalidArgument, match=r"must be a pyopencl\.CommandQueue"):
        pf.Stream("opencl", queue.int_ptr)
    unordered = opencl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(pf.InvalidArgument, match="out of order"):
        pf.Stream("opencl", opencl.CommandQueue(queue.context, properties=unordered))


@pytest.mark.parametrize("threads", [1, 64])
def test_a_device_with_small_groups(queue, threads):
    engine = pf.Engine(queue.context)
    runtime = device_of(engine)
    runtime.capabilities = dataclasses.replace(runtime.capabilities, group_threads=threads)
    dispatch.reset()
    assert_same(pf.reorder(X, layout="ba", engine=engine), X)
    assert_same(pf.reduction(X, "sum", 0, engine=engine), X.sum(0))
    assert_same(pf.matmul(X, W, engine=engine), X @ W)
    np.testing.assert_allclose(pf.softmax(X, engine=engine), pf.softmax(X), 1e-6)


def test_an_array_s_own_queue_is_ordered_both_ways(opencl, queue):
    other, size = opencl.CommandQueue(queue.context), 1 << 23
    source, out = opencl.array.zeros(queue, size, "f"), opencl.array.zeros(other, size, "f")
    wrapped = pf.asarray(source)
    for value in range(1, 4):
        opencl.enqueue_fill_buffer(queue, source.data, np.float32(value), 0, source.nbytes)
        pf.reorder(wrapped, out=out, stream=pf.Stream(wrapped.engine))
        assert (out.get() == value).all()


def test_a_bare_buffer_is_told_to_become_a_tensor(opencl, queue):
    with pytest.raises(pf.InvalidArgument, match=r"pf\.Tensor\(desc, buffer\)"):
        pf.reorder(opencl.array.to_device(queue, X).data)


def test_a_context_serves_as_an_engine(opencl, queue):
    assert pf.asarray(pf.asarray(X, "opencl"), queue.context).engine == pf.Engine(queue.context)
    primitive = pf.Matmul(pf.Desc.of(X), W, engine=queue.context)
    assert_same(pickle.loads(pickle.dumps(primitive))(X), X @ W)


def test_sparse_products_in_the_caller_s_context(opencl, queue):
    matrix, w = scipy.sparse.csr_array(X * (X > 2)), opencl.array.to_device(queue, W)
    wanted, stream = matrix @ W, pf.Stream("opencl", queue)
    assert_same(pf.matmul(matrix, w, engine="opencl").get(), wanted)
    assert_same(pf.matmul(matrix, W, engine="opencl", stream=stream), wanted)
    assert_same(
        pf.Matmul(pf.Desc.of(matrix), pf.Desc.of(w), engine="opencl")(matrix, w).get(), wanted
    )
    parts = [
        opencl.array.to_device(queue, each) for each in (matrix.data, matrix.indices, matrix.indptr)
    ]
    assert_same(pf.matmul(pf.Tensor(pf.Desc.csr(X.shape, "f32"), parts), w).get(), wanted)
    with pytest.raises(pf.InvalidArgument, match="f64"):
        pf.Tensor(
            pf.Desc.of(matrix), [opencl.array.to_device(queue, matrix.data.astype("d")), *parts[1:]]
        )
