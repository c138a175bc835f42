"""A session's directories, as their one writer sees them."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainlib.checkpoint import catalog, checkpoint
from trainlib.checkpoint.checkpoint import AVERAGE, DRAFT, MANIFEST, STATE, WEIGHTS, Entry
from trainlib.checkpoint.files import draft_of, replace_text, sync_directory, to_json
from trainlib.checkpoint.lock import Lock
from trainlib.errors import CheckpointError, SessionError, logger

_DOOMED = ".pruning-"


@dataclass(frozen=True)
class Session:
    """One history and where it is kept. A directory is None if that output is off."""

    name: str
    chkpt_dir: str | None
    tblog_dir: str | None


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"session_name must be a string, not {name!r}")
    forbidden = '/\\:*?"<>|' if os.name == "nt" else "/\\"
    odd = any(character in forbidden for character in name) or not name.isprintable()
    if odd or not name.strip(". ") or len(name.encode()) > 200:
        raise ValueError(
            f"session_name {name!r} must be one directory's name: printable, "
            "without slashes, not only dots, and at most 200 bytes"
        )


def new_name() -> str:
    # UTC and microseconds, so that names sort by time across a change of the clocks.
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


class Store:
    """Opening creates and locks the directories, and clears away what a killed save left."""

    def __init__(self, session: Session, may_exist: bool) -> None:
        self.entries: list[Entry] = []
        self._made: list[Path] = []
        self._lock: Lock | None = None
        directories = [Path(d) for d in dict.fromkeys((session.chkpt_dir, session.tblog_dir)) if d]
        self._home = directories[0] if directories else None
        try:
            for directory in directories:
                self._make(directory, may_exist)
                if directory == self._home:
                    self._take(directory)
        except OSError as error:
            self.discard()
            raise SessionError(
                f"cannot write to {directory}: {error.strerror}; "
                "choose another chkpt_dir or tblog_dir, or None to do without"
            ) from error
        except BaseException:
            self.discard()
            raise
        self._with_state = [e for e in self.entries if (self._path(e) / STATE).exists()]

    def _make(self, directory: Path, may_exist: bool) -> None:
        directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            directory.mkdir()
            self._made.append(directory)
            sync_directory(directory.parent)
        except FileExistsError:
            if not may_exist:
                raise SessionError(
                    f"the session {directory} exists; pass resume_latest=True to continue it, "
                    "or choose another session_name"
                ) from None
        tempfile.TemporaryFile(dir=directory).close()

    def _take(self, home: Path) -> None:
        try:
            self._lock = Lock(home)
        except SessionError:
            self._made.clear()  # Whoever made it, it is the other trainer's now.
            raise
        for name in (catalog.RECORD, catalog.ROWS):
            draft_of(home / name).unlink(missing_ok=True)
        for path in list(home.iterdir()):
            if path.name.startswith(DRAFT) and Entry.parse(path.name.removeprefix(DRAFT)):
                shutil.rmtree(path)
            elif path.name.startswith(_DOOMED) and Entry.parse(path.name.removeprefix(_DOOMED)):
                _empty_out(path)
        self.refresh()

    def refresh(self) -> None:
        self.entries = [] if self._home is None else checkpoint.entries(self._home)

    def _path(self, entry: Entry) -> Path:
        assert self._home is not None
        return self._home / entry.name

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def discard(self) -> None:
        """Close, and remove the directories that opening made, unless a checkpoint is there."""
        self.close()
        for directory in self._made if not self.entries else ():
            shutil.rmtree(directory, ignore_errors=True)

    def set_aside_after(self, sound: Entry) -> None:
        """Take newer, damaged checkpoints out of the session without destroying them."""
        while self.entries[-1] != sound:
            path = self._path(self.entries.pop())
            try:
                path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
            except OSError as error:
                raise CheckpointError(
                    f"cannot set the damaged {path} aside: {error.strerror}; move it away"
                ) from error
        self._with_state = [entry for entry in self._with_state if entry <= sound]

    def save(
        self, kind: str, number: int, contents: Mapping[str, Any], about: Mapping[str, Any]
    ) -> Entry:
        if self._lock is not None:
            self._lock.renew()
        entry = Entry(self.entries[-1].serial + 1 if self.entries else 1, kind, number)
        checkpoint.write(self._path(entry), contents, about)
        self.entries.append(entry)
        self._with_state.append(entry)
        return entry

    def prune(self, keep_last: int | None, bests: Collection[int]) -> None:
        stale, self._with_state = self._with_state[:-2], self._with_state[-2:]
        doomed = {entry for entry in stale if entry.kind == "step"}
        if keep_last is not None:
            epochs = [entry for entry in self.entries if entry.kind in ("epoch", "partial")]
            # An epoch that was cut short and taken up again counts once.
            numbers = {*sorted({entry.number for entry in epochs})[-keep_last:], *bests}
            kept = {catalog.entry_of_epoch(epochs, number) for number in numbers}
            doomed.update(set(epochs) - kept - {self.entries[-1]})
        self._with_state = [entry for entry in self._with_state if entry not in doomed]
        try:
            for entry in set(stale) - doomed:
                if not self._path(entry).is_symlink():
                    (self._path(entry) / STATE).unlink(missing_ok=True)
            for entry in doomed:
                self.entries.remove(entry)
                if (path := self._path(entry)).exists():
                    # Renamed first, so that a kill never leaves half a checkpoint in sight.
                    _empty_out(path.rename(path.with_name(_DOOMED + path.name)))
        except OSError as error:
            logger.warning("cannot prune old checkpoints: %s", error)

    def write_record(self, record: Mapping[str, Any]) -> None:
        self._write_note(catalog.RECORD, to_json(record, indent=1), append=False)

    def write_rows(self, rows: Iterable[Mapping[str, float]], append: bool) -> None:
        self._write_note(catalog.ROWS, "".join(map(to_json, rows)), append)

    def _write_note(self, name: str, text: str, append: bool) -> None:
        """These files repeat what checkpoints hold, so failing to write one ends nothing."""
        if self._home is None:
            return
        try:
            if append:
                with (self._home / name).open("a", encoding="utf-8", newline="\n") as file:
                    file.write(text)
            else:
                replace_text(self._home / name, text)
        except OSError as error:
            logger.warning("cannot write %s: %s", self._home / name, error)


def _empty_out(path: Path) -> None:
    if path.is_symlink():  # What it points to is not this session's.
        path.unlink()
        return
    for name in (MANIFEST, WEIGHTS, AVERAGE, STATE):
        (path / name).unlink(missing_ok=True)
    try:
        path.rmdir()
    except OSError:  # The user keeps something of their own there.
        with suppress(OSError):
            path.rename(path.with_name("pruned-" + path.name.removeprefix(_DOOMED)))
