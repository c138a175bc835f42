"""Values reach a batch as they were meant, or a message names the column and the value."""

import string

import numpy as np
import pandas as pd
import polars as pl
import pytest

from trainlib import ArrayDataset, SequenceDataset, ShardedDataset, WindowDataset

libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
STAMPS = [1700000001, 1700000050]


def assert_one_message(caplog, *words):
    (message,) = caplog.messages
    assert all(word in message for word in words), message


@libraries
@pytest.mark.parametrize(
    ("column", "words"),
    [
        (["3750", "4500", "900", "?"], ["'?'"]),
        (["?", "?", "?", "?", "1.5", "2"], ["'?'"]),
        (["1", "1", "1", "nan"], ["'nan'"]),
        (["3750", "4500", "900"], ["numbers as text"]),
        (["Adelie", "Gentoo", "adelie "], ["'Adelie', 'adelie '"]),
        (["New York", "New  York"], ["'New  York'"]),
        (np.array([1, 2**63 + 5], np.uint64), [str(2**63 + 5)]),
        ([1.0, -1e39], ["-1e+39", "-inf"]),
        (np.array(STAMPS, float), ["1700000001", "1700000050"]),
    ],
)
def test_an_odd_value_in_a_column_is_named(library, column, words, caplog):
    ArrayDataset.from_frame(library.DataFrame({"mass": column}), labels="mass")
    assert_one_message(caplog, "column 'mass'", *words)


@pytest.mark.parametrize("column", [["3", "4", "?"], ["cat", "Cat"]])
def test_categories_are_checked_and_listed_classes_are_not(column, caplog):
    frame = pd.DataFrame({"y": column}, dtype="category")
    ArrayDataset.from_frame(frame, labels="y", classes={"labels": column})
    ArrayDataset.from_frame(frame, labels="y")
    assert_one_message(caplog, repr(column[-1]))


@pytest.mark.parametrize(
    "column",
    [
        STAMPS,  # As a vector, these stay int64.
        ["0", "1", "1"],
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
@pytest.mark.parametrize("column", [STAMPS, [5, *STAMPS], [2**62 + 1, 2**62 + 2]])
def test_whole_numbers_that_merge_in_a_matrix_are_named(library, column, caplog):
    frame = library.DataFrame({"age": range(len(column)), "time": column})
    ArrayDataset.from_frame(frame, inputs=["age", "time"])
    assert_one_message(caplog, "column 'time'", f"{column[-2]} and {column[-1]}")


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([[0.5, 0.7], STAMPS]).T, ["1700000001", "column 1"]),
        (np.array([52.5200001, 52.5200002]), ["52.5200002"]),
        (np.array([1e-50, 2e-50]), ["2e-50"]),
        (np.array([[np.nan, 1], [1e39, np.inf]]), ["1e+39"]),
        (np.ma.masked_equal([[1, 2], [-999, 4]], -999), ["masked", "-999"]),
    ],
)
@pytest.mark.parametrize("make", [ArrayDataset, lambda array: WindowDataset(array, 1)])
def test_a_change_in_an_array_is_named(make, array, words, caplog):
    make(array)
    assert_one_message(caplog, *words)


@pytest.mark.parametrize(
    ("rows", "word"),
    [(np.array([[1.0], [1e39]]), "1e+39"), (np.ma.masked_equal([[1], [-999]], -999), "-999")],
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_data_that_is_read_late_warns_once(is_sharded, rows, word, caplog):
    data = ShardedDataset([1, 2], lambda _: (rows,)) if is_sharded else SequenceDataset(list(rows))
    for _ in range(3):
        data.batch(range(len(data)))
    assert_one_message(caplog, word)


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


@pytest.mark.parametrize("option", ["groups", "stratify"])
@pytest.mark.parametrize("kind", ["array", "function", "field"])
def test_a_key_that_is_spelt_in_two_ways_is_named(option, kind, caplog):
    farms = ["north", "south", "east", "North "] * 5
    data = SequenceDataset([{"farm": farm} for farm in farms])
    key = {"array": farms, "function": lambda item: item["farm"], "field": "farm"}[kind]
    data.split([0.5, 0.5], **{option: key})
    assert_one_message(caplog, "differ only in letter case or spaces, 'North ', 'north'")
