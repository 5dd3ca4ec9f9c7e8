"""A recurrent network in oneDNN's log as benchdnn's words."""

from __future__ import annotations

import re

from primforge.bench.logs.options import ending
from primforge.bench.logs.problems import Problem, choice
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import shown

_PROPAGATIONS = {"forward_inference": "FWD_I", "forward_training": "FWD_D", "backward": "BWD_DW"}


def _configuration(problem: Problem) -> str:
    source, result = (problem.tensor(name).dtype for name in ("src_layer", "dst_layer"))
    if source in ("u8", "s8"):
        state = (problem.optional("src_iter", "dst_iter") or problem.tensor("src_layer")).dtype
        return state + source + state + result
    bias = problem.optional("bias")
    return source + (bias.dtype if bias and bias.dtype != source else "")


def rnn(problem: Problem) -> list[str]:
    if not re.fullmatch(r"l\d+t\d+mb\d+sic\d+slc\d+dhc\d+dic\d+", problem.sizes, re.ASCII):
        raise InvalidArgument(
            f"the sizes are {shown(problem.sizes)}: they must be like l1t2mb3sic4slc4dhc4dic4."
        )
    propagation = choice(problem.propagation, "the propagation kind", _PROPAGATIONS)
    tensors = [problem.tensor(name) for name in ("src_layer", "wei_layer", "dst_layer")]
    words = ["--rnn", f"--prop={_PROPAGATIONS[propagation]}", f"--cfg={_configuration(problem)}"]
    words.append(f"--alg={problem.setting('alg').upper()}")
    words.append(f"--direction={problem.setting('direction').rpartition('_')[2]}")
    if (activation := problem.auxiliary.get("activation", "undef")) != "undef":
        words.append(f"--activation={activation.removeprefix('eltwise_').upper()}")
    words.append(f"--tag={':'.join(each.tag for each in tensors)}")
    words += ["--trivial-strides=true"] * (not any(each.strides for each in tensors))
    words += ["--with-peephole=true"] * bool(problem.optional("wei_peephole"))
    words += ["--with-projection=true"] * bool(problem.optional("wei_proj"))
    words += [f"--flags={flags}"] if (flags := problem.auxiliary.get("flags")) else []
    if not all(map(problem.optional, ("src_iter", "dst_iter", "bias"))):
        problem.differs("there are biases, and first and last states")
    # The driver chooses the scales of 8-bit data by itself.
    problem.attributes = re.sub(r"\brnn_data_qparams:\S*", "", problem.attributes)
    return [*words, *ending(problem, [problem.sizes])]
