"""A finished study: opened without its code, plotted, and exported as one file."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainlib
from trainlib import (
    ArrayDataset,
    Callback,
    Session,
    SessionError,
    Study,
    Supervised,
    TrainlibError,
    plot_history,
)

from kit.studies import Classifier, items, studied

QUICK = {"folds": None, "max_epochs": 2}


def test_an_opened_study_has_the_results_of_every_run_and_no_models():
    first = studied(grid={"width": [4], "lr": [0.1, 1e-4]})
    opened = Study.open("chkpt/s")
    assert (opened.results, opened.summary()) == (first.results, first.summary())
    assert opened.best == first.best == {"width": 4, "lr": 0.1}
    assert repr(opened) == repr(first) and plot_history(opened).axes

    second = studied(grid={"width": [8, -1], "lr": [0.1]})
    opened = Study.open(Path("chkpt/s"))
    assert opened.results[:6] == first.results + second.results[:2]
    assert [row["error"] for row in opened.results[6:]] == ["it has not finished"] * 2
    means = pd.DataFrame(opened.results).groupby(["width", "lr"])["val/loss"].mean()
    assert tuple(opened.best.values()) == means.idxmin()
    for call in (opened.estimators, opened.out_of_fold, lambda: opened.train(items())):
        with pytest.raises(RuntimeError, match=r"Study\(build, name='s'"):
            call()
    for path in ("chkpt", "chkpt/ss"):
        with pytest.raises(SessionError, match=r"no study's directory.*'s'"):
            Study.open(path)


def test_point_chooses_another_than_the_best():
    study, new = studied(grid={"width": [4, 8, -1], "lr": [0.1]}), items(5, seed=1)
    for width in (4, 8):
        alone, point = studied(name=None, grid={"width": [width], "lr": [0.1]}), {"width": width}
        assert torch.equal(
            study.predict(new, point=point, batch_size=2), alone.predict(new, batch_size=2)
        )
        assert torch.equal(study.out_of_fold(point=point | {"lr": 0.1}), alone.out_of_fold())
        assert [each.net[0].out_features for each in study.estimators(point=point)] == [width] * 2
    for point, message in [({"lr": 0.1}, "3 points"), ({"width": 5}, "no points.*'width': 8")]:
        with pytest.raises(ValueError, match=message):
            study.estimators(point=point)
    with pytest.raises(TrainlibError, match="has no weights: RuntimeError"):
        study.predict(new, point={"width": -1})


def test_a_plot_of_many_points_names_the_best_few_and_greys_the_rest():
    rates = np.geomspace(1e-4, 0.1, 11).tolist()
    study = studied(grid={"lr": rates}, options=QUICK | {"monitor": "val/accuracy"})
    figure = plot_history("chkpt/s", metrics=["val/loss"])
    ranked = sorted(study.results, key=lambda row: -row["val/accuracy"])
    _, *named, others = figure.legends[0].get_texts()
    assert [text.get_text().split()[0] for text in named] == [
        f"lr={row['lr']:.3g}" for row in ranked[:5]
    ]
    assert named[0].get_text().endswith(f"(best, val/accuracy {ranked[0]['val/accuracy']:.4g})")
    assert [text.get_weight() for text in named] == ["bold"] + ["normal"] * 4
    assert others.get_text() == "6 other points"
    winner, *rest = figure.axes[0].lines
    assert list(winner.get_ydata()) == Session.open(ranked[0]["session"]).history["val/loss"]
    assert winner.get_linewidth() > max(line.get_linewidth() for line in rest)
    assert [line.get_color() == "0.8" for line in rest] == [False] * 4 + [True] * 6


def test_close_values_get_the_digits_that_tell_them_apart():
    study = studied(grid={"lr": [0.10001234, 0.10002345]}, options=QUICK)
    texts = plot_history(study, metrics=["val/loss"]).legends[0].get_texts()
    assert [text.get_text() for text in texts[1:]] == ["lr=0.10001", "lr=0.10002"]


def build(width):
    layers = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
    return Supervised(layers, F.cross_entropy)


def people():
    age, kg = np.random.default_rng(0).normal(size=(2, 60))
    frame = pd.DataFrame({"kg": kg, "age": age, "plan": np.where(age > 0, "pro", "free")})
    return frame, ArrayDataset.from_frame(frame, inputs=["age", "kg"], labels="plan")


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "root"), [(".pt2", None), (".onnx", "chkpt")])
def test_the_ensemble_is_one_file_that_equals_predict(suffix, root):
    frame, data = people()
    study = studied(build, data, chkpt_dir=root)
    for point in (None, {"width": 12 - study.best["width"]}):
        study.export(f"m{suffix}", data.batch([0]), point=point)
        predictor, expected = trainlib.load(f"m{suffix}"), study.predict(data, point=point)
        torch.testing.assert_close(predictor.predict(data.batch(range(60))), expected)
        scores = predictor.predict(frame)
        np.testing.assert_allclose(scores["probability_pro"], expected.softmax(1)[:, 1], atol=1e-6)
        assert (scores["plan"] == frame["plan"]).mean() > 0.8


@pytest.mark.slow
def test_an_ensemble_of_ones_own_estimator_takes_only_the_arguments_of_forward():
    study, batch = studied(Classifier), items().batch(range(5))
    study.export("m.pt2", batch, lambda batch, trainer: batch)
    torch.testing.assert_close(trainlib.load("m.pt2").predict(batch["x"]), study.predict([batch]))
    with pytest.raises(ValueError, match="each member other inputs"):
        study.export("n.pt2", batch, lambda b, t: {"x": b["x"] * t.estimator.net[0].bias[0].item()})
    with pytest.raises(ValueError, match="no ensemble"):
        study.export("n.safetensors", batch)


@pytest.mark.slow
@pytest.mark.parametrize("root", ["chkpt", None])
def test_an_ensemble_that_trained_on_changed_columns_scores_no_frame(root):
    frame, data = people()
    scaled = data.with_batch_transform(lambda batch: {**batch, "inputs": batch["inputs"] / 9})
    studied(build, scaled, chkpt_dir=root, grid={"width": [2]}).export("m.pt2", data.batch([0]))
    with pytest.raises(TrainlibError, match="a transform or the batch map has changed"):
        trainlib.load("m.pt2").predict(frame)


def test_a_members_callback_reports_to_the_trial_itself():
    class Report(Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_epoch_end(self, trainer, row):
            self.trial.report(row["val/loss"], row["epoch"])

    search = optuna.create_study()
    study = studied(grid=None, options=QUICK, callbacks=[Report(search.ask())])
    losses = Session.open(study.results[0]["session"]).history["val/loss"]
    assert search.trials[0].intermediate_values == dict(enumerate(losses))


KILLED_IN_THE_SECOND_TRIAL = """
import functools, os, sys, optuna, trainlib
sampler = optuna.samplers.RandomSampler(seed=len(sys.argv))
optuna.create_study = functools.partial(optuna.create_study, sampler=sampler)
train, members = trainlib.Trainer.train, []

def noting(trainer, *arguments, **options):
    members.append(options["session_name"])
    return train(trainer, *arguments, **options | {"chkpt_every": 1})

def on_step_end(self, trainer, values):
    print(trainer.session.name, trainer.step, file=open("steps", "a"))
    if sys.argv[1:] and (len(members), trainer.epoch) == (5, 2):
        os._exit(9)

trainlib.Trainer.train = noting
"""


@pytest.mark.slow
def test_the_manuals_search_prunes_and_goes_on_after_a_kill():
    page = (Path(__file__).parents[2] / "docs" / "studies.md").read_text("utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    (code,) = (each for each in blocks if "class Prune" in each)
    code = code.replace("(Callback):\n", "(Callback):\n    on_step_end = on_step_end\n")
    script = KILLED_IN_THE_SECOND_TRIAL + blocks[0].partition("study = ")[0] + code
    for arguments, status in ((["kill"], 9), ([], 0)):
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
    trials = optuna.load_study(study_name="digits", storage="sqlite:///search.db").trials
    states = [trial.state.name for trial in trials]
    assert states[:3] == ["COMPLETE", "RUNNING", "COMPLETE"] and "PRUNED" in states
    assert len(trials) == 9 and trials[1].params == trials[2].params
    steps = Path("steps").read_text().splitlines()
    # Of the eleven steps of the killed fold. The save after the tenth may not have ended.
    assert len(steps) - len(set(steps)) in (1, 6)
    rows = Study.open("chkpt/optuna").summary()
    for trial, row in zip(trials[:1] + trials[2:], rows, strict=True):
        assert row["runs"] < 3 if trial.state.name == "PRUNED" else row["val/loss"] == trial.value
