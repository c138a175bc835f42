"""Carry out `load_model`, and know until the next call of `train` where its weights are from."""

from collections.abc import Mapping, Set
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.finding import is_session
from trainlib.checkpoint.session import Session, best_epoch
from trainlib.data.contents import sample_of
from trainlib.errors import CheckpointError, SessionError
from trainlib.model.provenance import Provenance, sample_values
from trainlib.model.runner import ModelRunner
from trainlib.model.weights.load_model import WeightsReader, features_of, is_path
from trainlib.model.weights.module import ModuleWeights
from trainlib.storage.layout import EMA_WEIGHTS, WEIGHTS, CheckpointName
from trainlib.storage.paths import AnyPath, absolute
from trainlib.training.facts import Origin
from trainlib.training.resume.identity import Definition
from trainlib.training.resume.live_session import LiveSession

_MOST_PARAMETERS = 32


class ModelLoader:
    """Loads one trainer's weights. Every rank must call its methods."""

    def __init__(
        self, runner: ModelRunner, root: AnyPath | None, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._runner, self._comm, self._provenance = runner, runner.comm, runner.provenance
        self._reader = WeightsReader(runner.strategy, root, storage_options)
        self._loaded: AnyPath | None = None  # What has been read since the last call.
        self._loaded_epoch: int | None = None  # Or which epoch of the current session.
        # A sample of the weights, to see if the script sets others.
        self._values: str | None = None
        self._is_of_epoch = True

    def forget(self) -> None:
        self._loaded = self._loaded_epoch = None
        self._is_of_epoch = True

    def note_weights(self, are_saved_apart: bool = False) -> None:
        """Say that the weights, as they are now, have been trained, loaded or saved."""
        before, self._values = self._values, self._sampled()
        if are_saved_apart and before != self._values:
            self._loaded, self._loaded_epoch, self._is_of_epoch = None, None, False

    def _sampled(self) -> str:
        parameters = sample_of(list(self._runner.estimator.parameters()), _MOST_PARAMETERS)
        return repr(sample_values(parameters, self._runner.strategy))

    def refuse_other_start(self, session: LiveSession) -> None:
        """A resume goes on from the newest checkpoint, and would drop an older one just loaded."""
        loaded, saved = self._loaded, session.unused_checkpoint
        directory = session.on_disk.chkpt_path
        if loaded is None or saved is None or str(loaded.parent) != str(directory):
            return
        if self._comm.on_main(lambda: read_manifest(loaded)["step"]) != saved["progress"]["step"]:
            raise SessionError(
                f"load_model has read {loaded.name}, but a resume of {session.name!r} goes on from "
                f"its newest checkpoint, {session.checkpointer.latest}. To train from the loaded "
                "weights, give another session_name, or with their state start_from; to resume, do "
                "not load them"
            )

    def load(
        self,
        current: LiveSession | None,
        earlier: Set[str],
        epoch: Any,
        session: str | None,
        monitor: str | None,
        ema: bool,
    ) -> None:
        """`earlier` names the trainer's other sessions."""
        if monitor is not None and epoch != "best":
            raise ValueError(f"monitor={monitor!r} goes with 'best', not with {epoch!r}")
        file, own_epoch = EMA_WEIGHTS if ema else WEIGHTS, None
        if current is not None and current.checkpointer.is_open:
            current.checkpointer.wait()
        elif current is not None:
            if session is None and not is_path(epoch):
                self._comm.on_main(current.checkpointer.writer.confirm_id)
            current.checkpointer.hold_unsaved(current.state_worth_saving())
        if current is not None and session in (None, current.name):
            session = current.on_disk.chkpt_dir
            own_epoch = _epoch_in(current, epoch, monitor)
        if current is not None and own_epoch is not None:  # It may be in memory.
            files, source = current.checkpointer.read_epoch(own_epoch, file), None
        else:
            files, source = self._reader.read(epoch, session, monitor, file)
        if file not in files:
            raise CheckpointError(
                "that checkpoint holds no average of the weights (EMA); "
                "it was saved without ema_decay"
            )
        runner = self._runner
        weights = current.weights if current else ModuleWeights(runner.estimator, runner.strategy)
        # What `set_extra_state` puts back was trained, and is no setting of the script's.
        settings_kept = Definition(runner.estimator, ()).kept() if current else nullcontext()
        with settings_kept, self._provenance.changing():
            weights.load_state_dict(files[file])
            sessions = earlier | ({current.name} if current else set())
            self._provenance.provenance = self._provenance_of(epoch, source, sessions)
        self._loaded_epoch, self._is_of_epoch = own_epoch, True
        self.note_weights()

    def _provenance_of(self, epoch: Any, source: AnyPath | None, sessions: Set[str]) -> Provenance:
        """Return that of weights that were just loaded. This trainer knows its own sessions'."""
        own = self._provenance.provenance or Provenance()
        if source is None:  # The current session has read them.
            return Provenance() if epoch == 0 else replace(own)
        features = self._comm.on_main(lambda: features_of(source))
        checkpoint = source if CheckpointName.parse(source.name) else source.parent
        self._loaded, name = absolute(checkpoint), CheckpointName.parse(checkpoint.name)
        is_own = name is not None and name.number > 0 and checkpoint.parent.name in sessions
        return Provenance(features, own.trained_on) if is_own else Provenance(features)

    def origin(self, current: LiveSession | None, is_within_train: bool) -> Origin:
        """Find the session in which scores of the weights belong."""
        loaded, epoch, session = self._loaded, self._loaded_epoch, None
        if loaded is not None and epoch is None:
            name = CheckpointName.parse(loaded.name)
            if name and self._comm.on_main(lambda: is_session(loaded.parent)):
                session = Session.at(loaded.parent)
                epoch = None if name.kind == "step" else name.number
        elif current and current.state and (current.on_disk.chkpt_dir or current.on_disk.tblog_dir):
            session, state = current.on_disk, current.state
            if epoch is None:
                is_best = (end := state.calls[-1]["end"]) is not None and end["restored_best"]
                epoch = state.early_stopping.best_epoch if is_best else state.progress.epoch
        if session is None:
            raise SessionError(
                "a label records the scores in the session that the weights are from, and these "
                "are from none on disk; first call train, or load_model with a session"
            )
        if not is_within_train and any(self._comm.all_gather(self._sampled() != self._values)):
            raise SessionError(
                f"the script has changed the weights, so their scores are not those of session "
                f"{session.name!r}; to make them a part of it, first call save_model"
            )
        return Origin(session, epoch if self._is_of_epoch else None)


def _epoch_in(current: LiveSession, epoch: Any, monitor: str | None) -> int | None:
    """Return the number that `load_model`'s argument stands for, if the session itself knows."""
    if current.state is not None and epoch == "best":
        return best_epoch(current.state.early_stopping.bests, monitor)
    if epoch == "latest":
        return current.checkpointer.held_epoch
    return int(epoch) if isinstance(epoch, Integral) and not isinstance(epoch, bool) else None
