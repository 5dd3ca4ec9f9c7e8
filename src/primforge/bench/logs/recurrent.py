"""A recurrent network in a log as benchdnn's words."""

from __future__ import annotations

import re

from primforge.bench.drivers.rnn import FLOATS, types_of
from primforge.bench.logs.attributes import activation
from primforge.bench.logs.options import ending
from primforge.bench.logs.problems import Problem, choice
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.foreign import shown

_PROPAGATIONS = {"forward_inference": "FWD_I", "forward_training": "FWD_D", "backward": "BWD_DW"}
_SIDES = ("src_layer", "wei_layer", "dst_layer")
_BEYOND_BENCHDNN = {
    "join": "the directions are joined only after the last layer",
    "activations": "the cell has its usual activations",
    "clip": "the gates are not clipped",
}


def _configuration(problem: Problem) -> str:
    """The nearest that benchdnn has. Our own calls may mix types freely."""
    source, weights, result = (problem.tensor(name).dtype for name in _SIDES)
    state = (problem.optional("src_iter", "dst_iter") or problem.tensor("src_layer")).dtype
    bias = (problem.optional("bias") or problem.tensor("src_layer")).dtype
    if source in ("u8", "s8") and not problem.is_backward:
        held, last = (each if each == source else "f32" for each in (state, result))
        found = held + source + held + last
    else:
        found = next(each for each in (source + bias, source, "f32") if each in FLOATS)
    types = types_of(found)
    if [source, weights, result] != [types[name] for name in ("src", "matrix", "dst")] or (
        state != types["state"]
    ):
        problem.differs("the types are those of --cfg")
    return found


def _cell(problem: Problem) -> list[str]:
    algorithm = problem.setting("alg").upper()
    if algorithm == "COUPLED_LSTM":
        problem.differs("the input and forget gates are not coupled")
        algorithm = "VANILLA_LSTM"
    words = [f"--alg={algorithm}", f"--direction={problem.setting('direction').rpartition('_')[2]}"]
    if (given := problem.auxiliary.get("activation", "undef")) != "undef":
        if (name := activation(given)) not in ("relu", "tanh", "logistic"):
            problem.differs("the activation is tanh")
            name = "tanh"
        words.append(f"--activation={name.upper()}")
    return words


def _scaling(problem: Problem, configuration: str) -> list[str]:
    """The driver chooses the scales of 8-bit data by itself, and has none for any other."""
    scales = r"\b(rnn_data_qparams|attr-scales|attr-zero-points):\S*"
    problem.attributes, count = re.subn(scales, "", problem.attributes)
    policies = {name: problem.auxiliary.get(name) for name in ("scaling", "scaling_proj")}
    if configuration in FLOATS:
        if count or any(policies.values()):
            problem.differs("nothing is scaled")
        return []
    return [f"--{name.replace('_', '-')}={each}" for name, each in policies.items() if each]


def _note_differences(problem: Problem) -> None:
    if not all(map(problem.optional, ("src_iter", "dst_iter", "bias"))):
        problem.differs("there are biases, and first and last states")
    if problem.optional("lengths"):
        problem.differs("every sequence has all the steps")
    if problem.is_backward and not all(map(problem.optional, ("diff_src_layer", "diff_wei_layer"))):
        problem.differs("every gradient is computed")
    for name, difference in _BEYOND_BENCHDNN.items():
        if name in problem.auxiliary:
            problem.differs(difference)


def rnn(problem: Problem) -> list[str]:
    if not re.fullmatch(r"l\d+t\d+mb\d+sic\d+slc\d+dhc\d+dic\d+", problem.sizes, re.ASCII):
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: they must be like l1t2mb3sic4slc4dhc4dic4."
        )
    if re.search(r"[a-z]0+(?!\d)", problem.sizes):  # To benchdnn, 0 asks for the default.
        raise Unsupported("benchdnn cannot describe an empty recurrent network.")
    propagation = choice(problem.propagation, "the propagation kind", _PROPAGATIONS)
    tensors, configuration = [problem.tensor(name) for name in _SIDES], _configuration(problem)
    words = ["--rnn", f"--prop={_PROPAGATIONS[propagation]}", f"--cfg={configuration}"]
    words += [*_cell(problem), f"--tag={':'.join(each.tag for each in tensors)}"]
    words += ["--trivial-strides=true"] * (not any(each.strides for each in tensors))
    words += ["--with-peephole=true"] * bool(problem.optional("wei_peephole"))
    words += ["--with-projection=true"] * bool(problem.optional("wei_proj"))
    words += [f"--flags={flags}"] if (flags := problem.auxiliary.get("flags")) else []
    words += _scaling(problem, configuration)
    _note_differences(problem)
    return [*words, *ending(problem, [problem.sizes])]
