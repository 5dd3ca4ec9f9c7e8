"""Sparse products against NumPy's dense ones. Most values are small integers, so sums are exact."""

import math

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from primforge.core.dtypes import DTYPES
from primforge.ops.sparse_matmul import LONGEST_SEGMENT
from tests.support.compare import ENGINE, assert_same, fenced, sample, threads

every_side = pytest.mark.parametrize("side", ["src", "weights"])
LENGTHS = [3, 0, 1, LONGEST_SEGMENT, 0, LONGEST_SEGMENT + 1, 7, 3 * LONGEST_SEGMENT + 5, 2]
DEPTH = 24


@pytest.fixture(params=[ENGINE])
def engine(request):
    """Every test in this file runs on the engine that PRIMFORGE_TEST_ENGINE names."""
    return request.param


def sparse(side="src", encoding="csr", dtype="f32", index="s32", lengths=LENGTHS, **options):
    """A matrix whose sums have these lengths, unsorted and with repeats, and its elements."""
    depth, place = options.get("depth", DEPTH), options.get("place", lambda array: array)
    random = np.random.default_rng(len(lengths))
    kept = random.permutation(np.repeat(np.arange(len(lengths)), lengths))
    summed = random.integers(0, depth or 1, kept.size)
    step = 1 if side == "src" else -1
    (rows, columns), shape = (kept, summed)[::step], (len(lengths), depth)[::step]
    indices = rows, columns
    if encoding == "csr":
        order = np.argsort(rows, kind="stable")
        rows, columns = rows[order], columns[order]
        indices = columns, np.searchsorted(rows, np.arange(shape[0] + 1))
    values, elements = sample(kept.shape, dtype, options.get("fill", "small")), np.zeros(shape)
    np.add.at(elements, (rows, columns), values.astype("f8"))
    desc = getattr(pf.Desc, encoding)(shape, dtype, index_dtype=index)
    buffers = place(values), *(each.astype(DTYPES[index].numpy) for each in indices)
    return pf.Tensor(desc, buffers), elements


def sides(side, matrix, dense):
    return (matrix, dense) if side == "src" else (dense, matrix)


def dense_for(side, columns, dtype="f32", fill="small", depth=DEPTH):
    return sample(sides(side, depth, columns), dtype, fill)


def product(side, elements, dense):
    return np.matmul(*sides(side, elements, np.asarray(dense).astype("f8")))


def check(got, real, dtype="f32"):
    assert_same(pf.asarray(got).numpy(), reference.convert(real, dtype))


@every_side
@pytest.mark.parametrize("encoding", ["csr", "coo"])
@pytest.mark.parametrize("index", ["s32", "s64"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_encodings_sides_and_orders(engine, side, encoding, index, order, dtype):
    matrix, elements = sparse(side, encoding, dtype, index)
    dense = np.asarray(dense_for(side, 19, dtype), order=order)
    got = pf.matmul(*sides(side, matrix, dense), engine=engine)
    assert type(got) is np.ndarray and got.flags.c_contiguous
    check(got, product(side, elements, dense), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(engine, dtype):
    (matrix, elements), dense = sparse(dtype=dtype), dense_for("src", 6, dtype)
    result = pf.Desc.of(pf.matmul(dense.T, dense)).dtype
    check(pf.matmul(matrix, dense, engine=engine), product("src", elements, dense), result)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("columns, dtype", [(1, "f32"), (3, "bf16"), (32, "f32"), (211, "f32")])
def test_each_instruction_set_stays_inside_its_tensors(
    engine, configuration, columns, dtype, at_end
):
    def place(array):
        memory, first = fenced(array.nbytes, 0xFF, at_end)
        placed = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed

    matrix, elements = sparse(dtype=dtype, place=place)
    dense, out = place(dense_for("src", columns, dtype)), place(sample((9, columns), dtype))
    assert pf.matmul(matrix, dense, out=out, engine=engine) is out
    check(out, elements @ dense.astype("f8"), dtype)


@every_side
@pytest.mark.parametrize("columns", [1, 70])
def test_the_same_bits_on_any_number_of_threads(engine, side, columns):
    lengths = [0] * 500 + [100_000] + [40, 200, 300] * 200
    matrix, elements = sparse(side, "coo", lengths=lengths, depth=3000, fill="normal")
    dense, results = dense_for(side, columns, fill="normal", depth=3000), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(pf.matmul(*sides(side, matrix, dense), engine=engine))
    assert len({each.tobytes() for each in results}) == 1
    # A term is rounded once for each addition in its part, and once for each part after that.
    roundings = LONGEST_SEGMENT + np.ceil(np.array(lengths) / LONGEST_SEGMENT)
    bound = (
        2.0**-24
        * (roundings[:, None] if side == "src" else roundings)
        * product(side, abs(elements), abs(dense))
    )
    assert (abs(results[0] - product(side, elements, dense)) <= bound).all()


@every_side
@pytest.mark.parametrize("dtype, batch", [("f32", ()), ("bf16", (2,))])
def test_a_dense_side_larger_than_the_cache(engine, configuration, side, dtype, batch):
    matrix, elements = sparse(side, lengths=[200] * 90 + [100_000, 0, 1], depth=1000)
    dense = sample((*batch, *sides(side, 1000, 1100 + 7)), dtype)
    got = pf.matmul(*sides(side, matrix, dense), dtype="f32", engine=engine)
    check(got, product(side, elements, dense))


@pytest.mark.parametrize("length", [1, 5, 17])
@pytest.mark.parametrize("encoding, dtype", [("csr", "f32"), ("coo", "f16"), ("csr", "s4")])
def test_a_vector_and_rows_of_any_length(engine, length, encoding, dtype):
    matrix, elements = sparse("src", encoding, dtype, lengths=[length, 0, 2 * length] * 5 + [1])
    dense, scale = sample((DEPTH,), dtype), sample((DEPTH,), fill="powers")
    for scales in ({}, {"src_scale": scale}):
        got = pf.matmul(matrix, dense, dtype="f32", **scales, engine=engine)
        check(got, product("src", elements * scales.get("src_scale", 1), dense))


@every_side
@pytest.mark.parametrize("batch", [None, (3,), (2, 1, 3)])
def test_vectors_and_batches(engine, side, batch):
    matrix, elements = sparse(side)
    dense = sample((DEPTH,) if batch is None else (*batch, *sides(side, DEPTH, 5)))
    for view in (dense, dense[..., ::-1], np.broadcast_to(dense[..., :1], dense.shape)):
        check(pf.matmul(*sides(side, matrix, view), engine=engine), product(side, elements, view))


@every_side
def test_few_entries_read_the_dense_side_where_it_lies(engine, side):
    matrix, elements = sparse(side, lengths=[2, 0, 3], depth=100)
    dense = np.asarray(dense_for(side, 21, depth=100), order="F" if side == "src" else "C")
    primitive = pf.Matmul(*sides(side, matrix, pf.Desc.of(dense)), engine=engine)
    assert "transpose" not in primitive.explain()
    check(primitive(dense), product(side, elements, dense))


@every_side
@pytest.mark.parametrize(
    "lengths, depth, columns", [([], 4, 3), ([0, 0], 0, 3), ([0, 0], 4, 3), ([2], 4, 0)]
)
def test_empty(engine, side, lengths, depth, columns):
    matrix, elements = sparse(side, lengths=np.array(lengths, int), depth=depth)
    dense = dense_for(side, columns, depth=depth)
    got = pf.matmul(*sides(side, matrix, dense), 2.0, engine=engine)
    check(got, product(side, elements, dense) + 2)


def test_an_absent_entry_multiplies_nothing(engine):
    values, columns = np.float32([2, 0, 1, np.nan]), np.int32([1, 2, 0, 1])
    matrix = pf.Tensor(pf.Desc.csr((5, 3), "f32"), (values, columns, np.int32([0, 1, 1, 2, 3, 4])))
    got = pf.matmul(matrix, np.float32([np.nan, 3, np.inf]), engine=engine)
    check(got, np.array([6, 0, np.nan, np.nan, np.nan]))


@every_side
@pytest.mark.parametrize("scales", [(1, 1), (0, 1), (1, 0), (0, 0), (3, 0), (3, 4)])
def test_scales_and_zero_points(engine, side, scales):
    """`scales` counts the groups along the axis that is kept and along the depth; 0 is all."""
    (matrix, elements), dense = sparse(side, "coo", "s8"), dense_for(side, 6, "u8")
    other, step = ("weights", 1) if side == "src" else ("src", -1)

    def spread(shape, step, fill, dtype):
        counts = [count or size for count, size in zip(scales[::step], shape, strict=True)]
        small = sample(tuple(counts), dtype, fill, seed=1)
        return small, np.kron(small, np.ones(np.array(shape) // counts))

    scale, scale_spread = spread(elements.shape, step, "powers", "f32")
    dense_scale, dense_spread = spread(dense.shape, -step, "powers", "f16")
    zero_point, zero_spread = spread(dense.shape, -step, "small", "u8")
    given = {f"{side}_scale": scale, f"{other}_scale": dense_scale}
    given[f"{other}_zero_point"] = zero_point
    got = pf.matmul(*sides(side, matrix, dense), **given, engine=engine)
    check(got, product(side, elements * scale_spread, (dense - zero_spread) * dense_spread))


@every_side
@pytest.mark.parametrize("columns", [5, 67])
def test_bias_post_ops_and_a_quantized_out(engine, side, columns):
    (matrix, elements), dense = sparse(side), dense_for(side, columns)
    real = product(side, elements, dense)
    bias, residual = sample(real.shape[1:], "bf16"), sample((len(real), 1))
    parent = sample((len(real), columns + 9), "s8", "varied")
    before, out = parent.copy(), parent[:, : real.shape[1]]
    steps = [pf.post.eltwise("relu", 0.5), pf.post.binary("mul", residual), pf.post.sum(2.0)]
    pf.matmul(
        *sides(side, matrix, dense), bias, post_ops=steps, out=out, dst_scale=4.0,
        dst_zero_point=3, engine=engine,
    )  # fmt: skip
    real += bias.astype("f8")
    real = np.maximum(real, real / 2) * residual + 2.0 * before[:, : real.shape[1]]
    check(out, real / 4 + 3, "s8")
    assert_same(parent[:, real.shape[1] :], before[:, real.shape[1] :])


@every_side
@pytest.mark.parametrize("dtype, layout", [("f32", "ba"), ("f16", "aB8b"), ("s4", "ab")])
def test_layouts(engine, side, dtype, layout):
    matrix, elements = sparse(side)
    dense = pf.reorder(dense_for(side, 11), layout="AB4a4b")
    got = pf.matmul(*sides(side, matrix, dense), dtype=dtype, layout=layout, engine=engine)
    assert got.desc == pf.Desc(got.desc.shape, dtype, layout)
    check(got, product(side, elements, dense.numpy()), dtype)


@pytest.mark.parametrize("lengths", [[3] * DEPTH, [300] * DEPTH])
def test_out_may_be_an_input(engine, lengths):
    (matrix, elements), dense = sparse(lengths=lengths), dense_for("src", 5)
    real, bias = elements @ dense, sample(dense.shape, seed=1)
    wanted = real + bias
    check(pf.matmul(matrix, dense, bias, out=bias, engine=engine), wanted)
    check(pf.matmul(matrix, dense, out=dense, engine=engine), real)


def test_integer_sums_are_exact(engine):
    def row(values, dtype):
        zeros = np.zeros(len(values), np.int32)
        return pf.Tensor(pf.Desc.coo((1, 1), dtype), (values, zeros, zeros))

    repeats = row(np.full(200_000, 127, np.int8), "s8")
    got = pf.matmul(repeats, np.uint8([255]), dtype="s64", engine=engine)
    assert got.tolist() == [200_000 * 127 * 255]
    signs = row(np.int64([2, -1]), "s64"), row(np.int64([-1]), "s64")
    got = [pf.matmul(each, np.uint64([2**63 + 1]), dtype="u64", engine=engine) for each in signs]
    assert got[0].tolist() == [2**63 + 1]
    assert pf.matmul(signs[1], np.uint64([5]), dtype="u64", engine=engine).tolist() == [0]


def test_indices_beyond_32_bits(engine):
    depth = 2**33
    columns, pointers = np.int64([depth - 1, 5, 2**32]), np.int64([0, 2, 3])
    desc = pf.Desc.csr((2, depth), "f32", index_dtype="s64")
    matrix = pf.Tensor(desc, (np.float32([1, 2, 4]), columns, pointers))
    dense, scale = np.broadcast_to(np.float32([1, 3]), (depth, 2)), np.float32([[1, 10]])
    got = pf.matmul(matrix, dense, src_scale=scale, engine=engine)
    check(got, np.array([[12, 36], [40, 120.0]]))


def test_more_rows_than_one_digit_of_the_sort(engine):
    matrix, elements = sparse(encoding="coo", lengths=[1, 0, 2] * 25_000, depth=4)
    check(pf.matmul(matrix, np.float32([1, 2, 3, 4]), engine=engine), elements @ [1, 2, 3, 4])


@every_side
def test_inner_product(engine, side):
    (matrix, elements), dense = sparse(), sample((5, DEPTH))
    left, right = sides(side, elements, dense)
    check(pf.inner_product(*sides(side, matrix, dense), engine=engine), left @ right.T)
    primitive = pf.InnerProduct(*sides(side, matrix, pf.Desc.of(dense)), engine=engine)
    check(primitive(dense), left @ right.T)


@every_side
@pytest.mark.parametrize("matrix_is_constant", [False, True])
@pytest.mark.parametrize("dense_is_constant", [False, True])
def test_constants_are_copied(engine, side, matrix_is_constant, dense_is_constant):
    (matrix, elements), dense = sparse(side, "coo"), dense_for(side, 19)
    wanted = product(side, elements, dense) * 2 + 1
    given = sides(side, (matrix, matrix_is_constant), (dense, dense_is_constant))
    primitive = pf.Matmul(
        *(value if is_constant else pf.Desc.of(value) for value, is_constant in given),
        src_scale=pf.Desc((), "f32"),
        post_ops=[pf.post.binary("add", pf.Desc((), "f32"))],
        engine=engine,
    )
    for buffer in matrix.buffers * matrix_is_constant + (pf.asarray(dense),) * dense_is_constant:
        buffer.numpy()[...] = -1
    arguments = [value for value, is_constant in given if not is_constant]
    check(primitive(*arguments, 1.0, src_scale=2.0), wanted)
    check(primitive.bind(*arguments, post0=1.0, src_scale=2.0)(), wanted)


@every_side
def test_one_primitive_serves_every_size(engine, side):
    descs = sides(side, pf.Desc.csr((None, None), "f32"), pf.Desc((None, None), "f32"))
    primitive = pf.Matmul(*descs, engine=engine)
    for lengths, depth, columns in [([1, 2], 3, 19), (LENGTHS, DEPTH, 19), ([900], 50, 1)]:
        matrix, elements = sparse(side, lengths=lengths, depth=depth)
        dense = dense_for(side, columns, depth=depth)
        check(primitive(*sides(side, matrix, dense)), product(side, elements, dense))


@every_side
@pytest.mark.parametrize("encoding", ["csr", "coo"])
def test_a_bound_call_reads_new_values_but_keeps_its_indices(engine, side, encoding):
    (matrix, elements), dense = sparse(side, encoding), dense_for(side, 19)
    arguments = sides(side, matrix, dense)
    primitive = pf.Matmul(*map(pf.Desc.of, arguments), engine=engine)
    run = primitive.bind(*arguments)
    check(run(), product(side, elements, dense))
    values, *indices = (each.numpy() for each in matrix.buffers)
    values *= 2
    dense += 1
    for each in indices:
        each[...] = 10**9
    with pytest.raises(pf.InvalidArgument):
        primitive(*arguments)
    del matrix, arguments, values, indices
    check(run(), 2 * product(side, elements, dense))


@every_side
@pytest.mark.parametrize("index", ["s32", "s64"])
@pytest.mark.parametrize(
    "encoding, buffer, place, value",
    [
        ("coo", 1, 5, -1), ("coo", 1, -1, DEPTH), ("coo", 2, 0, DEPTH), ("coo", 2, 9, math.inf),
        ("csr", 1, -1, DEPTH), ("csr", 1, 0, -math.inf), ("csr", 2, 0, 1), ("csr", 2, 0, -1),
        ("csr", 2, 3, math.inf), ("csr", 2, 3, -math.inf), ("csr", 2, -1, sum(LENGTHS) + 1),
        ("csr", 2, -1, sum(LENGTHS) - 1),
    ],
)  # fmt: skip
def test_a_bad_index_is_refused(engine, side, index, encoding, buffer, place, value):
    (matrix, _), dense = sparse(side, encoding, index=index), dense_for(side, 3)
    value = min(max(value, DTYPES[index].lowest), DTYPES[index].highest)
    matrix.buffers[buffer].numpy()[place] = value
    arguments, out = sides(side, matrix, dense), np.ones(sides(side, len(LENGTHS), 3), "f")
    primitive = pf.Matmul(*map(pf.Desc.of, arguments), engine=engine)
    for attempt in (
        lambda: pf.matmul(*arguments, out=out, engine=engine),
        lambda: pf.Matmul(*arguments, engine=engine),
        lambda: primitive(*arguments, out=out),
        lambda: primitive.bind(*arguments, out=out),
    ):
        with pytest.raises(pf.InvalidArgument, match=rf"^matmul: {side} has"):
            attempt()
    assert (out == 1).all()


def test_a_stream(engine):
    (matrix, elements), dense, stream = sparse(), dense_for("src", 19), pf.Stream(engine)
    primitive = pf.Matmul(matrix.desc, dense, engine=engine)
    results = pf.matmul(matrix, dense, stream=stream), primitive.bind(matrix, stream=stream)()
    stream.wait()
    for got in results:
        check(got, elements @ dense)
