"""Everything that a checkpoint holds, listed once, with its snapshot and its restoring."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from trainlib.attributes.changes import ChangedAttributes
from trainlib.attributes.flags import ModuleFlags
from trainlib.callback import Callback
from trainlib.checkpoint.history import HistoryRecorder
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.schema import CallState, RankState, SettingsState, Snapshot
from trainlib.data.loading.inputs import DataInput
from trainlib.distributed.comm import Communicator
from trainlib.estimator import Estimator, is_metric_object
from trainlib.metrics.accumulator import MetricAccumulator, merged
from trainlib.metrics.early_stopping import EarlyStopping
from trainlib.metrics.nesting import linked_for_training
from trainlib.model.adapting import adapt
from trainlib.model.full_precision import metric_updates_widened
from trainlib.model.precision import LossScale
from trainlib.model.runner import ModelRunner, weights_as_they_are
from trainlib.model.weights.module import ModuleWeights
from trainlib.optim.ema import EMA
from trainlib.optim.optimizers import OptimizerList
from trainlib.optim.rates import lr_in_force
from trainlib.optim.schedulers import Schedulers, Totals
from trainlib.options import Options
from trainlib.step.nonfinite import NonFiniteGuard
from trainlib.training.hooks import CallbackStates
from trainlib.training.progress import Limits, Phase, TrainProgress
from trainlib.training.splits import DataSplits
from trainlib.training.step_log import StepLog
from trainlib.utils import arguments
from trainlib.utils.plain import to_plain
from trainlib.utils.rng import TrainingRNG, fold_in
from trainlib.utils.tree import check_nesting, leaves

# What is saved, in the order in which it is restored. Each name is a key in `checkpoint.schema`
# and an attribute of `TrainState` that has `state_dict` and `load_state_dict`. `attributes` and
# their metric paths go with the weights, and `trained_on` is read earlier, to split the data.
_SHARED_PARTS = (
    "weights",
    "flags",
    "settings",
    "calls",
    "trained_on",
    "progress",
    "history",
    "early_stopping",
    "loss_scale",
)
_RANK_PARTS = ("rng", "loader", "metrics", "step_log", "callbacks")  # Each rank has its own.
_OPTIMIZATION_PARTS = ("optimizers", "schedulers", "ema")  # Built from the restored model.


@dataclass
class SessionSettings:
    """What a call inherits from the session, and the fingerprints of its own data."""

    seed: int
    lr: float
    eps: float
    train_fingerprint: str
    val_fingerprint: str
    schedule_start: tuple[int, int] = (0, 0)

    def state_dict(self) -> SettingsState:
        return {
            "seed": self.seed,
            "lr": self.lr,
            "eps": self.eps,
            "train_fingerprint": self.train_fingerprint,
            "val_fingerprint": self.val_fingerprint,
            "schedule_start": self.schedule_start,
        }

    def load_state_dict(self, state: SettingsState) -> None:
        vars(self).update(state)


class CallLog(list[CallState]):
    """The calls that the script has made in this session, up to and with the current one."""

    def state_dict(self) -> list[CallState]:
        return [call.copy() for call in self]

    def load_state_dict(self, state: Sequence[CallState]) -> None:
        self[:] = [call.copy() for call in state]


class Overrides(NamedTuple):
    """How a trial run differs from the real one in what no option of `train` can say.

    Attributes:
        totals: What the schedulers are told of the run's length.
        adapts_to: The real run's training part, of which a trial may train on only a sample.
    """

    totals: Totals | None = None
    with_schedulers: bool = True
    adapts_to: DataInput | None = None


class TrainState:
    """The state of a session during and after one call of `train`.

    Each call builds a new one from a snapshot: of the last call's state, or from a checkpoint. So
    continuing and resuming are the same thing. A new session's snapshot has only its settings.
    """

    # `restore` builds these, because the estimator's methods must see the restored model.
    optimizers: OptimizerList
    schedulers: Schedulers
    ema: EMA | None
    totals: Totals
    lr_in_force: float | None

    def __init__(
        self,
        snapshot: Snapshot,
        session_name: str,
        runner: ModelRunner,
        weights: ModuleWeights,
        callbacks: Sequence[Callback],
        data: DataSplits,
        options: Options,
        overrides: Overrides,
    ) -> None:
        estimator, strategy, precision = runner.estimator, runner.strategy, runner.precision
        self._overrides = overrides
        self.estimator = estimator
        self.options = options
        self.limits = Limits(options.max_epochs, options.max_steps, options.steps_per_epoch)
        self._strategy, self._comm, self._precision = strategy, strategy.comm, precision
        self.step_started: float | None = None  # When the step under way began, if there is one.
        seed = snapshot["settings"]["seed"]
        first_step = snapshot["progress"]["step"] if "progress" in snapshot else 0

        self.weights = weights
        self.flags = ModuleFlags(estimator)
        self.settings = SessionSettings(**snapshot["settings"])
        self.calls = CallLog()
        self.trained_on: Any = None  # The session supplies it. A part that is None is skipped.
        self.progress = TrainProgress()
        self.history = HistoryRecorder(session_name)
        self.early_stopping = EarlyStopping(data.monitors, data.val_fingerprint)
        self.loss_scale = LossScale(precision)
        self.rng = TrainingRNG(fold_in(seed, "model", self._comm.rank, first_step), strategy.device)
        self.loader = data.training_loader(options.accumulate, seed, strategy)
        self.metrics = MetricAccumulator(estimator, self._comm)
        has_weight = arguments.overrides(estimator, Estimator, "batch_weight")
        self.step_log = StepLog(self.metrics, self._comm, has_weight)
        self.callbacks = CallbackStates(callbacks)
        self.roots = followed_objects(estimator, callbacks)
        self.attributes = ChangedAttributes(self.roots, estimator, strategy.device)
        self._callbacks = callbacks
        train = overrides.adapts_to or data.train
        self.restore(snapshot, partial(adapt, runner, train, data.is_same_data, seed))
        self.guard = NonFiniteGuard(
            options.on_nonfinite, estimator, self.loss_scale, strategy.device, self._comm
        )

    # Saving and restoring.

    def snapshot(self, without: Collection[str] = ()) -> Snapshot:
        """The state as it stands, sharing its tensors. "ranks" has this rank's parts alone."""
        self.optimizers.to_evaluation_point()  # Only a schedule-free optimizer has two points.

        def states_of(names: Sequence[str]) -> Any:
            parts = {name: getattr(self, name) for name in names if name not in without}
            return {name: part.state_dict() for name, part in parts.items() if part is not None}

        own: RankState = states_of(_RANK_PARTS)
        # Attributes go with the weights: a call that is not given those has the live objects.
        own["attributes"] = self.attributes.state_dict(with_values="weights" not in without)
        recorded, in_use = self.metrics._objects, own["metrics"]["objects"]
        paths = {name: self.attributes.path_of(recorded.get(name)) for name in in_use}
        own["metric_paths"] = {name: path for name, path in paths.items() if path is not None}
        if self.progress.phase is Phase.STEPS_DONE and not self.progress.cut_short:
            # `Pooled` functions cannot be saved, and no step is left to supply them again.
            own["metrics"]["values"] = self.metrics.compute()
        snapshot: Snapshot = states_of((*_SHARED_PARTS, *_OPTIMIZATION_PARTS))
        snapshot["world_size"], snapshot["ranks"] = self._comm.world_size, {self._comm.rank: own}
        return snapshot

    def restore(self, snapshot: Snapshot, adapt_if_new: Callable[..., None]) -> None:
        """Load the parts that `snapshot` has. The optimizers are built anew, and then loaded."""
        saved = {**snapshot, **_own_rank_state(snapshot, self._comm)}

        def load(names: Sequence[str]) -> None:
            for name in names:
                if name in saved and (part := getattr(self, name)) is not None:
                    part.load_state_dict(saved[name])

        load((*_SHARED_PARTS, *_RANK_PARTS))
        self._restore_attributes(cast(RankState, saved), with_values="weights" in saved)
        self.publish_progress()
        adapt_if_new(self.attributes.following(self._callbacks))
        self._build_optimization()
        load(_OPTIMIZATION_PARTS)
        if self.early_stopping.val_data_changed:
            self.schedulers.forget_scores()

    def _restore_attributes(self, own: RankState, with_values: bool) -> None:
        self.attributes.load_state_dict(own.get("attributes", []), with_values)
        for name, path in own.get("metric_paths", {}).items() if with_values else ():
            if is_metric_object(metric := self.attributes.at(path)):
                metric.reset()  # `self.metrics` fills it with this rank's part of the epoch.
                self.metrics._objects.setdefault(name, metric)

    def _saved_elsewhere(self) -> list[object]:
        callbacks = self.callbacks.without_state.values()
        return [
            *(each.optimizer for each in self.optimizers),
            *self.schedulers,
            *(each for each in self._callbacks if all(each is not own for own in callbacks)),
        ]

    def _build_optimization(self) -> None:
        estimator, options, loader = self.estimator, self.options, self.loader
        with self.flags.as_optimizers_saw_them():
            self.optimizers = OptimizerList(
                estimator,
                self._strategy,
                self.settings,
                options.max_grad_norm,
                self._precision.keeps_masters,
            )
            self.lr_in_force = lr_in_force(estimator, self.optimizers, self.settings, options)
        self.optimizers.refuse_unsupported(self.loss_scale.enabled)
        self.totals = self.limits.totals(self.progress, loader.steps_per_pass, loader.steps_left())
        self.totals = self._overrides.totals or self.totals
        self.schedulers = Schedulers(
            estimator if self._overrides.with_schedulers else None,
            self.optimizers,
            self.totals,
            self.settings.schedule_start,
            (self.progress.step, max(0, len(self.history.rows) - 1)),
            self.early_stopping,
            self.history.rows,
        )
        if "stop_after_epochs" not in options.given and (self.schedulers or options.max_steps):
            # Either plans the whole run, and its best epochs may come after a long stagnation.
            self.options = replace(options, stop_after_epochs=None)
        self.ema = None
        if options.ema_decay is not None:
            self.ema = EMA(estimator, options.ema_decay, self._strategy)
        self.reserve_metric_names()

    def weights_snapshot(self) -> Snapshot:
        self.optimizers.to_evaluation_point()
        snapshot: Snapshot = {"weights": self.weights.state_dict()}
        if self.ema is not None:
            snapshot["ema"] = self.ema.state_dict()
        return snapshot

    def model_tensors(self) -> list[Tensor]:
        """Tensors of the sizes that make up the bulk of a snapshot. Asking changes nothing."""
        weights = [*self.estimator.parameters(), *self.estimator.buffers()]
        states = leaves([list(each.optimizer.state.values()) for each in self.optimizers])
        moments = [each for each in states if isinstance(each, Tensor)]
        return weights + ([] if self.ema is None else self.ema.averages_of(weights)) + moments

    def save_point(self) -> SavePoint:
        progress, stopping = self.progress, self.early_stopping
        if progress.phase is not Phase.BETWEEN_EPOCHS:
            kind = "step"
        else:
            kind = "partial" if progress.cut_short else "epoch"
        return SavePoint(
            kind, progress.epoch, progress.step, stopping.bests, stopping.best_epochs()
        )

    def check_savable(self) -> None:
        """Raise if the user's objects keep something in their state that cannot be saved."""
        for key, state in self.callbacks.state_dict().items():
            check_nesting(state, name := f"the state of {key.partition('#')[0]}")
            to_plain(state, name)
        for key, value in self.estimator.state_dict().items():
            if not isinstance(value, Tensor):
                check_nesting(value, name := f"the estimator's {key}")
                to_plain(value, name)
        for each in self.optimizers:
            to_plain(each.torch_state_dict(), f"the state dict of {each.kind}")

    def check_finite(self) -> None:
        """Raise for a non-finite step that the host has not looked at yet."""
        self.guard.check()

    # Lending the user's objects to a call, and to a pass.

    @contextmanager
    def active(self) -> Iterator[None]:
        """The block in which a call trains. Afterwards the user's objects are theirs again."""
        self.early_stopping.check_loaded_modes(self.history.rows)
        with (
            self.flags.training(),
            linked_for_training(self.estimator),
            self.attributes.following(self._saved_elsewhere()),
            self.metrics.active(),
            metric_updates_widened(self.estimator, self._precision),
            closing(self.loader),
            torch.enable_grad(),
        ):
            try:
                yield
            finally:
                self.optimizers.to_evaluation_point()

    @contextmanager
    def paused(self, ema: bool) -> Iterator[None]:
        """The block of a pass that the user asks for, on the estimator's weights or the EMA's."""
        self.check_finite()
        self.optimizers.to_evaluation_point()
        weights = self.ema.swapped_in() if ema and self.ema else weights_as_they_are(ema)
        with self.metrics.paused(), weights:  # An epoch under way may use the same metric objects.
            yield

    def loss_suffixes(self) -> list[str]:
        return [each.suffix for each in self.optimizers]

    # What follows from the state.

    def is_quiet_between_steps(self) -> bool:
        """Whether the data, the schedulers and the EMA run none of the user's code after a step."""
        has_code = self.schedulers.per_step or callable(self.options.ema_decay)
        return self.loader.is_plain_gather and not has_code

    def is_evaluation_due(self) -> bool:
        is_last = self.limits.reached(self.progress) is not None
        return is_last or self.progress.epoch % self.options.val_every == 0

    def is_finished(self) -> bool:
        if self.limits.are_exceeded(self.progress):
            return True
        if self.progress.phase is not Phase.BETWEEN_EPOCHS:
            return False
        return self.limits.reached(self.progress) is not None or self.is_stagnant()

    def is_in_last_epoch(self) -> bool:
        return self.totals.total_epochs == self.progress.epoch + 1

    def is_stagnant(self) -> bool:
        patience = self.patience()
        return patience is not None and self.early_stopping.stagnation >= patience

    def patience(self) -> int | None:
        if not self.options.given & {"monitor", "stop_after_epochs"}:
            # The sum of opposed losses, as in a GAN, says little about progress.
            names = self.history.rows.names
            if any(each.suffix and f"val/loss{each.suffix}" in names for each in self.optimizers):
                return None
        return self.options.stop_after_epochs

    def publish_progress(self) -> None:
        """Bring `estimator.progress` and `history.best_epoch` up to date."""
        link = self.estimator._link
        link.step, link.epoch = self.progress.step, self.progress.epoch
        self.history.rows.best_epoch = self.early_stopping.best_epoch

    def reserve_metric_names(self) -> None:
        self.metrics.reserve("loss", "loss")
        for each in self.optimizers:
            self.metrics.reserve(each.lr_name, "trainer")
            self.metrics.reserve(each.grad_norm_name, "trainer")


def followed_objects(estimator: Estimator[Any], callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Return by name the user's objects whose changed attributes are saved."""
    return {"estimator": estimator, **CallbackStates(callbacks).without_state}


def _own_rank_state(snapshot: Snapshot, comm: Communicator) -> RankState:
    """This rank's parts of a snapshot, which may have been saved with another world size."""
    ranks = snapshot.get("ranks")
    if not ranks:
        return {}
    if snapshot["world_size"] == comm.world_size:
        return ranks[comm.rank]
    own = cast(RankState, dict(ranks.get(comm.rank, {})))  # A new rank has little of its own.
    own.setdefault("attributes", ranks[0].get("attributes", []))
    own.setdefault("metric_paths", ranks[0].get("metric_paths", {}))
    if loader := ranks[0].get("loader"):
        own["loader"] = {"passes": loader["passes"], "offset": loader["offset"]}
    # The main rank takes over the epoch's sums of all.
    sums = [each["metrics"] for each in ranks.values() if "metrics" in each and comm.is_main]
    own["metrics"] = merged(sums)
    return own
