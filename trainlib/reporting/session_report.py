"""What the `trainlib` command knows about a session. It reads while a trainer may write."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainlib.checkpoint.files import read_manifest, verify_file
from trainlib.checkpoint.history import History
from trainlib.checkpoint.history_parts import EARLIER_ROWS, read_parts
from trainlib.checkpoint.session import Session, names_by_field
from trainlib.errors import CheckpointError, SessionError
from trainlib.reporting.columns import scalars
from trainlib.reporting.facts import settings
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


class Score(NamedTuple):
    """One number of a session.

    Attributes:
        epoch: Of the weights that were scored, if that is known.
        basis: Equal for two scores of a metric if they were measured on the same data, and alike.
    """

    metric: str
    value: float
    epoch: int | None
    basis: str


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
        self.labelled: dict[str, Score] = self._tried(self._labelled_scores, {})

    def _tried(self, read: Callable[[], T], otherwise: T) -> T:
        try:
            return read()
        except SessionError as error:
            self.faults.append(str(error))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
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

    @property
    def modes(self) -> Mapping[str, str]:
        return dict(self.record.get("monitor_modes", {}))

    @property
    def time(self) -> datetime | None:
        """When it was last written to."""
        with suppress(KeyError, TypeError, ValueError):
            return datetime.fromisoformat(self.record["time"]).astimezone()
        return None

    @cached_property
    def size(self) -> int:
        """The bytes of its checkpoints."""
        return sum(each["bytes"] for each in self.checkpoints())

    @cached_property
    def scored_row(self) -> Mapping[str, float]:
        """That of the best epoch, or else the last. A fork is judged by its own epochs."""
        rows, best = list(self.history), self.history.best_epoch
        if self._is_inherited(best) and (name := next(iter(self.bests), None)):
            own = [r for r in rows if not self._is_inherited(r["epoch"]) and name in r]
            sign = -1 if self.modes.get(name) == "max" else 1
            if own:
                return min(own, key=lambda row: (math.isnan(row[name]), sign * row[name]))
        return next((row for row in rows if row["epoch"] == best), rows[-1] if rows else {})

    def _is_inherited(self, epoch: float | None) -> bool:
        parent = self.history.parent
        return parent is not None and epoch is not None and epoch <= parent["epoch"]

    @cached_property
    def calls(self) -> list[dict[str, Any]]:
        return self._tried(self._read_calls, list[dict[str, Any]]())

    def _read_calls(self) -> list[dict[str, Any]]:
        calls = Session.at(self.path).calls()
        for call in calls:
            settings(call), int(call["epoch"])  # They raise if an entry has another form.
        return calls

    def record_at(self, epoch: float | None) -> dict[str, Any]:
        """Return the record with the settings of the call that trained an epoch."""
        earlier = [call for call in self.calls if epoch is not None and call["epoch"] < epoch]
        return {**self.record, **(earlier[-1] if earlier else {})}

    @cached_property
    def scores(self) -> dict[str, Score]:
        """By column: each monitor's best, the rest of `scored_row`, and the labelled scores."""
        row = self.scored_row
        found = {name: (value, int(row["epoch"])) for name, value in scalars(row).items()}
        for name, best in self.bests.items():
            if not self._is_inherited(best["epoch"]):
                found[name] = best["value"], best["epoch"]
        scores = {}
        for name, (value, epoch) in found.items():
            part = "train" if name.startswith("train") else "val"
            record = self.record_at(epoch)
            basis = record.get("data", {}).get(part) or record.get("sizes", {}).get(part)
            scores[name] = Score(name, value, epoch, self._basis(name, basis))
        return scores | self.labelled

    def _basis(self, column: str, data: object) -> str:
        return repr([data, self.record.get("loss") if column.endswith("/loss") else None])

    def _labelled_scores(self) -> dict[str, Score]:
        scores = {}
        for label, entry in Session.at(self.path).scores().items():
            for name, value in dict(entry["values"]).items():
                column, value = f"{label}/{name}", math.nan if value is None else float(value)
                basis = self._basis(column, entry["data"])
                scores[column] = Score(column, value, entry["epoch"], basis)
        return scores

    def summary(self) -> dict[str, Any]:
        progress = {key: self.record.get(key) for key in ("epoch", "step")}
        if self.state in ("running", "killed", "damaged") and len(self.history):
            # While it trains, the record gets only the step, and only now and then.
            last, step = self.history[-1], progress["step"]
            step = step if isinstance(step, int) else 0
            progress = {"epoch": last["epoch"], "step": max(step, last["step"])}
        return {
            "name": self.name,
            "path": redacted_text(str(self.path)),
            "state": self.state,
            **progress,
            "best": self.bests,
            "estimator": self.record.get("estimator"),
            "time": self.record.get("time"),
            "faults": self.faults,
        }

    def checkpoints(self) -> list[dict[str, Any]]:
        listing: dict[CheckpointName, dict[str, int]] = self._tried(self._storage.listing, {})
        return [
            {"name": str(name), "bytes": sum(sizes.values()), "resumable": STATE in sizes}
            for name, sizes in listing.items()
        ]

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
    for key in ("config", "options", "sizes", "versions", "monitor_modes", "packages", "data"):
        if not isinstance(record.get(key, {}), dict):
            raise SessionError(f"cannot read {path / RECORD}: {key!r} is not an object")
    for key in ("classes", "columns"):
        names_by_field(record, key, path / RECORD)
    settings(record)  # It raises if an entry has another form.
    return record


def _bests(path: AnyPath) -> dict[str, Any]:
    bests = Session.at(path).bests().items()
    return {name: {"epoch": int(b["epoch"]), "value": float(b["value"])} for name, b in bests}
