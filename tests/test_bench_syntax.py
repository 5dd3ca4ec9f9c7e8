"""What `primforge bench` makes of command lines and batch files. Nothing here runs a kernel."""

import codecs
import contextlib
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest

import primforge as pf
from primforge.bench.calls import Call
from primforge.bench.drivers import DRIVERS
from primforge.bench.selection import Selection
from primforge.bench.syntax.commands import Reader
from primforge.bench.syntax.settings import SETTERS, WITHOUT_EFFECT
from tests.support.benching import bench, listed

BATCH = """\
# Two sections, for a café.
--eltwise --dt=f32,bf16  # A comment after a word.
--alg=relu, \\
      gelu_erf
2x3_n"first"
--reset \\
    --attr-post-ops=sum+\\
add:f32:per_oc 4x5
"""
BATCH_PROBLEMS = [
    '--eltwise 2x3_n"first"',
    '--eltwise --alg=gelu_erf 2x3_n"first"',
    '--eltwise --dt=bf16 2x3_n"first"',
    '--eltwise --dt=bf16 --alg=gelu_erf 2x3_n"first"',
    "--eltwise --attr-post-ops=sum+add:f32:per_oc 4x5",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def problems_of(words, **selection):
    return list(Selection(**selection).problems(Reader().families(words)))


def call_of(line):
    [problem] = problems_of(line.split())
    return Call(problem)


def test_lists_give_every_combination_and_an_empty_entry_is_the_default():
    assert listed("--reorder --sdt=,s8 --dtag=ba,abx 2x3") == [
        "--reorder --dtag=ba 2x3",
        "--reorder 2x3",
        "--reorder --sdt=s8 --dtag=ba 2x3",
        "--reorder --sdt=s8 2x3",
    ]


def test_options_hold_until_a_reset_or_a_driver():
    line = "--softmax --engine=opencl --axis=0 1 2 --reset 3 --axis=0 --concat 4:4"
    assert [each.removeprefix("--engine=opencl ") for each in listed(line)] == [
        "--softmax --axis=0 1",
        "--softmax --axis=0 2",
        "--softmax 3",
        "--concat 4:4",
    ]
    assert all(each.startswith("--engine=opencl ") for each in listed(line))


def test_match_sees_options_and_names_until_a_reset():
    line = "--eltwise --match=s8.*keep --dt=f32,s8 1nkeep 2ndrop --reset 3"
    assert listed(line) == ["--eltwise --dt=s8 1nkeep", "--eltwise 3"]


@pytest.mark.parametrize(
    "pattern",
    ["sum+relu", r"sum\+relu", r"\(abs\|relu\)", "(abs|relu)", "relu.[[:digit:]]", r"u.2\{2\}"],
)
def test_match_takes_either_of_benchdnns_dialects(pattern):
    line = f"--match={pattern} --eltwise --attr-post-ops=sum,sum+relu 22"
    assert listed(line) == ["--eltwise --attr-post-ops=sum+relu 22"]


def test_a_list_of_which_nothing_is_left_is_pointed_out():
    run = bench("--sum --match=absent 3")
    assert (run.code, run.counts) == (0, {})
    assert "no problem is left" in run.err


def test_commands_may_be_pasted_with_the_programs_name(folder):
    (folder / "script").write_text("./tests/benchdnn --sum 3\nbenchdnn.exe --eltwise 4\n")
    assert listed("benchdnn --batch=script") == ["--sum 3", "--eltwise 4"]


def test_our_own_options_are_read_like_the_others():
    assert listed("--SAMPLE=1 --exclude= --sum 3 3") == ["--sum 3"]


@pytest.mark.parametrize("canonical", ["false", "true"])
def test_a_printed_command_is_that_problem_again(canonical):
    line = "--matmul --dt=f32,u8:s8:f32 --attr-scales=,wei:per_oc+dst:0:1e+2 --bia_dt=f16 2x3:3x4"
    plain = listed(line)
    printed = listed(f"--canonical={canonical} {line}")
    assert [listed(each)[0] for each in printed] == plain
    assert ("--stag=any" in printed[0]) == (canonical == "true")


def test_start_and_repeats():
    assert listed("--sum --repeats-per-prb=2 --start=1 1 2") == ["--sum 1", "--sum 2", "--sum 2"]


def test_an_option_after_the_last_problem_is_pointed_out():
    run = bench("--mode=L --sum 3 --engine=gpu --seed=1")
    assert run.commands == ["--sum 3"]
    assert "--engine=gpu applies to nothing" in run.err


def test_the_options_for_onednns_internals_are_accepted():
    assert listed("--sum", *[f"--{name}=x" for name in WITHOUT_EFFECT], "3") == ["--sum 3"]


def test_help_lists_each_driver_with_its_options():
    run = bench("--help")
    assert run.code == 0
    assert {"--lnorm", "--stat_tag", "--attr-dropout"} <= set(run.out.split())
    assert bench("").code == 2


@pytest.mark.parametrize(
    ("line", "name", "shape"),
    [
        ("--matmul --attr-scales=wei:per_oc 2x4x8:2x8x6", "weights_scale", (1, 1, 6)),
        ("--matmul --attr-scales=wei:per_ocic:f16:4x1 2x4x8:2x8x6", "weights_scale", (1, 2, 6)),
        ("--matmul --attr-zero-points=src:7:u4:1x2 2x4x8:2x8x6", "src_zero_point", (2, 4, 4)),
        ("--matmul --attr-post-ops=add:f32:per_oc 2x4x8:2x8x6", "post0", (1, 4, 1)),
        ("--matmul --attr-post-ops=relu+prelu:per_oc 2x4x8:2x8x6", "post1", (1, 1, 6)),
        ("--matmul --bia-dt=f32 --bia_mask=5 2x4x8:1x8x6", "bias", (2, 1, 6)),
        ("--matmul --attr-post-ops=select:f32.2 4x8:8x6", "post0_condition", (4, 6)),
        ("--matmul --attr-post-ops=select:f32:1 4x8:8x6", "post0_condition", (4, 1)),
        ("--ip --attr-scales=wei:per_oc ic3ih4oc5", "weights_scale", (5, 1, 1, 1)),
        ("--ip --mb=7 mb2_ic3id4iw2_oc5nname", "src", (7, 3, 4, 4, 2)),
        ("--lnorm --attr-post-ops=add:f32:per_oc 2x3x4", "post0", (1, 1, 4)),
        ("--lnorm --flags=GM 2x3x4", "variance", (2, 3)),
        ("--reorder --attr-scales=dst:per_dim_01 2x3x4", "dst_scale", (2, 3, 1)),
        ("--binary 8x7x6:1x7", "src1", (1, 7, 1)),
        ("--concat --attr-scales=msrc1:common:2 2x3:2x4", "src1_scale", ()),
    ],
)
def test_masks_and_descriptors_give_benchdnns_shapes(line, name, shape):
    assert call_of(line).inputs[name].shape == shape


def test_run_time_sizes_are_hidden_from_the_primitive():
    primitive = call_of("--matmul --runtime_dims_masks=1:2 4x8:8x6").create(pf.Engine())
    assert [primitive.desc(name).shape for name in ("src", "weights")] == [(None, 8), (8, None)]


SAVED_FORMS = {
    "plain": BATCH.encode(),
    "crlf": BATCH.replace("\n", "\r\n").encode(),
    "mark": codecs.BOM_UTF8 + BATCH.encode(),
    "powershell": BATCH.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": BATCH.encode("latin-1"),
    "tabs": BATCH.replace(" ", "\t").encode(),
    "trailing spaces": BATCH.replace("\n", "  \n").encode(),
    "no last line end": BATCH.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_batch_file_as_people_save_it(folder, form):
    (folder / "list").write_bytes(SAVED_FORMS[form])
    assert listed("--batch=list") == BATCH_PROBLEMS


def test_names_may_be_in_either_case():
    def meaning(line):
        [problem] = problems_of(line.split())
        return [choice.value for choice in problem.choices.values()], problem.descriptor

    line = "--eltwise --dir=fwd_i --dt=bf16 --alg=gelu_erf --attr-post-ops=sum+add:f32:per_oc 2x3"
    assert meaning(line.upper()) == meaning(line)


def test_nested_files_are_found_beside_the_one_that_names_them(folder):
    (folder / "lists" / "shapes").mkdir(parents=True)
    (folder / "lists" / "all").write_text("--batch=shapes/some --batch=shapes/some 3")
    (folder / "lists" / "shapes" / "some").write_text("--batch=one")
    (folder / "lists" / "shapes" / "one").write_text("1 --ddt=s8")
    (folder / "one").write_text("99")
    assert listed("--sum --batch=lists/all") == ["--sum 1", "--sum --ddt=s8 1", "--sum --ddt=s8 3"]


def test_files_are_also_found_where_benchdnn_finds_them(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "lists"))
    monkeypatch.setenv("USERPROFILE", str(folder / "lists"))
    (folder / "lists" / "inner").mkdir(parents=True)
    (folder / "inputs" / "sum").mkdir(parents=True)
    (folder / "lists" / "all").write_text("--batch=inner/some")
    (folder / "lists" / "inner" / "some").write_text("--batch=outer --batch=usual")
    (folder / "lists" / "outer").write_text("1")
    (folder / "inputs" / "sum" / "usual").write_text("2")
    assert listed("--sum --batch=~/all") == ["--sum 1", "--sum 2"]


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("--attr-postops=relu", "Did you mean '--attr-post-ops'?"),
        ("--matmull", "Did you mean '--matmul'?"),
        ("-dt=f32", "Did you mean '--dt'?"),
        ("--dt=f32,bf61", "Did you mean 'bf16'?"),
        ("--alg=GELU_ERV", "Did you mean 'gelu_erf'?"),
        ("--attr-scales=src:peroc", "Did you mean 'per_oc'?"),
        ("--attr-post-ops=sum+rellu", "Did you mean 'relu'?"),
        ("--attr-post-ops=add", "as in add:f32"),
        ("--attr-dropout=1.5", "from 0 to 1"),
        ("--tag=abx16b", "Did you mean 'aBx16b'?"),
        ("--engine=gup", "Did you mean 'gpu'?"),
        ("--perf-template=%-tme%", "Did you mean 'time'?"),
        ("--batch=inenr", "Did you mean 'inner'?"),
        ("--perf-template=cvs", "Did you mean 'csv'?"),
        ("--perf-template=%prb%,%G-flops%", "'%G-flops%' is no field"),
        ("--axis=1", "Its own are --dir --dt --tag"),
        ("-v", "-v1"),
        ("outer", "--batch=FILE"),
        ("--batch=.", "it is a folder"),
        ("onednn_verbose,v1,info", "primforge replay"),
        ("\N{EN DASH}dt=f32", "two hyphens"),
        ("--match=(", "regular expression"),
        ("--alpha", "--alpha=VALUE"),
        ("--sample=3", "command line"),
        ("2x-3", "like 2x16x3x4"),
        ("2x3:2x3", "like 2x16x3x4"),
    ],
)
def test_a_mistake_gets_its_file_its_line_and_a_way_out(folder, word, hint):
    (folder / "outer").write_text("--eltwise --batch=inner")
    (folder / "inner").write_text(f"# First.\n\n--dt=f32 {word} 2x3\n", encoding="utf-8")
    run = bench("--mode=L --batch=outer")
    assert run.code == 2
    assert run.err.startswith(f"primforge bench: error: inner:3: {word!r}: ")
    assert hint in run.err


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("--dt=f32 2x3", "no driver"),
        ("2x3", "no driver"),
        ("--matmul", "no problem"),
        ("--sum --sample=0 3", "from 1"),
        ("--sum --exclude=backwards 3", "Did you mean 'backward'?"),
        ("--sum --sample 2 3", "--sample=VALUE"),
        ("--ip ic3", "both ic and oc"),
    ],
)
def test_a_mistake_on_the_command_line(line, hint):
    run = bench(line)
    assert (run.code, run.out) == (2, "")
    assert hint in run.err


def test_a_file_that_includes_itself_is_refused(folder):
    (folder / "first").write_text("--batch=second")
    (folder / "second").write_text("\n--batch=./first")
    run = bench("--sum --batch=first")
    assert run.code == 2
    assert "second:2:" in run.err
    assert "includes itself (first > second > ./first)" in run.err


@pytest.mark.parametrize("mistake", ["--batch=list", "--dt=f33"])
def test_a_mistake_does_not_wait_for_the_problems_before_it(folder, mistake):
    (folder / "list").write_text(f"1 2 3\n{mistake}")
    run = bench("--eltwise --batch=list")
    assert (run.code, run.out) == (2, "")
    assert "list:2:" in run.err


def test_a_long_list_starts_before_its_end_is_read(folder, monkeypatch):
    monkeypatch.setattr("primforge.cli.bench._LOOK_AHEAD", 3)
    (folder / "list").write_text("1 2 3 4\n--dt=f33")
    run = bench("--mode=L --eltwise --batch=list")
    assert (run.code, run.counts) == (2, {"tests": 4, "listed": 4})


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs a file without an end")
def test_a_line_without_an_end_is_refused():
    run = bench("--sum --batch=/dev/zero")
    assert run.code == 2
    assert "/dev/zero:1:" in run.err


def test_files_nest_only_so_deep(folder):
    for number in range(2000):
        (folder / str(number)).write_text(f"--batch={number + 1}")
    assert "nest at most" in bench("--sum --batch=0").err


def test_a_problem_from_a_pipe_is_answered_before_the_next_is_written():
    command = [sys.executable, "-m", "primforge", "bench", "--mode=L", "--sum", "--batch=-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        for shape in ("2x3x4", "5x6x7"):
            print(shape, file=process.stdin)
            assert process.stdout.readline().endswith(f"--sum {shape}\n")
        assert "listed:2" in process.communicate()[0]


def test_a_long_list_is_sampled_without_being_held(folder):
    (folder / "long").write_text("".join(f"{size}x3\n" for size in range(10_000)))
    tracemalloc.start()
    try:
        sample = problems_of(["--sum", "--batch=long"], sample=5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(sample) == 5
    assert peak < 2_000_000


def test_a_vast_product_is_sampled_without_being_expanded():
    numbers = ",".join(map(str, range(10_000)))
    options = [f"--{name}={numbers}" for name in ("alpha", "beta", "mb")]
    run = bench("--mode=L --sample=50 --eltwise", *options, "2x3")
    assert len(set(run.commands)) == 50
    assert "Sampled 50 of 1,000,000,000,000 problems" in run.out


def test_every_problem_has_the_same_chance():
    # Families of unequal sizes: a draw of the family first would favour the lone problems.
    families = list(Reader().families(["--softmax", "1", "--axis=" + "0,1,2,3,4,5,6,7", "2", "3"]))
    families += Reader().families(["--sum", "4", "5", "6"])
    draws = [Selection(sample=5, seed=seed).problems(families) for seed in range(2000)]
    counts = Counter(str(problem) for draw in draws for problem in draw)
    assert len(counts) == 20
    assert all(420 < count < 580 for count in counts.values())  # 500, give or take 4 deviations.


def test_a_sample_is_in_order_and_depends_on_its_seed_alone():
    sizes = range(1, 101)
    first, again, other = (listed(f"--sum --seed={seed} --sample=9", *sizes) for seed in (1, 1, 2))
    assert first == again != other
    assert first == sorted(set(first), key=lambda command: int(command.split()[1]))
    assert listed("--sum --sample=500", *sizes) == listed("--sum", *sizes)


def test_exclusion_comes_before_sampling_and_is_counted():
    line = (
        "--ip --dir=FWD_D,BWD_D,BWD_W ic2oc2 "
        "--matmul --encoding=,:packed+0.5: --grouped=,0:2:1+1 2x2:2x2 --sample=2"
    )
    run = bench(f"--mode=L --exclude=backward,packed,grouped {line}")
    assert run.commands == ["--ip --dir=FWD_D ic2oc2", "--matmul 2x2:2x2"]
    assert "Excluded 5 problems" in run.out
    assert "Excluded 2 problems" in bench(f"--mode=L --exclude=packed {line}").out


SEEDS = [
    BATCH,
    "--matmul --dt=u8:s4:f16 --strides=8x1::6x1 --encoding=csr+0.9:: --runtime_dims_masks=1:2\n"
    "--attr-scales=wei:per_ocic:bf16:2x1+dst:common:2 --attr-zero-points=src:0:-1:s8 4x8:8x6\n"
    "--grouped=0:2:1+3:3 --attr-post-ops=select:f32.3.ab:common+linear:1:2:3 4x8:2x8x6",
    "--ip --cfg=u8s8f32 --mb=2 --attr-dropout=0.5:1:axb:2:true mb1_ic3ih2oc4n'x' --batch=list",
    "--reduction --alg=norm_lp_sum --p=2 --eps=0.5 --match=.*4 --stag=aBx16b 3x4:1x4\n"
    "--lnorm --flags=GCH --tag=abx:any --inplace=true --attr-rounding-mode=dst:stochastic:1 2x3\n"
    "--binary --alg=SELECT --sdt=s8:u8 2x3:1 --concat --axis=0 1x2:3x2 --sum --scales=1:2 3",
]
FRAGMENTS = [
    *"\\#,:+=x.n_- \t\n\0\"'%(*é٣",
    *("", "0", "-1", "1e999", "nan", "9" * 19, "9" * 5000, "1x" * 40, "any", "undef", "mx", "--"),
    *(f" --{name}" for name in DRIVERS),
    *(f" --{name}=" for name in [*SETTERS, *DRIVERS["matmul"].defaults]),
]


def mutated(generator):
    text = generator.choice(SEEDS)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(text))
        other = generator.choice(SEEDS)[generator.randrange(150) :][: generator.randrange(20)]
        insert = generator.choice([generator.choice(FRAGMENTS), other])
        text = text[:start] + insert + text[start + generator.choice([0, 0, 1, 1, 3, 10]) :]
    return text.encode(generator.choice(["utf-8"] * 4 + ["utf-16"]))


def test_damaged_files_are_read_or_refused_with_their_place(folder):
    generator = random.Random(os.environ.get("PRIMFORGE_TEST_SEED", "0"))
    results = Counter()
    (folder / "list").write_text("ic2oc2")
    for _ in range(int(2000 * float(os.environ.get("PRIMFORGE_TEST_EXAMPLES", 1)))):
        (folder / "damaged").write_bytes(contents := mutated(generator))
        try:
            problems = problems_of(["--batch=damaged"], sample=4)
        except pf.InvalidArgument as error:
            assert str(error).startswith(("damaged:", "list:")), contents
            assert len(str(error)) < 1500, contents
            results["refused"] += 1
            continue
        results["read"] += 1
        for problem in problems:
            with contextlib.suppress(pf.Error):
                Call(problem)
    assert min(results["read"], results["refused"]) > results.total() / 20
