"""Uploads of logs, which must not hold training up, whatever the store does."""

import threading
from collections.abc import Callable

from trainlib.checkpoint.paths import RemoteError, RemotePath
from trainlib.errors import warn_unwritten

PAUSE_SECONDS = 2.0
SECONDS_TO_END = 30.0


class Uploader:
    """Keeps small files up to date from a thread. Of each, only the newest content is sent.

    An object store cannot append, so a file that grows is sent whole, at most once per pause.
    """

    def __init__(self, may_write: Callable[[], bool]) -> None:
        self._may_write = may_write
        self._waiting: dict[RemotePath, Callable[[], bytes]] = {}
        self._guard = threading.Lock()
        self._is_closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: RemoteError | None = None

    def put(self, file: RemotePath, content: Callable[[], bytes]) -> None:
        """`content` is called in the thread."""
        with self._guard:
            self._waiting[file] = content
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="trainlib upload", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Send what is left, within a deadline."""
        self._is_closing.set()
        if self._thread is not None:
            self._thread.join(SECONDS_TO_END)
        with self._guard:
            left, self._waiting = list(self._waiting), {}
        for file in left:
            warn_unwritten(file, self._error or "the upload is too slow")

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_closing.is_set()
            try:
                self._send()
            except RemoteError as error:
                self._error = error
            self._is_closing.wait(PAUSE_SECONDS)

    def _send(self) -> None:
        with self._guard:
            due = dict(self._waiting)
        may_write = bool(due) and self._may_write()
        for file, content in due.items():
            if may_write:
                file.once().write_bytes(content())
            with self._guard:
                if self._waiting.get(file) is content:
                    del self._waiting[file]
