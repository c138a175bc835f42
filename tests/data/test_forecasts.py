"""Covariates, shared origins, backtests, the real future, and forecasts as frames."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from trainlib import ArrayDataset, Study, Supervised, WindowDataset

from kit.trainers import quiet

DAYS = pd.date_range("2024-01-01", periods=90)
SPANS = {("a", 1): (0, 60), ("a", 2): (3, 60), ("b", 1): (11, 60)}
COVARIATES = {"known": ["price", "promo"], "static": "kind"}


def sales(spans=SPANS):
    """`units` tells its own series and day, and so does `price`. The rows are shuffled."""
    rows = [
        (shop, item, DAYS[day], 100.0 * number + day, -100.0 * number - day, day % 2, f"k{item}")
        for number, ((shop, item), span) in enumerate(spans.items())
        for day in range(*span)
    ]
    columns = ["shop", "item", "day", "units", "price", "promo", "kind"]
    return pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=0)


def plan(first=60, stop=63):
    return sales(dict.fromkeys(SPANS, (first, stop))).drop(columns=["units", "kind"])


def windows(frame, **changes):
    columns = {"time": "day", "series": ["shop", "item"], "inputs": "units", "targets": "units"}
    return WindowDataset.from_frame(frame, **{**columns, "lookback": 5, "horizon": 3, **changes})


def whole(data):
    return data.batch(range(len(data)))


def target_days(data):
    return (whole(data)[1] % 100).long()


def as_pandas(frame):
    return frame.to_pandas() if isinstance(frame, pl.DataFrame) else frame


@pytest.fixture(params=[pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
def library(request):
    return request.param


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.linear = nn.Embedding(2, 3), nn.Linear(11, 3)

    def forward(self, inputs):
        flat = torch.cat([inputs["past"], inputs["known"].flatten(1)], 1)
        return self.linear(flat / 100) + self.kinds(inputs["static"])


# Covariates


def test_known_covers_the_horizon_and_static_the_series(library):
    data = windows(library(sales()), **COVARIATES)
    inputs, targets = whole(data)
    assert list(inputs) == ["past", "known", "static"] and len(data) == 53 + 50 + 42
    assert torch.equal(inputs["past"], targets[:, :1] + torch.arange(-5, 0))
    assert torch.equal(inputs["known"], torch.stack([-targets, targets % 2], 2))
    assert inputs["static"].tolist() == (targets[:, 0] // 100 == 1).tolist()
    assert data.classes == {"static": ["k1", "k2"]} and data.columns["known"] == ["price", "promo"]
    for same in (next(iter(DataLoader(data, 999))), whole(data.with_transform(lambda x: x))):
        torch.testing.assert_close(tuple(same), (inputs, targets))
    torch.testing.assert_close((data + data).batch([150, 1]), data.batch([5, 1]))
    inputs, _ = whole(windows(library(sales()), static=["item"]))
    assert {k: v.shape[1:] for k, v in inputs.items()} == {"past": (5,), "static": (1,)}


def test_covariates_are_taken_by_name():
    data, trainer = windows(sales(), **COVARIATES), quiet(Supervised(Net(), nn.L1Loss()))
    trainer.train(data, max_epochs=1)
    other = windows(sales().query("item == 2"), known=["promo", "price"], static="kind")
    torch.testing.assert_close(trainer.predict(other), trainer.predict(data)[53:103])
    expected = trainer.predict(data.future(plan()))[1:2]
    torch.testing.assert_close(trainer.predict(other.future(plan())), expected)


def test_categories_in_a_list_keep_their_codes_in_the_future(library):
    def with_events(frame):
        return library(frame.assign(event=np.where(frame["day"].dt.day == 3, "fair", "none")))

    lists = {"known": ["promo", "event"], "static": ["shop", "kind"]}
    data = windows(with_events(sales()), **lists, categorical=["event", "shop", "kind"])
    inputs, _ = whole(data.future(with_events(plan())))
    assert inputs["static"].tolist() == [[0, 0], [0, 1], [1, 0]]
    assert inputs["known"][:, :, 1].tolist() == [[1, 1, 0]] * 3
    assert whole(data.future(library(plan().assign(event="none"))))[0]["known"][..., 1].all()
    assert (whole(data.future(library(plan().assign(event="bar"))))[0]["known"][..., 1] == 2).all()


@pytest.mark.parametrize("known", ["event", ["event"]])
def test_a_category_that_only_the_plan_has_must_be_one_of_training(known):
    class Events(nn.Embedding):
        def forward(self, inputs):
            return super().forward(inputs["known"].long()).flatten(1)

    frame = sales().assign(event=lambda f: np.where(f["day"].dt.day == 9, "fair", "none"))
    options, model = {"known": known, "categorical": ["event"]}, Events(2, 1)
    trainer = quiet(Supervised(model, nn.L1Loss()))
    trainer.train(windows(frame, **options), max_epochs=1)
    recent = windows(frame[frame["day"] >= DAYS[55]], **options)
    assert (trainer.predict(recent.future(plan().assign(event="fair"))) == model.weight[0]).all()
    with pytest.raises(ValueError, match="holds 'strike', not among"):
        trainer.predict(recent.future(plan().assign(event="strike")))


def test_ids_that_are_numbers_become_codes(library):
    data = windows(library(sales()), static="item", categorical=["item"])
    assert data.classes == {"static": [1, 2]}
    assert whole(data.future())[0]["static"].tolist() == [0, 1, 0]


def test_weights_take_no_other_column_unless_they_are_trained_on_it():
    trainer = quiet(Supervised(Net(), nn.L1Loss()))
    trainer.train(windows(sales(), known=["price", "promo"], static="kind"), max_epochs=1)
    with pytest.raises(ValueError, match="lacks the training data's 'kind'"):
        trainer.predict(windows(sales(), known=["price", "promo"], static="item"))
    other = windows(sales(), inputs="price", **COVARIATES)
    with pytest.raises(ValueError, match="lacks the training data's 'units'"):
        trainer.predict(other)
    trainer.reset()
    trainer.train(other, max_epochs=1)
    assert trainer.predict(other).shape == (145, 3)


def test_a_changed_covariate_makes_another_run():
    def train(frame):
        trainer = quiet(Supervised(Net(), nn.L1Loss()), chkpt_dir="chkpt")
        trainer.train(windows(frame, **COVARIATES), max_epochs=1, resume_latest=True)
        return trainer.session.name

    changed = sales().replace({"price": {-13.0: 1.0}})
    assert train(sales()) == train(sales()) != train(changed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known": ["promo", "units"]}, "'units' is both a target and known"),
        ({"static": ["item", "promo"]}, r"'promo' is static, but changes within .* \('a', 1\)"),
        ({"known": "Promo"}, "did you mean 'promo'"),
        ({"series": ["shop"]}, "the series 'a' has several rows"),
        ({"origins": "last"}, "origins must be one of"),
    ],
)
def test_columns_that_cannot_be_used_say_why(options, message, library):
    with pytest.raises(ValueError, match=message):
        windows(library(sales()), **options)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (sales().set_index("day"), r"in the index, so call reset_index\(\)"),
        (sales().set_index("day").rename_axis(None), r"reset_index\(\) makes a column"),
        (pd.concat([sales(), plan()]), r"'units' is missing in the last row.*future\(known="),
        (sales().replace({"price": {-9.0: np.nan}}), "'price' has 1 missing.*drop those rows$"),
        (sales().assign(day="Apr-50"), "'Apr-50', whose century is not known"),
        (
            pd.concat(
                [sales(), sales().query("units == 9").assign(day=pd.Timestamp("2024-01-10 00:05"))]
            ),
            r"\('a', 1\) has rows at 2024-01-10 and at 2024-01-10T00:05,",
        ),
    ],
)
def test_frames_that_cannot_be_used_say_what_to_do(frame, message):
    with pytest.raises(ValueError, match=message):
        windows(frame, known=["price"])


# Origins


def test_series_share_their_origins_though_they_begin_apart_or_lack_a_row():
    frame = sales().query("units != 120")
    firsts = whole(windows(frame, stride=7))[1][:, 0].tolist()
    days = [range(5, 58, 7), [12, 26, 33, 40, 47, 54], range(19, 58, 7)]
    assert firsts == [100 * number + day for number, own in enumerate(days) for day in own]
    assert set(target_days(windows(frame, stride=7, gaps="ignore"))[:, 0].tolist()) == {*days[0]}
    assert target_days(windows(sales(), stride=7, origins="own"))[8, 0] == 8


def test_series_of_other_calendars_lose_no_windows():
    months = pd.date_range("2024-01-01", periods=3, freq="MS")
    times = {"day": DAYS, "month": months, "later month": months[1:]}
    hours = {"even": 2 * np.arange(20), "odd": 2 * np.arange(20) + 1}
    for each, counts in ((times, {"day": 45, "month": 1}), (hours, {"even": 10, "odd": 10})):
        frame = pd.DataFrame([(k, t, 1.0) for k in each for t in each[k]], columns=[*"stx"])
        columns = {"time": "t", "series": "s", "inputs": "x", "targets": "x"}
        data = WindowDataset.from_frame(frame, **columns, lookback=1, stride=2)
        assert data.to_frame(np.zeros(len(data)))["s"].value_counts().to_dict() == counts


DIVISIONS = {
    "by the trainer": lambda data: (data, {}),
    "with few batches": lambda data: (data, {"max_eval_batches": 1, "val_frac": 0.4}),
    "split": lambda data: ((parts := data.split([0.7, 0.3]))[0], {"val_data": parts[1]}),
    "a fold, split again": lambda data: (data.with_transform(tuple).kfold(2)[1][0], {}),
    "a sum": lambda data: (data + data, {}),
}


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize("division", DIVISIONS)
def test_a_session_begun_before_origins_were_shared_resumes_with_its_windows(division, name):
    def train(steps, root, **origins):
        torch.manual_seed(0)
        trainer = quiet(Supervised(nn.Linear(5, 3), nn.L1Loss()), chkpt_dir=root, seed=0)
        data, options = DIVISIONS[division](windows(sales(), stride=2, **origins))
        options |= {"session_name": name, "resume_latest": True, "batch_size": 4}
        trainer.train(data, max_steps=steps, **options)
        return trainer.estimator.model.weight.tolist(), trainer.history[-1]["val/loss"]

    train(5, "broken", origins="own")
    assert train(30, "broken") == train(30, "whole", origins="own") != train(30, "new")


# Backtests


@pytest.mark.parametrize("gap", [0, 2])
@pytest.mark.parametrize("kind", ["frame", "sum", "array"])
def test_backtests_take_the_last_blocks(kind, gap):
    data = {
        "frame": windows(sales()),
        "sum": sum(windows(rows) for _, rows in sales().groupby("shop")),
        "array": WindowDataset(torch.arange(-9.0, 60)[9:], 5, 3),
    }[kind]
    days, folds = target_days(data), data.kfold(3, test_length=7, gap=gap)
    for start, (train, val) in zip((39, 46, 53), folds, strict=True):
        is_inside = (days[:, 0] >= start) & (days[:, -1] < start + 7)
        assert val.indices.tolist() == np.flatnonzero(is_inside).tolist()
        assert train.indices.tolist() == np.flatnonzero(days[:, -1] + gap < start).tolist()
    quiet(Supervised(nn.Linear(5, 3), nn.L1Loss())).train(train, val_data=val, max_epochs=1)
    ((_, inner),) = train.kfold(1, test_length=3)
    assert target_days(inner).unique().tolist() == [50 - gap, 51 - gap, 52 - gap]


def test_a_backtest_with_a_stride_forecasts_each_time_once():
    data = windows(sales(), stride=3)
    study = Study(lambda: Supervised(nn.Linear(5, 3), nn.L1Loss()), verbose=False)
    folds = data.kfold(2, test_length=6)
    study.train(data, folds=folds, max_epochs=1)
    frame = data.to_frame(study.out_of_fold()).dropna()
    assert sorted(frame["day"]) == list(DAYS[47:59].repeat(3))


@pytest.mark.parametrize("kind", ["subset", "copies"])
def test_a_study_takes_the_parts_of_any_dataset_as_folds(kind):
    def study(folds):
        result = Study(lambda: Supervised(nn.Linear(1, 1), nn.L1Loss()), verbose=False)
        result.train(data, folds=folds, max_epochs=1)
        return result.out_of_fold()

    rows = ArrayDataset(torch.arange(40.0)[:, None], torch.ones(40, 1))
    data = rows.subset(range(39, 9, -1) if kind == "subset" else [*range(20), *range(10)])
    torch.testing.assert_close(study(data.kfold(2)), study(2))
    train, test = data.split([0.5, 0.5])
    for pair in ((train.with_transform(tuple), test), rows.split([0.5, 0.5])):
        with pytest.raises(ValueError, match="no plain part"):
            study([pair])


@pytest.mark.parametrize("shift", ["one row", "one series", "weeks"])
def test_times_within_one_step_count_as_one_in_a_backtest(shift):
    frame = sales()
    if shift == "weeks":
        frame["day"] = DAYS[0] + 7 * (frame["day"] - DAYS[0])
    rows = frame["units"] == 57 if shift == "one row" else frame["shop"] == "b"
    frame.loc[rows, "day"] += pd.Timedelta("1D" if shift == "weeks" else "5min")
    for start, (train, val) in zip((54, 57), windows(frame).kfold(2, test_length=3), strict=True):
        assert target_days(val).tolist() == [[start, start + 1, start + 2]] * 3
        assert target_days(train).max() == start - 1


def test_a_row_is_known_in_another_frame_by_its_series_and_time():
    def train(val, data=None):
        trainer = quiet(Supervised(nn.Linear(5, 3), nn.L1Loss()))
        trainer.train(data or windows(early), val_data=val, max_epochs=1)
        return trainer.history[-1]["val/loss"] > 0

    frame = sales()
    early = frame[frame["day"] < DAYS[40]]
    for library in (pd.DataFrame, pl.from_pandas):
        with pytest.raises(ValueError, match="3 of the 57 validation windows have targets among"):
            train(windows(library(frame[frame["day"] >= DAYS[34]])))
    assert train(windows(frame[frame["day"] >= DAYS[35]])) and train(windows(early))
    assert train(windows(early.assign(shop=early["shop"] + "2")))
    one = early.query("shop == 'b'")
    other = one.assign(units=one["units"] + one["promo"])
    assert train(windows(other, series=None), windows(one, series=None))


def test_backtests_that_cannot_be_made():
    with pytest.raises(ValueError, match="at least the horizon"):
        windows(sales()).kfold(2, test_length=2)
    with pytest.raises(ValueError, match="leave no window to train on"):
        windows(sales()).kfold(2, test_length=27)
    with pytest.raises(ValueError, match="needs a WindowDataset"):
        ArrayDataset(np.ones(50)).kfold(2, test_length=5)


# Frames


VIEWS = {
    "whole": lambda data: data,
    "fold": lambda data: data.kfold(2, test_length=5)[0][1],
    "shuffled": lambda data: data.with_transform(tuple).subset([90, 2, 2, 140]),
    "sum": lambda data: (data.subset([7, 60]) + data).subset([100, 1, 5, 0]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_frame_of_any_view_joins_the_original(view, library):
    given = library(sales())
    data = VIEWS[view](windows(given))
    past, targets = whole(data)
    frame = data.to_frame(past[:, -1:] + torch.tensor([0.25, 0.5, 0.75]))
    assert type(frame) is type(given) and frame["day"].dtype == given["day"].dtype
    assert list(frame.columns) == ["shop", "item", "day", "origin", "prediction", "target"]
    frame = as_pandas(frame).merge(sales(), "left")
    assert frame["target"].tolist() == frame["units"].tolist() == targets.flatten().tolist()
    ahead = (frame["day"] - frame["origin"]).dt.days
    assert ahead.tolist() == [1, 2, 3] * len(data)
    assert (frame["prediction"] == frame["units"] - ahead + ahead / 4).all()


def test_several_targets_quantiles_and_classes_get_their_columns(library):
    data = windows(library(sales()), targets=["units", "price"])
    frame = as_pandas(data.to_frame(whole(data)[1]))
    assert (frame["prediction_price"] == frame["target_price"]).all()
    assert (frame["prediction_units"] == -frame["target_price"]).all()
    data = windows(library(sales()), targets="kind", horizon=1)
    frame = data.to_frame(torch.tensor([1, 2], dtype=torch.bfloat16).expand(len(data), 2))
    assert [set(frame[name]) for name in frame.columns[4:]] == [{1}, {2}, {"k1", "k2"}]


def test_quantiles_of_several_targets_and_a_dict_of_outputs_get_their_columns():
    data = windows(sales(), targets=["units", "price"])
    targets = whole(data)[1]
    frame = data.to_frame(targets[..., None] + torch.arange(3))
    both = (data + data).to_frame({"low": targets.repeat(2, 1, 1) - 1})
    for name in ("units", "price"):
        assert (both[f"low_{name}"] == both[f"target_{name}"] - 1).all()
        for n in range(3):
            assert (frame[f"prediction_{name}_{n}"] == frame[f"target_{name}"] + n).all()
    frame = windows(sales()).to_frame({"p10": targets[..., 1], "p90": targets[..., 0]})
    assert (frame["p90"] == frame["target"]).all() and (frame["p10"] == -frame["target"]).all()


def test_outputs_that_do_not_fit_say_why():
    data = windows(sales())
    with pytest.raises(ValueError, match="the very view"):
        data.to_frame(torch.zeros(7, 3))
    with pytest.raises(ValueError, match=r"need \(145, 3\)"):
        data.to_frame(torch.zeros(145, 2, 3))
    with pytest.raises(TypeError, match="pass one tensor"):
        data.to_frame((torch.zeros(145, 3),))
    with pytest.raises(TypeError, match="from_frame"):
        WindowDataset(torch.zeros(9), 3).to_frame(torch.zeros(6))
    with pytest.raises(ValueError, match="adds a column 'origin'"):
        flights = sales().rename(columns={"shop": "origin"})
        windows(flights, series=["origin", "item"]).to_frame(torch.zeros(145, 3))


# The future


@pytest.mark.parametrize("known", [plan(), plan(40, 80)], ids=["horizon", "more"])
def test_the_future_is_the_window_that_later_rows_will_give(known, library):
    future = windows(library(sales()), **COVARIATES).future(library(known))
    later = windows(library(sales({k: (a, 63) for k, (a, _) in SPANS.items()})), **COVARIATES)
    ((_, last),) = later.kfold(1, test_length=3)
    torch.testing.assert_close(whole(future)[0], whole(last)[0])
    assert whole(future)[1].isnan().all()
    outputs = quiet(Supervised(Net(), nn.L1Loss())).predict(future)
    expected = as_pandas(last.to_frame(outputs)).drop(columns="target")
    pd.testing.assert_frame_equal(as_pandas(future.to_frame(outputs)), expected)


def test_each_series_goes_on_from_its_own_end_if_it_has_a_lookback(caplog):
    spans = {**SPANS, ("ended", 1): (0, 20), ("new", 1): (55, 60), ("newer", 1): (56, 60)}
    frame = sales(spans).query("units != 157")
    future = windows(frame).future()
    firsts = future.to_frame(torch.zeros(4, 3))[::3]
    assert firsts["shop"].tolist() == ["a", "b", "ended", "new"]
    assert firsts["day"].tolist() == list(DAYS[[60, 60, 20, 60]])
    assert whole(future)[0][:, -1].tolist() == [59, 259, 319, 459]
    assert "get no forecast: ('a', 2), ('newer', 1)" in caplog.text
    assert len(windows(sales({**SPANS, ("ended", 1): (0, 20)})).future(plan())) == 3
    assert "in known, and get no forecast: ('ended', 1)" in caplog.text
    assert len(windows(sales().query("shop == 'a'")).future(plan())) == 2
    assert "no history, and get no forecast: ('b', 1)" in caplog.text


@pytest.mark.parametrize("end", [20, 59])
def test_a_series_that_ends_early_does_not_block_a_calendar(end, caplog):
    data = windows(sales({**SPANS, ("a", 2): (3, end)}), known="promo")
    future = data.future(pd.DataFrame({"day": DAYS[60:63], "promo": [7, 8, 9]}))
    assert whole(future)[0]["past"][:, -1].tolist() == [59, 259]
    assert "get no forecast: ('a', 2)" in caplog.text


def test_the_rows_of_a_lookback_are_enough_to_forecast_but_not_to_train():
    frame = sales()
    recent = windows(frame[frame["day"] >= DAYS[55]], **COVARIATES)
    expected = whole(windows(frame, **COVARIATES).future(plan()))[0]
    torch.testing.assert_close(whole(recent.future(plan()))[0], expected)
    with pytest.raises(ValueError, match=r"only for future.*no series has 8 rows"):
        recent.kfold(2)


def test_a_plan_may_spell_its_series_otherwise(library):
    known = plan().astype({"item": str})
    known["shop"] = known["shop"].where(known["promo"] == 0, known["shop"].str.upper() + " ")
    future = windows(library(sales()), known="price").future(library(known))
    assert (-whole(future)[0]["known"][:, 1]).tolist() == [61, 161, 261]


def test_a_calendar_holds_for_all_series_and_may_spell_its_dates_otherwise(library):
    calendar = pd.DataFrame({"day": DAYS.strftime("%Y/%m/%d"), "promo": np.arange(90.0)})
    future = windows(library(sales()), known="promo").future(library(calendar))
    assert whole(future)[0]["known"].tolist() == [[60, 61, 62]] * 3
    assert future.to_frame(torch.zeros(3, 3))["day"].to_list() == list(DAYS[60:63]) * 3


@pytest.mark.parametrize(
    ("known", "message"),
    [
        (None, "needs 'price', 'promo' over the horizon"),
        (plan(60, 62), r"2 rows after the last of the series \('a', 1\)"),
        (plan().query("shop == 'a'"), r"0 rows after the last of the series \('b', 1\)"),
        (plan(60, 64).query("price != -161"), r"\('a', 2\) steps from 2024-03-01"),
        (plan().assign(day=lambda f: f["day"] - pd.Timedelta("12h")), "to 2024-02-29T12"),
        (plan().assign(day=lambda f: f["day"].dt.tz_localize("CET")), "same type and time zone"),
        (plan().assign(day=lambda f: f["day"].dt.day), "same type"),
        (plan().drop(columns="item"), "several rows at the time"),
        (plan().drop(columns="promo"), "no column 'promo'"),
        (plan().assign(price=np.nan), "'price' has 9 missing"),
        (plan()[:0], "no rows"),
        (plan(61, 64), "from 2024-02-29 to 2024-03-02,"),
        (plan().query("item == 1").rename(columns={"item": "Item "}), "'Item ' seems to name"),
        (plan().query("shop == 'a'").rename(columns={"shop": "outlet"}), "'outlet' seems to name"),
        (plan().query("shop == 'a'").set_index("shop"), "reset_index"),
    ],
)
def test_known_rows_that_do_not_give_the_horizon_say_why(known, message):
    with pytest.raises(ValueError, match=message):
        windows(sales(), **COVARIATES).future(known)


def dates(first, count, freq, **more):
    return pd.date_range(first, periods=count, freq=freq, **more)


def following(times, known=None, horizon=5, **options):
    frame = times if isinstance(times, pl.DataFrame) else pd.DataFrame({"t": times, "x": 1.0})
    columns = {"time": "t", "inputs": "x", "targets": "x", "lookback": 2, "horizon": horizon}
    future = WindowDataset.from_frame(frame, **columns, **options).future(known)
    result = future.to_frame(torch.zeros(1, horizon))
    assert result["origin"].to_list() == frame["t"].to_list()[-1:] * horizon
    assert result["t"].dtype == frame["t"].dtype
    return result["t"].to_list()


HOURS = dates("2024-03-04", 24 * 28 + 13, "h")
OFFICE = HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17) & (HOURS.day_of_week < 5)]
MONTHS = dates("2020-01-01", 51, "MS")
CALENDARS = {
    **{freq: dates("2021-01-01", 42, freq) for freq in ("D", "B", "W", "28D", "15min", "3D")},
    **{freq: dates("2021-01-01", 42, freq) for freq in ("MS", "ME", "BME", "BMS", "QE", "YS")},
    **{f"period {f}": pd.period_range("2021", periods=40, freq=f) for f in "hDWMQY"},
    **{form: MONTHS.strftime(form) for form in ("%Y-%m", "%b %Y", "%d/%B/%Y", "%Y%m")},
    **{form: DAYS[:62].strftime(form) for form in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y")},
    "quarters as text": pd.period_range("2001Q1", periods=40, freq="Q").astype(str),
    "months in capitals": MONTHS.strftime("%b %Y").str.upper(),
    "weeks as text": dates("2020-06-01", 33, "7D").strftime("%G-W%V"),
    "business days and an old hole": dates("2022-01-03", 330, "B").delete(9),
    "the 30th": [pd.Timestamp("2023-03-30") + pd.DateOffset(months=n) for n in range(14)],
    "no Sundays": DAYS[DAYS.day_of_week < 6],
    "an outage": DAYS.delete(range(20, 45)),
    "business days and an outage": dates("2024-01-01", 82, "B").delete(range(20, 45)),
    "date objects": DAYS.date,
    "office hours": OFFICE,
    "office hours as the clocks change": OFFICE.tz_localize("CET"),
    "days as the clocks change": dates("2024-03-01", 34, "D", tz="CET"),
    "hours as the clocks change": dates("2024-10-25", 54, "h", tz="CET"),
    "hours as text": HOURS.astype(str),
    "months as numbers": MONTHS.strftime("%Y%m").astype(int),
    "days as numbers": DAYS[:62].strftime("%Y%m%d").astype(int),
    "weeks as numbers": dates("2020-06-01", 33, "7D").strftime("%G%V").astype(int),
    "years": np.arange(1990, 2030),
    "counts": np.arange(0, 90, 3, dtype=np.uint8),
    "counts that look like years": np.arange(2170, 2205),
    "counted business days": (dates("2024-01-01", 42, "B") - DAYS[0]).days,
    "counts as text": np.arange(40).astype(str),
    "tenths": np.arange(60) / 10,
    "durations": HOURS - HOURS[0],
}


@pytest.mark.parametrize("name", CALENDARS)
def test_the_future_has_the_times_that_really_follow(name):
    times = pd.Series(CALENDARS[name])
    assert following(times[:-5]) == times[-5:].tolist()
    assert following(times[:-5], pd.DataFrame({"t": times[-5:]})) == times[-5:].tolist()
    if "period" not in name:
        frame = pl.from_pandas(pd.DataFrame({"t": times, "x": 1.0}))
        assert following(frame[:-5]) == frame["t"][-5:].to_list()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (dates("2024-01-01", 60, "B").delete([10, 56]), "holidays, the first after 2024-01-12"),
        (dates("2024-01-01", 40, "SMS"), "not evenly spaced"),
        (np.random.default_rng(0).uniform(0.9, 1.1, 40).cumsum(), "not evenly spaced"),
        (OFFICE[:29], "too short to show"),
    ],
)
def test_times_that_keep_no_rule_must_be_given(times, message):
    with pytest.raises(ValueError, match=rf"column 't'.*{message}.*future\(known=frame\)"):
        following(times[:-5])
    assert following(times[:-5], pd.DataFrame({"t": times})) == times[-5:].tolist()


def test_text_that_cannot_be_written_on_is_refused():
    with pytest.raises(ValueError, match="holds 'March 30, 2024', and later times cannot be"):
        following(DAYS.strftime("%B %d, %Y"))


def test_a_hole_in_one_series_is_no_holiday():
    frame = sales(dict.fromkeys(SPANS, (0, 60))).query("day.dt.day_of_week < 5 and units != 109")
    days = windows(frame).future().to_frame(torch.zeros(3, 3))["day"]
    assert days.tolist() == list(pd.bdate_range(DAYS[60], periods=3)) * 3


def test_a_new_series_follows_the_calendar_of_the_others_and_each_rate_goes_on():
    days, months = dates("2024-01-01", 30, "B"), dates("2024-01-01", 12, "MS")
    for times in ({"old": days, "new": days[-5:]}, {"daily": DAYS, "monthly": months}):
        frame = pd.DataFrame([(k, t, 1.0) for k in times for t in times[k]], columns=[*"stx"])
        columns = {"time": "t", "series": "s", "inputs": "x", "targets": "x"}
        future = WindowDataset.from_frame(frame, **columns, lookback=2).future()
        found = future.to_frame(np.zeros(2)).set_index("s")["t"].to_dict()
        assert found == {name: each[-1] + each.freq for name, each in times.items()}
