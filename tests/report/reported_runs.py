"""A small run for the reporters' tests to watch."""

import os
import sys

import torch
from torch import nn
from toys import current_device

from trainlib import ArrayDataset, Callback, Supervised, Trainer

CHILD_ENV = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}


def data(items=80):
    x = torch.randn(items, 4, generator=torch.Generator().manual_seed(0))
    return ArrayDataset(x, (x[:, 0] > 0).long())


def accuracy(output, labels):
    return (output.argmax(1) == labels).float().mean()


def classifier(*layers, **metrics):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *layers, nn.Linear(8, 2))
    return Supervised(net, nn.CrossEntropyLoss(), metrics={"accuracy": accuracy, **metrics})


def make(*callbacks, estimator=None, **options):
    options = {"device": current_device(), "seed": 1, "verbose": False, **options}
    return Trainer(estimator or classifier(), callbacks=callbacks, **options)


def train(trainer=None, **options):
    """Four steps an epoch, on 64 items; 16 more validate."""
    trainer = trainer or make()
    defaults = {"max_epochs": 3, "batch_size": 16, "val_frac": 0.2, "lr": 0.01}
    trainer.train(data(), **{**defaults, **options})
    return trainer


class CrashAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, values):
        if trainer.step == self.step:
            raise ZeroDivisionError
