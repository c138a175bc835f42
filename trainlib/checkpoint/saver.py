"""Writing checkpoints, one at a time, in the foreground or in the background."""

import copy
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from trainlib.checkpoint.background import BackgroundWrite, HostBuffers, WriterThread
from trainlib.checkpoint.files import Serialised
from trainlib.checkpoint.format import STATE, CheckpointName, is_shard_file
from trainlib.checkpoint.frozen import with_omitted
from trainlib.checkpoint.packing import packed, size_of
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.retention import KeptCheckpoints
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.checkpoint.storage import Checksums, Storage
from trainlib.distributed.mailbox import Mailbox
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, logger
from trainlib.meter import Meter
from trainlib.plain import from_plain, is_ordinary

_SMALL_CHECKPOINT = 2**19


class _Save(NamedTuple):
    """One checkpoint, ready to be written. `token` tells the ranks' messages about it apart."""

    name: CheckpointName
    files: dict[str, Any]
    about: Mapping[str, Any]
    point: SavePoint
    size: int
    token: str
    mailbox: Mailbox


def _new_token() -> str:
    return secrets.token_hex(8)


class Saver:
    """Commits a session's checkpoints, and prunes the old ones.

    Every rank calls its methods, except `join` and `close`, which involve no other rank.

    Attributes:
        kept: It is up to date on the main rank, while no save is under way.
        latest: The newest checkpoint with training state that is known to be whole.
        on_failure: Called in the thread when a save fails in the background.
    """

    def __init__(
        self, storage: Storage, settings: CheckpointSettings, strategy: Strategy, meter: Meter
    ) -> None:
        self.kept = KeptCheckpoints(storage)
        self.latest: CheckpointName | None = None
        self.keep_last: int | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._storage, self._settings, self._meter = storage, settings, meter
        self._strategy, self._comm = strategy, strategy.comm
        self._in_shards = settings.sharded and self._comm.world_size > 1
        self._buffers = HostBuffers()
        self._size = 0  # Of the latest checkpoint, in bytes.
        self._outstanding: _Save | None = None
        self._thread: WriterThread | None = None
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
        # To walk a small checkpoint for its size would cost a tenth of its save.
        if not (self._settings.frozen and 0 < self._size <= _SMALL_CHECKPOINT):
            self._size = size_of(files)
        size = self._size

        def plan() -> tuple[CheckpointName, str, bool]:
            self._storage.refuse_if_taken_over()  # Now, since other ranks write shards unchecked.
            return self.kept.next_name(point), _new_token(), may_defer and self._defers(size)

        name, token, defers = self._comm.on_main(plan)
        contents = self._copy_of(files, size) if defers else self._packed(files, None)
        about, point = copy.deepcopy((about, point))
        save = _Save(name, contents, about, point, size, token, self._mailbox())
        if not defers:
            self._commit_now(save)
            return name
        self._outstanding, self._write, self._has_told_of_failure = save, None, False
        if self._comm.is_main or self._in_shards:
            write = self._commit if self._comm.is_main else self._write_own_shards
            self._thread = self._thread or WriterThread()
            self._write = BackgroundWrite(self._thread, partial(write, save), self.on_failure)
        return name

    def _packed(
        self, files: Mapping[str, Any], copy_tensor: Callable[[Tensor], Tensor] | None
    ) -> dict[str, Any]:
        self._buffers.reuse()
        return packed(files, self._strategy, copy_tensor, self._in_shards)

    def _copy_of(self, files: Mapping[str, Any], size: int) -> dict[str, Any]:
        """Contents that training can no longer change."""
        if size > _SMALL_CHECKPOINT or self._in_shards:
            return self._packed(files, self._buffers.copy)
        # Here `torch.save` is nearly all Python, and in the thread it would only slow the steps.
        contents = self._packed(files, None)
        return {file: Serialised(value) for file, value in contents.items()}

    def prepare_for(self, tensors: Iterable[Tensor]) -> None:
        """Make room for the copy of a save that will come. It involves no other rank."""
        strategy = self._strategy
        if self._in_shards:
            own = [strategy.local_part(each) for each in tensors if strategy.is_sharded(each)]
        else:
            own = list(filter(is_ordinary, tensors)) if self._comm.is_main else []
        sizes = [each.nbytes for each in own]
        if self._defers(sum(sizes) * (self._comm.world_size if self._in_shards else 1)):
            self._buffers.reserve(sizes)

    def _mailbox(self) -> Mailbox:
        return self._comm.mailbox(f"saves/{self._storage.directory.name}")

    def _defers(self, size: int) -> bool:
        wanted = self._settings.background
        if wanted != "auto":
            return wanted
        if not self._in_shards:
            return self._buffers.has_room_for(size)
        # Shards are for models that fill their device, and on the CPU that is the host's memory.
        share = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) / self._comm.world_size or 1
        return self._strategy.device.type != "cpu" and self._buffers.has_room_for(int(size * share))

    def _commit_now(self, save: _Save) -> None:
        def commit() -> None:
            with self._meter.task(f"saving {save.name}", save.size, "bytes") as advance:
                self._commit(save, advance)

        if self._in_shards and not self._comm.is_main:
            self._write_own_shards(save, lambda amount: None)
        self._comm.on_main(commit)
        if STATE in save.files:
            self.latest = save.name

    def _commit(self, save: _Save, on_written: Callable[[int], None]) -> None:
        """On the main rank, in either thread."""
        try:
            self._storage.commit(save.name, save.about, partial(self._write_all, save, on_written))
            self.kept.add(save.name, has_state=STATE in save.files)
            if STATE in save.files:
                self.kept.prune(self.keep_last, save.point.best_epochs)
        finally:
            save.mailbox.post(save.token)

    def _write_all(self, save: _Save, on_written: Callable[[int], None]) -> Checksums:
        others = range(1, self._comm.world_size) if self._in_shards else ()
        try:
            sums = self._storage.write(save.name, save.files, on_written)
        finally:  # Even after an error, since the draft is about to be removed.
            check = partial(on_written, 0)
            reports = [save.mailbox.collect(rank, save.token, check) for rank in others]
        for rank, report in zip(others, reports, strict=True):
            if isinstance(report, str):
                raise OSError(f"{report}, in process {rank}")
            sums |= report
        self._size = sum(each["bytes"] for each in sums.values())
        return sums

    def _write_own_shards(self, save: _Save, on_written: Callable[[int], None]) -> None:
        """On any other rank. The main rank raises its error for all."""
        shards = {file: value for file, value in save.files.items() if is_shard_file(file)}
        report: Checksums | str = "the write was interrupted"
        try:
            report = self._storage.write(save.name, shards, on_written)
        except Exception as error:
            report = str(getattr(error, "strerror", None) or error)
        finally:
            save.mailbox.post(save.token, report)

    # The outstanding save.

    def join(self) -> None:
        """Wait until it has ended, in whichever way."""
        if (save := self._outstanding) is None:
            return
        self._join_own_write()
        if not self._comm.is_main:
            with suppress(ConnectionError):
                save.mailbox.collect(0, save.token)

    def _join_own_write(self) -> None:
        save, write = self._outstanding, self._write
        if save is not None and write is not None and not write.is_done:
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
            self._commit_now(
                save._replace(token=self._comm.on_main(_new_token), mailbox=self._mailbox())
            )
        self._outstanding, self._write = None, None
        return save.point if self.latest == save.name else None

    def give_up(self) -> tuple[dict[str, Any], SavePoint] | None:
        """Drop a save that cannot be written. If it is of a best epoch, give its weights."""
        if self._in_shards:  # No rank has them whole, so they wait for the next try.
            return None
        save, self._outstanding, self._write = self._outstanding, None, None
        if save is None or not save.point.is_best:
            return None
        weights = {
            file: value.value() if isinstance(value, Serialised) else value
            for file, value in save.files.items()
            if file != STATE
        }
        return with_omitted(from_plain(weights)), save.point

    def close(self) -> None:
        """Call it before the lock is released."""
        try:
            self._join_own_write()
        finally:
            thread, self._thread = self._thread, None
            if thread is not None:
                thread.close()
            self._buffers.release()
            self._size = 0  # The script may change the model before the next call.
            self.kept.confirm()
        error = self._write and self._write.error
        if isinstance(error, Exception) and not self._has_told_of_failure:
            self._has_told_of_failure = True
            logger.warning("%s", error)  # Another exception has ended the call.
