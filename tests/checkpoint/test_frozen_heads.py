"""`frozen=False` saves the frozen layers that a script draws at random."""

import pytest
import torch
from torch import nn

from trainlib import ArrayDataset, Supervised, Trainer


def network(seed):
    torch.manual_seed(0)  # Stands in for loading pretrained weights.
    body = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 256))
    torch.manual_seed(seed)
    model = nn.Sequential(body)
    model.head = nn.Linear(256, 128)
    return model


def with_peft(seed):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0.0"], modules_to_save=["head"])
    return peft.get_peft_model(network(seed), config)


def with_a_small_frozen_layer(seed):
    model = network(seed).requires_grad_(False)
    model.head = nn.Sequential(nn.Linear(256, 8).requires_grad_(False), nn.Linear(8, 128))
    return model


@pytest.mark.parametrize("build", [with_peft, with_a_small_frozen_layer])
def test_it_loads_under_another_seed(build):
    def trainer(seed):
        estimator = Supervised(build(seed), nn.MSELoss())
        return Trainer(estimator, "cpu", verbose=False, chkpt_kwargs={"frozen": False})

    data, first, second = (
        ArrayDataset(torch.randn(20, 4), torch.randn(20, 128)),
        *map(trainer, (1, 2)),
    )
    first.train(data, max_epochs=1)
    second.load_model()
    assert torch.equal(second.predict(data), first.predict(data))
    saved = torch.load(f"{first.checkpoint_path(1)}/weights.pt")
    assert (256, 1024) not in [each.shape for each in saved.values()]
