"""Whole jobs: long runs, a study, and a script in a fresh process. Each gives its contenders."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import contenders
import torch
import torch.nn.functional as F
from shapes import learnt
from workloads import WORKLOADS

from trainlib import ArrayDataset, Callback, Study, Supervised


class StepHook(Callback):
    def on_step_end(self, trainer, values):
        self.loss = values["loss"]


def trained(work, **settings):
    return contenders.fitted(contenders.new_trainer(work, **settings), work)


def long_run(name, epochs, device):
    work = replace(WORKLOADS[name](device), epochs=epochs)
    runs = {
        "tuned_loop": partial(contenders.tuned_loop, work),
        "trainlib": partial(trained, work),
        "trainlib, a step hook": partial(trained, work, callbacks=[StepHook()]),
        "trainlib, compile=False": partial(trained, work, compile=False),
        "trainlib, compile=True": partial(contenders.trainlib_tuned, work),
    }
    return runs, learnt(work)


def study(device):
    """Twenty members of the digits job, in one process. Each run gives its worst accuracy."""
    work, seeds = WORKLOADS["digits"](device), range(20)
    options = {"batch_size": work.batch_size, "max_epochs": work.epochs}

    def tuned_loop():
        models = [contenders.tuned_loop(work) for _ in seeds]
        return min(contenders.accuracy(m(work.x.to(device)).cpu(), work.y) for m in models)

    def build():
        return Supervised(work.layers(), F.cross_entropy, metrics={"accuracy": contenders.accuracy})

    def trainlib():
        with tempfile.TemporaryDirectory() as root:
            study = Study(build, seeds=seeds, device=device, chkpt_dir=root, tblog_dir=root)
            study.train(ArrayDataset(work.x, work.y), stop_after_epochs=None, **options)
            return min(row["val/accuracy"] for row in study.results)

    def skorch():
        from sklearn.model_selection import GridSearchCV
        from skorch import NeuralNetClassifier
        from skorch.dataset import ValidSplit

        settings = {"criterion": torch.nn.CrossEntropyLoss, "optimizer": torch.optim.Adam}
        settings |= {"train_split": ValidSplit(0.1), "iterator_train__shuffle": True, "verbose": 0}
        net = NeuralNetClassifier(work.layers(), device=device, **settings, **options)
        rows = torch.arange(len(work.x)).numpy()  # One fit for each member, on all the rows.
        grid = {"lr": [1e-3 + seed * 1e-6 for seed in seeds]}
        search = GridSearchCV(net, grid, cv=[(rows, rows[-180:])], refit=False)
        return min(search.fit(work.x.numpy(), work.y.numpy()).cv_results_["mean_test_score"])

    runs = {"tuned_loop": tuned_loop, "trainlib": trainlib}
    if "skorch" not in contenders.ABSENT:
        runs["skorch, GridSearchCV"] = skorch
    return runs, lambda accuracy: accuracy > 0.7


TUNED_SCRIPT = """
import contenders, workloads
contenders.tuned_loop(workloads.digits("cpu"))
"""
TRAINLIB_SCRIPT = TUNED_SCRIPT.replace("tuned_loop", "trainlib")
SCIKIT_LEARN_SCRIPT = """
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
x, y = load_digits(return_X_y=True)
settings = {"batch_size": 64, "max_iter": 30, "n_iter_no_change": 30, "early_stopping": True}
MLPClassifier((128,), **settings).fit(x / 16, y)
"""


def fresh_process(device):
    """The digits job on the CPU, from the start of Python to its end."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.

    def run(script):
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=environment, capture_output=True).returncode

    scripts = {"tuned_loop": TUNED_SCRIPT, "trainlib": TRAINLIB_SCRIPT}
    scripts["scikit-learn, MLPClassifier"] = SCIKIT_LEARN_SCRIPT
    return {name: partial(run, each) for name, each in scripts.items()}, lambda code: code == 0


JOBS = {
    "long_small_mlp": partial(long_run, "small_mlp", 50),  # 20,000 steps.
    "long_fashion_mlp": partial(long_run, "fashion_mlp", 10),
    "study": study,
    "fresh_process": fresh_process,
}
