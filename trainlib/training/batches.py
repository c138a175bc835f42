"""From a batch as it was read to the estimator's arguments, on the device, with their weight."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from trainlib.arguments import arguments_of, overrides
from trainlib.data.graphs import as_joined_graphs, graph_kwargs
from trainlib.data.loader import Batch, StepBatches
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_callable
from trainlib.estimator import BATCH_METHODS, Estimator
from trainlib.supervised import Supervised
from trainlib.training.counting import ItemCounter, cannot_count
from trainlib.training.device import to_device


class MicroBatch(NamedTuple):
    """What one call of `loss` gets.

    Attributes:
        weight: What its loss is a mean over: its items, or what `batch_weight` says.
        metric_weight: The same for its metrics. It differs if a loss weighs or ignores classes.
        size: Its items; None if it came from an iterable of batches.
        items: Its items, if need be as they were counted; None if they cannot be.
        is_dummy: It only keeps a rank that has no items in step with the others, and has weight 0.
    """

    kwargs: Mapping[str, Any]
    weight: float
    metric_weight: float
    size: int | None
    items: int | None
    is_dummy: bool


class BatchPreparer:
    """Applies the batch map, moves the result to the device, and weighs it.

    Attributes:
        example: The arguments of the session's first step, until someone takes them.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        batch_map: Callable[[Any], Any] | None,
        strategy: Strategy,
        channels_last: bool,
        pin_memory: bool,
        scales_loss: bool,
    ) -> None:
        self.example: Mapping[str, Any] | None = None
        self._estimator = estimator
        self._batch_map = estimator._as_kwargs if batch_map is None else batch_map
        self._has_batch_map = batch_map is not None
        self._device, self._comm = strategy.device, strategy.comm
        self._channels_last = channels_last
        self._pin = pin_memory
        self._counts_items = not overrides(estimator, Estimator, "batch_weight")
        self._weighs_losses = self._counts_items and estimator._weighs_losses()
        # Gradients are rescaled to their true weight once they are reduced, so the items can stand
        # in for it and spare the ranks an exchange. Under fp16 that could overflow.
        may_stand_in = self._comm.world_size > 1 and not scales_loss
        self._items_are_total = self._counts_items and (not self._weighs_losses or may_stand_in)
        self._weight_arguments = arguments_of(estimator, "batch_weight")
        self._counter, self._silent_counter = ItemCounter(), ItemCounter(warns=False)

    def for_step(self, step: StepBatches) -> tuple[list[MicroBatch], float]:
        """This rank's micro-batches for a training step, and their weight over all ranks.

        The number of items may stand in for that weight, which `Step` then corrects.
        """
        microbatches = list(map(self.microbatch, step.batches))
        if microbatches and self._estimator._link.step == 0:
            self.example = microbatches[0].kwargs
        if self._items_are_total and step.items is not None:
            return microbatches, step.items
        own_weight = sum(microbatch.weight for microbatch in microbatches)
        return microbatches, self._comm.all_reduce([own_weight])[0]

    def take_example(self) -> Mapping[str, Any] | None:
        example, self.example = self.example, None
        return example

    def microbatch(self, batch: Batch) -> MicroBatch:
        mapped = self._mapped(batch.data)
        kwargs = self._on_device(mapped)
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
        if loss_weight is None:
            loss_weight = weight
        return MicroBatch(kwargs, loss_weight, weight, batch.size, items, batch.is_dummy)

    def kwargs(self, data: Any) -> dict[str, Any]:
        return self._on_device(self._mapped(data))

    def _mapped(self, data: Any) -> Mapping[str, Any]:
        may_be_graphs = not self._has_batch_map and type(data) not in (tuple, dict)
        if may_be_graphs and (graphs := as_joined_graphs(data)) is not None:
            return self._graph_kwargs(graphs)
        mapped = self._batch_map(data)
        if type(mapped) is not dict and not isinstance(mapped, Mapping):
            raise TypeError(
                f"the estimator takes a batch by name, but this one is a {type(mapped).__name__}; "
                'pass a batch_map that returns a mapping, such as lambda b: {"inputs": b[0]}'
            )
        return mapped

    def _graph_kwargs(self, graphs: Any) -> Mapping[str, Any]:
        if isinstance(self._estimator, Supervised):
            labels = getattr(graphs, "y", None)
            return {"inputs": graphs} if labels is None else {"inputs": graphs, "labels": labels}
        return graph_kwargs(graphs, self._parameter_names)

    @cached_property
    def _parameter_names(self) -> list[str]:
        methods = {"forward": 0, **BATCH_METHODS}.items()
        return [
            n for name, skip in methods for n in arguments_of(self._estimator, name, skip).names
        ]

    def _on_device(self, mapped: Mapping[str, Any]) -> dict[str, Any]:
        device, channels_last, pin = self._device, self._channels_last, self._pin
        return {key: to_device(value, device, channels_last, pin) for key, value in mapped.items()}

    def _batch_weight(self, kwargs: Mapping[str, Any]) -> float | None:
        given = self._estimator.batch_weight(**self._weight_arguments.pick(kwargs))
        if given is None:
            return None
        is_one_number = not isinstance(given, Tensor) or given.numel() == 1
        if not is_one_number or not 0 <= (weight := float(given)) < math.inf:
            raise ValueError(f"batch_weight must give one finite number, 0 or more, not {given!r}")
        return weight


def bind_trainer(batch_map: Callable[..., Any], trainer: object) -> Callable[[Any], Any]:
    """A batch map of one argument, from one that takes `(batch)` or `(batch, trainer)`."""
    check_callable("batch_map", batch_map)
    try:
        parameters = list(inspect.signature(batch_map).parameters.values())
    except ValueError:  # A built-in, such as dict.
        return batch_map
    if len(parameters) < 2:
        return batch_map
    second = parameters[1]
    is_positional = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
    if is_positional and (second.default is second.empty or second.name == "trainer"):
        return lambda batch: batch_map(batch, trainer)
    return batch_map
