"""Find and read the checkpoint that an epoch, "best", "latest" or a path stands for."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from trainlib.checkpoint import sessions
from trainlib.checkpoint.foreign import LoneFile
from trainlib.checkpoint.format import (
    EMA_WEIGHTS,
    MANIFEST,
    STATE,
    CheckpointName,
    DamagedError,
    name_of_epoch,
)
from trainlib.checkpoint.storage import (
    LocalStorage,
    load_file,
    read_checkpoint,
    read_manifest,
    verify_file,
)
from trainlib.errors import CheckpointError, listed, logger, nearest, optional_import


class Latest(NamedTuple):
    """The newest sound checkpoint, the files read from it, and newer ones that are damaged."""

    name: CheckpointName
    files: dict[str, Any]
    damaged: list[CheckpointName]


def read_latest(storage: LocalStorage, *files: str) -> Latest:
    """Fall back, with a warning, from checkpoints in which one of `files` is damaged."""
    faults: dict[CheckpointName, str] = {}
    for name in sessions.newest_first(storage):
        try:
            contents = storage.read(name, *files)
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


def saved_epoch(storage: LocalStorage, epoch: int) -> CheckpointName:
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


def read_from_disk(
    root: Path | None, session: str | None, epoch: object, monitor: str | None, file: str
) -> dict[str, Any]:
    """`file` of the checkpoint that these arguments of `load_model` name, if it has that file."""
    if isinstance(epoch, str | os.PathLike) and epoch not in ("best", "latest"):
        return _read_path(Path(epoch), file)
    if root is None and session is None:
        raise CheckpointError(
            f"cannot load {epoch!r}: with chkpt_dir=None only a run's best epochs are kept; "
            "load 'best' after training, or name a session's directory"
        )
    storage = LocalStorage(sessions.find_session(root, session))
    if epoch == "latest":
        return read_latest(storage, file).files
    if epoch == "best":
        epoch = best_epoch(sessions.read_bests(storage.directory), monitor)
    if isinstance(epoch, bool) or not isinstance(epoch, Integral):
        raise TypeError(f"epoch must be a number, 'best', 'latest' or a path, not {epoch!r}")
    return storage.read(saved_epoch(storage, int(epoch)), file)


def _read_path(path: Path, file: str) -> dict[str, Any]:
    """`file` of a checkpoint's directory, or a lone state dict under that name."""
    if path.is_dir():
        if sessions.is_session(path):
            raise CheckpointError(f"{path} is a session; use load_model('best', session=...)")
        if not (path / MANIFEST).exists() and not CheckpointName.parse(path.name):
            raise CheckpointError(
                f"{path} has no {MANIFEST}, so it is no checkpoint; name the file of weights in it"
            )
        return read_checkpoint(path, file)
    if not path.is_file():
        raise CheckpointError(
            f"there is no file {path}; pass an epoch's number, 'best', 'latest' or a path"
        )
    if (path.parent / MANIFEST).is_file() and CheckpointName.parse(path.parent.name):
        listed_files = read_manifest(path.parent)["files"]
        if path.name in listed_files:
            verify_file(path, listed_files[path.name])
    contents = _load_safetensors(path) if path.suffix == ".safetensors" else load_file(path)
    return {file: LoneFile(contents, wants_ema=file == EMA_WEIGHTS)}


def _load_safetensors(path: Path) -> Any:
    load = optional_import("safetensors.torch", "this file").load_file
    try:
        return load(path)
    except Exception as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
