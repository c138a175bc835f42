"""A trainer's current session, from one call of `train` to the next."""

import copy
import json
import logging
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from trainlib.arguments import overrides
from trainlib.callback import Callback
from trainlib.checkpoint.format import EMA_WEIGHTS, FEATURES, WEIGHTS, CheckpointName, name_of_epoch
from trainlib.checkpoint.paths import RemoteError
from trainlib.checkpoint.policy import SavePoint, SavePolicy
from trainlib.checkpoint.retention import Retention
from trainlib.checkpoint.schema import CallEnd, CallState, Snapshot, WeightsFile, from_files
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.config import Config
from trainlib.devices import described
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, SessionError, TrainlibError, is_pruning, logger
from trainlib.estimator import Estimator
from trainlib.identity import Identity, brief
from trainlib.meter import Meter
from trainlib.model.weights import ModuleWeights
from trainlib.options import Options
from trainlib.rng import borrowed, draw_seed, fold_in, seeded
from trainlib.training import calls, reruns
from trainlib.training.batches import BatchPreparer
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.hooks import CallbackList
from trainlib.training.interrupts import StopRequest
from trainlib.training.precision import Precision
from trainlib.training.progress import Phase
from trainlib.training.splits import DataSplits
from trainlib.training.state import TrainState
from trainlib.tree import to_cpu
from trainlib.version import VERSION

_LARGEST_FEATURES = 2**18  # As JSON in a manifest. Larger ones are in session.json alone.


class TrainerSetup(NamedTuple):
    """What a `Trainer` was made with. It holds for all of its sessions."""

    estimator: Estimator[Any]
    estimator_name: str
    callbacks: Sequence[Callback]
    strategy: Strategy
    precision: Precision
    seed: int | None
    described: Mapping[str, Any]  # The arguments that session.json lists among the options.
    config: Config
    meter: Meter
    chkpt_settings: CheckpointSettings

    def batch_preparer(
        self, batch_map: Callable[[Any], Any] | None, options: Options | None = None
    ) -> BatchPreparer:
        pin = options.dataloader_kwargs.get("pin_memory", True) if options else True
        channels_last, scales_loss = (
            self.described["channels_last"],
            self.precision.dtype is torch.float16,
        )
        return BatchPreparer(
            self.estimator, batch_map, self.strategy, channels_last, pin, scales_loss
        )


class TrainingSession:
    """Links the calls of `train` in one session.

    Before the loop it finds the state that a call starts from. After the loop it saves, restores
    the best weights, and notes how the call has ended.

    Attributes:
        state: That of the latest call that changed anything; None before the first.
        facts: What `Trainer.facts` gives for that call.
        first_step_to_log: What earlier calls logged at this step or later is out of date.
    """

    def __init__(self, setup: TrainerSetup, checkpoints: Checkpointer) -> None:
        self.name = checkpoints.session.name
        self.checkpoints = checkpoints
        self.weights = ModuleWeights(setup.estimator, setup.strategy, checkpoints.frozen)
        self.state: TrainState | None = None
        self.facts: dict[str, Any] = {}
        self.first_step_to_log = 0
        self._setup = setup
        self._comm = setup.strategy.comm
        self._resumed: calls.ResumedCheckpoint | None = None

    def read_checkpoint(self) -> None:
        """For a resume. `begin_call` restores a `TrainState` from what is read here."""
        snapshot = self.checkpoints.read_latest()
        if snapshot is None:
            return
        if "progress" in snapshot:
            self._resumed = calls.ResumedCheckpoint(snapshot)
        else:  # It was saved before any training.
            self.weights.load_state_dict(snapshot["weights"])

    @property
    def unused_checkpoint(self) -> Snapshot | None:
        """What a resume has read, until a call trains on from it."""
        return self._resumed.snapshot if self._resumed else None

    def saved_calls(self) -> Sequence[CallState]:
        if self._resumed is not None:
            return self._resumed.snapshot["calls"]
        return self.state.calls if self.state else ()

    # Before the loop.

    def begin_call(
        self, data: DataSplits, options: Options, identity: Identity
    ) -> TrainState | None:
        """The state to train. None if the call is replayed, or its limits have been reached.

        A script that is run again repeats its calls. Those that had ended before the checkpoint's
        own are replayed without training. A script of one call has none, and simply resumes.
        """
        arguments = calls.identifying_arguments(data, options)
        calls_so_far = list(self.state.calls) if self.state else []
        if self.state and options.resume_latest and calls.starts_over(calls_so_far, arguments):
            live = self.state.snapshot()
            live["weights"] = copy.deepcopy(live["weights"])  # A replayed call overwrites them.
            self._resumed, calls_so_far = calls.ResumedCheckpoint(live), []
        is_resumed_call, this_call = (
            False,
            CallState(arguments=arguments, identity=identity, end=None),
        )
        saved = self._resumed and self._resumed.calls_through(arguments, len(calls_so_far))
        changes = self._changes(this_call, saved or self.saved_calls(), options)
        if self._resumed and saved:
            if len(saved) < len(self._resumed.snapshot["calls"]):
                changes.check_skipped(self.checkpoints.about.get("end") is not None)
                self._replay(saved, data, options)
                return None
            calls_so_far, is_resumed_call = saved, True  # This call saved the checkpoint.
        elif self._resumed and self._resumed.has_weights and calls_so_far:
            logger.info(
                "this call of train is not one that the session has seen, so it goes on from the "
                "session's step %d, whose weights replace any that the script has set since the "
                "skipped call; to train from those, give another session_name",
                self._resumed.snapshot["progress"]["step"],
            )

        end = calls_so_far[-1]["end"] if is_resumed_call else None
        first_end = end if end is not None and end["reason"] != "stopped" else None
        latest = self._latest_snapshot(first_end)
        snapshot = calls.for_call(latest, calls_so_far, is_resumed_call, this_call, data, options)
        snapshot = calls.with_own_rate(snapshot, latest, options)
        with self._weights_kept_on_error(changes.may_refuse or data.leak is not None, snapshot):
            state = self._build_state(snapshot, data, options)
            if state.is_finished():
                changes.check_idle(state.limits.are_exceeded(state.progress), _why_finished(state))
                if not any(overrides(c, Callback, "on_train_start") for c in self._setup.callbacks):
                    state.attributes.check_estimator_is_whole()
            elif data.leak is not None:
                raise ValueError(data.leak)
        if state.is_finished():
            self._end_idle_call(state, data, is_resumed_call, first_end)
            return None
        changes.report()
        self._check_interrupted_step(state)
        self._adopt(state, data)
        self._resumed = None
        self.first_step_to_log = _first_step_to_log(state, latest)
        return state

    def _changes(
        self, this_call: CallState, saved: Sequence[CallState], options: Options
    ) -> reruns.Changes:
        """Compare the call with the last of `saved`, and refuse the weights of another model."""
        is_resume = self._resumed is not None
        config = self.checkpoints.config_changes if is_resume else []
        earlier = [each for each in saved if not each["end"] or each["end"]["weights"]] or saved
        changes = reruns.Changes(self.name, earlier, self.saved_calls(), this_call, config, options)
        if self._resumed is not None and self._resumed.has_weights:
            changes.check_layers()
        return changes

    @contextmanager
    def _weights_kept_on_error(self, may_fail: bool, snapshot: Snapshot) -> Iterator[None]:
        """A call that is refused must not leave the checkpoint's weights in the estimator."""
        before = to_cpu(self.weights.state_dict()) if may_fail and "weights" in snapshot else None
        try:
            yield
        except (SessionError, ValueError):
            if before is not None:
                self.weights.load_state_dict(before)
            raise

    def _latest_snapshot(self, first_end: CallEnd | None) -> Snapshot:
        """Where the session stands. `first_end` is that of the resumed call, if it had finished."""
        if self._resumed is None:
            # The estimator and the callbacks hold their own state from the last call.
            return self.state.snapshot(without=("weights", "callbacks")) if self.state else {}
        if first_end is not None:
            # The checkpoint is from a later `save_model`, and may hold the script's own changes.
            return {**self._resumed.snapshot, **self._weights_at(first_end)}
        return self._resumed.snapshot

    def _build_state(self, snapshot: Snapshot, data: DataSplits, options: Options) -> TrainState:
        setup, seed = self._setup, self._setup.seed
        if seed is None and self.state is None:
            # Drawn on a resume too, so that the rest of the script gets the same random numbers.
            seed = self._comm.all_gather(draw_seed())[0]
        settings = calls.settings_for(data, options, snapshot.get("settings"), seed or 0)
        state = TrainState(
            {**snapshot, "settings": settings},
            self.name,
            setup.estimator,
            self.weights,
            setup.callbacks,
            data,
            options,
            setup.strategy,
            setup.precision,
        )
        state.trained_on = data.trained_on
        return state

    def _adopt(self, state: TrainState, data: DataSplits) -> None:
        self.state, self.facts = state, _facts(self._setup, state, data)
        self.facts["config"] = copy.deepcopy(self.checkpoints.config)
        features = data.features.to_record()
        is_small = len(json.dumps(features, indent=4)) <= _LARGEST_FEATURES
        self.checkpoints.about[FEATURES] = features if is_small else None

    def _replay(self, made: list[CallState], data: DataSplits, options: Options) -> None:
        """Leave the trainer and the weights as the last of the calls `made` once left them."""
        end = made[-1]["end"]
        assert self._resumed is not None and end is not None
        logger.info(
            "this call of train is skipped: it %s after epoch %d, and a later call went on",
            end["reason"],
            end["progress"]["epoch"],
        )
        snapshot = calls.rewound(self._resumed.snapshot, made, self.checkpoints.saved_names(), data)
        if self.state is not None and self.state.ema is not None:
            snapshot["ema"] = self.state.ema.state_dict()
        snapshot.update(self._weights_at(end))
        state = self._build_state(snapshot, data, options)
        state.optimizers.set_rates(end["rates"])
        self._adopt(state, data)

    def _weights_at(self, end: CallEnd) -> Snapshot:
        """The weights that a call ended with, or the newest if those are gone."""
        assert self._resumed is not None
        if end["weights"] is None:
            return {}
        name, file = CheckpointName.parse(end["weights"]["checkpoint"]), end["weights"]["file"]
        assert name is not None
        try:
            files = self.checkpoints.read_named(name, WEIGHTS, EMA_WEIGHTS)
        except RemoteError:
            raise
        except CheckpointError:
            logger.warning(
                "the weights that this call of train ended with (%s) are pruned or damaged, so "
                "until the next call the estimator has the session's newest, if they fit",
                name,
            )
            with suppress(CheckpointError):  # The script may change the model before a later call.
                self.weights.load_state_dict(self._resumed.snapshot["weights"])
            return {}
        return from_files({**files, WEIGHTS: files[file]})

    def _end_idle_call(
        self, idle: TrainState, data: DataSplits, is_resumed_call: bool, first_end: CallEnd | None
    ) -> None:
        """End a call that has nothing left to do."""
        # Without a resume, the same call again was probably meant to train for longer.
        level = logging.INFO if idle.options.resume_latest else logging.WARNING
        logger.log(level, "nothing left to do: %s", _why_finished(idle))
        if self._resumed is not None and self._resumed.has_weights:
            # It has loaded the checkpoint, and ends as a call that had trained up to there would.
            self._adopt(idle, data)
            end = self._end_call(idle, may_restore=not idle.limits.are_exceeded(idle.progress))
            if first_end is not None and not end["restored_best"]:
                end["weights"] = first_end["weights"]  # They were loaded, and not the newest.
            if is_resumed_call or end["restored_best"]:
                self._resumed = None
            else:
                self._resumed.drop_weights()
            return
        # It changes nothing, but a rerun of the script must know that it was made.
        assert self.state is not None
        before = self.state.calls[-1]["end"]
        end = _end_of(self.state, None, restored_best=bool(before and before["restored_best"]))
        idle.calls[-1]["end"] = {**end, "reason": _reason(idle)}
        self.state.calls = idle.calls

    def _check_interrupted_step(self, state: TrainState) -> None:
        stepped = [each.name for each in state.optimizers if each.has_stepped]
        places = self._comm.all_gather((state.progress.step, stepped))
        if places.count(places[0]) < len(places):
            raise SessionError(
                "an exception has left the ranks at different points of a step; "
                "make a new Trainer and pass resume_latest=True"
            )
        if stepped:
            logger.warning(
                "step %d was interrupted after the optimizers %s had stepped, which cannot be "
                "undone; the step runs again for the other optimizers only",
                state.progress.step + 1,
                stepped,
            )
        if self.state and self.state.step_started is not None and state.metrics.object_names():
            logger.warning(
                "step %d was interrupted and runs again, so this epoch's values of %s may count "
                "its batch twice",
                state.progress.step + 1,
                state.metrics.object_names(),
            )

    # Around the loop.

    @contextmanager
    def running(
        self, state: TrainState, data: DataSplits, callbacks: CallbackList, stop: StopRequest
    ) -> Iterator[None]:
        """The block in which the loop runs. Afterwards the call is saved, recorded and ended."""
        checkpoints, options = self.checkpoints, state.options
        policy = SavePolicy(options.chkpt_every, options.chkpt_every_steps)
        ends = (call["end"] and call["end"]["weights"] for call in state.calls)
        spared = {CheckpointName.parse(each["checkpoint"]) for each in ends if each}
        retention = Retention(options.keep_last, spared)
        checkpoints.before_training(state, policy, retention, stop.request)
        # A script is found again by its first call, and a single call that goes on by the last.
        first_and_last = [*state.calls[:-1][:1], state.calls[-1]]
        checkpoints.about["runs"] = [brief(call.get("identity", {})) for call in first_and_last]
        checkpoints.about["end"] = None
        checkpoints.writer.write_history(state.history.rows, append=False)
        features = data.features.to_record()
        self._write_session_json(**self.facts | features | _status(state, "running"))
        start_seed = fold_in(state.settings.seed, "start", self._comm.rank)
        failure: BaseException | None = None
        try:
            with state.active():
                with seeded(start_seed, self._setup.strategy.device):
                    callbacks.on_train_start()
                checkpoints.frozen.keep_unfrozen()
                with _errors_located(state), borrowed(self._setup.strategy.device):
                    yield
                    checkpoints.save_if_unsaved(state)
            if stop.signal is not None:
                self._report_interruption(state)
            if state.is_finished() or stop.signal is None:
                self._end_call(state, may_restore=state.is_finished())
        except BaseException as error:
            failure = error
            raise
        finally:
            checkpoints.join()
            failure = failure or stop.exception()
            self.facts["state"] = _reason(state, failure)
            self._write_session_json(**_status(state, self.facts["state"]))
            try:
                callbacks.on_train_end(failure)
            finally:
                del failure  # Its traceback holds this frame.

    def _report_interruption(self, state: TrainState) -> None:
        advice = ""
        if self.checkpoints.session.chkpt_dir is not None and state.progress.step > 0:
            advice = "; saved, so train() again or resume_latest=True goes on from here"
        logger.warning("interrupted after step %d%s", state.progress.step, advice)

    def _end_call(self, state: TrainState, may_restore: bool) -> CallEnd:
        """Load the best weights if the options ask for that, and note how the call has ended."""
        how, best = state.options.restore_best, state.early_stopping.best_epoch
        is_wanted = how == "always" or (how == "on_stop" and state.is_stagnant())
        if may_restore and is_wanted and best is not None:
            file = self._restore_epoch(state, best)
            checkpoint = name_of_epoch(self.checkpoints.saved_names(), best)
            end = _end_of(state, _weights_file(checkpoint, file), restored_best=True)
        else:
            end = _end_of(
                state, _weights_file(self.checkpoints.latest, WEIGHTS), restored_best=False
            )
        state.calls[-1]["end"] = end
        return end

    def _restore_epoch(self, state: TrainState, epoch: int) -> str:
        """Load the weights that the first monitor has scored, and give the name of their file."""
        files = self.checkpoints.read_epoch(epoch, WEIGHTS, EMA_WEIGHTS)
        scored_ema = state.early_stopping.monitors[0].name.startswith("val_ema/")
        file = EMA_WEIGHTS if scored_ema and EMA_WEIGHTS in files else WEIGHTS
        state.weights.load_state_dict(files[file])
        if state.ema is not None and EMA_WEIGHTS in files:
            state.ema.load_state_dict(files[EMA_WEIGHTS])
        return file

    def _write_session_json(self, **facts: Any) -> None:
        name, identities = self.name, self.checkpoints.identities
        self.checkpoints.writer.update_record(identities=identities, name=name, **facts)

    # Between calls.

    def state_worth_saving(self) -> TrainState | None:
        """The state, if its epoch is the best or the last. An error may have left it unsaved."""
        state = self.state
        if state is None or self._resumed is not None:
            return None
        return state if state.save_point().is_best or state.is_finished() else None

    def save_model(self) -> str:
        state, checkpoints = self.state, self.checkpoints
        if state is None:
            name, config = self._setup.estimator_name, checkpoints.config
            self._write_session_json(estimator=name, config=config, state="untrained")
            untrained = SavePoint("manual", epoch=0, step=0, bests={}, best_epochs=())
            return checkpoints.save_manual({"weights": self.weights.state_dict()}, untrained)
        state.check_finite()
        # While calls are replayed, a whole snapshot would take the next resume back in time.
        is_replaying = self._resumed is not None and self._resumed.has_weights
        snapshot = state.weights_snapshot() if is_replaying else state.snapshot()
        return checkpoints.save_manual(snapshot, state.save_point())


def _facts(setup: TrainerSetup, state: TrainState, data: DataSplits) -> dict[str, Any]:
    strategy = setup.strategy
    settings, device = state.settings, strategy.device
    rates = {"lr": state.lr_in_force, "eps": settings.eps}
    built = [p for p in state.estimator.parameters() if not torch.nn.parameter.is_lazy(p)]
    return {
        "estimator": setup.estimator_name,
        "options": {**state.options.described(), **rates, **setup.described},
        "monitors": [monitor.name for monitor in data.monitors],
        "monitor_modes": state.early_stopping.modes,  # A metric object may yet change one.
        "seed": settings.seed,
        "versions": {
            "trainlib": VERSION,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": described(device),
        "processes": strategy.comm.world_size,
        "parameters": sum(parameter.numel() for parameter in built),
        "trainable_parameters": sum(each.numel() for each in built if each.requires_grad),
        "sizes": data.sizes(),
    }


@contextmanager
def _errors_located(state: TrainState) -> Iterator[None]:
    """Add the epoch and the step to an exception from the user's code."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, TrainlibError):
            progress = state.progress
            if state.step_started is not None:
                place = f"in epoch {progress.epoch + 1}, step {progress.step + 1}"
                _explain_batch_of_one(error)
            elif progress.phase is Phase.AWAITING_EVALUATION:
                place = f"in epoch {progress.epoch}, evaluation"
            else:
                place = f"in epoch {progress.epochs_begun}, after its latest step"
            error.add_note(f"Raised {place}; {progress.step} steps had finished.")
        raise


def _explain_batch_of_one(error: Exception) -> None:
    if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
        error.args = (
            f"{error}. BatchNorm cannot train on a batch of one item, which is often an epoch's "
            "last; leave that out with dataloader_kwargs={'drop_last': True}, or with "
            "drop_last=True in a DataLoader of your own",
        )


def _first_step_to_log(state: TrainState, before: Snapshot) -> int:
    """The step after the state's own, unless a row at that step is due or has been taken back."""
    has_row_due = state.progress.phase in (Phase.STEPS_DONE, Phase.AWAITING_EVALUATION)
    is_reopened = state.progress.phase is Phase.TRAINING and before["progress"]["cut_short"]
    return state.progress.step + (0 if has_row_due or is_reopened else 1)


def _weights_file(checkpoint: CheckpointName | None, file: str) -> WeightsFile | None:
    return None if checkpoint is None else {"checkpoint": str(checkpoint), "file": file}


def _end_of(state: TrainState, weights: WeightsFile | None, restored_best: bool) -> CallEnd:
    rows = state.history.rows
    return {
        "reason": _reason(state),
        "progress": state.progress.state_dict(),
        "standing": state.early_stopping.state_dict()["standing"],
        "last_row": rows[-1] if rows else state.progress.row,
        "rates": state.optimizers.rates(),
        "weights": weights,
        "restored_best": restored_best,
    }


def _reason(state: TrainState, failure: BaseException | None = None) -> str:
    """How a call has ended, in the words of session.json."""
    if is_pruning(failure):
        return "pruned"
    if failure is not None:
        return "failed" if isinstance(failure, Exception) else "interrupted"
    if not state.is_finished():
        return "stopped"
    is_early = state.is_stagnant() and state.limits.reached(state.progress) != "max_epochs"
    return "stopped early" if is_early else "finished"


def _status(state: TrainState, word: str) -> dict[str, Any]:
    progress, stopping = state.progress, state.early_stopping
    place = {"epoch": progress.epoch, "step": progress.step}
    return {"state": word, **place, "best": stopping.bests, "monitor_modes": stopping.modes}


def _why_finished(state: TrainState) -> str:
    progress, name = state.progress, state.history.rows.name
    if limit := state.limits.reached(progress):
        return (
            f"session {name!r} has run {progress.epoch} epochs and {progress.step} steps; "
            f"raise {limit}, which is a total, or call reset()"
        )
    return f"session {name!r} stopped early after epoch {progress.epoch}; raise stop_after_epochs"
