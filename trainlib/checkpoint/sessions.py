"""Sessions on disk: naming and finding them, and reading their session.json and history.jsonl."""

import json
import math
import os
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.format import HISTORY, RECORD, STATE, CheckpointName, are_valid_bests
from trainlib.checkpoint.history import History
from trainlib.checkpoint.local import LocalStorage
from trainlib.checkpoint.migrations import current_record
from trainlib.checkpoint.paths import AnyPath, RemoteError, to_path
from trainlib.checkpoint.remote import RemoteStorage
from trainlib.checkpoint.storage import Storage
from trainlib.errors import CheckpointError, SessionError, listed, nearest
from trainlib.redaction import redacted_text
from trainlib.tree import map_leaves

_PATHS = "paths and their options"  # No attribute has such a name.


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
    def open(
        path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> "Session":
        """The session in a directory such as "chkpt/baseline", or at a URL. It needs no estimator.

        `storage_options` are for fsspec. A pickle of the session leaves them out.
        """
        found = session_at(to_path(path, storage_options))
        return session_in(found.name, found, None)

    def __repr__(self) -> str:
        return redacted_text(
            f"Session(name={self.name!r}, chkpt_dir={self.chkpt_dir!r}, "
            f"tblog_dir={self.tblog_dir!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != _PATHS}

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

    def _home(self) -> AnyPath:
        if (directory := next(filter(None, directories_of(self)), None)) is None:
            raise SessionError(
                "this session has no files to read; see trainer.config and trainer.history"
            )
        return directory


def session_in(name: str, chkpt_dir: AnyPath | None, tblog_dir: AnyPath | None) -> Session:
    """A session that remembers how its directories are reached, though no field shows that."""
    session = Session(name, *(str(each) if each else None for each in (chkpt_dir, tblog_dir)))
    object.__setattr__(session, _PATHS, (chkpt_dir, tblog_dir))
    return session


def directories_of(session: Session) -> tuple[AnyPath | None, ...]:
    """Its `chkpt_dir` and its `tblog_dir`."""
    given = session.chkpt_dir, session.tblog_dir
    return vars(session).get(_PATHS) or tuple(to_path(each) if each else None for each in given)


def storage_at(directory: AnyPath) -> Storage:
    return LocalStorage(directory) if isinstance(directory, Path) else RemoteStorage(directory)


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


def is_session(path: AnyPath) -> bool:
    with suppress(OSError):
        if (path / RECORD).is_file():
            return True
        # The names come first, so that a whole bucket is never listed.
        inside = path.iterdir() if path.is_dir() else ()
        is_likely = any(CheckpointName.parse(each.name) for each in inside)
        return is_likely and bool(storage_at(path).names())
    return False


def sessions_in(root: AnyPath | None) -> list[AnyPath]:
    inside: Iterable[AnyPath] = root.iterdir() if root and root.is_dir() else ()
    return sorted(filter(is_session, inside), key=lambda path: path.name)


def find_session(root: AnyPath | None, session: AnyPath | None) -> AnyPath:
    """A session's directory, from its name or its path; with neither, the only one there is."""
    if session is not None:
        is_name = isinstance(session, Path) and not session.is_absolute()
        for path in (root / str(session) if root and is_name else None, session):
            if path is not None and is_session(path):
                return path
    names = [path.name for path in sessions_in(root)]
    if session is not None:
        raise SessionError(f"no session {str(session)!r} in {root}; {nearest(session, names)}")
    if root is None or len(names) != 1:
        raise SessionError(f"name a session: {root} holds {len(names)} of them ({listed(names)})")
    return root / names[0]


def session_at(given: AnyPath) -> AnyPath:
    """The directory of the session that a user's path names."""
    if isinstance(given, Path):
        given = Path(os.path.abspath(given.expanduser()))
    if is_session(given):
        return given
    if inside := sessions_in(given):
        names = listed([each.name for each in inside])
        raise SessionError(f"{given} is a directory of sessions; name one of them: {names}")
    names = nearest(given.name, [path.name for path in sessions_in(given.parent)])
    raise SessionError(f"no session {given.name!r} in {given.parent}; {names}")


def _about(session: AnyPath) -> dict[str, Any]:
    return newest_manifest(session) or read_record(session)


def sessions_with(
    root: AnyPath, identities: Collection[str], excluded: Collection[str]
) -> dict[str, dict[str, Any]]:
    """By name, the newest manifest of each session that has one of these `identities`."""
    found = {}
    for path in sessions_in(root):
        if path.name not in excluded and storage_at(path).names():
            try:
                about = _about(path)
            except SessionError:
                continue
            known = about.get("identities")
            if isinstance(known, list) and any(each in known for each in identities):
                found[path.name] = about
    return found


def read_record(session: AnyPath) -> dict[str, Any]:
    try:
        record = json.loads((session / RECORD).read_bytes())
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise SessionError(f"cannot read {session / RECORD}: {error}") from error
    return current_record(record)


def read_history(session: AnyPath) -> History:
    file, rows = session / HISTORY, []
    try:
        text = file.read_bytes().decode("utf-8-sig") if file.exists() else ""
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


def newest_first(storage: Storage) -> list[CheckpointName]:
    """Checkpoints of weights alone come last, because they mark no point of the training."""

    def has_weights_alone(name: CheckpointName) -> bool:
        manifest = _sound_manifest(storage.path(name)) if name.kind == "manual" else None
        return manifest is not None and STATE not in manifest["files"]

    return sorted(storage.names(), key=lambda name: (has_weights_alone(name), -name.serial))


def newest_manifest(session: AnyPath) -> dict[str, Any] | None:
    """That of the newest checkpoint whose manifest is sound."""
    storage = storage_at(session)
    manifests = (_sound_manifest(storage.path(name)) for name in newest_first(storage))
    return next(filter(None, manifests), None)


def _sound_manifest(checkpoint: AnyPath) -> dict[str, Any] | None:
    try:
        return read_manifest(checkpoint)
    except RemoteError:
        raise
    except CheckpointError:
        return None


def read_bests(session: AnyPath) -> dict[str, Any]:
    """Each monitor's best epoch and value, as of the newest checkpoint."""
    if manifest := newest_manifest(session):
        return dict(manifest["best"])
    with suppress(SessionError):
        if are_valid_bests(bests := read_record(session).get("best", {})):
            return dict(bests)
    return {}
