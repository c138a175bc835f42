"""Find out whether a resume loses anything, by comparing an unbroken and a resumed run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from trainlib.utils.tree import leaves

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

_MOST_COMPARED = 4096


class Moment(NamedTuple):
    """A sample of each tensor in a run's weights at one point."""

    weights: list[Tensor]

    @staticmethod
    def of(trainer: Trainer[Any, Any]) -> Moment:
        tensors = filter(_can_compare, leaves(trainer.estimator.state_dict()))
        flat = (tensor.detach().flatten() for tensor in tensors)
        return Moment([f[:: 1 + len(f) // _MOST_COMPARED].to("cpu", copy=True) for f in flat])

    def is_like(self, other: Moment, tolerance: float) -> bool:
        return len(self.weights) == len(other.weights) and all(
            (a.dtype, a.shape) == (b.dtype, b.shape)
            and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
            for a, b in zip(self.weights, other.weights, strict=True)
        )


def _can_compare(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_special = value.is_nested or value.is_meta or value.is_quantized
    return value.layout is torch.strided and not is_special


class Comparison(NamedTuple):
    """An unbroken run at the break and at its end, and another that is stopped and resumed."""

    at_break: Moment
    at_end: Moment
    stopped: Moment
    resumed: Moment
    resumed_at_end: Moment
    tolerance: float

    def is_repeatable(self) -> bool:
        return self.at_break.is_like(self.stopped, self.tolerance)

    def weights_differ(self) -> bool:
        is_alike = self.at_end.is_like(self.resumed_at_end, 10 * self.tolerance)
        return self.is_repeatable() and not is_alike
