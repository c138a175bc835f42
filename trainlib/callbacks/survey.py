"""What the command line knows about a session. It only reads, and a trainer may be writing."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainlib.checkpoint import catalog, checkpoint
from trainlib.checkpoint.checkpoint import STATE, Entry
from trainlib.checkpoint.history import History
from trainlib.checkpoint.lock import is_locked
from trainlib.errors import CheckpointError, SessionError

T = TypeVar("T")


class Survey:
    """Whatever can be read of one session. `faults` says what cannot."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.resolve().name if path.name in ("", "..") else path.name
        self.faults: list[str] = []
        # Asked on both sides of the read, so that a run that starts or ends now is not "killed".
        was_locked = is_locked(path)
        self.record: dict[str, Any] = self._tried(lambda: _record(path), {})
        self._is_running = was_locked or is_locked(path)
        self.history = self._tried(lambda: _history(path), History(name=self.name))
        self.history.name = self.name
        self.bests: dict[str, Any] = self._tried(lambda: _bests(path), {})

    def _tried(self, read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except SessionError as error:
            self.faults.append(str(error))
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            self.faults.append(f"cannot read {self.path}: {type(error).__name__}: {error}")
        return otherwise

    @property
    def state(self) -> str:
        state = str(self.record.get("state", "unknown"))
        if self.faults:
            return "damaged"
        return "killed" if state == "running" and not self._is_running else state

    def summary(self) -> dict[str, Any]:
        # The record is rewritten only when a call of train starts and ends.
        is_stale = self.state in ("running", "killed", "damaged") and len(self.history)
        counters: Mapping[str, Any] = self.history[-1] if is_stale else self.record
        return {
            "name": self.name,
            "path": str(self.path),
            "state": self.state,
            "epoch": counters.get("epoch"),
            "step": counters.get("step"),
            "best": self.bests,
            "estimator": self.record.get("estimator"),
            "time": self.record.get("time"),
            "faults": self.faults,
        }

    def checkpoints(self) -> list[dict[str, Any]]:
        found = []
        for entry in self._entries():
            path = self.path / entry.name
            try:
                sizes = {file.name: file.stat().st_size for file in path.iterdir()}
            except OSError:  # It is being pruned.
                continue
            found.append(
                {"name": entry.name, "bytes": sum(sizes.values()), "resumable": STATE in sizes}
            )
        return found

    def verify(self) -> dict[str, Any]:
        """Read every file of every checkpoint against its checksum."""
        entries = self._entries()
        faults = self.faults + [fault for entry in entries for fault in self._verify(entry)]
        return {"name": self.name, "checkpoints": len(entries), "faults": faults}

    def _entries(self) -> list[Entry]:
        return self._tried(lambda: checkpoint.entries(self.path), [])

    def _verify(self, entry: Entry) -> list[str]:
        path, faults = self.path / entry.name, []
        try:
            manifest = checkpoint.read_manifest(path)
        except CheckpointError as error:
            return [str(error)] if path.exists() else []
        for name in manifest["files"]:
            try:
                checkpoint.verify_file(path, manifest, name)
            except CheckpointError as error:
                # Looked at only now, because a running trainer may have pruned it meanwhile.
                is_gone = name == STATE and not (path / name).exists()
                if path.exists() and not (is_gone and self._entries()[-1:] != [entry]):
                    faults.append(str(error))
        return faults


def _record(path: Path) -> dict[str, Any]:
    record = catalog.read_record(path)
    for key in ("options", "sizes", "versions"):
        if not isinstance(record.get(key, {}), dict):
            raise SessionError(f"cannot read {path / catalog.RECORD}: {key!r} is not an object")
    return record


def _history(path: Path) -> History:
    history = catalog.read_history(path)
    if not all("epoch" in row and "step" in row for row in history):
        raise SessionError(f"cannot read {path / catalog.ROWS}: a row has no epoch or step")
    return history


def _bests(path: Path) -> dict[str, Any]:
    bests = catalog.read_bests(path).items()
    return {name: {"epoch": int(b["epoch"]), "value": float(b["value"])} for name, b in bests}
