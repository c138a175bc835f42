"""From a batch as it was read to the estimator's arguments, on the device, with their weight."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from trainlib.data.collation.graphs import as_joined_graphs, graph_kwargs
from trainlib.data.loading.loader import Batch, Loader, StepBatches
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_callable
from trainlib.estimator import BATCH_METHODS, Estimator
from trainlib.metrics.watch import FIELD, Text, Watch
from trainlib.model.batch_weighing import BatchWeigher, MicroBatch
from trainlib.model.placement import to_device
from trainlib.model.refill import Refill
from trainlib.supervised import Supervised
from trainlib.utils.arguments import arguments_of, overrides
from trainlib.utils.tree import children, private_copy

_MOST_WATCHED = 8  # Single items show no broadcast, so the watch waits a while for a larger batch.


class BatchPreparer:
    """Applies the batch map, moves the result to the device, and weighs it.

    Attributes:
        example: The arguments of the session's first step, until someone takes them.
        first: This call's first training batch of several items, until someone takes it.
        text_fields: The classes of each field that holds the class numbers of text, by its key or
            position in a batch as it was read.
        on_first_batch: Is called once, with a training batch as it was read and as it was mapped.
        evaluates_sums: Whether an evaluation has found that `loss` is a sum over the items.
        is_plain: Whether preparing a batch runs none of the user's code.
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
        self._refill: Refill | None = None
        self._watched = Counter[str]()
        self._estimator = estimator
        self._batch_map = estimator._as_kwargs if batch_map is None else batch_map
        self._has_batch_map = batch_map is not None
        self.is_plain = batch_map is None and not overrides(estimator, Estimator, "batch_weight")
        self.device = strategy.device
        self._channels_last = channels_last
        self._pin = pin_memory
        self._weigher = BatchWeigher(estimator, strategy, scales_loss)

    def for_step(self, step: StepBatches) -> tuple[list[MicroBatch], float]:
        """This rank's micro-batches for a training step, and their weight over all ranks."""
        if self._watched[""] < _MOST_WATCHED:
            microbatches = [self.watched_if_first(batch, "") for batch in step.batches]
            self.first = next((each for each in microbatches if each.watch), None)
        else:
            microbatches = list(map(self.microbatch, step.batches))
        if microbatches and self._estimator._link.step == 0:
            self.example = microbatches[0].kwargs
        return self._weigher.weigh_step(microbatches, step.items)

    def refill(self, microbatch: MicroBatch, loader: Loader) -> bool:
        """Gather the next step into a micro-batch's own tensors, or say that it does not fit."""
        if self._refill is None or self._refill.microbatch is not microbatch:
            self._refill = Refill(microbatch, loader, self._estimator)
        return self._refill()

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
        return self._weigher.weigh(batch, mapped, self._on_device(mapped))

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
