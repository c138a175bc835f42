"""Saves that are written while training goes on."""

import errno
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from trainlib import Callback, CheckpointError
from trainlib.distributed import background_save as background

from kit.callbacks import AtStep, Crash, Scores, crash, hooks
from kit.files import labels, saved
from kit.processes import in_child
from kit.resumable_runs import Net, Plain, data, make, outcome, resume, train, unbroken, weights

pytestmark = pytest.mark.usefixtures("device")


def in_background():
    return threading.current_thread() is not threading.main_thread()


class Gate:
    """Holds up each save in the background before it has written a byte, until it is opened."""

    def __init__(self, monkeypatch, error=None):
        self.opened, self.held, mkdir = threading.Event(), [], os.mkdir

        def held_up(path, *args):
            if in_background():
                self.held.append(Path(path).name)
                assert self.opened.wait(30)
                if error is not None:
                    raise error
            mkdir(path, *args)

        monkeypatch.setattr(os, "mkdir", held_up)

    def open(self, *_):
        self.opened.set()

    def open_soon(self, *_):
        threading.Timer(0.2, self.open).start()


class Wide(Plain):
    """Its tensors are large enough for the reused buffers, and two of them are tied."""

    def __init__(self):
        super().__init__()
        layers = [nn.Linear(4, 160), nn.Linear(160, 160), nn.Linear(160, 160), nn.Linear(160, 160)]
        layers[2].weight = layers[1].weight
        self.net = nn.Sequential(*layers, nn.Linear(160, 1))
        self.register_buffer(
            "images", torch.randn(8, 3, 32, 32).to(memory_format=torch.channels_last)
        )
        self.register_buffer("halves", torch.randn(200, 200).bfloat16().t())


def files_of(path):
    contents = {file.name: torch.load(file) for file in path.glob("*.pt")}
    if state := contents.get("state.pt"):
        optimizers = [each["state_dict"]["state"] for each in state["optimizers"]]
        own = state["ranks"][0]
        contents["state.pt"] = optimizers, own["callbacks"], state["progress"]["step"]
    return contents


@pytest.mark.parametrize("model", [Plain, Wide])
def test_a_checkpoint_holds_its_own_step_though_training_goes_on(monkeypatch, model):
    options = {"session_name": "run", "chkpt_every_steps": 5, "chkpt_every": None, "monitor": []}
    train(make(model=model, root="front", background=False), **options)
    gate, seen = Gate(monkeypatch), []

    def look(trainer):
        seen.extend(labels())
        gate.open()
        seen.append(files_of(Path(trainer.checkpoint_path("latest"))))

    train(make(AtStep(9, look), model=model), **options)
    train(make(AtStep(5), model=model, root="stopped", background=False), **options)
    assert gate.held == [".draft-000001-step-5", ".draft-000002-step-10"]
    torch.testing.assert_close(seen, [files_of(saved(root="stopped")[0])], rtol=0, atol=0)
    for ours, theirs in zip(saved(), saved(root="front"), strict=True):
        torch.testing.assert_close(
            files_of(ours), files_of(theirs), rtol=0, atol=0, check_stride=True
        )


def test_memory_that_is_reserved_after_the_first_step_serves_every_copy(monkeypatch):
    monkeypatch.setattr(background, "_SMALL_COPY", 0)
    empty, allocated = background.np.empty, []

    def counted(size, dtype=None, **others):
        if sys._getframe(1).f_globals is vars(background):
            allocated.append(size)
        return empty(size, dtype, **others)

    monkeypatch.setattr(background.np, "empty", counted)
    trainer = train(make(model=Wide), session_name="run")
    assert allocated == []
    trainer.load_model(2)
    assert weights(trainer.estimator) == weights(unbroken(model=Wide, max_epochs=2).estimator)


def test_tied_weights_are_written_once():
    train(make(model=Wide), session_name="run")
    state = torch.load(saved()[0] / "weights.pt")
    assert state["net.1.weight"].data_ptr() == state["net.2.weight"].data_ptr()
    assert state["net.1.weight"].data_ptr() != state["net.3.weight"].data_ptr()


def test_the_manifest_has_the_best_of_its_own_epoch(monkeypatch):
    gate = Gate(monkeypatch)

    class OpenAfterScoring(Callback):
        def on_epoch_end(self, trainer, row):
            if row["epoch"] == 2:
                gate.open()

    train(make(Scores(3, 2, 1), OpenAfterScoring()), session_name="run", monitor="score")
    assert '"value": 3' in (saved()[0] / "manifest.json").read_text()


WAITERS = {
    "checkpoint_path": lambda trainer: trainer.checkpoint_path(1),
    "load_model": lambda trainer: trainer.load_model("latest"),
    "load_model by number": lambda trainer: trainer.load_model(1),
    "save_model": lambda trainer: trainer.save_model(),
}


@pytest.mark.parametrize("name", WAITERS)
def test_what_needs_the_checkpoint_waits_for_it(monkeypatch, name):
    gate, seen = Gate(monkeypatch), []

    def act(trainer):
        seen.append(labels())
        gate.open_soon()
        WAITERS[name](trainer)
        seen.append(labels()[:1])

    train(make(AtStep(6, act)), session_name="run")
    assert seen == [[], ["epoch-1"]]


def interrupt(trainer):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("end", "error"), [(crash, Crash), (interrupt, KeyboardInterrupt)])
def test_train_does_not_end_before_the_save_has(monkeypatch, end, error):
    gate, seen = Gate(monkeypatch), []

    class AtEnd(Callback):
        def on_train_end(self, trainer, error):
            seen.extend(labels())

    with pytest.raises(error):
        train(make(AtStep(6, gate.open_soon), AtStep(6, end), AtEnd()), session_name="run")
    assert seen == (["epoch-1"] if error is Crash else ["epoch-1", "step-6"])
    assert "trainlib checkpoint" not in [thread.name for thread in threading.enumerate()]
    assert outcome(resume()) == outcome(unbroken())


FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failing_in_step_6(monkeypatch, *callbacks, model=Net):
    """The save of epoch 1 fails, when training has moved on from its weights."""
    gate = Gate(monkeypatch, FULL)

    def fail(trainer):
        gate.open()
        trainer.checkpoint_path("latest")

    return make(Scores(1, 2, 3), AtStep(6, fail), *callbacks, model=model)


def test_a_failed_save_raises_after_the_step_under_way_and_is_made_good(monkeypatch):
    with monkeypatch.context() as patch:
        trainer = failing_in_step_6(patch)
        with pytest.raises(CheckpointError, match="000001-epoch-1: No space left"):
            train(trainer, session_name="run", monitor="score")
    assert trainer.step == 6 and labels() == []
    assert '"failed"' in Path("chkpt/run/session.json").read_text()
    train(trainer, monitor="score")
    assert labels() == ["epoch-1", "epoch-2", "epoch-3"]
    assert outcome(trainer) == outcome(unbroken(Scores(1, 2, 3), monitor="score"))
    trainer.load_model("best")
    assert weights(trainer.estimator) == weights(unbroken(max_epochs=1).estimator)


@pytest.mark.parametrize("model", [Net, Wide], ids=["small", "large"])
def test_a_best_epoch_that_cannot_be_written_still_loads(monkeypatch, caplog, model):
    trainer = failing_in_step_6(monkeypatch, model=model)
    with pytest.raises(CheckpointError):
        train(trainer, session_name="run", monitor="score")

    def full(_):
        raise FULL

    monkeypatch.setattr(os, "fsync", full)
    trainer.load_model("best")
    assert "epoch 1 is kept in memory only" in caplog.text
    assert weights(trainer.estimator) == weights(unbroken(model=model, max_epochs=1).estimator)


def test_a_failed_save_is_told_of_though_another_error_ends_the_call(monkeypatch, caplog):
    trainer = failing_in_step_6(monkeypatch, AtStep(6, crash))
    with pytest.raises(Crash):
        train(trainer, session_name="run", monitor="score")
    assert "000001-epoch-1: No space left" in caplog.text


def interrupted_twice():
    gate = Gate(pytest.MonkeyPatch())

    def insist(trainer):
        interrupt(trainer)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        threading.Timer(1.0, gate.open).start()

    trainer = make(AtStep(6, insist))
    with pytest.raises(KeyboardInterrupt):
        train(trainer, session_name="run")
    assert [path.name for path in Path("chkpt/run").iterdir() if path.is_dir()] == []
    assert outcome(train(trainer)) == outcome(unbroken())
    assert labels() == ["epoch-1", "epoch-2", "epoch-3"]


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_a_second_interrupt_ends_the_write_and_the_next_call_repeats_it():
    assert in_child(interrupted_twice) == 0


def forking_during_writes():
    fsync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.02), fsync(descriptor))
    loading = {"dataloader_kwargs": {"num_workers": 1, "persistent_workers": False}}
    trainer = train(make(model=Wide), session_name="run", **loading)
    for epoch in (1, 2):
        trainer.load_model(epoch)
        expected = unbroken(model=Wide, max_epochs=epoch, **loading)
        assert weights(trainer.estimator) == weights(expected.estimator)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_workers_that_are_forked_during_a_write_leave_it_whole():
    assert in_child(forking_during_writes) == 0


@pytest.mark.parametrize(
    ("setting", "free", "deferred"),
    [("auto", 2**30, 2), ("auto", 2**20, 0), (True, 2**20, 2), (False, 2**30, 0)],
)
def test_auto_needs_the_copy_to_be_small_beside_free_memory(monkeypatch, setting, free, deferred):
    monkeypatch.setattr(background, "_SMALL_COPY", 0)
    monkeypatch.setattr(background, "free_memory", lambda: free)
    gate = Gate(monkeypatch)
    gate.open()
    train(make(model=Wide, background=setting), session_name="run")
    assert len(gate.held) == deferred and len(saved()) == 3


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"backgroud": True}, TypeError, "did you mean 'background'"),
        ({"background": "yes"}, ValueError, "True, False or 'auto'"),
        ({"frozen": "no"}, TypeError, "frozen must be True or False"),
        ({"storage_options": "key"}, TypeError, "storage_options must be a dict"),
    ],
)
def test_wrong_settings_are_refused(given, error, message):
    with pytest.raises(error, match=message):
        make(**given)


def test_a_failed_save_does_not_count_as_saved(monkeypatch):
    gate = Gate(monkeypatch, FULL)
    trainer = make(hooks(on_train_start=lambda own: own.step and own.stop()), model=Plain)

    def crash_after_epoch_1(batch):
        if trainer.epoch and not gate.opened.is_set():
            gate.open()
            raise Crash
        return {"x": batch[0], "y": batch[1]}

    options = {"val_frac": 0, "max_epochs": 2, "session_name": "run"}
    with pytest.raises(Crash):
        trainer.train(data(), crash_after_epoch_1, **options)
    assert labels() == []
    trainer.train(data(), crash_after_epoch_1, **options)  # It stops before its first step.
    assert labels() == ["epoch-1"]
