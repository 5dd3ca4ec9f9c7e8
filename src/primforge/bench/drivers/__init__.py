"""A driver is a module with a `DRIVER`: its options, its descriptor, and what a problem calls."""

from primforge.bench.drivers import (
    binary,
    concat,
    eltwise,
    inner_product,
    lacking,
    layer_norm,
    matmul,
    reduction,
    reorder,
    softmax,
    sum,
)

_MODULES = (
    binary,
    concat,
    eltwise,
    inner_product,
    layer_norm,
    matmul,
    reduction,
    reorder,
    softmax,
    sum,
)

IMPLEMENTED = {module.DRIVER.name: module.DRIVER for module in _MODULES}
DRIVERS = {driver.name: driver for driver in lacking.DRIVERS} | IMPLEMENTED
