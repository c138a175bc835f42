"""The point of another session that a fork starts from. That session is only ever read."""

import os
import shutil
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Self

from trainlib.checkpoint.files import read_manifest, verified
from trainlib.checkpoint.finding import find_session, is_session
from trainlib.checkpoint.session import Session
from trainlib.errors import CheckpointError, SessionError, listed
from trainlib.storage.base import Checksums
from trainlib.storage.layout import (
    MANIFEST,
    PARENT,
    STATE,
    CheckpointName,
    is_state_file,
    name_of_epoch,
)
from trainlib.storage.paths import AnyPath, absolute, is_file, to_path, written_locally
from trainlib.utils.redaction import redacted_text


class StartFrom(NamedTuple):
    """The option `start_from`.

    Attributes:
        location: A session's name or directory, or a checkpoint's directory.
        epoch: A number, "best" or "latest". None if the location was given alone.
    """

    location: str
    epoch: int | str | None

    @classmethod
    def parse(cls, given: Any) -> Self:
        match given:
            case str() | os.PathLike():
                return cls(os.fspath(given), None)
            case [str() | os.PathLike() as session, "best" | "latest" as epoch]:
                return cls(os.fspath(session), epoch)
            case [str() | os.PathLike() as session, Integral() as epoch]:
                return cls(os.fspath(session), int(epoch))
        raise TypeError(
            "start_from must be a session and an epoch, as in ('baseline', 3) or ('baseline', "
            f"'best'), or the path of a checkpoint, not {redacted_text(repr(given))}"
        )

    def __str__(self) -> str:
        """Spell it without its directories, since sessions may be moved."""
        *others, last = self.location.partition("?")[0].replace("\\", "/").rstrip("/").split("/")
        if self.epoch is None and others and CheckpointName.parse(last):
            return redacted_text(f"{others[-1]}, {last}")
        return redacted_text(f"{last}, {'latest' if self.epoch is None else self.epoch}")

    def is_start_of(self, parent: Mapping[str, Any] | None) -> bool:
        """Say whether a session with this parent started here. The parent may be gone by now."""
        if not parent:
            return False
        spellings = (f"{parent['session']}, {parent[key]}" for key in ("checkpoint", "epoch"))
        return str(self) in (parent["start_from"], *spellings)

    def checkpoint(
        self, root: AnyPath | None, storage_options: Mapping[str, Any] | None
    ) -> AnyPath:
        """Find the directory that it names. A session's name is looked for in `root`."""
        path = to_path(self.location, storage_options)
        if self.epoch is None and is_file(path / MANIFEST):
            return absolute(path)
        if self.epoch is None and CheckpointName.parse(path.name):
            raise CheckpointError(f"{path} is no checkpoint, or has been pruned")
        session = Session.at(absolute(find_session(root, path)))
        if self.epoch == "best" or isinstance(self.epoch, int):
            return session.storage.path(session.checkpoint(self.epoch))  # type: ignore[arg-type]
        if not (names := session.resumable()):
            raise SessionError(f"{session.chkpt_dir} has no checkpoint yet")
        return session.storage.path(names[0])


def parent_record(start: StartFrom, checkpoint: AnyPath) -> dict[str, Any]:
    """Return what a fork records of its parent. Raise if that has no training state there."""
    manifest, directory = read_manifest(checkpoint), checkpoint.parent
    if not is_file(checkpoint / STATE):
        if (older := manifest.get(PARENT)) and manifest["step"] <= older["step"]:
            raise CheckpointError(
                f"{checkpoint} has only the weights that {directory.name!r} took from its parent; "
                f"start from that session, {older['session']!r}"
            )
        names = Session.at(directory).storage.state_sizes() if is_session(directory) else {}
        raise CheckpointError(
            f"{checkpoint} has only weights, and no training state to start from; the checkpoints "
            f"that have one are {listed(list(map(str, names)), 30) or 'none'}. To start from the "
            "weights alone, call load_model. chkpt_kwargs={'keep_state': 'all'} keeps every state"
        )
    return {
        "session": directory.name,
        "path": redacted_text(str(directory)),
        "checkpoint": checkpoint.name,
        "epoch": manifest["epoch"],
        "step": manifest["step"],
        "start_from": str(start),
    }


def checkpoints_of(epochs: Iterable[int], start: AnyPath) -> dict[int, str]:
    """Return the names of those of these epochs that the parent had saved by `start`, and has."""
    own = CheckpointName.parse(start.name)
    names = Session.at(start.parent).storage.names() if own else []
    earlier = [name for name in names if own and name <= own and name.kind != "manual"]
    found = {epoch: name_of_epoch(earlier, epoch) for epoch in sorted(epochs)}
    return {epoch: str(name) for epoch, name in found.items() if name}


def copy_weights(checkpoint: AnyPath, entries: Mapping[str, Any], draft: AnyPath) -> Checksums:
    """Copy the files of a manifest's `entries`, but for the training state."""
    sums = {file: each for file, each in entries.items() if not is_state_file(file)}
    for file, expected in sums.items():
        with (
            verified(checkpoint / file, expected) as source,
            written_locally(draft / file) as target,
            source.open("rb") as read,
            target.open("wb") as written,
        ):
            shutil.copyfileobj(read, written)
            written.flush()
            os.fsync(written.fileno())
    return sums
