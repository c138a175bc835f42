import fcntl
import io
import logging
import os
import pty
import re
import struct
import sys
import termios
import threading
from contextlib import contextmanager, redirect_stdout, suppress

import nbformat
import pytest
from nbclient import NotebookClient
from torchmetrics.classification import MulticlassAccuracy

from trainlib import Callback

from kit.callbacks import AtStep, Crash, crash
from kit.processes import child_environment
from kit.reported_runs import classifier, make, train


def test_a_log_file_gets_plain_lines(capsys):
    estimator = classifier(**{"tiny\x1b[2J": lambda output, labels: 1.2e-5})
    trainer = make(estimator=estimator, verbose=True)
    train(trainer, max_epochs=5, summarize_every=2, session_name="s")
    out, err = capsys.readouterr()
    assert err == "" and "\r" not in out and "\x1b" not in out
    assert re.findall(r"^epoch (\d)/5", out, re.MULTILINE) == ["0", "2", "4", "5"]
    assert f"val/loss {trainer.history[4]['val/loss']:.4g}" in out
    for part in ("58 parameters", "on cpu", "train 64", "val 16", "1.2e-05", "stagnant 0/5"):
        assert part in out
    ending = out.partition("Finished after epoch 5")[2]
    assert "best epoch 5" in ending and "chkpt/s" in ending and "tblog/s" in ending


def test_each_call_says_once_which_way_each_monitor_points(capsys):
    trainer = make(estimator=classifier(right=MulticlassAccuracy(2)), verbose=True)
    for epochs in (2, 4):
        train(trainer, monitor=["val/right", "val/loss"], max_epochs=epochs)
        before, after = capsys.readouterr().out.split("\nmonitors  ")
        assert after.startswith("val/right (higher is better)  val/loss (lower is better)\nepoch")
        assert "\nepoch" not in before
    train(make(verbose=True), monitor=[])
    assert "monitors" not in capsys.readouterr().out


def test_verbose_off_prints_nothing(capsys):
    train()
    assert capsys.readouterr() == ("", "")


def test_a_failure_is_not_called_finished(capsys):
    with pytest.raises(Crash):
        train(make(AtStep(6, crash), verbose=True))
    out = capsys.readouterr().out
    assert "Ended by Crash after epoch 1" in out and "Finished" not in out


def test_a_run_that_stops_short_says_why(capsys):
    train(make(verbose=True), lr=0, max_epochs=9, stop_after_epochs=2)
    assert "stagnant 2/2\nStopped early after epoch 3" in capsys.readouterr().out
    train(make(AtStep(1), verbose=True))
    assert "Stopped after epoch 0  step 1" in capsys.readouterr().out


def test_an_ascii_or_closed_stream_does_not_end_the_run():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    with redirect_stdout(stream):
        trainer = train(make(verbose=True), session_name="é")
        assert rb"chkpt/\xe9" in stream.buffer.getvalue()
        stream.close()
        assert train(trainer, max_epochs=4).epoch == 4


class Chatty(Callback):
    def on_step_end(self, trainer, values):
        if trainer.step == 6:
            logging.getLogger("trainlib").info("halfway")


@pytest.mark.parametrize("configured", [False, True])
def test_messages_show_once(configured, capsys, monkeypatch):
    handlers = [logging.StreamHandler(sys.stdout)] if configured else []
    monkeypatch.setattr(logging.root, "handlers", handlers)
    logger = logging.getLogger("trainlib")
    filters = list(logger.filters)
    train(make(Chatty(), verbose=True))
    assert capsys.readouterr().out.count("halfway") == 1
    assert (logger.level, logger.filters) == (logging.NOTSET, filters)


@contextmanager
def terminal(columns):
    """Gives the bytes that a real terminal of that width is sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    sent = bytearray()

    def drain():
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                sent.extend(piece)

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        with open(theirs, "w", encoding="utf-8") as stream, redirect_stdout(stream):
            yield sent
    finally:
        reader.join()
        os.close(ours)


def screen(text):
    """What stays visible once each carriage return has overwritten its line."""
    lines = []
    for line in text.split("\n"):
        visible = ""
        for part in line.split("\r"):
            visible = part + visible[len(part) :]
        lines.append(visible.rstrip())
    return lines


@pytest.mark.parametrize("columns", [30, 50, 120])
def test_the_bar_fits_and_leaves_only_the_lines(columns, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.root, "handlers", [])
    with terminal(columns) as sent:
        train(make(Chatty(), verbose=True), session_name="s")
    text = sent.decode()
    assert max(map(len, re.split("[\r\n]", text))) < columns
    assert re.search(r"epoch 1/3  loss 0\.\d+", text)
    if columns == 120:
        assert re.search(r"33%\|.*\| epoch 1/3  loss .* left  stagnant 0/5", text)
    assert "trainlib: halfway" in screen(text)
    assert not [line for line in screen(text) if "%|" in line or "  loss " in line]


@pytest.mark.slow
def test_a_notebook_shows_the_bar_the_table_and_the_plot():
    cells = [
        "from kit.reported_runs import *; trainer = train(make(verbose=True))",
        "trainer.history",
        "import trainlib; trainlib.plot_history(trainer.history)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    env = child_environment(IPYTHONDIR=os.getcwd())
    NotebookClient(notebook, timeout=200).execute(env=env)
    progress, (table,), (plot,) = (cell.outputs for cell in notebook.cells)
    assert {output.name for output in progress} == {"stdout"}
    text = "".join(output.text for output in progress)
    assert "%|" in text and not [line for line in screen(text) if "%|" in line]
    assert table.data["text/html"].count("<tr") == 5
    assert plot.data["image/png"].startswith("iVBORw0KGgo")
