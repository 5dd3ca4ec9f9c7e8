"""Run `primforge bench` in this process, and take its output or its problems apart."""

import contextlib
import io
import re
from dataclasses import replace
from typing import NamedTuple

import primforge as pf
from primforge.bench import backward_calls
from primforge.bench.buffers import Buffer
from primforge.bench.syntax.commands import Reader
from primforge.bench.trials import Trial
from primforge.cli import main

_STATUS = re.compile(r"^\d+:([A-Z_]+)(?: \((.*)\))? \(\d+ ms\) __REPRO: (.*)$", re.MULTILINE)


class Run(NamedTuple):
    code: int
    out: str
    err: str

    def _column(self, number):
        return [found[number] for found in _STATUS.findall(self.out)]

    @property
    def statuses(self):
        return self._column(0)

    @property
    def reasons(self):
        return self._column(1)

    @property
    def commands(self):
        return [each.removeprefix("--mode=L ") for each in self._column(2)]

    @property
    def counts(self):
        """Those of the summary that are not 0."""
        pairs = (each.split(":") for each in self.out.splitlines()[-1].split())
        return {name: int(count) for name, count in pairs if int(count)}


def bench(line, *more):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(["bench", *line.split(), *map(str, more)])
    return Run(code, out.getvalue(), err.getvalue())


def listed(line, *more):
    run = bench(f"--mode=L {line}", *more)
    assert run.code == 0, run.err
    return run.commands


def call_of(line):
    [family] = Reader().families(line.split())
    return backward_calls.call_of(family.problem(0))


def drawn(call, name):
    operand = call.inputs[name]
    buffer = Buffer(replace(operand, tag="abx").desc(), pf.Engine("cpu"))
    buffer.fill(operand.fill, name)
    return buffer.values()


def trial_of(line):
    trial = Trial(call_of(line))
    trial.fill()
    return trial
