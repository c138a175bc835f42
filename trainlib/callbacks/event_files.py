"""Writing TensorBoard's event files on a disk that may fill up or lose them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

_EVENTS = "events.out.tfevents"


class EventFiles:
    """What a `SummaryWriter` needs of an event writer. After a failed write it starts a new file.

    Args:
        directory: It is made again if it has gone.
        purge_step: Readers drop what earlier files hold at this step and after; None drops nothing.
    """

    def __init__(self, directory: Path, purge_step: int | None) -> None:
        self._directory = directory
        self._purge_step = purge_step
        self._path: Path | None = None

    def get_logdir(self) -> str:
        return str(self._directory)

    def add_event(self, event: Any) -> None:
        # Forgotten until the write has succeeded: readers stop at a record that was cut short.
        path, self._path = self._path, None
        if path is None:
            path = self._new_file(event)
        else:
            _append(path, "r+b", [event])
        self._path = path
        if self._purge_step is not None:  # The next file must not drop what this one holds.
            self._purge_step = max(self._purge_step, event.step + 1)

    def flush(self) -> None:
        """Nothing: each event is written as it comes."""

    def close(self) -> None:
        """Nothing: no file stays open."""

    def _new_file(self, event: Any) -> Path:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        # Files are read in the order of their names, which give the time only to the second.
        now, step = time.time(), self._purge_step
        times = (path.name.split(".")[3] for path in self._directory.glob(f"{_EVENTS}.*"))
        second = max([int(now), *(int(each) + 1 for each in times if each.isdecimal())])
        path = self._directory / f"{_EVENTS}.{second:010d}.trainlib"
        header = [Event(wall_time=now, step=step, file_version="brain.Event:2")]
        if step is not None:
            start = SessionLog(status=SessionLog.START)
            header.append(Event(wall_time=now, step=step, session_log=start))
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            _append(path, "ab", [*header, event])
        except OSError:
            path.unlink(missing_ok=True)  # Or a full disk would gain an empty file per event.
            raise
        return path


def _append(path: Path, mode: str, events: list[Any]) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open(mode) as file:
        file.seek(0, 2)
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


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
            each.event_writer = EventFiles(Path(directory), None)
