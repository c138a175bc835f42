"""A small run that uses every source of state, and cheap child processes to run it in."""

import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pretend_device
import torch
import toys
from children import CONTEXT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler
from toys import current_device

from trainlib import (
    ArrayDataset,
    Callback,
    Estimator,
    Monitor,
    Pooled,
    Trainer,
    per_epoch,
    per_step,
)


def data(count=30, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return ArrayDataset(x, x.sum(1, keepdim=True))


def named(batch):
    return {"x": batch[0], "y": batch[1]}


def jitter(item):
    x, y = item
    return x + 0.1 * (torch.randn_like(x) + np.random.rand() + random.random()), y


class Net(Estimator):
    """Dropout, statistics, extra state, two optimizers, two schedules and a pooled value."""

    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head = nn.Linear(width, 1)
        self.gain = 1.0

    def forward(self, x):
        return self.head(self.body(x)) * self.gain

    def loss(self, x, y):
        noise = np.random.rand() + random.random() + self.progress.step / 100
        error = self(x) - y
        self.record(median=Pooled(torch.median, error.detach()))
        yield (error + 0.1 * noise).square().mean()
        yield (self(x) - y).abs().mean()

    def optimizers(self, lr):
        return {
            "body": torch.optim.Adam(self.body.parameters(), lr),
            "head": torch.optim.SGD(self.head.parameters(), lr, momentum=0.9),
        }

    def schedulers(self, optimizers):
        body, head = optimizers
        return [
            per_step(lr_scheduler.ExponentialLR(body, 0.95)),
            per_epoch(lr_scheduler.ReduceLROnPlateau(head, patience=0, threshold=0.5), "val/loss"),
        ]

    def epoch_step(self):
        self.gain *= 0.9

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


class Plain(Estimator):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.2), nn.Linear(3, 1))

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return (self(x) - y).square().mean()


class Shrink(Callback):
    """Its state changes what is learnt, so losing that state shows in the weights."""

    def __init__(self):
        self.steps = 0

    def on_step_end(self, trainer, values):
        self.steps += 1
        with torch.no_grad():
            next(trainer.estimator.parameters()).mul_(1 - self.steps / 1000)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class AtStep(Callback):
    def __init__(self, step, action=Trainer.stop):
        self.step, self.action = step, action

    def on_step_end(self, trainer, values):
        if trainer.step == self.step:
            self.action(trainer)


class AtEpoch(Callback):
    def __init__(self, epoch, action=Trainer.stop):
        self.epoch, self.action = epoch, action

    def on_epoch_end(self, trainer, row):
        if row["epoch"] == self.epoch:
            trainer.checkpoint_path("latest")  # It waits for the save of the epoch before.
            self.action(trainer)


class Scores(Callback):
    """Adds the column "score", with one value for each epoch from 1."""

    def __init__(self, *scores):
        self.scores = (9.0, *scores)

    def on_evaluate(self, trainer, row):
        row["score"] = self.scores[row["epoch"]]


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash


def make(*callbacks, model=Net, root="chkpt", logs=None, init=0, **chkpt_kwargs):
    """`init` seeds the starting weights, which a resume must replace."""
    torch.manual_seed(init)
    return Trainer(
        model(),
        current_device(),
        root,
        logs,
        seed=7,
        callbacks=[Shrink(), *callbacks],
        verbose=False,
        chkpt_kwargs=chkpt_kwargs,
    )


# 24 training items, so an epoch is four steps of two batches.
OPTIONS = {
    "batch_size": 3,
    "accumulate": 2,
    "val_frac": 0.2,
    "max_epochs": 3,
    "lr": 0.02,
    "ema_decay": 0.8,
    "train_transform": jitter,
    "stop_after_epochs": None,
}


def train(trainer, dataset=None, **options):
    """The monitors "score" and "step" are minimised."""
    if (given := options.get("monitor")) is not None:
        monitors = given if isinstance(given, list) else [given]
        options["monitor"] = [Monitor(m, "min") if m in ("score", "step") else m for m in monitors]
    trainer.train(data() if dataset is None else dataset, named, **{**OPTIONS, **options})
    return trainer


def resume(*callbacks, dataset=None, model=Net, root="chkpt", logs=None, **options):
    trainer = make(*callbacks, model=model, root=root, logs=logs, init=99)
    return train(trainer, dataset, resume_latest=True, **options)


def unbroken(*callbacks, dataset=None, model=Net, **options):
    return train(make(*callbacks, model=model, root=None), dataset, **options)


def weights(module):
    return {k: v.tolist() if torch.is_tensor(v) else v for k, v in module.state_dict().items()}


def outcome(trainer):
    rows = [{k: v for k, v in row.items() if not k.startswith("time/")} for row in trainer.history]
    average = trainer.ema and weights(trainer.ema)
    return weights(trainer.estimator), average, rows, trainer.best_epoch, trainer.step


def saved(session="run", root="chkpt"):
    """The checkpoints' directories, oldest first."""
    return sorted(Path(root, session).glob("[0-9]*"))


def labels(session="run", root="chkpt"):
    return [path.name.partition("-")[2] for path in saved(session, root)]


def flip(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 1
    path.write_bytes(content)


def curve(directory, tag):
    reader = EventAccumulator(str(directory))
    reader.Reload()
    return [(event.step, event.value) for event in reader.Scalars(tag)]


def use_device(device):
    """In a child, its parent's, since the last digits of a logged norm depend on it."""
    if device == pretend_device.NAME:
        pretend_device.install()
    toys.DEVICE = device


def _child(device, function, args, kwargs):
    use_device(device)
    multiprocessing.set_start_method("fork", force=True)
    os.setpgid(0, 0)  # So that a test may signal the child's whole group.
    function(*args, **kwargs)


def start(function, *args, **kwargs):
    process = CONTEXT.Process(target=_child, args=(toys.DEVICE, function, args, kwargs))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        process.join()
        raise TimeoutError("the child process hangs")
    return process.exitcode


def in_child(function, *args, **kwargs):
    """Run `function` in a process of its own, and give the exit code."""
    return finish(start(function, *args, **kwargs))
