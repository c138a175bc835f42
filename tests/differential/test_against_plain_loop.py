"""Random models and options: a run is the plain torch loop, and a broken run is the unbroken one.

For a long search, set TRAINLIB_TRIALS to the number of cases.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from drawn_parts import AFTER_STEP, LAYERS, OPTIMIZERS, SCHEDULERS, WIDTH, linear
from torch import nn
from torch.nn.parameter import is_lazy

from trainlib import ArrayDataset, Estimator, Trainer, per_epoch, per_step

from kit.callbacks import Crash, hooks
from kit.compare import untimed
from kit.data import points
from kit.devices import current_device

pytestmark = pytest.mark.usefixtures("device")

EPOCHS, ITEMS, LR = 4, 30, 0.02
CLOSE = {"atol": 1e-6, "rtol": 1e-6, "check_device": False}


@dataclass
class Case:
    layers: list
    optimizers: list
    scheduler: str
    hooks: list
    batch_size: int
    accumulate: int
    max_grad_norm: float | None
    ema_decay: float | None
    has_nan: bool
    has_tensorboard: bool
    breaks: dict  # By step, how the run is broken off there.

    @staticmethod
    def draw(seed):
        rng = random.Random(seed)
        return Case(
            rng.sample(list(LAYERS), rng.randint(1, 3)),
            rng.choices(list(OPTIMIZERS), k=rng.randint(1, 2)),
            rng.choice(list(SCHEDULERS)),
            rng.sample(list(AFTER_STEP), rng.randint(0, 2)),
            rng.choice([6, 8, 9]),
            rng.choice([1, 1, 2]),
            rng.choice([None, 0.2]),
            rng.choice([None, 0.7]),
            rng.random() < 0.25,
            rng.random() < 0.2,
            {rng.randint(1, 8): rng.choice(["stop", "stop and resume", "crash"]) for _ in "ab"},
        )

    def data(self):
        x, y = points(ITEMS + 10)
        x, weight = x.double(), torch.ones(len(x))
        weight[11] = torch.nan if self.has_nan else 1
        return ArrayDataset({"x": x, "y": y, "weight": weight}).split([0.75, 0.25], shuffle=False)


class Model(Estimator):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.first, self.last = case, linear(), nn.Linear(WIDTH, 2)
        parts = [part for name in case.layers for part in (nn.Tanh(), LAYERS[name]())]
        self.layers = nn.Sequential(*parts, nn.Tanh())
        self.double()

    def forward(self, x):
        return self.last(self.layers(self.first(x)))

    def loss(self, x, y, weight):
        return (F.cross_entropy(self(x), y, reduction="none") * weight).mean()

    def metrics(self, x):
        return {"size": self(x).square().mean()}

    def optimizers(self, lr):
        body = [*self.first.parameters(), *self.layers.parameters()]
        groups = [{"params": body}, {"params": list(self.last.parameters()), "lr": 2 * lr}]
        kinds = [OPTIMIZERS[name] for name in self.case.optimizers]
        if len(kinds) == 1:
            return [kinds[0](groups, lr=lr)]
        return [kind([group], lr=lr) for kind, group in zip(kinds, groups, strict=True)]

    def schedulers(self, optimizers):
        make, is_per_step = SCHEDULERS[self.case.scheduler]
        return [(per_step if is_per_step else per_epoch)(make(optimizers[0]))] if make else []


class PlainLoop:
    """What a careful user would write. Only the order of the batches is trainlib's."""

    def __init__(self, case):
        self.case, self.model, self.steps = case, Model(case), 0
        self.optimizers = self.model.optimizers(LR)
        make, self.is_per_step = SCHEDULERS[case.scheduler]
        self.scheduler = make and make(self.optimizers[0])
        self.averages, self.val_losses = {}, []
        train, val = case.data()
        loader, _ = Trainer.get_dataloaders(train, case.batch_size, 0, seed=0)
        for _ in range(EPOCHS):
            self.switch_optimizers("train")
            batches = iter(loader)
            while microbatches := list(islice(batches, case.accumulate)):
                self.step(microbatches)
            self.switch_optimizers("eval")
            self.validate(val.batch(range(len(val))))

    def switch_optimizers(self, mode):
        for optimizer in self.optimizers:
            getattr(optimizer, mode, lambda: None)()

    def step(self, microbatches):
        model, case = self.model, self.case
        for p in model.parameters():
            if p.requires_grad and not is_lazy(p):
                self.averages.setdefault(p, p.detach().clone())
        buffers = {name: b.clone() for name, b in model.named_buffers() if not is_lazy(b)}
        model.zero_grad()
        items, total = sum(len(batch["x"]) for batch in microbatches), 0
        for batch in microbatches:
            (loss := model.loss(**batch) * len(batch["x"]) / items).backward()
            total += loss.detach()
        if total.isfinite():
            self.update()
        else:
            for module in model.modules():  # In case this step has built it.
                getattr(module, "reset_running_stats", lambda: None)()
            for name, value in buffers.items():
                model.get_buffer(name).copy_(value)
        for p, average in self.averages.items():
            average.lerp_(p.detach(), 1 - (case.ema_decay or 0))
        self.steps += 1
        for name in case.hooks:
            AFTER_STEP[name](model, self.optimizers, self.steps)

    def update(self):
        for optimizer in self.optimizers:
            own = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
            if not own:
                continue
            if self.case.max_grad_norm:
                nn.utils.clip_grad_norm_(own, self.case.max_grad_norm)
            optimizer.step()
            if self.is_per_step and optimizer is self.optimizers[0]:
                self.scheduler.step()

    @torch.no_grad()
    def validate(self, batch):
        modes = {module: module.training for module in self.model.modules()}
        self.val_losses.append(self.model.eval().loss(**batch).item())
        for module, training in modes.items():
            module.training = training
        if self.scheduler and not self.is_per_step:
            self.scheduler.step(*self.val_losses[-1:] * (self.case.scheduler == "plateau"))


def run(case, breaks):
    """A finished trainer, whose run was broken off at the steps in `breaks`."""
    breaks, taken = dict(breaks), []

    def on_step_end(trainer, values):
        for name in case.hooks:
            AFTER_STEP[name](trainer.estimator, trainer.optimizers, trainer.step)
        if how := breaks.pop(trainer.step, None):
            taken.append(how)
            trainer.stop()
            if how == "crash":
                raise Crash

    train, val = case.data()
    directories = "chkpt" if breaks else None, "tblog" if breaks and case.has_tensorboard else None
    options = {"val_data": val, "lr": LR, "max_epochs": EPOCHS, "stop_after_epochs": None}
    options |= {name: getattr(case, name) for name in OPTIONS} | {"on_nonfinite": "skip"}
    if breaks:
        options["chkpt_every_steps"] = 3
    trainer = None
    while trainer is None or taken:
        is_new = trainer is None or taken.pop() != "stop"
        if is_new:
            settings = {"seed": 0, "verbose": False, "callbacks": [hooks(on_step_end=on_step_end)]}
            trainer = Trainer(Model(case), current_device(), *directories, **settings)
        with suppress(Crash):
            trainer.train(train, **options, resume_latest=is_new and bool(directories[0]))
    return trainer


OPTIONS = ("batch_size", "accumulate", "max_grad_norm", "ema_decay")


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")  # After a first step that is skipped.
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAINLIB_TRIALS", 40))))
def test_a_drawn_case(seed, device):
    if device == "pretend" and seed % 4:
        pytest.skip("the pretend device is slow, and takes every fourth case")
    print(case := Case.draw(seed))
    plain, unbroken, broken = PlainLoop(case), run(case, {}), run(case, case.breaks)
    weights = unbroken.estimator.state_dict()
    torch.testing.assert_close(weights, plain.model.state_dict(), **CLOSE)
    torch.testing.assert_close(broken.estimator.state_dict(), weights, atol=0, rtol=0)
    assert untimed(broken.history) == untimed(unbroken.history)
    assert unbroken.history["val/loss"][1:] == pytest.approx(plain.val_losses, abs=1e-6)
    if case.ema_decay:
        torch.testing.assert_close(
            broken.ema.state_dict(), unbroken.ema.state_dict(), atol=0, rtol=0
        )
        for name, parameter in plain.model.named_parameters():
            if "lazy" not in "".join(case.layers) or not name.startswith("layers"):
                wanted = plain.averages.get(parameter, parameter)
                torch.testing.assert_close(unbroken.ema.get_parameter(name), wanted, **CLOSE)
