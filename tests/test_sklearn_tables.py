"""The scikit-learn estimators on raw frames: their defaults, their options and their exports."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from statsmodels import datasets
from torch import nn

import trainlib
from trainlib import Callback
from trainlib.sklearn import TrainlibClassifier, TrainlibRegressor

QUICK = {"max_epochs": 8, "lr": 0.02, "random_state": 0, "device": "cpu"}
PLAIN = {"optimizer": "SGD", "stop_after_epochs": None, "random_state": 0}


def customers(count=300, seed=0):
    """Return a frame with text and gaps, and the spending, which its city and income decide."""
    rng = np.random.default_rng(seed)
    city, income = rng.choice(["Lyon", "Nice", "Paris"], count), rng.normal(5e4, 1e4, count)
    spend = pd.Series(1e6 + 3e4 * (city == "Nice") + income, name="spend")
    income[rng.random(count) < 0.1] = np.nan
    member = rng.choice([True, False, None], count)
    return pd.DataFrame({"income": income, "city": city, "member": member}), spend


X, SPEND = customers()
CHURN = pd.Series(np.where(SPEND > 1.06e6, "no", "yes"), name="churn")
NEXT_WEEK = pd.DataFrame(
    {
        "note": ["a", "b", "c"],
        "member": [None, True, False],
        "city": [" nice", "Rome", None],
        "Income": [4e4, None, 6e4],
    },
    index=[7, 8, 9],
)


def linear(n_features, n_outputs):
    return nn.Linear(n_features, n_outputs)


@pytest.mark.parametrize("module", [None, linear])
def test_a_raw_frame_needs_no_scaling_or_encoding(module):
    model = TrainlibRegressor(module, **QUICK | {"max_epochs": 30}).fit(X, SPEND)
    assert model.score(*customers(seed=1)) > 0.85
    assert model.feature_names_in_.tolist() == list(X) and model.n_features_in_ == 3
    clean = NEXT_WEEK.rename(columns={"Income": "income"})[list(X)].assign(
        city=["Nice", None, None]
    )
    np.testing.assert_array_equal(model.predict(NEXT_WEEK), model.predict(clean))
    np.testing.assert_array_equal(model.predict(pl.from_pandas(NEXT_WEEK)), model.predict(clean))


def test_polars_and_categorical_types_give_the_same_model():
    frames = X, pl.from_pandas(X), X.astype({"city": "category"})
    found = [TrainlibClassifier(**QUICK).fit(each, CHURN).predict_proba(X) for each in frames]
    np.testing.assert_array_equal(found[1:], found[:1] * 2)


@pytest.mark.slow
def test_the_defaults_match_boosted_trees_on_a_real_table():
    frame = datasets.fair.load_pandas().data.sample(3000, random_state=0)
    frame = frame.astype({"occupation": "category", "occupation_husb": "category"})
    y = frame.pop("yrs_married")
    models = TrainlibRegressor(random_state=0), HistGradientBoostingRegressor(random_state=0)
    ours, trees = (
        root_mean_squared_error(y[2000:], each.fit(frame[:2000], y[:2000]).predict(frame[2000:]))
        for each in models
    )
    assert ours < 1.05 * trees


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,200", "950", "1,400"], "numbers as text.*'1,200'"),
        ([120.5, "?", 87.25], r"numbers as text.*'\?'"),
        (["mA", "MA", "kA"], "differ only in letter case"),
        (pd.date_range("2024-01-01", periods=3).tolist(), "'odd' is not numeric"),
    ],
)
def test_columns_that_would_be_misread_are_refused(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TrainlibClassifier().fit(X.assign(odd=values * 100), CHURN)


def test_a_column_that_was_empty_in_training_has_no_say():
    model = TrainlibClassifier(**QUICK).fit(X.assign(pool=np.nan), CHURN)
    found = [model.predict_proba(X.assign(pool=each)) for each in (np.nan, "large", 3.5)]
    np.testing.assert_array_equal(found[1:], found[:1] * 2)


def test_what_cannot_be_scored_is_named():
    model = TrainlibClassifier(**QUICK).fit(X, CHURN)
    with pytest.raises(ValueError, match="lacks the training data's 'city'"):
        model.predict(X.drop(columns="city"))
    with pytest.raises(TypeError, match="X must be a DataFrame"):
        model.predict(np.zeros((2, 3)))
    model = TrainlibClassifier(linear, **QUICK).fit(X[["income"]].fillna(0), CHURN)
    with pytest.raises(ValueError, match=r"X holds NaN.*preprocess=True"):
        model.predict(X)


def held_out_by(calls):
    def scorer(model, rows, labels):
        calls.append(rows.index)
        assert labels.tolist() == CHURN[rows.index].tolist()
        return roc_auc_score(labels, model.predict_proba(rows)[:, 1])

    return scorer


@pytest.mark.parametrize(("module", "column"), [(None, "val_ema/score"), (linear, "val/score")])
def test_it_keeps_the_epoch_with_the_best_score_on_rows_of_other_groups(module, column):
    calls, groups = [], np.arange(300) // 10
    model = TrainlibClassifier(module, scoring=held_out_by(calls), **QUICK)
    held = (model.fit(X, CHURN, groups=groups), calls[-1])[1]
    assert set(np.bincount(groups[held])) == {0, 10}
    expected = roc_auc_score(CHURN[held], model.predict_proba(X.loc[held])[:, 1])
    assert max(model.history_[column]) == pytest.approx(expected)
    named = clone(model).set_params(scoring="roc_auc").fit(X, CHURN, groups=groups)
    assert named.history_[column] == pytest.approx(model.history_[column])


@pytest.mark.parametrize(
    "loss", ["absolute_error", F.l1_loss, nn.L1Loss(), nn.L1Loss, lambda out, y: (out - y).abs()]
)
def test_the_absolute_error_finds_the_weighted_median(loss):
    model = TrainlibRegressor(linear, loss=loss, lr=0.1, max_epochs=60, **PLAIN)
    model.fit(np.zeros((3, 1)), [0, 2, 50], sample_weight=[1, 3, 1])
    assert model.predict([[0]]) == pytest.approx(2, abs=0.15)


def test_a_loss_of_the_users_gets_the_targets_own_units():
    seen = []

    def loss(output, targets):
        seen.append((output.mean().item(), targets.mean().item()))
        return F.mse_loss(output, targets)

    model = TrainlibRegressor(loss=loss, max_epochs=1).fit(X, SPEND)
    np.testing.assert_allclose(seen, SPEND.mean(), rtol=0.05)
    with pytest.raises(ValueError, match="return a value for each row"):
        model.fit(X, SPEND, sample_weight=np.arange(300))


def test_a_warm_start_goes_on_as_one_longer_fit():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 2))
    model = TrainlibRegressor(linear, lr=0.1, max_epochs=3, warm_start=True, **PLAIN)
    expected = clone(model).set_params(max_epochs=6).fit(x, y).predict(x)
    np.testing.assert_allclose(model.fit(x, y).fit(x, y).predict(x), expected, atol=1e-6)
    with pytest.raises(ValueError, match="warm_start=False"):
        model.fit(x, y[:, 0])


def test_a_warm_start_keeps_its_split_categories_and_classes():
    calls = []
    model = TrainlibClassifier(warm_start=True, max_epochs=4, scoring=held_out_by(calls))
    first = model.fit(X, CHURN).history_["val_ema/score"]
    model = pickle.loads(pickle.dumps(model.set_params(scoring=None)))
    model.set_params(scoring=held_out_by(calls)).fit(X[X.columns[::-1]], CHURN)
    assert model.history_["val_ema/score"][0] == pytest.approx(max(first))
    assert len({tuple(each) for each in calls}) == 1
    before, part = model.predict_proba(X), (X.city != "Lyon") & (CHURN == "yes")
    model.set_params(scoring=None, lr=0).fit(X[part], CHURN[part])
    np.testing.assert_allclose(model.predict_proba(X), before)
    with pytest.raises(ValueError, match="'maybe', not among the classes"):
        model.fit(X, CHURN.replace("yes", "maybe"))


@pytest.mark.parametrize("has_groups", [False, True])
def test_a_warm_start_keeps_each_row_on_its_side_in_a_shuffled_rolling_frame(has_groups):
    calls, frame = [], X.assign(row=X.index)
    model = TrainlibClassifier(warm_start=True, max_epochs=1, random_state=0)

    def held_out_of(rows):
        model.set_params(scoring=held_out_by(calls))
        model.fit(rows, CHURN[rows.index], groups=rows.index % 40 if has_groups else None)
        return set(calls[-1])

    first = held_out_of(frame[:200])
    model = pickle.loads(pickle.dumps(model.set_params(scoring=None)))
    second = held_out_of(frame[50:].sample(frac=1, random_state=0))
    assert second - set(range(200, 300)) == first - set(range(50)) and max(second) >= 200
    if has_groups:
        assert {row % 40 for row in second} == {row % 40 for row in first}
    with pytest.raises(ValueError, match="all on one side"):
        held_out_of(frame[:200].drop(index=list(first)))
    with pytest.raises(ValueError, match="module__hidden has changed"):
        model.set_params(module__hidden=4).fit(frame, CHURN)


def test_held_out_rows_and_rows_of_no_weight_reach_no_statistic():
    calls, weights = [], np.arange(300) % 3

    def fitted(frame, y):
        def scorer(model, rows, labels, sample_weight):
            return calls.append(rows.index) or 0

        model = TrainlibRegressor(scoring=scorer, max_epochs=1, random_state=0)
        return model.fit(frame, y, sample_weight=weights)

    model = fitted(X, SPEND)
    used = weights * ~X.index.isin(calls[-1])
    repeated = SPEND.repeat(used)
    assert model.module_[-1].mean.item() == pytest.approx(repeated.mean())
    assert model.module_[-1].scale.item() == pytest.approx(repeated.std(ddof=0))
    other = fitted(X.assign(income=X.income.where(used > 0, 1e7)), SPEND.where(used > 0, -999))
    np.testing.assert_allclose(other.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("kind", "y", "setting", "values"),
    [
        (TrainlibClassifier, CHURN, "loss", [None, nn.NLLLoss(), nn.BCEWithLogitsLoss()]),
        (TrainlibClassifier, CHURN, "optimizer", ["Adam", "adam", torch.optim.Adam]),
        (TrainlibRegressor, SPEND * 1e-11, "loss", [None, nn.MSELoss(), F.mse_loss]),
        (TrainlibRegressor, SPEND * 1e-11, "loss", ["absolute_error", nn.L1Loss]),
    ],
)
def test_other_names_for_one_setting_give_one_model(kind, y, setting, values):
    models = [kind(max_epochs=2, random_state=0, **{setting: v}).fit(X, y) for v in values]
    first, *others = (getattr(each, "predict_proba", each.predict)(X) for each in models)
    np.testing.assert_allclose(others, [first] * len(others), rtol=1e-4)


@pytest.mark.parametrize("loss", [nn.PoissonNLLLoss(), nn.PoissonNLLLoss(log_input=False)])
def test_a_poisson_loss_predicts_the_mean_counts(loss):
    model = TrainlibRegressor(linear, loss=loss, lr=0.1, max_epochs=80, **PLAIN)
    model.fit(np.array([[-1], [-1], [1], [1]]), [0, 2, 3, 7])
    np.testing.assert_allclose(model.predict([[-1], [1]]), [1, 5], rtol=1e-2)


@pytest.mark.parametrize(("dtype", "plain"), [("Int64", np.int64), ("boolean", bool)])
def test_nullable_labels_keep_their_type(dtype, plain):
    model = TrainlibClassifier(max_epochs=1).fit(X, (CHURN == "yes").astype(dtype))
    assert model.classes_.dtype == model.predict(X).dtype == plain


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, ["yes"] * 300, "y has one class, 'yes'"),
        ({"scoring": "roc_auc"}, X.index < 1, "held-out rows are all of one class"),
        ({"loss": nn.BCEWithLogitsLoss()}, X.city, "is for two classes, and y has 3"),
        ({"loss": nn.BCELoss()}, CHURN, "use BCEWithLogitsLoss"),
    ],
)
def test_labels_that_do_not_suit_are_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        TrainlibClassifier(**settings).fit(X, y)


def test_optimizer_settings_reach_the_optimizer_and_a_clone():
    seen = []

    class Watcher(Callback):
        def on_gradients(self, trainer, optimizer):
            seen.append((type(optimizer), *map(optimizer.param_groups[0].get, ["lr", "momentum"])))

    model = TrainlibClassifier(optimizer="SGD", optimizer__lr=0.5, callbacks=[Watcher()])
    clone(model.set_params(optimizer__momentum=0.25, max_epochs=1)).fit(X, CHURN)
    assert set(seen) == {(torch.optim.SGD, 0.5, 0.25)}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["churn.pt2", "churn.onnx"])
def test_an_exported_classifier_scores_a_raw_frame_as_predict_does(file):
    model = TrainlibClassifier(**QUICK).fit(X, CHURN)
    model.export(file)
    found = trainlib.load(file).predict(NEXT_WEEK)
    assert list(found) == ["churn", "probability_no", "probability_yes"]
    assert found["churn"].tolist() == model.predict(NEXT_WEEK).tolist()
    np.testing.assert_allclose(found.iloc[:, 1:], model.predict_proba(NEXT_WEEK), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y", "columns"),
    [
        (TrainlibRegressor(), SPEND, ["spend"]),
        (TrainlibRegressor(linear), pd.DataFrame({"a": SPEND, "b": -SPEND}), ["a", "b"]),
        (TrainlibClassifier(), pd.get_dummies(CHURN, dtype=int), ["no", "yes"]),
        (TrainlibClassifier(), np.where(CHURN == "yes", 7, 3), ["prediction"]),
    ],
)
def test_every_kind_of_target_is_exported(model, y, columns):
    model.set_params(**QUICK).fit(X, y).export("model.pt2")
    found = trainlib.load("model.pt2").predict(pl.from_pandas(X))[columns].to_numpy()
    np.testing.assert_allclose(found, model.predict(X).reshape(300, -1), rtol=1e-6)


@pytest.mark.slow
def test_a_model_of_an_array_is_exported_for_arrays():
    x = X[["income"]].to_numpy()
    model = TrainlibRegressor(**QUICK).fit(x, SPEND)
    model.export("model.pt2")
    np.testing.assert_allclose(trainlib.load("model.pt2").predict(x)[:, 0], model.predict(x), 1e-6)
