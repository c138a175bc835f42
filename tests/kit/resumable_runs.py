"""A small run that uses every source of state, to be broken off and resumed."""

import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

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

from kit.compare import untimed
from kit.devices import current_device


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
    rows = untimed(trainer.history)
    average = trainer.ema and weights(trainer.ema)
    return weights(trainer.estimator), average, rows, trainer.best_epoch, trainer.step
