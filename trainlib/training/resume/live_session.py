"""A trainer's current session, from one call of `train` to the next."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from trainlib.callback import Callback
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.schema import CallEnd, CallState, Snapshot, from_files
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.model.runner import ModelRunner
from trainlib.model.weights.module import ModuleWeights
from trainlib.options import Options
from trainlib.storage.layout import (
    CHANGED_FIELDS,
    EMA_WEIGHTS,
    FEATURES,
    PARENT,
    WEIGHTS,
    CheckpointName,
    timestamp,
)
from trainlib.storage.paths import AnyPath, RemoteError
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.ending import end_call, end_of, reason, why_finished
from trainlib.training.facts import OF_EACH_CALL, facts_of
from trainlib.training.progress import Phase
from trainlib.training.resume import matching, plan, snapshots
from trainlib.training.resume.fork import Fork, refuse_later_changes
from trainlib.training.resume.identity import Identity, brief
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides, TrainState, followed_objects
from trainlib.utils.arguments import overrides as has_own
from trainlib.utils.config import Config
from trainlib.utils.rng import draw_seed
from trainlib.utils.tree import to_cpu

_LARGEST_FEATURES = 2**18  # As JSON in a manifest. Larger ones are in session.json alone.


class TrainerSettings(NamedTuple):
    """What a `Trainer` was made with, beside its runner. It holds for all of its sessions."""

    callbacks: Sequence[Callback]
    seed: int | None
    described: Mapping[str, Any]  # The arguments that session.json lists among the options.
    config: Config
    chkpt_settings: CheckpointSettings


class LiveSession:
    """Links the calls of `train` in one session.

    It carries out what `plan.decide` has chosen for a call, and builds the state to start from.

    Attributes:
        on_disk: Its name and directories, as users see them.
        state: That of the latest call that changed anything; None before the first.
        facts: What `Trainer.facts` gives for that call.
        first_step_to_log: What earlier calls logged at this step or later is out of date.
    """

    def __init__(
        self, runner: ModelRunner, settings: TrainerSettings, checkpointer: Checkpointer
    ) -> None:
        self.on_disk, self.name = checkpointer.session, checkpointer.session.name
        self.checkpointer = checkpointer
        self.weights = ModuleWeights(runner.estimator, runner.strategy, checkpointer.frozen)
        self.state: TrainState | None = None
        self.facts: dict[str, Any] = {}
        self.first_step_to_log = 0
        self._runner, self._settings, self._comm = runner, settings, runner.comm
        self._resumed: snapshots.ResumedCheckpoint | None = None
        self._fork: Fork | None = None  # Until a call has started from it.

    def read_checkpoint(self) -> None:
        """For a resume. `begin_call` restores a `TrainState` from what is read here."""
        snapshot = self.checkpointer.resume_latest()
        if snapshot is None:
            return
        if "progress" in snapshot:
            self._resumed = snapshots.ResumedCheckpoint(snapshot)
        else:  # It was saved before any training.
            self.weights.load_state_dict(snapshot["weights"])

    @property
    def parent(self) -> dict[str, Any] | None:
        return self.checkpointer.about.get(PARENT)

    @property
    def has_begun(self) -> bool:
        return self.state is not None or self._resumed is not None

    def start_from(self, fork: Fork) -> None:
        """As `read_checkpoint`, for a new session that goes on from a point of another."""
        roots = followed_objects(self._runner.estimator, self._settings.callbacks)
        refuse_later_changes(roots, fork.snapshot)
        logger.info("session %r starts from %s", self.name, fork.checkpoint)
        self._fork, self._resumed = fork, snapshots.ResumedCheckpoint(fork.snapshot)
        about = self.checkpointer.about
        about[CHANGED_FIELDS], about[PARENT] = fork.manifest.get(CHANGED_FIELDS, []), fork.parent

    @property
    def source(self) -> AnyPath:
        """The checkpoint that a resume or a fork has read."""
        if self._fork is not None:
            return self._fork.checkpoint
        return self.on_disk.storage.directory / str(self.checkpointer.latest)

    @property
    def unused_checkpoint(self) -> Snapshot | None:
        """What a resume has read, until a call trains on from it."""
        return self._resumed.snapshot if self._resumed else None

    def saved_calls(self) -> Sequence[CallState]:
        if self._resumed is not None:
            return self._resumed.snapshot["calls"]
        return self.state.calls if self.state else ()

    def begin_call(
        self, data: DataSplits, options: Options, identity: Identity, overrides: Overrides
    ) -> TrainState | None:
        """Build the state to train. None if the call is replayed, or has reached its limits."""
        arguments = plan.identifying_arguments(data, options)
        this_call = CallState(arguments=arguments, identity=identity, end=None)
        made = list(self.state.calls) if self.state else None
        if self.state and options.resume_latest and plan.starts_over(self.state.calls, arguments):
            live = self.state.snapshot()
            live["weights"] = copy.deepcopy(live["weights"])  # A replayed call overwrites them.
            self._resumed, made = snapshots.ResumedCheckpoint(live), []
        saved = self._resumed.snapshot["calls"] if self._resumed else None
        match plan.decide(saved, made, arguments):
            case plan.Replay(through_this):
                changes = self._changes(this_call, through_this, options)
                changes.check_skipped(self.checkpointer.about.get("end") is not None)
                self._replay(through_this, data, options)
                return None
            case plan.Continue() as start:
                return self._continue(start, this_call, data, options, overrides)
            case _:
                if data.leak is not None:
                    raise ValueError(data.leak)
                state = self._build_state({"calls": [this_call]}, data, options, overrides)
                self._adopt(state, data)
                self.first_step_to_log = 0
                return state

    def _continue(
        self,
        start: plan.Continue,
        this_call: CallState,
        data: DataSplits,
        options: Options,
        overrides: Overrides,
    ) -> TrainState | None:
        compared = start.calls if start.is_repeated else self.saved_calls()
        changes = self._changes(this_call, compared, options)
        if self._resumed and self._resumed.has_weights and start.calls and not start.is_repeated:
            logger.info(
                "this call of train is not one that the session has seen, so it goes on from the "
                "session's step %d, whose weights replace any that the script has set since the "
                "skipped call; to train from those, give another session_name",
                self._resumed.snapshot["progress"]["step"],
            )
        latest = self._latest_snapshot(start.earlier_end)
        snapshot = snapshots.for_call(latest, start, this_call, data, options)
        with self._weights_kept_on_error(changes.may_refuse or data.leak is not None, snapshot):
            state = self._build_state(snapshot, data, options, overrides)
            if state.is_finished():
                is_past_limit = state.limits.are_exceeded(state.progress)
                if self._fork is not None and changes.refuses_idle(is_past_limit):
                    limit = state.limits.reached(state.progress) or "stop_after_epochs"
                    raise SessionError(
                        f"this fork would train nothing: it starts after epoch "
                        f"{state.progress.epoch}, and the limits count from its parent's "
                        f"beginning; raise {limit}"
                    )
                changes.check_idle(is_past_limit, why_finished(state))
                callbacks = self._settings.callbacks
                if not any(has_own(c, Callback, "on_train_start") for c in callbacks):
                    state.attributes.check_estimator_is_whole()
            elif data.leak is not None:
                raise ValueError(data.leak)
        fork, self._fork = self._fork, None
        if fork is not None and start.is_repeated and options.restart_schedule:
            logger.info("the fork has its parent's options, so the restarted schedule goes on")
        if fork is not None:
            self._note_features(data)
            self._note_runs(state)
            self.checkpointer.inherit(fork.inherited)
        if state.is_finished():
            self._end_idle_call(state, data, start)
            if fork is not None:
                self.record_call(data, reason(state))
            return None
        changes.report()
        self._check_interrupted_step(state)
        self._adopt(state, data)
        self._resumed = None
        self.first_step_to_log = _first_step_to_log(state, latest)
        return state

    def _changes(
        self, this_call: CallState, saved: Sequence[CallState], options: Options
    ) -> matching.Changes:
        """Compare the call with the last of `saved`, and refuse the weights of another model."""
        is_resume = self._resumed is not None
        config = self.checkpointer.config_changes if is_resume else []
        earlier = [each for each in saved if not each["end"] or each["end"]["weights"]] or saved
        changes = matching.Changes(
            self.name, earlier, self.saved_calls(), this_call, config, options
        )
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
            assert self.state is not None
            return self.state.snapshot(without=("weights", "callbacks"))
        if first_end is not None:
            # The checkpoint is from a later `save_model`, and may hold the script's own changes.
            return {**self._resumed.snapshot, **self._weights_at(first_end)}
        return self._resumed.snapshot

    def _build_state(
        self, snapshot: Snapshot, data: DataSplits, options: Options, overrides: Overrides
    ) -> TrainState:
        seed = self._settings.seed
        if seed is None and self.state is None:
            # Drawn on a resume too, so that the rest of the script gets the same random numbers.
            seed = self._comm.all_gather(draw_seed())[0]
        settings = snapshots.settings_for(data, options, snapshot.get("settings"), seed or 0)
        state = TrainState(
            {**snapshot, "settings": settings},
            self.name,
            self._runner,
            self.weights,
            self._settings.callbacks,
            data,
            options,
            overrides,
        )
        state.trained_on = data.trained_on
        return state

    def _adopt(self, state: TrainState, data: DataSplits) -> None:
        self.state, self.facts = (
            state,
            facts_of(self._runner, self._settings.described, state, data),
        )
        self.facts["config"] = copy.deepcopy(self.checkpointer.config)
        self.facts[PARENT] = state.history.rows.parent = self.parent
        self._note_features(data)

    def _note_features(self, data: DataSplits) -> None:
        features = data.features.to_record()
        is_small = len(json.dumps(features, indent=4)) <= _LARGEST_FEATURES
        self.checkpointer.about[FEATURES] = features if is_small else None

    def _replay(self, made: Sequence[CallState], data: DataSplits, options: Options) -> None:
        """Leave the trainer and the weights as the last of the calls `made` once left them."""
        end = made[-1]["end"]
        assert self._resumed is not None and end is not None
        logger.info(
            "this call of train is skipped: it %s after epoch %d, and a later call went on",
            end["reason"],
            end["progress"]["epoch"],
        )
        snapshot = snapshots.rewound(
            self._resumed.snapshot, made, self.checkpointer.saved_names(), data
        )
        if self.state is not None and self.state.ema is not None:
            snapshot["ema"] = self.state.ema.state_dict()
        snapshot.update(self._weights_at(end))
        state = self._build_state(snapshot, data, options, Overrides())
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
            files = self.checkpointer.read_named(name, WEIGHTS, EMA_WEIGHTS)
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

    def _end_idle_call(self, idle: TrainState, data: DataSplits, start: plan.Continue) -> None:
        """End a call that has nothing left to do."""
        # Without a resume, the same call again was probably meant to train for longer.
        level = logging.INFO if idle.options.resume_latest else logging.WARNING
        logger.log(level, "nothing left to do: %s", why_finished(idle))
        if self._resumed is not None and self._resumed.has_weights:
            # It has loaded the checkpoint, and ends as a call that had trained up to there would.
            self._adopt(idle, data)
            end = end_call(
                idle, self.checkpointer, may_restore=not idle.limits.are_exceeded(idle.progress)
            )
            if start.earlier_end is not None and not end["restored_best"]:
                end["weights"] = start.earlier_end[
                    "weights"
                ]  # They were loaded, and not the newest.
            if start.is_repeated or end["restored_best"]:
                self._resumed = None
            else:
                self._resumed.drop_weights()
            return
        # It changes nothing, but a rerun of the script must know that it was made.
        assert self.state is not None
        before = self.state.calls[-1]["end"]
        end = end_of(self.state, None, restored_best=bool(before and before["restored_best"]))
        idle.calls[-1]["end"] = {**end, "reason": reason(idle)}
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

    # session.json.

    def record_call(self, data: DataSplits, word: str = "running") -> None:
        """Record the call that has just begun, with the history that it starts from."""
        assert self.state is not None
        state, writer = self.state, self.checkpointer.writer
        self._note_runs(state)
        self.checkpointer.about["end"] = None
        writer.write_history(state.history.rows, append=False)
        self.record_status(word, **self.facts, **data.features.to_record())
        start = {"time": timestamp(), "epoch": state.progress.epoch, "step": state.progress.step}
        writer.log_call(start | {key: self.facts[key] for key in OF_EACH_CALL})

    def record_status(self, word: str, /, **facts: Any) -> None:
        assert self.state is not None
        progress, stopping = self.state.progress, self.state.early_stopping
        facts |= {"state": word, "epoch": progress.epoch, "step": progress.step}
        ends = (call["end"] and call["end"]["weights"] for call in self.state.calls[:-1])
        facts["spared"] = [each["checkpoint"] for each in ends if each]
        self.update_record(**facts | {"best": stopping.bests, "monitor_modes": stopping.modes})

    def _note_runs(self, state: TrainState) -> None:
        # A script is found again by its first call, and a single call that goes on by the last.
        first_and_last = [*state.calls[:-1][:1], state.calls[-1]]
        runs = [brief(call.get("identity", {})) for call in first_and_last]
        self.checkpointer.about["runs"] = runs

    def update_record(self, **facts: Any) -> None:
        name, identities = self.name, self.checkpointer.lookup_keys
        self.checkpointer.writer.update_record(identities=identities, name=name, **facts)

    # Between calls.

    def state_worth_saving(self) -> TrainState | None:
        """The state, if its epoch is the best or the last. An error may have left it unsaved."""
        state = self.state
        if state is None or self._resumed is not None:
            return None
        return state if state.save_point().is_best or state.is_finished() else None

    def save_model(self) -> str:
        state, checkpointer = self.state, self.checkpointer
        if state is None:
            name, config = self._runner.name, checkpointer.config
            self.update_record(estimator=name, config=config, state="untrained")
            untrained = SavePoint("manual", epoch=0, step=0, bests={}, best_epochs=())
            return checkpointer.save_manual({"weights": self.weights.state_dict()}, untrained)
        state.check_finite()
        checkpointer.retain(state.options.keep_last, [*state.calls, *self.saved_calls()])
        # While calls are replayed, a whole snapshot would take the next resume back in time.
        is_replaying = self._resumed is not None and self._resumed.has_weights
        snapshot = state.weights_snapshot() if is_replaying else state.snapshot()
        return checkpointer.save_manual(snapshot, state.save_point())


def _first_step_to_log(state: TrainState, before: Snapshot) -> int:
    """The step after the state's own, unless a row at that step is due or has been taken back."""
    has_row_due = state.progress.phase in (Phase.STEPS_DONE, Phase.AWAITING_EVALUATION)
    is_reopened = state.progress.phase is Phase.TRAINING and before["progress"]["cut_short"]
    return state.progress.step + (0 if has_row_due or is_reopened else 1)
