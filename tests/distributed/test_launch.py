"""`launch`, from a script with no main guard, as a notebook has none."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from trainlib import launch

from kit.compare import assert_same
from kit.processes import child_environment, wait_for
from kit.rank_models import Net, trained


def ranks_left():
    return [each for each in psutil.Process().children() if "_run_rank" in " ".join(each.cmdline())]


def test_it_trains_on_the_loopback_and_gives_the_main_ranks_result():
    def train(count):
        result = trained(Net, count=count)
        own, launcher = psutil.Process(), psutil.Process(os.getppid())
        sockets = own.net_connections() + launcher.net_connections()
        return (
            os.environ["RANK"],
            {each.laddr.ip for each in sockets if each.laddr not in old},
            result,
        )

    old = {each.laddr for each in psutil.Process().net_connections()}  # Such as a download's.
    handler = signal.getsignal(signal.SIGTERM)
    rank, addresses, result = launch(train, 2, 35)
    assert (rank, ranks_left(), signal.getsignal(signal.SIGTERM)) == ("0", [], handler)
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert_same(result, trained(Net, count=35), 1e-5)


class Odd(Exception):
    def __init__(self, item, reason):
        super().__init__(f"item {item} is {reason}")
        self.item = item


def test_the_first_cause_arrives_as_itself():
    class Failing(Net):
        def loss(self, x, y):
            if self.progress.step == 2 and os.environ["RANK"] == "1":
                raise Odd(7, "odd")
            return super().loss(x, y)

    def train():
        try:
            trained(Failing)
        except Odd:
            time.sleep(0.5)  # Its peer's broken connection is reported first.
            raise

    with pytest.raises(Odd, match="item 7 is odd") as caught:
        launch(train, 2)
    assert caught.value.item == 7
    assert 'raise Odd(7, "odd")' in str(caught.value.__cause__)
    assert ranks_left() == []


def test_a_rank_that_is_killed_is_named():
    class Dying(Net):
        def loss(self, x, y):
            if self.progress.step == 2 and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().loss(x, y)

    with pytest.raises(RuntimeError, match="rank 1 has died, with SIGKILL"):
        launch(trained, 2, Dying)
    assert ranks_left() == []


def test_a_busy_rank_is_ended_and_an_error_need_not_be_picklable():
    def work():
        if os.environ["RANK"] == "0":
            time.sleep(600)
        raise KeyError(threading.Lock())

    with pytest.raises(KeyError, match="lock object"):
        launch(work, 2)
    assert ranks_left() == []


def test_bad_arguments(monkeypatch):
    with pytest.raises(TypeError, match="must be a function"):
        launch(2, print)
    with pytest.raises(ValueError, match="n must be at least 1"):
        launch(print, 0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="one of 2 ranks already"):
        launch(print, 2)


SCRIPT = """
import os, pathlib, pickle, time
import trainlib
from kit.rank_models import Net, items, trainer_of

class Slow(Net):
    def loss(self, x, y):
        if self.progress.step >= 2:
            pathlib.Path(f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
            time.sleep(0.1)
        return super().loss(x, y)

def train():
    pickle.dumps(Slow())
    trainer = trainer_of(Slow(), chkpt_dir="chkpt")
    trainer.train(items(4000), batch_size=4, val_frac=0, eval_train="none", session_name="run")

trainlib.launch(train, 2)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_save_and_end_with_the_script(number):
    Path("script.py").write_text(SCRIPT)
    Path("tmp").mkdir()
    environment = child_environment(TMPDIR=os.path.abspath("tmp"))
    with subprocess.Popen(
        [sys.executable, "script.py"], env=environment, process_group=0
    ) as script:
        try:
            wait_for(lambda: Path("pid1").exists() or script.poll() is not None)
            ranks = psutil.Process(script.pid).children()
            os.killpg(script.pid, number)
            assert script.wait(60) == -number
        finally:
            script.kill()
    if number == signal.SIGKILL:
        wait_for(lambda: not any(map(is_alive, ranks)))
    assert [is_alive(each) for each in ranks] == [False, False]
    assert not list(Path("tmp").glob("trainlib*"))
    (checkpoint,) = Path("chkpt/run").rglob("weights.pt")
    assert torch.load(checkpoint).keys() == Net().state_dict().keys()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
