"""A script under torchrun itself."""

import subprocess
import sys
from pathlib import Path

import rank_script
import torch

from kit.compare import assert_same
from kit.processes import child_environment, free_port
from kit.rank_models import Noisy, trained
from kit.ranks import launch

SECONDS = 300


def torchrun(*nodes, script_arguments=()):
    """Run one torchrun for each list of arguments, and give what the script saved."""
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nnodes={len(nodes)}"]
    agents = [
        subprocess.Popen(
            [*command, *node, rank_script.__file__, *script_arguments], env=child_environment()
        )
        for node in nodes
    ]
    try:
        assert [agent.wait(SECONDS) for agent in agents] == [0] * len(nodes)
    finally:
        for agent in agents:
            agent.terminate()  # torchrun ends its workers.
            agent.wait(60)
    assert len(list(Path("chkpt").iterdir())) == 1
    return torch.load("result.pt")


def undisturbed():
    return launch(2, trained, Noisy, None, 35)[0]


def test_a_killed_worker_comes_back_to_the_same_weights():
    result = torchrun(["--nproc-per-node=2", "--max-restarts=1"], script_arguments=["--accident"])
    assert Path("died").exists()
    assert_same(result, undisturbed(), 0)


def test_two_nodes_train_as_two_processes_on_one_do():
    assert_same(torchrun(["--node-rank=0"], ["--node-rank=1"]), undisturbed(), 0)
