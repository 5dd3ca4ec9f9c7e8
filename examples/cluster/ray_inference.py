"""Batch inference with Ray: each worker compiles the model for its own processor.

    pip install ".[onnx]" ray
    python examples/cluster/ray_inference.py [--workers 2] [--cores 1]
    python examples/cluster/ray_inference.py --address auto --onnx MODEL.onnx --shape 8 3 224 224

What travels is a pickled primitive, or the ONNX model. Neither holds machine code or weights in a
processor's own layout, so the machines of one cluster may differ.
"""

import argparse
import os
import sys

import numpy as np

import primforge as pf
from primforge.graph import Graph


def perceptron(features, random):
    """A compiled graph, which is a primitive. It takes any number of rows."""
    up, down = (
        random.standard_normal(each, np.float32) / 16 for each in ((features, 512), (512, 10))
    )
    graph = Graph()
    hidden = graph.matmul(graph.input("x", pf.Desc((None, features), "f32")), up)
    graph.output("y", graph.softmax(graph.matmul(graph.eltwise(hidden, "gelu_erf"), down)))
    return graph.compile()


class Worker:
    def __init__(self, model, cores):
        # Ray counts a worker's cores and does not pin it to them, so we must be told.
        pf.set_num_threads(cores)
        self.model = model
        if not callable(model):
            from primforge.onnx import Session

            self.model = Session(model)

    def predict(self, batch):
        if callable(self.model):
            return self.model(batch).y
        return self.model.run(None, {self.model.get_inputs()[0].name: batch})[0]

    def describe(self):
        return f"process {os.getpid()} on {pf.get_num_threads()} thread(s)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="of a running cluster; by default a local one is started")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cores", type=int, default=1, help="for each worker")
    parser.add_argument("--onnx", help="a model with one f32 input, in place of the perceptron")
    parser.add_argument("--shape", type=int, nargs="+", default=[32, 256], help="of a batch")
    parser.add_argument("--batches", type=int, default=16)
    options, random = parser.parse_args(), np.random.default_rng(0)
    if min(options.workers, options.cores, options.batches) < 1:
        parser.error("--workers, --cores and --batches must be 1 or more")
    if options.onnx:
        import onnx

        model = onnx.load(options.onnx)  # With any external weights, which workers cannot open.
    elif len(options.shape) == 2:
        model = perceptron(options.shape[1], random)
    else:
        parser.error("--shape must be rows and features, unless --onnx is given")

    if options.address is None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Listen on loopback alone.
    import ray
    from ray.util import ActorPool

    if options.address is None:
        ray.init("local", num_cpus=options.workers * options.cores, include_dashboard=False)
    else:
        ray.init(options.address)
    stored, actor = ray.put(model), ray.remote(num_cpus=options.cores)(Worker)
    workers = [actor.remote(stored, options.cores) for _ in range(options.workers)]
    for line in ray.get([each.describe.remote() for each in workers]):
        print(f"Worker: {line}")
    batches = [random.standard_normal(options.shape, np.float32) for _ in range(options.batches)]
    results = list(ActorPool(workers).map(lambda each, batch: each.predict.remote(batch), batches))
    here = Worker(model, options.cores)
    error = max(
        abs(got - here.predict(batch)).max() for got, batch in zip(results, batches, strict=True)
    )
    ray.shutdown()
    print(f"{len(results)} batches differ from this process's answers by at most {error:.1e}.")
    return int(not error <= 1e-4 * abs(results[0]).max())


if __name__ == "__main__":
    sys.exit(main())
