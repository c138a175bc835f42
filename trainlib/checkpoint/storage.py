"""Where checkpoints are kept: in a directory, or in memory. Nothing here knows what they mean."""

import os
import secrets
import shutil
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trainlib.checkpoint.format import (
    EMA_WEIGHTS,
    LARGEST_MANIFEST,
    MANIFEST,
    STATE,
    WEIGHTS,
    CheckpointName,
    DamagedError,
    manifest_text,
    parse_manifest,
)
from trainlib.checkpoint.lock import Lock
from trainlib.errors import CheckpointError, listed
from trainlib.plain import from_plain
from trainlib.tree import to_cpu

_DRAFT, _PRUNING = ".draft-", ".pruning-"
_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)


class Storage(ABC):
    """Holds named checkpoints. Each is a few files, and each file is one object of plain data."""

    @abstractmethod
    def names(self) -> list[CheckpointName]:
        """Oldest first."""

    @abstractmethod
    def commit(
        self,
        name: CheckpointName,
        files: Mapping[str, Any],
        about: Mapping[str, Any],
        on_written: Callable[[int], None] = lambda size: None,
    ) -> None:
        """Afterwards the checkpoint exists whole, or not at all. `about` goes in its manifest."""

    @abstractmethod
    def read(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        """Those of `files` that the checkpoint was written with."""

    @abstractmethod
    def delete(self, name: CheckpointName) -> None: ...


class MemoryStorage(Storage):
    """Keeps copies on the CPU, for weights that cannot go to disk."""

    def __init__(self) -> None:
        self._checkpoints: dict[CheckpointName, dict[str, Any]] = {}

    def names(self) -> list[CheckpointName]:
        return sorted(self._checkpoints)

    def commit(
        self,
        name: CheckpointName,
        files: Mapping[str, Any],
        about: Mapping[str, Any],
        on_written: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._checkpoints[name] = to_cpu(files)

    def read(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        return {file: value for file, value in self._checkpoints[name].items() if file in files}

    def delete(self, name: CheckpointName) -> None:
        del self._checkpoints[name]


class LocalStorage(Storage):
    """A session's directory, with a subdirectory for each checkpoint. Reading needs no lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock: Lock | None = None

    def path(self, name: CheckpointName) -> Path:
        return self.directory / str(name)

    def lock(self) -> None:
        """Become the one writer, and clear away what a killed one has left."""
        self._lock = Lock(self.directory)
        for path in list(self.directory.iterdir()):
            prefix, _, rest = path.name.partition("-")
            if f"{prefix}-" == _DRAFT and CheckpointName.parse(rest):
                shutil.rmtree(path)
            elif f"{prefix}-" == _PRUNING and CheckpointName.parse(rest):
                _remove_checkpoint(path)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def names(self) -> list[CheckpointName]:
        paths = self.directory.iterdir() if self.directory.is_dir() else ()
        names = (CheckpointName.parse(path.name) for path in paths if path.is_dir())
        return sorted(name for name in names if name)

    def commit(
        self,
        name: CheckpointName,
        files: Mapping[str, Any],
        about: Mapping[str, Any],
        on_written: Callable[[int], None] = lambda size: None,
    ) -> None:
        if self._lock is not None:
            self._lock.renew()
        path, draft = self.path(name), self.directory / f"{_DRAFT}{name}"
        keeps_draft = False
        try:
            if draft.exists():  # An earlier save has kept it.
                shutil.rmtree(draft)
            draft.mkdir()
            sums = {
                file: _save_file(draft / file, value, on_written) for file, value in files.items()
            }
            write_durably(draft / MANIFEST, manifest_text(about, sums))
            sync_directory(draft)
            try:
                patiently(partial(draft.rename, path))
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
            if not keeps_draft:
                shutil.rmtree(draft, ignore_errors=True)

    def read(self, name: CheckpointName, *files: str) -> dict[str, Any]:
        return read_checkpoint(self.path(name), *files)

    def has_file(self, name: CheckpointName, file: str) -> bool:
        return (self.path(name) / file).exists()

    def delete_file(self, name: CheckpointName, file: str) -> None:
        if not self.path(name).is_symlink():  # What a link points to is another session's.
            (self.path(name) / file).unlink(missing_ok=True)

    def delete(self, name: CheckpointName) -> None:
        if (path := self.path(name)).exists():
            # Renamed first, so that a kill never leaves half a checkpoint in sight.
            hidden = self.directory / f"{_PRUNING}{name}"
            patiently(partial(path.rename, hidden))
            _remove_checkpoint(hidden)

    def set_aside(self, name: CheckpointName) -> None:
        """Take a damaged checkpoint out of the session without destroying it."""
        try:
            self.path(name).rename(self.directory / f"damaged-{name}-{secrets.token_hex(2)}")
        except OSError as error:
            raise CheckpointError(
                f"cannot set the damaged {self.path(name)} aside: {error.strerror}; move it away"
            ) from error


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / MANIFEST
    try:
        if not file.is_file() or file.stat().st_size > LARGEST_MANIFEST:
            raise ValueError("it is missing, or larger than 1 MiB")
        return parse_manifest(file.read_bytes(), checkpoint)
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not a sound manifest: {error}") from error


def read_checkpoint(checkpoint: Path, *files: str) -> dict[str, Any]:
    """Those of `files` that the manifest lists. All are verified before any is loaded."""
    entries = read_manifest(checkpoint)["files"]
    present = [file for file in files if file in entries]
    for file in present:
        verify_file(checkpoint / file, entries[file])
    return {file: load_file(checkpoint / file) for file in present}


def verify_file(file: Path, expected: Mapping[str, int]) -> None:
    """Check it against its entry in the manifest. `torch.load` does not check the zip's sums."""
    try:
        if not file.is_file() or file.resolve().parent != file.parent.resolve():
            raise DamagedError(f"{file} is missing, or is a link out of its directory")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise DamagedError(f"{file} has {size} bytes, not {expected['bytes']}")
        found = 0
        with file.open("rb") as opened:
            while piece := opened.read(2**20):
                found = zlib.crc32(piece, found)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from error
    if found != expected["crc32"]:
        raise DamagedError(f"{file} is damaged: its checksum is {found}, not {expected['crc32']}")


def load_file(file: Path) -> Any:
    try:
        return from_plain(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:
        reason, advice = type(error).__name__, "save a state dict, not a pickled object"
        with suppress(Exception):
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                reason = f"it needs {listed(sorted(objects), 4)}"
                advice += ", or allow what you trust with torch.serialization.add_safe_globals"
        raise CheckpointError(
            f"cannot load {file} as plain tensors and data ({reason}); {advice}"
        ) from error


def patiently(rename: Callable[[], object]) -> None:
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


class _ChecksummingFile:
    """Takes a file's checksum as torch writes it, so that nothing is held twice or read back."""

    def __init__(self, file: BinaryIO, on_written: Callable[[int], None]) -> None:
        self._file = file
        self._on_written = on_written
        self.size = 0
        self.crc32 = 0
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            # In pieces, so that the bytes are still in the processor's cache when written.
            for start in range(0, len(view), 2**18):
                piece = view[start : start + 2**18]
                self.crc32 = zlib.crc32(piece, self.crc32)
                self._file.write(piece)
                self._on_written(len(piece))
        except BaseException as error:
            self.error = self.error or error
            raise
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        self._file.flush()


def _save_file(path: Path, value: Any, on_written: Callable[[int], None]) -> dict[str, int]:
    """Gives the file's entry in the manifest."""
    with path.open("xb") as file:
        summed: Any = _ChecksummingFile(file, on_written)
        try:
            torch.save(value, summed)
        except RuntimeError as error:
            # torch hides a write error, or a second Ctrl-C, behind an error from closing the zip.
            hidden = summed.error or error.__context__
            if not isinstance(hidden, OSError | KeyboardInterrupt | SystemExit):
                raise
            raise hidden from None
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": summed.size, "crc32": summed.crc32}


def _remove_checkpoint(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
        return
    for file in (MANIFEST, WEIGHTS, EMA_WEIGHTS, STATE):
        (path / file).unlink(missing_ok=True)
    try:
        path.rmdir()
    except OSError:  # The user keeps something of their own there.
        with suppress(OSError):
            path.rename(path.with_name("pruned-" + path.name.removeprefix(_PRUNING)))
