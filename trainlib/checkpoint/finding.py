"""Name a session's directory, and find it again by its name or its path."""

import os
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from trainlib.errors import SessionError, listed, nearest
from trainlib.storage.base import Storage
from trainlib.storage.layout import RECORD, CheckpointName
from trainlib.storage.local import LocalStorage
from trainlib.storage.paths import AnyPath, RemoteError, is_dir, is_file, reading
from trainlib.storage.remote import RemoteStorage


def storage_at(directory: AnyPath) -> Storage:
    return LocalStorage(directory) if isinstance(directory, Path) else RemoteStorage(directory)


def check_session_name(name: object, what: str = "session_name") -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {name!r}")
    forbidden = '/\\:*?"<>|' if os.name == "nt" else "/\\"
    odd = any(character in forbidden for character in name) or not name.isprintable()
    if odd or not name.strip(". ") or len(name.encode()) > 200:
        raise ValueError(
            f"{what} {name!r} must be one directory's name: printable, "
            "without slashes, not only dots, and at most 200 bytes"
        )


def new_session_name() -> str:
    # UTC and microseconds, so that names sort by time across a change of the clocks.
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


def is_session(path: AnyPath) -> bool:
    try:
        if is_file(path / RECORD):
            return True
        # The names come first, so that a whole bucket is never listed.
        is_likely = any(CheckpointName.parse(each.name) for each in _inside(path))
        return is_likely and bool(storage_at(path).names())
    except RemoteError as error:
        if isinstance(path, Path) and isinstance(error.__cause__, PermissionError):
            return False  # It is someone else's, as lost+found is.
        raise


def sessions_in(root: AnyPath | None) -> list[AnyPath]:
    return sorted(filter(is_session, _inside(root) if root else ()), key=lambda path: path.name)


def _inside(path: AnyPath) -> list[AnyPath]:
    with suppress(FileNotFoundError), reading(path):
        return list(path.iterdir()) if is_dir(path) else []
    return []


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
