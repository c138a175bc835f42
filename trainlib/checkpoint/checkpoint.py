"""One checkpoint: a directory of files and a manifest, committed by a rename."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from trainlib.checkpoint.files import sync_directory, write_durably
from trainlib.checkpoint.plain import plain, revived
from trainlib.errors import CheckpointError

FORMAT = 1
MANIFEST, WEIGHTS, AVERAGE, STATE = "manifest.json", "weights.pt", "ema.pt", "state.pt"
DRAFT = ".draft-"
_LARGEST_MANIFEST = 2**20
_FIELDS = {"epoch": int, "step": int, "time": str, "identities": list}
_NAME = re.compile(r"(\d{6,})-(epoch|partial|step|manual)-(\d+)", re.ASCII)
_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class DamagedError(CheckpointError):
    """The checkpoint is not as it was written, so an earlier one may stand in for it."""


class Entry(NamedTuple):
    """A checkpoint's name. `number` is a step for the kind "step", and otherwise an epoch."""

    serial: int
    kind: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.serial:06d}-{self.kind}-{self.number}"

    @staticmethod
    def parse(name: str) -> "Entry | None":
        found = _NAME.fullmatch(name)
        entry = found and Entry(int(found[1]), found[2], int(found[3]))
        return entry if entry and entry.name == name else None


def entries(session: Path) -> list[Entry]:
    """A session's checkpoints, oldest first."""
    found = (Entry.parse(path.name) for path in session.iterdir() if path.is_dir())
    return sorted(entry for entry in found if entry)


class _Summing:
    """Sums a file as torch writes it, so that nothing is held twice or read back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.sum = {"bytes": 0, "crc32": 0}
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            # In pieces, so that the bytes are still in the processor's cache when written.
            for start in range(0, len(view), 2**18):
                piece = view[start : start + 2**18]
                self.sum["crc32"] = zlib.crc32(piece, self.sum["crc32"])
                self._file.write(piece)
        except BaseException as error:
            self.error = self.error or error
            raise
        self.sum["bytes"] += len(view)
        return len(view)

    def flush(self) -> None:
        self._file.flush()


def write(path: Path, contents: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    """Afterwards `path` is whole and durable, or does not exist."""
    ready = {name: plain(value, name) for name, value in contents.items()}
    draft = path.with_name(DRAFT + path.name)
    try:
        draft.mkdir()
        files = {name: _write_file(draft / name, value) for name, value in ready.items()}
        manifest = {"format": FORMAT, **about, "files": files}
        write_durably(draft / MANIFEST, json.dumps({**manifest, "crc32": _sum(manifest)}, indent=1))
        sync_directory(draft)
        draft.rename(path)
        sync_directory(path.parent)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are untouched; "
            "once there is room and permission, call save_model or train again"
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_file(path: Path, value: Any) -> dict[str, int]:
    with path.open("xb") as file:
        summing: Any = _Summing(file)
        try:
            torch.save(value, summing)
        except RuntimeError as error:
            # torch hides a write error, or a second Ctrl-C, behind an error from closing the zip.
            hidden = summing.error or error.__context__
            if not isinstance(hidden, OSError | KeyboardInterrupt | SystemExit):
                raise
            raise hidden from None
        file.flush()
        os.fsync(file.fileno())
    return dict(summing.sum)


def _sum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_MANIFEST:
            raise ValueError("it is missing, or larger than 1 MiB")
        manifest = json.loads(file.read_bytes())
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format number")
        if version > FORMAT:
            raise CheckpointError(
                f"{path} has format {version}, and this trainlib reads up to "
                f"{FORMAT}; upgrade trainlib"
            )
        _check_manifest(manifest)
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not a sound manifest: {error}") from error
    return dict(manifest)


def _check_manifest(manifest: dict[str, Any]) -> None:
    files = manifest.get("files")
    if not isinstance(files, dict) or WEIGHTS not in files:
        raise ValueError(f"it does not list {WEIGHTS}")
    for name, sums in files.items():
        if not _FILE_NAME.fullmatch(name):
            raise ValueError(f"it names {name!r}, which is not a file in its own directory")
        if not isinstance(sums, dict) or sums.keys() != {"bytes", "crc32"}:
            raise ValueError(f"it has no size and checksum for {name!r}")
    for key, kind in _FIELDS.items():
        if type(manifest.get(key)) is not kind:
            raise ValueError(f"its {key!r} is missing, or is no {kind.__name__}")
    if not are_bests(manifest.get("best")):
        raise ValueError("its 'best' does not give an epoch and a value for each monitor")
    if manifest.pop("crc32", None) != _sum(manifest):
        raise ValueError("its own checksum does not match")


def are_bests(bests: object) -> bool:
    return isinstance(bests, dict) and all(
        isinstance(best, dict)
        and type(best.get("epoch")) is int
        and type(best.get("value")) in (int, float)
        for best in bests.values()
    )


def verify_file(path: Path, manifest: Mapping[str, Any], name: str) -> None:
    file, expected = path / name, manifest["files"][name]
    try:
        if not file.is_file() or file.resolve().parent != path.resolve():
            raise DamagedError(f"{file} is missing, or is a link out of its directory")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise DamagedError(f"{file} has {size} bytes, not {expected['bytes']}")
        found = 0
        with file.open("rb") as opened:  # torch.load does not check the zip's own sums.
            while piece := opened.read(2**20):
                found = zlib.crc32(piece, found)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from error
    if found != expected["crc32"]:
        raise DamagedError(f"{file} is damaged: its checksum is {found}, not {expected['crc32']}")


def read(path: Path, *names: str) -> dict[str, Any]:
    """Those of the files `names` that the checkpoint was written with, verified first."""
    manifest = read_manifest(path)
    present = [name for name in names if name in manifest["files"]]
    for name in present:
        verify_file(path, manifest, name)
    return {name: load_file(path / name) for name in present}


def load_file(path: Path) -> Any:
    try:
        return revived(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise CheckpointError(
            f"cannot load {path} as plain tensors and data ({type(error).__name__}); "
            "save a state dict, not a pickled object"
        ) from error
