"""The orders, splits, seeds and identities that a checkpoint relies on but does not hold.

`GOLDEN` maps each name in fixtures/golden.json to the function that observes it.
"""

import hashlib
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from release_kit import (
    FIXTURES,
    Net,
    arrays,
    data,
    draws,
    layers,
    named,
    plain,
    quiet,
    recorded,
    table,
)
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Callback,
    Estimator,
    SequenceDataset,
    ShardedDataset,
    Supervised,
    Trainer,
    WindowDataset,
    ZippedDataset,
)

from kit.ranks import launch

FILE = FIXTURES / "golden.json"
GOLDEN = {}


def golden(name, function, *arguments, **options):
    assert name not in GOLDEN
    GOLDEN[name] = lambda: plain(function(*arguments, **options))


def numbered(count, first=0):
    """Items `(number, class, group)`, with classes and groups of unequal size."""
    number = torch.arange(count)
    group = (number + number * number % 5) // 3
    return ArrayDataset(number + first, number * number % 7 % 4, group)


def load_numbers(shard):
    return (torch.arange(4) + 4 * shard,)


def sharded():
    return ShardedDataset(range(6), load_numbers, cache_size=2)


def zipped(ratios=None):
    return ZippedDataset(numbered(12), numbered(9, 100), ratios=ratios)


def windows(**options):
    return WindowDataset(torch.arange(60), 3, 2, **options)


def numbers_in(batch):
    """Each item's number. A window has that of its first time step."""
    if isinstance(batch[0], tuple):
        return [numbers_in(each) for each in batch]
    return batch[0].reshape(len(batch[0]), -1)[:, 0].tolist()


def contents(dataset):
    return numbers_in(dataset.batch(range(len(dataset))))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Idle(Estimator):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.seen = defaultdict(list)

    def forward(self):
        return self.weight

    def loss(self):
        return self.weight.square()


def as_numbers(batch):
    return {"numbers": torch.as_tensor(batch[0][0] if isinstance(batch[0], tuple) else batch[0])}


# Shuffle orders


def batches_read(dataset, seed=7, **options):
    """The training batches of each epoch."""
    epochs = defaultdict(list)

    def note(batch, trainer):
        if trainer.estimator.training:
            epochs[trainer.epoch].append(numbers_in(batch))
        return as_numbers(batch)

    options = {"batch_size": 5, "max_epochs": 3, "val_frac": 0, **options}
    quiet(Idle(), seed=seed).train(dataset, note, **options)
    return list(epochs.values())


def loaders(seed):
    train, val = Trainer.get_dataloaders(numbered(15), 5, 0.2, seed=seed)
    return [[numbers_in(batch) for batch in loader] for loader in (train, train, val)]


for seed in (0, 1, 7, 2**40 + 3):
    golden(f"order/seed {seed}", batches_read, numbered(12), seed)
for seed in (0, 7):
    dropping = {"dataloader_kwargs": {"drop_last": True}}
    golden(f"order/drop_last, seed {seed}", batches_read, numbered(12), seed, **dropping)
    golden(f"order/sharded, seed {seed}", batches_read, sharded(), seed)
    for ratios in ((1, 1), (1, 2), (3, 2)):
        golden(f"order/zipped {ratios}, seed {seed}", batches_read, zipped(ratios), seed)
golden("order/accumulate", batches_read, numbered(12), batch_size=2, accumulate=4)
golden("order/steps_per_epoch", batches_read, numbered(12), steps_per_epoch=2)
golden("order/default split", batches_read, numbered(20), val_frac=0.1)
golden("order/sharded and split", batches_read, sharded(), val_frac=0.25)
golden("order/sharded plus a list", batches_read, sharded() + SequenceDataset([(50,), (51,)] * 2))
golden("order/zipped and split", batches_read, zipped((1, 2)), val_frac=0.25)
golden("order/zipped with shards", batches_read, ZippedDataset(numbered(12, 100), sharded()))
golden("order/zipped in order", batches_read, zipped((3, 2)), dataloader_kwargs={"shuffle": False})
golden("order/windows", batches_read, windows(stride=4), val_frac=0.2)
golden(
    "order/split and balanced",
    batches_read,
    numbered(16),
    val_frac=0.25,
    dataset_split_kwargs={"stratify": 1, "seed": 3},
    dataset_balance_kwargs={"by": 1},
)
golden("order/large", lambda: digest(batches_read(numbered(70_000), batch_size=35_000)))
golden("order/get_dataloaders", loaders, 7)


# Splits, folds and balance


def split(dataset, fracs=(0.6, 0.25, 0.15), **options):
    return [contents(part) for part in dataset.split(fracs, **options)]


def folds(dataset, **options):
    return [[contents(part) for part in pair] for pair in dataset.kfold(3, **options)]


def of_copies(divide, **options):
    return divide(numbered(20).balance(1), **options)


def of_many_groups(divide, **options):
    dataset = numbered(6000)
    assert len(dataset.batch(range(6000))[2].unique()) > 1024
    return digest(divide(dataset, groups=2, **options))


def balance(**options):
    return contents(numbered(20).balance(1, **options))


for kind, divide in {"split": split, "folds": folds}.items():
    for name, options in {
        "random": {},
        "seed 5": {"seed": 5},
        "stratified": {"stratify": 1},
        "stratified, seed 5": {"stratify": 1, "seed": 5},
        "stratified by text": {"stratify": ["pear", "apple", "fig", "apple"] * 10},
        "stratified by two keys": {"stratify": [1, np.arange(40) // 20]},
        "grouped": {"groups": 2},
        "grouped, seed 5": {"groups": 2, "seed": 5},
        "grouped by text": {"groups": [f"g{number * 7 % 13}" for number in range(40)]},
        "stratified and grouped": {"stratify": 1, "groups": 2},
        "in order": {"shuffle": False},
        "in order with a gap": {"shuffle": False, "gap": 2},
        "in order, stratified": {"shuffle": False, "stratify": 1},
        "in order, grouped, with a gap": {"shuffle": False, "groups": 2, "gap": 1},
    }.items():
        golden(f"{kind}/{name}", divide, numbered(40), **options)
    golden(f"{kind}/many groups", of_many_groups, divide)
    golden(f"{kind}/many groups, stratified", of_many_groups, divide, stratify=1)
    golden(f"{kind}/windows", divide, windows())
    golden(f"{kind}/windows with a stride and a gap", divide, windows(stride=2), gap=1)
    golden(f"{kind}/copies", of_copies, divide)
    golden(f"{kind}/copies, stratified", of_copies, divide, stratify=1)
    golden(f"{kind}/copies, grouped", of_copies, divide, groups=2)
    golden(f"{kind}/zipped", divide, zipped((1, 4)))
    golden(f"{kind}/sharded", divide, sharded())
    golden(f"{kind}/sum", divide, numbered(10) + numbered(10, 100))

golden("balance/oversample", balance)
golden("balance/seed 5", balance, seed=5)
golden("balance/undersample", balance, strategy="undersample")
golden("balance/min_size", balance, strategy="undersample", min_size=5)
golden("balance/max_size", balance, max_size=4)


# The train_eval sample


class Measures(Idle):
    def metrics(self, numbers):
        self.seen["metrics"].append(numbers.tolist())
        return {"count": len(numbers)}


def evaluated(count, seed=7, **options):
    """The items of val, if there is one, and of train_eval, in epochs 0 and 1."""
    trainer = quiet(Measures(), seed=seed)
    trainer.train(numbered(count), as_numbers, max_epochs=1, **options)
    return trainer.estimator.seen["metrics"]


golden("train_eval/whole", evaluated, 45, val_frac=0)
golden("train_eval/another seed", evaluated, 45, 1, val_frac=0)
golden("train_eval/after a split", evaluated, 60)
golden("train_eval/before balance", evaluated, 60, dataset_balance_kwargs={"by": 1})


# Seeds


class Draws(Idle):
    def loss(self):
        self.seen["loss in training" if self.training else "loss in evaluation"].append(draws())
        return super().loss()

    def epoch_write(self, writer, step, group):
        self.seen["epoch_write"].append(draws())

    def epoch_step(self):
        self.seen["epoch_step"].append(draws())


class DrawsInHooks(Callback):
    def on_train_start(self, trainer):
        trainer.estimator.seen["on_train_start"].append(draws())

    def on_epoch_end(self, trainer, row):
        trainer.estimator.seen["on_epoch_end"].append(draws())


def drawn_in_training(seed, logs=True, batch_size=2):
    """Every draw of two epochs of two steps, by the place where it was made."""
    estimator = Draws()

    def drawing(place):
        def transform(value):
            estimator.seen[place].append(draws())
            return value

        return transform

    with tempfile.TemporaryDirectory() as directory:
        trainer = quiet(
            estimator, None, directory if logs else None, seed, callbacks=[DrawsInHooks()]
        )
        trainer.train(
            numbered(2 * batch_size),
            as_numbers,
            val_data=numbered(batch_size),
            batch_size=batch_size,
            max_epochs=2,
            eval_train="none",
            train_transform=drawing("train_transform"),
            train_batch_transform=drawing("train_batch_transform"),
            val_transform=drawing("val_transform"),
        )
    return dict(estimator.seen)


def with_draws(item):
    return (*item, draws())


def drawn_in_cache():
    once = numbered(6).subset([4, 1, 3]).with_transform(with_draws, cache=True)
    twice = numbered(6).with_transform(with_draws).with_transform(with_draws, cache=True)
    return [[item[3:] for item in dataset.read([2, 0])] for dataset in (once, twice)]


def drawn_in_load():
    return ShardedDataset([0, 1], lambda shard: (torch.tensor(draws()),)).batch(range(6))


def drawn_in_key():
    return split(numbered(20), stratify=lambda item: sum(draws()) % 2)


def drawn_seed(global_seed):
    trainer = quiet(Idle(), seed=None)
    torch.manual_seed(global_seed)
    trainer.train(numbered(4), as_numbers, max_epochs=1, val_frac=0)
    return trainer.facts["seed"]


for seed in (0, 7):
    golden(f"seeds/training, seed {seed}", drawn_in_training, seed)
    golden(f"seeds/none given, after manual_seed({seed})", drawn_seed, seed)
golden("seeds/cached transform", drawn_in_cache)
golden("seeds/loading a shard", drawn_in_load)
golden("seeds/a key of a split", drawn_in_key)


# Several ranks


def on_one_rank():
    return {
        "order": batches_read(numbered(19), batch_size=8, max_epochs=2),
        "small batches": batches_read(numbered(11), max_epochs=1),
        "zipped": batches_read(zipped((1, 2)), batch_size=7, max_epochs=1),
        "draws": drawn_in_training(7, logs=False, batch_size=6),
    }


for size in (2, 3):
    golden(f"ranks/{size}", launch, size, on_one_rank)


# Identities


class TorchPairs(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return table(1, 3, index)[0], table(1, 1, index)[0]


class OwnPairs(BatchedDataset):
    def __len__(self):
        return 20

    def read(self, indices):
        return [(table(1, 3, index)[0], table(1, 1, index)[0]) for index in indices]


class Endless:
    def __iter__(self):
        while True:
            yield arrays(4)


def load_arrays(shard):
    return arrays(10, int(Path(shard).stem))


def halved(item):
    return item[0] / 2, item[1]


def pairs(count=20):
    return list(zip(*arrays(count), strict=True))


def identities(make, batch_map=named, estimator=Net, then=None, **options):
    with tempfile.TemporaryDirectory() as directory:
        trainer = quiet(estimator(), directory)
        trainer.train(make(), batch_map, max_steps=1, **options)
        if then is not None:
            trainer.train(then(), batch_map, max_steps=2, **options)
        return recorded(Path(trainer.checkpoint_path("latest"), "manifest.json"))["identities"]


for name, make in {
    "tensors": data,
    "many tensors": partial(data, 200),
    "float64 arrays": lambda: ArrayDataset(*(each.double().numpy() for each in arrays())),
    "arrays with text": lambda: ArrayDataset(*arrays(), np.array(["b", "a", "c"] * 10)),
    "subset": lambda: data().subset(range(3, 25, 2)),
    "transformed": lambda: data().with_transform(halved),
    "sum": lambda: data() + data(10, 50),
    "list of items": lambda: SequenceDataset(pairs()),
    "items with text and numbers": lambda: SequenceDataset([(*p, "é", 2, 0.5) for p in pairs()]),
    "subclass": OwnPairs,
    "shards named by text": lambda: ShardedDataset(["a/1.pt", "a/2.pt"], load_arrays),
    "shards named by path": lambda: ShardedDataset([Path("a/1.pt"), Path("a/2.pt")], load_arrays),
    "windows": lambda: WindowDataset(table(40, 1)[:, 0], 3),
    "torch Dataset": TorchPairs,
    "TensorDataset": lambda: TensorDataset(*arrays()),
    "Subset": lambda: Subset(TensorDataset(*arrays()), range(5, 25)),
    "ConcatDataset": lambda: ConcatDataset([TensorDataset(*arrays()), TorchPairs()]),
    "DataLoader": lambda: DataLoader(TensorDataset(*arrays()), 4),
    "DataLoader of a part": lambda: DataLoader(data(), 4, sampler=SubsetRandomSampler([1, 5, 8])),
    "list of batches": lambda: [arrays(4), arrays(4, 20), arrays(4, 40)],
    "iterable": Endless,
}.items():
    golden(f"identities/{name}", identities, make)
golden("identities/named fields", identities, lambda: ArrayDataset(named(arrays())), None)
golden(
    "identities/zipped",
    identities,
    lambda: ZippedDataset(data(), data(20, 50), ratios=(1, 2)),
    lambda batch: named(batch[0]),
)
golden("identities/no validation", identities, data, val_frac=0)
golden("identities/val_data", identities, data, val_data=data(8, 50))
golden("identities/val_data in batches", identities, data, val_data=[arrays(4), arrays(4, 20)])
golden("identities/aux only", identities, data, val_frac=0, aux_loaders=[data(8), data(6, 50)])
golden("identities/balanced", identities, data, dataset_balance_kwargs={"by": np.arange(30) < 9})
golden("identities/Supervised", identities, data, None, lambda: Supervised(layers(), nn.MSELoss()))
golden("identities/two calls", identities, data, then=partial(data, 20, 50))
