"""What the `trainlib` command knows about a session. It reads while a trainer may write."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainlib.checkpoint.files import read_manifest, verify_file
from trainlib.checkpoint.history import History
from trainlib.checkpoint.history_parts import EARLIER_ROWS, read_parts
from trainlib.checkpoint.session import Session, names_by_field
from trainlib.errors import CheckpointError, SessionError
from trainlib.storage.layout import (
    MANIFEST,
    RECORD,
    STATE,
    CheckpointName,
    DamagedError,
    is_state_file,
)
from trainlib.storage.paths import AnyPath, RemoteError
from trainlib.utils.redaction import redacted_text

T = TypeVar("T")


class SessionReport:
    """Whatever can be read of one session. `faults` says what cannot."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.name = (
            path.resolve().name if isinstance(path, Path) and path.name in ("", "..") else path.name
        )
        self.faults: list[str] = []
        session = Session.at(path)
        self._storage = session.storage
        # Asked on both sides of the read, so that a run that starts or ends now is not "killed".
        was_locked = self._storage.is_locked()
        self.record: dict[str, Any] = self._tried(lambda: _record(path), {})
        self._is_running = was_locked or self._storage.is_locked()
        self.history = self._tried(lambda: session.history, History())
        self.history.name = self.name
        self.bests: dict[str, Any] = self._tried(lambda: _bests(path), {})

    def _tried(self, read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except SessionError as error:
            self.faults.append(str(error))
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            self.faults.append(
                redacted_text(f"cannot read {self.path}: {type(error).__name__}: {error}")
            )
        return otherwise

    @property
    def state(self) -> str:
        state = str(self.record.get("state", "unknown"))
        if self.faults:
            return "damaged"
        return "killed" if state == "running" and not self._is_running else state

    def rank(self) -> tuple[bool, str, float]:
        """Sorts the best first among sessions with one first monitor, and the unscored last."""
        for name, best in self.bests.items():
            is_max = self.record.get("monitor_modes", {}).get(name) == "max"
            return False, name, -best["value"] if is_max else best["value"]
        return True, "", 0.0

    def summary(self) -> dict[str, Any]:
        # The record is rewritten only when a call of train starts and ends.
        is_stale = self.state in ("running", "killed", "damaged") and len(self.history)
        progress: Mapping[str, Any] = self.history[-1] if is_stale else self.record
        return {
            "name": self.name,
            "path": redacted_text(str(self.path)),
            "state": self.state,
            "epoch": progress.get("epoch"),
            "step": progress.get("step"),
            "best": self.bests,
            "estimator": self.record.get("estimator"),
            "time": self.record.get("time"),
            "faults": self.faults,
        }

    def checkpoints(self) -> list[dict[str, Any]]:
        found = []
        for name in self._names():
            try:
                sizes = self._storage.sizes(name)
            except OSError:  # It is being pruned.
                continue
            found.append(
                {"name": str(name), "bytes": sum(sizes.values()), "resumable": STATE in sizes}
            )
        return found

    def verify(self) -> dict[str, Any]:
        """Read every file of every checkpoint against its checksum."""
        names = self._names()
        faults = list(self.faults)
        for name in names:
            faults += self._verify(name, was_newest=name == names[-1])
        return {"name": self.name, "checkpoints": len(names), "faults": faults}

    def _names(self) -> list[CheckpointName]:
        return self._tried(self._storage.names, [])

    def _verify(self, name: CheckpointName, was_newest: bool) -> list[str]:
        path, faults = self._storage.path(name), []
        try:
            manifest = read_manifest(path)
        except RemoteError:
            raise
        except CheckpointError as error:
            return [str(error)] if name in self._names() else []
        for file, expected in manifest["files"].items():
            try:
                verify_file(path / file, expected)
            except RemoteError:
                raise
            except CheckpointError as error:
                # Looked at only now, because a running trainer may have pruned it meanwhile.
                is_pruned = not (path / MANIFEST).exists()
                if is_state_file(file) and not (path / STATE).exists():  # The newest must have it.
                    is_pruned = is_pruned or not was_newest or self._names()[-1:] != [name]
                if not is_pruned:
                    faults.append(str(error))
        if was_newest and (entry := manifest.get(EARLIER_ROWS)):
            try:
                read_parts(self.path, entry)
            except DamagedError as error:
                faults.append(str(error))
        return faults


def _record(path: AnyPath) -> dict[str, Any]:
    record = Session.at(path).record()
    for key in ("config", "options", "sizes", "versions", "monitor_modes"):
        if not isinstance(record.get(key, {}), dict):
            raise SessionError(f"cannot read {path / RECORD}: {key!r} is not an object")
    for key in ("classes", "columns"):
        names_by_field(record, key, path / RECORD)
    return record


def _bests(path: AnyPath) -> dict[str, Any]:
    bests = Session.at(path).bests().items()
    return {name: {"epoch": int(b["epoch"]), "value": float(b["value"])} for name, b in bests}
