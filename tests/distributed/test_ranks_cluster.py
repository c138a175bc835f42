"""What a cluster does to a run: its signals, its launchers, its timeouts and its devices."""

import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from trainlib.distributed import comm, ddp, groups
from trainlib.distributed.background_save import free_memory
from trainlib.model.placement import resolve_device
from trainlib.utils import devices

from kit.compare import assert_same
from kit.processes import child_environment, free_port, wait_for
from kit.rank_models import Net, items, trained, trainer_of
from kit.ranks import launch, rank

SCRIPT = """
import os, time, torch
from pathlib import Path
from torch.utils.data import DataLoader, DistributedSampler
from kit.callbacks import AtStep
from kit.rank_models import Net, items, trainer_of

class Bulky(list):
    def __getitem__(self, index):
        Path(f"worker-{os.getpid()}").touch()
        time.sleep(0.005)
        return {**super().__getitem__(index), "text": "x" * 10**5}  # More than a pipe holds.

def loader(is_persistent):
    data = Bulky(items(64)[index] for index in range(64))
    workers = {"num_workers": 2, "persistent_workers": is_persistent}
    return DataLoader(data, 2, sampler=DistributedSampler(data), **workers)

begun = AtStep(3, lambda trainer: Path("begun").touch())
trainer = trainer_of(Net(), chkpt_dir="chkpt", callbacks=[begun])
options = {"max_epochs": 1000, "stop_after_epochs": None, "session_name": "run"}
trainer.train(loader(True), val_data=loader(False), **options)
"""


def is_running(pid):
    done = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    return done.stdout.strip()[:1] not in ("", "Z")


def test_sigterm_to_torchrun_saves_and_leaves_no_worker_of_the_users_loaders():
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    with subprocess.Popen([*command, "script.py"], env=child_environment()) as agent:
        try:
            wait_for(lambda: Path("begun").exists() or agent.poll() is not None)
        finally:
            agent.send_signal(signal.SIGTERM)
    assert '"interrupted"' in Path("chkpt/run/session.json").read_text()
    assert list(Path("chkpt/run").glob("0*/state.pt"))
    workers = [path.name.partition("-")[2] for path in Path().glob("worker-*")]
    assert len(workers) >= 8
    wait_for(lambda: not any(map(is_running, workers)))


def with_timeout():
    dist.init_process_group("gloo", timeout=timedelta(hours=5))
    trainer_of(Net()).train(items(16), max_epochs=1)
    own = map(groups.process_group, ("host", "device"))
    return [group._get_backend(torch.device("cpu")).options._timeout for group in own]


def test_the_timeout_of_the_scripts_group_is_inherited():
    hours = [[each / timedelta(hours=1) for each in rank] for rank in launch(2, with_timeout)]
    assert hours == [pytest.approx([5, 5], abs=0.01)] * 2


def test_tasks_that_srun_has_not_joined_are_said_to_be_separate(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # A batch script has this too, and is one task.
    trainer_of(Net())
    assert caplog.messages == []
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    trainer_of(Net())
    assert "4 separate runs" in caplog.text


def imitate_gpus(patch, count):
    """Gives the list of the devices that have been made the current one."""
    chosen, accelerator = [0], torch.accelerator
    patch.setattr(accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    patch.setattr(accelerator, "device_count", lambda: count)
    patch.setattr(accelerator, "current_device_index", lambda: chosen[-1])
    patch.setattr(accelerator, "set_device_index", lambda device: chosen.append(device.index))
    return chosen


def choose(count, has_local_rank):
    dist.init_process_group("gloo")
    if not has_local_rank:
        del os.environ["LOCAL_RANK"]
    chosen = imitate_gpus(pytest.MonkeyPatch(), count)
    comm.connect(device := resolve_device(None))
    return device.index, chosen[1:]


@pytest.mark.parametrize("has_local_rank", [True, False])
@pytest.mark.parametrize(("count", "indices"), [(2, [0, 1]), (1, [0, 0])])
def test_a_rank_takes_its_own_gpu_and_makes_it_current(count, indices, has_local_rank):
    assert launch(2, choose, count, has_local_rank) == [(index, [index]) for index in indices]


def test_a_second_gpu_is_current_while_it_is_used(monkeypatch):
    imitate_gpus(monkeypatch, 2)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: f"on {index}")
    assert devices.as_current(resolve_device("cuda:1")) == "on 1"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_estimator_runs_with_the_trainers_gpu_as_the_current_one():
    estimator, seen = Net(), set()
    estimator.head.register_forward_hook(lambda *_: seen.add(torch.cuda.current_device()))
    trainer = trainer_of(estimator, device="cuda:1")
    trainer.train(items(16), max_epochs=1)
    trainer.predict(items(4))
    assert (seen, torch.cuda.current_device()) == ({1}, 0)


def sparse_under_nccl():
    estimator = Net()
    estimator.table = nn.Embedding(3, 2, sparse=True)
    dist.init_process_group()
    assert dist.get_backend() == "undefined"
    torch._C._get_accelerator = lambda: torch.device("cuda")  # For which torch picks NCCL.
    config = dist.distributed_c10d.BackendConfig(dist.get_backend())
    dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = str(config)
    with pytest.raises(ValueError, match="table has sparse=True, and NCCL cannot"):
        ddp.DDPStrategy(estimator, torch.device("cuda", rank()), comm.Communicator()).prepare()


def test_sparse_embeddings_are_refused_under_nccl_though_no_backend_was_named():
    assert launch(2, sparse_under_nccl) == [None, None]


def with_no_backend_named(strategy):
    dist.init_process_group()
    return trained(Net, {"strategy": strategy, "chkpt_dir": "chkpt"})


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_a_group_with_no_backend_named_trains_as_one_process_does(strategy):
    assert_same(launch(2, with_no_backend_named, strategy), [trained(Net)] * 2, 1e-5)


def split_by_columns(mesh):
    estimator = Net()
    parallelize_module(estimator.blocks[0][0], mesh, ColwiseParallel())
    return estimator


def with_other_parallelism():
    dist.init_process_group()
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    offloaded = fully_shard(Net(), mesh=line, offload_policy=CPUOffloadPolicy(pin_memory=False))
    for estimator, strategy, message in [
        (split_by_columns(line), "auto", "tensor parallelism is not"),
        (split_by_columns(line), "fsdp", "tensor and pipeline"),
        (
            fully_shard(split_by_columns(square["tensor"]), mesh=square["data"]),
            "fsdp",
            "tensor and",
        ),
        (fully_shard(Net(), mesh=square["data"]), "fsdp", "over all 4 processes"),
        (fully_shard(Net(), mesh=line), "auto", "pass strategy='fsdp'"),
        (offloaded, "fsdp", "CPUOffloadPolicy"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer_of(estimator, strategy=strategy)


def test_tensor_parallelism_and_offloading_are_refused_by_name():
    assert launch(4, with_other_parallelism) == [None] * 4


JOB = "system.slice/slurmstepd.scope/job_7"
OLD_JOB = "slurm/uid_1/job_7"
CGROUPS = {
    "a container": ("0::/", {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3900"}, 4000),
    "a container, version 1": (
        "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",  # Its own is mounted at the top.
        {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "total_rss 200"},
        700,
    ),
    "a SLURM job": (
        f"0::/{JOB}/step_0/user",
        {
            f"{JOB}/memory.max": "5000",
            f"{JOB}/memory.stat": "anon 3000",
            f"{JOB}/step_0/user/memory.max": "max",
            f"{JOB}/step_0/user/memory.stat": "anon 1",
        },
        2000,
    ),
    "a SLURM job, version 1": (
        f"4:memory:/{OLD_JOB}/step_0\n0::/",
        {
            f"memory/{OLD_JOB}/memory.limit_in_bytes": "900",
            f"memory/{OLD_JOB}/memory.stat": "total_rss 400",
        },
        500,
    ),
    "no limit": ("0::/", {"memory.max": "max", "memory.stat": "anon 1000"}, None),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_free_memory_is_that_under_the_tightest_cgroup(tmp_path, case):
    listing, files, free = CGROUPS[case]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": listing, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    expected = free or pytest.approx(psutil.virtual_memory().available, rel=0.5)
    assert free_memory(tmp_path) == expected
