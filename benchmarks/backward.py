"""Time the backward passes of norms, softmax, activations and more beside PyTorch's, on the CPU.

    python benchmarks/backward.py [--threads N] [--dtype f32|bf16] [SUITE ...]

A ratio is PyTorch's time over ours. Both sides reuse what the forward pass saved. Ours is a bound
call, and PyTorch's results come from a heap that keeps its pages. For images, each side takes the
faster of NCHW and channels-last. The exit status is 1 if the mean of a suite that has a goal misses
it.
"""

import argparse
import ctypes
import statistics
import sys

import torch
from torch.nn import functional

import primforge as pf
from attention import seconds

GOALS = {"norms": 1.2, "softmax": 1.2, "activations": 1.2}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
ACTIVATIONS = {
    "relu": functional.relu,
    "gelu_erf": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "swish": functional.silu,
    "tanh": torch.tanh,
}


def layer_norm(*shape):
    def theirs(x, *affine):
        return functional.layer_norm(x, shape[-1:], *affine)

    return "layer_norm", {"src": shape, "scale": shape[-1:], "shift": shape[-1:]}, {}, theirs


def channel_norm(*shape, groups=0):
    def theirs(x, *affine):
        if groups:
            return functional.group_norm(x, groups, *affine)
        return functional.batch_norm(x, None, None, *affine, training=True)

    shapes = {"src": shape, "scale": shape[1:2], "shift": shape[1:2]}
    return (
        ("group_norm", shapes, {"groups": groups}, theirs)
        if groups
        else ("batch_norm", shapes, {}, theirs)
    )


def softmax(*shape, log=False):
    function = torch.log_softmax if log else torch.softmax
    return "softmax", {"src": shape}, {"log": log}, lambda x: function(x, -1)


def pooling(algorithm, kernel, strides, padding, *shape):
    function = functional.max_pool2d if algorithm == "max" else functional.avg_pool2d
    keywords = {"algorithm": algorithm, "kernel": kernel, "strides": strides, "padding": padding}
    return "pooling", {"src": shape}, keywords, lambda x: function(x, kernel, strides, padding)


def resampling(algorithm, size, *shape):
    mode = "bilinear" if algorithm == "linear" else "nearest-exact"
    keywords = {"algorithm": algorithm, "sizes": size}
    return (
        "resampling",
        {"src": shape},
        keywords,
        lambda x: functional.interpolate(x, size, mode=mode),
    )


def attention(*shape, causal=False):
    def theirs(*tensors):
        return functional.scaled_dot_product_attention(*tensors, is_causal=causal)

    return "attention", dict.fromkeys(("query", "key", "value"), shape), {"causal": causal}, theirs


SUITES = {
    "norms": [
        layer_norm(1024, 384),
        layer_norm(4096, 768),
        layer_norm(512, 4096),
        channel_norm(8, 64, 56, 56),
        channel_norm(8, 512, 28, 28),
        channel_norm(8, 2048, 7, 7),
        channel_norm(2, 320, 32, 32, groups=32),
        channel_norm(8, 128, 56, 56, groups=32),
    ],
    "softmax": [
        softmax(96, 128, 128),
        softmax(12, 512, 512),
        softmax(256, 1000, log=True),
        softmax(128, 30522, log=True),
    ],
    "activations": [
        ("eltwise", {"src": shape}, {"algorithm": algorithm}, function)
        for algorithm, function in ACTIVATIONS.items()
        for shape in ((128, 1536), (2048, 3072))
    ],
    "windows": [
        pooling("max", 3, 2, 1, 8, 64, 112, 112),
        pooling("max", 2, 2, 0, 8, 128, 56, 56),
        pooling("avg_include_padding", 3, 1, 1, 8, 256, 28, 28),
        pooling("avg_include_padding", 7, 7, 0, 8, 2048, 7, 7),
        resampling("nearest", 64, 4, 128, 32, 32),
        resampling("linear", 64, 4, 128, 32, 32),
    ],
    "attention": [
        attention(8, 12, 128, 32),
        attention(2, 12, 512, 64),
        attention(1, 12, 1024, 64, causal=True),
        attention(1, 4, 2048, 128, causal=True),
    ],
}


def sides(case, dtype, channels_last):
    name, shapes, keywords, function = case

    def laid_out(tensor):
        is_image = channels_last and tensor.ndim == 4
        return tensor.to(dtype, memory_format=torch.channels_last if is_image else None)

    tensors = {key: laid_out(torch.randn(shape)) for key, shape in shapes.items()}
    leaves = [each.detach().requires_grad_() for each in tensors.values()]
    result = function(*leaves)
    gradient, node = laid_out(torch.randn(result.shape)), result.grad_fn
    saved = getattr(pf, name)(**tensors, **keywords, save=True)
    descs, kept = (
        {key: pf.Desc.of(it) for key, it in each.items()} for each in (tensors, vars(saved))
    )
    backward = getattr(pf, f"{name.title().replace('_', '')}Backward")
    primitive = backward(pf.Desc.of(gradient), **descs, **keywords, saved=kept)
    ours = primitive.bind(gradient, **tensors, saved=saved)
    # The node itself, so that PyTorch does not pay for its engine.
    absent = [None] * (len(node._input_metadata) - 1)
    theirs = torch.no_grad()(lambda: node(gradient, *absent))
    wanted = torch.autograd.grad(result, leaves, gradient, retain_graph=True)
    for key, each in zip(tensors, wanted, strict=True):
        error = (getattr(ours(), key) - each).abs().max() / each.abs().max()
        assert error < (1e-4 if dtype is torch.float32 else 0.2), (name, key, error)
    return ours, theirs


def ratio(case, dtype):
    name, shapes, keywords, _ = case
    shape = next(iter(shapes.values()))
    layouts = (False, True) if len(shape) == 4 and name != "attention" else (False,)
    pairs = [sides(case, dtype, each) for each in layouts]
    rounds = [[[seconds(call) for call in pair] for pair in pairs] for _ in range(3)]
    times = torch.tensor(rounds).median(0).values * 1e3
    ours, theirs = times.min(0).values.tolist()
    each_layout = " ".join(f"{own:.3f}/{other:.3f}" for own, other in times.tolist())
    print(f"{theirs / ours:6.2f}  {name} {shape} {keywords or ''}  ms: {each_layout}", flush=True)
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    options, missed = parser.parse_args(), False
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {min(unknown)}")
    for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, 1 << 30)
    pf.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    dtype = torch.float32 if options.dtype == "f32" else torch.bfloat16
    for name in options.suites or SUITES:
        ratios = [ratio(case, dtype) for case in SUITES[name]]
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: mean {mean:.2f}, worst {min(ratios):.2f}")
        missed |= mean < GOALS.get(name, 0)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
