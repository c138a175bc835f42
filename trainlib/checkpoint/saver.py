"""Writing checkpoints, one at a time, in the foreground or in the background."""

import copy
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from trainlib.checkpoint.background import BackgroundWrite, HostBuffers
from trainlib.checkpoint.format import STATE, CheckpointName
from trainlib.checkpoint.packing import packed, size_of
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.retention import KeptCheckpoints
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.checkpoint.storage import LocalStorage
from trainlib.distributed.mailbox import Mailbox
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, logger
from trainlib.meter import Meter
from trainlib.plain import from_plain


class _Save(NamedTuple):
    """One checkpoint, ready to be written. `token` tells the ranks' messages about it apart."""

    name: CheckpointName
    files: dict[str, Any]
    about: Mapping[str, Any]
    point: SavePoint
    size: int
    token: str
    mailbox: Mailbox


class Saver:
    """Commits a session's checkpoints, and prunes the old ones.

    Every rank calls its methods, except `join` and `close`, which involve no other rank.

    Attributes:
        kept: It is up to date on the main rank, while no save is under way.
        latest: The newest checkpoint with training state that is known to be whole.
        on_failure: Called in the thread when a save fails in the background.
    """

    def __init__(
        self, storage: LocalStorage, settings: CheckpointSettings, strategy: Strategy, meter: Meter
    ) -> None:
        self.kept = KeptCheckpoints(storage)
        self.latest: CheckpointName | None = None
        self.keep_last: int | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._storage, self._settings, self._meter = storage, settings, meter
        self._strategy, self._comm = strategy, strategy.comm
        self._buffers = HostBuffers()
        self._outstanding: _Save | None = None
        self._write: BackgroundWrite | None = None
        self._has_told_of_failure = False

    @property
    def is_outstanding(self) -> bool:
        """Whether a save has gone to the background, and the ranks have yet to see it succeed."""
        return self._outstanding is not None

    def save(
        self, files: Mapping[str, Any], about: Mapping[str, Any], point: SavePoint, may_defer: bool
    ) -> CheckpointName:
        assert self._outstanding is None
        size = size_of(files)
        name, token, defers = self._comm.on_main(
            lambda: (
                self.kept.next_name(point),
                secrets.token_hex(8),
                may_defer and self._defers(size),
            )
        )
        self._buffers.reuse()
        contents = packed(files, self._strategy, self._buffers.copy if defers else None)
        about, point = copy.deepcopy((about, point))
        mailbox = self._comm.mailbox(f"saves/{self._storage.directory.name}")
        save = _Save(name, contents, about, point, size, token, mailbox)
        if not defers:
            self._commit_now(save)
            return name
        self._outstanding, self._write, self._has_told_of_failure = save, None, False
        if self._comm.is_main:
            self._write = BackgroundWrite(partial(self._commit, save), self.on_failure)
        return name

    def _defers(self, size: int) -> bool:
        wanted = self._settings.background
        return self._buffers.has_room_for(size) if wanted == "auto" else wanted

    def _commit_now(self, save: _Save) -> None:
        def commit() -> None:
            with self._meter.task(f"saving {save.name}", save.size, "bytes") as advance:
                self._commit(save, advance)

        self._comm.on_main(commit)
        if STATE in save.files:
            self.latest = save.name

    def _commit(self, save: _Save, on_written: Callable[[int], None]) -> None:
        """On the main rank, in either thread."""
        try:
            self._storage.commit(save.name, save.files, save.about, on_written)
            self.kept.add(save.name, has_state=STATE in save.files)
            if STATE in save.files:
                self.kept.prune(self.keep_last, save.point.best_epochs)
        finally:
            save.mailbox.post(save.token)

    # The outstanding save.

    def join(self) -> None:
        """Wait until it has ended, in whichever way."""
        save, write = self._outstanding, self._write
        if save is None:
            return
        if write is None:
            with suppress(ConnectionError):
                save.mailbox.collect(0, save.token)
        elif not write.is_done:
            with self._meter.task(f"saving {save.name}", save.size, "bytes") as advance:
                write.join(advance)

    def wait(self) -> None:
        """Wait until it is durable, or raise its error on every rank."""
        if self._outstanding is not None:
            self._comm.on_main(self._raise_if_failed)
            self.latest, self._outstanding, self._write = self._outstanding.name, None, None

    def _raise_if_failed(self) -> None:
        self.join()
        assert self._write is not None and self._outstanding is not None
        if (error := self._write.error) is not None:
            self._has_told_of_failure = True
            if isinstance(error, Exception):
                raise error
            raise CheckpointError(f"the save of {self._outstanding.name} was interrupted")

    def finish_or_repeat(self) -> SavePoint | None:
        """Settle a save that an earlier call has left, and give its point if it is now on disk.

        Training had moved on by the time it failed, so a best epoch is written again from the copy.
        """
        if (save := self._outstanding) is None:
            return None
        if self._comm.on_main(lambda: save.name in self.kept.names):
            self.latest = save.name
        elif save.point.is_best:
            self._commit_now(save._replace(token=f"{save.token}+"))
        self._outstanding, self._write = None, None
        return save.point if self.latest == save.name else None

    def give_up(self) -> tuple[dict[str, Any], SavePoint] | None:
        """Drop a save that cannot be written. If it is of a best epoch, give its weights."""
        save, self._outstanding, self._write = self._outstanding, None, None
        if save is None or not save.point.is_best:
            return None
        weights = {file: value for file, value in save.files.items() if file != STATE}
        return from_plain(weights), save.point

    def close(self) -> None:
        """Call it before the lock is released."""
        if not self._comm.is_main:
            return
        try:
            self.join()
        finally:
            self._buffers.release()
            with suppress(OSError):  # A save may have been interrupted just after its commit.
                self.kept.names = self._storage.names()
        error = self._write and self._write.error
        if isinstance(error, Exception) and not self._has_told_of_failure:
            self._has_told_of_failure = True
            logger.warning("%s", error)  # Another exception has ended the call.
