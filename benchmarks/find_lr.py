"""One epoch at `find_lr`'s suggestion, against the best of a grid of rates.

python benchmarks/find_lr.py [--seeds 5]
"""

import argparse
import runpy
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

from trainlib import ArrayDataset, Supervised, Trainer, TrainOptions

GRID = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def new_trainer(widths: list[int], seed: int) -> Trainer[Any, Any]:
    torch.manual_seed(seed)
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    estimator = Supervised(nn.Sequential(*layers[:-1]), nn.CrossEntropyLoss())
    return Trainer(estimator, "cpu", None, None, seed=seed, verbose=False)


def compare(name: str, train: Any, test: Any, widths: list[int], size: int, seeds: range) -> None:
    options: TrainOptions = {"batch_size": size, "val_frac": 0, "max_epochs": 1}
    labels = test.batch(range(len(test)))[1]

    def accuracy(seed: int, lr: float) -> float:
        trainer = new_trainer(widths, seed)
        trainer.train(train, **options | {"lr": lr})
        return float((trainer.predict(test).argmax(1) == labels).float().mean())

    rates = [new_trainer(widths, seed).find_lr(train, **options).suggestion or 0 for seed in seeds]
    grid = {lr: mean(accuracy(seed, lr) for seed in seeds) for lr in GRID}
    best = max(grid, key=grid.__getitem__)
    print(
        f"{name}: {mean(map(accuracy, seeds, rates)):.1%} at the suggestions (median "
        f"{median(rates):g}), {grid[best]:.1%} at the grid's best ({best:g})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Try find_lr's suggestions.")
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    x, y = load_digits(return_X_y=True)
    train, test = ArrayDataset(x / 16, y).split([0.8, 0.2], stratify=1)
    compare("digits", train, test, [64, 128, 10], 32, seeds)
    load = runpy.run_path(str(Path(__file__).parents[1] / "examples/fashion_data.py"))["load"]
    train, test = (ArrayDataset(x.flatten(1), y) for x, y in map(load, ("train", "t10k")))
    compare("Fashion-MNIST", train, test, [784, 256, 10], 128, seeds)


if __name__ == "__main__":
    main()
