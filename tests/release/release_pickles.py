"""How each object in fixtures/format-1-pickles/ was made, and how it is used once it is loaded.

The pickles name this module, and its classes and functions: keep the names.
"""

import pickle

import torch
from release_kit import FIXTURES, Net, data, layers, named, outcome, plain, quiet, table
from torch import nn
from torchmetrics import MeanAbsoluteError

from trainlib import Pooled, Supervised

DIRECTORY = FIXTURES / "format-1-pickles"
OPTIONS = {"batch_size": 6, "val_frac": 0.2, "max_epochs": 2, "lr": 0.05}


class Ramped(Net):
    def loss(self, x, y):
        self.record(step=float(self.progress.step))
        return super().loss(x, y) * min(1, (self.progress.step + 1) / 4)

    def metrics(self, x, y):
        return {"spread": Pooled(spread, self(x), y)}


def spread(output, labels):
    return (output - labels).std()


def largest_error(output, labels):
    return (output - labels).abs().max()


def trained(estimator, batch_map=named):
    trainer = quiet(estimator)
    trainer.train(data(), batch_map, session_name="old", **OPTIONS)
    return trainer


def make_supervised():
    metrics = {"largest": largest_error, "absolute": MeanAbsoluteError()}
    estimator = Supervised(layers(), nn.MSELoss(), metrics=metrics, optimizer="AdamW")
    return trained(estimator, None).estimator


def use_estimator(estimator):
    batch_map = None if isinstance(estimator, Supervised) else named
    return {
        "progress": [estimator.progress.step, estimator.progress.epoch],
        "outputs": quiet(estimator).predict(data(4, 50), batch_map),
        "scores": quiet(estimator).evaluate(data(4, 50), batch_map),
        "trained on": outcome(trained(estimator, batch_map)),
    }


def use_pooled(pooled):
    class Constant(Net):
        def metrics(self):
            return {"spread": pooled}

    return quiet(Constant()).evaluate(data(4), named, batch_size=2)


# Each file's name, the function that made the object, and the function that uses it.
PICKLES = {
    "estimator.pt": (lambda: trained(Ramped()).estimator, use_estimator),
    "supervised.pt": (make_supervised, use_estimator),
    "pooled.pkl": (lambda: Pooled(spread, table(5, 1), table(5, 1, 9)), use_pooled),
}


def save(name):
    value = PICKLES[name][0]()
    with (DIRECTORY / name).open("xb") as file:
        if name.endswith(".pt"):
            torch.save(value, file)
        else:
            pickle.dump(value, file)


def load(name):
    if name.endswith(".pt"):
        return torch.load(DIRECTORY / name, weights_only=False)
    return pickle.loads((DIRECTORY / name).read_bytes())


def used(name, value):
    return plain(PICKLES[name][1](value))
