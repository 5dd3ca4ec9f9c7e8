"""Train a small convolutional network on scikit-learn's digits, with the primitives alone.

    pip install ".[examples]"
    python examples/models/train_digits.py [--epochs 12] [--engine cpu] [--plot loss.png]

It trains once in f32 and once in bf16. Activations and their gradients then have that type, while
the weights and their gradients stay f32. The data is the test set of "Optical Recognition of
Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import argparse
import math
import sys

import numpy as np
from sklearn.datasets import load_digits

import primforge as pf

BATCH, RATE, MOMENTUM, GOAL = 50, 0.05, 0.9, 0.97
RELU = [pf.post.eltwise("relu")]


class Network:
    """Twice a convolution, batch norm and ReLU; then max pooling and a fully connected layer."""

    def __init__(self, dtype, engine, random):
        def weights(*shape):
            return random.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:]))

        start = {"weights": weights(10, 32, 4, 4) / 4, "bias": np.zeros(10)}
        for layer, (inputs, outputs) in enumerate([(1, 16), (16, 32)]):
            start[f"weights{layer}"] = weights(outputs, inputs, 3, 3)
            start[f"scale{layer}"], start[f"shift{layer}"] = np.ones(outputs), np.zeros(outputs)
        self.dtype, self.engine = dtype, engine
        self.parameters = {name: self.placed(each) for name, each in start.items()}
        self.velocities = {name: self.placed(0 * each) for name, each in start.items()}

    def placed(self, array):
        return pf.asarray(np.float32(array), self.engine)

    def layer(self, number):
        return [self.parameters[f"{name}{number}"] for name in ("weights", "scale", "shift")]

    def forward(self, images, statistics=({}, {})):
        """The scores, and what each layer was given and saved."""
        x, tape = pf.reorder(self.placed(images), dtype=self.dtype, layout="nhwc"), []
        for number, fixed in enumerate(statistics):
            weights, scale, shift = self.layer(number)
            filtered = pf.convolution(x, weights, padding=1, layout="nhwc")
            normalised = pf.batch_norm(filtered, scale, shift, post_ops=RELU, save=True, **fixed)
            tape.append((x, filtered, normalised))
            x = normalised.dst
        pooled = pf.pooling(x, "max", 2, save=True)
        last = self.parameters["weights"], self.parameters["bias"]
        return pf.inner_product(pooled.dst, *last, dtype="f32"), tape, pooled

    def backward(self, gradient, tape, pooled):
        last = self.parameters["weights"], self.parameters["bias"]
        grads = pf.inner_product_backward(gradient, pooled.dst, *last)
        found = {"weights": grads.weights, "bias": grads.bias}
        gradient = pf.pooling_backward(grads.src, tape[-1][2].dst, "max", 2, saved=pooled).src
        for number, (x, filtered, normalised) in reversed(list(enumerate(tape))):
            weights, scale, shift = self.layer(number)
            grads = pf.batch_norm_backward(
                gradient, filtered, scale, shift, post_ops=RELU, saved=normalised
            )
            found[f"scale{number}"], found[f"shift{number}"] = grads.scale, grads.shift
            wanted = ["src", "weights"] if number else ["weights"]
            grads = pf.convolution_backward(grads.src, x, weights, padding=1, wrt=wanted)
            found[f"weights{number}"], gradient = grads.weights, grads.src
        return found

    def step(self, images, labels, rate):
        """One step of gradient descent with momentum. It returns the mean cross entropy."""
        scores, *kept = self.forward(images)
        logarithms = pf.softmax(scores, log=True)
        slopes = self.placed(np.eye(10)[labels] / -len(labels))
        loss = pf.reduction(pf.binary(logarithms, slopes, "mul"), "sum")
        gradient = pf.softmax_backward(slopes, None, log=True, saved=logarithms).src
        for name, each in self.backward(gradient, *kept).items():
            velocity, parameter = self.velocities[name], self.parameters[name]
            pf.sum([velocity, each], [MOMENTUM, 1.0], out=velocity)
            pf.sum([parameter, velocity], [1.0, -rate], out=parameter)
        return float(loss.numpy())

    def predict(self, images, training_images):
        """Each image on its own, with the statistics of the training set."""
        tape = self.forward(training_images)[1]
        fixed = [{"mean": saved.mean, "variance": saved.variance} for *_, saved in tape]
        return self.forward(images, fixed)[0].numpy().argmax(1)


def train(dtype, epochs, engine="cpu"):
    """The loss of each step, and the share of held-out images that come out right."""
    digits, random = load_digits(), np.random.default_rng(0)
    images, labels = digits.images[:, None] / 16, digits.target
    training, held_out = np.split(random.permutation(len(labels)), [1400])
    network, losses, steps = Network(dtype, engine, random), [], epochs * len(training) // BATCH
    for _ in range(epochs):
        for batch in random.permutation(training).reshape(-1, BATCH):
            rate = RATE * (1 - len(losses) / steps)
            losses.append(network.step(images[batch], labels[batch], rate))
    return losses, np.mean(network.predict(images[held_out], images[training]) == labels[held_out])


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.semilogy(losses, label=label, linewidth=1)
    axes.set(xlabel=f"Step of {BATCH} images", ylabel="Cross entropy", title="Training loss")
    axes.legend()
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--plot", default="loss.png", help="where the plot of the loss goes")
    options, curves, worst = parser.parse_args(arguments), {}, 1.0
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    for dtype in ("f32", "bf16"):
        curves[dtype], accuracy = train(dtype, options.epochs, options.engine)
        print(
            f"{dtype}: last loss {curves[dtype][-1]:.4f}, {accuracy:.1%} of held-out images right"
        )
        worst = min(worst, accuracy)
    plot(curves, options.plot)
    print(f"The loss is plotted in {options.plot}.")
    return int(worst < GOAL)


if __name__ == "__main__":
    sys.exit(main())
