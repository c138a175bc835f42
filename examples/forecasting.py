"""Forecast a year of two monthly series: CO2 at Mauna Loa, and the sea's temperature off Peru."""

import argparse

import numpy as np
import pandas as pd
import torch
from statsmodels.datasets import co2, elnino
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainlib import (
    BatchedDataset,
    Estimator,
    EstimatorKwargs,
    Schedule,
    Trainer,
    WindowDataset,
    per_epoch,
)

YEAR = 12
LOOKBACK, HORIZON = 3 * YEAR, YEAR
Window = tuple[dict[str, Tensor], Tensor]


def with_season(frame: pd.DataFrame) -> pd.DataFrame:
    angle = 2 * np.pi * frame["month"].dt.month / YEAR
    return frame.assign(sin=np.sin(angle), cos=np.cos(angle))


def load() -> pd.DataFrame:
    """A row for each series and month. The CO2 lacks a few, and windows do not cross those."""
    air = co2.load_pandas().data["co2"].resample("MS").mean()
    table = elnino.load_pandas().data.set_index("YEAR")
    sea = pd.Series(table.to_numpy().ravel(), pd.date_range("1950", periods=table.size, freq="MS"))
    both = pd.concat({"co2": air, "sea": sea[:"2001"]}, names=["series", "month"])
    return with_season(both.dropna().reset_index(name="value"))


class Batch(EstimatorKwargs):
    past: Tensor
    season: Tensor
    series: Tensor
    targets: Tensor


def to_batch(window: Window) -> Batch:
    inputs, targets = window
    return Batch(
        past=inputs["past"], season=inputs["known"], series=inputs["static"], targets=targets
    )


class Forecaster(Estimator[Batch]):
    """One net for both series. It sees each window at the level and scale of its own lookback."""

    def __init__(self) -> None:
        super().__init__()
        self.series = nn.Embedding(2, 4)
        width = LOOKBACK + 2 * HORIZON + 4
        self.net = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, HORIZON))

    def forward(self, past: Tensor, season: Tensor, series: Tensor) -> Tensor:
        level, scale = past.mean(1, keepdim=True), past.std(1, keepdim=True)
        features = [(past - level) / scale, season.flatten(1), self.series(series)]
        change: Tensor = self.net(torch.cat(features, 1))
        return level + scale * change

    def loss(self, past: Tensor, season: Tensor, series: Tensor, targets: Tensor) -> Tensor:
        return ((self(past, season, series) - targets).abs() / past.std(1, keepdim=True)).mean()

    def schedulers(self, optimizers: tuple[Optimizer]) -> list[Schedule]:
        return [per_epoch(ReduceLROnPlateau(optimizers[0], factor=0.3, patience=4))]


def forecast(
    train: BatchedDataset[Window], test: BatchedDataset[Window], epochs: int
) -> pd.DataFrame:
    """Train a fresh net, which validates on the end of `train`, and forecast `test`."""
    trainer = Trainer(Forecaster(), verbose=False)
    trainer.train(
        train,
        to_batch,
        lr=3e-3,
        batch_size=32,
        max_epochs=epochs,
        stop_after_epochs=15,
        restore_best="always",
    )
    return test.to_frame(trainer.predict(test, to_batch))


def with_baselines(frame: pd.DataFrame, test: BatchedDataset[Window]) -> pd.DataFrame:
    past = to_batch(test.batch(range(len(test))))["past"].numpy()
    last_year = past[:, -YEAR:]
    growth = (last_year - past[:, :YEAR]).mean(1, keepdims=True) / 2
    return frame.assign(last_season=last_year.flatten(), with_growth=(last_year + growth).flatten())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)
    epochs = 15 if args.quick else 200

    observed = load()
    windows = WindowDataset.from_frame(
        observed,
        time="month",
        series="series",
        inputs="value",
        targets="value",
        known=["sin", "cos"],
        static="series",
        lookback=LOOKBACK,
        horizon=HORIZON,
    )

    folds = windows.kfold(1 if args.quick else 3, test_length=4 * YEAR)
    backtest = pd.concat(with_baselines(forecast(a, b, epochs), b) for a, b in folds)
    misses = backtest[["prediction", "last_season", "with_growth"]].sub(backtest["target"], axis=0)
    errors = misses.abs().groupby(backtest["series"]).mean()
    print(f"Mean absolute error since {backtest['month'].min():%Y}, in ppm and in degrees Celsius:")
    print(errors.round(3))

    calendar = pd.DataFrame({"month": pd.date_range("2002", periods=HORIZON, freq="MS")})
    next_year = forecast(windows, windows.future(with_season(calendar)), epochs)
    next_year.to_csv("forecast.csv", index=False)
    print("The forecast for 2002 is in forecast.csv.")
