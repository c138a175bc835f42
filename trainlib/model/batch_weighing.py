"""Weigh a batch: find what its loss is a mean over, so that batches of any size add up rightly."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.data.loading.loader import Batch
from trainlib.distributed.guard import Share
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator
from trainlib.metrics.watch import Watch
from trainlib.model.counting import ItemCounter, cannot_count
from trainlib.utils.arguments import arguments_of, overrides


class MicroBatch(NamedTuple):
    """What one call of `loss` gets.

    Attributes:
        weight: What its loss is a mean over: its items, or what `batch_weight` says.
        metric_weight: The same for its metrics. It differs if a loss weighs or ignores classes.
        size: Its items; None if it came from an iterable of batches.
        items: Its items, if need be as they were counted; None if they cannot be.
        is_dummy: It only keeps a rank that has no items in step with the others, and has weight 0.
        exact_weight: Its weight, if only the device knows it. Its items then stand in as `weight`.
        correction: In that case, the factor that gives its loss its true share of the step.
        watch: For the first batch of a call, what `loss` and `metrics` are to run under.
        share: Its place in a batch that several ranks hold.
    """

    kwargs: Mapping[str, Any]
    weight: float
    metric_weight: float
    size: int | None
    items: int | None
    is_dummy: bool
    exact_weight: Tensor | None = None
    correction: Tensor | None = None
    watch: Watch | None = None
    share: Share | None = None


class BatchWeigher:
    """Weighs by the estimator's `batch_weight`, by what its loss counts, or else by items."""

    def __init__(self, estimator: Estimator[Any], strategy: Strategy, scales_loss: bool) -> None:
        self._estimator, self._device, self._comm = estimator, strategy.device, strategy.comm
        self._counts_items = not overrides(estimator, Estimator, "batch_weight")
        self._weighs_losses = self._counts_items and estimator._weighs_losses()
        # Gradients are rescaled to their true weight once they are reduced, so the items can stand
        # in for it and spare the ranks an exchange. Under fp16 that could overflow.
        may_stand_in = self._comm.world_size > 1 and not scales_loss
        self._items_are_total = self._counts_items and (not self._weighs_losses or may_stand_in)
        self._weight_arguments = arguments_of(estimator, "batch_weight")
        self._counter, self._silent_counter = ItemCounter(), ItemCounter(warns=False)

    def weigh(self, batch: Batch, mapped: Mapping[str, Any], kwargs: dict[str, Any]) -> MicroBatch:
        """`mapped` are the estimator's arguments on the host, and `kwargs` those on the device."""
        weight = None
        if not self._counts_items and not batch.is_dummy:
            weight = self._batch_weight(kwargs)
        items = batch.size
        if items is None and weight is None:
            if (items := self._counter.count(kwargs, batch.data, batch.sampled)) is None:
                raise cannot_count(kwargs)
        elif items is None:  # It only tells the throughput.
            items = batch.sampled or self._silent_counter.count(kwargs, batch.data, None)
        if weight is None:
            weight = items or 0
        loss_weight = None
        if self._weighs_losses and not batch.is_dummy:
            loss_weight = self._estimator._loss_weight(mapped)  # Still on the host.
        if isinstance(loss_weight, Tensor):
            if self._comm.world_size == 1:
                return MicroBatch(kwargs, weight, weight, batch.size, items, False, loss_weight)
            loss_weight = float(loss_weight)  # The ranks add their weights up on the host.
        if loss_weight is None:
            loss_weight = weight
        return MicroBatch(
            kwargs, loss_weight, weight, batch.size, items, batch.is_dummy, share=batch.share
        )

    def weigh_step(
        self, microbatches: list[MicroBatch], items: int | None
    ) -> tuple[list[MicroBatch], float]:
        """Return this rank's micro-batches for a step, and their weight over all ranks.

        The step's `items` may stand in for that weight, which `Step` then corrects.
        """
        if len(microbatches) > 1 and any(each.exact_weight is not None for each in microbatches):
            microbatches = _with_corrections(microbatches, self._device)
        if self._items_are_total and items:
            return microbatches, items
        if len(microbatches) == 1 == self._comm.world_size and microbatches[0].weight:
            return microbatches, microbatches[0].weight  # The usual step, which has nothing to add.
        if total := self._total_weight(microbatches):
            return microbatches, total
        # As in a loop of one's own, a batch with no items makes a step: DP-SGD must add its noise.
        for index, each in enumerate(microbatches):
            if each.items == 0 and not each.is_dummy:
                microbatches[index] = each._replace(weight=1.0, exact_weight=None, correction=None)
        return microbatches, self._total_weight(microbatches)

    def _total_weight(self, microbatches: list[MicroBatch]) -> float:
        return self._comm.all_reduce([sum(each.weight for each in microbatches)])[0]

    def _batch_weight(self, kwargs: Mapping[str, Any]) -> float | None:
        given = self._estimator.batch_weight(**self._weight_arguments.pick(kwargs))
        if given is None:
            return None
        is_one_number = not isinstance(given, Tensor) or given.numel() == 1
        if not is_one_number or not 0 <= (weight := float(given)) < math.inf:
            raise ValueError(f"batch_weight must give one finite number, 0 or more, not {given!r}")
        return weight


def _with_corrections(microbatches: list[MicroBatch], device: torch.device) -> list[MicroBatch]:
    """Each is weighted by its items on the host, and corrected to its count on the device."""
    counts = [
        each.weight if each.exact_weight is None else each.exact_weight for each in microbatches
    ]
    total_count = torch.as_tensor(sum(counts), device=device).float().clamp(min=1e-30)
    total_weight = sum(each.weight for each in microbatches)
    return [
        each._replace(correction=count / total_count * (total_weight / (each.weight or 1)))
        for each, count in zip(microbatches, counts, strict=True)
    ]
