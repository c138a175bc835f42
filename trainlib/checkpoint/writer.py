"""Write one session: take its lock, keep its JSON files, commit checkpoints and prune them."""

import errno
import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from trainlib.checkpoint.finding import storage_at
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.retention import Retention
from trainlib.checkpoint.session import Session, whole_lines
from trainlib.errors import SessionError, logger, warn_unwritten
from trainlib.storage.base import Checksums, Storage
from trainlib.storage.layout import (
    CALLS,
    HISTORY,
    RECORD,
    STATE,
    CheckpointName,
    is_state_file,
    timestamp,
    to_json,
)
from trainlib.storage.lock import taken_over
from trainlib.storage.paths import FILE_ERRORS, AnyPath, RemoteError

SECONDS_BETWEEN_RECORDS = 10.0
_RECORD_FORMAT = 1

_locked: dict[AnyPath | None, Storage] = {}  # By directory, the sessions that this process writes.


def is_taken_over(session: Session) -> bool:
    """Whether another trainer has replaced this process as its writer. Logs must then end too."""
    directories = session.chkpt_path, session.tblog_path
    return any(_locked[each].is_taken_over() for each in directories if each in _locked)


class SessionWriter:
    """A session's directories, as their one writer sees them. Without any, it writes nothing.

    The lock and the JSON files are in the checkpoints' directory, or else in TensorBoard's.

    Attributes:
        names: The checkpoints. They are listed once per `open`, so that a save costs the same in a
            long session.
    """

    def __init__(self, session: Session, may_exist: bool) -> None:
        self.names: list[CheckpointName] = []
        self.retention = Retention()
        checkpoints, logs = session.storage if session.chkpt_path else None, session.tblog_path
        self._checkpoints = checkpoints
        self._state_sizes: dict[CheckpointName, int] = {}
        self._has_listed = False
        self._unconfirmed: list[CheckpointName] = []  # A save that seemed to fail may have arrived.
        has_own_logs = logs is not None and logs != session.chkpt_path
        self._logs = storage_at(logs) if logs is not None and has_own_logs else None
        self._storages = [each for each in (checkpoints, self._logs) if each is not None]
        self._home = checkpoints or self._logs
        self._may_exist = may_exist
        self._created: list[Storage] = []
        self._record: dict[str, Any] = {}
        self._record_due = 0.0
        self._calls: list[str] | None = None  # The lines of calls.jsonl, once they have been read.
        self._id: str | None = None  # It tells this session from a later one of the same name.
        self._lines: list[str] = []  # Of the history, to write it again if it is lost.
        self._is_history_whole = False
        self._has_warned = False

    def open(self) -> None:
        """Create the directories and take the lock, or raise and leave nothing behind."""
        self._created, self._has_warned = [], False
        try:
            for storage in self._storages:
                self._open_directory(storage)
        except BaseException:
            self.discard()
            raise
        self._may_exist = True
        try:
            self._list_checkpoints()
        except BaseException:
            self.close()
            raise

    def _open_directory(self, storage: Storage) -> None:
        try:
            self._create(storage)
            if storage is self._home:
                self._lock(storage)
            if storage is self._checkpoints and not self._has_listed:
                storage.check_commits()
        except FILE_ERRORS as error:
            # A log that cannot be written stops only a new session whose path is wrong.
            is_new = not self._may_exist or self._home in self._created
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if storage is not self._logs or (is_new and not is_full):
                raise SessionError(
                    f"cannot write to {storage.directory}: {getattr(error, 'strerror', error)}; "
                    "choose another chkpt_dir or tblog_dir, or None to do without"
                ) from error

    def _create(self, storage: Storage) -> None:
        if storage.create():
            self._created.append(storage)
        elif not self._may_exist:
            directories = " and ".join(str(each.directory) for each in self._storages)
            raise SessionError(
                f"the session {storage.directory} exists, as it does when a cell or a script has "
                "run before. To go on from where it stopped, pass resume_latest=True. To train "
                "afresh beside it, give another session_name, or none for a new name each "
                f"time. To replace it, first delete {directories}"
            )
        storage.check_writable()  # Fails now, not at the first save.

    def _lock(self, storage: Storage) -> None:
        try:
            storage.lock()
            _locked[storage.directory] = storage
            self.confirm_id()
        except SessionError:
            self._created.clear()  # Whoever made it, it is the other trainer's now.
            raise

    def confirm_id(self) -> None:
        """Raise if the session has been deleted between calls, and another has taken its name."""
        if self._home is None:
            return
        try:  # The sessions of earlier releases have no id, and get none.
            found = json.loads((self._home.directory / RECORD).read_bytes()).get("id", "")
        except (FileNotFoundError, ValueError, AttributeError, RecursionError):
            found = secrets.token_hex(8) if self._id is None else self._id
        if self._id not in (None, found):
            raise taken_over(self._home.directory)
        self._id = found

    def close(self) -> None:
        if self._home is not None:
            if self._home.is_taken_over():  # What is there now is the other trainer's.
                self._created, self._unconfirmed = [], []
            if self._unconfirmed:  # A save may have been cut off just after its commit.
                with suppress(*FILE_ERRORS):
                    self.names += [n for n in self.storage.names() if n in self._unconfirmed]
                    self._unconfirmed = []
            if _locked.get(self._home.directory) is self._home:
                del _locked[self._home.directory]
            self._home.unlock()

    def discard(self) -> None:
        """Close, and remove the directories that `open` created, unless a checkpoint is there."""
        self.close()
        with suppress(*FILE_ERRORS):
            if self._created and self._home and not (self._home.names() or self._home.is_locked()):
                for storage in self._created:
                    storage.remove()

    # Checkpoints.

    def _list_checkpoints(self) -> None:
        if (storage := self._checkpoints) is None:
            return
        names = storage.names()
        if self._has_listed and names[-1:] > max(self.names[-1:], self._unconfirmed):
            raise SessionError(
                f"another trainer has saved {names[-1]} in {storage.directory} "
                "since this one did; make a new Trainer and pass resume_latest=True"
            )
        if names != self.names or self._state_sizes.keys().isdisjoint(names[-1:]):
            self._state_sizes = storage.state_sizes()
        self.names, self._has_listed = names, True

    @property
    def storage(self) -> Storage:
        """That of the checkpoints."""
        assert self._checkpoints is not None
        return self._checkpoints

    def next_name(self, point: SavePoint) -> CheckpointName:
        self.storage.refuse_if_taken_over()  # Now, since shards are written unchecked.
        serial = max([self.storage.first_free_serial, *(n.serial + 1 for n in self.names[-1:])])
        number = point.step if point.kind == "step" else point.epoch
        self._unconfirmed = [CheckpointName(serial, point.kind, number)]
        return self._unconfirmed[0]

    def commit(
        self, name: CheckpointName, about: Mapping[str, Any], write: Callable[[], Checksums]
    ) -> None:
        """Call `write` and add a manifest. The checkpoint then exists whole, or not at all."""
        sums: Checksums = {}

        def write_and_note() -> Checksums:
            sums.update(write())
            return sums

        self.storage.commit(name, about, write_and_note)
        self.names.append(name)
        if STATE in sums:
            self._state_sizes[name] = sum(sums[f]["bytes"] for f in filter(is_state_file, sums))
        self._unconfirmed = []

    def prune(self, best_epochs: Collection[int]) -> None:
        """Delete what the newest checkpoint, which has training state, makes needless."""
        unwanted, stripped = self.retention.to_prune(self.names, self._state_sizes, best_epochs)
        try:
            for name in stripped:
                del self._state_sizes[name]
                self.storage.delete_state(name)
            self.delete(unwanted)
        except FILE_ERRORS as error:
            logger.warning("cannot prune old checkpoints: %s", error)

    def delete(self, names: Collection[CheckpointName]) -> None:
        for name in names:
            self._forget(name)
            self.storage.delete(name)

    def set_aside(self, damaged: Collection[CheckpointName]) -> None:
        for name in damaged:
            self.storage.set_aside(name)
            self._forget(name)

    def _forget(self, name: CheckpointName) -> None:
        self.names.remove(name)
        self._state_sizes.pop(name, None)

    # session.json, history.jsonl and calls.jsonl.

    def update_record(self, **facts: Any) -> None:
        self._record.update(facts)
        self._record.update(format=_RECORD_FORMAT, id=self._id, time=timestamp())
        self._record_due = monotonic() + SECONDS_BETWEEN_RECORDS
        self._write(RECORD, [to_json(self._record, indent=1)])

    def note_progress(self, step: int) -> None:
        """Bring the record's step up to date now and then, for those who watch a long epoch."""
        if monotonic() >= self._record_due:
            self.update_record(step=step)

    def log_call(self, facts: Mapping[str, Any]) -> None:
        if self._home is None:
            return
        line, added = to_json(facts), None
        if self._calls is None:
            try:
                self._calls = whole_lines(self._home.directory / CALLS)
            except (SessionError, RemoteError) as error:  # They must not be overwritten.
                return warn_unwritten(self._home.directory / CALLS, error)
        else:
            added = [line]
        self._calls.append(line)
        self._write(CALLS, self._calls, added)

    def write_history(self, rows: Iterable[Mapping[str, float]], append: bool) -> None:
        if self._home is None:
            return
        lines = [to_json(row) for row in rows]
        if not append:
            self._lines.clear()
        self._lines += lines
        added = lines if append and self._is_history_whole else None
        self._is_history_whole = self._write(HISTORY, self._lines, added)

    def _write(self, file: str, lines: list[str], added: list[str] | None = None) -> bool:
        """These files repeat what checkpoints hold, so failing to write one ends nothing."""
        if self._home is None:
            return False
        try:
            try:
                if added is None or not self._home.append_text(file, "".join(added)):
                    self._home.replace_text(file, "".join(lines))
            except FileNotFoundError:
                if self._home is not self._logs:
                    raise
                self._home.create()  # The logs had been cleared, and the lock's file with them.
                self._home.unlock()
                self._home.lock()
                self._home.replace_text(file, "".join(lines))
        except (OSError, RemoteError, SessionError) as error:
            if not self._has_warned:
                warn_unwritten(self._home.directory / file, error)
            self._has_warned = True
            return False
        return True
