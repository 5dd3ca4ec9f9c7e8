"""What is compiled once, what is kept, and that losing any of it costs only time."""

import ast
import errno
import gc
import os
import shutil
import stat
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import primforge as pf
from primforge.api import dispatch
from primforge.cli import main
from primforge.core.cache import BoundedCache
from primforge.targets import disk_cache
from primforge.targets.cpu import compiler, index, program, team
from primforge.targets.disk_cache import DiskCache
from tests.support.compare import assert_same, sample
from tests.support.processes import run_python

with_permissions = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="no POSIX permissions")


def forget():
    """Drop all that is held in memory, as a new process would have it."""
    dispatch.reset()
    program._kernels.clear()
    disk_cache.disk_cache.cache_clear()


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The place of an unused disk cache, which does not exist yet."""
    team.launch_function()  # The runner is not to be counted among a test's kernels.
    monkeypatch.setenv("PRIMFORGE_CACHE_DIR", str(tmp_path / "not" / "yet"))
    monkeypatch.delenv("PRIMFORGE_CACHE_BYTES", raising=False)
    forget()
    yield tmp_path / "not" / "yet"
    forget()


def compilations_from_cold():
    """Run one kernel with nothing in memory, check its result, and count what was compiled."""
    forget()
    before, src = disk_cache.statistics.compiled, sample((70,))
    assert_same(pf.eltwise(src, "abs"), abs(src))
    return disk_cache.statistics.compiled - before


def kernels_loaded():
    return disk_cache.statistics.compiled + disk_cache.statistics.read_from_disk


def bytes_in(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.parametrize("capacity", [2, 8, 100])
def test_a_bounded_cache_keeps_the_latest_and_no_more_than_its_capacity(capacity):
    cache = BoundedCache(capacity)
    for number in range(5 * capacity):
        assert cache.put(number, str(number)) == str(number)
        assert len(cache) <= capacity
    latest = range(5 * capacity - capacity // 2, 5 * capacity)
    assert [cache.get(number) for number in latest] == list(map(str, latest))
    assert cache.get(0) is None
    cache.clear()
    assert (len(cache), cache.get(latest[-1])) == (0, None)


def test_a_bounded_cache_keeps_what_is_in_use():
    cache = BoundedCache(8)
    cache.put("in use", 0)
    for number in range(100):
        cache.put(number, number)
        assert cache.get("in use") == 0


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        import zlib
        from primforge.targets.disk_cache import statistics
        x = np.random.default_rng(0).standard_normal((50, 70), np.float32)
        step = pf.post.custom(lambda y, other: pf.math.tanh(y) * other, x[0, :50])
        y = pf.Matmul(pf.Desc((None, 70), "f32"), x.T, x[1, :50], post_ops=[step])(x)
        y = pf.softmax(pf.layer_norm(y, x[2, :50], x[3, :50]))
        y = pf.reorder(pf.concat([y, x], 1), dtype="bf16", layout="ba", src_scale=3.0)
        y = pf.reduction(y, "norm_lp_sum", 0)
        print(statistics.compiled, statistics.read_from_disk, zlib.crc32(y.tobytes()))
    """
    # Sets are ordered by their hashes, and that order must not reach the generated text.
    first, second = (
        run_python(script, PRIMFORGE_CACHE_DIR=tmp_path, PYTHONHASHSEED=seed).split()
        for seed in (1, 2)
    )
    assert int(first[0]) > 5
    assert second == ["0", str(int(first[0]) + int(first[1])), first[2]]


SIZED = {
    "matmul": lambda x: pf.matmul(x, np.ones((x.shape[1], 192), np.float32)),
    "reorder": lambda x: pf.reorder(x, dtype="s8", layout="ba", dst_scale=len(x) / 7),
    "eltwise": lambda x: pf.eltwise(x, "relu", 1 / len(x)),
    "reduction": lambda x: pf.reduction(x, "sum", 1),
    "softmax": pf.softmax,
    "layer_norm": lambda x: pf.layer_norm(x, eps=1 / len(x)),
    "pooling": lambda x: pf.pooling(x[None], "avg_exclude_padding", 3, strides=2, padding=1),
    "batch_norm": lambda x: pf.batch_norm(x[None], eps=1 / len(x)),
    "group_norm": lambda x: pf.group_norm(x[None], len(x)),
    "resampling": lambda x: pf.resampling(x[None], "linear", 3 * x.shape[1] // 2),
    "lrn": lambda x: pf.lrn(x[None], 5, alpha=1 / len(x)),
}


@pytest.mark.parametrize("name", SIZED)
def test_new_sizes_and_numbers_compile_nothing(name):
    """A schedule has a few variants, which the first sizes meet. The rest are all new."""
    random = np.random.default_rng(0)
    sizes = random.permutation([(a, b) for a in range(100, 300, 7) for b in range(130, 400, 11)])
    at_first = kernels_loaded()
    for size in sizes[:60]:
        SIZED[name](np.ones(size, np.float32))
    warm = kernels_loaded()
    for size in sizes[60:160]:
        SIZED[name](np.ones(size, np.float32))
    assert warm - at_first <= 10
    assert kernels_loaded() == warm


@pytest.fixture
def generated(directory, monkeypatch):
    """Runs one large kernel with nothing in memory, and counts the texts that were written."""
    monkeypatch.setattr(index, "_sources", lambda: "as they were")
    monkeypatch.setattr(index, "_sources_now", lambda: "as they were")
    texts, write = [], compiler.llvm_text
    monkeypatch.setattr(compiler, "llvm_text", lambda *given: texts.append(0) or write(*given))

    def run(algorithm="relu"):
        forget()
        texts.clear()
        src, weights = sample((20, 30)), sample((30, 70))
        found = pf.matmul(src, weights, post_ops=[pf.post.eltwise(algorithm)])
        assert_same(found, abs(src @ weights) if algorithm == "abs" else (src @ weights).clip(0))
        return len(texts)

    return run


def test_a_large_kernel_is_not_even_generated_again(generated):
    assert [generated(), generated(), generated("abs"), generated("abs")] == [1, 0, 1, 0]


def test_the_index_does_without_python_s_parser_which_threads_may_not_share(generated, monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(ast, "parse")
        assert [generated(), generated()] == [1, 0]


@pytest.mark.parametrize("suffix", ["index", "kernel"])
def test_the_index_survives_damage_at_either_end(generated, directory, suffix):
    generated()
    (entry,) = directory.glob(f"*.{suffix}")
    entry.write_bytes(DAMAGE["cut short"](entry.read_bytes()))
    assert [generated(), generated()] == [1, 0]


def test_the_index_is_only_for_the_sources_and_the_llvm_that_made_it(generated, monkeypatch):
    generated()
    monkeypatch.setattr(compiler._llvm(), "llvm_version_info", (99, 0, 0))
    assert [generated(), generated()] == [1, 0]
    monkeypatch.setattr(index, "_sources", lambda: "changed since they were imported")
    assert [generated(), generated()] == [1, 1]


def test_sources_that_have_just_changed_have_no_index(tmp_path, monkeypatch):
    (tmp_path / "ir").mkdir()
    monkeypatch.setattr(index, "_PACKAGE", tmp_path)
    assert index._sources_now() is None
    (tmp_path / "ir" / "expr.py").write_text("one")
    assert index._sources_now() is None
    monkeypatch.setattr(index, "_SETTLED_BEFORE", 1 << 62)
    before = index._sources_now()
    (tmp_path / "ir" / "expr.py").write_text("another")
    assert None is not before != index._sources_now()


def test_only_what_can_be_spelt_out_has_an_index(generated):
    plain = [0, 0.0, -0.0, False, "0", (0,), None, compiler.load]
    assert len({index.key_for((each,), ()) for each in plain} - {None}) == len(plain)
    for each in (object(), lambda: 0, [0], float("nan"), forget):
        assert index.key_for((each,), ()) is None


def test_a_kernel_is_compiled_once_and_then_found_on_disk(directory):
    assert [compilations_from_cold() for _ in range(2)] == [1, 0]
    assert len(list(directory.iterdir())) == 1


@with_permissions
def test_the_cache_is_private_whatever_the_umask(directory):
    before = os.umask(0)
    try:
        compilations_from_cold()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]
    assert modes == [0o700, 0o600]


@with_permissions
@pytest.mark.parametrize("exposure", ["group", "everyone", "another owner"])
def test_a_directory_that_others_can_write_is_neither_read_nor_written(
    directory, monkeypatch, exposure
):
    compilations_from_cold()
    if exposure == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    else:
        directory.chmod(0o770 if exposure == "group" else 0o707)
    assert compilations_from_cold() == 1
    next(directory.iterdir()).unlink()
    assert compilations_from_cold() == 1
    assert not list(directory.iterdir())


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "one bit changed": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    "zeroed": lambda content: bytes(len(content)),
    "lengthened": lambda content: content + b"\0",
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(directory, kind):
    compilations_from_cold()
    (entry,) = directory.iterdir()
    entry.write_bytes(DAMAGE[kind](entry.read_bytes()))
    assert [compilations_from_cold() for _ in range(2)] == [1, 0]


def test_an_entry_under_anothers_name_is_not_run(directory):
    cache = DiskCache()
    cache.write("first", b"code")
    (entry,) = directory.iterdir()
    shutil.copy(entry, entry.with_stem("second"))
    assert (cache.read("first"), cache.read("second")) == (b"code", None)


def test_the_oldest_entries_make_room_and_other_files_stay(directory, monkeypatch):
    monkeypatch.setenv("PRIMFORGE_CACHE_BYTES", "20000")
    cache = DiskCache()
    directory.mkdir(0o700, parents=True)
    (directory / "notes.txt").touch()
    os.utime(directory / "notes.txt", (0, 0))
    for number in range(60):
        cache.write(str(number), bytes(900))
        # A file system's clock is too coarse to order writes as quick as these.
        os.utime(next(directory.glob(f"{number}.*")), (number + 1, number + 1))
        assert bytes_in(directory) <= 20000
    kept = [number for number in range(60) if cache.read(str(number))]
    assert kept == list(range(60 - len(kept), 60))
    assert len(kept) >= 15
    assert (directory / "notes.txt").exists()


def test_reading_an_entry_saves_it_from_eviction(directory, monkeypatch):
    monkeypatch.setenv("PRIMFORGE_CACHE_BYTES", "2500")
    cache = DiskCache()
    for age, key in enumerate(["older", "newer"]):
        cache.write(key, bytes(1000))
        os.utime(next(directory.glob(f"{key}.*")), (age, age))
    cache.read("older")
    cache.write("third", bytes(1000))
    assert sorted(path.stem for path in directory.iterdir()) == ["older", "third"]


@pytest.mark.parametrize("limit", ["0", "100"])
def test_a_limit_too_small_for_any_kernel_stores_none(directory, monkeypatch, limit):
    monkeypatch.setenv("PRIMFORGE_CACHE_BYTES", limit)
    assert [compilations_from_cold() for _ in range(2)] == [1, 1]
    assert not list(directory.glob("*"))


def test_a_bad_limit_is_named(directory, monkeypatch):
    monkeypatch.setenv("PRIMFORGE_CACHE_BYTES", "1GB")
    with pytest.raises(pf.InvalidArgument, match="PRIMFORGE_CACHE_BYTES is '1GB'"):
        compilations_from_cold()


def test_a_read_only_cache_is_still_read(directory, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    compilations_from_cold()
    with monkeypatch.context() as read_only:  # Permissions alone would not stop root.
        read_only.setattr(tempfile, "mkstemp", refuse)
        read_only.setattr(os, "utime", refuse)
        assert compilations_from_cold() == 0
        src = sample((70,))
        assert_same(pf.eltwise(src, "square"), src * src)
    assert len(list(directory.iterdir())) == 1


def test_a_write_that_fails_leaves_nothing_behind(directory, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", refuse)
    assert compilations_from_cold() == 1
    assert not list(directory.iterdir())


def test_a_directory_that_cannot_be_made_is_done_without(directory):
    directory.parent.write_text("a file is in the way")
    assert [compilations_from_cold() for _ in range(2)] == [1, 1]


def test_a_home_that_does_not_exist_stops_no_call(directory, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIMFORGE_CACHE_DIR", "~no-such-user/kernels")
    assert compilations_from_cold() == 1


def test_the_directory_may_be_deleted_while_in_use(directory):
    compilations_from_cold()
    shutil.rmtree(directory)
    src = sample((70,))
    assert_same(pf.eltwise(src, "square"), src * src)
    assert len(list(directory.iterdir())) == 1


def test_primitives_and_bound_calls_outlive_the_eviction_of_their_kernels(directory):
    src, weights = sample((9, 30)), sample((30, 40))
    layer = pf.Matmul(pf.Desc((None, 30), "f32"), weights)
    bound = pf.Reduction(pf.Desc.of(src), "sum", 0).bind(src)
    layer(src)
    code = [weakref.ref(each.code) for each in program._kernels.recent.values()]
    forget()
    shutil.rmtree(directory)
    gc.collect()
    compilations_from_cold()  # Loading a kernel is what unloads those that nobody holds.
    assert sum(each() is not None for each in code) == 1 < len(code)
    assert_same(bound(), src.sum(0))
    assert_same(layer(src), src @ weights)


def test_no_cache_keeps_a_tensor_or_a_constant_alive():
    src, weights, out = sample((9, 30)), sample((30, 40)), np.empty((9, 40), np.float32)
    pf.matmul(src, weights, out=out, post_ops=[pf.post.binary("add", out[0])])
    layer = pf.Matmul(pf.Desc.of(src), weights)
    layer(src)
    packed = layer._definition.constants["weights"].array.base
    watched = list(map(weakref.ref, (src, weights, out, packed)))
    del src, weights, out, packed, layer
    gc.collect()
    assert [each() for each in watched] == [None] * 4


def test_a_function_sees_an_array_that_changed_in_place():
    """Large weights that come again and again are what a cache would be tempted to pack."""
    src, weights = sample((64, 256)), sample((256, 256))
    fixed = weights.view()
    fixed.flags.writeable = False
    for turn in range(4):
        assert_same(pf.matmul(src, fixed), src @ weights)
        weights[100 + turn, 77] += 1
    assert_same(pf.reduction(weights, "sum", 0), weights.sum(0))
    weights.resize((128, 512), refcheck=False)
    assert_same(pf.reduction(weights, "sum", 0), weights.sum(0))


@pytest.mark.parametrize("limit", [1 << 20, 12_000])
def test_eight_processes_may_fill_it_at_once(tmp_path, limit):
    script = """
        values = np.arange(-50, 50, dtype=np.float32)
        for dtype in (np.int8, np.int16, np.int32, np.float16, np.float64):
            assert np.array_equal(pf.eltwise(values, "abs", dtype=dtype), abs(values))
        print("right")
    """
    settings = {"PRIMFORGE_CACHE_DIR": tmp_path / "shared", "PRIMFORGE_CACHE_BYTES": limit}
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: run_python(script, **settings), range(8))) == {"right"}
    assert run_python(script, **settings) == "right"
    assert {path.suffix for path in (tmp_path / "shared").iterdir()} == {".kernel"}
    assert bytes_in(tmp_path / "shared") <= 2 * limit


def test_code_from_another_llvm_or_other_options_is_not_used(directory, monkeypatch):
    assert (compilations_from_cold(), compilations_from_cold()) == (1, 0)
    monkeypatch.setattr(compiler._llvm(), "llvm_version_info", (99, 0, 0))
    assert compilations_from_cold() == 1
    monkeypatch.setattr(compiler, "_MACHINE_OPTIONS", {**compiler._MACHINE_OPTIONS, "opt": 1})
    assert compilations_from_cold() == 1


@with_permissions
def test_an_entry_that_others_can_write_is_not_run(directory):
    compilations_from_cold()
    next(directory.iterdir()).chmod(0o666)
    assert (compilations_from_cold(), compilations_from_cold()) == (1, 0)


def test_the_command_shows_and_clears_only_our_files(directory, capsys):
    compilations_from_cold()
    (directory / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0
    assert "1 kernel," in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert "0 kernels," in capsys.readouterr().out
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]
    assert compilations_from_cold() == 1


def test_an_evicted_kernel_is_unloaded_once_nothing_uses_it(directory):
    src = sample((70,))
    bound = pf.Eltwise(pf.Desc.of(src), "abs").bind(src)
    code = weakref.ref(next(iter(program._kernels.recent.values())).code)
    forget()
    gc.collect()
    assert code() is not None
    assert_same(bound(), abs(src))
    del bound
    gc.collect()
    assert code() is None
    compilations_from_cold()
    assert not compiler._unused_libraries
