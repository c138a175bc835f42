"""Values reach a batch as they were meant, or an error names the column and the value."""

import string
import unicodedata
from contextlib import contextmanager

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from trainlib import ArrayDataset, SequenceDataset, ShardedDataset, WindowDataset

libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
STAMPS = [1700000001, 1700000050]


@contextmanager
def refused(*words):
    with pytest.raises(ValueError, match="; ") as error:
        yield
    assert all(word in str(error.value) for word in words), error.value


@libraries
@pytest.mark.parametrize(
    ("column", "words"),
    [
        (["3750", "4500", "900", "?"], ["'?'"]),
        (["?", "?", "?", "?", "1.5", "2"], ["'?'"]),
        (["1", "1", "1", "nan"], ["'nan'"]),
        (["3750", "4500", "900"], ["numbers as text"]),
        (["3750", "?"] * 9, ["'?'"]),
        (["3750", "4500", "unknown"] * 9, ["'unknown'"]),
        (["980", "1,200", "15,000"] * 9, ["'1,200'"]),
        (["3,5", "4,25"], ["'3,5'"]),
        (["$5", "$12"], ["'$12'"]),
        (["5%", "12%", "#N/A"], ["'#N/A'"]),
        (1.7e9 + np.arange(100), ["1700000000", "1700000001"]),
        (np.append(1.7e9 + np.arange(50_000), 0), ["1700000000"]),
        (["Adelie", "Gentoo", "adelie "], ["'Adelie', 'adelie '"]),
        (["New York", "New  York"], ["'New  York'"]),
        (np.array([1, 2**63 + 5], np.uint64), [str(2**63 + 5)]),
        ([1.0, -1e39], ["-1e+39", "-inf"]),
        (np.array(STAMPS, float), ["1700000001", "1700000050"]),
    ],
)
def test_an_odd_value_in_a_column_is_refused(library, column, words):
    with refused("column 'mass'", *words):
        ArrayDataset.from_frame(library.DataFrame({"mass": column}), labels="mass")


@pytest.mark.parametrize("column", [["3", "4", "?"], ["cat", "Cat"]])
def test_categories_are_checked_and_listed_classes_are_not(column):
    frame = pd.DataFrame({"y": column}, dtype="category")
    data = ArrayDataset.from_frame(frame, labels="y", classes={"labels": column})
    assert [item["labels"] for item in data] == list(range(len(column)))
    with refused(repr(column[-1])):
        ArrayDataset.from_frame(frame, labels="y")


def test_listed_classes_take_in_their_other_spellings():
    frame = pd.DataFrame({"y": ["Gentoo", "adelie", "Adelie ", "Adelie"]})
    data = ArrayDataset.from_frame(frame, labels="y", classes={"labels": ["Adelie", "Gentoo"]})
    assert data.batch(range(4))["labels"].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("dtype", [None, "category"])
def test_unicode_forms_are_one_class_one_series_and_one_group(dtype):
    names = [unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD")] + ["Bern"] * 2
    frame = pd.DataFrame({"city": pd.Series(names, dtype=dtype), "day": [0, 1] * 2, "x": 1.0})
    data = ArrayDataset.from_frame(frame, labels="city")
    assert data.batch(range(4))["labels"].tolist() == [1, 1, 0, 0]
    columns = {"time": "day", "series": "city", "inputs": "x", "targets": "x"}
    assert len(WindowDataset.from_frame(frame, **columns, lookback=1)) == 2
    with pytest.raises(ValueError, match="2 groups"):
        data.kfold(3, groups=names)


@pytest.mark.parametrize("text", [["1", "2", "3"], ["sun", "rain", "sun"]])
def test_a_series_is_numbered_only_if_it_is_categorical(text):
    frame, columns = pd.DataFrame({"t": range(3), "x": text}), {"inputs": "x", "targets": "x"}
    with refused(repr(text[0])):
        WindowDataset(frame["x"], 1)
    with refused("column 'x'", repr(text[0])):
        WindowDataset.from_frame(frame, time="t", **columns, lookback=1)
    assert WindowDataset(frame["x"].astype("category"), 1).classes[0] == sorted(set(text))
    assert WindowDataset(np.ones(3), 1, targets=text).classes == {1: sorted(set(text))}


@pytest.mark.parametrize("wrap", [np.asarray, np.ma.masked_invalid])
def test_nan_labels_arrive_for_a_loss_to_mask(wrap, caplog):
    (labels,) = ArrayDataset(wrap([1.0, np.nan])).batch([0, 1])
    assert torch.isnan(labels).tolist() == [False, True] and not caplog.text


def test_saturated_columns_of_a_matrix_are_mere_rounding():
    matrix = np.array([[0.3, 1e-50, 1 - 1e-9], [0.4, 2e-50, 1 - 2e-9]])
    assert ArrayDataset(matrix).batch([0])[0].tolist() == matrix[:1].astype("f").tolist()


@pytest.mark.parametrize(
    "column",
    [
        STAMPS,  # As a vector, these stay int64.
        ["0", "1", "1"],
        ["1", "2", "3"],
        ["0", "1", "2", "3+"],
        ["-1", "1"],
        ["2019", "2024"] * 2,
        ["02134", "94110"],
        list(map(str, range(1, 200))),
        ["yes", "no", "?"],
        ["+", "-"],
        ["18-25", "26-35"],
        pd.Categorical(["3", "4"], ["3", "4", "?"]),
        [5.0, 8e8, *STAMPS],
        ["cat", "dog", "7"],
        list(string.ascii_letters),
        pd.Categorical(["10", "20"]),
        np.random.default_rng(0).normal(size=20_000) * 1e9,
        [123456789.0, 5.0],
        [0.1 + 0.2, 0.3],
        [1e-60, 0.5, 0.0],
        np.zeros(0, object),
    ],
)
def test_ordinary_columns_and_mere_rounding_are_quiet(column, caplog):
    ArrayDataset.from_frame(pd.DataFrame({"y": column}), labels="y")
    assert not caplog.text


@libraries
@pytest.mark.parametrize("column", [STAMPS, [2**62 + 1, 2**62 + 2]])
def test_whole_numbers_that_merge_in_a_matrix_are_refused(library, column):
    frame = library.DataFrame({"age": range(len(column)), "time": column})
    with refused("column 'time'", f"{column[-2]} and {column[-1]}"):
        ArrayDataset.from_frame(frame, inputs=["age", "time"])


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([[0.5, 0.7], STAMPS]).T, ["1700000001", "column 1"]),
        (np.array([52.5200001, 52.5200002]), ["52.5200002"]),
        (np.array([1e-50, 2e-50]), ["2e-50"]),
        (np.array([[np.nan, 1], [1e39, np.inf]]), ["1e+39"]),
        (np.ma.masked_equal([[1, 2], [-999, 4]], -999), ["masked", "-999"]),
        (list(np.ma.masked_equal([[1, 2], [-999, 4]], -999)), ["masked", "-999"]),
    ],
)
@pytest.mark.parametrize("make", [ArrayDataset, lambda array: WindowDataset(array, 1)])
def test_a_change_in_an_array_is_refused(make, array, words):
    with refused(*words):
        make(array)


@pytest.mark.parametrize(
    ("rows", "word"),
    [(np.array([[1.0], [1e39]]), "1e+39"), (np.ma.masked_equal([[1], [-999]], -999), "-999")],
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_data_that_is_read_late_is_refused_then(is_sharded, rows, word):
    shards = ShardedDataset([1], lambda _: (rows,), lengths=[2])
    with refused(word):
        (shards if is_sharded else SequenceDataset(list(rows))).batch([0, 1])


def test_an_error_shows_the_odd_value():
    text = ["3750", "4500", "900", "800", "?"]
    for call in [
        lambda: ArrayDataset.from_frame(pd.DataFrame({"a": text}), inputs=["a"]),
        lambda: ArrayDataset.from_frame(pd.DataFrame({"a": [1, 2, 3, 4, "?"]}), labels="a"),
        lambda: ArrayDataset(pl.DataFrame({"a": text})),
        lambda: ArrayDataset(np.array([text, text]).T),
    ]:
        with pytest.raises(TypeError, match=r"holds '\?' at position 4"):
            call()


@libraries
def test_classes_may_name_a_field_that_the_frame_lacks(library, caplog):
    frame = library.DataFrame({"city": ["Lima", "Oslo"], "pet": ["cat", "dog"]})
    train = ArrayDataset.from_frame(frame, city="city", labels="pet")
    test = ArrayDataset.from_frame(frame[1:], city="city", classes=train.classes)
    assert test[0] == {"city": 1} and not caplog.text
    with pytest.raises(TypeError, match="'labels'; did you mean 'label'"):
        ArrayDataset.from_frame(frame, label="pet", classes=train.classes)


@pytest.mark.parametrize("kind", ["array", "function", "field"])
def test_a_key_that_is_spelt_in_two_ways_is_refused(kind):
    farms = ["north", "south", "east", "North "] * 5
    data = SequenceDataset([{"farm": farm} for farm in farms])
    key = {"array": farms, "function": lambda item: item["farm"], "field": "farm"}[kind]
    with refused("differ only in letter case or spaces, 'North ', 'north'"):
        data.split([0.5, 0.5], groups=key)
    with refused("'North ', 'north'"):
        data.balance(key)
