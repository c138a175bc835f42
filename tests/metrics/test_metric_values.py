"""Losses and metrics that are easy to get slightly wrong, against scikit-learn and arithmetic."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from omegaconf import OmegaConf
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

from trainlib import ArrayDataset, Pooled, Supervised

from kit.callbacks import hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.models import Classifier, One, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


class Total(nn.Module):
    """A metric that is not torchmetrics'."""

    def __init__(self):
        super().__init__()
        self.reset()

    def update(self, x):
        self.total += x.sum().item()

    def compute(self):
        return self.total

    def reset(self):
        self.total = 0.0


def test_a_metric_module_of_ones_own():
    class Sums(One):
        def __init__(self):
            super().__init__()
            self.total = Total()

        def loss(self, x):
            self.total.update(x)
            self.record(total=self.total)
            return super().loss(x)

    trainer = quiet(Sums(), chkpt_dir="chkpt")
    options = {"batch_size": 1, "max_epochs": 2, "chkpt_every_steps": 2}
    trainer.train(values(1, 2, 3), val_data=values(10, 20), **options)
    assert trainer.history[2]["train/total"] == 6 and trainer.history["val/total"] == [30] * 3


def test_metrics_see_full_precision_under_autocast():
    class Scores(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, 0]

    generator, model = torch.Generator().manual_seed(0), Scores(1, 1, bias=False)
    labels = (torch.rand(2000, generator=generator) < 0.2).long()
    logits = 6 * (torch.randn(2000, generator=generator) + 2 * labels) + 6
    nn.init.ones_(model.weight)
    metrics = {
        "ap": torchmetrics.AveragePrecision("binary"),
        "auc": lambda output, y: Pooled(roc_auc_score, y, output),
    }
    estimator = Supervised(model, lambda output, y: output.mean(), metrics=metrics)
    scores = quiet(estimator, precision="bf16").evaluate(ArrayDataset(logits[:, None], labels))
    in_fp32 = torchmetrics.functional.average_precision(logits, labels, "binary").item()
    assert scores["ap"] == pytest.approx(in_fp32, abs=0.01)
    assert scores["ap"] == pytest.approx(
        average_precision_score(labels, logits.sigmoid()), abs=0.01
    )
    assert scores["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=0.01)


@pytest.mark.parametrize("bad", [0, 2])
def test_a_skipped_batch_is_in_no_metric(bad):
    class Records(One):
        def __init__(self):
            super().__init__()
            self.error, self.total = torchmetrics.MeanAbsoluteError(), Total()

        def loss(self, x):
            self.error.update(x, torch.zeros_like(x))
            self.total.update(x)
            self.record(
                error=self.error, total=self.total, most=Pooled(torch.max, x), mean=x.mean()
            )
            return super().loss(x)

    numbers = [1, 2, 6]
    numbers.insert(bad, float("nan"))
    trainer = quiet(Records())
    trainer.train(values(*numbers), batch_size=1, max_epochs=1, on_nonfinite="skip", **IN_ORDER)
    row = trainer.history[1]
    assert [row[f"train/{name}"] for name in ("error", "total", "most", "mean")] == [3, 9, 6, 3]


CLASS_LOSSES = {
    "weight": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 30.0])),
    "ignore_index": nn.CrossEntropyLoss(ignore_index=1),
    "smoothed": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 30.0]), label_smoothing=0.1),
    "partial": partial(F.nll_loss, weight=torch.tensor([3.0, 1.0])),
}


def for_device(loss_fn):
    """A copy. The trainer moves a module, but cannot move what a function has bound."""
    if isinstance(loss_fn, partial):
        return partial(loss_fn, weight=loss_fn.keywords["weight"].to(current_device()))
    return copy.deepcopy(loss_fn)


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_a_loss_over_classes_does_not_depend_on_the_batch_size(name):
    def accuracy(output, y):
        return (output.argmax(1) == y).float().mean()

    (x, y), loss_fn, model = points(200), CLASS_LOSSES[name], Classifier().net
    wanted = {"loss": loss_fn(model(x), y).item(), "accuracy": accuracy(model(x), y).item()}
    trainer = quiet(Supervised(model, for_device(loss_fn), metrics={"accuracy": accuracy}))
    for size in (1, 8, 200):
        assert trainer.evaluate(ArrayDataset(x, y), batch_size=size) == pytest.approx(wanted)


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_and_neither_does_its_accumulated_gradient(name):
    (x, y), loss_fn, plain = points(24), CLASS_LOSSES[name], Classifier().net
    trainer = quiet(Supervised(Classifier().net, for_device(loss_fn), optimizer="SGD"))
    options = {"batch_size": 2, "accumulate": 12, "lr": 1, "max_grad_norm": None}
    trainer.train(ArrayDataset(x, y), max_epochs=1, **options, **IN_ORDER)
    (loss := loss_fn(plain(x), y)).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    assert_same_weights(trainer.estimator.model, plain)
    assert trainer.history[1]["train/loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize("loss_fn", [F.mse_loss, nn.L1Loss(), nn.BCEWithLogitsLoss()])
def test_a_column_of_outputs_is_paired_with_a_vector_of_labels(loss_fn):
    (x, y), model = points(), nn.Linear(4, 1)
    loss = quiet(Supervised(model, loss_fn)).evaluate(ArrayDataset(x, y.float()))["loss"]
    assert loss == pytest.approx(loss_fn(model.cpu()(x)[:, 0], y.float()).item())


class Inner(One):
    def loss(self, x):
        self.record(seen=self.progress.step)
        return super().loss(x)


@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_an_inner_estimator_has_the_runs_progress_and_records(names):
    class Outer(One):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name: Inner() for name in names})

        def loss(self, x):
            return sum(part.loss(x) for part in self.parts.values())

    trainer = quiet(Outer())
    trainer.train(values(1, 1, 1), val_data=values(1), batch_size=1, max_epochs=2)
    found = {name: value for name, value in trainer.history[2].items() if "seen" in name}
    assert sorted(found.values()) == [4] * len(names) + [6] * len(names)
    assert len(names) > 1 or found == {"train/seen": 4, "val/seen": 6}


def test_an_attribute_that_a_method_would_hide_is_refused():
    with pytest.raises(TypeError, match=r"Estimator\.metrics would hide it"):
        One().metrics = torchmetrics.MetricCollection([torchmetrics.MeanMetric()])


def test_another_trainers_method_names_are_translated():
    with pytest.raises(TypeError, match=r"configure_optimizers .* is optimizers"):
        quiet(variant(Classifier, configure_optimizers=lambda s: None))
    with pytest.raises(TypeError, match=r"on_train_batch_end .* is on_step_end"):
        quiet(One(), callbacks=[hooks(on_train_batch_end=lambda trainer: None)])


def test_a_recorded_vector_gives_a_column_for_each_element():
    def loss(self, x):
        self.record(m=torch.stack([x.mean(), 2 * x.mean()]))
        return self(x).mean()

    trainer = quiet(variant(One, loss=loss))
    trainer.train(values(1, 2, 6), batch_size=2, max_epochs=1, val_frac=0)
    assert (trainer.history[1]["train/m_0"], trainer.history[1]["train/m_1"]) == (3, 6)


def test_options_as_people_have_them():
    trainer = quiet(Classifier(), chkpt_dir="chkpt")
    trainer.train(labelled(), val_frac=None, max_epochs=1, monitor=OmegaConf.create(["train/loss"]))
    assert trainer.facts["sizes"] == {"train": 50} and trainer.facts["monitors"] == ["train/loss"]
    assert trainer.checkpoint_path(np.int64(1)) == trainer.checkpoint_path(1) is not None
