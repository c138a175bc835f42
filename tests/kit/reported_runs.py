"""A small run for the reporters' tests to watch."""

import torch
from torch import nn

from trainlib import ArrayDataset, Supervised, Trainer

from kit.devices import current_device
from kit.models import Classifier


def data(items=80):
    x = torch.randn(items, 4, generator=torch.Generator().manual_seed(0))
    return ArrayDataset(x, (x[:, 0] > 0).long())


def accuracy(output, labels):
    return (output.argmax(1) == labels).float().mean()


def classifier(*layers, **metrics):
    *body, head = Classifier().net
    net = nn.Sequential(*body, *layers, head)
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
