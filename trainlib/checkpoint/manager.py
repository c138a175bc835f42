"""When a session is saved, and which checkpoint a resume reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Protocol

from torch import Tensor

from trainlib.checkpoint import lookup
from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.format import (
    CHANGED_FIELDS,
    EMA_WEIGHTS,
    FEATURES,
    STATE,
    WEIGHTS,
    CheckpointName,
    name_of_epoch,
)
from trainlib.checkpoint.frozen import FrozenWeights
from trainlib.checkpoint.memory import WeightsInMemory
from trainlib.checkpoint.policy import SavePoint, SavePolicy
from trainlib.checkpoint.reader import CheckpointReader
from trainlib.checkpoint.saver import Saver
from trainlib.checkpoint.schema import Snapshot, from_files, to_files
from trainlib.checkpoint.session_files import SessionFiles
from trainlib.checkpoint.sessions import (
    Session,
    directories_of,
    newest_first,
    storage_at,
    timestamp,
)
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.checkpoint.shards import check_shared
from trainlib.config import Config, differences
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.meter import Meter
from trainlib.tree import map_tensors


class Savable(Protocol):
    """What the manager needs of a `TrainState`."""

    def save_point(self) -> SavePoint: ...
    def snapshot(self) -> Snapshot: ...
    def weights_snapshot(self) -> Snapshot: ...
    def model_tensors(self) -> list[Tensor]: ...
    def is_in_last_epoch(self) -> bool: ...
    def is_finished(self) -> bool: ...
    def is_stagnant(self) -> bool: ...
    def check_finite(self) -> None: ...
    def check_savable(self) -> None: ...


class CheckpointManager:
    """Saves and reads one session's checkpoints.

    Every rank calls its methods, and only the main rank touches a storage, but for shards.

    Attributes:
        session_files: The directories, session.json and history.jsonl. They are written on the
            main rank alone.
        identities: Fingerprints of the estimator and data of each call, by which it can be found.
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
        meter: Meter,
        may_exist: bool,
    ) -> None:
        self.session = session
        self.config = config
        self._strategy, self._comm = strategy, strategy.comm
        directory, logs = directories_of(session)
        self._disk = None if directory is None else storage_at(directory)
        self._saver = Saver(self._disk, settings, strategy, meter) if self._disk else None
        self._reader = CheckpointReader(strategy, settings.storage_options)
        self._memory = WeightsInMemory()
        self._needs_shared_storage = settings.sharded and self._comm.world_size > 1
        leaves_out = not settings.frozen and self._disk is not None
        self.frozen = FrozenWeights(strategy.estimator, strategy, leaves_out)
        places = (self._disk, logs) if self._comm.is_main else (None, None)
        self.session_files = SessionFiles(*places, may_exist)
        self.identities: list[str] = []
        self.about: dict[str, Any] = {}
        self.config_changes: list[str] = []
        self.is_open = False
        self._policy = SavePolicy()
        self._saved_at: tuple[int, bool] | None = None
        self._checks_next_step = False

    @property
    def latest(self) -> CheckpointName | None:
        """The checkpoint that was saved or resumed last."""
        return self._saver.latest if self._saver else None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A block in which this is the session's one writer."""
        if self.is_open:
            yield
            return
        self._comm.on_main(self._open)
        self.is_open = True
        try:
            if self._saver is not None and (point := self._saver.finish_or_repeat()):
                self._saved_at = point.position
            yield
        finally:
            self.is_open = False
            try:
                if self._saver is not None:
                    self._saver.close()
            finally:
                self.session_files.close()

    def _open(self) -> None:
        self.session_files.open()
        try:
            if self._saver is not None:
                self._saver.kept.list_afresh()
        except BaseException:
            self.session_files.close()
            raise

    def spare(self, names: Iterable[str]) -> None:
        """Keep the weights of these checkpoints, whatever `keep_last` says."""
        if self._saver is not None:
            self._saver.kept.spared = {CheckpointName.parse(name) for name in names}

    def add_identity(self, identity: str) -> None:
        if identity not in self.identities:
            self.identities.append(identity)

    # When to save. The loop calls these in this order.

    def before_training(self, state: Savable, policy: SavePolicy, stop: Callable[[], None]) -> None:
        """Take a call's options, and refuse state that cannot be saved before any work is spent.

        `stop` is called if a save fails in the background.
        """
        self._policy = policy
        self._checks_next_step = self._saver is not None
        if self._saver is not None:
            self._saver.keep_last, self._saver.on_failure = policy.keep_last, stop
            state.check_savable()
            self._check_storage_is_shared()

    def _check_storage_is_shared(self) -> None:
        if self._needs_shared_storage and self._disk is not None:
            check_shared(self._disk.directory, self._comm)
            self._needs_shared_storage = False

    def after_step(self, state: Savable, step: int, is_last_of_epoch: bool) -> None:
        self.frozen.keep_unfrozen()
        if self._checks_next_step:  # An optimizer has no state until it has stepped.
            state.check_savable()
            self._checks_next_step = False
            if self._saver is not None and (
                self._policy.every_steps or not state.is_in_last_epoch()
            ):
                self._saver.prepare_for(filter(self.frozen.is_saved, state.model_tensors()))
        if self._policy.is_due_after_step(step) and not is_last_of_epoch:
            self._save_if_unsaved(state, may_defer=True)

    def after_epoch(self, state: Savable) -> None:
        self.frozen.keep_unfrozen()
        if self._policy.is_due_after_epoch(state.save_point()):
            self._save_if_unsaved(state, may_defer=not state.is_finished())

    def save_if_unsaved(self, state: Savable) -> None:
        """Afterwards the session is saved where it stands, unless nothing has been trained."""
        self.wait()
        self._save_if_unsaved(state, may_defer=False)

    def _save_if_unsaved(self, state: Savable, may_defer: bool) -> None:
        state.check_finite()
        point = state.save_point()
        if self._saved_at == point.position or point.step == 0:
            return
        end = "cut short" if point.kind == "partial" else "finished"
        end = "stopped early" if state.is_stagnant() else end
        self.about["end"] = end if state.is_finished() else None
        if self._saver is not None:
            with self.opened():
                self._save(state.snapshot(), point, may_defer)
        elif point.is_best:
            self._save_in_memory(self._weights_of(state), point)
        self._saved_at = point.position

    def save_manual(self, snapshot: Snapshot, point: SavePoint) -> str:
        """Write a checkpoint whose weights are never pruned, and give its path."""
        assert self._disk is not None
        self._check_storage_is_shared()
        return str(self._disk.path(self._save(snapshot, point._replace(kind="manual"), False)))

    def rescue(self, state: Savable | None) -> None:
        """Save the best weights that an error has left unsaved, if need be in memory.

        `state` is given if its own weights are worth that, and are about to be overwritten.
        """
        try:
            self.wait()
        except (CheckpointError, SessionError) as error:
            assert self._saver is not None
            if unwritten := self._saver.give_up():
                self._keep_in_memory_only(*unwritten, error)
        if state is not None:
            try:
                self.save_if_unsaved(state)
            except (CheckpointError, SessionError) as error:
                point = state.save_point()
                self._keep_in_memory_only(self._weights_of(state), point, error)
                self._saved_at = point.position

    # Saves in the background.

    def wait(self) -> None:
        """For a save in the background, whose error is raised here. Every rank must call it.

        Between calls of `train`, a best epoch whose save has failed is written again.
        """
        if self._saver is None or not self._saver.is_outstanding:
            return
        try:
            with self.opened():
                self._saver.wait()
        except BaseException:
            self._saved_at = None
            raise

    def join(self) -> None:
        """Wait as `wait` does, but on any one rank, and raise no error."""
        if self._saver is not None:
            self._saver.join()

    # How to save.

    def _save(self, snapshot: Snapshot, point: SavePoint, may_defer: bool) -> CheckpointName:
        assert self._saver is not None
        self.wait()
        about: dict[str, Any] = {"epoch": point.epoch, "step": point.step, "best": point.bests}
        about |= {"time": timestamp(), "identities": self.identities, **self.about}
        if self.config:
            about["config"] = self.config
        name = self._saver.save(
            self.frozen.left_out_of(to_files(snapshot)), about, point, may_defer
        )
        if point.kind in ("epoch", "partial"):
            self._memory.forget(point.epoch)
        return name

    def _weights_of(self, state: Savable) -> Any:
        strategy = self._strategy
        return map_tensors(
            lambda tensor: strategy.gather(tensor) if strategy.is_sharded(tensor) else tensor,
            to_files(state.weights_snapshot()),
        )

    def _keep_in_memory_only(self, files: Any, point: SavePoint, error: Exception) -> None:
        if point.epoch not in self._memory.epochs:
            logger.warning("epoch %d is kept in memory only: %s", point.epoch, error)
        self._save_in_memory(files, point)

    def _save_in_memory(self, files: Any, point: SavePoint) -> None:
        self._memory.keep(point.epoch, files if self._comm.is_main else {}, point.best_epochs)

    # Reading.

    def read_latest(self) -> Snapshot | None:
        """The newest sound checkpoint, for a resume; None if the session has never saved one."""
        disk, saver = self._disk, self._saver
        assert disk is not None and saver is not None
        if not self._comm.on_main(lambda: bool(saver.kept.names)):
            logger.info("nothing to resume, so session %r starts afresh", self.session.name)
            return None
        name, files, damaged = lookup.read_latest(self._reader, disk, WEIGHTS, EMA_WEIGHTS, STATE)
        self._comm.on_main(lambda: saver.kept.set_aside(damaged))
        logger.info("resuming session %r from %s", self.session.name, name)
        saver.latest, manifest = name, self._comm.on_main(lambda: read_manifest(disk.path(name)))
        self.identities, saved_config = manifest["identities"], manifest.get("config", {})
        if not self.config:
            self.config = saved_config
        else:
            self.config_changes = differences(saved_config, self.config)
        carried = "runs", "end", FEATURES, CHANGED_FIELDS
        self.about = {key: manifest[key] for key in carried if key in manifest}
        snapshot = from_files(files)
        if progress := snapshot.get("progress"):
            self._saved_at = progress["step"], progress["phase"] == "between epochs"
        return snapshot

    def read_epoch(self, epoch: int, *files: str) -> dict[str, Any]:
        """Those of `files` that were saved for an epoch."""
        if epoch in self._memory.epochs:
            return self._reader.from_main(lambda: self._memory.read(epoch, *files))
        if self._disk is None:
            kept = sorted(self._memory.epochs)
            raise CheckpointError(
                f"with chkpt_dir=None only the best epochs are kept ({kept}), not epoch {epoch}"
            )
        return lookup.read_epoch(self._reader, self._disk, epoch, *files)

    def read_named(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        assert self._disk is not None
        return self._reader.read(self._disk.path(name), *files)

    def saved_names(self) -> list[CheckpointName]:
        """The checkpoints on disk, as the main rank sees them."""
        return self._comm.on_main(lambda: self._disk.names() if self._disk else [])

    def path_of(self, epoch: object) -> str | None:
        """The directory of an epoch's checkpoint or of the "latest", if this rank can see one."""
        if self._disk is None:
            return None
        self.join()
        name = None
        if epoch == "latest":
            name = next(iter(newest_first(self._disk)), None)
        elif isinstance(epoch, Integral):
            name = name_of_epoch(self._disk.names(), int(epoch))
        return None if name is None else str(self._disk.path(name))
