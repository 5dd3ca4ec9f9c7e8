"""Attention: its masks, its caches, and what it costs in memory and in kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primforge as pf
from primforge.bench import reference
from primforge.targets import disk_cache
from tests.support.attention_strategies import FEATURES_FIRST, TOKENS_FIRST, attentions
from tests.support.compare import (
    ENGINE,
    Blocked,
    Call,
    Operand,
    assert_matches,
    assert_same,
    check,
    check_on_any_threads,
    fenced,
    sample,
)
from tests.support.strategies import cases

INF, NAN = np.inf, np.nan
# Queries and keys: decoding and many queries, each with the keys whole and in parts.
SIZES = [(2, 37), (19, 37), (2, 2101), (19, 2101)]
every_size = pytest.mark.parametrize(("queries", "keys"), SIZES)
few_and_many = pytest.mark.parametrize("queries", [2, 19])


def tensors(queries, keys, batch=1, heads=(2, 1), depth=20, columns=12):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, columns)
    return [sample((batch, *shape), "f32", "normal", seed) for seed, shape in enumerate(shapes)]


def call_of(queries, keys, **arguments):
    names = zip(("query", "key", "value"), tensors(queries, keys, batch=2), strict=True)
    usual = {name: Operand(each.shape, fill="normal", seed=len(name)) for name, each in names}
    return Call("attention", usual | arguments)


def column(*values):
    return np.float32(values).reshape(1, 1, -1, 1)


def agree(*given, **keywords):
    assert_matches(pf.attention(*given, **keywords), reference.attention(*given, **keywords))


@cases(12, attentions(["f32"], odds=0, fills=["normal", "normal", "normal", "special"]))
def test_f32_in_any_layout(call):
    check(call)


@cases(8, attentions(odds=4))
def test_types_and_attributes(call):
    check(call)


def halves(dtype):
    fills = ["normal", "normal", "special"]
    return attentions([dtype], odds=0, fills=fills, features=[8, 24, 32, 64, 72, 128])


@pytest.mark.skipif(ENGINE != "cuda", reason="elsewhere these are types like any other")
@cases(30, halves("f16") | halves("bf16"))
def test_what_tensor_cores_take(call):
    check(call)


# With equal scores a result is the mean of the values that its query sees.
@pytest.mark.parametrize(
    ("keywords", "wanted"),
    [
        ({}, [7.5, 7.5, 7.5]),
        ({"causal": True}, [3, 4.5, 6]),
        ({"causal": "bottom_right"}, [4.5, 6, 7.5]),
        ({"kv_lengths": [2]}, [4.5, 4.5, 4.5]),
        ({"kv_lengths": [99]}, [7.5, 7.5, 7.5]),
        ({"kv_lengths": [-1]}, [0, 0, 0]),
        ({"kv_lengths": [2], "causal": "bottom_right"}, [0, 3, 4.5]),
        ({"kv_lengths": [99], "causal": "bottom_right"}, [4.5, 6, 7.5]),
        ({"mask": [False, True, False, True]}, [9, 9, 9]),
        ({"mask": [False, True, False, True], "causal": True}, [0, 6, 6]),
        ({"mask": np.float32([np.log(2), -INF, -INF, 0])}, [6, 6, 6]),
    ],
    ids=str,
)
def test_which_keys_count(keywords, wanted):
    given = column(0, 0, 0), column(1, 2, 3, 4), column(3, 6, 9, 12)
    for got in (pf.attention(*given, **keywords), reference.attention(*given, **keywords).values):
        assert_allclose(got, column(*wanted), rtol=1e-6, strict=True)


@pytest.mark.parametrize(("scale", "odds"), [(None, 3), (1.0, 9), (-0.5, 1 / 3)])
def test_the_scale_is_one_over_the_root_of_the_features(scale, odds):
    query, key = np.ones((1, 1, 1, 4), np.float32), column(0, np.log(3) / 2).repeat(4, 3)
    got = pf.attention(query, key, column(0, 1), scale=scale, save=True)
    assert_allclose(got.dst, column(odds / (1 + odds)), rtol=1e-6, strict=True)
    assert_allclose(got.logsumexp, np.float32([[[np.log(1 + odds)]]]), rtol=1e-6, strict=True)


def test_neighbouring_heads_share_keys_and_values():
    query, key = np.zeros((2, 6, 1, 1), np.float32), np.zeros((1, 2, 1, 1), np.float32)
    got = pf.attention(query, key, column(1, 2, 3).swapaxes(1, 2))
    assert got.reshape(2, 6).tolist() == [[1, 1, 2, 2, 3, 3]] * 2


@every_size
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "added"])
def test_pytorch_agrees_with_us_and_with_the_reference(queries, keys, kind):
    torch = pytest.importorskip("torch")
    given = tensors(queries, keys, batch=2, heads=(4, 2))
    given += [sample((2, 1, queries, keys), "boolean")] * (kind == "boolean")
    given += [sample((queries, keys), "f32", "masking")] * (kind == "added")
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, given), is_causal=kind == "causal", enable_gqa=True
    )
    ours = pf.attention(*map(torch.from_numpy, given), causal=kind == "causal")
    assert type(ours) is torch.Tensor
    assert_allclose(ours, theirs, atol=5e-6)
    assert_matches(theirs.numpy(), reference.attention(*given, causal=kind == "causal"))


@every_size
def test_the_reference_notices_one_key_that_is_lost(queries, keys):
    query, key, value = tensors(queries, keys)
    all_but_the_heaviest = np.arange(keys) != np.argmax(key[0, 0] @ query[0, 0, 0])
    without = reference.attention(query, key, value, all_but_the_heaviest).values
    assert reference.attention(query, key, value).wrong(without)[0, 0, 0].mean() > 0.9


@every_size
@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_nans_beyond_kv_lengths_reach_nothing(queries, keys, causal):
    (query, key, value), lengths = tensors(queries, keys, batch=3), np.int32([keys - 3, 0, 5])
    mask = sample((3, 1, 1, keys), "f32", "masking")
    for batch, length in enumerate(lengths):
        key[batch, :, length:] = value[batch, :, length:] = mask[batch, ..., length:] = NAN
    got = pf.attention(query, key, value, mask, causal=causal, kv_lengths=lengths)
    for batch, length in enumerate(lengths):
        cut = key[[batch], :, :length], value[[batch], :, :length], mask[batch, ..., :length]
        assert_matches(got[[batch]], reference.attention(query[[batch]], *cut, causal=causal))


@pytest.mark.skipif(ENGINE != "cpu", reason="a device is sent the whole cache")
@every_size
def test_nothing_is_read_beyond_kv_lengths(queries, keys):
    def before_a_fence(values):
        memory, first = fenced(values.nbytes, 0, at_end=True)
        held = memory[first:].view(np.float32).reshape(values.shape)
        held[...] = values
        return np.lib.stride_tricks.as_strided(held, (1, 1, keys + 40, held.shape[3]))

    query, key, value = tensors(queries, keys)
    got = pf.attention(query, before_a_fence(key), before_a_fence(value), kv_lengths=[keys])
    assert_matches(got, reference.attention(query, key, value))


@every_size
def test_a_nan_score_spoils_only_the_rows_that_see_it(queries, keys):
    query, key, value = tensors(queries, keys)
    key[0, 0, 1, 3], first_sees = NAN, np.ones((queries, keys), bool)
    first_sees[1:, 1] = False
    for mask in (first_sees, np.where(first_sees, 0, -INF).astype(np.float32)):
        got = pf.attention(query, key, value, mask)
        assert np.isnan(got[:, :, 0]).all()
        assert np.isfinite(got[:, :, 1:]).all()
    got = pf.attention(query, key, value, causal=True)
    assert np.isfinite(got[:, :, 0]).all()
    assert np.isnan(got[:, :, 1:]).all()


@every_size
@pytest.mark.parametrize("distance", [1000, -1000])
def test_scores_far_from_zero(queries, keys, distance):
    rising = np.linspace(distance - 200, distance, keys, dtype=np.float32)
    agree(*tensors(queries, keys), rising)
    agree(*tensors(queries, keys), rising[::-1].copy())


@every_size
def test_a_row_wholly_at_the_lowest_number_gives_the_mean_as_a_softmax_does(queries, keys):
    query, key, value = tensors(queries, keys)
    value[:, :, : keys // 2] += 100
    lowest = np.full(keys, np.finfo(np.float32).min)
    lowest[: keys // 3] = -INF
    wanted = value[:, :, keys // 3 :].mean(2, np.float64, keepdims=True)
    got = pf.attention(query, key, value, lowest)
    assert_allclose(got, np.broadcast_to(wanted, got.shape), rtol=1e-5)


@every_size
def test_the_logsumexp_is_saved_and_a_row_without_keys_has_minus_infinity(queries, keys):
    given = [*tensors(queries, keys), sample((queries, keys), "boolean")]
    given[3][0] = False
    got = pf.attention(*given, save=True)
    assert vars(got).keys() == {"dst", "logsumexp"}
    assert_matches(got.dst, reference.attention(*given))
    assert_matches(got.logsumexp, reference.attention_logsumexp(*given))
    assert not got.dst[:, :, 0].any()
    assert (got.logsumexp[:, :, 0] == -INF).all()


@every_size
def test_dropout_falls_on_the_weights_in_row_major_order(queries, keys):
    query, key, _ = tensors(queries, keys, batch=2, heads=(2, 2))
    some_keys = np.eye(keys, dtype=np.float32)[None, None, :, ::7]
    dropped = pf.attention(query, key, some_keys, dropout=pf.Dropout(0.25, 3, 11))
    kept = reference.dropout_mask((2, 2, queries, keys), reference.Dropout(0.25, 3, 11))
    assert_allclose(dropped, pf.attention(query, key, some_keys) * kept[..., ::7] / 0.75, rtol=1e-5)


@few_and_many
@pytest.mark.parametrize(("dtype", "groups"), [("s8", 1), ("u4", 2)])
def test_a_quantized_cache(queries, dtype, groups):
    cache = {}
    for name, features in (("key", 20), ("value", 12)):
        cache[name] = Operand((2, 1, 131, features), dtype, placement=Blocked((0, 2, 1, 3)))
        cache[f"{name}_scale"] = Operand((2, 1, 131, groups), "f16", "powers", seed=features)
        cache[f"{name}_zero_point"] = Operand((2, 1, 131, groups), "u8", seed=features)
    check(call_of(queries, 131, **cache, kv_lengths=[130, 7], causal="bottom_right"))


def test_decoding_from_a_growing_cache_gives_the_rows_of_a_causal_prompt():
    query, key, value = tensors(23, 23, batch=2, heads=(4, 2))
    expected = reference.attention(query, key, value, causal=True)
    # Keys and values lie between each other, token by token.
    cache, lengths = np.full((2, 64, 2, 32), NAN, np.float32).swapaxes(1, 2), np.zeros(2, np.int32)
    given = query[:, :, :1].copy(), cache[..., :20], cache[..., 20:]
    step = pf.Attention(*map(pf.Desc.of, given), kv_lengths=pf.Desc.of(lengths))
    run, rows = step.bind(*given, kv_lengths=lengths), []
    for token in range(23):
        for held, whole, place in zip(given, (query, key, value), (0, token, token), strict=True):
            held[:, :, place] = whole[:, :, token]
        lengths += 1
        rows.append(run().copy())
    assert_matches(np.concatenate(rows, 2), expected)


@few_and_many
@pytest.mark.parametrize("placement", [FEATURES_FIRST, Blocked((0, 1, 2, 3), ((2, 4), (3, 8)))])
def test_every_tensor_in_an_unusual_layout(queries, placement):
    shapes = {name: each.shape for name, each in call_of(queries, 37).arguments.items()}
    shapes |= {"mask": (2, 2, queries, 37), "out": (2, 2, queries, 12)}
    given = {name: Operand(shape, "f32", "normal", placement) for name, shape in shapes.items()}
    check(Call("attention", given))


@every_size
def test_post_ops_and_a_quantized_result(queries, keys):
    shape = (2, 2, queries, 12)
    steps = [reference.Binary("mul", Operand(shape[1:])), reference.Sum(), reference.Eltwise("abs")]
    out = Operand(shape, "u8", placement=TOKENS_FIRST)
    check(call_of(queries, keys, post_ops=steps, out=out, dst_scale=1 / 32, dst_zero_point=3))


@pytest.mark.parametrize(
    ("dtype", "wanted"), [("bf16", "bf16"), ("f64", "f64"), ("f8_e4m3", "f32"), ("s8", "f32")]
)
def test_the_result_has_the_querys_type_and_order_of_axes(dtype, wanted):
    query, cache = pf.Desc((2, 3, None, 8), dtype, "acbd"), pf.Desc((2, 3, None, 8), "f16")
    primitive = pf.Attention(query, cache, cache, save=True)
    assert primitive.desc("dst") == pf.Desc((2, 3, None, 8), wanted, "acbd")
    assert primitive.desc("logsumexp") == pf.Desc((2, 3, None), "f64" if dtype == "f64" else "f32")


@few_and_many
def test_the_result_may_overwrite_any_input(queries):
    given = tensors(queries, queries, heads=(2, 2), columns=20)
    wanted = pf.attention(*given)
    for place in range(3):
        copies = [each.copy() for each in given]
        assert_same(pf.attention(*copies, out=copies[place]), wanted)


@few_and_many
@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys", "depth", "columns"])
def test_an_empty_axis(queries, axis):
    sizes = {"queries": queries, "keys": 5, axis: (0, 0) if axis == "heads" else 0}
    got = pf.attention(*tensors(**sizes), save=True)
    assert_matches(got.dst, reference.attention(*tensors(**sizes)))
    assert_matches(got.logsumexp, reference.attention_logsumexp(*tensors(**sizes)))


@pytest.mark.parametrize(("queries", "keys"), [(1, 9001), (19, 4099), (301, 301)])
def test_bits_do_not_depend_on_threads(queries, keys):
    check_on_any_threads(call_of(queries, keys, causal="bottom_right"))


@pytest.mark.parametrize("decodes", [False, True])
def test_memory_is_at_most_linear_in_the_sequence(decodes):
    def scratchpad(tokens):
        query, cache = (
            pf.Desc((1, 2, each, 64), "f32") for each in (1 if decodes else tokens, tokens)
        )
        return pf.Attention(query, cache, cache).desc("scratchpad").nbytes

    # Where the keys are split to fill a device, each of a few parts has a result of its own.
    bytes_of_a_token = 2 * 64 * 4
    for tokens in (4096, 65_536):
        assert scratchpad(tokens) <= 8 * bytes_of_a_token * tokens


def test_new_lengths_and_scales_compile_nothing():
    """The first lengths meet a schedule's few variants. The rest are all new."""

    def kernels_loaded_by(lengths):
        before = disk_cache.statistics.compiled + disk_cache.statistics.read_from_disk
        for length in lengths:
            query, key, value = tensors(length, length + 3)
            pf.attention(query, key, value, causal="bottom_right", scale=1 / length)
            pf.attention(query[:, :, :1], key, value, causal="bottom_right")
        return disk_cache.statistics.compiled + disk_cache.statistics.read_from_disk - before

    assert kernels_loaded_by([*range(70, 150, 7), 301]) <= 8  # A GPU splits the last one's keys.
    assert kernels_loaded_by(range(151, 300, 11)) == 0


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"query": ones(4, 3, 8)}, r"must be \(batch, heads, tokens, features\)"),
        ({"key": ones(2, 2, 8, 5)}, "not transposed"),
        ({"value": ones(2, 2, 4, 6)}, "value's tokens"),
        ({"key": ones(2, 3, 5, 8)}, "key's batch .* must divide"),
        ({"key": ones(2, 0, 5, 8)}, "key's batch .* must divide"),
        ({"value": ones(3, 2, 5, 6)}, "value's batch must be 1"),
        ({"mask": ones(5, 3)}, "mask"),
        ({"mask": ones(2, 2, 3, 5)}, "mask"),
        ({"mask": ones(5, dtype=np.int64)}, "mask != 0"),
        ({"kv_lengths": [1, 2, 3]}, "kv_lengths"),
        ({"kv_lengths": ones(2)}, "use integers"),
        ({"kv_lengths": [True, False]}, "use integers"),
        ({"causal": "bottom_rigth"}, "bottom_right"),
        ({"causal": 2}, "causal"),
        ({"scale": "auto"}, "scale"),
        ({"key_scale": ones(5)}, "key_scale"),
        ({"src_scale": 2.0}, "src_scale"),
    ],
)
def test_refusals(changes, complaint):
    given = {"query": ones(2, 4, 3, 8), "key": ones(2, 2, 5, 8), "value": ones(2, 2, 5, 6)}
    out = ones(2, 4, 3, 6) * 7
    for make in (pf.attention, pf.Attention):
        with pytest.raises(pf.InvalidArgument, match=complaint):
            make(**given | changes, out=out)
    assert (out == 7).all()


def test_sizes_left_to_run_time_are_checked_at_the_call():
    primitive = pf.Attention(*[pf.Desc((1, None, None, 8), "f32")] * 3)
    with pytest.raises(pf.InvalidArgument, match="must divide"):
        primitive(ones(1, 4, 3, 8), ones(1, 3, 5, 8), ones(1, 2, 5, 8))
    with pytest.raises(pf.InvalidArgument, match="value's tokens"):
        primitive(ones(1, 4, 3, 8), ones(1, 2, 5, 8), ones(1, 2, 4, 8))


def test_the_mask_of_dropout_is_not_saved():
    saved = pf.attention(*tensors(2, 3), dropout=pf.Dropout(0.5, 1), save=True)
    assert list(vars(saved)) == ["dst", "logsumexp"]
