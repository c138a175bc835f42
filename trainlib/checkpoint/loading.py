"""Read weights and state from a checkpoint or a lone file, in one process. Nothing is written."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainlib.checkpoint.files import load_file, read_files, read_manifest, verified, verify_file
from trainlib.checkpoint.finding import is_session
from trainlib.checkpoint.shards import read_shards
from trainlib.errors import CheckpointError, logger, optional_import
from trainlib.storage.layout import (
    EMA_WEIGHTS,
    FROZEN,
    MANIFEST,
    STATE,
    WEIGHTS,
    CheckpointName,
    DamagedError,
    shard_files,
)
from trainlib.storage.paths import AnyPath, is_dir, is_file, local_copy
from trainlib.utils.plain import Shards
from trainlib.utils.tree import leaves, map_leaves


class Omitted:
    """Stands in a state dict for a tensor that was left out."""

    def __init__(self, crc32: int) -> None:
        self.crc32 = crc32


def with_omitted(files: dict[str, Any]) -> dict[str, Any]:
    """The files as they were read, with each name of frozen.pt back in their state dicts."""
    omitted = {key: Omitted(crc32) for key, crc32 in files.pop(FROZEN, {}).items()}
    for file in files.keys() & {WEIGHTS, EMA_WEIGHTS}:
        files[file].update(omitted)
    return files


class Entries(NamedTuple):
    """A manifest's entries for some files: their own, and those of the files with their shards."""

    files: dict[str, Any]
    shards: dict[str, Any]

    @staticmethod
    def of(checkpoint: AnyPath, files: Collection[str]) -> "Entries":
        listed = read_manifest(checkpoint)["files"]
        return Entries(
            {file: listed[file] for file in (*files, FROZEN) if file in listed},
            {name: listed[name] for file in files for name in shard_files(file, listed)},
        )


def read_checkpoint(checkpoint: AnyPath, *files: str) -> dict[str, Any]:
    """Read those of `files` that the checkpoint was written with, and make each tensor whole."""
    entries = Entries.of(checkpoint, files)
    contents = read_files(checkpoint, entries.files)
    for file, expected in entries.shards.items():
        verify_file(checkpoint / file, expected)
    return with_omitted(with_shards_read(contents, checkpoint, entries, {}))


def with_shards_read(
    contents: Any, checkpoint: AnyPath, entries: Entries, like: Mapping[torch.Size, torch.Tensor]
) -> Any:
    """Put a tensor in place of each `Shards`. One with a shape in `like` is sharded as that is."""

    def read(leaf: Any) -> Any:
        if not isinstance(leaf, Shards):
            return leaf
        if leaf.shape in like:
            tensor = torch.empty_like(like[leaf.shape], dtype=leaf.dtype, requires_grad=False)
        else:
            tensor = torch.empty(leaf.shape, dtype=leaf.dtype)
        read_shards(leaf, tensor, checkpoint, entries.shards)
        return tensor

    return map_leaves(read, contents) if entries.shards else contents


class Latest(NamedTuple):
    """The newest sound checkpoint, the files read from it, and newer ones that are damaged."""

    name: CheckpointName
    files: dict[str, Any]
    damaged: list[CheckpointName]


def read_latest(
    directory: AnyPath,
    newest_first: Iterable[CheckpointName],
    files: Collection[str],
    read: Callable[..., dict[str, Any]] = read_checkpoint,
) -> Latest:
    """Read the first checkpoint in which none of `files` is damaged, and warn of those before."""
    faults: dict[CheckpointName, str] = {}
    for name in newest_first:
        try:
            contents = read(directory / str(name), *files)
        except DamagedError as error:
            faults[name] = str(error)
            continue
        if faults and STATE in files and STATE not in contents:
            continue  # To resume from weights alone would be to start afresh.
        if faults:
            logger.warning("%s; falling back to %s", "; ".join(faults.values()), name)
        return Latest(name, contents, list(faults))
    if not faults:
        raise CheckpointError(f"{directory} has no checkpoint yet")
    raise CheckpointError(
        f"no checkpoint of {directory} is sound: {'; '.join([*faults.values()][:3])}. "
        "Weights that are whole still open with load_model(epoch); to start afresh, use another "
        "session_name"
    )


def is_checkpoint(path: AnyPath) -> bool:
    """Tell a checkpoint's directory from a file. Anything else is an error."""
    if is_file(path):
        return False
    if not is_dir(path):
        raise CheckpointError(
            f"there is no file {path}; pass an epoch's number, 'best', 'latest' or a path"
        )
    if is_session(path):
        raise CheckpointError(f"{path} is a session; use load_model('best', session=...)")
    if not is_file(path / MANIFEST) and not CheckpointName.parse(path.name):
        raise CheckpointError(
            f"{path} has no {MANIFEST}, so it is no checkpoint; name the file of weights in it"
        )
    return True


def manifest_that_lists(path: AnyPath) -> dict[str, Any] | None:
    if CheckpointName.parse(path.parent.name) and is_file(path.parent / MANIFEST):
        manifest = read_manifest(path.parent)
        return manifest if path.name in manifest["files"] else None
    return None


def load_lone(file: AnyPath, expected: Mapping[str, int] | None) -> Any:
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
