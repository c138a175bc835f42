"""What the recorded scenarios share. Pickles name this module and its classes: keep the names.

The data and the starting weights are exact fractions, and every random draw is a whole number, so
only rounding differs between machines.
"""

import json
import math
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainlib import ArrayDataset, Callback, Estimator, Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def table(rows, columns, start=0):
    """Irregular multiples of 1/64, between -1 and 1."""
    numbers = torch.arange(start, start + rows * columns)
    return ((numbers * numbers * 7 + numbers * 31) % 127 - 63).reshape(rows, columns) / 64


def arrays(count=30, start=0):
    x = table(count, 3, start)
    return x, x[:, :1] - x[:, 1:2] * x[:, 2:] + 0.25


def data(count=30, start=0):
    return ArrayDataset(*arrays(count, start))


def named(batch):
    return {"x": batch[0], "y": batch[1]}


def draws():
    """The next number from each of the three global generators."""
    return [int(torch.randint(2**20, ())), int(np.random.randint(2**20)), random.getrandbits(20)]


def jitter(item):
    x, y = item
    return x + (sum(draws()) % 17 - 8) / 64, y


class Dropout(nn.Module):
    """`nn.Dropout` draws other masks where torch is built without MKL."""

    def forward(self, x):
        return x * (torch.randint(4, x.shape) > 0) / 0.75 if self.training else x


def layers(start=0):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), Dropout(), nn.Linear(4, 1))
    with torch.no_grad():
        for number, parameter in enumerate(net.parameters()):
            parameter.copy_(table(1, parameter.numel(), start + 20 * number).view_as(parameter) / 2)
    return net


class Net(Estimator):
    def __init__(self, start=0):
        super().__init__()
        self.net = layers(start)

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return (self(x) - y).square().mean()


class AtStep(Callback):
    def __init__(self, step, action=Trainer.stop):
        self.step, self.action = step, action

    def on_step_end(self, trainer, values):
        if trainer.step == self.step:
            self.action(trainer)


def quiet(estimator, chkpt_dir=None, tblog_dir=None, seed=7, **settings):
    return Trainer(estimator, "cpu", chkpt_dir, tblog_dir, seed=seed, verbose=False, **settings)


def plain(value):
    """`value` as JSON would give it back."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def untimed(history):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in history]


def outcome(trainer):
    return plain(
        {
            "weights": trainer.estimator.state_dict(),
            "ema": None if trainer.ema is None else trainer.ema.state_dict(),
            "history": untimed(trainer.history),
            "best_epoch": trainer.best_epoch,
            "step": trainer.step,
        }
    )


def recorded(path):
    return json.loads(path.read_text())


def leaves(value, path=""):
    """A flat mapping, so that a failure names the number that differs."""
    if not isinstance(value, dict | list) or not value:
        return {path: repr(value) if isinstance(value, dict | list) else value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, each in pairs for k, v in leaves(each, f"{path}.{key}").items()}


def agree(found, expected, tolerance):
    if isinstance(expected, float) and isinstance(found, int | float):
        return math.isclose(found, expected, rel_tol=tolerance, abs_tol=tolerance)
    return found == expected


def assert_close(found, expected, tolerance=1e-5):
    found, expected = leaves(found), leaves(expected)
    assert found.keys() == expected.keys(), f"on one side only: {found.keys() ^ expected.keys()}"
    differing = [
        f"{path} is {found[path]!r}, not {value!r}"
        for path, value in expected.items()
        if not agree(found[path], value, tolerance)
    ]
    assert not differing, "\n".join(differing)
