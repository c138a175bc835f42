"""Bring each rank's part of a checkpoint to the session's writer, now or in the background."""

import copy
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from trainlib.checkpoint.files import Serialised, write_file
from trainlib.checkpoint.loading import with_omitted
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.settings import CheckpointSettings
from trainlib.checkpoint.writer import SessionWriter
from trainlib.distributed.background_save import BackgroundWrite, HostBuffers
from trainlib.distributed.comm import Communicator
from trainlib.distributed.packing import packed, size_of
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.reporting.task_progress import TaskProgress
from trainlib.storage.base import Checksums, Storage
from trainlib.storage.layout import STATE, CheckpointName, is_shard_file
from trainlib.utils.background import BackgroundQueue
from trainlib.utils.plain import from_plain, is_ordinary
from trainlib.utils.tree import to_cpu

SECONDS_TO_APPEAR = 30.0  # A network file system may show a new file late.
_SMALL_CHECKPOINT = 2**19


class _Save(NamedTuple):
    """One checkpoint, ready to be written."""

    name: CheckpointName
    files: dict[str, Any]
    about: Mapping[str, Any]
    point: SavePoint
    size: int


class Saver:
    """Saves a session's checkpoints, one at a time.

    Every rank calls its methods, except `join` and `close`, which any one rank may call.

    Attributes:
        latest: The newest checkpoint with training state that is known to be whole.
        on_failure: Called in the thread when a save fails in the background.
    """

    def __init__(
        self,
        writer: SessionWriter,
        storage: Storage,
        settings: CheckpointSettings,
        strategy: Strategy,
        meter: TaskProgress,
    ) -> None:
        """Only the main rank uses `writer`. The others write their shards to `storage`."""
        self.latest: CheckpointName | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._writer, self._storage = writer, storage
        self._settings, self._meter = settings, meter
        self._strategy, self._comm = strategy, strategy.comm
        self._in_shards = settings.sharded and self._comm.world_size > 1
        self._is_known_to_be_shared = False
        self._buffers = HostBuffers()
        self._size = 0  # Of the latest checkpoint, in bytes.
        self._outstanding: _Save | None = None
        self._held: tuple[dict[str, Any], Mapping[str, Any], SavePoint] | None = None
        self._thread: BackgroundQueue | None = None  # Starting one takes a fifth of a small save.
        self._write: BackgroundWrite | None = None
        self._has_told_of_failure = False

    @property
    def is_outstanding(self) -> bool:
        """Whether a save has gone to the background, and the ranks have yet to see it succeed."""
        return self._outstanding is not None

    @property
    def is_holding(self) -> bool:
        """Whether `hold` has copied a checkpoint that is not yet written."""
        return self._held is not None

    def check_storage_is_shared(self) -> None:
        """Raise if the ranks write shards, and some do not see what the main rank writes."""
        if not self._in_shards or self._is_known_to_be_shared:
            return
        comm, directory = self._comm, self._storage.directory
        probe = directory / comm.on_main(lambda: f".probe-{secrets.token_hex(4)}")
        comm.on_main(lambda: probe.write_bytes(b""))
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        with comm.long_task():
            while not (is_seen := probe.is_file()) and time.monotonic() < deadline:
                time.sleep(0.05)
        seen = comm.all_gather(is_seen)
        comm.on_main(probe.unlink)
        if not all(seen):
            raise SessionError(
                f"sharded=True needs storage that all processes share, but process "
                f"{seen.index(False)} does not see what process 0 has written in {directory}"
            )
        self._is_known_to_be_shared = True

    def save(
        self, files: Mapping[str, Any], about: Mapping[str, Any], point: SavePoint, may_defer: bool
    ) -> CheckpointName:
        assert self._outstanding is None
        # To walk a small checkpoint for its size would cost a tenth of its save.
        if not (self._settings.frozen and 0 < self._size <= _SMALL_CHECKPOINT):
            self._size = size_of(files)
        size = self._size

        def plan() -> tuple[CheckpointName, bool]:
            return self._writer.next_name(point), may_defer and self._defers(size)

        name, defers = self._comm.on_main(plan)
        contents = self._copy_of(files, size) if defers else self._packed(files, None)
        about, point = copy.deepcopy((about, point))
        save = _Save(name, contents, about, point, size)
        if not defers:
            self._commit_now(save)
            return name
        self._outstanding, self._write, self._has_told_of_failure = save, None, False

        def write(on_written: Callable[[int], None]) -> None:
            self._commit(save, self._comm.in_background(partial(on_written, 0)), on_written)

        self._thread = self._thread or BackgroundQueue("trainlib checkpoint")
        self._write = BackgroundWrite(self._thread, write, self.on_failure)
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
        with self._meter.task(f"saving {save.name}", save.size, "bytes") as advance:
            self._commit(save, self._comm, advance)
        if STATE in save.files:
            self.latest = save.name

    def _commit(self, save: _Save, comm: Communicator, on_written: Callable[[int], None]) -> None:
        """Write and commit a checkpoint. Every rank calls it, in either thread."""
        reports = self._write_shards(save, comm, on_written) if self._in_shards else None

        def write() -> Checksums:
            sums = _joined(reports) if reports else self._write_files(save, save.files, on_written)
            self._size = sum(each["bytes"] for each in sums.values())
            return sums

        def commit() -> None:
            self._writer.commit(save.name, save.about, write)
            if STATE in save.files:
                self._writer.prune(save.point.best_epochs)

        comm.on_main(commit)

    def _write_shards(
        self, save: _Save, comm: Communicator, on_written: Callable[[int], None]
    ) -> list[Checksums | str]:
        """Write this rank's files. The main rank gets each rank's checksums, or its error."""
        files = [file for file in save.files if comm.is_main or is_shard_file(file)]
        report: Checksums | str
        with comm.long_task():
            try:
                report = self._write_files(save, files, on_written)
            except Exception as error:
                report = str(getattr(error, "strerror", None) or error)
        return comm.gather(report)

    def _write_files(
        self, save: _Save, files: Iterable[str], on_written: Callable[[int], None]
    ) -> Checksums:
        draft = self._storage.draft(save.name)
        return {file: write_file(draft / file, save.files[file], on_written) for file in files}

    # The outstanding save.

    def join(self) -> None:
        """Block until the background save has succeeded or failed."""
        save, write = self._outstanding, self._write
        if save is not None and write is not None and not write.is_done:
            with self._meter.task(f"saving {save.name}", save.size, "bytes") as advance:
                write.join(advance)

    def wait(self) -> None:
        """Wait until it is durable, or raise its error on every rank."""
        if self._outstanding is not None:
            self.join()
            self._comm.on_main(self._raise_if_failed)
            self.latest, self._outstanding, self._write = self._outstanding.name, None, None

    def _raise_if_failed(self) -> None:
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
        if self._comm.on_main(lambda: save.name in self._writer.names):
            self.latest = save.name
        elif save.point.is_best:
            self._commit_now(save)
        self._outstanding, self._write = None, None
        return save.point if self.latest == save.name else None

    def failed_best(self) -> tuple[dict[str, Any], SavePoint] | None:
        """Return the weights of a best epoch whose save has failed, and waits to be repeated."""
        save = self._outstanding
        if save is None or not save.point.is_best or self._in_shards:  # No rank has those whole.
            return None
        if self._comm.on_main(lambda: save.name in self._writer.names):
            return None
        weights = {
            file: value.value() if isinstance(value, Serialised) else value
            for file, value in save.files.items()
            if file != STATE
        }
        return with_omitted(from_plain(weights)), save.point

    def hold(self, files: Mapping[str, Any], about: Mapping[str, Any], point: SavePoint) -> None:
        """Copy a checkpoint now, for `save_held` to write once the session is open."""
        contents = packed(files, self._strategy, to_cpu, self._in_shards)
        self._held = contents, *copy.deepcopy((about, point))

    def save_held(self) -> None:
        if self._held is not None:
            contents, about, point = self._held
            name = self._comm.on_main(lambda: self._writer.next_name(point))
            self._commit_now(_Save(name, contents, about, point, size_of(contents)))
            self._held = None

    def close(self) -> None:
        """Call it before the lock is released."""
        try:
            self.join()
        finally:
            thread, self._thread = self._thread, None
            if thread is not None:
                thread.finish()
                thread.join()
            self._buffers.release()
            self._size = 0  # The script may change the model before the next call.
        error = self._write and self._write.error
        if isinstance(error, Exception) and not self._has_told_of_failure:
            self._has_told_of_failure = True
            logger.warning("%s", error)  # Another exception has ended the call.


def _joined(reports: list[Checksums | str]) -> Checksums:
    sums: Checksums = {}
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise OSError(f"{report}, in process {rank}")
        sums |= report
    return sums
