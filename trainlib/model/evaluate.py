"""Score data without updating anything."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Any

import torch

from trainlib.attributes.object_backup import ObjectBackup, writes_to_files
from trainlib.attributes.preserve import ModuleBackup
from trainlib.data.loading.loader import Batch
from trainlib.distributed.comm import Communicator
from trainlib.distributed.gather import without_gathering
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator, is_metric_object, modes_kept
from trainlib.metrics.accumulator import MetricAccumulator, unnested
from trainlib.metrics.functions import FunctionResult, MetricFunction
from trainlib.metrics.mean_probe import MeanProbe, on_trial, rounding_of
from trainlib.metrics.mean_test import MeanTest, Samples, numbers_in
from trainlib.metrics.nesting import in_use, linked_for_evaluation
from trainlib.metrics.objects import metric_objects_in
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.batches import BatchPreparer
from trainlib.model.full_precision import metric_updates_widened
from trainlib.model.losses import EstimatorCaller, IndexedLoss, Recorded
from trainlib.model.precision import Precision
from trainlib.utils.arguments import overrides
from trainlib.utils.devices import as_current
from trainlib.utils.rng import fold_in, get_rng_state, seeded, set_rng_state
from trainlib.utils.torch_compat import holds_batches, was_computed
from trainlib.utils.tree import private_copy


@contextmanager
def evaluating(estimator: Estimator[Any], strategy: Strategy, seed: int | None) -> Iterator[None]:
    """Eval mode and no gradients, both undone afterwards.

    With a `seed` the block draws the same random numbers each time, and none of the caller's.
    """
    link, recorded = estimator._link, estimator._link.recorded
    rng: AbstractContextManager[None] = nullcontext()
    if seed is not None:
        rng = seeded(fold_in(seed, "evaluate", strategy.comm.rank), strategy.device)
    linked = linked_for_evaluation(estimator)
    with modes_kept(estimator), linked, rng, torch.no_grad(), strategy.without_collectives():
        estimator.eval()
        link.recorded = None
        try:
            with as_current(strategy.device), without_gathering():
                yield
        finally:
            link.recorded = recorded


def losses_and_records(
    caller: EstimatorCaller, kwargs: Mapping[str, Any], count_optimizers: Callable[[], int]
) -> tuple[list[IndexedLoss], Recorded]:
    """Run `loss` to its end. Gives all its losses, and what it has recorded."""
    link = caller.estimator._link
    recorded: Recorded = []
    link.recorded = recorded
    try:
        losses, generator = caller.losses(kwargs, count_optimizers)
        if generator is not None:
            with closing(generator):
                losses = [(i, generator.next_loss()) for i in range(count_optimizers())]
                generator.finish()
    finally:
        link.recorded = None
    return losses, recorded


class Evaluator:
    """Scores batches. Use it inside `evaluating`.

    Attributes:
        probe: Refuses numbers that are no means. None lets them pass.
        modes: For the latest scores, "min" or "max" where a metric object says which is better.
        over_whole_pass: Those of the latest scores that do not claim to be means over items.
    """

    def __init__(
        self,
        caller: EstimatorCaller,
        prepare: BatchPreparer,
        comm: Communicator,
        loss_suffixes: Callable[[], Sequence[str]],
    ) -> None:
        """`loss_suffixes` is called only if `loss` gives one loss for each optimizer."""
        self._caller = caller
        self._prepare = prepare
        self._comm = comm
        self._loss_suffixes = loss_suffixes
        self.probe: MeanProbe | None = MeanProbe()
        self.modes: Mapping[str, str] = {}
        self.over_whole_pass: Collection[str] = ()

    def score(
        self,
        batches: Iterable[Batch],
        label: str,
        with_losses: bool = True,
        on_first_batch: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> dict[str, float]:
        """The losses, recorded values and metrics of one pass. `label` names the data in errors."""
        batches, scores = iter(batches), None
        while scores is None:
            with self._comm.sharing_batches():
                scores = self._score(batches, label, with_losses, on_first_batch)
        return scores

    def _score(
        self,
        batches: Iterator[Batch],
        label: str,
        with_losses: bool,
        on_first_batch: Callable[[Mapping[str, Any]], None] | None,
    ) -> dict[str, float] | None:
        """Give None if `gather` was used on a batch that was not cut for it: the pass restarts."""
        estimator, device = self._caller.estimator, self._prepare.device
        metrics, count, samples = MetricAccumulator(estimator, self._comm), 0, Samples()
        functions = {
            name: MetricFunction(name, function, device)
            for name, function in estimator._metric_functions().items()
        }
        metrics.reserve("loss", "loss")
        is_cut = False
        has_weight = overrides(estimator, Estimator, "batch_weight")
        by_items = MetricAccumulator(estimator, self._comm)  # For numbers that it does not suit.
        self.modes, self.over_whole_pass = metrics.modes, metrics.over_whole_pass
        try:
            with in_use(estimator), metric_updates_widened(estimator, self._caller.precision):
                for count, batch in enumerate(batches, 1):
                    microbatch = self._prepare.watched_if_first(batch, label)
                    if count == 1:
                        self._reset_stale_objects(microbatch, with_losses)
                    caller = self._caller.under(microbatch.watch)
                    is_cut = batch.share is not None and batch.share.batch is None
                    undo = self._backup() if is_cut and microbatch.watch else None
                    self._comm.work_on(batch.share)
                    recorded = self._add_losses(caller, microbatch, metrics) if with_losses else []
                    values = self._add_metrics(caller, microbatch, metrics, functions)
                    self._comm.work_on(None)
                    if is_cut and batch.share and batch.share.gathers:
                        if undo is not None:
                            undo()
                        return None
                    self._keep_as_sample(microbatch, recorded, values, samples)
                    if has_weight and microbatch.items and not microbatch.is_dummy:
                        numbers = numbers_in([*recorded, *values])
                        by_items.add(numbers.items(), microbatch.items, "metrics")
                    if count == 1 and on_first_batch is not None:
                        on_first_batch(microbatch.kwargs)
            counts = [count, samples.count, is_cut, bool(count) and not is_cut]
            count, sampled, *ranks_by_cut = map(int, self._comm.all_reduce(counts))
            if all(ranks_by_cut):
                raise ValueError(f"only some processes call gather on {label}; all of them must")
            if not count:
                raise ValueError(f"{label} gave no batch")
            for function in functions.values():
                function.finish(metrics, self._comm)
            scores = metrics.compute()
        finally:
            metrics.clear()
        is_testable = sampled and count > 1 and not writes_to_files(estimator, estimator.metrics)
        if self.probe is not None and is_testable:
            self.probe.check(samples.of_all_ranks(self._comm), self._mean_test)
        if self.probe is None or not has_weight:
            return scores
        chosen = set[str]().union(*self._comm.all_gather(self.probe.over_items))
        means = by_items.compute() if chosen else {}
        return scores | {name: value for name, value in means.items() if name in chosen}

    def _backup(self) -> Callable[[], None]:
        """Return a function that puts the estimator and the generators back as they are now."""
        estimator, device = self._caller.estimator, self._prepare.device
        module, objects, rng = (
            ModuleBackup(estimator),
            ObjectBackup(estimator),
            get_rng_state(device),
        )

        def restore() -> None:
            module.restore()
            objects.restore()
            set_rng_state(rng, device)

        return restore

    def _reset_stale_objects(self, batch: MicroBatch, with_losses: bool) -> None:
        """Reset those torchmetrics objects that `metrics` reports, and that hold earlier batches.

        `loss` may have updated one in training, or `metrics` may compute one and never reset it.
        Any other belongs to the user.
        """
        estimator = self._caller.estimator
        used = [each for each in metric_objects_in(estimator) if holds_batches(each)]
        if not used or writes_to_files(estimator, estimator.metrics):
            return
        reported: list[Any] = []
        with suppress(Exception), on_trial(estimator), seeded(0, self._prepare.device):
            for each in used:
                each.reset()
            kwargs = private_copy(batch.kwargs)
            if with_losses:
                losses_and_records(self._caller, kwargs, self._count_optimizers)
            values = [each for _, each in unnested(self._caller.call("metrics", kwargs).items())]
            reported = [m for m in used if was_computed(m) or any(m is each for each in values)]
        for each in reported:
            each.reset()

    def probe_records(self, batch: MicroBatch | None, columns: Collection[str]) -> None:
        """Test the numbers that `loss` records for these columns, on one batch."""
        self.probe, samples = MeanProbe(columns), Samples()
        if batch is not None and batch.items:
            samples.add(self._arguments(batch), batch.items, dict.fromkeys(self.probe.monitored, 0))
        self.probe.check(samples.far_apart(), self._mean_test)

    def _add_losses(
        self, caller: EstimatorCaller, batch: MicroBatch, metrics: MetricAccumulator
    ) -> Recorded:
        losses, recorded = losses_and_records(caller, batch.kwargs, self._count_optimizers)
        if batch.watch is not None:
            self._prepare.evaluates_sums = batch.watch.gave_sum
        weight = batch.weight if batch.exact_weight is None else batch.exact_weight
        for index, loss in losses:
            if loss is not None:
                name = "loss" if index is None else f"loss{self._loss_suffixes()[index]}"
                mean = loss / weight if self._prepare.evaluates_sums else loss
                metrics.add([(name, mean)], weight, "loss")
        metrics.add(recorded, batch.metric_weight, "record")
        return recorded

    def _add_metrics(
        self,
        caller: EstimatorCaller,
        batch: MicroBatch,
        metrics: MetricAccumulator,
        functions: Mapping[str, MetricFunction],
    ) -> Recorded:
        values = caller.call("metrics", batch.kwargs)
        if not isinstance(values, Mapping):
            raise TypeError(f"metrics must return a mapping of names, not {type(values).__name__}")
        others = []
        for name, value in values.items():
            if isinstance(value, FunctionResult):
                functions[name].add(value, batch.metric_weight, metrics)
            else:
                metrics.add([(name, value)], batch.metric_weight, "metrics")
                others.append((name, value))
        return others

    def _count_optimizers(self) -> int:
        return len(self._loss_suffixes())

    # For the probe.

    def _keep_as_sample(
        self, batch: MicroBatch, recorded: Recorded, values: Recorded, samples: Samples
    ) -> None:
        if self.probe is not None and (recorded or values) and batch.items and batch.metric_weight:
            numbers = self.probe.doubted(numbers_in(recorded), are_recorded=True)
            if numbers := numbers | self.probe.doubted(numbers_in(values)):
                samples.add(self._arguments(batch), batch.items, numbers)

    def _arguments(self, batch: MicroBatch) -> dict[str, Any]:
        """Without the keys that nothing reads, which need not have an entry for each item."""
        methods = [self._caller.arguments[name] for name in ("loss", "metrics", "batch_weight")]
        names = {name for each in methods for name in each.names}
        takes_all = methods[0].takes_all or methods[1].takes_all
        return {key: value for key, value in batch.kwargs.items() if takes_all or key in names}

    def _mean_test(self, names: set[str]) -> MeanTest:
        """It runs in float32, because half precision rounds otherwise with every batch size."""
        estimator, device = self._caller.estimator, self._prepare.device
        caller = EstimatorCaller(estimator, Precision("fp32", device))
        has_weight = overrides(estimator, Estimator, "batch_weight")
        objects = ObjectBackup(estimator)

        def measure(kwargs: Mapping[str, Any], items: int) -> tuple[dict[str, Any], float]:
            kwargs, values = private_copy(kwargs), list[tuple[str, Any]]()
            with on_trial(estimator, objects), in_use(estimator):
                if self.probe is not None and self.probe.doubted(dict.fromkeys(names), True):
                    losses, values = losses_and_records(caller, kwargs, self._count_optimizers)
                    values = [each for each in values if not _is_among(each[1], losses)]
                values += caller.call("metrics", kwargs).items()
                weight = caller.call("batch_weight", kwargs) if has_weight else None
                for _, value in unnested(values):
                    if is_metric_object(value):  # It may be kept outside the estimator.
                        value.reset()
            return numbers_in(values), items if weight is None else float(weight)

        return MeanTest(measure, device, rounding_of(estimator, device), True, not has_weight)


def _is_among(value: object, losses: list[IndexedLoss]) -> bool:
    """A loss may compare the items of its batch, under whatever name it is recorded."""
    if not isinstance(value, torch.Tensor) or value.ndim:
        return False
    return any(loss is not None and bool(loss == value) for _, loss in losses)
