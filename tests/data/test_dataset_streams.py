"""What reaches the estimator: order, randomness, workers, shards and foreign data."""

import itertools
import multiprocessing
import os
import random
import weakref
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
)

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Estimator,
    SequenceDataset,
    ShardedDataset,
    Trainer,
    WindowDataset,
    ZippedDataset,
)
from trainlib.utils.tree import map_tensors

from kit.trainers import quiet


class Witness(Estimator[Any]):
    """Keeps the batches that it is trained and evaluated on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.trained, self.evaluated = [], []

    def forward(self):
        return self.weight

    def loss(self, data):
        (self.trained if self.training else self.evaluated).append(data)
        return self.weight**2

    def batch_weight(self):
        return 1


def train(data, batch_map=lambda batch: {"data": batch}, device="cpu", seed=0, **options):
    trainer = quiet(Witness(), device=device, seed=seed)
    defaults = {"max_epochs": 2, "eval_train": "none", "stop_after_epochs": None}
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        defaults["batch_size"] = 8
    return trainer.train(data, batch_map, **{**defaults, **options})


def column(batches, field=0):
    return [value for batch in batches for value in batch[field].tolist()]


def numbers(low, high):
    return ArrayDataset(torch.arange(low, high))


def plus_one(value):
    return map_tensors(lambda tensor: tensor.add_(1), value)


def noisy(item):
    return (*item, torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random())


@pytest.mark.parametrize("option", ["train_transform", "train_batch_transform"])
@pytest.mark.parametrize(
    "kind", [ArrayDataset, TensorDataset, lambda x: SequenceDataset([(n,) for n in x])]
)
def test_the_training_transform_reaches_training_alone(kind, option):
    data = kind(torch.zeros(20))
    seen = train(data, **{option: plus_one})
    assert column(seen.trained) == [1] * 36
    assert [data[index][0] for index in range(20)] == [0] * 20
    assert set(column(seen.evaluated)) == {0}


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: d + d, lambda d: ZippedDataset(d, d)])
def test_the_training_transform_replaces_post_transform(wrap):
    data = ArrayDataset(torch.zeros(20))
    data.post_transform = lambda item: (item[0] + 100,)
    seen = train(wrap(data), lambda batch: {"data": batch[-1]}, train_transform=plus_one)
    for batches, wanted in [(seen.trained, 1), (seen.evaluated, 100)]:
        assert {v for batch in batches for x in batch for v in x.flatten().tolist()} == {wanted}


RARE = np.arange(100) >= 90


@pytest.mark.parametrize(
    "key", [1, RARE, RARE.tolist(), pd.Series(RARE), [1, RARE], lambda item: item[1]]
)
def test_the_trainer_splits_then_balances(key):
    seen = train(
        ArrayDataset(np.arange(100), RARE),
        max_epochs=1,
        val_frac=0.2,
        dataset_split_kwargs={"stratify": key},
        dataset_balance_kwargs={"by": key},
    )
    val = set(column(seen.evaluated))
    assert Counter(column(seen.trained, 1)) == {False: 72, True: 72}
    assert Counter(RARE[list(val)]) == {False: 18, True: 2}
    assert not val & set(column(seen.trained))


def test_the_trainer_splits_windows_in_time():
    seen = train(WindowDataset(np.arange(200), 5, 2))
    assert np.max(column(seen.trained, 1)) + 1 == np.min(column(seen.evaluated))


def test_ten_thousand_rows_are_ten_reads():
    reads = []

    class Rows(BatchedDataset):
        def __len__(self):
            return 10_000

        def read(self, indices):
            reads.append(len(indices))
            return indices

    train(Rows(), batch_size=1000, max_epochs=1, val_frac=0)
    assert reads == [1000] * 10


def test_each_epoch_is_a_new_order_of_every_item():
    first, again, other = (
        column(train(numbers(0, 30), val_frac=0, seed=s).trained) for s in (1, 1, 2)
    )
    assert sorted(first[:30]) == sorted(first[30:]) == list(range(30))
    assert first[:30] != first[30:]
    assert first == again != other


def test_shuffle_and_drop_last_are_for_training_only():
    options = {"shuffle": False, "drop_last": True}
    seen = train(numbers(0, 20), val_data=numbers(0, 11), dataloader_kwargs=options)
    assert column(seen.trained) == [*range(16)] * 2
    assert column(seen.evaluated) == [*range(11)] * 3


def test_get_dataloaders_gives_the_batches_of_train():
    data, options = numbers(0, 40), {"val_frac": 0.25, "train_transform": noisy, "seed": 3}
    seen = train(data, **options)
    training, val = Trainer.get_dataloaders(data, 8, **options)
    assert isinstance(training, DataLoader) and (len(training), len(val)) == (4, 2)
    torch.testing.assert_close([*training, *training], seen.trained)
    torch.testing.assert_close([*val] * 3, seen.evaluated)


@pytest.mark.slow
def test_no_random_stream_repeats():
    seen = train(numbers(0, 40).with_transform(noisy), dataloader_kwargs={"num_workers": 2})
    draws = [value for field in (1, 2, 3) for value in column(seen.trained, field)]
    assert len(set(draws)) == len(draws) == 3 * 72
    scored = column(seen.evaluated, 1)
    assert scored[:4] == scored[4:8] and not set(scored) & set(draws)


def random_shard(number):
    return numbers(5 * number, 5 * number + 5).with_transform(noisy)


def array_shard(number):
    return (np.arange(5 * number, 5 * number + 5),)


def every_source():
    np.save("x.npy", np.arange(40))
    mapped = ArrayDataset(np.load("x.npy", mmap_mode="r"), np.arange(40) % 4 == 0)
    return ZippedDataset(
        mapped.split([0.8, 0.2], stratify=1)[0].balance(1).with_transform(noisy),
        ShardedDataset(range(9), random_shard, lengths=[5] * 9, cache_size=2),
        ShardedDataset(range(9), array_shard, lengths=[5] * 9, cache_size=2).with_transform(noisy),
        numbers(0, 9).with_transform(noisy).with_transform(noisy, cache=True),
        WindowDataset(np.arange(60), 3).with_batch_transform(plus_one),
        ratios=(2, 2, 3, 1, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "method"), [(1, "fork"), (3, "fork"), (2, "spawn")])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_change_no_batch(workers, method):
    options = {"num_workers": workers, "multiprocessing_context": method}
    options["persistent_workers"] = method == "spawn"
    val_frac = 0 if method == "spawn" else 0.2  # Each spawned worker imports torch.
    alone = train(every_source(), val_frac=val_frac)
    helped = train(every_source(), val_frac=val_frac, dataloader_kwargs=options)
    torch.testing.assert_close(helped.trained, alone.trained, rtol=0, atol=0)
    torch.testing.assert_close(helped.evaluated, alone.evaluated, rtol=0, atol=0)
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_persistent_workers_start_once():
    data = numbers(0, 40).with_transform(lambda item: (os.getpid(),))
    options = {"num_workers": 2, "worker_init_fn": lambda _: Path(f"{os.getpid()}.pid").touch()}
    options["persistent_workers"] = True
    seen = train(data, max_epochs=3, val_frac=0.4, dataloader_kwargs=options)
    pids = set(column(seen.trained)), set(column(seen.evaluated))
    assert [len(each) for each in pids] == [2, 2]
    assert pids[0] | pids[1] == {int(path.stem) for path in Path().glob("*.pid")}
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["train_transform", "val_transform", "batch_map"])
def test_an_error_leaves_no_worker_behind(where):
    def fail(value):
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable") as caught:
        train(numbers(0, 40), dataloader_kwargs={"num_workers": 2}, **{where: fail})
    assert caught.traceback and not multiprocessing.active_children()


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_arrive_whole(workers, device):
    options = {"pin_memory": True, "num_workers": workers}
    seen = train(numbers(0, 40), device=device, dataloader_kwargs=options)
    assert seen.trained[0][0].is_cuda
    assert column(seen.trained) == column(train(numbers(0, 40)).trained)


class Store:
    """Shards of unequal length that count their loads, and how many are in memory."""

    def __init__(self, count):
        self.starts = np.cumsum([0, *np.random.default_rng(0).integers(0, 40, count)])
        self.loads, self.most, self.live = Counter(), 0, weakref.WeakValueDictionary()

    def __call__(self, number):
        self.loads[number] += 1
        self.live[number] = ids = np.arange(*self.starts[number : number + 2])
        self.most = max(self.most, len(self.live))
        return ids, np.full(len(ids), number)


@pytest.mark.parametrize("batch_size", [16, 64, 500])
@pytest.mark.parametrize("prepare", ["whole", "split", "balanced", "added", "zipped"])
def test_a_shuffled_pass_loads_each_shard_once(prepare, batch_size):
    store = Store(200)
    data = ShardedDataset(range(200), store, lengths=np.diff(store.starts), cache_size=8)
    data = {
        "whole": lambda: data,
        "split": lambda: data.split([0.8, 0.2], stratify=1)[0].with_transform(tuple),
        "balanced": lambda: data.balance(1),
        "added": lambda: data + ArrayDataset(np.arange(-99, 0), np.full(99, -1)),
        "zipped": lambda: ZippedDataset(numbers(0, len(data)), data).with_batch_transform(
            lambda batch: batch[1]
        ),
    }[prepare]()
    store.loads.clear()
    batches = list(Trainer.get_dataloaders(data, batch_size, val_frac=0, seed=0)[0])
    assert max(store.loads.values()) == 1
    assert store.most <= 8
    assert np.mean([len(set(batch[1].tolist())) for batch in batches]) > 5
    assert sorted(column(batches)) == sorted(data.batch(range(len(data)))[0].tolist())


def test_shards_may_be_npz_files():
    for number in range(3):
        np.savez(f"{number}.npz", x=np.full((2, 4), number / 2), y=np.full(2, number))
    data = ShardedDataset(sorted(Path().glob("*.npz")), np.load, cache_size=1)
    batch = data.batch([5, 0, 2])
    assert (batch["x"][:, 0].tolist(), batch["y"].tolist()) == ([1, 0, 0.5], [2, 0, 1])


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda name: [1, 2], "shard 'a' holds 2 items, not 1"),
        (lambda name: pd.DataFrame({"x": [1]}), "load gave a DataFrame for shard 'a'"),
        (lambda name: None, "load gave a NoneType"),
    ],
)
def test_a_bad_shard_is_named(load, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardedDataset(["a", "b"], load, lengths=[1, 1]).batch([0, 1])


def test_other_zipped_datasets_cycle_across_epochs():
    data = ZippedDataset(numbers(0, 10), numbers(0, 25), ratios=(1, 3))
    seen = train(data, batch_size=4, max_epochs=5, val_frac=0)
    assert [len(second[0]) for _, second in seen.trained[:3]] == [12, 12, 6]
    turns = np.reshape(column(second for _, second in seen.trained), (6, 25)).tolist()
    assert all(sorted(turn) == list(range(25)) for turn in turns)
    assert len(set(map(tuple, turns))) == 6


class Table(Dataset):
    def __init__(self):
        self.columns = ["n"]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return (index,)


TABLE = Table()


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TensorDataset(torch.arange(20)),
        Subset(TensorDataset(torch.arange(30)), torch.arange(20)),
        ConcatDataset([TABLE, Subset(TABLE, range(5, 20))]),
    ],
)
def test_a_torch_dataset_is_split_without_leaks(data):
    seen = train(data, max_epochs=1, val_frac=0.3)
    trained, evaluated = set(column(seen.trained)), set(column(seen.evaluated))
    assert trained | evaluated == set(range(20))
    assert evaluated and not trained & evaluated


def test_collate_fn_gets_the_items():
    seen = train(Table(), val_frac=0, dataloader_kwargs={"collate_fn": list, "shuffle": False})
    assert seen.trained[0] == [(n,) for n in range(8)]


def batches(count=3):
    return ((torch.full((2,), n),) for n in itertools.islice(itertools.count(), count))


class Feed(IterableDataset):
    def __iter__(self):
        return batches()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: list(batches()),
        Feed,
        lambda: DataLoader(Feed(), batch_size=None),
        lambda: DataLoader(TensorDataset(torch.arange(6) // 2), batch_size=2, num_workers=1),
    ],
    ids=["list", "iterable dataset", "its loader", "loader with a worker"],
)
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_ready_made_batches_are_read_anew_each_epoch(make, accumulate):
    seen = train(make(), val_data=make(), accumulate=accumulate)
    assert column(seen.trained) == [0, 0, 1, 1, 2, 2] * 2
    assert column(seen.evaluated) == [0, 0, 1, 1, 2, 2] * 3
    assert seen.progress.step == 2 * -(-3 // accumulate)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("options", "epochs"), [({"steps_per_epoch": 3}, 2), ({"max_steps": 6, "max_epochs": None}, 1)]
)
def test_an_endless_generator_loses_no_batch(options, epochs):
    source = batches(None)
    seen = train(source, val_data=list(batches()), **options)
    assert column(seen.trained)[::2] == list(range(6))
    assert len(seen.evaluated) == 3 * (epochs + 1)
    assert next(source)[0][0] == 6


def test_a_used_up_iterator_says_why():
    with pytest.raises(ValueError, match=r"pass 2.*only once"):
        train(batches(), val_frac=0)
    with pytest.raises((ValueError, TypeError), match="once"):
        train(list(batches()), val_data=batches())


class Pair(NamedTuple):
    left: torch.Tensor
    right: tuple


@dataclass(frozen=True)
class Nest:
    pair: Pair
    names: list
    targets: list
    extras: dict


def test_nested_batches_keep_their_types():
    ones = torch.ones(2)
    nest = Nest(Pair(ones, (ones, "text")), ["a", "b"], [{"boxes": ones}] * 2, {"none": None})
    (seen,) = train([nest], max_epochs=1, val_frac=0).trained
    assert (type(seen), type(seen.pair), type(seen.pair.right)) == (Nest, Pair, tuple)
    assert map_tensors(torch.Tensor.tolist, seen) == map_tensors(torch.Tensor.tolist, nest)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (torch.ones(9), {}, "ArrayDataset"),
        (pd.DataFrame({"x": [1]}), {}, "ArrayDataset"),
        (7, {}, "dataset or an iterable"),
        (numbers(0, 0), {}, "empty"),
        (numbers(0, 5), {"drop_last": True}, "drop_last leaves nothing"),
        (numbers(0, 20), {"sampler": [0]}, "pass a DataLoader"),
        (numbers(0, 20), {"workers": 2}, "did you mean 'num_workers'"),
    ],
)
def test_unusable_data_says_why(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(data, dataloader_kwargs=options)
