"""Uploads of logs, which must not hold training up, whatever the store does."""

import threading
from collections.abc import Callable

from trainlib.errors import warn_unwritten
from trainlib.storage.paths import RemoteError, RemotePath
from trainlib.utils.background import BackgroundQueue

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
        self._queue: BackgroundQueue | None = None

    def put(self, file: RemotePath, content: Callable[[], bytes]) -> None:
        """`content` is called in the thread."""
        with self._guard:
            self._waiting[file] = content
        self._queue = self._queue or BackgroundQueue("trainlib upload", longest_pause=PAUSE_SECONDS)
        self._queue.put(self._send, capacity=2)  # One is under way, and the other sends the rest.

    def close(self) -> None:
        """Send what is left, within a deadline."""
        if (queue := self._queue) is None:
            return
        self._is_closing.set()
        queue.finish(self._send)
        queue.join(SECONDS_TO_END)
        with self._guard:
            left, self._waiting = list(self._waiting), {}
        for file in left:
            warn_unwritten(file, queue.error or "the upload is too slow")

    def _send(self) -> None:
        with self._guard:
            due = dict(self._waiting)
        may_write, failure = bool(due) and self._may_write(), None
        for file, content in due.items():
            try:
                if may_write and file in self._waiting:  # `close` may have given up on it.
                    file.once().write_bytes(content())
            except RemoteError as error:
                failure = error  # The store may refuse this file alone.
                continue
            with self._guard:
                if self._waiting.get(file) is content:
                    del self._waiting[file]
        if failure is not None:
            raise failure
        self._is_closing.wait(PAUSE_SECONDS)
