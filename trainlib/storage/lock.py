"""One writer per session. The system drops the lock when its process dies."""

import errno
import os
import sys
from pathlib import Path

from trainlib.errors import SessionError, logger

LOCK = ".lock"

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
    """Marks a directory as being written, from construction until `release`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory.resolve() / LOCK
        if self._path in _held:
            raise busy(directory)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _take(self._descriptor)
        except OSError as error:
            if _is_refusal(error):
                os.close(self._descriptor)
                raise busy(directory) from None
            logger.warning(
                "%s cannot be locked (%s); run one job on it at a time", directory, error
            )
        _held.add(self._path)
        self._status = os.fstat(self._descriptor)

    def is_replaced(self) -> bool:
        """Whether its path now names another file. If it names none, this raises `OSError`.

        The open descriptor keeps the system from giving this file's inode to a new one.
        """
        return not os.path.samestat(self._status, os.stat(self._path))

    def renew(self) -> None:
        """Take it again. POSIX drops it when any handle on the file closes, as in `copytree`."""
        try:
            if sys.platform != "win32":
                _take(self._descriptor)
        except OSError as error:
            if _is_refusal(error):
                raise busy(self._path.parent) from None

    def release(self) -> None:
        _held.discard(self._path)
        os.close(self._descriptor)


def is_locked(directory: Path) -> bool:
    """Whether a trainer is writing there now. Asking does not disturb it."""
    path = directory.resolve() / LOCK
    if path in _held:
        return True
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        _test(descriptor)
    except OSError as error:
        return _is_refusal(error)
    finally:
        os.close(descriptor)
    return False
