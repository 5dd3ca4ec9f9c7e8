"""No schedule touches a byte that is not its own. A fault here ends the process.

With PRIMFORGE_TEST_ENGINE=opencl, run this file under Oclgrind, which reports such bytes and races.
"""

import importlib
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import primforge as pf
from primforge import schedule
from primforge.api import dispatch
from primforge.api.operations import BACKWARD, OPERATIONS
from primforge.bench import reference
from primforge.schedule.gpu import strips
from primforge.targets.cpu import instruction_sets
from tests.support.catalogue import PRIMITIVES, dice_for
from tests.support.compare import (
    ENGINE,
    Call,
    Configuration,
    Operand,
    Strided,
    assert_same,
    sample,
)
from tests.support.encodings import grouped_call, grouped_matmuls, packed_call, packed_matmuls
from tests.support.gradients import Case, check_against_the_reference
from tests.support.guarded import check_guarded, guarded, guarded_bytes
from tests.support.layers import WINOGRAD_LAYERS, Layer
from tests.support.processes import CHECKOUT, run_python
from tests.support.strategies import MULTIPLIER, SEED, Dice

ON_CPU = ENGINE == "cpu"
BY_COLUMNS = Strided((1, 0))
either_end = pytest.mark.parametrize("at_end", [True, False] if ON_CPU else [True])


def product(rows, depth, columns, batch=(), weights=Strided(), role="fixed", **more):  # noqa: B008
    arguments = {
        "src": Operand((*batch, rows, depth)),
        "weights": Operand((*batch, depth, columns), placement=weights, role=role),
        "bias": Operand((columns,)),
    }
    return Call("matmul", arguments | more, style="class")


def compressed(rows, depth, columns, dtype, group, source="f32"):
    arguments = {
        "src": Operand((rows, depth), source),
        "weights": Operand((depth, columns), dtype, role="constant"),
        "weights_scale": Operand((depth // group, columns), fill="powers", role="constant"),
    }
    return Call("matmul", arguments, style="class")


def reduction(shape, axes):
    return Call("reduction", {"src": Operand(shape), "algorithm": "sum", "axes": axes})


def attention(queries, keys, dtype="f32", **more):
    arguments = {
        "query": Operand((1, 2, queries, 19), fill="normal"),
        "key": Operand((1, 1, keys, 19), dtype),
        "value": Operand((1, 1, keys, 21), dtype),
    }
    return Call("attention", arguments | more)


DEPTHWISE = Layer((1, 19, 4, 5), 19, 3, padding=1, groups=19).call()
# Small random problems seldom reach these kernels, or their chunks, blocks and parts.
AWKWARD = [
    Call("reorder", {"src": Operand((37, 71)), "out": Operand((37, 71), placement=BY_COLUMNS)}),
    Call("reorder", {"src": Operand((3, 91)), "out": Operand((3, 91), "s8", placement=BY_COLUMNS)}),
    Call("eltwise", {"src": Operand((20_001,)), "algorithm": "abs", "dtype": "f16"}),
    reduction((3, 70_001), 1),
    reduction((4099, 19), 0),
    Call("softmax", {"src": Operand((3, 1001), fill="normal")}),
    Call("softmax", {"src": Operand((21, 133), fill="normal"), "axis": 0}),
    product(5, 7, 3, batch=(9,)),
    product(3, 131, 23, weights=BY_COLUMNS),
    product(7, 35, 69),
    grouped_call((1, 0, 9), 35, 21, spare=1),
    packed_call(7, 35, 69),
    product(37, 29, 43, post_ops=[reference.Eltwise("tanh")]),
    *[product(41, 2101, 581, role="constant"), product(41, 2101, 581, weights=BY_COLUMNS)] * ON_CPU,
    *[compressed(3, 136, 75, "s4", 8), compressed(19, 136, 75, "u8", 136)] * ON_CPU,
    compressed(5, 96, 37, "u4", 16),
    compressed(6, 136, 75, "s4", 8, source="u8"),
    Layer((1, 17, 4, 5), 19, 3, padding=1).call(),
    DEPTHWISE,
    attention(1, 1031, kv_lengths=Operand((1,), "s32", "counts")),
    attention(19, 101, "f16", mask=Operand((19, 101), "boolean"), causal="bottom_right"),
    *[WINOGRAD_LAYERS["ragged"].call()] * ON_CPU,
]


def check_sparse(side, columns, at_end):
    def placed(values):
        array = guarded_bytes(values.nbytes, at_end).view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    random, step = np.random.default_rng(columns), 1 if side == "src" else -1
    # One row is long enough to be summed in parts, and the last is empty.
    kept = np.repeat(np.int32(range(6)), [3, 0, 700, 1, 9, 0])
    indices = (kept, random.integers(0, 37, kept.size, np.int32))[::step]
    values, elements = sample(kept.shape), np.zeros((6, 37)[::step], np.float32)
    np.add.at(elements, indices, values)
    desc, dense = pf.Desc.coo(elements.shape, "f32", kept.size), sample((37, columns)[::step])
    with guarded(at_end) as seen:
        matrix = pf.Tensor(desc, (placed(values), *indices))
        got = pf.matmul(*(matrix, placed(dense))[::step])
    assert_same(got, np.matmul(*(elements, dense)[::step]))
    return seen


def check_weights_gradient(groups, at_end):
    seed = 0 if at_end else 3
    image = Operand((2, 19, 4, 5), placement=Strided((0, 2, 3, 1)), seed=seed)
    weights = Operand((19, 19 // groups, 3, 3), seed=seed)
    forward = {"src": image, "weights": weights, "padding": 1, "groups": groups}
    with guarded(at_end) as seen:
        case = Case("convolution", forward, image, ["weights"], False, {}, "function")
        check_against_the_reference(case, [1])
    return seen


def kernels_in_the_source():
    folder = Path(schedule.__file__).parent / ("cpu" if ON_CPU else "gpu")
    text = "".join(path.read_text() for path in folder.glob("*.py"))
    names = re.findall(r'(?:Launch|_launch|Method)\(\s*"(\w+)"(?: if [\w.]+ else "(\w+)")?', text)
    # tests/test_matrix_unit.py guards the first. The rest run only on CUDA, which nothing guards.
    elsewhere = "matrix_unit_", "library_", "mend_", "tensor_"
    return {name for pair in names for name in pair if name and not name.startswith(elsewhere)}


def test_every_primitive_has_problems():
    assert set(PRIMITIVES) == {operation.name for operation in OPERATIONS.values()}


def test_the_soak_can_scale_every_operation(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    calls = importlib.import_module("load")._calls(np.ones((16, 512), np.float32))
    assert set(calls) == {*OPERATIONS, *(each.forward.name for each in BACKWARD.values())}


@either_end
@pytest.mark.parametrize("name", PRIMITIVES)
def test_random_problems(name, configuration, at_end):
    for dice in dice_for(name, configuration, 2 * MULTIPLIER):
        call = PRIMITIVES[name].build(dice, styles=["function", "class"])
        check_guarded(call, configuration, at_end)


@pytest.mark.skipif(not ON_CPU, reason="it is about the CPU's schedules")
def test_tensors_that_are_beyond_the_second_cache(monkeypatch):
    """With a tiny one, small problems are staged and prefetched as large ones are."""
    row = instruction_sets.choose()
    tiny = replace(row.capabilities, level1_bytes=4096, level2_bytes=512, cores=5)
    monkeypatch.setattr(instruction_sets, "choose", lambda: replace(row, capabilities=tiny))
    residual = [reference.Binary("add", Operand((45, 83), "s4"))]
    calls = [
        product(45, 141, 83, post_ops=residual, dropout=reference.Dropout(0.5, 7)),
        grouped_call((1, 0, 29), 35, 21, weights={"role": "fixed"}),
        Layer((2, 48, 5, 7), 35, 1).call(),
    ]
    for kind in range(round(MULTIPLIER)):
        dice = Dice(f"{SEED} {kind}", 0)
        calls += [PRIMITIVES[name].build(dice) for name in ("matmul", "convolution", "pooling")]
        calls += [grouped_matmuls.build(dice, kind % 2), packed_matmuls.build(dice)]
    for number, call in enumerate(calls):
        check_guarded(call, Configuration(), at_end=number % 2 == 0)


@pytest.mark.parametrize(("source", "stored"), [("bf16", "bf16"), ("u8", "s8")])
def test_narrow_weights_that_are_the_same_in_every_column(source, stored):
    weights = Operand((67, 128), stored, placement=Strided(steps=(1, 0)))
    call = Call("matmul", {"src": Operand((33, 67), source), "weights": weights, "dtype": "f32"})
    assert check_guarded(call, Configuration(), at_end=True)


@either_end
def test_every_kernel_is_reached(configuration, at_end, monkeypatch):
    seen = set().union(*(check_guarded(call, configuration, at_end) for call in AWKWARD))
    for side, columns in [("src", 1), ("src", 19), ("src", 149), ("weights", 5)]:
        seen |= check_sparse(side, columns, at_end)
    seen |= check_weights_gradient(1, at_end) | check_weights_gradient(19, at_end)
    if not ON_CPU:  # Work that is large enough for strips would take Oclgrind minutes.
        monkeypatch.setattr(strips, "_FEWEST_PRODUCTS", 1)
        dispatch.reset()
        seen |= check_guarded(DEPTHWISE, configuration, at_end) | check_weights_gradient(19, at_end)
    assert configuration.schedules == "general" or seen == kernels_in_the_source()


@pytest.mark.skipif(not ON_CPU, reason="Oclgrind reports, and does not end the process")
def test_a_scratch_area_that_is_too_small_is_caught():
    script = """
        import os, signal
        from primforge.schedule.cpu import reductions
        from tests.support.guarded import guarded

        honest = reductions.general_reduction
        reductions.general_reduction = lambda *given: honest(*given)._replace(scratch_bytes=64)
        if not (child := os.fork()):
            with guarded(at_end=True):
                pf.softmax(np.ones((9, 100), np.float32))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV)
    """
    assert run_python(script, PYTHONPATH=os.pathsep.join(sys.path)) == "True"


@either_end
@pytest.mark.parametrize("inner", [(0,), (1, 0), (0, 3)])
def test_a_sum_of_nothing_reads_nothing(configuration, inner, at_end):
    arguments = {
        "src": Operand((5, *inner)),
        "weights": Operand((63, *inner)),
        "bias": Operand((63,)),
    }
    assert check_guarded(Call("inner_product", arguments), configuration, at_end)
