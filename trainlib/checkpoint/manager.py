"""When a session is saved, which checkpoints are kept, and which one a resume reads."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainlib.checkpoint import lookup
from trainlib.checkpoint.format import EMA_WEIGHTS, STATE, WEIGHTS, CheckpointName, name_of_epoch
from trainlib.checkpoint.schema import Best, Snapshot, from_files, to_files
from trainlib.checkpoint.session_files import SessionFiles
from trainlib.checkpoint.sessions import Session, newest_first, timestamp
from trainlib.checkpoint.storage import LocalStorage, MemoryStorage, Storage, read_manifest
from trainlib.config import Config, differences
from trainlib.distributed.comm import Communicator
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.meter import Meter
from trainlib.plain import HostCopies, to_plain
from trainlib.tree import leaves

_KEPT_WITH_STATE = 2  # One to resume from, and one to fall back to.


class SavePolicy(NamedTuple):
    """The options `chkpt_every`, `chkpt_every_steps` and `keep_last`."""

    every_epochs: int | None = None
    every_steps: int | None = None
    keep_last: int | None = None


class SavePoint(NamedTuple):
    """Where a session stands, as far as that decides whether and under what name it is saved.

    Attributes:
        kind: "step" within an epoch, "epoch" after one, "partial" after one that was cut short.
        best_epochs: Those that are, or may again become, some monitor's best.
    """

    kind: str
    epoch: int
    step: int
    bests: Mapping[str, Best]
    best_epochs: Collection[int]

    @property
    def moment(self) -> tuple[int, bool]:
        """The step, and whether its epoch has been recorded. Each moment is saved only once."""
        return self.step, self.kind != "step"

    @property
    def is_best(self) -> bool:
        return self.kind != "step" and self.epoch in self.best_epochs


class Savable(Protocol):
    """What the manager needs of a `TrainState`."""

    def save_point(self) -> SavePoint: ...
    def snapshot(self) -> Snapshot: ...
    def weights_snapshot(self) -> Snapshot: ...
    def check_finite(self) -> None: ...
    def check_savable(self) -> None: ...


class CheckpointManager:
    """Saves and reads one session's checkpoints.

    Every rank calls its methods, and only the main rank touches a storage.

    Attributes:
        session_files: The directories, session.json and history.jsonl. They are written on the
            main rank alone.
        latest: The checkpoint that was saved or resumed last.
        identities: Fingerprints of the estimator and data of each call, by which it can be found.
        config: The trainer's, or if it has none that of the checkpoint that was resumed.
    """

    def __init__(
        self, session: Session, config: Config, comm: Communicator, meter: Meter, may_exist: bool
    ) -> None:
        self.session = session
        self.config = config
        self._meter = meter
        self._comm = comm
        self._disk = None if session.chkpt_dir is None else LocalStorage(Path(session.chkpt_dir))
        self._memory: Storage = MemoryStorage()  # For best weights that cannot go to disk.
        if comm.is_main:
            self.session_files = SessionFiles(session, self._disk, may_exist)
        else:
            self.session_files = SessionFiles(Session(session.name, None, None), None, may_exist)
        self.latest: CheckpointName | None = None
        self.identities: list[str] = []
        self.is_open = False
        self._policy = SavePolicy()
        self._saved_at: tuple[int, bool] | None = None
        self._checks_next_step = False
        # Listed once per call of `train`, so that a save costs the same in a long session.
        self._names: list[CheckpointName] | None = None
        self._names_with_state: list[CheckpointName] = []

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A block in which this is the session's one writer."""
        if self.is_open:
            yield
            return
        self._comm.on_main(self._open)
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False
            if self._disk is not None and self._comm.is_main:
                with suppress(OSError):  # A save may have been interrupted just after its commit.
                    self._names = self._disk.names()
            self.session_files.close()

    def _open(self) -> None:
        self.session_files.open()
        if self._disk is None:
            return
        names = self._disk.names()
        if self._names is not None and names[-1:] > self._names[-1:]:
            self.session_files.close()
            raise SessionError(
                f"another trainer has saved {names[-1]} in {self.session.chkpt_dir} "
                "since this one did; make a new Trainer and pass resume_latest=True"
            )
        self._names = names
        self._names_with_state = [name for name in names if self._disk.has_file(name, STATE)]

    def add_identity(self, identity: str) -> None:
        if identity not in self.identities:
            self.identities.append(identity)

    # When to save. The loop calls these in this order.

    def before_training(self, state: Savable, policy: SavePolicy) -> None:
        """Take a call's options, and refuse state that cannot be saved before any work is spent."""
        self._policy = policy
        self._checks_next_step = self._disk is not None
        if self._disk is not None:
            state.check_savable()

    def after_step(self, state: Savable, step: int, is_last_of_epoch: bool) -> None:
        if self._checks_next_step:  # An optimizer has no state until it has stepped.
            state.check_savable()
            self._checks_next_step = False
        every = self._policy.every_steps
        if every is not None and step % every == 0 and not is_last_of_epoch:
            self.save_if_unsaved(state)

    def after_epoch(self, state: Savable) -> None:
        point, policy = state.save_point(), self._policy
        by_epochs = _is_multiple(point.epoch, policy.every_epochs)
        if point.is_best or by_epochs or _is_multiple(point.step, policy.every_steps):
            self.save_if_unsaved(state)

    def save_if_unsaved(self, state: Savable) -> None:
        """Save the session where it stands, unless that is done or nothing has been trained."""
        state.check_finite()
        point = state.save_point()
        if self._saved_at == point.moment or point.step == 0:
            return
        if self._disk is not None:
            with self.opened():
                self._save(state.snapshot(), point)
        elif point.is_best:
            self._save_in_memory(state.weights_snapshot(), point)
        self._saved_at = point.moment

    def rescue(self, state: Savable) -> None:
        """Save an epoch whose weights are about to be overwritten, if need be in memory."""
        try:
            self.save_if_unsaved(state)
        except (CheckpointError, SessionError) as error:
            point = state.save_point()
            logger.warning("epoch %d is kept in memory only: %s", point.epoch, error)
            self._save_in_memory(state.weights_snapshot(), point)
            self._saved_at = point.moment

    def save_manual(self, snapshot: Snapshot, point: SavePoint) -> str:
        """Write a checkpoint whose weights are never pruned, and give its path."""
        return self._save(snapshot, point._replace(kind="manual"))

    # How to save.

    def _save(self, snapshot: Snapshot, point: SavePoint) -> str:
        on_host = HostCopies()
        files = {file: to_plain(value, file, on_host) for file, value in to_files(snapshot).items()}
        if STATE in files:
            gathered = self._comm.all_gather(files[STATE]["ranks"])
            files[STATE]["ranks"] = {rank: own for each in gathered for rank, own in each.items()}
        name = self._comm.on_main(lambda: self._commit(files, point))
        if STATE in files:
            self.latest = name
        return str(Path(self.session.chkpt_dir or "", str(name)))

    def _commit(self, files: Mapping[str, Any], point: SavePoint) -> CheckpointName:
        assert self._disk is not None and self._names is not None
        serial = self._names[-1].serial + 1 if self._names else 1
        name = CheckpointName(
            serial, point.kind, point.step if point.kind == "step" else point.epoch
        )
        about: dict[str, Any] = {"epoch": point.epoch, "step": point.step, "best": point.bests}
        about |= {"time": timestamp(), "identities": self.identities}
        if self.config:
            about["config"] = self.config
        with self._meter.task(f"saving {name}", _size_of(files), "bytes") as advance:
            self._disk.commit(name, files, about, advance)
        self._names.append(name)
        if STATE in files:
            self._names_with_state.append(name)
            try:
                self._prune(point.best_epochs)  # Only now that the new checkpoint is durable.
            except OSError as error:
                logger.warning("cannot prune old checkpoints: %s", error)
        if point.kind in ("epoch", "partial"):
            self._forget_in_memory(lambda epoch: epoch == point.epoch)
        return name

    def _prune(self, best_epochs: Collection[int]) -> None:
        assert self._disk is not None and self._names is not None
        superseded = self._names_with_state[:-_KEPT_WITH_STATE]
        unwanted = {name for name in superseded if name.kind == "step"}
        if self._policy.keep_last is not None:
            unwanted |= _epochs_to_drop(self._names, self._policy.keep_last, best_epochs)
        recent = self._names_with_state[-_KEPT_WITH_STATE:]
        self._names_with_state = [name for name in recent if name not in unwanted]
        for name in set(superseded) - unwanted:
            self._disk.delete_file(name, STATE)
        for name in unwanted:
            self._names.remove(name)
            self._disk.delete(name)

    def _save_in_memory(self, weights: Snapshot, point: SavePoint) -> None:
        if self._comm.is_main:
            self._forget_in_memory(lambda epoch: epoch not in point.best_epochs)
            self._memory.commit(CheckpointName(0, "epoch", point.epoch), to_files(weights), {})

    def _forget_in_memory(self, is_unwanted: Callable[[int], bool]) -> None:
        for name in self._memory.names():
            if is_unwanted(name.number):
                self._memory.delete(name)

    # Reading.

    def read_latest(self) -> Snapshot | None:
        """The newest sound checkpoint, for a resume; None if the session has never saved one."""
        found = self._comm.on_main(self._read_latest)
        if found is None:
            return None
        self.latest, manifest, files = found
        self.identities, saved_config = manifest["identities"], manifest.get("config", {})
        if not self.config:
            self.config = saved_config
        elif changes := differences(saved_config, self.config):
            logger.warning(
                "session %r had another config: %s", self.session.name, "; ".join(changes)
            )
        snapshot = from_files(files)
        if progress := snapshot.get("progress"):
            self._saved_at = progress["step"], progress["phase"] == "between epochs"
        return snapshot

    def _read_latest(self) -> tuple[CheckpointName, dict[str, Any], dict[str, Any]] | None:
        assert self._disk is not None and self._names is not None
        if not self._names:
            logger.info("nothing to resume, so session %r starts afresh", self.session.name)
            return None
        name, files, damaged = lookup.read_latest(self._disk, WEIGHTS, EMA_WEIGHTS, STATE)
        for each in damaged:
            self._disk.set_aside(each)
            self._names.remove(each)
        self._names_with_state = [each for each in self._names_with_state if each not in damaged]
        logger.info("resuming session %r from %s", self.session.name, name)
        return name, read_manifest(self._disk.path(name)), files

    def read_epoch(self, epoch: int, *files: str) -> dict[str, Any]:
        """Those of `files` that were saved for an epoch."""

        def read() -> dict[str, Any]:
            if in_memory := name_of_epoch(self._memory.names(), epoch):
                return self._memory.read(in_memory, *files)
            if self._disk is None:
                kept = [name.number for name in self._memory.names()]
                raise CheckpointError(
                    f"with chkpt_dir=None only the best epochs are kept ({kept}), not epoch {epoch}"
                )
            return self._disk.read(lookup.saved_epoch(self._disk, epoch), *files)

        return self._comm.on_main(read)

    def read_named(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        disk = self._disk
        assert disk is not None
        return self._comm.on_main(lambda: disk.read(name, *files))

    def saved_names(self) -> list[CheckpointName]:
        """The checkpoints on disk, as the main rank sees them."""
        return self._comm.on_main(lambda: self._disk.names() if self._disk else [])

    def path_of(self, epoch: object) -> str | None:
        """The directory of an epoch's checkpoint or of the "latest", if this rank can see one."""
        if self._disk is None:
            return None
        name = None
        if epoch == "latest":
            name = next(iter(newest_first(self._disk)), None)
        elif isinstance(epoch, Integral):
            name = name_of_epoch(self._disk.names(), int(epoch))
        return None if name is None else str(self._disk.path(name))


def _size_of(files: Mapping[str, Any]) -> int:
    """About the bytes that the files will take."""
    tensors = (leaf for leaf in leaves(files) if isinstance(leaf, Tensor))
    return sum(each.nbytes for each in tensors if each.layout is torch.strided)


def _epochs_to_drop(
    names: list[CheckpointName], keep_last: int, best_epochs: Collection[int]
) -> set[CheckpointName]:
    epochs = [name for name in names if name.kind in ("epoch", "partial")]
    # An epoch that was cut short and taken up again counts once.
    numbers = {*sorted({name.number for name in epochs})[-keep_last:], *best_epochs}
    kept = {names[-1], *(name_of_epoch(epochs, number) for number in numbers)}
    return {name for name in epochs if name not in kept}


def _is_multiple(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0
