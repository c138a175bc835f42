"""Optimizers that train at one point and are scored at another, such as schedule-free AdamW."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_ROUNDING = 64  # In units of a tensor's largest value times its dtype's epsilon.


def has_two_points(optimizer: object) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class ScheduleFreeSwitch:
    """Calls an optimizer's `train` and `eval`, which move its parameters between the two points.

    The way there and back rounds the weights. A plain loop goes it once per epoch, so any other
    trip, as for a checkpoint in mid-epoch, must end exactly where it began.

    Attributes:
        training_point: The values that the parameters had when they left it in mid-epoch.
    """

    def __init__(
        self, optimizer: Any, masters: Callable[[], AbstractContextManager[dict[Tensor, Tensor]]]
    ) -> None:
        """Within `masters` the optimizer holds the master weights, if there are any."""
        self.training_point: Mapping[Tensor, Tensor] = {}
        self._optimizer = optimizer
        self._masters = masters
        self._is_training = False
        optimizer.eval()

    def to_evaluation(self) -> None:
        if self._is_training:
            groups = self._optimizer.param_groups
            moved = [p for group in groups for p in group["params"] if p in self._optimizer.state]
            with self._masters() as masters:
                self.training_point = {p: masters.get(p, p).detach().clone() for p in moved}
                self._optimizer.eval()
            self._is_training = False

    @torch.no_grad()
    def to_training(self) -> None:
        if self._is_training:
            return
        with self._masters() as masters:
            self._optimizer.train()
            self._is_training = True
            for parameter, value in self.training_point.items():
                stepped, value = masters.get(parameter, parameter), value.to(parameter.device)
                if _differ_by_rounding(stepped, value):  # Otherwise someone has set new weights.
                    stepped.copy_(value)
        self.training_point = {}


def _differ_by_rounding(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype or not one.numel():
        return False
    limit = _ROUNDING * torch.finfo(one.dtype).eps * other.abs().max()
    return bool((one - other).abs().max() <= limit)
