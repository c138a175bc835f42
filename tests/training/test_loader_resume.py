"""A DataLoader with any sampler, and a stream, go on from the batch at which they stopped."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from trainlib import Estimator, SequenceDataset, Supervised

from kit.callbacks import hooks
from kit.compare import assert_same_weights
from kit.trainers import quiet

X = torch.linspace(-1, 1, 80).reshape(20, 4).sin()


class Noisy(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.read.append(index)
        return X[index] + torch.randn(4) * 0.1 + random.random() * 0.1, X[index].sum(0, True)


class Buckets:
    """Batches of uneven sizes from a generator of its own, with no length."""

    def __init__(self, seed=0):
        self.rng, self.order = np.random.default_rng(seed), list(range(20))

    def __iter__(self):
        self.rng.shuffle(self.order)
        yield from (self.order[a:b] for a, b in [(0, 3), (3, 9), (9, 11), (11, 16), (16, 20)])


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(20).tolist()


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "own generator": lambda data: DataLoader(data, 4, shuffle=True, generator=seeded()),
    "weighted": lambda data: DataLoader(data, 4, sampler=WeightedRandomSampler(X[:, 0] + 1, 20)),
    "subset": lambda data: DataLoader(data, 3, sampler=SubsetRandomSampler(range(5, 20))),
    "buckets": lambda data: DataLoader(data, batch_sampler=Buckets()),
    "workers": lambda data: DataLoader(data, 4, shuffle=True, num_workers=1),
    "ready batches": lambda _: DataLoader(
        [(x, x.sum(1, True)) for x in X.split(4)], None, shuffle=True
    ),
    "lists": lambda _: DataLoader(
        TensorDataset(X, X.sum(1, True)), None, sampler=BatchSampler(RandomSampler(X), 4, False)
    ),
}


def job(data, steps, name, callbacks=(), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 1))
    trainer = quiet(Supervised(model, F.mse_loss), chkpt_dir="chkpt", callbacks=callbacks)
    trainer.train(data, max_steps=steps, session_name=name, resume_latest=True, **options)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_loader_gives_the_unbroken_run(kind, caplog):
    whole = job(LOADERS[kind](Noisy()), 17, "whole")
    for steps in (3, 5, 12, 17):
        resumed = job(LOADERS[kind](Noisy()), steps, "broken")
    assert_same_weights(resumed.estimator, whole.estimator, 0)
    assert resumed.history["step"] == [0, 5, 10, 15, 17]
    assert not caplog.records


def test_an_endless_sampler_resumes_too():
    def loader():
        return DataLoader(Noisy(), 4, sampler=Endless())

    whole = job(loader(), 9, "whole", steps_per_epoch=4)
    job(loader(), 6, "broken", steps_per_epoch=4)
    resumed = job(loader(), 9, "broken", steps_per_epoch=4)
    assert_same_weights(resumed.estimator, whole.estimator, 0)


@pytest.mark.parametrize("unseeded", [False, True])
def test_three_jobs_read_each_item_once(unseeded):
    read = []
    for steps in (2, 4, 5):
        data = Noisy()
        how = {"batch_sampler": Buckets(None)} if unseeded else {"batch_size": 4, "shuffle": True}
        job(DataLoader(data, **how), steps, "run")
        read += data.read
    assert sorted(read) == list(range(20))


def test_a_smaller_batch_goes_on_at_the_same_item():
    first, second = Noisy(), Noisy()
    job(DataLoader(first, 8, shuffle=True), 1, "run")
    job(DataLoader(second, 3, shuffle=True), 6, "run")
    assert sorted(first.read + second.read) == list(range(20))


def test_a_loader_with_its_own_generator_has_the_order_of_a_plain_loop():
    plain, ours = Noisy(), Noisy()
    loader = LOADERS["own generator"](plain)
    for _ in range(3):
        list(loader)
    job(LOADERS["own generator"](ours), 15, "run")
    assert ours.read == plain.read


def test_a_sampler_sees_what_a_hook_has_done_to_it():
    data, sampler = Noisy(), WeightedRandomSampler(torch.ones(20), 20)

    def narrow(trainer, row):
        sampler.weights = torch.eye(20)[trainer.epoch].double()

    job(DataLoader(data, 4, sampler=sampler), 10, "run", [hooks(on_epoch_end=narrow)])
    assert data.read == [0] * 20 + [1] * 20


class Level(Dataset):
    level = 0.0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"level": torch.tensor(float(self.level) + getattr(self, "offset", 0))}


class Recorder(Estimator):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, level):
        return level

    def loss(self, level):
        self.record(level=level.mean())
        return self.w.square()


def set_offset(worker):
    get_worker_info().dataset.offset = 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_workers_see_a_dataset_that_a_hook_has_changed(kind):
    data = Level()
    raise_level = hooks(on_epoch_end=lambda trainer, row: setattr(data, "level", row["epoch"]))
    trainer = quiet(Recorder(), callbacks=[raise_level])
    if kind == "loader":
        trainer.train(DataLoader(data, 2, num_workers=1, worker_init_fn=set_offset), max_epochs=3)
        assert trainer.history["train/level"][1:] == [10, 11, 12]
    else:
        trainer.train(data, max_epochs=3, val_frac=0, dataloader_kwargs={"num_workers": 1})
        assert trainer.history["train/level"][1:] == [0, 1, 2]


def batches():
    for _ in range(3):
        yield from ((x, x.sum(1, True)) for x in X.split(3))


def random_batches():
    while True:
        yield (x := torch.randn(3, 4)), x.sum(1, True)


class Stream(IterableDataset):
    def __iter__(self):
        return ((x, x.sum(0, True)) for x in X)


@pytest.mark.parametrize("make", [batches, random_batches, lambda: DataLoader(Stream(), 3)])
def test_a_new_stream_goes_on_where_the_old_one_was(make, caplog):
    whole = job(make(), 12, "whole", steps_per_epoch=3)
    job(make(), 9, "broken", steps_per_epoch=3)
    resumed = job(make(), 12, "broken", steps_per_epoch=3)
    assert_same_weights(resumed.estimator, whole.estimator, 0)
    assert not caplog.records


@pytest.mark.parametrize(
    "how",
    [
        {"batch_size": 6, "shuffle": True},
        {"batch_size": 6, "drop_last": True},
        {"batch_size": 6, "sampler": WeightedRandomSampler(torch.ones(20), 7)},
        {"batch_sampler": Buckets()},
    ],
)
def test_predict_gives_every_item_of_a_loader_in_order(how):
    trainer = quiet(Supervised(nn.Identity(), F.mse_loss))
    assert torch.equal(trainer.predict(DataLoader(TensorDataset(X), **how)), X)


def test_evaluate_scores_the_items_of_a_short_last_batch():
    trainer = quiet(Supervised(nn.Identity(), F.mse_loss))
    scores = trainer.evaluate(DataLoader(TensorDataset(X, X * 0), 6, drop_last=True))
    assert scores["loss"] == pytest.approx(X.square().mean().item())


@pytest.mark.parametrize("wrap", [SequenceDataset, lambda items: DataLoader(items, 10)])
def test_a_limited_evaluation_samples_all_of_sorted_data(wrap):
    items = [{"level": torch.tensor(float(index // 100))} for index in range(1000)]
    trainer = quiet(Recorder())
    options = {"max_epochs": 2, "max_eval_batches": 8, "batch_size": 10}
    trainer.train(Level(), val_data=wrap(items), **options)
    assert len(set(trainer.history["val/level"])) == 1
    assert trainer.history[0]["val/level"] == pytest.approx(4.5, abs=1)
