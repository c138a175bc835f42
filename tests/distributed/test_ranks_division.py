"""Ranks that hold the same batches divide them, and ranks with their own read those."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, random_split

from trainlib import Pooled

from kit.compare import assert_same
from kit.rank_models import Net, items, trainer_of, weights
from kit.ranks import launch, rank


class Watching(Net):
    seen = []  # noqa: RUF012 (of the class, so that it is no state to be saved)

    def loss(self, x, y, index):
        Watching.seen += index.tolist() if self.training else []
        return super().loss(x, y)

    def metrics(self, index):
        return {"count": Pooled(len, index)}


class Buckets:
    def __init__(self, indices):
        self.indices = torch.tensor(indices)

    def __iter__(self):
        return (each.tolist() for each in self.indices[torch.randperm(len(self.indices))].split(7))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(items(40).read(torch.randperm(40).tolist()))


def batches():
    return [items(40).batch(range(start, start + 8)) for start in range(0, 40, 8)]


SOURCES = {
    "list": batches,
    "generator": lambda: iter(batches()),
    "stream": lambda: DataLoader(Stream(), 8),
    "batch sampler": lambda: DataLoader(items(40), batch_sampler=Buckets(range(40))),
    "seeded by rank": lambda: DataLoader(
        items(40), 8, shuffle=True, generator=torch.Generator().manual_seed(rank())
    ),
    "ready batches": lambda: DataLoader(batches(), None, shuffle=True),
    "own sampler": lambda: DataLoader(items(40), batch_sampler=Buckets(range(rank(), 40, 2))),
    "own dataset": lambda: DataLoader(items(40).subset(range(rank(), 40, 2)), 8),
    "own list": lambda: batches()[rank() :: 2],
}


def read_of_each_source():
    found = {}
    for name, make in SOURCES.items():
        Watching.seen, trainer = [], trainer_of(Watching())
        trainer.train(make(), max_epochs=1)
        found[name] = list(Watching.seen), trainer.evaluate(make())["count"]
    return found


def test_each_item_is_trained_on_and_scored_once():
    first, second = launch(2, read_of_each_source)
    for name in SOURCES:
        assert sorted(first[name][0] + second[name][0]) == list(range(40)), name
        assert first[name][0] and second[name][0] and first[name][1] == 40, name


def weighted(strategy):
    trainer = trainer_of(Net(), strategy=strategy)
    sampler = WeightedRandomSampler(torch.arange(1.0, 41), 33)
    for steps in (3, 9):
        trainer.train(DataLoader(items(40), 8, sampler=sampler), max_steps=steps)
    return weights(trainer.estimator)


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_a_weighted_sampler_gives_the_weights_of_one_process(strategy):
    assert_same(launch(2, weighted, strategy), [weighted("auto")] * 2)


def with_own_split(wraps):
    parts = random_split(items(40), [30, 10], torch.Generator().manual_seed(rank()))
    train, val = (DataLoader(part, 8) if wraps else part for part in parts)
    try:
        trainer_of(Net()).train(train, val_data=val, max_epochs=1)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("wraps", [False, True])
def test_ranks_may_not_each_draw_their_own_split(wraps):
    assert all("seed" in message for message in launch(2, with_own_split, wraps))
