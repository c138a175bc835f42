"""Scoring data without updating anything, on request and after an epoch."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch

from trainlib.arguments import overrides
from trainlib.backup import leaving_no_mark
from trainlib.checkpoint.schema import Row
from trainlib.data.loader import Batch, EvalLoader
from trainlib.devices import as_current
from trainlib.distributed.comm import Communicator
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator, modes_kept
from trainlib.meter import Meter
from trainlib.rng import fold_in, seeded
from trainlib.training.batches import BatchPreparer, MicroBatch
from trainlib.training.full_precision import metric_updates_widened
from trainlib.training.interrupts import StopRequest
from trainlib.training.losses import EstimatorCaller
from trainlib.training.metrics import MetricAccumulator
from trainlib.training.nesting import linked_for_evaluation
from trainlib.training.output import Recorded
from trainlib.training.precision import Precision
from trainlib.training.splits import DataSplits
from trainlib.training.state import TrainState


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
    with modes_kept(estimator), linked, rng, torch.no_grad(), strategy.running_apart():
        estimator.eval()
        link.recorded = None
        try:
            with as_current(strategy.device):
                yield
        finally:
            link.recorded = recorded


class Evaluator:
    """Scores batches. Use it inside `evaluating`.

    Attributes:
        modes: For the latest scores, "min" or "max" where a metric object says which is better.
        over_whole_pass: Those of the latest scores that are from `Pooled` or a metric object.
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
        metrics, count = MetricAccumulator(self._caller.estimator, self._comm), 0
        metrics.reserve("loss", "loss")
        self.modes, self.over_whole_pass = metrics.modes, metrics.over_whole_pass
        try:
            with metric_updates_widened(self._caller.estimator, self._caller.precision):
                for count, batch in enumerate(batches, 1):
                    microbatch = self._prepare.microbatch(batch)
                    if with_losses:
                        self._add_losses(microbatch, metrics)
                    self._add_metrics(microbatch, metrics)
                    if count == 1 and on_first_batch is not None:
                        on_first_batch(microbatch.kwargs)
            if not self._comm.all_reduce([count])[0]:
                raise ValueError(f"{label} gave no batch")
            return metrics.compute()
        finally:
            metrics.clear()

    def _add_losses(self, batch: MicroBatch, metrics: MetricAccumulator) -> None:
        link = self._caller.estimator._link
        recorded: Recorded = []
        link.recorded = recorded
        losses, generator = self._caller.losses(batch.kwargs, lambda: len(self._loss_suffixes()))
        if generator is not None:
            with closing(generator):
                losses = [(i, generator.next_loss()) for i in range(len(self._loss_suffixes()))]
                generator.finish()
        link.recorded = None
        for index, loss in losses:
            if loss is not None:
                name = "loss" if index is None else f"loss{self._loss_suffixes()[index]}"
                metrics.add([(name, loss)], batch.weight, "loss")
        metrics.add(recorded, batch.metric_weight, "record")

    def _add_metrics(self, batch: MicroBatch, metrics: MetricAccumulator) -> None:
        values = self._caller.call("metrics", batch.kwargs)
        if not isinstance(values, Mapping):
            raise TypeError(f"metrics must return a mapping of names, not {type(values).__name__}")
        metrics.add(values.items(), batch.metric_weight, "metrics")


def _model_for(state: TrainState, label: str) -> AbstractContextManager[None]:
    """A pass may move the model's buffers, as in any loop, only if the user has asked for it."""
    if label == "val_ema" and state.ema is not None:
        return state.ema.swapped_in()
    if state.progress.step == 0:  # A first call may also set parameters from its batch.
        trainable = [each for each in state.estimator.parameters() if each.requires_grad]
        return leaving_no_mark(state.estimator, trainable)
    return leaving_no_mark(state.estimator) if label == "train_eval" else nullcontext()


class EpochEvaluator:
    """Completes an epoch's row with the scores of each evaluation set."""

    def __init__(
        self,
        data: DataSplits,
        prepare: BatchPreparer,
        strategy: Strategy,
        precision: Precision,
        stop: StopRequest,
        get_writer: Callable[[], Any],
        meter: Meter,
    ) -> None:
        """`get_writer` gives the TensorBoard writer for `epoch_write`, or None."""
        self._loaders = {
            label: EvalLoader(source, strategy.comm) for label, source in data.eval_sets.items()
        }
        self._prepare = prepare
        self._strategy = strategy
        self._precision = precision
        self._stop = stop
        self._get_writer = get_writer
        self._meter = meter

    def __call__(self, state: TrainState) -> Row | None:
        """The whole row of the epoch that awaits evaluation; None if a signal came first."""
        row, started = dict(state.progress.row), perf_counter()
        if not state.is_evaluation_due():
            return row
        passes = list(self._loaders.items())
        if state.ema is not None and "val" in self._loaders:
            passes.insert(1, ("val_ema", self._loaders["val"]))
        for label, loader in passes:
            with state.metrics.paused(), _model_for(state, label):
                scores = self._score(state, label, loader)
            if self._stop.poll() and self._stop.signal is not None:
                return None
            for name, value in scores.items():
                if (column := f"{label}/{name}") in row:
                    raise ValueError(f"two evaluation sets give the column {column!r}; rename one")
                row[column] = value
        if "time/epoch" in row:
            row["time/epoch"] += perf_counter() - started
        return row

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _score(self, state: TrainState, label: str, loader: EvalLoader) -> dict[str, float]:
        model = state.estimator
        caller, comm = EstimatorCaller(model, self._precision), self._strategy.comm
        suffixes = [each.suffix for each in state.optimizers]
        evaluator = Evaluator(caller, self._prepare, comm, lambda: suffixes)
        with_losses = label != "train_eval" or state.options.eval_train == "all"
        write = partial(self._epoch_write, caller, state.progress.step, label)
        with (
            evaluating(model, self._strategy, state.settings.seed),
            self._meter.following(loader, f"evaluating {label}") as batches,
        ):
            try:
                scores = evaluator.score(
                    self._until_signal(batches), repr(label), with_losses, write
                )
            except Exception:
                # A metric may refuse the few items read before a signal, and the save must follow.
                if self._stop.received is None or comm.world_size > 1:
                    raise
                return {}
        state.early_stopping.declare(label, evaluator.modes)
        return scores

    def _until_signal(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            if self._stop.received is not None:
                return

    def _epoch_write(
        self, caller: EstimatorCaller, step: int, label: str, batch: Mapping[str, Any]
    ) -> None:
        writer = self._get_writer()
        if writer is not None and overrides(caller.estimator, Estimator, "epoch_write"):
            with seeded(0, self._strategy.device):  # So that what it draws leaves the score alone.
                caller.call("epoch_write", batch, writer, step, label)
