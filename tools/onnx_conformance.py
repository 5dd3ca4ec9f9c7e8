"""Run ONNX's backend node tests on primforge, and count how they end.

A test passes, is refused with `pf.Unsupported`, or is wrong, as any other error counts too. One
that ONNX's own reference evaluator fails as well is counted apart, as unsound. The exit status is 1
if one is wrong. ONNX takes about a minute to generate the tests, so `--keep` stores them in a file
for the next run.
"""

from __future__ import annotations

import argparse
import collections
import functools
import pickle
import random
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import primforge as pf
from primforge.onnx import Backend


def generated_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [(it.name, it.model.SerializeToString(), it.data_sets, it.rtol, it.atol) for it in cases]


def kept_cases(path):
    if path is None:
        return generated_cases()
    if not path.exists():
        path.write_bytes(pickle.dumps(generated_cases()))
    return pickle.loads(path.read_bytes())


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(each) for each in value]
    return None if value is None else np.asarray(value)


def compare(expected, results, rtol, atol):
    """ONNX's comparison, which cannot take a sequence of scalars apart by itself."""
    assert len(results) == len(expected), "the numbers of outputs differ"
    for wanted, found in zip(expected, results, strict=True):
        if isinstance(wanted, list):
            compare(wanted, found, rtol, atol)
        else:
            Runner.assert_similar_outputs([wanted], [found], rtol, atol)


def check(case, prepare):
    _, text, data_sets, rtol, atol = case
    model = onnx.ModelProto.FromString(text)
    run, names = prepare(model), [each.name for each in model.graph.input]
    for inputs, expected in data_sets:
        results = run(dict(zip(names, as_value(list(inputs)), strict=False)))
        compare(as_value(list(expected)), results, rtol, atol)


def with_initializers(case, first):
    """The same test, with the inputs from `first` on stored in the model, as weights are."""
    name, text, data_sets, *tolerances = case
    model, (inputs, expected) = onnx.ModelProto.FromString(text), data_sets[0]
    values = as_value(list(inputs))
    if not all(isinstance(each, np.ndarray) for each in values):
        return case
    for declared, value in list(zip(model.graph.input, values, strict=False))[first:]:
        model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    del model.graph.input[first:]
    return name, model.SerializeToString(), [(values[:first], expected)], *tolerances


def is_sound(case):
    try:
        with np.errstate(all="ignore"):
            check(case, lambda model: functools.partial(ReferenceEvaluator(model).run, None))
    except AssertionError:
        return False
    except Exception:  # The reference cannot run it, which says nothing about the test.
        return True
    return True


def outcome(case, engine):
    try:
        check(case, lambda model: Backend.prepare(model, engine).run)
    except pf.Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        is_excused = isinstance(error, AssertionError) and not is_sound(case)
        return "unsound" if is_excused else "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only names that match this")
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="a pickle of your own to reuse")
    parser.add_argument("--verbose", action="store_true", help="name all that do not pass")
    parser.add_argument(
        "--fed", type=int, metavar="COUNT", help="store all later inputs as weights"
    )
    options = parser.parse_args()
    cases = [each for each in kept_cases(options.keep) if re.search(options.pattern, each[0])]
    if options.sample is not None:
        cases = random.Random(options.seed).sample(cases, min(options.sample, len(cases)))
    if options.fed is not None:
        cases = [with_initializers(each, options.fed) for each in cases]
    counts = collections.Counter(passed=0, refused=0, unsound=0, wrong=0)
    for case in cases:
        kind, reason = outcome(case, options.engine)
        counts[kind] += 1
        if kind == "wrong" or (kind != "passed" and options.verbose):
            print(f"{kind}: {case[0]}: {' '.join(reason.split())[:400]}", flush=True)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    print(f"onnx {onnx.__version__} on {options.engine}: {len(cases):,} tests, {summary}")
    return int(counts["wrong"] > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
