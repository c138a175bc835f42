"""Categorical columns and missing values, from a frame to the weights that know them by name."""

import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

from trainlib import ArrayDataset, ShardedDataset, Supervised, ZippedDataset
from trainlib.data.tables.features import Features
from trainlib.data.tables.matrices import frame_tensors

from kit.trainers import quiet

NAN = float("nan")
COLUMNS = {
    "age": [30, None, 50, 60],
    "city": ["Paris", "Lyon", None, "New York"],
    "zip": [75, 69, 10, None],
    "member": [True, None, False, True],
    "y": [0.0, 1.0, 2.0, 3.0],
}
INPUTS, CODED = ["age", "city", "zip", "member"], ["city", "zip", "member"]
MATRIX = [[30, 2, 2, 1], [NAN, 0, 1, NAN], [50, NAN, 0, 0], [60, 1, NAN, 1]]

libraries = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])


def table(frame, inputs=INPUTS, categorical=CODED, missing="keep"):
    return ArrayDataset.from_frame(
        frame, inputs=inputs, labels="y", categorical=categorical, missing=missing
    )


def assert_same(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected).float(), equal_nan=True)


def inputs_of(data):
    return data.batch(range(len(data)))["inputs"]


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs.nan_to_num().sum(1) * self.weight if self.training else inputs


def echo():
    return quiet(Supervised(Echo(), lambda out, y: out.nan_to_num().mean()), chkpt_dir="chkpt")


def trained(data):
    trainer = echo()
    trainer.train(data, max_epochs=1, val_frac=0, session_name="run")
    return trainer


def one_row(**changes):
    return {"y": [0.0], "member": [True], "zip": [75], "city": ["Paris"], "age": [1], **changes}


def raw(frame, data=None):
    features = Features.of((data or table(pd.DataFrame(COLUMNS)))._view())
    stored = Features.from_record(json.loads(json.dumps(features.to_record())))
    return frame_tensors(frame, stored, ["inputs"])["inputs"]


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
        lambda columns: pd.DataFrame(columns).astype(dict.fromkeys(CODED, "category")),
        lambda columns: pd.DataFrame(columns, dtype=object),
        pl.DataFrame,
        lambda columns: pl.DataFrame(columns, schema_overrides={"city": pl.Categorical}),
    ],
)
def test_categories_become_sorted_codes_and_gaps_nan(make):
    assert_same(inputs_of(table(make(COLUMNS))), MATRIX)
    assert_same(raw(make(COLUMNS)), MATRIX)


@libraries
def test_other_spellings_of_a_word_are_one_category(make):
    cities = ["paris ", "New  York", "Paris.", "new york"]
    data = table(make(COLUMNS | {"city": cities}))
    assert_same(inputs_of(data)[:, 1], [1, 0, 1, 0])


def test_a_declared_order_numbers_the_categories():
    sizes = ["small", "medium", "large"]
    for column in (
        pd.Series(["large", "small"], dtype=pd.CategoricalDtype(sizes, ordered=True)),
        pl.Series(["large", "small"], dtype=pl.Enum(sizes)),
    ):
        frame = column.rename("size").to_frame()
        data = ArrayDataset.from_frame(frame, inputs=["size"], categorical=["size"])
        assert_same(inputs_of(data), [[2], [0]])


@libraries
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"missing": "error"}, "'age' has 1 missing.*missing=\"keep\""),
        ({"age": [1, 2, 3, 4]}, {"missing": "error"}, "'city' has 1 missing"),
        ({}, {"missing": "drop"}, "missing must be one of"),
        ({"y": [1.0, None, 2.0, 3.0]}, {}, "'y' has 1 missing"),
        ({"age": [1.0, None, np.inf, 3.0]}, {}, "infinite values, the first at position 2"),
        ({"age": ["5", None, "1,200", "7"]}, {}, "'1,200' at position 2"),
        ({"city": ["Aa", "aa", "AA", None]}, {}, "only in letter case"),
        ({}, {"categorical": ["zip"]}, r"'Paris' at position 0.*categorical=\["),
        ({}, {"categorical": ["town"]}, "'town', which no field lists"),
    ],
)
def test_what_cannot_be_read_is_named(make, changes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        table(make(COLUMNS | changes), **options)


@libraries
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [1, 2, 2, 1]),
        ({"city": [" PARIS\u00a0"]}, [1, 2, 2, 1]),
        ({"city": ["Paris.\0"]}, [1, 2, 2, 1]),
        ({"city": ["newyork"]}, [1, 1, 2, 1]),
        ({"city": ["Rome"], "zip": [7]}, [1, NAN, NAN, 1]),
        ({"city": [" "], "age": [None]}, [NAN, NAN, 2, 1]),
        ({"zip": ["069"], "member": ["FALSE"]}, [1, 2, 1, 0]),
        ({"zip": [10.0], "member": [0]}, [1, 2, 0, 0]),
    ],
)
def test_later_data_gets_the_codes_of_the_training_data(make, changes, expected):
    later = make(one_row(**changes))
    assert_same(raw(later), [expected])
    trainer = trained(table(pd.DataFrame(COLUMNS)))
    assert_same(trainer.predict(table(later, INPUTS[::-1])), [expected])


def test_the_categories_go_with_a_checkpoint_and_through_further_training():
    trained(table(pd.DataFrame(COLUMNS)))
    later = table(pd.DataFrame(one_row(city=["New York"])), categorical=["city"])
    trainer = echo()
    trainer.load_model("latest", session="run")
    assert_same(trainer.predict(later), [[1, 1, 2, 1]])
    trainer.train(later, max_epochs=1, val_frac=0)
    assert_same(trainer.predict(table(pd.DataFrame(COLUMNS)).to("cpu")), MATRIX)


def test_by_default_an_unseen_category_is_refused():
    data = table(pd.DataFrame(one_row()), missing="error")
    later = pd.DataFrame(one_row(city=["Rome"]))
    with pytest.raises(ValueError, match="'city' holds 'Rome', not among"):
        trained(data).predict(table(later, missing="error"))
    with pytest.raises(ValueError, match="'city' holds 'Rome', not among"):
        raw(later, data)


def test_codes_are_not_taken_for_quantities():
    trainer = trained(table(pd.DataFrame(COLUMNS), categorical=["city"]))
    with pytest.raises(ValueError, match="'zip' is categorical, where the training data held"):
        trainer.predict(table(pd.DataFrame(COLUMNS)))


def test_a_spelling_that_fits_two_categories_is_refused():
    frame = pl.DataFrame({"gene": ["AA", "Aa"]}, {"gene": pl.Enum(["AA", "Aa"])})
    data = ArrayDataset.from_frame(frame, inputs=["gene"], categorical=["gene"], missing="keep")
    assert_same(raw(pd.DataFrame({"gene": ["Aa"]}), data), [[1]])
    with pytest.raises(ValueError, match="'aa', which may be any of the categories 'AA', 'Aa'"):
        raw(pd.DataFrame({"gene": ["aa"]}), data)


def codes_of(column, known):
    features = Features(columns={0: ["c"]}, categories={0: [known]}, keeps_missing=frozenset([0]))
    return (
        frame_tensors(pd.DataFrame({"c": column}), features, [0])[0][:, 0].nan_to_num(-1).tolist()
    )


@pytest.mark.parametrize(
    ("column", "known", "expected"),
    [
        (np.float32([0.3, 0.1, 0.2]), [0.1, 0.3], [1, 0, -1]),
        ([0.3, 0.1], np.float32([0.1, 0.3]).tolist(), [1, 0]),
        (["t", "F", "Yes", "no", "?"], [False, True], [1, 0, 1, 0, -1]),
        ([True, False], ["No", "Yes"], [1, 0]),
        ([0, 1], ["F", "M"], [-1, -1]),
        (range(30), ["a", "b"], [-1] * 30),
    ],
)
def test_floats_and_booleans_are_known_in_other_forms(column, known, expected):
    assert codes_of(column, known) == expected


def test_a_column_of_which_nothing_is_known_is_not_scored_in_silence(caplog):
    with pytest.raises(ValueError, match="column 'c' holds 0, 1, and none of the training data's"):
        codes_of([0, 1] * 10, ["Lyon", "Nice"])
    assert codes_of(["Rome"] * 20, ["Lyon", "Nice"]) == [-1] * 20 and not caplog.messages
    assert codes_of(["Rome", "Oslo"] * 10, ["Lyon", "Nice"]) == [-1] * 20
    assert "column 'c' holds 'Oslo', 'Rome', and none" in caplog.text


def test_a_raw_frame_needs_each_column_once():
    frame = pd.DataFrame(one_row())
    assert_same(raw(frame.rename(columns={"age": " Age"}).assign(note="x")), [[1, 2, 2, 1]])
    with pytest.raises(ValueError, match="lacks the training data's 'city'; did you mean 'citi'"):
        raw(frame.rename(columns={"city": "citi"}))
    with pytest.raises(ValueError, match="2 columns named 'age'"):
        raw(pd.concat([frame, frame[["age"]]], axis=1))
    assert raw(frame[:0]).shape == (0, 4)


def test_sums_shards_and_zips_share_one_numbering():
    frames = [pd.DataFrame(one_row(city=[city])) for city in ("Paris", "Lyon", "paris")]
    parts = [table(frames[0]), table(frames[1], INPUTS[::-1]), table(frames[2])]
    shards = ShardedDataset([0, 1, 2], parts.__getitem__, lengths=[1, 1, 1])
    for joined in (sum(parts), shards):
        assert_same(inputs_of(joined)[:, 1], [0, 1, 0])
        assert_same(trained(table(pd.DataFrame(COLUMNS))).predict(joined)[:, 1], [2, 0, 2])
        shutil.rmtree("chkpt")
    _, second = ZippedDataset(table(pd.DataFrame(COLUMNS)), parts[0]).batch([0])
    assert_same(second["inputs"], [[1, 2, 2, 1]])
    with pytest.raises(ValueError, match=r"'zip' .* is categorical in only some"):
        len(parts[0] + table(frames[0], categorical=["city", "member"]))
