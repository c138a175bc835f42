"""A session's directory in an object store, where a checkpoint exists once its manifest does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from trainlib.errors import CheckpointError
from trainlib.storage.base import Checksums, Storage
from trainlib.storage.layout import (
    MANIFEST,
    RECORD,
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
        self._lease: Lease | None = None
        self._uploader: Uploader | None = None
        self._has_record = False

    def path(self, name: CheckpointName) -> RemotePath:
        return self.directory / str(name)

    def _listing(self) -> dict[CheckpointName, set[str]]:
        """The files in each directory that has a checkpoint's name, committed or not."""
        found = defaultdict(set)
        for path in self.directory.sizes():
            directory, _, file = path.partition("/")
            if name := CheckpointName.parse(directory):
                found[name].add(file)
        return dict(sorted(found.items()))

    def names(self) -> list[CheckpointName]:
        return self.names_with(MANIFEST)

    def names_with(self, file: str) -> list[CheckpointName]:
        return [name for name, files in self._listing().items() if {MANIFEST, file} <= files]

    def sizes(self, name: CheckpointName) -> dict[str, int]:
        return self.path(name).sizes()

    def create(self) -> bool:
        return not self.directory.sizes()

    def check_writable(self) -> None:
        (self.directory / _PROBE).write_bytes(b"")
        (self.directory / _PROBE).unlink()

    def remove(self) -> None:
        with suppress(RemoteError):
            for path in self.directory.once().sizes():
                (self.directory / path).once().unlink()

    def lock(self) -> None:
        self._lease = lease = Lease(self.directory)
        self._uploader = Uploader(may_write=lease.is_held)
        listing = self._listing()
        # The writer before may be about to upload under the next number.
        highest = max((name.serial for name in listing), default=0) + lease.was_taken_over
        self.first_free_serial = max(self.first_free_serial, highest + 1)
        for name, files in listing.items():
            if files.isdisjoint({MANIFEST, _DAMAGED_MANIFEST}):
                self._delete_files(name, filter(is_own_file, files))

    def unlock(self) -> None:
        lease, uploader, self._lease, self._uploader = self._lease, self._uploader, None, None
        if lease is not None and uploader is not None:
            try:
                uploader.close()
            finally:
                lease.release()

    def is_locked(self) -> bool:
        return is_leased(self.directory)

    def is_taken_over(self) -> bool:
        return self._lease is not None and self._lease.is_lost

    def replace_text(self, file: str, text: str) -> None:
        if self._uploader is None or (file == RECORD and not self._has_record):
            (self.directory / file).write_bytes(text.encode())  # No checkpoint comes before it.
            self._has_record = self._has_record or file == RECORD
        else:
            self._uploader.put(self.directory / file, lambda: text.encode())

    def append_text(self, file: str, text: str) -> bool:
        return False

    def draft(self, name: CheckpointName) -> RemotePath:
        return self.path(name)

    def commit(
        self, name: CheckpointName, about: Mapping[str, Any], write: Callable[[], Checksums]
    ) -> None:
        assert self._lease is not None
        try:
            self._lease.confirm()
            manifest = manifest_text(about, write())
            self._lease.confirm()
            (self.path(name) / MANIFEST).write_bytes(manifest.encode())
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
        if self._lease is not None:
            self._lease.confirm()
        for file in files:
            (self.path(name) / file).unlink()

    def set_aside(self, name: CheckpointName) -> None:
        manifest = self.path(name) / MANIFEST
        (self.path(name) / _DAMAGED_MANIFEST).write_bytes(manifest.read_bytes())
        manifest.unlink()
