import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from trainlib import Callback, Pooled, SessionError

from kit.callbacks import AtEpoch, AtStep
from kit.files import labels
from kit.processes import CONTEXT, finish, in_child, start
from kit.resumable_runs import Net, Plain, data, make, named, outcome, resume, train, unbroken

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP]


@cache
def expected():
    return outcome(unbroken())


def send(*numbers):
    def action(_=None):
        for number in numbers:
            os.kill(os.getpid(), number)

    return action


def signalled(number, where):
    class Model(Net):
        def forward(self, x):
            if self.progress.step == 8 and self.training == (where == "training") and not sent:
                sent.append(os.killpg(0, number))
            return super().forward(x)

    sent, Model.__name__ = [], "Net"
    workers = {"num_workers": 1 if where == "training" else 0}
    train(make(model=Model), session_name="run", dataloader_kwargs=workers)


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize("where", ["training", "evaluation"])
def test_a_signal_to_the_whole_group_saves_and_ends_as_it_would_have(number, where):
    assert in_child(signalled, number, where) == (1 if number == signal.SIGINT else -number)
    assert labels()[-1] == ("step-9" if where == "training" else "step-8")
    assert json.loads(Path("chkpt/run/session.json").read_text())["state"] == "interrupted"
    assert outcome(resume(session_name="run")) == expected()


@pytest.mark.parametrize("when", [AtStep, AtEpoch])
@pytest.mark.parametrize("number", [1, 3, 4])
@pytest.mark.parametrize("root", ["chkpt", None])
def test_running_the_cell_again_goes_on(when, number, root):
    before = [signal.getsignal(each) for each in SIGNALS]
    trainer = make(
        when(min(number, 3) if when is AtEpoch else number, send(signal.SIGINT)), root=root
    )
    with pytest.raises(KeyboardInterrupt):
        train(trainer)
    assert [signal.getsignal(each) for each in SIGNALS] == before
    assert outcome(train(trainer)) == expected()


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


def test_the_users_own_handler_runs_after_the_save(handle):
    seen = []

    class Ending(Callback):
        def on_train_end(self, trainer, error):
            seen.append(type(error))

    handle(handler := lambda *_: seen.append(labels()[-1]))
    with pytest.raises(SystemExit) as ended:
        train(make(AtStep(6, send(signal.SIGTERM)), Ending()), session_name="run")
    assert (ended.value.code, seen) == (128 + signal.SIGTERM, [SystemExit, "step-6"])
    assert signal.getsignal(signal.SIGTERM) is handler


def test_an_ignored_signal_stays_ignored(handle):
    handle(signal.SIG_IGN)
    assert train(make(AtStep(6, send(signal.SIGTERM)))).step == 12


def test_a_second_signal_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        train(make(AtStep(6, send(signal.SIGINT, signal.SIGINT))), session_name="run")
    assert labels() == ["epoch-1"]
    assert outcome(resume()) == expected()


def test_torchruns_echo_is_not_a_second_signal(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    with pytest.raises(KeyboardInterrupt):
        train(make(AtStep(6, send(signal.SIGINT, signal.SIGINT))), session_name="run")
    assert labels()[-1] == "step-6"


@pytest.mark.parametrize("call", range(6))
def test_two_interrupts_during_a_save_leave_the_trainer_usable(call):
    patch, fsync, calls = pytest.MonkeyPatch(), os.fsync, []

    def interrupted(descriptor):
        calls.append(fsync(descriptor))
        if len(calls) == call + 1:
            send(signal.SIGINT, signal.SIGINT)()

    trainer = make(AtEpoch(2, lambda _: patch.setattr(os, "fsync", interrupted)))
    try:
        with pytest.raises(KeyboardInterrupt):
            train(trainer)
    finally:
        patch.undo()
    assert outcome(train(trainer)) == expected()


def test_a_metric_that_refuses_half_an_evaluation_does_not_cost_the_save():
    def whole(values):
        assert len(values) == 6
        return 0.0

    class Model(Plain):
        def metrics(self, y):
            return {"whole": Pooled(whole, y)}

    with pytest.raises(KeyboardInterrupt):
        train(
            make(AtStep(4, send(signal.SIGINT)), model=Model), session_name="run", eval_train="none"
        )
    assert labels() == ["step-4"]


@pytest.mark.slow
def test_a_process_forked_during_training_can_be_terminated():
    context, codes = multiprocessing.get_context("fork"), []

    def wait(ready):
        ready.set()
        time.sleep(20)

    def fork_and_terminate(trainer):
        child = context.Process(target=wait, args=(ready := context.Event(),))
        child.start()
        ready.wait()
        child.terminate()
        codes.append(finish(child))

    train(make(AtStep(1, fork_and_terminate)), max_epochs=1)
    assert codes == [-signal.SIGTERM]


def test_off_the_main_thread_no_handler_is_set():
    seen, before = [], signal.getsignal(signal.SIGINT)
    trainer = make(AtStep(1, lambda _: seen.append(signal.getsignal(signal.SIGINT))))
    thread = threading.Thread(target=train, args=(trainer,))
    thread.start()
    thread.join()
    assert (seen, outcome(trainer)) == ([before], expected())


def hold(pipe):
    def wait(trainer):
        pipe.send("training")
        pipe.recv()

    train(make(AtStep(6, wait)), session_name="run", dataloader_kwargs={"num_workers": 1})


@pytest.mark.slow
def test_one_writer_at_a_time_and_a_kill_frees_the_lock():
    ours, theirs = CONTEXT.Pipe()
    writer = start(hold, theirs)
    theirs.close()
    try:
        assert ours.recv() == "training"
        with pytest.raises(SessionError, match="being written by another trainer"):
            resume(session_name="run")
        make().load_model(1)
        writer.kill()  # Its worker lives on, and must not hold the lock.
        while writer.exitcode is None:
            time.sleep(0.01)
        assert outcome(resume()) == expected()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(writer.pid, signal.SIGKILL)


@pytest.mark.slow
def test_one_writer_within_a_process_too():
    def intrude(trainer):
        with torch.random.fork_rng(), pytest.raises(SessionError, match="another trainer"):
            resume(session_name="run")
        assert in_child(resume, session_name="run") == 1  # The refusal has not dropped the lock.

    assert train(make(AtStep(6, intrude)), session_name="run").step == 12


@pytest.mark.slow
def test_a_backup_from_a_hook_does_not_free_the_lock_for_good():
    backup = AtEpoch(1, lambda trainer: shutil.copytree(trainer.session.chkpt_dir, "backup"))
    codes = []
    intrude = AtStep(6, lambda _: codes.append(in_child(resume, session_name="run")))
    train(make(backup, intrude), session_name="run")
    assert codes == [1]


def test_a_trainer_that_was_overtaken_does_not_write():
    first = train(make(), max_epochs=1)
    resume(max_epochs=2)
    with pytest.raises(SessionError, match="has saved 000002-epoch-2"):
        train(first)


def job(barrier, **options):
    trainer = make(model=Plain)
    barrier.wait(60)
    train(trainer, max_epochs=1, **options)


@pytest.mark.slow
def test_eight_jobs_at_the_same_instant_get_eight_sessions():
    barrier = CONTEXT.Barrier(8)
    jobs = [start(job, barrier) for _ in range(8)]
    assert [finish(each) for each in jobs] == [0] * 8
    assert [labels(name) for name in os.listdir("chkpt")] == [["epoch-1"]] * 8


@pytest.mark.slow
def test_of_jobs_with_one_name_just_one_gets_it():
    barrier = CONTEXT.Barrier(4)
    jobs = [start(job, barrier, session_name="run") for _ in range(4)]
    assert sorted(finish(each) for each in jobs) == [0, 1, 1, 1]
    assert labels() == ["epoch-1"]


def with_own_loader(number):
    def on_step(trainer):
        os.killpg(0, number)
        time.sleep(0.2)  # Time for the workers to die of it.

    loader = DataLoader(data(), 3, num_workers=2)
    make(AtStep(3, on_step), model=Plain).train(loader, named, session_name="run")


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS)
def test_the_workers_of_the_users_loader_outlive_a_signal_to_the_group(number):
    assert in_child(with_own_loader, number) == (1 if number == signal.SIGINT else -number)
    assert labels() == ["step-3"]


def after_training():
    loader = DataLoader(data(), 3, num_workers=1, persistent_workers=True)
    make(model=Plain).train(loader, named, max_epochs=1)
    assert loader.worker_init_fn is None
    assert multiprocessing.active_children() == []


@pytest.mark.slow
def test_persistent_workers_of_the_users_loader_end_with_the_call():
    assert in_child(after_training) == 0


def hung_up_twice():
    train(make(AtStep(6, send(signal.SIGHUP, signal.SIGHUP))), session_name="run")


@pytest.mark.slow
def test_a_hangup_from_both_the_terminal_and_the_shell_still_saves():
    assert in_child(hung_up_twice) == -signal.SIGHUP
    assert labels()[-1] == "step-6"
