"""One matmul with nearly everything that a matmul can have.

Usage: python examples/quantized_matmul.py [ENGINE]
The default is the first GPU engine that works, or else the CPU.
"""

import sys

import ml_dtypes
import numpy as np

import primforge as pf

engine = sys.argv[1] if len(sys.argv) > 1 else (pf.engines()[1:] or ["cpu"])[0]
random = np.random.default_rng(0)
scale, row = pf.Desc((), "f32"), pf.Desc((None,), "f32")

# Every size is left open, and a call's strides may differ from these.
layer = pf.Matmul(
    pf.Desc((None, None, None), "u8"),
    pf.Desc((1, None, None), "s8"),
    pf.Desc((None,), "bf16"),
    src_scale=scale,
    weights_scale=row,
    dst_scale=scale,
    src_zero_point=3,
    weights_zero_point=-1,
    dst_zero_point=-20,
    post_ops=[pf.post.sum(0.5), pf.post.eltwise("relu")],
    dtype="s8",
    engine=engine,
)

for batch, rows, depth, columns in [(3, 37, 70, 21), (2, 130, 33, 75)]:
    # Both sides are stored transposed, and the one matrix of weights serves the whole batch.
    x = random.integers(0, 8, (batch, depth, rows), np.uint8).swapaxes(1, 2)
    w = random.integers(-4, 4, (1, columns, depth), np.int8).swapaxes(1, 2)
    bias = random.integers(-9, 9, columns).astype(ml_dtypes.bfloat16)
    # The result is transposed too, and lies inside a larger tensor.
    parent = random.integers(-50, 50, (batch, columns + 2, rows + 5), np.int8).swapaxes(1, 2)
    resident = pf.asarray(parent, engine)
    out = resident.subtensor((batch, rows, columns), (0, 0, 0))
    shapes = {"src_scale": (), "weights_scale": (columns,), "dst_scale": ()}
    scales = {name: pf.Tensor(pf.Desc(each, "f32"), engine=engine) for name, each in shapes.items()}
    run = layer.bind(*(pf.asarray(each, engine) for each in (x, w, bias)), out=out, **scales)

    for _ in range(2):
        # The scales change on the device, and the bound call reads them there.
        now = {
            name: np.float32(2.0 ** random.integers(-2, 1, each)) for name, each in shapes.items()
        }
        for name, value in now.items():
            pf.reorder(value, out=scales[name])
        run()
        real = (x - 3.0) @ (w + 1.0) * now["src_scale"] * now["weights_scale"] + bias.astype(float)
        real = np.maximum(real + 0.5 * parent[:, :rows, :columns], 0)
        parent[:, :rows, :columns] = np.rint(real / now["dst_scale"] - 20).clip(-128, 127)
        assert np.array_equal(resident.numpy(), parent)
    print(out)
