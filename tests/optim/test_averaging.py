"""The EMA of any module that can be trained, and work that must leave no mark on a module."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainlib import Trainer

from kit.callbacks import AtStep, hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.models import Classifier, One
from kit.resumable_runs import make, outcome, resume, train
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")

OPTIONS = {"batch_size": 10, "max_epochs": 3, "lr": 0.05, "max_grad_norm": None}


def test_a_bfloat16_weight_is_averaged_in_float32():
    class Jumps(One):
        def optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

        def loss(self, x):
            return (self.w - 5).square() / 2

    model = Jumps().bfloat16()
    model.w.data.fill_(4)
    trainer = quiet(model, chkpt_dir="chkpt")
    trainer.train(values(*[1] * 300), batch_size=1, max_epochs=1, val_frac=0, ema_decay=0.999)
    saved = torch.load(f"{trainer.checkpoint_path(1)}/ema.pt")["w"]
    assert saved.item() == pytest.approx(5 - 0.999**300, abs=1e-4)
    assert trainer.ema.w.item() == pytest.approx(4.259, abs=2**-6) and model.w.item() == 5


class Caches(Classifier):
    cache = None

    def train(self, mode=True):
        if mode:
            self.cache = None
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return self.net(x)
        if self.cache is None:
            self.cache = self.net[0].weight.clone()
        return self.net[1:](F.linear(x, self.cache, self.net[0].bias))


class WeightNormed(Classifier):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(self.net[0])


class KeepsActivation(Classifier):
    def forward(self, x):
        self.hidden = self.net[0](x)
        return self.net[1:](self.hidden)


class GrowsBuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x.mean().view(1)])
        return self.net(x + self.seen.sum() / 10)


class ReturnsNone(Classifier):
    def train(self, mode=True):
        super().train(mode)


class Lazy(Classifier):
    def __init__(self):
        super().__init__()
        self.net[0] = nn.LazyLinear(8)
        self.net.insert(1, nn.LazyBatchNorm1d())


class Frozen(Classifier):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


@pytest.mark.parametrize(
    "kind", [Caches, WeightNormed, KeepsActivation, GrowsBuffer, ReturnsNone, Lazy, Frozen]
)
def test_the_average_scores_as_a_fresh_model_with_its_weights(kind):
    trainer = quiet(kind(), chkpt_dir="chkpt", seed=0)
    trainer.train(labelled(), val_data=labelled(20), ema_decay=0.8, **OPTIONS)
    fresh, weights = kind(), torch.load(f"{trainer.checkpoint_path(3)}/ema.pt")
    if kind is GrowsBuffer:
        fresh.seen = weights["seen"]
    fresh.load_state_dict(weights)
    fresh.eval()
    loss = pytest.approx(fresh.loss(*points(20)).item())
    assert trainer.history["val_ema/loss"][-1] == loss != trainer.history["val/loss"][-1]
    assert trainer.evaluate(labelled(20), ema=True)["loss"] == loss
    assert trainer.ema.loss(*(each.to(trainer.device) for each in points(20))).item() == loss
    without = quiet(kind(), seed=0).train(labelled(), val_data=labelled(20), **OPTIONS)
    assert_same_weights(trainer.estimator, without, 0)


def test_the_average_shares_frozen_weights():
    trainer = quiet(Frozen())
    model = trainer.train(labelled(), ema_decay=0.8, **OPTIONS)
    assert trainer.ema.net[0].weight.data_ptr() == model.net[0].weight.data_ptr()
    assert trainer.ema.net[2].weight.data_ptr() != model.net[2].weight.data_ptr()


class FirstBatch(Classifier):
    """Takes its centre and a bias from the first batch that it sees, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
            self.net[0].bias.data.copy_(x.std())
        return self.net(x - self.centre)


class Carries(Classifier):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)
        self.register_buffer("state", torch.zeros(1, 4))

    def forward(self, x):
        hidden = self.cell(x, self.state.expand(len(x), -1))
        self.state = hidden.detach().mean(0, keepdim=True)
        return self.net(hidden)

    def metrics(self, x):
        return {"mean": self(x).mean()}


@pytest.mark.parametrize("kind", [FirstBatch, Carries])
def test_epoch_0_train_eval_and_the_trace_leave_no_mark(kind):
    model, (x, y) = kind(), points()
    plain = copy.deepcopy(model)
    given = {"val_data": labelled(7)} if kind is FirstBatch else {}
    trainer = Trainer(model, current_device(), None, "tblog", verbose=False)
    trainer.train(labelled(), **OPTIONS, **{**IN_ORDER, **given})
    assert "val/loss" in trainer.history[0] or "train_eval/mean" in trainer.history[0]
    optimizer = torch.optim.Adam(plain.parameters(), 0.05)
    for rows in 3 * torch.arange(50).split(10):
        optimizer.zero_grad()
        plain.loss(x[rows], y[rows]).backward()
        optimizer.step()
    assert_same_weights(model, plain, 1e-5)


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_lazy_layers_resume_from_epoch_0_as_if_unbroken(ema_decay):
    def trained(*callbacks):
        settings = {"seed": 0, "verbose": False, "callbacks": callbacks}
        trainer = Trainer(Lazy(), current_device(), "chkpt", None, **settings)
        trainer.train(labelled(), **OPTIONS, ema_decay=ema_decay, resume_latest=True)
        return trainer

    assert trained(hooks(on_epoch_end=lambda trainer, row: trainer.stop())).step == 0
    resumed, unbroken = trained(), quiet(Lazy(), seed=0)
    unbroken.train(labelled(), **OPTIONS, ema_decay=ema_decay)
    assert_same_weights(resumed.estimator, unbroken.estimator, 0)
    if ema_decay:
        assert_same_weights(resumed.ema, unbroken.ema, 0)


def warm_up(step):
    return min(0.9, (1 + step) / (10 + step))


def test_the_ema_follows_a_decay_that_is_a_function_of_the_step():
    trainer, average = quiet(One()), 0
    trainer.train(values(1, 1, 1), batch_size=1, max_epochs=2, ema_decay=warm_up, **IN_ORDER)
    for step in range(6):
        average += (1 - warm_up(step)) * (-0.1 * (step + 1) - average)
    assert trainer.ema.w.item() == pytest.approx(average)


def test_a_warm_up_goes_on_after_a_resume_and_a_bad_decay_is_refused():
    train(make(AtStep(5)), ema_decay=warm_up)
    assert outcome(resume(ema_decay=warm_up)) == outcome(train(make(root=None), ema_decay=warm_up))
    with pytest.raises(ValueError, match=r"ema_decay\(2\)"):
        train(make(), ema_decay=lambda step: step / 2)
