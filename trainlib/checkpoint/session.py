"""One session on disk: its record, its history and its checkpoints.

All of it can be read while a trainer writes.
"""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import dropwhile
from typing import Any, Literal

from trainlib.checkpoint.files import looking_again, read_manifest
from trainlib.checkpoint.finding import session_at, storage_at
from trainlib.checkpoint.history import History
from trainlib.checkpoint.migrations import current_record
from trainlib.errors import CheckpointError, SessionError, listed, nearest
from trainlib.storage.base import Storage
from trainlib.storage.layout import (
    CALLS,
    HISTORY,
    PARENT,
    RECORD,
    STATE,
    CheckpointName,
    PrunedError,
    are_valid_bests,
    name_of_epoch,
    to_json,
)
from trainlib.storage.paths import AnyPath, RemoteError, reading, to_path
from trainlib.utils.redaction import redacted_text

_SCORES = re.compile(r"scores-(.+)\.json")


class Session:
    """A session's name and its directories. A directory is None if that output is off.

    Its properties read the session's files each time, so they follow a run that is going on.

    ```python
    session = Session.open("chkpt/baseline")
    trainer = Trainer(Classifier(**session.config))
    trainer.load_model("best", session=session.chkpt_dir)
    ```
    """

    def __init__(
        self, name: str, chkpt_dir: str | AnyPath | None, tblog_dir: str | AnyPath | None
    ) -> None:
        self._name, self._chkpt_dir, self._tblog_dir = name, chkpt_dir, tblog_dir

    @staticmethod
    def open(
        path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> "Session":
        """The session in a directory such as "chkpt/baseline", or at a URL. It needs no estimator.

        `storage_options` are for fsspec. A pickle of the session leaves them out.
        """
        return Session.at(session_at(to_path(path, storage_options)))

    @staticmethod
    def at(directory: AnyPath) -> "Session":
        """Take a directory for a session's, without looking into it."""
        return Session(directory.name, directory, None)

    @property
    def name(self) -> str:
        """The name of its directories."""
        return self._name

    @property
    def chkpt_dir(self) -> str | None:
        """The directory of its checkpoints."""
        return None if self._chkpt_dir is None else str(self._chkpt_dir)

    @property
    def tblog_dir(self) -> str | None:
        """The directory of its TensorBoard log."""
        return None if self._tblog_dir is None else str(self._tblog_dir)

    @property
    def config(self) -> dict[str, Any]:
        """The `config` of the trainer that saved its newest checkpoint."""
        config = (self.newest_manifest() or self.record()).get("config", {})
        if not isinstance(config, dict):
            raise SessionError(f"cannot read {self._home / RECORD}: 'config' is not an object")
        return config

    @property
    def history(self) -> History:
        """One row per epoch."""
        history = _read_history(self._home / HISTORY, self.name)
        history.best_epoch = next((best["epoch"] for best in self.bests().values()), None)
        with suppress(SessionError):
            history.parent = self.parent()
        return history

    @property
    def info(self) -> dict[str, Any]:
        """What session.json holds, such as the latest call's `options`, `optimizers`, `command`,
        `git` and `packages`, and a fork's `parent`.

        `calls` has the same for every call of `train`, and `scores` what `evaluate` has recorded.
        """
        return {PARENT: None, **self.record(), "calls": self.calls(), "scores": self.scores()}

    @property
    def classes(self) -> dict[Any, list[Any]]:
        """The `classes` of its latest training data, for `ArrayDataset.from_frame`."""
        return names_by_field(self.record(), "classes", self._home / RECORD)

    @property
    def columns(self) -> dict[Any, Any]:
        """The `columns` of its latest training data: by field, those that it was made from."""
        return names_by_field(self.record(), "columns", self._home / RECORD)

    def _as_text(self) -> tuple[str, str | None, str | None]:
        return self.name, self.chkpt_dir, self.tblog_dir

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self._as_text() == other._as_text()

    def __hash__(self) -> int:
        return hash(self._as_text())

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, self._as_text()  # A path in a bucket holds the keys to it.

    def __repr__(self) -> str:
        return redacted_text(
            f"Session(name={self.name!r}, chkpt_dir={self.chkpt_dir!r}, "
            f"tblog_dir={self.tblog_dir!r})"
        )

    # What follows is for trainlib itself, and the manual does not show it.

    @cached_property
    def chkpt_path(self) -> AnyPath | None:
        return to_path(self._chkpt_dir) if isinstance(self._chkpt_dir, str) else self._chkpt_dir

    @cached_property
    def tblog_path(self) -> AnyPath | None:
        return to_path(self._tblog_dir) if isinstance(self._tblog_dir, str) else self._tblog_dir

    @property
    def _home(self) -> AnyPath:
        """The directory that holds session.json and history.jsonl."""
        if (directory := self.chkpt_path or self.tblog_path) is None:
            raise SessionError(
                "this session has no files to read; see trainer.config and trainer.history"
            )
        return directory

    @property
    def storage(self) -> Storage:
        return storage_at(self._home)

    def record(self) -> dict[str, Any]:
        """Read session.json."""
        return current_record(_read_object(self._home / RECORD))

    def calls(self) -> list[dict[str, Any]]:
        return [_parsed(line, self._home / CALLS) for line in whole_lines(self._home / CALLS)]

    def parent(self) -> dict[str, Any] | None:
        parent: Any = self.record().get(PARENT)
        match parent:
            case {"session": str(), "epoch": int(), "step": int()}:
                return dict(parent)
        return None

    def scores(self) -> dict[str, dict[str, Any]]:
        """Read what `evaluate` has recorded, by label."""
        with reading(self._home):
            found = (_SCORES.fullmatch(each.name) for each in self._home.iterdir())
            files = sorted((each[1], each[0]) for each in found if each)
        return {label: _read_object(self._home / file) for label, file in files}

    def write_scores(self, label: str, entry: Mapping[str, Any]) -> None:
        """Each label has its own file, so this needs no lock, and the session may be running."""
        self.storage.replace_text(f"scores-{label}.json", to_json(entry, indent=1))

    def bests(self) -> dict[str, Any]:
        """Return each monitor's best epoch and value, as of the newest checkpoint."""
        if manifest := self.newest_manifest():
            return dict(manifest["best"])
        with suppress(SessionError):
            if are_valid_bests(bests := self.record().get("best", {})):
                return dict(bests)
        return {}

    def checkpoint(
        self, epoch: int | Literal["best"], monitor: str | None = None
    ) -> CheckpointName:
        """Find the checkpoint of an epoch, or of the best one by a monitor."""
        number = best_epoch(self.bests(), monitor) if epoch == "best" else epoch
        names = self.storage.names()
        if found := name_of_epoch(names, number):
            return found
        saved = sorted({name.number for name in names if name.kind != "step"})
        raise (PrunedError if epoch == "best" else CheckpointError)(
            f"epoch {number} was not saved in {self._home}, or has been pruned; "
            f"the saved epochs are {listed(saved, 30)}"
        )

    def newest_first(self) -> list[CheckpointName]:
        """List its checkpoints. Those of weights alone come last, as they have no place in time."""

        def has_weights_alone(name: CheckpointName) -> bool:
            manifest = self._sound_manifest(name) if name.kind == "manual" else None
            return manifest is not None and STATE not in manifest["files"]

        return sorted(self.storage.names(), key=lambda n: (has_weights_alone(n), -n.serial))

    def resumable(self) -> list[CheckpointName]:
        """List those from which a resume may go on, newest first.

        By the clock, a best epoch's weights are written alone, just ahead of the training state.
        """

        def lacks_state(name: CheckpointName) -> bool:
            manifest = None if name.kind == "manual" else self._sound_manifest(name)
            return manifest is not None and STATE not in manifest["files"]

        return list(dropwhile(lacks_state, self.newest_first()))

    def newest_manifest(self) -> dict[str, Any] | None:
        """Read the manifest of the newest checkpoint that has a sound one."""
        return looking_again(
            lambda: next(filter(None, map(self._sound_manifest, self.newest_first())), None)
        )

    def _sound_manifest(self, name: CheckpointName) -> dict[str, Any] | None:
        try:
            return read_manifest(self.storage.path(name))
        except (RemoteError, PrunedError):
            raise
        except CheckpointError:
            return None


def whole_lines(file: AnyPath) -> list[str]:
    """Return the lines of a file that may be missing, or have its last line half written."""
    with suppress(FileNotFoundError), reading(file):
        lines = file.read_bytes().decode(errors="replace").splitlines(keepends=True)
        return [line for line in lines if line.endswith("\n") and line.strip()]
    return []


def _read_object(file: AnyPath) -> dict[str, Any]:
    try:
        with reading(file):
            return _parsed(file.read_bytes(), file)
    except OSError as error:
        raise SessionError(f"cannot read {file}: {error}") from error


def _parsed(text: str | bytes, file: AnyPath) -> dict[str, Any]:
    try:
        if not isinstance(content := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise SessionError(f"cannot read {file}: {error}") from error
    return content


def names_by_field(record: Mapping[str, Any], key: str, file: AnyPath) -> dict[Any, Any]:
    """Return the "classes" or "columns" of a record that was read from `file`."""

    def is_sound(pair: Any) -> bool:
        match pair:
            case [str() | int() | float(), [*names]]:
                return all(isinstance(name, str | int | float | None) for name in names)
            case [str() | int() | float(), str() | int() | float()]:
                return key == "columns"
        return False

    pairs = record.get(key, [])
    if not isinstance(pairs, list) or not all(map(is_sound, pairs)):
        raise SessionError(
            f"cannot read {file}: {key!r} must be a list of pairs, each of a field and its "
            'names, such as [["labels", ["cat", "dog"]]]'
        )
    return dict(pairs)


def best_epoch(bests: Mapping[str, Any], monitor: str | None) -> int:
    if not bests:
        raise CheckpointError(
            "no epoch is the best: nothing was monitored, or no score was finite; load 'latest'"
        )
    if monitor is not None and monitor not in bests:
        raise ValueError(f"there is no best by {monitor!r}; {nearest(monitor, bests)}")
    return int(bests[monitor or next(iter(bests))]["epoch"])


def _read_history(file: AnyPath, session_name: str) -> History:
    rows, text = [], ""
    try:
        with suppress(FileNotFoundError), reading(file):
            text = file.read_bytes().decode("utf-8-sig")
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
        return History(rows, session_name)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise SessionError(f"cannot read {file}: {error}") from error
