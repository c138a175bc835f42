"""Dates are read as they are written, windows cross no gap, and splits do not look ahead."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from trainlib import ArrayDataset, WindowDataset

DAYS = pd.date_range("2023-12-01", periods=150)
WEEKDAYS = pd.bdate_range("2024-01-01", periods=150)
MONTHS = pd.date_range("1949-01-01", periods=60, freq="MS")
HOURS = pd.date_range("2024-03-01", periods=1200, freq="h")
OFFICE = HOURS[(HOURS.hour >= 8) & (HOURS.hour < 18) & (HOURS.day_of_week < 5)]
RNG = np.random.default_rng(0)


def windows(times, rows=slice(None), **options):
    """The values count the times, and the frame has the chosen rows in random order."""
    frame = pd.DataFrame({"t": times, "x": range(len(times))}).iloc[rows]
    columns = {"time": "t", "inputs": "x", "targets": "x", "lookback": 3}
    data = WindowDataset.from_frame(frame.sample(frac=1, random_state=0), **columns, **options)
    return torch.cat(data.batch(range(len(data))), 1).tolist()


def runs(rows):
    return [list(range(at, at + 4)) for at in rows if {*range(at, at + 4)} <= {*rows}]


SPELLINGS = [
    *(DAYS.strftime(f) for f in ("%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y")),
    DAYS.strftime("%B %d, %Y"),
    DAYS.strftime("%Y%m%d").astype(int),
    DAYS.to_period("D"),
    DAYS.tz_localize("Europe/London"),
    DAYS.date,
    *(MONTHS.strftime(f) for f in ("%Y-%m", "%b %Y", "%m/%Y", "%Y%m")),
    MONTHS.strftime("%Y%m").astype(int),
    MONTHS.to_period("M"),
    pd.period_range("2001Q1", periods=60, freq="Q").astype(str),
    pd.date_range("2019-12-02", periods=90, freq="7D").strftime("%G%V").astype(int),
    HOURS.strftime("%m/%d/%Y %I:%M %p"),
    HOURS.strftime("%Y%m%d%H").astype(int),
    HOURS.tz_localize("UTC").tz_convert("CET").astype(str),
    HOURS - HOURS[0],
    np.arange(60).astype(str),
    np.arange(60, dtype=np.uint8),
    np.arange(60) / 10,
]


@pytest.mark.parametrize("times", SPELLINGS, ids=lambda times: str(times[1]))
def test_times_are_put_in_order_and_only_windows_across_a_gap_are_left_out(times, caplog):
    everything = range(len(times))
    assert windows(times) == runs(everything)
    rows = np.delete(everything, [7, *range(20, 50)]).tolist()
    assert windows(times, rows) == runs(rows)
    assert len(windows(times, rows, gaps="ignore")) == len(rows) - 3 and not caplog.text


@pytest.mark.parametrize("times", [DAYS, HOURS, np.arange(200)])
@pytest.mark.parametrize("kind", ["random", "even"])
def test_many_dropped_rows_are_all_gaps(times, kind):
    draws = np.random.default_rng(0).random(len(times))
    rows = np.flatnonzero(draws > 0.3 if kind == "random" else np.arange(len(times)) % 10).tolist()
    assert windows(times, rows) == runs(rows)


@pytest.mark.parametrize(
    "times",
    [
        WEEKDAYS,
        WEEKDAYS.delete([10, 32, 64, 65, 74]),  # Holidays.
        (WEEKDAYS - WEEKDAYS[0]).days,
        OFFICE,
        OFFICE.tz_localize("US/Eastern"),
        OFFICE[(OFFICE.hour != 12) & (OFFICE.day != 13)],  # Lunch, and a holiday.
        HOURS[HOURS.day_of_week < 5],
        HOURS[HOURS.hour > 7],
        RNG.exponential(size=200).cumsum(),
        RNG.uniform(0.5, 1.5, size=200).cumsum(),
    ],
)
def test_nights_weekends_holidays_and_uneven_times_are_no_gaps_but_an_outage_is(times, caplog):
    assert windows(times) == runs(range(len(times))) and not caplog.text
    rows = np.delete(range(len(times)), range(50, 130)).tolist()
    assert windows(times, rows) == runs(rows)


def test_each_series_may_have_its_own_rate():
    times = [*DAYS.date, *MONTHS.date]
    frame = pl.DataFrame({"t": times, "id": [0] * 150 + [1] * 60, "x": [1.0] * 210})
    columns = {"time": "t", "series": "id", "inputs": "x", "targets": "x"}
    assert len(WindowDataset.from_frame(frame, **columns, lookback=3)) == 147 + 57


def test_times_that_cannot_be_used_say_why():
    with pytest.raises(ValueError, match="may be 1949-01-02 or 1949-02-01"):
        windows(MONTHS[:5].strftime("%m/%d/%Y")[[1, 0, 1, 1, 1]])
    with pytest.raises(ValueError, match="holds 'Total', which is no date"):
        windows([*DAYS.strftime("%Y-%m-%d"), "Total"])
    with pytest.raises(ValueError, match='gaps="ignore"'):
        windows(DAYS, np.flatnonzero(np.arange(150) % 3))


@pytest.mark.parametrize(
    "dates",
    [DAYS, DAYS.as_unit("s").asi8, *SPELLINGS[:10]],
    ids=lambda dates: str(dates[1]),
)
def test_dates_as_groups_are_cut_by_date_whatever_the_order_of_the_rows(dates, caplog):
    for days in (np.repeat(np.arange(150), 2)[::-1].copy(), RNG.permutation(300) // 2):
        data, groups = ArrayDataset(days), np.asarray(dates)[days]
        train, val = data.split([0.8, 0.2], groups=groups, shuffle=False, gap=4)
        assert (days[train.indices].max(), days[val.indices].min()) == (117, 120)
        for fold, (_, val) in enumerate(data.kfold(3, groups=groups, shuffle=False)):
            assert set(days[val.indices]) == set(range(50 * fold, 50 * fold + 50))
    assert not caplog.text


def test_other_groups_are_cut_in_the_order_of_their_rows():
    _, val = ArrayDataset(np.ones(6)).split([0.67, 0.33], groups=[9, 9, 5, 5, 1, 1], shuffle=False)
    assert val.indices.tolist() == [4, 5]


@pytest.mark.parametrize("series", [np.arange(200.0), torch.arange(200.0)])
def test_a_sum_of_windows_is_split_only_if_its_series_are_cut_alike(series, caplog):
    with pytest.raises(ValueError, match=r"unequal length.*from_frame"):
        (WindowDataset(series[:50], 3) + WindowDataset(series[50:], 3)).split([0.8, 0.2])
    with pytest.raises(ValueError, match=r"share rows.*from_frame"):
        (WindowDataset(series[:120], 3) + WindowDataset(series[80:], 3)).kfold(2)
    for table in (series.reshape(4, 50), series.reshape(50, 4).T):
        train, val = sum(WindowDataset(row, 3) for row in table).split([0.75, 0.25])
        assert (len(train), len(val)) == (4 * 33, 4 * 11) and not caplog.text
