"""All ranks are told the items and the place at fault, whichever of them had those."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from trainlib import ArrayDataset, NonFiniteError, gather

from kit.rank_models import Gan, Net, items, trainer_of
from kit.ranks import launch, rank


class Rooted(Net):
    def loss(self, x, y):
        return (self(x) * 0 + y).sqrt().mean()


class Contrastive(Net):
    def loss(self, x):
        logits = gather(self.features(x)) @ gather(x).T
        return F.cross_entropy(logits, torch.arange(len(logits)))


class Reducing(Net):
    def loss(self, x, y):
        dist.all_reduce(mean := x.mean(0) * self.training)
        return super().loss(x - mean, y)


class Stubborn(Net):
    """Rank 1 cannot run a batch again."""

    def loss(self, x, y):
        if rank() == 1 and torch._C._len_torch_dispatch_stack():
            raise RuntimeError("not again")
        return super().loss(x, y)


def failure(kind, settings, at, field="x", value=math.nan, count=19, batch_size=8):
    fields = items(count).batch(range(count))
    fields["y"] = fields["y"].abs()
    fields[field][at] = value
    options = {"val_frac": 0, "eval_train": "none", "dataloader_kwargs": {"shuffle": False}}
    with pytest.raises(NonFiniteError) as caught:
        trainer_of(kind(), **settings).train(
            ArrayDataset(fields), batch_size=batch_size, accumulate=2, **options
        )
    return caught.value.source, caught.value.indices


def failures(settings):
    return [
        failure(Net, settings, [1, 15]),
        failure(Gan, settings, 18, "y"),
        failure(Contrastive, settings, 15),
        failure(Stubborn, settings, 15),
        failure(Reducing, settings, 11, count=12, batch_size=6),
        failure(Rooted, settings, 15, "y", -1),
        failure(Rooted, settings, 15, "y", 0),
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": "fsdp"},
        {"strategy": "fsdp", "chkpt_dir": "chkpt", "chkpt_kwargs": {"sharded": True}},
    ],
)
def test_three_ranks(settings):
    backward = ("backward operation SqrtBackward0", [15])
    wanted = [
        ("field 'x'", [1, 15]),
        ("field 'y'", [18]),
        ("field 'x'", [15]),
        ("field 'x'", [15]),
        ("field 'x'", [11]),
        ("loss", [15]),
        (None, list(range(16))) if "chkpt_dir" in settings else backward,
    ]
    assert launch(3, failures, settings) == [wanted] * 3
