"""A trainer's current session, from one call of `train` to the next."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from trainlib.callback import Callback
from trainlib.checkpoint.format import EMA_WEIGHTS, WEIGHTS, CheckpointName, name_of_epoch
from trainlib.checkpoint.manager import CheckpointManager, SavePoint, SavePolicy
from trainlib.checkpoint.schema import CallEnd, CallState, Snapshot, from_files
from trainlib.checkpoint.weights import ModuleWeights
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, SessionError, TrainlibError, logger
from trainlib.estimator import Estimator
from trainlib.options import Options
from trainlib.rng import draw_seed, fold_in, seeded
from trainlib.training import calls
from trainlib.training.hooks import CallbackList
from trainlib.training.interrupts import StopRequest
from trainlib.training.precision import Precision
from trainlib.training.progress import Phase
from trainlib.training.splits import DataSplits
from trainlib.training.state import TrainState
from trainlib.version import VERSION


class TrainerSetup(NamedTuple):
    """What a `Trainer` was made with. It holds for all of its sessions."""

    estimator: Estimator[Any]
    estimator_name: str
    callbacks: Sequence[Callback]
    strategy: Strategy
    precision: Precision
    seed: int | None
    described: Mapping[str, Any]  # The arguments that session.json lists among the options.

    def weights(self) -> ModuleWeights:
        return ModuleWeights(self.estimator, self.strategy)


class TrainingSession:
    """Gives each call of `train` its state, and does all that comes before and after the loop.

    Attributes:
        state: That of the latest call that changed anything; None before the first.
        facts: What `Trainer.facts` gives for that call.
        first_step_to_log: What earlier calls logged at this step or later is out of date.
    """

    def __init__(self, setup: TrainerSetup, checkpoints: CheckpointManager) -> None:
        self.checkpoints = checkpoints
        self.state: TrainState | None = None
        self.facts: dict[str, Any] = {}
        self.first_step_to_log = 0
        self._setup = setup
        self._comm = setup.strategy.comm
        # The checkpoint that was resumed, until a call goes on from it. The calls before that one
        # may have other optimizers, rates and data, and must not change it.
        self._resumed: Snapshot | None = None

    def resume(self) -> None:
        """Read the newest checkpoint, for the calls that follow."""
        snapshot = self.checkpoints.read_latest()
        if snapshot is not None and "progress" not in snapshot:  # Saved before any training.
            self._setup.weights().load_state_dict(snapshot["weights"])
        else:
            self._resumed = snapshot

    # Before the loop.

    def begin_call(self, data: DataSplits, options: Options) -> TrainState | None:
        """The state to train, or None if this call has nothing to do."""
        arguments = calls.identifying_arguments(data, options)
        made = list(self.state.calls) if self.state else []
        recorded = self._resumed["calls"] if self._resumed else []
        index = calls.find_call(recorded, arguments, start=len(made))
        if index is not None and index < len(recorded) - 1:
            self._replay(recorded[: index + 1], data, options)
            return None
        is_recorded = index is not None  # Then it is the call that has saved the checkpoint.
        before = self._latest_snapshot(is_recorded)
        snapshot = calls.for_call(
            before, recorded if is_recorded else made, is_recorded, arguments, options
        )
        state = self._build_state(snapshot, data, options)
        phase, is_from_disk = state.progress.phase, "weights" in snapshot
        is_reopened = phase is Phase.TRAINING and before["progress"]["cut_short"]
        if is_from_disk and not is_reopened:
            self.checkpoints.mark_saved(state.save_point())
        if state.is_finished():
            logger.warning("nothing left to do: %s", _why_finished(state))
            if is_from_disk:
                self._adopt(state, data)
                self._end_resumed_call(state, is_recorded)
            else:
                self._note_idle_call(state)
            return None
        self._check_interrupted_step(state)
        self._adopt(state, data)
        self._resumed = None
        has_row_due = is_reopened or phase in (Phase.STEPS_DONE, Phase.AWAITING_EVALUATION)
        self.first_step_to_log = state.progress.step + (0 if has_row_due else 1)
        return state

    def _latest_snapshot(self, is_recorded: bool) -> Snapshot:
        """Where the session stands: in the checkpoint that was resumed, or after the last call."""
        if self._resumed is None:
            return self.state.snapshot(without=("weights", "callbacks")) if self.state else {}
        end = self._resumed["calls"][-1]["end"] if is_recorded else None
        if end is not None and end["reason"] != "stopped":
            # The checkpoint is from a later `save_model`, and may hold the script's own changes.
            return {**self._resumed, **self._weights_at(end)}
        return self._resumed

    def _build_state(self, snapshot: Snapshot, data: DataSplits, options: Options) -> TrainState:
        setup, seed = self._setup, self._setup.seed
        if seed is None and self.state is None:
            # Drawn on a resume too, so that the rest of the script gets the same random numbers.
            seed = self._comm.all_gather(draw_seed())[0]
        settings = calls.settings_for(data, options, snapshot.get("settings"), seed or 0)
        return TrainState(
            {**snapshot, "settings": settings},
            self.checkpoints.session.name,
            setup.estimator,
            setup.callbacks,
            data,
            options,
            setup.strategy,
            setup.precision,
        )

    def _adopt(self, state: TrainState, data: DataSplits) -> None:
        self.state, self.facts = state, _facts(self._setup, state, data)

    def _replay(self, made: list[CallState], data: DataSplits, options: Options) -> None:
        """Leave the trainer and the weights as the last of the calls `made` once left them."""
        end = made[-1]["end"]
        assert self._resumed is not None and end is not None
        logger.info(
            "this call of train is skipped: it %s after epoch %d, and a later call went on",
            end["reason"],
            end["progress"]["epoch"],
        )
        snapshot = calls.rewound(self._resumed, made, self.checkpoints.saved_names())
        if self.state is not None and self.state.ema is not None:
            snapshot["ema"] = self.state.ema.state_dict()
        snapshot.update(self._weights_at(end))
        self._adopt(self._build_state(snapshot, data, options), data)

    def _weights_at(self, end: CallEnd) -> Snapshot:
        """The weights that a call ended with, or the newest if those are gone."""
        assert self._resumed is not None
        if end["weights"] is None:
            return {}
        name, file = CheckpointName.parse(end["weights"][0]), end["weights"][1]
        assert name is not None
        try:
            files = self.checkpoints.read_named(name, WEIGHTS, EMA_WEIGHTS)
        except CheckpointError:
            logger.warning(
                "the weights that this call of train ended with (%s) are pruned or damaged, so "
                "until the next call the estimator has the session's newest",
                name,
            )
            return {"weights": self._resumed["weights"]}
        return from_files({**files, WEIGHTS: files[file]})

    def _end_resumed_call(self, state: TrainState, is_recorded: bool) -> None:
        """End a call that has loaded a checkpoint and found nothing left to do."""
        assert self._resumed is not None
        end = self._end_call(state, may_restore=not state.limits.are_exceeded(state.progress))
        if is_recorded or end["restored_best"]:
            self._resumed = None
        else:
            self._resumed = {**calls.without_user_objects(self._resumed), "calls": []}

    def _note_idle_call(self, idle: TrainState) -> None:
        """A call that has nothing to do changes nothing, but a rerun must know that it was made."""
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

    # Around the loop.

    @contextmanager
    def running(
        self, state: TrainState, callbacks: CallbackList, stop: StopRequest
    ) -> Iterator[None]:
        """The block in which the loop runs. Afterwards the call is saved, recorded and ended."""
        checkpoints, options = self.checkpoints, state.options
        policy = SavePolicy(options.chkpt_every, options.chkpt_every_steps, options.keep_last)
        checkpoints.before_training(state, policy)
        checkpoints.files.write_history(state.history.rows, append=False)
        self._update_record(**self.facts, **_standing(state, "running"))
        start_seed = fold_in(state.settings.seed, "start", self._comm.rank)
        failure: BaseException | None = None
        try:
            with state.active():
                with seeded(start_seed, self._setup.strategy.device):
                    callbacks.on_train_start()
                with _errors_located(state):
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
            failure = failure or stop.exception()
            self._update_record(**_standing(state, _reason(state, failure)))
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
        name, file = self.checkpoints.latest, WEIGHTS
        restores = may_restore and is_wanted and best is not None
        if restores and best is not None:
            files = self.checkpoints.read_epoch(best, WEIGHTS, EMA_WEIGHTS)
            if EMA_WEIGHTS in files and state.early_stopping.monitors[0].name.startswith(
                "val_ema/"
            ):
                file = EMA_WEIGHTS
            state.weights.load_state_dict(files[file])
            if state.ema is not None and EMA_WEIGHTS in files:
                state.ema.load_state_dict(files[EMA_WEIGHTS])
            name = name_of_epoch(self.checkpoints.saved_names(), best)
        end = _end_of(state, None if name is None else [str(name), file], restores)
        state.calls[-1]["end"] = end
        return end

    def _update_record(self, **facts: Any) -> None:
        name, identities = self.checkpoints.session.name, self.checkpoints.identities
        self.checkpoints.files.update_record(identities=identities, name=name, **facts)

    # Between calls.

    def unsaved_epoch(self) -> TrainState | None:
        """The state, if it is at a best or last epoch. An exception may have left that unsaved."""
        state = self.state
        if state is None or self._resumed is not None:
            return None
        return state if state.save_point().is_best or state.is_finished() else None

    def save_model(self) -> str:
        state, checkpoints = self.state, self.checkpoints
        if state is None:
            self._update_record(estimator=self._setup.estimator_name, state="untrained")
            untrained = SavePoint("manual", epoch=0, step=0, bests={}, best_epochs=())
            return checkpoints.save_manual(
                {"weights": self._setup.weights().state_dict()}, untrained
            )
        state.check_finite()
        # While calls are replayed, a whole snapshot would take the next resume back in time.
        is_replaying = self._resumed is not None and "weights" in self._resumed
        snapshot = state.weights_snapshot() if is_replaying else state.snapshot()
        return checkpoints.save_manual(snapshot, state.save_point())


def _facts(setup: TrainerSetup, state: TrainState, data: DataSplits) -> dict[str, Any]:
    strategy = setup.strategy
    settings, device = state.settings, strategy.device
    rates = {"lr": settings.lr, "eps": settings.eps}
    built = [p for p in state.estimator.parameters() if not torch.nn.parameter.is_lazy(p)]
    device_name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {
        "estimator": setup.estimator_name,
        "options": {**state.options.described(), **rates, **setup.described},
        "monitors": [monitor.name for monitor in data.monitors],
        "seed": settings.seed,
        "versions": {
            "trainlib": VERSION,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": f"{device}{device_name}",
        "processes": strategy.comm.world_size,
        "parameters": sum(parameter.numel() for parameter in built),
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
            if progress.phase is Phase.AWAITING_EVALUATION:
                place = f"epoch {progress.epoch}, evaluation"
            else:
                place = (
                    f"epoch {progress.epoch + (not state.is_finished())}, step {progress.step + 1}"
                )
            error.add_note(f"Raised in {place}; {progress.step} steps had finished.")
        raise


def _end_of(state: TrainState, weights: list[str] | None, restored_best: bool) -> CallEnd:
    rows = state.history.rows
    return {
        "reason": _reason(state),
        "progress": state.progress.state_dict(),
        "standing": state.early_stopping.state_dict()["standing"],
        "last_row": rows[-1] if rows else state.progress.row,
        "weights": weights,
        "restored_best": restored_best,
    }


def _reason(state: TrainState, failure: BaseException | None = None) -> str:
    """How a call has ended, in the words of session.json."""
    if failure is not None:
        return "failed" if isinstance(failure, Exception) else "interrupted"
    if not state.is_finished():
        return "stopped"
    is_early = state.is_stagnant() and state.limits.reached(state.progress) != "max_epochs"
    return "stopped early" if is_early else "finished"


def _standing(state: TrainState, word: str) -> dict[str, Any]:
    progress, bests = state.progress, state.early_stopping.bests
    return {"state": word, "epoch": progress.epoch, "step": progress.step, "best": bests}


def _why_finished(state: TrainState) -> str:
    progress, name = state.progress, state.history.rows.name
    if limit := state.limits.reached(progress):
        return (
            f"session {name!r} has run {progress.epoch} epochs and {progress.step} steps; "
            f"raise {limit}, which is a total, or call reset()"
        )
    return f"session {name!r} stopped early after epoch {progress.epoch}; raise stop_after_epochs"
