"""Sessions on disk: naming and finding them, and reading their session.json and history.jsonl."""

import json
import math
import os
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainlib.checkpoint.format import STATE, CheckpointName, are_valid_bests
from trainlib.checkpoint.history import History
from trainlib.checkpoint.storage import (
    LocalStorage,
    read_manifest,
)
from trainlib.errors import CheckpointError, SessionError, listed, nearest
from trainlib.tree import map_leaves

RECORD, HISTORY = "session.json", "history.jsonl"


@dataclass(frozen=True)
class Session:
    """A session's name and its directories. A directory is None if that output is off.

    Its properties read the session's files each time, so they follow a run that is going on.

    ```python
    session = Session.open("chkpt/baseline")
    trainer = Trainer(Classifier(**session.config))
    trainer.load_model("best", session=session.chkpt_dir)
    ```
    """

    name: str
    chkpt_dir: str | None
    tblog_dir: str | None

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "Session":
        """The session in a directory such as "chkpt/baseline". It needs no estimator."""
        found = session_at(path)
        return Session(found.name, str(found), None)

    @property
    def config(self) -> dict[str, Any]:
        """The `config` of the trainer that saved its newest checkpoint."""
        return dict(_about(self._home()).get("config", {}))

    @property
    def history(self) -> History:
        """One row per epoch."""
        return read_history(self._home())

    @property
    def classes(self) -> dict[Any, list[Any]]:
        """The `classes` of its latest training data, for `ArrayDataset.from_frame`."""
        return dict(read_record(self._home()).get("classes", ()))

    @property
    def columns(self) -> dict[Any, Any]:
        """The `columns` of its latest training data: by field, those that it was made from."""
        return dict(read_record(self._home()).get("columns", ()))

    def _home(self) -> Path:
        if (directory := self.chkpt_dir or self.tblog_dir) is None:
            raise SessionError(
                "this session has no files to read; see trainer.config and trainer.history"
            )
        return Path(directory)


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


def session_at(path: str | os.PathLike[str]) -> Path:
    """The directory of the session that a user's path names."""
    given = Path(os.path.abspath(os.path.expanduser(path)))
    if not is_session(given) and (inside := sessions_in(given)):
        names = listed([each.name for each in inside])
        raise SessionError(f"{given} is a directory of sessions; name one of them: {names}")
    return find_session(given.parent, given.name)


def _about(session: Path) -> dict[str, Any]:
    return newest_manifest(session) or read_record(session)


def matching_session(
    root: Path, identity: str, config: Mapping[str, Any], excluded: Collection[str]
) -> str | None:
    """The name of the newest session with checkpoints that has this `identity` and `config`."""
    found = []
    for path in sessions_in(root):
        if path.name not in excluded and LocalStorage(path).names():
            try:
                about = _about(path)
            except SessionError:
                continue
            known = about.get("identities")
            if isinstance(known, list) and identity in known and about.get("config", {}) == config:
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
