"""From a batch as it was read to the estimator's arguments, on the device, with their weight."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.data.collation.graphs import as_joined_graphs, graph_kwargs
from trainlib.data.loading.loader import Batch, StepBatches
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_callable
from trainlib.estimator import BATCH_METHODS, Estimator
from trainlib.metrics.watch import FIELD, Text, Watch
from trainlib.model.counting import ItemCounter, cannot_count
from trainlib.model.placement import to_device
from trainlib.supervised import Supervised
from trainlib.utils.arguments import arguments_of, overrides
from trainlib.utils.tree import children, private_copy

_MOST_WATCHED = 8  # Single items show no broadcast, so the watch waits a while for a larger batch.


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


class BatchPreparer:
    """Applies the batch map, moves the result to the device, and weighs it.

    Attributes:
        example: The arguments of the session's first step, until someone takes them.
        first: This call's first training batch of several items, until someone takes it.
        text_fields: The classes of each field that holds the class numbers of text, by its key or
            position in a batch as it was read.
        on_first_batch: Is called once, with a training batch as it was read and as it was mapped.
        evaluates_sums: Whether an evaluation has found that `loss` is a sum over the items.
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
        self.first: MicroBatch | None = None
        self.text_fields: Mapping[Any, Sequence[object]] = {}
        self.on_first_batch: Callable[[Any, Mapping[str, Any]], None] | None = None
        self.evaluates_sums = False
        self._watched = Counter[str]()
        self._estimator = estimator
        self._batch_map = estimator._as_kwargs if batch_map is None else batch_map
        self._has_batch_map = batch_map is not None
        self.device, self._comm = strategy.device, strategy.comm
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
        if self._watched[""] < _MOST_WATCHED:
            microbatches = [self.watched_if_first(batch, "") for batch in step.batches]
            self.first = next((each for each in microbatches if each.watch), None)
        else:
            microbatches = list(map(self.microbatch, step.batches))
        if microbatches and self._estimator._link.step == 0:
            self.example = microbatches[0].kwargs
        if len(microbatches) > 1 and any(each.exact_weight is not None for each in microbatches):
            microbatches = _with_corrections(microbatches, self.device)
        if self._items_are_total and step.items:
            return microbatches, step.items
        if total := self._total_weight(microbatches):
            return microbatches, total
        # As in a loop of one's own, a batch with no items makes a step: DP-SGD must add its noise.
        for index, each in enumerate(microbatches):
            if each.items == 0 and not each.is_dummy:
                microbatches[index] = each._replace(weight=1.0, exact_weight=None, correction=None)
        return microbatches, self._total_weight(microbatches)

    def _total_weight(self, microbatches: list[MicroBatch]) -> float:
        return self._comm.all_reduce([sum(each.weight for each in microbatches)])[0]

    def take_example(self) -> Mapping[str, Any] | None:
        example, self.example = self.example, None
        return example

    def watched_if_first(self, batch: Batch, data_name: str) -> MicroBatch:
        """`microbatch(batch)`, with a watch if it is the first that this call has of that data."""
        if batch.is_dummy or self._watched[data_name] >= _MOST_WATCHED:
            return self.microbatch(batch)
        watch, fields = Watch(self._estimator), children(batch.data) or {}
        watch.mark(batch.data, FIELD)
        for key in self.text_fields.keys() & fields.keys():
            watch.mark(fields[key], FIELD._replace(text=Text(key, self.text_fields[key])))
        report = None if data_name else self.on_first_batch
        unmapped = private_copy(batch.data) if report else None  # The map may work in place.
        # The watch follows text through the batch map.
        microbatch = (
            watch.call(self.microbatch, batch) if self.text_fields else self.microbatch(batch)
        )
        if report is not None:
            self.on_first_batch = None
            report(unmapped, microbatch.kwargs)
        watch.mark(microbatch.kwargs, FIELD)
        watch.items, watch.gave_sum = microbatch.items, self._estimator._sums_loss()
        self._watched[data_name] += 1 if microbatch.items in (0, 1) else _MOST_WATCHED
        return microbatch._replace(watch=watch)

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
        if isinstance(loss_weight, Tensor):
            if self._comm.world_size == 1:
                return MicroBatch(kwargs, weight, weight, batch.size, items, False, loss_weight)
            loss_weight = float(loss_weight)  # The ranks add their weights up on the host.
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
        device, channels_last, pin = self.device, self._channels_last, self._pin
        return {key: to_device(value, device, channels_last, pin) for key, value in mapped.items()}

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


def bind_trainer(
    batch_map: Callable[..., Any] | None, trainer: object
) -> Callable[[Any], Any] | None:
    """A batch map of one argument, from one that takes `(batch)` or `(batch, trainer)`."""
    if batch_map is None:
        return None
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
