"""Half-precision weights, settings that would be ignored, and what optimizers and layers expect."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adagrad, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint

from trainlib import ArrayDataset, Supervised, Trainer, per_epoch, per_step

from kit.callbacks import AtStep, hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.models import Classifier, One, ScheduleFreeSGD, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")

ONES = {"batch_size": 1, "val_frac": 0, "max_epochs": 1}


def at_one(dtype=torch.bfloat16, **settings):
    model = variant(One, optimizers=lambda self, lr: Adam(self.parameters(), lr, **settings))
    model.w.data.fill_(1)
    return model.to(dtype)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_of_half_precision_weights_add_up(dtype, fused):
    model = quiet(at_one(dtype, fused=fused)).train(values(*[1] * 100), **ONES)
    assert model.w.dtype == dtype and model.w.item() == torch.tensor(0.9, dtype=dtype).item()


def test_bf16_true_steps_the_weights_as_they_are():
    assert quiet(at_one(), precision="bf16-true").train(values(*[1] * 100), **ONES).w.item() == 1


def test_master_weights_follow_the_script_and_a_change_of_precision():
    def trainer(**settings):
        return quiet(at_one(), chkpt_dir="chkpt", **settings)

    first, data = trainer(), values(*[1] * 100)
    first.train(data, **ONES, ema_decay=0.5, session_name="run")
    assert first.ema.w.item() == pytest.approx(0.9, abs=2**-7)
    first.estimator.w.data.fill_(0.5)
    assert first.train(data, **ONES | {"max_epochs": 2}).w.item() == pytest.approx(0.4, abs=2**-9)
    first.load_model(1)
    assert first.train(data, **ONES | {"max_epochs": 3}).w.item() == pytest.approx(0.8, abs=2**-8)
    del first
    model = trainer(precision="bf16-true").train(
        data, **ONES | {"max_epochs": 4}, session_name="run", resume_latest=True
    )
    assert model.w.item() == pytest.approx(0.8, abs=2**-8)


@pytest.mark.parametrize("kind", [Adam, Adagrad, ScheduleFreeSGD])
def test_master_weights_resume_and_match_a_plain_loop(kind):
    def build():
        def loss(self, x, y):
            return F.cross_entropy(self(x.bfloat16()).float(), y)

        model = variant(Classifier, loss=loss, optimizers=lambda s: kind(s.parameters(), 0.01))
        return model.bfloat16()

    for stop in (3, None):
        stopper = AtStep(stop)
        trainer = Trainer(build(), current_device(), "chkpt", None, callbacks=[stopper])
        trainer.train(labelled(), batch_size=10, max_epochs=1, resume_latest=True, **IN_ORDER)
    plain, (x, y) = build(), points()
    masters = copy.deepcopy(plain).float()
    optimizer = masters.optimizers()
    getattr(optimizer, "train", int)()
    for rows in torch.arange(50).split(10):
        gradients = torch.autograd.grad(plain.loss(x[rows], y[rows]), plain.parameters())
        for master, gradient in zip(masters.parameters(), gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        plain.load_state_dict(masters.state_dict())
    getattr(optimizer, "eval", int)()
    plain.load_state_dict(masters.state_dict())
    assert_same_weights(trainer.estimator, plain, 0 if current_device() == "cpu" else 2**-7)


def test_an_optimizers_own_zero_grad_is_called():
    class Leaky(SGD):
        def zero_grad(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad = None if parameter.grad is None else parameter.grad / 2

    model = variant(One, optimizers=lambda self: Leaky(self.parameters(), 1))
    assert quiet(model).train(values(1, 1, 1), **ONES).w.item() == -(1 + 1.5 + 1.75)


def kept_for_schedulers(self, lr):
    self.peak = lr
    return SGD(self.parameters(), 1)


@pytest.mark.parametrize(
    "optimizers", [lambda self, lr: SGD(self.parameters(), math.sqrt(lr)), kept_for_schedulers]
)
def test_any_use_of_lr_counts(optimizers, caplog):
    trainer = quiet(variant(One, optimizers=optimizers))
    trainer.train(values(1), lr=0.04, **ONES)
    assert trainer.facts["options"]["lr"] == 0.04 and not caplog.records


@pytest.mark.parametrize(
    ("optimizer", "option"), [(lambda p: SGD(p, 0.1), {"lr": 0.5}), ("SGD", {"eps": 1e-4})]
)
def test_a_setting_that_the_optimizer_is_not_given_is_refused(optimizer, option):
    trainer = quiet(Supervised(nn.Linear(4, 2), F.cross_entropy, optimizer=optimizer))
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* would have no effect"):
        trainer.train(ArrayDataset(*points()), **option)
    assert trainer.step == 0


def stepped(self, optimizers):
    return [per_epoch(lr_scheduler.StepLR(optimizers[0], 1))]


@pytest.mark.parametrize(
    ("methods", "options", "epochs"),
    [
        ({}, {"max_epochs": 9}, 6),
        ({}, {"max_steps": 9, "monitor": "val/loss"}, 9),
        ({"schedulers": stepped}, {"max_epochs": 9}, 9),
        ({"schedulers": stepped}, {"max_steps": 9, "stop_after_epochs": 2}, 3),
    ],
)
def test_a_planned_run_has_no_default_patience(methods, options, epochs, caplog):
    trainer = quiet(variant(One, **methods))
    trainer.train(values(1), val_data=values(-1), **options)
    assert trainer.epoch == epochs and not caplog.records


def test_a_scheduler_whose_step_needs_the_epoch_is_refused_at_once():
    class ByEpoch(lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch, metric=None):
            pass

    trainer = quiet(variant(One, schedulers=lambda s, optimizers: [per_step(ByEpoch(*optimizers))]))
    with pytest.raises(TypeError, match=r"ByEpoch\.step is called with no arguments.*'epoch'"):
        trainer.train(values(1), **ONES)
    assert trainer.estimator.w.item() == 0


LIGHTNING = {
    "training_step": lambda self, batch, index: self.loss(**batch),
    "validation_step": lambda self, batch, index: self.log("loss", self.loss(**batch)),
    "configure_optimizers": lambda self: SGD(self.parameters(), 0.1),
}


def shrink(self, *_):
    self.w.data *= 0.5


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (Classifier, {"configure_optimizers": lambda self: None}, "is optimizers"),
        (Classifier, LIGHTNING, "is optimizers"),
        (One, {"on_train_batch_end": shrink}, "is Callback.on_step_end"),
        (One, {"on_train_epoch_start": shrink}, "hooks are epoch_step"),
        (One, {**LIGHTNING, "on_train_batch_end": shrink}, "is Callback.on_step_end"),
    ],
)
def test_another_trainers_method_alone_is_refused(base, methods, message):
    with pytest.raises(TypeError, match=f"would never be called; .*{message}"):
        quiet(variant(base, **methods))


@pytest.mark.parametrize("name", ["on_train_batch_end", "on_epoch_ends", "on_epoch_start"])
def test_a_callbacks_unknown_hook_is_refused(name):
    with pytest.raises(TypeError, match=f"Hooks.{name} would never be called"):
        quiet(One(), callbacks=[hooks(**{name: lambda trainer: None})])


def test_a_model_that_also_serves_lightning_runs(caplog):
    logs = {"on_train_epoch_end": lambda self: self.log("w", self.w)}
    model = variant(One, **LIGHTNING, **logs, on_train_batch_end=shrink)
    callback = hooks(on_step_end=lambda t, _: t.estimator.on_train_batch_end(), on_click=lambda: 0)
    assert quiet(model, callbacks=[callback]).train(values(1), **ONES).w.item() == pytest.approx(
        -0.05
    )
    assert not caplog.records


class Block(nn.Module):
    """Checkpoints itself in `forward`."""

    gradient_checkpointing = True

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
        self.dropout = 0.5

    def forward(self, x):
        x = F.dropout(x, self.dropout, self.training)
        if self.gradient_checkpointing and self.training:
            return checkpoint(self.inner, x, use_reentrant=False)
        return self.inner(x)


class Layer(nn.Linear):
    """Checkpoints itself in `__call__`. transformers has done both."""

    gradient_checkpointing = True

    def __call__(self, x):
        if self.gradient_checkpointing and self.training:
            return checkpoint(super().__call__, x, use_reentrant=False)
        return super().__call__(x)

    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training).tanh()


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("build", [Block, lambda: Layer(4, 4)])
def test_frozen_layers_are_checkpointed_and_have_no_dropout(build):
    frozen, calls = build().requires_grad_(False).eval(), []
    model = nn.Sequential(nn.Linear(4, 4), frozen)
    plain, (x, y) = copy.deepcopy(model), points()
    F.cross_entropy(plain(x), y).backward()
    SGD(plain.parameters(), 0.5).step()
    getattr(frozen, "inner", frozen).register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = quiet(Supervised(model, F.cross_entropy, optimizer="SGD"))
    seen = []
    frozen.register_full_backward_pre_hook(lambda *_: seen.append(len(calls)))
    trainer.train(ArrayDataset(x, y), lr=0.5, max_epochs=1, **IN_ORDER)
    assert len(calls) == seen[-1] + 1  # The backward pass has run it again.
    assert_same_weights(model, plain)
    assert not frozen.training and not frozen._forward_hooks


def test_the_ema_averages_floating_point_buffers():
    class Model(One):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1, affine=False)
            self.register_buffer("mask", torch.tensor([-math.inf, 0]))

        def loss(self, x):
            self.norm(x[:, None])
            self.mask[1] = x.mean()
            return super().loss(x)

    trainer = quiet(Model())
    trainer.train(values(4, 4, 8, 8), batch_size=2, max_epochs=1, ema_decay=0.5, **IN_ORDER)
    assert trainer.ema.norm.running_mean.item() == 5 and trainer.ema.mask.tolist() == [-math.inf, 5]
    assert trainer.ema.norm.num_batches_tracked == 2
