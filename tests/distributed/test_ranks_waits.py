"""A rank waits as long as another is saving, and no longer than that one lives."""

import os
import random
import signal
import subprocess
import threading
import time
from contextlib import chdir
from datetime import timedelta
from functools import cache
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from trainlib.callbacks.tensorboard import TensorBoard
from trainlib.checkpoint.writer import SessionWriter
from trainlib.distributed import groups, watchdog

from kit.callbacks import AtStep
from kit.compare import assert_same
from kit.processes import wait_for
from kit.rank_models import Noisy, items, rows, trainer_of, weights
from kit.ranks import launch, rank

KILLED = -signal.SIGKILL
TRIALS = int(os.environ.get("TRAINLIB_TRIALS", 4))


def script(sharded, background, *callbacks):
    torch.manual_seed(0)
    trainer = trainer_of(
        Noisy(),
        chkpt_dir="chkpt",
        callbacks=callbacks,
        strategy="fsdp" if sharded else "auto",
        chkpt_kwargs={"sharded": sharded, "background": background},
    )
    options = {"batch_size": 8, "max_epochs": 2, "chkpt_every_steps": 2, "resume_latest": True}
    trainer.train(items(35), val_data=items(5), session_name="run", keep_last=1, **options)
    return weights(trainer.estimator), rows(trainer)


def at_each_fsync(action):
    fsync = os.fsync
    os.fsync = lambda descriptor: (action(), fsync(descriptor))[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def ending_of(*arguments):
    try:
        script(*arguments)
    except RuntimeError:
        return "raised"
    return "finished"


def killed_in_a_save(victim, sharded, background):
    arm = AtStep(3, lambda _: rank() == victim and at_each_fsync(die))
    return ending_of(sharded, background, arm)


@pytest.mark.parametrize(
    ("victim", "sharded", "background"), [(0, False, True), (1, True, True), (1, True, False)]
)
def test_a_rank_that_is_killed_in_a_save_makes_the_others_raise(victim, sharded, background):
    endings = launch(3, killed_in_a_save, victim, sharded, background, may_die=True)
    assert endings == [KILLED if each == victim else "raised" for each in range(3)]


def with_a_timeout(seconds):
    """The groups are made first, since on a busy machine the ranks may start far apart."""
    trainer_of(Noisy()).train(items(16), max_epochs=1)
    for group in dist.distributed_c10d._world.pg_map:
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=seconds))


def slow_to_save(slow_rank, sharded, background):
    pauses = iter([4.0])
    arm = AtStep(3, lambda _: rank() == slow_rank and at_each_fsync(pause))

    def pause():
        time.sleep(next(pauses, 0))

    with_a_timeout(3)
    return script(sharded, background, arm)


@cache
def unbroken(sharded):
    Path("unbroken").mkdir(exist_ok=True)
    with chdir("unbroken"):
        return launch(2, script, sharded, False)


@pytest.mark.parametrize(("slow", "sharded", "background"), [(0, False, True), (1, True, False)])
def test_a_save_may_outlast_the_groups_timeout(slow, sharded, background):
    assert_same(launch(2, slow_to_save, slow, sharded, background), unbroken(sharded), 0)


def slow_to_close(owner, method):
    """The main rank takes long over its last writes, as it does when it uploads to a bucket."""
    with_a_timeout(2)
    original, pauses = getattr(owner, method), iter([3.0] if rank() == 0 else [])
    setattr(owner, method, lambda *a: (time.sleep(next(pauses, 0)), original(*a))[1])
    trainer = trainer_of(Noisy(), chkpt_dir="chkpt", tblog_dir="tblog")
    trainer.train(items(16), max_epochs=1)
    return trainer.epoch


@pytest.mark.parametrize(
    ("owner", "method"), [(SessionWriter, "close"), (TensorBoard, "on_train_end")]
)
def test_the_last_upload_may_outlast_the_groups_timeout(owner, method):
    assert launch(2, slow_to_close, owner, method) == [1, 1]


def freezing_rank_1(until):
    return AtStep(3, lambda _: rank() == 1 and wait_for(until))


def timing_out():
    with_a_timeout(2)
    ending = ending_of(False, True, freezing_rank_1(Path("ended").exists))
    Path("ended").touch()
    return ending


def test_the_wait_for_a_frozen_rank_ends_at_the_groups_timeout():
    assert launch(2, timing_out) == ["raised"] * 2


def signalled_twice():
    def insist():
        for _ in range(2):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGTERM)

    watchdog.ECHO_SECONDS = watchdog.SECONDS_TO_ACT = 0.1
    dist.init_process_group("gloo")
    dist.broadcast_object_list(main := [os.getpid()])
    start = AtStep(3, lambda _: rank() == 0 and threading.Thread(target=insist).start())
    return ending_of(False, True, start, freezing_rank_1(lambda: not psutil.pid_exists(main[0])))


def test_a_second_signal_ends_the_wait_for_a_frozen_rank():
    first, second = launch(2, signalled_twice, may_die=True)
    assert first in (128 + signal.SIGTERM, -signal.SIGTERM) and second == "raised"


def signalled_once(is_frozen):
    """Rank 1 stands still for a while, as a stopped process or in slow code of the user's."""

    def stand_still():
        if is_frozen:
            wake = f"sleep 3; kill -CONT {os.getpid()}"
            with subprocess.Popen(["sh", "-c", wake]):
                os.kill(os.getpid(), signal.SIGSTOP)
        else:
            time.sleep(3)

    def at_step(_):
        if rank() == 1:
            stand_still()
        else:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()

    watchdog.PULSE_SECONDS = 0.1
    return ending_of(False, True, AtStep(3, at_step))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_one_signal_ends_the_wait_for_a_frozen_rank_and_saves_with_a_busy_one(is_frozen):
    first, second = launch(2, signalled_once, is_frozen, may_die=True)
    saved = [path.name.partition("-")[2] for path in sorted(Path("chkpt/run").glob("0*"))]
    if is_frozen:
        assert (first, second, saved) == (128 + signal.SIGTERM, "raised", ["step-2"])
    else:
        assert first == second == -signal.SIGTERM and saved[-1] in ("step-3", "step-4")


def test_the_wait_for_a_rank_that_never_joins_ends_at_the_stores_timeout():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.2))
    store.set("asks/1", "a worker of an earlier launch")
    with pytest.raises(RuntimeError, match="process 1 has not joined"):
        groups._agree_on_prefix(store, 0, 2)


def killed_at_random(sharded, background, victim, moment, delay):
    """The victim dies soon after its `moment`-th event, which is an fsync or a forward pass."""
    events = count()

    def event(*_):
        if rank() == victim and next(events) == moment:
            threading.Timer(delay, die).start() if delay else die()

    at_each_fsync(event)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: event() if isinstance(module, Noisy) else None
    ):
        return ending_of(sharded, background)


@pytest.mark.parametrize("seed", range(TRIALS))
def test_random_kills_change_nothing_and_leave_nothing(seed):
    draw, sharded, background = random.Random(seed), bool(seed % 2), seed % 4 < 2
    for _ in range(2):
        victim = draw.randrange(2)
        when = draw.randrange(15 if victim else 35), draw.choice([0, draw.uniform(0, 0.02)])
        endings = launch(2, killed_at_random, sharded, background, victim, *when, may_die=True)
        assert endings[1 - victim] in ("raised", "finished")
    assert_same(launch(2, script, sharded, background), unbroken(sharded), 0)
    directories = [path for path in Path("chkpt/run").iterdir() if path.is_dir()]
    assert all((each / "manifest.json").exists() for each in directories)
    hidden = [path.name for path in Path("chkpt").rglob(".*") if path.name != ".lock"]
    assert hidden == []
