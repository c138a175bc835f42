"""A session's directory in an object store, where a checkpoint exists once its manifest does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from trainlib.errors import CheckpointError, SessionError
from trainlib.storage.base import Checksums, Storage
from trainlib.storage.layout import (
    MANIFEST,
    PROBE,
    RECORD,
    WEIGHTS,
    CheckpointName,
    is_own_file,
    is_state_file,
    manifest_text,
)
from trainlib.storage.lease import Lease, is_leased
from trainlib.storage.paths import FILE_ERRORS, RemoteError, RemotePath
from trainlib.storage.uploader import Uploader

_DAMAGED_MANIFEST = "damaged-manifest.json"
_PROBE = ".probe"


class RemoteStorage(Storage):
    """Guarded by a lease. No name is used twice, so a late upload can spoil no checkpoint."""

    directory: RemotePath

    def __init__(self, directory: RemotePath) -> None:
        self.directory = directory
        self._guarded = directory  # Through which it is changed. A lost lease goes on guarding it.
        self._lease: Lease | None = None
        self._uploader: Uploader | None = None
        self._has_record = False

    def guarded_directory(self) -> RemotePath:
        return self._guarded

    def path(self, name: CheckpointName) -> RemotePath:
        return self._guarded / str(name)

    def _listing(self, sizes: Mapping[str, int]) -> dict[CheckpointName, dict[str, int]]:
        """The files in each directory that has a checkpoint's name, committed or not."""
        found: dict[CheckpointName, dict[str, int]] = defaultdict(dict)
        for path, size in sizes.items():
            directory, _, file = path.partition("/")
            if name := CheckpointName.parse(directory):
                found[name][file] = size
        return dict(sorted(found.items()))

    def names(self) -> list[CheckpointName]:
        return list(self.listing())

    def listing(self) -> dict[CheckpointName, dict[str, int]]:
        listing = self._listing(self.directory.sizes())
        return {name: files for name, files in listing.items() if MANIFEST in files}

    def sizes(self, name: CheckpointName) -> dict[str, int]:
        return self.path(name).sizes()

    def create(self) -> bool:
        if self.directory.is_in_repository:
            raise SessionError(
                f"cannot write to {self.directory}: in an hf:// repository each write is a commit, "
                "and the Hub allows too few of those. Train in a directory or a bucket, and upload "
                "the result"
            )
        return not self.directory.sizes()

    def check_writable(self) -> None:
        (self.directory / _PROBE).write_bytes(b"")
        (self.directory / _PROBE).unlink()

    def remove(self) -> None:
        with suppress(RemoteError, SessionError):
            for path in self.directory.once().sizes():
                (self._guarded / path).once().unlink()

    def lock(self) -> None:
        self._lease = lease = Lease(self.directory)
        self._guarded = self.directory.guarded(lease.guard)
        self._uploader = Uploader(may_write=lease.is_held)
        listing = self._listing(paths := self.directory.sizes())
        highest = max((name.serial for name in listing), default=0)
        if lease.abandoned:  # That writer may be about to upload under its next number.
            highest = max(highest + 1, lease.abandoned.get("first_serial", 0))
        self.first_free_serial = max(self.first_free_serial, highest + 1)
        lease.note(first_serial=self.first_free_serial)
        for name, files in listing.items():
            own = [file for file in files if is_own_file(file)]
            if own and files.keys().isdisjoint({MANIFEST, _DAMAGED_MANIFEST}):
                self._delete_files(name, [*own, MANIFEST])  # That may have arrived since.
        for probe in filter(PROBE.fullmatch, paths):
            (self._guarded / probe).unlink()
        with suppress(*FILE_ERRORS):  # It needs a permission of its own.
            self._guarded.once().abort_uploads(lambda path: bool(self._listing({path: 0})))

    def unlock(self) -> None:
        lease, uploader, self._lease, self._uploader = self._lease, self._uploader, None, None
        if lease is not None and uploader is not None:
            try:
                uploader.close()
            finally:
                lease.release()
                if not lease.is_lost:
                    self._guarded = self.directory

    def is_locked(self) -> bool:
        return is_leased(self.directory)

    def is_taken_over(self) -> bool:
        return self._lease is not None and self._lease.is_lost

    def _confirm(self) -> None:
        if self._lease is not None:
            self._lease.confirm()

    def replace_text(self, file: str, text: str) -> None:
        if self._uploader is None or (file == RECORD and not self._has_record):
            self._confirm()
            (self._guarded / file).write_bytes(text.encode())  # No checkpoint comes before it.
            self._has_record = self._has_record or file == RECORD
        else:
            self._uploader.put(self._guarded / file, lambda: text.encode())

    def append_text(self, file: str, text: str) -> bool:
        return False

    def draft(self, name: CheckpointName) -> RemotePath:
        return self.path(name)

    def commit(
        self, name: CheckpointName, about: Mapping[str, Any], write: Callable[[], Checksums]
    ) -> None:
        try:
            self._confirm()
            manifest = manifest_text(about, write())
            self._confirm()
            try:
                (self.path(name) / MANIFEST).write_bytes(manifest.encode())
                self._confirm()
            except SessionError:
                # No store can make one file's write depend on another. A manifest that has come
                # after the new writer cleared its files away is no checkpoint, and is taken back.
                if not (self.directory / str(name) / WEIGHTS).exists():
                    (self.directory / str(name) / MANIFEST).unlink()
                raise
        except FILE_ERRORS as error:
            raise CheckpointError(
                f"cannot write {self.path(name)}: {error}. Earlier checkpoints are untouched; "
                "once that is mended, call save_model or train again"
            ) from error

    def delete_state(self, name: CheckpointName) -> None:
        self._delete_files(name, sorted(filter(is_state_file, self.sizes(name)), reverse=True))

    def delete(self, name: CheckpointName) -> None:
        self._delete_files(name, [MANIFEST])  # First, so that no reader sees half a checkpoint.
        self._delete_files(name, filter(is_own_file, self.sizes(name)))

    def _delete_files(self, name: CheckpointName, files: Iterable[str]) -> None:
        self._confirm()
        for file in files:
            (self.path(name) / file).unlink()

    def set_aside(self, name: CheckpointName) -> None:
        self._confirm()
        manifest = self.path(name) / MANIFEST
        (self.path(name) / _DAMAGED_MANIFEST).write_bytes(manifest.read_bytes())
        manifest.unlink()
