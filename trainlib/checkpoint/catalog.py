"""Read what is on disk: sessions, their records and their checkpoints. Nothing here writes."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlib.checkpoint import checkpoint
from trainlib.checkpoint.checkpoint import MANIFEST, STATE, DamagedError, Entry
from trainlib.checkpoint.history import History
from trainlib.errors import CheckpointError, SessionError, listed, logger, nearest

RECORD, ROWS = "session.json", "history.jsonl"


def is_session(path: Path) -> bool:
    with suppress(OSError):
        return (path / RECORD).is_file() or bool(checkpoint.entries(path))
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


def read_record(session: Path) -> dict[str, Any]:
    try:
        record = json.loads((session / RECORD).read_bytes())
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise SessionError(f"cannot read {session / RECORD}: {error}") from error
    return record


def read_history(session: Path) -> History:
    history = History(name=session.name)
    try:
        text = (session / ROWS).read_text("utf-8-sig") if (session / ROWS).exists() else ""
        for line in filter(str.strip, text.splitlines(keepends=True)):
            try:
                row = json.loads(line)
            except ValueError:
                if line.endswith("\n"):
                    raise
                break  # A running session is in the middle of this line.
            if not all(type(row.get(name)) is int for name in ("epoch", "step")):
                raise ValueError("a row lacks its epoch or step")
            history._append({k: math.nan if v is None else v for k, v in row.items()})
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise SessionError(f"cannot read {session / ROWS}: {error}") from error
    history.best_epoch = next((best["epoch"] for best in read_bests(session).values()), None)
    return history


def manifests(session: Path) -> Iterator[dict[str, Any]]:
    """The manifests that can be read, newest first."""
    for entry in reversed(checkpoint.entries(session)):
        with suppress(CheckpointError):
            yield checkpoint.read_manifest(session / entry.name)


def read_bests(session: Path) -> dict[str, Any]:
    """Each monitor's best epoch and value, as of the newest checkpoint."""
    for manifest in manifests(session):
        return dict(manifest["best"])
    with suppress(SessionError):
        if checkpoint.are_bests(bests := read_record(session).get("best", {})):
            return dict(bests)
    return {}


def matching_session(root: Path, identity: str, excluded: set[str]) -> str | None:
    """The name of the newest session that has checkpoints and has trained this `identity`."""
    found = []
    for path in sessions_in(root):
        if path.name not in excluded and checkpoint.entries(path):
            about = next(manifests(path), None)
            with suppress(SessionError):
                about = about or read_record(path)
            known = about.get("identities") if about else None
            if about and isinstance(known, list) and identity in known:
                found.append((str(about.get("time", "")), path.name))
    return max(found)[1] if found else None


def entry_of_epoch(entries: Sequence[Entry], epoch: int) -> Entry | None:
    for kind in ("epoch", "partial", "manual"):
        for entry in reversed(entries):
            if (entry.kind, entry.number) == (kind, epoch):
                return entry
    return None


def checkpoint_of_epoch(session: Path, epoch: int) -> Path:
    entries = checkpoint.entries(session)
    if entry := entry_of_epoch(entries, epoch):
        return session / entry.name
    saved = sorted({entry.number for entry in entries if entry.kind != "step"})
    raise CheckpointError(
        f"epoch {epoch} was not saved in {session}, or has been pruned; "
        f"the saved epochs are {listed(saved, 30)}"
    )


def read_newest(session: Path, *names: str) -> tuple[Entry, dict[str, Any]]:
    """The newest checkpoint whose files `names` are sound, and their contents."""
    faults: list[str] = []
    for entry in reversed(checkpoint.entries(session)):
        try:
            contents = checkpoint.read(session / entry.name, *names)
        except DamagedError as error:
            faults.append(str(error))
            continue
        if faults and STATE in names and STATE not in contents:
            continue  # Saved before any training: to go back there would be to start afresh.
        if faults:
            logger.warning("%s; falling back to %s", "; ".join(faults), entry.name)
        return entry, contents
    if not faults:
        raise CheckpointError(f"{session} has no checkpoint yet")
    raise CheckpointError(
        f"no checkpoint of {session} is sound: {'; '.join(faults[:3])}. Weights that are whole "
        "still open with load_model(epoch); to start afresh, use another session_name"
    )


def read_path(path: Path, name: str) -> dict[str, Any]:
    """The file `name` of a checkpoint's directory, or a lone state dict under that name."""
    if path.is_dir():
        if is_session(path):
            raise CheckpointError(f"{path} is a session; use load_model('best', session=...)")
        return checkpoint.read(path, name)
    if not path.is_file():
        raise CheckpointError(
            f"there is no file {path}; pass an epoch's number, 'best', 'latest' or a path"
        )
    if (path.parent / MANIFEST).is_file() and Entry.parse(path.parent.name):
        manifest = checkpoint.read_manifest(path.parent)
        if path.name in manifest["files"]:
            checkpoint.verify_file(path.parent, manifest, path.name)
    return {name: checkpoint.load_file(path)}


def checkpoint_path(session: Path, epoch: object) -> str | None:
    """The directory of an epoch's checkpoint, or of the "latest", if there is one."""
    entries = checkpoint.entries(session) if session.is_dir() else []
    entry = entry_of_epoch(entries, epoch) if isinstance(epoch, int) else None
    entry = entries[-1] if entries and epoch == "latest" else entry
    return None if entry is None else str(session / entry.name)
