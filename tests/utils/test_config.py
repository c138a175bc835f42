"""The user's own settings are stored with a session, shown beside it, and enough to rebuild it."""

import argparse
import enum
import itertools
import json
import math
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from torch import nn

from trainlib import ArrayDataset, Session, SessionError, Supervised, Trainer
from trainlib.cli import main

from kit.processes import child_environment
from kit.reported_runs import classifier, data, make, train

PLAIN = {"dropout": 0.1, "model": {"widths": [8, 4]}}


@dataclass
class Model:
    widths: tuple = (8, 4)


@dataclass
class Settings:
    dropout: float = 0.1
    model: Model = field(default_factory=Model)


@pytest.mark.parametrize(
    "given",
    [
        PLAIN,
        Settings(),
        argparse.Namespace(dropout=np.float64(0.1), model=argparse.Namespace(widths=(8, 4))),
        OmegaConf.create({"dropout": 0.1, "model": {"widths": [8, 4]}}),
    ],
)
def test_each_kind_of_config_becomes_the_same_plain_data(given):
    trainer = train(make(config=given), max_epochs=1)
    assert trainer.config == Session.open(trainer.session.chkpt_dir).config == PLAIN
    for file in (f"{trainer.checkpoint_path(1)}/manifest.json", *Path().glob("*/*/session.json")):
        assert json.loads(Path(file).read_text())["config"] == PLAIN


def test_values_that_json_lacks_become_text_or_are_refused_by_name():
    kind = enum.Enum("Kind", "small large")
    given = {"data": Path("a/b"), "size": kind.large, "act": nn.GELU, "limit": math.inf}
    wanted = {"data": "a/b", "size": "large", "act": "GELU", "limit": "inf"}
    assert make(config=given).config == wanted
    assert make(config=OmegaConf.create({"a": 2, "b": "${a}"})).config == {"a": 2, "b": 2}
    with pytest.raises(TypeError, match=r"config\['model'\]\['act'\] is a GELU"):
        make(config={"model": {"act": nn.GELU()}})
    with pytest.raises(TypeError, match="must be a mapping"):
        make(config=[1])
    with pytest.raises(ValueError, match="KiB"):
        make(config={"words": list(range(100_000))})


def test_the_trainer_keeps_a_copy():
    given = {"widths": [1]}
    trainer = make(config=given)
    given["widths"].append(2)
    trainer.config["widths"].append(3)
    assert trainer.config == {"widths": [1]}


def with_dropout(dropout, **options):
    trainer = make(estimator=classifier(nn.Dropout(dropout)), config={"dropout": dropout})
    return train(trainer, **options)


def test_runs_that_differ_in_dropout_alone_differ_in_compare_and_in_hparams(capsys):
    for name, dropout in {"low": 0.125, "high": 0.5}.items():
        log = with_dropout(dropout, session_name=name).session.tblog_dir
        contents = EventAccumulator(log).Reload().PluginTagToContent("hparams")
        start = parse_session_start_info_plugin_data(contents["_hparams_/session_start_info"])
        assert start.hparams["config.dropout"].number_value == dropout
    assert main(["compare", "low", "high"]) == 0
    head, *rows = map(str.split, capsys.readouterr().out.splitlines()[:3])
    assert {row[0]: row[head.index("config.dropout")] for row in rows} == {
        "low": "0.125",
        "high": "0.5",
    }


def test_a_named_resume_logs_each_difference(caplog):
    caplog.set_level("INFO", "trainlib")
    train(make(config={"a": 1, "b": {"c": 2}, "same": 0}), session_name="s", max_epochs=1)
    changed = make(config={"b": {"c": 3}, "d": 4, "same": 0})
    assert train(changed, session_name="s", resume_latest=True).epoch == 3
    (said,) = (each for each in caplog.messages if "goes on" in each)
    for phrase in ("a was 1 and is not set", "b.c was 2 and is 3", "d was not set and is 4"):
        assert phrase in said
    assert "same" not in said
    assert Session.open("chkpt/s").config == changed.config


def test_a_resume_with_no_config_keeps_the_stored_one(caplog):
    train(make(config={"a": 1}), session_name="s", max_epochs=1)
    train(session_name="s", resume_latest=True)
    assert Session.open("chkpt/s").config == {"a": 1}
    assert not caplog.messages


def test_an_unnamed_resume_matches_equal_configs_only():
    names = [with_dropout(p, resume_latest=True, max_epochs=1).session.name for p in (0.1, 0.2)]
    assert names[0] != names[1]
    assert with_dropout(0.1, resume_latest=True).session.name == names[0]


REBUILD = """
import pandas as pd, torch
from torch import nn
from trainlib import ArrayDataset, Session, Supervised, Trainer

session = Session.open("chkpt/s")
net = nn.Sequential(nn.Linear(2, session.config["width"]), nn.Linear(session.config["width"], 3))
trainer = Trainer(Supervised(net, nn.CrossEntropyLoss()), verbose=False)
trainer.load_model("best", session=session.chkpt_dir)
new = ArrayDataset.from_frame(pd.read_csv("new.csv"), classes=session.classes, **session.columns)
print(trainer.evaluate(new)["loss"], session.history.best_epoch, session.classes["labels"])
"""


@pytest.mark.slow
def test_a_model_is_rebuilt_from_its_session_in_a_new_process_and_reads_a_new_file():
    frame = pd.DataFrame({"a": np.arange(30.0), "b": 1.0, "kind": ["ant", "bee", "cat"] * 10})
    dataset = ArrayDataset.from_frame(frame, inputs=["b", "a"], labels="kind")
    net = nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 3))
    trainer = Trainer(Supervised(net, nn.CrossEntropyLoss()), config={"width": 5}, verbose=False)
    trainer.train(dataset, max_epochs=2, session_name="s", restore_best="always")
    rows = frame.index[frame["kind"] != "ant"]  # Alone, it would number the classes otherwise.
    frame.loc[rows, ["kind", "a", "b"]].to_csv("new.csv")
    done = subprocess.run(
        [sys.executable, "-c", REBUILD], env=child_environment(), capture_output=True
    )
    loss, best, classes = done.stdout.decode().strip().split(" ", 2)
    assert float(loss) == pytest.approx(trainer.evaluate(dataset.subset(rows.tolist()))["loss"])
    assert (int(best), classes) == (trainer.best_epoch, "['ant', 'bee', 'cat']")


def test_open_says_what_is_there_instead():
    train(session_name="baseline", max_epochs=1)
    with pytest.raises(SessionError, match="baseline"):
        Session.open("chkpt/basline")
    with pytest.raises(SessionError, match="directory of sessions; name one of them: 'baseline'"):
        Session.open("chkpt")


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("weight_decay", "Estimator.optimizers"),
        ("seed", r"Trainer\(seed=\.\.\.\)"),
        ("num_workers", "dataloader_kwargs={'num_workers': ...}"),
    ],
)
def test_an_option_of_something_else_is_told_where_it_belongs(option, advice):
    with pytest.raises(TypeError, match=advice):
        train(**{option: 1})


def test_a_cell_that_is_run_twice_is_told_its_choices():
    train(session_name="s", max_epochs=1)
    with pytest.raises(SessionError, match=r"resume_latest=True.*another session_name.*delete"):
        train(session_name="s")


@pytest.mark.parametrize("monitor", ["val/loss", "val/accuracy"])
def test_ls_puts_the_best_first(capsys, monitor):
    for name, lr in {"a": 1e-6, "b": 0.3, "c": 0.02}.items():
        train(session_name=name, lr=lr, monitor=monitor, max_epochs=5)
    train(session_name="0", monitor=[])

    def order(*flags):
        main(["ls", *flags])
        return "".join(line[0] for line in capsys.readouterr().out.splitlines()[1:])

    assert (order(), order("--sort", "name"), order("--sort", "time")) == ("bca0", "0abc", "abc0")


def test_reprs_say_what_is_there():
    trainer = make()
    assert repr(trainer) == "<Trainer of Supervised on cpu>"
    train(trainer, session_name="s")
    assert "session 's' at epoch 3, step 12; best val/loss" in repr(trainer)
    assert all(part in repr(data(80)) for part in ("ArrayDataset", "80", "float32", "int64"))
    assert "20" in repr(data(80).subset(range(20)))


def test_the_console_gives_what_trains_and_what_stays_in_eval_mode(capsys):
    frozen = nn.BatchNorm1d(8).requires_grad_(False).eval()
    train(make(estimator=classifier(frozen), verbose=True), max_epochs=1)
    printed = capsys.readouterr().out
    assert "74 parameters  58 trainable (78.38%)" in printed
    assert "in eval mode  model.2\n" in printed
    layers = [nn.Linear(8, 8).requires_grad_(False).eval() for _ in range(9)]
    train(make(estimator=classifier(nn.Sequential(*layers)), verbose=True), max_epochs=1)
    assert "mode  0  1  2  3  4  5  and 3 more, all in model.2\n" in capsys.readouterr().out


def test_long_evaluations_predictions_and_saves_show_their_progress(capsys, monkeypatch):
    trainer = train(make(verbose=True), max_epochs=1)
    trainer.predict(data())
    assert "left" not in capsys.readouterr().out.partition("epoch 1")[2]
    hours = itertools.count(step=3600)  # Each look at the clock finds an hour gone.
    monkeypatch.setattr("trainlib.callbacks.console_progress.monotonic", lambda: next(hours))
    train(trainer, max_epochs=2)
    torch.testing.assert_close(trainer.predict(data(), batch_size=20), trainer.predict(data()))
    printed = capsys.readouterr().out
    for line in ("evaluating val  1/1 batches", "saving 000002-epoch-2", "predicting  3/4 batches"):
        assert line in printed
