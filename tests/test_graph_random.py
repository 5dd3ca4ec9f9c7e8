"""Random graphs give what the same calls give one by one."""

import math
import pickle
import random

import numpy as np
import pytest

import primforge as pf
from tests.support.graphs import OneByOne, assert_close, built, normal
from tests.support.strategies import MULTIPLIER, SEED

_FIRST = random.Random(SEED).randrange(1 << 30) if SEED else 0


class Drawer:
    """Its choices depend only on the seed and the shapes, so both ways of running get the same."""

    def __init__(self, seed, on, inputs):
        self.random, self.on, self.values = random.Random(seed), on, list(inputs)

    def constant(self, *shape):
        return normal(*shape, seed=self.random.randrange(1000))

    def beside(self, x):
        """Something that broadcasts against x: an earlier value, if one does."""
        fitting = [
            each
            for each in self.values
            if len(each.shape) <= len(x.shape)
            and all(a in (1, b) for a, b in zip(each.shape[::-1], x.shape[::-1], strict=False))
        ]
        kind = self.random.random()
        if kind < 0.5:
            return self.random.choice(fitting)
        if kind < 0.65:
            return self.random.choice([0.5, -2.0, 3])
        sizes = [self.random.choice([1, size]) for size in x.shape]
        return self.constant(*sizes[self.random.randrange(len(sizes)) :])

    def binary(self, x):
        return self.on.binary(x, self.beside(x), self.random.choice(["add", "sub", "mul", "max"]))

    def eltwise(self, x):
        return self.on.eltwise(x, self.random.choice(["relu", "abs", "tanh"]))

    def map(self, x):
        return self.on.map(lambda a, b: pf.math.minimum(a, b) * 0.5 + a, x, self.beside(x))

    def matmul(self, x):
        columns = self.random.choice([x.shape[-1], 4, 18])
        bias = self.constant(columns) if self.random.random() < 0.5 else None
        return self.on.matmul(x, self.constant(x.shape[-1], columns) / x.shape[-1], bias)

    def products(self, x):
        self.values.append(self.matmul(x))
        return self.matmul(x)

    def convolution(self, x):
        if len(x.shape) != 4:
            return self.matmul(x)
        return self.on.convolution(x, self.constant(4, x.shape[1], 3, 3) / 9, padding=1)

    def softmax(self, x):
        return self.on.softmax(x, self.random.randrange(len(x.shape)))

    def layer_norm(self, x):
        return self.on.layer_norm(x, eps=1.0)

    def reduction(self, x):
        axis = self.random.randrange(len(x.shape))
        return self.on.reduction(x, self.random.choice(["mean", "max"]), axis, keepdims=True)

    def concat(self, x):
        other = self.random.choice([each for each in self.values if each.shape == x.shape])
        return self.on.concat([x, other], self.random.randrange(len(x.shape)))

    def permute(self, x):
        return self.on.permute(x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        count, sizes = math.prod(x.shape), []
        for _ in range(self.random.randrange(1, 4)):
            sizes.append(self.random.choice([n for n in range(1, 13) if count % n == 0]))
            count //= sizes[-1]
        return self.on.reshape(x, (-1, *sizes))

    def slice(self, x):
        choices = [slice(None), slice(None), slice(None, None, -1), slice(None, None, 2)]
        return self.on.slice(x, *(self.random.choice(choices) for _ in x.shape))

    def expand(self, x):
        return self.on.expand(x, [3 if size == 1 else size for size in x.shape])

    STEPS = (
        *(binary, binary, binary, eltwise, map, matmul, products, convolution, softmax, layer_norm),
        *(reduction, concat, permute, permute, reshape, reshape, slice, expand),
    )

    def results(self):
        for _ in range(self.random.randrange(4, 14)):
            x = self.values[-1] if self.random.random() < 0.75 else self.random.choice(self.values)
            self.values.append(self.random.choice(self.STEPS)(self, x))
        return [self.values[-1], *self.random.choices(self.values, k=self.random.randrange(3))]


def check(seed, engine):
    shape = random.Random(seed).choice([(2, 4, 6, 6), (3, 5, 8), (6, 18), (1, 4, 1, 6)])
    inputs = [normal(*shape, seed=seed), normal(*shape[::-1], seed=seed).T]

    def model(on, *values):
        return Drawer(seed, on, values).results()

    wanted = model(OneByOne(), *inputs)
    compiled = built(model, *inputs).compile(engine)
    outs = {f"y{at}": np.empty(each.shape[::-1], "f").T for at, each in enumerate(wanted)}
    runs = [
        lambda: compiled(*inputs),
        lambda: compiled(inputs[0], np.ascontiguousarray(inputs[1]), out=outs),
        lambda: pickle.loads(pickle.dumps(compiled)).bind(*inputs)(),
    ]
    results = vars(runs[seed % 3]())
    for at, each in enumerate(wanted):
        # Subtracting equals leaves only rounding errors, so they are measured against 1 at least.
        assert_close(np.append(results[f"y{at}"], np.float32(1)), np.append(each, np.float32(1)))
        assert results[f"y{at}"].shape == each.shape


@pytest.mark.parametrize("seed", range(_FIRST, _FIRST + math.ceil(36 * MULTIPLIER)))
def test_on_the_default_engine(seed):
    check(seed, None)


@pytest.mark.parametrize("seed", range(_FIRST, _FIRST + math.ceil(3 * MULTIPLIER)))
def test_on_a_gpu(device, seed):
    check(seed, device)
