"""Every source keeps one contract. In each, item i is `([i, i], i % 3)` or stands for it."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Estimator,
    SequenceDataset,
    ShardedDataset,
    WindowDataset,
    ZippedDataset,
)
from trainlib.data.collation import rows as row_reads
from trainlib.utils.tree import leaves, map_tensors

from kit.trainers import quiet

N = 30


def arrays(low=0, high=N):
    ids = np.arange(low, high)
    return np.column_stack([ids, ids]).astype(np.float32), ids % 3


def tensors(low=0, high=N):
    return tuple(map(torch.from_numpy, arrays(low, high)))


def items(low=0, high=N):
    return list(zip(*tensors(low, high), strict=True))


def shard(make, number):
    return make(10 * number, 10 * number + 10)


def mapped():
    np.save("x.npy", arrays()[0])
    return ArrayDataset(np.load("x.npy", mmap_mode="r"), arrays()[1])


def frame(library):
    table = library.DataFrame({"a": range(N), "b": range(N), "y": list("abc") * (N // 3)})
    return ArrayDataset.from_frame(table, inputs=["a", "b"], labels="y")


class Own(BatchedDataset):
    def __init__(self):
        self.items = items()

    def __len__(self):
        return N

    def read(self, indices):
        return [self.items[index] for index in indices]


def same(item):
    return item


SOURCES = {
    "tensors": lambda: ArrayDataset(*tensors()),
    "numpy": lambda: ArrayDataset(*arrays()),
    "mapping": lambda: ArrayDataset(dict(zip("xy", arrays(), strict=True))),
    "memory map": mapped,
    "pandas": partial(frame, pd),
    "polars": partial(frame, pl),
    "list": lambda: SequenceDataset(items()),
    "torch dataset": lambda: SequenceDataset(TensorDataset(*tensors())),
    "subclass": Own,
    "array shards": lambda: ShardedDataset(range(3), partial(shard, arrays), cache_size=2),
    "list shards": lambda: ShardedDataset(range(3), partial(shard, items), lengths=[10] * 3),
    "windows": lambda: WindowDataset(arrays(0, N + 1)[0], 1, targets=arrays(-1, N)[1]),
    "zipped": lambda: ZippedDataset(ArrayDataset(*tensors()), ArrayDataset(arrays()[0] + 100)),
    "sum": lambda: ArrayDataset(*arrays(0, 7)) + ArrayDataset(*arrays(7)),
    "mixed sum": lambda: ArrayDataset(*arrays(0, 7)) + SequenceDataset(items(7)),
    "subset": lambda: ArrayDataset(*arrays(-5, 40)).subset(range(5, 35)),
    "cached": lambda: SequenceDataset(items()).with_transform(same, cache=True),
}


@pytest.fixture(params=SOURCES)
def data(request):
    return SOURCES[request.param]()


def id_of(item):
    return int(next(leaves(item)).flatten()[0])


def label_of(item):
    return int(list(leaves(item))[1])


def ids(batch):
    return next(leaves(batch)).flatten(1)[:, 0].int().tolist()


def everything(data):
    return data.batch(range(len(data)))


def add_in_place(value):
    return map_tensors(lambda tensor: tensor.add_(1000), value)


def test_items_come_by_position(data):
    assert len(data) == N
    assert [(id_of(item), label_of(item)) for item in data] == [(i, i % 3) for i in range(N)]
    assert [id_of(data[i]) for i in (-1, np.int64(3), torch.tensor(4))] == [N - 1, 3, 4]
    assert [id_of(item) for item in data.read([21, 2, 21])] == [21, 2, 21]
    assert list(data.read([])) == []


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_batch_is_its_items_stacked(data, kind):
    wanted = [29, 0, 15, 0, 8]
    for _ in range(2):  # Shards and caches are cold, then warm.
        batch = data.batch(kind(wanted))
        rows = zip(*(leaves(data[index]) for index in wanted), strict=True)
        assert ids(batch) == wanted
        torch.testing.assert_close(list(leaves(batch)), [torch.stack(row) for row in rows])


@pytest.mark.parametrize("bytes_at_once", [1, 200, 2**19])
def test_predict_gets_each_batch_as_a_copy_however_far_it_reads_ahead(
    data, bytes_at_once, monkeypatch
):
    class Meddling(Estimator):
        def forward(self, batch):
            seen.append(map_tensors(torch.clone, batch))
            return next(leaves(add_in_place(batch)))

        def loss(self, batch):
            return self(batch).sum()

    monkeypatch.setattr(row_reads, "_BYTES_READ_AT_ONCE", bytes_at_once)
    trainer, seen = quiet(Meddling()), []
    trainer.predict(data, lambda batch, _: {"batch": batch}, batch_size=4)
    expected = [data.batch(range(start, min(start + 4, N))) for start in range(0, N, 4)]
    torch.testing.assert_close(seen, expected)
    assert [type(each) for each in seen] == [type(each) for each in expected]
    assert ids(everything(data)) == list(range(N))


def test_bad_indices_are_refused(data):
    for index in (N, -N - 1):
        with pytest.raises(IndexError, match=f"{index} is outside a dataset of {N}"):
            data.batch([0, index])
    with pytest.raises(TypeError, match="whole numbers"):
        data.subset([0.5])


def test_subsets_compose(data):
    view = data.subset([9, 7, 5, 3]).subset([True, False, True, True])
    assert ids(everything(view)) == [9, 5, 3]
    assert view.indices.tolist() == data.indices[[9, 5, 3]].tolist()
    assert len(data) == N


def test_splits_and_folds_are_disjoint(data):
    dropped = 1 if isinstance(data, WindowDataset) else 0
    parts = [ids(everything(part)) for part in data.split([0.5, 0.3, 0.2])]
    joined = [each for part in parts for each in part]
    assert len(set(joined)) == len(joined) == N - 2 * dropped
    for train, val in data.kfold(3):
        assert not set(ids(everything(train))) & set(ids(everything(val)))


def test_balancing_then_splitting_keeps_copies_together(data):
    balanced = data.balance(lambda item: id_of(item) < 6)
    assert sum(each < 6 for each in ids(everything(balanced))) == len(balanced) / 2 == N - 6
    train, val = (balanced + data).split([0.7, 0.3])
    assert not set(ids(everything(train))) & set(ids(everything(val)))


@pytest.mark.parametrize("how", ["item", "cached", "batch", "collate", "post"])
def test_no_transform_alters_the_source(data, how):
    view = data.subset(range(N))
    if how == "post":
        view.post_transform = add_in_place
    elif how == "collate":
        view = view.with_collate(lambda some: torch.stack([*leaves(add_in_place(some)[0])][:1]))
    elif how == "batch":
        view = view.with_batch_transform(add_in_place)
    else:
        view = view.with_transform(add_in_place, cache=how == "cached")
    assert [ids(view.batch([4])) for _ in range(2)] == [[1004]] * 2
    assert ids(everything(data)) == list(range(N))


def test_transforms_stack_in_order_and_reach_every_split(data):
    view = data.with_transform(id_of)
    view.post_transform = lambda n: n - 1
    view = view.with_transform(lambda n: 2 * n).with_collate(list).with_batch_transform(tuple)
    for part, plain in zip(view.split([0.5, 0.5]), data.split([0.5, 0.5]), strict=True):
        assert everything(part) == tuple(2 * n - 1 for n in ids(everything(plain)))


def test_a_plain_dataloader_reads_it(data):
    assert [n for batch in DataLoader(data, batch_size=8) for n in ids(batch)] == list(range(N))


def test_it_survives_pickling(data):
    view = data.split([0.5, 0.5])[1].with_transform(add_in_place)
    torch.testing.assert_close(everything(pickle.loads(pickle.dumps(view))), everything(view))
