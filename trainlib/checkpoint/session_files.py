"""Writing a session's directories, its session.json and its history.jsonl."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainlib.checkpoint.format import FORMAT
from trainlib.checkpoint.sessions import HISTORY, RECORD, Session, timestamp, to_json
from trainlib.checkpoint.storage import LocalStorage, patiently, sync_directory, write_durably
from trainlib.errors import SessionError, logger


class SessionFiles:
    """A session's directories and its two JSON files, as their one writer sees them.

    The lock and the JSON files are in the checkpoints' directory, or else in TensorBoard's.
    """

    def __init__(self, session: Session, storage: LocalStorage | None, may_exist: bool) -> None:
        given = dict.fromkeys((session.chkpt_dir, session.tblog_dir))
        self._directories = [Path(directory) for directory in given if directory]
        self._home = storage or next(map(LocalStorage, self._directories), None)
        self._log_only = [
            path for path in self._directories if storage is None or path != storage.directory
        ]
        self._may_exist = may_exist
        self._created: list[Path] = []
        self._record: dict[str, Any] = {}
        self._lines: list[str] = []  # Of the history, to write it again if it is lost.
        self._is_history_whole = False
        self._has_warned = False

    def open(self) -> None:
        """Create the directories and take the lock, or raise and leave nothing behind."""
        self._created, self._has_warned = [], False
        try:
            for directory in self._directories:
                self._open_directory(directory)
        except BaseException:
            self.discard()
            raise
        self._may_exist = True

    def _open_directory(self, directory: Path) -> None:
        try:
            self._create(directory)
            if directory == self._directories[0]:
                self._lock()
        except OSError as error:
            # A log that cannot be written stops only a new session whose path is wrong.
            is_new = not self._may_exist or self._directories[0] in self._created
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if directory not in self._log_only or (is_new and not is_full):
                raise SessionError(
                    f"cannot write to {directory}: {error.strerror}; "
                    "choose another chkpt_dir or tblog_dir, or None to do without"
                ) from error

    def _create(self, directory: Path) -> None:
        directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            directory.mkdir()
            self._created.append(directory)
            sync_directory(directory.parent)
        except FileExistsError:
            if not self._may_exist:
                raise SessionError(
                    f"the session {directory} exists, as it does when a cell or a script has run "
                    "before. To go on from where it stopped, pass resume_latest=True. To train "
                    "afresh beside it, give another session_name, or none for a new name each "
                    f"time. To replace it, first delete {' and '.join(map(str, self._directories))}"
                ) from None
        tempfile.TemporaryFile(dir=directory).close()  # Fails now, not at the first save.

    def _lock(self) -> None:
        assert self._home is not None
        try:
            self._home.lock()
        except SessionError:
            self._created.clear()  # Whoever made it, it is the other trainer's now.
            raise
        for file in (RECORD, HISTORY):
            _draft_of(self._home.directory / file).unlink(missing_ok=True)

    def close(self) -> None:
        if self._home is not None:
            self._home.unlock()

    def discard(self) -> None:
        """Close, and remove the directories that `open` created, unless a checkpoint is there."""
        self.close()
        if self._created and self._home is not None and not self._home.names():
            for directory in self._created:
                shutil.rmtree(directory, ignore_errors=True)

    def update_record(self, **facts: Any) -> None:
        self._record.update(facts, format=FORMAT, time=timestamp())
        self._write(RECORD, to_json(self._record, indent=1), append=False)

    def write_history(self, rows: Iterable[Mapping[str, float]], append: bool) -> None:
        if self._home is None:
            return
        lines = [to_json(row) for row in rows]
        if not append:
            self._lines.clear()
        self._lines += lines
        append = (
            append and self._is_history_whole and os.path.exists(self._home.directory / HISTORY)
        )
        self._is_history_whole = self._write(
            HISTORY, "".join(lines if append else self._lines), append
        )

    def _write(self, file: str, text: str, append: bool) -> bool:
        """These files repeat what checkpoints hold, so failing to write one ends nothing."""
        if self._home is None:
            return False
        path = self._home.directory / file
        try:
            if append:
                with path.open("a", encoding="utf-8", newline="\n") as opened:
                    opened.write(text)
            else:  # A reader sees the old text or the new, never a part.
                if path.parent in self._log_only:
                    path.parent.mkdir(parents=True, exist_ok=True)
                write_durably(_draft_of(path), text)
                patiently(partial(os.replace, _draft_of(path), path))
        except OSError as error:
            with suppress(OSError):
                _draft_of(path).unlink()  # It may have taken the last of the room.
            if not self._has_warned:
                logger.warning("cannot write %s: %s", path, error)
            self._has_warned = True
            return False
        return True


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")
