"""Sessions on disk: naming and finding them, and their session.json and history.jsonl."""

import errno
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from trainlib.checkpoint.format import FORMAT, STATE, CheckpointName, are_valid_bests
from trainlib.checkpoint.history import History
from trainlib.checkpoint.storage import (
    LocalStorage,
    patiently,
    read_manifest,
    sync_directory,
    write_durably,
)
from trainlib.errors import CheckpointError, SessionError, listed, logger, nearest
from trainlib.tree import map_leaves

RECORD, HISTORY = "session.json", "history.jsonl"


@dataclass(frozen=True)
class Session:
    """A session's name and its directories. A directory is None if that output is off."""

    name: str
    chkpt_dir: str | None
    tblog_dir: str | None


def check_session_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"session_name must be a string, not {name!r}")
    forbidden = '/\\:*?"<>|' if os.name == "nt" else "/\\"
    odd = any(character in forbidden for character in name) or not name.isprintable()
    if odd or not name.strip(". ") or len(name.encode()) > 200:
        raise ValueError(
            f"session_name {name!r} must be one directory's name: printable, "
            "without slashes, not only dots, and at most 200 bytes"
        )


def new_session_name() -> str:
    # UTC and microseconds, so that names sort by time across a change of the clocks.
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(leaf: Any) -> Any:
        return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

    return json.dumps(map_leaves(finite, value), indent=indent) + "\n"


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
                    f"the session {directory} exists; pass resume_latest=True to continue it, "
                    "or choose another session_name"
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


# Reading. A trainer may be writing at the same time.


def is_session(path: Path) -> bool:
    with suppress(OSError):
        return (path / RECORD).is_file() or bool(LocalStorage(path).names())
    return False


def sessions_in(root: Path | None) -> list[Path]:
    return sorted(filter(is_session, root.iterdir())) if root and root.is_dir() else []


def find_session(root: Path | None, session: str | Path | None) -> Path:
    """A session's directory, from its name or its path; with neither, the only one there is."""
    if session is not None:
        for path in (root / session if root else None, Path(session)):
            if path is not None and is_session(path):
                return path
    names = [path.name for path in sessions_in(root)]
    if session is not None:
        raise SessionError(f"no session {str(session)!r} in {root}; {nearest(session, names)}")
    if root is None or len(names) != 1:
        raise SessionError(f"name a session: {root} holds {len(names)} of them ({listed(names)})")
    return root / names[0]


def matching_session(root: Path, identity: str, excluded: Collection[str]) -> str | None:
    """The name of the newest session that has checkpoints and has trained this `identity`."""
    found = []
    for path in sessions_in(root):
        if path.name not in excluded and LocalStorage(path).names():
            about = newest_manifest(path)
            with suppress(SessionError):
                about = about or read_record(path)
            known = about.get("identities") if about else None
            if about and isinstance(known, list) and identity in known:
                found.append((str(about.get("time", "")), path.name))
    return max(found)[1] if found else None


def read_record(session: Path) -> dict[str, Any]:
    try:
        record = json.loads((session / RECORD).read_bytes())
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise SessionError(f"cannot read {session / RECORD}: {error}") from error
    return record


def read_history(session: Path) -> History:
    file, rows = session / HISTORY, []
    try:
        text = file.read_text("utf-8-sig") if file.exists() else ""
        for line in filter(str.strip, text.splitlines(keepends=True)):
            try:
                row = json.loads(line)
            except ValueError:
                if line.endswith("\n"):
                    raise
                break  # A running session is in the middle of this line.
            if not all(type(row.get(name)) is int for name in ("epoch", "step")):
                raise ValueError("a row lacks its epoch or step")
            rows.append({name: math.nan if value is None else value for name, value in row.items()})
        history = History(rows, session.name)
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise SessionError(f"cannot read {file}: {error}") from error
    history.best_epoch = next((best["epoch"] for best in read_bests(session).values()), None)
    return history


def newest_first(storage: LocalStorage) -> list[CheckpointName]:
    """Checkpoints of weights alone come last, because they mark no point of the training."""

    def has_weights_alone(name: CheckpointName) -> bool:
        try:
            return name.kind == "manual" and STATE not in read_manifest(storage.path(name))["files"]
        except CheckpointError:
            return False

    return sorted(storage.names(), key=lambda name: (has_weights_alone(name), -name.serial))


def newest_manifest(session: Path) -> dict[str, Any] | None:
    """That of the newest checkpoint whose manifest is sound."""
    storage = LocalStorage(session)
    for name in newest_first(storage):
        with suppress(CheckpointError):
            return read_manifest(storage.path(name))
    return None


def read_bests(session: Path) -> dict[str, Any]:
    """Each monitor's best epoch and value, as of the newest checkpoint."""
    if manifest := newest_manifest(session):
        return dict(manifest["best"])
    with suppress(SessionError):
        if are_valid_bests(bests := read_record(session).get("best", {})):
            return dict(bests)
    return {}
