"""`TrainlibClassifier` and `TrainlibRegressor`, against scikit-learn's checks and its own MLPs."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from trainlib import Callback, NonFiniteError, Session
from trainlib.sklearn import TrainlibClassifier, TrainlibRegressor

REASON = "weights and repeats give other batches, and other rounding in float32"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": REASON,
    "check_sample_weight_equivalence_on_sparse_data": REASON,
}
QUICK = {"max_epochs": 20, "lr": 0.02, "device": "cpu"}


@pytest.mark.slow
@parametrize_with_checks(
    [TrainlibClassifier(**QUICK), TrainlibRegressor(**QUICK)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
@pytest.mark.filterwarnings("default")  # As the checks expect.
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_parameters_that_programs_rely_on():
    shared = {"module": None, "optimizer": "Adam", "lr": None, "batch_size": 200, "max_epochs": 200}
    shared |= {"val_frac": "auto", "stop_after_epochs": 10, "accumulate": 1, "precision": "fp32"}
    shared |= dict.fromkeys(["max_grad_norm", "dataloader_kwargs", "callbacks", "device"])
    shared |= {"chkpt_dir": None, "tblog_dir": None, "verbose": False, "random_state": None}
    shared |= {"scoring": None, "loss": None, "preprocess": "auto", "warm_start": False}
    assert TrainlibRegressor().get_params() == shared
    assert TrainlibClassifier().get_params() == {**shared, "class_weight": None}


def iris():
    data = datasets.load_iris(as_frame=True)
    return data.data, pd.Series(data.target_names[data.target])


def scaled(model):
    return make_pipeline(StandardScaler(), model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes"])
def test_it_is_as_accurate_as_scikit_learns_mlp(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    models = [TrainlibClassifier(random_state=0), MLPClassifier(random_state=0)]
    if name == "diabetes":
        models = [
            TransformedTargetRegressor(kind(random_state=0), transformer=StandardScaler())
            for kind in (TrainlibRegressor, MLPRegressor)
        ]
    ours, theirs = (cross_val_score(scaled(each), X, y, cv=3).mean() for each in models)
    assert ours > theirs - 0.02


@pytest.mark.slow
def test_frames_and_text_labels_survive_a_pickle_into_another_process():
    X, y = iris()
    model = TrainlibClassifier(random_state=0, **QUICK).fit(X, y)
    assert os.listdir() == []
    assert model.classes_.tolist() == sorted(set(y)) and model.score(X, y) > 0.9
    assert (model.predict(X[X.columns[::-1]]) == model.predict(X)).all()
    content = pickle.dumps(model)
    assert b"Trainer" not in content and X.to_numpy(np.float32)[:2].tobytes() not in content
    Path("both.pickle").write_bytes(pickle.dumps((model, X[-2:])))
    script = "import pickle; m, X = pickle.load(open('both.pickle', 'rb')); print(*m.predict(X))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.split() == ["virginica"] * 2


class Linear(nn.Linear):
    def __init__(self, n_features, n_outputs, start=0.0):
        super().__init__(n_features, n_outputs)
        nn.init.constant_(self.weight, start)
        nn.init.zeros_(self.bias)


def test_weights_give_the_weighted_least_squares_fit_of_each_target():
    rng = np.random.default_rng(0)
    X, y, weights = (
        rng.normal(size=(60, 3)),
        rng.normal(size=(60, 2)),
        rng.exponential(size=60) ** 2,
    )
    settings = {"optimizer": "SGD", "lr": 0.3, "stop_after_epochs": None, "max_epochs": 150}
    model = TrainlibRegressor(Linear, **settings).fit(X, y, sample_weight=weights)
    design, root = np.c_[X, np.ones(60)], np.sqrt(weights)[:, None]
    expected = design @ np.linalg.lstsq(design * root, y * root)[0]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("class_weight", "share"), [(None, 0.2), ("balanced", 0.5), ({"no": 1, "yes": 12}, 0.75)]
)
def test_class_weights_move_the_prior_as_arithmetic_says(class_weight, share):
    X, y = np.zeros((50, 1)), np.array(["no"] * 40 + ["yes"] * 10)
    settings = {"optimizer": "SGD", "lr": 1.0, "stop_after_epochs": None, "max_epochs": 40}
    model = TrainlibClassifier(Linear, class_weight=class_weight, **settings).fit(X, y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(share, abs=1e-3)


@pytest.mark.slow
def test_a_search_in_two_jobs_over_the_modules_settings():
    X, y = iris()
    grid = {
        "trainlibclassifier__module__hidden": [(), (16, 16)],
        "trainlibclassifier__lr": [0, 0.02],
    }
    model = scaled(TrainlibClassifier(random_state=0, module__dropout=0.1, **QUICK))
    searches = [GridSearchCV(model, grid, cv=2, n_jobs=jobs).fit(X, y) for jobs in (2, 1)]
    assert searches[0].best_params_["trainlibclassifier__lr"] == 0.02
    scores = [each.cv_results_["mean_test_score"] for each in searches]
    np.testing.assert_allclose(*scores)
    assert len(set(scores[0])) > 2
    assert clone(model[-1]).get_params()["module__dropout"] == 0.1
    assert "module__dropout=0.1" in repr(model[-1])


def test_calibration():
    X, y = iris()
    model = CalibratedClassifierCV(scaled(TrainlibClassifier(random_state=0, **QUICK)), cv=2).fit(
        X, y
    )
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1, rtol=1e-6)
    assert model.score(X, y) > 0.9


def test_sparse_rows_give_what_dense_ones_do_and_the_global_generators_stay():
    X, y = datasets.load_digits(return_X_y=True)
    model = TrainlibClassifier(random_state=0, max_epochs=2, preprocess=False)
    before = torch.get_rng_state()
    dense = clone(model).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(model.fit(sparse.csc_array(X), y).predict_proba(X), dense, atol=1e-6)
    assert torch.get_rng_state().equal(before)


class Count(Callback):
    epochs = 0

    def on_epoch_end(self, trainer, row):
        self.epochs += 1


def test_validation_stops_it_early_and_directories_get_a_session():
    X, y = np.random.default_rng(0).normal(size=(100, 20)), np.arange(100) % 2
    callback = Count()
    settings = {"val_frac": 0.3, "stop_after_epochs": 3, "callbacks": [callback], "lr": 0.02}
    model = TrainlibClassifier(chkpt_dir="runs", random_state=0, **settings).fit(X, y)
    history = Session.open(next(Path("runs").iterdir())).history
    assert history["val/loss"] == model.history_["val/loss"] and callback.epochs == 0
    assert len(history) == history.best_epoch + 4 < 200


def test_images():
    def build(n_features, n_outputs):
        return nn.Sequential(nn.Conv2d(n_features, 8, 3), nn.Flatten(), nn.LazyLinear(n_outputs))

    digits = datasets.load_digits()
    X = digits.images[:, None] / 16
    assert (
        TrainlibClassifier(build, max_epochs=5).fit(X, digits.target).score(X, digits.target) > 0.8
    )


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TrainlibClassifier(nn.Linear(4, 3)), TypeError, "not a network that is already"),
        (lambda: TrainlibClassifier(dropout=0.1), TypeError, "given as module__dropout"),
        (lambda: TrainlibClassifier(optimizer__decay=1), TypeError, "decay"),
        (lambda: TrainlibClassifier(optimizer__lr=1, lr=2), ValueError, "are one setting"),
        (lambda: TrainlibClassifier(loss="hinge"), ValueError, "one of 'log_loss', not 'hinge'"),
        (lambda: TrainlibClassifier(scoring="auc"), ValueError, "Got 'auc'"),
        (lambda: TrainlibClassifier(scoring="f1", val_frac=0), ValueError, "scoring needs rows"),
        (lambda: TrainlibClassifier(preprocess="no"), ValueError, "preprocess must be"),
        (lambda: TrainlibClassifier(optimizer="SGD", lr=1e30), NonFiniteError, "or lower lr$"),
        (lambda: TrainlibClassifier(module__width=3), TypeError, "width"),
        (lambda: TrainlibClassifier(lambda **_: nn.Linear(4, 2)), ValueError, "n_outputs=3"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make().fit(*iris())


@pytest.mark.parametrize("values", [(1, 2), (-1, 1), ("no", "yes")])
def test_several_labels_that_are_not_0_and_1_are_refused(values):
    X, y = datasets.load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="must hold only 0 and 1"):
        TrainlibClassifier().fit(X, np.array(values)[np.eye(3, dtype=int)[y]])


def test_labels_that_are_spelt_in_two_ways_are_refused():
    X, y = datasets.load_iris(return_X_y=True)
    labels = np.array(["a", "b", "c"], dtype=object)[y]
    labels[0] = "A "
    with pytest.raises(ValueError, match="differ only in letter case or spaces, 'A ', 'a'"):
        TrainlibClassifier().fit(X, labels)


def test_balanced_classes_count_sample_weights_as_logistic_regression_does():
    X, y = np.zeros((50, 1)), np.arange(50) % 2
    settings = {"optimizer": "SGD", "lr": 1.0, "stop_after_epochs": None, "max_epochs": 40}
    model = TrainlibClassifier(Linear, class_weight="balanced", **settings)
    model.fit(X, y, sample_weight=np.where(y, 9, 1))
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, float])
def test_whole_numbers_reach_an_embedding_as_indices_and_other_layers_as_floats(dtype):
    X, y = (np.arange(40)[:, None] % 4).astype(dtype), np.arange(40) % 2
    model = TrainlibClassifier(lambda n_features, n_outputs: nn.Embedding(4, n_outputs), lr=0.3)
    assert model.set_params(max_epochs=30).fit(X, y).score(X, y) == 1
    with pytest.raises(ValueError, match=r"whole numbers, and X holds 0\.5"):
        model.predict([[0.5]])
    assert TrainlibClassifier(Linear, max_epochs=1).fit(X, y).predict([[0.5]]).shape == (1,)


def test_values_that_float32_would_merge_are_refused():
    stamps = 1_700_000_000 + np.arange(100)
    with pytest.raises(ValueError, match="X holds 1700000000 and 1700000001"):
        TrainlibRegressor().fit(stamps[:, None], np.ones(100))
