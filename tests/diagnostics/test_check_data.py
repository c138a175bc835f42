"""`check` names faults that `train` leaves alone, and `find_lr` copes with small batches."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from trainlib import ArrayDataset, Estimator, Supervised

from kit.data import labelled, points
from kit.models import Classifier, variant
from kit.trainers import quiet


def jitter(draw):
    return lambda item: {**item, "x": item["x"] + draw()}


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_inside_a_transform(make):
    own = make(0)
    transform = jitter(own.random)
    report = quiet(Classifier()).check(labelled(200), train_transform=transform)
    assert any("a generator of its own" in each for each in report.problems)


def test_the_global_generators_are_no_problem():
    report = quiet(Classifier()).check(labelled(200), train_transform=jitter(random.random))
    assert report.problems == [] and "Not checked" not in str(report)


def test_duplicates_across_the_split():
    x, y = points(200)
    train, val = ArrayDataset({"x": x[:150], "y": y[:150]}), {"x": x[143:], "y": y[143:]}
    val = ArrayDataset({name: each.clone() for name, each in val.items()})
    (problem,) = quiet(Classifier()).check(train, val_data=val).problems
    assert problem.startswith("7 of 57 validation items (at 0, 1, 2, 3 and 3 more) are duplicates")


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": SubsetRandomSampler(range(150))}])
def test_loaders_are_searched_for_duplicates_and_generators_too(order):
    x, y = points(200)
    trainer, own = quiet(Supervised(nn.Linear(4, 2), F.cross_entropy)), np.random.default_rng(0)
    train = TensorDataset(x[:150], y[:150])
    val = DataLoader(TensorDataset(x[143:].clone(), y[143:].clone()), 16)
    loader = DataLoader(train, 16, generator=torch.Generator(), **order)
    (problem,) = trainer.check(loader, val_data=val).problems
    assert problem.startswith("7 of 57 validation items")

    def collate(items):
        inputs, labels = torch.utils.data.default_collate(items)
        return inputs + own.random(), labels

    (problem,) = trainer.check(DataLoader(train, 16, collate_fn=collate, **order)).problems
    assert "a generator of its own" in problem


def constant(x, y, **options):
    data = ArrayDataset(x, y)
    data = DataLoader(data, 16) if options.pop("as_loader", False) else data
    return quiet(Supervised(nn.Linear(4, 2), F.cross_entropy)).check(data, **options).problems


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"as_loader": True}])
def test_inputs_that_are_constant(options):
    x, y = points(200)
    for inputs in (x.abs() // 255, x[:1].repeat(200, 1)):
        (problem,) = constant(inputs, y, **options)
        assert problem.startswith("The input of forward ('inputs') is constant")


def test_a_bias_column_and_a_rare_event_are_no_problem():
    x, y = points(400)
    assert constant(torch.cat([x[:, :3], torch.ones(400, 1)], 1), y) == []
    assert constant(x * (torch.arange(400) % 100 == 7)[:, None], y, batch_size=2) == []


def test_a_constant_mask_beside_other_inputs_is_only_noted():
    def loss(self, x, y, mask):
        return F.cross_entropy(self(x, mask), y)

    x, y = points(200)
    masked = variant(Classifier, forward=lambda self, x, mask: self.net(x * mask), loss=loss)
    report = quiet(masked).check(ArrayDataset({"x": x, "y": y, "mask": torch.ones(200, 4)}))
    assert report.problems == [] and "Constant over 180 training items: 'mask'" in str(report)


def test_coarse_values_and_the_dataset_itself_are_no_duplicates():
    x, y = points(400)
    assert quiet(Classifier()).check(ArrayDataset({"x": x.sign(), "y": y})).problems == []
    assert quiet(Classifier()).check(data := labelled(), val_data=data).problems == []


class Tagger(Estimator):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 9)

    def forward(self, tokens):
        return self.table(tokens)

    def loss(self, tokens):
        return F.cross_entropy(self(tokens).flatten(0, 1), tokens.flatten(), ignore_index=0)


def test_a_mean_over_tokens_needs_batch_weight():
    tokens = torch.randint(1, 9, (200, 12)) * (torch.arange(12) < torch.randint(6, 13, (200, 1)))
    data = ArrayDataset({"tokens": tokens})
    (problem,) = quiet(Tagger()).check(data).problems
    assert "tokens" in problem and "batch_weight" in problem
    weighed = variant(Tagger, batch_weight=lambda self, tokens: (tokens > 0).sum())
    assert quiet(weighed).check(data).problems == []


@pytest.mark.parametrize("seed", range(3))
def test_find_lr_on_small_batches(seed):
    x, y = (
        torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in load_diabetes(return_X_y=True)
    )
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
    trainer, data = quiet(Supervised(net, F.mse_loss)), ArrayDataset(x, y[:, None])
    lr = trainer.find_lr(data, batch_size=8).suggestion
    trainer.train(data, batch_size=8, lr=lr, max_epochs=2)
    assert trainer.evaluate(data)["loss"] < 0.6  # Least squares has 0.48, and the mean 1.
