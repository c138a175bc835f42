"""Writing TensorBoard's event files to a disk that may fill up or lose them, or to a bucket."""

from __future__ import annotations

import io
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from trainlib.storage.paths import AnyPath, RemoteError, RemotePath
from trainlib.storage.uploader import Uploader

_EVENTS = "events.out.tfevents"
_LARGEST_UPLOAD = 2**20


def event_files(directory: AnyPath, purge_step: int, is_lost: Callable[[], bool]) -> EventFiles:
    """Nothing is written while `is_lost` says that the directory is another trainer's."""
    if isinstance(directory, Path):
        return LocalEventFiles(directory, purge_step, is_lost)
    return RemoteEventFiles(directory, purge_step, is_lost)


class EventFiles(ABC):
    """What a `SummaryWriter` needs of an event writer. After a failed write it starts a new file.

    Args:
        directory: It is made again if it has gone.
        purge_step: Readers drop what earlier files hold at this step and after; None drops nothing.
    """

    def __init__(
        self, directory: AnyPath, purge_step: int | None, is_lost: Callable[[], bool]
    ) -> None:
        self._directory, self._is_lost = directory, is_lost
        self._purge_step = self._first_purge_step = purge_step
        self._logdir = str(directory)
        self._name: str | None = None

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        if self._is_lost():
            return
        # Forgotten until the write has succeeded: readers stop at a record that was cut short.
        name, self._name = self._name, None
        if name is None or not self._append(name, _records([event])):
            name = self._new_file(event)
        self._name = name
        if self._purge_step is not None:  # The next file must not drop what this one holds.
            self._purge_step = max(self._purge_step, event.step + 1)

    @abstractmethod
    def below(self, name: str) -> EventFiles:
        """Those of another run, in a subdirectory."""

    @contextmanager
    def on_a_disk(self) -> Iterator[None]:
        """A block in which other code may write files of its own into `get_logdir()`."""
        yield

    def flush(self) -> None:
        """Nothing: each event is on its way as soon as it comes."""

    def close(self) -> None:
        """No file stays open."""

    def _new_file(self, event: Any) -> str:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        # Files are read in the order of their names, which give the time only to the second.
        now, step = time.time(), self._purge_step
        times = (name.split(".")[3] for name in self._names() if name.startswith(f"{_EVENTS}."))
        second = max([int(now), *(int(each) + 1 for each in times if each.isdecimal())])
        name = f"{_EVENTS}.{second:010d}.trainlib"
        header = [Event(wall_time=now, step=step, file_version="brain.Event:2")]
        if step is not None:
            start = SessionLog(status=SessionLog.START)
            header.append(Event(wall_time=now, step=step, session_log=start))
        self._create(name, _records([*header, event]))
        return name

    @abstractmethod
    def _names(self) -> list[str]:
        """Of the files in the directory."""

    @abstractmethod
    def _create(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def _append(self, name: str, content: bytes) -> bool:
        """False if it is time for a new file."""


class LocalEventFiles(EventFiles):
    """Writes each event as it comes."""

    _directory: Path

    def below(self, name: str) -> EventFiles:
        return LocalEventFiles(self._directory / name, self._first_purge_step, self._is_lost)

    def _names(self) -> list[str]:
        return [path.name for path in self._directory.glob("*")]

    def _create(self, name: str, content: bytes) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            with (self._directory / name).open("ab") as file:
                file.write(content)
        except OSError:  # Or a full disk would gain an empty file per event.
            (self._directory / name).unlink(missing_ok=True)
            raise

    def _append(self, name: str, content: bytes) -> bool:
        with (self._directory / name).open("r+b") as file:
            file.seek(0, 2)
            file.write(content)
        return True


class RemoteEventFiles(EventFiles):
    """Uploads the current file whole, again and again, and so keeps each file small."""

    _directory: RemotePath

    def __init__(
        self,
        directory: RemotePath,
        purge_step: int | None,
        is_lost: Callable[[], bool],
        uploader: Uploader | None = None,
    ) -> None:
        super().__init__(directory, purge_step, is_lost)
        self._is_outermost = uploader is None
        self._uploader = uploader or Uploader(may_write=lambda: not is_lost())
        self._content = bytearray()
        self._known: list[str] = []
        with suppress(RemoteError):
            self._known = [path.name for path in directory.once().iterdir()]

    def below(self, name: str) -> EventFiles:
        directory, step = self._directory / name, self._first_purge_step
        return RemoteEventFiles(directory, step, self._is_lost, self._uploader)

    @contextmanager
    def on_a_disk(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as self._logdir:
            try:
                yield
            finally:
                local, self._logdir = Path(self._logdir), str(self._directory)
            for file in filter(Path.is_file, local.rglob("*")):
                target = self._directory / file.relative_to(local).as_posix()
                self._uploader.put(target, partial(bytes, file.read_bytes()))

    def close(self) -> None:
        if self._is_outermost:  # The others share its uploader, and its one deadline.
            self._uploader.close()

    def _names(self) -> list[str]:
        return self._known

    def _create(self, name: str, content: bytes) -> None:
        self._known.append(name)
        self._content = bytearray()
        self._append(name, content)

    def _append(self, name: str, content: bytes) -> bool:
        if len(self._content) > _LARGEST_UPLOAD:
            return False
        self._content += content
        self._uploader.put(self._directory / name, partial(bytes, self._content))
        return True


def _records(events: list[Any]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    for event in events:
        RecordWriter(content).write(event.SerializeToString())
    return content.getvalue()


def retried(
    write: Callable[..., Any], writer: Any, report: Callable[[Exception], None]
) -> Callable[..., Any]:
    """`write`, except that it reports an `OSError`, mends `writer` and tries once more."""

    @wraps(write)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return write(*args, **kwargs)
        except OSError as error:
            report(error)
        _replace_event_writers(writer)
        with suppress(OSError):
            return write(*args, **kwargs)

    return call


@contextmanager
def disk_errors_reported(writer: Any, report: Callable[[Exception], None]) -> Iterator[None]:
    """A block in which `writer`'s methods raise no `OSError`. Bad arguments still raise.

    The object itself is changed and not wrapped, because the user's code may hold it already.
    """
    attributes = getattr(writer, "__dict__", {})
    methods = {
        name: retried(getattr(writer, name), writer, report)
        for name in dir(type(writer))
        if name.startswith(("add_", "flush"))
        and name not in attributes
        and callable(getattr(writer, name))
    }
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]


def _replace_event_writers(writer: Any) -> None:
    """TensorBoard's own write from a thread, which dies for good at its first error."""
    for each in (getattr(writer, "all_writers", None) or {}).values():
        directory = each.get_logdir()
        if not isinstance(each.event_writer, EventFiles) and "://" not in directory:
            with suppress(OSError):
                each.flush()
            each.event_writer = LocalEventFiles(Path(directory), None, lambda: False)
