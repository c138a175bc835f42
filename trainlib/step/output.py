"""What a step gives back: its losses, its gradient norms, and which updates were applied."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from trainlib.metrics.accumulator import MetricAccumulator, Scalars, Term, element_names, unnested
from trainlib.metrics.nesting import column_names
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.losses import Recorded
from trainlib.optim.optimizers import NamedOptimizer
from trainlib.utils.devices import together
from trainlib.utils.tree import map_tensors


class Update:
    """One optimizer's part in a step.

    Attributes:
        losses: One for each micro-batch that gave this optimizer a loss.
        terms: For each of those, its name in the history and its micro-batch's batch weight.
        weight: The sum of those micro-batches' weights, as the host knows them.
        norm_and_losses: The gradient norm followed by the losses; None if there was no gradient.
        applied: Whether the optimizer's step has run. If the non-finite check is deferred, that
            step may yet have skipped itself on the device.
    """

    __slots__ = ("applied", "losses", "norm_and_losses", "optimizer", "terms", "weight")

    def __init__(self, optimizer: NamedOptimizer) -> None:
        self.optimizer = optimizer
        self.losses: list[Tensor] = []
        self.terms: list[Term] = []
        self.weight = 0.0
        self.norm_and_losses: Scalars | None = None
        self.applied = False

    def mean_loss(self) -> Tensor:
        return _weighted_mean(self.losses, [weight for _, weight in self.terms])


class StepOutput:
    """The result of one step on this rank. Its numbers are still on the device.

    Attributes:
        updates: One for each optimizer, in order.
        microbatches: Those that it was given.
        recorded: For each micro-batch, what `loss` recorded and the micro-batch's weight.
        total_weight: The weight of the step's micro-batches over all ranks.
        non_finite: Whether any update was held back because something was not finite.
    """

    __slots__ = ("microbatches", "non_finite", "recorded", "total_weight", "updates")

    def __init__(
        self,
        optimizers: Sequence[NamedOptimizer],
        microbatches: Sequence[MicroBatch],
        total_weight: float,
    ) -> None:
        self.microbatches = microbatches
        self.updates = list(map(Update, optimizers))
        self.recorded: list[tuple[Recorded, float]] = []
        self.total_weight = total_weight
        self.non_finite = False

    def add_loss(
        self, index: int | None, loss: Tensor, microbatch: MicroBatch, is_sum: bool
    ) -> None:
        """`index` is the optimizer that the loss is for, or None if it is for all of them."""
        weight = microbatch.weight if microbatch.exact_weight is None else microbatch.exact_weight
        for update in self.updates if index is None else [self.updates[index]]:
            update.weight += microbatch.weight
            if microbatch.items != 0:  # A mean over no items is NaN, though its gradient is 0.
                name = "loss" if index is None else update.optimizer.loss_name
                update.losses.append(loss / weight if is_sum else loss)
                update.terms.append((name, weight))

    def copy_tensors(self) -> None:
        """Replace its tensors with copies, since a replay is going to overwrite them."""
        for update in self.updates:
            update.losses = list(map(Tensor.clone, update.losses))
        if any(recorded for recorded, _ in self.recorded):
            self.recorded = map_tensors(Tensor.clone, self.recorded)

    def add_to(self, metrics: MetricAccumulator, world_size: int) -> dict[str, float]:
        """Add what was finite to the epoch's sums. Gives the learning rates, by name."""
        rates = {}
        for update in self.updates:
            optimizer = update.optimizer
            for name, _ in update.terms:
                metrics.reserve(name, "loss")
            if update.applied and update.norm_and_losses is not None:
                norm_term = optimizer.grad_norm_name, 1 / world_size  # Every rank adds the same.
                metrics.add_scalars([norm_term, *update.terms], update.norm_and_losses)
            groups = optimizer.optimizer.param_groups
            if (lr := groups[0].get("lr")) is not None:
                rates[optimizer.lr_name] = float(lr)
            if len(groups) > 1 or "name" in groups[0]:
                rates |= optimizer.group_rates()
        metrics.values.update(rates)
        for recorded, weight in self.recorded:
            if self.non_finite:
                metrics.discard(recorded)
            elif recorded:
                metrics.add(recorded, weight, "record")
        return rates

    def values(self) -> Mapping[str, Tensor]:
        """The step's mean losses and recorded numbers, for `Callback.on_step_end`."""
        means = {update.terms[0][0]: update.mean_loss() for update in self.updates if update.terms}
        if means and "loss" not in means:
            means = {"loss": torch.stack(together(list(means.values()))).sum(), **means}
        numbers: dict[str, list[tuple[Tensor, float]]] = {}
        for recorded, weight in self.recorded:
            for name, value in unnested(recorded):
                if weight and isinstance(value, Tensor | Real | np.ndarray):
                    numbers.setdefault(name, []).append((torch.as_tensor(value), weight))
        for name, pairs in numbers.items():
            mean = _weighted_mean(*zip(*pairs, strict=True))
            elements = [mean] if mean.numel() == 1 else mean.flatten()
            means.update(zip(element_names(name, mean), elements, strict=True))
        if not numbers:
            return means
        return dict(zip(column_names(means, taken=()).values(), means.values(), strict=True))


def _weighted_mean(values: Sequence[Tensor], weights: Sequence[float | Tensor]) -> Tensor:
    if len(values) == 1:
        return values[0]
    parts = [value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True)]
    return torch.stack(together(parts)).sum(0)
