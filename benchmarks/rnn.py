"""Time recurrent networks beside PyTorch's, on the CPU or with `--engine cuda`.

    python benchmarks/rnn.py [--threads N] [--cell lstm|gru] [--dtype f32|bf16] [--training]

A ratio is PyTorch's time over ours. One layer takes as many channels as it gives. Inference is by
a `pf.Rnn` with constant weights, unless `--function` asks for `pf.rnn`; training is both passes,
by the functions. The exit status is 1 if a case of inference on the CPU misses the goal.
"""

import argparse
import itertools
import statistics
import sys

import torch

import gpu
import primforge as pf
from attention import seconds

GOAL = 1.0
CELLS = {"lstm": (torch.nn.LSTM, "lstm"), "gru": (torch.nn.GRU, "lbr_gru")}
TYPES = {"f32": (torch.float32, 1e-4), "bf16": (torch.bfloat16, 5e-2)}


def sides(options, hidden, batch):
    (kind, cell), (dtype, _) = CELLS[options.cell], TYPES[options.dtype]
    module = kind(hidden, hidden).to(dtype).train(options.training)
    src, weights = torch.randn(options.steps, batch, hidden).to(dtype), module.state_dict()
    if options.training:
        leaf, incoming = src.clone().requires_grad_(), torch.randn_like(src)

        def ours():
            saved = pf.rnn(src, cell, weights, save=True)
            return pf.rnn_backward(incoming, src, cell, weights, saved=saved).src

        inputs = [leaf, *module.parameters()]
        return ours, lambda: torch.autograd.grad(module(leaf)[0], inputs, incoming)[0]
    theirs = torch.inference_mode()(lambda: module(src)[0])
    if options.function:
        return lambda: pf.rnn(src, cell, weights).dst, theirs
    network = pf.Rnn(pf.Desc((None, None, hidden), options.dtype), cell, weights)
    return lambda: network(src).dst, theirs


def times(engine, *calls):
    if engine == "cuda":
        return gpu.in_turns([(each, torch.cuda.synchronize) for each in calls])
    return map(min, zip(*[[seconds(each) for each in calls] for _ in range(5)], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    parser.add_argument("--dtype", choices=TYPES, default="f32")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 512, 768, 1024])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--function", action="store_true")
    parser.add_argument("--training", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    pf.set_num_threads(options.threads)
    torch.set_default_device(options.engine)
    torch.backends.cudnn.allow_tf32 = False
    ratios, tolerance = [], TYPES[options.dtype][1]
    for batch, hidden in itertools.product(options.batch, options.hidden):
        ours, theirs = sides(options, hidden, batch)
        torch.testing.assert_close(ours(), theirs(), atol=tolerance, rtol=tolerance)
        own, other = times(options.engine, ours, theirs)
        ratios.append(other / own)
        print(
            f"batch {batch:3}, hidden {hidden:5}: {1e3 * own:8.2f} ms against "
            f"{1e3 * other:8.2f}, ratio {ratios[-1]:.2f}",
            flush=True,
        )
    print(f"mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    return int(options.engine == "cpu" and not options.training and min(ratios) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
