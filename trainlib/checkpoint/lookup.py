"""Find and read the checkpoint that an epoch, "best", "latest" or a path stands for.

Every rank must call the functions that take a reader.
"""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from trainlib.checkpoint import sessions
from trainlib.checkpoint.files import load_file, read_manifest, verified
from trainlib.checkpoint.foreign import LoneFile
from trainlib.checkpoint.format import (
    EMA_WEIGHTS,
    MANIFEST,
    STATE,
    WEIGHTS,
    CheckpointName,
    DamagedError,
    name_of_epoch,
)
from trainlib.checkpoint.paths import AnyPath, local_copy
from trainlib.checkpoint.reader import CheckpointReader
from trainlib.checkpoint.storage import Storage
from trainlib.errors import CheckpointError, listed, logger, nearest, optional_import
from trainlib.plain import Shards
from trainlib.tree import leaves


class Latest(NamedTuple):
    """The newest sound checkpoint, the files read from it, and newer ones that are damaged."""

    name: CheckpointName
    files: dict[str, Any]
    damaged: list[CheckpointName]


def read_latest(reader: CheckpointReader, storage: Storage, *files: str) -> Latest:
    """Fall back, with a warning, from checkpoints in which one of `files` is damaged."""
    faults: dict[CheckpointName, str] = {}
    for name in reader.comm.on_main(lambda: sessions.newest_first(storage)):
        try:
            contents = reader.read(storage.path(name), *files)
        except DamagedError as error:
            faults[name] = str(error)
            continue
        if faults and STATE in files and STATE not in contents:
            continue  # To resume from weights alone would be to start afresh.
        if faults:
            logger.warning("%s; falling back to %s", "; ".join(faults.values()), name)
        return Latest(name, contents, list(faults))
    if not faults:
        raise CheckpointError(f"{storage.directory} has no checkpoint yet")
    raise CheckpointError(
        f"no checkpoint of {storage.directory} is sound: {'; '.join([*faults.values()][:3])}. "
        "Weights that are whole still open with load_model(epoch); to start afresh, use another "
        "session_name"
    )


def saved_epoch(storage: Storage, epoch: int) -> CheckpointName:
    names = storage.names()
    if found := name_of_epoch(names, epoch):
        return found
    saved = sorted({name.number for name in names if name.kind != "step"})
    raise CheckpointError(
        f"epoch {epoch} was not saved in {storage.directory}, or has been pruned; "
        f"the saved epochs are {listed(saved, 30)}"
    )


def best_epoch(bests: Mapping[str, Any], monitor: str | None) -> int:
    if not bests:
        raise CheckpointError(
            "no epoch is the best: nothing was monitored, or no score was finite; load 'latest'"
        )
    if monitor is not None and monitor not in bests:
        raise ValueError(f"there is no best by {monitor!r}; {nearest(monitor, bests)}")
    return int(bests[monitor or next(iter(bests))]["epoch"])


def is_path(epoch: object) -> bool:
    """Whether `load_model`'s first argument names a file or a directory."""
    return isinstance(epoch, str | os.PathLike) and epoch not in ("best", "latest")


def read_from_disk(
    reader: CheckpointReader,
    root: AnyPath | None,
    session: str | None,
    epoch: object,
    monitor: str | None,
    file: str,
) -> dict[str, Any]:
    """`file` of the checkpoint that these arguments of `load_model` name, if it has that file."""
    if is_path(epoch):
        return _read_path(reader, reader.path(epoch), file)
    if root is None and session is None:
        raise CheckpointError(
            f"cannot load {epoch!r}: with chkpt_dir=None only a run's best epochs are kept; "
            "load 'best' after training, or name a session's directory"
        )
    named = None if session is None else reader.path(session)
    storage = sessions.storage_at(reader.locate(lambda: sessions.find_session(root, named)))
    if epoch == "latest":
        return read_latest(reader, storage, file).files
    if epoch == "best":
        bests = reader.comm.on_main(lambda: sessions.read_bests(storage.directory))
        epoch = best_epoch(bests, monitor)
    if isinstance(epoch, bool) or not isinstance(epoch, Integral):
        raise TypeError(f"epoch must be a number, 'best', 'latest' or a path, not {epoch!r}")
    return read_epoch(reader, storage, int(epoch), file)


def read_epoch(
    reader: CheckpointReader, storage: Storage, epoch: int, *files: str
) -> dict[str, Any]:
    name = reader.comm.on_main(lambda: saved_epoch(storage, epoch))
    return reader.read(storage.path(name), *files)


def _read_path(reader: CheckpointReader, path: AnyPath, file: str) -> dict[str, Any]:
    """`file` of a checkpoint's directory, or a lone state dict under that name."""
    if reader.comm.on_main(lambda: _is_checkpoint(path)):
        return reader.read(path, file)
    manifest = reader.comm.on_main(lambda: _manifest_that_lists(path))
    if manifest and manifest["format"] > 1 and path.name in (WEIGHTS, EMA_WEIGHTS):
        contents = reader.read(path.parent, path.name)[path.name]  # It needs the files beside it.
    else:
        expected = manifest and manifest["files"][path.name]
        contents = reader.from_main(lambda: {WEIGHTS: _load_lone(path, expected)})[WEIGHTS]
    return {file: LoneFile(contents, wants_ema=file == EMA_WEIGHTS)}


def _is_checkpoint(path: AnyPath) -> bool:
    """False for a file. Anything else is an error."""
    if path.is_file():
        return False
    if not path.is_dir():
        raise CheckpointError(
            f"there is no file {path}; pass an epoch's number, 'best', 'latest' or a path"
        )
    if sessions.is_session(path):
        raise CheckpointError(f"{path} is a session; use load_model('best', session=...)")
    if not (path / MANIFEST).exists() and not CheckpointName.parse(path.name):
        raise CheckpointError(
            f"{path} has no {MANIFEST}, so it is no checkpoint; name the file of weights in it"
        )
    return True


def _manifest_that_lists(path: AnyPath) -> dict[str, Any] | None:
    if CheckpointName.parse(path.parent.name) and (path.parent / MANIFEST).is_file():
        manifest = read_manifest(path.parent)
        return manifest if path.name in manifest["files"] else None
    return None


def _load_lone(file: AnyPath, expected: Mapping[str, int] | None) -> Any:
    with verified(file, expected) if expected else local_copy(file) as path:
        contents = (
            _load_safetensors(path) if path.suffix == ".safetensors" else load_file(path, file)
        )
    if any(isinstance(leaf, Shards) for leaf in leaves(contents)):
        raise CheckpointError(
            f"{file} is part of a sharded checkpoint; give the directory with all of its files"
        )
    return contents


def _load_safetensors(path: Path) -> Any:
    load = optional_import("safetensors.torch", "this file").load_file
    try:
        return load(path)
    except Exception as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
