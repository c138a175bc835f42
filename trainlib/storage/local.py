"""A session's directory on a file system, where a checkpoint is committed by a rename."""

import errno
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainlib.errors import CheckpointError, SessionError
from trainlib.storage.base import Checksums, Storage
from trainlib.storage.layout import (
    CALLS,
    HISTORY,
    MANIFEST,
    PROBE,
    RECORD,
    CheckpointName,
    is_own_file,
    is_state_file,
    manifest_text,
)
from trainlib.storage.lock import Lock, is_locked, taken_over
from trainlib.storage.paths import reading

_DRAFT, _PRUNING = ".draft-", ".pruning-"
_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
# gcsfuse says that too many files are open.
_NO_RENAMES = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EMFILE)


class LocalStorage(Storage):
    """Guarded by a lock that the system drops when its process dies."""

    directory: Path

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock: Lock | None = None

    def path(self, name: CheckpointName) -> Path:
        return self.directory / str(name)

    def names(self) -> list[CheckpointName]:
        with suppress(FileNotFoundError), reading(self.directory):
            entries = list(os.scandir(self.directory))  # At one moment, though a writer prunes.
            named = ((CheckpointName.parse(entry.name), entry) for entry in entries)
            return sorted(name for name, entry in named if name and entry.is_dir())
        return []

    def listing(self) -> dict[CheckpointName, dict[str, int]]:
        found = {}
        for name in self.names():
            with suppress(FileNotFoundError):  # It is being pruned.
                found[name] = self.sizes(name)
        return found

    def sizes(self, name: CheckpointName) -> dict[str, int]:
        with reading(path := self.path(name)):
            return {file.name: file.stat().st_size for file in path.iterdir()}

    def create(self) -> bool:
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.directory.mkdir()
        except FileExistsError:
            return False
        sync_directory(self.directory.parent)
        return True

    def check_writable(self) -> None:
        tempfile.TemporaryFile(prefix=".probe-", dir=self.directory).close()

    def check_commits(self) -> None:
        probe, renamed = (self.directory / f".probe-{secrets.token_hex(4)}" for _ in range(2))
        try:
            probe.mkdir()
            (probe / MANIFEST).touch()  # Some mounts rename empty directories only.
            probe.rename(renamed)
        except OSError as error:  # Any other trouble may pass, and a save will tell of it.
            if error.errno in _NO_RENAMES:
                raise SessionError(
                    f"cannot keep checkpoints in {self.directory}: its file system cannot rename a "
                    f"directory ({error.strerror}). If it is a mounted bucket, as with gcsfuse or "
                    "Mountpoint, give the bucket's gs:// or s3:// URL as chkpt_dir"
                ) from error
        finally:
            for path in (probe, renamed):
                shutil.rmtree(path, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def lock(self) -> None:
        self._lock = Lock(self.directory, waits=True)
        for path in list(self.directory.iterdir()):
            prefix, _, rest = path.name.partition("-")
            if f"{prefix}-" == _DRAFT and CheckpointName.parse(rest):
                shutil.rmtree(path)
            elif f"{prefix}-" == _PRUNING and CheckpointName.parse(rest):
                _remove_checkpoint(path)
            elif PROBE.fullmatch(path.name) and path.is_dir():
                shutil.rmtree(path)
            elif PROBE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        for file in (RECORD, HISTORY, CALLS):
            self._text_draft(file).unlink(missing_ok=True)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def is_locked(self) -> bool:
        return is_locked(self.directory)

    def is_taken_over(self) -> bool:
        with suppress(OSError):
            return self._lock is not None and self._lock.is_replaced()
        return False

    def _confirm(self) -> None:
        """Call it before each change, since the directory may be another writer's by now."""
        if self._lock is not None and self._lock.is_replaced():
            raise taken_over(self.directory)

    def replace_text(self, file: str, text: str) -> None:
        self._confirm()
        draft = self._text_draft(file)
        try:
            write_durably(draft, text)
            retry_rename(partial(os.replace, draft, self.directory / file))
        except OSError:
            with suppress(OSError):
                draft.unlink()  # It may have taken the last of the room.
            raise

    def _text_draft(self, file: str) -> Path:
        return self.directory / f".{file}.new"

    def append_text(self, file: str, text: str) -> bool:
        if not os.path.exists(path := self.directory / file):
            return False
        self._confirm()
        with path.open("a", encoding="utf-8", newline="\n") as opened:
            opened.write(text)
        return True

    def draft(self, name: CheckpointName) -> Path:
        draft = self.directory / f"{_DRAFT}{name}"
        draft.mkdir(exist_ok=True)  # Another rank may have made it, or an earlier save kept it.
        return draft

    def commit(
        self, name: CheckpointName, about: Mapping[str, Any], write: Callable[[], Checksums]
    ) -> None:
        if self._lock is not None:
            self._lock.renew()
        path, draft = self.path(name), self.directory / f"{_DRAFT}{name}"
        keeps_draft = False
        try:
            self._confirm()
            manifest = manifest_text(about, write())
            self._confirm()
            write_durably(draft / MANIFEST, manifest)
            sync_directory(draft)
            try:
                retry_rename(partial(draft.rename, path))
            except PermissionError as error:
                keeps_draft = True
                raise CheckpointError(
                    f"cannot rename {draft} to {path.name}: {error.strerror}. It is a whole "
                    "checkpoint, so rename it yourself before the session goes on, or save again"
                ) from error
            sync_directory(self.directory)
        except OSError as error:
            raise CheckpointError(
                f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are "
                "untouched; once there is room and permission, call save_model or train again"
            ) from error
        finally:
            if not keeps_draft and os.path.exists(draft) and not self.is_taken_over():
                shutil.rmtree(draft, ignore_errors=True)

    def delete_state(self, name: CheckpointName) -> None:
        self._confirm()
        path = self.path(name)
        if path.is_dir() and not path.is_symlink():  # What a link points to is another session's.
            for file in sorted(filter(is_state_file, os.listdir(path)), reverse=True):
                (path / file).unlink(missing_ok=True)  # state.pt first, and then its shards.

    def delete(self, name: CheckpointName) -> None:
        self._confirm()
        if (path := self.path(name)).exists():
            # Renamed first, so that a kill never leaves half a checkpoint in sight.
            hidden = self.directory / f"{_PRUNING}{name}"
            retry_rename(partial(path.rename, hidden))
            _remove_checkpoint(hidden)

    def set_aside(self, name: CheckpointName) -> None:
        try:
            self._confirm()
            self.path(name).rename(self.directory / f"damaged-{name}-{secrets.token_hex(2)}")
        except OSError as error:
            raise CheckpointError(
                f"cannot set the damaged {self.path(name)} aside: {error.strerror}; move it away"
            ) from error


def retry_rename(rename: Callable[[], object]) -> None:
    """On Windows a rename is refused for as long as a virus scanner has a new file open."""
    for pause in _RENAME_PAUSES:
        try:
            rename()
            return
        except PermissionError:
            time.sleep(pause)
    rename()


def write_durably(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_checkpoint(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
        return
    for file in filter(is_own_file, os.listdir(path)):
        (path / file).unlink(missing_ok=True)
    try:
        path.rmdir()
    except OSError:  # The user keeps something of their own there.
        with suppress(OSError):
            path.rename(path.with_name("pruned-" + path.name.removeprefix(_PRUNING)))
