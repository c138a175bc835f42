"""The default network of the scikit-learn estimators. Their pickles name this module's classes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Gates(nn.Module):
    """Learns a factor between 0 and 2 for each input, so that useless ones fade, as in a tree."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, inputs: Tensor) -> Tensor:
        # They must move faster than the layer behind them, which would otherwise fit the noise.
        return inputs * (2 * (20 * self.weight).sigmoid())


class Unscale(nn.Module):
    """Turns standard scores into the units of the `targets`, which have a column for each."""

    mean: Tensor
    scale: Tensor

    def __init__(self, targets: NDArray[Any], weights: NDArray[Any]) -> None:
        super().__init__()
        mean = np.average(targets.astype(float), 0, weights)
        scale = np.sqrt(np.average((targets - mean) ** 2, 0, weights))
        is_constant = scale <= 1e-12 * np.abs(mean)  # But for the rounding of the mean.
        self.register_buffer("mean", torch.tensor(mean).float())
        self.register_buffer("scale", torch.tensor(np.where(is_constant, 1, scale)).float())

    def forward(self, scores: Tensor) -> Tensor:
        return scores.reshape(scores.shape[0], -1) * self.scale + self.mean


class Rates(Unscale):
    """Turns logarithms into positive rates around the mean of the `targets`, for a Poisson loss."""

    def forward(self, scores: Tensor) -> Tensor:
        return scores.reshape(scores.shape[0], -1).exp() * self.mean


def mlp(
    n_features: int, n_outputs: int, hidden: Sequence[int] = (128, 128), dropout: float = 0.1
) -> nn.Module:
    widths = [n_features, *np.atleast_1d(hidden).astype(int).tolist()]
    layers = nn.Sequential(Gates(n_features))
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
    return layers.append(nn.Linear(widths[-1], n_outputs))
