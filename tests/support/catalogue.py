"""The strategy of each primitive, for the tests that go through all of them."""

import pytest
from hypothesis import strategies as st

from tests.support import strategies, vision_strategies
from tests.support.attention_strategies import attentions
from tests.support.strategies import SEED, Dice, cases

VISION = {
    "convolution": vision_strategies.convolutions,
    "deconvolution": vision_strategies.deconvolutions,
    "pooling": vision_strategies.poolings,
    "batch_norm": vision_strategies.batch_norms,
    "group_norm": vision_strategies.group_norms,
    "resampling": vision_strategies.resamplings,
    "prelu": vision_strategies.prelus,
    "lrn": vision_strategies.lrns,
    "shuffle": vision_strategies.shuffles,
}
PRIMITIVES = {
    "reorder": strategies.reorders,
    "eltwise": strategies.eltwises,
    "binary": strategies.binaries,
    "matmul": strategies.matmuls,
    "inner_product": strategies.inner_products,
    "reduction": strategies.reductions,
    "softmax": strategies.softmaxes,
    "layer_norm": strategies.layer_norms,
    "concat": strategies.concats,
    "sum": strategies.sums,
    "attention": attentions,
    **VISION,
}
_SLOW = {"attention", *VISION}


def _share(name, count):
    """Some get fewer cases: they compile slowly, and share their attributes' code."""
    return count / 5 if name in _SLOW else count


def dice_for(name, configuration, count, purpose=""):
    """Dice for a primitive's share of `count` cases. A small share differs by configuration."""
    purpose += f"{name} {configuration} " * (name in _SLOW)
    kinds = range(max(1, round(_share(name, count))))
    return [Dice(f"{SEED} {purpose}{kind}", 0) for kind in kinds]


def cases_of_each_primitive(count, *more):
    """Run a test on each primitive's name, Hypothesis's `data`, and a draw from each of `more`."""

    def decorate(test):
        @pytest.mark.parametrize("name", PRIMITIVES)
        def run(name):
            cases(_share(name, count), st.just(name), st.data(), *more)(test)()

        return run

    return decorate
