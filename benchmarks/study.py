"""A study of 16 small models, in one job and in two, against skorch under `GridSearchCV`.

    python benchmarks/study.py [--rounds 5] [--accuracy] [--growth]

Each trains an MLP on digits for 20 epochs, with a tenth held out for validation: four points, four
folds. trainlib writes its checkpoints and logs, and skorch writes nothing. Before each timed run,
one of a single epoch starts the workers. `--accuracy` scores the scikit-learn estimators.
`--growth` times a study's own work for 200 and for 2,000 members of one step each.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV, RepeatedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from trainlib import ArrayDataset, Study, Supervised
from trainlib.cli import main
from trainlib.sklearn import TrainlibClassifier, TrainlibRegressor

WIDTHS, RATES, FOLDS, EPOCHS, BATCH_SIZE = [64, 128], [1e-3, 1e-2], 4, 20, 64


class Mlp(nn.Sequential):
    def __init__(self, width: int = 64) -> None:
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def build(width: int) -> Supervised:
    return Supervised(Mlp(width), nn.CrossEntropyLoss())


def with_trainlib(x: Any, y: Any, n_jobs: int, files: bool, epochs: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        root, grid = directory if files else None, {"width": WIDTHS, "lr": RATES}
        study: Study[Any, Any] = Study(
            build,
            grid=grid,
            n_jobs=n_jobs,
            device="cpu",
            chkpt_dir=root,
            tblog_dir=root,
            verbose=False,
        )
        data = ArrayDataset(x, y)
        study.train(
            data, folds=FOLDS, max_epochs=epochs, batch_size=BATCH_SIZE, stop_after_epochs=None
        )
        assert epochs < EPOCHS or max(row["test/loss"] for row in study.summary()) < 0.5


def with_skorch(x: Any, y: Any, n_jobs: int, epochs: int) -> None:
    from skorch import NeuralNetClassifier
    from skorch.dataset import ValidSplit

    net = NeuralNetClassifier(
        Mlp,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        max_epochs=epochs,
        batch_size=BATCH_SIZE,
        iterator_train__shuffle=True,
        train_split=ValidSplit(0.1),
        verbose=0,
    )
    grid = {"module__width": WIDTHS, "lr": RATES}
    search = GridSearchCV(net, grid, cv=FOLDS, n_jobs=n_jobs, refit=False).fit(x, y)
    assert epochs < EPOCHS or search.best_score_ > 0.9


def speed(rounds: int) -> None:
    x, y = datasets.load_digits(return_X_y=True)
    data = (x / 16).astype(np.float32), y
    contenders: dict[str, Callable[[int], None]] = {
        "trainlib, 1 job": partial(with_trainlib, *data, 1, True),
        "trainlib, 2 jobs": partial(with_trainlib, *data, 2, True),
        "trainlib, 2 jobs, no files": partial(with_trainlib, *data, 2, False),
        "skorch, 2 jobs": partial(with_skorch, *data, 2),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run(1)
            started = time.perf_counter()
            run(EPOCHS)
            times[name].append(time.perf_counter() - started)
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["trainlib, 2 jobs"], strict=True)]
        print(
            f"{name:<28}{statistics.median(own):6.2f} s  {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f}-{max(ratios):.2f})"
        )


def own_costs(points: int) -> dict[str, float]:
    """The process's CPU seconds for each part of a study with two folds."""
    data, times = ArrayDataset(torch.randn(40, 64), torch.arange(40) % 10), {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        started = time.process_time()
        result = work()
        times[name] = time.process_time() - started
        return result

    with tempfile.TemporaryDirectory() as root:
        grid = {"width": [4], "lr": np.linspace(0.001, 0.1, points).tolist()}
        make = partial(
            Study, build, grid=grid, name="s", chkpt_dir=root, tblog_dir=None, verbose=False
        )
        study = timed("planning", make)
        timed("training", lambda: study.train(data, folds=2, max_epochs=1))
        timed("reopening", lambda: make().train(data, folds=2, max_epochs=1))
        timed("results", lambda: repr(study.results))
        timed("summary", lambda: repr(study.summary()))
        timed("best", lambda: study.best)
        with contextlib.redirect_stdout(io.StringIO()):
            timed("trainlib compare", lambda: main(["compare", f"{root}/s"]))
    return times


def growth() -> None:
    own_costs(2)  # What is imported on first use is not counted.
    usual, tenfold = own_costs(100), own_costs(1000)
    print(f"{'members':<18}{200:>10}{2000:>12}")
    for name, seconds in usual.items():
        print(f"{name:<18}{seconds:8.4f} s{tenfold[name]:10.4f} s{tenfold[name] / seconds:7.1f}x")


def accuracy() -> None:
    print(f"{'':<16}{'trainlib':>10}{'scikit-learn':>14}")
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        models = [TrainlibClassifier(random_state=0), MLPClassifier(random_state=0)]
        if name == "diabetes":
            models = [
                TransformedTargetRegressor(kind(random_state=0), transformer=StandardScaler())
                for kind in (TrainlibRegressor, MLPRegressor)
            ]
        folds = RepeatedKFold(n_splits=5, n_repeats=2, random_state=0)
        with warnings.catch_warnings(action="ignore"):  # scikit-learn's have not converged.
            scores = [
                cross_val_score(make_pipeline(StandardScaler(), each), x, y, cv=folds).mean()
                for each in models
            ]
        print(f"{name:<16}{scores[0]:>10.3f}{scores[1]:>14.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time a study, or score the estimators.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--growth", action="store_true")
    arguments = parser.parse_args()
    if arguments.accuracy:
        accuracy()
    elif arguments.growth:
        growth()
    else:
        speed(arguments.rounds)
