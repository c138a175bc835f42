"""The user's own collectives work on even batches, and are an error on uneven ones."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainlib import ArrayDataset, Estimator, Trainer

from kit.ranks import launch


class Net(Estimator):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh())

    def loss(self, x):
        return (self(x) - x).square().mean()


class Gathering(Net):
    def loss(self, x):
        parts = [x]
        if dist.is_initialized():
            parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, x)
        return (self(x) - torch.cat(parts).mean(0) * self.training).square().mean()


def items(count, seed=1):
    return ArrayDataset({"x": torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))})


def trained(estimator, train=64, val=32, strategy="auto", **settings):
    trainer = Trainer(estimator, "cpu", seed=0, strategy=strategy, verbose=False, **settings)
    trainer.train(items(train), val_data=items(val, 2), batch_size=16, max_epochs=2)
    return [trainer.history[-1][name] for name in ("train/loss", "val/loss", "train/grad_norm")]


def outcomes(settings):
    errors = []
    for train, val in [(66, 32), (67, 32), (2, 32), (64, 33), (64, 35), (64, 2)]:
        with pytest.raises(ValueError, match=r"does not divide evenly.*trainlib\.gather") as caught:
            trained(Gathering(), train, val, **settings)
        errors.append(str(caught.value))
    return errors, trained(Gathering(), 68, 36, **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"strategy": "fsdp"}, {"strategy": "fsdp", "chkpt_kwargs": {"sharded": True}}],
)
def test_all_gather_in_loss(settings):
    (errors, scores), other = launch(2, outcomes, settings)
    assert (errors, scores) == other
    assert "allgather of (3, 4), (3, 4) in process 0" in errors[1]
    assert scores == pytest.approx(trained(Gathering(), 68, 36), rel=1e-4)


def on_a_grid():
    dist.init_process_group("gloo")
    estimator, mesh = Net(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    for layer in estimator.layers:
        fully_shard(layer, mesh=mesh)
    return trained(estimator, strategy="fsdp")


def test_fsdp_on_a_2d_mesh_has_the_norm_of_one_process():
    assert launch(4, on_a_grid)[0] == pytest.approx(trained(Net()), rel=1e-4)
