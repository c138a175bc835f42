"""A loss whose rows have weights, as scikit-learn's `sample_weight` gives them."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from trainlib.errors import check_callable

Loss = Callable[..., Tensor]


class WeightedLoss(nn.Module):
    """The mean over the rows of each one's loss times its weight.

    The labels that it gets are the targets, the weights, and then anything.
    """

    unit: Tensor | None

    def __init__(
        self, loss: Loss, n_outputs: int, has_weights: bool, unit: Tensor | None = None
    ) -> None:
        """Outputs and targets are divided by `unit`, which has a value for each column."""
        super().__init__()
        check_callable("loss", loss)
        self.unreduced, self.n_outputs, self.has_weights = _unreduced(loss), n_outputs, has_weights
        self.register_buffer("unit", unit)

    def forward(self, output: Tensor, labels: Sequence[Tensor]) -> Tensor:
        targets, weights, rows = labels[0], labels[1], len(labels[0])
        if output.numel() != rows * self.n_outputs:
            raise ValueError(
                f"the module has given the shape {tuple(output.shape)} for {rows} rows; "
                f"it must give n_outputs={self.n_outputs} values for each"
            )
        output = output.reshape(rows, self.n_outputs)
        if self.unit is not None:
            output, targets = output / self.unit, targets / self.unit
        losses = self.unreduced(output, targets)
        if losses.ndim:
            return torch.mean(losses.reshape(rows, -1).mean(1) * weights)
        if self.has_weights:
            raise ValueError(
                "loss gives one number for the batch, so sample_weight and class_weight cannot "
                "apply; make it return a value for each row"
            )
        return losses


def _unreduced(loss: Loss) -> Loss:
    """Return it with `reduction="none"`, if it has that setting. A class is instantiated."""
    loss = loss() if isinstance(loss, type) else loss
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss)
        if hasattr(loss, "reduction"):
            vars(loss)["reduction"] = "none"
        return loss
    with suppress(ValueError):  # It may have no signature.
        if "reduction" in inspect.signature(loss).parameters:
            return partial(loss, reduction="none")
    return loss
