"""The caller's own OpenCL context, queue, buffers and arrays."""

import dataclasses

import numpy as np
import pytest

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
