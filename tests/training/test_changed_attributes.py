"""What training changes on the user's objects comes back in a resume, and nothing else does."""

import collections
import csv
import dataclasses
import enum
import itertools
import logging
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.optim import SGD, lr_scheduler

from trainlib import Callback, SessionError, per_step

from kit.callbacks import AtStep, hooks
from kit.resumable_runs import Plain, make, outcome, resume, train, unbroken

pytestmark = pytest.mark.usefixtures("device")


@dataclasses.dataclass(slots=True)
class Ramp:
    rate: float
    value: float = 1.0

    def advance(self):
        self.value *= self.rate
        return self.value


class Stage(enum.Enum):
    WARM = 1.0
    COLD = 0.5


Row = collections.namedtuple("Row", "step scale")


def scaled(setup, scale, epoch_step=lambda self: None):
    """A model whose loss is multiplied by `scale(self)` in training."""

    class Model(Plain):
        def __init__(self):
            super().__init__()
            setup(self)

        def loss(self, x, y):
            return super().loss(x, y) * (scale(self) if self.training else 1)

        def optimizers(self, lr):
            return SGD(self.parameters(), lr)

    return type("Model", (Model,), {"epoch_step": epoch_step})


def having(build):
    return lambda self: setattr(self, "it", build())


def replace(build):
    return lambda self: setattr(self, "it", build(self.it))


def switch(self):
    self.it = self.options[1]


CASES = {
    "number": scaled(having(lambda: 1.0), lambda s: s.it, replace(lambda it: it / 2)),
    "new attribute": scaled(id, lambda s: getattr(s, "it", 1), having(lambda: np.float32(0.5))),
    "enum": scaled(having(lambda: Stage.WARM), lambda s: s.it.value, having(lambda: Stage.COLD)),
    "submodule's": scaled(id, lambda s: 1, lambda s: setattr(s.net[1], "p", s.net[1].p / 2)),
    "helper": scaled(having(lambda: {"a": [Ramp(0.9)]}), lambda s: s.it["a"][0].advance()),
    "new helper": scaled(
        having(lambda: None), lambda s: s.it.advance() if s.it else 1, having(lambda: Ramp(0.9))
    ),
    "tensor": scaled(having(lambda: torch.ones(())), lambda s: s.it.data.mul_(0.9).item()),
    "buffer": scaled(
        lambda s: s.register_buffer("it", torch.ones(()), persistent=False),
        lambda s: s.it.mul_(0.9).item(),
    ),
    "array": scaled(having(lambda: np.ones(2)), lambda s: np.multiply(s.it, 0.9, s.it)[0]),
    "rows": scaled(
        having(lambda: collections.defaultdict(lambda: collections.deque(maxlen=3))),
        lambda s: s.it[0].append(Row(s.progress.step, 1)) or 1 / (1 + s.it[0][0].step),
    ),
    "torch": scaled(having(torch.Generator), lambda s: torch.rand((), generator=s.it).item()),
    "numpy": scaled(having(lambda: np.random.default_rng(0)), lambda s: s.it.random()),
    "legacy": scaled(having(lambda: np.random.RandomState(0)), lambda s: s.it.rand()),
    "python": scaled(having(lambda: random.Random(0)), lambda s: s.it.random()),
    "scaler": scaled(
        having(StandardScaler), lambda s: 1 / (1 + s.it.partial_fit([[s.progress.step]]).mean_[0])
    ),
    "choice": scaled(
        lambda s: vars(s).update(options=[lambda: 1, lambda: 0.5], it=None),
        lambda s: s.it() if s.it else 1,
        switch,
    ),
}


def assert_resumes(model, callbacks=list, stop=6, **options):
    train(make(*callbacks(), AtStep(stop), model=model), **options)
    resumed = resume(*callbacks(), model=model, **options)
    assert outcome(resumed) == outcome(unbroken(*callbacks(), model=model, **options))
    return resumed


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_the_unbroken_one(case, caplog):
    assert_resumes(CASES[case])
    assert not caplog.records


@pytest.mark.parametrize("case", ["number", "helper", "choice"])
def test_a_change_outlasts_further_calls_and_resumes(case):
    model = CASES[case]
    train(train(make(AtStep(5), AtStep(6), model=model)))
    resume(AtStep(7), model=model)
    assert outcome(resume(model=model)) == outcome(unbroken(model=model))


def test_what_the_script_sets_is_not_saved():
    def model(rate):
        return scaled(having(lambda: Ramp(rate)), lambda s: s.it.advance())

    trainer = train(make(model=model(0.5)), max_epochs=1, session_name="run")
    trainer.estimator.net[1].p = 0.7
    trainer.save_model()
    del trainer
    estimator = resume(model=model(1.0), max_epochs=2, session_name="run").estimator
    assert (estimator.it, estimator.net[1].p) == (Ramp(1.0, 0.5**8), 0.2)


class Teacher(Callback):
    """Has no `state_dict`, and makes its copy of the model when training starts."""

    def __init__(self, rows):
        self.rows, self.teacher, self.lock = rows, None, threading.Lock()
        self.started, self.errors = None, []

    def on_train_start(self, trainer):
        self.trainer, self.logger = trainer, logging.getLogger("mine")
        self.started = self.started or time.monotonic()
        self.file = open("rows.csv", "a")  # noqa: SIM115
        self.writer, self.optimizer = csv.writer(self.file), trainer.optimizers[0]
        self.teacher = self.teacher or nn.Linear(3, 1).to(trainer.device)

    @torch.no_grad()
    def on_step_end(self, trainer, values):
        self.rows.append({"step": trainer.step, "loss": values["loss"].item()})
        self.errors.append(object())
        self.teacher.weight.lerp_(trainer.estimator.net[2].weight, 0.1)
        trainer.estimator.net[2].weight.lerp_(self.teacher.weight, 0.1)

    def on_train_end(self, trainer, error):
        self.file.close()


def test_a_callback_gets_its_rows_and_its_model_back_but_not_its_clock():
    made = []

    def callbacks():
        made.append(Teacher([]))
        return made[-1:]

    assert_resumes(Plain, callbacks)
    first, resumed, whole = made
    assert resumed.rows == whole.rows and resumed.started != first.started


class Cached(Plain):
    def forward(self, x):
        self.attention = x.new_ones(300, 300) * self.net[0].bias.sum()
        self.posterior = torch.distributions.Normal(x, 1, validate_args=False)
        return self.net(x)

    def loss(self, x, y):
        return super().loss(x, y) + self.attention.mean()


class Recurrent(Plain):
    hidden = torch.zeros(300, 300)

    def forward(self, x):
        self.hidden = self.hidden.detach().to(x.device) / 2 + self.net[0].bias.sum()
        return self.net(x) + self.hidden.mean()


@pytest.mark.parametrize("model", [Cached, Recurrent])
@pytest.mark.parametrize("stop", [4, 6])
def test_a_recurrent_state_is_saved_and_a_cache_is_not(model, stop):
    assert_resumes(model, stop=stop)
    largest = max(each.stat().st_size for each in Path("chkpt").rglob("state.pt"))
    assert (largest > 300 * 300 * 4) == (model is Recurrent)


UNSAVABLE = {
    "gelu": scaled(having(lambda: F.relu), lambda s: s.it(torch.ones(())), having(lambda: F.gelu)),
    "a count": scaled(having(lambda: itertools.count(1)), lambda s: 1 / next(s.it)),
    "a cycle": scaled(having(lambda: itertools.cycle([1, 2, 3])), lambda s: next(s.it)),
    "a Tanh": scaled(having(nn.ReLU), lambda s: s.it(torch.ones(())), having(nn.Tanh)),
}


@pytest.mark.parametrize("kind", UNSAVABLE)
def test_what_cannot_be_saved_refuses_only_a_resume(kind, caplog):
    model = UNSAVABLE[kind]
    first = train(make(AtStep(6), model=model, root=None))
    assert train(first).step == 12 and not caplog.records
    train(make(AtStep(6), model=model), session_name="run")
    with pytest.raises(SessionError, match=rf"changed Model\.it to {kind}, .*Set it again"):
        resume(model=model, session_name="run")


def test_a_callback_can_set_again_what_could_not_be_saved():
    model = UNSAVABLE["gelu"]
    train(make(AtStep(6), model=model))
    again = hooks(on_train_start=lambda trainer: setattr(trainer.estimator, "it", F.gelu))
    assert outcome(resume(again, model=model)) == outcome(unbroken(model=model))


class Helped(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, helper, draw):
        self.helper, self.draw = helper, draw
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.draw(self.helper) for rate in self.base_lrs]


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: Helped(optimizer, Ramp(0.9), Ramp.advance),
        lambda optimizer: Helped(optimizer, np.random.default_rng(0), lambda rng: rng.random()),
        lambda optimizer: Helped(optimizer, itertools.cycle([1, 0.5, 0.1, 0.2]), next),
    ],
)
def test_a_schedulers_helper_goes_on(build, caplog):
    model = type(
        "Model", (Plain,), {"schedulers": lambda s, optimizers: [per_step(build(*optimizers))]}
    )
    whole = assert_resumes(model)
    again = train(train(make(AtStep(6), model=model, root=None)))
    assert outcome(again) == outcome(whole) and not caplog.records


def test_an_optimizers_own_count_goes_on():
    class Counting(SGD):
        count = 0

        def step(self):
            self.count += 1
            if self.count % 4:
                super().step()

    assert_resumes(
        type("Model", (Plain,), {"optimizers": lambda s: Counting(s.parameters())}), lr=None
    )


class Worst:
    """The largest error of a pass, as a share of the largest ever."""

    def __init__(self):
        self.errors, self.ever = [], 0.0

    def update(self, output, y):
        self.errors.append((output - y).abs().sum().item())
        self.ever = max(self.ever, self.errors[-1])

    def compute(self):
        return sum(self.errors) / self.ever

    def reset(self):
        self.errors = []


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("kind", [Worst, torchmetrics.MeanSquaredError])
def test_a_metric_object_that_is_no_submodule_goes_on(kind, stop, caplog):
    class Model(Plain):
        def __init__(self):
            super().__init__()
            self.kept = {"error": kind()}

        def loss(self, x, y):
            output = self(x)
            self.kept["error"].update(output.detach().cpu(), y.cpu())
            self.record(error=self.kept["error"])
            return F.mse_loss(output, y)

    assert_resumes(Model, stop=stop)
    assert not caplog.records
