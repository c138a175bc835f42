"""Small files by which a study stops its jobs, and knows the members that a process has died in.

They are in the study's directory, which is all that the machines of a cluster have in common. No
result depends on them, so a failure to read or write one is ignored.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainlib.storage.paths import FILE_ERRORS, AnyPath


class StopFile:
    """Asks the jobs that have this token to save and stop.

    Attributes:
        was_set: Whether this process has set it, or has seen it set.
    """

    def __init__(self, directory: AnyPath, token: str) -> None:
        self._file, self._token, self.was_set = directory / ".stop", token.encode(), False

    def is_set(self) -> bool:
        with suppress(*FILE_ERRORS):
            self.was_set = self.was_set or self._file.read_bytes() == self._token
        return self.was_set

    def set(self) -> None:
        with suppress(*FILE_ERRORS):
            if not self.was_set:
                self._file.write_bytes(self._token)
                self.was_set = True

    def remove(self) -> None:
        with suppress(*FILE_ERRORS):
            self._file.unlink()

    @contextmanager
    def polling(self, condition: Callable[[], bool], action: Callable[[], None]) -> Iterator[None]:
        """During the block, a thread calls `action` whenever it finds `condition` true."""
        has_ended, pause = threading.Event(), 0.05 if isinstance(self._file, Path) else 1.0

        def poll() -> None:
            while not has_ended.wait(pause):
                if condition():
                    action()

        threading.Thread(target=poll, name="trainlib study", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


@contextmanager
def attempt(directory: AnyPath, member: str, start: str) -> Iterator[bool]:
    """Note an attempt at a member during the block, or give True if it would kill its process.

    That is when two attempts have died already, and one of them had the same `start` as this one.
    """
    file, earlier = directory / f".attempts-{member}", []
    with suppress(*FILE_ERRORS):
        earlier = file.read_bytes().split()
    if len(earlier) >= 2 and start.encode() in earlier:
        yield True
        return
    with suppress(*FILE_ERRORS):
        file.write_bytes(b" ".join([*earlier, start.encode()]))
    try:
        yield False
    finally:
        with suppress(*FILE_ERRORS):
            file.unlink()
