"""Decide when a session is saved, and what a resume reads. Here the ranks meet the disk."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from time import monotonic
from typing import Any, Protocol

from torch import Tensor

from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.history import HistoryRecorder
from trainlib.checkpoint.history_parts import EARLIER_ROWS, HistoryParts
from trainlib.checkpoint.loading import read_latest
from trainlib.checkpoint.parent import copy_weights
from trainlib.checkpoint.policy import SavePoint, SavePolicy
from trainlib.checkpoint.retention import Retention
from trainlib.checkpoint.schema import CallState, Snapshot, from_files, to_files
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.checkpoint.writer import SessionWriter
from trainlib.distributed.reader import CheckpointReader
from trainlib.distributed.saver import Saver
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, logger
from trainlib.model.weights.frozen import FrozenWeights
from trainlib.reporting.task_progress import TaskProgress
from trainlib.storage.layout import (
    CHANGED_FIELDS,
    EMA_WEIGHTS,
    FEATURES,
    PARENT,
    STATE,
    WEIGHTS,
    CheckpointName,
    name_of_epoch,
    timestamp,
)
from trainlib.storage.paths import AnyPath
from trainlib.utils.config import Config, differences
from trainlib.utils.tree import map_leaves, map_tensors, to_cpu

_STEPS_BETWEEN_LOOKS = 8  # At the clock, by several ranks, which must agree on what it says.


class Savable(Protocol):
    """What a `Checkpointer` needs of a `TrainState`."""

    history: HistoryRecorder

    def save_point(self) -> SavePoint: ...
    def snapshot(self, without: Collection[str] = ()) -> Snapshot: ...
    def weights_snapshot(self) -> Snapshot: ...
    def model_tensors(self) -> list[Tensor]: ...
    def is_in_last_epoch(self) -> bool: ...
    def is_finished(self) -> bool: ...
    def is_stagnant(self) -> bool: ...
    def check_finite(self) -> None: ...
    def check_savable(self) -> None: ...


class Checkpointer:
    """Saves and reads one session's checkpoints.

    Every rank calls its methods, and only the main rank touches a storage, but for shards.

    Attributes:
        writer: On any rank but the main one, it has no directories and writes nothing.
        lookup_keys: Hashes of each call's shapes and data, by which a call with no name finds it.
        config: The trainer's, or if it has none that of the checkpoint that was resumed.
        about: More entries for each manifest. After a resume, those that the checkpoint had.
        config_changes: How the trainer's config differs from that of the resumed checkpoint.
    """

    def __init__(
        self,
        session: Session,
        config: Config,
        settings: CheckpointSettings,
        strategy: Strategy,
        meter: TaskProgress,
        may_exist: bool,
    ) -> None:
        self.session = session
        self.config = config
        self._strategy, self._comm = strategy, strategy.comm
        written = session if self._comm.is_main else Session(session.name, None, None)
        self.writer = SessionWriter(written, may_exist)
        self._saver = None
        if session.chkpt_path is not None:
            storage = self.writer.storage if self._comm.is_main else session.storage
            self._saver = Saver(self.writer, storage, settings, strategy, meter)
        self._reader = CheckpointReader(strategy)
        self._keep_state = settings.keep_state
        self._history_parts = HistoryParts()
        self._in_memory: dict[int, dict[str, Any]] = {}  # By epoch, weights that are not on disk.
        leaves_out = not settings.frozen and self._saver is not None
        self.frozen = FrozenWeights(strategy.estimator, strategy, leaves_out)
        self.lookup_keys: list[str] = []
        self.about: dict[str, Any] = {}
        self.config_changes: list[str] = []
        self.is_open = False
        self._policy = SavePolicy()
        self._saved_at: tuple[int, bool] | None = None
        self._checks_next_step = False
        self._abandoned: list[CheckpointName] = []  # Best weights from after the resumed state.
        self._period_start = monotonic()
        self._waiting: list[tuple[dict[str, Any], Mapping[str, Any], SavePoint]] = []  # Bests.

    @property
    def latest(self) -> CheckpointName | None:
        """The checkpoint that was saved or resumed last."""
        return self._saver.latest if self._saver else None

    @property
    def held_epoch(self) -> int | None:
        """The newest epoch that `hold_unsaved` keeps in memory, which is newer than any on disk."""
        return max(self._in_memory, default=None) if self._saver else None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A block in which this is the session's one writer."""
        if self.is_open:
            yield
            return
        self._comm.on_main(self.writer.open)
        self.is_open = True
        try:
            if self._saver is not None:
                was_outstanding, point = self._saver.is_outstanding, self._saver.finish_or_repeat()
                if was_outstanding and not self._saver.is_holding:
                    self._saved_at = point.position if point else None
                if self._saver.is_holding:
                    self.save_waiting_bests()
                self._saver.save_held()
                self._in_memory.clear()
            yield
        except BaseException:
            self._close()
            raise
        with self._comm.long_task():  # The last records may still be on their way to a bucket.
            self._close()

    def _close(self) -> None:
        self.is_open = False
        try:
            if self._saver is not None:
                self._saver.close()
        finally:
            self.writer.close()

    def retain(self, keep_last: int | None, calls: Iterable[CallState]) -> None:
        """From now on keep so many epochs, and the weights that each of these calls ended with."""
        ends = (call["end"] and call["end"]["weights"] for call in calls)
        spared = {CheckpointName.parse(each["checkpoint"]) for each in ends if each}
        self.writer.retention = Retention(keep_last, self._keep_state, spared)

    def add_lookup_key(self, key: str) -> None:
        if key not in self.lookup_keys:
            self.lookup_keys.append(key)

    # When to save. The loop calls these in this order.

    def before_training(self, state: Savable, policy: SavePolicy, stop: Callable[[], None]) -> None:
        """Take a call's options, and refuse state that cannot be saved before any work is spent.

        `stop` is called if a save fails in the background.
        """
        self._policy, self._period_start = policy, monotonic()
        self._checks_next_step = self._saver is not None
        if self._saver is not None:
            self._saver.on_failure = stop
            state.check_savable()
            self._saver.check_storage_is_shared()
            self._delete_abandoned()

    def _delete_abandoned(self) -> None:
        if self._abandoned:
            self._comm.on_main(partial(self.writer.delete, self._abandoned))
            self._abandoned = []

    def after_step(self, state: Savable, step: int, is_last_of_epoch: bool) -> None:
        self.frozen.back_up_unfrozen()
        if self._checks_next_step:  # An optimizer has no state until it has stepped.
            state.check_savable()
            self._checks_next_step = False
            if self._saver is not None and (
                self._policy.every_steps or not state.is_in_last_epoch()
            ):
                self._saver.prepare_for(filter(self.frozen.is_saved, state.model_tensors()))
        self.writer.note_progress(step)
        policy = self._policy
        if is_last_of_epoch:
            return
        if policy.is_due_after_step(step):
            self._save_if_unsaved(state, may_defer=True)
        elif policy.has_clock_within_epochs:
            may_look = self._comm.world_size == 1 or step % _STEPS_BETWEEN_LOOKS == 0
            if may_look and self._has_period_passed():
                self._save_if_unsaved(state, may_defer=True)

    def after_epoch(self, state: Savable) -> None:
        self.frozen.back_up_unfrozen()
        point = state.save_point()
        is_kept_at_once = point.is_best and self._saver is None
        if is_kept_at_once or self._policy.is_due_after_epoch(point) or self._has_period_passed():
            self._save_if_unsaved(state, may_defer=not state.is_finished())
        elif point.is_best and not state.is_finished() and self._unsaved_point(state):
            self._keep_waiting(state, point)

    def _has_period_passed(self) -> bool:
        if (period := self._policy.period) is None or self._saver is None:
            return False
        has_passed = monotonic() - self._period_start >= period.total_seconds()
        return bool(self._comm.all_reduce([has_passed])[0])

    def _keep_waiting(self, state: Savable, point: SavePoint) -> None:
        """Copy a best epoch's weights, for `save_waiting_bests`."""

        def copy_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            return value.clone() if self._strategy.is_sharded(value) else to_cpu(value)

        self._waiting = [each for each in self._waiting if each[2].epoch in point.best_epochs]
        files = map_leaves(copy_of, self._files_of(state.weights_snapshot()))
        self._waiting.append((files, self._about(point), point))

    def save_waiting_bests(self, ahead_of: SavePoint | None = None) -> None:
        """Write them with no training state. That comes before any checkpoint that names them."""
        while self._waiting and self._saver is not None:
            files, about, point = self._waiting[0]
            if ahead_of is None or (
                point.epoch in ahead_of.best_epochs and point.position != ahead_of.position
            ):
                with self.opened():
                    self.wait()
                    self._saver.save(files, about, point, may_defer=False)
            del self._waiting[0]

    def save_if_unsaved(self, state: Savable) -> None:
        """Afterwards the session is saved where it stands, unless nothing has been trained."""
        self.wait()
        self._save_if_unsaved(state, may_defer=False)

    def _save_if_unsaved(self, state: Savable, may_defer: bool) -> None:
        if (point := self._unsaved_point(state)) is None:
            return
        if self._saver is not None:
            with self.opened():
                self.save_waiting_bests(ahead_of=point)
                self._save_with_last_rows(state, point, may_defer)
            self._period_start = monotonic()
        elif point.is_best:
            self._keep_in_memory(self._weights_of(state), point)
        self._saved_at = point.position

    def _unsaved_point(self, state: Savable) -> SavePoint | None:
        """Return where the state stands, if that is not saved, and note whether it is the end."""
        state.check_finite()
        point = state.save_point()
        if self._saved_at == point.position or point.step == 0:
            return None
        end = "cut short" if point.kind == "partial" else "finished"
        end = "stopped early" if state.is_stagnant() else end
        self.about["end"] = end if state.is_finished() else None
        return point

    def save_manual(self, snapshot: Snapshot, point: SavePoint) -> str:
        """Write a checkpoint whose weights are never pruned, and give its path."""
        assert self._saver is not None
        self._saver.check_storage_is_shared()
        self.save_waiting_bests()
        self.wait()
        files, point = self._files_of(snapshot), point._replace(kind="manual")
        name = self._saver.save(files, self._about(point), point, may_defer=False)
        return str(self.session.storage.path(name))

    def hold_unsaved(self, state: Savable | None) -> None:
        """Keep in memory what an error has left unsaved, until the session is next written to.

        `state` is given if its own weights are worth that, and are about to be overwritten.
        """
        if self._saver is not None and (failed := self._saver.failed_best()):
            self._keep_unwritten(*failed)
        if state is not None and (point := self._unsaved_point(state)):
            if self._saver is not None:
                self._saver.hold(self._files_of(state.snapshot()), self._about(point), point)
            self._keep_unwritten(self._weights_of(state), point)
            self._saved_at = point.position

    # Saves in the background.

    def wait(self) -> None:
        """For a save in the background, whose error is raised here. Every rank must call it.

        Between calls of `train`, a best epoch whose save has failed or is held is written now.
        """
        if self._saver is None or not (self._saver.is_outstanding or self._saver.is_holding):
            return
        try:
            with self.opened():
                self._saver.wait()
        except BaseException:
            if not self._saver.is_holding:
                self._saved_at = None
            raise

    def join(self) -> None:
        """Wait as `wait` does, but on any one rank, and raise no error."""
        if self._saver is not None:
            self._saver.join()

    # How to save.

    def _save_with_last_rows(self, state: Savable, point: SavePoint, may_defer: bool) -> None:
        """Write a checkpoint that leaves the history's earlier rows to the session's parts."""
        assert self._saver is not None
        snapshot, about = state.snapshot(without=("history",)), self._about(point)
        self.wait()
        if self._comm.is_main:  # The other ranks write nothing of what all have in common.
            if not self.writer.names:  # The session's directory may have been deleted.
                self._history_parts = HistoryParts()
            rows, storage = state.history.rows, self.writer.storage
            snapshot["history"], entry = self._history_parts.split(rows, storage)
            about |= {EARLIER_ROWS: entry} if entry else {}
        files = self._files_of(snapshot, has_all_rows=EARLIER_ROWS not in about)
        self._saver.save(files, about, point, may_defer)

    def _files_of(self, snapshot: Snapshot, has_all_rows: bool = True) -> dict[str, Any]:
        return self.frozen.left_out_of(to_files(snapshot, has_all_rows))

    def _about(self, point: SavePoint) -> dict[str, Any]:
        """Return the entries of a manifest, but for its files."""
        about: dict[str, Any] = {"epoch": point.epoch, "step": point.step, "best": point.bests}
        about |= {"time": timestamp(), "identities": self.lookup_keys, **self.about}
        return {**about, "config": self.config} if self.config else about

    def _weights_of(self, state: Savable) -> Any:
        return self._whole(to_files(state.weights_snapshot()))

    def _whole(self, files: Mapping[str, Any]) -> Any:
        strategy = self._strategy
        return map_tensors(lambda t: strategy.gather(t) if strategy.is_sharded(t) else t, files)

    def _keep_unwritten(self, files: Mapping[str, Any], point: SavePoint) -> None:
        if self._saver is not None and point.epoch not in self._in_memory:
            message = "epoch %d is kept in memory only, until the next train() or save_model()"
            logger.warning(message, point.epoch)
        self._keep_in_memory(files, point)

    def _keep_in_memory(self, files: Mapping[str, Any], point: SavePoint) -> None:
        """Add an epoch's weights, after dropping those that are no longer among the best."""
        self._in_memory = {k: v for k, v in self._in_memory.items() if k in point.best_epochs}
        self._in_memory[point.epoch] = to_cpu(files) if self._comm.is_main else {}

    # Reading.

    def resume_latest(self) -> Snapshot | None:
        """Read the newest sound checkpoint, and go on from it. None if there has never been one.

        Newer ones that are damaged are set aside, and its manifest's entries become ours.
        """
        disk, saver = self.session.storage, self._saver
        assert saver is not None
        names, self._abandoned = self._comm.on_main(self._resumable_and_later)
        if not names:
            logger.info("nothing to resume, so session %r starts afresh", self.session.name)
            return None
        name, files, damaged = read_latest(
            disk.directory, names, (WEIGHTS, EMA_WEIGHTS, STATE), self._reader.read
        )
        self._comm.on_main(lambda: self.writer.set_aside(damaged))
        logger.info("resuming session %r from %s", self.session.name, name)
        saver.latest, manifest = name, self._comm.on_main(lambda: read_manifest(disk.path(name)))
        self.lookup_keys, saved_config = manifest["identities"], manifest.get("config", {})
        if not self.config:
            self.config = saved_config
        else:
            self.config_changes = differences(saved_config, self.config)
        carried = "runs", "end", PARENT, FEATURES, CHANGED_FIELDS
        self.about = {key: manifest[key] for key in carried if key in manifest}
        snapshot = from_files(files)
        if entry := manifest.get(EARLIER_ROWS):
            join = partial(self._history_parts.joined, self.session, entry, snapshot["history"])
            snapshot["history"] = self._comm.on_main(join)
        if progress := snapshot.get("progress"):
            self._saved_at = progress["step"], progress["phase"] == "between epochs"
        return snapshot

    def inherit(self, checkpoints: Iterable[AnyPath]) -> None:
        """Take copies of a parent's weights, so that a fork stays whole if the parent goes."""
        self._delete_abandoned()
        for checkpoint in checkpoints:
            if self._saver is not None:
                self._comm.on_main(partial(self._copy, checkpoint))
            elif name := CheckpointName.parse(checkpoint.name):
                files = self._reader.read(checkpoint, WEIGHTS, EMA_WEIGHTS)
                self._in_memory[name.number] = self._whole(files)

    def _copy(self, checkpoint: AnyPath) -> None:
        manifest, old = read_manifest(checkpoint), CheckpointName.parse(checkpoint.name)
        assert old is not None
        point = SavePoint(old.kind, manifest["epoch"], manifest["step"], manifest["best"], ())
        name, storage = self.writer.next_name(point), self.writer.storage
        self.writer.commit(
            name,
            self._about(point),
            lambda: copy_weights(checkpoint, manifest["files"], storage.draft(name)),
        )

    def _resumable_and_later(self) -> tuple[list[CheckpointName], list[CheckpointName]]:
        names = self.session.resumable() if self.writer.names else []
        return names, sorted(set(self.writer.names) - set(names))

    def read_epoch(self, epoch: int, *files: str) -> dict[str, Any]:
        """Those of `files` that were saved for an epoch."""
        self.save_waiting_bests()
        if (kept := self._in_memory.get(epoch)) is not None:
            return self._reader.from_main(lambda: {k: v for k, v in kept.items() if k in files})
        if self._saver is None:
            raise CheckpointError(
                f"with chkpt_dir=None only the best epochs are kept ({sorted(self._in_memory)}), "
                f"not epoch {epoch}"
            )
        return self.read_named(self._comm.on_main(lambda: self.session.checkpoint(epoch)), *files)

    def read_named(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        return self._reader.read(self.session.storage.path(name), *files)

    def saved_names(self) -> list[CheckpointName]:
        """The checkpoints on disk, as the main rank sees them."""
        return self._comm.on_main(lambda: self.session.storage.names() if self._saver else [])

    def path_of(self, epoch: object) -> str | None:
        """The directory of an epoch's checkpoint or of the "latest", if this rank can see one."""
        if self._saver is None:
            return None
        if self._comm.world_size == 1:
            self.save_waiting_bests()
        self.join()
        storage, name = self.session.storage, None
        if epoch == "latest":
            name = next(iter(self.session.newest_first()), None)
        elif isinstance(epoch, Integral):
            name = name_of_epoch(storage.names(), int(epoch))
        return None if name is None else str(storage.path(name))
