"""The examples for more than one machine, each with two workers on this one."""

import os
import re
import socket
import subprocess
import sys

import pytest

from tests.support.onnx_models import residual_model
from tests.support.processes import CHECKOUT, PATIENCE_SECONDS

pytest.importorskip("torch")
FOLDER = CHECKOUT / "examples" / "cluster"

# Threads of Gloo's that outlive the group hang a worker only now and then, so look for them.
LEAVING_NO_THREADS = """
import os, pathlib, runpy, sys
from torch import distributed

def destroy_and_look(destroy=distributed.destroy_process_group):
    destroy()
    if any("gloo" in each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")):
        print("Gloo's threads outlive the group.", flush=True)
        os._exit(1)

distributed.destroy_process_group = destroy_and_look
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def output_of(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_workers_under_torchrun_follow_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    output = output_of(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--master-addr", "127.0.0.1", "--master-port", port),
        *("--no-python", sys.executable, "-c", LEAVING_NO_THREADS),
        *(FOLDER / "data_parallel.py", "--check"),
        GLOO_SOCKET_IFNAME="lo",
        PRIMFORGE_CACHE_DIR=str(tmp_path),
    )
    assert sum(each.is_file() for each in tmp_path.rglob("*")) > 10, "the backend compiled nothing"
    first, last = re.search(r"2 worker\(s\): the loss went from (\S+) to (\S+)\.", output).groups()
    assert float(last) < float(first) / 2
    assert "differs from one eager worker's" in output


@pytest.mark.parametrize("kind", ["primitive", "onnx"])
def test_two_ray_workers_give_this_processes_answers(kind, tmp_path):
    pytest.importorskip("ray")
    # Without this file in its home, Ray asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    arguments = []
    if kind == "onnx":
        (tmp_path / "model.onnx").write_bytes(residual_model().SerializeToString())
        arguments = ["--onnx", tmp_path / "model.onnx", "--shape", 2, 3, 12, 12]
    output = output_of(FOLDER / "ray_inference.py", *arguments, HOME=str(tmp_path))
    assert len(set(re.findall(r"process (\d+) on 1 thread", output))) == 2
    assert "16 batches differ" in output
