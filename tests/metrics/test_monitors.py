"""Which way a monitor points, and what follows it."""

import json
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassHammingDistance

from trainlib import ArrayDataset, Monitor, NonFiniteError, Supervised, per_epoch

from kit.data import labelled, points
from kit.models import Classifier, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")

SCORES = [0.1, 0.3, 0.9, 0.2, 0.5, 0.4]  # From epoch 0 on.


def scripted(name, **methods):
    def metrics(self):
        return {name: SCORES[self.progress.epoch]}

    return variant(Classifier, metrics=metrics, **methods)


HIGHER = """
    accuracy acc top5 acc1 Top1Acc f1 F1Score macro_f1 AUROC roc_auc mAP map_50 mIoU dice r2
    recall@10 rougeL bleu4 psnr exact_match average_precision MulticlassAccuracy
"""


LOWER = """
    loss mape smape MAPE dice_loss loss_dice top5_error 1-accuracy accuracy_gap perplexity wer fid
    mae kl brier_score depth_map_l1 neg_log_likelihood CrossEntropy
"""
UNKNOWN = """
    score return mapping f neg_mse negative_recall loss_improvement acc_std error_detection_f1
    depth_map_smoothness entropy
"""


def scored(names, monitors):
    def metrics(self):
        return dict.fromkeys(names, SCORES[self.progress.epoch])

    trainer = quiet(variant(Classifier, metrics=metrics))
    trainer.train(labelled(), monitor=monitors, max_epochs=1)
    return trainer


@pytest.mark.parametrize(("names", "mode"), [(HIGHER, "max"), (LOWER, "min")])
def test_the_usual_scores_need_no_mode(names, mode, caplog):
    monitors = [f"val/{name}" for name in names.split()]
    trainer = scored(set(names.split()) - {"loss"}, monitors)
    assert trainer.facts["monitor_modes"] == dict.fromkeys(monitors, mode) and not caplog.records


@pytest.mark.parametrize("name", UNKNOWN.split())
def test_any_other_is_refused_before_training(name):
    with pytest.raises(ValueError, match="give its mode") as caught:
        scored([name], f"val/{name}")
    assert "0 steps had finished" in caught.value.__notes__[0]


@pytest.mark.parametrize("monitor", ["train/odd", "val/odd", Monitor("x", compute=len)])
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_an_unknown_direction_is_refused_before_a_step_wherever_it_shows(monitor, epochs_before):
    def loss(self, x, y):
        self.record(odd=1.0)
        return Classifier.loss(self, x, y)

    trainer = quiet(variant(Classifier, loss=loss))
    if epochs_before:
        trainer.train(labelled(), max_epochs=1)
    with pytest.raises(ValueError, match="give its mode"):
        trainer.train(labelled(), monitor=monitor)
    assert trainer.step == epochs_before


def test_a_monitor_that_has_never_been_finite_is_an_error():
    x, y = points(10)
    x[3, 0] = np.nan
    trainer = quiet(Classifier())
    with pytest.raises(NonFiniteError, match=r"'val/loss' is nan in epoch 1, and has never been"):
        trainer.train(labelled(), val_data=[{"x": x + 1, "y": y}], max_epochs=40)


@pytest.mark.parametrize("limits", [{"max_epochs": 3}, {"stop_after_epochs": 3}])
def test_a_score_may_be_undefined_at_first_but_not_to_the_end(limits):
    def trained(first):
        def metrics(self):
            return {"corr": 1.0 if self.progress.epoch >= first else np.nan}

        trainer = quiet(variant(Classifier, metrics=metrics))
        trainer.train(labelled(), monitor="val/corr", **limits)
        return trainer

    assert trained(3).best_epoch == 3
    with pytest.raises(NonFiniteError, match="in epoch 3, and has never been finite"):
        trained(4)


@pytest.mark.parametrize(
    ("monitor", "best"),
    [
        ("val/accuracy", 2),
        (Monitor("val/accuracy", "min"), 3),
        (UserList(["val/accuracy"]), 2),  # As from a configuration library.
        ([{"name": "val/accuracy", "mode": "min"}], 3),
    ],
)
def test_the_best_epoch_follows_the_direction(monitor, best):
    trainer = quiet(scripted("accuracy"))
    trainer.train(labelled(), monitor=monitor, max_epochs=5)
    assert trainer.best_epoch == best


@pytest.mark.parametrize(
    ("column", "pick"),
    [("right", max), ("acc", min), ("all_a", max), ("all_a_b", min), ("each_1", max)],
)
def test_a_metric_object_outweighs_its_name_also_after_a_resume(column, pick, caplog):
    def train(max_epochs):
        torch.manual_seed(0)
        right, wrong = MulticlassAccuracy(2), MulticlassHammingDistance(2)
        metrics = {"right": right, "acc": wrong, "each": MulticlassAccuracy(2, average=None)}
        metrics["all"] = MetricCollection({"a": right.clone(), "a_b": wrong.clone()})
        estimator = Supervised(nn.Linear(4, 2), F.cross_entropy, metrics=metrics)
        trainer = quiet(estimator, chkpt_dir="chkpt")
        options = {"lr": 0.1, "val_frac": 0.5, "session_name": "s", "resume_latest": True}
        data = ArrayDataset(*points(200))
        trainer.train(data, monitor=f"val/{column}", max_epochs=max_epochs, **options)
        return trainer

    train(2)
    trainer = train(5)
    scores = trainer.history[f"val/{column}"][1:]
    assert max(scores) > min(scores)
    assert trainer.best_epoch == 1 + list(scores).index(pick(scores))
    recorded = json.loads(Path("chkpt/s/session.json").read_text())["monitor_modes"]
    assert recorded == trainer.facts["monitor_modes"] == {f"val/{column}": pick.__name__}
    assert "anew" not in caplog.text


def with_plateau(mode, monitor=None, name="accuracy"):
    def schedulers(self, optimizers):
        return [per_epoch(ReduceLROnPlateau(optimizers[0], mode, 0.5, patience=0), monitor)]

    return quiet(scripted(name, schedulers=schedulers))


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("monitor", "column"),
    [("val/accuracy", None), (Monitor("val/accuracy", "max"), None), ("val/loss", "val/accuracy")],
)
def test_a_plateau_scheduler_goes_the_way_of_its_column(mode, monitor, column, caplog):
    trainer = with_plateau(mode, column)
    trainer.train(labelled(), lr=1, monitor=monitor, max_epochs=3)
    trainer.train(labelled(), monitor=monitor, max_epochs=5)
    assert list(trainer.history["train/lr"][1:]) == [1, 1, 1, 0.5, 0.25] and not caplog.records


@pytest.mark.parametrize("monitor", ["val/loss", Monitor("val/accuracy", "min")])
def test_a_plateau_scheduler_that_contradicts_its_monitor_is_refused(monitor):
    with pytest.raises(ValueError, match="has mode='min'; match them"):
        with_plateau("max").train(labelled(), monitor=monitor)


def test_val_frac_none_holds_nothing_out():
    trainer = quiet(Classifier())
    trainer.train(labelled(50), val_frac=None, max_epochs=1)
    assert trainer.facts["sizes"] == {"train": 50}


def test_an_epoch_may_be_a_numpy_integer():
    trainer = quiet(Classifier(), chkpt_dir="chkpt")
    trainer.train(labelled(), max_epochs=2)
    assert trainer.checkpoint_path(np.int64(1)) == trainer.checkpoint_path(1) is not None
    trainer.load_model(np.int64(1))
    saved = torch.load(Path(trainer.checkpoint_path(1), "weights.pt"))
    torch.testing.assert_close(trainer.estimator.state_dict(), saved, check_device=False)
