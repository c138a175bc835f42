"""Find and read the weights that `load_model`'s arguments name. Every rank must take part."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from trainlib.checkpoint import loading
from trainlib.checkpoint.files import looking_again, read_manifest
from trainlib.checkpoint.finding import find_session, is_session
from trainlib.checkpoint.session import Session, names_by_field
from trainlib.data.tables.features import Features
from trainlib.distributed.reader import CheckpointReader
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, SessionError, optional_import
from trainlib.model.export.metadata import features_in
from trainlib.model.weights.foreign import LoneFile
from trainlib.storage.layout import (
    CHANGED_FIELDS,
    EMA_WEIGHTS,
    FEATURES,
    MANIFEST,
    RECORD,
    WEIGHTS,
    CheckpointName,
    PrunedError,
)
from trainlib.storage.paths import (
    AnyPath,
    RemoteError,
    RemotePath,
    absolute,
    local_copy,
    reading,
    to_path,
)


class Loaded(NamedTuple):
    """The wanted file by its name, if there was one, and the checkpoint or file that was read."""

    files: dict[str, Any]
    source: AnyPath | None


def is_path(epoch: object) -> bool:
    """Whether `load_model`'s first argument names a file or a directory."""
    return isinstance(epoch, str | os.PathLike | RemotePath) and epoch not in ("best", "latest")


class WeightsReader:
    """Reads from a path, or from a session that is given by its directory or lies in `root`."""

    def __init__(
        self, strategy: Strategy, root: AnyPath | None, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._reader, self._comm = CheckpointReader(strategy), strategy.comm
        self._root, self._storage_options = root, storage_options

    def read(self, epoch: Any, session: str | None, monitor: str | None, file: str) -> Loaded:
        if is_path(epoch):
            path = epoch if isinstance(epoch, RemotePath) else to_path(epoch, self._storage_options)
            return Loaded(self._read_path(path, file), absolute(path))
        if self._root is None and session is None:
            raise CheckpointError(
                f"cannot load {epoch!r}: with chkpt_dir=None only a run's best epochs are kept; "
                "load 'best' after training, or name a session's directory"
            )
        found = self._find(session)
        return looking_again(lambda: self._read_epoch(found, epoch, monitor, file))

    def _read_epoch(self, found: Session, epoch: Any, monitor: str | None, file: str) -> Loaded:
        if epoch == "latest":
            name, files, _ = self._reader.read_latest(found, file)
            return Loaded(files, found.storage.path(name))
        if epoch != "best" and (isinstance(epoch, bool) or not isinstance(epoch, Integral)):
            raise TypeError(f"epoch must be a number, 'best', 'latest' or a path, not {epoch!r}")
        path = found.storage.path(self._comm.on_main(lambda: found.checkpoint(epoch, monitor)))
        return Loaded(self._reader.read(path, file), path)

    def _find(self, session: str | None) -> Session:
        named = None if session is None else to_path(session, self._storage_options)
        directory = self._comm.on_main(lambda: str(find_session(self._root, named)))
        return Session.at(to_path(directory, self._storage_options))

    def _read_path(self, path: AnyPath, file: str) -> dict[str, Any]:
        """Read `file` of a checkpoint's directory, or a lone state dict under that name."""
        reader = self._reader
        if self._comm.on_main(lambda: loading.is_checkpoint(path)):
            return reader.read(path, file)
        manifest = self._comm.on_main(lambda: loading.manifest_that_lists(path))
        if manifest and manifest["format"] > 1 and path.name in (WEIGHTS, EMA_WEIGHTS):
            contents = reader.read(path.parent, path.name)[path.name]  # It needs those beside it.
        else:
            expected = manifest and manifest["files"][path.name]
            contents = reader.from_main(lambda: {file: loading.load_lone(path, expected)})[file]
        return {file: LoneFile(contents, wants_ema=file == EMA_WEIGHTS)}


def features_of(source: AnyPath) -> Features:
    """Return those of the weights in a checkpoint or a file, as far as they are recorded."""
    checkpoint = source.parent if source.name in (WEIGHTS, EMA_WEIGHTS) else source
    file, record, changed = checkpoint / MANIFEST, None, frozenset[Any]()
    try:
        if source.name.endswith(".safetensors"):
            with reading(source):
                return _exported_features(source)
        manifest = _manifest_for(checkpoint)
        changed = frozenset(manifest.get(CHANGED_FIELDS, ()))
        if (record := manifest.get(FEATURES)) is None and is_session(checkpoint.parent):
            file, record = checkpoint.parent / RECORD, Session.at(checkpoint.parent).record()
    except RemoteError:
        raise
    except (CheckpointError, SessionError, TypeError, ValueError):
        pass  # None are recorded.
    for key in ("classes", "columns"):  # To pass over a fault would leave other data unaligned.
        names_by_field(record or {}, key, file)
    return replace(Features.from_record(record or {}), changed_fields=changed)


def _manifest_for(checkpoint: AnyPath) -> dict[str, Any]:
    """Return its own, or the session's newest if it has been pruned since its weights were read."""
    try:
        return read_manifest(checkpoint)
    except PrunedError:
        if not CheckpointName.parse(checkpoint.name):
            raise
        return Session.at(checkpoint.parent).newest_manifest() or {}


def _exported_features(file: AnyPath) -> Features:
    with (
        local_copy(file) as path,
        optional_import("safetensors", "this file").safe_open(path, "pt") as opened,
    ):
        return features_in(opened.metadata() or {})
