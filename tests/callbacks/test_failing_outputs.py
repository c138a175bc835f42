"""A log or a console that cannot be written costs one warning and nothing else."""

import io
import os
import resource
import shutil
import signal
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import pandas
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from trainlib import Callback, Supervised

from kit.reported_runs import classifier, make, train

# TensorBoard's own writers have a thread, which dies aloud.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


class After(Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_epoch_end(self, trainer, row):
        self.actions.get(row["epoch"], lambda: None)()


def writing(write=lambda writer, step: writer.add_image("x", torch.ones(3, 2, 2), step)):
    class Writes(Supervised):
        def epoch_write(self, writer, step, group):
            if group == "val":
                write(writer, step)

    plain = classifier()
    return Writes(plain.model, plain.loss_fn)


def block(directory="tblog"):
    shutil.rmtree(directory)
    Path(directory).touch()


def logged(directory):
    reader = EventAccumulator(directory, {"images": 0}).Reload()
    return [[e.step for e in events] for events in (reader.Scalars("val/loss"), reader.Images("x"))]


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("chkpt_dir", ["chkpt", None])
def test_a_deleted_log_is_started_again(chkpt_dir, caplog):
    delete = After({1: lambda: shutil.rmtree("tblog")})
    trainer = train(make(delete, estimator=writing(), chkpt_dir=chkpt_dir), session_name="s")
    assert len(caplog.messages) == 1
    assert logged("tblog/s") == [[8, 12], [8, 12]]
    history = pandas.read_json(f"{chkpt_dir or 'tblog'}/s/history.jsonl", lines=True)
    assert list(history["step"]) == trainer.history["step"]


@pytest.mark.parametrize("directory", ["tblog/s", "mine"])
def test_logging_returns_when_it_can(directory, caplog):
    root = Path(directory).parts[0]
    outage = After({1: lambda: block(root), 3: Path(root).unlink})
    writer = SummaryWriter("mine") if root == "mine" else None
    trainer = make(outage, estimator=writing())
    train(trainer, max_epochs=5, session_name="s", summary_writer=writer)
    assert len(caplog.messages) == 1 and trainer.checkpoint_path(3)
    assert logged(directory) == [[16, 20], [16, 20]]


def test_a_record_that_was_cut_short_hides_nothing_before_or_after_it(caplog):
    with ExitStack() as full:

        def fill():
            (file,) = Path("tblog/s").glob("events*")
            full.enter_context(files_limited_to(file.stat().st_size + 10))

        trainer = make(After({1: fill, 2: full.close}), estimator=writing(), chkpt_dir=None)
        train(trainer, session_name="s")
    assert len(caplog.messages) == 1
    assert logged("tblog/s") == [[0, 4, 8, 12], [0, 4, 8, 12]]


def test_the_history_file_is_whole_again_once_there_is_room(caplog):
    history = Path("tblog/s/history.jsonl")
    with ExitStack() as full:

        def fill():
            full.enter_context(files_limited_to(history.stat().st_size + 10))

        train(make(After({0: fill, 2: full.close}), chkpt_dir=None), session_name="s")
    assert caplog.text.count("history.jsonl") == 1
    assert list(pandas.read_json(history, lines=True)["epoch"]) == [0, 1, 2, 3]


def test_a_session_saves_continues_and_resumes_without_its_log(caplog):
    trainer = train(make(estimator=writing()), session_name="s", max_epochs=1)
    block()
    trainer.save_model()
    assert train(trainer, max_epochs=2).epoch == 2
    assert train(make(estimator=writing()), session_name="s", resume_latest=True).epoch == 3
    assert len(caplog.messages) == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda writer, step: writer.add_scalars("two", {"a": 1, "b": 2}, step),
        lambda writer, step: writer.add_embedding(torch.ones(2, 2), global_step=step),
    ],
)
def test_methods_that_make_their_own_files_end_nothing(write, caplog):
    assert train(make(After({1: block}), estimator=writing(write))).epoch == 3
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda writer, step: Path("font.ttf").read_bytes(), FileNotFoundError),
        (lambda writer, step: writer.add_image("x", torch.ones(5), step), AssertionError),
    ],
)
def test_a_mistake_in_epoch_write_raises(write, error):
    with pytest.raises(error):
        train(make(estimator=writing(write)))


@pytest.mark.slow
def test_a_broken_pipe_fails_neither_workers_nor_the_last_flush(caplog):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream, redirect_stdout(stream):
        trainer = train(make(verbose=True), max_epochs=1, dataloader_kwargs={"num_workers": 1})
        sys.stdout.flush()
    assert trainer.epoch == 1 and caplog.text.count("cannot write to the console") == 1


@pytest.mark.parametrize("error", [BrokenPipeError, ValueError, RuntimeError])
def test_a_terminal_that_comes_back_gets_the_rest(error, caplog, monkeypatch):
    class Terminal(io.StringIO):
        is_away = True

        def isatty(self):
            return True

        def write(self, text):
            if self.is_away:
                raise error
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    with redirect_stdout(Terminal()) as terminal:
        train(make(After({2: lambda: setattr(terminal, "is_away", False)}), verbose=True))
    assert "Finished after epoch 3" in terminal.getvalue()
    assert caplog.text.count("cannot write to the console") == 1
