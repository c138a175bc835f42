"""One writer per session in an object store, which has no lock.

The writer renews a small file every few seconds. Another may take over once that has stood still
for a while, and the first then finds out before it commits anything more.
"""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from trainlib.errors import logger
from trainlib.storage.lock import LOCK, busy, taken_over
from trainlib.storage.paths import RemoteError, RemotePath

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 20.0
_MOST_CLOCK_SKEW = 40.0

_held: set[str] = set()  # The tokens of this process's leases.


class Lease:
    """Marks a directory as being written, from construction until `release`.

    Attributes:
        was_taken_over: The writer before did not release it, and may yet finish an upload.
        is_lost: The store has shown that it is no longer this writer's.
    """

    def __init__(self, directory: RemotePath) -> None:
        self._directory, self._file = directory, directory / LOCK
        self._token = secrets.token_hex(8)
        self.was_taken_over = self._await_expiry()
        self._write(self._file)
        if not self._is_own(self._file):  # Two have asked at once, and the later write has won.
            raise busy(directory)
        _held.add(self._token)
        self._is_released = threading.Event()
        self._renewal = threading.Thread(target=self._renew, name="trainlib lease", daemon=True)
        self._renewal.start()

    def _await_expiry(self) -> bool:
        """It watches for a renewal, so that no two machines' clocks need agree."""
        if (first := _read(self._file)) is None:
            return False
        if first.get("token") in _held:
            raise busy(self._directory)
        if _has_ended_here(first):
            return True
        logger.info("waiting up to %.0f s to see if %s is in use", EXPIRY_SECONDS, self._directory)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (now := _read(self._file)) is None:
                return False
            if now != first:
                raise busy(self._directory)
        return True

    def _write(self, file: RemotePath) -> None:
        holder = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        file.write_bytes(json.dumps({**holder, "time": time.time()}).encode())

    def _is_own(self, file: RemotePath) -> bool:
        self.is_lost = (_read(file) or {}).get("token") != self._token
        return not self.is_lost

    def _renew(self) -> None:
        while not self._is_released.wait(RENEWAL_SECONDS):
            with suppress(RemoteError):
                if not self._is_own(self._file.once()):
                    return
                self._write(self._file.once())

    def is_held(self) -> bool:
        """It asks the store once, and raises if that cannot be reached."""
        return self._is_own(self._file.once())

    def confirm(self) -> None:
        if not self._is_own(self._file):
            raise taken_over(self._directory)

    def release(self) -> None:
        """If the store cannot be reached, the lease is left to expire."""
        self._is_released.set()
        _held.discard(self._token)
        self._renewal.join(RENEWAL_SECONDS)
        with suppress(RemoteError):
            if self.is_held():
                self._file.once().unlink()


def is_leased(directory: RemotePath) -> bool:
    """A quick answer for listings, which goes by this machine's clock."""
    holder = _read(directory / LOCK)
    if holder is None or _has_ended_here(holder) or not isinstance(holder.get("time"), float):
        return False
    return bool(time.time() - holder["time"] < EXPIRY_SECONDS + _MOST_CLOCK_SKEW)


def _read(file: RemotePath) -> dict[str, Any] | None:
    """None also for the empty file that a session brings along from a disk."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return None


def _has_ended_here(holder: dict[str, Any]) -> bool:
    """Whether its process was on this machine, and is known to hold it no longer."""
    import psutil

    if holder.get("host") != socket.gethostname() or not isinstance(holder.get("pid"), int):
        return False
    if holder["pid"] == os.getpid():
        return holder.get("token") not in _held
    return not psutil.pid_exists(holder["pid"])
