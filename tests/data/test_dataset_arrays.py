import datetime
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from trainlib import ArrayDataset

libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
GRID = np.arange(48.0).reshape(8, 6)


def everything(data):
    return data.batch(range(len(data)))


@pytest.mark.parametrize(
    "array",
    [
        np.broadcast_to(GRID[0], (8, 6)),
        GRID[::-2, ::2],
        np.asfortranarray(GRID.reshape(8, 2, 3)),
        GRID.astype(">f8"),
        np.rec.fromarrays([GRID[:, 0].astype("u1"), GRID[:, 1]]).f1,
        GRID.tolist(),
        pd.DataFrame(GRID),
        pl.DataFrame(GRID),
    ],
    ids=["read-only", "strided", "fortran", "big-endian", "unaligned", "list", "pandas", "polars"],
)
def test_any_layout_arrives_as_contiguous_default_floats(array):
    (batch,) = ArrayDataset(array).batch([3, 0, 3])
    assert batch.dtype == torch.float32 and batch.is_contiguous()
    assert batch.tolist() == np.asarray(array)[[3, 0, 3]].tolist()


def test_other_types_are_kept():
    fields = (np.zeros(2, np.uint8), np.zeros(2, bool), torch.zeros(2, dtype=torch.float64))
    found = [field.dtype for field in ArrayDataset(*fields).batch([0])]
    assert found == [torch.uint8, torch.bool, torch.float64]


def test_arrays_are_shared_and_batches_are_not():
    x = np.zeros((4, 2), np.float32)
    data = ArrayDataset(x)
    x[1] = 7
    data.batch([1])[0].add_(1)
    assert data[1][0].tolist() == [7, 7]


@pytest.mark.parametrize("step", [1, 2])
def test_a_memory_map_is_never_read_whole(step):
    rows = np.lib.format.open_memmap("big.npy", "w+", np.float64, (20_000, 1_000))
    rows[19_998] = 5
    rows.flush()
    tracemalloc.start()
    data = ArrayDataset(np.load("big.npy", mmap_mode="r")[:, ::step], np.arange(20_000) % 2)
    data.split([0.9, 0.1], stratify=1)[0].balance(1).batch(range(8))
    (batch, _), peak = data.batch([19_998]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.unique().tolist() == [5]
    assert peak < rows.nbytes / 20


@pytest.mark.parametrize("part", [np.s_[:], np.s_[100:, 3:], np.s_[::-3, ::2], np.s_[:, 7]])
def test_a_memory_map_is_pickled_by_name(part):
    values = np.arange(50_000, dtype=np.float32).reshape(-1, 10)
    np.save("x.npy", values)
    data = ArrayDataset(np.load("x.npy", mmap_mode="r")[part])
    for _ in range(2):
        message = pickle.dumps(data)
        data = pickle.loads(message)
        assert len(message) < 2000
        assert np.array_equal(everything(data)[0], values[part])


def test_a_map_that_differs_from_its_file_is_pickled_whole(tmp_path):
    np.save("x.npy", np.zeros(4))
    private, deleted = (np.load("x.npy", mmap_mode=mode) for mode in "cr")
    private[0] = 1
    assert pickle.loads(pickle.dumps(ArrayDataset(private)))[0][0] == 1
    (tmp_path / "x.npy").unlink()
    assert pickle.loads(pickle.dumps(ArrayDataset(deleted)))[0][0] == 0


@pytest.mark.parametrize("is_meta", [False, True])
def test_to_keeps_batches_on_the_device(device, is_meta):
    device = "meta" if is_meta else device
    data = ArrayDataset(GRID, torch.arange(8))
    batch = data.to(device).split([0.5, 0.5])[0].batch([0, 1])
    assert [field.device.type for field in batch] == [device, device]
    assert data[0][0].is_cpu


def test_a_subclass_is_not_bypassed():
    class Swapped(ArrayDataset):
        def read(self, indices):
            return [(y, x) for x, y in super().read(indices)]

    data = Swapped(torch.arange(4), torch.tensor([0, 0, 0, 1]))
    assert data.subset([3, 2]).batch([0, 1])[0].tolist() == [1, 0]
    assert len(data.balance(0)) == 6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((), "at least one field"),
        (({"x": GRID, "y": GRID[:3]},), "'x': 8, 'y': 3"),
        ((GRID, torch.tensor(1)), "field 1 is a single value"),
        (([[1], [1, 2]],), "unequal length"),
        ((GRID, None), "field 1 must be"),
        ((["a", float("nan")],), "field 0 has 1 missing"),
        ((np.array([["a", "b"]]),), "one label per item"),
        ((np.zeros(2, "i4,f4"),), "field 0 holds"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ArrayDataset(*fields)


def test_a_pandas_frame_as_people_have_it():
    frame = pd.DataFrame(
        {
            "count": pd.array([1, 2, 3], "Int64"),
            "size": pd.array([0.5, 1.5, 2.5], "Float32"),
            "member": pd.array([True, False, True], "boolean"),
            "floor": pd.Categorical([10, 20, 10]),
            "price": [Decimal("1.25"), Decimal(2), Decimal(3)],
            "grade": pd.Categorical(["low", "high", "low"], ["low", "mid", "high"]),
            "band": pd.cut([1, 9, 2], [0, 5, 10]),
            "pet": pd.array(["dog", "cat", "dog"], "string"),
            "unused": [None, None, "x"],
        }
    ).iloc[[1, 2, 0]]
    names = {name: name for name in ("grade", "pet", "count", "band", "member")}
    data = ArrayDataset.from_frame(frame, inputs=frame.columns[:5], **names)
    batch = {key: value.tolist() for key, value in data.batch([0, 2]).items()}
    assert batch.pop("inputs") == [[2, 1.5, 0, 20, 2], [1, 0.5, 1, 10, 1.25]]
    assert batch == {
        "grade": [2, 0],
        "pet": [0, 1],
        "count": [2, 1],
        "band": [1, 0],
        "member": [0, 1],
    }
    assert data.classes["grade"] == ["low", "mid", "high"]
    assert data.classes["pet"] == ["cat", "dog"]
    assert [len(data.balance(key)) for key in ("band", "grade", "member")] == [4, 4, 4]


def test_a_polars_frame_as_people_have_it():
    pl.Series(["unrelated"], dtype=pl.Categorical)
    frame = pl.DataFrame(
        {
            "count": pl.Series([1, 2], dtype=pl.UInt8),
            "member": [True, False],
            "price": [Decimal("1.25"), Decimal(2)],
            "grade": pl.Series(["low", "high"], dtype=pl.Enum(["low", "mid", "high"])),
            "pet": pl.Series(["dog", "cat"], dtype=pl.Categorical),
            "vector": pl.Series([[1.0, 2], [3, 4]], dtype=pl.Array(pl.Float32, 2)),
        }
    )
    data = ArrayDataset.from_frame(frame, x=frame.columns[:3], g="grade", p="pet", v="vector")
    assert {key: value.tolist() for key, value in everything(data).items()} == {
        "x": [[1, 1, 1.25], [2, 0, 2]],
        "g": [0, 2],
        "p": [1, 0],
        "v": [[1, 2], [3, 4]],
    }
    assert data.classes == {"g": ["low", "mid", "high"], "p": ["cat", "dog"]}


@libraries
def test_a_column_of_vectors_is_a_matrix(library):
    frame = library.DataFrame({"embedding": list(GRID)})
    assert everything(ArrayDataset.from_frame(frame, x="embedding"))["x"].tolist() == GRID.tolist()


@libraries
def test_true_is_one_even_when_no_row_is_false(library):
    data = ArrayDataset.from_frame(library.DataFrame({"y": [True, True]}), labels="y")
    assert everything(data)["labels"].tolist() == [1, 1]


@libraries
def test_two_frames_can_share_their_classes(library):
    def dataset(pets, **options):
        return ArrayDataset.from_frame(library.DataFrame({"y": pets}), labels="y", **options)

    train = dataset(["cat", "dog"])
    test = dataset(["dog"], classes=train.classes)
    assert everything(train + test)["labels"].tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="'eel', not among the classes 'cat', 'dog'"):
        dataset(["eel"], classes=train.classes)


@libraries
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["agee"], "no column 'agee'; did you mean 'age'"),
        (["age", "city"], "column 'city' is not numeric"),
        (["age", "hole"], "column 'hole' has 1 missing values, the first at position 1"),
        (["nan"], "column 'nan' has 1 "),
        (["inf"], "column 'inf' has 1 NaN or infinite"),
        ("unnamed", "column 'unnamed' has 1 missing"),
        ("day", "column 'day' holds times"),
        ("moment", "column 'moment' holds times"),
        (["moment"], "column 'moment' is not numeric"),
        ("ragged", "column 'ragged' has rows of unequal length"),
        ([], "at least one column"),
    ],
)
def test_a_bad_column_is_named(library, columns, message):
    frame = library.DataFrame(
        {
            "age": [1, 2],
            "city": ["Oslo", "Lima"],
            "hole": [1, None],
            "nan": [1.0, np.nan],
            "inf": [1.0, np.inf],
            "unnamed": ["a", None],
            "day": [datetime.date(2020, 1, 1)] * 2,
            "moment": [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * 2,
            "ragged": [[1], [1, 2]],
        }
    )
    with pytest.raises((ValueError, TypeError), match=message):
        ArrayDataset.from_frame(frame, inputs=columns)


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="DataFrame, not LazyFrame"):
        ArrayDataset.from_frame(pl.LazyFrame({"a": [1]}), inputs=["a"])
