"""`WindowDataset.from_frame`, and arrays that stay in h5py and zarr files."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from trainlib import ArrayDataset, Session, Study, Supervised, WindowDataset

from kit.processes import CONTEXT
from kit.trainers import quiet

DAYS = pd.date_range("2024-01-01", periods=120)


def long_frame(spans=((0, 120), (0, 50), (70, 120), (30, 90)), seed=0):
    """A value tells its own series and day, and the rows are shuffled."""
    rows = [
        {"shop": f"s{shop}", "day": DAYS[day], "sales": 1000.0 * shop + day, "price": -float(day)}
        for shop, (start, end) in enumerate(spans)
        for day in range(start, end)
    ]
    return pd.DataFrame(rows).sample(frac=1, random_state=seed)


def windows(frame, **changes):
    columns = {"time": "day", "series": "shop", "inputs": ["sales", "price"], "targets": "sales"}
    return WindowDataset.from_frame(frame, **{**columns, "lookback": 7, "horizon": 3, **changes})


def whole(data):
    return data.batch(range(len(data)))


def target_days(data):
    return whole(data)[1] % 1000


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("kind", ["pandas", "polars", "text", "numbers", "zoned"])
def test_the_windows_are_those_of_a_loop_over_the_series(kind, stride):
    frame = given = long_frame()
    if kind == "polars":
        given = pytest.importorskip("polars").DataFrame({c: frame[c].to_list() for c in frame})
    days = frame["day"].dt
    changed = {
        "text": days.strftime(" %Y-%m-%d"),
        "numbers": days.day_of_year,
        "zoned": days.tz_localize("CET"),
    }
    data = windows(frame.assign(day=changed[kind]) if kind in changed else given, stride=stride)
    past, future = [], []
    for _, rows in frame.sort_values("day").groupby("shop"):
        for start in range(int(rows["price"].iloc[0]) % stride, len(rows) - 9, stride):
            past.append(rows[["sales", "price"]].to_numpy()[start : start + 7])
            future.append(rows["sales"].to_numpy()[start + 7 : start + 10])
    assert [each.tolist() for each in whole(data)] == [np.array(x).tolist() for x in (past, future)]
    assert data[3][0].tolist() == past[3].tolist()
    assert frame["sales"].iloc[data.target_rows].tolist() == [each[0] for each in future]
    assert data.split([0.5, 0.5])[0].columns == {0: ["sales", "price"], 1: "sales"}


@pytest.mark.parametrize("seed", range(12))
def test_every_later_target_is_after_every_earlier_one(seed):
    rng = np.random.default_rng(seed)
    spans = [(0, 120), *((start, start + 40) for start in rng.integers(0, 80, 5))]
    horizon, gap = int(rng.integers(1, 7)), int(rng.integers(0, 3))
    frame = long_frame(spans, seed)
    if seed % 2:  # Two frames that are added are cut at one time too.
        halves = frame.groupby(frame["shop"] < "s3")
        data = sum(windows(half, horizon=horizon) for _, half in halves)
    else:
        data = windows(frame, horizon=horizon)
    parts, folds = data.split([0.6, 0.2, 0.2], gap=gap), data.kfold(4, gap=gap)
    for earlier, later in [*pairwise(parts), *folds, folds[-1][0].split([0.8, 0.2], gap=gap)]:
        assert target_days(earlier).max() + gap + 1 == target_days(later).min()
    days = target_days(data)
    for train, val in folds:  # Nothing is dropped that need not be.
        assert len(train) == (days[:, -1] + gap < target_days(val).min()).sum()
    assert len(parts[2]) / len(data) == pytest.approx(0.2, abs=0.03)
    validated = np.concatenate([val.indices for _, val in folds])
    assert (
        sorted(validated) == np.flatnonzero(days[:, 0] >= target_days(folds[0][1]).min()).tolist()
    )


def test_a_batch_of_3000_series_is_one_gather_for_each_field(monkeypatch):
    shop, day = np.divmod(np.arange(3000 * 12), 12)
    data = windows(pd.DataFrame({"shop": shop, "day": day, "sales": 1.0, "price": 2.0}))
    kind, calls = type(data._series), []
    gather = kind.gather
    monkeypatch.setattr(kind, "gather", lambda *given: calls.append(1) or gather(*given))
    assert data.subset(range(0, 9000, 9)).batch(range(1000))[0].shape == (1000, 7, 2)
    assert len(calls) == 2 and "3,000 series over 12 times" in repr(data)


def test_a_study_has_rolling_origins_and_the_columns_travel():
    def build():
        return Supervised(nn.Sequential(nn.Flatten(), nn.Linear(14, 3)), nn.MSELoss())

    data, study = windows(long_frame()), Study(build, name="s", verbose=False)
    study.train(data, folds=3, max_epochs=1)
    is_missing = study.out_of_fold().isnan().any(1)
    assert target_days(data)[is_missing, 0].max() < target_days(data)[~is_missing, 0].min()
    assert Session.open(study.results[0]["session"]).columns == data.columns


@pytest.mark.parametrize("is_in_order", [True, False])
@pytest.mark.parametrize("is_frame", [True, False])
def test_given_folds_whose_windows_have_the_same_rows_are_refused(is_in_order, is_frame):
    data = windows(long_frame()) if is_frame else WindowDataset(torch.zeros(60, 1), 14, 3)
    when = target_days(data)[:, 0].numpy() if is_frame else np.arange(len(data))
    early, late = when < np.median(when), when > np.median(when)

    def build():
        layers = nn.Sequential(nn.Flatten(), nn.Linear(14, 3))
        return Supervised(layers, lambda output, y: (output - y.flatten(1)).square().mean())

    study = Study(build, chkpt_dir=None, tblog_dir=None, verbose=False)
    pair = (early, late) if is_in_order else (late, early)
    with pytest.raises(ValueError, match="rows of windows in both its parts"):
        study.train(data, folds=[pair], max_epochs=1, val_frac=0)
    study.train(data, folds=[pair], max_epochs=1, val_frac=0, allow_overlap=True)
    assert len(study.results) == 1


def test_a_gap_between_two_series_is_crossed_by_no_window(caplog):
    windows(long_frame(((0, 40), (60, 120))))
    assert not caplog.text


def test_short_series_and_windows_across_a_missing_row_are_left_out(caplog):
    caplog.set_level("INFO", "trainlib")
    frame = long_frame(((0, 40), (0, 9), (0, 40), (0, 40)))
    assert len(windows(frame[frame["sales"] != 2020])) == 31 + 21 + 31
    assert "1 series have fewer than the 10 rows of a window, and are left out: 's1'" in caplog.text
    assert "9 of 92 windows are left out" in caplog.text


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (
            lambda f: pd.concat([f, f[f["sales"] == 5]]),
            {},
            "'s0' has several rows at the time 2024-01-06",
        ),
        (lambda f: f, {"series": None}, "name the column that tells them apart"),
        (lambda f: f, {"time": "Day"}, "did you mean 'day'"),
        (lambda f: f.assign(day=f["day"].dt.strftime("day %j")), {}, "which is no date"),
        (lambda f: f.replace({"shop": {"s3": "S0 "}}), {}, "case or spaces, 'S0 ', 's0'"),
        (lambda f: f, {"gaps": "fill"}, "gaps must be one of"),
        (lambda f: f.assign(day=f["day"].where(f["sales"] != 5)), {}, "'day' has 1 missing"),
        (lambda f: f.assign(price=f["price"].where(f["sales"] != 5)), {}, "'price' has 1 missing"),
        (lambda f: f.astype({"price": object}).replace({"price": {-5.0: "?"}}), {}, r"holds '\?'"),
        (lambda f: f, {"lookback": 200}, "the longest series has 120 rows"),
        (lambda f: f[:0], {}, "the longest series has 0 rows"),
    ],
)
def test_a_frame_that_cannot_be_used_says_why(change, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        windows(change(long_frame()), **arguments)


def test_splits_that_cannot_be_made():
    data = windows(long_frame(((0, 12),)))
    with pytest.raises(ValueError, match="windows at 3 times are too few"):
        data.kfold(2)
    with pytest.raises(ValueError, match="put all series in one frame"):
        (data + WindowDataset(torch.ones(30, 2), 7, 3, targets=torch.ones(30))).split([0.5, 0.5])


X = np.random.default_rng(0).normal(size=(200, 4))
Y = X.sum(1, keepdims=True).astype(">f4")
NAMES = np.array(["cat", "dog"])[np.arange(200) % 2]


@pytest.fixture(params=["h5py", "zarr"])
def stored(request):
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        arrays = {"x": X, "y": Y, "name": NAMES.astype(np.dtypes.StringDType())}
        yield [
            library.create_array(f"{k}.zarr", data=v, chunks=(16, *v.shape[1:]))
            for k, v in arrays.items()
        ]
        return
    with library.File("data.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(16, 4), compression="gzip")
        file["y"], file["name"] = Y, NAMES.tolist()
    with library.File("data.h5") as file:
        yield file["x"], file["y"], file["name"]


def test_stored_arrays_are_read_as_they_are_needed(stored, monkeypatch):
    kind, sizes = type(stored[0]), []
    read = kind.__getitem__

    def counted(array, key, **others):
        values = read(array, key, **others)
        sizes.append(len(values) if values.dtype.kind == "f" else 0)
        return values

    monkeypatch.setattr(kind, "__getitem__", counted)
    lazy, plain = ArrayDataset(*stored), ArrayDataset(X, Y, NAMES)
    assert lazy.classes == {2: ["cat", "dog"]}
    for data in (lazy, copy.deepcopy(lazy), pickle.loads(pickle.dumps(lazy)), lazy + lazy):
        for rows in ([7, 3, 7, 199], [5, 4, 6], [0]):
            torch.testing.assert_close(data.batch(rows), plain.batch(rows))
    series = WindowDataset(stored[0], 3)
    torch.testing.assert_close((series + series).batch([9, 2]), WindowDataset(X, 3).batch([9, 2]))
    assert max(sizes) <= 32


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", CONTEXT], ids=["fork", "forkserver"])
def test_workers_read_stored_arrays(stored, context):
    """From a fork server, as after a spawn, a worker gets the data pickled and no open file."""

    def trained(data, **loading):
        torch.manual_seed(0)
        trainer = quiet(Supervised(nn.Linear(4, 1), nn.MSELoss()))
        trainer.train(data, batch_size=8, max_epochs=2, val_frac=0, dataloader_kwargs=loading)
        return trainer.history["train/loss"][1:]

    workers = {"num_workers": 2 if context == "fork" else 1, "multiprocessing_context": context}
    assert trained(ArrayDataset(*stored[:2]), **workers) == trained(ArrayDataset(X, Y))


def test_a_file_that_is_open_for_writing_cannot_be_sent_to_a_worker():
    with pytest.importorskip("h5py").File("data.h5", "w") as file:
        data = ArrayDataset(file.create_dataset("x", data=X))
        with pytest.raises(ValueError, match="with mode 'r'"):
            pickle.dumps(data)
