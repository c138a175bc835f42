"""The public part of the format: a checkpoint's name, its files and its manifest.

docs/format.md describes the same for users. What state.pt holds is in `schema`.
"""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from trainlib.errors import CheckpointError
from trainlib.utils.tree import map_leaves

FORMAT = 2  # The newest. A checkpoint that format 1 can hold is written in format 1.
RECORD, HISTORY, CALLS = "session.json", "history.jsonl", "calls.jsonl"
MANIFEST, WEIGHTS, EMA_WEIGHTS, STATE = "manifest.json", "weights.pt", "ema.pt", "state.pt"
FROZEN = "frozen.pt"
FEATURES = "features"  # The entry of a manifest that names the columns and classes of the weights.
CHANGED_FIELDS = "changed_fields"  # That which lists the fields whose columns they take changed.
PARENT = "parent"  # That which says where a fork has started.
LARGEST_MANIFEST = 2**20
PROBE = re.compile(r"\.probe(-\w{8})?", re.ASCII)  # The names with which a directory is tried out.

_REQUIRED_FIELDS = {"epoch": int, "step": int, "time": str, "identities": list}
_NAME = re.compile(r"(\d{6,})-(epoch|partial|step|manual)-(\d+)", re.ASCII)
_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_SHARD_FILE = re.compile(r"(weights|state)-\d+\.bin", re.ASCII)


class DamagedError(CheckpointError):
    """The checkpoint is not as it was written, so a resume may fall back to an earlier one."""


class PrunedError(CheckpointError):
    """The checkpoint is gone, so a reader may look for the one that has taken its place."""


class CheckpointName(NamedTuple):
    """The parts of a name such as "000003-epoch-2". Names sort from oldest to newest.

    Attributes:
        serial: Rises with each save.
        kind: "epoch", "partial", "step" or "manual".
        number: The step for the kind "step", and otherwise the epoch.
    """

    serial: int
    kind: str
    number: int

    def __str__(self) -> str:
        return f"{self.serial:06d}-{self.kind}-{self.number}"

    @staticmethod
    def parse(text: str) -> CheckpointName | None:
        found = _NAME.fullmatch(text)
        name = found and CheckpointName(int(found[1]), found[2], int(found[3]))
        return name if name and str(name) == text else None


def name_of_epoch(names: Iterable[CheckpointName], epoch: int) -> CheckpointName | None:
    """The checkpoint that an epoch's number stands for: the newest of the most complete kind."""
    kinds = ("manual", "partial", "epoch")
    found = [name for name in names if name.number == epoch and name.kind in kinds]
    return max(found, key=lambda name: (kinds.index(name.kind), name.serial), default=None)


def shard_file(file: str, rank: int) -> str:
    """The file with one rank's shards of the tensors of `file`."""
    return f"{file.removesuffix('.pt')}-{rank}.bin"


def shard_files(file: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that hold shards of the tensors of `file`."""
    prefix = f"{file.removesuffix('.pt')}-"
    return [name for name in names if is_shard_file(name) and name.startswith(prefix)]


def is_shard_file(name: str) -> bool:
    return _SHARD_FILE.fullmatch(name) is not None


def is_state_file(name: str) -> bool:
    return name == STATE or bool(shard_files(STATE, [name]))


def is_own_file(name: str) -> bool:
    """Whether trainlib may have written it into a checkpoint's directory."""
    return name in (MANIFEST, WEIGHTS, EMA_WEIGHTS, STATE, FROZEN) or is_shard_file(name)


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(leaf: Any) -> Any:
        return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

    return json.dumps(map_leaves(finite, value), indent=indent) + "\n"


def manifest_text(about: Mapping[str, Any], files: Mapping[str, Mapping[str, int]]) -> str:
    """`files` gives each file's "bytes" and "crc32"."""
    version = 2 if FROZEN in files or any(map(is_shard_file, files)) else 1
    manifest = {"format": version, **about, "files": files}
    return json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1)


def parse_manifest(content: bytes, location: object) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged, and `CheckpointError` if its format is too new."""
    manifest = json.loads(content)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no format number")
    if version > FORMAT:
        raise CheckpointError(
            f"{location} has format {version}, and this trainlib reads up to {FORMAT}; "
            "upgrade trainlib"
        )
    _check_files(manifest.get("files"))
    for key, kind in _REQUIRED_FIELDS.items():
        if type(manifest.get(key)) is not kind:
            raise ValueError(f"its {key!r} is missing, or is no {kind.__name__}")
    if not are_valid_bests(manifest.get("best")):
        raise ValueError("its 'best' does not give an epoch and a value for each monitor")
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise ValueError("its own checksum does not match")
    return dict(manifest)


def are_valid_bests(bests: object) -> bool:
    return isinstance(bests, dict) and all(
        isinstance(best, dict)
        and type(best.get("epoch")) is int
        and type(best.get("value")) in (int, float)
        for best in bests.values()
    )


def _check_files(files: object) -> None:
    if not isinstance(files, dict) or WEIGHTS not in files:
        raise ValueError(f"it does not list {WEIGHTS}")
    for name, sums in files.items():
        if not _FILE_NAME.fullmatch(name):
            raise ValueError(f"it names {name!r}, which is not a file in its own directory")
        if not isinstance(sums, dict) or sums.keys() != {"bytes", "crc32"}:
            raise ValueError(f"it has no size and checksum for {name!r}")


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
