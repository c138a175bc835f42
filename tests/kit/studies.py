"""A small classifier and its data, importable by workers and child processes."""

import os
import signal
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

from trainlib import ArrayDataset, Callback, Estimator, Study

from kit.processes import wait_for


class Classifier(Estimator):
    def __init__(self, width=8, dropout=0.1):
        super().__init__()
        layers = [nn.Linear(6, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2)]
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def metrics(self, x, y):
        return {"accuracy": (self(x).argmax(1) == y).float().mean()}


def items(count=90, seed=0, noise=False):
    generator = torch.Generator().manual_seed(seed)
    x, coin = torch.randn(count, 6, generator=generator), torch.randn(count, generator=generator)
    y = (coin if noise else x[:, 0] + coin / 2) > 0
    return ArrayDataset({"x": x, "y": y.long(), "index": torch.arange(count)})


OPTIONS = {"folds": 2, "batch_size": 16, "max_epochs": 4, "val_frac": 0.25, "stop_after_epochs": 2}
GRID = {"width": [4, 8], "lr": [0.1]}


def studied(build=Classifier, data=None, options=None, **settings):
    defaults = {"grid": GRID, "name": "s", "device": "cpu", "tblog_dir": None, "verbose": False}
    study = Study(build, **{**defaults, **settings})
    study.train(items() if data is None else data, **{**OPTIONS, **(options or {})})
    return study


def table(study):
    return [{key: row[key] for key in row if key != "session"} for row in study.results]


class KillAt(Callback):
    """Kills the study's process, from whichever process trains that member."""

    def __init__(self, session, step):
        self.place, self.pid = (session, step), os.getpid()

    def on_step_end(self, trainer, values):
        if (trainer.session.name, trainer.step) == self.place:
            os.kill(self.pid, signal.SIGKILL)
            signal.pause()


class Fatal(Callback):
    """Kills the process that trains the member of width 5."""

    def on_step_end(self, trainer, values):
        if (trainer.config["width"], trainer.step) == (5, 2):
            os.kill(os.getpid(), signal.SIGKILL)


class SlowStep(Callback):
    """The second step lasts until its trainer is asked to stop, and then some more."""

    def on_step_end(self, trainer, values):
        if trainer.step == 2:
            (trainer.session.chkpt_path / "slow").touch()
            wait_for(lambda: any(trainer._stop.flags()))
            time.sleep(0.1 * trainer.config["width"] - 0.4)


class Stream(IterableDataset):
    def __iter__(self):
        assert torch.utils.data.get_worker_info() is not None
        return iter([items(8, seed=1).batch(range(8))])
