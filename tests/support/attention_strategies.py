"""The strategy for attention."""

from dataclasses import replace

from tests.support.compare import Strided
from tests.support.strategies import (
    ROW_TYPES,
    broadcast_to,
    composite,
    finished,
    one_in,
    operand,
    pick,
    source,
)

# On both sides of what is decoding, of a vector, and of a block of queries or of keys.
QUERIES = [7, 1, 1, 2, 3, 6, 8, 9, 16, 17, 31, 33, 48, 65]
KEYS = [5, 1, 2, 7, 15, 16, 17, 33, 64, 65, 96, 97, 131, 200]
FEATURES = [8, 1, 2, 3, 4, 7, 15, 16, 17, 24, 32, 33, 64, 80]
HEADS = [(1, 1, 1), (2, 2, 2), (3, 3, 3), (2, 1, 1), (4, 2, 2), (6, 2, 2), (6, 2, 3), (4, 4, 1)]
TOKENS_FIRST = Strided((0, 2, 1, 3))
FEATURES_FIRST = Strided((0, 1, 3, 2))


def _mask(draw, scores):
    shape = scores if one_in(draw, 3) else broadcast_to(draw, scores)
    if one_in(draw, 2):
        return operand(draw, shape, ["boolean"], dense=6)
    return operand(draw, shape, ["f32", "f32", "f32", "f16", "bf16", "f64"], ["masking"], dense=6)


@composite
def attentions(
    draw, dtypes=ROW_TYPES, odds=8, fills=("normal", "normal", "small"), features=FEATURES, **more
):
    batch, heads = pick(draw, [1, 2, 3]), pick(draw, HEADS)
    sizes = [pick(draw, each, is_size=True) for each in (QUERIES, KEYS, features, features)]
    if one_in(draw, 20):
        sizes[pick(draw, range(4))] = 0
    queries, keys, depth, columns = sizes
    shapes = {
        "query": (batch, heads[0], queries, depth),
        "key": (1 if one_in(draw, 6) else batch, heads[1], keys, depth),
        "value": (1 if one_in(draw, 6) else batch, heads[2], keys, columns),
    }
    arguments, alike = {}, [pick(draw, dtypes)] * 2 * len(dtypes) + list(dtypes)
    for name, shape in shapes.items():
        arguments |= source(draw, shape, alike, odds, fills, name)
        # Layouts drawn at random are seldom the few that models have.
        usual = [Strided(), TOKENS_FIRST, FEATURES_FIRST, *[arguments[name].placement] * 3]
        arguments[name] = replace(arguments[name], placement=pick(draw, usual))
    if one_in(draw, 2):
        arguments["mask"] = _mask(draw, (batch, heads[0], queries, keys))
    if one_in(draw, 3):
        shape = pick(draw, [(batch,), (batch,), ()])
        arguments["kv_lengths"] = operand(draw, shape, ["s32", "s64", "u8"], ["counts"], dense=8)
    arguments["causal"] = pick(draw, [False, False, True, "bottom_right"])
    arguments["scale"] = pick(draw, [None, None, 0.25, -0.3])
    return finished(
        draw, "attention", arguments, (batch, heads[0], queries, columns), dtypes, odds, **more
    )
