"""Small datasets for the estimators in models.py."""

import torch

from trainlib import ArrayDataset

IN_ORDER = {"val_frac": 0, "dataloader_kwargs": {"shuffle": False}}


def points(count=50):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 4, generator=generator)
    return x, (x[:, 0] + 0.7 * torch.randn(count, generator=generator) > 0).long()


def labelled(count=50):
    x, y = points(count)
    return ArrayDataset({"x": x, "y": y})


def values(*numbers):
    return ArrayDataset({"x": torch.tensor(numbers, dtype=torch.float32)})
