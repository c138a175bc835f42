"""Forecast half a year of weekly CO2 at Mauna Loa from the two years before."""

import argparse

import torch
import torch.nn.functional as F
from statsmodels.datasets import co2
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainlib import (
    Estimator,
    EstimatorKwargs,
    Metrics,
    Schedule,
    Trainer,
    WindowDataset,
    per_epoch,
)

YEAR = 52
LOOKBACK, HORIZON = 2 * YEAR, YEAR // 2


class Batch(EstimatorKwargs):
    past: Tensor
    future: Tensor


def mape(forecast: Tensor, future: Tensor) -> Tensor:
    return 100 * ((forecast - future) / future).abs().mean()


class Forecaster(Estimator[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(LOOKBACK, 64), nn.GELU(), nn.Linear(64, HORIZON))

    def forward(self, past: Tensor) -> Tensor:
        """Parts per million in and out. The net sees only changes, as the level keeps rising."""
        level, scale = past[:, -4:].mean(1, keepdim=True), 3.0
        change: Tensor = self.net((past - level) / scale)
        return level + scale * change

    def loss(self, past: Tensor, future: Tensor) -> Tensor:
        return F.l1_loss(self(past), future)

    def metrics(self, past: Tensor, future: Tensor) -> Metrics:
        last_year = past[:, -YEAR : -YEAR + HORIZON]
        growth = (past[:, -YEAR:] - past[:, :YEAR]).mean(1, keepdim=True)
        return {
            "mape": mape(self(past), future),
            "mape_naive": mape(past[:, -1:], future),
            "mape_seasonal": mape(last_year + growth, future),
        }

    def schedulers(self, optimizers: tuple[Optimizer]) -> list[Schedule]:
        return [per_epoch(ReduceLROnPlateau(optimizers[0], factor=0.3, patience=4))]


def to_batch(window: tuple[Tensor, Tensor]) -> Batch:
    return {"past": window[0], "future": window[1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    series = co2.load_pandas().data["co2"].ffill()  # Interpolation would look ahead.
    # The parts are in time order, and no two share a week.
    train, val, test = WindowDataset(series, LOOKBACK, HORIZON).split([0.65, 0.15, 0.2])

    trainer = Trainer(Forecaster())
    trainer.train(
        train,
        to_batch,
        val_data=val,
        lr=3e-3,
        batch_size=32,
        max_epochs=20 if args.quick else 200,
        stop_after_epochs=15,
        restore_best="always",
        summarize_every=10,
    )
    scores = trainer.evaluate(test, to_batch)
    print(f"MAPE on the last {len(test)} windows: network {scores['mape']:.3f}%")
    print(f"The last value repeated: {scores['mape_naive']:.3f}%")
    print(f"Last year plus a year's growth: {scores['mape_seasonal']:.3f}%")
