"""Writing and reading the single files of a checkpoint, each against its size and checksum."""

import errno
import io
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from trainlib.checkpoint.migrations import current_manifest, current_state
from trainlib.errors import CheckpointError, listed
from trainlib.storage.layout import (
    LARGEST_MANIFEST,
    MANIFEST,
    STATE,
    DamagedError,
    PrunedError,
    is_shard_file,
    parse_manifest,
)
from trainlib.storage.paths import (
    AnyPath,
    RemoteError,
    file_size,
    is_dir,
    is_file,
    local_copy,
    read_range,
    reading,
    written_locally,
)
from trainlib.utils.plain import from_plain, raw_bytes

T = TypeVar("T")

_MOST_LOOKS = 20
_PIECE = 2**18  # Bytes that are still in the processor's cache when their checksum is done.


class Serialised:
    """A file's value, already as the bytes that `torch.save` makes of it."""

    def __init__(self, value: Any) -> None:
        torch.save(value, buffer := io.BytesIO())
        self.content = buffer.getvalue()

    def value(self) -> Any:
        return torch.load(io.BytesIO(self.content), weights_only=True)


def write_file(file: AnyPath, value: Any, on_written: Callable[[int], None]) -> dict[str, int]:
    """Gives its entry in the manifest. The value of a file of shards is a list of tensors."""
    with written_locally(file, lambda: on_written(0)) as path, path.open("wb") as opened:
        summed: Any = _ChecksummingFile(opened, on_written)
        if isinstance(value, Serialised):
            summed.write(value.content)
        elif is_shard_file(file.name):
            for tensor in value:
                summed.write(bytes_of(tensor))
        else:
            _save(value, summed)
        summed.drain()
        opened.flush()
        if path is file:
            os.fsync(opened.fileno())
    return {"bytes": summed.size, "crc32": summed.crc32}


def bytes_of(tensor: Tensor) -> memoryview:
    """Its values in row-major order, copied only if they are not on the CPU in that order."""
    return raw_bytes(tensor.detach().cpu()).numpy().data


def _save(value: Any, summed: Any) -> None:
    try:
        torch.save(value, summed)
    except RuntimeError as error:
        # torch hides a write error, or a second Ctrl-C, behind an error from closing the zip.
        hidden = summed.error or error.__context__
        if not isinstance(hidden, OSError | KeyboardInterrupt | SystemExit):
            raise
        raise hidden from None


class _ChecksummingFile:
    """Takes a file's checksum as torch writes it, so that nothing is held twice or read back.

    Small writes are joined, because each one would hand Python's lock to the training thread.
    """

    def __init__(self, file: BinaryIO, on_written: Callable[[int], None]) -> None:
        self._file = file
        self._on_written = on_written
        self._joined = bytearray()
        self.size = 0
        self.crc32 = 0
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        """`data` is flat bytes."""
        if len(self._joined) + len(data) < _PIECE:
            self._joined += data
            return len(data)
        try:
            self.drain()
            view = memoryview(data)
            for start in range(0, len(view), _PIECE):
                self._write(view[start : start + _PIECE])
        except BaseException as error:
            self.error = self.error or error
            raise
        return len(data)

    def drain(self) -> None:
        joined, self._joined = self._joined, bytearray()
        self._write(joined)

    def _write(self, piece: bytearray | memoryview) -> None:
        self.crc32 = zlib.crc32(piece, self.crc32)
        self._file.write(piece)
        self.size += len(piece)
        self._on_written(len(piece))

    def flush(self) -> None:
        """Nothing: `write_file` does that once."""


@contextmanager
def reading_from_checkpoint(file: AnyPath) -> Iterator[None]:
    """Tell apart a checkpoint that has been pruned, one that lacks the file, and a failed read."""
    try:
        with reading(file):
            yield
    except (FileNotFoundError, RemoteError) as error:
        is_local, is_missing = isinstance(file, Path), isinstance(error, FileNotFoundError)
        if not is_local and not is_missing:
            raise
        # NFS calls a file stale that is deleted while it is open.
        if not (is_dir(file.parent) if is_local else is_file(file.parent / MANIFEST)):
            raise PrunedError(f"{file.parent} is no checkpoint, or has been pruned") from error
        if is_missing and not is_file(file):
            raise DamagedError(f"{file} is missing") from error
        raise RemoteError(f"cannot read {file}: {error.__cause__ or error}") from error


def looking_again(read: Callable[[], T]) -> T:
    """Repeat `read`, which chooses a checkpoint, if a running trainer prunes that meanwhile."""
    for _ in range(_MOST_LOOKS - 1):
        with suppress(PrunedError):
            return read()
    return read()


def read_manifest(checkpoint: AnyPath) -> dict[str, Any]:
    try:
        with reading_from_checkpoint(file := checkpoint / MANIFEST):
            if (size := file_size(file)) > LARGEST_MANIFEST:
                raise ValueError("it is larger than 1 MiB")
            content = read_range(file, 0, size)
        return current_manifest(parse_manifest(content, checkpoint))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not a sound manifest: {error}") from error


def read_files(checkpoint: AnyPath, entries: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    """The files of these entries of the manifest. All are verified before any is loaded."""
    with ExitStack() as stack:
        copies = {
            file: stack.enter_context(verified(checkpoint / file, expected))
            for file, expected in entries.items()
        }
        files = {file: load_file(copy, checkpoint / file) for file, copy in copies.items()}
    return {**files, STATE: current_state(files[STATE])} if STATE in files else files


def verify_file(file: AnyPath, expected: Mapping[str, int]) -> None:
    with verified(file, expected):
        pass


@contextmanager
def verified(file: AnyPath, expected: Mapping[str, int]) -> Iterator[Path]:
    """A local copy that matches its entry in the manifest. `torch.load` checks no sums itself."""
    with ExitStack() as stack:
        with reading_from_checkpoint(file):
            if (size := file_size(file)) != expected["bytes"]:
                raise DamagedError(f"{file} has {size} bytes, not {expected['bytes']}")
            if isinstance(file, Path) and _is_link_out(file):
                raise DamagedError(f"{file} is a link out of its directory")
            path, found = stack.enter_context(local_copy(file)), 0
            with path.open("rb") as opened:
                while piece := opened.read(2**20):
                    found = zlib.crc32(piece, found)
        if found != expected["crc32"]:
            raise DamagedError(
                f"{file} is damaged: its checksum is {found}, not {expected['crc32']}"
            )
        yield path


def _is_link_out(file: Path) -> bool:
    return file.resolve(strict=True).parent != file.parent.resolve(strict=True)


def load_file(path: Path, shown: AnyPath) -> Any:
    """`shown` is the file that `path` is a copy of."""
    try:
        return from_plain(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # A seek in a short file.
            with reading_from_checkpoint(shown):
                raise
        reason, advice = type(error).__name__, "save a state dict, not a pickled object"
        with suppress(Exception):
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                reason = f"it needs {listed(sorted(objects), 4)}"
                advice += ", or allow what you trust with torch.serialization.add_safe_globals"
        raise CheckpointError(
            f"cannot load {shown} as plain tensors and data ({reason}); {advice}"
        ) from error
