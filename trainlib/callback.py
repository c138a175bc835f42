"""`Callback`: the hooks that training calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from trainlib.trainer import Trainer


class Callback:
    """Code that runs beside training, on every rank. Override the hooks you need.

    A callback that has `state_dict` and `load_state_dict` is saved and resumed with the run.
    """

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        """At the start of each call of `train`, after any resume."""

    def on_gradients(self, trainer: Trainer[Any, Any], optimizer: Optimizer) -> None:
        """Before `optimizer` steps. Its gradients are whole, unscaled and not yet clipped."""

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        """After each step, with this rank's losses and recorded numbers, still on the device."""

    def on_step_log(self, trainer: Trainer[Any, Any], point: Mapping[str, float]) -> None:
        """Every `log_every_steps`, with "step" and the `step/` means over those steps and ranks."""

    def on_evaluate(self, trainer: Trainer[Any, Any], row: dict[str, float]) -> None:
        """After each evaluation. Columns added to `row` reach the monitors and the history."""

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        """After each epoch, epoch 0 too, before its checkpoint is written."""

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        """At the end of each call of `train`, however it ends."""
