"""Paths on this machine and fsspec URLs, with the few operations that sessions need of both."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from trainlib.errors import first_line
from trainlib.storage.connection import Call, Connection
from trainlib.storage.connection import RemoteError as RemoteError
from trainlib.storage.owners import scratch_directory
from trainlib.utils.background import cancelled_by
from trainlib.utils.redaction import redacted_text, unless_secret

T = TypeVar("T")

RETRY_SECONDS = 120.0
FILE_ERRORS = (OSError, RemoteError)
_URL = re.compile(r"[a-z][a-z0-9+]+(?=://|::)", re.IGNORECASE)
_FLATTENED_URL = re.compile(r"([a-z][a-z0-9+]+):[/\\]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass(frozen=True, eq=False, repr=False)
class RemotePath:
    """A URL, with those methods of `Path` that an object store can offer.

    It prints as the URL alone, and so never shows its storage options. `str` keeps a password in
    the URL, so that the text can be opened again; messages and `repr` hide it.
    """

    _connection: Connection
    _url: str
    _key: str
    _patient: bool = True
    _guard: Callable[[], None] | None = None

    def __str__(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return f"RemotePath({redacted_text(self._url)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def __truediv__(self, name: str) -> RemotePath:
        return replace(self, _url=f"{self._url}/{name}", _key=f"{self._key}/{name}")

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        if self._url.rpartition("/")[0].endswith(":/"):
            return self
        return replace(self, _url=self._url.rpartition("/")[0], _key=self._key.rpartition("/")[0])

    @property
    def is_in_repository(self) -> bool:
        """Whether each write would be a commit on the Hugging Face Hub."""
        return "hf" in self._connection.protocols and not self._key.startswith("buckets/")

    def once(self) -> RemotePath:
        """The same path, whose requests fail soon in an outage."""
        return replace(self, _patient=False)

    def guarded(self, guard: Callable[[], None]) -> RemotePath:
        """The same path, at and below which `guard` is called before each try of a change."""
        return replace(self, _guard=guard)

    def _request(self, action: Callable[[Call], T], size: int = 0, changes: bool = False) -> T:
        seconds, guard = RETRY_SECONDS if self._patient else 0.0, self._guard if changes else None
        return self._connection.request(self._url, self._key, action, seconds, size, guard)

    def _info(self) -> Mapping[str, Any]:
        # fsspec's own `exists` and `isfile` take an outage for a missing file.
        with suppress(FileNotFoundError):
            return dict(self._request(lambda call: call("info", self._key)))
        return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def iterdir(self) -> list[RemotePath]:
        with suppress(FileNotFoundError):
            keys = self._request(lambda call: call("ls", self._key, detail=False))
            return [self / name for name in sorted(set(map(self._relative, keys))) if name]
        return []

    def sizes(self) -> dict[str, int]:
        """Of every file below it, by relative path."""
        with suppress(FileNotFoundError):
            found = self._request(lambda call: self._files_below(call, self._key))
            sizes = {self._relative(key): int(info["size"]) for key, info in found.items()}
            return {name: size for name, size in sizes.items() if name}
        return {}

    def _files_below(self, call: Call, key: str) -> dict[str, Any]:
        """The details of each file, by key. fsspec's own `find` takes an outage for no files."""
        if self._connection.protocols & {"s3", "gcs"}:  # Theirs raises, and is one request.
            return dict(call("find", key, detail=True))
        found = {}
        for info in call("ls", key, detail=True):
            if info["type"] != "directory":
                found[info["name"]] = info
            elif info["name"].strip("/") != key.strip("/"):
                with suppress(FileNotFoundError):  # It has just been pruned.
                    found |= self._files_below(call, info["name"])
        return found

    def _relative(self, key: str) -> str:
        return key.strip("/").removeprefix(self._key.strip("/")).strip("/")

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        def read(call: Call) -> bytes:
            return bytes(call("cat_file", self._key, start=start, end=end))

        return self._request(read, size=(end or 0) - (start or 0))

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda call: call("pipe_file", self._key, content), len(content))

    def upload(self, file: Path) -> None:
        self._write(lambda call: call("put_file", str(file), self._key), file.stat().st_size)

    def _write(self, write: Callable[[Call], None], size: int) -> None:
        def with_directory(call: Call) -> None:
            try:
                write(call)
            except FileNotFoundError:  # Some stores have directories, as SFTP has.
                call("info", re.split(r"(?<=.)/", self._key)[0])  # But no bucket is ever made.
                call("makedirs", self.parent._key, exist_ok=True)
                write(call)

        try:
            self._request(with_directory, size, changes=True)
        except FileNotFoundError as error:
            raise RemoteError(f"cannot write {self}: there is no such bucket") from error

    def download(self, file: Path) -> None:
        size = self._info().get("size") or 0
        self._request(lambda call: call("get_file", self._key, str(file)), size)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda call: call("rm_file", self._key), changes=True)

    def version(self) -> str | None:
        """Text that changes with the file, or is empty if the store has none. None if missing."""
        info = self._info()
        return str(info.get("generation") or info.get("ETag") or "") if info else None

    def replace_version(self, version: str | None, content: bytes | None) -> bool:
        """Write the file, or with None delete it, unless it is no longer at that version.

        That is one step where the store has conditional writes, and otherwise two.
        """
        if self._request(lambda call: self._replace_atomically(call, version, content)):
            return True
        if self.version() != version:
            return False
        if content is None:
            self.unlink()
        else:
            self.write_bytes(content)
        return True

    def _replace_atomically(self, call: Call, version: str | None, content: bytes | None) -> bool:
        """False if the condition does not hold, or the store or its driver does not know it."""
        key, protocols = self._key, self._connection.protocols
        try:
            if version is None and content is not None:
                call("pipe_file", key, content, mode="create")
            elif version and "s3" in protocols and content is None:
                bucket, _, rest = key.partition("/")
                call("call_s3", "delete_object", Bucket=bucket, Key=rest, IfMatch=version)
            elif version and "s3" in protocols:
                call("pipe_file", key, content, IfMatch=version)
            elif version and "gcs" in protocols and content is not None:
                call("pipe_file", key, content, if_generation_match=int(version))
            else:
                return False
        except (FileExistsError, FileNotFoundError, TypeError, NotImplementedError):
            return False
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOSYS) or "Mismatch" in type(error).__name__:
                return False
            raise
        return True

    def abort_uploads(self, is_own: Callable[[str], bool]) -> None:
        """Of S3's unfinished multipart uploads below it, drop those with such a relative path."""
        bucket, _, prefix = f"{self._key}/".partition("/")

        def abort(call: Call) -> None:
            found = call("call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in found.get("Uploads", ()):
                if is_own(upload["Key"].removeprefix(prefix)):
                    call("abort_mpu", bucket, upload["Key"], upload["UploadId"])

        if "s3" in self._connection.protocols:
            self._request(abort, changes=True)


AnyPath: TypeAlias = Path | RemotePath


def to_path(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> AnyPath:
    """No request is made yet, but a driver that is missing or unknown is an error now."""
    text = os.fspath(location)
    if not _URL.match(text):
        _refuse_flattened_url(text)
        return Path(text)
    import fsspec  # Here, because most runs have no URL.
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    shown = redacted_text(text)
    try:
        system, key = fsspec.url_to_fs(text, **storage_options or {})
    except ImportError as error:
        raise ImportError(f"{shown} needs a driver for fsspec: {first_line(error)}") from error
    except ValueError as error:
        raise ValueError(f"cannot use {shown}: {first_line(error)}") from unless_secret(error)
    while isinstance(system, CachingFileSystem):  # It would answer with old leases and histories.
        system = system.fs
    if isinstance(system, LocalFileSystem):
        return Path(key)
    return RemotePath(Connection(system), text.rstrip("/"), key.rstrip("/"))


def _refuse_flattened_url(text: str) -> None:
    if found := _FLATTENED_URL.match(text):
        import fsspec

        if found[1] in fsspec.available_protocols():
            raise ValueError(
                f"{redacted_text(text)!r} looks like a URL that has lost a slash, as it does in a "
                f"Path; give it as a string that begins with '{found[1]}://'"
            )


def absolute(path: AnyPath) -> AnyPath:
    return path.expanduser().absolute() if isinstance(path, Path) else path


def local_path(location: str | os.PathLike[str], what: str) -> Path:
    """For output that cannot go to a URL, which would otherwise become a local directory."""
    if _URL.match(text := os.fspath(location)):
        shown = redacted_text(text)
        raise ValueError(f"{what} is written on this machine, so it cannot go to {shown}")
    _refuse_flattened_url(text)
    return Path(text)


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """A block that raises `FileNotFoundError` for what is not there, and no other `OSError`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in _ABSENT:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from error
        raise RemoteError(f"cannot read {path}: {error.strerror or error}") from error


def _info(path: AnyPath) -> Mapping[str, Any]:
    """Since Python 3.14, the methods of `Path` take any error for absence."""
    if isinstance(path, RemotePath):
        return path._info()
    with suppress(FileNotFoundError), reading(path):
        status = path.stat()
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
        return {"type": kinds.get(stat.S_IFMT(status.st_mode)), "size": status.st_size}
    return {}


def is_file(path: AnyPath) -> bool:
    return _info(path).get("type") == "file"


def is_dir(path: AnyPath) -> bool:
    return _info(path).get("type") == "directory"


def file_size(path: AnyPath) -> int:
    if (info := _info(path)).get("type") != "file":
        raise FileNotFoundError(path)
    return int(info["size"])


@contextmanager
def local_copy(file: AnyPath) -> Iterator[Path]:
    """The file itself, or a download of the same name that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with scratch_directory("trainlib") as directory:
        file.download(copy := directory / file.name)
        yield copy


@contextmanager
def written_locally(file: AnyPath, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """The file itself, or a temporary one that is uploaded at the end of the block."""
    if isinstance(file, Path):
        yield file
        return
    with scratch_directory("trainlib") as directory:
        yield (draft := directory / file.name)
        with cancelled_by(check):
            file.upload(draft)


def read_range(file: AnyPath, start: int, length: int) -> bytes:
    if isinstance(file, RemotePath):  # A store refuses an empty range.
        return file.read_bytes(start, start + length) if length else b""
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(length)
