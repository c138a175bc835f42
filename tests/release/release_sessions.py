"""How each session in fixtures/format-1-<case>/ was written, and how it is resumed."""

import logging
import shutil
import signal
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import ClassVar

import pytest
import torch
from release_kit import FIXTURES, AtStep, Net, arrays, data, draws, jitter, named, outcome, quiet
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef

from trainlib import Callback, LayerNorms, Monitor, Pooled, per_epoch, per_step

from kit.ranks import launch

# 24 training items, so an epoch has four steps.
OPTIONS = {"batch_size": 6, "val_frac": 0.2, "max_epochs": 3, "lr": 0.05, "keep_last": 1}
NAME = "old"


class Steps(Callback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, trainer, values):
        self.taken.append(trainer.step)


@contextmanager
def logged_warnings():
    """Like caplog, but also for the recorder and for other ranks."""
    handler, logger = BufferingHandler(1000), logging.getLogger("trainlib")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


class Case:
    """A script that is stopped in its second epoch, after step 6, and then run again.

    `resumes` names each way of running it again, with the options that change.
    """

    estimator = Net
    options: ClassVar = {}
    resumes: ClassVar = {"same": {}}
    precision = "fp32"
    tolerance = 1e-5

    def data(self):
        return data()

    def callbacks(self):
        return []

    def train(self, *callbacks, batch_map=named, start=0, seed=7, **options):
        callbacks = [*self.callbacks(), *callbacks]
        estimator = self.estimator(start)
        trainer = quiet(
            estimator, "chkpt", seed=seed, precision=self.precision, callbacks=callbacks
        )
        options = {**OPTIONS, "session_name": NAME, **self.options, **options}
        trainer.train(self.data(), batch_map, **options)
        return trainer

    def write(self):
        self.train(AtStep(6))

    def resume(self, **options):
        """With other starting weights and another seed, which the checkpoint must replace."""
        steps = Steps()
        with logged_warnings() as records:
            trainer = self.train(steps, start=99, seed=99, resume_latest=True, **options)
        return {
            **outcome(trainer),
            "session": trainer.session.name,
            "steps_taken": steps.taken,
            "warnings": [record.getMessage().partition(":")[0] for record in records],
        }


class Noisy(Net):
    def __init__(self, start):
        super().__init__(start)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.net(self.norm(x))

    def loss(self, x, y):
        return super().loss(x, y + (sum(draws()) % 17 - 8) / 64)


class Shuffled(Case):
    """Every source of randomness, an average and a callback's state. It is found with no name."""

    estimator = Noisy
    options: ClassVar = {"train_transform": jitter, "ema_decay": 0.75}
    resumes: ClassVar = {"unnamed": {"session_name": None}}

    def callbacks(self):
        return [LayerNorms(every=1)]


class Partial(Case):
    """`max_steps` cut the second epoch short."""

    options: ClassVar = {"ema_decay": 0.75}
    resumes: ClassVar = {"no step limit": {}, "higher step limit": {"max_steps": 7}}

    def write(self):
        self.train(max_steps=6)


def interrupting_evaluation(batch, trainer):
    if trainer.epoch == 2 and not trainer.estimator.training:
        signal.raise_signal(signal.SIGINT)
    return named(batch)


class AwaitingEvaluation(Case):
    """Ctrl-C came while the second epoch was being evaluated."""

    options: ClassVar = {"ema_decay": 0.75}

    def write(self):
        with pytest.raises(KeyboardInterrupt):
            self.train(batch_map=interrupting_evaluation)


class PartialAwaitingEvaluation(Case):
    """Both at once."""

    resumes: ClassVar = {"same step limit": {"max_steps": 6}, "no step limit": {}}

    def write(self):
        with pytest.raises(KeyboardInterrupt):
            self.train(batch_map=interrupting_evaluation, max_steps=6)


class Pooling(Net):
    def loss(self, x, y):
        error = self(x) - y
        self.record(spread=Pooled(torch.std, error.detach()), bias=error.mean())
        return error.square().mean()


class Crash(Exception):
    pass


def save_and_crash(trainer):
    trainer.save_model()
    raise Crash


class ManualSave(Case):
    """Saved after an epoch's last step, so no later step shows the pooled value's function."""

    estimator = Pooling

    def write(self):
        with pytest.raises(Crash):
            self.train(AtStep(8, save_and_crash))


class Scheduled(Net):
    def loss(self, x, y):
        yield super().loss(x, y)
        yield (self(x) - y).cosh().log().mean()

    def optimizers(self, lr, eps):
        return {
            "body": torch.optim.Adam(self.net[0].parameters(), lr, eps=eps),
            "head": torch.optim.SGD(self.net[3].parameters(), lr, momentum=0.9),
        }

    def schedulers(self, optimizers, total_steps):
        body, head = optimizers
        warm_up = lr_scheduler.LinearLR(body, 0.25, total_iters=3)
        decay = lr_scheduler.CosineAnnealingLR(body, total_steps - 3)
        # No epoch after the first is good enough, so the rate is halved after every second one.
        plateau = lr_scheduler.ReduceLROnPlateau(head, factor=0.5, patience=1, threshold=0.99)
        return [
            per_step(lr_scheduler.SequentialLR(body, [warm_up, decay], [3])),
            per_epoch(plateau, "val/loss"),
        ]


class Schedulers(Case):
    """Stopped in epoch 5, with the plateau scheduler one cut and one bad epoch along."""

    estimator = Scheduled
    options: ClassVar = {"max_epochs": 6}
    resumes: ClassVar = {"same": {}, "more epochs": {"max_epochs": 8}, "another lr": {"lr": 0.02}}

    def write(self):
        self.train(AtStep(18))


class Measured(Pooling):
    def __init__(self, start):
        super().__init__(start)
        self.single = MeanAbsoluteError()
        with pytest.warns(UserWarning, match="save all targets"):
            ranking = SpearmanCorrCoef()  # Its state is lists, and the others' is sums.
        self.several = MetricCollection({"squared": MeanSquaredError(), "rank": ranking})

    def loss(self, x, y):
        output = self(x).detach()
        self.single.update(output, y)
        self.several.update(output[:, 0], y[:, 0])
        self.record(absolute=self.single, several=self.several)
        return super().loss(x, y)


class Metrics(Case):
    """Pooled and torchmetrics values, half gathered."""

    estimator = Measured


class Steep(Net):
    def loss(self, x, y):
        return 64 * super().loss(x, y)

    def optimizers(self, lr, eps):
        return torch.optim.SGD(self.parameters(), lr / 64, momentum=0.5)


class HalfPrecision(Case):
    """The first steps overflow and shrink the loss scale. A fresh scale would skip steps again."""

    estimator = Steep
    precision = "fp16"
    tolerance = 3e-3
    options: ClassVar = {"max_epochs": 4}

    def write(self):
        self.train(AtStep(10))


class Batches:
    """Four batches a pass, and no batch twice."""

    def __init__(self):
        self.served = self.in_pass = 0

    def __iter__(self):
        while self.in_pass < 4:
            self.served, self.in_pass = self.served + 1, self.in_pass + 1
            yield arrays(6, 18 * self.served)
        self.in_pass = 0

    def state_dict(self):
        return {"served": self.served, "in_pass": self.in_pass}

    def load_state_dict(self, state):
        self.served, self.in_pass = state["served"], state["in_pass"]


class Iterable(Case):
    """Ready-made batches that have a state of their own."""

    options: ClassVar = {"batch_size": None, "val_frac": None, "val_data": [arrays(6)]}

    def data(self):
        return Batches()


class Frozen(Net):
    def __init__(self, start):
        super().__init__(start)
        self.net[0].requires_grad_(False)


class Unfrozen(Case):
    """A hook unfroze the first layer before the stop, and does not run again."""

    estimator = Frozen

    def callbacks(self):
        return [AtStep(3, lambda trainer: trainer.estimator.requires_grad_(True))]


def distance_from_epoch_2(row):
    return abs(row["epoch"] - 2)


class StoppedEarly(Case):
    """It stopped after epoch 4, and went back to the weights of epoch 2."""

    options: ClassVar = {
        "monitor": Monitor("distance", compute=distance_from_epoch_2),
        "stop_after_epochs": 2,
        "restore_best": "on_stop",
        "max_epochs": 9,
        "ema_decay": 0.75,
    }
    resumes: ClassVar = {
        "same": {},
        "more patience": {"stop_after_epochs": 3},
        "more patience, last weights": {"stop_after_epochs": 3, "restore_best": "never"},
    }

    def write(self):
        self.train()


class TwoRanks(Case):
    """Each rank has its own random state and its own sums."""

    estimator = Pooling
    options: ClassVar = {"train_transform": jitter, "ema_decay": 0.75}
    resumes: ClassVar = {"on two": {"size": 2}, "on one": {"size": 1}, "on three": {"size": 3}}

    def write(self):
        launch(2, Case.write, self)

    def resume(self, size):
        if size == 1:
            return super().resume()
        first, *others = launch(size, Case.resume, self)
        assert all(other == first for other in others)
        return first


CASES = {
    "shuffled": Shuffled(),
    "partial": Partial(),
    "awaiting-evaluation": AwaitingEvaluation(),
    "partial-awaiting-evaluation": PartialAwaitingEvaluation(),
    "manual-save": ManualSave(),
    "schedulers": Schedulers(),
    "metrics": Metrics(),
    "fp16": HalfPrecision(),
    "iterable": Iterable(),
    "unfrozen": Unfrozen(),
    "stopped-early": StoppedEarly(),
    "two-ranks": TwoRanks(),
}


def fixture_of(name):
    return FIXTURES / f"format-1-{name}"


def resumed(name, how):
    """Resume a copy of the fixture in the working directory, and give its end."""
    ends = shutil.ignore_patterns("ends.json")
    shutil.copytree(fixture_of(name), f"chkpt/{NAME}", ignore=ends)
    return CASES[name].resume(**CASES[name].resumes[how])
