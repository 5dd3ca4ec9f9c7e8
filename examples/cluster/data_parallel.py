"""Data-parallel training under torchrun, with each worker's step compiled by primforge.

    pip install ".[torch]"
    torchrun --standalone --nproc-per-node 2 examples/cluster/data_parallel.py

The workers share each batch, so any number of them follows the same loss. With --check, the first
trains again, alone and without compiling, and compares the two.
"""

import argparse
import gc
import os
import sys

import torch
from torch import distributed, nn

import primforge.torch  # noqa: F401  An installed primforge is found without this.

BATCH, CLASSES = 48, 10


class Network(nn.Module):
    """Under DistributedDataParallel, torch.compile would skip a bare nn.Sequential."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(
            nn.Linear(16 * 8 * 8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, CLASSES)
        )

    def forward(self, images):
        return self.head(self.features(images).flatten(1))


def losses_of(model, steps, rank=0, workers=1):
    """Each class is a pattern under noise. Every worker draws the batch, and takes its share."""
    generator = torch.Generator().manual_seed(1)
    patterns = torch.randn(CLASSES, 3, 16, 16, generator=generator)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(steps):
        labels = torch.randint(CLASSES, (BATCH,), generator=generator)
        images = patterns[labels] + torch.randn(BATCH, 3, 16, 16, generator=generator)
        images, labels = images.chunk(workers)[rank], labels.chunk(workers)[rank]
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as in torchrun --standalone --nproc-per-node 2 ...")
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if BATCH % workers or options.steps < 1:
        parser.error(f"the number of workers must divide {BATCH}, and --steps be 1 or more")
    # torchrun gives each worker one thread. The backend uses as many as PyTorch has.
    torch.set_num_threads(
        max(1, len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"]))
    )
    distributed.init_process_group("gloo")
    model = torch.compile(nn.parallel.DistributedDataParallel(Network()), backend="primforge")
    losses = losses_of(model, options.steps, rank, workers)
    distributed.all_reduce(losses)
    # A model that outlives the group ends Gloo's threads while it holds the GIL, and one that is
    # still freeing a tensor needs the GIL: the worker then hangs or aborts as it exits.
    del model
    gc.collect()
    distributed.destroy_process_group()
    if rank:
        return 0
    losses /= workers
    print(f"{workers} worker(s): the loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    if not options.check:
        return 0
    error = float((losses - losses_of(Network(), options.steps)).abs().max())
    print(f"It differs from one eager worker's by at most {error:.1e}.")
    return int(not error < 1e-3)


if __name__ == "__main__":
    sys.exit(main())
