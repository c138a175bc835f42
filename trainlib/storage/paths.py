"""Paths on this machine and fsspec URLs, with the few operations that sessions need of both."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from trainlib.errors import CheckpointError, first_line, logger
from trainlib.utils.redaction import redacted_text, unless_secret

T = TypeVar("T")

RETRY_SECONDS = 120.0
_SECONDS_GIVEN_UP = 60.0  # So long, a request is tried only once, or an error would take ages.
_URL = re.compile(r"[a-z][a-z0-9+]+(?=://|::)", re.IGNORECASE)
_FLATTENED_URL = re.compile(r"([a-z][a-z0-9+]+):[/\\]")


class RemoteError(CheckpointError):
    """A store cannot be reached, or has refused. It says nothing of what the store holds."""


FILE_ERRORS = (OSError, RemoteError)


class _Connection:
    """A file system of fsspec's, whose requests are tried again through an outage."""

    def __init__(self, system: Any) -> None:
        self._system = system
        self._impatient_until = 0.0

    def request(
        self, url: str, action: Callable[[Any], T], patient: bool, check: Callable[[], None]
    ) -> T:
        """Of all errors, only `FileNotFoundError` passes. `check` is called between tries."""
        started, pause = time.monotonic(), 0.0
        retries = patient and started >= self._impatient_until
        while True:
            try:
                self._system.invalidate_cache()  # Other processes write there too.
                result = action(self._system)
            except FileNotFoundError:
                raise
            except Exception as error:
                cause = unless_secret(error)
                if _is_refusal(error):
                    raise RemoteError(f"cannot use {url}: {first_line(error)}") from cause
                if not retries or time.monotonic() - started > RETRY_SECONDS:
                    if retries:
                        self._impatient_until = time.monotonic() + _SECONDS_GIVEN_UP
                    raise RemoteError(f"cannot reach {url}: {first_line(error)}") from cause
                if not pause:
                    message = "cannot reach %s (%s); trying again for up to %.0f s"
                    logger.warning(message, url, first_line(error), RETRY_SECONDS)
            else:
                self._impatient_until = 0.0
                return result
            pause = min(2 * pause or 0.25, 5.0)
            time.sleep(pause)
            check()


def _is_refusal(error: Exception) -> bool:
    """Whether waiting would not help. Each driver has its own classes for missing credentials."""
    is_wrong = isinstance(error, PermissionError | ValueError | TypeError | NotImplementedError)
    return is_wrong or re.search("Credential|Authent|Validation", type(error).__name__) is not None


def _files_below(system: Any, key: str) -> dict[str, Any]:
    """The details of each file, by key. fsspec's default `find` takes an outage for no files."""
    protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
    if protocols & {"s3", "gcs"}:  # Their own `find` raises, and needs no request per directory.
        return dict(system.find(key, detail=True))
    found = {}
    for info in system.ls(key, detail=True):
        if info["type"] != "directory":
            found[info["name"]] = info
        elif info["name"].strip("/") != key.strip("/"):
            with suppress(FileNotFoundError):  # It has just been pruned.
                found |= _files_below(system, info["name"])
    return found


class RemotePath:
    """A URL, with those methods of `Path` that an object store can offer.

    It prints as the URL alone, and so never shows its storage options. `str` keeps a password in
    the URL, so that the text can be opened again; messages and `repr` hide it.
    """

    def __init__(self, connection: _Connection, url: str, key: str, patient: bool = True) -> None:
        self._connection, self._url, self._key, self._patient = connection, url, key, patient

    def __str__(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return f"RemotePath({redacted_text(self._url)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self._connection, f"{self._url}/{name}", f"{self._key}/{name}")

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        if self._url.rpartition("/")[0].endswith(":/"):
            return self
        url, key = self._url.rpartition("/")[0], self._key.rpartition("/")[0]
        return RemotePath(self._connection, url, key)

    def once(self) -> RemotePath:
        """The same path, whose requests fail at once in an outage."""
        return RemotePath(self._connection, self._url, self._key, patient=False)

    def _request(self, action: Callable[[Any], T], check: Callable[[], None] = lambda: None) -> T:
        return self._connection.request(self._url, action, self._patient, check)

    def _info(self) -> Mapping[str, Any]:
        # fsspec's own `exists` and `isfile` take an outage for a missing file.
        with suppress(FileNotFoundError):
            return dict(self._request(lambda system: system.info(self._key)))
        return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def iterdir(self) -> list[RemotePath]:
        with suppress(FileNotFoundError):
            keys = self._request(lambda system: system.ls(self._key, detail=False))
            return [self / name for name in sorted(set(map(self._relative, keys))) if name]
        return []

    def sizes(self) -> dict[str, int]:
        """Of every file below it, by relative path."""
        with suppress(FileNotFoundError):
            found = self._request(lambda system: _files_below(system, self._key))
            sizes = {self._relative(key): int(info["size"]) for key, info in found.items()}
            return {name: size for name, size in sizes.items() if name}
        return {}

    def _relative(self, key: str) -> str:
        return key.strip("/").removeprefix(self._key.strip("/")).strip("/")

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._request(lambda system: system.cat_file(self._key, start=start, end=end)))

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda system: system.pipe_file(self._key, content))

    def upload(self, file: Path, check: Callable[[], None] = lambda: None) -> None:
        self._write(lambda system: system.put_file(str(file), self._key), check)

    def _write(
        self, write: Callable[[Any], None], check: Callable[[], None] = lambda: None
    ) -> None:
        def with_directory(system: Any) -> None:
            try:
                write(system)
            except FileNotFoundError:  # Some stores have directories, as SFTP has.
                system.info(re.split(r"(?<=.)/", self._key)[0])  # But no bucket is ever made.
                system.makedirs(self.parent._key, exist_ok=True)
                write(system)

        try:
            self._request(with_directory, check)
        except FileNotFoundError as error:
            raise RemoteError(f"cannot write {self}: there is no such bucket") from error

    def download(self, file: Path) -> None:
        self._request(lambda system: system.get_file(self._key, str(file)))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda system: system.rm_file(self._key))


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
    from fsspec.implementations.local import LocalFileSystem

    shown = redacted_text(text)
    try:
        system, key = fsspec.url_to_fs(text, **storage_options or {})
    except ImportError as error:
        raise ImportError(f"{shown} needs a driver for fsspec: {first_line(error)}") from error
    except ValueError as error:
        raise ValueError(f"cannot use {shown}: {first_line(error)}") from unless_secret(error)
    if isinstance(system, LocalFileSystem):
        return Path(key)
    return RemotePath(_Connection(system), text.rstrip("/"), key.rstrip("/"))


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
def local_copy(file: AnyPath) -> Iterator[Path]:
    """The file itself, or a download of the same name that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="trainlib-") as directory:
        file.download(copy := Path(directory, file.name))
        yield copy


@contextmanager
def written_locally(file: AnyPath, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """The file itself, or a temporary one that is uploaded at the end of the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="trainlib-") as directory:
        yield (draft := Path(directory, file.name))
        file.upload(draft, check)


def read_range(file: AnyPath, start: int, length: int) -> bytes:
    if isinstance(file, RemotePath):
        return file.read_bytes(start, start + length)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(length)
