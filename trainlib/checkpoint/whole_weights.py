"""A checkpoint's weights as one file that plain torch reads."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal

from trainlib.checkpoint.files import looking_again, write_file
from trainlib.checkpoint.finding import find_session
from trainlib.checkpoint.loading import Omitted, read_checkpoint, read_latest
from trainlib.checkpoint.session import Session
from trainlib.storage.layout import MANIFEST, WEIGHTS, CheckpointName
from trainlib.storage.local import retry_rename
from trainlib.storage.paths import AnyPath, is_file, to_path
from trainlib.utils.plain import to_plain


def join(
    root: AnyPath, source: str, epoch: int | Literal["best", "latest"] | None, output: Path
) -> list[str]:
    """`source` is a checkpoint or a session. Gives the names of frozen weights that it lacks."""
    if CheckpointName.parse(output.absolute().parent.name):
        raise ValueError(f"{output} is inside a checkpoint; write it somewhere else")
    if is_file((path := to_path(source)) / MANIFEST):
        if epoch is not None:
            raise ValueError(f"{source} is one checkpoint, and --epoch goes with a session")
        files = read_checkpoint(path, WEIGHTS)
    else:
        files = looking_again(partial(_read_weights, find_session(root, path), epoch))
    weights = files[WEIGHTS]
    omitted = [key for key, value in weights.items() if isinstance(value, Omitted)]
    for key in omitted:
        del weights[key]
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".{output.name}.new")
    try:
        write_file(draft, to_plain(weights), lambda amount: None)
        retry_rename(partial(os.replace, draft, output))
    finally:
        draft.unlink(missing_ok=True)
    return omitted


def _read_weights(
    directory: AnyPath, epoch: int | Literal["best", "latest"] | None
) -> dict[str, Any]:
    session = Session.at(directory)
    if epoch is None or epoch == "latest":
        return read_latest(directory, session.newest_first(), [WEIGHTS]).files
    return read_checkpoint(session.storage.path(session.checkpoint(epoch)), WEIGHTS)
