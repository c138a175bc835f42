"""Scores and summed losses on two ranks, each of which has a class of its own."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from trainlib import ArrayDataset, Supervised

from kit.data import IN_ORDER, points, values
from kit.models import Classifier, One, variant
from kit.ranks import launch
from kit.trainers import quiet


def by_class():
    x, y = points(200)
    kept = torch.cat([(y == 0).nonzero()[:40, 0], (y == 1).nonzero()[:40, 0]])
    return x[kept], y[kept]


def recall(output, y):
    return ((output.argmax(1) == 1) & (y == 1)).sum() / y.sum().clamp(min=1)


def accuracy(output, y):
    return (output.argmax(1) == y).float().mean()


def refusal(action):
    with pytest.raises(Exception) as caught:  # One rank may only hear of the other's error.
        action()
    return str(caught.value)


def score_and_train(settings):
    x, y = by_class()
    loss_fn, metrics = (
        nn.CrossEntropyLoss(reduction="sum"),
        {"recall": recall, "accuracy": accuracy},
    )
    trainer = quiet(
        Supervised(Classifier().net, loss_fn, metrics=metrics, optimizer="SGD"), **settings
    )
    before = trainer.evaluate(ArrayDataset(x, y), batch_size=16)
    options = {"batch_size": 20, "accumulate": 4, "lr": 0.01, "max_grad_norm": None}
    trainer.train(ArrayDataset(x, y), max_epochs=1, **options, **IN_ORDER)
    after = trainer.evaluate(ArrayDataset(x, y))["loss"]

    def scored_by(metric):
        estimator = variant(Classifier, metrics=lambda self, x, y: {"it": metric(self(x), y)})
        return quiet(estimator, **settings).evaluate(ArrayDataset({"x": x, "y": y}), batch_size=80)

    return before, after, scored_by(accuracy)["it"], refusal(lambda: scored_by(recall))


@pytest.mark.parametrize("settings", [{}, {"strategy": "fsdp"}])
def test_scores_and_sums_are_those_of_one_process(settings):
    (x, y), plain = by_class(), Classifier().net
    (loss := F.cross_entropy(plain(x), y, reduction="sum")).backward()
    wanted = {
        "loss": loss.item() / 80,
        "recall": recall(plain(x), y).item(),
        "accuracy": accuracy(plain(x), y).item(),
    }
    torch.optim.SGD(plain.parameters(), 0.01).step()
    for before, after, as_number, message in launch(2, score_and_train, settings):
        assert before == pytest.approx(wanted) and as_number == pytest.approx(wanted["accuracy"])
        assert after == pytest.approx(F.cross_entropy(plain(x), y).item())
        assert "not a mean over items" in message


class Count:
    def __init__(self, reduces):
        self.reduces, self.count = reduces, 0

    def compute(self):
        count = torch.tensor(self.count)
        if self.reduces:
            dist.all_reduce(count)
        return count

    def reset(self):
        self.count = 0


def count_items():
    def counted(reduces, items):
        def metrics(self, x):
            count.count += len(x)
            return {"count": count}

        count = Count(reduces)
        return quiet(variant(One, metrics=metrics)).evaluate(values(*range(items)))["count"]

    return (
        counted(True, 41),
        refusal(lambda: counted(False, 41)),
        refusal(lambda: counted(False, 40)),
    )


def test_a_metric_object_of_ones_own_must_join_the_ranks_itself():
    for count, *messages in launch(2, count_items):
        assert count == 41 and all("each process has its own 'count'" in each for each in messages)
