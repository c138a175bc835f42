"""What one step has gathered: each optimizer's losses, and what became of its update."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainlib.training.feed import Weighted
from trainlib.training.losses import Turns
from trainlib.training.optimizers import Slot
from trainlib.training.tally import LOSS, OWN, RECORDED, Tally

Recorded = list[tuple[str, Any]]


class Share:
    """One optimizer's part of a step. `row` holds its gradient's norm, then `losses`."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.losses: list[Tensor] = []
        self.terms: list[tuple[str, float]] = []
        self.weight = 0.0
        self.row: Tensor | None = None
        self.applied = False
        self.skipped = False

    def mean(self) -> Tensor:
        return _mean(self.losses, [weight for _, weight in self.terms])


class Outcome:
    def __init__(self, slots: Sequence[Slot], total: float) -> None:
        self.total = total
        self.shares = [Share(slot) for slot in slots]
        self.waiting: list[tuple[Weighted, Turns, Recorded]] = []
        self._recorded: list[tuple[Recorded, float]] = []

    @property
    def skipped(self) -> bool:
        return any(share.skipped for share in self.shares)

    def recording(self, weight: float) -> Recorded:
        """A list for one batch's recorded values."""
        self._recorded.append(([], weight))
        return self._recorded[-1][0]

    def add(self, index: int | None, loss: Tensor, weight: float) -> None:
        for share in self.shares if index is None else [self.shares[index]]:
            share.losses.append(loss)
            share.terms.append(("loss" if index is None else f"loss{share.slot.suffix}", weight))
            share.weight += weight

    def count(self, tally: Tally, processes: int) -> None:
        """Add the step to the epoch's sums. What was not finite stays out of them."""
        for share in self.shares:
            for name, _ in share.terms:
                tally.claim(name, LOSS)
            if share.applied and share.row is not None:
                norm = f"grad_norm{share.slot.suffix}", 1 / processes  # Each adds the same one.
                tally.add_row([norm, *share.terms], share.row)
        for recorded, weight in self._recorded:
            if recorded:
                tally.add_values(recorded, 0 if self.skipped else weight, RECORDED)

    def values(self) -> Mapping[str, Tensor]:
        """The step's mean losses and recorded numbers, for callbacks."""
        means = {share.terms[0][0]: share.mean() for share in self.shares if share.terms}
        if means and "loss" not in means:
            means = {"loss": torch.stack(list(means.values())).sum(), **means}
        numbers: dict[str, list[tuple[Tensor, float]]] = {}
        for recorded, weight in self._recorded:
            for name, value in recorded:
                if weight and isinstance(value, Tensor | Real):
                    numbers.setdefault(name, []).append((torch.as_tensor(value), weight))
        return means | {name: _mean(*zip(*pairs, strict=True)) for name, pairs in numbers.items()}


def reserve_names(tally: Tally, slots: Sequence[Slot]) -> None:
    tally.claim("loss", LOSS)
    for slot in slots:
        tally.claim(f"lr{slot.suffix}", OWN)
        tally.claim(f"grad_norm{slot.suffix}", OWN)


def _mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    if len(values) == 1:
        return values[0]
    parts = [value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True)]
    return torch.stack(parts).sum()
