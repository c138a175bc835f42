"""Columns and classes are taken by name, in sums and wherever data is aligned with other data."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from trainlib import ArrayDataset, ShardedDataset, WindowDataset, ZippedDataset
from trainlib.data.sequence import as_view
from trainlib.data.tables.features import Features

FRAME = pd.DataFrame(
    {"age": np.arange(9.0), "kg": np.arange(9.0) + 100, "cm": 7.0, "pet": np.repeat([*"abc"], 3)}
)


def table(rows=slice(None), inputs=("age", "kg"), frame=FRAME, **more):
    return ArrayDataset.from_frame(frame[rows], inputs=list(inputs), labels="pet", **more)


def whole(data):
    batch = data.batch(range(len(data)))
    return [each.tolist() for each in (batch.values() if isinstance(batch, dict) else batch)]


def aligned(data, like=None, **more):
    record = json.loads(json.dumps(Features.of(as_view(like or table())).to_record()))
    return Features.from_record(record).align(as_view(data), "the data", **more)


def late(rows=slice(3, None)):
    return table(rows, ("kg", "age"))


class Subclass(ArrayDataset):
    def read(self, indices):
        return super().read(indices)


@pytest.mark.parametrize(
    "make",
    [
        late,
        lambda: late().with_transform(dict, cache=True).with_batch_transform(dict),
        lambda: Subset(late(slice(None)), range(3, 9)),
        lambda: late(slice(3, 6)) + table(slice(6, None)),
        lambda: ConcatDataset([late(slice(3, 6)), table(slice(6, None))]),
        lambda: ShardedDataset([slice(3, 6), slice(6, None)], late, lengths=[3, 3], cache_size=1),
        lambda: Subclass(FRAME[["kg", "age"]][3:], FRAME["pet"].to_numpy()[3:]),
        lambda: late().to("cpu"),
        lambda: table(slice(3, None), ("cm", "kg", "age")),
        lambda: table(
            slice(3, None), ("KG", "age "), FRAME.assign(KG=FRAME.kg, **{"age ": FRAME.age})
        ),
        lambda: table(slice(3, None), frame=FRAME.assign(pet=FRAME.pet.str.upper())),
        lambda: table(slice(3, None), classes={"labels": [*"zcb"]}),
        lambda: table(frame=FRAME.replace("a", "z")).subset(range(3, 9)),
    ],
)
def test_other_data_gets_the_columns_and_classes_and_holds_the_same_items(make):
    data = as_view(make())
    before, view, roots = whole(data), aligned(data), {}
    assert whole(view) == whole(table().subset(range(3, 9)))
    assert view._origin_ids(roots).tolist() == data._origin_ids(roots).tolist()
    assert whole(data) == before
    assert Features.of(as_view(table())).align(view, "the data") is view


@pytest.mark.parametrize(
    "data",
    [
        table(slice(6)),
        ArrayDataset.from_frame(FRAME, inputs=["age", "kg"]),
        ArrayDataset.from_frame(FRAME.assign(y=FRAME.pet), inputs=["age", "kg"], labels="y"),
        ArrayDataset(pd.DataFrame(np.ones((4, 2)), columns=[3, 4])),
        ArrayDataset(np.ones((4, 2)), np.arange(4)),
    ],
)
def test_data_that_agrees_is_left_as_it_is(data):
    view = as_view(data)
    assert Features.of(as_view(table())).align(view, "the data") is view


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (table(inputs=["age"]), "lacks the training data's 'kg'"),
        (table(inputs=["age", "cm"]), "lacks the training data's 'kg' and has 'cm'"),
        (table(frame=FRAME.replace("a", "z")), "holds 'z', not among"),
        (table() + table(frame=FRAME.replace("a", "z")), "holds 'z', not among"),
    ],
)
def test_what_is_missing_or_unknown_is_an_error_unless_it_is_not_read(data, message):
    with pytest.raises(ValueError, match=message):
        aligned(data)
    assert whole(aligned(data, unread=["inputs", "labels"])) == whole(data)


def test_single_columns_that_have_changed_places_are_an_error():
    train = ArrayDataset.from_frame(FRAME, user="age", item="kg")
    with pytest.raises(ValueError, match="lacks the training data's 'age'"):
        aligned(ArrayDataset.from_frame(FRAME, user="kg", item="age"), train)


def test_classes_that_one_frame_holds_as_numbers():
    text, numbers = (FRAME.assign(pet=np.repeat(each, 3)) for each in ([*"357"], [3, 5, 7]))
    assert whole(aligned(table(slice(3, None), frame=numbers), table(frame=text)))[1][::3] == [1, 2]
    with pytest.raises(ValueError, match="the training data held numbers"):
        aligned(table(frame=text), table(frame=numbers))


def test_each_dataset_of_a_zip_is_aligned_and_the_first_stands_for_a_plain_one():
    train = ZippedDataset(table(), table())
    for batch in aligned(ZippedDataset(late(), late()), train).batch([0]):
        assert (batch["inputs"].tolist(), batch["labels"].tolist()) == ([[3, 103]], [1])
    assert whole(aligned(late(), train)) == whole(aligned(late()))


def test_a_zip_gives_the_same_columns_in_one_order():
    first, second = ZippedDataset(table(), late(slice(None))).batch([4])
    assert first["inputs"].tolist() == second["inputs"].tolist() == [[4, 104]]


def test_windows_are_reordered_and_may_be_of_another_series():
    train, swapped = (WindowDataset(FRAME[names], 2) for names in (["age", "kg"], ["kg", "age"]))
    assert whole(aligned(swapped, train)) == whole(train)
    assert whole(train + swapped) == whole(train + train)
    other = WindowDataset(FRAME[["kg"]], 2)
    assert whole(aligned(other, WindowDataset(FRAME[["age"]], 2))) == whole(other)


@pytest.mark.parametrize(
    "add",
    [
        sum,
        lambda parts: as_view(ConcatDataset(parts)),
        lambda parts: ShardedDataset(parts, as_view, cache_size=1),
        lambda parts: ShardedDataset(parts, as_view, lengths=[3] * 3, cache_size=1),
    ],
)
def test_a_sum_is_as_the_dataset_of_the_joined_frames(add, caplog):
    total = add([table(slice(6, 9)), late(slice(3)), late(slice(3, 6))])
    expected = table().subset([6, 7, 8, 0, 1, 2, 3, 4, 5])
    copied = pickle.loads(pickle.dumps(total))
    assert copied[4]["labels"] == 0
    assert whole(total) == whole(copied) == whole(expected)
    assert as_view(total).classes == table().classes and not caplog.messages


def test_a_sum_keeps_a_given_order_of_classes():
    assert (late() + table(classes={"labels": [*"cba"]})).classes == {"labels": [*"cba"]}


def test_a_sum_may_have_wholly_other_columns_but_not_one_in_place_of_another():
    total = table(inputs=["age"]) + table(inputs=["kg"])
    assert whole(aligned(table(inputs=["kg"]), total))[0][0] == [100]
    with pytest.raises(ValueError, match=r"\['age', 'kg'\] and \['cm', 'kg'\]"):
        table() + table(inputs=["cm", "kg"])


def test_text_fields_are_those_whose_numbers_mean_nothing():
    sizes = pd.Categorical(FRAME.pet, [*"cba"], ordered=True)
    frame = FRAME.assign(size=sizes, old=FRAME.age > 3)
    data = table(frame=frame, size="size", old="old", listed="pet", classes={"listed": [*"abc"]})
    assert Features.of(as_view(data + data)).text_fields == {"labels"}


@pytest.mark.parametrize("make", [np.arange, torch.arange, lambda n: pd.Series(np.arange(n))])
def test_windows_of_slices_of_one_series_count_its_rows_alike(make):
    series = make(50)
    early, later = (
        WindowDataset(each, 3, 2)._rows_of(np.array([1])) for each in (series[:30], series[20:])
    )
    assert early.series == later.series != WindowDataset(make(50), 3)._rows_of(np.array([1])).series
    assert [each.item() for each in (*early[1:], *later[1:])] == [1, 6, 4, 21, 26, 24]
