"""Random models and callbacks: a replayed run, broken or not, has the bits of an eager one.

For a long search, set TRAINLIB_TRIALS to the number of cases.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import drawn_parts
import pytest
import torch
import torch.nn.functional as F
from drawn_parts import OPTIMIZERS, SCHEDULERS, WIDTH, linear
from torch import nn
from torch.nn.utils import prune

from trainlib import ArrayDataset, Estimator, Trainer, per_epoch, per_step
from trainlib.step import captured

from kit.callbacks import Crash, hooks
from kit.compare import untimed
from kit.data import points
from kit.replays import capture_at_once

EPOCHS, ITEMS = 3, 100
TRIALS = int(os.environ.get("TRAINLIB_TRIALS", 30))
GAIN = 1.0


class Amplified(nn.Module):
    """Reads a global, an attribute, a list and a tensor."""

    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.shift = 1.0, [1.0], torch.zeros(WIDTH)

    def forward(self, x):
        return x * GAIN * self.gain * self.gains[-1] + self.shift


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * (1 + self.calls // 15)


class Embedded(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0] > 0).long())


CAPTURABLE = {
    **{name: drawn_parts.LAYERS[name] for name in ("tied", "used twice", "transposed", "lazy")},
    **{name: drawn_parts.LAYERS[name] for name in ("weight norm", "batch norm", "frozen")},
    "dropout": partial(nn.Dropout, 0.2),
    "layer norm": partial(nn.LayerNorm, WIDTH),
    "embedding": partial(Embedded, 2, WIDTH),
    "PReLU": nn.PReLU,
    "RReLU": nn.RReLU,
    "SiLU in place": lambda: nn.Sequential(linear(), nn.SiLU(inplace=True)),
}
LAYERS = {
    **drawn_parts.LAYERS,
    **CAPTURABLE,
    "counting": Counting,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
}


def set_gain(model, optimizers):
    global GAIN
    GAIN = 1.5


def move_weight(model, optimizers):
    model.first.weight.data = model.first.weight.data * 0.9


def turn_weight(model, optimizers):
    model.first.weight.data = model.first.weight.data.t().contiguous().t()


def new_moments(model, optimizers):
    for state in optimizers[0].state.values():
        state.update({k: v.clone() for k, v in state.items() if isinstance(v, torch.Tensor)})


# Those that a checkpoint cannot hold are made only in runs that are not resumed from one.
SAVED_CHANGES = {
    "attribute": lambda model, _: setattr(model.amplified, "gain", model.amplified.gain * 0.8),
    "list": lambda model, _: model.amplified.gains.append(1.2),
    "values": lambda model, _: model.amplified.shift.add_(0.1),
    "mode": lambda model, _: model.layers.eval(),
    "freeze": lambda model, _: model.first.requires_grad_(False),
    "unfreeze": lambda model, _: model.requires_grad_(True),
    "storage": move_weight,
    "moments": new_moments,
    "rate": lambda _, optimizers: optimizers[-1].param_groups[0].update(lr=0.005),
    "forget": lambda _, optimizers: optimizers[-1].state.clear(),
}
CHANGES = {
    **SAVED_CHANGES,
    "global": set_gain,
    "strides": turn_weight,
    "tensor": lambda model, _: setattr(model.amplified, "shift", model.amplified.shift + 0.1),
    "module": lambda model, _: model.layers.append(nn.Softsign()),
    "forward hook": lambda model, _: model.first.register_forward_hook(lambda m, i, out: out / 2),
    "gradient hook": lambda model, _: model.last.bias.register_hook(lambda grad: -grad),
    "optimizer hook": lambda model, optimizers: optimizers[0].register_step_post_hook(
        lambda *_: model.last.bias.data.mul_(0.9)
    ),
    "pruning": lambda model, _: prune.l1_unstructured(model.last, "weight", 0.3),
}


@dataclass
class Case:
    layers: list
    optimizers: list
    scheduler: str
    changer: str  # What makes the changes.
    changes: dict  # By step or epoch.
    options: dict
    has_nan: bool
    crash_epoch: int | None

    @staticmethod
    def draw(seed):
        rng = random.Random(seed)
        changer = rng.choice(["on_step_end", "on_epoch_end", "on_gradients", "batch map"])
        crash_epoch = rng.choice([None, None, 2])
        moments = [1, 2] if changer == "on_epoch_end" else range(5, 34)
        names = list(SAVED_CHANGES if crash_epoch else CHANGES)
        return Case(
            rng.sample(list(rng.choice([CAPTURABLE, CAPTURABLE, LAYERS])), rng.randint(1, 3)),
            rng.choices(
                ["Adam", "SGD, nesterov", rng.choice(list(OPTIMIZERS))], k=rng.randint(1, 2)
            ),
            rng.choice(["none", rng.choice(list(SCHEDULERS))]),
            changer,
            {rng.choice(moments): rng.choice(names) for _ in range(3)},
            {"max_grad_norm": rng.choice([None, 0.2]), "ema_decay": rng.choice([None, 0.7])},
            rng.random() < 0.25,
            crash_epoch,
        )


class Model(Estimator):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.amplified, self.last = linear(), Amplified(), nn.Linear(WIDTH, 2)
        self.layers = nn.Sequential(*(LAYERS[name]() for name in case.layers), nn.Tanh())
        self.kinds, self.schedule = case.optimizers, case.scheduler

    def forward(self, x):
        return self.last(self.layers(self.amplified(self.first(x))))

    def loss(self, x, y, weight):
        output = self(x)
        self.record(size=output.square().mean())
        return (F.cross_entropy(output, y, reduction="none") * weight).mean()

    def optimizers(self, lr):
        parts = [[*self.first.parameters(), *self.layers.parameters()], [*self.last.parameters()]]
        if len(self.kinds) == 1:
            parts = [[{"params": each} for each in parts]]
        return [OPTIMIZERS[name](own, lr=lr) for name, own in zip(self.kinds, parts, strict=True)]

    def schedulers(self, optimizers):
        make, is_per_step = SCHEDULERS[self.schedule]
        return [(per_step if is_per_step else per_epoch)(make(optimizers[0]))] if make else []


def run(case, compile):
    global GAIN
    GAIN, crashes = 1.0, [case.crash_epoch]

    def change(trainer, _=None):
        moment = trainer.epoch if case.changer == "on_epoch_end" else trainer.step
        if moment in case.changes and (moment, trainer) not in made:
            made.add((moment, trainer))
            CHANGES[case.changes[moment]](trainer.estimator, trainer.optimizers)

    def crash(trainer, row):
        if row["epoch"] in crashes:
            crashes.clear()
            raise Crash

    def batch_map(batch, trainer):
        if trainer.estimator.training and trainer.step:
            change(trainer)
        return batch

    x, y = points(ITEMS + 10)
    weight = torch.ones(len(x)).index_fill(0, torch.tensor(11), torch.nan if case.has_nan else 1)
    train, val = ArrayDataset({"x": x, "y": y, "weight": weight}).split([0.9, 0.1], shuffle=False)
    options = {"val_data": val, "lr": 0.02, "max_epochs": EPOCHS, "batch_size": 8, **case.options}
    options |= {"on_nonfinite": "skip", "stop_after_epochs": None}
    is_mapped, made = case.changer == "batch map", set()
    for _ in range(2):
        callbacks = [hooks(on_evaluate=crash), hooks(**{} if is_mapped else {case.changer: change})]
        settings = {"seed": 0, "verbose": False, "callbacks": callbacks, "compile": compile}
        directory = f"chkpt-{compile}" if case.crash_epoch else None
        trainer = Trainer(Model(case), "cpu", directory, None, **settings)
        with suppress(Crash):
            trainer.train(
                train, batch_map if is_mapped else None, **options, resume_latest=bool(directory)
            )
            break
    ema = trainer.ema.state_dict() if case.options["ema_decay"] else {}
    return (trainer.estimator.state_dict(), ema), repr(untimed(trainer.history))


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")  # After a first step that is skipped.
@pytest.mark.parametrize("seed", range(TRIALS))
def test_a_drawn_case(seed, monkeypatch):
    print(case := Case.draw(seed))
    replays = capture_at_once(monkeypatch)
    monkeypatch.setattr(captured, "STEPS_THAT_PAY", 0)  # Each change is followed by a new capture.
    eager, auto = run(case, False), run(case, "auto")
    torch.testing.assert_close(auto[0], eager[0], atol=0, rtol=0, equal_nan=True)
    assert auto[1] == eager[1]
    assert replays or not set(case.layers) <= CAPTURABLE.keys()
