"""Predict who will see a doctor this year, from a table with categories and gaps, and ship it."""

import argparse
from importlib.resources import files
from typing import Any

import pandas as pd
import torch.nn.functional as F
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from torch import nn

import trainlib
from trainlib import ArrayDataset, Study, Supervised, SupervisedBatch, TableEncoder

CATEGORIES = ["plan", "site"]
NAMES = {
    "xage": "age",
    "female": "female",
    "income": "income",
    "num": "family_size",
    "educdec": "schooling",
    "ghindx": "general_health",  # A quarter of these are missing.
    "mhi": "mental_health",
    "disea": "diseases",
    "physlm": "limitations",
}
INPUTS = [*CATEGORIES, *NAMES.values()]


def load() -> pd.DataFrame:
    """A row for each person and year of RAND's Health Insurance Experiment."""
    with (files("statsmodels.datasets.randhie") / "src" / "randhie.csv").open("rb") as file:
        table = pd.read_csv(file).rename(columns={**NAMES, "zper": "person"})
    visits = (table["mdvis"] > 0).map({False: "no", True: "yes"})
    return table[["person", "year", *INPUTS]].assign(sees_doctor=visits)


def build(train_data: Any, width: int) -> Supervised:
    encoder = TableEncoder(train_data)  # Each member fits it to its own training part.
    layers = [
        nn.Linear(encoder.out_features, width),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(width, 2),
    ]
    return Supervised(nn.Sequential(encoder, *layers), F.cross_entropy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    quick = parser.parse_args().quick

    table = load()
    table[table["year"] == 5].drop(columns="sees_doctor").to_csv("next_year.csv", index=False)
    known = table[table["year"] < (3 if quick else 5)]
    data = ArrayDataset.from_frame(
        known, inputs=INPUTS, labels="sees_doctor", categorical=CATEGORIES, missing="keep"
    )

    # A family's rows are alike, so they stay together in the folds and in validation. The table
    # has no id for a family, but its members have the same site and income in every year.
    families = known.groupby(["site", "income"]).ngroup().to_numpy()
    folds = list(GroupKFold(2 if quick else 5).split(known, groups=families))
    grid = {"width": [32] if quick else [32, 128], "lr": [0.003] if quick else [0.0003, 0.003]}
    study: Study[Any, SupervisedBatch] = Study(build, grid=grid, name="visits", tblog_dir=None)
    study.train(
        data,
        folds=folds,
        dataset_split_kwargs={"groups": families},
        batch_size=256,
        max_epochs=4 if quick else 50,
        stop_after_epochs=5,
    )
    print(study.summary(), study.best, sep="\n")

    trees = HistGradientBoostingClassifier(categorical_features=CATEGORIES, random_state=0)
    truth = known["sees_doctor"] == "yes"
    held_out = {
        "network": study.out_of_fold().softmax(1)[:, 1].numpy(),
        "boosted trees": cross_val_predict(
            trees, known[INPUTS], truth, cv=folds, method="predict_proba"
        )[:, 1],
    }
    for name, chances in held_out.items():
        loss, auc = log_loss(truth, chances), roc_auc_score(truth, chances)
        print(f"For unseen families, {name}: log loss {loss:.4f}, AUC {auc:.4f}")

    study.export("visits.pt2", data.batch([0]))

    # A colleague needs only these lines and that file.
    next_year = pd.read_csv("next_year.csv", index_col="person")
    trainlib.load("visits.pt2").predict(next_year).to_csv("scores.csv")
    print(f"Wrote the ensemble to visits.pt2, and {len(next_year)} people's scores to scores.csv")
