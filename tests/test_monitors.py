"""Which way a monitor points, and what follows it."""

import dataclasses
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
from toys import Classifier, current_device, labelled, points, quiet, variant

from trainlib import ArrayDataset, Monitor, Supervised, Trainer, per_epoch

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


@pytest.mark.parametrize("name", HIGHER.split())
def test_the_usual_scores_are_maximised(name):
    assert Monitor(f"val/{name}").mode == "max"
    assert Monitor(f"val/{name}", "min").mode == "min"


ERRORS = """
    loss mape smape MAPE dice_loss top5_error neg_auc 1-accuracy accuracy_gap perplexity wer fid
    accumulated mapping f brier_score
"""


@pytest.mark.parametrize("name", ERRORS.split())
def test_all_else_is_minimised(name):
    assert Monitor(f"val/{name}").mode == Monitor(f"accuracy/{name}").mode == "min"


def test_an_inferred_mode_compares_as_text_and_follows_the_name():
    assert Monitor("val/f1") == Monitor("val/f1", "max")
    assert dataclasses.replace(Monitor("val/f1"), name="val/loss").mode == "min"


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
        trainer = Trainer(estimator, current_device(), tblog_dir=None, verbose=False)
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
def test_a_plateau_scheduler_goes_the_way_of_its_monitor(mode, caplog):
    trainer = with_plateau(mode)
    trainer.train(labelled(), lr=1, monitor="val/accuracy", max_epochs=3)
    trainer.train(labelled(), monitor="val/accuracy", max_epochs=5)
    assert list(trainer.history["train/lr"][1:]) == [1, 1, 1, 0.5, 0.25]
    assert ("runs with mode='max'" in caplog.text) == (mode == "min")


def test_a_plateau_scheduler_that_cannot_be_right_is_refused_or_doubted(caplog):
    with pytest.raises(ValueError, match="has mode='max'; match them"):
        with_plateau("min").train(labelled(), monitor=Monitor("val/accuracy", "max"))
    with pytest.raises(ValueError, match="has mode='min'; match them"):
        with_plateau("max", name="odd").train(labelled(), monitor="val/odd")
    with_plateau("min", "val/accuracy").train(labelled(), max_epochs=1)
    assert "waits for 'val/accuracy' to fall" in caplog.text


def test_val_frac_none_holds_nothing_out():
    trainer = quiet(Classifier())
    trainer.train(labelled(50), val_frac=None, max_epochs=1)
    assert trainer.facts["sizes"] == {"train": 50}


def test_an_epoch_may_be_a_numpy_integer():
    trainer = Trainer(Classifier(), current_device(), tblog_dir=None, verbose=False)
    trainer.train(labelled(), max_epochs=2)
    assert trainer.checkpoint_path(np.int64(1)) == trainer.checkpoint_path(1) is not None
    trainer.load_model(np.int64(1))
    saved = torch.load(Path(trainer.checkpoint_path(1), "weights.pt"))
    torch.testing.assert_close(trainer.estimator.state_dict(), saved, check_device=False)
