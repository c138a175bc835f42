"""`find_lr` takes the steps that a plain loop would, and its suggestion trains well."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from trainlib import ArrayDataset, Supervised

from kit.data import labelled, points, values
from kit.models import Classifier, Two, variant
from kit.trainers import quiet


def sgd(self, lr):
    return torch.optim.SGD(self.parameters(), lr)


def by_hand(estimator, optimizer, rates_by_step):
    losses = []
    for rates in rates_by_step:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        optimizer.zero_grad()
        (loss := estimator.loss(*points())).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


SHORT = {"min_lr": 1e-3, "max_lr": 1, "steps": 20, "val_frac": 0}
RATES = np.geomspace(1e-3, 1, 20)


@pytest.mark.usefixtures("device")
def test_the_losses_are_those_of_a_plain_loop_with_no_scheduler():
    def schedulers(self, optimizers):
        return [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.1)]

    estimator = variant(Classifier, optimizers=sgd, schedulers=schedulers)
    found, plain = quiet(estimator).find_lr(labelled(), **SHORT), Classifier()
    assert found.rates == pytest.approx(RATES)
    assert found.losses == pytest.approx(by_hand(plain, sgd(plain, 1), RATES[:, None]), abs=1e-5)


@pytest.mark.parametrize("kind", ["a tenth", "fixed", "all fixed"])
def test_groups_keep_their_relation_to_lr(kind):
    def optimizers(self, lr):
        first, second = {"a tenth": (lr, lr / 10), "fixed": (lr, 0.3), "all fixed": (5, 0.5)}[kind]
        groups = [self.net[0].parameters(), self.net[2].parameters()]
        return torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "lr": second}], first)

    found = quiet(variant(Classifier, optimizers=optimizers)).find_lr(labelled(), **SHORT)
    rates = [(rate, 0.3 if kind == "fixed" else rate / 10) for rate in RATES]
    plain = Classifier()
    assert found.losses == pytest.approx(by_hand(plain, optimizers(plain, 1), rates), abs=1e-5)


def test_every_optimizer_follows():
    found = quiet(Two()).find_lr(values(1), lambda _: {}, **SHORT)
    g, d = 2 - RATES[0] * 3, 3 - RATES[0] * 6
    assert found.losses[:2] == pytest.approx([6 + 9, g * d + d**2])


def digits_model(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return quiet(Supervised(net, F.cross_entropy), seed=seed)


def test_an_epoch_at_the_suggestion_is_within_a_point_of_the_best_of_a_grid():
    x, y = load_digits(return_X_y=True)
    data, seeds = ArrayDataset(x / 16, y), range(5)
    options = {"batch_size": 32, "val_frac": 0, "max_epochs": 1, "eval_train": "none"}

    def accuracy(seed, lr):
        trainer = digits_model(seed)
        trainer.train(data, lr=lr, **options)
        return (trainer.predict(data).argmax(1).numpy() == y).mean()

    suggested = [digits_model(seed).find_lr(data, **options).suggestion for seed in seeds]
    grid = [np.mean([accuracy(seed, lr) for seed in seeds]) for lr in (1e-3, 3e-3, 0.01, 0.03, 0.1)]
    assert np.mean(list(map(accuracy, seeds, suggested))) > max(grid) - 0.01


def test_it_ends_when_the_loss_diverges_and_prints_and_draws():
    x, _ = points(400)
    estimator = Supervised(nn.Linear(4, 1), F.mse_loss, optimizer=torch.optim.SGD)
    found = quiet(estimator).find_lr(ArrayDataset(x, x.sum(1, keepdim=True)), max_lr=1e4)
    assert len(found.rates) == len(found.losses) < 90
    assert 0.02 < found.suggestion < 1 < found.rates[-1]  # The curvature is 2, so 1 is the limit.
    assert str(found).endswith(f"Suggestion: lr={found.suggestion:g}")
    axes = found.plot("lr.png").axes[0]
    assert axes.get_xscale() == "log"
    assert list(axes.lines[0].get_ydata()) == found.losses
    assert Path("lr.png").read_bytes().startswith(b"\x89PNG")


def test_noise_gives_no_suggestion():
    noisy = variant(Classifier, loss=lambda self, x, y: 0 * self(x).mean() + 5 + torch.randn(()))
    found = quiet(noisy).find_lr(labelled())
    assert found.suggestion is None
    assert "no suggestion" in str(found)


@pytest.mark.parametrize("bad", [{"min_lr": 0}, {"min_lr": 20}, {"steps": 3}, {"max_lr": "1"}])
def test_bad_limits(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        quiet(Classifier()).find_lr(labelled(), **bad)
