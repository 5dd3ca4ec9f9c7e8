"""Calls of each backward pass, made from the forward strategies, and the two ways to check one."""

import pickle
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.api.operations import BACKWARD
from primforge.bench import reference
from primforge.bench.reference import backward
from tests.support.catalogue import PRIMITIVES
from tests.support.compare import (
    ENGINE,
    Operand,
    Placed,
    assert_matches,
    expected_of,
    keywords_of,
    substitute,
    threads,
)
from tests.support.spoiling import class_of
from tests.support.strategies import one_in, operand, pick

NAMES = [name for name in PRIMITIVES if f"{name}_backward" in BACKWARD]
TYPES = ["f32"] * 5 + ["bf16", "f16", "f64"]


class Case(NamedTuple):
    name: str
    forward: dict
    diff_dst: Operand
    fields: list
    saves: bool
    outs: dict
    style: str


def case_of(name, dice, odds=8):
    call = PRIMITIVES[name].build(dice, dtypes=TYPES, odds=odds, fills=("normal",))
    shape = expected_of(call).estimate.shape
    forward = {k: v for k, v in call.arguments.items() if k not in ("out", "dtype", "layout")}
    if "post_ops" in forward:
        forward["post_ops"] = [s for s in forward["post_ops"] if not isinstance(s, reference.Sum)]
    if odds and one_in(dice, odds):
        forward["dropout"] = reference.Dropout(0.25, 7, 3)
    fields = [
        field
        for field in BACKWARD[f"{name}_backward"].fields
        if field in forward and forward[field].dtype != "boolean"
    ]
    fields = [pick(dice, fields)] if one_in(dice, 4) else fields
    diff_dst = operand(dice, shape, TYPES, ["normal"])
    if "out" in call.arguments:
        diff_dst = replace(diff_dst, placement=call.arguments["out"].placement)
    outs = {
        field: operand(dice, forward[field].shape, TYPES, writable=True)
        for field in fields
        if one_in(dice, 2)
    }
    style = pick(dice, ["function", "function", "class", "pickled"])
    return Case(name, forward, diff_dst, fields, one_in(dice, 2), outs, style)


def case_for_the_reference(name, dice):
    case = case_of(name, dice)
    steps = case.forward.get("post_ops", [])
    steps[:] = [each for each in steps if not isinstance(each, reference.Custom)]
    if "mask" in case.fields:  # Finite differences check its gradient.
        return case._replace(fields=["query", "key", "value"], outs={})
    return case


def _as_a_class(case, arguments, asked):
    """Those tensors that are not constants are described, with some sizes left open."""
    operands = case.forward | {"diff_dst": case.diff_dst}
    described, run_time = dict(arguments), {}
    for name, each in operands.items():
        if isinstance(each, Operand) and each.role != "constant":
            shape = [None if each.role == "open" and not n else s for n, s in enumerate(each.shape)]
            described[name], run_time[name] = pf.Desc(shape, each.dtype), arguments[name]
    saved, out = asked.pop("saved"), asked.pop("out")
    asked["dtype"] = {field: each.dtype for field, each in case.outs.items()}
    asked["saved"] = saved and {field: pf.Desc.of(each) for field, each in vars(saved).items()}
    primitive = class_of(f"{case.name}_backward")(**described, **asked)
    if case.style == "pickled":
        primitive = pickle.loads(pickle.dumps(primitive))
    return primitive.bind(**run_time, saved=saved, out=out)()


def check_against_the_reference(case, thread_counts=(1, 3)):
    """In the case's own types and layouts, with every tensor next to a guard page."""
    placed = {}

    def place(name, given):
        placed[name] = Placed(given)
        if ENGINE != "cpu" and (given.seed + len(placed)) % 3:
            placed[name].move_to(ENGINE)
        return placed[name].values

    given = case.forward | {"diff_dst": case.diff_dst}
    values = substitute(given, "", place)
    arguments = keywords_of(substitute(given, "", lambda name, _: placed[name].argument))
    saved = kept = None
    if case.saves:
        forward = {name: each for name, each in arguments.items() if name != "diff_dst"}
        everything = *given.values(), *case.outs.values()
        is_wide = "f64" in [each.dtype for each in everything if isinstance(each, Operand)]
        wide = ("dst", "logsumexp")[: 1 + (case.name == "attention")] * is_wide
        saved = getattr(pf, case.name)(**forward, save=True, dtype=dict.fromkeys(wide, "f64"))
        kept = {field: np.asarray(each) for field, each in vars(saved).items()}
    types = {field: each.dtype for field, each in case.outs.items()}
    expected = getattr(backward, case.name)(**values, saved=kept, wrt=case.fields, dtype=types)
    bits = set()
    for count in thread_counts:
        outs = {field: Placed(each, is_result=True) for field, each in case.outs.items()}
        asked = {"saved": saved, "wrt": case.fields}
        asked["out"] = {field: each.argument for field, each in outs.items()}
        with threads(count):
            if case.style == "function":
                result = getattr(pf, f"{case.name}_backward")(**arguments, **asked)
            else:
                result = _as_a_class(case, arguments, asked)
        assert [field for field, each in vars(result).items() if each is not None] == case.fields
        for each in outs.values():
            each.assert_only_elements_written()
        got = [outs[f].read() if f in outs else np.asarray(getattr(result, f)) for f in case.fields]
        for field, each in zip(case.fields, got, strict=True):
            assert_matches(each, expected[field])
        bits.add(b"".join(each.tobytes() for each in got))
    assert len(bits) == 1, "the bits depend on the number of threads"
    for each in placed.values():
        each.assert_unchanged()


def check_against_differences(name, arguments, fields, saves=False):
    """In f64, along a random direction for each input. It also checks `accumulate`."""
    random, forward = np.random.default_rng(0), getattr(pf, name)
    result = forward(**arguments, save=True)
    diff_dst = random.standard_normal(result.dst.shape)
    finite = np.isfinite(result.dst)  # The maximum of a window that is all padding is -inf.
    outs = {field: np.ones(np.shape(arguments[field])) for field in fields}
    more = {"out": outs, "accumulate": True} if saves else {}
    found = getattr(pf, f"{name}_backward")(
        diff_dst, **arguments, wrt=fields, saved=result if saves else None, **more
    )
    for field in fields:
        at = arguments[field]
        direction = random.standard_normal(np.shape(at))
        terms = (getattr(found, field) - saves) * direction
        errors = []
        # The shorter step serves where the longer crosses a kink, or a curve is tight.
        for step in (1e-6, 1e-8):
            above, below = (
                forward(**arguments | {field: at + h * direction}) for h in (step, -step)
            )
            slopes = diff_dst[finite] * (above[finite] - below[finite]) / (2 * step)
            rounding = 1e-15 * np.linalg.norm((diff_dst * (1 + abs(result.dst)))[finite]) / step
            allowed = 1e-7 * np.linalg.norm(terms) + 4 * rounding
            errors.append(abs(slopes.sum() - terms.sum()) / (allowed + 1e-300))
        assert min(errors) <= 1, f"the gradient of {field} is off by {min(errors):.3g} tolerances"


def in_double(case):
    """The forward's arguments as dense f64 arrays, in which no two values tie."""

    def widened(name, given):
        values = Placed(given).values
        if name not in BACKWARD[f"{case.name}_backward"].fields or given.dtype == "boolean":
            return values
        noise = np.random.default_rng(given.seed).uniform(-0.01, 0.01, given.shape)
        return values.astype(np.float64) + noise

    return keywords_of(substitute(case.forward, "", widened))
