"""One writer per session. The system drops the lock when its process dies."""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from trainlib.errors import SessionError, logger
from trainlib.storage.owners import machine
from trainlib.storage.paths import reading

LOCK = ".lock"
SECONDS_FOR_PROCESS = 2.0  # One that is being killed keeps its lock for a moment.
SECONDS_FOR_MACHINE = 100.0  # An NFS server keeps those of a client that has crashed for 90 s.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)

# A POSIX lock belongs to the process, so forked workers do not inherit it. The price is that it
# does not exclude this process itself, and that closing any handle on the file would release it.
_held: set[Path] = set()

if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    _test = _take
else:

    def _take(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TLOCK, 0)

    def _test(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TEST, 0)


def _is_refusal(error: OSError) -> bool:
    return error.errno in (errno.EACCES, errno.EAGAIN)


def busy(directory: object) -> SessionError:
    return SessionError(
        f"{directory} is being written by another trainer; wait for it to end, "
        "or use another session_name"
    )


def taken_over(directory: object) -> SessionError:
    return SessionError(
        f"another trainer has taken over {directory}, so this one saves nothing more there; run "
        "one job on a session at a time. To keep this one's weights, train on under another "
        "session_name, or export them"
    )


class Lock:
    """Marks a directory as being written, from construction until `release`.

    The holder signs the file. So it finds out if another has got in all the same: because a server
    gave its lock away while it was cut off, or because locks hold within one machine only.
    """

    def __init__(self, directory: Path, waits: bool = False) -> None:
        """With `waits`, a holder that may have died is given time to go."""
        self._path = directory.resolve() / LOCK
        if self._path in _held:
            raise busy(directory)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._acquire(directory, waits)
            self._status = os.fstat(self._descriptor)
            if sys.platform != "win32":
                with suppress(OSError):  # The disk may be full.
                    os.pwrite(self._descriptor, f"{machine()} {os.urandom(8).hex()}".encode(), 0)
                self.renew()  # NFS sends what was written whenever a lock is taken.
            self._own_signature = self._signature()
        except BaseException:
            os.close(self._descriptor)
            raise
        _held.add(self._path)

    def _acquire(self, directory: Path, waits: bool) -> None:
        deadline = None
        while True:
            try:
                return _take(self._descriptor)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    message = "%s cannot be locked (%s); run one job on it at a time"
                    return logger.warning(message, directory, error)
                if not _is_refusal(error):
                    raise
            if waits and deadline is None:
                is_here = self._signature()[:16] in (b"", machine().encode())
                seconds = SECONDS_FOR_PROCESS if is_here else SECONDS_FOR_MACHINE
                logger.info("waiting up to %.0f s to see if %s is in use", seconds, directory)
                deadline = time.monotonic() + seconds
            if deadline is None or time.monotonic() > deadline:
                raise busy(directory)
            time.sleep(0.1)

    def _signature(self) -> bytes:
        return b"" if sys.platform == "win32" else os.pread(self._descriptor, 64, 0)

    def is_replaced(self) -> bool:
        """Whether another has signed it, or its path names another file. If none, it raises.

        The open descriptor keeps the system from giving this file's inode to a new one.
        """
        is_same_file = os.path.samestat(self._status, os.stat(self._path))
        return not is_same_file or self._signature() != self._own_signature

    def renew(self) -> None:
        """Take it again. POSIX drops it when any handle on the file closes, as in `copytree`."""
        try:
            if sys.platform != "win32":
                _take(self._descriptor)
        except OSError as error:
            if _is_refusal(error):
                raise busy(self._path.parent) from None

    def release(self) -> None:
        with suppress(OSError):
            if self._own_signature and self._signature() == self._own_signature:
                os.ftruncate(self._descriptor, 0)
        _held.discard(self._path)
        os.close(self._descriptor)


def is_locked(directory: Path) -> bool:
    """Whether a trainer is writing there now. Asking does not disturb it."""
    path = directory.resolve() / LOCK
    if path in _held:
        return True
    try:
        with reading(path):
            descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        _test(descriptor)
    except OSError as error:
        return _is_refusal(error)
    finally:
        os.close(descriptor)
    return False
