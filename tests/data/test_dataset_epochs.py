"""What an epoch reads: the workers' view of the data, and the size of the training sample."""

import multiprocessing
from collections import defaultdict

import pytest
import torch
from torch.utils.data import Dataset, get_worker_info

from kit.callbacks import hooks
from kit.data import values
from kit.models import One, variant
from kit.trainers import quiet


class Levels(Dataset):
    level = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        worker = get_worker_info()
        return {"x": float(index), "level": self.level, "seed": worker.seed % 997 if worker else 0}


def read_by_epoch(field, loading, **options):
    data, seen = Levels(), defaultdict(list)

    def note(batch, trainer):
        seen[trainer.estimator.training, trainer.epoch] += batch[field].tolist()
        return {"x": batch["x"]}

    def raise_level(trainer, row):
        data.level = trainer.epoch + 1

    quiet(One(), seed=0, callbacks=[hooks(on_epoch_end=raise_level)]).train(
        data, note, val_data=data, batch_size=4, max_epochs=3, dataloader_kwargs=loading, **options
    )
    return seen


FRESH = {"num_workers": 1, "persistent_workers": False, "multiprocessing_context": "fork"}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 2, 4])
def test_workers_that_do_not_persist_see_what_a_hook_changes(steps):
    levels = read_by_epoch("level", FRESH, steps_per_epoch=steps)
    assert [set(levels[True, epoch]) for epoch in range(3)] == [{1}, {2}, {3}]
    assert [set(levels[False, epoch]) for epoch in range(4)] == [{0}, {1}, {2}, {3}]
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_new_workers_go_on_in_the_same_order():
    assert read_by_epoch("x", FRESH, steps_per_epoch=2) == read_by_epoch("x", {}, steps_per_epoch=2)


@pytest.mark.slow
def test_new_workers_get_new_seeds():
    seeds = read_by_epoch("seed", FRESH)
    assert len({seeds[True, epoch][0] for epoch in range(3)}) == 3


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 200),
        ({"steps_per_epoch": 5}, 10),
        ({"steps_per_epoch": 5, "accumulate": 3}, 30),
        ({"steps_per_epoch": 500}, 200),
        ({"steps_per_epoch": 5, "eval_train": "all"}, 2000),
    ],
)
def test_train_eval_is_a_tenth_of_an_epoch(options, size):
    seen = []

    def metrics(self, x):
        seen.append(x)
        return {"mean": x.mean()}

    trainer = quiet(variant(One, metrics=metrics))
    trainer.train(values(*range(2000)), batch_size=20, val_frac=0, max_steps=1, **options)
    before, after = torch.cat(seen).chunk(2)
    assert len(before.unique()) == size and torch.equal(before, after)
    assert before.min() < 700 and before.max() > 1300
