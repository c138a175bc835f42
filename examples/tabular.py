"""Forecast a country's fertility rate ten years ahead, from a World Bank table with gaps."""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.impute import KNNImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import fertility
from torch import nn

from trainlib import ArrayDataset, BatchedDataset, Study, Supervised, SupervisedBatch

PAST, AHEAD = 12, 10  # In years.


class Net(Supervised):
    """Its preprocessing is fitted on one member's training part, so no fold leaks into it."""

    def __init__(self, train_data: BatchedDataset[Any], width: int) -> None:
        layers = nn.Sequential(nn.Linear(PAST, width), nn.ReLU(), nn.Linear(width, 1))
        super().__init__(layers, F.l1_loss)
        rates = train_data.batch(range(len(train_data)))[0]
        self.prepare = make_pipeline(KNNImputer(), StandardScaler()).fit(rates.numpy())


def to_batch(batch: Any, trainer: Any) -> SupervisedBatch:
    inputs = trainer.estimator.prepare.transform(batch[0].numpy())
    return {"inputs": torch.from_numpy(inputs), "labels": batch[-1]}


def years_up_to(table: pd.DataFrame, year: int) -> pd.DataFrame:
    """A row for each country that has a rate in that year. Earlier years may be missing."""
    rates = table[[str(each) for each in range(year - PAST + 1, year + 1)]]
    return rates.set_axis(range(1 - PAST, 1), axis=1).dropna(subset=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    quick = parser.parse_args().quick

    table = fertility.load_pandas().data.set_index("Country Name")
    cases = pd.concat(
        years_up_to(table, year).assign(change=table[str(year + AHEAD)] - table[str(year)])
        for year in range(1971, 2002, 2)
    ).dropna(subset="change")
    data = ArrayDataset(cases.drop(columns="change").to_numpy(), cases[["change"]].to_numpy())

    grid = {"width": [64] if quick else [16, 64], "lr": [0.003, 0.01]}
    study: Study[Any, SupervisedBatch] = Study(Net, grid=grid, name="births", tblog_dir=None)
    by_country = cases.index.to_numpy()  # A country's rows are alike, so they stay together.
    folds, epochs = (2, 8) if quick else (5, 100)
    study.train(
        data, to_batch, folds=folds, dataset_split_kwargs={"groups": by_country}, max_epochs=epochs
    )
    print(study.summary(), study.best, sep="\n")

    error = np.abs(study.out_of_fold().numpy()[:, 0] - cases["change"]).mean()
    naive = np.abs(cases["change"] - cases["change"].median()).mean()
    print(f"Error for unseen countries: {error:.3f} births per woman; {naive:.3f} for the median")

    years_up_to(table, 2011).to_csv("latest.csv")  # Stands in for the file that arrives next.
    latest = pd.read_csv("latest.csv", index_col=0)
    change = study.predict(ArrayDataset(latest.to_numpy()), to_batch).numpy()[:, 0]
    (latest["0"] + change).rename("2021").round(2).to_csv("forecast.csv")
    print(f"Wrote the mean forecast of {folds} members for {len(latest)} countries to forecast.csv")
