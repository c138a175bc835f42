"""Complete an epoch's row with the scores of each evaluation set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from trainlib.attributes.preserve import preserve_module_state
from trainlib.checkpoint.schema import Row
from trainlib.data.loading.loader import Batch, EvalLoader
from trainlib.estimator import Estimator
from trainlib.metrics.mean_probe import MeanProbe
from trainlib.model.batches import BatchPreparer
from trainlib.model.evaluate import Evaluator, evaluating
from trainlib.model.losses import EstimatorCaller
from trainlib.model.runner import ModelRunner
from trainlib.training.signals import StopRequest
from trainlib.training.splits import DataSplits
from trainlib.training.state import TrainState
from trainlib.utils.arguments import overrides
from trainlib.utils.rng import seeded


def _model_for(state: TrainState, label: str) -> AbstractContextManager[None]:
    """A pass may move the model's buffers, as in any loop, only if the user has asked for it."""
    if label == "val_ema" and state.ema is not None:
        return state.ema.swapped_in()
    if state.progress.step == 0:  # A first call may also set parameters from its batch.
        trainable = [each for each in state.estimator.parameters() if each.requires_grad]
        return preserve_module_state(state.estimator, trainable)
    return preserve_module_state(state.estimator) if label == "train_eval" else nullcontext()


class EpochEvaluator:
    """Completes an epoch's row with the scores of each evaluation set."""

    def __init__(
        self,
        data: DataSplits,
        prepare: BatchPreparer,
        runner: ModelRunner,
        stop: StopRequest,
        get_writer: Callable[[], Any],
    ) -> None:
        """`get_writer` gives the TensorBoard writer for `epoch_write`, or None."""
        self._loaders = {
            label: EvalLoader(source, runner.comm) for label, source in data.eval_sets.items()
        }
        self._prepare = prepare
        self._strategy = runner.strategy
        self._precision = runner.precision
        self._stop = stop
        self._get_writer = get_writer
        self._meter = runner.meter
        self._probes: dict[bool, MeanProbe] = {}  # For untrained weights, and for trained ones.

    def __call__(self, state: TrainState) -> Row | None:
        """The whole row of the epoch that awaits evaluation; None if a signal came first."""
        row, started = dict(state.progress.row), perf_counter()
        if not state.is_evaluation_due():
            return row
        self._probe_training_records(state, row)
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

    def _evaluator(self, state: TrainState) -> Evaluator:
        caller = EstimatorCaller(state.estimator, self._precision)
        suffixes = [each.suffix for each in state.optimizers]
        return Evaluator(caller, self._prepare, self._strategy.comm, lambda: suffixes)

    def _probe_training_records(self, state: TrainState, row: Row) -> None:
        """No evaluation measures a monitored "train/" column, so a training batch must show it."""
        batch, self._prepare.first = self._prepare.first, None
        monitored = {each.name for each in state.early_stopping.monitors} & row.keys()
        parts = state.options.accumulate * self._strategy.comm.data_size
        is_one_batch = state.loader.steps_per_pass == 1 and parts == 1
        if state.progress.step and monitored - {"train/loss"} and not is_one_batch:
            evaluator = self._evaluator(state)
            with state.metrics.paused(), evaluating(state.estimator, self._strategy, seed=0):
                evaluator.probe_records(batch, monitored)

    def _score(self, state: TrainState, label: str, loader: EvalLoader) -> dict[str, float]:
        model, comm, evaluator = state.estimator, self._strategy.comm, self._evaluator(state)
        monitored = [each.name for each in state.early_stopping.monitors]
        monitored = [each for each in monitored if not each.startswith("train/")]
        evaluator.probe = self._probes.setdefault(state.progress.step > 0, MeanProbe(monitored))
        with_losses = label != "train_eval" or state.options.eval_train == "all"
        write = partial(self._epoch_write, model, state.progress.step, label)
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
        self, model: Estimator[Any], step: int, label: str, batch: Mapping[str, Any]
    ) -> None:
        writer = self._get_writer()
        if writer is not None and overrides(model, Estimator, "epoch_write"):
            with seeded(0, self._strategy.device):  # So that what it draws leaves the score alone.
                EstimatorCaller(model, self._precision).call(
                    "epoch_write", batch, writer, step, label
                )
