"""End a rank at a second signal, even while it waits inside a collective.

Python runs a signal's handler only between bytecodes, so a rank that waits for a frozen one would
ignore every signal until the group's timeout. The wakeup descriptor hears of them regardless.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 2.0  # A launcher passes on a signal that its workers have had already.
SECONDS_TO_ACT = 5.0

_is_watching = False


@contextmanager
def watching_signals() -> Iterator[None]:
    """A block in which SIGINT and SIGTERM have a handler that the second of them removes."""
    global _is_watching
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    if (earlier := signal.set_wakeup_fd(writer.fileno())) != -1:  # An event loop needs its own.
        signal.set_wakeup_fd(earlier)
    handlers = {int(each): signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    threading.Thread(target=_watch, args=(reader, handlers), daemon=True).start()
    _is_watching = earlier == -1
    try:
        yield
    finally:
        _stop_watching()
        writer.shutdown(socket.SHUT_WR)  # A forked worker may still have it open.
        writer.close()


def _watch(reader: socket.socket, handlers: dict[int, object]) -> None:
    first = None
    with reader:
        while received := reader.recv(1):
            if (number := received[0]) not in handlers:
                continue
            first = first or time.monotonic()
            if time.monotonic() > first + _ECHO_SECONDS:
                time.sleep(SECONDS_TO_ACT)
                if signal.getsignal(number) is handlers[number]:
                    print("a second signal ends the wait for another process", file=sys.stderr)
                    os._exit(128 + number)
                return


def _stop_watching() -> None:
    global _is_watching
    if _is_watching:
        _is_watching = False
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):  # A signal to a worker is not one to its rank.
    os.register_at_fork(after_in_child=_stop_watching)
