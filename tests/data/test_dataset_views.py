"""Transforms, collation, sums, windows and zipped datasets."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from trainlib import ArrayDataset, SequenceDataset, WindowDataset, ZippedDataset


def everything(data):
    return data.batch(range(len(data)))


def numbers(low, high):
    return ArrayDataset(torch.arange(low, high))


def values(tensor):
    return set(tensor.flatten().tolist())


class Point(NamedTuple):
    x: float
    label: int


@dataclass(frozen=True)
class Record:
    point: Point
    name: str
    extras: dict


def test_collation_keeps_the_shape_of_an_item():
    def record(n):
        extras = {"boxes": [{"side": n}] * n, "tokens": [n, 9], "pixels": np.full(2, n / 2)}
        return Record(Point(n / 2, n), f"r{n}", {**extras, "note": None, "age": n - 1 or None})

    data = SequenceDataset([record(1), record(2), record(2)])
    batch = data.batch([1, 0])
    assert isinstance(batch, Record) and isinstance(batch.point, Point)
    assert (batch.point.x.dtype, batch.point.label.tolist()) == (torch.float32, [2, 1])
    assert batch.name == ["r2", "r1"]
    assert batch.extras["boxes"] == [[{"side": 2}] * 2, [{"side": 1}]]
    assert batch.extras["tokens"].tolist() == [[2, 9], [1, 9]]
    assert batch.extras["pixels"].tolist() == [[1, 1], [0.5, 0.5]]
    assert (batch.extras["note"], batch.extras["age"]) == (None, [1, None])
    assert len(data.balance("name")) == 4


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([{"x": torch.ones(2)}, {"x": torch.ones(3)}], r"item\['x'\].*\(2,\) and \(3,\)"),
        ([{"x": [1]}, {"x": [1, 2]}], r"\(1,\) and \(2,\).*with_collate"),
        ([{"x": 1}, {"y": 1}], "the fields"),
    ],
)
def test_items_that_do_not_stack_say_where(items, message):
    with pytest.raises(ValueError, match=message):
        everything(SequenceDataset(items))


def test_a_batch_is_one_call_of_getitems():
    calls = []

    class Remote:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            pytest.fail("read one item")

        def __getitems__(self, indices):
            calls.append(indices)
            return indices

    data = SequenceDataset(Remote()).subset([5, 3, 1])
    assert data.batch([2, 0]).tolist() == [1, 5]
    assert [batch.tolist() for batch in DataLoader(data, batch_size=3)] == [[5, 3, 1]]
    assert calls == [[1, 5], [5, 3, 1]]


def test_a_cached_transform_runs_once_for_all_views():
    seen = []
    data = SequenceDataset(range(4)) + SequenceDataset(range(4, 8))
    data = data.with_transform(lambda n: seen.append(n) or n, cache=True)
    for train, val in data.kfold(2):
        assert sorted(everything(train + val).tolist()) == list(range(8))
    assert sorted(seen) == list(range(8))


def test_what_is_cached_does_not_depend_on_who_reads_first():
    def noisy():
        data = SequenceDataset([0.0] * 4).with_transform(lambda x: x + torch.rand(()))
        return data.with_transform(lambda x: x + np.random.rand(), cache=True)

    one_by_one = noisy()
    backwards = [one_by_one[index].item() for index in (3, 2, 1, 0)]
    assert everything(noisy()).tolist() == backwards[::-1]
    assert len(set(backwards)) == 4


def test_post_transform_belongs_to_one_view():
    data = numbers(0, 4)
    train, val = data.split([0.5, 0.5], shuffle=False)
    train.post_transform = lambda item: (item[0] + 10,)
    assert everything(train + val)[0].tolist() == [10, 11, 2, 3]
    assert everything(data)[0].tolist() == [0, 1, 2, 3]


def test_datasets_that_batch_differently_cannot_be_added():
    with pytest.raises(ValueError, match="add them first"):
        numbers(0, 4).with_collate(list) + numbers(0, 4)
    with pytest.raises(ValueError, match="same fields"):
        ArrayDataset({"x": [1]}) + ArrayDataset({"x": [1], "y": [1]})
    with pytest.raises(TypeError, match="SequenceDataset"):
        numbers(0, 4).__add__([1])


def test_a_long_sum_stays_flat():
    data = sum(numbers(n, n + 1) for n in range(3000))
    assert data.batch([2999, 0])[0].tolist() == [2999, 0]
    assert [len(part) for part in data.split([0.75, 0.25])] == [2250, 750]
    with pytest.raises(TypeError):
        1 + data


def test_adding_and_reading_do_not_visit_every_part():
    calls = []

    class Counted(SequenceDataset):
        def __len__(self):
            calls.append(self)
            return 2

    data = sum(Counted([n, -n]) for n in range(200))
    assert len(calls) < 200 * 10
    calls.clear()
    assert data.batch([399, 2]).tolist() == [-199, 1] and len(calls) < 10


PARTS = {
    "tensors": lambda x: ArrayDataset(torch.from_numpy(x), torch.arange(len(x))),
    "named arrays": lambda x: ArrayDataset({"x": x.astype(">f8"), "y": x[:, 0] > 0.5}),
    "subsets": lambda x: ArrayDataset(x).subset([5, 0, 5]),
    "empty ones": lambda x: ArrayDataset(x[: int(x[0, 0] * 3)]),
    "arrays and tensors": lambda x: ArrayDataset(x if x[0, 0] > 0.5 else torch.tensor(x).float()),
    "windows": lambda x: WindowDataset(x, 3, 2, stride=2, targets=torch.from_numpy(x[:, 0])),
    "windows with no future": lambda x: WindowDataset(torch.from_numpy(x), 9, 0, targets=x),
    "transformed": lambda x: ArrayDataset(x).with_transform(lambda item: (item[0] + 1,)),
}


@pytest.mark.parametrize("kind", PARTS)
def test_a_batch_of_a_long_sum_is_its_parts_items(kind):
    rng = np.random.default_rng(0)
    parts = [PARTS[kind](rng.random((9, 2))) for _ in range(30)]
    data, items = sum(parts), [item for part in parts for item in part]
    for positions in (rng.integers(len(data), size=16), range(len(data))):
        wanted = default_collate([items[at] for at in positions])
        torch.testing.assert_close(data.batch(positions), wanted, rtol=0, atol=0)


def test_a_sum_shares_its_arrays_and_pickles_memory_maps_by_name():
    mapped = np.lib.format.open_memmap("x.npy", "w+", np.float32, (100, 1000))
    data = sum(ArrayDataset(mapped[n : n + 25]) for n in range(0, 100, 25))
    data.batch([0, 99])
    mapped[99] = 7
    assert data.batch([0, 99])[0][:, 0].tolist() == [0, 7]
    assert len(pickle.dumps(data)) < 10_000


def test_windows_are_slices():
    series, targets = torch.randn(20, 3), torch.randn(20)
    data = WindowDataset(series, 4, 2, stride=3, targets=targets)
    wanted = [(series[t : t + 4], targets[t + 4 : t + 6]) for t in range(0, 15, 3)]
    torch.testing.assert_close(list(data), wanted)


@pytest.mark.parametrize(("lookback", "horizon", "stride"), [(5, 1, 1), (4, 3, 2), (2, 1, 5)])
@pytest.mark.parametrize("prepare", ["plain", "reversed", "balanced", "added"])
def test_training_steps_precede_validation_steps(lookback, horizon, stride, prepare):
    data = WindowDataset(np.arange(120), lookback, horizon, stride=stride)
    data = {
        "plain": data,
        "reversed": data.subset(data.indices[::-1]),
        "balanced": data.balance(lambda item: item[0][0] % 4 == 0),
        "added": data + data.subset(range(8)),
    }[prepare]
    for train, val in [data.split([0.8, 0.2]), *data.kfold(3)]:
        before, after = (torch.cat(everything(part), dim=1) for part in (train, val))
        assert 0 < after.min() - before.max() <= stride  # No more is dropped than must be.
        assert len(values(before[:, 0])) == before[:, 0].max() // stride + 1


def test_each_series_of_a_sum_is_split_in_time():
    data = WindowDataset(np.arange(50), 3) + WindowDataset(np.arange(100, 150), 3)
    train, val = (torch.cat(everything(part), 1) for part in data.split([0.7, 0.3], gap=2))
    assert train[train < 100].max() + 3 == val.min()
    assert train.max() + 3 == val[val >= 100].min()


def test_bad_windows_say_why():
    with pytest.raises(ValueError, match="5 time steps is too short for lookback=5"):
        WindowDataset(np.arange(5), 5)
    with pytest.raises(ValueError, match="split in time"):
        WindowDataset(np.arange(50), 5).split([0.5, 0.5], stratify=1)


def test_zipped_ratios_set_the_batch_sizes():
    data = ZippedDataset(numbers(0, 4), numbers(100, 110), ratios=(1, 3))
    for view in (data, data.with_transform(tuple), data + data):
        (first,), (second,) = view.batch([2, 3])
        assert (first.tolist(), second.tolist()) == ([2, 3], [106, 107, 108, 109, 100, 101])


def test_zipped_datasets_keep_their_own_collation():
    data = ZippedDataset(numbers(0, 4), SequenceDataset("abc").with_collate("".join))
    assert everything(data)[1] == everything(data.with_transform(tuple))[1] == "abca"


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("size", [20, 21, 60])
def test_a_split_divides_every_zipped_dataset(size, cache):
    pool = numbers(0, size)
    data = ZippedDataset(pool.subset(range(20)), pool, numbers(100, 130), ratios=(1, 4, 2))
    data = data.with_transform(tuple, cache=cache)
    everything(data)
    for pair in [data.split([0.75, 0.25]), data.split([0.5, 0.5], shuffle=False, gap=1)]:
        train, val = ({n for (x,) in everything(part) for n in x.tolist()} for part in pair)
        assert not train & val


def test_zipped_windows_of_one_series_do_not_overlap_across_a_split():
    windows = WindowDataset(np.arange(60), 5)
    train, val = ZippedDataset(windows, windows, ratios=(1, 2)).split([0.7, 0.3])
    assert everything(train)[1][1].max() < everything(val)[1][0].min()
