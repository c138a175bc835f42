"""Predict who sees a doctor ten times a year (6% do), with k-fold and an Optuna search."""

import argparse
from collections.abc import Mapping
from typing import Any

import optuna
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import randhie
from torch import Tensor, nn

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Callback,
    Estimator,
    EstimatorKwargs,
    Metrics,
    Pooled,
    Trainer,
)

EPOCHS = 4


class Batch(EstimatorKwargs):
    inputs: Tensor
    labels: Tensor


class Net(Estimator[Batch]):
    def __init__(self, train_inputs: Tensor, width: int, dropout: float) -> None:
        super().__init__()
        # The scaling is part of the model, so it is saved and exported with it.
        self.mean, self.std = nn.Buffer(train_inputs.mean(0)), nn.Buffer(train_inputs.std(0))
        self.net = nn.Sequential(
            nn.Linear(len(self.mean), width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 1)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.net((inputs - self.mean) / self.std)
        return logits.squeeze(1)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(inputs), labels.float())

    def metrics(self, inputs: Tensor, labels: Tensor) -> Metrics:
        logits = self(inputs)
        return {
            "auc": Pooled(roc_auc_score, labels, logits),
            "ap": Pooled(average_precision_score, labels, logits),
        }


class Prune(Callback):
    """Give up a trial that trails the others. One object counts the epochs of all its folds."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.reports = trial, 0

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if trainer.epoch > 0:
            self.reports += 1
            self.trial.report(row["val/auc"], self.reports)
            if self.trial.should_prune():
                raise optuna.TrialPruned


def fit(
    train: BatchedDataset[Batch],
    val: BatchedDataset[Batch] | None,
    params: Mapping[str, Any],
    *callbacks: Callback,
) -> Trainer[Batch, Batch]:
    net = Net(train.batch(range(len(train)))["inputs"], params["width"], params["dropout"])
    trainer: Trainer[Batch, Batch] = Trainer(
        net, chkpt_dir=None, tblog_dir=None, callbacks=callbacks, verbose=False
    )
    trainer.train(
        train.balance("labels"),
        val_data=val,
        val_frac=0,
        lr=params["lr"],
        max_epochs=EPOCHS,
        eval_train="none",
    )
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    frame = randhie.load_pandas().data
    frame["frequent"] = frame.pop("mdvis") >= 10
    features = [name for name in frame.columns if name != "frequent"]
    # A person has a row for each year, and no id. Equal rows stay on one side of every split.
    frame["person"] = frame.groupby(features).ngroup()
    dataset = ArrayDataset.from_frame(frame, inputs=features, labels="frequent", person="person")
    known, test = dataset.split([0.75, 0.25], stratify="labels", groups="person")
    folds = known.kfold(2 if args.quick else 5, stratify="labels", groups="person")

    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("lr", 1e-4, 3e-2, log=True)
        trial.suggest_int("width", 8, 128, log=True)
        trial.suggest_float("dropout", 0, 0.5)
        prune = Prune(trial)
        scores = [fit(*fold, trial.params, prune).history["val/auc"][-1] for fold in folds]
        return sum(scores) / len(scores)

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(
            n_startup_trials=2 if args.quick else 5, n_warmup_steps=EPOCHS
        ),
    )
    study.optimize(objective, n_trials=5 if args.quick else 20)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"Pruned {pruned} of {len(study.trials)} trials. The best: {study.best_params}")

    scores = fit(known, None, study.best_params).evaluate(test)
    print(f"Network on the test set: AUC {scores['auc']:.3f}, average precision {scores['ap']:.3f}")

    baseline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    baseline.fit(frame[features].iloc[known.indices], frame["frequent"].iloc[known.indices])
    truth = frame["frequent"].iloc[test.indices]
    logits = baseline.decision_function(frame[features].iloc[test.indices])
    auc, ap = roc_auc_score(truth, logits), average_precision_score(truth, logits)
    print(f"Logistic regression: AUC {auc:.3f}, average precision {ap:.3f}")
