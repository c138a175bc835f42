"""What every tracker does when its server is slow or down, shown with one that keeps a list."""

import errno
import signal
import threading
from pathlib import Path

import pytest

from trainlib import CheckpointError
from trainlib.callbacks import sender, tracker

from kit.callbacks import hooks
from kit.reported_runs import make, train


class Listing(tracker.Tracker):
    def __init__(self, steps=None, before=lambda what: None):
        super().__init__()
        self.steps, self.before, self.threads = [] if steps is None else steps, before, set()

    def _open(self, name, run_id):
        self.before("open")
        return run_id or f"{name}-{id(self)}"

    def _describe(self, options, step): ...

    def _log(self, values, step):
        self.before(step)
        self.threads.add(threading.current_thread())
        self.steps.append(step)

    def _upload(self, files, epoch): ...

    def _close(self, error):
        self.steps.append("closed")


@pytest.fixture
def answer():
    """The event for which a hanging server waits."""
    event = threading.Event()
    yield event
    event.set()


def test_training_goes_on_while_a_row_is_on_its_way(answer, monkeypatch):
    monkeypatch.setattr(sender, "CAPACITY", 2)
    slow, waiting = Listing(before=lambda what: what == 4 and answer.wait(60)), []

    def on_epoch_end(trainer, row):
        waiting.append(len(slow._sender._jobs))
        if row["epoch"] == 6:
            assert slow.steps == [0]
            answer.set()

    train(make(slow, hooks(on_epoch_end=on_epoch_end)), max_epochs=6)
    assert slow.steps == [0, 4, 8, 12, 16, 20, 24, "closed"]
    assert max(waiting) == 2
    assert threading.main_thread() not in slow.threads


def test_a_server_that_never_answers_gets_its_rows_from_the_next_call(answer, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "SECONDS_TO_OPEN", 0.05)
    monkeypatch.setattr(tracker, "SECONDS_TO_END", 0.05)
    hanging = Listing(before=lambda what: answer.wait(60))
    trainer = train(make(hanging), max_epochs=2)
    assert (trainer.epoch, hanging.steps, hanging.run_id) == (2, [], None)
    assert "has not sent the last 3 rows" in caplog.text
    monkeypatch.setattr(tracker, "SECONDS_TO_END", 60)
    answer.set()
    train(trainer, max_epochs=3)
    assert hanging.steps == [0, 4, 8, 12, "closed"]


@pytest.mark.parametrize("when", ["open", 4])
def test_a_signal_ends_the_wait_for_the_server(answer, monkeypatch, when):
    def before(what):
        if what == when:
            ending.wait(60 if when != "open" else 0)
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            answer.wait()

    for name in ("SECONDS_TO_OPEN", "SECONDS_TO_END"):
        monkeypatch.setattr(tracker, name, 10**6)
    monkeypatch.setattr(sender, "SECONDS_AFTER_SIGNAL", 0.05)
    ending = threading.Event()
    trainer = make(hooks(on_train_end=lambda *_: ending.set()), Listing(before=before))
    with pytest.raises(KeyboardInterrupt):
        train(trainer)
    assert trainer.epoch == (0 if when == "open" else 3)


def test_a_resume_sends_again_only_the_rows_that_it_makes_again():
    steps, options = [], {"session_name": "s", "resume_latest": True}
    first, crash = Listing(steps), hooks(on_epoch_end=lambda _, row: 1 / (row["epoch"] - 3))
    with pytest.raises(ZeroDivisionError):
        train(make(first, crash), max_epochs=4, **options)
    train(make(second := Listing(steps)), max_epochs=4, **options)
    assert steps == [0, 4, 8, 12, "closed", 12, 16, "closed"]
    assert second.run_id == first.run_id


def test_a_run_that_replaces_a_lost_one_is_found_again_without_a_newer_checkpoint():
    class Forgetful(Listing):
        def _open(self, name, run_id):
            return super()._open(name, None if run_id == first.run_id else run_id)

    options = {"session_name": "s", "resume_latest": True}
    train(make(first := Forgetful()), max_epochs=2, **options)
    steps, crash = [], hooks(on_step_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(make(second := Forgetful(steps), crash), max_epochs=3, **options)
    train(make(third := Forgetful(steps)), max_epochs=3, **options)
    assert steps == [0, 4, 8, "closed", 12, "closed"]
    assert first.run_id != second.run_id == third.run_id


def test_one_signal_ends_the_wait_for_every_tracker(answer, monkeypatch):
    def interrupt(what):
        if what == 4:
            ending.wait(60)
            signal.raise_signal(signal.SIGINT)
            answer.wait()

    monkeypatch.setattr(tracker, "SECONDS_TO_END", 10**6)
    monkeypatch.setattr(sender, "SECONDS_AFTER_SIGNAL", 0.05)
    ending, second = threading.Event(), Listing(before=lambda what: what == 4 and answer.wait())
    trainer = make(hooks(on_train_end=lambda *_: ending.set()), Listing(before=interrupt), second)
    with pytest.raises(KeyboardInterrupt):
        train(trainer)
    assert trainer.epoch == 3 and "closed" not in second.steps


def test_a_receipt_that_cannot_be_read_is_not_taken_for_none(monkeypatch):
    def read_bytes(path):
        if path.name.startswith("tracker-"):
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    train(make(Listing(), chkpt_dir="chkpt"), max_epochs=1, resume_latest=True)
    read, second = Path.read_bytes, Listing()
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(CheckpointError, match=r"tracker-.*Input/output error"):
        train(make(second, chkpt_dir="chkpt"), max_epochs=2, resume_latest=True)
    assert not second.threads
