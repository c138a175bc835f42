"""A loss whose rows have weights, as scikit-learn's `sample_weight` gives them."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainlib.errors import check_callable
from trainlib.metrics.loss_functions import setting

Loss = Callable[..., Tensor]
SCALE_FREE = (F.mse_loss, F.l1_loss, nn.MSELoss, nn.L1Loss)
POISSON = (F.poisson_nll_loss, nn.PoissonNLLLoss)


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
        self.kind = kind_of(self.unreduced)
        if self.kind in (F.binary_cross_entropy, nn.BCELoss):
            raise ValueError("BCELoss takes probabilities, and gets logits; use BCEWithLogitsLoss")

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
        losses = self.unreduced(*self._as_taken(output, targets))
        if losses.ndim:
            return torch.mean(losses.reshape(rows, -1).mean(1) * weights)
        if self.has_weights:
            raise ValueError(
                "loss gives one number for the batch, so sample_weight and class_weight cannot "
                "apply; make it return a value for each row"
            )
        return losses

    def _as_taken(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Convert logits or values, as `predict` reads them, to what torch's loss takes."""
        if self.kind in (F.nll_loss, nn.NLLLoss):
            return output.log_softmax(1), targets
        if self.kind in POISSON and setting(self.unreduced, "log_input", True):
            return output.clamp_min(1e-30).log(), targets
        is_binary = self.kind in (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss)
        if is_binary and targets.ndim == 1:
            if self.n_outputs != 2:
                raise ValueError(
                    f"BCEWithLogitsLoss is for two classes, and y has {self.n_outputs}; use "
                    "CrossEntropyLoss"
                )
            return output[:, 1] - output[:, 0], targets.float()
        return output, targets


def kind_of(loss: object) -> object:
    """Return the class of a module, the function of a `partial`, or else `loss` itself."""
    return type(loss) if isinstance(loss, nn.Module) else getattr(loss, "func", loss)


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
