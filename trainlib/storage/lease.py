"""One writer per session in an object store, which has no lock.

The writer renews a small file every few seconds. Another may take over once that has stood still
for a while. So the first changes nothing in the directory unless it has renewed the file lately.
"""

import json
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from trainlib.errors import SessionError, logger
from trainlib.storage.lock import LOCK, busy, taken_over
from trainlib.storage.owners import has_ended, machine
from trainlib.storage.paths import RemoteError, RemotePath

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 20.0
_MOST_CLOCK_SKEW = 40.0

_held: set[str] = set()  # The tokens of this process's leases.


class Lease:
    """Marks a directory as being written, from construction until `release`.

    Attributes:
        abandoned: What the writer before has noted, if it did not release the lease.
        is_lost: The store has shown that it is no longer this writer's.
    """

    def __init__(self, directory: RemotePath) -> None:
        self._directory, self._file = directory, directory / LOCK
        self._token = secrets.token_hex(8)
        self._holder = {"token": self._token, "machine": machine(), "pid": os.getpid()}
        self.is_lost = False
        version, self.abandoned = self._await_expiry()
        self._renewed = time.time()  # A monotonic clock stands still while the machine sleeps.
        self._file.replace_version(version, self._content())
        if not self._is_own(self._file):  # Two have asked at once, and the other has won.
            raise busy(directory)
        _held.add(self._token)
        self._is_released = threading.Event()
        self._renewal = threading.Thread(target=self._keep, name="trainlib lease", daemon=True)
        self._renewal.start()

    def _await_expiry(self) -> tuple[str | None, dict[str, Any] | None]:
        """It watches for a renewal, so that no two machines' clocks need agree."""
        version = self._file.version()
        if not (first := _read(self._file)):
            return (None if first is None else version), None
        if first.get("token") in _held:
            raise busy(self._directory)
        if _has_ended_here(first):
            return version, first
        logger.info("waiting up to %.0f s to see if %s is in use", EXPIRY_SECONDS, self._directory)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            version = self._file.version()
            if (now := _read(self._file)) is None:
                return None, None
            if now != first:
                raise busy(self._directory)
        return version, first

    def _content(self) -> bytes:
        return json.dumps({**self._holder, "time": time.time()}).encode()

    def _is_own(self, file: RemotePath) -> bool:
        holder = _read(file)
        if holder is None or holder.get("token", self._token) != self._token:
            self.is_lost = True
        return not self.is_lost

    def _renew(self, file: RemotePath) -> None:
        started, version = time.time(), file.version()
        self.confirm(file)
        if abs(time.time() - started) > EXPIRY_SECONDS:  # Suspended: the answer may be out of date.
            self.confirm(file)
        if not file.replace_version(version, self._content()):
            self.confirm(file)  # It may be another of this writer's threads that came first.
        self._renewed = started

    def _keep(self) -> None:
        while not self._is_released.wait(RENEWAL_SECONDS) and not self.is_lost:
            with suppress(RemoteError, SessionError):
                self._renew(self._file.once())

    def note(self, **facts: Any) -> None:
        """Leave these for a writer that takes over."""
        self._holder = {**self._holder, **facts}
        self._renew(self._file)

    def guard(self) -> None:
        """Raise, unless no other writer can take over soon. It asks the store only if in doubt."""
        if self.is_lost or self._is_released.is_set():
            raise taken_over(self._directory)
        for _ in range(2):  # The process may have been suspended within the first renewal.
            if abs(time.time() - self._renewed) > EXPIRY_SECONDS / 2:
                self._renew(self._file.once())

    def is_held(self) -> bool:
        """It asks the store once, and raises if that cannot be reached."""
        return self._is_own(self._file.once())

    def confirm(self, file: RemotePath | None = None) -> None:
        if not self._is_own(file or self._file):
            raise taken_over(self._directory)

    def release(self) -> None:
        """If the store cannot be reached, the lease is left to expire."""
        self._is_released.set()
        _held.discard(self._token)
        self._renewal.join(RENEWAL_SECONDS)
        with suppress(RemoteError):
            version = self._file.once().version()
            if self.is_held():
                self._file.once().replace_version(version, None)


def is_leased(directory: RemotePath) -> bool:
    """A quick answer for listings, which goes by this machine's clock."""
    holder = _read(directory / LOCK)
    if holder is None or _has_ended_here(holder) or not isinstance(holder.get("time"), float):
        return False
    return bool(time.time() - holder["time"] < EXPIRY_SECONDS + _MOST_CLOCK_SKEW)


def _read(file: RemotePath) -> dict[str, Any] | None:
    """Empty if the file names no holder: it has come along from a disk, or is half written."""
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _has_ended_here(holder: dict[str, Any]) -> bool:
    """Whether its process was on this machine, and is known to hold it no longer."""
    if holder.get("machine") != machine() or not isinstance(holder.get("pid"), int):
        return False
    if holder["pid"] == os.getpid():
        return holder.get("token") not in _held
    return has_ended(holder["pid"])
