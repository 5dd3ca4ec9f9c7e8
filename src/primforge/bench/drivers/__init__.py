"""A driver is a module with a `DRIVER`: its options, its descriptor, and what a problem calls."""

from primforge.bench.drivers import (
    attention,
    batch_norm,
    binary,
    concat,
    convolution,
    deconvolution,
    eltwise,
    group_norm,
    inner_product,
    lacking,
    layer_norm,
    lrn,
    matmul,
    pooling,
    prelu,
    reduction,
    reorder,
    resampling,
    rnn,
    shuffle,
    softmax,
    sum,
)

_MODULES = (
    attention,
    batch_norm,
    binary,
    concat,
    convolution,
    deconvolution,
    eltwise,
    group_norm,
    inner_product,
    layer_norm,
    lrn,
    matmul,
    pooling,
    prelu,
    reduction,
    reorder,
    resampling,
    rnn,
    shuffle,
    softmax,
    sum,
)

IMPLEMENTED = {module.DRIVER.name: module.DRIVER for module in _MODULES}
DRIVERS = {driver.name: driver for driver in lacking.DRIVERS} | IMPLEMENTED
