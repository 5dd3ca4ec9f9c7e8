"""Pickles outlive releases: they name only what is public, and the first format opens for good.

data/version_1.pickle was written once, from `originals()` and their results. Never write it again:
if a test of it fails, users' files fail too. A new format gets a new file beside it, and so
do new primitives: version_1_images.pickle has those for images, and version_1_records.bin those
with several results.
"""

import copy
import functools
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primforge as pf
from tests.support.catalogue import VISION
from tests.support.compare import assert_same, sample
from tests.support.processes import run_python
from tests.support.spoiling import class_of, valid_call

FROZEN = Path(__file__).parent / "data" / "version_1.pickle"
PUBLIC = {
    "primforge": pf.__all__,
    "primforge.post": pf.post.__all__,
    "primforge.math": dir(pf.math),
}

ROWS = pf.Desc((None, 12), "f32")
DESCS = {
    "any": pf.Desc((None, 8), "bf16", "any"),
    "arranged": pf.Desc((2, 20, None, 3), "s8", "nChw16c"),
    "strided": pf.Desc((None, 4), "f16", strides=(10, 2)),
    "reversed": pf.Desc((3, 4), "s64", strides=(-8, 2)),
    "cut": pf.Desc((4, 20), "u4", "aB8b").subtensor((2, 9), (1, 3)),
}


def every_kind_of_step(x, other):
    chosen = ((x > 0) & ~(other >= 2)) | ((x < -3) ^ (other <= -1)) | (x == 1) | pf.math.isnan(x)
    smooth = pf.math.erf(x / 8) + pf.math.expm1(-abs(x)) * pf.math.log1p(other**2) - 2**other
    return pf.math.where(chosen, smooth, pf.math.clip(pf.math.floor(x), -2, other))


def originals():
    """By name: a primitive and the keywords of one call."""
    src, image = sample((3, 12)), sample((1, 5, 2, 3), "f32", "varied")
    layer = pf.Matmul(
        ROWS,
        sample((12, 20)),
        sample((20,), "bf16"),
        src_scale=0.5,
        weights_scale=sample((1, 20), "f32", "powers"),
        dst_scale=pf.Desc((), "f32"),
        post_ops=[
            pf.post.eltwise("relu", 0.25),
            pf.post.binary("sub", sample((20,), "s8"), scale=0.5, zero_point=1),
            pf.post.prelu(sample((20,), "f32", "powers")),
            pf.post.custom(every_kind_of_step, pf.Desc((None, 20), "f32")),
            pf.post.sum(0.5),
        ],
    )
    residual, out = sample((3, 20)), sample((3, 20), seed=1)
    quantized = pf.Matmul(
        ROWS,
        sample((12, 20), "s4", "bits"),
        weights_scale=sample((3, 20), "f16", "powers"),
        weights_zero_point=sample((3, 20), "s8"),
    )
    blocking = pf.Reorder(
        pf.Desc.of(image), dtype="u8", layout="nChw8c", dst_scale=0.5, dst_zero_point=128
    )
    layer_call = {"src": src, "post3": residual, "dst_scale": np.float32(4), "out": out}
    others = {
        "quantized": quantized,
        "inner_product": pf.InnerProduct(
            ROWS, sample((4, 12)), layout=pf.Desc((3, 4), "f32", "ba")
        ),
        "reduction": pf.Reduction(ROWS, "norm_lp_sum", [1], keepdims=True, p=3, eps=0.5),
        "eltwise": pf.Eltwise(ROWS, "clip", -1, 2.5),
        "binary": pf.Binary(ROWS, 7.0, "select", condition=sample((12,), "boolean")),
        "softmax": pf.Softmax(ROWS, 0, log=True),
        "layer_norm": pf.LayerNorm(ROWS, sample((12,)), eps=0.25, rms=True),
    }
    return {
        "matmul": (layer, layer_call),
        "reorder": (blocking, {"src": image}),
        "concat": (pf.Concat([ROWS, sample((2, 12))], 0), {"src0": src}),
        "sum": (pf.Sum([ROWS, sample((3, 12), seed=1)], [2, -0.5]), {"src0": src}),
        **{name: (primitive, {"src": src}) for name, primitive in others.items()},
    }


@functools.cache
def frozen():
    """Plain data, in which each of our objects is a pickle of its own, and each array a list."""
    stored = pickle.loads(FROZEN.read_bytes())
    for further in sorted(FROZEN.parent.glob("version_1_*.pickle")):
        stored["primitives"] |= pickle.loads(further.read_bytes())
    return stored


def with_several_results():
    return pickle.loads(FROZEN.with_name("version_1_records.bin").read_bytes()).values()


def array_of(stored):
    return np.array(*stored)


def names_in(stored):
    """Each (module, name) that opening the pickle would import. It reads protocols up to 3."""
    listed = [text for code, text, _ in pickletools.genops(stored) if code.name == "GLOBAL"]
    return {tuple(text.split()) for text in listed}


def assert_only_public(stored, others=()):
    names = names_in(stored)
    assert any(module in PUBLIC for module, _ in names)
    for module, name in names:
        assert name in PUBLIC.get(module, ()) or module.split(".")[0] in ("builtins", *others)


def assert_runs_as_stored(name):
    stored, keywords, wanted = frozen()["primitives"][name]
    primitive = pickle.loads(stored)
    got = np.asarray(primitive(**{key: array_of(each) for key, each in keywords.items()}))
    assert_allclose(got, array_of(wanted), rtol=1e-5, atol=1e-6, strict=True)
    return primitive


@pytest.mark.parametrize("name", frozen()["primitives"])
def test_a_primitive_of_the_first_format_gives_its_stored_result(name):
    assert_only_public(frozen()["primitives"][name][0])
    assert_runs_as_stored(name)


def test_a_primitive_with_several_results_gives_those_that_were_stored():
    for stored, keywords, wanted in with_several_results():
        assert_only_public(stored)
        got = pickle.loads(stored)(**{key: array_of(each) for key, each in keywords.items()})
        for field, each in wanted.items():
            assert_allclose(getattr(got, field), array_of(each), rtol=1e-4, atol=1e-4, strict=True)


def test_weights_packed_for_one_instruction_set_serve_the_others(configuration):
    layer = assert_runs_as_stored("matmul")
    assert layer.implementation.startswith(f"cpu:{configuration.instruction_set.lower()}:")
    native = pf.Matmul(ROWS, pf.Desc((12, 20), "f32", "any"))
    assert layer.desc("weights") == native.desc("weights")


def test_the_first_format_keeps_the_layout_of_a_result():
    blocking = pickle.loads(frozen()["primitives"]["reorder"][0])
    result = blocking(np.zeros((1, 5, 2, 3), np.float32))
    assert result.desc == blocking.desc("dst") == pf.Desc((1, 5, 2, 3), "u8", "nChw8c")


@pytest.mark.parametrize("name", frozen()["descs"])
def test_a_description_of_the_first_format(name):
    assert pickle.loads(frozen()["descs"][name]) == DESCS[name]


@pytest.mark.parametrize("name", frozen()["tensors"])
def test_a_tensor_of_the_first_format(name):
    stored, desc, wanted = frozen()["tensors"][name]
    tensor = pickle.loads(stored)
    assert tensor.desc == pickle.loads(desc)
    assert_same(tensor.numpy(), array_of(wanted))


def test_the_small_things_of_the_first_format():
    step, record, stream = map(pickle.loads, frozen()["others"])
    assert_same(pf.reorder(np.float32([1, -2]), post_ops=[step]), np.float32([4, 7]))
    assert record == pf.Record(dst=1, mean=2)
    assert repr(stream) == "Stream('cpu')"


def test_every_primitive_names_only_what_is_public():
    primitives = [primitive for primitive, _ in originals().values()]
    primitives.append(pf.Quantize(ROWS, "s8", -1))
    primitives += [class_of(name)(**valid_call(name)[0]) for name in [*VISION, "attention"]]
    primitives += [pickle.loads(stored) for stored, _, _ in with_several_results()]
    classes = {each for each in vars(pf).values() if hasattr(each, "bind")}
    assert set(map(type, primitives)) == classes, "add the new class here"
    assert_only_public(pickle.dumps(primitives, 3))


def test_the_types_that_arguments_came_in_are_not_pickled():
    primitive = pf.Softmax(
        pf.Desc(np.int64([2, 3]), np.float32),
        np.int8(1),
        log=np.True_,
        dtype=np.dtype("f2"),
        layout=np.str_("ba"),
        post_ops=[
            pf.post.eltwise(np.str_("elu"), np.float32(2)),
            pf.post.custom(lambda x: pf.math.where(x < np.float32(0), x, np.float64("nan"))),
        ],
    )
    assert_only_public(pickle.dumps(primitive, 3))


def test_all_else_that_a_user_holds_names_only_what_is_public():
    src = sample((2, 5))
    named = [getattr(pf, name) for name in pf.__all__] + [pf.math.sigmoid, pf.math.gelu_erf]
    named = [each for each in named if callable(each)]
    assert pickle.loads(pickle.dumps(named)) == named
    values = [
        pf.layer_norm(src, save=True),
        pf.post.custom(every_kind_of_step, src),
        pf.asarray(src),
        pf.Stream(pf.Engine()),
        pf.InvalidArgument("why"),
    ]
    assert_only_public(pickle.dumps([named, values], 3), others=["numpy"])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_carries_a_primitive(protocol):
    src, weights = sample((3, 12)), sample((12, 20))
    layer = pickle.loads(pickle.dumps(pf.Matmul(ROWS, weights), protocol))
    assert_same(layer(src), src @ weights)


def test_a_new_process_held_to_the_oldest_instruction_set_opens_a_pickle(tmp_path):
    src, weights = sample((9, 12)), sample((12, 150))
    path = tmp_path / "layer.pickle"
    path.write_bytes(pickle.dumps((pf.Matmul(ROWS, weights), src, src @ weights)))
    script = f"""
        import pathlib, pickle
        layer, src, wanted = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
        print(np.array_equal(layer(src), wanted), layer.implementation.split(":")[1])
    """
    assert run_python(script, PRIMFORGE_MAX_CPU_ISA="SSE41") in ("True sse41", "True neon")


@pytest.mark.parametrize("kind", ["primitive", "tensor", "post-op"])
def test_a_later_format_is_refused_with_the_way_out(kind):
    if kind == "primitive":
        original = pf.Softmax(ROWS)
        state = original.__getstate__() | {"version": 99}
    else:
        original = pf.asarray([1.0]) if kind == "tensor" else pf.post.sum()
        state = (99, *original.__getstate__()[1:])
    with pytest.raises(pf.Unsupported, match="Upgrade"):
        object.__new__(type(original)).__setstate__(state)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize("byte_order", ["=", "S"])
def test_a_bound_call_refuses_to_leave_its_memory(duplicate, byte_order):
    src = sample((3, 12)).astype(np.dtype("f").newbyteorder(byte_order))
    with pytest.raises(pf.Unsupported, match="bind the copy"):
        duplicate(pf.Softmax(ROWS).bind(src))
