"""The README and the manual: examples run, links lead somewhere, and the reference is whole."""

import ast
import doctest
import inspect
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import primforge as pf
from primforge.api.request import MAX_POST_OPS, MAX_SOURCES, Options
from primforge.api.tracing import MAX_TRACE_STEPS
from primforge.cli import _COMMANDS
from primforge.core.dtypes import DTYPES
from primforge.core.layout import MAX_RANK
from primforge.core.settings import MAX_THREADS
from primforge.maths.activations import ACTIVATIONS
from primforge.maths.arithmetic import BINARY_ALGORITHMS
from tests.support.compare import threads

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GPU_PAGE = ROOT / "docs" / "gpu.md"
PYTORCH_PAGE = ROOT / "docs" / "pytorch.md"  # tests/test_torch_backend.py runs it.
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", read(page))


REFERENCE = prose(ROOT / "docs" / "reference.md")


def table_under(heading):
    """The cells of the first table after a heading of the reference, without its head."""
    table = re.search(rf"^#+ {heading}\n.*?^(\|.*?)\n\n", REFERENCE, re.MULTILINE | re.DOTALL)[1]
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]


def run_session(code, namespace, page, line):
    """A block of `>>>` lines must print what it shows."""
    session = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), line)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(session, clear_globs=False).failed
    namespace.update(session.globs)


def run_examples(page, text, without=()):
    """Run the blocks in order, except those that import a library in `without`."""
    namespace = {"__name__": page.stem}
    blocks = [block for block in FENCED.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "an indented block would not be run"
    with threads(pf.get_num_threads()):
        for block in blocks:
            if any(f"import {library}" in block[2] for library in without):
                continue
            line = text.count("\n", 0, block.start(2))
            if block[2].startswith(">>>"):
                run_session(block[2], namespace, page, line)
            else:  # The blank lines make a traceback point into the page.
                exec(compile("\n" * line + block[2], str(page), "exec"), namespace)


@pytest.mark.parametrize(
    "page", sorted({*PAGES} - {GPU_PAGE, PYTORCH_PAGE}), ids=lambda page: page.name
)
def test_examples_run(page):
    run_examples(page, read(page))


def run_gpu_examples(device, without):
    text, choice = read(GPU_PAGE), 'engine = "opencl"'
    assert text.count(choice) == 1
    run_examples(GPU_PAGE, text.replace(choice, f'engine = "{device}"'), without)


def test_gpu_examples_run(device):
    run_gpu_examples(device, without=["torch"] if device == "opencl" else ["torch", "pyopencl"])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_gpu_examples_run_with_pytorch(device):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch is built without CUDA")
    run_gpu_examples(device, without=["pyopencl"])


def test_the_gpu_page_lists_every_example():
    names = [path.name for path in (ROOT / "examples").glob("*.py")]
    assert [name for name in names if f"(../examples/{name})" not in prose(GPU_PAGE)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []


def test_the_reference_has_every_public_name():
    names = [f"pf.{name}" for name in pf.__all__] + [f"pf.post.{name}" for name in pf.post.__all__]
    names += [*dir(pf.math), *DTYPES, *BINARY_ALGORITHMS, *Options.__annotations__]
    names += re.findall(r"PRIMFORGE_[A-Z_]+", inspect.getsource(pf.core.settings))
    assert [name for name in names if not re.search(rf"`{name}\b", REFERENCE)] == []


@pytest.mark.parametrize("module", ["graph", "onnx", "torch"])
def test_the_reference_has_every_name_for_whole_models(module):
    # Read and not imported, since PyTorch may be missing.
    source = read(ROOT / "src" / "primforge" / module / "__init__.py")
    names = ast.literal_eval(re.search(r"__all__ = (\[.*?\])", source, re.DOTALL)[1])
    (row,) = (row for row in table_under("Whole models") if f"`primforge.{module}`" in row[0])
    assert [name for name in names if not re.search(rf"\b{name}\b", row[2])] == []


def test_the_guide_has_every_command():
    guide = prose(ROOT / "docs" / "guide.md")
    assert [name for name in _COMMANDS if f"| `primforge {name}" not in guide] == []


def test_the_architecture_names_files_that_exist():
    folders = ("src", "tests", "benchmarks", "tools")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`([\w/*]+\.py)`", prose(ROOT / "docs" / "architecture.md")))
    assert named and [name for name in named if not any(path.match(name) for path in files)] == []


def test_the_reference_has_each_primitives_parameters():
    for signature, class_name, _ in table_under("Primitives"):
        name, _, listed = signature.removeprefix("pf.").removesuffix(")").partition("(")
        documented = inspect.signature(eval(f"lambda {listed}, **options: None"))
        for public in (name, class_name.removeprefix("pf.")):
            actual = inspect.signature(getattr(pf, public)).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in actual]
            assert bare == list(documented.parameters.values()), public


def test_the_reference_has_the_formula_and_defaults_of_each_activation():
    rows = table_under("Eltwise algorithms")
    assert {row[0] for row in rows} == {entry.name for entry in ACTIVATIONS.values()}
    for name, formula, *shown in rows:
        entry = ACTIVATIONS[name]
        defaults = [float(Fraction(c) if "/" in c else c) if c else None for c in shown]
        assert defaults == [entry.alpha, entry.beta], name
        # Other values than the defaults, which would hide a missing factor.
        alpha, beta = entry.alpha is not None and 0.75, entry.beta is not None and 2.0
        points = [0.3, 2.5] if name in ("log", "sqrt") else [-4.0, -2.5, -0.3, 0.3, 2.5]
        names = {**vars(math), "alpha": alpha, "beta": beta}
        expected = [eval(formula, names | {"x": x}) for x in points]
        result = pf.eltwise(points, name, alpha or None, beta or None)
        np.testing.assert_allclose(result, expected, rtol=1e-9, err_msg=name)


def test_the_reference_has_the_limits():
    limits = [int(most) for _, most in table_under("Limits") if most.isdecimal()]
    assert limits == [MAX_RANK, MAX_SOURCES, MAX_POST_OPS, MAX_TRACE_STEPS, MAX_THREADS]
